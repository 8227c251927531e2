"""Reads the headers and the attribute values of the compile units of DWARF 2 to 5."""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.leb128 import Cursor, consume_bytes, read_byte, read_sleb, read_uleb
from probelink.columns.strings import get_string_length
from probelink.columns.types import Bytes, I64s, i64
from probelink.columns.unaligned import load32
from probelink.errors import FormatError
from probelink.formats.dwarf.forms import (
    DW_FORM_ADDR,
    DW_FORM_BLOCK,
    DW_FORM_BLOCK1,
    DW_FORM_BLOCK2,
    DW_FORM_BLOCK4,
    DW_FORM_EXPRLOC,
    DW_FORM_IMPLICIT_CONST,
    DW_FORM_LINE_STRP,
    DW_FORM_STRING,
    DW_FORM_STRP,
    DW_FORM_STRX,
    DW_FORM_STRX1,
    DW_FORM_STRX4,
    DWARF64_ESCAPE,
    FORM_SIZES,
    LEB128_SIZE,
)

DW_AT_NAME, DW_AT_COMP_DIR, DW_AT_STR_OFFSETS_BASE = 0x03, 0x1B, 0x72
DW_UT_SKELETON, DW_UT_SPLIT_COMPILE = 4, 5
DWO_ID_SIZE = 8
STR_OFFSETS_HEADER_SIZE = 8
UNIT_LENGTH_SIZE = 4
OFFSET_MASK = 0xFFFF_FFFF
UNKNOWN_SIZE = -2
# A Swift object may start with a unit for the C declarations that it imports.
SWIFT_IMPORTER_UNIT_NAME = b"<swift-imported-modules>"

DWARF_SECTION_NAMES = ("__debug_info", "__debug_abbrev", "__debug_str", "__debug_line_str", "__debug_str_offs")
DEBUG_INFO, DEBUG_ABBREV, DEBUG_STR, DEBUG_LINE_STR, DEBUG_STR_OFFSETS = range(5)

type Attributes = dict[int, tuple[int, int]]  # the form and the raw value of each attribute of a DIE


@cython.cclass
class CompileUnitReader:
    """A reader that is reused for each object file in `data`.

    Before each read, set `section_starts` and `section_ends` for the object's sections, in DWARF_SECTION_NAMES order.
    """

    data: Bytes
    section_starts: I64s
    section_ends: I64s
    info_cursor: Cursor
    abbrev_cursor: Cursor
    address_size: i64

    def __init__(self, data: Bytes) -> None:
        self.data, self.info_cursor, self.abbrev_cursor = data, Cursor(data), Cursor(data)
        self.section_starts, self.section_ends = (
            allocate_i64s(len(DWARF_SECTION_NAMES)),
            allocate_i64s(len(DWARF_SECTION_NAMES)),
        )

    def read_directory_and_name(self) -> tuple[bytes, bytes]:
        """Return the DW_AT_comp_dir and DW_AT_name of the object's own unit, which a debug map requires."""
        unit_start: i64 = self.section_starts[DEBUG_INFO]
        while True:
            unit_start = self.read_header(unit_start)
            seek_abbreviation(self.abbrev_cursor, read_uleb(self.info_cursor))
            directory, name = self.resolve_directory_and_name(self.read_attributes())
            if name != SWIFT_IMPORTER_UNIT_NAME or unit_start >= self.section_ends[DEBUG_INFO]:
                return directory, name

    def read_header(self, unit_start: i64) -> i64:
        """Move the cursors to the first DIE and the abbreviations of the unit at `unit_start`, and return its end."""
        self.info_cursor.offset, self.info_cursor.end = unit_start, self.section_ends[DEBUG_INFO]
        unit_length: i64 = read_integer(self.info_cursor, UNIT_LENGTH_SIZE)
        if unit_length == DWARF64_ESCAPE:
            raise FormatError(f"64-bit DWARF is not supported: unit_length is {DWARF64_ESCAPE:#x}")
        if read_integer(self.info_cursor, 2) >= 5:
            unit_type, self.address_size = read_byte(self.info_cursor), read_byte(self.info_cursor)
            abbrev_offset: i64 = read_integer(self.info_cursor, 4)
            consume_bytes(self.info_cursor, DWO_ID_SIZE if unit_type in (DW_UT_SKELETON, DW_UT_SPLIT_COMPILE) else 0)
        else:
            abbrev_offset, self.address_size = read_integer(self.info_cursor, 4), read_byte(self.info_cursor)
        self.abbrev_cursor.offset = self.section_starts[DEBUG_ABBREV] + abbrev_offset
        self.abbrev_cursor.end = self.section_ends[DEBUG_ABBREV]
        return unit_start + UNIT_LENGTH_SIZE + unit_length

    def read_attributes(self) -> Attributes:
        """Consume the attributes of the DIE whose attribute specifications are at `abbrev_cursor`."""
        attributes: Attributes = {}
        while True:
            attribute, form = read_uleb(self.abbrev_cursor), read_uleb(self.abbrev_cursor)
            if not attribute:
                return attributes
            attributes[attribute] = form, read_value(self, form)

    def resolve_directory_and_name(self, attributes: Attributes) -> tuple[bytes, bytes]:
        """Return the DW_AT_comp_dir and DW_AT_name in a unit's `attributes`. A missing one is an empty string."""
        _, str_offsets_base = attributes.get(DW_AT_STR_OFFSETS_BASE, (0, STR_OFFSETS_HEADER_SIZE))
        directory, name = [
            self.resolve_string(*attributes[key], str_offsets_base & OFFSET_MASK) if key in attributes else b""
            for key in (DW_AT_COMP_DIR, DW_AT_NAME)
        ]
        return directory, name

    def resolve_string(self, form: i64, value: i64, str_offsets_base: i64) -> bytes:
        """Return the string that the attribute `value` refers to, or an empty string if `form` is not a string form."""
        section_index: i64 = (
            DEBUG_INFO if form == DW_FORM_STRING else DEBUG_LINE_STR if form == DW_FORM_LINE_STRP else DEBUG_STR
        )
        if form == DW_FORM_STRX or DW_FORM_STRX1 <= form <= DW_FORM_STRX4:
            value = load32(
                self.data, self.section_starts[DEBUG_STR_OFFSETS] + str_offsets_base + 4 * (value & OFFSET_MASK)
            )
        elif form not in (DW_FORM_STRING, DW_FORM_STRP, DW_FORM_LINE_STRP):
            return b""
        start: i64 = value if section_index == DEBUG_INFO else self.section_starts[section_index] + value
        length: i64 = get_string_length(self.data, start, self.section_ends[section_index])
        if length < 0:
            raise EOFError
        return bytes(self.data[start : start + length])


@cython.cfunc
def read_integer(cursor: Cursor, size: i64) -> i64:
    """Consume a little-endian integer of `size` bytes, and return its low 32 bits."""
    offset: i64 = consume_bytes(cursor, size)
    value: i64 = 0
    for index in range(min(size, 4) - 1, -1, -1):
        value = value << 8 | cursor.data[offset + index]
    return value


@cython.cfunc
def skip_attribute_specifications(abbrev_cursor: Cursor) -> None:
    attribute: i64 = 1
    while attribute:
        attribute = read_uleb(abbrev_cursor)
        if read_uleb(abbrev_cursor) == DW_FORM_IMPLICIT_CONST:
            read_sleb(abbrev_cursor)


@cython.cfunc
def seek_abbreviation(abbrev_cursor: Cursor, code: i64) -> None:
    """Advance `abbrev_cursor` to the attribute specifications of the abbreviation `code`."""
    while True:
        is_match: bool = read_uleb(abbrev_cursor) == code
        read_uleb(abbrev_cursor)  # the tag
        read_byte(abbrev_cursor)  # the DW_CHILDREN flag
        if is_match:
            return
        skip_attribute_specifications(abbrev_cursor)


@cython.cfunc
def read_value(reader: CompileUnitReader, form: i64) -> i64:
    """Consume an attribute value in `form`, and return it. For an inline string or a block, return its start."""
    cursor: Cursor = reader.info_cursor
    if form == DW_FORM_IMPLICIT_CONST:
        return read_sleb(reader.abbrev_cursor)
    if form == DW_FORM_STRING:
        return consume_bytes(cursor, get_string_length(reader.data, cursor.offset, cursor.end) + 1)
    size: i64 = reader.address_size if form == DW_FORM_ADDR else FORM_SIZES.get(form, UNKNOWN_SIZE)
    if size == UNKNOWN_SIZE:
        raise FormatError(f"the compile unit uses the unknown DWARF form {form:#x}")
    start: i64 = cursor.offset
    value: i64 = read_uleb(cursor) if size == LEB128_SIZE else read_integer(cursor, size)
    if form in (DW_FORM_BLOCK, DW_FORM_BLOCK1, DW_FORM_BLOCK2, DW_FORM_BLOCK4, DW_FORM_EXPRLOC):
        consume_bytes(cursor, value)
        return start
    return value
