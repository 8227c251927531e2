"""Decides from paired runs whether a command has slowed by more than the noise."""

import math
from collections.abc import Mapping, Sequence

from testkit.timing import Measurement, compute_paired_ratios, format_markdown_table, format_median

SIGNIFICANCE_LEVEL = 0.01  # the probability that noise alone puts the median ratio beyond one bound of its interval
MIN_RUN_COUNT = math.ceil(-math.log2(SIGNIFICANCE_LEVEL))  # fewer pairs cannot reach that level
TOLERANCE = 0.01  # two installations of the same source can differ by this fraction, for example in memory layout


def compute_median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the confidence interval of the median that the sign test gives. It assumes no distribution."""
    if len(values) < MIN_RUN_COUNT:
        raise ValueError(f"a confidence interval needs at least {MIN_RUN_COUNT} values, not {len(values)}")
    # The median is below the value at sorted index `rank` only if at most `rank` values are below the median.
    rank, outcome_count = 0, 1
    while (outcome_count := outcome_count + math.comb(len(values), rank + 1)) / 2 ** len(values) <= SIGNIFICANCE_LEVEL:
        rank += 1
    sorted_values = sorted(values)
    return sorted_values[rank], sorted_values[-1 - rank]


def classify_change(baseline: Measurement, candidate: Measurement) -> str:
    """Return "FAILED", "SLOWER", "faster", "within noise" or "no baseline" for `candidate`."""
    if candidate.error or baseline.error:
        return "FAILED" if candidate.error else "no baseline"
    lower_bound, upper_bound = compute_median_interval(compute_paired_ratios(candidate, baseline))
    if lower_bound > 1 + TOLERANCE:
        return "SLOWER"
    return "faster" if upper_bound < 1 - TOLERANCE else "within noise"


def list_regressions(results: Mapping[str, tuple[Measurement, Measurement]]) -> list[str]:
    """Return the workloads whose candidate is slower or fails. `results` has the baseline and candidate of each."""
    return [workload for workload, pair in results.items() if classify_change(*pair) in ("SLOWER", "FAILED")]


def format_change_table(results: Mapping[str, tuple[Measurement, Measurement]]) -> str:
    header = ["Workload", "Commit s (quartiles)", "Working tree s (quartiles)", "Time ratio (quartiles)"]
    header += ["Confidence interval", "Peak MiB, commit / tree", "Result"]
    rows = [[workload, *_format_cells(*pair), classify_change(*pair)] for workload, pair in results.items()]
    return format_markdown_table(header, rows)


def _format_cells(baseline: Measurement, candidate: Measurement) -> list[str]:
    cells = [measurement.error or format_median(measurement.wall_seconds, 3) for measurement in (baseline, candidate)]
    if baseline.error or candidate.error:
        return [*cells, "", "", ""]
    ratios = compute_paired_ratios(candidate, baseline)
    interval = "{:.2f} to {:.2f}".format(*compute_median_interval(ratios))
    return [*cells, format_median(ratios, 2, "x"), interval, f"{baseline.peak_mib:.0f} / {candidate.peak_mib:.0f}"]
