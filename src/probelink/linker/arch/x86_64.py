"""Decodes and applies x86-64 relocations, which <mach-o/x86_64/reloc.h> defines."""

import cython

from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load32, sign_extend, store32
from probelink.errors import FormatError
from probelink.formats.macho.relocations import (
    X86_64_RELOC_BRANCH,
    X86_64_RELOC_GOT,
    X86_64_RELOC_GOT_LOAD,
    X86_64_RELOC_SIGNED,
    X86_64_RELOC_SIGNED_1,
    X86_64_RELOC_SIGNED_4,
    X86_64_RELOC_SUBTRACTOR,
    X86_64_RELOC_TLV,
    X86_64_RELOC_UNSIGNED,
)
from probelink.linker.arch.relocations import (
    PC_RELATIVE32,
    X86_64_BRANCH,
    X86_64_LOAD,
    X86_64_PATCH,
    X86_64_SHORT_BRANCH,
    Relocation,
    check_signed_range,
    decode_pointer,
    decode_subtractor,
    raise_unknown_type,
    set_field_kind,
    set_operand,
)
from probelink.linker.model.tables import DIRECT, GOT_IF_BOUND, STUB_IF_BOUND, TLV_GOT_IF_BOUND, VIA_GOT

MOV_OPCODE = 0x8B
LEA_OPCODE = 0x8D
OPCODE_OFFSET = -2  # relative to the displacement, which follows the opcode and the ModRM byte


@cython.cfunc
@cython.inline
@cython.nogil
def is_x86_64_pair(relocation: Relocation) -> bool:
    """Return whether the unpacked entry is the first of a pair."""
    return relocation.type == X86_64_RELOC_SUBTRACTOR


@cython.cfunc
@cython.inline
@cython.nogil
def decode_x86_64_relocation(relocation: Relocation) -> None:
    if relocation.type == X86_64_RELOC_UNSIGNED:
        decode_pointer(relocation)
    elif relocation.type == X86_64_RELOC_SUBTRACTOR:
        decode_subtractor(relocation)
    elif relocation.type == X86_64_RELOC_BRANCH and not relocation.length and relocation.pcrel:
        # The indirection is DIRECT because a stub would be out of range of an 8-bit displacement.
        relocation.kind, relocation.indirection, relocation.size = X86_64_SHORT_BRANCH, DIRECT, 1
        set_displacement_operand(relocation, sign_extend(relocation.data[relocation.field_offset], 8))
    else:
        classify_displacement(relocation)
        set_displacement_operand(relocation, sign_extend(load32(relocation.data, relocation.field_offset), 32))


@cython.cfunc
@cython.inline
@cython.nogil
def set_displacement_operand(relocation: Relocation, displacement: i64) -> None:
    """Set the referent of `relocation` from the RIP-relative `displacement` in its field."""
    value: i64 = displacement - relocation.size if relocation.extern else relocation.input_address + displacement
    set_operand(relocation, relocation.referent, value)
    # The displacement is relative to the end of the instruction, which may end in an immediate of 1, 2 or 4 bytes.
    has_immediate: bool = X86_64_RELOC_SIGNED_1 <= relocation.type <= X86_64_RELOC_SIGNED_4
    immediate_size: i64 = 1 << relocation.type - X86_64_RELOC_SIGNED_1 if has_immediate else 0
    relocation.referent.anchor_address += relocation.size + immediate_size


@cython.cfunc
@cython.inline
@cython.nogil
def classify_displacement(relocation: Relocation) -> None:
    """Set the kind and indirection of `relocation` from its r_type. Only a GOT load by movq can be relaxed."""
    r_type: i64 = relocation.type
    if r_type == X86_64_RELOC_BRANCH:
        set_field_kind(relocation, X86_64_BRANCH, STUB_IF_BOUND, True)
    elif r_type == X86_64_RELOC_SIGNED or X86_64_RELOC_SIGNED_1 <= r_type <= X86_64_RELOC_SIGNED_4:
        set_field_kind(relocation, PC_RELATIVE32, DIRECT, True)
    elif r_type == X86_64_RELOC_GOT_LOAD and relocation.data[relocation.field_offset + OPCODE_OFFSET] == MOV_OPCODE:
        set_field_kind(relocation, X86_64_LOAD, GOT_IF_BOUND, True)
    elif r_type in (X86_64_RELOC_GOT_LOAD, X86_64_RELOC_GOT):
        set_field_kind(relocation, PC_RELATIVE32, VIA_GOT, True)
    elif r_type == X86_64_RELOC_TLV:
        set_field_kind(relocation, X86_64_LOAD, TLV_GOT_IF_BOUND, True)
    else:
        raise_unknown_type(relocation)


@cython.cfunc
@cython.inline
@cython.nogil
def apply_x86_64_relocation(image: U8s, offset: i64, kind: i64, indirection: i64, value: i64, address: i64) -> None:
    """Encode `value` in the field at `offset` in `image`, whose virtual address is `address`."""
    if kind == X86_64_PATCH:  # the low byte replaces the opcode, which precedes the field
        image[offset - 1] = value & 0xFF
        store32(image, offset, value >> 8)
        return
    if kind == X86_64_SHORT_BRANCH:
        image[offset] = check_signed_range(value - address, 8) & 0xFF
        return
    if kind == X86_64_LOAD and indirection == DIRECT:
        if image[offset + OPCODE_OFFSET] != MOV_OPCODE:
            raise_unrelaxable_opcode(image[offset + OPCODE_OFFSET])
        image[offset + OPCODE_OFFSET] = LEA_OPCODE
    store32(image, offset, check_signed_range(value - address, 32))


@cython.cfunc
@cython.nogil
def raise_unrelaxable_opcode(opcode: i64) -> None:
    raise FormatError(f"cannot be relaxed to leaq: the instruction has opcode {opcode:#04x}, which is not movq")
