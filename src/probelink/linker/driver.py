"""Parses a command line, runs the pipeline, and writes the reports that the options request."""

lazy import json
lazy import os
lazy from collections.abc import Callable, Iterable

from probelink import __version__
from probelink.errors import print_diagnostic, print_warning
from probelink.files import print_report
from probelink.linker.arch.targets import TARGET_NAMES
from probelink.linker.context import LinkContext
from probelink.linker.options.defaults import apply_defaults, select_target
from probelink.linker.options.parser import parse_options
from probelink.linker.options.settings import Options
from probelink.linker.pipeline import run_pipeline
from probelink.linker.timing import Timer
lazy from probelink.linker.options.help import format_help
lazy from probelink.linker.reports.dependencies import write_dependency_info
lazy from probelink.linker.reports.reproduce import write_reproducer
lazy from probelink.linker.reports.statistics import print_statistics
lazy from probelink.linker.reports.time_trace import write_time_trace

# CMake and Meson identify a linker by "LLD" and "ld64.lld", and select its options by the first number in this line.
VERSION_LINE = f"probelink, compatible with LLD 22.1 as ld64.lld; version {__version__}"

type WarningHandler = Callable[[str], object]


def run_link(
    arguments: Iterable[str | os.PathLike[str]], on_warning: WarningHandler | None, *, owns_process: bool = False
) -> LinkContext | None:
    """Run the link that `arguments` describe. Return its context, or None if they request only help or a version.

    If `owns_process` is true, the context keeps its memory, so that the caller can exit without freeing it.
    Only then are inputs memory-mapped, because surviving the truncation of one requires a process-wide signal handler.
    """
    timer = Timer()
    options = timer.measure_pass(parse_options, arguments)
    if text := format_help_or_version(options):
        print_report([text])
        return None
    if options.verbose:
        print_diagnostic(VERSION_LINE)
        if not options.inputs:
            return None
    target = select_target(options)
    apply_defaults(options, target)
    options.freeze()
    warn = deduplicate_warnings(on_warning or (lambda message: print_warning(message, options.color_mode)))
    ctx = LinkContext(options, target, timer, warn, can_map_files=owns_process)
    try:
        link_and_report(ctx)
    finally:
        if not owns_process:  # reference cycles would keep the memory and the inputs until the next full collection
            ctx.release()
    return ctx


def format_help_or_version(options: Options) -> str:
    """Return the text that `options` request instead of a link, or an empty string."""
    if options.show_help:
        return format_help()
    if options.show_version_details:
        return json.dumps({"version": __version__, "architectures": TARGET_NAMES}, indent=2)
    return VERSION_LINE if options.show_version else ""


def deduplicate_warnings(on_warning: WarningHandler) -> WarningHandler:
    reported_messages = set()

    def warn_once(message: str) -> None:
        if message not in reported_messages:
            reported_messages.add(message)
            on_warning(message)

    return warn_once


def link_and_report(ctx: LinkContext) -> None:
    options = ctx.options
    try:
        for warning in options.warnings:
            ctx.warn(warning)
        load_result, layout = run_pipeline(ctx)
    finally:
        if options.reproducer_path:  # the reproducer is written even if the link fails
            write_reproducer(ctx)
    if options.dependency_info_path:
        write_dependency_info(ctx, load_result.missing_paths)
    if options.print_statistics and layout:
        print_statistics(ctx, layout)
    if options.time_trace is not None:
        write_time_trace(ctx)
