"""Scans the samples in the output of `perf script -F ip,brstack`.

Without call stacks, a sample is one line: an address, optionally followed by branch records (`0xSOURCE/0xTARGET/...`,
newest first). With call stacks, it is one line per frame, innermost first, followed by a line of branch records or an
empty line. A line that contains only an unindented decimal number is the repeat count of the next branch sample.
"""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.types import MASK64, Bytes, I64s, i64, u64
from probelink.columns.unaligned import load16, to_signed64

MAX_FRAME_COUNT = 1024  # outer frames past this limit are dropped
MAX_BRANCH_COUNT = 1024  # older branches past this limit are dropped
MAX_REPEAT_COUNT = 1 << 36
PADDING_SIZE = 2  # the number of bytes that must be readable after the last line

NEWLINE = ord("\n")
SPACE = ord(" ")
COMMENT_PREFIX = ord("#")
SLASH = ord("/")
DIGIT_ZERO = ord("0")
HEX_PREFIX = int.from_bytes(b"0x", "little")
HEX_PREFIX_SIZE = 2
NOT_A_NUMBER = -1
NOT_A_DIGIT = 0xFF
HEX_DIGIT_VALUES = bytes(b"0123456789abcdef".find(bytes([byte]).lower()) & NOT_A_DIGIT for byte in range(256))


@cython.final
@cython.cclass
class SampleScanner:
    """Scans `buffer[offset:end_offset]`, which must consist of complete lines, one sample at a time."""

    hex_digit_values: Bytes
    buffer: Bytes
    offset: i64
    end_offset: i64
    has_stacks: bool
    has_branches: bool
    malformed_line_count: i64
    hex_value: i64  # the result of the last `read_hex_number`

    # The current sample.
    repeat_count: i64
    frame_count: i64
    frames: I64s
    branch_count: i64
    sources: I64s
    targets: I64s

    def __init__(self, buffer: Bytes, has_stacks: bool, has_branches: bool) -> None:
        self.hex_digit_values = memoryview(HEX_DIGIT_VALUES)
        self.buffer = buffer
        self.has_stacks = has_stacks
        self.has_branches = has_branches
        self.malformed_line_count = 0
        self.frames = allocate_i64s(MAX_FRAME_COUNT)
        self.sources = allocate_i64s(MAX_BRANCH_COUNT)
        self.targets = allocate_i64s(MAX_BRANCH_COUNT)


@cython.cfunc
@cython.inline
@cython.nogil
def read_hex_number(scanner: SampleScanner, offset: i64) -> i64:
    """Parse the hexadecimal digits at `offset` into `scanner.hex_value`, and return their end offset."""
    value: u64 = 0
    while True:
        digit: u64 = scanner.hex_digit_values[scanner.buffer[offset]]
        if digit == NOT_A_DIGIT:
            scanner.hex_value = to_signed64(value)
            return offset
        value = value << 4 & MASK64 | digit
        offset += 1


@cython.cfunc
@cython.inline
@cython.nogil
def has_hex_prefix(scanner: SampleScanner, offset: i64) -> bool:
    return load16(scanner.buffer, offset) == HEX_PREFIX


@cython.cfunc
@cython.inline
@cython.nogil
def skip_whitespace(scanner: SampleScanner, offset: i64) -> i64:
    while scanner.buffer[offset] <= SPACE and scanner.buffer[offset] != NEWLINE:
        offset += 1
    return offset


@cython.cfunc
@cython.inline
@cython.nogil
def skip_token(scanner: SampleScanner, offset: i64) -> i64:
    while scanner.buffer[offset] > SPACE:
        offset += 1
    return offset


@cython.cfunc
@cython.nogil
def skip_line(scanner: SampleScanner, offset: i64) -> None:
    """Skip from `offset` to the next line. Count the line as malformed unless a comment starts at `offset`."""
    if scanner.buffer[offset] != COMMENT_PREFIX:
        scanner.malformed_line_count += 1
    while scanner.buffer[offset] != NEWLINE:
        offset += 1
    scanner.offset = offset + 1


@cython.cfunc
@cython.inline
@cython.nogil
def read_branches(scanner: SampleScanner, offset: i64) -> None:
    """Parse the branch records from `offset` to the end of the line into `sources` and `targets`."""
    branch_count: i64 = 0
    while has_hex_prefix(scanner, offset):
        source_end: i64 = read_hex_number(scanner, offset + HEX_PREFIX_SIZE)
        source: i64 = scanner.hex_value
        if scanner.buffer[source_end] != SLASH or not has_hex_prefix(scanner, source_end + 1):
            break
        target_end: i64 = read_hex_number(scanner, source_end + 1 + HEX_PREFIX_SIZE)
        if scanner.buffer[target_end] != SLASH and scanner.buffer[target_end] > SPACE:
            break
        if branch_count < MAX_BRANCH_COUNT:
            scanner.sources[branch_count], scanner.targets[branch_count] = source, scanner.hex_value
            branch_count += 1
        offset = skip_whitespace(scanner, skip_token(scanner, target_end))
    scanner.branch_count, scanner.offset = branch_count, offset + 1
    if scanner.buffer[offset] != NEWLINE:
        skip_line(scanner, offset)


@cython.cfunc
@cython.nogil
def parse_repeat_count(scanner: SampleScanner, start: i64, end: i64) -> i64:
    """Return the decimal number in `buffer[start:end]`, or NOT_A_NUMBER if it is malformed or too large."""
    value: i64 = 0
    for offset in range(start, end):
        if not 0 <= scanner.buffer[offset] - DIGIT_ZERO <= 9 or value > MAX_REPEAT_COUNT:
            return NOT_A_NUMBER
        value = value * 10 + scanner.buffer[offset] - DIGIT_ZERO
    return value


@cython.cfunc
@cython.nogil
def read_sample(scanner: SampleScanner) -> bool:
    """Parse the next sample into the fields of `scanner`. Return False if no sample remains."""
    scanner.repeat_count, scanner.frame_count, scanner.branch_count = 1, 0, 0
    while scanner.offset < scanner.end_offset:
        line_start: i64 = scanner.offset
        start: i64 = skip_whitespace(scanner, line_start)
        end: i64 = start if has_hex_prefix(scanner, start) else read_hex_number(scanner, start)
        next_token: i64 = skip_whitespace(scanner, end)
        scanner.offset = next_token + 1
        if has_hex_prefix(scanner, next_token) and scanner.has_branches:
            read_branches(scanner, next_token)
            return True
        if scanner.buffer[next_token] != NEWLINE:
            skip_line(scanner, next_token)
            scanner.repeat_count, scanner.frame_count = 1, 0
        elif end == start:  # an empty line
            if scanner.frame_count:
                return True
        elif start == line_start and scanner.has_branches and parse_repeat_count(scanner, start, end) != NOT_A_NUMBER:
            scanner.repeat_count = parse_repeat_count(scanner, start, end)
        elif scanner.frame_count < MAX_FRAME_COUNT:
            scanner.frames[scanner.frame_count] = scanner.hex_value
            scanner.frame_count += 1
            if not scanner.has_stacks:
                return True
    return scanner.frame_count > 0
