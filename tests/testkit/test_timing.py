import sys

import pytest

from testkit.timing import Measurement, format_comparison_table, measure_commands

pytestmark = pytest.mark.quick

MIB = 1 << 20
ALLOCATE_100_MIB = [sys.executable, "-c", f"b'x' * {100 * MIB}"]


def test_peak_memory_excludes_the_parent_process():
    parent_buffer = b"x" * (200 * MIB)  # This buffer stays resident while the commands are forked.
    measurements = measure_commands({"small": ["true"], "large": ALLOCATE_100_MIB}, run_count=0)
    del parent_buffer
    assert 0 < measurements["small"].peak_mib < 10
    assert 100 < measurements["large"].peak_mib < 150


def test_peak_memory_excludes_earlier_commands():
    measurements = measure_commands({"large": ALLOCATE_100_MIB, "small": ["true"]}, run_count=0)
    assert measurements["small"].peak_mib < 10
    assert measurements["large"].peak_mib > 100


def test_failing_command_is_reported_and_not_timed():
    commands = {"passing": ["true"], "failing": [sys.executable, "-c", "raise SystemExit('no input')"]}
    measurements = measure_commands(commands, run_count=2)
    assert [len(measurement.wall_seconds) for measurement in measurements.values()] == [2, 0]
    assert "| job | failing | exit 1: no input |" in format_comparison_table({"job": measurements})


def test_rounds_are_interleaved_and_alternate_their_order(tmp_path):
    commands = {name: ["sh", "-c", f"printf {name} >> log"] for name in "abc"}
    measure_commands(commands, run_count=3, cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "abc" + "abc" + "cba" + "abc"  # The first round is untimed.


def test_table_has_the_median_and_quartiles_of_the_paired_ratios():
    # The paired ratios are 2, 3, 4, 5 and 1. The ratio of the medians would be 2.
    baseline = Measurement([1, 2, 3, 4, 5], cpu_seconds=[1, 1, 2, 9, 9], peak_mib=10)
    peer = Measurement([2, 6, 12, 20, 5], cpu_seconds=[3] * 5, peak_mib=25)
    assert format_comparison_table({"job": {"baseline": baseline, "peer": peer}}).splitlines()[2:] == [
        "| job | baseline | 3.000 (2.000 to 4.000) | 2.000 | 10 |  |  |",
        "| job | peer | 6.000 (5.000 to 12.000) | 3.000 | 25 | 3.00x (2.00 to 4.00) | 2.50x |",
    ]
