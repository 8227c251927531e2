"""LEB128 encoding and decoding, and a bounds-checked cursor for sequential reads."""

import cython

from probelink.columns.types import MASK64, Bytes, U8s, i64, u64
from probelink.columns.unaligned import load8, load_word, sign_extend, to_signed64
from probelink.errors import FormatError

MAX_ENCODED_SIZE = 10  # in bytes, for a 64-bit value
MAX_ENCODED_BITS = 7 * MAX_ENCODED_SIZE


@cython.final
@cython.cclass
class Cursor:
    """A read position in `data[offset:end]`. A read past `end` raises EOFError."""

    data: Bytes
    offset: i64
    end: i64

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.offset = 0
        self.end = len(data)


@cython.cfunc
@cython.inline
@cython.nogil
def consume_bytes(cursor: Cursor, size: i64) -> i64:
    """Advance `cursor` by `size` bytes, and return its previous offset."""
    if size < 0 or size > cursor.end - cursor.offset:
        raise EOFError
    cursor.offset += size
    return cursor.offset - size


@cython.cfunc
@cython.inline
@cython.nogil
def read_byte(cursor: Cursor) -> i64:
    return load8(cursor.data, consume_bytes(cursor, 1))


@cython.cfunc
@cython.inline
@cython.nogil
def read_word(cursor: Cursor, size: i64) -> i64:
    return load_word(cursor.data, consume_bytes(cursor, size), size)


@cython.cfunc
@cython.inline
@cython.nogil
def read_uleb(cursor: Cursor) -> i64:
    """Decode a ULEB128 value as a signed 64-bit integer, so that values of 2**63 and above are negative."""
    bits: u64 = 0
    for shift in range(0, MAX_ENCODED_BITS, 7):
        byte: u64 = read_byte(cursor)
        bits |= (byte & 0x7F) << shift & MASK64
        if byte < 0x80:
            return to_signed64(bits)
    raise FormatError("a LEB128 value is longer than 10 bytes, so it exceeds 64 bits")


@cython.cfunc
@cython.nogil
def read_sleb(cursor: Cursor) -> i64:
    start: i64 = cursor.offset
    value: i64 = read_uleb(cursor)
    bit_count: i64 = 7 * (cursor.offset - start)
    if bit_count < 63:
        return sign_extend(value, bit_count)
    return value - 0x7FFF_FFFF_FFFF_FFFF - 1 if bit_count == 63 and value >> 62 else value


@cython.cfunc
@cython.inline
@cython.nogil
def get_uleb_size(value: i64) -> i64:
    size: i64 = 1
    while value >> 7 > 0:
        value >>= 7
        size += 1
    return size if value >= 0 else MAX_ENCODED_SIZE


@cython.cfunc
@cython.inline
@cython.nogil
def write_uleb(data: U8s, offset: i64, value: i64) -> i64:
    """Encode `value` at `offset` as an unsigned 64-bit ULEB128, and return the end offset."""
    bits: u64 = value & MASK64
    while bits >= 0x80:
        data[offset] = bits & 0x7F | 0x80
        bits >>= 7
        offset += 1
    data[offset] = bits
    return offset + 1


@cython.cfunc
@cython.nogil
def write_sleb(data: U8s, offset: i64, value: i64) -> i64:
    """Encode `value` at `offset` as an SLEB128, and return the end offset."""
    while not -0x40 <= value < 0x40:
        data[offset] = value & 0x7F | 0x80
        value >>= 7
        offset += 1
    data[offset] = value & 0x7F
    return offset + 1
