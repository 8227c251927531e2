"""The `probelink xray graph` command."""

from probelink.cli.xray.common import (
    XRayOptionParser,
    open_trace,
    print_warnings,
    should_follow_tail_calls,
    write_lines,
)
from probelink.xray.account import STATISTIC_NAMES
from probelink.xray.graph import DotStyle, call_graph, format_dot


def create_parser() -> XRayOptionParser:
    parser = XRayOptionParser("graph", "Write the call graph in Graphviz's DOT language.")
    parser.add_trace_options()
    choices = ("none", *STATISTIC_NAMES)
    parser.add_choice("-e", "--edge-label", choices=choices, help="the statistic that labels edges")
    parser.add_choice("-c", "--color-edges", choices=choices, help="the statistic that colors edges")
    parser.add_choice("-v", "--vertex-label", choices=choices, help="the statistic that labels functions")
    parser.add_choice("-b", "--color-vertices", choices=choices, help="the statistic that colors functions")
    return parser


def main(arguments: list[str]) -> int:
    options = create_parser().parse_options(arguments)
    edge_style = DotStyle(options.edge_label, options.color_edges)
    vertex_style = DotStyle(options.vertex_label, options.color_vertices)
    trace = open_trace(options)
    graph = call_graph(
        trace,
        edge_percentiles=edge_style.uses_percentiles(),
        vertex_percentiles=vertex_style.uses_percentiles(),
        follow_tail_calls=should_follow_tail_calls(options),
    )
    write_lines(options.output, format_dot(graph, edge_style, vertex_style))
    print_warnings(trace)
    return 0
