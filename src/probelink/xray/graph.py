"""Builds the call graph of a trace, and formats it in Graphviz's DOT language."""

import colorsys
import math
from collections.abc import Collection, Iterator

from probelink.columns.types import MASK32
from probelink.formats.xray_log.events import NO_FUNCTION
from probelink.named_tuples import NamedTuple
from probelink.xray.account import STATISTIC_NAMES, Latency, convert_to_seconds
from probelink.xray.reading.latencies import Latencies
from probelink.xray.reading.trace import Trace

__all__ = ["CallGraph", "call_graph"]

PERCENTILE_NAMES = {"med", "90p", "99p"}
ROOT_FUNCTION_ID = 0  # the caller of outermost calls
ZERO_LATENCY = Latency(0, 0, 0, 0, 0, 0, 0)
MAX_NAME_LENGTH = 40
# ColorBrewer's OrRd scheme, by Cynthia Brewer
GRADIENT = ("FFF7EC", "FEE8C8", "FDD49E", "FDBB84", "FC8D59", "EF6548", "D7301F", "B30000", "7F0000")
LABEL_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': '\\"', "\\": "\\\\", "\n": " "}
RECORD_ESCAPES = {**LABEL_ESCAPES, "{": "\\{", "}": "\\}", "|": "\\|"}


class CallGraph(NamedTuple):
    """A call graph whose functions are identified by function id."""

    names: dict[int, str]
    vertices: dict[int, Latency]
    edges: dict[tuple[int, int], Latency]  # by (caller, callee)


class DotStyle(NamedTuple):
    """The statistics that label and color edges or vertices. Each field is one of STATISTIC_NAMES, or "none"."""

    label: str = "none"
    color: str = "none"

    def uses_percentiles(self) -> bool:
        return not PERCENTILE_NAMES.isdisjoint(self)


def call_graph(
    trace: Trace, *, edge_percentiles: bool = True, vertex_percentiles: bool = True, follow_tail_calls: bool = True
) -> CallGraph:
    """Return the call graph of `trace`.

    If `edge_percentiles` or `vertex_percentiles` is False, those percentiles are not computed and are reported as 0.
    """
    edge_latencies, vertex_latencies = trace.aggregate_calls(
        lambda: [
            Latencies(by_edge=True, with_percentiles=edge_percentiles, recursive_only=False),
            Latencies(by_edge=False, with_percentiles=vertex_percentiles, recursive_only=False),
        ],
        follow_tail_calls,
        exits_only=True,
    )
    vertices = convert_to_seconds(vertex_latencies, trace.frequency)
    edges = {
        edge_latencies.edges.get_pair(edge): latency
        for edge, latency in convert_to_seconds(edge_latencies, trace.frequency).items()
    }
    function_indexes = sorted(
        {function_index for edge in edges for function_index in edge} - {NO_FUNCTION}, key=trace.log.get_function_id
    )
    function_ids = {function_index: trace.log.get_function_id(function_index) for function_index in function_indexes}
    function_ids[NO_FUNCTION] = ROOT_FUNCTION_ID
    edges_by_id = [
        ((function_ids[caller], function_ids[callee]), latency) for (caller, callee), latency in edges.items()
    ]
    return CallGraph(
        names={
            function_ids[function_index]: trace.symbolizer.get_name(function_index)
            for function_index in function_indexes
        },
        vertices={
            function_ids[function_index]: vertices.get(function_index, ZERO_LATENCY)
            for function_index in function_indexes
        },
        edges=dict(sorted(edges_by_id)),
    )


def format_dot(graph: CallGraph, edge_style: DotStyle, vertex_style: DotStyle) -> Iterator[str]:
    """Yield the lines of a DOT file for `graph`."""
    yield "digraph xray {\n"
    if vertex_style.label != "none":
        yield "node [shape=record];\n"
    yield from format_edges(graph, edge_style)
    yield from format_vertices(graph, vertex_style)
    yield "}\n"


def format_edges(graph: CallGraph, style: DotStyle) -> Iterator[str]:
    colors = format_color_attributes(graph.edges.values(), style)
    for ((caller, callee), latency), color in zip(graph.edges.items(), colors, strict=True):
        label = format_statistic(latency, style.label)
        yield f'{format_vertex_id(caller)} -> {format_vertex_id(callee)} [label="{label}"{color}];\n'


def format_vertices(graph: CallGraph, style: DotStyle) -> Iterator[str]:
    is_record_shape = style.label != "none"
    escapes = str.maketrans(RECORD_ESCAPES if is_record_shape else LABEL_ESCAPES)
    colors = format_color_attributes(graph.vertices.values(), style)
    for (function_id, latency), color in zip(graph.vertices.items(), colors, strict=True):
        name = graph.names[function_id]
        label = (name if len(name) <= MAX_NAME_LENGTH else name[:MAX_NAME_LENGTH] + "...").translate(escapes)
        if is_record_shape:
            label = f"{{{label}|{format_statistic(latency, style.label)}}}"
        yield f'{format_vertex_id(function_id)} [label="{label}"{color}];\n'


def format_vertex_id(function_id: int) -> str:
    return f"F{function_id & MASK32}"


def get_statistic(latency: Latency, statistic_name: str) -> float:
    return latency[STATISTIC_NAMES.index(statistic_name)]


def format_statistic(latency: Latency, statistic_name: str) -> str:
    if statistic_name == "none":
        return ""
    return str(latency.calls) if statistic_name == "count" else f"{get_statistic(latency, statistic_name):e}"


def format_color_attributes(latencies: Collection[Latency], style: DotStyle) -> list[str]:
    """Return a DOT color attribute for each of `latencies`, scaled to the maximum of the statistic `style.color`."""
    if style.color == "none":
        return [""] * len(latencies)
    values = [get_statistic(latency, style.color) for latency in latencies]
    maximum = max(values, default=0) or 1
    return [f' color="#{interpolate_color(math.sqrt(value / maximum))}"' for value in values]


def interpolate_color(position: float) -> str:
    """Return the hexadecimal RGB color of GRADIENT at `position`, from 0 to 1, interpolated in HSV."""
    segment, fraction = divmod(position * (len(GRADIENT) - 1), 1)
    endpoints = [GRADIENT[min(index, len(GRADIENT) - 1)] for index in (int(segment), int(segment) + 1)]
    start_hsv, end_hsv = (colorsys.rgb_to_hsv(*(channel / 255 for channel in bytes.fromhex(rgb))) for rgb in endpoints)
    hsv = (start + fraction * (end - start) for start, end in zip(start_hsv, end_hsv, strict=True))
    return bytes(int(255 * channel + 0.5) for channel in colorsys.hsv_to_rgb(*hsv)).hex().upper()
