"""Encodes protocol buffer fields, either as `bytes` or, without the GIL, into an `OutputBuffer`."""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.leb128 import write_uleb
from probelink.columns.types import i64
from probelink.xray.reading.output import OutputBuffer, write_byte

WIRE_TYPE_VARINT = 0
WIRE_TYPE_LENGTH_DELIMITED = 2
FIELD_NUMBER_SHIFT = 3  # a tag contains the field number above the wire type
MAX_VARINT_SIZE = 10


def encode_varint(value: int) -> bytes:
    buffer = allocate_u8s(MAX_VARINT_SIZE)
    return bytes(buffer[: write_uleb(buffer, 0, value)])


def encode_integer(field_number: int, value: int) -> bytes:
    return encode_varint(field_number << FIELD_NUMBER_SHIFT | WIRE_TYPE_VARINT) + encode_varint(value)


def encode_message(field_number: int, *fields: bytes) -> bytes:
    """Return a length-delimited field whose body is the concatenation of `fields`."""
    tag = field_number << FIELD_NUMBER_SHIFT | WIRE_TYPE_LENGTH_DELIMITED
    body = b"".join(fields)
    return encode_varint(tag) + encode_varint(len(body)) + body


def encode_string(field_number: int, value: bytes) -> bytes:
    """Return a string field. A string must be valid UTF-8, so invalid bytes in `value` become backslash escapes."""
    return encode_message(field_number, value.decode(errors="backslashreplace").encode())


@cython.cfunc
@cython.inline
@cython.nogil
def write_integer(output: OutputBuffer, field_number: i64, value: i64) -> None:
    """Append a varint field. `field_number` must be below 16, so that the tag is one byte."""
    write_byte(output, field_number << FIELD_NUMBER_SHIFT | WIRE_TYPE_VARINT)
    output.size = write_uleb(output.data, output.size, value)


@cython.cfunc
@cython.inline
@cython.nogil
def begin_message(output: OutputBuffer, field_number: i64) -> i64:
    """Append a one-byte tag and a placeholder for a one-byte length, and return the offset of the message's body."""
    write_byte(output, field_number << FIELD_NUMBER_SHIFT | WIRE_TYPE_LENGTH_DELIMITED)
    write_byte(output, 0)
    return output.size


@cython.cfunc
@cython.inline
@cython.nogil
def end_message(output: OutputBuffer, body_offset: i64) -> None:
    """Store the length of the message whose body starts at `body_offset`. The length must be below 128."""
    output.data[body_offset - 1] = output.size - body_offset
