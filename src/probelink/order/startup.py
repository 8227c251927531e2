"""Orders the traced functions to minimize the page fault area, so that page faults are fewer and occur later."""

lazy from collections.abc import Iterable

from probelink.columns.arrays import allocate_i64s, pack_i32s
from probelink.order.blocks import Blocks, build_prefix_graph
from probelink.order.page_search import PageSearch
from probelink.order.partition import partition_graph
from probelink.order.run_search import RunSearch
from probelink.order.traces import WORD_BITS, PrefixSample, Traces
lazy from probelink.columns.threads import ThreadPool
lazy from probelink.columns.types import I64s

PREFIXES_PER_TRACE = 5
MIN_PREFIX_COUNT = 256
MAX_PREFIX_COUNT = 1024
MAX_BISECTION_ITERATIONS = 10
PARTITIONS_PER_PAGE = 8
BLOCKS_PER_PAGE = 4
# A pass of the run search is (a block's maximum waste in bytes per prefix, the number of moves per block).
GLOBAL_PASSES = ((50, 12),)
SLICE_PASSES = ((10, 8), (1, 3))  # finer passes, which search slices of the order in parallel
PAGES_PER_SLICE = 64
PAGE_SEARCH_MOVES_PER_NODE = 10


def assign_addresses(order: Iterable[int], node_size: I64s, start_address: int) -> I64s:
    """Return the address of each node when the nodes of `order` are laid out contiguously from `start_address`."""
    node_address = allocate_i64s(len(node_size))
    address = start_address
    for node in order:
        node_address[node] = address
        address += node_size[node]
    return node_address


def order_for_startup(
    traces: Traces, node_size: I64s, page_size: int, start_address: int | None, thread_pool: ThreadPool
) -> list[int]:
    """Return the nodes that `traces` call, in startup order.

    `node_size` includes alignment padding. `start_address` is the address of the first node, or None if it is unknown.
    """
    first_call_step = traces.find_first_call_steps().__getitem__
    first_call_order = sorted(filter(first_call_step, range(len(node_size))), key=first_call_step)
    if len(first_call_order) < 2:
        return first_call_order
    prefix_count = min(max(PREFIXES_PER_TRACE * len(traces.steps), MIN_PREFIX_COUNT), MAX_PREFIX_COUNT)
    prefixes = PrefixSample(traces, prefix_count)
    partitions = partition_graph(
        build_prefix_graph(prefixes, pack_i32s(first_call_order), node_size),
        thread_pool,
        max_size=page_size // PARTITIONS_PER_PAGE,
        max_nodes=len(node_size),
        max_iterations=MAX_BISECTION_ITERATIONS,
    )
    order = [node for partition in partitions for node in partition]
    order = optimize_runs(prefixes, order, node_size, page_size, thread_pool)
    if start_address is not None:
        page_search = PageSearch(prefixes, pack_i32s(order), node_size, start_address, page_size)
        order = page_search.optimize_order(PAGE_SEARCH_MOVES_PER_NODE * len(order))

    def compute_exact_area(candidate_order: list[int]) -> int:
        node_address = assign_addresses(candidate_order, node_size, (start_address or 0) % page_size)
        return traces.compute_area(node_address, node_size, page_size)

    # The searches optimize only a sample of the prefixes, so their result can be worse than the first-call order.
    return min(first_call_order, order, key=compute_exact_area)


def optimize_runs(
    prefixes: PrefixSample, order: list[int], node_size: I64s, page_size: int, thread_pool: ThreadPool
) -> list[int]:
    """Return `order` improved by the run search, with blocks that are smaller in each pass."""
    # A search distance below the page size also benefits smaller pages, and traces that are not in the profile.
    search_page_size = page_size * 3 // 4

    def run_passes(nodes: list[int], passes: Iterable[tuple[int, int]]) -> list[int]:
        for waste_per_prefix, moves_per_block in passes:
            max_waste = waste_per_prefix * prefixes.words_per_bitset * WORD_BITS
            blocks = Blocks(prefixes, pack_i32s(nodes), node_size, max_waste, page_size // BLOCKS_PER_PAGE)
            search = RunSearch(blocks.bitsets, prefixes.words_per_bitset, blocks.block_size, search_page_size)
            block_order = search.optimize_order(moves_per_block * len(blocks.block_nodes))
            nodes = [node for block in block_order for node in blocks.block_nodes[block]]
        return nodes

    def optimize_slice(index: int) -> None:
        slices[index] = run_passes(slices[index], SLICE_PASSES)

    order = run_passes(order, GLOBAL_PASSES)
    total_size = sum(map(node_size.__getitem__, order))
    slice_count = min(len(order), 1 + total_size // (PAGES_PER_SLICE * page_size))
    boundaries = [len(order) * index // slice_count for index in range(slice_count + 1)]
    slices = [order[boundaries[index] : boundaries[index + 1]] for index in range(slice_count)]
    thread_pool.run_indexed(optimize_slice, slice_count)
    return [node for nodes in slices for node in nodes]
