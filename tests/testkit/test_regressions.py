"""Tests the decision of `python -m bench compare`, with generated times."""

import random

import pytest

from testkit.regressions import classify_change, compute_median_interval, format_change_table, list_regressions
from testkit.timing import Measurement

pytestmark = pytest.mark.quick


def generate_pair(rng, slowdown, noise=0.05):
    """Return 21 paired runs on a machine whose speed varies threefold between rounds, and by `noise` within one."""
    round_times = [rng.uniform(1, 3) for _ in range(21)]
    return tuple(
        Measurement([seconds * factor * rng.lognormvariate(0, noise) for seconds in round_times])
        for factor in (1, slowdown)
    )


# The ranks are the one-sided critical values of the sign test at the 1% level.
@pytest.mark.parametrize(("value_count", "rank"), [(7, 0), (10, 0), (11, 1), (21, 4), (30, 8), (100, 37)])
def test_median_interval_has_the_ranks_of_the_sign_test(value_count, rank):
    values = random.Random(0).sample(range(value_count), value_count)
    assert compute_median_interval(values) == (rank, value_count - 1 - rank)


def test_median_interval_rejects_too_few_values():
    with pytest.raises(ValueError, match="at least 7 values, not 6"):
        compute_median_interval([1.0] * 6)


def test_noise_is_rarely_flagged_and_a_slowdown_nearly_always():
    rng = random.Random(0)
    flagged_counts = [
        len(list_regressions({index: generate_pair(rng, slowdown) for index in range(200)})) for slowdown in (1, 1.15)
    ]
    assert flagged_counts[0] <= 2
    assert flagged_counts[1] >= 196


@pytest.mark.parametrize(
    ("candidate_seconds", "expected"),
    [
        ([1.005] * 21, "within noise"),
        ([1.02] * 21, "SLOWER"),
        ([0.98] * 21, "faster"),
        ([1.0] * 17 + [50.0] * 4, "within noise"),
        ([1.1] * 17 + [0.1] * 4, "SLOWER"),
        ([1.1] * 16 + [0.9] * 5, "within noise"),
    ],
)
def test_classification_ignores_outliers_and_changes_within_the_tolerance(candidate_seconds, expected):
    assert classify_change(Measurement([1.0] * 21), Measurement(candidate_seconds)) == expected


def test_only_a_slowdown_or_a_failure_of_the_candidate_is_a_regression():
    fast, slow = Measurement([1.0] * 7, peak_mib=10), Measurement([2.0] * 7, peak_mib=20)
    failed = Measurement(error="exit 1: no input")
    results = {"a": (fast, slow), "b": (slow, fast), "c": (fast, failed), "d": (failed, slow), "e": (fast, fast)}
    assert list_regressions(results) == ["a", "c"]
    rows = format_change_table(results).splitlines()[2:]
    assert rows[0].endswith("| 2.00x (2.00 to 2.00) | 2.00 to 2.00 | 10 / 20 | SLOWER |")
    assert rows[2].endswith("| exit 1: no input |  |  |  | FAILED |")
    assert rows[3].endswith("| no baseline |")
