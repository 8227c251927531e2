"""ARM and Thumb interworking: determines which branches need a thunk to switch the instruction set."""

import cython

from probelink.columns.types import i64
from probelink.columns.unaligned import load32
from probelink.linker.arch.arm import can_encode_as_blx
from probelink.linker.arch.relocations import ARM64_BRANCH26, THUMB_BRANCH22
from probelink.linker.model.ids import AtomId, RelocId
from probelink.linker.model.tables import Tables


@cython.cfunc
@cython.inline
@cython.nogil
def is_thumb_branch(kind: i64) -> bool:
    return kind == THUMB_BRANCH22


@cython.cfunc
@cython.inline
@cython.nogil
def needs_interworking_thunk(
    tables: Tables, atom: AtomId, reloc: RelocId, is_thumb_destination: bool, has_blx: bool
) -> bool:
    """Return whether the branch `reloc` in `atom` switches the instruction set and cannot be encoded as blx."""
    kind: i64 = tables.relocs.kind[reloc]
    if kind == ARM64_BRANCH26 or is_thumb_destination == is_thumb_branch(kind):
        return False
    if not has_blx:
        return True
    return not can_encode_as_blx(
        kind, load32(tables.data, tables.atoms.data_offset[atom] + tables.relocs.offset[reloc])
    )
