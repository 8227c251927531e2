"""Sorts symbol names, or any other strings in one buffer, by their bytes."""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.interner import InternKeys
from probelink.columns.sorting import SortBuffer, sort_rows
from probelink.columns.strings import get_common_prefix_length
from probelink.columns.types import Bytes, I64s, i64
from probelink.columns.unaligned import load_bits64, swap_bytes
from probelink.linker.model.ids import (
    SymbolIds,
)
from probelink.linker.model.tables import Tables

KEY_SIZE = 7  # the size of a sort key in bytes; an eighth byte could make the key negative


def sort_symbols_by_name(tables: Tables, symbols: SymbolIds) -> SymbolIds:
    """Return `symbols` sorted by name. Their names must be distinct."""
    buffer: SortBuffer = SortBuffer(len(symbols))
    with cython.nogil:
        for index in range(len(symbols)):
            buffer.items[index] = tables.symbols.input_symbol[symbols[index]]
    StringSorter(tables.data, tables.input_symbols, buffer).sort_strings()
    with cython.nogil:
        for index in range(len(symbols)):
            buffer.items[index] = tables.input_symbols.symbol[buffer.items[index]]
    return buffer.items


@cython.final
@cython.cclass
class StringSorter:
    """Sorts the items of `buffer`, which are rows of `strings`. Each string must be followed by a NUL in `data`.

    This is an MSD radix sort that skips the common prefix of each group. Mangled names have long common prefixes, which
    a comparison sort would read repeatedly.
    """

    data: Bytes
    strings: InternKeys
    buffer: SortBuffer
    # A stack of the groups that are still unsorted, each with the length of a prefix that its strings share.
    group_starts: I64s
    group_ends: I64s
    group_depths: I64s
    group_count: i64

    def __init__(self, data: Bytes, strings: InternKeys, buffer: SortBuffer) -> None:
        self.data, self.strings, self.buffer = data, strings, buffer
        max_group_count = len(buffer.items) // 2 + 1
        self.group_starts, self.group_ends, self.group_depths = [allocate_i64s(max_group_count) for _ in range(3)]
        self.group_count = 0

    def sort_strings(self) -> None:
        with cython.nogil:
            self.push_group(0, len(self.buffer.items), 0)
            while self.group_count:
                self.group_count -= 1
                top_index: i64 = self.group_count
                self.sort_group(self.group_starts[top_index], self.group_ends[top_index], self.group_depths[top_index])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def push_group(self, start: i64, end: i64, depth: i64) -> None:
        if end - start > 1:
            top_index: i64 = self.group_count
            self.group_starts[top_index], self.group_ends[top_index], self.group_depths[top_index] = start, end, depth
            self.group_count += 1

    @cython.cfunc
    @cython.nogil
    def sort_group(self, start: i64, end: i64, depth: i64) -> None:
        depth += self.measure_common_prefix(start, end, depth)
        for index in range(start, end):
            self.buffer.keys[index] = self.read_key(self.buffer.items[index], depth)
        sort_rows(self.buffer, start, end)
        run_start: i64 = start
        for index in range(start + 1, end + 1):
            if index == end or self.buffer.keys[index] != self.buffer.keys[run_start]:
                if self.buffer.keys[run_start] & 0xFF:  # otherwise the strings end within this key
                    self.push_group(run_start, index, depth + KEY_SIZE)
                run_start = index

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def measure_common_prefix(self, start: i64, end: i64, depth: i64) -> i64:
        """Return the number of bytes after the first `depth` that all strings of a group share."""
        first_row: i64 = self.buffer.items[start]
        length: i64 = self.strings.length[first_row] - depth
        for index in range(start + 1, end):
            row: i64 = self.buffer.items[index]
            limit: i64 = min(length, self.strings.length[row] - depth)
            length = get_common_prefix_length(
                self.data, self.strings.start[first_row] + depth, self.strings.start[row] + depth, limit
            )
            if not length:
                break
        return length

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def read_key(self, row: i64, depth: i64) -> i64:
        """Return KEY_SIZE bytes of a string from offset `depth`, as a big-endian integer padded with zeros."""
        start: i64 = self.strings.start[row] + depth
        size: i64 = min(KEY_SIZE, self.strings.length[row] - depth)
        if size == KEY_SIZE:  # the eighth byte is readable: it is the NUL, or part of the string
            return swap_bytes(load_bits64(self.data, start)) >> 8
        key: i64 = 0
        for offset in range(start, start + size):
            key = key << 8 | self.data[offset]
        return key << 8 * (KEY_SIZE - size)
