"""Reads `ar` archives in the BSD, GNU and thin formats, and their symbol indexes."""

import os
lazy from collections.abc import Iterator

import cython

from probelink.columns.table import Table
from probelink.columns.types import Bytes, I64s, i64
from probelink.columns.unaligned import load_word
from probelink.errors import FormatError
from probelink.files import map_file

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"
MAGIC_SIZE = 8

# The field offsets and sizes of `struct ar_hdr`.
HEADER_SIZE = 60
AR_NAME_SIZE = 16
AR_DATE, AR_DATE_SIZE = 16, 12
AR_SIZE, AR_SIZE_SIZE = 48, 10
AR_FMAG = 58
BSD_LONG_NAME_PREFIX = b"#1/"  # followed by the size of the name, which is stored after the header

# The names of the decimal fields, by the offset of their first digit in the header.
DECIMAL_FIELD_NAMES = {len(BSD_LONG_NAME_PREFIX): "ar_name", AR_DATE: "ar_date", AR_SIZE: "ar_size"}

# The word size of a symbol index, by the name of its member.
BSD_INDEX_WORD_SIZES = {b"__.SYMDEF": 4, b"__.SYMDEF SORTED": 4, b"__.SYMDEF_64": 8, b"__.SYMDEF_64 SORTED": 8}
GNU_INDEX_WORD_SIZES = {b"/": 4, b"/SYM64/": 8}
GNU_NAME_TABLE = b"//"
SLASH, HASH, SPACE, DIGIT_ZERO, BACKQUOTE = map(ord, "/# 0`")


@cython.final
@cython.cclass
class MemberTable(Table):
    header_offset: I64s
    data_offset: I64s  # not valid in a thin archive, whose members are separate files
    size: I64s


@cython.cfunc
@cython.nogil
def raise_invalid_digit(field_offset: i64, byte: i64) -> None:
    raise FormatError(
        f"corrupt archive: header field {DECIMAL_FIELD_NAMES[field_offset]} contains the non-digit byte {byte:#04x}"
    )


@cython.cfunc
@cython.nogil
def parse_decimal(data: Bytes, header_offset: i64, field_offset: i64, width: i64) -> i64:
    """Parse the space-padded decimal field of `width` bytes at `field_offset` in the header at `header_offset`."""
    offset: i64 = header_offset + field_offset
    value: i64 = 0
    for index in range(offset, offset + width):
        if data[index] == SPACE:
            break
        if not DIGIT_ZERO <= data[index] <= DIGIT_ZERO + 9:
            raise_invalid_digit(field_offset, data[index])
        value = 10 * value + data[index] - DIGIT_ZERO
    return value


@cython.final
@cython.cclass
class Archive:
    """The archive in `data[start:end]`. All offsets are relative to `data`.

    `members` excludes the special members, which are the symbol index and the GNU name table.
    """

    data: Bytes
    start: i64
    end: i64
    is_thin: bool
    members: MemberTable
    name_table: bytes

    # The symbol index: an array of entries, followed by a string table.
    index_word_size: i64  # 0 if the archive has no index
    index_is_bsd: bool
    index_start: i64
    index_entry_count: i64
    strings_start: i64
    strings_end: i64

    def __init__(self, data: Bytes, start: i64, end: i64) -> None:
        self.data, self.start, self.end = data, start, end
        self.is_thin = self.read_bytes(start, MAGIC_SIZE) == THIN_MAGIC
        self.members = MemberTable(64)
        self.name_table = b""
        self.index_word_size = self.index_entry_count = 0
        header_offset: i64 = start + MAGIC_SIZE
        while header_offset < end:
            header_offset = self.read_member(header_offset)

    def read_bytes(self, offset: i64, size: i64) -> bytes:
        return bytes(self.data[offset : offset + size])

    def read_member(self, header_offset: i64) -> i64:
        """Record the member whose header is at `header_offset`, and return the offset of the next header."""
        if header_offset + HEADER_SIZE > self.end or self.data[header_offset + AR_FMAG] != BACKQUOTE:
            raise FormatError(f"truncated or corrupt archive: no member header at offset {header_offset - self.start}")
        start: i64 = header_offset + HEADER_SIZE
        end: i64 = start + parse_decimal(self.data, header_offset, AR_SIZE, AR_SIZE_SIZE)
        # Special members precede all regular members, so later names need not be read.
        name = self.read_raw_name(header_offset) if self.members.count == 1 else None
        is_special: bool = name in BSD_INDEX_WORD_SIZES or name in GNU_INDEX_WORD_SIZES or name == GNU_NAME_TABLE
        stored_end: i64 = start if self.is_thin and not is_special else end
        if stored_end > self.end or start + self.get_long_name_size(header_offset) > end:
            raise self.make_size_error(header_offset, end - start)
        start += self.get_long_name_size(header_offset)
        if name == GNU_NAME_TABLE:
            self.name_table = self.read_bytes(start, end - start)
        elif is_special and name:
            self.read_index(name, start, end)
        else:
            row: i64 = self.members.extend(1)
            self.members.header_offset[row] = header_offset
            self.members.data_offset[row], self.members.size[row] = start, end - start
        return stored_end + (stored_end - self.start & 1)  # headers are aligned to two bytes

    def make_size_error(self, header_offset: i64, size: i64) -> FormatError:
        name = self.read_name(header_offset).decode(errors="replace")
        if size < (name_size := self.get_long_name_size(header_offset)):
            cause = f"is smaller than the size of the member's long name ({name_size})"
        else:
            cause = f"extends past the end of the archive (size {self.end - self.start})"
        return FormatError(f"truncated archive: member {name}: ar_size {size} {cause}")

    def read_index(self, name: bytes, start: i64, end: i64) -> None:
        """Locate the entries and strings of the symbol index in `data[start:end]`, whose member name is `name`.

        A BSD index contains the size of its entries, (string offset, header offset) entries, the size of its strings,
        and the strings. A GNU index is big-endian, and contains an entry count, header offsets, and strings in order.
        """
        self.index_is_bsd = name in BSD_INDEX_WORD_SIZES
        word_size: i64 = (BSD_INDEX_WORD_SIZES if self.index_is_bsd else GNU_INDEX_WORD_SIZES)[name]
        self.index_word_size, self.index_start, self.strings_end = word_size, start + word_size, end
        first_word = int.from_bytes(self.read_bytes(start, word_size), "little" if self.index_is_bsd else "big")
        strings_offset = word_size + (first_word + word_size if self.index_is_bsd else first_word * word_size)
        if strings_offset > end - start:
            raise FormatError(
                f"corrupt archive: the symbol index needs {strings_offset} bytes, but its member has {end - start}"
            )
        self.index_entry_count = first_word // (2 * word_size) if self.index_is_bsd else first_word
        self.strings_start = start + strings_offset

    def get_long_name_size(self, header_offset: i64) -> i64:
        """Return the size of the BSD long name that follows the header at `header_offset`, or 0 if there is none."""
        if self.data[header_offset] != HASH or self.data[header_offset + 2] != SLASH:
            return 0
        prefix_size: i64 = len(BSD_LONG_NAME_PREFIX)
        return parse_decimal(self.data, header_offset, prefix_size, AR_NAME_SIZE - prefix_size)

    def read_raw_name(self, header_offset: i64) -> bytes:
        """Return the name of the member at `header_offset`, without resolving a reference to the GNU name table."""
        long_name_size: i64 = min(self.get_long_name_size(header_offset), self.end - header_offset - HEADER_SIZE)
        if long_name_size:
            return self.read_bytes(header_offset + HEADER_SIZE, long_name_size).rstrip(b"\0")
        return self.read_bytes(header_offset, AR_NAME_SIZE).rstrip()

    def read_name(self, header_offset: i64) -> bytes:
        name = self.read_raw_name(header_offset)
        if name.startswith(b"/") and name[1:].isdigit():
            name_start = int(name[1:])
            name_end = self.name_table.find(b"\n", name_start)
            name = self.name_table[name_start:name_end] if name_end >= 0 else self.name_table[name_start:]
        return name.removesuffix(b"/")

    def get_member_name(self, member_index: i64) -> bytes:
        return self.read_name(self.members.header_offset[member_index])

    def get_member_mtime(self, member_index: i64) -> i64:
        return parse_decimal(self.data, self.members.header_offset[member_index], AR_DATE, AR_DATE_SIZE)


def iterate_members(path: str, data: memoryview) -> Iterator[tuple[str | None, memoryview]]:
    """Yield the name and contents of each member of the archive `data`, or `(None, data)` if it is not an archive.

    The members of a thin archive are opened relative to the directory of `path`.
    """
    if data[:MAGIC_SIZE] not in (MAGIC, THIN_MAGIC):
        yield None, data
        return
    archive = Archive(data, 0, len(data))
    for member_index in range(1, archive.members.count):
        name, start = os.fsdecode(archive.get_member_name(member_index)), archive.members.data_offset[member_index]
        if "\0" in name:
            raise FormatError(f"corrupt archive: the member name {name!r} contains a NUL byte")
        if archive.is_thin:
            yield name, map_file(os.path.join(os.path.dirname(path), name))
        else:
            yield name, data[start : start + archive.members.size[member_index]]


@cython.cfunc
@cython.inline
@cython.nogil
def get_indexed_member_header(archive: Archive, entry_index: i64) -> i64:
    """Return the header offset of the member that defines the symbol at `entry_index` in the symbol index."""
    word_size: i64 = archive.index_word_size
    if archive.index_is_bsd:
        return archive.start + load_word(
            archive.data, archive.index_start + (2 * entry_index + 1) * word_size, word_size
        )
    header_offset: i64 = 0
    for offset in range(
        archive.index_start + entry_index * word_size, archive.index_start + (entry_index + 1) * word_size
    ):
        header_offset = (header_offset & 0xFFFF_FFFF_FFFF) << 8 | archive.data[offset]
    return archive.start + header_offset


@cython.cfunc
@cython.inline
@cython.nogil
def get_indexed_name_offset(archive: Archive, entry_index: i64, previous_end: i64) -> i64:
    """Return the offset of the name of entry `entry_index`. `previous_end` is the offset of the previous name's NUL."""
    word_size: i64 = archive.index_word_size
    if archive.index_is_bsd:
        return archive.strings_start + load_word(
            archive.data, archive.index_start + 2 * entry_index * word_size, word_size
        )
    return previous_end + 1 if entry_index else archive.strings_start
