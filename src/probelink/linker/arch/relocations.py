"""The architecture-independent form of a relocation, and the decoding steps that all architectures share.

A decoded relocation has a *kind*, which determines how its field is computed and encoded, and an *indirection*, which
determines whether it refers to its referent directly, through a stub or through the GOT. In the comments below, S is
the address of the referent, stub or GOT slot plus the addend, and P is the address of the field.

A FormatError that is raised while a relocation is applied has a partial message, such as "is out of range: ...".
The caller prefixes it with the result of `LinkContext.format_relocation`.
"""

import cython

from probelink.columns.types import Bytes, i64
from probelink.columns.unaligned import load32, load64, sign_extend, to_signed64
from probelink.errors import FormatError
from probelink.formats.macho.relocations import (
    R_EXTERN_SHIFT,
    R_LENGTH_MASK,
    R_LENGTH_SHIFT,
    R_PCREL_SHIFT,
    R_SCATTERED,
    R_SCATTERED_ADDRESS_MASK,
    R_SCATTERED_LENGTH_SHIFT,
    R_SCATTERED_PCREL_SHIFT,
    R_SCATTERED_TYPE_SHIFT,
    R_SECOND_WORD,
    R_SYMBOLNUM_MASK,
    R_TYPE_MASK,
    R_TYPE_SHIFT,
    RELOCATION_SIZE,
)
from probelink.linker.model.tables import DIRECT, STUB_IF_BOUND

# Relocs.kind. The generic kinds come first, and each architecture's kinds are contiguous: dispatch compares ranges.
NO_FIXUP = 0  # writes nothing, but keeps its referent live
POINTER = 1  # S, in a pointer-sized field that dyld rebases or binds
ABSOLUTE32 = 2  # S, in a 32-bit field on a 64-bit architecture
PC_RELATIVE32 = 3  # S - P
PC_RELATIVE64 = 4
DIFFERENCE32 = 5  # S minus the SUBTRAHEND in the next row
DIFFERENCE64 = 6
SUBTRAHEND = 7
IMAGE_OFFSET32 = 8  # S minus the address of the Mach-O header
TLV_OFFSET = 9  # S minus the address of the thread-local data, in a pointer-sized field
CIE_POINTER = 10  # P - S
CONSTANT32 = 11  # the value of the addend, regardless of the referent
X86_64_BRANCH = 12
X86_64_LOAD = 13  # a movq from a GOT slot, relaxed to leaq if the indirection is DIRECT
X86_64_PATCH = 14  # the five bytes in the addend overwrite a call instruction
X86_64_SHORT_BRANCH = 15  # S - P in an 8-bit field, as for jrcxz
ARM64_BRANCH26 = 16
ARM64_PAGE21 = 17
ARM64_PAGE_OFFSET12 = 18
ARM64_LOAD_OFFSET12 = 19  # an ldr from a GOT slot, relaxed to add if the indirection is DIRECT
ARM_BRANCH24 = 20
THUMB_BRANCH22 = 21
ARM_HALF = 24  # 16 bits of S in a movw or movt; combined with the three flags below
HALF_HIGH = 1  # movt instead of movw
HALF_THUMB = 2  # the Thumb encoding
HALF_DIFFERENCE = 4  # S minus the SUBTRAHEND in the next row, instead of S

# The addend of a branch to the start of its referent. The displacement is relative to the end of the 4-byte field.
X86_64_BRANCH_ADDEND = -4

# Relocs.signing. Its low bits are the discriminator, the address diversity flag and the key, which are at SIGNING_SHIFT
# both in the field of an ARM64_RELOC_AUTHENTICATED_POINTER and in a chained fixup.
SIGNING_SHIFT, SIGNING_FIELDS_MASK = 32, 0x7_FFFF
AUTHENTICATED_FLAG = 1 << 63  # set in both of those fields
ADDRESS_DIVERSITY = 0x1_0000
KEY_IA, KEY_DA = 0x0_0000, 0x4_0000
IS_SIGNED = 0x8_0000
FUNCTION_POINTER_SIGNING = IS_SIGNED | KEY_IA
AUTH_GOT_SIGNING = IS_SIGNED | KEY_IA | ADDRESS_DIVERSITY

R_LENGTH_32 = 2  # r_length is the base-2 logarithm of the field size
RELOC_UNSIGNED = 0  # both X86_64_RELOC_UNSIGNED and ARM64_RELOC_UNSIGNED

NO_SYMBOL = -1
ANY_SECTION = 0


@cython.final
@cython.cclass
class Operand:
    """An unresolved referent: a symbol of the object file, or else the atom that contains `anchor_address`."""

    symbol: i64  # an index into the object's symbol table, or NO_SYMBOL
    section: i64  # a 1-based section ordinal, or ANY_SECTION
    anchor_address: i64
    value: i64  # the addend if there is a symbol; otherwise the referenced address, which may be outside the atom


@cython.final
@cython.cclass
class Relocation:
    """The input, the unpacked fields and the result of decoding one relocation of an input section."""

    data: Bytes
    word_size: i64
    entry_offset: i64  # the offset of the relocation_info in `data`
    field_offset: i64  # the offset of the relocated field in `data`
    input_address: i64  # the address of that field in the object file

    # The fields of the relocation_info.
    type: i64
    pcrel: bool
    length: i64
    extern: bool
    scattered: bool
    symbol_number: i64  # r_symbolnum, or r_value if the entry is scattered

    # The decoded relocation.
    kind: i64
    indirection: i64
    size: i64  # the size of the relocated field in bytes
    signing: i64
    referent: Operand
    has_subtrahend: bool
    subtrahend: Operand

    def __init__(self, data: Bytes, word_size: int) -> None:
        self.data, self.word_size = data, word_size
        self.referent, self.subtrahend = Operand(), Operand()


@cython.cfunc
@cython.inline
@cython.nogil
def is_absolute_kind(kind: i64) -> bool:
    """Return whether `kind` encodes an absolute address in a field that dyld cannot rebase."""
    return kind == ABSOLUTE32 or ARM_HALF <= kind < ARM_HALF + HALF_DIFFERENCE


@cython.cfunc
@cython.inline
@cython.nogil
def get_branch_addend(kind: i64) -> i64:
    """Return the addend with which a branch of `kind` goes to the start of its referent."""
    return X86_64_BRANCH_ADDEND if kind == X86_64_BRANCH else 0


@cython.cfunc
@cython.inline
@cython.nogil
def encode_signing_fields(signing: i64) -> i64:
    """Return the high 32 bits of a pointer with `signing`, for an object file or a fixup chain."""
    return to_signed64(AUTHENTICATED_FLAG) | (signing & SIGNING_FIELDS_MASK) << SIGNING_SHIFT


@cython.cfunc
@cython.inline
@cython.nogil
def read_relocation_address(data: Bytes, entry_offset: i64) -> i64:
    """Return the r_address of the plain or scattered relocation_info at `entry_offset`."""
    first_word: i64 = load32(data, entry_offset)
    return first_word & R_SCATTERED_ADDRESS_MASK if first_word & R_SCATTERED else first_word


@cython.cfunc
@cython.inline
@cython.nogil
def unpack_relocation(relocation: Relocation, entry_offset: i64) -> None:
    """Unpack the bit fields of the relocation_info at `entry_offset` into `relocation`."""
    first_word: i64 = load32(relocation.data, entry_offset)
    second_word: i64 = load32(relocation.data, entry_offset + R_SECOND_WORD)
    relocation.entry_offset = entry_offset
    relocation.scattered = first_word & R_SCATTERED != 0
    if relocation.scattered:
        relocation.type = first_word >> R_SCATTERED_TYPE_SHIFT & R_TYPE_MASK
        relocation.length = first_word >> R_SCATTERED_LENGTH_SHIFT & R_LENGTH_MASK
        relocation.pcrel = first_word >> R_SCATTERED_PCREL_SHIFT & 1 != 0
        relocation.symbol_number = second_word
        relocation.extern = False
    else:
        relocation.type = second_word >> R_TYPE_SHIFT
        relocation.length = second_word >> R_LENGTH_SHIFT & R_LENGTH_MASK
        relocation.pcrel = second_word >> R_PCREL_SHIFT & 1 != 0
        relocation.symbol_number = second_word & R_SYMBOLNUM_MASK
        relocation.extern = second_word >> R_EXTERN_SHIFT & 1 != 0


@cython.cfunc
@cython.inline
@cython.nogil
def set_operand(relocation: Relocation, operand: Operand, value: i64) -> None:
    """Set `operand` from the unpacked entry. `value` is the addend if r_extern is set, and otherwise an address."""
    operand.symbol = relocation.symbol_number if relocation.extern else NO_SYMBOL
    operand.section = ANY_SECTION if relocation.scattered else relocation.symbol_number
    operand.anchor_address = relocation.symbol_number if relocation.scattered else value
    operand.value = value


@cython.cfunc
@cython.inline
@cython.nogil
def set_field_kind(relocation: Relocation, kind: i64, indirection: i64, expected_pcrel: bool) -> None:
    """Validate the entry of a 32-bit field, and set its `kind` and `indirection`. A GOT reference needs r_extern."""
    if (
        relocation.pcrel != expected_pcrel
        or relocation.length != R_LENGTH_32
        or (indirection != DIRECT and indirection != STUB_IF_BOUND and not relocation.extern)
    ):
        raise_invalid_fields(relocation)
    relocation.kind, relocation.indirection, relocation.size = kind, indirection, 4


@cython.cfunc
@cython.inline
@cython.nogil
def read_data_field(relocation: Relocation) -> i64:
    """Validate the entry of a 4-byte or 8-byte data field, set its size, and return the field's signed value."""
    if relocation.pcrel or relocation.length < R_LENGTH_32:
        raise_invalid_fields(relocation)
    relocation.indirection, relocation.size = DIRECT, 1 << relocation.length
    if relocation.size == 8:
        return load64(relocation.data, relocation.field_offset)
    return sign_extend(load32(relocation.data, relocation.field_offset), 32)


@cython.cfunc
@cython.inline
@cython.nogil
def decode_pointer(relocation: Relocation) -> None:
    """Decode an UNSIGNED or VANILLA entry. A 32-bit addend is signed, and a 32-bit address is unsigned."""
    field_value: i64 = read_data_field(relocation)
    if relocation.size > relocation.word_size:
        raise_oversized_pointer(relocation)
    relocation.kind = POINTER if relocation.size == relocation.word_size else ABSOLUTE32
    if not relocation.extern and relocation.size != 8:
        field_value = load32(relocation.data, relocation.field_offset)
    set_operand(relocation, relocation.referent, field_value)


@cython.cfunc
@cython.nogil
def decode_subtractor(relocation: Relocation) -> None:
    """Decode a SUBTRACTOR entry and the UNSIGNED entry that must follow it."""
    field_value: i64 = read_data_field(relocation)
    relocation.kind = DIFFERENCE64 if relocation.size == 8 else DIFFERENCE32
    relocation.has_subtrahend = True
    # A subtrahend without a symbol resolves to the first atom of its section, and `field_value` includes its address.
    set_operand(relocation, relocation.subtrahend, 0)
    unpack_relocation(relocation, relocation.entry_offset + RELOCATION_SIZE)
    if relocation.type != RELOC_UNSIGNED or 1 << relocation.length != relocation.size:
        raise_unpaired_subtractor(relocation)
    set_operand(relocation, relocation.referent, field_value)


@cython.cfunc
@cython.inline
@cython.nogil
def check_signed_range(value: i64, bit_count: i64) -> i64:
    """Return `value`, or raise FormatError if it does not fit in a signed field of `bit_count` bits."""
    if sign_extend(value, bit_count) != value:
        raise_out_of_range(value, bit_count)
    return value


# Messages are formatted in separate functions, so that the callers stay small enough to inline.


@cython.cfunc
@cython.nogil
def raise_unknown_type(relocation: Relocation) -> None:
    raise FormatError(f"relocation at address {relocation.input_address:#x}: unknown r_type {relocation.type}")


@cython.cfunc
@cython.nogil
def raise_invalid_fields(relocation: Relocation) -> None:
    raise FormatError(
        f"relocation at address {relocation.input_address:#x}: the combination of r_pcrel {relocation.pcrel:d}, "
        f"r_length {relocation.length} and r_extern {relocation.extern:d} is invalid for r_type {relocation.type}"
    )


@cython.cfunc
@cython.nogil
def raise_oversized_pointer(relocation: Relocation) -> None:
    raise FormatError(
        f"relocation at address {relocation.input_address:#x}: "
        f"field size {relocation.size} exceeds the pointer size {relocation.word_size}"
    )


@cython.cfunc
@cython.nogil
def raise_unpaired_subtractor(relocation: Relocation) -> None:
    raise FormatError(
        f"relocation at address {relocation.input_address:#x}: SUBTRACTOR must be followed by an UNSIGNED entry "
        f"of the same size, but the next entry has r_type {relocation.type} and r_length {relocation.length}"
    )


@cython.cfunc
@cython.nogil
def raise_out_of_range(value: i64, bit_count: i64) -> None:
    raise FormatError(f"is out of range: the value {value} does not fit in a signed {bit_count}-bit field")


@cython.cfunc
@cython.nogil
def raise_misaligned_branch(destination: i64, address: i64) -> None:
    raise FormatError(f"is a misaligned branch from {address:#x} to {destination:#x}: 4-byte alignment is required")
