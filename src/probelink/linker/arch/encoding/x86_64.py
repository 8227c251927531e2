"""Encodes x86-64 relocation entries. This is the inverse of the decoder in `arch/x86_64.py`."""

import cython

from probelink.columns.types import i64
from probelink.columns.unaligned import store32
from probelink.formats.macho.relocations import (
    X86_64_RELOC_BRANCH,
    X86_64_RELOC_GOT,
    X86_64_RELOC_GOT_LOAD,
    X86_64_RELOC_SIGNED,
    X86_64_RELOC_SIGNED_1,
    X86_64_RELOC_SUBTRACTOR,
    X86_64_RELOC_TLV,
    X86_64_RELOC_UNSIGNED,
)
from probelink.linker.arch.addends import X86_64_DISPLACEMENT_SIZE
from probelink.linker.arch.encoding.encoder import (
    R_LENGTH_8_BITS,
    R_LENGTH_32_BITS,
    RelocationEncoder,
    append_extern_entry,
    encode_data_relocation,
    is_data_relocation,
    pack_bit_fields,
)
from probelink.linker.arch.relocations import X86_64_BRANCH, X86_64_SHORT_BRANCH, check_signed_range
from probelink.linker.model.tables import GOT_IF_BOUND, TLV_GOT_IF_BOUND, VIA_GOT

SHORT_DISPLACEMENT_SIZE = 1


@cython.cfunc
@cython.inline
@cython.nogil
def encode_x86_64_relocation(encoder: RelocationEncoder, kind: i64) -> None:
    if is_data_relocation(kind):
        encode_data_relocation(encoder, kind, X86_64_RELOC_UNSIGNED, X86_64_RELOC_SUBTRACTOR)
    elif kind == X86_64_SHORT_BRANCH:
        encode_short_branch(encoder)
    else:
        encode_displacement(encoder, kind)


@cython.cfunc
@cython.inline
@cython.nogil
def encode_short_branch(encoder: RelocationEncoder) -> None:
    implicit_addend: i64 = encoder.relocs.addend[encoder.reloc] + SHORT_DISPLACEMENT_SIZE
    bit_fields: i64 = pack_bit_fields(X86_64_RELOC_BRANCH, R_LENGTH_8_BITS, True)
    append_extern_entry(encoder, bit_fields, encoder.relocs.referent[encoder.reloc])
    encoder.contents[encoder.field_address] = check_signed_range(implicit_addend, 8) & 0xFF


@cython.cfunc
@cython.inline
@cython.nogil
def encode_displacement(encoder: RelocationEncoder, kind: i64) -> None:
    implicit_addend: i64 = encoder.relocs.addend[encoder.reloc] + X86_64_DISPLACEMENT_SIZE
    r_type: i64 = get_displacement_type(kind, encoder.relocs.indirection[encoder.reloc], implicit_addend)
    append_extern_entry(
        encoder, pack_bit_fields(r_type, R_LENGTH_32_BITS, True), encoder.relocs.referent[encoder.reloc]
    )
    store32(encoder.contents, encoder.field_address, check_signed_range(implicit_addend, 32))


@cython.cfunc
@cython.inline
@cython.nogil
def get_displacement_type(kind: i64, indirection: i64, implicit_addend: i64) -> i64:
    """Return the r_type of a 32-bit PC-relative relocation."""
    if kind == X86_64_BRANCH:
        return X86_64_RELOC_BRANCH
    if indirection == GOT_IF_BOUND:
        return X86_64_RELOC_GOT_LOAD
    if indirection == VIA_GOT:
        return X86_64_RELOC_GOT
    if indirection == TLV_GOT_IF_BOUND:
        return X86_64_RELOC_TLV
    if implicit_addend in (-1, -2, -4):  # the assembler uses the consecutive types SIGNED_1, SIGNED_2 and SIGNED_4
        return X86_64_RELOC_SIGNED_1 + (-implicit_addend >> 1)
    return X86_64_RELOC_SIGNED
