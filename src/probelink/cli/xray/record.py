"""The `probelink xray record` command."""

import argparse
import sys

from probelink.cli.parser import CommandParser
from probelink.xray.record import record


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="probelink xray record",
        usage="%(prog)s [OPTIONS] -- PROGRAM [ARGUMENTS]",
        description="Run a program that was linked with `probelink xray flags`, and record its trace.",
        epilog="A GLOB is matched against the symbol name, the demangled name, and the demangled name without its "
        "parameter list and return type.",
    )
    parser.add_argument(
        "-o", "--output", default="probelink.xray", metavar="LOG", help="write the log to LOG (default: probelink.xray)"
    )
    parser.add_argument(
        "-f",
        "--function",
        action="append",
        default=[],
        metavar="GLOB",
        help="record only the functions that match GLOB; may be repeated",
    )
    parser.add_argument(
        "-x",
        "--exclude",
        action="append",
        default=[],
        metavar="GLOB",
        help="do not record the functions that match GLOB; may be repeated",
    )
    parser.add_argument(
        "--keep-last",
        type=int,
        metavar="MEGABYTES",
        help="make the log a ring buffer of MEGABYTES that overwrites its oldest events",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("the PROGRAM argument is required")
    recording = record(
        command, options.output, functions=options.function, exclude=options.exclude, keep_last=options.keep_last
    )
    for severity, messages in (("warning", recording.warnings), ("error", recording.errors)):
        for message in messages:
            print(f"probelink: {severity}: {message}", file=sys.stderr)
    return recording.status or (1 if recording.errors else 0)
