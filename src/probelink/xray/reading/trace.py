"""`Trace`: an open XRay log of any format, with the symbols of its functions."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property

from probelink.columns.pair_table import PairTable
from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats.xray_log.events import Events
from probelink.formats.xray_log.readers import open_log
from probelink.xray.reading.branches import BranchAnalyzer
from probelink.xray.reading.call_stacks import CallStackBuilder
from probelink.xray.reading.prefetch import create_buffer_ring, prefetch_batches
from probelink.xray.reading.symbolizer import Symbolizer
lazy from probelink.xray.reading.call_tree import CallTree
lazy from probelink.xray.reading.event_merger import EventMerger
lazy from probelink.xray.reading.latencies import Latencies

__all__ = ["Trace"]

type StrPath = str | os.PathLike[str]
type Aggregator = CallTree | Latencies


class Trace:
    """A native probelink log, or an LLVM log in the basic, FDR or YAML format.

    `instr_maps` are the paths of binaries, or of the YAML maps that `extract` wrote for them. For an LLVM log, pass the
    executable and then its instrumented libraries in load order. A native log needs them only for binaries that have
    moved. `architecture` selects the slice of a universal file.
    """

    def __init__(self, path: StrPath, instr_maps: Iterable[StrPath] = (), architecture: str | None = None) -> None:
        self.path = os.fspath(path)
        with ErrorContext(self.path):
            self.log = open_log(path)
        self.symbolizer = Symbolizer(self.log, [os.fspath(map_path) for map_path in instr_maps], architecture)
        self.branch_analyzer = BranchAnalyzer(self.symbolizer)
        self.frequency = self.log.header.frequency  # in ticks per second, or 0 if unknown

    @property
    def warnings(self) -> list[str]:
        """The warnings about data that is missing from the log. The list is complete once the log has been read."""
        return self.log.warnings

    @cached_property
    def event_merger(self) -> EventMerger:
        with ErrorContext(self.path):
            return EventMerger(self.log)

    def read_events(self, sort_by_time: bool = False) -> Iterator[Events]:
        """Yield batches of the events as they were logged. With `sort_by_time`, interleave the threads by timestamp."""
        with ErrorContext(self.path):
            source = self.event_merger if sort_by_time else self.log
            yield from prefetch_batches(source.read_batches(create_buffer_ring()))
        if not self.log.functions.count:
            self.log.add_warning("the log contains no events")

    def read_calls(self, sort_by_time: bool = False, follow_tail_calls: bool = True) -> Iterator[Events]:
        """Return batches of the events, repaired so that the calls are properly nested."""
        unwound_calls = PairTable()
        if self.can_repair_unwinds():  # a first pass fills `unwound_calls`
            builder = self.create_stack_builder(follow_tail_calls, unwound_calls, exits_only=True)
            for _ in self.build_calls(builder, sort_by_time=False):
                pass
        builder = self.create_stack_builder(follow_tail_calls, unwound_calls, exits_only=False)
        return prefetch_batches(self.build_calls(builder, sort_by_time))

    def aggregate_calls[Aggregators: Sequence[Aggregator]](
        self, create_aggregators: Callable[[], Aggregators], follow_tail_calls: bool = True, *, exits_only: bool = False
    ) -> Aggregators:
        """Pass every call to the aggregators from `create_aggregators`, and return them.

        With `exits_only`, the aggregators receive only the exit event of each call.
        An LLVM log shows that a call was unwound only when an outer call exits. If the first pass finds such calls,
        the log is read again into new aggregators.
        """
        unwound_calls = PairTable()
        while True:
            aggregators = create_aggregators()
            builder = self.create_stack_builder(follow_tail_calls, unwound_calls, exits_only)
            # Decoding, nesting and aggregation each have a thread.
            for calls in prefetch_batches(self.build_calls(builder, sort_by_time=False)):
                for aggregator in aggregators:
                    aggregator.add_batch(calls, self.log.functions.count, self.log.threads.count)
            if builder.has_known_unwinds or not unwound_calls.count or not self.can_repair_unwinds():
                return aggregators

    def can_repair_unwinds(self) -> bool:
        return not self.log.is_native and self.branch_analyzer.has_machine_code()

    def create_stack_builder(
        self, follow_tail_calls: bool, unwound_calls: PairTable, exits_only: bool
    ) -> CallStackBuilder:
        if self.log.is_native and not follow_tail_calls:
            raise ProbelinkError(f"{self.path}: --tail-calls=detach is supported only for LLVM logs")
        return CallStackBuilder(follow_tail_calls, unwound_calls, exits_only)

    def build_calls(self, builder: CallStackBuilder, sort_by_time: bool) -> Generator[Events]:
        """Pass the log's events through `builder`, supplying the branch flags that it needs, and yield its output."""
        for events in self.read_events(sort_by_time):
            builder.start_batch(self.log.functions.count, self.log.threads.count)
            row = 0
            while (row := builder.process_events(events, row)) < events.count:
                caller, callee = builder.branch_pairs.get_pair(builder.pending_pair_index)
                builder.set_pending_flags(self.branch_analyzer.compute_branch_flags(caller, callee))
            yield builder.output
        builder.start_batch(self.log.functions.count, self.log.threads.count)
        builder.end_open_calls()
        yield builder.output
        self.report_repairs(builder)

    def report_repairs(self, builder: CallStackBuilder) -> None:
        if builder.unmatched_exit_count:
            self.log.add_warning(f"ignored {builder.unmatched_exit_count} exit event(s) with no matching entry event")
        if builder.unfinished_call_count:
            self.log.add_warning(
                f"{builder.unfinished_call_count} call(s) are still open at the end of the log; "
                "the timestamp of the thread's last event is used as their exit time"
            )
        if builder.unwound_calls.count and not self.can_repair_unwinds():
            self.log.add_warning(
                f"{builder.unwound_calls.count} call(s) were unwound by an exception or longjmp; without the x86-64 or "
                "AArch64 binary (--instr_map), later calls from the catching function are nested inside them"
            )
