"""Reads the blocks and records of an LLVM bitstream, and skips those that the caller does not request."""

import cython

from probelink.columns.arrays import allocate_i64s, resize_column
from probelink.columns.types import Bytes, I64s, i64
from probelink.columns.unaligned import align_up, load8, load32
from probelink.errors import FormatError
from probelink.formats.bitcode.constants import (
    BLOCK_ID_WIDTH,
    CHAR6_WIDTH,
    DEFINE_ABBREV,
    ENCODING_ARRAY,
    ENCODING_BLOB,
    ENCODING_CHAR6,
    ENCODING_DATA_WIDTH,
    ENCODING_FIXED,
    ENCODING_LITERAL,
    ENCODING_VBR,
    ENCODING_WIDTH,
    END_BLOCK,
    ENTER_SUBBLOCK,
    FIRST_APPLICATION_ABBREV,
    LITERAL_WIDTH,
    NEW_ABBREV_WIDTH,
    OPERAND_COUNT_WIDTH,
    RECORD_FIELD_WIDTH,
    UNABBREV_RECORD,
    WORD_BITS,
)

CHAR6_ALPHABET = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._"
MASK_BITS = 62  # the number of block IDs or record codes that a mask can select
VALUE_BITS = 62  # the higher bits of a VBR value are discarded; no field that a linker reads has them
MIN_ENTRY_BITS = 64  # the minimum size of a top-level block; fewer remaining bits are padding
ABBREV_CAPACITY = 64


@cython.final
@cython.cclass
class BlockReader:
    """Reads the entries of one block. Every position is in bits from the start of `data`.

    Abbreviations from a BLOCKINFO block are not supported. LLVM defines none for the blocks that a linker reads.
    """

    data: Bytes
    position: i64
    end: i64
    abbrev_width: i64
    abbrev_count: i64
    abbrev_starts: I64s  # abbreviation N has the items of `abbrev_fields` from index N up to index N + 1
    abbrev_fields: I64s  # the encoding and the value of each operand
    # The entry at which `find_entry` stopped: a subblock if `is_block`, and otherwise a record.
    is_block: bool
    code: i64  # the block ID or the record code
    operands: list[int]
    contents_start: i64  # the start of the subblock's entries, or of the record's blob
    contents_end: i64
    subblock_abbrev_width: i64

    def __init__(self, data: Bytes, position: i64, end: i64, abbrev_width: i64) -> None:
        self.data, self.position, self.end, self.abbrev_width = data, position, end, abbrev_width
        self.abbrev_starts, self.abbrev_fields = allocate_i64s(ABBREV_CAPACITY), allocate_i64s(ABBREV_CAPACITY)
        self.abbrev_count = self.code = self.contents_start = self.contents_end = self.subblock_abbrev_width = 0
        self.is_block, self.operands = False, []

    def enter_block(self) -> BlockReader:
        """Return a reader for the subblock at which `find_entry` stopped."""
        return BlockReader(self.data, self.contents_start, self.contents_end, self.subblock_abbrev_width)

    def get_blob(self) -> memoryview:
        return memoryview(self.data)[self.contents_start // 8 : self.contents_end // 8]

    def find_top_level_block(self) -> bool:
        """Advance to the next block of a file, and return whether there is one."""
        if self.end - self.position <= MIN_ENTRY_BITS or self.read_fixed(self.abbrev_width) != ENTER_SUBBLOCK:
            return False
        self.skip_subblock()
        return True

    def find_entry(self, block_mask: i64, code_mask: i64, skip_count: i64 = 0) -> bool:
        """Advance to the next subblock or record whose bit is in its mask, and return False if the block ends first.

        The first `skip_count` records are skipped, whatever their code.
        """
        while True:
            abbrev_id: i64 = self.read_fixed(self.abbrev_width)
            if abbrev_id == END_BLOCK:
                return False
            if abbrev_id == DEFINE_ABBREV:
                self.define_abbreviation()
            elif abbrev_id == ENTER_SUBBLOCK:
                self.skip_subblock()
                if self.is_selected(block_mask):
                    return True
            elif self.read_record(abbrev_id, 0 if skip_count > 0 else code_mask):
                return True
            else:
                skip_count -= 1

    def read_vbr_values(self, count: i64, width: i64) -> list[int]:
        return [self.read_vbr(width) for _ in range(count)]

    @cython.cfunc
    @cython.inline
    def is_selected(self, mask: i64) -> bool:
        return self.code < MASK_BITS and mask >> self.code & 1 != 0

    @cython.cfunc
    @cython.inline
    def read_fixed(self, width: i64) -> i64:
        """Read a field of at most 32 bits."""
        offset, shift = self.position >> 3, self.position & 7
        self.position += width
        if self.position > self.end:
            self.raise_truncated()
        bits: i64 = 0
        if offset + 5 <= len(self.data):
            bits = load32(self.data, offset) | load8(self.data, offset + 4) << WORD_BITS
        else:
            for index in range(len(self.data) - offset):
                bits |= load8(self.data, offset + index) << 8 * index
        one: i64 = 1
        return bits >> shift & (one << width) - 1

    @cython.cfunc
    def raise_truncated(self) -> None:
        raise FormatError(f"truncated: an entry extends to bit {self.position}, past the end at bit {self.end}")

    @cython.cfunc
    @cython.inline
    def read_vbr(self, width: i64) -> i64:
        value: i64 = 0
        shift: i64 = 0
        one: i64 = 1
        while True:
            chunk: i64 = self.read_fixed(width)
            if shift + width <= VALUE_BITS:
                value |= (chunk & (one << width - 1) - 1) << shift
            if not chunk >> width - 1:
                return value
            shift += width - 1

    @cython.cfunc
    def read_length(self, width: i64) -> i64:
        """Read the number of items that follow, each of which has at least one bit."""
        length: i64 = self.read_vbr(width)
        if length > self.end - self.position:
            raise FormatError(f"length {length} at bit {self.position} extends past the end at bit {self.end}")
        return length

    @cython.cfunc
    def skip_contents(self, bit_count: i64) -> None:
        self.contents_start = align_up(self.position, WORD_BITS)
        self.contents_end = self.contents_start + bit_count
        self.position = align_up(self.contents_end, WORD_BITS)
        if self.position > self.end:
            self.raise_truncated()

    @cython.cfunc
    def skip_subblock(self) -> None:
        self.is_block = True
        self.code = self.read_vbr(BLOCK_ID_WIDTH)
        self.subblock_abbrev_width = self.read_vbr(NEW_ABBREV_WIDTH)
        if not 0 < self.subblock_abbrev_width <= WORD_BITS:
            raise FormatError(f"block {self.code}: abbreviation width {self.subblock_abbrev_width} is not from 1 to 32")
        self.position = align_up(self.position, WORD_BITS)
        self.skip_contents(self.read_fixed(WORD_BITS) * WORD_BITS)

    @cython.cfunc
    def define_abbreviation(self) -> None:
        start: i64 = self.abbrev_starts[self.abbrev_count]
        end: i64 = start + 2 * self.read_length(OPERAND_COUNT_WIDTH)
        if end == start:
            raise FormatError(f"the abbreviation at bit {self.position} has no operands")
        self.abbrev_count += 1
        if max(end, self.abbrev_count + 1) > len(self.abbrev_fields):
            self.abbrev_starts = resize_column(self.abbrev_starts, 2 * end, self.abbrev_count)
            self.abbrev_fields = resize_column(self.abbrev_fields, 2 * end, start)
        self.abbrev_starts[self.abbrev_count] = end
        for field in range(start, end, 2):
            self.define_operand(field, (end - field) // 2 - 1)

    @cython.cfunc
    def define_operand(self, field: i64, following_count: i64) -> None:
        if self.read_fixed(1):
            self.abbrev_fields[field], self.abbrev_fields[field + 1] = ENCODING_LITERAL, self.read_vbr(LITERAL_WIDTH)
            return
        encoding: i64 = self.read_fixed(ENCODING_WIDTH)
        width: i64 = self.read_vbr(ENCODING_DATA_WIDTH) if encoding in (ENCODING_FIXED, ENCODING_VBR) else CHAR6_WIDTH
        is_misplaced_array: bool = encoding == ENCODING_ARRAY and following_count != 1
        if not ENCODING_FIXED <= encoding <= ENCODING_BLOB or width > WORD_BITS or is_misplaced_array:
            raise FormatError(f"invalid abbreviation at bit {self.position}: encoding {encoding}, width {width}")
        self.abbrev_fields[field], self.abbrev_fields[field + 1] = encoding if width else ENCODING_LITERAL, width

    @cython.cfunc
    @cython.inline
    def read_scalar(self, field: i64) -> i64:
        encoding, value = self.abbrev_fields[field], self.abbrev_fields[field + 1]
        if encoding == ENCODING_LITERAL:
            return value
        if encoding == ENCODING_VBR:
            return self.read_vbr(value)
        value = self.read_fixed(value)
        return CHAR6_ALPHABET[value] if encoding == ENCODING_CHAR6 else value

    @cython.cfunc
    def read_record(self, abbrev_id: i64, code_mask: i64) -> bool:
        """Read a record, and return whether `code_mask` selects it. Only then are its operands stored."""
        if abbrev_id >= FIRST_APPLICATION_ABBREV + self.abbrev_count:
            raise FormatError(f"abbreviation ID {abbrev_id} at bit {self.position} is not defined")
        abbrev: i64 = abbrev_id - FIRST_APPLICATION_ABBREV
        if abbrev_id == UNABBREV_RECORD:
            self.code = self.read_vbr(RECORD_FIELD_WIDTH)
        else:
            self.code = self.read_scalar(self.abbrev_starts[abbrev])
        stores_operands: bool = self.is_selected(code_mask)
        if stores_operands:
            self.is_block, self.operands, self.contents_start, self.contents_end = False, [], 0, 0
        if abbrev_id == UNABBREV_RECORD:
            for _ in range(self.read_length(RECORD_FIELD_WIDTH)):
                self.add_operand(self.read_vbr(RECORD_FIELD_WIDTH), stores_operands)
        else:
            self.read_operands(self.abbrev_starts[abbrev] + 2, self.abbrev_starts[abbrev + 1], stores_operands)
        return stores_operands

    @cython.cfunc
    def read_operands(self, first_field: i64, field_end: i64, stores_operands: bool) -> None:
        for field in range(first_field, field_end, 2):
            if self.abbrev_fields[field] == ENCODING_ARRAY:  # the last field is the encoding of its elements
                for _ in range(self.read_length(RECORD_FIELD_WIDTH)):
                    self.add_operand(self.read_scalar(field + 2), stores_operands)
                return
            if self.abbrev_fields[field] == ENCODING_BLOB:
                self.skip_contents(8 * self.read_length(RECORD_FIELD_WIDTH))
            else:
                self.add_operand(self.read_scalar(field), stores_operands)

    @cython.cfunc
    @cython.inline
    def add_operand(self, value: i64, stores_operands: bool) -> None:
        if stores_operands:
            self.operands.append(value)
