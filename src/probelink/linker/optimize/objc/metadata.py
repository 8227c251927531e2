"""The layouts of the Objective-C runtime's structures, and functions that dereference the pointers in them.

A location packs an atom and an offset in that atom into one integer, so that adding a field offset to it gives the
location of the field. The null location is 0.
"""

import cython

from probelink.columns.types import MASK32, i64
from probelink.columns.unaligned import align_up, load32
from probelink.linker.arch.relocations import POINTER
from probelink.linker.model.accessors import get_referent_atom, get_referent_offset, is_global
from probelink.linker.model.ids import AtomId, RelocId, SymbolId
from probelink.linker.model.tables import Tables

LOCATION_ATOM_SHIFT = 32

# The field indexes of class_t, in words.
CLASS_ISA = 0
CLASS_DATA = 4
CLASS_DATA_FLAG_MASK = 3  # the low bits of the data pointer mark Swift classes

# The field indexes of class_ro_t, in words. They count from the end of its three 32-bit fields and their padding.
CLASS_RO_HEADER_SIZE = 12
CLASS_RO_NAME = 1
CLASS_RO_METHODS = 2

# The field indexes of category_t, in words.
CATEGORY_NAME = 0
CATEGORY_CLASS = 1
CATEGORY_INSTANCE_METHODS = 2
CATEGORY_CLASS_METHODS = 3
CATEGORY_PROTOCOLS = 4
CATEGORY_INSTANCE_PROPERTIES = 5
CATEGORY_CLASS_PROPERTIES = 6
CATEGORY_SIZE_FIELD = 7
CATEGORY_FIELD_COUNT = 8

# A method list or property list starts with two 32-bit fields: the entry size and the entry count.
LIST_COUNT_OFFSET = 4
LIST_HEADER_SIZE = 8
METHOD_FIELD_COUNT = 3  # name, types, implementation
PROPERTY_FIELD_COUNT = 2  # name, attributes


@cython.ccall
@cython.inline
@cython.nogil
def make_location(atom: AtomId, offset: i64) -> i64:
    return atom << LOCATION_ATOM_SHIFT | offset


@cython.ccall
@cython.inline
@cython.nogil
def get_location_atom(location: i64) -> AtomId:
    return location >> LOCATION_ATOM_SHIFT


@cython.ccall
@cython.inline
@cython.nogil
def get_location_offset(location: i64) -> i64:
    return location & MASK32


@cython.ccall
@cython.nogil
def find_pointer_reloc(tables: Tables, location: i64) -> RelocId:
    """Return the POINTER relocation at `location`, or 0 if there is none."""
    atom: AtomId = get_location_atom(location)
    offset: i64 = get_location_offset(location)
    low: RelocId = tables.atoms.first_reloc[atom]
    high: RelocId = tables.atoms.reloc_end[atom]
    while low < high:
        middle: RelocId = (low + high) >> 1
        if tables.relocs.offset[middle] == offset:
            return middle if tables.relocs.kind[middle] == POINTER else 0
        if tables.relocs.offset[middle] < offset:
            low = middle + 1
        else:
            high = middle
    return 0


@cython.ccall
@cython.nogil
def get_pointee(tables: Tables, reloc: RelocId) -> i64:
    """Return the location that `reloc` points to, or 0 if it is not within the contents of an atom."""
    atom: AtomId = get_referent_atom(tables, tables.relocs.referent[reloc])
    offset: i64 = get_referent_offset(tables, tables.relocs.referent[reloc]) + tables.relocs.addend[reloc]
    is_in_bounds: bool = tables.atoms.data_offset[atom] != 0 and 0 <= offset < min(tables.atoms.size[atom], MASK32)
    return make_location(atom, offset) if is_in_bounds else 0


@cython.ccall
@cython.nogil
def dereference_field(tables: Tables, location: i64, field_index: i64) -> i64:
    """Return the location that word `field_index` of the structure at `location` points to, or 0."""
    return get_pointee(tables, find_pointer_reloc(tables, location + field_index * tables.word_size))


@cython.ccall
@cython.nogil
def locate_class_ro_fields(tables: Tables, class_location: i64) -> i64:
    """Return the location of the first pointer field in the class_ro_t of the class at `class_location`."""
    ro_location: i64 = dereference_field(tables, class_location, CLASS_DATA) & ~CLASS_DATA_FLAG_MASK
    return ro_location + align_up(CLASS_RO_HEADER_SIZE, tables.word_size)


@cython.ccall
@cython.nogil
def dereference_class_ro_field(tables: Tables, class_location: i64, field_index: i64) -> i64:
    """Dereference the field `field_index` in the class_ro_t of the class at `class_location`."""
    return dereference_field(tables, locate_class_ro_fields(tables, class_location), field_index)


@cython.ccall
@cython.nogil
def is_pointer_array(tables: Tables, location: i64, pointer_count: i64) -> bool:
    """Return whether the `pointer_count` words at `location` are all non-null pointers."""
    first_reloc: RelocId = find_pointer_reloc(tables, location)
    reloc_end: RelocId = tables.atoms.reloc_end[get_location_atom(location)]
    if pointer_count and (not first_reloc or first_reloc + pointer_count > reloc_end):
        return False
    for index in range(pointer_count):
        reloc: RelocId = first_reloc + index
        expected_offset: i64 = get_location_offset(location) + index * tables.word_size
        if tables.relocs.kind[reloc] != POINTER or tables.relocs.offset[reloc] != expected_offset:
            return False
    return True


@cython.ccall
@cython.nogil
def read_entry_count(tables: Tables, location: i64, field_count: i64) -> i64:
    """Return the entry count of the list at `location`, or -1 unless each entry consists of `field_count` pointers."""
    atom: AtomId = get_location_atom(location)
    offset: i64 = get_location_offset(location)
    if offset + LIST_HEADER_SIZE > tables.atoms.size[atom]:
        return -1
    header_offset: i64 = tables.atoms.data_offset[atom] + offset
    if load32(tables.data, header_offset) != field_count * tables.word_size:
        return -1
    entry_count: i64 = load32(tables.data, header_offset + LIST_COUNT_OFFSET)
    return entry_count if is_pointer_array(tables, location + LIST_HEADER_SIZE, entry_count * field_count) else -1


@cython.cfunc
@cython.nogil
def has_global_symbol(tables: Tables, atom: AtomId) -> bool:
    symbol: SymbolId = tables.atoms.first_symbol[atom]
    while symbol and not is_global(tables, symbol):
        symbol = tables.symbols.next_in_atom[symbol]
    return symbol != 0
