"""The options, output and warnings that are shared by the subcommands that read a trace or a binary."""

import argparse
import os
import sys
lazy from collections.abc import Iterable

from probelink.cli.llvm_options import LlvmOptionParser
from probelink.errors import print_warning
from probelink.files import STANDARD_OUTPUT, AtomicFile, check_not_overwritten
lazy from probelink.xray.reading.trace import Trace


class XRayOptionParser(LlvmOptionParser):
    """Parses the options of `probelink xray COMMAND` in llvm-xray's syntax."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"probelink xray {command}", description)
        self.add_argument(
            "-o", "--output", default=STANDARD_OUTPUT, metavar="FILE", help="the output file (default: standard output)"
        )
        self.add_argument("--arch", help="the architecture to read from a universal file")

    def add_demangle_options(self) -> None:
        self.add_switch("--demangle", default=True, help="demangle function names (the default)")
        self.add_argument("--no-demangle", dest="demangle", action="store_false", help="do not demangle function names")

    def add_trace_options(self) -> None:
        self.add_argument("log", help="a probelink log, or an LLVM log in the basic, FDR or YAML format")
        self.add_argument(
            "-m", "--instr_map", "--instr-map", action="append", default=[], metavar="BINARY",
            help="the traced executable or its extracted map, which is required to symbolize an LLVM log; "
            "repeat the option for each instrumented library in load order",
        )  # fmt: skip
        self.add_argument(
            "--tail-calls", choices=("follow", "detach"),
            help="in an LLVM log, nest a tail call's target in its caller (follow), "
            "or end the caller at the jump as llvm-xray does (detach)",
        )  # fmt: skip
        self.add_switch("-k", "--keep-going", help="continue after unmatched events (always enabled)")
        self.add_switch("-d", "--deduce-sibling-calls", help="infer missing exit events (always enabled)")


def open_trace(options: argparse.Namespace) -> Trace:
    check_not_overwritten([options.log, *options.instr_map], options.output)
    return Trace(options.log, options.instr_map, options.arch)


def should_follow_tail_calls(options: argparse.Namespace) -> bool:
    return bool(options.tail_calls != "detach")


def write_chunks(output_path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Write `chunks` atomically to `output_path`, or to standard output if it is STANDARD_OUTPUT."""
    if output_path == STANDARD_OUTPUT:  # not through AtomicFile, so that a closed pipe ends the command silently
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    else:
        with AtomicFile(output_path) as file:
            file.writelines(chunks)


def write_lines(output_path: str, lines: Iterable[str]) -> None:
    write_chunks(output_path, map(os.fsencode, lines))


def print_warnings(trace: Trace) -> None:
    for warning in trace.warnings:
        print_warning(f"{trace.path}: {warning}")
