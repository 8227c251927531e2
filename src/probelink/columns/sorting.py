"""A stable merge sort of (key, item) rows, and binary search."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.types import I32s, I64s, i64

MAX_INSERTION_SORT_ROWS = 16


@cython.cfunc
@cython.inline
@cython.nogil
def insertion_sort(keys: I64s, items: I32s, start: i64, end: i64) -> None:
    for row in range(start + 1, end):
        key, item, index = keys[row], items[row], row
        while index > start and keys[index - 1] > key:
            keys[index], items[index] = keys[index - 1], items[index - 1]
            index -= 1
        keys[index], items[index] = key, item


@cython.final
@cython.cclass
class SortBuffer:
    """The rows to sort, and scratch columns of the same capacity for merging."""

    keys: I64s
    items: I32s
    scratch_keys: I64s
    scratch_items: I32s

    def __init__(self, capacity: int) -> None:
        self.keys, self.scratch_keys = allocate_i64s(capacity), allocate_i64s(capacity)
        self.items, self.scratch_items = allocate_i32s(capacity), allocate_i32s(capacity)


@cython.cfunc
@cython.nogil
def merge_runs(buffer: SortBuffer, start: i64, middle: i64, end: i64) -> None:
    """Merge the sorted rows `start` to `middle` with the sorted rows `middle` to `end`."""
    for row in range(middle - start):
        buffer.scratch_keys[start + row], buffer.scratch_items[start + row] = (
            buffer.keys[start + row],
            buffer.items[start + row],
        )
    left, right, destination = start, middle, start
    while left < middle:
        if right < end and buffer.keys[right] < buffer.scratch_keys[left]:
            buffer.keys[destination], buffer.items[destination] = buffer.keys[right], buffer.items[right]
            right += 1
        else:
            buffer.keys[destination], buffer.items[destination] = buffer.scratch_keys[left], buffer.scratch_items[left]
            left += 1
        destination += 1


@cython.ccall
@cython.nogil
def sort_rows(buffer: SortBuffer, start: i64, end: i64) -> None:
    """Sort rows `start` to `end` of `buffer` by key.

    The time is linear for nearly sorted input. Threads may sort disjoint ranges concurrently.
    """
    if end - start <= MAX_INSERTION_SORT_ROWS:
        insertion_sort(buffer.keys, buffer.items, start, end)
        return
    middle: i64 = (start + end) >> 1
    sort_rows(buffer, start, middle)
    sort_rows(buffer, middle, end)
    if buffer.keys[middle] < buffer.keys[middle - 1]:
        merge_runs(buffer, start, middle, end)


@cython.cfunc
@cython.inline
@cython.nogil
def find_floor_index(keys: I64s, start: i64, end: i64, key: i64) -> i64:
    """Return the last index in the sorted `keys[start:end]` whose key is at most `key`, or `start - 1` if none is."""
    while start < end:
        middle: i64 = (start + end) >> 1
        if keys[middle] <= key:
            start = middle + 1
        else:
            end = middle
    return start - 1
