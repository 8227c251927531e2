"""The `probelink xray account` command."""

from probelink.cli.xray.common import (
    XRayOptionParser,
    open_trace,
    print_warnings,
    should_follow_tail_calls,
    write_lines,
)
from probelink.xray.account import SORT_KEYS, account, format_csv_table, format_text_table, sort_accounts


def create_parser() -> XRayOptionParser:
    parser = XRayOptionParser("account", "Print each function's call count, and its latencies in seconds.")
    parser.add_trace_options()
    parser.add_choice("-f", "--format", choices=("text", "csv"), help="the output format")
    parser.add_choice("-s", "--sort", choices=SORT_KEYS, help="the column to sort by")
    parser.add_choice("-r", "--sortorder", choices=("asc", "dsc"), help="sort in ascending or descending order")
    parser.add_argument("-p", "--top", type=int, default=0, metavar="N", help="print only the first N functions")
    parser.add_switch("--recursive-calls-only", help="count only calls that are part of a recursion")
    return parser


def main(arguments: list[str]) -> int:
    options = create_parser().parse_options(arguments)
    trace = open_trace(options)
    follow_tail_calls = should_follow_tail_calls(options) if options.tail_calls else None
    accounts = account(trace, recursive_only=options.recursive_calls_only, follow_tail_calls=follow_tail_calls)
    top_accounts = sort_accounts(accounts, options.sort, descending=options.sortorder == "dsc")
    if options.top > 0:
        top_accounts = top_accounts[: options.top]
    if options.format == "csv":
        write_lines(options.output, format_csv_table(top_accounts))
    else:
        write_lines(options.output, format_text_table(top_accounts, len(accounts)))
    print_warnings(trace)
    return 0
