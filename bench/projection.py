"""Prints the critical path of a link from its time trace, and projects its time on 8 and on 16 cores."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from bench.workloads import (
    add_probelink_argument,
    add_workload_arguments,
    get_workload_directory,
    parse_workload_arguments,
)
from testkit.critical_path import Pass, measure_start_and_exit, project_total_time, read_passes
from testkit.timing import format_markdown_table, measure_commands
from testkit.tools import run

CORE_COUNTS = (8, 16)
UNLIMITED_CORE_COUNT = sys.maxsize
MIN_ROW_FRACTION = 0.005  # a pass or region with a smaller share of the critical path has no row of its own
ASSUMPTIONS = """\
The projected times are a model, not measurements. It assumes that:
- each task takes the CPU time that it took here, so memory bandwidth, page faults and the GIL limit nothing further;
- tasks start in order on the first idle core, and all cores are as fast as these;
- starting threads, the time outside parallel regions, and the interpreter's start and exit take as long as here."""

type Passes = dict[str, Pass]


def trace_link(command: list[str | Path], directory: Path, trace_path: Path) -> Passes:
    """Run the link `command` in `directory`, and return its passes, including the start and exit of the process."""
    spawn_time = time.time()
    run(*command, f"--time-trace={trace_path}", cwd=directory)
    exit_time, trace = time.time(), json.loads(trace_path.read_text())
    return measure_start_and_exit(trace, spawn_time, exit_time) | read_passes(trace)


def project_workload(workload: str, options: argparse.Namespace) -> tuple[list[str], Passes]:
    """Return the summary row of `workload`, and its passes when the work is split for the largest core count."""
    directory, local_core_count = get_workload_directory(workload), os.process_cpu_count()
    with tempfile.TemporaryDirectory() as output_directory:
        command = [options.probelink, "@link.rsp", *options.flags, "-o", Path(output_directory, "output")]
        if (measurement := measure_commands({workload: command}, options.runs, directory)[workload]).error:
            sys.exit(f"{workload}: {measurement.error}")
        times = [measurement.median_seconds * 1000]
        for core_count in (local_core_count, *CORE_COUNTS):
            # The thread count determines how the work is split into tasks, so each core count needs its own traces.
            traced_command, trace_path = [*command, f"--threads={core_count}"], Path(output_directory, "trace")
            runs = [trace_link(traced_command, directory, trace_path) for _ in range(options.runs)]
            median_run = sorted(runs, key=lambda passes: project_total_time(passes, core_count))[len(runs) // 2]
            times.append(project_total_time(median_run, core_count))
    times += [project_total_time(median_run, UNLIMITED_CORE_COUNT), sum_serial_time(median_run)]
    return [workload, *(f"{milliseconds:.1f}" for milliseconds in times)], median_run


def sum_serial_time(passes: Passes) -> float:
    return sum(link_pass.serial_time for link_pass in passes.values())


def format_pass_table(passes: Passes, min_time: float) -> str:
    shown_passes, other_passes = {}, Pass()
    for name, link_pass in sorted(passes.items(), key=lambda item: -item[1].project_time(UNLIMITED_CORE_COUNT)):
        if link_pass.project_time(UNLIMITED_CORE_COUNT) >= min_time:
            shown_passes[name] = link_pass
        else:
            other_passes.serial_time += link_pass.serial_time
            other_passes.regions += link_pass.regions
    rows = []
    for name, link_pass in {**shown_passes, "(other passes)": other_passes}.items():
        work = sum(region.work for region in link_pass.regions)
        times = [link_pass.project_time(UNLIMITED_CORE_COUNT), link_pass.serial_time, work]
        rows.append([name, *(f"{milliseconds:.1f}" for milliseconds in times)])
    return format_markdown_table(["Pass", "Critical path ms", "Serial ms", "CPU ms in parallel regions"], rows)


def format_region_table(passes: Passes, min_time: float) -> str:
    rows = []
    for pass_name, link_pass in passes.items():
        for region in link_pass.regions:
            if region.tasks and region.project_time(UNLIMITED_CORE_COUNT) >= min_time:
                longest_task = max(region.tasks, key=lambda task: task.project_time(UNLIMITED_CORE_COUNT))
                times = [longest_task.project_time(UNLIMITED_CORE_COUNT), region.work, region.overhead]
                rows.append([pass_name, len(region.tasks), longest_task.name, *(f"{value:.1f}" for value in times)])
    header = ["Parallel region in", "Tasks", "Longest task", "Its ms", "CPU ms of all tasks", "Overhead ms"]
    return format_markdown_table(header, rows)


def print_critical_path(title: str, passes: Passes) -> None:
    min_time = MIN_ROW_FRACTION * project_total_time(passes, UNLIMITED_CORE_COUNT)
    print(f"## {title}", format_pass_table(passes, min_time), format_region_table(passes, min_time), "", sep="\n\n")


def report_trace_file(trace_path: Path) -> None:
    try:
        passes = read_passes(json.loads(trace_path.read_text()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"{trace_path}: cannot read a time trace of probelink: {error!r}")
    print_critical_path(str(trace_path), passes)
    for core_count in CORE_COUNTS:
        projected_time = project_total_time(passes, core_count)
        print(f"Projected on {core_count} cores, without the interpreter's start and exit: {projected_time:.1f} ms")


def report_workloads(options: argparse.Namespace) -> None:
    rows = []
    for workload in options.workloads:
        print(f"tracing {workload}", file=sys.stderr)
        row, passes = project_workload(workload, options)
        print_critical_path(f"{workload}, split for {CORE_COUNTS[-1]} threads", passes)
        rows.append(row)
    header = ["Workload", "Measured ms", f"Model on these {os.process_cpu_count()} cores"]
    header += [*(f"Projected on {core_count} cores" for core_count in CORE_COUNTS), "Critical path", "Serial"]
    print("## Projection", format_markdown_table(header, rows), sep="\n\n")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench projection", description=__doc__)
    add_workload_arguments(parser, default_run_count=5)
    add_probelink_argument(parser)
    parser.add_argument("--trace", type=Path, metavar="FILE", help="read this trace instead of linking workloads")
    options = parse_workload_arguments(parser, arguments)
    if options.trace:
        report_trace_file(options.trace)
    else:
        report_workloads(options)
    print(f"\n{ASSUMPTIONS}")
