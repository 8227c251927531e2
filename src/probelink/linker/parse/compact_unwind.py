"""Reads __compact_unwind, and merges its entries with the FDEs into one list of unwind entries for each atom."""

import cython

from probelink.columns.sorting import sort_rows
from probelink.columns.types import i64
from probelink.columns.unaligned import load32
from probelink.errors import FormatError
from probelink.formats.macho.records import NLIST_SECT
from probelink.linker.arch.relocation_decoding import get_instruction_address
from probelink.linker.arch.relocations import NO_SYMBOL, POINTER, Operand
from probelink.linker.model.accessors import get_nlist_offset, is_code, read_nlist_value
from probelink.linker.model.ids import AtomId, InputSymbolId, SectionId, SymbolId, UnwindId
from probelink.linker.model.tables import ALT_ENTRY, COALESCED, DEFINED, NOT_IN_SYMTAB, SUBSECTIONS_VIA_SYMBOLS
from probelink.linker.parse.atoms import check_section_size, find_definition
from probelink.linker.parse.parser_state import ParserState, find_atom_by_address, format_atom, get_input_symbol
from probelink.linker.parse.relocations import decode_entry, format_entry, sort_entries

# A compact unwind entry is a function pointer, a 32-bit length, a 32-bit encoding, a personality pointer and an LSDA
# pointer.
POINTERS_PER_ENTRY = 3
LENGTH_AND_ENCODING_SIZE = 8
LENGTH_FIELD_SIZE = 4
# A key of `ParserState.unwind_rows` has the atom in its high bits, and the offset of the function in its low bits.
FUNCTION_OFFSET_BITS = 31


@cython.cfunc
@cython.inline
@cython.nogil
def get_compact_entry_size(word_size: i64) -> i64:
    return POINTERS_PER_ENTRY * word_size + LENGTH_AND_ENCODING_SIZE


@cython.cfunc
@cython.inline
@cython.nogil
def convert_to_address(state: ParserState, operand: Operand) -> None:
    """Replace a symbol in `operand` with the input address of this object's definition, even if another prevails."""
    if operand.symbol != NO_SYMBOL:
        input_symbol: InputSymbolId = get_input_symbol(state, operand.symbol)
        if state.input_symbols.kind[input_symbol] != DEFINED:
            raise_undefined_unwind_symbol(operand.symbol)
        operand.section = state.data[get_nlist_offset(state, state.obj, operand.symbol) + NLIST_SECT]
        operand.value += read_nlist_value(state, input_symbol)
        operand.symbol = NO_SYMBOL


@cython.cfunc
@cython.inline
@cython.nogil
def add_unwind_row(state: ParserState, atom: AtomId, address: i64, length: i64) -> UnwindId:
    """Add a row of `UnwindEntries` for the function at the input `address` in `atom`. Return 0 if it is COALESCED."""
    offset: i64 = address - state.atoms.input_address[atom]
    if not 0 <= offset <= state.atoms.size[atom] or offset >> FUNCTION_OFFSET_BITS:
        raise_address_outside_atom(state, atom, address, "function")
    if state.atoms.state[atom] == COALESCED:
        return 0
    unwind_row: UnwindId = state.next_unwind
    state.unwind_entries.offset[unwind_row], state.unwind_entries.length[unwind_row] = offset, length
    state.unwind_rows.keys[state.unwind_row_count] = atom << FUNCTION_OFFSET_BITS | offset
    state.unwind_rows.items[state.unwind_row_count] = unwind_row
    state.next_unwind += 1
    state.unwind_row_count += 1
    return unwind_row


@cython.cfunc
@cython.inline
@cython.nogil
def set_lsda(state: ParserState, unwind_row: UnwindId, section_ordinal: i64, address: i64) -> None:
    atom: AtomId = find_atom_by_address(state, section_ordinal, address)
    offset: i64 = address - state.atoms.input_address[atom]
    if state.atoms.state[atom] == COALESCED:
        raise_coalesced_lsda(address)
    if not 0 <= offset <= state.atoms.size[atom]:
        raise_address_outside_atom(state, atom, address, "LSDA")
    state.unwind_entries.lsda[unwind_row], state.unwind_entries.lsda_offset[unwind_row] = atom, offset


@cython.cfunc
@cython.nogil
def find_personality_symbol(state: ParserState, operand: Operand) -> SymbolId:
    """Return the symbol of the personality routine `operand`, which may be an address if this object defines it."""
    if operand.symbol != NO_SYMBOL:
        return state.input_symbols.symbol[get_input_symbol(state, operand.symbol)]
    address: i64 = get_instruction_address(state.word_size, operand.value)
    atom: AtomId = find_atom_by_address(state, operand.section, address)
    input_symbol: InputSymbolId = find_definition(state, state.atoms.section[atom], address)
    if not input_symbol:
        raise FormatError(f"the personality routine at address {address:#x} has no symbol")
    return state.input_symbols.symbol[input_symbol]


@cython.cfunc
@cython.nogil
def read_compact_unwind(state: ParserState, section: SectionId) -> None:
    """Add an unwind row for each record of `section` whose function pointer has a relocation."""
    record_size: i64 = get_compact_entry_size(state.word_size)
    lsda_field_offset: i64 = record_size - state.word_size
    personality_field_offset: i64 = lsda_field_offset - state.word_size
    check_section_size(state, section, record_size)
    sort_entries(state, section)
    record_offset: i64 = -record_size
    unwind_row: UnwindId = 0
    for entry_index in range(state.next_entry, state.entry_end):
        decode_entry(state, section, entry_index)
        field_offset: i64 = state.entries.keys[entry_index] - record_offset
        if state.relocation.kind != POINTER:
            raise_non_pointer_relocation(state, section, entry_index)
        if field_offset >= record_size and field_offset % record_size == 0:  # the function pointer of a later record
            record_offset += field_offset
            unwind_row = read_compact_entry(state, state.sections.data_offset[section] + record_offset)
        elif field_offset not in (personality_field_offset, lsda_field_offset):
            raise_non_pointer_field(state, section, entry_index)
        elif unwind_row and field_offset == lsda_field_offset:
            convert_to_address(state, state.relocation.referent)
            set_lsda(state, unwind_row, state.relocation.referent.section, state.relocation.referent.value)
        elif unwind_row:
            state.unwind_entries.personality[unwind_row] = find_personality_symbol(state, state.relocation.referent)


@cython.cfunc
@cython.inline
@cython.nogil
def read_compact_entry(state: ParserState, offset: i64) -> UnwindId:
    """Add an unwind row for the record at `offset` in `state.data`, whose function pointer is `state.relocation`."""
    convert_to_address(state, state.relocation.referent)
    address: i64 = get_instruction_address(state.word_size, state.relocation.referent.value)
    atom: AtomId = find_atom_by_address(state, state.relocation.referent.section, address)
    unwind_row: UnwindId = add_unwind_row(state, atom, address, load32(state.data, offset + state.word_size))
    if unwind_row:
        state.unwind_entries.encoding[unwind_row] = load32(state.data, offset + state.word_size + LENGTH_FIELD_SIZE)
    return unwind_row


@cython.cfunc
@cython.nogil
def add_empty_unwind_rows(state: ParserState) -> None:
    """Add a zero-length unwind row at each function symbol of an object without SUBSECTIONS_VIA_SYMBOLS.

    Otherwise a function without unwind information would inherit that of the preceding function in its atom.
    """
    for atom in range(state.objects.first_atom[state.obj], state.next_atom):
        symbol: SymbolId = state.atoms.first_symbol[atom] if is_code(state, atom) else 0
        while symbol:
            offset: i64 = state.symbols.offset[symbol]
            if not state.symbols.flags[symbol] & (ALT_ENTRY | NOT_IN_SYMTAB) and offset < state.atoms.size[atom]:
                add_unwind_row(state, atom, state.atoms.input_address[atom] + offset, 0)
            symbol = state.symbols.next_in_atom[symbol]


@cython.cfunc
@cython.nogil
def build_unwind_lists(state: ParserState) -> None:
    """Chain the unwind rows of each atom into a list that is sorted by offset and has one row for each function."""
    if state.unwind_row_count and not state.objects.flags[state.obj] & SUBSECTIONS_VIA_SYMBOLS:
        add_empty_unwind_rows(state)
    sort_rows(state.unwind_rows, 0, state.unwind_row_count)
    tail_row: UnwindId = 0
    for index in range(state.unwind_row_count):
        atom: AtomId = state.unwind_rows.keys[index] >> FUNCTION_OFFSET_BITS
        unwind_row: UnwindId = state.unwind_rows.items[index]
        offset: i64 = state.unwind_entries.offset[unwind_row]
        if not state.atoms.first_unwind[atom]:
            state.atoms.first_unwind[atom] = tail_row = unwind_row
        elif offset == state.unwind_entries.offset[tail_row]:
            merge_unwind_rows(state, tail_row, unwind_row)
        elif (
            state.unwind_entries.length[unwind_row]
            or offset >= state.unwind_entries.offset[tail_row] + state.unwind_entries.length[tail_row]
        ):
            state.unwind_entries.next_in_atom[tail_row] = unwind_row
            tail_row = unwind_row


@cython.cfunc
@cython.nogil
def merge_unwind_rows(state: ParserState, destination: UnwindId, source: UnwindId) -> None:
    """Merge `source` into `destination`, which has the same address.

    The row of an empty function yields to that of the function that follows it. Otherwise the rows are a compact
    entry and an FDE for one function, and their fields are combined. Their lengths may differ, because the compact
    entries from Apple's `ld -r` include the padding after each function.
    """
    source_length: i64 = state.unwind_entries.length[source]
    destination_length: i64 = state.unwind_entries.length[destination]
    if destination_length and not source_length:
        return
    replaces: bool = source_length != 0 and not destination_length
    state.unwind_entries.length[destination] = max(source_length, destination_length)
    if replaces or not state.unwind_entries.encoding[destination]:
        state.unwind_entries.encoding[destination] = state.unwind_entries.encoding[source]
    if replaces or not state.unwind_entries.fde[destination]:
        state.unwind_entries.fde[destination] = state.unwind_entries.fde[source]
    if replaces or not state.unwind_entries.personality[destination]:
        state.unwind_entries.personality[destination] = state.unwind_entries.personality[source]
    if replaces or not state.unwind_entries.lsda[destination]:
        state.unwind_entries.lsda[destination] = state.unwind_entries.lsda[source]
        state.unwind_entries.lsda_offset[destination] = state.unwind_entries.lsda_offset[source]


@cython.cfunc
@cython.nogil
def raise_undefined_unwind_symbol(symbol_index: i64) -> None:
    raise FormatError(f"unwind information refers to symbol index {symbol_index}, which is not defined in a section")


@cython.cfunc
@cython.nogil
def raise_address_outside_atom(state: ParserState, atom: AtomId, address: i64, field_name: str) -> None:
    raise FormatError(
        f"unwind information: {field_name} address {address:#x} is out of range "
        f"for the {state.atoms.size[atom]}-byte atom at {format_atom(state, atom)}"
    )


@cython.cfunc
@cython.nogil
def raise_coalesced_lsda(address: i64) -> None:
    raise FormatError(f"unwind information: LSDA address {address:#x} is in a coalesced weak definition")


@cython.cfunc
@cython.nogil
def raise_non_pointer_relocation(state: ParserState, section: SectionId, entry_index: i64) -> None:
    raise FormatError(
        f"{format_entry(state, section, entry_index)}: expected a pointer relocation, but it is "
        f"{'a subtractor pair with ' if state.relocation.has_subtrahend else ''}"
        f"r_type {state.relocation.type}, r_length {state.relocation.length}"
    )


@cython.cfunc
@cython.nogil
def raise_non_pointer_field(state: ParserState, section: SectionId, entry_index: i64) -> None:
    raise FormatError(
        f"{format_entry(state, section, entry_index)}: r_address {state.entries.keys[entry_index]:#x} "
        "is not the offset of a function, personality or LSDA pointer"
    )
