"""Writes nested calls in the JSON trace event format of Chrome's trace viewer."""

import json
from collections.abc import Callable, Iterable, Iterator

import cython

from probelink.columns.types import I32s, i64
from probelink.formats.xray_log.base import LogReader
from probelink.formats.xray_log.events import Events, has_payload, is_entry
from probelink.xray.reading.call_tree import NO_PARENT, CallTree
from probelink.xray.reading.output import (
    DIGITS_PER_GROUP,
    NANOSECONDS_PER_SECOND,
    OutputBuffer,
    StringCache,
    cache_literals,
    convert_to_tenths_of_nanoseconds,
    write_byte,
    write_decimal,
    write_digits,
    write_string,
)

# Indexes in LITERALS
FIRST_SEPARATOR = 0
SEPARATOR = 1
STACK_FRAME_KEY = 2
EVENT_END = 3
LITERALS = (b"\n", b",\n", b'", "sf" : "', b'" }')
MAX_FIXED_SIZE = 128  # an upper bound on the size of one event's literals and numbers

PHASE_BEGIN = ord("B")
PHASE_END = ord("E")
TIME_UNITS_PER_MICROSECOND = 10_000  # the time unit is a tenth of a nanosecond
FIRST_FRAME_NODE = 1  # the call tree node of stack frame 0; node 0 is the root


@cython.final
@cython.cclass
class TraceEventWriter:
    output: OutputBuffer
    literals: StringCache
    function_strings: StringCache
    thread_strings: StringCache
    origin_ticks: i64
    frequency: i64
    next_separator: i64  # an index in `literals`

    def __init__(
        self, function_strings: StringCache, thread_strings: StringCache, origin_ticks: int, frequency: int
    ) -> None:
        self.output = OutputBuffer()
        self.literals = cache_literals(*LITERALS)
        self.function_strings = function_strings
        self.thread_strings = thread_strings
        self.origin_ticks = origin_ticks
        self.frequency = frequency
        self.next_separator = FIRST_SEPARATOR

    def format_batch(self, calls: Events, event_nodes: I32s) -> memoryview:
        """Return the JSON for the entries and exits in `calls`. `event_nodes` holds the call tree node of each row."""
        max_event_size = MAX_FIXED_SIZE + self.function_strings.max_size + self.thread_strings.max_size
        self.output.reset(calls.count * max_event_size)
        row: i64
        with cython.nogil:
            for row in range(calls.count):
                if not has_payload(calls.kind[row]):
                    self.write_event(calls, row, event_nodes[row])
        return self.output.get_contents()

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_event(self, calls: Events, row: i64, node: i64) -> None:
        timestamp: i64 = convert_to_tenths_of_nanoseconds(max(0, calls.ticks[row] - self.origin_ticks), self.frequency)
        write_string(self.output, self.literals, self.next_separator)
        write_string(self.output, self.function_strings, calls.function_index[row])
        write_byte(self.output, PHASE_BEGIN if is_entry(calls.kind[row]) else PHASE_END)
        write_string(self.output, self.thread_strings, calls.thread_index[row])
        write_decimal(self.output, timestamp // TIME_UNITS_PER_MICROSECOND)
        write_byte(self.output, ord("."))
        write_digits(self.output, timestamp % TIME_UNITS_PER_MICROSECOND, DIGITS_PER_GROUP)
        write_string(self.output, self.literals, STACK_FRAME_KEY)
        write_decimal(self.output, node - FIRST_FRAME_NODE)
        write_string(self.output, self.literals, EVENT_END)
        self.next_separator = SEPARATOR


def format_stack_frames(tree: CallTree, get_name: Callable[[int], str]) -> Iterator[bytes]:
    """Yield a member of the `stackFrames` object for each node of `tree` other than the root."""
    for node, (parent, function_index) in enumerate(
        zip(tree.get_parent_column(), tree.get_function_column(), strict=True)
    ):
        if parent != NO_PARENT:
            separator = "," if node > FIRST_FRAME_NODE else ""
            parent_field = f', "parent": "{parent - FIRST_FRAME_NODE}"' if parent >= FIRST_FRAME_NODE else ""
            name = json.dumps(get_name(function_index))
            yield f'{separator}\n    "{node - FIRST_FRAME_NODE}" : {{ "name" : {name}{parent_field} }}'.encode()


def encode_trace_events(
    log: LogReader, batches: Iterable[Events], get_name: Callable[[int], str], earliest_ticks: int
) -> Iterator[bytes | memoryview]:
    """Yield the chunks of a JSON trace that contains `batches`. `get_name` returns the name for a function index.

    Viewers parse timestamps as doubles, which have nanosecond precision only near 0. Timestamps are therefore relative
    to `earliest_ticks`, rounded down to a whole second.
    """

    def format_function_fields(function_index: int) -> bytes:
        return f'    {{ "name" : {json.dumps(get_name(function_index))}, "ph" : "'.encode()

    def format_thread_fields(thread_index: int) -> bytes:
        thread_id, process_id = log.get_thread_id(thread_index), log.get_process_id(thread_index)
        return f'", "tid" : "{thread_id}", "pid" : "{process_id or 1}", "ts" : "'.encode()

    frequency = log.header.frequency or NANOSECONDS_PER_SECOND
    origin_seconds = earliest_ticks // frequency
    function_strings, thread_strings = StringCache(format_function_fields), StringCache(format_thread_fields)
    writer = TraceEventWriter(function_strings, thread_strings, origin_seconds * frequency, frequency)
    tree = CallTree(by_thread=False)
    yield b'{\n  "traceEvents": ['
    for calls in batches:
        tree.add_batch(calls, log.functions.count, log.threads.count)
        function_strings.extend_to(log.functions.count)
        thread_strings.extend_to(log.threads.count)
        yield writer.format_batch(calls, tree.event_nodes)
    yield b'\n  ],\n  "displayTimeUnit": "ns",\n'
    yield f'  "otherData": {{ "origin_seconds": "{origin_seconds}" }},\n  "stackFrames": {{'.encode()
    yield from format_stack_frames(tree, get_name)
    yield b"\n  }\n}\n"
