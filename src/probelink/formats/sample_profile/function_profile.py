"""The in-memory profile of one function."""

import cython

# A location is `probe_index << PROBE_INDEX_SHIFT | discriminator`, so that locations sort in LLVM's order.
PROBE_INDEX_SHIFT = 32

# Context attributes.
WAS_INLINED = 1
SHOULD_BE_INLINED = 2

type Frame = tuple[str, int]  # a caller's name, and the location of its call site


@cython.final
@cython.cclass
class FunctionProfile:
    """The sample counts of one function, either in total or in one calling context."""

    name: str
    checksum: int
    total_samples: int
    head_samples: int
    attributes: int
    body_samples: dict[int, int]  # by location
    call_targets: dict[int, dict[str, int]]  # by a location in `body_samples`, then by callee name
    inlinees: dict[tuple[int, str], FunctionProfile]  # by location and callee name

    def __init__(self, name: str, checksum: int) -> None:
        self.name, self.checksum = name, checksum
        self.total_samples = self.head_samples = self.attributes = 0
        self.body_samples, self.call_targets, self.inlinees = {}, {}, {}

    def add_body_samples(self, location: int, sample_count: int) -> None:
        self.body_samples[location] = self.body_samples.get(location, 0) + sample_count
        self.total_samples += sample_count

    def add_call_target(self, location: int, callee: str, call_count: int) -> None:
        self.body_samples.setdefault(location, 0)
        targets = self.call_targets.setdefault(location, {})
        targets[callee] = targets.get(callee, 0) + call_count

    def merge_profile(self, source: FunctionProfile) -> None:
        """Add the counts of `source`, a profile of the same function, and leave `attributes` unchanged.

        The inlinees of `source` are moved, not copied, so it must not be used afterward.
        """
        self.total_samples += source.total_samples
        self.head_samples += source.head_samples
        merge_body_samples(self.body_samples, source.body_samples)
        for location, targets in source.call_targets.items():
            for callee, call_count in targets.items():
                self.add_call_target(location, callee, call_count)
        for key, inlinee in source.inlinees.items():
            if self.inlinees.setdefault(key, inlinee) is not inlinee:
                self.inlinees[key].merge_profile(inlinee)

    def list_subtree(self) -> list[FunctionProfile]:
        """Return this profile and all its transitive inlinees, in breadth-first order."""
        profiles = [self]
        for profile in profiles:
            profiles += profile.inlinees.values()
        return profiles

    def list_call_targets(self, location: int) -> list[tuple[str, int]]:
        """Return the name and call count of each callee at `location`, by descending count."""
        return sorted(self.call_targets[location].items(), key=lambda target: (-target[1], target[0]))


def merge_body_samples(destination: dict[int, int], source: dict[int, int]) -> None:
    for location, sample_count in source.items():
        if sample_count or location not in destination:
            destination[location] = destination.get(location, 0) + sample_count
