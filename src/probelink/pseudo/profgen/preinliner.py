"""Decides top-down which contexts the compiler should inline, and merges the other contexts into base profiles.

A compiler processes one module at a time. If it does not inline a callee from another module, it cannot move the
samples of that context into the callee's profile. Deciding here, with the sizes of all functions, loses no samples.
The limits are those of llvm-profgen.
"""

import heapq
import itertools
from collections import defaultdict
lazy from collections.abc import Callable

from probelink.formats.sample_profile.function_profile import SHOULD_BE_INLINED, WAS_INLINED, FunctionProfile
lazy from probelink.pseudo.profgen.context_trie import ContextNode

# A function may grow to GROWTH_LIMIT times its size, clamped to the range of the two size limits.
GROWTH_LIMIT = 12
MIN_SIZE_LIMIT = 100
MAX_SIZE_LIMIT = 50_000
HOTTEST_SIZE_THRESHOLD = 150_000  # the size of the largest callee that is inlined at the hottest call sites
PREVIOUSLY_INLINED_MULTIPLIER = 100
HOTTEST_CUTOFF = 100_000

type CallGraph = dict[str, dict[str, int]]  # the largest call count, by caller and then by callee
# A heap entry for a callee: (has code, negated call count, size, name, sequence number, context, profile).
# Callees without code sort first, and the others sort by descending call count and then by ascending size.
type InlineCandidate = tuple[bool, int, int, str, int, ContextNode, FunctionProfile]


def estimate_call_count(caller: FunctionProfile, call_site: int, callee: FunctionProfile) -> int:
    body_samples = callee.body_samples
    entry_count = (
        callee.head_samples or (body_samples and body_samples[min(body_samples)]) or int(callee.total_samples > 0)
    )
    if call_site in caller.call_targets:
        return max(entry_count, caller.call_targets[call_site].get(callee.name, 0))
    return entry_count


class Preinliner:
    def __init__(
        self, root: ContextNode, get_size: Callable[[ContextNode], int], cold_threshold: int, hottest_threshold: int
    ) -> None:
        self.root, self.get_size = root, get_size
        self.cold_threshold, self.hottest_threshold = cold_threshold, hottest_threshold
        # By function name. A context that has been merged stays in its list, with `parent` set to None.
        self.contexts: dict[str, list[ContextNode]] = defaultdict(list)

    def mark_inlined_contexts(self) -> None:
        call_graph: CallGraph = defaultdict(dict)  # excludes cold calls
        for context in self.root.list_descendants():
            self.contexts[context.name].append(context)
            if context.profile and (parent := context.parent) and parent.profile:
                call_count = estimate_call_count(parent.profile, context.call_site, context.profile)
                if call_count > max(self.cold_threshold, call_graph[parent.name].get(context.name, 0)):
                    call_graph[parent.name][context.name] = call_count
        names = sorted(self.contexts, key=lambda name: (len(self.contexts[name]), name))
        for name in compute_top_down_order(names, call_graph):
            self.select_inlinees(self.merge_into_base_context(name))

    def merge_into_base_context(self, name: str) -> ContextNode:
        """Merge each non-inlined context subtree of the function `name` into its base context, and return that."""
        base_context = self.root.get_or_create_context((), name)
        for context in self.contexts[name]:
            is_inlined = context.profile and context.profile.attributes & SHOULD_BE_INLINED
            if context.parent and context is not base_context and not is_inlined:
                del context.parent.children[context.call_site, name]
                merge_subtree(context, base_context)
        return base_context

    def select_inlinees(self, base_context: ContextNode) -> None:
        """Set SHOULD_BE_INLINED on descendants of `base_context`, in priority order, up to its size limit."""
        if base_context.profile is None:
            return
        total_size = self.get_size(base_context)
        size_limit = max(MIN_SIZE_LIMIT, min(total_size * GROWTH_LIMIT, MAX_SIZE_LIMIT))
        candidates: list[InlineCandidate] = []
        sequence_numbers = itertools.count()

        def push_callees(caller: ContextNode, caller_profile: FunctionProfile) -> None:
            for (call_site, name), callee in sorted(caller.children.items()):
                if profile := callee.profile:
                    size, call_count = self.get_size(callee), estimate_call_count(caller_profile, call_site, profile)
                    candidate = size > 0, -call_count, size, name, next(sequence_numbers), callee, profile
                    heapq.heappush(candidates, candidate)

        push_callees(base_context, base_context.profile)
        while candidates and total_size < size_limit:
            _, negated_call_count, size, _, _, callee, profile = heapq.heappop(candidates)
            if size < self.compute_size_threshold(-negated_call_count, profile):
                profile.attributes |= SHOULD_BE_INLINED
                total_size += size
                push_callees(callee, profile)

    def compute_size_threshold(self, call_count: int, callee: FunctionProfile) -> int:
        """Return the size below which `callee` is inlined at a call site that has `call_count` calls."""
        if call_count <= self.cold_threshold:
            return 0
        hotness = 1.0
        if call_count < self.hottest_threshold:
            hotness = (call_count - self.cold_threshold) / (self.hottest_threshold - self.cold_threshold)
        threshold = int(HOTTEST_SIZE_THRESHOLD * hotness) + 1
        return threshold * PREVIOUSLY_INLINED_MULTIPLIER if callee.attributes & WAS_INLINED else threshold


def merge_subtree(source: ContextNode, destination: ContextNode) -> None:
    """Move the subtree at `source` into the subtree at `destination`, which is a context of the same function."""
    stack = [(source, destination)]
    while stack:
        source, destination = stack.pop()
        source.parent = None
        if source.profile:
            destination.merge_profile(source.profile)
            assert destination.profile
            destination.profile.attributes |= source.profile.attributes
        for key, child in source.children.items():
            if destination.children.setdefault(key, child) is child:
                child.parent = destination
            else:
                stack.append((child, destination.children[key]))


def compute_top_down_order(names: list[str], call_graph: CallGraph) -> list[str]:
    """Return `names` in reverse postorder of `call_graph`.

    Edges are visited by descending call count, so a cycle is broken at an edge with a lower count.
    """
    postorder, visited = [], set()
    stack = [("", iter(names))]  # the bottom entry is a synthetic root that calls every function
    while stack:
        if (name := next((callee for callee in stack[-1][1] if callee not in visited), None)) is None:
            postorder.append(stack.pop()[0])
        else:
            visited.add(name)
            callees = sorted(call_graph[name], key=lambda callee: (-call_graph[name][callee], callee))
            stack.append((name, iter(callees)))
    return postorder[:-1][::-1]
