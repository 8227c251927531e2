"""The `probelink xray stack` command."""

from probelink.cli.xray.common import (
    XRayOptionParser,
    open_trace,
    print_warnings,
    should_follow_tail_calls,
    write_lines,
)
from probelink.xray.stack import format_folded_stacks, format_top_stacks, stacks


def create_parser() -> XRayOptionParser:
    parser = XRayOptionParser(
        "stack", "Print the call stacks with the highest total duration, or all stacks for a flame graph."
    )
    parser.add_trace_options()
    parser.add_switch("--aggregate-threads", help="merge identical stacks from different threads")
    parser.add_switch("--per-thread-stacks", help="print the top stacks of each thread")
    parser.add_switch("--all-stacks", "--all", help="print every stack, in the flame format")
    parser.add_argument(
        "--stack-format", choices=("human", "flame"), help="the output format; flame is equivalent to --all-stacks"
    )
    parser.add_choice(
        "--aggregation-type", choices=("time", "count"), help="in the flame format, print self time or the call count"
    )
    return parser


def main(arguments: list[str]) -> int:
    parser = create_parser()
    options = parser.parse_options(arguments)
    if options.aggregate_threads and options.per_thread_stacks:
        parser.error("--aggregate-threads and --per-thread-stacks are mutually exclusive")
    if options.all_stacks and options.stack_format == "human":
        parser.error("--all-stacks cannot be used with --stack-format=human")
    trace = open_trace(options)
    by_thread = not options.aggregate_threads
    call_stacks = stacks(trace, by_thread=by_thread, follow_tail_calls=should_follow_tail_calls(options))
    if options.all_stacks or options.stack_format == "flame":
        write_lines(options.output, format_folded_stacks(call_stacks, count_calls=options.aggregation_type == "count"))
    else:
        write_lines(options.output, format_top_stacks(call_stacks, options.per_thread_stacks))
    print_warnings(trace)
    return 0
