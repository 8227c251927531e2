"""The trie of calling contexts, and the transformations that merge, trim and nest its profiles."""

import os
from functools import cache
from itertools import islice
lazy from collections.abc import Iterable, Iterator

import cython

from probelink.columns.types import MASK32, MASK64
from probelink.formats.guid import compute_guid
from probelink.formats.sample_profile.function_profile import PROBE_INDEX_SHIFT, Frame, FunctionProfile

CALL_SITE_HASH_MULTIPLIER = 33  # as in LLVM's FunctionSamples::getCallSiteHash


@cython.final
@cython.cclass
class ContextNode:
    """A function in one calling context. The children of the root are the base contexts, which have no callers."""

    name: str
    call_site: int  # the location of the call in the parent's function
    parent: ContextNode | None
    children: dict[tuple[int, str], ContextNode]  # by call site and callee name
    profile: FunctionProfile | None

    def __init__(self, name: str = "", call_site: int = 0, parent: ContextNode | None = None) -> None:
        self.name, self.call_site, self.parent = name, call_site, parent
        self.children, self.profile = {}, None

    def get_or_create_context(self, callers: Iterable[Frame], name: str) -> ContextNode:
        """Return the descendant for the function `name` when it is reached through `callers`, outermost first."""
        context, call_site = self, 0
        for caller, location in callers:
            context, call_site = get_or_create_child(context, call_site, caller), location
        return get_or_create_child(context, call_site, name)

    def is_base_context(self) -> bool:
        return self.parent is not None and self.parent.parent is None

    def iterate_callers(self) -> Iterator[Frame]:
        """Yield the callers of this context, innermost first."""
        context = self
        while context.parent is not None and context.parent.parent is not None:
            yield context.parent.name, context.call_site
            context = context.parent

    def list_descendants(self) -> list[ContextNode]:
        """Return all descendants in breadth-first order."""
        contexts = list(self.children.values())
        for context in contexts:
            contexts += context.children.values()
        return contexts

    def list_profiles(self) -> list[tuple[ContextNode, FunctionProfile]]:
        """Return each descendant that has a profile, paired with that profile, in breadth-first order."""
        return [(context, context.profile) for context in self.list_descendants() if context.profile]

    def merge_profile(self, profile: FunctionProfile) -> None:
        if self.profile is None:
            self.profile = profile
        else:
            self.profile.merge_profile(profile)


@cython.cfunc
def get_or_create_child(parent: ContextNode, call_site: int, name: str) -> ContextNode:
    if (child := parent.children.get((call_site, name))) is None:
        child = parent.children[call_site, name] = ContextNode(name, call_site, parent)
    return child


def merge_cold_contexts(root: ContextNode, threshold: int, max_depth: int, trim_cold: bool) -> None:
    """Truncate each context with fewer than `threshold` samples to its innermost `max_depth` frames, and merge them.

    If `trim_cold` is true, drop a merged context that is still cold, unless `root` has a profile for it.
    """
    merged_root = ContextNode()
    for context, profile in root.list_profiles():
        if profile.total_samples < threshold:
            context.profile, profile.attributes = None, 0
            callers = list(islice(context.iterate_callers(), max_depth - 1))
            merged_root.get_or_create_context(reversed(callers), context.name).merge_profile(profile)
    for context, profile in merged_root.list_profiles():
        destination = root.get_or_create_context(reversed(list(context.iterate_callers())), context.name)
        if not trim_cold or profile.total_samples >= threshold or destination.profile:
            destination.merge_profile(profile)


def trim_cold_contexts(root: ContextNode, threshold: int, base_only: bool) -> None:
    """Remove the profiles with fewer than `threshold` samples; if `base_only` is true, only from base contexts."""
    for context, profile in root.list_profiles():
        if profile.total_samples < threshold and (context.is_base_context() or not base_only):
            context.profile = None


def nest_profiles(root: ContextNode) -> list[FunctionProfile]:
    """Nest each profile in its caller's profile, and return the top-level profiles.

    A profile whose caller has no profile is merged into the top-level profile of its function.
    """
    top_level_profiles: dict[str, FunctionProfile] = {}
    for context in list_postorder(root):
        if (profile := context.profile) is None:
            continue
        if context.parent is not None and context.parent.profile is not None:
            add_inlinee(context.parent.profile, context.call_site, profile)
        elif top_level_profiles.setdefault(profile.name, profile) is not profile:
            top_level_profiles[profile.name].merge_profile(profile)
    return list(top_level_profiles.values())


@cython.cfunc
def add_inlinee(caller: FunctionProfile, call_site: int, callee: FunctionProfile) -> None:
    """Nest `callee` in `caller`, and subtract its calls from the count at `call_site`, since `callee` includes them."""
    caller.inlinees[call_site, callee.name] = callee
    caller.total_samples += callee.total_samples
    if call_site in caller.body_samples:
        call_count = caller.call_targets.get(call_site, {}).pop(callee.name, 0)
        caller.add_body_samples(call_site, -min(call_count, caller.body_samples[call_site]))
        if not caller.body_samples[call_site]:
            del caller.body_samples[call_site]
            caller.call_targets.pop(call_site, None)


def list_postorder(root: ContextNode) -> list[ContextNode]:
    """Return the contexts in postorder. Siblings are in LLVM's order, which determines the attributes after a merge."""
    get_guid = cache(lambda name: compute_guid(os.fsencode(name)))

    def compute_call_site_hash(context: ContextNode) -> int:
        location_hash = (context.call_site & MASK32) << 32 | context.call_site >> PROBE_INDEX_SHIFT
        return (get_guid(context.name) + CALL_SITE_HASH_MULTIPLIER * location_hash) & MASK64

    reverse_postorder, stack = [], [root]
    while stack:
        reverse_postorder.append(context := stack.pop())
        children = context.children.values()
        stack += sorted(children, key=compute_call_site_hash) if len(children) > 1 else children
    return reverse_postorder[::-1]
