"""Compares probelink and llvm-xray at reading XRay traces of SQLite: `python -m bench xray`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from probelink.xray.flags import link_flags
from testkit.packages import fetch_sqlite_source, get_cached_directory
from testkit.timing import Command, Measurement, format_comparison_table, measure_commands
from testkit.tools import get_llvm_tool, run, run_probelink

PROBELINK_PATH = Path(sys.executable).with_name("probelink")
# The number of table rows and of repetitions in each workload. The logs have about 2.5, 7.6 and 76 million events.
WORKLOAD_SIZES = {"small": (6_200, 1), "medium": (21_000, 1), "large": (21_000, 10)}
INSTRUMENT_FLAGS = ["-O2", "-fxray-instrument", "-fxray-instruction-threshold=1"]
BASIC_MODE_ENVIRONMENT = {
    "XRAY_OPTIONS": "patch_premain=true xray_mode=xray-basic",
    "XRAY_BASIC_OPTIONS": "func_duration_threshold_us=0 max_stack_depth=1024",
}
BASIC_RECORD_SIZE = 32  # The file header has the same size as a record.

# These file names are relative to the working directory.
LLVM_PROGRAM = "llvm-program"
NATIVE_PROGRAM = "native-program"
BASIC_LOG = "basic.xray"
NATIVE_LOG = "native.xray"
BASIC_LOG_ARGUMENTS = ["-m", LLVM_PROGRAM, BASIC_LOG]

COMMON_COMMANDS = [
    "account",
    "stack",
    "graph",
    "graph -e 99p -v med",
    "convert -y -f trace_event",
    "convert -y -f yaml",
    "convert -f raw",
]
PROBELINK_ONLY_COMMANDS = ["convert -f perfetto", "report"]
VERIFIED_COMMANDS = ["account -f csv", "stack", "graph -e sum -v 99p"]  # the two tools must print the same lines
FOLDED_STACKS_COMMAND = ["stack", "--all-stacks", "--aggregate-threads", "--aggregation-type=count"]
MAIN_SOURCE = r"""
#include <stdlib.h>
#include "sqlite3.h"
int main(int argc, char **argv) {
  for (int round = 0; round < atoi(argv[2]); round++) {
    sqlite3 *db;
    char *sql = sqlite3_mprintf(
        "create table t(id integer primary key, name text, score real); create index by_name on t(name);"
        "with recursive n(i) as (select 1 union all select i + 1 from n where i < %d)"
        "  insert into t select i, printf('name %%d', i * 7919 %% 10007), i * 0.37 from n;"
        "select name, count(*), avg(score) from t group by name order by 3;"
        "update t set score = score + 1 where id %% 3 = 0; delete from t where name like '%%77%%';", atoi(argv[1]));
    if (sqlite3_open(":memory:", &db) || sqlite3_exec(db, sql, 0, 0, 0) || sqlite3_close(db)) return 1;
    sqlite3_free(sql);
  }
  return 0;
}
"""


def compile_sqlite_objects() -> list[Path]:
    """Return the instrumented objects of SQLite and of the workload, compiling them on first use."""

    def compile_objects(directory: Path) -> None:
        (directory / "main.c").write_text(MAIN_SOURCE)
        sqlite_directory = fetch_sqlite_source()
        flags = [*INSTRUMENT_FLAGS, "-I", sqlite_directory, "-c"]
        sources = ["main.c", sqlite_directory / "sqlite3.c"]
        subprocess.run([get_llvm_tool("clang"), *flags, *sources], cwd=directory, check=True)

    return sorted(get_cached_directory("xray-reading-sqlite", compile_objects).glob("*.o"))


def record_logs(directory: Path, row_count: int, round_count: int) -> None:
    """Link the workload with each runtime in `directory`, and record BASIC_LOG and NATIVE_LOG there."""
    clang = get_llvm_tool("clang")
    runtime_flags = {LLVM_PROGRAM: ["-fxray-instrument"], NATIVE_PROGRAM: link_flags(compiler=str(clang))}
    for program, flags in runtime_flags.items():
        run(clang, *compile_sqlite_objects(), *flags, "-lm", "-o", directory / program)
    workload_arguments = [str(row_count), str(round_count)]
    run(f"./{LLVM_PROGRAM}", *workload_arguments, cwd=directory, env=BASIC_MODE_ENVIRONMENT)
    next(directory.glob("xray-log.*")).rename(directory / BASIC_LOG)
    run_probelink("xray", "record", "-o", NATIVE_LOG, "--", f"./{NATIVE_PROGRAM}", *workload_arguments, cwd=directory)


def verify_outputs(directory: Path) -> None:
    """Check that probelink's statistics equal llvm-xray's, and that both logs produce the same stacks."""
    for command in VERIFIED_COMMANDS:
        arguments = [*command.split(), *BASIC_LOG_ARGUMENTS]
        expected = run(get_llvm_tool("llvm-xray"), *arguments, cwd=directory).stdout
        actual = run_probelink("xray", *arguments, "--tail-calls=detach", cwd=directory).stdout
        assert sorted(actual.splitlines()) == sorted(expected.splitlines()), f"{command}: differs from llvm-xray"
    # Tail calls are inferred from the basic log, whereas probelink's runtime records them.
    inferred_stacks, recorded_stacks = (
        sorted(run_probelink("xray", *FOLDED_STACKS_COMMAND, *log_arguments, cwd=directory).stdout.splitlines())
        for log_arguments in (BASIC_LOG_ARGUMENTS, [NATIVE_LOG])
    )
    assert inferred_stacks == recorded_stacks, f"{BASIC_LOG} and {NATIVE_LOG} produce different stacks"


def measure_command(directory: Path, command: str, run_count: int, include_llvm: bool) -> dict[str, Measurement]:
    """Measure `command` in probelink on both logs and, with `include_llvm`, in llvm-xray on the basic log."""
    probelink_command = [PROBELINK_PATH, "xray", *command.split()]
    commands: dict[str, Command] = {
        "probelink, basic log": [*probelink_command, *BASIC_LOG_ARGUMENTS],
        "probelink, native log": [*probelink_command, NATIVE_LOG],
    }
    if include_llvm and command in COMMON_COMMANDS:
        commands["llvm-xray, basic log"] = [get_llvm_tool("llvm-xray"), *command.split(), *BASIC_LOG_ARGUMENTS]
    return measure_commands(commands, run_count, directory)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench xray", description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="the number of times to run each command")
    parser.add_argument(
        "--sizes", nargs="+", choices=WORKLOAD_SIZES, default=list(WORKLOAD_SIZES), help="the log sizes"
    )
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="time only commands with a PREFIX")
    options = parser.parse_args(arguments)
    commands = [
        command for command in COMMON_COMMANDS + PROBELINK_ONLY_COMMANDS if command.startswith(tuple(options.only))
    ]
    results = {}
    for row_count, round_count in map(WORKLOAD_SIZES.__getitem__, options.sizes):
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            record_logs(directory, row_count, round_count)
            include_llvm = round_count == 1  # llvm-xray needs about 1 GB of memory for each round
            if include_llvm:
                verify_outputs(directory)
            event_count = (directory / BASIC_LOG).stat().st_size // BASIC_RECORD_SIZE - 1
            for command in commands:
                label = f"{command}, {event_count / 1e6:.1f} M events"
                results[label] = measure_command(directory, command, options.runs, include_llvm)
    print(format_comparison_table(results))
    return 0
