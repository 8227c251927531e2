"""Decodes the __unwind_info section, whose format is defined in <mach-o/compact_unwind_encoding.h>."""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.types import Bytes, I64s, i64
from probelink.columns.unaligned import load16, load32
from probelink.errors import FormatError
from probelink.formats.macho.constants import UNWIND_HAS_LSDA

UNWIND_SECTION_VERSION = 1
UNWIND_SECOND_LEVEL_REGULAR = 2
UNWIND_SECOND_LEVEL_COMPRESSED = 3
FIELD_SIZE = 4  # the size of a header field, an encoding, a personality offset or a compressed entry
HEADER_SIZE = 28  # the version, then the offset and count of the common encodings, the personalities and the index
HEADER_COMMON_ENCODINGS, HEADER_PERSONALITIES, HEADER_INDEX = 4, 12, 20
INDEX_ENTRY_SIZE = 12  # functionOffset, secondLevelPagesSectionOffset, lsdaIndexArraySectionOffset
INDEX_PAGE, INDEX_LSDAS = 4, 8
LSDA_ENTRY_SIZE = 8  # functionOffset, lsdaOffset
REGULAR_ENTRY_SIZE = 8  # functionOffset, encoding
PAGE_ENTRIES, PAGE_ENTRY_COUNT, PAGE_ENCODINGS, PAGE_ENCODING_COUNT = 4, 6, 8, 10  # 16-bit fields after the kind
FUNCTION_OFFSET_BITS = 24  # the low bits of a compressed entry; the high bits are its encoding index

NO_LSDA = -1


@cython.final
@cython.cclass
class UnwindInfoDecoder:
    """Lists the entries in the order of the section, which must be the order of their functions.

    Each entry of the first-level index is also a row, with encoding 0, before the entries of its page.
    """

    data: Bytes
    function_offsets: I64s
    encodings: I64s
    lsda_offsets: I64s  # NO_LSDA if the encoding lacks UNWIND_HAS_LSDA, or the unwinder's search finds no LSDA
    row_count: i64

    def __init__(self, data: Bytes) -> None:
        capacity = len(data) // FIELD_SIZE
        self.data, self.row_count = data, 0
        self.function_offsets, self.encodings = allocate_i64s(capacity), allocate_i64s(capacity)
        self.lsda_offsets = allocate_i64s(capacity)

    def read_entries(self) -> list[memoryview]:
        """Return the function offsets, the encodings and the LSDA offsets."""
        if load32(self.data, 0) != UNWIND_SECTION_VERSION:
            raise FormatError(f"unknown version {load32(self.data, 0)}")
        index_count: i64 = load32(self.data, HEADER_INDEX + FIELD_SIZE)
        for index in range(index_count):
            index_entry: i64 = load32(self.data, HEADER_INDEX) + index * INDEX_ENTRY_SIZE
            self.append_entry(load32(self.data, index_entry), 0, index_entry)
            if index < index_count - 1:  # the last entry only marks the end of the last function
                self.decode_page(index_entry)
        columns = [memoryview(self.function_offsets), memoryview(self.encodings), memoryview(self.lsda_offsets)]
        return [column[: self.row_count] for column in columns]

    def read_personalities(self) -> list[int]:
        """Return the image offset of the pointer to each personality routine."""
        start: i64 = load32(self.data, HEADER_PERSONALITIES)
        personality_count: i64 = load32(self.data, HEADER_PERSONALITIES + FIELD_SIZE)
        return [load32(self.data, start + index * FIELD_SIZE) for index in range(personality_count)]

    @cython.cfunc
    def decode_page(self, index_entry: i64) -> None:
        page: i64 = load32(self.data, index_entry + INDEX_PAGE)
        kind: i64 = load32(self.data, page)
        if not UNWIND_SECOND_LEVEL_REGULAR <= kind <= UNWIND_SECOND_LEVEL_COMPRESSED:
            raise FormatError(f"the page at offset {page:#x} has unknown kind {kind}")
        start: i64 = page + load16(self.data, page + PAGE_ENTRIES)
        for index in range(load16(self.data, page + PAGE_ENTRY_COUNT)):
            if kind == UNWIND_SECOND_LEVEL_REGULAR:
                entry: i64 = start + index * REGULAR_ENTRY_SIZE
                self.append_entry(load32(self.data, entry), load32(self.data, entry + FIELD_SIZE), index_entry)
            else:
                bits: i64 = load32(self.data, start + index * FIELD_SIZE)
                function_offset: i64 = load32(self.data, index_entry) + (bits & (1 << FUNCTION_OFFSET_BITS) - 1)
                self.append_entry(function_offset, self.get_encoding(page, bits >> FUNCTION_OFFSET_BITS), index_entry)

    @cython.cfunc
    def get_encoding(self, page: i64, encoding_index: i64) -> i64:
        local_index: i64 = encoding_index - load32(self.data, HEADER_COMMON_ENCODINGS + FIELD_SIZE)
        if local_index < 0:
            return load32(self.data, load32(self.data, HEADER_COMMON_ENCODINGS) + encoding_index * FIELD_SIZE)
        if local_index >= load16(self.data, page + PAGE_ENCODING_COUNT):
            raise FormatError(f"the page at offset {page:#x} has no encoding with index {encoding_index}")
        return load32(self.data, page + load16(self.data, page + PAGE_ENCODINGS) + local_index * FIELD_SIZE)

    @cython.cfunc
    def append_entry(self, function_offset: i64, encoding: i64, index_entry: i64) -> None:
        row: i64 = self.row_count
        if row == len(self.encodings):
            raise FormatError(f"the pages overlap: they have more entries than fit in {len(self.data)} bytes")
        self.function_offsets[row], self.encodings[row] = function_offset, encoding
        self.lsda_offsets[row] = self.find_lsda(function_offset, index_entry) if encoding & UNWIND_HAS_LSDA else NO_LSDA
        self.row_count += 1

    @cython.cfunc
    def find_lsda(self, function_offset: i64, index_entry: i64) -> i64:
        """Return the LSDA of a function, by a binary search of the LSDA entries that belong to its page."""
        start: i64 = load32(self.data, index_entry + INDEX_LSDAS)
        low: i64 = 0
        high: i64 = max(0, load32(self.data, index_entry + INDEX_ENTRY_SIZE + INDEX_LSDAS) - start) // LSDA_ENTRY_SIZE
        while low < high:
            middle: i64 = (low + high) >> 1
            key: i64 = load32(self.data, start + middle * LSDA_ENTRY_SIZE)
            if key == function_offset:
                return load32(self.data, start + middle * LSDA_ENTRY_SIZE + FIELD_SIZE)
            if key < function_offset:
                low = middle + 1
            else:
                high = middle
        return NO_LSDA
