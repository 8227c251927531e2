"""Unaligned loads and stores of little-endian integers.

Each access makes one explicit bounds check instead of Cython's check for each byte, which lets the C compiler merge the
bytes into a single load or store. No other module disables bounds checks.

A load that is out of bounds raises EOFError, because its offset comes from an input. A store raises IndexError.
"""

import cython

from probelink.columns.types import MASK64, Bytes, U8s, i64, u64


@cython.cfunc
@cython.inline
@cython.nogil
def check_load_range(buffer_size: i64, offset: i64, size: i64) -> None:
    if offset < 0 or offset > buffer_size - size:
        raise EOFError


@cython.cfunc
@cython.inline
@cython.nogil
def check_store_range(buffer_size: i64, offset: i64, size: i64) -> None:
    if offset < 0 or offset > buffer_size - size:
        raise IndexError


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def load8(data: Bytes, offset: i64) -> i64:
    check_load_range(len(data), offset, 1)
    return data[offset]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def load16(data: Bytes, offset: i64) -> i64:
    check_load_range(len(data), offset, 2)
    return data[offset] | data[offset + 1] << 8


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def load32(data: Bytes, offset: i64) -> i64:
    check_load_range(len(data), offset, 4)
    byte3: i64 = data[offset + 3]
    return data[offset] | data[offset + 1] << 8 | data[offset + 2] << 16 | byte3 << 24


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def load_bits64(data: Bytes, offset: i64) -> u64:
    check_load_range(len(data), offset, 8)
    byte3: u64 = data[offset + 3]
    byte4: u64 = data[offset + 4]
    byte5: u64 = data[offset + 5]
    byte6: u64 = data[offset + 6]
    byte7: u64 = data[offset + 7]
    return (
        data[offset]
        | data[offset + 1] << 8
        | data[offset + 2] << 16
        | byte3 << 24
        | byte4 << 32
        | byte5 << 40
        | byte6 << 48
        | byte7 << 56
    )


@cython.cfunc
@cython.inline
@cython.nogil
def swap_bytes(bits: u64) -> u64:
    bits = (bits & 0x00FF_00FF_00FF_00FF) << 8 | bits >> 8 & 0x00FF_00FF_00FF_00FF
    bits = (bits & 0x0000_FFFF_0000_FFFF) << 16 | bits >> 16 & 0x0000_FFFF_0000_FFFF
    return (bits & 0xFFFF_FFFF) << 32 | bits >> 32


@cython.cfunc
@cython.inline
@cython.nogil
def to_signed64(bits: u64) -> i64:
    """Return the unsigned 64-bit value `bits` reinterpreted as a two's complement integer."""
    low_bits: i64 = bits & 0x7FFF_FFFF_FFFF_FFFF
    return low_bits - 0x7FFF_FFFF_FFFF_FFFF - 1 if bits >> 63 else low_bits


@cython.cfunc
@cython.inline
@cython.nogil
def sign_extend(value: i64, bit_count: i64) -> i64:
    """Return the low `bit_count` bits of `value` as a two's complement integer. `bit_count` is at most 62."""
    sign_bit: i64 = 1
    sign_bit <<= bit_count - 1
    return ((value & (2 * sign_bit - 1)) ^ sign_bit) - sign_bit


@cython.cfunc
@cython.inline
@cython.nogil
def load64(data: Bytes, offset: i64) -> i64:
    return to_signed64(load_bits64(data, offset))


@cython.cfunc
@cython.inline
@cython.nogil
def load_word(data: Bytes, offset: i64, word_size: i64) -> i64:
    """Load an integer of `word_size` bytes, which is 4 or 8."""
    return load64(data, offset) if word_size == 8 else load32(data, offset)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def store16(data: U8s, offset: i64, value: i64) -> None:
    check_store_range(len(data), offset, 2)
    data[offset], data[offset + 1] = value & 0xFF, value >> 8 & 0xFF


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def store32(data: U8s, offset: i64, value: i64) -> None:
    check_store_range(len(data), offset, 4)
    data[offset], data[offset + 1] = value & 0xFF, value >> 8 & 0xFF
    data[offset + 2], data[offset + 3] = value >> 16 & 0xFF, value >> 24 & 0xFF


@cython.cfunc
@cython.inline
@cython.nogil
@cython.boundscheck(False)
def store_bits64(data: U8s, offset: i64, bits: u64) -> None:
    check_store_range(len(data), offset, 8)
    data[offset], data[offset + 1] = bits & 0xFF, bits >> 8 & 0xFF
    data[offset + 2], data[offset + 3] = bits >> 16 & 0xFF, bits >> 24 & 0xFF
    data[offset + 4], data[offset + 5] = bits >> 32 & 0xFF, bits >> 40 & 0xFF
    data[offset + 6], data[offset + 7] = bits >> 48 & 0xFF, bits >> 56


@cython.cfunc
@cython.inline
@cython.nogil
def store64(data: U8s, offset: i64, value: i64) -> None:
    store_bits64(data, offset, value & MASK64)


@cython.cfunc
@cython.inline
@cython.nogil
def store_word(data: U8s, offset: i64, word_size: i64, value: i64) -> None:
    if word_size == 8:
        store32(data, offset + 4, value >> 32)
    store32(data, offset, value)


@cython.cfunc
@cython.inline
@cython.nogil
def copy_bytes(destination: U8s, destination_offset: i64, source: Bytes, source_offset: i64, size: i64) -> None:
    """Copy `size` bytes between ranges that do not overlap.

    This is faster than slice assignment, which updates reference counts.
    """
    check_store_range(len(destination), destination_offset, size)
    if size < 8:
        check_load_range(len(source), source_offset, size)
        for index in range(size):
            destination[destination_offset + index] = source[source_offset + index]
        return
    for index in range(0, size - 8, 8):
        store_bits64(destination, destination_offset + index, load_bits64(source, source_offset + index))
    store_bits64(destination, destination_offset + size - 8, load_bits64(source, source_offset + size - 8))


@cython.cfunc
@cython.inline
@cython.nogil
def align_up(value: i64, alignment: i64) -> i64:
    return (value + alignment - 1) & -alignment
