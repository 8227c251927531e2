"""Computes the call count and latency statistics of each function in a trace."""

from collections.abc import Iterator

from probelink.named_tuples import NamedTuple
from probelink.xray.reading.latencies import Latencies
from probelink.xray.reading.trace import Trace

__all__ = ["FunctionAccount", "Latency", "account"]

STATISTIC_NAMES = ("count", "min", "med", "90p", "99p", "max", "sum")  # llvm-xray's names for the fields of `Latency`
SORT_KEYS = ("funcid", *STATISTIC_NAMES, "func")


class Latency(NamedTuple):
    """A call count and duration statistics, in seconds, or in ticks if the log does not specify a clock frequency."""

    calls: int
    minimum: float
    median: float
    percentile_90: float
    percentile_99: float
    maximum: float
    total: float


class FunctionAccount(NamedTuple):
    function_id: int
    name: str
    location: str  # file:line:column
    latency: Latency


def convert_to_seconds(latencies: Latencies, frequency: int) -> dict[int, Latency]:
    """Return the `Latency` of each group in `latencies`, with durations divided by `frequency` unless that is 0."""
    return {
        group: Latency(call_count, *[ticks / (frequency or 1) for ticks in durations])
        for group, (call_count, *durations) in latencies.compute_statistics().items()
    }


def account(
    trace: Trace, *, recursive_only: bool = False, follow_tail_calls: bool | None = None
) -> list[FunctionAccount]:
    """Return a `FunctionAccount` for each function that was called in `trace`, in order of function id.

    With `recursive_only`, count only calls that are part of a recursion. If `follow_tail_calls` is None, a call that
    makes a tail call lasts until its exit in the log: the jump in an LLVM log, or the callee's return in a native log.
    """
    if follow_tail_calls is None:
        follow_tail_calls = trace.log.is_native
    (latencies,) = trace.aggregate_calls(
        lambda: [Latencies(by_edge=False, with_percentiles=True, recursive_only=recursive_only)],
        follow_tail_calls,
        exits_only=not recursive_only,
    )
    latency_by_function = convert_to_seconds(latencies, trace.frequency)
    locations = trace.symbolizer.find_source_locations(list(latency_by_function))
    return sorted(
        FunctionAccount(
            trace.log.get_function_id(function_index),
            trace.symbolizer.get_name(function_index),
            locations[function_index],
            latency,
        )
        for function_index, latency in latency_by_function.items()
    )


def sort_accounts(accounts: list[FunctionAccount], key: str, descending: bool = False) -> list[FunctionAccount]:
    """Return `accounts` sorted by `key`, which is one of SORT_KEYS."""
    column = SORT_KEYS.index(key)
    return sorted(accounts, key=lambda row: (row.function_id, *row.latency, row.name)[column], reverse=descending)


def format_text_table(accounts: list[FunctionAccount], total_function_count: int) -> Iterator[str]:
    """Yield the lines of llvm-xray's text format. `total_function_count` includes functions omitted from `accounts`."""
    row_format = "{:>9} {:>10} [{:>9}, {:>9}, {:>9}, {:>9}, {:>9}] {:>9}  {}\n"
    yield f"Functions with latencies: {total_function_count}\n"
    yield row_format.format("funcid", *STATISTIC_NAMES, f"{'function':<12}")
    for function_id, name, location, (call_count, *durations) in accounts:
        duration_fields = [f"{duration:.6f}" for duration in durations]
        yield row_format.format(function_id, call_count, *duration_fields, f"{location}: {name}")


def format_csv_table(accounts: list[FunctionAccount]) -> Iterator[str]:
    """Yield the lines of llvm-xray's CSV format."""
    yield "funcid,count,min,median,90%ile,99%ile,max,sum,debug,function\n"
    for function_id, name, location, (call_count, *durations) in accounts:
        duration_fields = [f"{duration:e}" for duration in durations]
        quoted_fields = ['"' + text.replace('"', '""') + '"' for text in (location, name)]
        yield ",".join([str(function_id), str(call_count), *duration_fields, *quoted_fields]) + "\n"
