"""Finds the timestamp of each thread's first entry to each function."""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.pair_table import PairTable, ensure_length, intern_pair
from probelink.columns.types import I64s, i64
from probelink.formats.xray_log.events import Events, is_entry


@cython.final
@cython.cclass
class FirstEntries:
    pairs: PairTable  # (thread, function), in order of first occurrence
    ticks: I64s  # by index in `pairs`

    def __init__(self) -> None:
        self.pairs = PairTable()
        self.ticks = allocate_i64s(0)

    def add_batch(self, events: Events) -> None:
        self.ticks = ensure_length(self.ticks, self.pairs.reserve(events.count))
        row: i64
        with cython.nogil:
            for row in range(events.count):
                if is_entry(events.kind[row]):
                    next_pair_index: i64 = self.pairs.count
                    if intern_pair(self.pairs, events.thread_index[row], events.function_index[row]) == next_pair_index:
                        self.ticks[next_pair_index] = events.ticks[row]
