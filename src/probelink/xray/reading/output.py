"""The output buffer, string cache and time conversion that the trace writers share."""

from collections.abc import Callable

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u64s
from probelink.columns.pair_table import ensure_length
from probelink.columns.types import MASK64, I32s, I64s, U8s, U64s, i64, u64
from probelink.columns.unaligned import store32

WORD_SIZE = 8
WORD_SIZE_LOG2 = 3
DIGITS_PER_GROUP = 4  # decimal numbers are formatted in groups of this many digits
DIGIT_GROUP_BASE = 10_000
NANOSECONDS_PER_SECOND = 1_000_000_000
MAX_SECONDS = 900_000_000  # so that a time in tenths of nanoseconds fits in 63 bits
MAX_NANOSECONDS = MAX_SECONDS * NANOSECONDS_PER_SECOND
FRACTION_SCALE = 100_000  # the square root of the number of tenths of nanoseconds in a second


@cython.final
@cython.cclass
class StringCache:
    """An indexed list of byte strings that kernels can read. `create_string` is called once for each index."""

    create_string: Callable[[int], bytes]
    count: i64
    max_size: i64
    words: U64s  # each string is word-aligned and zero-padded, so that it can be copied in whole words
    start_words: I64s
    sizes: I64s

    def __init__(self, create_string: Callable[[int], bytes]) -> None:
        self.create_string = create_string
        self.count = self.max_size = 0
        self.words = allocate_u64s(0)
        self.start_words = allocate_i64s(1)
        self.sizes = allocate_i64s(0)

    def extend_to(self, string_count: int) -> None:
        """Create the missing strings whose indexes are below `string_count`."""
        self.start_words = ensure_length(self.start_words, string_count + 1)
        self.sizes = ensure_length(self.sizes, string_count)
        while self.count < string_count:
            string = self.create_string(self.count)
            start_word = self.start_words[self.count]
            end_word = start_word + (len(string) + WORD_SIZE - 1) // WORD_SIZE
            self.words = ensure_length(self.words, end_word + 1)
            memoryview(self.words).cast("B")[start_word * WORD_SIZE : start_word * WORD_SIZE + len(string)] = string
            self.sizes[self.count] = len(string)
            self.start_words[self.count + 1] = end_word
            self.max_size = max(self.max_size, len(string))
            self.count += 1


def cache_literals(*literals: bytes) -> StringCache:
    cache = StringCache(literals.__getitem__)
    cache.extend_to(len(literals))
    return cache


@cython.final
@cython.cclass
class OutputBuffer:
    """A reusable byte buffer. Strings are written in whole words, so a write may clobber up to a word past `size`."""

    words: U64s
    data: U8s  # a byte view of `words`
    size: i64
    digit_groups: I32s  # the four ASCII digits of each number below DIGIT_GROUP_BASE

    def __init__(self) -> None:
        self.size = 0
        self.words = allocate_u64s(0)
        digits = b"%04d" * DIGIT_GROUP_BASE % tuple(range(DIGIT_GROUP_BASE))
        self.digit_groups = memoryview(bytearray(digits)).cast("i")

    def reset(self, capacity: int) -> None:
        """Clear the buffer, and ensure that it can hold `capacity` bytes."""
        if len(self.words) * WORD_SIZE <= capacity:
            self.words = allocate_u64s(2 * capacity // WORD_SIZE + 1)
            self.data = memoryview(self.words).cast("B")
        self.size = 0

    def get_contents(self) -> memoryview:
        return memoryview(self.data)[: self.size]


@cython.cfunc
@cython.inline
@cython.nogil
def write_string(output: OutputBuffer, strings: StringCache, string_index: i64) -> None:
    """Append the string at `string_index` in `strings`, shifting its words to the alignment of `output.size`."""
    destination_index: i64 = output.size >> WORD_SIZE_LOG2
    shift: i64 = 8 * (output.size & WORD_SIZE - 1)
    carry: u64 = output.words[destination_index] & ~(MASK64 << shift & MASK64)
    for source_index in range(strings.start_words[string_index], strings.start_words[string_index + 1]):
        source_word: u64 = strings.words[source_index]
        output.words[destination_index] = carry | source_word << shift & MASK64
        carry = source_word >> 1 >> 63 - shift  # in two steps, because a shift by 64 is undefined in C
        destination_index += 1
    output.words[destination_index] = carry
    output.size += strings.sizes[string_index]


@cython.cfunc
@cython.inline
@cython.nogil
def write_byte(output: OutputBuffer, byte: i64) -> None:
    output.data[output.size] = byte
    output.size += 1


@cython.cfunc
@cython.inline
@cython.nogil
def write_digits(output: OutputBuffer, value: i64, digit_count: i64) -> None:
    """Append the last `digit_count` (1 to 4) decimal digits of `value`, which must be below DIGIT_GROUP_BASE."""
    store32(output.data, output.size, output.digit_groups[value] >> 8 * (DIGITS_PER_GROUP - digit_count))
    output.size += digit_count


@cython.cfunc
@cython.nogil
def write_decimal(output: OutputBuffer, value: i64) -> None:
    """Append `value` in decimal, as an unsigned 64-bit integer."""
    bits: u64 = value & MASK64
    if bits < DIGIT_GROUP_BASE:
        write_digits(output, bits, 1 + (bits >= 10) + (bits >= 100) + (bits >= 1000))
    else:
        write_decimal(output, bits // DIGIT_GROUP_BASE)
        write_digits(output, bits % DIGIT_GROUP_BASE, DIGITS_PER_GROUP)


@cython.cfunc
@cython.inline
@cython.nogil
def convert_to_tenths_of_nanoseconds(ticks: i64, frequency: i64) -> i64:
    """Convert `ticks` of a clock with `frequency`, rounding down. The whole seconds saturate at MAX_SECONDS."""
    if frequency == NANOSECONDS_PER_SECOND and ticks < MAX_NANOSECONDS:
        return ticks * 10
    # The fraction of a second is scaled in two steps, so that neither product overflows.
    scaled_remainder: i64 = ticks % frequency * FRACTION_SCALE
    fraction: i64 = (
        scaled_remainder // frequency * FRACTION_SCALE + scaled_remainder % frequency * FRACTION_SCALE // frequency
    )
    return min(ticks // frequency, MAX_SECONDS) * 10 * NANOSECONDS_PER_SECOND + fraction
