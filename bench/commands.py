"""Times the commands that no other benchmark covers, and in-process links through the Python API."""

import argparse
import contextlib
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import probelink
from bench.order import read_sqlite_traces, write_profile
from bench.xray import compile_sqlite_objects
from testkit import profgen_programs, workloads
from testkit.dtrace_inputs import fetch_xcode_node
from testkit.timing import Command, format_comparison_table, format_markdown_table, format_median, measure_commands
from testkit.tools import get_llvm_tool, run

PROBELINK_PATH = Path(sys.executable).with_name("probelink")
API_WORKLOADS = ["lua-arm64", "skia-arm64", "llvm23"]

# The arguments for probelink, and the equivalent LLVM command if one is available on Linux.
type BenchmarkCase = tuple[Command, Command | None]


def write_provider_file(directory: Path, probe_count: int) -> Path:
    probes = "".join(f"  probe step__{index}(int, const char *);\n" for index in range(probe_count))
    path = directory / f"{probe_count}.d"
    path.write_text(f"provider app {{\n{probes}}};\n")
    return path


def prepare_dtrace_cases(directory: Path) -> dict[str, BenchmarkCase]:
    cases: dict[str, BenchmarkCase] = {}
    for probe_count in (10, 1000, 10_000):
        arguments = ["dtrace", "header", write_provider_file(directory, probe_count), "-o", "h"]
        cases[f"dtrace header, {probe_count:,} probes"] = arguments, None
    cases["dtrace list, Node 16"] = ["dtrace", "list", fetch_xcode_node("arm64")], None
    return cases


def prepare_sqlite_cases(directory: Path) -> dict[str, BenchmarkCase]:
    probed_binary = profgen_programs.get_sampled_sqlite() / "program"
    profile_path = write_profile(directory / "p.profdata", read_sqlite_traces())
    run(get_llvm_tool("clang"), *compile_sqlite_objects(), "-fxray-instrument", "-lm", "-o", directory / "sleds")
    workload_directory = workloads.build_workload("sqlite-ordering")
    run(get_llvm_tool("ld64.lld"), "@link.rsp", "-o", directory / "sqlite", cwd=workload_directory)
    dump_flags = ["--show-disassembly-only", "--show-pseudo-probe", "--perfscript=/dev/null", "--output=/dev/null"]
    return {
        "order, SQLite": (
            ["order", "--profile", profile_path, "sqlite", "-o", "o"],
            [get_llvm_tool("llvm-profdata"), "order", profile_path],
        ),
        "xray extract, SQLite": (
            ["xray", "extract", "-s", "sleds"],
            [get_llvm_tool("llvm-xray"), "extract", "-s", "sleds"],
        ),
        "pseudo dump, SQLite": (
            ["pseudo", "dump", probed_binary],
            [get_llvm_tool("llvm-profgen"), "--binary", probed_binary, *dump_flags],
        ),
        "pseudo check, SQLite": (["pseudo", "check", probed_binary], None),
        "pseudo repair, SQLite": (["pseudo", "repair", probed_binary, "-o", "repaired"], None),
    }


def time_commands(directory: Path, run_count: int) -> str:
    """Time each benchmark case `run_count` times in `directory`, and return a Markdown table."""
    cases = prepare_dtrace_cases(directory) | prepare_sqlite_cases(directory)
    results = {}
    for case_name, (probelink_arguments, reference_command) in cases.items():
        commands: dict[str, Command] = {"probelink": [PROBELINK_PATH, *probelink_arguments]}
        if reference_command:
            commands[Path(reference_command[0]).name] = reference_command
        results[case_name] = measure_commands(commands, run_count, directory)
    return format_comparison_table(results)


def time_api_links(directory: Path, run_count: int) -> str:
    """Time `probelink.link` and an ld64.lld process on each of API_WORKLOADS, and return a Markdown table."""
    rows = []
    for workload in API_WORKLOADS:
        with contextlib.chdir(workloads.build_workload(workload)):
            link_workload = partial(probelink.link, "@link.rsp", "-w", "-o", directory / "api")
            lld_command = [get_llvm_tool("ld64.lld"), "@link.rsp", "-o", directory / "lld"]
            functions = link_workload, partial(run, *lld_command)
            _, *rounds = ([timeit.timeit(function, number=1) for function in functions] for _ in range(run_count + 1))
        api_seconds, lld_seconds = zip(*rounds, strict=True)  # the first round only warms the caches
        ratios = [lld_time / api_time for api_time, lld_time in rounds]
        rows.append(
            [workload, format_median(api_seconds, 3), format_median(lld_seconds, 3), format_median(ratios, 2, "x")]
        )
    header = ["Workload", "probelink.link, median s (quartiles)", "ld64.lld", "Time ratio (quartiles)"]
    return format_markdown_table(header, rows)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench commands", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="the number of timed runs (default: %(default)s)")
    run_count = parser.parse_args(arguments).runs
    with tempfile.TemporaryDirectory() as directory:
        print(time_commands(Path(directory), run_count), time_api_links(Path(directory), run_count), sep="\n\n")
    return 0
