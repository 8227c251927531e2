"""Formats an `Ordering` as text and as JSON."""

lazy from collections.abc import Iterator
lazy from typing import Any

from probelink.demangle import demangle
from probelink.order.images.diagnosis import REASON_TITLES
lazy from probelink.order.coverage import Coverage
lazy from probelink.order.images import ImageOrder, Ordering, Unresolved
lazy from probelink.order.images.layout import Layout

__all__ = ["json_report"]


def format_change(before: float, after: float) -> str:
    return f"{after / before - 1:+.1%}" if before else "no change"


def format_unresolved_name(unresolved: Unresolved) -> str:
    """Return the demangled name, followed by the source file if the function is local."""
    source_file, separator, _ = unresolved.name.rpartition(";")
    return f"{unresolved.demangled} ({source_file})" if separator else unresolved.demangled


def format_candidates(unresolved: Unresolved) -> list[str]:
    return [f"{demangle(candidate.symbol)} in {candidate.image}" for candidate in unresolved.candidates]


def group_by_reason(ordering: Ordering) -> dict[str, list[Unresolved]]:
    """Group the unresolved names by the title of their reason, omitting empty groups."""
    return {
        title: group
        for reason, title in REASON_TITLES.items()
        if (group := [unresolved for unresolved in ordering.unresolved if unresolved.reason == reason])
    }


def format_text_report(ordering: Ordering, output_paths: list[str | None], max_names: int | None) -> Iterator[str]:
    """Yield the lines of the text report.

    `output_paths` contains the path of each image's order file, or None. Each list is truncated to `max_names` names.
    """
    yield f"Traces: {len(ordering.profile.traces)}"
    yield f"Function references: {ordering.coverage}, {ordering.coverage.percent:g}%"
    for image, output_path in zip(ordering.images, output_paths, strict=True):
        yield ""
        yield f"{image.path} -> {output_path}" if output_path else image.path
        yield from (f"  {line}" for line in format_image_report(ordering, image, max_names))
    for title, group in group_by_reason(ordering).items():
        yield ""
        yield from format_name_list(title, list(map(format_unresolved_line, group)), max_names)


def format_image_report(ordering: Ordering, image: ImageOrder, max_names: int | None) -> Iterator[str]:
    before, after = image.before, image.after
    if len(ordering.images) > 1:
        yield f"Function references: {image.coverage}"
    yield f"Functions ordered: {len(image.order)} of {len(image.node_symbols)} ({image.ordered_bytes} bytes)"
    page_counts = f"{before.mean_page_count:.1f} -> {after.mean_page_count:.1f}"
    yield f"Pages of {image.page_size // 1024} KiB that a trace touches: {page_counts}"
    yield f"Area under the page fault curve: {before.area} -> {after.area} ({format_change(before.area, after.area)})"
    if paths_by_name := ordering.find_names_in_other_images(image):
        lines = [f"{demangle(name)}: {', '.join(paths)}" for name, paths in paths_by_name.items()]
        yield from format_name_list("In another image", lines, max_names)


def format_name_list(title: str, lines: list[str], max_names: int | None) -> Iterator[str]:
    yield f"{title} ({len(lines)}):"
    yield from (f"  {line}" for line in lines[:max_names])
    if max_names is not None and len(lines) > max_names:
        yield f"  and {len(lines) - max_names} more; --all lists them"


def format_unresolved_line(unresolved: Unresolved) -> str:
    name, candidates = format_unresolved_name(unresolved), format_candidates(unresolved)
    return f"{name} -> {'; '.join(candidates)}" if candidates else name


# The JSON keys are a public interface, so they are literals that do not depend on attribute names.


def json_report(ordering: Ordering, outputs: list[str | None]) -> dict[str, Any]:
    """Return the object that `probelink order --json` prints. `outputs` holds each image's order file path, or None."""
    image_outputs = zip(ordering.images, outputs, strict=False)
    return {
        "traces": len(ordering.profile.traces),
        **serialize_coverage(ordering.coverage),
        "images": [serialize_image(ordering, image, output_path) for image, output_path in image_outputs],
        "unresolved": list(map(serialize_unresolved, ordering.unresolved)),
    }


def serialize_coverage(coverage: Coverage) -> dict[str, float]:
    return {
        "references": coverage.reference_count,
        "resolved_references": coverage.resolved_reference_count,
        "names": coverage.name_count,
        "resolved_names": coverage.resolved_name_count,
        "resolved_percent": coverage.percent,
    }


def serialize_image(ordering: Ordering, image: ImageOrder, output_path: str | None) -> dict[str, Any]:
    return {
        "path": image.path,
        "order_file": output_path,
        **serialize_coverage(image.coverage),
        "functions": len(image.node_symbols),
        "ordered_functions": len(image.order),
        "ordered_bytes": image.ordered_bytes,
        "page_size": image.page_size,
        "before": serialize_layout(image.before),
        "after": serialize_layout(image.after),
        "elsewhere": ordering.find_names_in_other_images(image),
    }


def serialize_layout(layout: Layout) -> dict[str, float]:
    return {"area": layout.area, "pages": layout.mean_page_count}


def serialize_unresolved(unresolved: Unresolved) -> dict[str, Any]:
    return {
        "name": unresolved.name,
        "references": unresolved.reference_count,
        "reason": unresolved.reason,
        "candidates": [{"image": candidate.image, "symbol": candidate.symbol} for candidate in unresolved.candidates],
        "demangled": unresolved.demangled,
    }
