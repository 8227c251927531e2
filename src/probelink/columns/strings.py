"""Length, comparison and hash functions that process byte strings in a buffer eight bytes at a time."""

import cython

from probelink.columns.arrays import CACHE_LINE_SIZE
from probelink.columns.types import MASK64, Bytes, i64, u64
from probelink.columns.unaligned import load_bits64

LOW_BITS = 0x0101_0101_0101_0101
HIGH_BITS = 0x8080_8080_8080_8080
HASH_MULTIPLIER = 0x9E37_79B9_7F4A_7C15  # 2**64 divided by the golden ratio


@cython.cfunc
@cython.inline
@cython.nogil
def mark_bytes_below(word: u64, limit: u64) -> u64:
    """Return a word whose lowest set bit is the high bit of the first byte of `word` that is below `limit`, or 0."""
    return (word - LOW_BITS * limit) & ~word & HIGH_BITS


@cython.cfunc
@cython.inline
@cython.nogil
def count_unmarked_bytes(marker_bits: u64) -> i64:
    """Return the index of the lowest byte of `marker_bits` whose high bit is set. At least one must be set."""
    lower_bytes_mask: u64 = (marker_bits ^ (marker_bits - 1)) >> 8
    return ((lower_bytes_mask & LOW_BITS) * LOW_BITS & MASK64) >> 56


@cython.cfunc
@cython.inline
@cython.nogil
def get_string_length(data: Bytes, start: i64, end: i64) -> i64:
    """Return the length of the NUL-terminated string at `start`, or -1 if there is no NUL before `end`."""
    offset: i64 = start
    while offset + 8 <= end:
        nul_markers: u64 = mark_bytes_below(load_bits64(data, offset), 1)
        if nul_markers:
            return offset - start + count_unmarked_bytes(nul_markers)
        offset += 8
    while offset < end:
        if data[offset] == 0:
            return offset - start
        offset += 1
    return -1


@cython.cfunc
@cython.inline
@cython.nogil
def get_common_prefix_length(data: Bytes, left_offset: i64, right_offset: i64, max_length: i64) -> i64:
    """Return the length, at most `max_length`, of the common prefix of the strings at the two offsets."""
    matched_length: i64 = 0
    while matched_length + 8 <= max_length and load_bits64(data, left_offset + matched_length) == load_bits64(
        data, right_offset + matched_length
    ):
        matched_length += 8
    while matched_length < max_length and data[left_offset + matched_length] == data[right_offset + matched_length]:
        matched_length += 1
    return matched_length


@cython.cfunc
@cython.inline
@cython.nogil
def are_bytes_equal(data: Bytes, left_offset: i64, right_offset: i64, length: i64) -> bool:
    if length < 8:
        return get_common_prefix_length(data, left_offset, right_offset, length) == length
    for offset in range(0, length - 8, 8):
        if load_bits64(data, left_offset + offset) != load_bits64(data, right_offset + offset):
            return False
    return load_bits64(data, left_offset + length - 8) == load_bits64(data, right_offset + length - 8)


@cython.cfunc
@cython.inline
@cython.nogil
def combine_hash(state: u64, value: u64) -> u64:
    """Return the hash `state` updated with `value`."""
    product: u64 = (state ^ value) * HASH_MULTIPLIER & MASK64
    return product ^ product >> 32


@cython.cfunc
@cython.inline
@cython.nogil
def hash_bytes(data: Bytes, start: i64, length: i64) -> u64:
    even_state: u64 = length
    odd_state: u64 = LOW_BITS
    end: i64 = start + length
    if length < 8:
        for offset in range(start, end):
            odd_state = odd_state << 8 & MASK64 | data[offset]
        return combine_hash(combine_hash(odd_state, even_state), HIGH_BITS)
    while start + 16 < end:  # two independent states let the CPU pipeline the multiplications
        even_state = combine_hash(even_state, load_bits64(data, start))
        odd_state = combine_hash(odd_state, load_bits64(data, start + 8))
        start += 16
    even_state = combine_hash(even_state, load_bits64(data, min(start, end - 8)))
    return combine_hash(combine_hash(odd_state, load_bits64(data, end - 8)), combine_hash(even_state, HIGH_BITS))


@cython.cfunc
@cython.inline
@cython.nogil
def starts_with(data: Bytes, start: i64, prefix: Bytes) -> bool:
    matched_length: i64 = 0
    while matched_length < len(prefix) and data[start + matched_length] == prefix[matched_length]:
        matched_length += 1
    return matched_length == len(prefix)


@cython.cfunc
@cython.inline
@cython.nogil
def prefetch_range(data: Bytes, start: i64, end: i64) -> i64:
    """Load `data[start:end]` into the cache. The caller must store the result, or the compiler removes the loads.

    Independent loads run in parallel, so prefetching many strings costs about as much as one cache miss.
    """
    checksum: i64 = data[end - 1] if start < end else 0
    for offset in range(start, end, CACHE_LINE_SIZE):
        checksum += data[offset]
    return checksum


@cython.cfunc
@cython.inline
@cython.nogil
def prefetch_string(data: Bytes, start: i64, length: i64) -> i64:
    """Prefetch a short string as `prefetch_range` does, but without a branch that depends on `length`."""
    return data[start] + data[start + (length >> 1)] + data[start + max(length - 1, 0)]
