"""The per-thread state that the steps of parsing an object share, and the lookups that use it."""

import os

import cython

from probelink.columns.leb128 import Cursor
from probelink.columns.sorting import SortBuffer, find_floor_index
from probelink.columns.types import MASK64, i64
from probelink.errors import FormatError
from probelink.formats.macho.records import SECTION_NAME_SIZE
from probelink.linker.arch.relocations import ANY_SECTION, Relocation
from probelink.linker.model.ids import AtomId, InputSymbolId, ObjectId, RelocId, SectionId, SymbolId, UnwindId
from probelink.linker.model.tables import Tables


@cython.cclass
class ParserState(Tables):
    initial_atom_state: i64  # DEAD if dead stripping follows, and otherwise LIVE

    # The current object.
    obj: ObjectId
    first_input_symbol: InputSymbolId
    first_section: SectionId
    section_end: SectionId

    # The next free row of each table.
    next_local_symbol: SymbolId
    next_atom: AtomId
    next_reloc: RelocId
    next_unwind: UnwindId

    # The input symbols that the object defines in sections, keyed by section ordinal and offset.
    definitions: SortBuffer
    next_definition: i64  # the index of the first item that is not yet assigned to an atom
    definition_end: i64

    # The relocation entries of the current section: indexes into its relocation table, keyed by r_address.
    entries: SortBuffer
    next_entry: i64  # the index of the first item that is not yet assigned to an atom
    entry_end: i64
    relocation_table_start: i64  # the offset of the section's relocation table in `data`
    relocation: Relocation  # the entry that was decoded last
    is_live_support: bool  # whether the current atom is in a section with S_ATTR_LIVE_SUPPORT

    # The object's rows of `UnwindEntries`, keyed by atom and offset.
    unwind_rows: SortBuffer
    unwind_row_count: i64

    # The CIE that was parsed last, and the pointer sizes that it specifies for its FDEs.
    cie: AtomId
    function_pointer_size: i64
    lsda_pointer_size: i64
    cursor: Cursor


@cython.ccall
def read_section_name(tables: Tables, header_offset: i64) -> tuple[str, str]:
    """Return the segment name and the section name from the section header at `header_offset`."""
    name_fields = bytes(tables.data[header_offset : header_offset + 2 * SECTION_NAME_SIZE])
    section_name = os.fsdecode(name_fields[:SECTION_NAME_SIZE].partition(b"\0")[0])
    segment_name = os.fsdecode(name_fields[SECTION_NAME_SIZE:].partition(b"\0")[0])
    return segment_name, section_name


@cython.cfunc
def format_unsigned(value: int) -> str:
    """Return in hexadecimal the unsigned 64-bit field that was loaded as the signed `value`."""
    return hex(value & MASK64)


@cython.cfunc
def format_section(tables: Tables, section: SectionId) -> str:
    """Return the prefix of an error message about `section`."""
    return "section " + ",".join(read_section_name(tables, tables.sections.header_offset[section]))


@cython.cfunc
def format_atom(tables: Tables, atom: AtomId) -> str:
    """Return the prefix of an error message about `atom`: its section, and its offset in that section."""
    section: SectionId = tables.atoms.section[atom]
    offset: i64 = tables.atoms.input_address[atom] - tables.sections.input_address[section]
    return f"{format_section(tables, section)}+{offset:#x}"


@cython.cfunc
@cython.nogil
def find_section_by_address(state: ParserState, address: i64) -> SectionId:
    """Return the linked section that contains the input `address`, or else one that ends there, or else 0."""
    matching_section: SectionId = 0
    for section in range(state.first_section, state.section_end):
        offset: i64 = address - state.sections.input_address[section]
        if 0 <= offset <= state.sections.size[section] and state.sections.first_atom[section]:
            matching_section = section
            if offset < state.sections.size[section]:
                break
    return matching_section


@cython.cfunc
@cython.inline
@cython.nogil
def find_atom_by_address(state: ParserState, section_ordinal: i64, address: i64) -> AtomId:
    """Return the atom that contains, or is nearest to, the input `address` in the section `section_ordinal`.

    The ordinal counts from 1. If it is ANY_SECTION, `address` determines the section.
    """
    section: SectionId = state.first_section + section_ordinal - 1
    if section_ordinal == ANY_SECTION:
        section = find_section_by_address(state, address)
    if section >= state.section_end or not state.sections.first_atom[section]:
        raise_invalid_section(section_ordinal, address)
    first_atom: AtomId = state.sections.first_atom[section]
    atom: AtomId = find_floor_index(state.atoms.input_address, first_atom, state.sections.atom_end[section], address)
    return max(first_atom, atom)


@cython.cfunc
@cython.inline
@cython.nogil
def get_input_symbol(state: ParserState, symbol_index: i64) -> InputSymbolId:
    """Return the input symbol for `symbol_index`, which is a relocation's index into the object's symbol table."""
    if symbol_index >= state.objects.symbol_count[state.obj]:
        raise_invalid_symbol_index(symbol_index, state.objects.symbol_count[state.obj])
    return state.first_input_symbol + symbol_index


@cython.cfunc
@cython.inline
@cython.nogil
def add_reloc(state: ParserState, offset: i64, kind: i64, indirection: i64) -> RelocId:
    """Append a row to `Relocs`. The caller sets its referent and addend."""
    reloc: RelocId = state.next_reloc
    state.relocs.offset[reloc], state.relocs.kind[reloc], state.relocs.indirection[reloc] = offset, kind, indirection
    state.next_reloc += 1
    return reloc


# Here and in the other parser modules, a `raise_` function keeps message formatting out of a hot loop.


@cython.cfunc
@cython.nogil
def raise_invalid_section(section_ordinal: i64, address: i64) -> None:
    if section_ordinal == ANY_SECTION:
        raise FormatError(
            f"a relocation refers to address {format_unsigned(address)}, which is not in a linked section"
        )
    raise FormatError(f"a relocation refers to section ordinal {section_ordinal}, which is out of range or not linked")


@cython.cfunc
@cython.nogil
def raise_invalid_symbol_index(symbol_index: i64, symbol_count: i64) -> None:
    raise FormatError(f"a relocation refers to symbol index {symbol_index}, but nsyms is {symbol_count}")
