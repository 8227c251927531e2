"""The architecture-specific restriction on folding adjacent entries of __unwind_info."""

import cython

from probelink.columns.types import i64
from probelink.formats.macho.constants import CPU_TYPE_X86_64, UNWIND_X86_64_MODE_STACK_IND


@cython.cfunc
@cython.inline
@cython.nogil
def can_fold_unwind_mode(cputype: i64, mode: i64) -> bool:
    """Return whether adjacent functions with the compact unwind `mode` can share an entry.

    In UNWIND_X86_64_MODE_STACK_IND, the unwinder reads the stack size at an offset from the start of the function.
    """
    return cputype != CPU_TYPE_X86_64 or mode != UNWIND_X86_64_MODE_STACK_IND
