"""Renders median link times as an SVG bar chart. The bars of each workload are scaled to its slowest linker."""

from collections.abc import Mapping
from html import escape

from testkit.timing import Measurement

BAR_COLORS = {"probelink": "#1f6feb", "lld": "#8b949e", "ld64": "#c9d1d9"}
LINKER_LABELS = {"probelink": "probelink", "lld": "ld64.lld", "ld64": "Apple ld64"}

# The dimensions are in pixels.
LEFT_MARGIN = 120
RIGHT_MARGIN = 160
MAX_BAR_WIDTH = 440
BAR_HEIGHT = 14
ROW_HEIGHT = 17
GROUP_SPACING = 12
BASELINE_OFFSET = 12


def render_chart(results: Mapping[str, Mapping[str, Measurement]]) -> str:
    """Return the SVG document for `results`, keyed by workload and then by linker. Failed links are omitted."""
    elements = []
    row_y = GROUP_SPACING
    for workload, measurements in results.items():
        link_times = {
            linker: measurement.median_seconds for linker, measurement in measurements.items() if not measurement.error
        }
        position = f'x="{LEFT_MARGIN - 8}" y="{row_y + BASELINE_OFFSET}"'
        elements.append(f'<text {position} text-anchor="end" font-weight="bold">{escape(workload)}</text>')
        for linker, seconds in link_times.items():
            elements += render_bar(linker, seconds, MAX_BAR_WIDTH * seconds / max(link_times.values()), row_y)
            row_y += ROW_HEIGHT
        row_y += GROUP_SPACING
    size = f'width="{LEFT_MARGIN + MAX_BAR_WIDTH + RIGHT_MARGIN}" height="{row_y}"'
    svg_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#24292f">'
    return "\n".join([svg_tag, f'<rect {size} fill="white"/>', *elements, "</svg>", ""])


def render_bar(linker: str, seconds: float, width: float, row_y: int) -> list[str]:
    label = f"{LINKER_LABELS[linker]} {seconds:.3g} s"
    return [
        f'<rect x="{LEFT_MARGIN}" y="{row_y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{BAR_COLORS[linker]}"/>',
        f'<text x="{LEFT_MARGIN + width + 6:.1f}" y="{row_y + BASELINE_OFFSET}">{label}</text>',
    ]
