"""Statistics on how many of a profile's function references resolve to symbols."""

from collections import Counter
from itertools import chain
lazy from collections.abc import Sequence

lazy from probelink.formats.profdata import Profile


def count_references(profile: Profile) -> list[int]:
    """Return the number of occurrences of each of `profile.names` in all traces."""
    reference_counts = Counter(chain.from_iterable(profile.traces))
    return [reference_counts[name_index] for name_index in range(len(profile.names))]


class Coverage:
    """The total and resolved numbers of references (trace steps) and of distinct names. Trace weights are ignored."""

    def __init__(self, reference_counts: Sequence[int], matches: Sequence[object]) -> None:
        """Both arguments are indexed by name. A name is resolved if its item in `matches` is truthy."""
        resolved_counts = [count for count, match in zip(reference_counts, matches, strict=True) if match]
        self.reference_count = sum(reference_counts)
        self.resolved_reference_count = sum(resolved_counts)
        self.name_count = len(reference_counts)
        self.resolved_name_count = len(resolved_counts)

    @property
    def percent(self) -> float:
        """The percentage of resolved references, rounded down to two decimals so that 100 means all of them."""
        return 10_000 * self.resolved_reference_count // self.reference_count / 100

    def __str__(self) -> str:
        return (
            f"{self.resolved_reference_count} / {self.reference_count} resolved "
            f"({self.resolved_name_count} / {self.name_count} unique)"
        )
