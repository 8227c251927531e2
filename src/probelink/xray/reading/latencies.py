"""Computes statistics of call durations, by function or by call graph edge."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.pair_table import PairTable, ensure_length, intern_pair
from probelink.columns.types import I32s, I64s, i64
from probelink.formats.xray_log.events import EXIT, EXIT_RESUMED, TICKS_MASK, Events, is_entry
from probelink.xray.reading.histogram import Histogram

# The statistics of a group, which are stored contiguously in this order
CALL_COUNT = 0
MINIMUM = 1
MEDIAN = 2
PERCENTILE_90 = 3
PERCENTILE_99 = 4
MAXIMUM = 5
SUM = 6
STATISTICS_PER_GROUP = 7

# A recursion state is the number of open calls times DEPTH_INCREMENT, combined with the HAS_RECURSED bit.
HAS_RECURSED = 1
DEPTH_INCREMENT = 2


@cython.final
@cython.cclass
class Latencies:
    """Accumulates statistics, in ticks, for groups of calls. A group is a function, or an edge if `by_edge` is set.

    Percentiles are exact. They are computed from a histogram with a bin for each distinct duration, which grows far
    more slowly than the log.
    """

    by_edge: bool
    with_percentiles: bool
    recursive_only: bool
    edges: PairTable  # (caller, callee)
    group_count: i64
    statistics: I64s
    histogram: Histogram
    # These columns are indexed by the recorded calls of the current batch.
    call_group: I32s
    call_duration: I64s
    recursion_keys: PairTable  # (thread, function)
    recursion_states: I64s  # by index in `recursion_keys`

    def __init__(self, by_edge: bool, with_percentiles: bool, recursive_only: bool) -> None:
        self.by_edge = by_edge
        self.with_percentiles = with_percentiles
        self.recursive_only = recursive_only
        self.edges = PairTable()
        self.group_count = 0
        self.statistics = allocate_i64s(0)
        self.histogram = Histogram()
        self.call_group, self.call_duration = allocate_i32s(0), allocate_i64s(0)
        self.recursion_keys = PairTable()
        self.recursion_states = allocate_i64s(0)

    @cython.cfunc
    @cython.nogil
    def track_recursion(self, calls: Events, row: i64) -> bool:
        """Apply the event in `row`, and return whether its function had recursed since its outermost call began."""
        key_index: i64 = intern_pair(self.recursion_keys, calls.thread_index[row], calls.function_index[row])
        state: i64 = self.recursion_states[key_index]
        if is_entry(calls.kind[row]):
            self.recursion_states[key_index] = (state + DEPTH_INCREMENT) | (HAS_RECURSED if state else 0)
        elif calls.kind[row] in (EXIT, EXIT_RESUMED):
            self.recursion_states[key_index] = state - DEPTH_INCREMENT if state >= 2 * DEPTH_INCREMENT else 0
        return state & HAS_RECURSED != 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def record_call(self, group: i64, duration: i64) -> None:
        base_index: i64 = group * STATISTICS_PER_GROUP
        if duration < self.statistics[base_index + MINIMUM] or not self.statistics[base_index + CALL_COUNT]:
            self.statistics[base_index + MINIMUM] = duration
        self.statistics[base_index + MAXIMUM] = max(self.statistics[base_index + MAXIMUM], duration)
        self.statistics[base_index + CALL_COUNT] += 1
        self.statistics[base_index + SUM] = (self.statistics[base_index + SUM] + duration) & TICKS_MASK

    def add_batch(self, calls: Events, function_count: int, thread_count: int) -> None:
        group_capacity = self.edges.reserve(calls.count) if self.by_edge else function_count
        self.statistics = ensure_length(self.statistics, STATISTICS_PER_GROUP * group_capacity)
        self.call_group = ensure_length(self.call_group, calls.count)
        self.call_duration = ensure_length(self.call_duration, calls.count)
        if self.recursive_only:
            self.recursion_states = ensure_length(self.recursion_states, self.recursion_keys.reserve(calls.count))
        call_count: i64 = 0
        row: i64
        with cython.nogil:
            for row in range(calls.count):
                if (not self.recursive_only or self.track_recursion(calls, row)) and calls.kind[row] == EXIT:
                    group: i64 = calls.function_index[row]
                    if self.by_edge:
                        group = intern_pair(self.edges, calls.caller[row], calls.function_index[row])
                    self.record_call(group, calls.duration[row])
                    self.call_group[call_count], self.call_duration[call_count] = group, calls.duration[row]
                    call_count += 1
        if self.with_percentiles:
            self.histogram.add_durations(self.call_group, self.call_duration, call_count)
        self.group_count = self.edges.count if self.by_edge else function_count

    def compute_percentiles(self) -> None:
        self.histogram.sort_blocks(self.group_count)
        for group in range(self.group_count):
            base_index: i64 = group * STATISTICS_PER_GROUP
            if call_count := self.statistics[base_index + CALL_COUNT]:
                for statistic, percent in (MEDIAN, 50), (PERCENTILE_90, 90), (PERCENTILE_99, 99):
                    self.statistics[base_index + statistic] = self.histogram.find_duration(
                        group, call_count * percent // 100
                    )

    def compute_statistics(self) -> dict[int, list[int]]:
        """Return the statistics of each group that has calls. Without `with_percentiles`, the percentiles are 0."""
        if self.with_percentiles:
            self.compute_percentiles()
        values = memoryview(self.statistics)[: self.group_count * STATISTICS_PER_GROUP].tolist()
        return {
            group: values[base_index : base_index + STATISTICS_PER_GROUP]
            for group, base_index in enumerate(range(0, len(values), STATISTICS_PER_GROUP))
            if values[base_index + CALL_COUNT]
        }
