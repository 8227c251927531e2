"""A histogram with a bin for each duration in each group of calls, from which exact percentiles are computed."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u8s
from probelink.columns.pair_table import (
    NOT_FOUND,
    PairTable,
    ensure_length,
    find_pair,
    get_first,
    get_second,
    intern_pair,
)
from probelink.columns.sorting import SortBuffer, find_floor_index, sort_rows
from probelink.columns.threads import ThreadPool
from probelink.columns.types import I32s, I64s, U8s, i64

BINS_PER_BLOCK_LOG2 = 6
BINS_PER_BLOCK = 1 << BINS_PER_BLOCK_LOG2
BIN_MODULUS = 256
GROUPS_PER_TASK = 16  # the minimum number of groups that one thread sorts at a time


@cython.final
@cython.cclass
class Histogram:
    """Counts durations. Call `sort_blocks` after the last `add_durations` and before `find_duration`.

    Cache misses dominate the time, so a bin is one byte, and a *block* of adjacent bins fills one cache line and has
    one hash table entry. Most durations of a group are close together, so few blocks are updated often.
    """

    blocks: PairTable  # (group, duration // BINS_PER_BLOCK)
    bin_low_count: U8s  # by BINS_PER_BLOCK * block + offset: the number of calls modulo BIN_MODULUS
    overflowed_bins: PairTable  # (block, offset)
    overflow_count: I64s  # by index in `overflowed_bins`
    call_block: I32s  # by call in the current batch
    # The results of `sort_blocks`. The rows are sorted by group and then by duration, and their items are blocks.
    sorted_blocks: SortBuffer
    block_overflow_count: I64s  # by block: the sum of `overflow_count` over its bins
    group_start: I32s  # by group: its first row, followed by the number of rows
    start_rank: I64s  # by row: the number of calls in the earlier rows of its group

    def __init__(self) -> None:
        self.blocks, self.overflowed_bins = PairTable(), PairTable()
        self.overflow_count = allocate_i64s(0)
        self.bin_low_count = allocate_u8s(0)
        self.call_block = allocate_i32s(0)

    def add_durations(self, groups: I32s, durations: I64s, call_count: i64) -> None:
        """Count the first `call_count` items of `durations`, each in the corresponding item of `groups`."""
        self.bin_low_count = ensure_length(self.bin_low_count, BINS_PER_BLOCK * self.blocks.reserve(call_count))
        self.overflow_count = ensure_length(self.overflow_count, self.overflowed_bins.reserve(call_count))
        self.call_block = ensure_length(self.call_block, call_count)
        with cython.nogil:  # in two short loops, so that the cache misses of consecutive calls overlap
            for call in range(call_count):
                self.call_block[call] = intern_pair(self.blocks, groups[call], durations[call] >> BINS_PER_BLOCK_LOG2)
            for call in range(call_count):
                self.increment_bin(self.call_block[call], durations[call] & BINS_PER_BLOCK - 1)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def increment_bin(self, block: i64, offset: i64) -> None:
        low_count: i64 = self.bin_low_count[BINS_PER_BLOCK * block + offset] + 1
        self.bin_low_count[BINS_PER_BLOCK * block + offset] = low_count & BIN_MODULUS - 1
        if low_count == BIN_MODULUS:
            overflow_index: i64 = intern_pair(self.overflowed_bins, block, offset)
            self.overflow_count[overflow_index] += 1

    @cython.cfunc
    @cython.nogil
    def get_bin_count(self, block: i64, offset: i64) -> i64:
        overflow_index: i64 = find_pair(self.overflowed_bins, block, offset)
        overflow_count: i64 = 0 if overflow_index == NOT_FOUND else self.overflow_count[overflow_index]
        return overflow_count * BIN_MODULUS + self.bin_low_count[BINS_PER_BLOCK * block + offset]

    @cython.cfunc
    @cython.nogil
    def count_block_calls(self, block: i64) -> i64:
        call_count: i64 = self.block_overflow_count[block] * BIN_MODULUS
        for offset in range(BINS_PER_BLOCK):
            call_count += self.bin_low_count[BINS_PER_BLOCK * block + offset]
        return call_count

    def sort_blocks(self, group_count: i64) -> None:
        """Partition the blocks by group with a counting sort, and then sort each of the `group_count` groups."""
        self.sorted_blocks = SortBuffer(self.blocks.count)
        self.start_rank = allocate_i64s(self.blocks.count)
        self.block_overflow_count = allocate_i64s(self.blocks.count)
        for index in range(self.overflowed_bins.count):
            self.block_overflow_count[get_first(self.overflowed_bins, index)] += self.overflow_count[index]
        # The counts are offset by 2, so that `group_start[group + 1]` is the insertion cursor.
        self.group_start = allocate_i32s(group_count + 2)
        for block in range(self.blocks.count):
            self.group_start[get_first(self.blocks, block) + 2] += 1
        for group in range(group_count):
            self.group_start[group + 2] += self.group_start[group + 1]
        for block in range(self.blocks.count):
            row: i64 = self.group_start[get_first(self.blocks, block) + 1]
            self.sorted_blocks.keys[row], self.sorted_blocks.items[row] = get_second(self.blocks, block), block
            self.group_start[get_first(self.blocks, block) + 1] = row + 1
        ThreadPool().run_ranges(self.sort_groups, 0, group_count, GROUPS_PER_TASK)

    def sort_groups(self, start_group: i64, end_group: i64) -> None:
        with cython.nogil:
            for group in range(start_group, end_group):
                sort_rows(self.sorted_blocks, self.group_start[group], self.group_start[group + 1])
                rank: i64 = 0
                for row in range(self.group_start[group], self.group_start[group + 1]):
                    self.start_rank[row] = rank
                    rank += self.count_block_calls(self.sorted_blocks.items[row])

    def find_duration(self, group: i64, rank: i64) -> i64:
        """Return the duration of the call in `group` that has the zero-based `rank`, which is below the call count."""
        row: i64 = find_floor_index(self.start_rank, self.group_start[group], self.group_start[group + 1], rank)
        block: i64 = self.sorted_blocks.items[row]
        end_rank: i64 = self.start_rank[row]
        offset: i64 = -1
        while end_rank <= rank:
            offset += 1
            end_rank += self.get_bin_count(block, offset)
        return self.sorted_blocks.keys[row] * BINS_PER_BLOCK + offset
