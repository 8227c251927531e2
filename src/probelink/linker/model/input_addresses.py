"""Maps an address in an object to an atom, for the tables that objects store outside their sections."""

import cython

from probelink.columns.sorting import find_floor_index
from probelink.columns.types import i64
from probelink.linker.model.ids import (
    AtomId,
    ObjectId,
    SectionId,
)
from probelink.linker.model.tables import Tables


@cython.cfunc
@cython.nogil
def find_atom_at_input_address(tables: Tables, obj: ObjectId, address: i64) -> AtomId:
    """Return the atom that contains `address` in `obj`, or 0."""
    first_section: SectionId = tables.objects.first_section[obj]
    for section in range(first_section, first_section + tables.objects.section_count[obj]):
        first_atom: AtomId = tables.sections.first_atom[section]
        if first_atom and 0 <= address - tables.sections.input_address[section] < tables.sections.size[section]:
            return find_floor_index(tables.atoms.input_address, first_atom, tables.sections.atom_end[section], address)
    return 0
