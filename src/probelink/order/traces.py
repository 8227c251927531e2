"""Traces whose function names are resolved to nodes, and the page fault cost of a layout.

A *step* is one function reference in a trace. The *area* of a layout is the area under its page fault curves: the
number of distinct pages touched so far, summed over every step of every trace.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u64s, pack_i32s, pack_i64s
from probelink.columns.types import MASK64, I32s, I64s, U64s, i64, u64
lazy from probelink.formats.profdata import Profile

WORD_BITS = 64
INVERSE_GOLDEN_RATIO = 0.618  # its multiples are evenly distributed modulo 1


@cython.final
@cython.cclass
class Traces:
    """The traces of a profile, with the nodes that match each name. A step with no node still counts in the area."""

    weights: list[int]
    steps: list[I32s]  # by trace: the name index of each step
    # The nodes of a name are `match_node[first_match[name_index] : first_match[name_index + 1]]`.
    first_match: I32s
    match_node: I32s
    node_count: i64

    def __init__(self, profile: Profile, nodes_by_name: list[list[int]], node_count: int) -> None:
        self.weights = profile.weights
        self.steps = [memoryview(trace) for trace in profile.traces]
        self.match_node = pack_i32s([node for nodes in nodes_by_name for node in nodes])
        self.first_match = allocate_i32s(len(nodes_by_name) + 1)
        for name_index, nodes in enumerate(nodes_by_name):
            self.first_match[name_index + 1] = self.first_match[name_index] + len(nodes)
        self.node_count = node_count

    def find_first_call_steps(self) -> I32s:
        """Return, for each node, the earliest 1-based step at which any trace calls it, or 0 if no trace does."""
        first_call_step: I32s = allocate_i32s(self.node_count)
        steps: I32s
        for steps in self.steps:
            for step in range(len(steps)):
                for match in range(self.first_match[steps[step]], self.first_match[steps[step] + 1]):
                    node = self.match_node[match]
                    if not 0 < first_call_step[node] <= step:
                        first_call_step[node] = step + 1
        return first_call_step

    def mark_prefixes(
        self, trace_index: int, prefix_lengths: I64s, first_bit: i64, bitsets: U64s, words_per_bitset: i64
    ) -> None:
        """Set bit `first_bit + k` in the bitset of each node in the first `prefix_lengths[k]` steps of a trace."""
        steps: I32s = self.steps[trace_index]
        lowest_bit: u64 = 1
        for prefix in range(len(prefix_lengths)):
            word_index: i64 = (first_bit + prefix) // WORD_BITS
            mask: u64 = lowest_bit << (first_bit + prefix) % WORD_BITS
            for step in range(prefix_lengths[prefix]):
                for match in range(self.first_match[steps[step]], self.first_match[steps[step] + 1]):
                    bitsets[self.match_node[match] * words_per_bitset + word_index] |= mask

    def compute_fault_curves(self, node_address: I64s, node_size: I64s, page_size: i64) -> list[I64s]:
        """Return, for each trace, the number of distinct pages that it has touched after each step.

        The memory use is proportional to the highest address, so `node_address` should start near zero.
        """
        end_address: i64 = max(memoryview(node_address), default=0) + max(memoryview(node_size), default=0)
        # By page: the 1-based index of the last trace that touched it.
        last_trace: I32s = allocate_i32s(end_address // page_size + 1)
        curves = []
        for trace_index in range(len(self.steps)):
            steps: I32s = self.steps[trace_index]
            curve: I64s = allocate_i64s(len(steps))
            fault_count: i64 = 0
            for step in range(len(steps)):
                for match in range(self.first_match[steps[step]], self.first_match[steps[step] + 1]):
                    node = self.match_node[match]
                    last_address: i64 = node_address[node] + max(node_size[node], 1) - 1
                    for page in range(node_address[node] // page_size, last_address // page_size + 1):
                        fault_count += last_trace[page] != trace_index + 1
                        last_trace[page] = trace_index + 1
                curve[step] = fault_count
            curves.append(memoryview(curve))
        return curves

    def compute_area(self, node_address: I64s, node_size: I64s, page_size: int) -> int:
        """Return the weighted sum of the areas under the traces' page fault curves."""
        return self.sum_areas(self.compute_fault_curves(node_address, node_size, page_size))

    def sum_areas(self, curves: list[I64s]) -> int:
        """Return the weighted sum of the areas under `curves`, which has a page fault curve for each trace."""
        return sum([weight * sum_items(curve) for weight, curve in zip(self.weights, curves, strict=True)])


@cython.final
@cython.cclass
class PrefixSample:
    """A weighted sample of trace prefixes. The sum of the pages that they touch is proportional to the estimated area.

    `bitsets` contains `words_per_bitset` words for each node, with a bit set for each prefix that contains the node.
    """

    bitsets: U64s
    words_per_bitset: i64

    def __init__(self, traces: Traces, target_count: int) -> None:
        """Sample approximately `target_count` prefixes, including at least one from each trace."""
        weighted_lengths = [weight * len(steps) for weight, steps in zip(traces.weights, traces.steps, strict=True)]
        total_length = sum(weighted_lengths) or 1
        prefix_counts = [max(1, target_count * length // total_length) for length in weighted_lengths]
        self.words_per_bitset = (sum(prefix_counts) + WORD_BITS - 1) // WORD_BITS
        self.bitsets = allocate_u64s(traces.node_count * self.words_per_bitset)
        first_bit = 0
        for trace_index, prefix_count in enumerate(prefix_counts):
            prefix_lengths = compute_prefix_lengths(len(traces.steps[trace_index]), prefix_count, trace_index)
            traces.mark_prefixes(trace_index, pack_i64s(prefix_lengths), first_bit, self.bitsets, self.words_per_bitset)
            first_bit += prefix_count


def sum_items(column: I64s) -> i64:
    total: i64 = 0
    for index in range(len(column)):
        total += column[index]
    return total


def compute_prefix_lengths(trace_length: int, prefix_count: int, trace_index: int) -> list[int]:
    """Return `prefix_count` evenly spaced, ascending lengths, of which the last is `trace_length`.

    The phase depends on `trace_index`, so that traces with a common beginning sample it at different lengths.
    """
    phase = (trace_index + 1) * INVERSE_GOLDEN_RATIO % 1
    return [int(trace_length * (prefix + phase) / prefix_count) for prefix in range(prefix_count - 1)] + [trace_length]


@cython.cfunc
@cython.inline
@cython.nogil
def count_bits(bits: u64) -> i64:
    """Return the population count of `bits`."""
    bits -= bits >> 1 & 0x5555_5555_5555_5555
    bits = (bits & 0x3333_3333_3333_3333) + (bits >> 2 & 0x3333_3333_3333_3333)
    bits = (bits + (bits >> 4)) & 0x0F0F_0F0F_0F0F_0F0F
    return (bits * 0x0101_0101_0101_0101 & MASK64) >> 56
