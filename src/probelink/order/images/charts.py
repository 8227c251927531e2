"""Renders the page fault curves and the page map as markup, which page.css styles."""

import numpy as np
lazy from numpy.typing import NDArray

from probelink.demangle import demangle
from probelink.html import escape
lazy from probelink.order.images.layout import ImageOrder, Layout

CHART_WIDTH, CHART_HEIGHT = 920, 320
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 56, 24, 12, 44
PLOT_WIDTH = CHART_WIDTH - LEFT_MARGIN - RIGHT_MARGIN
PLOT_HEIGHT = CHART_HEIGHT - TOP_MARGIN - BOTTOM_MARGIN
PLOT_BOTTOM = CHART_HEIGHT - BOTTOM_MARGIN
POINTS_PER_CURVE = 240
MAX_PLOTTED_TRACES = 40
MAX_TICK_INTERVALS = 6

MAX_CELLS = 4000
MAX_LARGE_CELLS = 500  # a page map with more cells uses the `dense` style
SHADE_COUNT = 5
MAX_TOOLTIP_NAMES = 3
MAX_TOOLTIP_NAME_LENGTH = 100


def normalize_trace_weights(image: ImageOrder) -> NDArray[np.float64]:
    """Return each trace's fraction of the total weight."""
    total_weight = sum(image.traces.weights) or 1
    return np.array([weight / total_weight for weight in image.traces.weights])


def compute_ticks(max_value: float) -> range:
    """Return axis ticks from 0 to at least `max_value`, at an interval of 1, 2 or 5 times a power of ten."""
    intervals = (mantissa * 10**exponent for exponent in range(19) for mantissa in (1, 2, 5))
    interval = next(interval for interval in intervals if interval * MAX_TICK_INTERVALS >= max_value)
    return range(0, max(int(max_value), 1) + interval, interval)


class Axes:
    """Maps step counts and page counts to the SVG coordinates of the page fault chart."""

    def __init__(self, max_step: float, max_page_count: float) -> None:
        self.x_ticks, self.y_ticks = compute_ticks(max_step), compute_ticks(max_page_count)

    def format_x(self, step: float) -> str:
        return f"{LEFT_MARGIN + step / self.x_ticks[-1] * PLOT_WIDTH:.1f}"

    def format_y(self, page_count: float) -> str:
        return f"{PLOT_BOTTOM - page_count / self.y_ticks[-1] * PLOT_HEIGHT:.1f}"

    def render_grid(self) -> list[str]:
        """Return the SVG elements for the grid lines, tick labels and axis titles."""
        x_labels = [(self.format_x(tick), f"{tick:,}") for tick in self.x_ticks]
        y_labels = [(self.format_y(tick), f"{tick:,}") for tick in self.y_ticks]
        return [
            *(f'<line x1="{LEFT_MARGIN}" x2="{LEFT_MARGIN + PLOT_WIDTH}" y1="{y}" y2="{y}"/>' for y, _ in y_labels),
            *(f'<text class="y-label" x="{LEFT_MARGIN - 8}" y="{y}">{label}</text>' for y, label in y_labels),
            *(f'<text x="{x}" y="{PLOT_BOTTOM + 18}">{label}</text>' for x, label in x_labels),
            f'<text x="{CHART_WIDTH // 2}" y="{CHART_HEIGHT - 4}">Functions called so far</text>',
            f'<text transform="translate(12 {PLOT_BOTTOM // 2}) rotate(-90)">Pages touched</text>',
        ]


def render_fault_chart(image: ImageOrder) -> str:
    """Return an SVG chart of the page fault curves before and after ordering, with their weighted means."""
    steps = np.linspace(0, max(map(len, image.traces.steps)), POINTS_PER_CURVE).round().astype(int)
    # For each layout, a matrix of page counts with a row for each trace and a column for each of `steps`.
    sampled_curves = {
        layout_name: np.array([np.append(0, curve)[np.minimum(steps, len(curve))] for curve in layout.fault_curves])
        for layout_name, layout in (("before", image.before), ("after", image.after))
    }
    axes = Axes(steps[-1], max(curves.max() for curves in sampled_curves.values()))

    def render_curve(css_class: str, page_counts: NDArray[np.float64], last_step: int) -> str:
        points = [
            f"{axes.format_x(step)},{axes.format_y(page_count)}"
            for step, page_count in zip(steps, page_counts, strict=True)
            if step <= last_step
        ]
        return f'<polyline class="{css_class}" points="{" ".join(points)}"/>'

    elements = axes.render_grid()
    for layout_name, curves in sampled_curves.items():
        for curve, trace in zip(curves[:MAX_PLOTTED_TRACES], image.traces.steps, strict=False):
            elements.append(render_curve(f"trace {layout_name}", curve, len(trace)))
    for layout_name, curves in sampled_curves.items():
        elements.append(render_curve(f"mean {layout_name}", normalize_trace_weights(image) @ curves, steps[-1]))
    view_box = f"0 0 {CHART_WIDTH} {CHART_HEIGHT}"
    return f'<svg viewBox="{view_box}" role="img" aria-label="Page fault curves">{"".join(elements)}</svg>'


def compute_cell_size(image: ImageOrder) -> int:
    """Return the bytes per cell: the smallest multiple of the page size that keeps the page map within `MAX_CELLS`."""
    end_address = image.before.node_address[-1] + image.node_size[-1]
    return image.page_size * (1 + end_address // (image.page_size * MAX_CELLS))


def render_page_map(image: ImageOrder, layout: Layout) -> str:
    """Return a grid of the pages of `layout`, each shaded by the weighted fraction of the traces that touch it."""
    cell_size = compute_cell_size(image)

    def get_cell_range(node: int) -> range:
        last_address = layout.node_address[node] + max(image.node_size[node], 1) - 1
        return range(layout.node_address[node] // cell_size, last_address // cell_size + 1)

    cell_count = max(get_cell_range(node).stop for node in range(len(image.node_size)))
    called_nodes: list[list[int]] = [[] for _ in range(cell_count)]
    for node in image.order:
        for cell in get_cell_range(node):
            called_nodes[cell].append(node)
    cells_by_name = [[cell for node in nodes for cell in get_cell_range(node)] for nodes in image.nodes_by_name]
    trace_fractions = np.zeros(cell_count)
    for weight, trace in zip(normalize_trace_weights(image), image.traces.steps, strict=True):
        trace_fractions[list({cell for name_index in trace for cell in cells_by_name[name_index]})] += weight
    cells = [
        render_cell(image, cell * cell_size, trace_fractions[cell], nodes) for cell, nodes in enumerate(called_nodes)
    ]
    css_class = "map dense" if cell_count > MAX_LARGE_CELLS else "map"
    return f'<div class="{css_class}">{"".join(cells)}</div>'


def render_cell(image: ImageOrder, offset: int, trace_fraction: float, called_nodes: list[int]) -> str:
    symbols = [image.node_symbols[node][0].name for node in called_nodes[:MAX_TOOLTIP_NAMES]]
    tooltip_lines = [
        f"+{offset:#x}: {trace_fraction:.0%} of traces, {len(called_nodes)} called functions",
        *(demangle(symbol)[:MAX_TOOLTIP_NAME_LENGTH] for symbol in symbols),
    ]
    shade = min(int(np.ceil(trace_fraction * SHADE_COUNT)), SHADE_COUNT)
    return f'<i class="shade{shade}" title="{escape("\n".join(tooltip_lines))}"></i>'
