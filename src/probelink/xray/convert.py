"""Converts a trace to another format."""

from collections.abc import Iterator

from probelink.errors import ProbelinkError
from probelink.xray.reading.trace import Trace
lazy from probelink.xray.reading.write_basic import encode_basic_log
lazy from probelink.xray.reading.write_perfetto import encode_perfetto_trace
lazy from probelink.xray.reading.write_trace_event import encode_trace_events
lazy from probelink.xray.reading.write_yaml import encode_yaml_log

__all__ = ["convert"]

OUTPUT_FORMATS = ("raw", "yaml", "trace_event", "perfetto")


def convert(
    trace: Trace,
    output_format: str,
    *,
    symbolize: bool = True,
    demangle: bool = True,
    sort: bool = True,
    follow_tail_calls: bool = True,
) -> Iterator[bytes | memoryview]:
    """Return the chunks of `trace` in `output_format`. Each chunk is valid only until the next one is requested.

    "raw" (LLVM's basic log) and "yaml" hold the events as they were logged. "trace_event" and "perfetto" hold properly
    nested calls. With `sort`, the threads' events are interleaved by timestamp.
    """

    def get_name(function_index: int) -> str:
        return (
            trace.symbolizer.get_name(function_index, demangle)
            if symbolize
            else str(trace.log.get_function_id(function_index))
        )

    if output_format not in OUTPUT_FORMATS:
        raise ProbelinkError(f"unknown output format {output_format!r}: expected one of {', '.join(OUTPUT_FORMATS)}")
    if output_format == "raw":
        return encode_basic_log(trace.log, trace.read_events(sort))
    if output_format == "yaml":
        return encode_yaml_log(trace.log, trace.read_events(sort), get_name)
    encode_calls = encode_perfetto_trace if output_format == "perfetto" else encode_trace_events
    calls = trace.read_calls(sort, follow_tail_calls)
    return encode_calls(trace.log, calls, get_name, trace.event_merger.earliest_ticks)
