"""Times ld64.probelink, ld64.lld and Apple's ld64, and probelink on one and on two threads.

Each ratio is the other linker's measurement divided by probelink's, so a ratio above 1 favors probelink.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.chart import render_chart
from bench.workloads import (
    add_probelink_argument,
    add_workload_arguments,
    get_workload_directory,
    parse_workload_arguments,
)
from testkit import packages
from testkit.apple_ld64 import compare_workload_links
from testkit.timing import (
    Measurement,
    compute_paired_ratios,
    format_comparison_table,
    format_markdown_table,
    format_median,
    measure_commands,
)
from testkit.tools import get_llvm_tool

# Maps each peer to a function that returns its path, so that ld64 is downloaded only if it is used.
PEERS = {"lld": lambda: get_llvm_tool("ld64.lld"), "ld64": packages.fetch_apple_ld64}
LINKER_NAMES = ["probelink", *PEERS]

type Results = dict[str, dict[str, Measurement]]


def time_links(
    workload: str, linkers: dict[str, list[str | Path]], options: argparse.Namespace
) -> dict[str, Measurement]:
    """Time `workload` with each of `linkers`, which maps a name to an executable and its first arguments."""
    with tempfile.TemporaryDirectory() as output_directory:
        commands = {
            name: [*linker, "@link.rsp", *options.flags, "-o", Path(output_directory, name)]
            for name, linker in linkers.items()
        }
        return measure_commands(commands, options.runs, get_workload_directory(workload))


def format_scaling_table(results: Results) -> str:
    header = ["Workload", "One thread, s (quartiles)", "Two threads, s (quartiles)", "Speedup (quartiles)"]
    rows = []
    for workload, measurements in results.items():
        one_thread, two_threads = measurements.values()
        cells = [timing.error or format_median(timing.wall_seconds, 3) for timing in (one_thread, two_threads)]
        has_error = one_thread.error or two_threads.error
        speedup = "" if has_error else format_median(compute_paired_ratios(one_thread, two_threads), 2, "x")
        rows.append([workload, *cells, speedup])
    return format_markdown_table(header, rows)


def report_times(options: argparse.Namespace) -> bool:
    """Print the tables and write the chart. Return whether every link of probelink succeeded."""
    linkers = {name: [PEERS[name]() if name in PEERS else options.probelink] for name in options.linker or LINKER_NAMES}
    threaded_linkers = {str(count): [options.probelink, f"--threads={count}"] for count in (1, 2)}
    results: Results = {}
    scaling_results: Results = {}
    for workload in options.workloads:
        print(f"timing {workload}", file=sys.stderr)
        results[workload] = time_links(workload, linkers, options)
        if options.scaling and "probelink" in linkers:
            scaling_results[workload] = time_links(workload, threaded_linkers, options)
    print(format_comparison_table(results))
    if scaling_results:
        print(f"\n{format_scaling_table(scaling_results)}")
    if options.chart:
        options.chart.write_text(render_chart(results))
    all_measurements = [*results.values(), *scaling_results.values()]
    return not any(timing.error for row in all_measurements for name, timing in row.items() if name not in PEERS)


def report_differences(workload: str, flags: list[str]) -> bool:
    """Print the differences from the link of Apple's ld64 that no rule justifies. Return whether there are none."""
    with tempfile.TemporaryDirectory() as output_directory:
        comparison = compare_workload_links(get_workload_directory(workload), output_directory, flags)
    differences = comparison.differences or ([] if comparison.has_images else ["a link failed"])
    print("\n".join(f"{workload}: {line}" for line in differences or ["no differences"]), flush=True)
    return not differences


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench link", description=__doc__)
    add_workload_arguments(parser, default_run_count=11)
    add_probelink_argument(parser)
    add_argument = parser.add_argument
    add_argument("--linker", action="append", choices=LINKER_NAMES, help="a linker to time; the first is the baseline")
    add_argument("--no-scaling", dest="scaling", action="store_false", help="do not compare one thread with two")
    add_argument("--diff", action="store_true", help="compare probelink's output with ld64's instead of timing")
    add_argument("--chart", type=Path, metavar="SVG", help="also write a bar chart of the link times to SVG")
    return parse_workload_arguments(parser, arguments)


def main(arguments: list[str]) -> int:
    """Return 1 if probelink fails to link a workload or if --diff finds a difference, and otherwise 0."""
    options = parse_arguments(arguments)
    if options.diff:
        successes = [report_differences(workload, options.flags) for workload in options.workloads]
        return 0 if all(successes) else 1
    return 0 if report_times(options) else 1
