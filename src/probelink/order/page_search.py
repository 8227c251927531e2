"""A local search that reduces the page fault area at a known start address, by moving nodes across page boundaries."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.types import I32s, I64s, U64s, i64, u64
from probelink.order.prng import Prng, draw_integer
from probelink.order.traces import PrefixSample, count_bits

# A move swaps a short run with an adjacent long run. Each limit is the base-2 logarithm of a node count.
MAX_SHORT_RUN_LOG2 = 4
MAX_LONG_RUN_LOG2 = 9


@cython.final
@cython.cclass
class PageSearch:
    """Hill climbing in which a move swaps two adjacent runs of the order, so all other nodes keep their addresses."""

    bitsets: U64s  # has the same layout as `PrefixSample.bitsets`
    words_per_bitset: i64
    node_size: I64s  # including alignment padding
    page_size: i64
    order: I32s
    address: I64s  # by index in `order`, followed by the end address
    rotation_buffer: I32s
    page_cost: I64s  # by page: the number of prefixes that touch it
    candidate_page_cost: I64s  # `page_cost` after the move that is being evaluated
    prng: Prng

    def __init__(
        self, prefixes: PrefixSample, order: I32s, node_size: I64s, start_address: int, page_size: int
    ) -> None:
        self.bitsets, self.words_per_bitset = prefixes.bitsets, prefixes.words_per_bitset
        self.order, self.node_size, self.page_size = order, node_size, page_size
        self.rotation_buffer = allocate_i32s(len(order))
        self.address = allocate_i64s(len(order) + 1)
        self.address[0] = start_address % page_size
        self.rotate_range(0, 0, len(order))  # the identity rotation, which only assigns the addresses
        page_count = (self.address[len(order)] - 1) // page_size + 1
        self.page_cost, self.candidate_page_cost = allocate_i64s(page_count), allocate_i64s(page_count)
        self.compute_cost_delta(0, 0, page_count)
        self.page_cost[:] = self.candidate_page_cost
        self.prng = Prng()

    def optimize_order(self, move_count: i64) -> list[int]:
        """Try `move_count` random moves, and return the resulting order."""
        with cython.nogil:
            for _ in range(move_count):
                self.try_move()
        return memoryview(self.order).tolist()

    @cython.cfunc
    @cython.nogil
    def rotate_range(self, start: i64, middle: i64, end: i64) -> None:
        """Swap `order[start:middle]` with `order[middle:end]`, and update their addresses."""
        for index in range(start, end):
            self.rotation_buffer[index - middle + (end if index < middle else start)] = self.order[index]
        for index in range(start, end):
            self.order[index] = self.rotation_buffer[index]
            self.address[index + 1] = self.address[index] + self.node_size[self.order[index]]

    @cython.cfunc
    @cython.nogil
    def compute_cost_delta(self, start: i64, first_page: i64, end_page: i64) -> i64:
        """Fill `candidate_page_cost[first_page:end_page]`, and return its total difference from `page_cost`.

        The node `order[start]` must begin in `first_page`.
        """
        cost_delta: i64 = 0
        while start and self.address[start] > first_page * self.page_size:
            start -= 1
        for page in range(first_page, end_page):
            while self.address[start + 1] <= page * self.page_size:
                start += 1
            end: i64 = start
            while end < len(self.order) and self.address[end] < (page + 1) * self.page_size:
                end += 1
            self.candidate_page_cost[page] = self.count_prefixes(start, end)
            cost_delta += self.candidate_page_cost[page] - self.page_cost[page]
            start = end - 1
        return cost_delta

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def count_prefixes(self, start: i64, end: i64) -> i64:
        """Return the number of prefixes that contain any node of `order[start:end]`."""
        prefix_count: i64 = 0
        for word_index in range(self.words_per_bitset):
            union: u64 = 0
            for index in range(start, end):
                union |= self.bitsets[self.order[index] * self.words_per_bitset + word_index]
            prefix_count += count_bits(union)
        return prefix_count

    @cython.cfunc
    @cython.nogil
    def try_move(self) -> None:
        """Swap two random adjacent runs, and revert the swap unless it reduces the cost."""
        middle: i64 = draw_integer(self.prng, len(self.order))
        left_length: i64 = 1 + draw_integer(self.prng, 1 << draw_integer(self.prng, MAX_SHORT_RUN_LOG2 + 1))
        right_length: i64 = 1 + draw_integer(self.prng, 1 << draw_integer(self.prng, MAX_LONG_RUN_LOG2 + 1))
        if draw_integer(self.prng, 2):
            left_length, right_length = right_length, left_length
        start: i64 = max(middle - left_length, 0)
        end: i64 = min(middle + right_length, len(self.order))
        first_page: i64 = self.address[start] // self.page_size
        end_page: i64 = (self.address[end] - 1) // self.page_size + 1
        if end_page - first_page < 2:
            return
        self.rotate_range(start, middle, end)
        if self.compute_cost_delta(start, first_page, end_page) < 0:
            for page in range(first_page, end_page):
                self.page_cost[page] = self.candidate_page_cost[page]
        else:
            self.rotate_range(start, start + end - middle, end)
