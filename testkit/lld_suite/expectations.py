"""Reads the list of expected differences, and checks the results of a run against it."""

import tomllib
from pathlib import Path

from testkit import structure
from testkit.lld_suite.comparison import Difference

EXPECTED_PATH = Path(__file__).with_name("expected.toml")
EXPECTABLE_KINDS = ("outcome", "check", *structure.KINDS)
APPLE_REASON_PREFIX = "ld64-"  # an outcome with such a reason is expected only if Apple's ld64 has it too


def read_expectations(path):
    """Return {Difference: reason} for the file at `path`, whose tables have the form [REASON.KIND] TEST = [LINE...]."""
    expectations = {}
    for reason, tables in tomllib.loads(path.read_text()).items():
        for kind, lines_by_test in tables.items():
            if kind not in EXPECTABLE_KINDS:
                raise ValueError(f"{path}: [{reason}.{kind}]: the kind is not one of {', '.join(EXPECTABLE_KINDS)}")
            for test, lines in lines_by_test.items():
                expectations |= {Difference(test, line, kind): reason for line in lines}
    return expectations


def list_violations(comparison, expectations):
    """Yield (violation, difference, description) for each way in which `comparison` contradicts `expectations`."""
    for difference, description in comparison.differences.items():
        if difference not in expectations:
            yield "unexpected", difference, description
        elif (
            difference.kind == "outcome"
            and expectations[difference].startswith(APPLE_REASON_PREFIX)
            and difference.line not in comparison.confirmed_lines
        ):
            yield "not confirmed by Apple's ld64", difference, description
    for difference, reason in expectations.items():
        if difference.test == comparison.test and difference not in comparison.differences:
            yield "vanished", difference, f"the listed reason is {reason}\n"
