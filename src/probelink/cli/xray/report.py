"""The `probelink xray report` command."""

from probelink.cli.xray.common import (
    XRayOptionParser,
    open_trace,
    print_warnings,
    should_follow_tail_calls,
    write_chunks,
)
from probelink.xray.report import report


def main(arguments: list[str]) -> int:
    parser = XRayOptionParser("report", "Write a self-contained HTML page with a flame graph and a function table.")
    parser.add_trace_options()
    options = parser.parse_options(arguments)
    trace = open_trace(options)
    page_html = report(trace, follow_tail_calls=should_follow_tail_calls(options))
    write_chunks(options.output, [page_html.encode()])
    print_warnings(trace)
    return 0
