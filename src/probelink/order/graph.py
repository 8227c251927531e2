"""The bipartite graph of nodes and features that Balanced Partitioning bisects.

Nodes that share features are similar. LLVM calls a feature a "utility node".
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.types import I32s, I64s, U8s, i64


@cython.final
@cython.cclass
class Graph:
    """An adjacency matrix in compressed sparse row form, with one row per node.

    The distinct features of a row are `edge_feature[first_edge[row] : first_edge[row + 1]]`.
    """

    row_node: I32s
    row_size: I64s  # in bytes, at least 1
    first_edge: I64s
    edge_feature: I32s
    row_count: i64
    feature_count: i64
    total_size: i64

    def __init__(self, row_capacity: int, edge_capacity: int, feature_count: int) -> None:
        self.row_node = allocate_i32s(row_capacity)
        self.row_size = allocate_i64s(row_capacity)
        self.first_edge = allocate_i64s(row_capacity + 1)
        self.edge_feature = allocate_i32s(edge_capacity)
        self.feature_count = feature_count
        self.row_count = self.total_size = 0

    def list_nodes(self) -> list[int]:
        return memoryview(self.row_node)[: self.row_count].tolist()


@cython.cfunc
@cython.inline
@cython.nogil
def append_row(graph: Graph, node: i64, size: i64, edge_end: i64) -> None:
    """Append a row for `node`, whose features the caller has written to `edge_feature` up to index `edge_end`."""
    graph.row_node[graph.row_count] = node
    graph.row_size[graph.row_count] = max(size, 1)
    graph.total_size += max(size, 1)
    graph.row_count += 1
    graph.first_edge[graph.row_count] = edge_end


def extract_subgraph(graph: Graph, row_side: U8s, side: i64) -> Graph:
    """Return the subgraph of the rows whose `row_side` is `side`, with its features renumbered.

    A feature of only one of these rows, or of all of them, cannot affect their order and is dropped.
    """
    # This array can have 2**24 entries, so each feature's degree is replaced in place by its new index plus 1, or by 0
    # if the feature is dropped. The loops are branchless because their conditions are unpredictable.
    feature_map: I32s = allocate_i32s(graph.feature_count)
    row_count: i64 = 0
    edge_count: i64 = 0
    feature_count: i64 = 0
    with cython.nogil:
        for row in range(graph.row_count):
            if row_side[row] == side:
                row_count += 1
                for edge in range(graph.first_edge[row], graph.first_edge[row + 1]):
                    feature_map[graph.edge_feature[edge]] += 1
        for feature in range(graph.feature_count):
            degree: i64 = feature_map[feature]
            is_retained: i64 = (degree > 1) & (degree < row_count)
            edge_count += degree * is_retained
            feature_count += is_retained
            feature_map[feature] = feature_count * is_retained
    # A dropped edge is written and then overwritten, which needs one extra entry.
    subgraph: Graph = Graph(row_count, edge_count + 1, feature_count)
    edge_end: i64 = 0
    with cython.nogil:
        for row in range(graph.row_count):
            if row_side[row] == side:
                for edge in range(graph.first_edge[row], graph.first_edge[row + 1]):
                    subgraph.edge_feature[edge_end] = feature_map[graph.edge_feature[edge]] - 1
                    edge_end += subgraph.edge_feature[edge_end] >= 0
                append_row(subgraph, graph.row_node[row], graph.row_size[row], edge_end)
    return subgraph
