"""The tree of the distinct call stacks in a trace."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u16s
from probelink.columns.pair_table import PairTable, ensure_length, get_first, intern_pair
from probelink.columns.types import I32s, I64s, U16s, i64
from probelink.formats.xray_log.events import EXIT, TICKS_MASK, Events, has_payload, is_entry

NO_PARENT = -1
# The counters of a node, which are stored contiguously in this order. A leaf call is a call that made no calls.
CALL_COUNT = 0
TOTAL_TICKS = 1
LEAF_CALL_COUNT = 2
LEAF_TICKS = 3
COUNTERS_PER_NODE = 4


@cython.final
@cython.cclass
class CallTree:
    """Accumulates call counts and durations by call stack.

    A node is a (parent node, function) pair, and has a higher index than its parent. A root is a (NO_PARENT, thread)
    pair.
    """

    by_thread: bool  # if False, all threads share the root of thread 0
    nodes: PairTable
    counters: I64s
    event_nodes: I32s  # for each row of the last batch, the node that the event entered or exited
    thread_count: i64
    # These columns are indexed by thread.
    current_node: I32s
    is_in_leaf_call: U16s  # whether the innermost open call has made no calls so far

    def __init__(self, by_thread: bool) -> None:
        self.by_thread = by_thread
        self.nodes = PairTable()
        self.counters = allocate_i64s(0)
        self.event_nodes = allocate_i32s(0)
        self.thread_count = 0
        self.current_node = allocate_i32s(0)
        self.is_in_leaf_call = allocate_u16s(0)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def record_call(self, node: i64, is_counted: bool, duration: i64, is_leaf: bool) -> None:
        base_index: i64 = node * COUNTERS_PER_NODE
        self.counters[base_index + CALL_COUNT] += is_counted
        self.counters[base_index + TOTAL_TICKS] = (self.counters[base_index + TOTAL_TICKS] + duration) & TICKS_MASK
        # `is_leaf` is unpredictable, so arithmetic is used instead of a branch.
        self.counters[base_index + LEAF_CALL_COUNT] += is_counted & is_leaf
        self.counters[base_index + LEAF_TICKS] = (
            self.counters[base_index + LEAF_TICKS] + duration * is_leaf
        ) & TICKS_MASK

    def add_batch(self, calls: Events, function_count: int, thread_count: i64) -> None:
        node_capacity = self.nodes.reserve(calls.count + thread_count - self.thread_count)
        self.counters = ensure_length(self.counters, COUNTERS_PER_NODE * node_capacity)
        self.current_node = ensure_length(self.current_node, thread_count)
        self.is_in_leaf_call = ensure_length(self.is_in_leaf_call, thread_count)
        self.event_nodes = ensure_length(self.event_nodes, calls.count)
        row: i64
        with cython.nogil:
            while self.thread_count < thread_count:
                root_thread_index: i64 = self.thread_count if self.by_thread else 0
                self.current_node[self.thread_count] = intern_pair(self.nodes, NO_PARENT, root_thread_index)
                self.thread_count += 1
            for row in range(calls.count):
                kind, thread_index = calls.kind[row], calls.thread_index[row]
                node: i64 = self.current_node[thread_index]
                if is_entry(kind):
                    node = intern_pair(self.nodes, node, calls.function_index[row])
                    self.current_node[thread_index] = node
                    self.is_in_leaf_call[thread_index] = True
                elif not has_payload(kind):
                    self.record_call(node, kind == EXIT, calls.duration[row], self.is_in_leaf_call[thread_index] != 0)
                    self.current_node[thread_index] = get_first(self.nodes, node)
                    self.is_in_leaf_call[thread_index] = False
                self.event_nodes[row] = node

    def get_counter_column(self, counter: int) -> memoryview:
        """Return each node's value of `counter`, which is CALL_COUNT, TOTAL_TICKS, LEAF_CALL_COUNT or LEAF_TICKS."""
        return memoryview(self.counters)[counter : COUNTERS_PER_NODE * self.nodes.count : COUNTERS_PER_NODE]

    def get_parent_column(self) -> memoryview:
        return memoryview(self.nodes.keys)[0 : 2 * self.nodes.count : 2]

    def get_function_column(self) -> memoryview:
        """Return the second half of each node's pair: its function, or its thread if it is a root."""
        return memoryview(self.nodes.keys)[1 : 2 * self.nodes.count : 2]

    def compute_self_ticks(self) -> memoryview:
        """Return each node's self time: its total duration minus that of its children."""
        self_times: I64s = allocate_i64s(self.nodes.count)
        node: i64
        for node in range(self.nodes.count):
            parent, total_time = get_first(self.nodes, node), self.counters[node * COUNTERS_PER_NODE + TOTAL_TICKS]
            self_times[node] = total_time
            if parent != NO_PARENT:
                self_times[parent] = max(0, self_times[parent] - total_time)
        return memoryview(self_times)

    def compute_subtree_sizes(self) -> I32s:
        subtree_sizes: I32s = allocate_i32s(self.nodes.count)
        node: i64
        for node in range(self.nodes.count - 1, -1, -1):
            subtree_sizes[node] += 1
            parent: i64 = get_first(self.nodes, node)
            if parent != NO_PARENT:
                subtree_sizes[parent] += subtree_sizes[node]
        return subtree_sizes

    def compute_preorder(self) -> memoryview:
        """Return the nodes in preorder. As in llvm-xray, a root's children are oldest first and others newest first."""
        subtree_sizes: I32s = self.compute_subtree_sizes()
        preorder: I32s = allocate_i32s(self.nodes.count)
        # For each node, the boundary of the unassigned part of its range in `preorder`. It moves forward from the start
        # of the range for a root, and backward from the end for other nodes.
        cursors: I32s = allocate_i32s(self.nodes.count)
        next_root_position: i64 = 0
        node: i64
        position: i64
        for node in range(self.nodes.count):
            parent: i64 = get_first(self.nodes, node)
            if parent == NO_PARENT:
                position = next_root_position
                next_root_position += subtree_sizes[node]
            elif get_first(self.nodes, parent) == NO_PARENT:
                position = cursors[parent]
                cursors[parent] += subtree_sizes[node]
            else:
                cursors[parent] -= subtree_sizes[node]
                position = cursors[parent]
            preorder[position] = node
            cursors[node] = position + (1 if parent == NO_PARENT else subtree_sizes[node])
        return memoryview(preorder)
