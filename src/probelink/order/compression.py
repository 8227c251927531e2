"""Orders nodes so that similar contents are within a compressor's window of each other.

Balanced Partitioning on a sample of the n-grams divides the nodes into partitions of at most `MAX_PARTITION_SIZE`
bytes. Greedy chaining on all n-grams then orders each partition.
"""

import zlib
from itertools import groupby
lazy from collections.abc import Sequence

from probelink.columns.arrays import pack_i32s, pack_i64s
from probelink.order.chain import ChainBuilder
from probelink.order.ngrams import Contents, build_ngram_graph, group_duplicates
from probelink.order.partition import partition_graph
from probelink.order.startup import assign_addresses
lazy from probelink.columns.threads import ThreadPool
lazy from probelink.columns.types import I64s
lazy from probelink.order.graph import Graph

MAX_PARTITION_SIZE = 1 << 20
MAX_PARTITION_NODES = 4000
MAX_BISECTION_ITERATIONS = 20
NGRAM_LENGTHS_BY_STRIDE = {4: (4, 8), 1: (4,)}
MIN_SIZE_REDUCTION = 0.01  # the fraction by which an order must compress better than the input order


def build_content_graph(contents: Contents, nodes: Sequence[int], sampling_bits: int = 0) -> Graph:
    """Return the n-gram graph of `nodes`, with the n-gram lengths that suit `contents.stride`."""
    ngram_lengths = pack_i64s(NGRAM_LENGTHS_BY_STRIDE[contents.stride])
    return build_ngram_graph(contents, pack_i32s(nodes), ngram_lengths, sampling_bits)


def chain_nodes(contents: Contents, nodes: Sequence[int]) -> list[int]:
    return ChainBuilder(build_content_graph(contents, nodes)).compute_order()


def order_for_compression(contents: Contents, nodes: Sequence[int], thread_pool: ThreadPool) -> list[list[int]]:
    """Return `nodes` in compression order, as groups of nodes with identical contents."""

    def chain_partition(index: int) -> None:
        partitions[index] = chain_nodes(contents, partitions[index])

    duplicate_groups = group_duplicates(contents, pack_i32s(nodes))
    partitions = partition_graph(
        build_content_graph(contents, list(duplicate_groups), sampling_bits=1),
        thread_pool,
        max_size=MAX_PARTITION_SIZE,
        max_nodes=MAX_PARTITION_NODES,
        max_iterations=MAX_BISECTION_ITERATIONS,
    )
    thread_pool.run_indexed(chain_partition, len(partitions))
    return [duplicate_groups[node] for partition in partitions for node in partition]


def chain_within_pages(
    contents: Contents, order: list[int], node_size: I64s, start_address: int, page_size: int
) -> list[int]:
    """Reorder `order` for compression without moving any node to another page, which preserves the page fault area."""
    node_address = assign_addresses(order, node_size, start_address)

    def get_page_span(node: int) -> tuple[int, int]:
        return node_address[node] // page_size, (node_address[node] + node_size[node] - 1) // page_size

    return [node for _, nodes in groupby(order, get_page_span) for node in chain_nodes(contents, list(nodes))]


def is_more_compressible_than_input(
    contents: Contents, order: list[int], related_pairs: list[tuple[int, int]], thread_pool: ThreadPool
) -> bool:
    """Return whether `order` compresses better than the input order by at least `MIN_SIZE_REDUCTION`.

    The output encodes the distance between the nodes of each of `related_pairs`, but `contents` does not, so each
    distance adds its bit length to the estimate. If the contents have little redundancy, that cost dominates.
    """
    candidate_orders = [sorted(order), order]
    estimated_sizes = [0, 0]

    def estimate_compressed_size(index: int) -> None:
        address = assign_addresses(candidate_orders[index], contents.node_size, 0)
        distance_bits = sum((address[source] - address[target]).bit_length() for source, target in related_pairs)
        compressed_size = len(zlib.compress(contents.concatenate_nodes(candidate_orders[index])))
        estimated_sizes[index] = compressed_size + distance_bits // 8

    thread_pool.run_indexed(estimate_compressed_size, len(candidate_orders))
    input_size, reordered_size = estimated_sizes
    return reordered_size < input_size * (1 - MIN_SIZE_REDUCTION)
