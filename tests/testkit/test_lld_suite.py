"""Tests the runner of lld's suite on a small suite of its own."""

import re
import sys
from textwrap import dedent

import pytest

from testkit import tools
from testkit.lld_suite.comparison import Difference, compare_records
from testkit.lld_suite.expectations import EXPECTED_PATH, read_expectations
from testkit.project import create_sdk

LINK = "%no-arg-lld -arch x86_64 -platform_version macos 11.0 11.0"
PROGRAM = "\n.globl _main\n_main: ret\n"
TESTS = {
    "same.s": f"""\
        # REQUIRES: x86, !no-such-feature
        # RUN: mkdir %t; cd %t; cat %s | llvm-mc -filetype=obj -triple=x86_64-apple-macos11 -o 'a$b.o'
        # RUN: {LINK} -dylib a$b.o \\
        # RUN:   -o /dev/null && {LINK} -dylib "%t/a$b.o" -o library
        # RUN: llvm-nm library | FileCheck %s
        # RUN: not {LINK} missing.o
        # CHECK: T _main
        """,
    "nested/different.s": f"""\
        # RUN: llvm-mc -filetype=obj -triple=x86_64-apple-macos11 %s -o %t.o
        # RUN: {LINK} -dylib -add_split_seg_info %t.o -L%S/.. -lSystem -o %t.dylib
        # RUN: {LINK} -dylib %t.o %t.dylib -o %t.client
        # RUN: not {LINK} -dylib -no_order_inits -fatal_warnings -Z %t.o -L%S/.. -lSystem -o %t
        # RUN: {LINK} -allow_stack_execute %t.o -o %t
        # RUN: not {LINK} missing.o 2>&1 | FileCheck %s
        # CHECK: lld: error
        """,
    "unsupported.s": "# UNSUPPORTED: target={{.*}}-linux{{.*}}\n# RUN: false\n",
    "Inputs/helper.s": "# RUN: false\n",
}
EXPECTED = """
[lld-only.outcome]
"nested/different.s" = [2]
[ld64-accepts.outcome]
"nested/different.s" = [4]
[flags.header]
"nested/different.s" = [5]
[wording.check]
"nested/different.s" = [6]
"""


@pytest.fixture
def run_suite(tmp_path):
    """Return a function that runs TESTS with a list of expected differences, and returns the completed process."""
    suite_directory = tmp_path / "suite"
    for name, source in TESTS.items():
        (suite_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (suite_directory / name).write_text(dedent(source) + PROGRAM)
    (suite_directory / "libSystem.tbd").symlink_to(create_sdk("macos") / "usr/lib/libSystem.tbd")

    def run_with_expectations(expected_text, *tests):
        (tmp_path / "expected.toml").write_text(expected_text)
        options = ["--suite", suite_directory, "--expected", tmp_path / "expected.toml"]
        command = [sys.executable, "-m", "testkit.lld_suite", *options, "--run-directory", tmp_path / "runs", *tests]
        return tools.run(*command, cwd=tools.REPOSITORY_ROOT, check=False)

    return run_with_expectations


def test_runner_fails_unless_the_differences_are_exactly_the_expected_ones(run_suite, tmp_path):
    process = run_suite(EXPECTED)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.splitlines()[:3] == [
        "tests: 2 run, 1 pass, 1 unsupported",
        "link commands: 8 run, 2 end differently",
        "images: 4 compared, 1 differ",
    ]

    control_script = tmp_path / "runs/nested/different.s/control/script"
    modification_time = control_script.stat().st_mtime_ns
    process = run_suite(EXPECTED.replace("[5]", "[3]").replace("lld-only", "ld64-refuses"), "nested/different.s")
    assert process.returncode == 1
    assert sorted(line for line in process.stdout.splitlines() if line.startswith("nested/")) == [
        "nested/different.s:2: outcome: not confirmed by Apple's ld64",
        "nested/different.s:3: header: vanished",
        "nested/different.s:5: header: unexpected",
    ]
    assert control_script.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("status", "stderr"), [(139, ""), (1, "Traceback (most recent call last):"), (1, "probelink: internal error: bug")]
)
def test_crash_is_a_difference_even_if_the_control_fails(tmp_path, status, stderr):
    for run_name, results in {"control": (1, "error"), "probelink": (status, stderr)}.items():
        (tmp_path / run_name / "7.1").mkdir(parents=True)
        (tmp_path / run_name / "failed-lines").touch()
        for file_name, value in zip(("status", "stderr"), results, strict=True):
            (tmp_path / run_name / "7.1" / file_name).write_text(str(value))
    assert list(compare_records("a.s", tmp_path).differences) == [Difference("a.s", 7, "crash")]
    (tmp_path / "expected.toml").write_text('[known.crash]\n"a.s" = [7]')
    with pytest.raises(ValueError, match="the kind is not one of"):
        read_expectations(tmp_path / "expected.toml")


def test_documentation_explains_exactly_the_listed_reasons():
    documentation = (tools.REPOSITORY_ROOT / "docs/lld-suite.md").read_text().partition("## Results")[2]
    documented_reasons = set(re.findall(r"^\| `([a-z0-9-]+)` \|", documentation, re.MULTILINE))
    assert documented_reasons == set(read_expectations(EXPECTED_PATH).values())
