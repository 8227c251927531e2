"""Relaxes relocated arm64 instruction sequences, as their linker optimization hints (LOH) allow.

A hint guarantees that each of its instructions is the only user of the previous instruction's result. Each relaxation
validates the opcodes and registers, and preserves the address that the sequence computes. An instruction is identified
by its offset in `image`, which is its virtual address plus `slide`.
"""

import cython

from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load32, sign_extend, store32
from probelink.linker.arch.arm64 import (
    ADD_X,
    ADR_IMMEDIATE_BITS,
    ADR_IMMLO_SHIFT,
    IMM12,
    IMM12_SHIFT,
    IMM19,
    IMM19_SHIFT,
    LOAD_STORE,
    LOAD_STORE_MASK,
    PAGE_BITS,
    PAGE_OFFSET_MASK,
    encode_adr_immediate,
    get_immediate_scale,
)

# Hint kinds 5 and 6 end in a store. They are ignored, as in ld64.lld.
LOH_ADRP_ADRP = 1
LOH_ADRP_LDR = 2
LOH_ADRP_ADD_LDR = 3
LOH_ADRP_LDR_GOT_LDR = 4
LOH_ADRP_ADD = 7
LOH_ADRP_LDR_GOT = 8

INSTRUCTION_SIZE = 4
NOP = 0xD503_201F
ADR, ADRP, ADRP_MASK = 0x1000_0000, 0x9000_0000, 0x9F00_0000
ADD_MASK = 0xFFC0_0000
REGISTER_MASK = 0x1F  # unshifted, it selects the destination register
SP_OR_ZR = 31  # the stack pointer in some instructions, and the zero register in others
RN_SHIFT = 5
PC_RELATIVE_RANGE = 1 << 20  # the range of adr and of a literal load, in bytes in each direction

# The opcode of a load or store with an unsigned offset, including size, V and opc; and each equivalent literal load.
LOAD_OPCODE_MASK = 0xFFC0_0000
VECTOR_BIT, LOAD_BIT, SIGNED_LOAD_BIT = 1 << 26, 1 << 22, 1 << 23
PRFM = 0xF980_0000
LDR_W, LDR_W_LITERAL = 0xB940_0000, 0x1800_0000
LDR_X, LDR_X_LITERAL = 0xF940_0000, 0x5800_0000
LDRSW, LDRSW_LITERAL = 0xB980_0000, 0x9800_0000
LDR_S, LDR_S_LITERAL = 0xBD40_0000, 0x1C00_0000
LDR_D, LDR_D_LITERAL = 0xFD40_0000, 0x5C00_0000
LDR_Q, LDR_Q_LITERAL = 0x3DC0_0000, 0x9C00_0000


@cython.cfunc
@cython.inline
@cython.nogil
def apply_hint(image: U8s, kind: i64, first_offset: i64, second_offset: i64, third_offset: i64, slide: i64) -> None:
    """Apply a hint of `kind`. If it has only two instructions, `third_offset` equals `second_offset`."""
    if (first_offset | second_offset | third_offset) & INSTRUCTION_SIZE - 1 or first_offset == second_offset:
        return
    if kind == LOH_ADRP_ADRP:
        remove_redundant_adrp(image, first_offset, second_offset, slide)
    elif kind in (LOH_ADRP_ADD, LOH_ADRP_LDR, LOH_ADRP_LDR_GOT):
        relax_pair(image, first_offset, second_offset, slide)
    elif kind in (LOH_ADRP_ADD_LDR, LOH_ADRP_LDR_GOT_LDR) and second_offset != third_offset:
        relax_triple(image, first_offset, second_offset, third_offset, slide)


@cython.cfunc
@cython.inline
@cython.nogil
def is_adrp(instruction: i64) -> bool:
    return instruction & ADRP_MASK == ADRP and instruction & REGISTER_MASK != SP_OR_ZR


@cython.cfunc
@cython.inline
@cython.nogil
def is_add(instruction: i64) -> bool:
    return instruction & ADD_MASK == ADD_X and instruction & REGISTER_MASK != SP_OR_ZR


@cython.cfunc
@cython.inline
@cython.nogil
def is_load(instruction: i64) -> bool:
    if instruction & LOAD_STORE_MASK != LOAD_STORE or instruction & LOAD_OPCODE_MASK == PRFM:
        return False
    return instruction & (LOAD_BIT if instruction & VECTOR_BIT else LOAD_BIT | SIGNED_LOAD_BIT) != 0


@cython.cfunc
@cython.inline
@cython.nogil
def defines_base_register(producer: i64, consumer: i64) -> bool:
    """Return whether the destination register of `producer` is the base register of `consumer`."""
    return producer & REGISTER_MASK == consumer >> RN_SHIFT & REGISTER_MASK


@cython.cfunc
@cython.inline
@cython.nogil
def has_same_destination(instruction: i64, other_instruction: i64) -> bool:
    return instruction & REGISTER_MASK == other_instruction & REGISTER_MASK


@cython.cfunc
@cython.inline
@cython.nogil
def decode_adrp_page(adrp: i64, offset: i64, slide: i64) -> i64:
    """Return the page address that the `adrp` at `offset` computes, plus `slide`."""
    immediate: i64 = (adrp >> IMM19_SHIFT & IMM19) << 2 | adrp >> ADR_IMMLO_SHIFT & 3
    page_delta: i64 = sign_extend(immediate, ADR_IMMEDIATE_BITS)
    return (offset - slide & ~PAGE_OFFSET_MASK) + page_delta * (1 << PAGE_BITS) + slide


@cython.cfunc
@cython.inline
@cython.nogil
def decode_scaled_immediate(instruction: i64) -> i64:
    """Return the byte offset that the add or load `instruction` adds to its base register."""
    return (instruction >> IMM12_SHIFT & IMM12) << get_immediate_scale(instruction)


@cython.cfunc
@cython.inline
@cython.nogil
def encode_literal_load(load: i64, displacement: i64) -> i64:
    """Return the literal form of `load` with the PC-relative `displacement`, or 0 if it cannot be encoded."""
    if not -PC_RELATIVE_RANGE <= displacement < PC_RELATIVE_RANGE or displacement & 3:
        return 0
    operands: i64 = (displacement >> 2 & IMM19) << IMM19_SHIFT | load & REGISTER_MASK
    opcode: i64 = load & LOAD_OPCODE_MASK
    if opcode in (LDR_W, LDR_X):
        return operands | (LDR_W_LITERAL if opcode == LDR_W else LDR_X_LITERAL)
    if opcode in (LDR_S, LDR_D):
        return operands | (LDR_S_LITERAL if opcode == LDR_S else LDR_D_LITERAL)
    if opcode in (LDR_Q, LDRSW):
        return operands | (LDR_Q_LITERAL if opcode == LDR_Q else LDRSW_LITERAL)
    return 0


@cython.cfunc
@cython.nogil
def remove_redundant_adrp(image: U8s, first_offset: i64, second_offset: i64, slide: i64) -> None:
    """Replace the second adrp with a nop if it sets the same register to the same page as the first."""
    first_adrp: i64 = load32(image, first_offset)
    second_adrp: i64 = load32(image, second_offset)
    if not (is_adrp(first_adrp) and is_adrp(second_adrp) and has_same_destination(first_adrp, second_adrp)):
        return
    if decode_adrp_page(first_adrp, first_offset, slide) == decode_adrp_page(second_adrp, second_offset, slide):
        store32(image, second_offset, NOP)


@cython.cfunc
@cython.nogil
def relax_pair(image: U8s, adrp_offset: i64, user_offset: i64, slide: i64) -> bool:
    """Relax adrp and add to adr, or adrp and ldr to a literal load. Return whether the pair was relaxed."""
    adrp: i64 = load32(image, adrp_offset)
    user: i64 = load32(image, user_offset)
    if not is_adrp(adrp) or not defines_base_register(adrp, user):
        return False
    referent_offset: i64 = decode_adrp_page(adrp, adrp_offset, slide) + decode_scaled_immediate(user)
    relaxed_offset: i64 = user_offset
    nop_offset: i64 = adrp_offset
    relaxed_instruction: i64 = 0
    if is_add(user):
        # Writing the add's destination register earlier is safe only if no instruction in between can use it.
        if has_same_destination(adrp, user) or user_offset == adrp_offset + INSTRUCTION_SIZE:
            relaxed_offset, nop_offset = adrp_offset, user_offset
        if -PC_RELATIVE_RANGE <= referent_offset - relaxed_offset < PC_RELATIVE_RANGE:
            relaxed_instruction = encode_adr_immediate(ADR | user & REGISTER_MASK, referent_offset - relaxed_offset)
    elif is_load(user):
        relaxed_instruction = encode_literal_load(user, referent_offset - relaxed_offset)
    if relaxed_instruction:
        store32(image, relaxed_offset, relaxed_instruction)
        store32(image, nop_offset, NOP)
    return relaxed_instruction != 0


@cython.cfunc
@cython.nogil
def relax_triple(image: U8s, adrp_offset: i64, middle_offset: i64, load_offset: i64, slide: i64) -> None:
    """Relax an adrp, an add or a GOT load, and a load from the resulting address."""
    adrp: i64 = load32(image, adrp_offset)
    middle_instruction: i64 = load32(image, middle_offset)
    load: i64 = load32(image, load_offset)
    is_chained: bool = defines_base_register(adrp, middle_instruction) and defines_base_register(
        middle_instruction, load
    )
    if not (is_adrp(adrp) and is_chained and is_load(load)):
        return
    if not is_add(middle_instruction):
        relax_pair(image, adrp_offset, middle_offset, slide)
        return
    page_offset: i64 = decode_scaled_immediate(middle_instruction) + decode_scaled_immediate(load)
    referent_offset: i64 = decode_adrp_page(adrp, adrp_offset, slide) + page_offset
    literal_load: i64 = encode_literal_load(load, referent_offset - load_offset)
    if literal_load:
        store32(image, adrp_offset, NOP)
        store32(image, middle_offset, NOP)
        store32(image, load_offset, literal_load)
    elif not relax_pair(image, adrp_offset, middle_offset, slide):
        # Fold the add into the load. That requires the adrp's register to still hold the page address at the load.
        scale: i64 = get_immediate_scale(load)
        is_page_live: bool = (
            has_same_destination(adrp, middle_instruction) or load_offset == middle_offset + INSTRUCTION_SIZE
        )
        if is_page_live and not page_offset & (1 << scale) - 1 and page_offset >> scale <= IMM12:
            registers: i64 = (adrp & REGISTER_MASK) << RN_SHIFT | load & REGISTER_MASK
            store32(image, middle_offset, NOP)
            store32(image, load_offset, load & LOAD_OPCODE_MASK | page_offset >> scale << IMM12_SHIFT | registers)
