"""Dispatches the decoding of input relocations by CPU type, and applies the Thumb bit rules of 32-bit ARM."""

import cython

from probelink.columns.types import i64
from probelink.formats.macho.constants import CPU_TYPE_ARM, CPU_TYPE_X86_64
from probelink.linker.arch.arm import decode_arm_relocation, is_arm_pair
from probelink.linker.arch.arm64 import decode_arm64_relocation, is_arm64_pair
from probelink.linker.arch.relocations import Relocation
from probelink.linker.arch.x86_64 import decode_x86_64_relocation, is_x86_64_pair

THUMB_BIT = 1  # set in the address of a Thumb function


@cython.cfunc
@cython.inline
@cython.nogil
def is_paired_relocation(cputype: i64, relocation: Relocation) -> bool:
    """Return whether the entry unpacked in `relocation` forms one relocation with the next entry."""
    if cputype == CPU_TYPE_X86_64:
        return is_x86_64_pair(relocation)
    return is_arm_pair(relocation) if cputype == CPU_TYPE_ARM else is_arm64_pair(relocation)


@cython.cfunc
@cython.inline
@cython.nogil
def decode_relocation(cputype: i64, relocation: Relocation) -> None:
    """Set the kind, indirection, size and operands of `relocation` from its unpacked entry."""
    if cputype == CPU_TYPE_X86_64:
        decode_x86_64_relocation(relocation)
    elif cputype == CPU_TYPE_ARM:
        decode_arm_relocation(relocation)
    else:
        decode_arm64_relocation(relocation)


@cython.cfunc
@cython.inline
@cython.nogil
def has_thumb_mode(cputype: i64) -> bool:
    return cputype == CPU_TYPE_ARM


@cython.cfunc
@cython.inline
@cython.nogil
def get_instruction_address(word_size: i64, function_pointer: i64) -> i64:
    """Return `function_pointer` without its Thumb bit. Instructions are at even addresses on every 32-bit target."""
    return function_pointer & ~THUMB_BIT if word_size == 4 else function_pointer
