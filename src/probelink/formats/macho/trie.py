"""Reads the symbols in an export trie.

A node consists of the size of its terminal information, that information (which starts with the flags), a child count,
and the edge label and node offset of each child.
"""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u8s
from probelink.columns.leb128 import Cursor, consume_bytes, read_byte, read_uleb
from probelink.columns.strings import get_string_length
from probelink.columns.types import Bytes, I64s, U8s, i64
from probelink.columns.unaligned import copy_bytes
from probelink.errors import FormatError
from probelink.formats.macho.constants import (
    EXPORT_SYMBOL_FLAGS_KIND_MASK,
    EXPORT_SYMBOL_FLAGS_KIND_THREAD_LOCAL,
    EXPORT_SYMBOL_FLAGS_WEAK_DEFINITION,
)

REGULAR, WEAK, THREAD_LOCAL = 0, 1, 2  # the index of an export list is a combination of these bits
EXPORT_LIST_COUNT = 4
MAX_EXPANSION_RATIO = 1024  # the limit on the total size of the names, as a multiple of the size of the trie


@cython.cfunc
@cython.nogil
def raise_invalid_node(node_offset: i64) -> None:
    raise FormatError(f"corrupt: the export trie has a loop or an invalid edge to the node at offset {node_offset}")


@cython.final
@cython.cclass
class ExportTrieReader:
    cursor: Cursor
    visited: U8s  # indexed by node offset
    prefix: U8s  # the concatenated edge labels from the root to the current node
    # The depth-first search stack, with one entry for each node on the path from the root.
    next_edge_offsets: I64s
    remaining_edge_counts: I64s
    prefix_lengths: I64s
    depth: i64
    # A first traversal computes the size of each export list. A second writes the lists consecutively to `names`.
    names: U8s
    list_ends: I64s
    # `read_values` fills these columns, in the order of the names.
    reads_values: bool
    export_flags: I64s
    export_values: I64s
    export_count: i64

    def __init__(self, trie: Bytes) -> None:
        self.cursor = Cursor(trie)
        self.prefix = allocate_u8s(len(trie))
        max_depth = len(trie) // 2 + 1  # a node has at least two bytes
        self.next_edge_offsets = allocate_i64s(max_depth)
        self.remaining_edge_counts = allocate_i64s(max_depth)
        self.prefix_lengths = allocate_i64s(max_depth)
        self.reads_values = False

    def read_values(self) -> tuple[memoryview, memoryview]:
        """Return the flags and the values of all exports. `read_names` then puts all names in the regular list.

        A value is an offset from the Mach-O header, an absolute address, or the library ordinal of a re-export.
        """
        self.reads_values = True
        capacity = self.cursor.end // 2  # each export has flags and a value
        self.export_flags, self.export_values = allocate_i64s(capacity), allocate_i64s(capacity)
        self.measure_lists()
        return memoryview(self.export_flags)[: self.export_count], memoryview(self.export_values)[: self.export_count]

    def measure_lists(self) -> list[int]:
        """Return the start of each list of names, followed by their total size."""
        self.names, self.list_ends = allocate_u8s(0), allocate_i64s(EXPORT_LIST_COUNT)
        self.traverse_trie()
        list_starts = [0]
        for export_list in range(EXPORT_LIST_COUNT):
            list_starts.append(list_starts[export_list] + self.list_ends[export_list])
            self.list_ends[export_list] = list_starts[export_list]
        total_size: i64 = list_starts[EXPORT_LIST_COUNT]
        if total_size > MAX_EXPANSION_RATIO * self.cursor.end:
            raise FormatError(
                f"the names in the export trie total {total_size} bytes, over {MAX_EXPANSION_RATIO} times its size"
            )
        return list_starts

    def read_names(self) -> list[bytes]:
        """Return the regular, weak, thread-local and weak thread-local exports, each as NUL-terminated names."""
        list_starts = self.measure_lists()
        self.names = allocate_u8s(list_starts[EXPORT_LIST_COUNT])
        self.traverse_trie()
        names = bytes(self.names)
        return [names[list_starts[index] : list_starts[index + 1]] for index in range(EXPORT_LIST_COUNT)]

    def traverse_trie(self) -> None:
        self.visited, self.depth, self.export_count = allocate_u8s(self.cursor.end), 0, 0
        with cython.nogil:
            if self.cursor.end:
                self.visit_node(0, 0)
            while self.depth:
                if self.remaining_edge_counts[self.depth - 1]:
                    self.follow_edge(self.depth - 1)
                else:
                    self.depth -= 1

    @cython.cfunc
    @cython.nogil
    def follow_edge(self, level: i64) -> None:
        self.cursor.offset = self.next_edge_offsets[level]
        label_length: i64 = get_string_length(self.cursor.data, self.cursor.offset, self.cursor.end)
        label_offset: i64 = consume_bytes(self.cursor, label_length + 1)
        copy_bytes(self.prefix, self.prefix_lengths[level], self.cursor.data, label_offset, label_length)
        child_offset: i64 = read_uleb(self.cursor)
        self.next_edge_offsets[level] = self.cursor.offset
        self.remaining_edge_counts[level] -= 1
        self.visit_node(child_offset, self.prefix_lengths[level] + label_length)

    @cython.cfunc
    @cython.nogil
    def visit_node(self, node_offset: i64, prefix_length: i64) -> None:
        """Push the node at `node_offset` on the stack, and record its name if it is a terminal node."""
        if (
            not 0 <= node_offset < self.cursor.end
            or self.visited[node_offset]
            or self.depth == len(self.prefix_lengths)
        ):
            raise_invalid_node(node_offset)
        self.visited[node_offset] = True
        self.cursor.offset = node_offset
        terminal_size: i64 = read_uleb(self.cursor)
        terminal_offset: i64 = consume_bytes(self.cursor, terminal_size)
        if terminal_size and self.reads_values:
            self.append_value(terminal_offset, terminal_size)
            self.append_name(0, prefix_length)
        elif terminal_size:
            self.append_name(self.cursor.data[terminal_offset], prefix_length)
        self.remaining_edge_counts[self.depth] = read_byte(self.cursor)
        self.next_edge_offsets[self.depth], self.prefix_lengths[self.depth] = self.cursor.offset, prefix_length
        self.depth += 1

    @cython.cfunc
    @cython.nogil
    def append_value(self, terminal_offset: i64, terminal_size: i64) -> None:
        if self.export_count == len(self.export_flags):
            raise_invalid_node(terminal_offset)
        self.cursor.offset = terminal_offset
        self.export_flags[self.export_count] = read_uleb(self.cursor)
        self.export_values[self.export_count] = read_uleb(self.cursor)
        if self.cursor.offset > terminal_offset + terminal_size:
            raise FormatError(f"corrupt: the export at trie offset {terminal_offset} exceeds its size {terminal_size}")
        self.cursor.offset = terminal_offset + terminal_size
        self.export_count += 1

    @cython.cfunc
    @cython.nogil
    def append_name(self, flags: i64, name_length: i64) -> None:
        export_list: i64 = WEAK if flags & EXPORT_SYMBOL_FLAGS_WEAK_DEFINITION else REGULAR
        if flags & EXPORT_SYMBOL_FLAGS_KIND_MASK == EXPORT_SYMBOL_FLAGS_KIND_THREAD_LOCAL:
            export_list |= THREAD_LOCAL
        if len(self.names):
            copy_bytes(self.names, self.list_ends[export_list], self.prefix, 0, name_length)
        self.list_ends[export_list] += name_length + 1
