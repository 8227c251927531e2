"""The histogram from which percentiles are computed."""

import random

import pytest

from probelink.columns.arrays import pack_i32s, pack_i64s
from probelink.xray.reading.histogram import Histogram

pytestmark = pytest.mark.quick


def test_each_rank_has_the_duration_of_the_sorted_calls():
    """The groups have overflowing bins, bins on both sides of a block boundary, no calls, and one block per call."""
    rng = random.Random(1)
    durations_by_group = [
        [5] * 256 + [6] * 255 + [7] * 1025,
        [rng.randrange(60, 70) for _ in range(3000)],
        [],
        [rng.randrange(1 << 62) for _ in range(500)],
        [0],
    ]
    calls = [(group, duration) for group, durations in enumerate(durations_by_group) for duration in durations]
    rng.shuffle(calls)
    histogram = Histogram()
    for start in range(0, len(calls), 700):
        groups, durations = zip(*calls[start : start + 700], strict=True)
        histogram.add_durations(pack_i32s(groups), pack_i64s(durations), len(groups))
    histogram.sort_blocks(len(durations_by_group))
    for group, durations in enumerate(durations_by_group):
        assert [histogram.find_duration(group, rank) for rank in range(len(durations))] == sorted(durations)
