"""`probelink order`: writes order files from a profile, and reports how much of the profile resolves."""

import os
import sys
from argparse import ArgumentTypeError, Namespace
from collections import Counter
from contextlib import contextmanager
lazy import json
lazy from collections.abc import Callable, Iterator

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from probelink.cli.parser import CommandParser
from probelink.errors import ProbelinkError, print_warning
from probelink.files import AtomicFile, check_not_overwritten
from probelink.order.images import Ordering, order_images, read_traces
from probelink.order.images.report import format_text_report, json_report
lazy from probelink.order.coverage import Coverage
lazy from probelink.order.images.page import html_report

DEFAULT_MAX_NAMES = 20  # the maximum number of names in each list of the text report
PAGE_SIZES = [4096, 8192, 16384, 32768, 65536]


def parse_percentage(text: str) -> float:
    try:
        if 0 <= (percentage := float(text.removesuffix("%"))) <= 100:
            return percentage
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a percentage from 0 to 100, found {text!r}")


def parse_arguments(arguments: list[str]) -> Namespace:
    parser = CommandParser(
        prog="probelink order",
        description="Order functions to reduce page faults at startup. Pass the order file to a Mach-O linker with "
        "-order_file, or to ld.lld with --symbol-ordering-file.",
    )
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a linked, unstripped Mach-O or ELF file")
    parser.add_argument(
        "--profile", action="append", required=True, help="a temporal profile or an XRay log; may be repeated"
    )
    parser.add_argument(
        "--instr_map",
        action="append",
        default=[],
        metavar="BINARY",
        help="the instrumented binary that wrote an LLVM XRay log; may be repeated",
    )
    parser.add_argument(
        "-o",
        "--output",
        help="the order file or output directory; with several images, app.order becomes app.IMAGE.order",
    )
    parser.add_argument("--arch", help="the architecture to read from universal files")
    parser.add_argument(
        "--page-size",
        type=int,
        choices=PAGE_SIZES,
        metavar="BYTES",
        help="the page size to optimize for (default: 16384 for ARM Mach-O images, otherwise 4096)",
    )
    parser.add_argument(
        "--min-resolved",
        type=parse_percentage,
        default=0,
        metavar="PERCENT",
        help="fail if less than PERCENT of the profile's function references resolve",
    )
    parser.add_argument(
        "--all", action="store_true", help=f"list every unresolved name instead of {DEFAULT_MAX_NAMES} per reason"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--html",
        metavar="FILE",
        help="write an HTML report with the page fault curves and page maps before and after ordering",
    )
    return parser.parse_intermixed_args(arguments)


def get_output_paths(output_path: str, image_paths: list[str]) -> list[str]:
    """Return the order file path for each of `image_paths`. A repeated base name gets the suffix `-2`, `-3`, etc."""
    is_directory = output_path.endswith(os.sep) or os.path.isdir(output_path)
    if len(image_paths) == 1 and not is_directory:
        return [output_path]
    stem, extension = os.path.splitext(output_path)
    name_counts: Counter[str] = Counter()
    output_paths = []
    for image_path in image_paths:
        name = os.path.basename(image_path)
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f"-{name_counts[name]}"
        output_paths.append(os.path.join(output_path, f"{name}.order") if is_directory else f"{stem}.{name}{extension}")
    return output_paths


@contextmanager
def show_progress(step_count: int) -> Iterator[Callable[[str], None]]:
    """Show a progress bar if standard error is a terminal. Yield a callback that takes each step's description."""
    if not sys.stderr.isatty():
        yield lambda description: None
        return
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading the traces", total=step_count + 1)
        yield lambda description: progress.update(task, description=description, advance=1, refresh=True)


def write_html_report(ordering: Ordering, path: str) -> None:
    with AtomicFile(path) as file:
        file.write(html_report(ordering).encode(errors="backslashreplace"))


def print_report(ordering: Ordering, written_paths: list[str | None], options: Namespace) -> None:
    if options.json:
        print(json.dumps(json_report(ordering, written_paths), indent=2))
    else:
        text = "\n".join(format_text_report(ordering, written_paths, None if options.all else DEFAULT_MAX_NAMES))
        print(text.encode(errors="backslashreplace").decode())


def get_coverage_error(coverage: Coverage, min_percent: float) -> str | None:
    """Return an error message if no reference resolves, or if less than `min_percent` of them do."""
    if not coverage.resolved_reference_count:
        return "none of the profile's functions is defined in the input images"
    if coverage.percent < min_percent:
        return f"{coverage.percent:g}% of the function references resolve; --min-resolved is {min_percent:g}"
    return None


def main(arguments: list[str]) -> int:
    options = parse_arguments(arguments)
    output_paths = get_output_paths(options.output, options.images) if options.output else []
    for path in filter(None, [*output_paths, options.html]):
        check_not_overwritten([*options.images, *options.profile, *options.instr_map], path)
    warnings: list[str] = []
    step_count = len(options.images) + (2 if options.html else 1)  # each image, the diagnosis and the HTML report
    with show_progress(step_count) as start_step:
        profile = read_traces(options.profile, options.instr_map, warnings)
        ordering = order_images(
            profile, options.images, architecture=options.arch, page_size=options.page_size, progress=start_step
        )
        if options.html:
            start_step(f"Rendering {options.html}")
            write_html_report(ordering, options.html)
    for warning in warnings:
        print_warning(warning)
    # With insufficient coverage, the report is still printed, but existing order files are not replaced.
    coverage_error = get_coverage_error(ordering.coverage, options.min_resolved)
    written_paths: list[str | None] = [None] * len(options.images)
    if not coverage_error:
        for index, path in enumerate(output_paths):
            ordering.images[index].write(path)
            written_paths[index] = path
    print_report(ordering, written_paths, options)
    if coverage_error:
        raise ProbelinkError(coverage_error)
    return 0
