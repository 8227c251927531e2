"""Greedy chaining: repeatedly append the node that best matches the contents of a compressor's sliding window."""

from math import isqrt

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.types import I32s, I64s, i64
from probelink.order.graph import Graph

# zlib's window size. A compressor with a larger window also encodes a nearer match in fewer bits.
COMPRESSOR_WINDOW_SIZE = 32 * 1024
# The fixed-point representations of 1.0.
UNIT_WEIGHT = 1 << 12
UNIT_SCALE = 1 << 26


@cython.final
@cython.cclass
class SlidingWindow:
    """The last rows of the chain that fit in `capacity` bytes. The last row is always included."""

    capacity: i64
    start_index: i64  # the index of its first row in the order
    size: i64  # the total size of its rows
    feature_degree: I32s  # by feature: the number of rows in the window that have it

    def __init__(self, capacity: int, feature_count: int) -> None:
        self.capacity, self.start_index, self.size = capacity, 0, 0
        self.feature_degree = allocate_i32s(feature_count)


@cython.final
@cython.cclass
class ChainBuilder:
    """Chains the rows of a graph. The time is quadratic in the row count, so a large graph is partitioned first."""

    graph: Graph
    # An inverted index: a feature's rows are `posting_row[first_posting[feature] : first_posting[feature + 1]]`.
    first_posting: I64s
    posting_row: I32s
    feature_weight: I32s  # 1 / sqrt(degree), since the order matters more for a rare feature
    row_score: I64s  # the weight of the row's features that are in a window, summed over both windows
    row_scale: I64s  # normalizes the score, so that a large row is not selected for its size alone
    order: I32s  # the chained rows, followed by the remaining rows in input order
    # Similar adjacent nodes also make the tables that describe them more compressible.
    last_row_window: SlidingWindow
    compressor_window: SlidingWindow

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.first_posting = allocate_i64s(graph.feature_count + 2)
        self.posting_row = allocate_i32s(graph.first_edge[graph.row_count])
        self.feature_weight = allocate_i32s(graph.feature_count)
        self.row_score = allocate_i64s(graph.row_count)
        self.row_scale = allocate_i64s(graph.row_count)
        self.order = allocate_i32s(graph.row_count)
        self.last_row_window = SlidingWindow(0, graph.feature_count)
        self.compressor_window = SlidingWindow(COMPRESSOR_WINDOW_SIZE, graph.feature_count)
        weight_by_degree: I32s = allocate_i32s(graph.row_count + 1)
        for degree in range(1, graph.row_count + 1):
            weight_by_degree[degree] = isqrt(UNIT_WEIGHT * UNIT_WEIGHT // degree)
        row_weight: I64s = allocate_i64s(graph.row_count)
        with cython.nogil:
            self.build_inverted_index(weight_by_degree, row_weight)
        for row in range(graph.row_count):
            self.order[row] = row
            self.row_scale[row] = UNIT_SCALE // isqrt(row_weight[row] + UNIT_WEIGHT)

    @cython.cfunc
    @cython.nogil
    def build_inverted_index(self, weight_by_degree: I32s, row_weight: I64s) -> None:
        """Fill the inverted index and `feature_weight`, and store each row's total feature weight in `row_weight`."""
        # A counting sort. The counts are offset by 2, so that `first_posting[feature + 1]` is the insertion cursor.
        for edge in range(len(self.posting_row)):
            self.first_posting[self.graph.edge_feature[edge] + 2] += 1
        for feature in range(self.graph.feature_count):
            self.feature_weight[feature] = weight_by_degree[self.first_posting[feature + 2]]
            self.first_posting[feature + 2] += self.first_posting[feature + 1]
        for row in range(self.graph.row_count):
            for edge in range(self.graph.first_edge[row], self.graph.first_edge[row + 1]):
                feature = self.graph.edge_feature[edge]
                self.posting_row[self.first_posting[feature + 1]] = row
                self.first_posting[feature + 1] += 1
                row_weight[row] += self.feature_weight[feature]

    def compute_order(self) -> list[int]:
        with cython.nogil:
            for index in range(self.graph.row_count):
                self.select_next_row(index)
                self.advance_window(self.last_row_window, index)
                self.advance_window(self.compressor_window, index)
        return [self.graph.row_node[row] for row in memoryview(self.order)]

    @cython.cfunc
    @cython.nogil
    def select_next_row(self, next_index: i64) -> None:
        """Move the remaining row with the highest scaled score to `order[next_index]`. Ties select the first row."""
        best_index: i64 = next_index
        best_score: i64 = 0
        for index in range(next_index, self.graph.row_count):
            score: i64 = self.row_score[self.order[index]] * self.row_scale[self.order[index]]
            if score > best_score:
                best_index, best_score = index, score
        best_row: i64 = self.order[best_index]
        for index in range(best_index, next_index, -1):
            self.order[index] = self.order[index - 1]
        self.order[next_index] = best_row

    @cython.cfunc
    @cython.nogil
    def advance_window(self, window: SlidingWindow, index: i64) -> None:
        """Add the row `order[index]` to `window`, and evict the oldest rows that no longer fit."""
        self.update_window(window, self.order[index], 1)
        while window.start_index < index and window.size > window.capacity:
            self.update_window(window, self.order[window.start_index], -1)
            window.start_index += 1

    @cython.cfunc
    @cython.nogil
    def update_window(self, window: SlidingWindow, row: i64, sign: i64) -> None:
        """Add `row` to `window` if `sign` is 1, or remove it if `sign` is -1, and update `row_score`."""
        window.size += sign * self.graph.row_size[row]
        # Scores change only when a feature enters the window (degree 1) or leaves it (degree 0).
        transition_degree: i64 = 1 if sign > 0 else 0
        for edge in range(self.graph.first_edge[row], self.graph.first_edge[row + 1]):
            feature: i64 = self.graph.edge_feature[edge]
            window.feature_degree[feature] += sign
            if window.feature_degree[feature] == transition_degree:
                score_delta: i64 = sign * self.feature_weight[feature]
                for posting in range(self.first_posting[feature], self.first_posting[feature + 1]):
                    self.row_score[self.posting_row[posting]] += score_delta
