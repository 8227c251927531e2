"""Selects the architecture that applies a relocation, from the range that contains its kind."""

import cython

from probelink.columns.types import U8s, i64
from probelink.linker.arch.arm import apply_arm_relocation
from probelink.linker.arch.arm64 import apply_arm64_relocation
from probelink.linker.arch.relocations import ARM64_BRANCH26, ARM_BRANCH24, ARM_HALF, HALF_DIFFERENCE, X86_64_BRANCH
from probelink.linker.arch.x86_64 import apply_x86_64_relocation


@cython.cfunc
@cython.inline
@cython.nogil
def is_instruction_kind(kind: i64) -> bool:
    """Return whether `kind` is specific to an instruction set."""
    return kind >= X86_64_BRANCH


@cython.cfunc
@cython.inline
@cython.nogil
def is_instruction_difference(kind: i64) -> bool:
    """Return whether `kind` is an instruction kind that has a SUBTRAHEND in the next row."""
    return kind >= ARM_HALF and kind & HALF_DIFFERENCE != 0


@cython.cfunc
@cython.inline
@cython.nogil
def apply_instruction_relocation(
    image: U8s, offset: i64, kind: i64, indirection: i64, value: i64, address: i64
) -> None:
    """Encode `value` in the field at `offset` in `image`, whose virtual address is `address`."""
    if kind >= ARM_BRANCH24:
        apply_arm_relocation(image, offset, kind, value, address)
    elif kind >= ARM64_BRANCH26:
        apply_arm64_relocation(image, offset, kind, indirection, value, address)
    else:
        apply_x86_64_relocation(image, offset, kind, indirection, value, address)
