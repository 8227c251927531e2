"""Builds the export trie in one pass over the sorted names.

Nodes are written in post-order, so the offset of each child is known when its parent is written. The root must be at
offset 0, so space is reserved for it. Apple's newer linker uses the same layout.
"""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u8s
from probelink.columns.leb128 import get_uleb_size, write_uleb
from probelink.columns.strings import get_common_prefix_length, prefetch_string
from probelink.columns.types import I64s, U8s, i64
from probelink.columns.unaligned import copy_bytes
from probelink.formats.macho.constants import (
    EXPORT_SYMBOL_FLAGS_KIND_ABSOLUTE,
    EXPORT_SYMBOL_FLAGS_KIND_THREAD_LOCAL,
    EXPORT_SYMBOL_FLAGS_REEXPORT,
    EXPORT_SYMBOL_FLAGS_WEAK_DEFINITION,
    S_THREAD_LOCAL_VARIABLES,
)
from probelink.linker.linkedit.symbol_table import copy_name
from probelink.linker.model.accessors import get_section_type, is_global, is_in_output
from probelink.linker.model.ids import InputSymbolId, SymbolId, SymbolIds
from probelink.linker.model.name_sort import sort_symbols_by_name
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import (
    ABSOLUTE,
    ALIAS,
    IMPORTED,
    OVERRIDES_WEAK,
    REEXPORTED,
    THREAD_LOCAL,
    WEAK_DEFINITION,
    Tables,
)

PREFETCH_BATCH_SIZE = 32
ROOT_HEADER_SIZE = 2  # the terminal size and the child count
MAX_EDGE_OVERHEAD = 6  # the label's NUL terminator and the child's offset
MAX_EXPORT_OVERHEAD = 2 * MAX_EDGE_OVERHEAD + 16  # two edges and two nodes, excluding the labels


@cython.final
@cython.cclass
class ExportTrieBuilder(Tables):
    image_base: i64
    exports: SymbolIds  # sorted by name
    weak_flags: i64  # the union of the exports' WEAK_DEFINITION and OVERRIDES_WEAK flags
    reexported_flags: i64  # the union of the re-exported symbols' flags
    buffer: U8s
    write_offset: i64
    prefetch_sink: i64  # this store prevents the C compiler from eliminating the prefetching loads
    # The stack of unwritten nodes, which are the path from the root to the current name.
    node_depth: I64s  # the length of the node's prefix
    node_symbol: I64s  # 0 if the node is not terminal
    node_first_edge: I64s
    node_count: i64
    # The stack of edges from those nodes to written children.
    edge_name_start: I64s  # the start in `data` of a name that passes through the edge
    edge_child_depth: I64s
    edge_child_offset: I64s
    edge_count: i64

    def __init__(self, tables: Tables) -> None:
        """Select and sort the exported symbols. This does not need their addresses."""
        self.share_tables(tables)
        is_exported: U8s = allocate_u8s(self.symbols.count)
        with cython.nogil:
            self.weak_flags = self.reexported_flags = 0
            for symbol in range(1, self.symbols.count):
                flags: i64 = self.symbols.flags[symbol]
                if is_global(self, symbol) and is_in_output(self, symbol):
                    is_exported[symbol] = self.get_name_length(symbol) > 0
                    self.weak_flags |= flags & (WEAK_DEFINITION | OVERRIDES_WEAK)
                elif flags & REEXPORTED:
                    is_exported[symbol] = True
                    self.reexported_flags |= flags
        self.exports = sort_symbols_by_name(self, find_nonzero_rows(is_exported, len(is_exported)))

    def encode_trie(self, image_base: i64) -> memoryview:
        export_count: i64 = len(self.exports)
        self.node_depth, self.node_symbol, self.node_first_edge = [allocate_i64s(export_count + 2) for _ in range(3)]
        self.edge_name_start, self.edge_child_depth, self.edge_child_offset = [
            allocate_i64s(export_count + 1) for _ in range(3)
        ]
        self.image_base, self.node_count, self.edge_count = image_base, 1, 0
        self.allocate_buffer()
        with cython.nogil:
            for index in range(export_count):
                if not index % PREFETCH_BATCH_SIZE:
                    batch_end: i64 = min(index + PREFETCH_BATCH_SIZE + 1, export_count)
                    self.prefetch_sink = self.prefetch_exports(index, batch_end)
                symbol: SymbolId = self.exports[index]
                self.push_node(self.get_name_length(symbol), symbol)
                self.pop_nodes(self.get_branch_depth(index), self.get_name_start(symbol))
            trie_size: i64 = self.write_offset
            self.write_offset = 0
            self.write_node(0)
        return memoryview(self.buffer)[: trie_size if export_count else 0]

    def allocate_buffer(self) -> None:
        """Allocate `buffer` for the largest possible trie, and set `write_offset` past the largest possible root."""
        max_root_size: i64 = ROOT_HEADER_SIZE
        max_descendants_size: i64 = 0
        first_byte: i64 = -1
        with cython.nogil:
            for index in range(len(self.exports)):
                symbol: SymbolId = self.exports[index]
                name_length: i64 = self.get_name_length(symbol)
                import_name_length: i64 = self.input_symbols.length[self.get_import_name(symbol)]
                max_descendants_size += name_length + import_name_length + MAX_EXPORT_OVERHEAD
                if self.data[self.get_name_start(symbol)] != first_byte:
                    first_byte = self.data[self.get_name_start(symbol)]
                    max_root_size += name_length + MAX_EDGE_OVERHEAD
        self.buffer, self.write_offset = allocate_u8s(max_root_size + max_descendants_size), max_root_size

    @cython.cfunc
    @cython.nogil
    def prefetch_exports(self, start_index: i64, end_index: i64) -> i64:
        """Load the data of `exports[start_index:end_index]` into the cache, and return a checksum of it.

        Name order accesses the tables randomly, so each export would otherwise cause several serial cache misses.
        """
        checksum: i64 = 0
        for index in range(start_index, end_index):
            symbol: SymbolId = self.exports[index]
            checksum += prefetch_string(self.data, self.get_name_start(symbol), self.get_name_length(symbol))
            checksum += self.symbols.address[symbol] & self.symbols.flags[symbol] & self.symbols.offset[symbol] & 1
            checksum += self.atoms.section[self.symbols.atom[symbol]]
        return checksum

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_name_start(self, symbol: SymbolId) -> i64:
        return self.input_symbols.start[self.symbols.input_symbol[symbol]]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_name_length(self, symbol: SymbolId) -> i64:
        return self.input_symbols.length[self.symbols.input_symbol[symbol]]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_branch_depth(self, index: i64) -> i64:
        """Return the length of the prefix that the name of `exports[index]` shares with the next name, if any."""
        if index + 1 == len(self.exports):
            return 0
        symbol, next_symbol = self.exports[index], self.exports[index + 1]
        max_length: i64 = min(self.get_name_length(symbol), self.get_name_length(next_symbol))
        name_start, next_name_start = self.get_name_start(symbol), self.get_name_start(next_symbol)
        return get_common_prefix_length(self.data, name_start, next_name_start, max_length)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def push_node(self, depth: i64, symbol: SymbolId) -> None:
        self.node_depth[self.node_count], self.node_symbol[self.node_count] = depth, symbol
        self.node_first_edge[self.node_count] = self.edge_count
        self.node_count += 1

    @cython.cfunc
    @cython.nogil
    def pop_nodes(self, branch_depth: i64, name_start: i64) -> None:
        """Write and pop the nodes deeper than `branch_depth`, which are on the path of the name at `name_start`."""
        while self.node_depth[self.node_count - 1] > branch_depth:
            self.node_count -= 1
            child_depth, child_offset = self.node_depth[self.node_count], self.write_offset
            self.write_node(self.node_count)
            if self.node_depth[self.node_count - 1] < branch_depth:
                self.push_node(branch_depth, 0)
            self.edge_name_start[self.edge_count] = name_start
            self.edge_child_depth[self.edge_count], self.edge_child_offset[self.edge_count] = child_depth, child_offset
            self.edge_count += 1

    @cython.cfunc
    @cython.nogil
    def write_node(self, node: i64) -> None:
        """Write `node` at `write_offset`, and pop its edges."""
        depth, first_edge = self.node_depth[node], self.node_first_edge[node]
        self.write_terminal(self.node_symbol[node])
        self.buffer[self.write_offset] = self.edge_count - first_edge
        self.write_offset += 1
        for edge in range(first_edge, self.edge_count):
            label_length: i64 = self.edge_child_depth[edge] - depth
            copy_bytes(self.buffer, self.write_offset, self.data, self.edge_name_start[edge] + depth, label_length)
            label_end: i64 = self.write_offset + label_length + 1
            self.write_offset = write_uleb(self.buffer, label_end, self.edge_child_offset[edge])
        self.edge_count = first_edge

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_terminal(self, symbol: SymbolId) -> None:
        """Write the terminal size, the flags and the address of `symbol`, or only a size of 0 for the null symbol.

        A re-export has a dylib ordinal and the name in that dylib instead of an address.
        """
        if not symbol:
            self.write_offset += 1
            return
        flags: i64 = EXPORT_SYMBOL_FLAGS_WEAK_DEFINITION if self.symbols.flags[symbol] & WEAK_DEFINITION else 0
        import_name: InputSymbolId = self.get_import_name(symbol)
        definition: SymbolId = self.symbols.alias_target[symbol] if import_name else symbol
        is_reexport: bool = self.symbols.kind[definition] == IMPORTED
        if is_reexport:
            flags |= EXPORT_SYMBOL_FLAGS_REEXPORT
            flags |= EXPORT_SYMBOL_FLAGS_KIND_THREAD_LOCAL if self.symbols.flags[definition] & THREAD_LOCAL else 0
            operand: i64 = self.symbols.dylib_ordinal[definition]
        elif self.symbols.kind[definition] == ABSOLUTE:
            flags |= EXPORT_SYMBOL_FLAGS_KIND_ABSOLUTE
            operand = self.symbols.offset[definition]
        else:
            is_thread_local: bool = get_section_type(self, self.symbols.atom[definition]) == S_THREAD_LOCAL_VARIABLES
            flags |= EXPORT_SYMBOL_FLAGS_KIND_THREAD_LOCAL if is_thread_local else 0
            operand = self.symbols.address[definition] - self.image_base
        terminal_size: i64 = 1 + get_uleb_size(operand) + self.input_symbols.length[import_name] + is_reexport
        self.write_offset = write_uleb(self.buffer, self.write_offset, terminal_size)
        self.buffer[self.write_offset] = flags
        self.write_offset = write_uleb(self.buffer, self.write_offset + 1, operand)
        if is_reexport:
            self.write_offset += copy_name(self.buffer, self.write_offset, self, import_name) + 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_import_name(self, symbol: SymbolId) -> InputSymbolId:
        """Return the input symbol of the import that `symbol` is an alias of, or else 0, whose name is empty."""
        return self.symbols.input_symbol[self.symbols.alias_target[symbol]] if self.symbols.kind[symbol] == ALIAS else 0
