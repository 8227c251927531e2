"""Merges the runs of a log in timestamp order, buffering only the events that overlap unread ones in time."""

import heapq
from collections.abc import Generator, Iterator
from itertools import repeat
lazy from typing import Any

import numpy as np
from numpy.typing import NDArray

from probelink.formats.xray_log.base import LogReader
from probelink.formats.xray_log.events import BATCH_SIZE, DECODED_COLUMNS, Events
from probelink.named_tuples import NamedTuple

MAX_TICKS = (1 << 63) - 1

type Columns = dict[str, NDArray[Any]]


class RunCursor(NamedTuple):
    min_ticks: int  # a lower bound on the timestamps of the run's unread events
    run_index: int
    batches: Iterator[Events]


class BufferedBatch(NamedTuple):
    run_index: int
    columns: Columns


class EventMerger:
    """A k-way merge of a log's runs. The constructor reads the first batch of each run to find its start time."""

    def __init__(self, log: LogReader) -> None:
        self.runs = log.list_runs()
        scratch_buffers = repeat(Events())
        self.start_ticks = [read_start_ticks(run(scratch_buffers)) for run in self.runs]
        self.earliest_ticks = min((ticks for ticks in self.start_ticks if ticks != MAX_TICKS), default=0)

    def read_batches(self, buffers: Iterator[Events]) -> Generator[Events]:
        """Yield the log's events in `buffers`, in timestamp order. Events with equal timestamps stay in log order."""
        scratch_buffers = repeat(Events())
        heap = [RunCursor(self.start_ticks[index], index, run(scratch_buffers)) for index, run in enumerate(self.runs)]
        heapq.heapify(heap)
        backlog: list[BufferedBatch] = []
        new_batch_count = 0  # the number of batches that were added to `backlog` since the last scan
        while heap:
            _, run_index, batches = heapq.heappop(heap)
            if batch := read_nonempty_batch(batches):
                if not backlog and is_sorted_before(batch, get_watermark(heap)):
                    yield from split_into_batches(get_columns(batch), buffers)
                else:
                    columns = {name: column.copy() for name, column in get_columns(batch).items()}
                    backlog.append(BufferedBatch(run_index, columns))
                    new_batch_count += 1
                heapq.heappush(heap, RunCursor(batch.ticks[batch.count - 1], run_index, batches))
            # A scan visits the whole backlog. To amortize that cost, it is deferred until about a third is new.
            if backlog and (3 * new_batch_count >= len(backlog) - 2 or not heap):
                backlog.sort(key=lambda buffered: buffered.run_index)
                yield from split_into_batches(pop_events_before(backlog, get_watermark(heap)), buffers)
                new_batch_count = 0


def get_columns(events: Events) -> Columns:
    """Return NumPy views of the decoded columns of `events`."""
    return {name: np.asarray(getattr(events, name))[: events.count] for name in DECODED_COLUMNS}


def read_nonempty_batch(batches: Iterator[Events]) -> Events | None:
    return next((batch for batch in batches if batch.count), None)


def read_start_ticks(batches: Iterator[Events]) -> int:
    """Return the minimum timestamp in the first nonempty batch, or MAX_TICKS if there is none."""
    batch = read_nonempty_batch(batches)
    return int(np.asarray(batch.ticks)[: batch.count].min()) if batch else MAX_TICKS


def get_watermark(heap: list[RunCursor]) -> int:
    """Return a lower bound on the timestamps of the unread events of the runs in `heap`."""
    return heap[0].min_ticks if heap else MAX_TICKS


def is_sorted_before(batch: Events, watermark: int) -> bool:
    """Return whether the timestamps of `batch` are in order and are all less than `watermark`."""
    ticks = np.asarray(batch.ticks)[: batch.count]
    return bool(ticks[-1] < watermark and (ticks[:-1] <= ticks[1:]).all())


def split_into_batches(columns: Columns, buffers: Iterator[Events]) -> Iterator[Events]:
    """Copy `columns` into successive `buffers`, and yield each one."""
    event_count = len(columns.get("ticks", ()))
    for start in range(0, event_count, BATCH_SIZE):
        output = next(buffers)
        output.count = min(BATCH_SIZE, event_count - start)
        for name, column in get_columns(output).items():
            column[:] = columns[name][start : start + BATCH_SIZE]
        yield output


def select_rows(columns: Columns, mask: NDArray[np.bool]) -> Columns:
    return {name: column[mask] for name, column in columns.items()}


def pop_events_before(backlog: list[BufferedBatch], watermark: int) -> Columns:
    """Remove the events that precede `watermark` from `backlog`, and return them stably sorted by timestamp."""
    ready_batches, remaining_batches = [], []
    for run_index, columns in backlog:
        is_ready = columns["ticks"] < watermark
        if not is_ready.any():
            remaining_batches.append(BufferedBatch(run_index, columns))
            continue
        ready_batches.append(select_rows(columns, is_ready))
        if not is_ready.all():
            remaining_batches.append(BufferedBatch(run_index, select_rows(columns, ~is_ready)))
    backlog[:] = remaining_batches
    if not ready_batches:
        return {}
    order = np.concatenate([columns["ticks"] for columns in ready_batches]).argsort(kind="stable")
    return {name: np.concatenate([columns[name] for columns in ready_batches])[order] for name in DECODED_COLUMNS}
