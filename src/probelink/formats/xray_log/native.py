"""Reads the records of probelink's native log. The `formats.xray_log` package defines the layout."""

import os
from collections.abc import Iterator
from functools import partial

import cython

from probelink.columns.arrays import allocate_i32s
from probelink.columns.pair_table import PairTable, ensure_length, intern_pair
from probelink.columns.types import Bytes, I32s, i64
from probelink.columns.unaligned import align_up, load32, load64
from probelink.formats.xray_log import (
    CLOCK_WORD,
    OPERAND_SHIFT,
    SHORT_ENTER,
    SHORT_FUNCTION_MASK,
    SHORT_FUNCTION_SHIFT,
    SHORT_STAMP_MASK,
    SHORT_STAMP_SHIFT,
    STAMP_MASK,
    TAG_CONTROL,
    TAG_CUSTOM,
    TAG_ENTER,
    TAG_ENTER_ARGUMENT,
    TAG_EXIT,
    TAG_MASK,
    TAG_TYPED,
    TAG_UNWIND,
    UNKNOWN_FUNCTION,
    WORD_SIZE,
    Chunk,
    read_log,
)
from probelink.formats.xray_log.base import CONSTANT_TSC, MODE_BASIC, NONSTOP_TSC, FileHeader, LogFile, LogReader, Run
from probelink.formats.xray_log.events import (
    BATCH_SIZE,
    CUSTOM_EVENT,
    ENTER,
    EXIT,
    EXIT_RESUMED,
    RESUME,
    TICKS_MASK,
    TYPED_EVENT,
    Events,
    add_argument,
    add_event,
)

DOUBLE_WORD_SIZE = 2 * WORD_SIZE
CONVERTED_VERSION = 3  # the basic log version that `convert` reports for a native log
ERRNO_MASK = 0xFFFF


@cython.final
@cython.cclass
class StreamDecoder:
    """Decodes the chunks of one thread, a batch at a time.

    The thread's call stack has three parts, outermost first: `resumed_depth` calls that began before the log,
    `unlisted_depth` calls that also began before the log but whose functions are unknown, and the calls whose
    entry records were decoded. `stack` omits the second part.
    """

    functions: PairTable
    thread_index: i64
    data: Bytes
    file_offset: i64  # the file offset at which `data` starts
    offset: i64  # the offset of the next record in `data`
    ticks: i64
    stack: I32s  # function indexes
    depth: i64  # the number of entries in `stack`
    resumed_depth: i64
    unlisted_depth: i64
    pending_exits: i64  # the number of calls to end before the next record is decoded
    pending_resumes: i64  # the number of function ids that precede the first record in `data`

    def __init__(self, functions: PairTable, thread_index: int) -> None:
        self.functions = functions
        self.thread_index = thread_index
        self.data = memoryview(b"")
        self.file_offset = self.offset = self.ticks = 0
        self.stack = allocate_i32s(0)
        self.depth = self.resumed_depth = self.unlisted_depth = 0
        self.pending_exits = self.pending_resumes = 0

    def start_chunk(self, data: Bytes, file_offset: int, ticks: int, resumed_count: int) -> None:
        """Start to decode `data`, which contains the function ids of `resumed_count` open calls and then records."""
        self.data = data
        self.file_offset = file_offset
        self.offset = 0
        self.ticks = ticks
        self.pending_resumes = resumed_count

    def has_pending_input(self) -> bool:
        return self.offset < len(self.data) or self.pending_exits > 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def push_call(self, events: Events, kind: i64, function_id: i64) -> None:
        function_index: i64 = intern_pair(self.functions, 0, function_id)
        self.stack[self.depth] = function_index
        self.depth += 1
        add_event(events, kind, function_index, self.thread_index, self.ticks)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def pop_call(self, events: Events) -> None:
        if self.depth > self.resumed_depth:
            self.depth -= 1
            add_event(events, EXIT, self.stack[self.depth], self.thread_index, self.ticks)
        elif self.unlisted_depth:
            self.unlisted_depth -= 1
        elif self.depth:
            self.depth = self.resumed_depth = self.depth - 1
            add_event(events, EXIT_RESUMED, self.stack[self.depth], self.thread_index, self.ticks)

    @cython.cfunc
    @cython.nogil
    def apply_pending_exit(self, events: Events) -> None:
        """Apply one pending exit. The exits of unlisted calls produce no events, so they are applied all at once."""
        if self.depth == self.resumed_depth and self.unlisted_depth:
            exit_count: i64 = min(self.unlisted_depth, self.pending_exits)
            self.unlisted_depth -= exit_count
            self.pending_exits -= exit_count
        else:
            self.pop_call(events)
            self.pending_exits = self.pending_exits - 1 if self.depth or self.unlisted_depth else 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def advance_clock(self, timestamp_bits: i64, mask: i64) -> None:
        """Advance `ticks` to the next value whose bits under `mask` equal `timestamp_bits`."""
        self.ticks += (timestamp_bits - self.ticks) & mask

    @cython.cfunc
    @cython.nogil
    def consume_bytes(self, size: i64) -> bool:
        """Advance `offset` by `size`, and return whether those bytes are inside the chunk."""
        self.offset += size
        return self.offset <= len(self.data)

    @cython.cfunc
    @cython.nogil
    def decode_payload_event(self, events: Events, kind: i64, payload_size: i64) -> None:
        """Decode the part of a custom or typed event that follows its size field."""
        type_offset: i64 = self.offset
        type_size: i64 = DOUBLE_WORD_SIZE if kind == TYPED_EVENT else 0
        if not self.consume_bytes(type_size + align_up(payload_size, WORD_SIZE)):
            return
        function_index: i64 = (
            self.stack[self.depth - 1] if self.depth else intern_pair(self.functions, 0, UNKNOWN_FUNCTION)
        )
        row: i64 = add_event(events, kind, function_index, self.thread_index, self.ticks)
        events.operand[row] = self.file_offset + type_offset + type_size
        events.operand_size[row] = payload_size
        events.event_type[row] = load64(self.data, type_offset) if kind == TYPED_EVENT else 0

    @cython.cfunc
    @cython.nogil
    def decode_uncommon_record(self, events: Events, first_word: i64) -> None:
        """Decode a record other than a short entry or an exit."""
        tag: i64 = first_word & TAG_MASK
        body_offset: i64 = self.offset
        if tag == TAG_CONTROL:
            if first_word == CLOCK_WORD and self.consume_bytes(DOUBLE_WORD_SIZE):
                self.ticks = load64(self.data, body_offset) & TICKS_MASK
            else:
                self.offset = len(self.data)
        elif tag == TAG_UNWIND:
            self.pending_exits = first_word >> OPERAND_SHIFT
        else:
            self.advance_clock(first_word >> OPERAND_SHIFT, STAMP_MASK)
            if tag == TAG_ENTER and self.consume_bytes(WORD_SIZE):
                self.push_call(events, ENTER, load32(self.data, body_offset))
            elif tag == TAG_ENTER_ARGUMENT and self.consume_bytes(WORD_SIZE + DOUBLE_WORD_SIZE):
                self.push_call(events, ENTER, load32(self.data, body_offset))
                add_argument(events, load64(self.data, body_offset + WORD_SIZE))
            elif tag in (TAG_CUSTOM, TAG_TYPED) and self.consume_bytes(WORD_SIZE):
                kind: i64 = CUSTOM_EVENT if tag == TAG_CUSTOM else TYPED_EVENT
                self.decode_payload_event(events, kind, load32(self.data, body_offset))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def decode_record(self, events: Events) -> None:
        first_word: i64 = load32(self.data, self.offset)
        self.offset += WORD_SIZE
        if self.pending_resumes:
            self.push_call(events, RESUME, first_word)
            self.pending_resumes -= 1
            self.resumed_depth = self.depth
        elif first_word & SHORT_ENTER:
            self.advance_clock(first_word >> SHORT_STAMP_SHIFT, SHORT_STAMP_MASK)
            self.push_call(events, ENTER, first_word >> SHORT_FUNCTION_SHIFT & SHORT_FUNCTION_MASK)
        elif first_word & TAG_MASK == TAG_EXIT:
            self.advance_clock(first_word >> OPERAND_SHIFT, STAMP_MASK)
            self.pop_call(events)
        else:
            self.decode_uncommon_record(events, first_word)

    def decode_batch(self, events: Events) -> None:
        self.stack = ensure_length(self.stack, self.depth + min(BATCH_SIZE, len(self.data)))
        with cython.nogil:
            while events.count < BATCH_SIZE and (self.pending_exits or self.offset < len(self.data)):
                if self.pending_exits:
                    self.apply_pending_exit(events)
                else:
                    self.decode_record(events)


class NativeLogReader(LogReader):
    """Reads a native log, in which each run is the chunks of one stream."""

    is_native = True

    def __init__(self, file: LogFile) -> None:
        header, binaries, chunks, is_truncated = read_log(file.descriptor)
        flags = CONSTANT_TSC | NONSTOP_TSC
        super().__init__(file, FileHeader(CONVERTED_VERSION, MODE_BASIC, flags, header.ticks_per_second))
        self.binaries = binaries
        self.chunks_by_stream: dict[int, list[Chunk]] = {}
        for chunk in chunks:
            self.chunks_by_stream.setdefault(chunk.stream, []).append(chunk)
        if is_truncated:
            self.report_truncation()
        if header.lost_events:
            cause = f": {os.strerror(header.error & ERRNO_MASK)}" if header.error else ""
            self.add_warning(f"{header.lost_events} events could not be recorded{cause}")
        if any(stream_chunks[0].serial for stream_chunks in self.chunks_by_stream.values()):
            self.add_warning("the oldest events were overwritten: the log contains only the most recent events")

    def list_runs(self) -> list[Run]:
        return [partial(self.read_stream, index, chunks) for index, chunks in enumerate(self.chunks_by_stream.values())]

    def read_stream(self, stream_index: int, chunks: list[Chunk], buffers: Iterator[Events]) -> Iterator[Events]:
        self.threads.reserve(1)
        thread_index = intern_pair(self.threads, chunks[0].tid, stream_index << 32 | chunks[0].pid)
        decoder = StreamDecoder(self.functions, thread_index)
        expected_serial = -1
        for chunk in chunks:
            resumed_count = 0
            if chunk.serial != expected_serial:  # the previous chunk is missing, so the decoder's stack is stale
                decoder.pending_exits = decoder.depth + decoder.unlisted_depth
                yield from self.drain_decoder(decoder, buffers)
                decoder.unlisted_depth = chunk.depth - chunk.listed
                resumed_count = chunk.listed
            start = chunk.start - resumed_count * WORD_SIZE
            data = memoryview(self.file.read(start, chunk.end - start))
            decoder.start_chunk(data, start, chunk.ticks & TICKS_MASK, resumed_count)
            yield from self.drain_decoder(decoder, buffers)
            expected_serial = chunk.serial + 1

    def drain_decoder(self, decoder: StreamDecoder, buffers: Iterator[Events]) -> Iterator[Events]:
        while decoder.has_pending_input():
            events = self.start_batch(buffers)
            decoder.decode_batch(events)
            yield events
