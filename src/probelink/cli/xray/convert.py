"""The `probelink xray convert` command."""

import sys

from probelink.cli.xray.common import (
    XRayOptionParser,
    open_trace,
    print_warnings,
    should_follow_tail_calls,
    write_chunks,
)
from probelink.files import STANDARD_OUTPUT
from probelink.xray.convert import OUTPUT_FORMATS, convert

BINARY_FORMATS = ("raw", "perfetto")


def create_parser() -> XRayOptionParser:
    parser = XRayOptionParser(
        "convert", "Convert a trace to LLVM's basic or YAML log, Chrome's JSON or a Perfetto trace."
    )
    parser.add_trace_options()
    parser.add_choice("-f", "--output-format", choices=OUTPUT_FORMATS, help="the output format")
    parser.add_switch(
        "-y",
        "--symbolize",
        default=None,
        help="write function names instead of ids (the default for the perfetto format and for probelink's logs)",
    )
    parser.add_switch("-s", "--sort", default=True, help="interleave threads by timestamp (disable with --sort=false)")
    parser.add_demangle_options()
    return parser


def main(arguments: list[str]) -> int:
    parser = create_parser()
    options = parser.parse_options(arguments)
    if options.output_format in BINARY_FORMATS and options.output == STANDARD_OUTPUT and sys.stdout.isatty():
        parser.error(f"cannot write the binary {options.output_format} format to a terminal: specify a file with -o")
    if options.tail_calls and options.output_format in ("raw", "yaml"):
        parser.error("--tail-calls applies only to the trace_event and perfetto formats")
    trace = open_trace(options)
    symbolize_by_default = trace.log.is_native or options.output_format == "perfetto"
    chunks = convert(
        trace,
        options.output_format,
        symbolize=symbolize_by_default if options.symbolize is None else options.symbolize,
        demangle=options.demangle,
        sort=options.sort,
        follow_tail_calls=should_follow_tail_calls(options),
    )
    write_chunks(options.output, chunks)
    print_warnings(trace)
    return 0
