"""Encodes 32-bit ARM and Thumb relocation entries. This is the inverse of the decoder in `arch/arm.py`."""

import cython

from probelink.columns.types import MASK32, i64
from probelink.columns.unaligned import load32, sign_extend, store32
from probelink.formats.macho.relocations import (
    ARM_RELOC_BR24,
    ARM_RELOC_HALF,
    ARM_RELOC_HALF_SECTDIFF,
    ARM_RELOC_PAIR,
    ARM_RELOC_SECTDIFF,
    ARM_RELOC_VANILLA,
    ARM_THUMB_RELOC_BR22,
    R_SYMBOLNUM_MASK,
)
from probelink.linker.arch.arm import (
    ARM_BLX,
    ARM_BLX_MASK,
    ARM_BRANCH_BITS,
    ARM_PC_BIAS,
    THUMB_BLX,
    THUMB_BRANCH_BITS,
    THUMB_BRANCH_MASK,
    THUMB_PC_BIAS,
    apply_arm_relocation,
    can_encode_as_blx,
)
from probelink.linker.arch.encoding.encoder import (
    R_LENGTH_32_BITS,
    RelocationEncoder,
    append_entry,
    append_referent_entry,
    append_scattered_entry,
    get_r_address,
    pack_bit_fields,
)
from probelink.linker.arch.relocations import (
    ARM_BRANCH24,
    DIFFERENCE32,
    HALF_DIFFERENCE,
    HALF_HIGH,
    HALF_THUMB,
    POINTER,
    THUMB_BRANCH22,
)
from probelink.linker.model.accessors import get_referent_address, get_referent_atom, get_referent_offset, is_code
from probelink.linker.model.ids import AtomId, Referent, RelocId


@cython.cfunc
@cython.nogil
def encode_arm_relocation(encoder: RelocationEncoder, kind: i64) -> None:
    if kind == POINTER:
        value: i64 = append_address_entry(encoder, pack_bit_fields(ARM_RELOC_VANILLA, R_LENGTH_32_BITS, False))
        store32(encoder.contents, encoder.field_address, value)
    elif kind == DIFFERENCE32:
        value = append_minuend_entry(encoder, pack_bit_fields(ARM_RELOC_SECTDIFF, R_LENGTH_32_BITS, False))
        store32(encoder.contents, encoder.field_address, value)
        pair_fields: i64 = pack_bit_fields(ARM_RELOC_PAIR, R_LENGTH_32_BITS, False)
        append_scattered_entry(encoder, pair_fields, 0, get_subtrahend_address(encoder))
    elif kind in (ARM_BRANCH24, THUMB_BRANCH22):
        encode_branch(encoder, kind)
    else:
        encode_movw_or_movt(encoder, kind)


@cython.cfunc
@cython.nogil
def append_address_entry(encoder: RelocationEncoder, bit_fields: i64) -> i64:
    """Append an entry for the current relocation, and return the value of its field.

    The next link would attribute an address outside the referent atom to another atom. In that case the entry is
    scattered, and its r_value identifies the referent.
    """
    atom: AtomId = -encoder.relocs.referent[encoder.reloc]
    addend: i64 = encoder.relocs.addend[encoder.reloc]
    if atom < 0 or 0 <= addend < encoder.atoms.size[atom]:
        return append_referent_entry(encoder, bit_fields)
    append_scattered_entry(encoder, bit_fields, get_r_address(encoder), encoder.atoms.address[atom])
    return encoder.atoms.address[atom] + addend


@cython.cfunc
@cython.nogil
def get_untagged_address(encoder: RelocationEncoder, referent: Referent) -> i64:
    """Return the address of `referent` without the Thumb bit, as r_value requires."""
    return encoder.atoms.address[get_referent_atom(encoder, referent)] + get_referent_offset(encoder, referent)


@cython.cfunc
@cython.nogil
def get_subtrahend_address(encoder: RelocationEncoder) -> i64:
    reloc: RelocId = encoder.reloc + 1
    return get_untagged_address(encoder, encoder.relocs.referent[reloc]) + encoder.relocs.addend[reloc]


@cython.cfunc
@cython.nogil
def append_minuend_entry(encoder: RelocationEncoder, bit_fields: i64) -> i64:
    """Append the first entry of a difference, and return the value of the difference."""
    referent: Referent = encoder.relocs.referent[encoder.reloc]
    addend: i64 = encoder.relocs.addend[encoder.reloc]
    atom: AtomId = get_referent_atom(encoder, referent)
    r_value: i64 = get_untagged_address(encoder, referent)
    if 0 <= get_referent_offset(encoder, referent) + addend < encoder.atoms.size[atom]:
        r_value += addend
    if is_code(encoder, atom):
        r_value &= ~1
    append_scattered_entry(encoder, bit_fields, get_r_address(encoder), r_value)
    return get_referent_address(encoder, referent) + addend - get_subtrahend_address(encoder)


@cython.cfunc
@cython.nogil
def encode_movw_or_movt(encoder: RelocationEncoder, kind: i64) -> None:
    """Append a HALF entry and its PAIR, whose r_address holds the 16 bits that are not in the instruction."""
    r_length: i64 = kind & (HALF_HIGH | HALF_THUMB)
    pair_fields: i64 = pack_bit_fields(ARM_RELOC_PAIR, r_length, False)
    if kind & HALF_DIFFERENCE:
        value: i64 = append_minuend_entry(encoder, pack_bit_fields(ARM_RELOC_HALF_SECTDIFF, r_length, False))
        append_scattered_entry(encoder, pair_fields, get_other_half(kind, value), get_subtrahend_address(encoder))
    else:
        value = append_address_entry(encoder, pack_bit_fields(ARM_RELOC_HALF, r_length, False))
        append_entry(encoder, get_other_half(kind, value), pair_fields | R_SYMBOLNUM_MASK)
    apply_arm_relocation(encoder.contents, encoder.field_address, kind, value & MASK32, encoder.field_address)


@cython.cfunc
@cython.inline
@cython.nogil
def get_other_half(kind: i64, value: i64) -> i64:
    """Return the low 16 bits of `value` for a movt, or the high 16 bits for a movw."""
    return (value if kind & HALF_HIGH else value >> 16) & 0xFFFF


@cython.cfunc
@cython.nogil
def encode_branch(encoder: RelocationEncoder, kind: i64) -> None:
    """Encode a branch. Only a call to an atom may switch between bl and blx; the final link handles the others."""
    address: i64 = encoder.field_address
    instruction: i64 = load32(encoder.contents, address)
    is_thumb: bool = kind == THUMB_BRANCH22
    r_type: i64 = ARM_THUMB_RELOC_BR22 if is_thumb else ARM_RELOC_BR24
    destination: i64 = append_address_entry(encoder, pack_bit_fields(r_type, R_LENGTH_32_BITS, True))
    is_blx: bool = instruction & THUMB_BRANCH_MASK == THUMB_BLX if is_thumb else instruction & ARM_BLX_MASK == ARM_BLX
    is_extern: bool = encoder.relocs.referent[encoder.reloc] > 0
    if is_extern or not can_encode_as_blx(kind, instruction):
        destination = destination & ~1 | (is_thumb != is_blx)  # this Thumb bit preserves the opcode
    if is_extern:  # the field holds the displacement to address 0 plus the addend, which wraps in a large object
        pc: i64 = (address & ~3 if is_blx else address) + (THUMB_PC_BIAS if is_thumb else ARM_PC_BIAS)
        destination = pc + sign_extend(destination - pc, THUMB_BRANCH_BITS if is_thumb else ARM_BRANCH_BITS)
    apply_arm_relocation(encoder.contents, address, kind, destination, address)
