"""Lists the functions of a traced run in order of first call, as input for `probelink order`."""

import os
from collections.abc import Iterable

from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats.xray_log.base import SIGNATURE_SEARCH_SIZE
from probelink.formats.xray_log.readers import detect_log_format
lazy from probelink.xray.reading.first_entries import FirstEntries
lazy from probelink.xray.reading.trace import Trace

__all__ = ["first_call_traces"]

type StrPath = str | os.PathLike[str]


def is_xray_log(path: StrPath) -> bool:
    """Return whether `path` is a regular file that starts with the header of a native or LLVM XRay log."""
    if not os.path.isfile(path):  # reading from a pipe would consume its contents
        return False
    with ErrorContext(path), open(path, "rb") as file:
        return detect_log_format(file.read(SIGNATURE_SEARCH_SIZE)) is not None


def first_call_traces(
    path: StrPath, instr_maps: Iterable[StrPath] = (), warnings: list[str] | None = None
) -> list[list[str]]:
    """Return, for each process in the log at `path`, its function symbols in order of first call.

    An LLVM log needs its binary in `instr_maps`. Warnings, such as for a truncated log, are appended to `warnings`.
    """
    trace, first_entries = Trace(path, instr_maps), FirstEntries()
    for events in trace.read_events():
        first_entries.add_batch(events)
    symbols_by_process: dict[int, dict[str, None]] = {}  # each value is an ordered set
    for pair_index in sorted(range(first_entries.pairs.count), key=first_entries.ticks.__getitem__):
        thread_index, function_index = first_entries.pairs.get_pair(pair_index)
        if (symbol := trace.symbolizer.get_symbol_name(function_index)) is not None:
            symbols_by_process.setdefault(trace.log.get_process_id(thread_index), {})[symbol] = None
    if not symbols_by_process:
        cause = "; ".join(trace.warnings) or "an LLVM log needs a binary with symbols; specify it with --instr_map"
        raise ProbelinkError(f"{path}: no function in the trace has a symbol: {cause}")
    if warnings is not None:
        warnings += [f"{path}: {warning}" for warning in trace.warnings]
    return [list(symbols) for symbols in symbols_by_process.values()]
