"""Infers the frames that tail calls removed from a call stack, where the sampled branches allow only one path."""

from collections import defaultdict

from probelink.isa.instructions import CALL, INDIRECT_JUMP, JUMP, NO_FUNCTION
from probelink.pseudo.profgen.tables import unpack_high, unpack_low
lazy from probelink.pseudo.profgen.counts import SampleCounts
lazy from probelink.pseudo.profgen.profiled_binary import ProfiledBinary

MAX_SEARCH_DEPTH = 100
MAX_PATH_COUNT = 2  # a second path already makes the result ambiguous

type TailCallPath = tuple[int, ...]  # tail call instructions, in execution order


class MissingFrameInferrer:
    """The sampled call graph and tail call graph. A function is identified by its canonical name."""

    def __init__(self, binary: ProfiledBinary, counts: SampleCounts) -> None:
        self.binary = binary
        self.callees: dict[int, set[str]] = defaultdict(set)  # by call instruction
        self.tail_calls: dict[str, list[tuple[int, str]]] = defaultdict(list)  # by caller: (instruction, callee)
        instructions = binary.instructions
        for branch in sorted(counts.branches.collect_keys()):
            source, target = unpack_high(branch), unpack_low(branch)
            caller, callee = self.get_canonical_name(source), self.get_canonical_name(target)
            if not caller or not callee:
                continue
            kind = instructions.kind[source]
            if kind == CALL:
                self.callees[source].add(callee)
            elif (kind == JUMP and caller != callee) or (
                kind == INDIRECT_JUMP and instructions.function_index[source] != instructions.function_index[target]
            ):
                self.tail_calls[caller].append((source, callee))
        self.tail_call_targets = {callee for edges in self.tail_calls.values() for _, callee in edges}

    def get_canonical_name(self, instruction: int) -> str:
        """Return the canonical name of the function that contains `instruction`, or "" if there is none."""
        index = self.binary.instructions.function_index[instruction]
        return "" if index == NO_FUNCTION else self.binary.functions[index].canonical_name

    def infer_tail_calls(self, call: int, instruction: int) -> TailCallPath:
        """Return the tail calls from the callee of `call` to the function of `instruction`, or () unless unique."""
        target = self.get_canonical_name(instruction)
        if target not in self.tail_call_targets or target in self.callees[call]:
            return ()
        cache: dict[str, list[TailCallPath]] = {}
        paths = [path for callee in sorted(self.callees[call]) for path in self.find_paths(callee, target, cache, 0)]
        return paths[0] if len(paths) == 1 else ()

    def find_paths(
        self, source: str, target: str, cache: dict[str, list[TailCallPath]], depth: int
    ) -> list[TailCallPath]:
        """Return up to MAX_PATH_COUNT paths from the function `source` to `target`. `cache` holds results by source."""
        if source == target:
            return [()]
        if source not in cache and depth < MAX_SEARCH_DEPTH:
            cache[source] = []  # a cycle back to `source` contributes no path
            paths = [
                (tail_call, *suffix)
                for tail_call, callee in dict.fromkeys(self.tail_calls[source])
                for suffix in self.find_paths(callee, target, cache, depth + 1)
            ]
            cache[source] = paths[:MAX_PATH_COUNT]
        return cache.get(source, [])
