"""Renders an `Ordering` as a self-contained HTML page."""

from pathlib import Path

from probelink.demangle import demangle
from probelink.html import escape, read_asset, render_page, render_table
from probelink.order.images.charts import SHADE_COUNT, compute_cell_size, render_fault_chart, render_page_map
from probelink.order.images.report import format_candidates, format_change, format_unresolved_name, group_by_reason
lazy from probelink.order.images import ImageOrder, Ordering, Unresolved

__all__ = ["html_report"]

MAX_EXPANDED_ROWS = 25  # a table with more rows is initially collapsed


def html_report(ordering: Ordering) -> str:
    """Return the page that `probelink order --html` writes."""
    title = "Startup order of " + ", ".join(Path(image.path).name for image in ordering.images)
    coverage = ordering.coverage
    unresolved_tables = [
        render_collapsible_table(reason_title, ["Name", "References", "Candidates"], list(map(format_cells, group)))
        for reason_title, group in group_by_reason(ordering).items()
    ]
    body = f"""<main><h1>{escape(title)}</h1>
<p>Traces: {len(ordering.profile.traces):,}. Function references: {coverage}, <b>{coverage.percent:g}%</b>.</p>
{"".join(render_image_section(ordering, image) for image in ordering.images)}
<section><h2>Names that do not resolve</h2>{"".join(unresolved_tables) or "<p>None.</p>"}</section>
</main>
"""
    return render_page(title=title, stylesheet=read_asset("probelink.order.images", "page.css"), body=body)


def render_image_section(ordering: Ordering, image: ImageOrder) -> str:
    swatches = "".join(f'<i class="shade{shade}"></i>' for shade in range(1, SHADE_COUNT + 1))
    other_image_rows = [
        [demangle(name), "\n".join(paths)] for name, paths in ordering.find_names_in_other_images(image).items()
    ]
    return f"""<section><h2>{escape(image.path)}</h2>
{render_metrics(image)}
<h3>Page faults</h3>
<p class="legend"><i class="before"></i> Before <i class="after"></i> After
<small>Thick lines show the weighted mean, and thin lines show individual traces.</small></p>
{render_fault_chart(image)}
<h3>Page map</h3>
<p class="legend"><i class="shade0"></i> Untouched {swatches} Touched by few to all traces
<small>A cell is {compute_cell_size(image) // 1024} KiB of code. Hover over a cell to list its functions.</small></p>
<div class="maps"><div><h4>Before</h4>{render_page_map(image, image.before)}</div>
<div><h4>After</h4>{render_page_map(image, image.after)}</div></div>
{render_collapsible_table("In another image", ["Name", "Image"], other_image_rows)}</section>"""


def render_metrics(image: ImageOrder) -> str:
    before, after = image.before, image.after
    metrics = [
        (format_change(before.area, after.area), f"area under the curve: {before.area:,} → {after.area:,}"),
        (
            f"{before.mean_page_count:,.1f} → {after.mean_page_count:,.1f}",
            f"pages of {image.page_size // 1024} KiB that a trace touches",
        ),
        (f"{len(image.order):,}", f"of {len(image.node_symbols):,} functions ordered, {image.ordered_bytes:,} bytes"),
    ]
    return f'<div class="metrics">{"".join(f"<div><b>{value}</b>{label}</div>" for value, label in metrics)}</div>'


def format_cells(unresolved: Unresolved) -> list[str]:
    candidates = "\n".join(format_candidates(unresolved))
    return [format_unresolved_name(unresolved), str(unresolved.reference_count), candidates]


def render_collapsible_table(title: str, header: list[str], rows: list[list[str]]) -> str:
    """Return a `details` element that contains the table, or an empty string if `rows` is empty."""
    if not rows:
        return ""
    start_tag = "<details open>" if len(rows) <= MAX_EXPANDED_ROWS else "<details>"
    return f"{start_tag}<summary>{escape(title)} ({len(rows):,})</summary>{render_table(header, rows)}</details>"
