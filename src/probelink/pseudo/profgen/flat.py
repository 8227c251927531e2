"""Builds flat profiles: one per function, with no calling context, and with a nested profile for each inlinee."""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u8s
from probelink.columns.types import I64s, U8s, i64
from probelink.formats.pseudo_probes import ENTRY_PROBE_INDEX, NO_PARENT
from probelink.formats.sample_profile.function_profile import FunctionProfile
from probelink.isa.instructions import FIRST_INSTRUCTION, NO_FUNCTION, InstructionTable
from probelink.pseudo.profgen.counts import SampleCounts
from probelink.pseudo.profgen.options import Options
from probelink.pseudo.profgen.probe_map import (
    NO_PROBE,
    UNKNOWN_CALL_SITE,
    ProbeMap,
    find_call_probe,
    get_call_site,
    get_inline_site,
)
from probelink.pseudo.profgen.tables import PairCounter, get_key, unpack_high, unpack_low


@cython.final
@cython.cclass
class FlatProfileBuilder:
    probe_map: ProbeMap
    top_level_profiles: dict[str, FunctionProfile]
    profiles_by_node: dict[int, FunctionProfile]

    def __init__(self, probe_map: ProbeMap) -> None:
        self.probe_map, self.top_level_profiles, self.profiles_by_node = probe_map, {}, {}

    @cython.cfunc
    def get_or_create_profile(self, node: i64) -> FunctionProfile:
        if node not in self.profiles_by_node:
            profile, parent = self.probe_map.create_profile(node), self.probe_map.table.parent[node]
            if parent == NO_PARENT or self.probe_map.table.call_site_index[node] == UNKNOWN_CALL_SITE:
                self.profiles_by_node[node] = self.top_level_profiles.setdefault(profile.name, profile)
            else:
                inlinee_key = get_inline_site(self.probe_map, node), profile.name
                inlinees = self.get_or_create_profile(parent).inlinees
                self.profiles_by_node[node] = inlinees.setdefault(inlinee_key, profile)
        return self.profiles_by_node[node]

    def add_body_samples(self, instructions: InstructionTable, ranges: PairCounter, is_zero_filled: U8s) -> None:
        """Add the count of each executed probe, and of all probes in the functions that `is_zero_filled` marks."""
        execution_counts: I64s = compute_execution_counts(instructions, ranges)
        for probe in range(self.probe_map.table.probe_count):
            instruction: i64 = self.probe_map.instruction[probe]
            if instruction < FIRST_INSTRUCTION:
                continue
            function_index: i64 = instructions.function_index[instruction]
            if execution_counts[instruction] or (function_index != NO_FUNCTION and is_zero_filled[function_index]):
                profile = self.get_or_create_profile(self.probe_map.table.node[probe])
                profile.add_body_samples(self.probe_map.location[probe], execution_counts[instruction])
                if self.probe_map.table.index[probe] == ENTRY_PROBE_INDEX:
                    profile.head_samples += execution_counts[instruction]

    def add_call_targets(self, branches: PairCounter) -> None:
        for entry_index in range(branches.pairs.count):
            branch: i64 = get_key(branches, entry_index)
            probe: i64 = find_call_probe(self.probe_map, unpack_high(branch))
            if probe != NO_PROBE and (callee := self.probe_map.binary.get_callee_name(unpack_low(branch))):
                profile = self.get_or_create_profile(self.probe_map.table.node[probe])
                profile.add_call_target(get_call_site(self.probe_map, probe), callee, branches.counts[entry_index])


def compute_execution_counts(instructions: InstructionTable, ranges: PairCounter) -> I64s:
    """Return, for each instruction, the total count of the `ranges` that contain it."""
    execution_counts: I64s = allocate_i64s(instructions.end_index + 1)
    for entry_index in range(ranges.pairs.count):
        execution_counts[unpack_high(get_key(ranges, entry_index))] += ranges.counts[entry_index]
        execution_counts[unpack_low(get_key(ranges, entry_index)) + 1] -= ranges.counts[entry_index]
    for instruction in range(instructions.end_index):
        execution_counts[instruction + 1] += execution_counts[instruction]
    return execution_counts


def select_zero_filled_functions(probe_map: ProbeMap, counts: SampleCounts, select_all: bool) -> U8s:
    """Return, for each function, whether its unexecuted probes are listed with a count of zero."""
    functions = probe_map.binary.functions
    executed_names = {functions[index].canonical_name for index in counts.collect_range_functions()}
    is_zero_filled: U8s = allocate_u8s(len(functions))
    for index, function in enumerate(functions):
        is_zero_filled[index] = select_all or function.canonical_name in executed_names
    return is_zero_filled


def update_total_samples(profile: FunctionProfile, recompute_from_body: bool) -> int:
    """Add the totals of all inlinees to `profile.total_samples`, and return the result."""
    body_total = sum(profile.body_samples.values()) if recompute_from_body else profile.total_samples
    inlinee_totals = [update_total_samples(inlinee, recompute_from_body) for inlinee in profile.inlinees.values()]
    profile.total_samples = body_total + sum(inlinee_totals)
    return profile.total_samples


def build_flat_profiles(probe_map: ProbeMap, counts: SampleCounts, options: Options) -> list[FunctionProfile]:
    """Return the top-level profile of each function."""
    is_zero_filled = select_zero_filled_functions(probe_map, counts, options.fill_zero_for_all_funcs)
    builder = FlatProfileBuilder(probe_map)
    builder.add_body_samples(counts.instructions, counts.ranges, is_zero_filled)
    builder.add_call_targets(counts.branches)
    for profile in builder.top_level_profiles.values():
        # No range precedes the oldest branch of a sample, so the call count can exceed the count of the call probe.
        for location, targets in profile.call_targets.items():
            profile.body_samples[location] = max(profile.body_samples[location], sum(targets.values()))
        update_total_samples(profile, options.update_total_samples)
    return list(builder.top_level_profiles.values())
