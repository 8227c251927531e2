"""Balanced Partitioning: recursive graph bisection that groups the nodes that share features.

The objective is that of LLVM's `BalancedPartitioning.h`. Unlike in LLVM, the halves are balanced by size in bytes
instead of by node count, because pages and compression windows are measured in bytes.
"""

from array import array
from math import log2

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.sorting import SortBuffer, sort_rows
from probelink.columns.threads import ThreadPool
from probelink.columns.types import I32s, U8s, i64
from probelink.order.graph import Graph, extract_subgraph

LEFT = 0
RIGHT = 1
CONVERGENCE_RATIO = 200  # a bisection ends when an iteration moves at most 1 in this many rows
GAIN_TABLE_SIZE = 1 << 12  # above this degree, the marginal gain is effectively constant
GAIN_SCALE = 256  # gains are fixed-point, so that every compiler and processor computes the same order

# A feature with n rows on one side contributes n * log2(n + 1) to the objective. Entry n is the gain from one more row.
MARGINAL_GAINS = array(
    "i", [int(GAIN_SCALE * ((n + 1) * log2(n + 2) - n * log2(n + 1))) for n in range(GAIN_TABLE_SIZE)]
)


@cython.final
@cython.cclass
class Bisection:
    """Splits the rows of a graph into two sides. A *slot* is the index `2 * feature + side`."""

    graph: Graph
    row_side: U8s
    slot_degree: I32s  # the number of rows on the side that have the feature
    slot_gain: I32s  # the feature's gain from moving one of those rows to the other side
    marginal_gains: I32s
    ranking: SortBuffer  # the left rows and then the right rows, each sorted by move cost (the negated gain)
    left_row_count: i64
    size_imbalance: i64  # the size of the left side minus that of the right side, in bytes

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.row_side = allocate_u8s(graph.row_count)
        self.slot_degree = allocate_i32s(2 * graph.feature_count)
        self.slot_gain = allocate_i32s(2 * graph.feature_count)
        self.marginal_gains = memoryview(MARGINAL_GAINS)
        self.ranking = SortBuffer(graph.row_count)

    def split_graph(self, max_iterations: i64) -> list[Graph]:
        """Return the left and right subgraphs."""
        with cython.nogil:
            self.assign_initial_sides()
            for _ in range(max_iterations):
                self.rank_rows()
                if self.exchange_rows() * CONVERGENCE_RATIO <= self.graph.row_count:
                    break
        return [extract_subgraph(self.graph, self.row_side, LEFT), extract_subgraph(self.graph, self.row_side, RIGHT)]

    @cython.cfunc
    @cython.nogil
    def assign_initial_sides(self) -> None:
        """Split the rows in their current order at half of the total size. Each side gets at least one row."""
        self.left_row_count, self.size_imbalance = 0, -self.graph.total_size
        for row in range(self.graph.row_count):
            is_adjacent: bool = row == self.left_row_count and row < self.graph.row_count - 1
            if row == 0 or (is_adjacent and self.size_imbalance + self.graph.row_size[row] < 0):
                self.left_row_count += 1
                self.size_imbalance += 2 * self.graph.row_size[row]
            else:
                self.row_side[row] = RIGHT
            for edge in range(self.graph.first_edge[row], self.graph.first_edge[row + 1]):
                self.slot_degree[2 * self.graph.edge_feature[edge] + self.row_side[row]] += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def compute_slot_gain(self, slot: i64) -> i64:
        source_degree: i64 = min(max(self.slot_degree[slot] - 1, 0), GAIN_TABLE_SIZE - 1)
        destination_degree: i64 = min(self.slot_degree[slot ^ 1], GAIN_TABLE_SIZE - 1)
        return self.marginal_gains[destination_degree] - self.marginal_gains[source_degree]

    @cython.cfunc
    @cython.nogil
    def rank_rows(self) -> None:
        """Recompute `slot_gain` and `ranking` from the current sides."""
        for slot in range(2 * self.graph.feature_count):
            self.slot_gain[slot] = self.compute_slot_gain(slot)
        left_rank: i64 = 0
        right_rank: i64 = self.left_row_count
        for row in range(self.graph.row_count):
            side: i64 = self.row_side[row]
            gain: i64 = 0
            for edge in range(self.graph.first_edge[row], self.graph.first_edge[row + 1]):
                gain += self.slot_gain[2 * self.graph.edge_feature[edge] + side]
            rank: i64 = right_rank if side == RIGHT else left_rank
            self.ranking.keys[rank], self.ranking.items[rank] = -gain, row
            left_rank += side == LEFT
            right_rank += side == RIGHT
        sort_rows(self.ranking, 0, self.left_row_count)
        sort_rows(self.ranking, self.left_row_count, self.graph.row_count)

    @cython.cfunc
    @cython.nogil
    def exchange_rows(self) -> i64:
        """Move the best-ranked row off the larger side while a swap has a net gain. Return the number of moves."""
        left_end: i64 = self.left_row_count
        left_rank: i64 = 0
        right_rank: i64 = left_end
        move_count: i64 = 0
        while left_rank < left_end and right_rank < self.graph.row_count:
            if self.ranking.keys[left_rank] + self.ranking.keys[right_rank] >= 0:
                break
            if self.size_imbalance > 0:
                move_count += self.try_move_row(self.ranking.items[left_rank], self.ranking.keys[right_rank])
                left_rank += 1
            else:
                move_count += self.try_move_row(self.ranking.items[right_rank], self.ranking.keys[left_rank])
                right_rank += 1
        return move_count

    @cython.cfunc
    @cython.nogil
    def try_move_row(self, row: i64, opposite_move_cost: i64) -> bool:
        """Move `row` to the other side if its gain exceeds `opposite_move_cost`, and return whether it was moved."""
        # The gain is recomputed because, with the stale gains in `ranking`, similar rows would be swapped indefinitely.
        side: i64 = self.row_side[row]
        gain: i64 = 0
        for edge in range(self.graph.first_edge[row], self.graph.first_edge[row + 1]):
            gain += self.compute_slot_gain(2 * self.graph.edge_feature[edge] + side)
        left_row_delta: i64 = 1 if side == RIGHT else -1
        if gain <= opposite_move_cost or not 0 < self.left_row_count + left_row_delta < self.graph.row_count:
            return False
        for edge in range(self.graph.first_edge[row], self.graph.first_edge[row + 1]):
            self.slot_degree[2 * self.graph.edge_feature[edge] + side] -= 1
            self.slot_degree[2 * self.graph.edge_feature[edge] + 1 - side] += 1
        self.row_side[row] = 1 - side
        self.left_row_count += left_row_delta
        self.size_imbalance += 2 * left_row_delta * self.graph.row_size[row]
        return True


def partition_graph(
    graph: Graph, thread_pool: ThreadPool, *, max_size: int, max_nodes: int, max_iterations: int
) -> list[list[int]]:
    """Bisect `graph` recursively, and return the nodes of each partition. Similar partitions are adjacent.

    Each partition has a single node, or at most `max_size` bytes and `max_nodes` nodes.
    """

    def is_oversized(subgraph: Graph) -> bool:
        return subgraph.row_count > 1 and (subgraph.total_size > max_size or subgraph.row_count > max_nodes)

    def bisect_subgraph(index: int) -> None:
        halves[index] = Bisection(oversized_subgraphs[index]).split_graph(max_iterations)

    subgraphs = [graph]
    while oversized_subgraphs := list(filter(is_oversized, subgraphs)):
        halves: list[list[Graph]] = [[] for _ in oversized_subgraphs]
        thread_pool.run_indexed(bisect_subgraph, len(oversized_subgraphs))
        replacements = dict(zip(oversized_subgraphs, halves, strict=True))
        subgraphs = [child for parent in subgraphs for child in replacements.get(parent, [parent])]
    return [subgraph.list_nodes() for subgraph in subgraphs]
