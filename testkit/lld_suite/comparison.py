"""Runs one test with both linkers, and lists the differences between the two runs."""

import fcntl
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from testkit import structure, tools
from testkit.lld_suite.execution import WRAPPER_DIRECTORY, read_failures, read_link, read_links, run_commands
from testkit.lld_suite.run_lines import read_commands


class Difference(NamedTuple):
    """A difference in the RUN line that starts at `line` of `test`.

    `kind` is "outcome" if a link ends differently, "check" if the RUN line fails although its links end alike, or an
    element of `structure.KINDS` if the outputs of a link differ. The kinds "crash" and "control" (a RUN line fails with
    ld64.lld) are never expected.
    """

    test: str
    line: int
    kind: str


@dataclass
class Comparison:
    """The result of one test. `differences` maps each difference to its description."""

    test: str
    link_count: int = 0
    differing_link_count: int = 0
    image_count: int = 0  # the number of outputs that the structural diff compared
    is_passing: bool = False  # every RUN line succeeds with probelink
    differences: dict[Difference, str] = field(default_factory=dict)
    confirmed_lines: set[int] = field(default_factory=set)  # the lines in which Apple's ld64 ends as probelink does

    def add_difference(self, line, kind, description):
        difference = Difference(self.test, line, kind)
        self.differences[difference] = self.differences.get(difference, "") + description.rstrip("\n") + "\n"


def run_control(commands, test_path, test_directory):
    """Run `commands` with ld64.lld, unless `test_directory` has the records of an identical run."""
    lld_stat = tools.get_llvm_tool("ld64.lld").stat()
    wrappers = [path.read_bytes() for path in sorted(WRAPPER_DIRECTORY.iterdir())]
    inputs = (commands, test_path.read_bytes(), wrappers, structure.LLD_OPTIONS, lld_stat.st_size, lld_stat.st_mtime)
    digest, digest_path = hashlib.sha256(ascii(inputs).encode()).hexdigest(), test_directory / "control/digest"
    if not digest_path.exists() or digest_path.read_text() != digest:
        run_commands(commands, test_directory / "work", test_directory / "control")
        digest_path.write_text(digest)


def compare_test(suite_directory, run_directory, apple_ld64, test):
    """Run `test` with both linkers in a subdirectory of `run_directory`, and return a Comparison."""
    test_directory = run_directory / test
    test_directory.mkdir(parents=True, exist_ok=True)
    # Both runs use one work directory, because its path appears in install names and in the debug map.
    work_directory = test_directory / "work"
    commands = read_commands(suite_directory, test, work_directory / f"{Path(test).name}.tmp")
    with open(test_directory / "lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        run_control(commands, suite_directory / test, test_directory)
        run_commands(commands, work_directory, test_directory / "probelink", test_directory / "control", apple_ld64)
        return compare_records(test, test_directory)


def compare_records(test, test_directory):
    control_links, links = read_links(test_directory / "control"), read_links(test_directory / "probelink")
    failures = read_failures(test_directory / "probelink")
    comparison = Comparison(test, link_count=len(control_links), is_passing=not failures)
    for line, output in read_failures(test_directory / "control").items():
        comparison.add_difference(line, "control", output)
    for (line, index), control_link in control_links.items():
        link = links.get((line, index))
        if not link or link.outcome != control_link.outcome:
            compare_outcomes(comparison, line, link, control_link)
            failures.pop(line, None)
        elif (link.directory / "output").exists():
            compare_images(comparison, line, link, control_link)
    for line, output in failures.items():
        comparison.add_difference(line, "check", output)
    return comparison


def compare_outcomes(comparison, line, link, control_link):
    """Record a link that ends differently. `link` is None if an earlier command of the RUN line prevented it."""
    comparison.differing_link_count += 1
    links = {"ld64.lld": control_link, "probelink": link}
    if link and (link.directory / "ld64-status").exists():
        links["Apple's ld64"] = apple_link = read_link(link.directory, "ld64-")
        if apple_link.outcome == link.outcome and "unknown option" not in apple_link.stderr:
            comparison.confirmed_lines.add(line)
    for name, each in links.items():
        description = f"{name}: {each.outcome}\n{each.stderr}" if each else f"{name}: not run"
        comparison.add_difference(line, "crash" if link and link.outcome == "crash" else "outcome", description)


def compare_images(comparison, line, link, control_link):
    comparison.image_count += 1
    directory, *arguments = os.fsdecode((link.directory / "arguments").read_bytes()).split("\0")
    input_paths = [Path(directory, argument) for argument in arguments if argument.endswith(".o")]
    input_paths = [path for path in input_paths if path.is_file() and path.stat().st_size]
    for message in structure.diff(link.directory / "output", control_link.directory / "output", inputs=input_paths):
        comparison.add_difference(line, message.partition(":")[0], message)
