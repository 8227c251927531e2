"""Derives the inputs of startup ordering from the sampled trace prefixes: a graph, and blocks of similar nodes."""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u64s
from probelink.columns.types import I32s, I64s, U64s, i64, u64
from probelink.order.graph import Graph, append_row
from probelink.order.traces import WORD_BITS, PrefixSample, count_bits


def build_prefix_graph(prefixes: PrefixSample, order: I32s, node_size: I64s) -> Graph:
    """Return a graph of the nodes of `order`, in which a node's features are the prefixes that contain it."""
    word_count: i64 = prefixes.words_per_bitset
    edge_count: i64 = 0
    for word_index in range(len(prefixes.bitsets)):
        edge_count += count_bits(prefixes.bitsets[word_index])
    graph: Graph = Graph(len(order), edge_count, word_count * WORD_BITS)
    edge_end: i64 = 0
    for row in range(len(order)):
        node: i64 = order[row]
        for word_index in range(word_count):
            remaining_bits: u64 = prefixes.bitsets[node * word_count + word_index]
            while remaining_bits:
                trailing_zeros: i64 = count_bits((remaining_bits - 1) & ~remaining_bits)
                graph.edge_feature[edge_end] = word_index * WORD_BITS + trailing_zeros
                edge_end += 1
                remaining_bits &= remaining_bits - 1
        append_row(graph, node, node_size[node], edge_end)
    return graph


@cython.final
@cython.cclass
class Blocks:
    """An order divided into blocks of adjacent nodes that occur in similar prefixes. A search moves whole blocks."""

    block_nodes: list[list[int]]
    block_size: I64s
    bitsets: U64s  # by block: the union of its nodes' bitsets in PrefixSample

    def __init__(self, prefixes: PrefixSample, order: I32s, node_size: I64s, max_waste: i64, max_size: i64) -> None:
        """Divide `order`, starting a new block at each node that would exceed `max_waste` or `max_size` bytes.

        A block's waste is the number of its bytes that a prefix loads but does not use, summed over the prefixes.
        """
        word_count: i64 = prefixes.words_per_bitset
        self.block_nodes = []
        self.block_size = allocate_i64s(len(order))
        self.bitsets = allocate_u64s(len(order) * word_count)
        block: i64 = -1
        waste: i64 = 0
        for index in range(len(order)):
            node: i64 = order[index]
            if index > 0:
                for word_index in range(word_count):
                    block_bits: u64 = self.bitsets[block * word_count + word_index]
                    node_bits: u64 = prefixes.bitsets[node * word_count + word_index]
                    waste += count_bits(node_bits & ~block_bits) * self.block_size[block]
                    waste += count_bits(block_bits & ~node_bits) * node_size[node]
            if index == 0 or waste > max_waste or self.block_size[block] + node_size[node] > max_size:
                block, waste = block + 1, 0
                self.block_nodes.append([])
            self.block_nodes[block].append(node)
            self.block_size[block] += node_size[node]
            for word_index in range(word_count):
                self.bitsets[block * word_count + word_index] |= prefixes.bitsets[node * word_count + word_index]
        self.block_size = self.block_size[: block + 1]
