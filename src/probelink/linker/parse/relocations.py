"""Decodes the relocation entries of a section into rows of `Relocs` for its atoms."""

import cython

from probelink.columns.sorting import sort_rows
from probelink.columns.types import i64
from probelink.columns.unaligned import load32, load_word
from probelink.errors import FormatError
from probelink.formats.macho.constants import (
    INDIRECT_SYMBOL_ABS,
    INDIRECT_SYMBOL_LOCAL,
    S_ATTR_LIVE_SUPPORT,
    S_LAZY_SYMBOL_POINTERS,
    S_NON_LAZY_SYMBOL_POINTERS,
    S_THREAD_LOCAL_VARIABLE_POINTERS,
    SECTION_TYPE,
)
from probelink.formats.macho.records import SECTION_NRELOC, SECTION_RELOFF, SECTION_RESERVED1
from probelink.formats.macho.relocations import RELOCATION_SIZE
from probelink.linker.arch.relocation_decoding import (
    THUMB_BIT,
    decode_relocation,
    has_thumb_mode,
    is_paired_relocation,
)
from probelink.linker.arch.relocations import (
    ANY_SECTION,
    NO_SYMBOL,
    POINTER,
    SUBTRAHEND,
    Operand,
    read_relocation_address,
    unpack_relocation,
)
from probelink.linker.load.scanner import INDIRECT_SYMBOL_SIZE
from probelink.linker.model.accessors import get_section_flags, is_code, read_section_field
from probelink.linker.model.ids import AtomId, InputSymbolId, RelocId, SectionId, SymbolId
from probelink.linker.model.tables import (
    COALESCED,
    DEFINED,
    DIRECT,
    LOST_POINTER_SIGNING,
    SPLIT_AT_SYMBOLS,
    THUMB,
    TO_COALESCED,
)
from probelink.linker.parse.parser_state import (
    ParserState,
    add_reloc,
    find_atom_by_address,
    format_atom,
    format_section,
    get_input_symbol,
)
from probelink.linker.parse.thumb_functions import needs_thumb_bit


@cython.cfunc
@cython.nogil
def sort_entries(state: ParserState, section: SectionId) -> None:
    """Fill in `state.entries` with the relocation entries of `section`, omitting the second entry of each pair."""
    header_offset: i64 = state.sections.header_offset[section]
    entry_count: i64 = read_section_field(state, header_offset, SECTION_NRELOC)
    table_offset: i64 = state.objects.start[state.obj] + read_section_field(state, header_offset, SECTION_RELOFF)
    # Assemblers emit entries in descending address order, so filling the buffer backward usually sorts it.
    state.next_entry = state.entry_end = entry_count
    table_index: i64 = 0
    while table_index < entry_count:
        unpack_relocation(state.relocation, table_offset + table_index * RELOCATION_SIZE)
        state.next_entry -= 1
        state.entries.keys[state.next_entry] = read_relocation_address(state.data, state.relocation.entry_offset)
        state.entries.items[state.next_entry] = table_index
        table_index += 2 if is_paired_relocation(state.cputype, state.relocation) else 1
    if table_index > entry_count:
        raise_incomplete_pair(state, section)
    sort_rows(state.entries, state.next_entry, state.entry_end)
    if entry_count and state.entries.keys[entry_count - 1] >= state.sections.size[section]:
        raise_entry_outside_section(state, section, entry_count - 1)
    state.relocation_table_start = table_offset


@cython.cfunc
@cython.inline
@cython.nogil
def decode_entry(state: ParserState, section: SectionId, entry_index: i64) -> None:
    """Decode the relocation at `entry_index` in `state.entries` into `state.relocation`."""
    state.relocation.field_offset = state.sections.data_offset[section] + state.entries.keys[entry_index]
    state.relocation.input_address = state.sections.input_address[section] + state.entries.keys[entry_index]
    state.relocation.has_subtrahend, state.relocation.signing = False, 0
    table_index: i64 = state.entries.items[entry_index]
    unpack_relocation(state.relocation, state.relocation_table_start + table_index * RELOCATION_SIZE)
    decode_relocation(state.cputype, state.relocation)


@cython.cfunc
@cython.nogil
def read_section_relocs(state: ParserState, section: SectionId) -> None:
    sort_entries(state, section)
    section_type: i64 = state.section_kinds.flags[state.sections.kind[section]] & SECTION_TYPE
    # Without an indirect symbol table, such a section has ordinary pointers, which assembly can define with `.quad`.
    has_indirect_symbols: bool = state.objects.indirect_count[state.obj] != 0 and section_type in (
        S_NON_LAZY_SYMBOL_POINTERS,
        S_LAZY_SYMBOL_POINTERS,
        S_THREAD_LOCAL_VARIABLE_POINTERS,
    )
    if state.next_entry == state.entry_end and not has_indirect_symbols:
        return
    for atom in range(state.sections.first_atom[section], state.sections.atom_end[section]):
        read_atom_relocs(state, atom)
        if has_indirect_symbols and state.atoms.size[atom] == state.word_size:
            read_indirect_pointer(state, section, atom)


@cython.cfunc
@cython.nogil
def read_atom_relocs(state: ParserState, atom: AtomId) -> None:
    """Consume the entries of `atom` from the front of `state.entries`, and decode them unless `atom` is COALESCED."""
    section: SectionId = state.atoms.section[atom]
    atom_begin: i64 = state.atoms.input_address[atom] - state.sections.input_address[section]
    atom_size: i64 = state.atoms.size[atom]
    state.atoms.first_reloc[atom] = state.next_reloc
    state.is_live_support = get_section_flags(state, atom) & S_ATTR_LIVE_SUPPORT != 0
    while state.next_entry < state.entry_end and state.entries.keys[state.next_entry] < atom_begin + atom_size:
        if state.atoms.state[atom] != COALESCED:
            offset: i64 = state.entries.keys[state.next_entry] - atom_begin
            decode_entry(state, section, state.next_entry)
            if offset < 0 or offset + state.relocation.size > atom_size:  # an offset in removed padding is negative
                raise_field_outside_atom(state, section, atom_begin + atom_size)
            reloc: RelocId = add_reloc(state, offset, state.relocation.kind, state.relocation.indirection)
            resolve_referent(state, state.relocation.referent, reloc)
            if state.relocation.signing:
                record_signing(state, reloc)
            if state.relocation.has_subtrahend:
                resolve_referent(state, state.relocation.subtrahend, add_reloc(state, offset, SUBTRAHEND, DIRECT))
                if state.relocs.referent[reloc] < 0 and not state.relocation.scattered:
                    mark_literal_difference(state, section, -state.relocs.referent[reloc])
        state.next_entry += 1
    state.atoms.reloc_end[atom] = state.next_reloc


@cython.cfunc
@cython.nogil
def record_signing(state: ParserState, reloc: RelocId) -> None:
    if state.signs_pointers:
        state.relocs.signing[reloc] = state.relocation.signing
    else:
        state.objects.flags[state.obj] |= LOST_POINTER_SIGNING


@cython.cfunc
@cython.nogil
def mark_literal_difference(state: ParserState, section: SectionId, minuend: AtomId) -> None:
    """Record that `section` has a difference whose `minuend` was found by an address that may be inexact."""
    if state.section_kinds.split_mode[state.sections.kind[state.atoms.section[minuend]]] != SPLIT_AT_SYMBOLS:
        state.sections.has_literal_differences[section] = True


@cython.cfunc
@cython.nogil
def read_indirect_pointer(state: ParserState, section: SectionId, atom: AtomId) -> None:
    """Add a relocation for the symbol pointer `atom`, whose referent is in the indirect symbol table.

    32-bit objects contain their own GOT sections, which consist of such pointers.
    """
    first_index: i64 = read_section_field(state, state.sections.header_offset[section], SECTION_RESERVED1)
    indirect_index: i64 = first_index + atom - state.sections.first_atom[section]
    if indirect_index >= state.objects.indirect_count[state.obj]:
        raise FormatError(
            f"{format_atom(state, atom)}: indirect symbol index {indirect_index} is out of range; "
            f"nindirectsyms is {state.objects.indirect_count[state.obj]}"
        )
    symbol_index: i64 = load32(
        state.data, state.objects.indirect_table_start[state.obj] + INDIRECT_SYMBOL_SIZE * indirect_index
    )
    is_local: bool = symbol_index & INDIRECT_SYMBOL_LOCAL != 0
    if symbol_index & INDIRECT_SYMBOL_ABS or (is_local and state.atoms.reloc_end[atom] > state.atoms.first_reloc[atom]):
        return
    address: i64 = load_word(state.data, state.atoms.data_offset[atom], state.word_size) if is_local else 0
    state.relocation.referent.symbol = NO_SYMBOL if is_local else symbol_index
    state.relocation.referent.section = ANY_SECTION
    state.relocation.referent.anchor_address = state.relocation.referent.value = address
    state.next_reloc = state.atoms.first_reloc[atom]  # overwrite any relocation that the section has for this pointer
    resolve_referent(state, state.relocation.referent, add_reloc(state, 0, POINTER, DIRECT))
    state.atoms.reloc_end[atom] = state.next_reloc


@cython.cfunc
@cython.inline
@cython.nogil
def resolve_referent(state: ParserState, operand: Operand, reloc: RelocId) -> None:
    """Set the referent and the addend of `reloc` from `operand`."""
    if operand.symbol == NO_SYMBOL:
        resolve_address_referent(state, operand, reloc)
        return
    input_symbol: InputSymbolId = get_input_symbol(state, operand.symbol)
    symbol: SymbolId = state.input_symbols.symbol[input_symbol]
    if not symbol:
        raise_unlinked_symbol(operand.symbol)
    state.relocs.referent[reloc] = symbol
    # The address of a Thumb symbol includes the Thumb bit, so the addend must not.
    is_thumb: bool = state.input_symbols.flags[input_symbol] & THUMB != 0
    state.relocs.addend[reloc] = operand.value & ~THUMB_BIT if is_thumb else operand.value
    if (
        state.is_live_support
        and state.input_symbols.kind[input_symbol] == DEFINED
        and state.symbols.input_symbol[symbol] != input_symbol
    ):
        mark_coalesced_reference(state, reloc)


@cython.cfunc
@cython.nogil
def resolve_address_referent(state: ParserState, operand: Operand, reloc: RelocId) -> None:
    """Set the referent and the addend of `reloc` from an `operand` that has an input address instead of a symbol."""
    atom: AtomId = find_atom_by_address(state, operand.section, operand.anchor_address)
    addend: i64 = operand.value - state.atoms.input_address[atom]
    if state.atoms.state[atom] == COALESCED:
        if has_thumb_mode(state.cputype) and is_code(state, atom):
            addend &= ~THUMB_BIT  # the address of the prevailing symbol determines the instruction set
        state.relocs.referent[reloc], state.relocs.addend[reloc] = state.atoms.prevailing_symbol[atom], addend
        if state.is_live_support:
            mark_coalesced_reference(state, reloc)
        return
    if has_thumb_mode(state.cputype):
        anchor_offset: i64 = operand.anchor_address - state.atoms.input_address[atom]
        if needs_thumb_bit(state, state.relocs.kind[reloc], atom, anchor_offset):
            addend |= THUMB_BIT
    state.relocs.referent[reloc], state.relocs.addend[reloc] = -atom, addend


@cython.cfunc
@cython.nogil
def mark_coalesced_reference(state: ParserState, reloc: RelocId) -> None:
    """Record that `reloc` referred to a definition in the same object that does not prevail."""
    if state.relocs.indirection[reloc] == DIRECT:
        state.relocs.indirection[reloc] = TO_COALESCED


@cython.cfunc
def format_entry(state: ParserState, section: SectionId, entry_index: i64) -> str:
    """Return the prefix of an error message about the relocation at `entry_index` in `state.entries`."""
    return f"{format_section(state, section)}: relocation {state.entries.items[entry_index]}"


@cython.cfunc
@cython.nogil
def raise_incomplete_pair(state: ParserState, section: SectionId) -> None:
    raise FormatError(
        f"{format_entry(state, section, state.next_entry)}: r_type {state.relocation.type} "
        "requires a second entry, but this is the last entry"
    )


@cython.cfunc
@cython.nogil
def raise_entry_outside_section(state: ParserState, section: SectionId, entry_index: i64) -> None:
    raise FormatError(
        f"{format_entry(state, section, entry_index)}: r_address {state.entries.keys[entry_index]:#x} "
        f"is not below the section size {state.sections.size[section]:#x}"
    )


@cython.cfunc
@cython.nogil
def raise_field_outside_atom(state: ParserState, section: SectionId, atom_end: i64) -> None:
    raise FormatError(
        f"{format_entry(state, section, state.next_entry)}: the {state.relocation.size}-byte field at r_address "
        f"{state.entries.keys[state.next_entry]:#x} crosses the symbol or section boundary at {atom_end:#x}"
    )


@cython.cfunc
@cython.nogil
def raise_unlinked_symbol(symbol_index: i64) -> None:
    raise FormatError(
        f"a relocation refers to symbol index {symbol_index}, which is not linked (for example, a debug symbol)"
    )
