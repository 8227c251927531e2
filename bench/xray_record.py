"""Compares the recording overhead of probelink's runtime and compiler-rt's on SQLite: `python -m bench xray_record`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench.xray import TABLE_ROW_COUNT, compile_sqlite_objects
from probelink.xray.flags import link_flags
from testkit.timing import Command, format_markdown_table, measure_commands
from testkit.tools import SOURCE_DIRECTORY, get_llvm_tool, run

# compiler-rt's flight data recorder (FDR) mode can be started only through its API, not through XRAY_OPTIONS.
FDR_INITIALIZER_SOURCE = r"""
#include <stdlib.h>
#include <xray/xray_log_interface.h>
__attribute__((constructor)) static void start_fdr_logging() {
  if (__xray_log_select_mode("xray-fdr") || __xray_log_init_mode("xray-fdr", getenv("FDR")) != XRAY_LOG_INITIALIZED)
    abort();
  __xray_patch();
  atexit([] { __xray_log_finalize(), __xray_log_flushLog(); });
}
"""
EVENT_COUNTER_SOURCE = r"""
#include <stdio.h>
#include <xray/xray_interface.h>
static long event_count;
static void count_event(int32_t function_id, enum XRayEntryType kind) { event_count++; }
__attribute__((constructor)) static void install_handler(void) { __xray_set_handler(count_event), __xray_patch(); }
__attribute__((destructor)) static void print_event_count(void) { printf("%ld\n", event_count); }
"""
FDR_BUFFER_SIZE = 1 << 16
FDR_BYTES_PER_EVENT = 9  # an 8-byte function record, plus a margin for metadata records


def compile_source(source_path: Path, contents: str) -> Path:
    """Write `contents` to `source_path`, compile it, and return the path of the object file."""
    source_path.write_text(contents)
    object_path = source_path.with_suffix(".o")
    run(get_llvm_tool("clang"), "-O2", "-c", source_path, "-o", object_path)
    return object_path


def link_sqlite(output_path: Path, flags: list[str], *extra_objects: Path) -> Path:
    run(get_llvm_tool("clang++"), *compile_sqlite_objects(), *extra_objects, *flags, "-o", output_path)
    return output_path


def wrap_in_new_directory(parent_name: str, *command: str | Path) -> Command:
    """Return a command that runs `command` in a new subdirectory of `parent_name`.

    Each run writes its log to an empty directory, so its time does not include deleting an earlier run's log.
    """
    return ["sh", "-c", f'mkdir -p {parent_name}/$$ && cd {parent_name}/$$ && exec "$@"', "sh", *command]


def count_events(directory: Path, runtime_flags: list[str], workload_arguments: list[str]) -> int:
    counter_object = compile_source(directory / "counter.c", EVENT_COUNTER_SOURCE)
    return int(run(link_sqlite(directory / "counter", runtime_flags, counter_object), *workload_arguments).stdout)


def build_commands(
    directory: Path, runtime_flags: list[str], event_count: int, include_basic_mode: bool
) -> dict[str, list[str | Path]]:
    """Link the benchmark programs in `directory`, and return the command of each recorder by its table label."""
    program = link_sqlite(directory / "probelink_runtime", runtime_flags)
    fdr_object = compile_source(directory / "fdr.cpp", FDR_INITIALIZER_SOURCE)
    fdr_program = link_sqlite(directory / "fdr", ["-fxray-instrument"], fdr_object)
    # These options give FDR enough buffers for every event, and disable its filter for short calls.
    buffer_count = event_count * FDR_BYTES_PER_EVENT // FDR_BUFFER_SIZE
    fdr_options = f"FDR=func_duration_threshold_us=0:buffer_size={FDR_BUFFER_SIZE}:buffer_max={buffer_count}"
    record_command = [sys.executable, "-m", "probelink", "xray", "record"]
    xray_options = "XRAY_OPTIONS=patch_premain=true xray_mode=xray-basic"
    commands: dict[str, list[str | Path]] = {
        "untraced": [program],
        "probelink's runtime, started by XRAY_OPTIONS": ["env", xray_options, program],
        "probelink xray record": [*record_command, "--", program],
        "probelink xray record --keep-last 8": [*record_command, "--keep-last", "8", "--", program],
        "xray-fdr": ["env", fdr_options, fdr_program],
        "xray-fdr, log never written": ["env", f"{fdr_options}:no_file_flush=true", fdr_program],
    }
    if include_basic_mode:
        basic_program = link_sqlite(directory / "basic", ["-fxray-instrument"])
        commands["xray-basic"] = ["env", xray_options, "XRAY_BASIC_OPTIONS=func_duration_threshold_us=0", basic_program]
    return commands


def compare_recorders(
    directory: Path, round_count: int, run_count: int, include_basic_mode: bool
) -> list[list[object]]:
    """Time each recorder `run_count` times on `round_count` rounds of the workload, and return the table rows."""
    workload_arguments = [str(TABLE_ROW_COUNT), str(round_count)]
    runtime_flags = link_flags(compiler=str(get_llvm_tool("clang")))
    event_count = count_events(directory, runtime_flags, workload_arguments)
    commands = build_commands(directory, runtime_flags, event_count, include_basic_mode)
    wrapped_commands = {
        label: wrap_in_new_directory(f"run{index}", *command, *workload_arguments)
        for index, (label, command) in enumerate(commands.items())
    }
    environment = {**os.environ, "PYTHONPATH": str(SOURCE_DIRECTORY)}
    timings = measure_commands(wrapped_commands, run_count, directory, environment)
    baseline_seconds = timings["untraced"].best_seconds
    ns_per_event = {
        label: (timing.best_seconds - baseline_seconds) / event_count * 1e9 for label, timing in timings.items()
    }
    table_rows: list[list[object]] = []
    for index, (label, timing) in enumerate(timings.items()):
        log_size = max((log_path.stat().st_size for log_path in directory.glob(f"run{index}/*/*")), default=0)
        table_rows.append(
            [
                f"{event_count:,}",
                label,
                f"{timing.best_seconds:.3f}",
                f"{ns_per_event[label]:.1f}",
                f"{ns_per_event[label] / ns_per_event['xray-fdr']:.2f}",
                f"{log_size / event_count:.2f}",
                f"{timing.peak_mib:.0f}",
            ]
        )
    return table_rows


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench xray_record", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="the number of timed runs of each command")
    parser.add_argument("--rounds", type=int, nargs="+", default=[1, 10], help="the workload repetitions in one run")
    parser.add_argument("--basic", action="store_true", help="also time the slow xray-basic mode, for --rounds 1 only")
    options = parser.parse_args(arguments)
    table_rows = []
    for round_count in options.rounds:
        include_basic_mode = options.basic and round_count == 1
        with tempfile.TemporaryDirectory() as directory:
            table_rows += compare_recorders(Path(directory), round_count, options.runs, include_basic_mode)
    column_titles = ["Events", "Recorder", "Best s", "ns per event", "Ratio to xray-fdr", "Bytes per event", "Peak MiB"]
    print(format_markdown_table(column_titles, table_rows))
    return 0
