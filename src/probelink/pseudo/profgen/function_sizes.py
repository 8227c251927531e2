"""Measures the code size of each out-of-line and inlined copy of a function, for the pre-inliner.

An instruction is attributed to the inline tree node of the last probe at or before it, so DWARF is not required.
"""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.types import I64s, i64
from probelink.formats.sample_profile.function_profile import Frame
from probelink.isa.instructions import FIRST_INSTRUCTION, InstructionTable
from probelink.pseudo.profgen.context_trie import ContextNode
from probelink.pseudo.profgen.probe_map import NO_PROBE, ProbeMap, find_call_probe

NO_NODE = -1

type InlineKey = tuple[str | Frame, ...]  # a function name, followed by its inline stack, innermost first


@cython.cfunc
def compute_node_sizes(probe_map: ProbeMap, instructions: InstructionTable) -> I64s:
    """Return the code size in bytes of each inline tree node."""
    sizes: I64s = allocate_i64s(probe_map.table.node_count)
    node: i64 = NO_NODE
    pending_size: i64 = 0  # accumulates the prologue, which precedes the first probe
    for instruction in range(FIRST_INSTRUCTION, instructions.end_index):
        if instructions.function_index[instruction] != instructions.function_index[instruction - 1]:
            node, pending_size = NO_NODE, 0
        end_index: i64 = probe_map.first_sorted_index[instruction + 1]
        if probe_map.first_sorted_index[instruction] < end_index:
            call_probe: i64 = find_call_probe(probe_map, instruction)
            node = probe_map.table.node[
                probe_map.sorted_probes[end_index - 1] if call_probe == NO_PROBE else call_probe
            ]
        pending_size += instructions.offset[instruction + 1] - instructions.offset[instruction]
        if node != NO_NODE:
            sizes[node] += pending_size
            pending_size = 0
    return sizes


class FunctionSizes:
    def __init__(self, probe_map: ProbeMap) -> None:
        self.sizes: dict[InlineKey, int] = {}
        self.key_prefixes: set[InlineKey] = set()  # the proper prefixes of the keys of `sizes`
        self.max_sizes: dict[str, int] = {}  # by function name
        node_sizes = compute_node_sizes(probe_map, probe_map.binary.instructions)
        for node, name in enumerate(probe_map.function_names):
            if name is not None:
                key: InlineKey = (name, *reversed(probe_map.get_inline_stack(node)))
                self.sizes[key] = size = self.sizes.get(key, 0) + node_sizes[node]
                self.key_prefixes.update([key[:length] for length in range(1, len(key))])
                self.max_sizes[name] = max(size, self.max_sizes.get(name, 0))

    def get_size(self, context: ContextNode) -> int:
        """Return the size of the copy whose inline stack matches the most callers of `context`, or else the largest."""
        key: InlineKey = (context.name,)
        size = self.sizes.get(key, self.max_sizes[context.name])
        for frame in context.iterate_callers():
            if key not in self.key_prefixes:
                break
            key = (*key, frame)
            size = self.sizes.get(key, size)
        return size
