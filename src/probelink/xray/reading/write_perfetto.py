"""Writes nested calls as a Perfetto trace: a protocol buffer with a track for each thread and interned names."""

import os
from collections.abc import Callable, Iterable, Iterator

import cython

from probelink.columns.types import i64
from probelink.formats.xray_log.base import LogReader
from probelink.formats.xray_log.events import TYPED_EVENT, Events, has_argument, has_payload, is_entry
from probelink.xray.reading.output import (
    NANOSECONDS_PER_SECOND,
    OutputBuffer,
    StringCache,
    cache_literals,
    convert_to_tenths_of_nanoseconds,
    write_string,
)
from probelink.xray.reading.protobuf import (
    begin_message,
    encode_integer,
    encode_message,
    encode_string,
    end_message,
    write_integer,
)

# Field numbers from perfetto_trace.proto, prefixed by their message type
TRACE_PACKET = 1
PACKET_TIMESTAMP = 8
PACKET_SEQUENCE_ID = 10
PACKET_TRACK_EVENT = 11
PACKET_INTERNED_DATA = 12
PACKET_SEQUENCE_FLAGS = 13
PACKET_TRACK_DESCRIPTOR = 60
EVENT_ANNOTATIONS = 4
EVENT_TYPE = 9
EVENT_NAME_IID = 10
EVENT_TRACK_UUID = 11
EVENT_NAME = 23
ANNOTATION_UINT = 3
ANNOTATION_STRING = 6
ANNOTATION_NAME = 10
INTERNED_EVENT_NAMES = 2
NAME_IID = 1
NAME_TEXT = 2
TRACK_UUID = 1
TRACK_THREAD = 4
THREAD_PID = 1
THREAD_TID = 2

# Enumerators from perfetto_trace.proto
TYPE_SLICE_BEGIN = 1
TYPE_SLICE_END = 2
TYPE_INSTANT = 3
SEQ_INCREMENTAL_STATE_CLEARED = 1
SEQ_NEEDS_INCREMENTAL_STATE = 2

SEQUENCE_ID = 1
FIRST_ID = 1  # added to a function index to form a name's iid, and to a thread index to form a track's uuid
MAX_INT32 = 0x7FFFFFFF
MAX_SLICE_PACKET_SIZE = 96  # below 128, so each length in the packet is one byte


@cython.final
@cython.cclass
class SliceWriter:
    """Encodes entries and exits as the packets that begin and end slices."""

    output: OutputBuffer
    argument_name_field: StringCache
    frequency: i64
    origin_ticks: i64

    def __init__(self, frequency: int, origin_ticks: int) -> None:
        self.output = OutputBuffer()
        self.argument_name_field = cache_literals(encode_string(ANNOTATION_NAME, b"argument"))
        self.frequency = frequency
        self.origin_ticks = origin_ticks

    @cython.ccall
    @cython.nogil
    def compute_timestamp(self, ticks: i64) -> i64:
        """Return the number of nanoseconds from `origin_ticks` to `ticks`."""
        return convert_to_tenths_of_nanoseconds(max(0, ticks - self.origin_ticks), self.frequency) // 10

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_slice_packet(self, calls: Events, row: i64) -> None:
        begins_slice: bool = is_entry(calls.kind[row])
        packet_offset: i64 = begin_message(self.output, TRACE_PACKET)
        write_integer(self.output, PACKET_TIMESTAMP, self.compute_timestamp(calls.ticks[row]))
        write_integer(self.output, PACKET_SEQUENCE_ID, SEQUENCE_ID)
        if begins_slice:
            write_integer(self.output, PACKET_SEQUENCE_FLAGS, SEQ_NEEDS_INCREMENTAL_STATE)
        event_offset: i64 = begin_message(self.output, PACKET_TRACK_EVENT)
        write_integer(self.output, EVENT_TYPE, TYPE_SLICE_BEGIN if begins_slice else TYPE_SLICE_END)
        write_integer(self.output, EVENT_TRACK_UUID, calls.thread_index[row] + FIRST_ID)
        if begins_slice:
            write_integer(self.output, EVENT_NAME_IID, calls.function_index[row] + FIRST_ID)
        if has_argument(calls, row):
            annotation_offset: i64 = begin_message(self.output, EVENT_ANNOTATIONS)
            write_string(self.output, self.argument_name_field, 0)
            write_integer(self.output, ANNOTATION_UINT, calls.operand[row])
            end_message(self.output, annotation_offset)
        end_message(self.output, event_offset)
        end_message(self.output, packet_offset)

    def write_slices(self, calls: Events, row: i64) -> i64:
        """Replace `output` with the packets for `calls` from `row`, stopping at a custom or typed event.

        Return the row of that event, or `calls.count` if there is none.
        """
        self.output.reset(calls.count * MAX_SLICE_PACKET_SIZE)
        with cython.nogil:
            while row < calls.count and not has_payload(calls.kind[row]):
                self.write_slice_packet(calls, row)
                row += 1
        return row


def encode_packet(*fields: bytes, sequence_flags: int = SEQ_NEEDS_INCREMENTAL_STATE) -> bytes:
    sequence_id = encode_integer(PACKET_SEQUENCE_ID, SEQUENCE_ID)
    return encode_message(TRACE_PACKET, *fields, sequence_id, encode_integer(PACKET_SEQUENCE_FLAGS, sequence_flags))


def encode_track_packet(log: LogReader, thread_index: int) -> bytes:
    thread_descriptor = encode_message(
        TRACK_THREAD,
        encode_integer(THREAD_PID, log.get_process_id(thread_index) & MAX_INT32 or 1),
        encode_integer(THREAD_TID, log.get_thread_id(thread_index) & MAX_INT32),
    )
    track_uuid = encode_integer(TRACK_UUID, thread_index + FIRST_ID)
    return encode_packet(encode_message(PACKET_TRACK_DESCRIPTOR, track_uuid, thread_descriptor))


def encode_interned_name_packet(function_index: int, name: str) -> bytes:
    name_iid = encode_integer(NAME_IID, function_index + FIRST_ID)
    event_name = encode_message(INTERNED_EVENT_NAMES, name_iid, encode_string(NAME_TEXT, os.fsencode(name)))
    return encode_packet(encode_message(PACKET_INTERNED_DATA, event_name))


def encode_annotation(name: bytes, value_field: bytes) -> bytes:
    return encode_message(EVENT_ANNOTATIONS, encode_string(ANNOTATION_NAME, name), value_field)


def encode_instant_packet(log: LogReader, calls: Events, row: int, timestamp: int) -> bytes:
    """Return the packet for the custom or typed event in `row`."""
    is_typed = calls.kind[row] == TYPED_EVENT
    fields = [
        encode_integer(EVENT_TYPE, TYPE_INSTANT),
        encode_integer(EVENT_TRACK_UUID, calls.thread_index[row] + FIRST_ID),
        encode_string(EVENT_NAME, b"typed event" if is_typed else b"custom event"),
        encode_annotation(b"data", encode_string(ANNOTATION_STRING, log.read_payload(calls, row))),
    ]
    if is_typed:
        fields.append(encode_annotation(b"type", encode_integer(ANNOTATION_UINT, calls.event_type[row])))
    return encode_packet(encode_integer(PACKET_TIMESTAMP, timestamp), encode_message(PACKET_TRACK_EVENT, *fields))


def encode_perfetto_trace(
    log: LogReader, batches: Iterable[Events], get_name: Callable[[int], str], earliest_ticks: int
) -> Iterator[bytes | memoryview]:
    """Yield the chunks of a Perfetto trace that contains `batches`. `get_name` returns the name for a function index.

    Timestamps are relative to `earliest_ticks`, rounded down to a whole second.
    """
    frequency = log.header.frequency or NANOSECONDS_PER_SECOND
    writer = SliceWriter(frequency, earliest_ticks - earliest_ticks % frequency)
    next_thread_index = next_function_index = (
        0  # the first thread without a track, and the first function without a name
    )
    yield encode_packet(sequence_flags=SEQ_INCREMENTAL_STATE_CLEARED)
    for calls in batches:
        while next_thread_index < log.threads.count:
            yield encode_track_packet(log, next_thread_index)
            next_thread_index += 1
        while next_function_index < log.functions.count:
            yield encode_interned_name_packet(next_function_index, get_name(next_function_index))
            next_function_index += 1
        row = writer.write_slices(calls, 0)
        while row < calls.count:
            yield writer.output.get_contents()
            yield encode_instant_packet(log, calls, row, writer.compute_timestamp(calls.ticks[row]))
            row = writer.write_slices(calls, row + 1)
        yield writer.output.get_contents()
