"""Decodes and applies arm64, arm64e and arm64_32 relocations, which <mach-o/arm64/reloc.h> defines."""

import cython

from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load32, sign_extend, store32
from probelink.errors import FormatError
from probelink.formats.macho.relocations import (
    ARM64_RELOC_ADDEND,
    ARM64_RELOC_AUTHENTICATED_POINTER,
    ARM64_RELOC_BRANCH26,
    ARM64_RELOC_GOT_LOAD_PAGE21,
    ARM64_RELOC_GOT_LOAD_PAGEOFF12,
    ARM64_RELOC_PAGE21,
    ARM64_RELOC_PAGEOFF12,
    ARM64_RELOC_POINTER_TO_GOT,
    ARM64_RELOC_SUBTRACTOR,
    ARM64_RELOC_TLVP_LOAD_PAGE21,
    ARM64_RELOC_TLVP_LOAD_PAGEOFF12,
    ARM64_RELOC_UNSIGNED,
    RELOCATION_SIZE,
)
from probelink.linker.arch.relocations import (
    ARM64_BRANCH26,
    ARM64_LOAD_OFFSET12,
    ARM64_PAGE21,
    ARM64_PAGE_OFFSET12,
    IS_SIGNED,
    PC_RELATIVE32,
    POINTER,
    SIGNING_FIELDS_MASK,
    SIGNING_SHIFT,
    Relocation,
    check_signed_range,
    decode_pointer,
    decode_subtractor,
    raise_invalid_fields,
    raise_misaligned_branch,
    raise_unknown_type,
    read_data_field,
    set_field_kind,
    set_operand,
    unpack_relocation,
)
from probelink.linker.model.tables import DIRECT, GOT_IF_BOUND, STUB_IF_BOUND, TLV_GOT_IF_BOUND, VIA_GOT

ADDEND_BITS = 24  # ARM64_RELOC_ADDEND stores the addend in r_symbolnum
BRANCH_BITS = 28  # the width of a b or bl displacement in bytes
PAGE_BITS = 12
PAGE_OFFSET_MASK = 0xFFF

# Instruction fields.
IMM26 = 0x03FF_FFFF
IMM19, IMM19_SHIFT = 0x7_FFFF, 5  # this field is also the immhi field of adr and adrp
IMM12, IMM12_SHIFT = 0xFFF, 10
ADR_IMMEDIATE_MASK, ADR_IMMEDIATE_BITS, ADR_IMMLO_SHIFT = 0x60FF_FFE0, 21, 29
RN_RD_MASK = 0x3FF
SIZE_SHIFT = 30  # the size field of a load or store

# Opcodes.
LOAD_STORE_MASK, LOAD_STORE = 0x3B00_0000, 0x3900_0000  # a load or store with an unsigned, scaled offset
VECTOR128_MASK, VECTOR128 = 0xC480_0000, 0x0480_0000
LDR_MASK, LDR = 0xBFC0_0000, 0xB940_0000  # an ldr into a w register or an x register
ADD_X = 0x9100_0000


@cython.cfunc
@cython.inline
@cython.nogil
def is_arm64_pair(relocation: Relocation) -> bool:
    """Return whether the unpacked entry is the first of a pair."""
    return relocation.type in (ARM64_RELOC_SUBTRACTOR, ARM64_RELOC_ADDEND)


@cython.cfunc
@cython.inline
@cython.nogil
def decode_arm64_relocation(relocation: Relocation) -> None:
    if relocation.type == ARM64_RELOC_UNSIGNED:
        decode_pointer(relocation)
    elif relocation.type == ARM64_RELOC_SUBTRACTOR:
        decode_subtractor(relocation)
    elif relocation.type == ARM64_RELOC_POINTER_TO_GOT:
        decode_pointer_to_got(relocation)
    elif relocation.type == ARM64_RELOC_AUTHENTICATED_POINTER:
        decode_signed_pointer(relocation)
    else:
        addend: i64 = 0
        if relocation.type == ARM64_RELOC_ADDEND:
            addend = sign_extend(relocation.symbol_number, ADDEND_BITS)
            unpack_relocation(relocation, relocation.entry_offset + RELOCATION_SIZE)
        classify_instruction(relocation)
        if not relocation.extern:
            raise_invalid_fields(relocation)
        set_operand(relocation, relocation.referent, addend)


@cython.cfunc
@cython.nogil
def decode_signed_pointer(relocation: Relocation) -> None:
    """Decode a pointer whose field has a 32-bit addend, then the signing fields, and has bit 63 set."""
    field_value: i64 = read_data_field(relocation)
    if not relocation.extern or relocation.size != 8 or relocation.word_size != 8:
        raise_invalid_fields(relocation)
    if field_value >= 0:
        raise FormatError(
            f"relocation at address {relocation.input_address:#x}: ARM64_RELOC_AUTHENTICATED_POINTER requires "
            f"bit 63 of its field to be set, but the field is {field_value:#x}"
        )
    relocation.kind, relocation.signing = POINTER, IS_SIGNED | field_value >> SIGNING_SHIFT & SIGNING_FIELDS_MASK
    set_operand(relocation, relocation.referent, sign_extend(field_value, SIGNING_SHIFT))


@cython.cfunc
@cython.nogil
def decode_pointer_to_got(relocation: Relocation) -> None:
    if relocation.pcrel or not relocation.extern:  # `set_field_kind` rejects an entry without r_extern
        set_field_kind(relocation, PC_RELATIVE32, VIA_GOT, True)
    else:
        decode_pointer(relocation)
        relocation.indirection = VIA_GOT
    set_operand(relocation, relocation.referent, 0)


@cython.cfunc
@cython.inline
@cython.nogil
def classify_instruction(relocation: Relocation) -> None:
    """Set the kind and indirection of `relocation` from its r_type."""
    r_type: i64 = relocation.type
    if r_type == ARM64_RELOC_BRANCH26:
        set_field_kind(relocation, ARM64_BRANCH26, STUB_IF_BOUND, True)
    elif r_type == ARM64_RELOC_PAGE21:
        set_field_kind(relocation, ARM64_PAGE21, DIRECT, True)
    elif r_type == ARM64_RELOC_PAGEOFF12:
        set_field_kind(relocation, ARM64_PAGE_OFFSET12, DIRECT, False)
    elif r_type in (ARM64_RELOC_GOT_LOAD_PAGE21, ARM64_RELOC_TLVP_LOAD_PAGE21):
        indirection: i64 = GOT_IF_BOUND if r_type == ARM64_RELOC_GOT_LOAD_PAGE21 else TLV_GOT_IF_BOUND
        set_field_kind(relocation, ARM64_PAGE21, indirection, True)
    elif r_type in (ARM64_RELOC_GOT_LOAD_PAGEOFF12, ARM64_RELOC_TLVP_LOAD_PAGEOFF12):
        indirection = GOT_IF_BOUND if r_type == ARM64_RELOC_GOT_LOAD_PAGEOFF12 else TLV_GOT_IF_BOUND
        set_field_kind(relocation, ARM64_LOAD_OFFSET12, indirection, False)
    else:
        raise_unknown_type(relocation)


@cython.cfunc
@cython.inline
@cython.nogil
def encode_adr_immediate(instruction: i64, immediate: i64) -> i64:
    """Return the adr or adrp `instruction` with `immediate` in its immlo and immhi fields."""
    immediate_fields: i64 = (immediate & 3) << ADR_IMMLO_SHIFT | (immediate >> 2 & IMM19) << IMM19_SHIFT
    return instruction & ~ADR_IMMEDIATE_MASK | immediate_fields


@cython.cfunc
@cython.inline
@cython.nogil
def get_immediate_scale(instruction: i64) -> i64:
    """Return the base-2 logarithm of the factor by which `instruction` scales its 12-bit immediate."""
    if instruction & LOAD_STORE_MASK != LOAD_STORE:
        return 0
    return 4 if instruction & VECTOR128_MASK == VECTOR128 else instruction >> SIZE_SHIFT


@cython.cfunc
@cython.inline
@cython.nogil
def encode_page_offset(instruction: i64, address: i64) -> i64:
    """Return the add, load or store `instruction` with the page offset of `address` as its immediate."""
    scale: i64 = get_immediate_scale(instruction)
    if address & (1 << scale) - 1:
        raise_misaligned_access(address, 1 << scale)
    return instruction & ~(IMM12 << IMM12_SHIFT) | (address & PAGE_OFFSET_MASK) >> scale << IMM12_SHIFT


@cython.cfunc
@cython.inline
@cython.nogil
def apply_arm64_relocation(image: U8s, offset: i64, kind: i64, indirection: i64, value: i64, address: i64) -> None:
    """Encode `value` in the instruction at `offset` in `image`, whose virtual address is `address`."""
    instruction: i64 = load32(image, offset)
    if kind == ARM64_BRANCH26:
        if (value - address) & 3:
            raise_misaligned_branch(value, address)
        instruction = instruction & ~IMM26 | check_signed_range(value - address, BRANCH_BITS) >> 2 & IMM26
    elif kind == ARM64_PAGE21:
        page_delta: i64 = check_signed_range((value >> PAGE_BITS) - (address >> PAGE_BITS), ADR_IMMEDIATE_BITS)
        instruction = encode_adr_immediate(instruction, page_delta)
    else:
        if kind == ARM64_LOAD_OFFSET12 and indirection == DIRECT:
            if instruction & LDR_MASK != LDR:
                raise_unrelaxable_instruction(instruction)
            instruction = ADD_X | instruction & RN_RD_MASK
        instruction = encode_page_offset(instruction, value)
    store32(image, offset, instruction)


@cython.cfunc
@cython.nogil
def raise_misaligned_access(address: i64, access_size: i64) -> None:
    raise FormatError(
        f"is a load or store of {access_size} bytes, but the address {address:#x} is not aligned to {access_size} bytes"
    )


@cython.cfunc
@cython.nogil
def raise_unrelaxable_instruction(instruction: i64) -> None:
    raise FormatError(f"cannot be relaxed to add: the instruction {instruction:#010x} is not an ldr")
