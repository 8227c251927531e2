"""Checks an offset or an index that was read from a file, and names its field if it is out of bounds."""

lazy from struct import Struct
lazy from typing import Any

from probelink.errors import FormatError


def index_checked[Item](table: list[Item], index: int, field_name: str) -> Item:
    """Return `table[index]`, or raise a FormatError that names `field_name`, from which `index` was read."""
    if not 0 <= index < len(table):
        raise FormatError(f"corrupt: {field_name} is {index}, but its table has {len(table)} entries")
    return table[index]


def slice_checked(data: memoryview, offset: int, size: int, description: str) -> memoryview:
    """Return `size` bytes of `data` at `offset`, or raise a FormatError that names `description`."""
    if offset + size > len(data):
        raise FormatError(
            f"truncated or corrupt: {description} is out of bounds: offset {offset} + size {size} exceeds {len(data)}"
        )
    return data[offset : offset + size]


def unpack_record(record: Struct, data: memoryview, description: str, offset: int = 0) -> tuple[Any, ...]:
    """Unpack `record` from `data` at `offset`, or raise a FormatError that names `description`."""
    return record.unpack(slice_checked(data, offset, record.size, description))
