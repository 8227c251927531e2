"""Compare `probelink profgen` with llvm-profgen, and measure the speedup from a profile of plain samples."""

import argparse
import compileall
import shutil
import sys
import tempfile
from pathlib import Path

from testkit import profgen_programs as programs
from testkit.profgen_programs import PROBE_FLAGS, normalize_profile
from testkit.timing import Measurement, format_comparison_table, measure_commands
from testkit.tools import SOURCE_DIRECTORY, get_llvm_tool, run, run_probelink

# Each mode has the file name of a perf script and a list of profgen options.
MODES = {
    "flat": ("flat.perf", []),
    "context-sensitive": ("stacks.perf", ["--csspgo-preinliner=0"]),
    "pre-inlined": ("stacks.perf", []),
}


def repeat_script(script: Path, copy_count: int, directory: Path) -> Path:
    """Return a file that contains `copy_count` copies of `script`, creating it in `directory` if necessary."""
    if copy_count == 1:
        return script
    with open(directory / "repeated.perf", "wb") as output_file:
        for _ in range(copy_count):
            with open(script, "rb") as input_file:
                shutil.copyfileobj(input_file, output_file)
    return directory / "repeated.perf"


def compare_timings(
    program: Path, script: Path, options: list[str], run_count: int, directory: Path
) -> dict[str, Measurement]:
    """Time both tools, which write `probelink.prof` and `llvm.prof` to `directory`."""
    arguments = ["--binary", program, "--perfscript", script, *options, "-o"]
    commands = {
        "probelink profgen": [Path(sys.executable).with_name("probelink"), "profgen", *arguments, "probelink.prof"],
        "llvm-profgen": [get_llvm_tool("llvm-profgen"), *arguments, "llvm.prof"],
    }
    return measure_commands(commands, run_count, directory)


def are_profiles_equal(directory: Path) -> bool:
    return normalize_profile(directory / "probelink.prof") == normalize_profile(directory / "llvm.prof")


def benchmark_speed(run_count: int, directory: Path) -> int:
    """Print the timings of both tools. Return 1 if their profiles differ without pre-inlining, and 0 otherwise."""
    compileall.compile_dir(SOURCE_DIRECTORY, quiet=1)  # Precompile the bytecode, as an installation does.
    sqlite_directory, containers_directory = (
        programs.get_sampled_sqlite(),
        programs.get_sampled_containers(round_count=100, period=23),
    )
    workloads = [
        ("SQLite", sqlite_directory, 1),
        ("C++", containers_directory, 1),
        ("SQLite ten times", sqlite_directory, 10),
    ]
    results, mismatches = {}, []
    for name, sample_directory, copy_count in workloads:
        for mode, (script_name, options) in MODES.items():
            script = repeat_script(sample_directory / script_name, copy_count, directory)
            label = f"{name}, {mode}, {script.stat().st_size / 1e6:.0f} MB"
            workload_run_count = run_count if copy_count == 1 else 1
            results[label] = compare_timings(
                sample_directory / "program", script, options, workload_run_count, directory
            )
            if mode != "pre-inlined" and not are_profiles_equal(directory):
                mismatches.append(label)
    print(format_comparison_table(results), end="\n\n")
    print(
        f"Profiles differ: {mismatches}" if mismatches else "Without pre-inlining, all profiles equal llvm-profgen's."
    )
    return 1 if mismatches else 0


def benchmark_gain(run_count: int, directory: Path) -> int:
    """Print the run time of each program with and without a profile. The training input is also the timed input."""
    results = {}
    for name, build_program, arguments in [
        ("Lua", programs.build_lua, ["-e", programs.LUA_SCRIPT]),
        ("SQLite", programs.build_sqlite, [programs.format_sql_script(row_count=600_000)]),
    ]:
        probed_program = build_program(directory, *PROBE_FLAGS).rename(directory / "probed")
        record_options = ["-N", "-e", "cpu-clock", "-F", "20000", "-o", "perf.data"]
        run("perf", "record", *record_options, probed_program, *arguments, cwd=directory)
        run_probelink(
            "profgen", "--binary", probed_program, "--perfdata", "perf.data", "-o", "plain.prof", cwd=directory
        )
        profile_flag = f"-fprofile-sample-use={directory}/plain.prof"
        optimized_program = build_program(directory, *PROBE_FLAGS, profile_flag).rename(directory / "optimized")
        baseline_program = build_program(directory, "-O2")
        commands = {
            "-O2 with a cpu-clock profile": [optimized_program, *arguments],
            "-O2": [baseline_program, *arguments],
        }
        results[name] = measure_commands(commands, run_count)
    print(format_comparison_table(results))
    return 0


BENCHMARKS = {"speed": benchmark_speed, "gain": benchmark_gain}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench profgen", description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=list(BENCHMARKS), help="the benchmark to run (default: both)")
    parser.add_argument("--runs", type=int, default=5, help="the number of timed runs per command (default: 5)")
    options = parser.parse_args(arguments)
    names = [options.benchmark] if options.benchmark else list(BENCHMARKS)
    with tempfile.TemporaryDirectory() as directory:
        return max(BENCHMARKS[name](options.runs, Path(directory)) for name in names)
