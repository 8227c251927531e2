"""The workloads and the command-line arguments that the link benchmarks share."""

import argparse
import shlex
import sys
from pathlib import Path

from testkit import app_workload, debug_workload, synthetic_workloads, workloads

# These are not in `workloads.RECIPES`, from which the tests select.
BENCHMARK_ONLY_BUILDERS = {"sdk-app": app_workload.build_workload, "z3-debug": debug_workload.build_workload}
WORKLOAD_GROUPS = {
    "real": [*workloads.RECIPES, *BENCHMARK_ONLY_BUILDERS],
    "synthetic": list(synthetic_workloads.RECIPES),
}
WORKLOAD_NAMES = [*WORKLOAD_GROUPS, *WORKLOAD_GROUPS["real"], *WORKLOAD_GROUPS["synthetic"]]


def get_workload_directory(workload: str) -> Path:
    if workload in BENCHMARK_ONLY_BUILDERS:
        return BENCHMARK_ONLY_BUILDERS[workload]()
    if workload in synthetic_workloads.RECIPES:
        return synthetic_workloads.build_workload(workload)
    return workloads.build_workload(workload)


def add_workload_arguments(parser: argparse.ArgumentParser, default_run_count: int) -> None:
    add_argument = parser.add_argument
    add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"one of {', '.join(WORKLOAD_NAMES)} (default: real)")
    add_argument("--flags", type=shlex.split, default=[], help="additional linker flags, as in --flags=-dead_strip")
    add_argument("--runs", type=int, default=default_run_count, help="timed runs per command (default: %(default)s)")


def add_probelink_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--probelink",
        type=lambda path: Path(path).absolute(),
        default=Path(sys.executable).with_name("ld64.probelink"),
        metavar="PATH",
        help="the ld64.probelink to run (default: the one that is installed beside this interpreter)",
    )


def parse_workload_arguments(
    parser: argparse.ArgumentParser, arguments: list[str], min_run_count: int = 1
) -> argparse.Namespace:
    """Parse and validate `arguments`, and replace each group in `workloads` with its members."""
    options = parser.parse_intermixed_args(arguments)
    if unknown_names := [name for name in options.workloads if name not in WORKLOAD_NAMES]:
        parser.error(f"unknown workload: {', '.join(unknown_names)}")
    if options.runs < min_run_count:
        parser.error(f"--runs must be at least {min_run_count}, not {options.runs}")
    requested_names = options.workloads or ["real"]
    options.workloads = [workload for name in requested_names for workload in WORKLOAD_GROUPS.get(name, [name])]
    return options
