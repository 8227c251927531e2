"""Derives features from the contents of nodes: hashes of the n-grams that a compressor could match."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.sorting import SortBuffer, sort_rows
from probelink.columns.strings import HASH_MULTIPLIER, hash_bytes
from probelink.columns.types import MASK64, Bytes, I32s, I64s, i64, u64
from probelink.columns.unaligned import load_bits64, to_signed64
from probelink.order.graph import Graph, append_row, extract_subgraph

PADDING = 8  # the number of bytes that must follow the last node, because n-grams are read with 64-bit loads
MAX_FEATURE_BITS = 24


@cython.final
@cython.cclass
class Contents:
    """The approximate output bytes of each node, before addresses are assigned."""

    data: Bytes  # the bytes of all nodes, followed by `PADDING` bytes
    node_offset: I64s
    node_size: I64s
    stride: i64  # the alignment of n-grams: 4 for fixed-width instructions, otherwise 1

    def __init__(self, data: Bytes, node_offset: I64s, node_size: I64s, stride: int) -> None:
        self.data, self.node_offset, self.node_size, self.stride = data, node_offset, node_size, stride

    def concatenate_nodes(self, order: list[int]) -> bytes:
        view = memoryview(self.data)
        return b"".join(
            [view[self.node_offset[node] : self.node_offset[node] + self.node_size[node]] for node in order]
        )


def group_duplicates(contents: Contents, nodes: I32s) -> dict[int, list[int]]:
    """Group `nodes` by content hash, preserving their order. The key of each group is its first node."""
    hash_order: SortBuffer = SortBuffer(len(nodes))
    representative: I32s = allocate_i32s(len(nodes))  # by index in `nodes`: the first node with the same hash
    with cython.nogil:
        for index in range(len(nodes)):
            node: i64 = nodes[index]
            digest: u64 = hash_bytes(contents.data, contents.node_offset[node], contents.node_size[node])
            hash_order.keys[index], hash_order.items[index] = to_signed64(digest), index
        sort_rows(hash_order, 0, len(nodes))
        for rank in range(len(nodes)):
            if rank > 0 and hash_order.keys[rank] == hash_order.keys[rank - 1]:
                representative[hash_order.items[rank]] = representative[hash_order.items[rank - 1]]
            else:
                representative[hash_order.items[rank]] = nodes[hash_order.items[rank]]
    groups: dict[int, list[int]] = {}
    for index in range(len(nodes)):
        groups.setdefault(representative[index], []).append(nodes[index])
    return groups


def build_ngram_graph(contents: Contents, nodes: I32s, ngram_lengths: I64s, sampling_bits: i64) -> Graph:
    """Return a graph of `nodes` whose features are the hashes of their n-grams of each of `ngram_lengths`.

    One in `2 ** sampling_bits` n-grams is sampled. Sampling is by hash, so it selects the same n-grams in every node.
    """
    edge_capacity: i64 = 0
    for row in range(len(nodes)):
        edge_capacity += (contents.node_size[nodes[row]] // contents.stride + 1) * len(ngram_lengths)
    feature_bits: i64 = min(int(edge_capacity >> sampling_bits).bit_length() + 1, MAX_FEATURE_BITS)
    graph: Graph = Graph(len(nodes), edge_capacity, 1 << feature_bits)
    last_row: I32s = allocate_i32s(1 << feature_bits)  # by feature: the 1-based index of the last row that has it
    edge_count: i64 = 0
    with cython.nogil:
        for row in range(len(nodes)):
            for length_index in range(len(ngram_lengths)):
                length: i64 = ngram_lengths[length_index]
                edge_end: i64 = write_ngrams(
                    graph, edge_count, contents, nodes[row], length, sampling_bits, feature_bits
                )
                # Remove the row's duplicate features in place, without a branch.
                for edge in range(edge_count, edge_end):
                    feature: i64 = graph.edge_feature[edge]
                    graph.edge_feature[edge_count] = feature
                    edge_count += last_row[feature] != row + 1
                    last_row[feature] = row + 1
            append_row(graph, nodes[row], contents.node_size[nodes[row]], edge_count)
    del last_row
    # Extracting all rows removes the features that cannot affect the order.
    return extract_subgraph(graph, allocate_u8s(len(nodes)), 0)


@cython.cfunc
@cython.inline
@cython.nogil
def write_ngrams(
    graph: Graph, edge: i64, contents: Contents, node: i64, length: i64, sampling_bits: i64, feature_bits: i64
) -> i64:
    """Write the sampled n-gram hashes of `node` to `graph.edge_feature` from index `edge`, and return the end index."""
    offset: i64 = contents.node_offset[node]
    last_offset: i64 = offset + contents.node_size[node] - length
    unused_bits: i64 = 64 - 8 * length
    while offset <= last_offset:
        ngram: u64 = load_bits64(contents.data, offset) << unused_bits & MASK64
        digest: u64 = ((ngram >> unused_bits) + length) * HASH_MULTIPLIER & MASK64
        feature: i64 = ((digest ^ digest >> 32) * HASH_MULTIPLIER & MASK64) >> 64 - feature_bits - sampling_bits
        graph.edge_feature[edge] = feature
        edge += feature >> feature_bits == 0  # the n-gram is sampled if the top `sampling_bits` bits are zero
        offset += contents.stride
    return edge
