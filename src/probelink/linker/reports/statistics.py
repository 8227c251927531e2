"""Prints the report of -print_statistics: the time of each pass, the input and output sizes, and peak memory use."""

import resource
import sys
import time

from probelink.errors import print_diagnostic
from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # ru_maxrss is in bytes on macOS, and in KiB on Linux
LABEL_WIDTH = 26


def print_statistics(ctx: LinkContext, layout: Layout) -> None:
    print_diagnostic("\n".join([*format_pass_times(ctx), *format_counters(ctx, layout)]))


def format_pass_times(ctx: LinkContext) -> list[str]:
    total_seconds = time.perf_counter() - ctx.timer.start_time
    durations = [(name.replace("_", " "), end_time - start_time) for name, start_time, end_time in ctx.timer.spans]
    return [
        f"{label:>{LABEL_WIDTH}}: {seconds * 1000:9.1f} milliseconds ({seconds / total_seconds:6.1%})"
        for label, seconds in [*durations, ("total", total_seconds)]
    ]


def format_counters(ctx: LinkContext, layout: Layout) -> list[str]:
    counters = {
        "objects": len(ctx.loaded_objects),
        "bytes in objects": sum(ctx.tables.objects.size[obj] for obj in ctx.loaded_objects),
        "archives": sum(file.archive is not None for file in ctx.files),
        "dylibs": len(ctx.dylibs) - 1,
        "bytes written": max((segment.file_offset + segment.file_size for segment in layout.segments), default=0),
        "bytes of memory at peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT,
    }
    return [f"{label:>{LABEL_WIDTH}}: {value:,}" for label, value in counters.items()]
