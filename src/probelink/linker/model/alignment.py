"""The alignment of an atom: its address must equal `alignment_modulus` modulo 2 ** `p2align`."""

import cython

from probelink.columns.types import i64
from probelink.linker.model.ids import AtomId
from probelink.linker.model.tables import Tables


@cython.cfunc
@cython.inline
@cython.nogil
def get_offset_p2align(offset: i64, base_p2align: i64) -> i64:
    """Return the alignment of the byte at `offset` from an address whose alignment is `base_p2align`."""
    p2align: i64 = base_p2align
    while offset & (1 << p2align) - 1:
        p2align -= 1
    return p2align


@cython.cfunc
@cython.inline
@cython.nogil
def get_start_p2align(tables: Tables, atom: AtomId) -> i64:
    """Return the alignment of the first byte of `atom`."""
    return get_offset_p2align(tables.atoms.alignment_modulus[atom], tables.atoms.p2align[atom])


@cython.cfunc
@cython.inline
@cython.nogil
def align_atom_offset(tables: Tables, atom: AtomId, min_offset: i64) -> i64:
    """Return the lowest section offset from `min_offset` at which `atom` is aligned."""
    modulus: i64 = tables.atoms.alignment_modulus[atom]
    return min_offset + ((modulus - min_offset) & (1 << tables.atoms.p2align[atom]) - 1)


@cython.cfunc
@cython.inline
@cython.nogil
def merge_alignment(tables: Tables, replacement: AtomId, atom: AtomId) -> None:
    """Give `replacement` the alignment of the equal `atom`, if the start of `atom` is more aligned.

    Equal atoms have any aligned contents at equal offsets, so the alignment of either one suffices for those.
    """
    if get_start_p2align(tables, atom) > get_start_p2align(tables, replacement):
        tables.atoms.p2align[replacement] = tables.atoms.p2align[atom]
        tables.atoms.alignment_modulus[replacement] = tables.atoms.alignment_modulus[atom]
