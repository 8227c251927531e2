"""The profile summary: the distribution of counts from which a compiler derives its hot and cold thresholds."""

from collections import Counter
lazy from collections.abc import Iterable

from probelink.formats.sample_profile.function_profile import FunctionProfile, merge_body_samples
from probelink.named_tuples import NamedTuple

CUTOFF_SCALE = 1_000_000  # a cutoff is a fraction of the total count, in millionths
CUTOFFS = [10_000, *range(100_000, CUTOFF_SCALE, 100_000), 950_000, 990_000, 999_000, 999_900, 999_990, 999_999]
HOT_CUTOFF = 990_000
COLD_CUTOFF = 999_999


class SummaryEntry(NamedTuple):
    """Describes the largest counts that together reach one cutoff."""

    min_count: int
    location_count: int


class ProfileSummary(NamedTuple):
    total_count: int
    max_count: int
    max_function_count: int  # the largest number of head samples
    location_count: int
    function_count: int
    entries: dict[int, SummaryEntry]  # by cutoff

    def get_threshold(self, cutoff: int) -> int:
        return self.entries[cutoff].min_count


def compute_summary(profiles: Iterable[FunctionProfile]) -> ProfileSummary:
    """Return the summary of `profiles`. The top-level profiles of one function are summed first."""
    count_frequencies: Counter[int] = Counter()
    head_samples: Counter[str] = Counter()
    body_samples: dict[str, dict[int, int]] = {}
    for profile in profiles:
        head_samples[profile.name] += profile.head_samples
        if profile.name in body_samples:
            merge_body_samples(body_samples[profile.name], profile.body_samples)
        else:
            body_samples[profile.name] = profile.body_samples.copy()
        for inlinee in profile.inlinees.values():
            for nested_profile in inlinee.list_subtree():
                count_frequencies.update(nested_profile.body_samples.values())
    for function_samples in body_samples.values():
        count_frequencies.update(function_samples.values())
    total_count = sum(count * frequency for count, frequency in count_frequencies.items())
    return ProfileSummary(
        total_count=total_count,
        max_count=max(count_frequencies, default=0),
        max_function_count=max(head_samples.values(), default=0),
        location_count=count_frequencies.total(),
        function_count=len(head_samples),
        entries=compute_summary_entries(count_frequencies, total_count),
    )


def compute_summary_entries(count_frequencies: Counter[int], total_count: int) -> dict[int, SummaryEntry]:
    remaining_frequencies, entries = sorted(count_frequencies.items()), {}
    min_count = location_count = cumulative_count = 0
    for cutoff in CUTOFFS:
        while cumulative_count < total_count * cutoff // CUTOFF_SCALE:
            min_count, frequency = remaining_frequencies.pop()
            cumulative_count += min_count * frequency
            location_count += frequency
        entries[cutoff] = SummaryEntry(min_count, location_count)
    return entries
