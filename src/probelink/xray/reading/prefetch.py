"""Produces batches of events on a background thread while the caller processes earlier ones."""

import _thread  # importing `threading` and `queue` would add 2 ms to each command
import sys
from _queue import SimpleQueue
from itertools import cycle
lazy from collections.abc import Generator, Iterator

from probelink.formats.xray_log.events import Events

PREFETCH_DEPTH = 6  # the maximum number of batches in use at once


def create_buffer_ring() -> Iterator[Events]:
    """Return an infinite cycle of buffers, long enough that none is reused while `prefetch_batches` holds it."""
    return cycle([Events() for _ in range(PREFETCH_DEPTH)])


def prefetch_batches(batches: Generator[Events]) -> Iterator[Events]:
    """Run `batches` on a background thread and yield its items. Its exceptions are raised in the caller's thread.

    `batches` must cycle through at least PREFETCH_DEPTH buffers.
    """
    permits: SimpleQueue[bool] = SimpleQueue()  # True for each free buffer; False stops the thread
    results: SimpleQueue[Events | BaseException | None] = SimpleQueue()  # None marks the end of `batches`

    def produce_batches() -> None:
        try:
            while permits.get():
                results.put(next(batches, None))
            batches.close()
        except BaseException as error:
            results.put(error)

    for _ in range(PREFETCH_DEPTH):
        permits.put(True)
    thread = _thread.start_joinable_thread(produce_batches, daemon=True)
    try:
        while isinstance(result := results.get(), Events):
            yield result
            permits.put(True)
    finally:
        permits.put(False)
        if not sys.is_finalizing():  # a daemon thread cannot run during interpreter shutdown
            thread.join()
    if result:
        raise result
