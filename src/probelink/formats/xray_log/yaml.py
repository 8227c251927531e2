"""Reads LLVM's YAML log: a header, then a sequence of records, each a flat mapping in flow or block style."""

import re
from collections.abc import Iterator
from functools import partial

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.pair_table import PairTable, intern_pair
from probelink.columns.types import MASK32, MASK64, Bytes, I64s, i64, u64
from probelink.columns.unaligned import sign_extend, to_signed64
from probelink.errors import FormatError
from probelink.formats.xray_log.base import (
    CONSTANT_TSC,
    NONSTOP_TSC,
    SIGNATURE_SEARCH_SIZE,
    FileHeader,
    LogFile,
    LogReader,
    Run,
)
from probelink.formats.xray_log.events import Events, add_argument, add_llvm_event, has_payload
from probelink.formats.xray_log.yaml_text import EVENT_KIND_NAMES, parse_fields, parse_integer_field, unquote_scalar

# The indexes of a record's keys in KEY_NAMES. The keys before KEY_KIND have integer values.
KEY_TYPE = 0
KEY_FUNCTION_ID = 1
KEY_CPU = 2
KEY_THREAD = 3
KEY_PROCESS = 4
KEY_TSC = 5
KEY_KIND = 6
KEY_ARGUMENTS = 7
KEY_DATA = 8
KEY_NAMES = ("type", "func-id", "cpu", "thread", "process", "tsc", "kind", "args", "data", "function")
REQUIRED_KEYS = 1 << KEY_FUNCTION_ID | 1 << KEY_THREAD | 1 << KEY_TSC | 1 << KEY_KIND

SPACE = ord(" ")
NEWLINE = ord("\n")
COMMA = ord(",")
COLON = ord(":")
DASH = ord("-")
DOT = ord(".")
HASH = ord("#")
BACKSLASH = ord("\\")
SINGLE_QUOTE = ord("'")
DOUBLE_QUOTE = ord('"')
OPEN_BRACE = ord("{")
CLOSE_BRACE = ord("}")
OPEN_BRACKET = ord("[")
CLOSE_BRACKET = ord("]")
DIGIT_0 = ord("0")
DIGIT_9 = ord("9")
LETTER_A = ord("a")
LETTER_F = ord("f")
LETTER_X = ord("x")
LETTER_Z = ord("z")
LOWERCASE_BIT = 0x20

RECORDS_KEY_PATTERN = re.compile(rb"^[ \t]*records[ \t]*:(?:[ \t]*\[[ \t]*\])?", re.MULTILINE)
RECORD_START_PATTERN = re.compile(rb"[\r\n][ \t]*-[ \t\r\n]+[{a-z]")
RECORD_END_PATTERN = re.compile(rb"\}\s*(#.*)?$")
BLOCK_SIZE = 256 * 1024  # every record is longer than 32 bytes, so the records of a block fit in one batch
SCAN_SIZE = 4096  # the number of bytes read at a time to find a record boundary
EXCERPT_SIZE = 32  # the maximum number of input bytes that an error message quotes
KEYWORD_HASH_MULTIPLIER = 67
KEYWORD_HASH_MASK = 0xFF_FFFF_FFFF_FFFF


@cython.ccall
@cython.nogil
def hash_keyword(data: Bytes, start: i64, end: i64) -> i64:
    keyword_hash: i64 = 0
    for offset in range(start, end):
        keyword_hash = (keyword_hash * KEYWORD_HASH_MULTIPLIER + data[offset]) & KEYWORD_HASH_MASK
    return keyword_hash


def hash_keywords(keywords: tuple[str, ...]) -> I64s:
    hashes = allocate_i64s(len(keywords))
    for index, keyword in enumerate(keywords):
        hashes[index] = hash_keyword(memoryview(keyword.encode()), 0, len(keyword))
    return hashes


def format_excerpt(data: Bytes, offset: int) -> str:
    """Return the quoted text from `offset` to the end of its line, limited to EXCERPT_SIZE bytes."""
    return repr(bytes(data[offset : offset + EXCERPT_SIZE]).partition(b"\n")[0].decode(errors="replace"))


def format_missing_keys(present_keys: int) -> str:
    return ", ".join([name for key, name in enumerate(KEY_NAMES) if REQUIRED_KEYS & ~present_keys & 1 << key])


@cython.final
@cython.cclass
class BlockDecoder:
    """Decodes a block of complete records."""

    data: Bytes
    file_offset: i64  # the file offset at which `data` starts
    offset: i64  # the offset of the next byte in `data`
    functions: PairTable
    threads: PairTable
    key_hashes: I64s
    kind_hashes: I64s
    # The current record
    values: I64s  # by key
    present_keys: i64  # a bit for each key that has been parsed
    payload_offset: i64  # the file offset of the payload
    payload_size: i64

    def __init__(self, data: Bytes, file_offset: int, functions: PairTable, threads: PairTable) -> None:
        self.data = data
        self.file_offset = file_offset
        self.functions = functions
        self.threads = threads
        self.key_hashes = hash_keywords(KEY_NAMES)
        self.kind_hashes = hash_keywords(EVENT_KIND_NAMES)
        self.values = allocate_i64s(len(KEY_NAMES))
        self.offset = self.present_keys = self.payload_offset = self.payload_size = 0

    @cython.cfunc
    @cython.nogil
    def raise_unknown_keyword(self, start: i64) -> None:
        raise FormatError(f"unknown key or event kind at {format_excerpt(self.data, start)}")

    @cython.cfunc
    @cython.nogil
    def raise_expected_integer(self) -> None:
        raise FormatError(f"expected an integer at {format_excerpt(self.data, self.offset)}")

    @cython.cfunc
    @cython.nogil
    def raise_expected_colon(self, key: i64) -> None:
        raise FormatError(f"expected a colon after the key {KEY_NAMES[key]!r}")

    @cython.cfunc
    @cython.nogil
    def raise_missing_keys(self) -> None:
        raise FormatError(f"the record is missing required keys: {format_missing_keys(self.present_keys)}")

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def peek_byte(self) -> i64:
        """Return the next byte, or 0 at the end of the block."""
        return self.data[self.offset] if self.offset < len(self.data) else 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def skip_whitespace(self) -> None:
        while 0 < self.peek_byte() <= SPACE:
            self.offset += 1

    @cython.cfunc
    @cython.nogil
    def parse_keyword(self, keyword_hashes: I64s) -> i64:
        """Parse a key or an event kind, and return the index of its hash in `keyword_hashes`."""
        start: i64 = self.offset
        while self.peek_byte() == DASH or LETTER_A <= self.peek_byte() <= LETTER_Z:
            self.offset += 1
        keyword_hash: i64 = hash_keyword(self.data, start, self.offset)
        for index in range(len(keyword_hashes)):
            if keyword_hashes[index] == keyword_hash:
                return index
        self.raise_unknown_keyword(start)
        return -1

    @cython.cfunc
    @cython.nogil
    def parse_integer(self) -> i64:
        """Parse a decimal or hexadecimal integer, modulo 2**64."""
        is_negative: bool = self.peek_byte() == DASH
        self.offset += is_negative
        base: u64 = 10
        value: u64 = 0
        if not DIGIT_0 <= self.peek_byte() <= DIGIT_9:
            self.raise_expected_integer()
        while True:
            lowercase: i64 = self.peek_byte() | LOWERCASE_BIT
            if DIGIT_0 <= self.peek_byte() <= DIGIT_9:
                value = (value * base + (lowercase - DIGIT_0)) & MASK64
            elif base == 16 and LETTER_A <= lowercase <= LETTER_F:
                value = (value * base + (lowercase - LETTER_A + 10)) & MASK64
            elif lowercase == LETTER_X and not value:
                base = 16
            else:
                return -to_signed64(value) if is_negative else to_signed64(value)
            self.offset += 1

    @cython.cfunc
    @cython.nogil
    def skip_string(self) -> None:
        quote: i64 = self.peek_byte()
        if quote not in (SINGLE_QUOTE, DOUBLE_QUOTE):
            while self.peek_byte() >= SPACE and self.peek_byte() not in (COMMA, CLOSE_BRACE):
                self.offset += 1
            return
        while self.peek_byte() == quote:  # a doubled quote continues the string
            self.offset += 1
            while self.peek_byte() != quote:
                if self.offset >= len(self.data):
                    raise FormatError("unterminated quoted string")
                self.offset += 2 if quote == DOUBLE_QUOTE and self.peek_byte() == BACKSLASH else 1
            self.offset += 1

    @cython.cfunc
    @cython.nogil
    def parse_arguments(self) -> bool:
        """Parse a flow or block sequence of integers, store its first item, and return whether it has one."""
        has_item: bool = False
        while self.peek_byte() in (OPEN_BRACKET, COMMA, DASH):
            separator_offset: i64 = self.offset
            self.offset += 1
            self.skip_whitespace()
            if not DIGIT_0 <= self.peek_byte() <= DIGIT_9:
                # A dash without an integer starts the next record, so it is not consumed.
                self.offset = separator_offset if self.data[separator_offset] == DASH else separator_offset + 1
                break
            argument: i64 = self.parse_integer()
            if not has_item:
                self.values[KEY_ARGUMENTS] = argument
                has_item = True
            self.skip_whitespace()
        return has_item

    @cython.cfunc
    @cython.nogil
    def parse_field(self) -> None:
        key: i64 = self.parse_keyword(self.key_hashes)
        self.skip_whitespace()
        if self.peek_byte() != COLON:
            self.raise_expected_colon(key)
        self.offset += 1
        self.skip_whitespace()
        value_offset: i64 = self.offset
        if key <= KEY_KIND:
            self.values[key] = self.parse_keyword(self.kind_hashes) if key == KEY_KIND else self.parse_integer()
        elif key != KEY_ARGUMENTS:
            self.skip_string()
            if key == KEY_DATA:
                self.payload_offset = self.file_offset + value_offset
                self.payload_size = self.offset - value_offset
        elif not self.parse_arguments():
            return
        self.present_keys |= 1 << key

    @cython.cfunc
    @cython.nogil
    def finish_record(self, events: Events) -> None:
        """Append the current record to `events`, and reset the optional fields."""
        if self.present_keys & REQUIRED_KEYS != REQUIRED_KEYS:
            self.raise_missing_keys()
        thread_index: i64 = intern_pair(
            self.threads, self.values[KEY_THREAD] & MASK32, self.values[KEY_PROCESS] & MASK32
        )
        function_id: i64 = sign_extend(self.values[KEY_FUNCTION_ID], 32)
        kind, ticks, cpu = self.values[KEY_KIND], self.values[KEY_TSC], self.values[KEY_CPU]
        function_index: i64 = intern_pair(self.functions, 0, function_id)
        row: i64 = add_llvm_event(events, kind, function_index, thread_index, ticks, cpu)
        if has_payload(kind):
            events.operand[row] = self.payload_offset
            events.operand_size[row] = self.payload_size
            events.event_type[row] = self.values[KEY_TYPE]
        elif self.present_keys & 1 << KEY_ARGUMENTS:
            add_argument(events, self.values[KEY_ARGUMENTS])
        self.present_keys = self.payload_size = 0
        self.values[KEY_TYPE] = self.values[KEY_CPU] = self.values[KEY_PROCESS] = 0

    def decode_batch(self, events: Events) -> None:
        with cython.nogil:
            while self.offset < len(self.data):
                byte: i64 = self.peek_byte()
                if byte == HASH:
                    while self.peek_byte() not in (NEWLINE, 0):
                        self.offset += 1
                elif byte <= SPACE or byte in (DASH, COMMA, DOT, OPEN_BRACE, CLOSE_BRACE, CLOSE_BRACKET):
                    if byte in (DASH, CLOSE_BRACE) and self.present_keys:
                        self.finish_record(events)
                    self.offset += 1
                else:
                    self.parse_field()
            if self.present_keys:
                self.finish_record(events)


def parse_header(text: bytes) -> FileHeader:
    fields = parse_fields(text.replace(b"header:", b""))
    version, mode, frequency = (parse_integer_field(fields, key) for key in ("version", "type", "cycle-frequency"))
    flags = CONSTANT_TSC if fields.get("constant-tsc") == b"true" else 0
    flags |= NONSTOP_TSC if fields.get("nonstop-tsc") == b"true" else 0
    return FileHeader(version, mode, flags, abs(frequency))


class YamlLogReader(LogReader):
    """Reads a YAML log, in which each run is a block of about BLOCK_SIZE bytes that ends at a record boundary."""

    def __init__(self, file: LogFile) -> None:
        prefix = file.read(0, 2 * SIGNATURE_SEARCH_SIZE)
        if not (records_key := RECORDS_KEY_PATTERN.search(prefix)):
            raise FormatError(f"the YAML log has no 'records' key in its first {len(prefix)} bytes")
        super().__init__(file, parse_header(prefix[: records_key.start()]))
        self.block_ranges = []
        block_start, records_end = records_key.end(), self.find_records_end()
        while block_start < records_end:
            block_end = self.find_next_record(block_start + BLOCK_SIZE, records_end)
            self.block_ranges.append((block_start, block_end))
            block_start = block_end

    def find_records_end(self) -> int:
        """Return the size of the file, excluding its last line if that is a truncated record."""
        tail = self.file.read(max(0, self.file.size - SCAN_SIZE), SCAN_SIZE)
        last_line = tail.rpartition(b"\n")[2]
        if last_line.lstrip().startswith(b"-") and not RECORD_END_PATTERN.search(last_line):
            self.report_truncation()
            return self.file.size - len(last_line)
        return self.file.size

    def find_next_record(self, start: int, end: int) -> int:
        """Return the offset of the first record boundary between `start` and `end`, or else `end`."""
        for offset in range(start, end, SCAN_SIZE // 2):
            if match := RECORD_START_PATTERN.search(self.file.read(offset, SCAN_SIZE)):
                return min(offset + match.start(), end)
        return end

    def list_runs(self) -> list[Run]:
        return [partial(self.read_block, start, end) for start, end in self.block_ranges]

    def read_block(self, start: int, end: int, buffers: Iterator[Events]) -> Iterator[Events]:
        decoder = BlockDecoder(memoryview(self.file.read(start, end - start)), start, self.functions, self.threads)
        events = self.start_batch(buffers)
        try:
            decoder.decode_batch(events)
        except FormatError as error:
            raise FormatError(f"line {self.compute_line_number(start + decoder.offset)}: {error}") from None
        yield events

    def compute_line_number(self, offset: int) -> int:
        blocks = (self.file.read(start, min(BLOCK_SIZE, offset - start)) for start in range(0, offset, BLOCK_SIZE))
        return 1 + sum(block.count(b"\n") for block in blocks)

    def read_payload(self, events: Events, row: int) -> bytes:
        return unquote_scalar(super().read_payload(events, row))
