"""Splits the sections of an object into atoms, and assigns its symbols to them."""

import cython

from probelink.columns.sorting import find_floor_index, sort_rows
from probelink.columns.strings import get_string_length
from probelink.columns.types import i64
from probelink.columns.unaligned import load32
from probelink.errors import FormatError
from probelink.formats.macho.constants import S_REGULAR, S_THREAD_LOCAL_VARIABLES, SECTION_TYPE
from probelink.formats.macho.records import NLIST_SECT
from probelink.linker.model.accessors import get_nlist_offset, read_nlist_value
from probelink.linker.model.alignment import get_offset_p2align
from probelink.linker.model.ids import AtomId, InputSymbolId, SectionId, SectionKindId, SymbolId
from probelink.linker.model.tables import (
    ABSOLUTE,
    ALT_ENTRY,
    COALESCED,
    DEFINED,
    EXTERNAL,
    NOT_IN_SYMTAB,
    SPLIT_AT_SYMBOLS,
    SPLIT_COMPACT_UNWIND,
    SPLIT_CSTRINGS,
    SPLIT_EH_FRAME,
    SPLIT_IGNORED,
    SPLIT_RECORDS,
    SUBSECTIONS_VIA_SYMBOLS,
    UNDEFINED,
    Tables,
)
from probelink.linker.parse.parser_state import ParserState, format_section, format_unsigned

# A key of `ParserState.definitions` has the section ordinal in its high bits, and the section offset in its low bits.
OFFSET_BITS = 41
OFFSET_MASK = (1 << OFFSET_BITS) - 1
TEMPORARY_LABEL_PREFIX = ord("L")  # some assemblers leave such labels in the symbol table
WORDS_PER_DESCRIPTOR = 3  # the thunk, the key and the offset of a thread-local variable
EH_FRAME_LENGTH_SIZE = 4  # the size of the length field that starts a CIE or an FDE


@cython.cfunc
@cython.inline
@cython.nogil
def measure_record(tables: Tables, section: SectionId, split_mode: i64, offset: i64, end: i64) -> i64:
    """Return the size of the C string or __eh_frame record at `offset` in `tables.data`. `section` ends at `end`."""
    if split_mode == SPLIT_CSTRINGS:
        length: i64 = get_string_length(tables.data, offset, end)
        if length < 0:
            raise_unterminated_string(tables, section, offset)
        return length + 1
    size: i64 = EH_FRAME_LENGTH_SIZE + load32(tables.data, offset)
    if offset + size > end:
        raise_invalid_record_length(tables, section, offset)
    return size


@cython.cfunc
@cython.nogil
def split_sections(state: ParserState) -> None:
    sort_definitions(state)
    for section in range(state.first_section, state.section_end):
        split_mode: i64 = state.section_kinds.split_mode[state.sections.kind[section]]
        if split_mode not in (SPLIT_IGNORED, SPLIT_COMPACT_UNWIND):
            state.sections.first_atom[section] = state.next_atom
            if split_mode == SPLIT_AT_SYMBOLS:
                split_at_symbols(state, section)
            else:
                split_into_records(state, section, split_mode)
            state.sections.atom_end[section] = state.next_atom


@cython.cfunc
@cython.nogil
def sort_definitions(state: ParserState) -> None:
    """Fill in `state.definitions`, and define the absolute symbols, which belong to no atom."""
    state.next_definition = state.definition_end = 0
    for symbol_index in range(state.objects.symbol_count[state.obj]):
        input_symbol: InputSymbolId = state.first_input_symbol + symbol_index
        if state.input_symbols.kind[input_symbol] == ABSOLUTE:
            define_symbol(state, input_symbol, 0, read_nlist_value(state, input_symbol))
        elif state.input_symbols.kind[input_symbol] == DEFINED:
            section_ordinal: i64 = state.data[get_nlist_offset(state, state.obj, symbol_index) + NLIST_SECT]
            section: SectionId = state.first_section + section_ordinal - 1
            offset: i64 = read_nlist_value(state, input_symbol) - state.sections.input_address[section]
            if state.section_kinds.split_mode[state.sections.kind[section]] in (SPLIT_IGNORED, SPLIT_COMPACT_UNWIND):
                # The section has no atoms, so a prevailing definition in it leaves the symbol undefined.
                symbol: SymbolId = state.input_symbols.symbol[input_symbol]
                if state.symbols.input_symbol[symbol] == input_symbol:
                    state.symbols.kind[symbol] = UNDEFINED
            elif 0 <= offset <= state.sections.size[section]:
                state.definitions.keys[state.definition_end] = section_ordinal << OFFSET_BITS | offset
                state.definitions.items[state.definition_end] = input_symbol
                state.definition_end += 1
            else:
                raise_symbol_outside_section(state, symbol_index, section)
    sort_rows(state.definitions, 0, state.definition_end)


@cython.cfunc
@cython.inline
@cython.nogil
def find_definition_end(state: ParserState, section: SectionId, offset: i64) -> i64:
    """Return the index of the first unassigned definition that is at or after `offset` in `section`."""
    end_key: i64 = (section - state.first_section + 1) << OFFSET_BITS | offset
    index: i64 = state.next_definition
    while index < state.definition_end and state.definitions.keys[index] < end_key:
        index += 1
    return index


@cython.cfunc
@cython.nogil
def find_definition(state: ParserState, section: SectionId, address: i64) -> InputSymbolId:
    """Return a definition at the input `address` in `section`, or 0. A name has priority over a label."""
    offset: i64 = address - state.sections.input_address[section]
    if not 0 <= offset <= state.sections.size[section]:
        return 0
    key: i64 = (section - state.first_section + 1) << OFFSET_BITS | offset
    index: i64 = find_floor_index(state.definitions.keys, 0, state.definition_end, key)
    input_symbol: InputSymbolId = 0
    while index >= 0 and state.definitions.keys[index] == key:
        input_symbol = state.definitions.items[index]
        if not state.input_symbols.flags[input_symbol] & NOT_IN_SYMTAB:
            break
        index -= 1
    return input_symbol


@cython.cfunc
@cython.inline
@cython.nogil
def starts_atom(tables: Tables, input_symbol: InputSymbolId) -> bool:
    """Return whether a section is split at `input_symbol`. Code may fall through an ALT_ENTRY or a temporary label."""
    flags: i64 = tables.input_symbols.flags[input_symbol]
    if flags & NOT_IN_SYMTAB and tables.data[tables.input_symbols.start[input_symbol]] == TEMPORARY_LABEL_PREFIX:
        return False
    return not flags & ALT_ENTRY


@cython.cfunc
@cython.nogil
def split_at_symbols(state: ParserState, section: SectionId) -> None:
    """Add the atoms that the symbols of `section` delimit.

    Without SUBSECTIONS_VIA_SYMBOLS, only thread-local descriptors are split, and any other section is a single atom.
    """
    section_size: i64 = state.sections.size[section]
    definition_end: i64 = find_definition_end(state, section, section_size + 1)
    atom_begin: i64 = 0
    has_descriptors: bool = (
        state.section_kinds.flags[state.sections.kind[section]] & SECTION_TYPE == S_THREAD_LOCAL_VARIABLES
    )
    if state.objects.flags[state.obj] & SUBSECTIONS_VIA_SYMBOLS or has_descriptors:
        for index in range(state.next_definition, definition_end):
            offset: i64 = state.definitions.keys[index] & OFFSET_MASK
            if offset > atom_begin and starts_atom(state, state.definitions.items[index]):
                add_atom(state, section, atom_begin, offset, find_definition_end(state, section, offset))
                atom_begin = offset
    add_atom(state, section, atom_begin, section_size, definition_end)
    if has_descriptors:
        remove_descriptor_padding(state, state.sections.first_atom[section], state.next_atom)


@cython.cfunc
@cython.nogil
def remove_descriptor_padding(tables: Tables, first_atom: AtomId, atom_end: AtomId) -> None:
    """Truncate each atom to whole thread-local descriptors, because dyld reads their section as an array."""
    descriptor_size: i64 = WORDS_PER_DESCRIPTOR * tables.word_size
    for atom in range(first_atom, atom_end):
        if tables.atoms.size[atom] > descriptor_size:
            tables.atoms.size[atom] -= tables.atoms.size[atom] % descriptor_size


@cython.cfunc
@cython.nogil
def has_irregular_cfstrings(state: ParserState, section: SectionId, record_size: i64) -> bool:
    """Return whether `section` has CFStrings whose size is not `record_size`, as with -fcf-runtime-abi=swift.

    Such a section stays whole. The other records are pointers and literals, which must have their size.
    """
    section_type: i64 = state.section_kinds.flags[state.sections.kind[section]] & SECTION_TYPE
    if section_type != S_REGULAR or record_size == state.word_size or not state.sections.size[section]:
        return False
    for index in range(state.next_definition, find_definition_end(state, section, state.sections.size[section])):
        if (state.definitions.keys[index] & OFFSET_MASK) % record_size:
            return True
    return state.sections.size[section] % record_size != 0


@cython.cfunc
@cython.nogil
def split_into_records(state: ParserState, section: SectionId, split_mode: i64) -> None:
    """Add an atom for each fixed-size record, C string or __eh_frame record of `section`."""
    start, section_size = state.sections.data_offset[section], state.sections.size[section]
    record_size: i64 = state.section_kinds.record_size[state.sections.kind[section]]
    if split_mode == SPLIT_RECORDS:
        record_size = section_size if has_irregular_cfstrings(state, section, record_size) else record_size
        check_section_size(state, section, record_size)
    atom_begin: i64 = 0
    while atom_begin < section_size:
        if split_mode != SPLIT_RECORDS:
            record_size = measure_record(state, section, split_mode, start + atom_begin, start + section_size)
        atom_end: i64 = atom_begin + record_size
        add_atom(state, section, atom_begin, atom_end, find_definition_end(state, section, atom_end))
        atom_begin = atom_end
    definition_end: i64 = find_definition_end(state, section, section_size + 1)
    if not section_size or definition_end > state.next_definition:  # symbols at the end need an empty atom
        add_atom(state, section, section_size, section_size, definition_end)


@cython.cfunc
@cython.inline
@cython.nogil
def add_atom(state: ParserState, section: SectionId, begin: i64, end: i64, definition_end: i64) -> None:
    """Add an atom for offsets `begin` to `end` of `section`, with the unassigned definitions up to `definition_end`."""
    atom: AtomId = state.next_atom
    split_mode: i64 = state.section_kinds.split_mode[state.sections.kind[section]]
    state.next_atom += 1
    state.atoms.section[atom], state.atoms.input_address[atom] = section, state.sections.input_address[section] + begin
    state.atoms.data_offset[atom] = (
        state.sections.data_offset[section] + begin if state.sections.data_offset[section] else 0
    )
    state.atoms.size[atom], state.atoms.state[atom] = end - begin, state.initial_atom_state
    set_alignment(state, atom, section, begin)
    state.atoms.output_section[atom] = state.section_kinds.output_section[state.sections.kind[section]]
    prevailing_symbol: SymbolId = (
        find_prevailing_symbol(state, begin, definition_end) if split_mode == SPLIT_AT_SYMBOLS else 0
    )
    if prevailing_symbol:
        state.atoms.state[atom], state.atoms.prevailing_symbol[atom] = COALESCED, prevailing_symbol
    # `define_symbol` prepends to the atom's list of symbols, so reverse iteration sorts that list by offset.
    for index in range(definition_end - 1, state.next_definition - 1, -1):
        input_symbol: InputSymbolId = state.definitions.items[index]
        state.input_symbols.flags[input_symbol] |= NOT_IN_SYMTAB if split_mode == SPLIT_EH_FRAME else 0
        if not prevailing_symbol:
            define_symbol(state, input_symbol, atom, (state.definitions.keys[index] & OFFSET_MASK) - begin)
        elif not state.input_symbols.flags[input_symbol] & EXTERNAL:
            state.input_symbols.symbol[input_symbol] = prevailing_symbol
    state.next_definition = definition_end


@cython.cfunc
@cython.inline
@cython.nogil
def set_alignment(tables: Tables, atom: AtomId, section: SectionId, begin: i64) -> None:
    """Set the alignment of `atom`, which is at offset `begin` of `section`.

    The assembler may have aligned any byte between two symbols, so such an atom keeps its offset modulo the alignment
    of the section. For a record or a string, only the alignment of the first byte matters.
    """
    kind: SectionKindId = tables.sections.kind[section]
    p2align: i64 = min(tables.sections.p2align[section], tables.section_kinds.max_p2align[kind])
    if tables.section_kinds.split_mode[kind] != SPLIT_AT_SYMBOLS:
        p2align = get_offset_p2align(begin, p2align)
    p2align = max(p2align, tables.section_kinds.min_p2align[kind])
    tables.atoms.p2align[atom] = p2align
    modulus: i64 = begin & (1 << p2align) - 1
    if modulus:  # the column is sparse
        tables.atoms.alignment_modulus[atom] = modulus


@cython.cfunc
@cython.inline
@cython.nogil
def find_prevailing_symbol(state: ParserState, begin: i64, definition_end: i64) -> SymbolId:
    """Return the prevailing symbol if the atom at `begin` holds only non-prevailing definitions; otherwise return 0."""
    if not state.objects.flags[state.obj] & SUBSECTIONS_VIA_SYMBOLS:
        return 0
    symbol: SymbolId = 0
    for index in range(state.next_definition, definition_end):
        input_symbol: InputSymbolId = state.definitions.items[index]
        if state.definitions.keys[index] & OFFSET_MASK != begin:
            return 0
        if state.input_symbols.flags[input_symbol] & EXTERNAL:
            symbol = state.input_symbols.symbol[input_symbol]
            if state.symbols.input_symbol[symbol] == input_symbol:
                return 0
    return symbol


@cython.cfunc
@cython.inline
@cython.nogil
def define_symbol(state: ParserState, input_symbol: InputSymbolId, atom: AtomId, offset: i64) -> None:
    """Define the symbol of `input_symbol` at `offset` in `atom`, and prepend it to the symbols of `atom`.

    A local symbol gets a new row of `Symbols`. An external definition that does not prevail is ignored.
    """
    symbol: SymbolId = state.input_symbols.symbol[input_symbol]
    if not state.input_symbols.flags[input_symbol] & EXTERNAL:
        symbol = state.input_symbols.symbol[input_symbol] = state.next_local_symbol
        state.next_local_symbol += 1
        state.symbols.input_symbol[symbol] = input_symbol
        state.symbols.kind[symbol] = state.input_symbols.kind[input_symbol]
        state.symbols.flags[symbol] = state.input_symbols.flags[input_symbol]
    elif state.symbols.input_symbol[symbol] != input_symbol:
        return
    state.symbols.atom[symbol], state.symbols.offset[symbol] = atom, offset
    if atom:
        state.symbols.next_in_atom[symbol] = state.atoms.first_symbol[atom]
        state.atoms.first_symbol[atom] = symbol


@cython.cfunc
@cython.nogil
def check_section_size(tables: Tables, section: SectionId, record_size: i64) -> None:
    if tables.sections.size[section] % record_size:
        raise FormatError(
            f"{format_section(tables, section)}: size {tables.sections.size[section]} "
            f"is not a multiple of the record size {record_size}"
        )


@cython.cfunc
@cython.nogil
def raise_unterminated_string(tables: Tables, section: SectionId, offset: i64) -> None:
    section_offset: i64 = offset - tables.sections.data_offset[section]
    raise FormatError(f"{format_section(tables, section)}+{section_offset:#x}: the string is not NUL-terminated")


@cython.cfunc
@cython.nogil
def raise_invalid_record_length(tables: Tables, section: SectionId, offset: i64) -> None:
    section_offset: i64 = offset - tables.sections.data_offset[section]
    raise FormatError(
        f"{format_section(tables, section)}+{section_offset:#x}: record length {load32(tables.data, offset)} "
        f"extends past the section size {tables.sections.size[section]}"
    )


@cython.cfunc
@cython.nogil
def raise_symbol_outside_section(state: ParserState, symbol_index: i64, section: SectionId) -> None:
    n_value: i64 = read_nlist_value(state, state.first_input_symbol + symbol_index)
    raise FormatError(
        f"symbol {symbol_index}: n_value {format_unsigned(n_value)} is outside {format_section(state, section)} "
        f"(addr {state.sections.input_address[section]:#x}, size {state.sections.size[section]:#x})"
    )
