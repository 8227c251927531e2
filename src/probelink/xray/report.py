"""Renders a trace as a self-contained HTML page with a flame graph and a table of functions."""

import os
from string import Template

from probelink.html import escape, read_asset, render_json, render_page, render_script
from probelink.xray.account import convert_to_seconds
from probelink.xray.reading.call_tree import NO_PARENT, CallTree
from probelink.xray.reading.latencies import Latencies
from probelink.xray.reading.output import NANOSECONDS_PER_SECOND
from probelink.xray.stack import Stacks
lazy from probelink.xray.reading.trace import Trace

__all__ = ["report"]

MAX_FRAMES = 200_000  # limits only the flame graph; the table includes every call
LATENCY_FIELD_COUNT = 6  # the fields of Latency in the table: the call count, minimum, three percentiles and maximum
EMPTY_ICON = '<link rel="icon" href="data:,">\n'  # prevents the browser's request for /favicon.ico


def report(trace: Trace, *, follow_tail_calls: bool = True) -> str:
    """Return the HTML page for `trace`, with all threads merged.

    If `follow_tail_calls` is true, the target of a tail call is a child of the function that jumped to it.
    """
    log_name = os.fsencode(os.path.basename(trace.path)).decode(errors="replace")
    body = (
        Template(read_page_asset("report.html")).substitute(log_name=escape(log_name))
        + render_json("data", build_page_data(trace, follow_tail_calls))
        + render_script(read_page_asset("report.js"))
    )
    stylesheet = read_page_asset("report.css")
    return render_page(title=f"{log_name} · XRay report", stylesheet=stylesheet, body=body, head=EMPTY_ICON)


def read_page_asset(name: str) -> str:
    return read_asset("probelink.xray", f"page/{name}")


def build_page_data(trace: Trace, follow_tail_calls: bool) -> dict[str, object]:
    """Return the JSON object that report.js reads. Times are in seconds."""
    tree, latencies = trace.aggregate_calls(lambda: (CallTree(False), Latencies(False, True, False)), follow_tail_calls)
    stacks, frequency = Stacks(trace, tree), trace.frequency or NANOSECONDS_PER_SECOND
    self_ticks, total_ticks = sum_ticks_by_function(stacks)
    function_latencies = convert_to_seconds(latencies, frequency)
    table_rows = {function_index: index for index, function_index in enumerate(total_ticks)}
    return {
        "threads": trace.log.threads.count,
        "functions": [
            [
                trace.symbolizer.get_name(function_index),
                self_ticks[function_index] / frequency,
                total_ticks[function_index] / frequency,
                *function_latencies.get(function_index, [0] * LATENCY_FIELD_COUNT)[:LATENCY_FIELD_COUNT],
            ]
            for function_index in total_ticks
        ],
        "frames": list_frames(stacks, table_rows, frequency),
        "warnings": trace.warnings,  # read last, because list_frames can add a warning
    }


def sum_ticks_by_function(stacks: Stacks) -> tuple[dict[int, int], dict[int, int]]:
    """Return each function's self time and total time. The total counts only the outermost of recursive calls."""
    self_ticks: dict[int, int] = {}
    total_ticks: dict[int, int] = {}
    node_self_ticks = stacks.tree.compute_self_ticks()
    for root, nodes in stacks.group_nodes_by_root().items():
        call_stack = [root]
        outermost_nodes: dict[int, int] = {}  # by function: its first node in `call_stack`
        for node in nodes:
            while call_stack[-1] != stacks.parent[node]:
                exited_node = call_stack.pop()
                if outermost_nodes[stacks.function[exited_node]] == exited_node:
                    del outermost_nodes[stacks.function[exited_node]]
            call_stack.append(node)
            function_index = stacks.function[node]
            self_ticks[function_index] = self_ticks.get(function_index, 0) + node_self_ticks[node]
            if outermost_nodes.setdefault(function_index, node) == node:
                total_ticks[function_index] = total_ticks.get(function_index, 0) + stacks.ticks[node]
    return self_ticks, total_ticks


def list_frames(stacks: Stacks, table_rows: dict[int, int], frequency: int) -> list[tuple[int, int, float, int]]:
    """Return (parent frame index, function index, seconds, call count) for the `MAX_FRAMES` longest-running nodes.

    Frame 0 is the root, which is not in the list.
    """
    nodes = [node for node, parent in enumerate(stacks.parent) if parent != NO_PARENT]
    longest_nodes = sorted(nodes, key=stacks.ticks.__getitem__, reverse=True)[:MAX_FRAMES]
    frame_indexes = {0: 0}  # by node
    frames = []
    for node in sorted(longest_nodes):
        if (parent_index := frame_indexes.get(stacks.parent[node])) is not None:
            frame_indexes[node] = len(frame_indexes)
            table_row = table_rows[stacks.function[node]]
            frames.append((parent_index, table_row, stacks.ticks[node] / frequency, stacks.calls[node]))
    if len(frames) < len(nodes):
        stacks.trace.log.add_warning(f"the flame graph shows the {len(frames)} longest of {len(nodes)} distinct stacks")
    return frames
