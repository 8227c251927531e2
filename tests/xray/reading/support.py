"""Runs the commands that read XRay logs, parses their output, and creates logs for them."""

import struct
from pathlib import Path
from typing import NamedTuple

from testkit.tools import get_llvm_tool, run, run_probelink

INSTRUMENT_FLAGS = ["-O2", "-fxray-instrument", "-fxray-instruction-threshold=1"]
LLVM_MODE_ENVIRONMENTS = {
    "basic": {
        "XRAY_OPTIONS": "patch_premain=true xray_mode=xray-basic",
        "XRAY_BASIC_OPTIONS": "func_duration_threshold_us=0 max_stack_depth=1024",
    },
    "fdr": {"FDR": "func_duration_threshold_us=0:buffer_size=4096:buffer_max=1000"},
}

# These constants define LLVM's log format independently of the code under test.
ENTER, EXIT, TAIL_EXIT, ENTER_WITH_ARGUMENT = range(4)
MODE_BASIC, MODE_FDR = range(2)
FILE_HEADER_SIZE = 32
TSC_FLAGS = 3  # The constant_tsc and nonstop_tsc bits are set.
DEFAULT_THREAD_ID = DEFAULT_PROCESS_ID = 7


class Recording(NamedTuple):
    log: Path
    program: Path
    is_native: bool = False

    @property
    def arguments(self):
        """The command line arguments that read the log with function names."""
        return [self.log] if self.is_native else ["-m", self.program, self.log]


def run_xray(*arguments, **options):
    return run_probelink("xray", *arguments, **options)


def run_llvm_xray(*arguments, **options):
    return run(get_llvm_tool("llvm-xray"), *arguments, **options)


def record_with_llvm(directory, program, *arguments, mode="basic"):
    """Run `program`, which is linked with LLVM's runtime, so that it writes a log in `directory`."""
    run(program, *arguments, cwd=directory, env=LLVM_MODE_ENVIRONMENTS[mode])
    return Recording(next(directory.glob("xray-log.*")), program)


def read_folded_stacks(*arguments, aggregation="count"):
    """Run `stack`, and return the call count or self time of each stack. A key is function names joined by spaces."""
    folded_text = run_xray(
        "stack", "--all-stacks", "--aggregate-threads", f"--aggregation-type={aggregation}", *arguments
    ).stdout
    split_lines = (line.rpartition("; ") for line in folded_text.splitlines())
    return {stack.replace(";", " "): int(value) for stack, _, value in split_lines}


def parse_call_counts(account_output):
    """Return the call count of each function in the text output of `account`."""
    return {line.rpartition(": ")[2]: int(line.split()[1]) for line in account_output.splitlines()[2:]}


def pack_file_header(version, mode, frequency, buffer_size=0):
    return struct.pack("<HHIQQ8x", version, mode, TSC_FLAGS, frequency, buffer_size)


def pack_basic_record(kind, function_id, ticks, thread_id=DEFAULT_THREAD_ID):
    return struct.pack("<HBBiQII8x", 0, 0, kind, function_id, ticks, thread_id, DEFAULT_PROCESS_ID)


def write_basic_log(path, events, frequency=10**9):
    """Write a basic log of `events`, each (kind, function id, ticks) with an optional thread id, and return `path`."""
    records = b"".join(pack_basic_record(*event) for event in events)
    path.write_bytes(pack_file_header(3, MODE_BASIC, frequency) + records)
    return path


def write_yaml_map(path, *names):
    """Write an instrumentation map that assigns `names` to the function ids from 1, and return `path`."""
    entry_format = "- {{ id: {0}, address: {0}, function: {0}, kind: function-enter, function-name: '{1}' }}\n"
    entries = (entry_format.format(function_id, name.replace("'", "''")) for function_id, name in enumerate(names, 1))
    path.write_text("".join(entries))
    return path
