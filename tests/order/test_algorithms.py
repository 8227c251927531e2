import random
import zlib
from array import array
from itertools import accumulate

import pytest

from probelink.columns.threads import ThreadPool
from probelink.formats.profdata import Profile
from probelink.order.compression import (
    build_content_graph,
    chain_within_pages,
    is_more_compressible_than_input,
    order_for_compression,
)
from probelink.order.ngrams import PADDING, Contents
from probelink.order.partition import partition_graph
from probelink.order.startup import assign_addresses, order_for_startup
from probelink.order.traces import Traces

PAGE_SIZE = 4096
HEADER_SIZE = 4
BODY_SIZE = 600


def build_traces(weighted_traces, node_count):
    """Return `Traces` for (weight, nodes) pairs. Each node serves as its own name."""
    profile = Profile(weighted_traces)
    return Traces(profile, [[node] for node in profile.names], node_count)


def generate_random_traces(seed):
    """Return random node sizes, and random (weight, nodes) pairs."""
    rng = random.Random(seed)
    node_size = array("q", rng.choices([0, 4, 60, 200, 900, 3 * PAGE_SIZE], [5, 5, 9, 9, 3, 1], k=rng.randint(1, 200)))
    nodes = range(len(node_size))
    return node_size, [(rng.randint(0, 9), rng.choices(nodes, k=rng.randint(0, 90))) for _ in range(rng.randint(1, 8))]


def build_contents(node_bytes, stride=4):
    sizes = array("q", map(len, node_bytes))
    return Contents(b"".join(node_bytes) + bytes(PADDING), array("q", accumulate(sizes, initial=0)), sizes, stride)


def generate_clusters(cluster_count, nodes_per_cluster):
    """Return the bytes of interleaved clusters of nodes. The nodes of a cluster differ only in their header."""
    rng = random.Random(1)
    bodies = [rng.randbytes(BODY_SIZE) for _ in range(cluster_count)]
    return [rng.randbytes(HEADER_SIZE) + body for _ in range(nodes_per_cluster) for body in bodies]


@pytest.mark.parametrize("seed", range(40))
def test_startup_order_is_a_deterministic_permutation_and_its_area_matches_the_definition(seed):
    node_size, weighted_traces = generate_random_traces(seed)
    traces = build_traces(weighted_traces, len(node_size))
    order = order_for_startup(traces, node_size, PAGE_SIZE, 100, ThreadPool(1))
    assert order == order_for_startup(traces, node_size, PAGE_SIZE, 100, ThreadPool(5))
    assert sorted(order) == sorted({node for _, trace in weighted_traces for node in trace})
    node_address = assign_addresses(order, node_size, 100)
    node_pages = [
        range(address // PAGE_SIZE, (address + max(size, 1) - 1) // PAGE_SIZE + 1)
        for address, size in zip(node_address, node_size, strict=True)
    ]
    assert traces.compute_area(node_address, node_size, PAGE_SIZE) == sum(
        weight * len({page for node in trace[: step + 1] for page in node_pages[node]})
        for weight, trace in weighted_traces
        for step in range(len(trace))
    )


@pytest.mark.parametrize("dominant_index", [0, 1])
def test_startup_order_favors_the_trace_with_the_higher_weight(dominant_index):
    """The traces traverse an 8x8 matrix in row-major and column-major order. A page holds one row or one column."""
    traversals = [list(range(64)), sorted(range(64), key=lambda node: node % 8)]
    node_size = array("q", [PAGE_SIZE // 8] * 64)
    weighted_traces = [(100 if index == dominant_index else 1, nodes) for index, nodes in enumerate(traversals)]
    order = order_for_startup(build_traces(weighted_traces, 64), node_size, PAGE_SIZE, 0, ThreadPool())
    node_address = assign_addresses(order, node_size, 0)
    areas = [build_traces([(1, nodes)], 64).compute_area(node_address, node_size, PAGE_SIZE) for nodes in traversals]
    optimal_area = 8 * sum(range(1, 9))
    assert areas[dominant_index] <= 1.1 * optimal_area < areas[1 - dominant_index]


def test_partitioning_separates_clusters():
    node_bytes = generate_clusters(4, 50)
    random.Random(2).shuffle(node_bytes)
    graph = build_content_graph(build_contents(node_bytes), range(200))
    max_size = 55 * (HEADER_SIZE + BODY_SIZE)
    partitions = partition_graph(graph, ThreadPool(), max_size=max_size, max_nodes=200, max_iterations=20)
    assert [len({node_bytes[node][HEADER_SIZE:] for node in partition}) for partition in partitions] == [1, 1, 1, 1]


@pytest.mark.parametrize("stride", [1, 4])
def test_compression_order_groups_similar_nodes_for_any_thread_count(stride):
    node_bytes = [*generate_clusters(500, 8), b"", b"ab", b"ab"]
    contents = build_contents(node_bytes, stride)
    groups = order_for_compression(contents, range(len(node_bytes)), ThreadPool(1))
    assert groups == order_for_compression(contents, range(len(node_bytes)), ThreadPool(3))
    order = [node for group in groups for node in group]
    assert sorted(order) == list(range(len(node_bytes)))
    assert [group for group in groups if len(group) > 1] == [[4001, 4002]]
    assert len(zlib.compress(contents.concatenate_nodes(order))) < 1.25 * 500 * BODY_SIZE
    assert is_more_compressible_than_input(contents, order, [], ThreadPool())


def test_input_order_is_preferred_for_incompressible_contents():
    contents = build_contents(generate_clusters(100, 1))
    assert not is_more_compressible_than_input(contents, list(range(100))[::-1], [], ThreadPool())


def test_chaining_within_pages_preserves_the_page_of_each_node():
    contents = build_contents(generate_clusters(2, 50))

    def list_node_pages(order):
        return [address // PAGE_SIZE for address in assign_addresses(order, contents.node_size, 40)]

    chained_order = chain_within_pages(contents, list(range(100)), contents.node_size, 40, PAGE_SIZE)
    assert list_node_pages(chained_order) == list_node_pages(range(100))
    assert [node % 2 for node in chained_order[:6]] == [0, 0, 0, 1, 1, 1]
