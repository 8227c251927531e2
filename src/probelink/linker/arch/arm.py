"""Decodes and applies 32-bit ARM and Thumb relocations, which <mach-o/arm/reloc.h> defines.

Bit 0 of a code address is set if the code is Thumb. A 32-bit Thumb instruction is loaded as one little-endian word, so
its first halfword is in the low 16 bits.
"""

import cython

from probelink.columns.types import MASK32, U8s, i64
from probelink.columns.unaligned import load32, sign_extend, store32
from probelink.errors import FormatError
from probelink.formats.macho.relocations import (
    ARM_RELOC_BR24,
    ARM_RELOC_HALF,
    ARM_RELOC_HALF_SECTDIFF,
    ARM_RELOC_LOCAL_SECTDIFF,
    ARM_RELOC_PAIR,
    ARM_RELOC_SECTDIFF,
    ARM_RELOC_VANILLA,
    ARM_THUMB_RELOC_BR22,
    RELOCATION_SIZE,
)
from probelink.linker.arch.relocations import (
    ARM_BRANCH24,
    ARM_HALF,
    DIFFERENCE32,
    HALF_DIFFERENCE,
    HALF_HIGH,
    HALF_THUMB,
    R_LENGTH_32,
    THUMB_BRANCH22,
    Relocation,
    check_signed_range,
    decode_pointer,
    raise_invalid_fields,
    raise_misaligned_branch,
    raise_unknown_type,
    read_data_field,
    read_relocation_address,
    set_field_kind,
    set_operand,
    unpack_relocation,
)
from probelink.linker.model.tables import DIRECT, STUB_IF_BOUND

THUMB_BIT = 1

ARM_PC_BIAS = 8  # the PC reads as the address of the instruction plus this value
ARM_BRANCH_BITS = 26  # the width of a branch displacement in bytes
IMM24 = 0x00FF_FFFF
ARM_BL = 0xEB00_0000  # the opcode of an unconditional bl
ARM_BLX_MASK, ARM_BLX = 0xFE00_0000, 0xFA00_0000
ARM_BLX_H_SHIFT = 24  # the H bit of blx, which is bit 1 of the displacement
ARM_MOVW_IMMEDIATE_MASK = 0x000F_0FFF  # imm4 and imm12

THUMB_PC_BIAS = 4
THUMB_BRANCH_BITS = 25
THUMB_BRANCH_MASK = 0xD000_F800
THUMB_B, THUMB_BL, THUMB_BLX = 0x9000_F000, 0xD000_F000, 0xC000_F000
THUMB_S_SHIFT, THUMB_J1_SHIFT, THUMB_J2_SHIFT = 10, 29, 27
THUMB_MOVW_IMMEDIATE_MASK = 0x70FF_040F  # imm4, i, imm3 and imm8


@cython.cfunc
@cython.inline
@cython.nogil
def is_arm_pair(relocation: Relocation) -> bool:
    """Return whether an ARM_RELOC_PAIR entry follows the unpacked entry."""
    return relocation.type in (ARM_RELOC_SECTDIFF, ARM_RELOC_LOCAL_SECTDIFF, ARM_RELOC_HALF, ARM_RELOC_HALF_SECTDIFF)


@cython.cfunc
@cython.nogil
def decode_arm_relocation(relocation: Relocation) -> None:
    if relocation.type == ARM_RELOC_VANILLA:
        decode_pointer(relocation)
    elif relocation.type == ARM_RELOC_BR24:
        set_field_kind(relocation, ARM_BRANCH24, STUB_IF_BOUND, True)
        instruction: i64 = load32(relocation.data, relocation.field_offset)
        set_branch_operand(relocation, decode_arm_branch(instruction, relocation.input_address), ARM_BRANCH_BITS)
    elif relocation.type == ARM_THUMB_RELOC_BR22:
        set_field_kind(relocation, THUMB_BRANCH22, STUB_IF_BOUND, True)
        instruction = load32(relocation.data, relocation.field_offset)
        set_branch_operand(relocation, decode_thumb_branch(instruction, relocation.input_address), THUMB_BRANCH_BITS)
    elif relocation.type in (ARM_RELOC_SECTDIFF, ARM_RELOC_LOCAL_SECTDIFF):
        if relocation.length != R_LENGTH_32:
            raise_invalid_fields(relocation)
        relocation.kind = DIFFERENCE32
        decode_difference(relocation, read_data_field(relocation))
    elif relocation.type in (ARM_RELOC_HALF, ARM_RELOC_HALF_SECTDIFF):
        decode_half_relocation(relocation)
    else:
        raise_unknown_type(relocation)


@cython.cfunc
@cython.inline
@cython.nogil
def set_branch_operand(relocation: Relocation, destination: i64, bit_count: i64) -> None:
    """Set the referent of a branch from its decoded `destination`.

    An external branch is encoded as if its symbol were at address 0. That displacement wraps modulo `bit_count` bits
    in an object that is larger than the branch range.
    """
    value: i64 = sign_extend(destination, bit_count) if relocation.extern else destination
    set_operand(relocation, relocation.referent, value)


@cython.cfunc
@cython.nogil
def decode_difference(relocation: Relocation, field_value: i64) -> None:
    """Decode two scattered entries that hold the addresses A and B. `field_value` is A - B plus a constant."""
    is_first_scattered: bool = relocation.scattered
    set_operand(relocation, relocation.referent, 0)
    unpack_relocation(relocation, relocation.entry_offset + RELOCATION_SIZE)
    if relocation.type != ARM_RELOC_PAIR or not (is_first_scattered and relocation.scattered):
        raise_unpaired_difference(relocation, is_first_scattered)
    set_operand(relocation, relocation.subtrahend, relocation.symbol_number)
    relocation.referent.value = field_value + relocation.symbol_number
    relocation.has_subtrahend = True


@cython.cfunc
@cython.nogil
def decode_half_relocation(relocation: Relocation) -> None:
    """Decode the relocation of a movw or movt.

    Its r_length holds HALF_HIGH and HALF_THUMB. The r_address of its PAIR entry holds the other 16 bits of the value.
    """
    relocation.kind, relocation.indirection, relocation.size = ARM_HALF | relocation.length, DIRECT, 4
    half: i64 = decode_half_immediate(load32(relocation.data, relocation.field_offset), relocation.kind)
    other_half: i64 = read_relocation_address(relocation.data, relocation.entry_offset + RELOCATION_SIZE) & 0xFFFF
    value: i64 = sign_extend(half << 16 | other_half if relocation.kind & HALF_HIGH else other_half << 16 | half, 32)
    if relocation.type == ARM_RELOC_HALF:
        set_operand(relocation, relocation.referent, value if relocation.extern else value & MASK32)
    else:
        relocation.kind |= HALF_DIFFERENCE
        decode_difference(relocation, value)


@cython.cfunc
@cython.inline
@cython.nogil
def decode_half_immediate(instruction: i64, kind: i64) -> i64:
    """Return the 16-bit immediate of the movw or movt `instruction`."""
    if kind & HALF_THUMB:  # imm4:i:imm3:imm8
        high_byte: i64 = (instruction & 0xF) << 12 | instruction << 1 & 0x800 | instruction >> 20 & 0x700
        return high_byte | instruction >> 16 & 0xFF
    return instruction >> 4 & 0xF000 | instruction & 0xFFF  # imm4:imm12


@cython.cfunc
@cython.inline
@cython.nogil
def decode_arm_branch(instruction: i64, address: i64) -> i64:
    """Return the destination of the ARM branch `instruction` at `address`, without the Thumb bit."""
    h_bit: i64 = instruction >> ARM_BLX_H_SHIFT & 1 if instruction & ARM_BLX_MASK == ARM_BLX else 0
    return address + ARM_PC_BIAS + sign_extend(instruction, 24) * 4 + h_bit * 2


@cython.cfunc
@cython.inline
@cython.nogil
def decode_thumb_branch(instruction: i64, address: i64) -> i64:
    """Return the destination of the Thumb branch `instruction` at `address`, without the Thumb bit."""
    opcode: i64 = instruction & THUMB_BRANCH_MASK
    if opcode not in (THUMB_B, THUMB_BL, THUMB_BLX):
        raise_invalid_thumb_branch(instruction, address)
    # The displacement is S:I1:I2:imm10:imm11:0, where I1 = NOT(J1 XOR S) and I2 = NOT(J2 XOR S).
    sign: i64 = instruction >> THUMB_S_SHIFT & 1
    i1_bit: i64 = instruction >> THUMB_J1_SHIFT & 1 ^ sign ^ 1
    i2_bit: i64 = instruction >> THUMB_J2_SHIFT & 1 ^ sign ^ 1
    low_bits: i64 = (instruction & 0x3FF) << 12 | instruction >> 15 & 0xFFE
    displacement: i64 = sign_extend(sign << 24 | i1_bit << 23 | i2_bit << 22 | low_bits, THUMB_BRANCH_BITS)
    destination: i64 = address + THUMB_PC_BIAS + displacement
    # Align the destination instead of the PC: ld64 -r can emit a blx whose displacement is not a multiple of 4.
    return destination & ~3 if opcode == THUMB_BLX else destination


@cython.ccall
@cython.inline
@cython.nogil
def can_encode_as_blx(kind: i64, instruction: i64) -> bool:
    """Return whether a branch can be encoded as blx, which switches between ARM and Thumb. Only bl and blx can."""
    if kind == THUMB_BRANCH22:
        return instruction & THUMB_BRANCH_MASK != THUMB_B
    return instruction & ~IMM24 == ARM_BL or instruction & ARM_BLX_MASK == ARM_BLX


@cython.cfunc
@cython.nogil
def encode_arm_branch(instruction: i64, destination: i64, address: i64) -> i64:
    """Return the ARM `instruction` at `address` as a branch to `destination`. A call to Thumb code becomes blx."""
    displacement: i64 = check_signed_range((destination & ~THUMB_BIT) - address - ARM_PC_BIAS, ARM_BRANCH_BITS)
    opcode: i64 = ARM_BL if instruction & ARM_BLX_MASK == ARM_BLX else instruction & ~IMM24
    if destination & THUMB_BIT:
        opcode = ARM_BLX | (displacement >> 1 & 1) << ARM_BLX_H_SHIFT
    elif displacement & 3:
        raise_misaligned_branch(destination, address)
    return opcode | displacement >> 2 & IMM24


@cython.cfunc
@cython.nogil
def encode_thumb_branch(instruction: i64, destination: i64, address: i64) -> i64:
    """Return the Thumb `instruction` at `address` as a branch to `destination`. A call to ARM code becomes blx."""
    opcode: i64 = THUMB_B if instruction & THUMB_BRANCH_MASK == THUMB_B else THUMB_BL
    pc: i64 = address + THUMB_PC_BIAS
    if not destination & THUMB_BIT:
        if destination & 3:
            raise_misaligned_branch(destination, address)
        opcode, pc = THUMB_BLX, pc & ~3
    displacement: i64 = check_signed_range((destination & ~THUMB_BIT) - pc, THUMB_BRANCH_BITS)
    sign: i64 = displacement >> 24 & 1
    j1_bit: i64 = displacement >> 23 & 1 ^ sign ^ 1
    j2_bit: i64 = displacement >> 22 & 1 ^ sign ^ 1
    immediates: i64 = displacement >> 12 & 0x3FF | (displacement >> 1 & 0x7FF) << 16  # imm10 and imm11
    return opcode | sign << THUMB_S_SHIFT | j1_bit << THUMB_J1_SHIFT | j2_bit << THUMB_J2_SHIFT | immediates


@cython.cfunc
@cython.nogil
def encode_half_immediate(instruction: i64, kind: i64, value: i64) -> i64:
    """Return the movw or movt `instruction` with the 16 bits of `value` that `kind` selects as its immediate."""
    half: i64 = (value >> 16 if kind & HALF_HIGH else value) & 0xFFFF
    if kind & HALF_THUMB:
        immediate: i64 = half >> 12 | (half & 0x800) >> 1 | (half & 0x700) << 20 | (half & 0xFF) << 16
        return instruction & ~THUMB_MOVW_IMMEDIATE_MASK | immediate
    return instruction & ~ARM_MOVW_IMMEDIATE_MASK | (half & 0xF000) << 4 | half & 0xFFF


@cython.cfunc
@cython.inline
@cython.nogil
def apply_arm_relocation(image: U8s, offset: i64, kind: i64, value: i64, address: i64) -> None:
    """Encode `value` in the instruction at `offset` in `image`, whose virtual address is `address`."""
    instruction: i64 = load32(image, offset)
    if kind == ARM_BRANCH24:
        store32(image, offset, encode_arm_branch(instruction, value, address))
    elif kind == THUMB_BRANCH22:
        store32(image, offset, encode_thumb_branch(instruction, value, address))
    else:
        store32(image, offset, encode_half_immediate(instruction, kind, value))


@cython.cfunc
@cython.nogil
def raise_unpaired_difference(relocation: Relocation, is_first_scattered: bool) -> None:
    raise FormatError(
        f"relocation at address {relocation.input_address:#x}: a scattered SECTDIFF and a scattered PAIR are required, "
        f"but the first entry has r_scattered {is_first_scattered:d}, "
        f"and the second has r_scattered {relocation.scattered:d} and r_type {relocation.type}"
    )


@cython.cfunc
@cython.nogil
def raise_invalid_thumb_branch(instruction: i64, address: i64) -> None:
    raise FormatError(
        f"relocation at address {address:#x}: "
        f"ARM_THUMB_RELOC_BR22 requires a b.w, bl or blx instruction, not {instruction:#010x}"
    )
