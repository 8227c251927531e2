"""Describes how each relocation kind represents its addend, for the passes that compare code."""

import cython

from probelink.columns.types import MASK32, i64
from probelink.formats.macho.constants import CPU_TYPE_X86_64
from probelink.linker.arch.arm import ARM_MOVW_IMMEDIATE_MASK, IMM24, THUMB_MOVW_IMMEDIATE_MASK
from probelink.linker.arch.relocations import (
    ARM64_BRANCH26,
    ARM_BRANCH24,
    ARM_HALF,
    HALF_THUMB,
    NO_FIXUP,
    PC_RELATIVE32,
    THUMB_BRANCH22,
    X86_64_BRANCH,
    X86_64_LOAD,
    X86_64_SHORT_BRANCH,
)

THUMB_BRANCH_IMMEDIATE = 0x2FFF_07FF
X86_64_DISPLACEMENT_SIZE = 4  # a displacement is relative to the end of its field


@cython.cfunc
@cython.inline
@cython.nogil
def get_addend_mask(kind: i64) -> i64:
    """Return the bits in the first four bytes of a field that hold an implicit addend, which the link overwrites."""
    if kind < ARM64_BRANCH26:
        return 0 if kind in (NO_FIXUP, X86_64_SHORT_BRANCH) else MASK32
    if kind >= ARM_HALF:
        return THUMB_MOVW_IMMEDIATE_MASK if kind & HALF_THUMB else ARM_MOVW_IMMEDIATE_MASK
    if kind == ARM_BRANCH24:
        return IMM24
    return THUMB_BRANCH_IMMEDIATE if kind == THUMB_BRANCH22 else 0


@cython.cfunc
@cython.inline
@cython.nogil
def get_addend_bias(cputype: i64, kind: i64) -> i64:
    """Return the value that, added to the addend of a relocation of `kind`, gives the offset from its referent."""
    if cputype == CPU_TYPE_X86_64 and kind in (PC_RELATIVE32, X86_64_BRANCH, X86_64_LOAD):
        return X86_64_DISPLACEMENT_SIZE
    return 0
