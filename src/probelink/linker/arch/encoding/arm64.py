"""Encodes arm64, arm64e and arm64_32 relocation entries. This is the inverse of the decoder in `arch/arm64.py`."""

import cython

from probelink.columns.types import MASK32, i64
from probelink.columns.unaligned import store64
from probelink.formats.macho.relocations import (
    ARM64_RELOC_ADDEND,
    ARM64_RELOC_AUTHENTICATED_POINTER,
    ARM64_RELOC_BRANCH26,
    ARM64_RELOC_GOT_LOAD_PAGE21,
    ARM64_RELOC_GOT_LOAD_PAGEOFF12,
    ARM64_RELOC_PAGE21,
    ARM64_RELOC_PAGEOFF12,
    ARM64_RELOC_POINTER_TO_GOT,
    ARM64_RELOC_SUBTRACTOR,
    ARM64_RELOC_TLVP_LOAD_PAGE21,
    ARM64_RELOC_TLVP_LOAD_PAGEOFF12,
    ARM64_RELOC_UNSIGNED,
    R_SYMBOLNUM_MASK,
)
from probelink.linker.arch.encoding.encoder import (
    R_LENGTH_32_BITS,
    R_LENGTH_64_BITS,
    RelocationEncoder,
    append_extern_entry,
    append_plain_entry,
    encode_data_relocation,
    is_data_relocation,
    pack_bit_fields,
)
from probelink.linker.arch.relocations import (
    ARM64_BRANCH26,
    ARM64_PAGE21,
    PC_RELATIVE32,
    check_signed_range,
    encode_signing_fields,
)
from probelink.linker.model.accessors import get_signing
from probelink.linker.model.tables import GOT_IF_BOUND, TLV_GOT_IF_BOUND, VIA_GOT

ADDEND_BITS = 24  # an ARM64_RELOC_ADDEND entry stores the addend in r_symbolnum


@cython.cfunc
@cython.inline
@cython.nogil
def encode_arm64_relocation(encoder: RelocationEncoder, kind: i64) -> None:
    indirection: i64 = encoder.relocs.indirection[encoder.reloc]
    if get_signing(encoder, encoder.reloc):
        encode_signed_pointer(encoder)
    elif is_data_relocation(kind):
        r_type: i64 = ARM64_RELOC_POINTER_TO_GOT if indirection == VIA_GOT else ARM64_RELOC_UNSIGNED
        encode_data_relocation(encoder, kind, r_type, ARM64_RELOC_SUBTRACTOR)
    elif kind == PC_RELATIVE32:
        bit_fields: i64 = pack_bit_fields(ARM64_RELOC_POINTER_TO_GOT, R_LENGTH_32_BITS, True)
        append_extern_entry(encoder, bit_fields, encoder.relocs.referent[encoder.reloc])
    else:
        encode_instruction_relocation(encoder, kind, indirection)


@cython.cfunc
@cython.nogil
def encode_signed_pointer(encoder: RelocationEncoder) -> None:
    bit_fields: i64 = pack_bit_fields(ARM64_RELOC_AUTHENTICATED_POINTER, R_LENGTH_64_BITS, False)
    append_extern_entry(encoder, bit_fields, encoder.relocs.referent[encoder.reloc])
    addend_field: i64 = check_signed_range(encoder.relocs.addend[encoder.reloc], 32) & MASK32
    signing_fields: i64 = encode_signing_fields(encoder.relocs.signing[encoder.reloc])
    store64(encoder.contents, encoder.field_address, signing_fields | addend_field)


@cython.cfunc
@cython.inline
@cython.nogil
def encode_instruction_relocation(encoder: RelocationEncoder, kind: i64, indirection: i64) -> None:
    """Append the entries for a branch, page or page offset. The addend is explicit, so the instruction is unchanged."""
    if encoder.relocs.addend[encoder.reloc]:
        addend: i64 = check_signed_range(encoder.relocs.addend[encoder.reloc], ADDEND_BITS)
        addend_fields: i64 = pack_bit_fields(ARM64_RELOC_ADDEND, R_LENGTH_32_BITS, False)
        append_plain_entry(encoder, addend_fields, addend & R_SYMBOLNUM_MASK)
    is_pcrel: bool = kind in (ARM64_BRANCH26, ARM64_PAGE21)
    bit_fields: i64 = pack_bit_fields(get_instruction_type(kind, indirection), R_LENGTH_32_BITS, is_pcrel)
    append_extern_entry(encoder, bit_fields, encoder.relocs.referent[encoder.reloc])


@cython.cfunc
@cython.inline
@cython.nogil
def get_instruction_type(kind: i64, indirection: i64) -> i64:
    """Return the r_type of a branch, page or page offset relocation."""
    if kind == ARM64_BRANCH26:
        return ARM64_RELOC_BRANCH26
    is_page: bool = kind == ARM64_PAGE21
    if indirection == GOT_IF_BOUND:
        return ARM64_RELOC_GOT_LOAD_PAGE21 if is_page else ARM64_RELOC_GOT_LOAD_PAGEOFF12
    if indirection == TLV_GOT_IF_BOUND:
        return ARM64_RELOC_TLVP_LOAD_PAGE21 if is_page else ARM64_RELOC_TLVP_LOAD_PAGEOFF12
    return ARM64_RELOC_PAGE21 if is_page else ARM64_RELOC_PAGEOFF12
