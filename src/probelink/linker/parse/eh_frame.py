"""Reads the CIEs and FDEs of __eh_frame, whose format is in "Exception Frames" in the Linux Standard Base.

Assemblers resolve most pointers in an FDE without a relocation, and relocate the others against labels in other
records. The parser therefore evaluates each pointer to an input address, and creates a new relocation for it.

The parameter `first_entry` is the index in `ParserState.entries` of the first relocation of the current FDE.
"""

import cython

from probelink.columns.leb128 import consume_bytes, read_byte, read_sleb, read_uleb
from probelink.columns.sorting import find_floor_index
from probelink.columns.types import i64
from probelink.columns.unaligned import load32, load64, sign_extend
from probelink.errors import FormatError
from probelink.linker.arch.relocation_decoding import get_instruction_address
from probelink.linker.arch.relocations import ANY_SECTION, CIE_POINTER, PC_RELATIVE32, PC_RELATIVE64
from probelink.linker.model.ids import AtomId, RelocId, SectionId, UnwindId
from probelink.linker.model.tables import DIRECT, VIA_GOT
from probelink.linker.parse.atoms import EH_FRAME_LENGTH_SIZE
from probelink.linker.parse.compact_unwind import add_unwind_row, convert_to_address, set_lsda
from probelink.linker.parse.parser_state import ParserState, add_reloc, find_atom_by_address, format_atom
from probelink.linker.parse.relocations import decode_entry, format_entry, read_atom_relocs, sort_entries
from probelink.linker.parse.thumb_functions import get_thumb_bit

MAX_RELOCS_PER_FDE = 3  # an FDE refers to its CIE, its function and its LSDA
# A record starts with its length and a CIE pointer, which is 0 in a CIE.
CIE_POINTER_OFFSET = EH_FRAME_LENGTH_SIZE
CIE_POINTER_SIZE = 4
RECORD_HEADER_SIZE = CIE_POINTER_OFFSET + CIE_POINTER_SIZE
NULL_ADDRESS = -1  # the result of reading a null pointer; 0 is a valid input address

# Pointer encodings.
DW_EH_PE_FORMAT_MASK = 0x0F
DW_EH_PE_ABSPTR = 0x0
DW_EH_PE_UDATA4 = 0x3
DW_EH_PE_UDATA8 = 0x4
DW_EH_PE_SDATA4 = 0xB
DW_EH_PE_SDATA8 = 0xC
DW_EH_PE_APPLICATION_MASK = 0x70
DW_EH_PE_PCREL = 0x10
DW_EH_PE_OMIT = 0xFF

# The characters of the augmentation string of a CIE, each named for the field that it adds.
AUGMENTATION_LENGTH = ord("z")
AUGMENTATION_PERSONALITY = ord("P")
AUGMENTATION_LSDA_ENCODING = ord("L")
AUGMENTATION_FDE_ENCODING = ord("R")


@cython.cfunc
@cython.nogil
def read_eh_frame(state: ParserState, section: SectionId) -> None:
    sort_entries(state, section)
    state.cie = 0
    for atom in range(state.sections.first_atom[section], state.sections.atom_end[section]):
        has_header: bool = state.atoms.size[atom] >= RECORD_HEADER_SIZE  # false for a terminator
        if has_header and is_cie(state, atom):
            read_atom_relocs(state, atom)
            read_cie(state, atom)
            continue
        first_entry: i64 = state.next_entry
        atom_end: i64 = state.atoms.input_address[atom] + state.atoms.size[atom] - state.sections.input_address[section]
        while state.next_entry < state.entry_end and state.entries.keys[state.next_entry] < atom_end:
            state.next_entry += 1
        if has_header:
            state.atoms.first_reloc[atom] = state.next_reloc
            read_fde(state, atom, first_entry)
            state.atoms.reloc_end[atom] = state.next_reloc


@cython.cfunc
@cython.inline
@cython.nogil
def is_cie(state: ParserState, record: AtomId) -> bool:
    return load32(state.data, state.atoms.data_offset[record] + CIE_POINTER_OFFSET) == 0


@cython.cfunc
@cython.nogil
def seek_record_body(state: ParserState, record: AtomId) -> None:
    state.cursor.offset = state.atoms.data_offset[record] + RECORD_HEADER_SIZE
    state.cursor.end = state.atoms.data_offset[record] + state.atoms.size[record]


@cython.cfunc
@cython.nogil
def get_pointer_size(state: ParserState, encoding: i64) -> i64:
    """Return the size of a pointer with `encoding`, which is a field of `state.cie`, or 0 if it is omitted."""
    if encoding == DW_EH_PE_OMIT:
        return 0
    if encoding & DW_EH_PE_APPLICATION_MASK == DW_EH_PE_PCREL:
        value_format: i64 = encoding & DW_EH_PE_FORMAT_MASK
        if value_format == DW_EH_PE_ABSPTR:
            return state.word_size
        if value_format in (DW_EH_PE_UDATA4, DW_EH_PE_SDATA4):
            return 4
        if value_format in (DW_EH_PE_UDATA8, DW_EH_PE_SDATA8):
            return 8
    raise FormatError(
        f"{format_atom(state, state.cie)}: pointer encoding {encoding:#04x} is not PC-relative with 4 or 8 bytes"
    )


@cython.cfunc
@cython.nogil
def read_cie(state: ParserState, cie: AtomId) -> None:
    """Make `cie` the current CIE, and read the sizes of the function and LSDA pointers of its FDEs."""
    state.cie, state.function_pointer_size, state.lsda_pointer_size = cie, 0, 0
    seek_record_body(state, cie)
    version: i64 = read_byte(state.cursor)
    augmentation_start: i64 = state.cursor.offset
    while read_byte(state.cursor):
        pass
    augmentation_end: i64 = state.cursor.offset
    read_uleb(state.cursor)  # code alignment factor
    read_sleb(state.cursor)  # data alignment factor
    _return_address_register: i64 = read_byte(state.cursor) if version == 1 else read_uleb(state.cursor)
    for offset in range(augmentation_start, augmentation_end):
        if state.data[offset] == AUGMENTATION_LENGTH:
            read_uleb(state.cursor)
        elif state.data[offset] == AUGMENTATION_PERSONALITY:
            consume_bytes(state.cursor, get_pointer_size(state, read_byte(state.cursor)))
        elif state.data[offset] == AUGMENTATION_LSDA_ENCODING:
            state.lsda_pointer_size = get_pointer_size(state, read_byte(state.cursor))
        elif state.data[offset] == AUGMENTATION_FDE_ENCODING:
            state.function_pointer_size = get_pointer_size(state, read_byte(state.cursor))


@cython.cfunc
@cython.nogil
def evaluate_field(state: ParserState, fde: AtomId, offset: i64, size: i64, first_entry: i64) -> i64:
    """Return the value of the `size`-byte field of `fde` at `offset` in `state.data`, with any relocation applied."""
    section: SectionId = state.atoms.section[fde]
    section_offset: i64 = offset - state.sections.data_offset[section]
    entry: i64 = find_floor_index(state.entries.keys, first_entry, state.next_entry, section_offset)
    if entry < first_entry or state.entries.keys[entry] != section_offset:
        return load64(state.data, offset) if size == 8 else sign_extend(load32(state.data, offset), 32)
    decode_entry(state, section, entry)
    if not state.relocation.has_subtrahend:
        raise_non_difference_relocation(state, section, entry)
    convert_to_address(state, state.relocation.referent)
    convert_to_address(state, state.relocation.subtrahend)
    return state.relocation.referent.value - state.relocation.subtrahend.value


@cython.cfunc
@cython.nogil
def read_pointer(state: ParserState, fde: AtomId, size: i64, first_entry: i64) -> i64:
    """Read a `size`-byte PC-relative pointer of `fde`, add its relocation, and return the input address it holds."""
    data_offset: i64 = consume_bytes(state.cursor, size)
    displacement: i64 = evaluate_field(state, fde, data_offset, size, first_entry)
    if not displacement:
        return NULL_ADDRESS
    field_offset: i64 = data_offset - state.atoms.data_offset[fde]
    address: i64 = state.atoms.input_address[fde] + field_offset + displacement
    referent_atom: AtomId = find_atom_by_address(state, ANY_SECTION, address)
    reloc: RelocId = add_reloc(state, field_offset, PC_RELATIVE64 if size == 8 else PC_RELATIVE32, DIRECT)
    addend: i64 = address - state.atoms.input_address[referent_atom]
    state.relocs.referent[reloc] = -referent_atom
    state.relocs.addend[reloc] = addend | get_thumb_bit(state, referent_atom, addend)
    return address


@cython.cfunc
@cython.nogil
def read_cie_pointer(state: ParserState, fde: AtomId, first_entry: i64) -> None:
    """Make the CIE of `fde` the current CIE, and add the relocation for the CIE pointer."""
    data_offset: i64 = state.atoms.data_offset[fde] + CIE_POINTER_OFFSET
    cie_pointer: i64 = evaluate_field(state, fde, data_offset, CIE_POINTER_SIZE, first_entry)
    address: i64 = state.atoms.input_address[fde] + CIE_POINTER_OFFSET - cie_pointer
    cie: AtomId = find_atom_by_address(state, state.atoms.section[fde] - state.first_section + 1, address)
    if cie >= fde or state.atoms.input_address[cie] != address or not is_cie(state, cie):
        raise_invalid_cie_pointer(state, fde, cie_pointer)
    if cie != state.cie:
        read_cie(state, cie)
    if not state.function_pointer_size:
        raise FormatError(f"{format_atom(state, cie)}: the CIE has no augmentation R with a PC-relative encoding")
    state.relocs.referent[add_reloc(state, CIE_POINTER_OFFSET, CIE_POINTER, DIRECT)] = -cie


@cython.cfunc
@cython.nogil
def read_fde(state: ParserState, fde: AtomId, first_entry: i64) -> None:
    """Add the relocations of `fde`, and an unwind row for its function."""
    read_cie_pointer(state, fde, first_entry)
    seek_record_body(state, fde)
    pointer_size: i64 = state.function_pointer_size
    pc_begin: i64 = read_pointer(state, fde, pointer_size, first_entry)
    pc_range: i64 = evaluate_field(state, fde, consume_bytes(state.cursor, pointer_size), pointer_size, first_entry)
    function_atom: AtomId = find_atom_by_address(state, ANY_SECTION, pc_begin)
    function_address: i64 = get_instruction_address(state.word_size, pc_begin)
    unwind_row: UnwindId = add_unwind_row(state, function_atom, function_address, pc_range)
    if not unwind_row:
        return
    state.unwind_entries.fde[unwind_row] = fde
    personality_reloc: RelocId = state.atoms.first_reloc[state.cie]
    if personality_reloc < state.atoms.reloc_end[state.cie] and state.relocs.indirection[personality_reloc] == VIA_GOT:
        state.unwind_entries.personality[unwind_row] = state.relocs.referent[personality_reloc]
    augmentation_length: i64 = read_uleb(state.cursor)
    if augmentation_length and state.lsda_pointer_size:
        lsda_address: i64 = read_pointer(state, fde, state.lsda_pointer_size, first_entry)
        if lsda_address != NULL_ADDRESS:
            set_lsda(state, unwind_row, ANY_SECTION, lsda_address)


@cython.cfunc
@cython.nogil
def raise_non_difference_relocation(state: ParserState, section: SectionId, entry: i64) -> None:
    raise FormatError(
        f"{format_entry(state, section, entry)}: r_type {state.relocation.type} in an FDE "
        "is not a difference of two addresses"
    )


@cython.cfunc
@cython.nogil
def raise_invalid_cie_pointer(state: ParserState, fde: AtomId, cie_pointer: i64) -> None:
    raise FormatError(f"{format_atom(state, fde)}: CIE pointer {cie_pointer:#x} does not refer to a preceding CIE")
