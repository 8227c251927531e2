"""`python -m testkit.structure` prints the differences between two images and sets its exit status."""

import sys

import pytest

from testkit.tools import REPOSITORY_ROOT, run

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def reference(get_sample):
    return get_sample("arm64").link("plain")


@pytest.fixture(scope="module")
def dead_stripped(get_sample):
    return get_sample("arm64").link("stripped", "-dead_strip")


def run_diff(*arguments):
    return run(sys.executable, "-m", "testkit.structure", *arguments, cwd=REPOSITORY_ROOT, check=False)


def test_equivalent_images_exit_with_status_zero(reference, get_sample):
    result = run_diff(reference, reference, "--inputs", *get_sample("arm64").object_paths)
    assert (result.returncode, result.stdout, result.stderr) == (0, "no differences\n", "")


def test_differences_are_printed_and_exit_with_status_one(dead_stripped, reference):
    result = run_diff(dead_stripped, reference)
    assert result.returncode == 1
    assert "exports: only the reference has _scale" in result.stdout


def test_ignore_and_limit_options_filter_the_output(dead_stripped, reference):
    lines = run_diff(dead_stripped, reference, "--ignore", "exports", "--limit", "1").stdout.splitlines()
    assert not any(line.startswith("exports:") for line in lines)
    first_line, summary_line = (line for line in lines if line.startswith("symbols:"))
    assert first_line.startswith("symbols: only the reference has") and summary_line.endswith(" more")
