"""Encodes one pointer of a fixup chain, in the 64-bit formats and the arm64e formats of <mach-o/fixup-chains.h>."""

import cython

from probelink.columns.types import i64
from probelink.columns.unaligned import to_signed64
from probelink.linker.arch.relocations import encode_signing_fields

NEXT_SHIFT = 51
MAX_INLINE_ADDEND = 0xFF
# An unsigned rebase encodes the low bits and the high 8 bits of its target. The bits between them must be zero.
HIGH8_SHIFT, HIGH8_MASK = 56, 0xFF
LOW56_MASK = 0xFF_FFFF_FFFF_FFFF

# The fields of dyld_chained_ptr_64_bind and dyld_chained_ptr_64_rebase.
PLAIN_STRIDE = 4
PLAIN_BIND_FLAG = 1 << 63
PLAIN_ADDEND_SHIFT = 24
PLAIN_TARGET_BITS = 36

# The fields of dyld_chained_ptr_arm64e_bind and dyld_chained_ptr_arm64e_rebase, and of their signed variants.
ARM64E_STRIDE = 8
ARM64E_BIND_FLAG = 1 << 62
ARM64E_ADDEND_SHIFT = 32
ARM64E_TARGET_BITS = 43
ARM64E_SIGNED_TARGET_BITS = 32


@cython.cfunc
@cython.inline
@cython.nogil
def encode_bind(is_arm64e: bool, import_index: i64, inline_addend: i64, signing: i64) -> i64:
    """Return a bind without its `next` field. `inline_addend` must be 0 if `signing` is not."""
    if not is_arm64e:
        return to_signed64(PLAIN_BIND_FLAG) | inline_addend << PLAIN_ADDEND_SHIFT | import_index
    upper_fields: i64 = encode_signing_fields(signing) if signing else inline_addend << ARM64E_ADDEND_SHIFT
    return ARM64E_BIND_FLAG | upper_fields | import_index


@cython.cfunc
@cython.inline
@cython.nogil
def can_encode_rebase(is_arm64e: bool, target: i64, signing: i64) -> bool:
    if signing:
        return target >> ARM64E_SIGNED_TARGET_BITS == 0
    return (target & LOW56_MASK) >> (ARM64E_TARGET_BITS if is_arm64e else PLAIN_TARGET_BITS) == 0


@cython.cfunc
@cython.inline
@cython.nogil
def encode_rebase(is_arm64e: bool, target: i64, signing: i64) -> i64:
    """Return a rebase without its `next` field. `can_encode_rebase` must accept the arguments."""
    if signing:
        return encode_signing_fields(signing) | target
    high8: i64 = target >> HIGH8_SHIFT & HIGH8_MASK
    return high8 << (ARM64E_TARGET_BITS if is_arm64e else PLAIN_TARGET_BITS) | target & LOW56_MASK
