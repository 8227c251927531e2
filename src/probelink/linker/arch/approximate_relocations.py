"""Approximates relocated fields for compression ordering, so that equal referents produce equal bytes."""

import cython

from probelink.columns.types import i64
from probelink.formats.macho.constants import CPU_TYPE_ARM64, CPU_TYPE_ARM64_32
from probelink.linker.arch.relocations import (
    ARM64_BRANCH26,
    ARM64_LOAD_OFFSET12,
    ARM64_PAGE21,
    ARM64_PAGE_OFFSET12,
    NO_FIXUP,
    SUBTRAHEND,
)

ARM64_INSTRUCTION_SIZE = 4
ARM64_PAGE_BITS = 12
IMM26_MASK = 0x3FF_FFFF  # the immediate field of b and bl
IMMHI_MASK, IMMHI_SHIFT = 0x7_FFFF, 5  # the immhi field of adrp
IMM12_MASK, IMM12_SHIFT = 0xFFF, 10  # the immediate field of add, ldr and str


@cython.cfunc
@cython.inline
@cython.nogil
def get_instruction_stride(cputype: i64) -> i64:
    """Return the instruction size of `cputype` if it is fixed, or else 1."""
    return ARM64_INSTRUCTION_SIZE if cputype in (CPU_TYPE_ARM64, CPU_TYPE_ARM64_32) else 1


@cython.cfunc
@cython.inline
@cython.nogil
def encode_approximate_field(kind: i64, field: i64, address: i64) -> i64:
    """Return the 32-bit `field` with the absolute `address` in the bits that a relocation of `kind` modifies."""
    if kind == ARM64_BRANCH26:
        return field ^ (address >> 2 & IMM26_MASK)
    if kind == ARM64_PAGE21:
        return field ^ ((address >> ARM64_PAGE_BITS & IMMHI_MASK) << IMMHI_SHIFT)
    if kind in (ARM64_PAGE_OFFSET12, ARM64_LOAD_OFFSET12):
        return field ^ ((address & IMM12_MASK) << IMM12_SHIFT)
    return field if kind in (NO_FIXUP, SUBTRAHEND) else address
