"""The kernels of category merging: they copy list entries and remove the replaced atoms."""

import cython

from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load_word
from probelink.linker.arch.relocations import POINTER
from probelink.linker.model.accessors import get_referent_atom, get_signing
from probelink.linker.model.ids import AtomId, RelocId
from probelink.linker.model.tables import DEAD, LIVE, Tables
from probelink.linker.optimize.objc.metadata import (
    get_location_atom,
    get_location_offset,
    has_global_symbol,
    is_pointer_array,
)


def read_protocol_count(tables: Tables, location: i64) -> i64:
    """Return the length of the protocol list at `location`, or -1 unless it is a count word followed by pointers."""
    atom: AtomId = get_location_atom(location)
    offset: i64 = get_location_offset(location)
    if offset + tables.word_size > tables.atoms.size[atom]:
        return -1
    protocol_count: i64 = load_word(tables.data, tables.atoms.data_offset[atom] + offset, tables.word_size)
    if not 0 <= protocol_count <= tables.atoms.size[atom]:
        return -1
    return protocol_count if is_pointer_array(tables, location + tables.word_size, protocol_count) else -1


@cython.ccall
def copy_pointer_relocs(
    tables: Tables, destination_reloc: RelocId, first_offset: i64, source_reloc: RelocId, reloc_count: i64
) -> None:
    """Copy `reloc_count` relocations from `source_reloc`, as consecutive pointers that start at `first_offset`."""
    for index in range(reloc_count):
        reloc: RelocId = destination_reloc + index
        tables.relocs.offset[reloc], tables.relocs.kind[reloc] = first_offset + index * tables.word_size, POINTER
        tables.relocs.referent[reloc] = tables.relocs.referent[source_reloc + index]
        tables.relocs.addend[reloc] = tables.relocs.addend[source_reloc + index]
        copy_signing(tables, reloc, source_reloc + index)


@cython.ccall
def copy_signing(tables: Tables, destination_reloc: RelocId, source_reloc: RelocId) -> None:
    """Make `destination_reloc` sign its pointer like `source_reloc`, if that is signed."""
    if get_signing(tables, source_reloc):
        tables.relocs.signing[destination_reloc] = tables.relocs.signing[source_reloc]


def remove_unreferenced_atoms(tables: Tables, is_replaced: U8s) -> None:
    """Mark the atoms in the mask `is_replaced` dead, unless they have a global symbol or a live atom refers to them.

    A replaced list is still referenced if an unmerged category shares it.
    """
    for atom in range(1, tables.atoms.count):
        if is_replaced[atom] and not has_global_symbol(tables, atom):
            tables.atoms.state[atom] = DEAD
    has_changed: bool = True
    while has_changed:
        has_changed = False
        for atom in range(1, tables.atoms.count):
            if tables.atoms.state[atom] != LIVE:
                continue
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                referent_atom: AtomId = get_referent_atom(tables, tables.relocs.referent[reloc])
                if is_replaced[referent_atom] and tables.atoms.state[referent_atom] == DEAD:
                    tables.atoms.state[referent_atom] = LIVE
                    has_changed = True
