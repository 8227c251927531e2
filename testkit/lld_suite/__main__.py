"""The command `python -m testkit.lld_suite [TEST...]`."""

import argparse
import os
import sys
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from testkit import packages, structure, tools
from testkit.debian import download_debian_source
from testkit.lld_suite.comparison import compare_test
from testkit.lld_suite.expectations import EXPECTED_PATH, list_violations, read_expectations
from testkit.lld_suite.run_lines import find_tests, is_supported

MAX_DESCRIPTION_LINES = 12


def fetch_suite():
    """Return the cached directory `lld/test/MachO` of Debian's source package of LLVM 22."""

    def extract_suite(directory):
        tarball_path = download_debian_source("llvm-toolchain-22", directory, "bookworm-security")
        download_paths = list(directory.iterdir())
        options = ["--no-same-owner", "--strip-components=3", "--wildcards", "--no-wildcards-match-slash"]
        tools.run("tar", "-xf", tarball_path, *options, "*/lld/test/MachO", cwd=directory)
        for path in download_paths:
            path.unlink()

    return packages.get_cached_directory("lld-suite-source", extract_suite) / "MachO"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m testkit.lld_suite", description=sys.modules[__package__].__doc__)
    parser.add_argument("tests", nargs="*", metavar="TEST", help="a path relative to the suite (default: all tests)")
    parser.add_argument("--verbose", action="store_true", help="also print the expected differences")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count(), help="the number of concurrent tests")
    parser.add_argument("--suite", type=Path, help="the directory of the tests (default: download lld's)")
    parser.add_argument("--expected", type=Path, default=EXPECTED_PATH, help="the list of expected differences")
    parser.add_argument(
        "--run-directory",
        type=Path,
        default=packages.CACHE_DIRECTORY / "lld-suite-runs",
        help="the directory for each test's files, records and cached control run (default: %(default)s)",
    )
    return parser.parse_args()


def print_difference(label, difference, description):
    lines = description.splitlines()[:MAX_DESCRIPTION_LINES]
    print(f"{difference.test}:{difference.line}: {difference.kind}: {label}")
    print(textwrap.indent("\n".join(lines), "    "), flush=True)


def print_summary(comparisons, unsupported_count, expectations):
    differences = [difference for comparison in comparisons for difference in comparison.differences]
    differing_images = {(test, line) for test, line, kind in differences if kind in structure.KINDS}

    def sum_field(name):
        return sum(getattr(comparison, name) for comparison in comparisons)

    print(f"tests: {len(comparisons)} run, {sum_field('is_passing')} pass, {unsupported_count} unsupported")
    print(f"link commands: {sum_field('link_count')} run, {sum_field('differing_link_count')} end differently")
    print(f"images: {sum_field('image_count')} compared, {len(differing_images)} differ")
    counts = Counter((expectations.get(difference, "UNEXPECTED"), difference.kind) for difference in differences)
    for (reason, kind), line_count in sorted(counts.items()):
        print(f"  {line_count:4} {kind}: {reason}")


def main():
    arguments = parse_arguments()
    suite_directory = arguments.suite.resolve() if arguments.suite else fetch_suite()
    expectations, all_tests = read_expectations(arguments.expected), find_tests(suite_directory)
    supported_tests = [test for test in all_tests if is_supported(suite_directory / test)]
    if unknown_tests := {*arguments.tests, *(difference.test for difference in expectations)} - {*supported_tests}:
        sys.exit(f"{suite_directory} has no supported test named {', '.join(sorted(unknown_tests))}")
    run_test = partial(compare_test, suite_directory, arguments.run_directory.resolve(), packages.fetch_apple_ld64())
    comparisons, violation_count = [], 0
    with ProcessPoolExecutor(arguments.jobs) as executor:
        for comparison in executor.map(run_test, arguments.tests or supported_tests):
            comparisons.append(comparison)
            for difference, description in comparison.differences.items():
                if arguments.verbose and difference in expectations:
                    print_difference(expectations[difference], difference, description)
            for violation in list_violations(comparison, expectations):
                print_difference(*violation)
                violation_count += 1
    print_summary(comparisons, 0 if arguments.tests else len(all_tests) - len(supported_tests), expectations)
    return 1 if violation_count else 0


if __name__ == "__main__":
    sys.exit(main())
