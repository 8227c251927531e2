"""Builds context-sensitive profiles: one for each sequence of calls, inlined or not, that led to a sampled function.

A calling context is translated in four steps:

1. A *stack* is a node of `SampleCounts.contexts`, whose labels are call instructions.
2. A *path* is a node of `frame_paths`, whose labels are frames. It includes inlined calls and inferred tail calls.
3. A *compressed path* is a node of `compressed_paths`, with recursion compressed and the depth limited.
4. A ContextNode contains the profile.
"""

import cython

from probelink.columns.types import i64
from probelink.formats.pseudo_probes import BLOCK, ENTRY_PROBE_INDEX, NO_PARENT, TYPE_MASK
from probelink.formats.sample_profile.function_profile import WAS_INLINED, Frame, FunctionProfile
from probelink.isa.instructions import FIRST_INSTRUCTION, InstructionTable, find_branch_target
from probelink.pseudo.profgen.context_trie import ContextNode, get_or_create_child
from probelink.pseudo.profgen.counts import SampleCounts
from probelink.pseudo.profgen.missing_frames import MissingFrameInferrer
from probelink.pseudo.profgen.options import Options
from probelink.pseudo.profgen.probe_map import NO_PROBE, UNKNOWN_CALL_SITE, ProbeMap, find_call_probe, get_call_site
from probelink.pseudo.profgen.recursion import RecursionCompressor, compress_path
from probelink.pseudo.profgen.tables import (
    ROOT,
    GrowingPairTable,
    PairCounter,
    Trie,
    add_count,
    get_context,
    get_key,
    get_label,
    get_parent,
    intern_child,
    intern_key,
    pack_indexes,
    unpack_high,
    unpack_low,
)


@cython.final
@cython.cclass
class ContextTrieBuilder:
    probe_map: ProbeMap
    counts: SampleCounts
    instructions: InstructionTable
    compressor: RecursionCompressor
    root: ContextNode

    frame_inferrer: MissingFrameInferrer | None
    call_edges: GrowingPairTable  # (call instruction, function of the next frame)
    tail_calls: list[tuple[int, ...]]  # by call edge: the inferred tail call instructions

    frames: list[Frame]
    frame_indexes: dict[Frame, int]
    inline_stacks: dict[int, list[int]]  # frame indexes, by inline tree node
    zero_counts: dict[int, dict[int, int]]  # by inline tree node

    frame_paths: Trie
    paths_by_stack: list[int]  # without the tail calls that follow the last call of the stack
    compressed_paths: Trie
    callers: list[tuple[ContextNode, int]]  # by compressed path: the context and the call site of its last frame

    def __init__(self, probe_map: ProbeMap, counts: SampleCounts, options: Options) -> None:
        self.probe_map, self.counts, self.instructions = probe_map, counts, counts.instructions
        self.compressor = RecursionCompressor(options.compress_recursion, options.csprof_max_context_depth)
        self.root = ContextNode()
        self.frame_inferrer = MissingFrameInferrer(probe_map.binary, counts) if options.infer_missing_frames else None
        self.call_edges, self.tail_calls = GrowingPairTable(), []
        self.frames, self.frame_indexes, self.inline_stacks, self.zero_counts = [], {}, {}, {}
        self.frame_paths, self.paths_by_stack = Trie(), [ROOT]
        self.compressed_paths, self.callers = Trie(), [(self.root, 0)]
        for stack in range(ROOT + 1, counts.contexts.pairs.count):
            call: i64 = get_label(counts.contexts, stack)
            caller_path: i64 = self.get_path_to_instruction(get_parent(counts.contexts, stack), call)
            self.paths_by_stack.append(self.append_call(caller_path, call))

    @cython.cfunc
    def intern_frame(self, frame: Frame) -> i64:
        if frame not in self.frame_indexes:
            self.frame_indexes[frame] = len(self.frames)
            self.frames.append(frame)
        return self.frame_indexes[frame]

    @cython.cfunc
    def append_inline_stack(self, path: i64, node: i64) -> i64:
        """Return `path` extended with the callers into which `node` was inlined. An unknown call site resets it."""
        if node not in self.inline_stacks:
            self.inline_stacks[node] = [self.intern_frame(frame) for frame in self.probe_map.get_inline_stack(node)]
        for frame_index in self.inline_stacks[node]:
            if self.frames[frame_index][1] == UNKNOWN_CALL_SITE:
                path = ROOT
            else:
                path = intern_child(self.frame_paths, path, frame_index)
        return path

    @cython.cfunc
    def append_call(self, path: i64, call: i64) -> i64:
        """Return `path` extended with the frames of the instruction `call`.

        A call without a probe resets the path, unless it targets code outlined from the calling function.
        """
        probe: i64 = find_call_probe(self.probe_map, call)
        if probe == NO_PROBE:
            target: i64 = find_branch_target(self.instructions, call)
            if target >= FIRST_INSTRUCTION and self.probe_map.binary.is_call_to_outlined_code(call, target):
                return path
            return ROOT
        node: i64 = self.probe_map.table.node[probe]
        frame = self.probe_map.function_names[node] or "", get_call_site(self.probe_map, probe)
        frame_index: i64 = self.intern_frame(frame)
        return intern_child(self.frame_paths, self.append_inline_stack(path, node), frame_index)

    @cython.cfunc
    def get_path_to_instruction(self, stack: i64, instruction: i64) -> i64:
        """Return the path through the calls of `stack` and any inferred tail calls to the function of `instruction`."""
        path: i64 = self.paths_by_stack[stack]
        if stack == ROOT or self.frame_inferrer is None:
            return path
        call: i64 = get_label(self.counts.contexts, stack)
        edge: i64 = intern_key(self.call_edges, call, self.instructions.function_index[instruction])
        if edge == len(self.tail_calls):
            self.tail_calls.append(self.frame_inferrer.infer_tail_calls(call, instruction))
        for tail_call in self.tail_calls[edge]:
            path = self.append_call(path, tail_call)
        return path

    @cython.cfunc
    def get_compressed_path(self, path: i64) -> i64:
        """Return the compressed form of `path`, and extend `callers` to cover it."""
        compressed_path: i64 = compress_path(self.compressor, self.frame_paths, path, self.compressed_paths, 0)
        new_path: i64
        for new_path in range(len(self.callers), self.compressed_paths.pairs.count):
            parent, parent_call_site = self.callers[get_parent(self.compressed_paths, new_path)]
            name, call_site = self.frames[get_label(self.compressed_paths, new_path)]
            self.callers.append((get_or_create_child(parent, parent_call_site, name), call_site))
        return compressed_path

    @cython.cfunc
    def get_probe_context(self, stack: i64, probe: i64) -> ContextNode:
        """Return the context of the function that contains `probe`, when it is reached through `stack`."""
        node: i64 = self.probe_map.table.node[probe]
        path: i64 = self.get_path_to_instruction(stack, self.probe_map.instruction[probe])
        caller, call_site = self.callers[self.get_compressed_path(self.append_inline_stack(path, node))]
        context: ContextNode = get_or_create_child(caller, call_site, self.probe_map.function_names[node] or "")
        if self.probe_map.table.parent[node] != NO_PARENT:
            profile = self.get_or_create_profile(context, node)
            profile.attributes |= WAS_INLINED
        return context

    @cython.cfunc
    def get_or_create_profile(self, context: ContextNode, node: i64) -> FunctionProfile:
        if context.profile is None:
            context.profile = self.probe_map.create_profile(node)
        return context.profile

    def add_body_samples(self) -> None:
        probe_counts: PairCounter = count_block_probes(self.probe_map, self.counts.ranges)
        # Probes with the same stack, containing function and inline tree node form a group, and share a context.
        groups: GrowingPairTable = GrowingPairTable()
        group_contexts: list[ContextNode] = []
        for entry_index in range(probe_counts.pairs.count):
            stack: i64 = get_context(probe_counts, entry_index)
            probe: i64 = get_key(probe_counts, entry_index)
            node: i64 = self.probe_map.table.node[probe]
            function_index: i64 = self.instructions.function_index[self.probe_map.instruction[probe]]
            group: i64 = intern_key(groups, stack, pack_indexes(function_index + 1, node))  # NO_FUNCTION is -1
            if group == len(group_contexts):
                group_contexts.append(self.get_probe_context(stack, probe))
                self.fill_zero_counts(self.get_or_create_profile(group_contexts[group], node), node)
            self.add_probe_count(group_contexts[group], probe, probe_counts.counts[entry_index])

    @cython.cfunc
    def fill_zero_counts(self, profile: FunctionProfile, node: i64) -> None:
        if node not in self.zero_counts:
            self.zero_counts[node] = self.probe_map.create_zero_counts(node)
        profile.body_samples = self.zero_counts[node] | profile.body_samples

    @cython.cfunc
    def add_probe_count(self, context: ContextNode, probe: i64, execution_count: i64) -> None:
        node: i64 = self.probe_map.table.node[probe]
        profile = self.get_or_create_profile(context, node)
        profile.add_body_samples(self.probe_map.location[probe], execution_count)
        if self.probe_map.table.index[probe] != ENTRY_PROBE_INDEX:
            return
        profile.head_samples += execution_count
        # An inlined call has no branch record, so its count is that of the callee's entry probe.
        if self.probe_map.table.parent[node] != NO_PARENT and context.parent and context.parent is not self.root:
            caller_profile = self.get_or_create_profile(context.parent, self.probe_map.table.parent[node])
            caller_profile.add_body_samples(context.call_site, execution_count)
            caller_profile.add_call_target(context.call_site, context.name, execution_count)

    def add_call_targets(self) -> None:
        branches: PairCounter = self.counts.branches
        for entry_index in range(branches.pairs.count):
            branch: i64 = get_key(branches, entry_index)
            probe: i64 = find_call_probe(self.probe_map, unpack_high(branch))
            if probe != NO_PROBE:
                context: ContextNode = self.get_probe_context(get_context(branches, entry_index), probe)
                profile = self.get_or_create_profile(context, self.probe_map.table.node[probe])
                profile.add_body_samples(get_call_site(self.probe_map, probe), branches.counts[entry_index])
                if callee := self.probe_map.binary.get_callee_name(unpack_low(branch)):
                    profile.add_call_target(self.probe_map.location[probe], callee, branches.counts[entry_index])


def count_block_probes(probe_map: ProbeMap, ranges: PairCounter) -> PairCounter:
    """Return the execution count of each (stack, block probe) pair that `ranges` covers."""
    probe_counts: PairCounter = PairCounter()
    for entry_index in range(ranges.pairs.count):
        if not ranges.counts[entry_index]:
            continue
        start_index: i64 = probe_map.first_sorted_index[unpack_high(get_key(ranges, entry_index))]
        end_index: i64 = probe_map.first_sorted_index[unpack_low(get_key(ranges, entry_index)) + 1]
        for index in range(start_index, end_index):
            probe: i64 = probe_map.sorted_probes[index]
            if probe_map.table.flags[probe] & TYPE_MASK == BLOCK:
                add_count(probe_counts, get_context(ranges, entry_index), probe, ranges.counts[entry_index])
    return probe_counts


def build_context_trie(probe_map: ProbeMap, counts: SampleCounts, options: Options) -> ContextNode:
    """Return the root of the context trie that contains the profiles for `counts`."""
    builder = ContextTrieBuilder(probe_map, counts, options)
    builder.add_body_samples()
    builder.add_call_targets()
    return builder.root
