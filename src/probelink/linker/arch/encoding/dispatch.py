"""Selects the relocation encoder of the target architecture."""

import cython

from probelink.columns.types import i64
from probelink.formats.macho.constants import CPU_TYPE_ARM, CPU_TYPE_X86_64
from probelink.linker.arch.encoding.arm import encode_arm_relocation
from probelink.linker.arch.encoding.arm64 import encode_arm64_relocation
from probelink.linker.arch.encoding.encoder import RelocationEncoder
from probelink.linker.arch.encoding.x86_64 import encode_x86_64_relocation


@cython.cfunc
@cython.inline
@cython.nogil
def encode_relocation(encoder: RelocationEncoder, kind: i64) -> None:
    """Append the entries for `encoder.reloc`, which is of `kind`, and store its implicit addend in its field."""
    if encoder.cputype == CPU_TYPE_X86_64:
        encode_x86_64_relocation(encoder, kind)
    elif encoder.cputype == CPU_TYPE_ARM:
        encode_arm_relocation(encoder, kind)
    else:
        encode_arm64_relocation(encoder, kind)
