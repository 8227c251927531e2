"""Reads LLVM's flight data recorder (FDR) log, versions 1 to 5: a file header, then per-thread buffers of records."""

from collections.abc import Iterator
from functools import partial

import cython

from probelink.columns.pair_table import PairTable, intern_pair
from probelink.columns.types import Bytes, i64
from probelink.columns.unaligned import load16, load32, load64, sign_extend
from probelink.errors import FormatError
from probelink.formats.xray_log.base import FILE_HEADER, LogFile, LogReader, Run, read_file_header
from probelink.formats.xray_log.events import (
    BATCH_SIZE,
    CUSTOM_EVENT,
    ENTER_WITH_ARGUMENT,
    TICKS_MASK,
    TYPED_EVENT,
    Events,
    add_argument,
    add_llvm_event,
)

BUFFER_SIZE_OFFSET = 16  # the offset of the fixed buffer size in a version 1 file header
METADATA_BIT = 1  # set in the first byte of a metadata record, and clear in that of a function record

# A function record has the kind in bits 1 to 3, the function id in bits 4 to 31, and then a 32-bit timestamp delta.
FUNCTION_RECORD_SIZE = 8
FUNCTION_KIND_SHIFT = 1
FUNCTION_KIND_MASK = 7
FUNCTION_ID_SHIFT = 4
FUNCTION_DELTA_OFFSET = 4

# A metadata record has the type in bits 1 to 7, and then a body.
METADATA_RECORD_SIZE = 16
METADATA_TYPE_SHIFT = 1
BODY_OFFSET = 1

# Metadata types, with the fields of their bodies
NEW_BUFFER = 0  # thread id
END_OF_BUFFER = 1
NEW_CPU = 2  # CPU, timestamp
TSC_WRAP = 3  # timestamp
WALL_TIME = 4  # seconds, microseconds
CUSTOM_EVENT_MARKER = 5  # payload size, timestamp and CPU (from version 5, a delta); the payload follows the record
CALL_ARGUMENT = 6  # argument
BUFFER_EXTENTS = 7  # size of the rest of the buffer
TYPED_EVENT_MARKER = 8  # payload size, delta, event type; the payload follows the record
PROCESS_ID = 9  # process id

# Field offsets from the start of a metadata record
NEW_CPU_TICKS_OFFSET = 3
EVENT_TICKS_OFFSET = 5
EVENT_TYPE_OFFSET = 9

CALL_ARGUMENT_FIRST_BYTE = CALL_ARGUMENT << METADATA_TYPE_SHIFT | METADATA_BIT
FIRST_VERSION_WITH_EVENT_DELTAS = 5
PREAMBLE_SIZE = 4 * METADATA_RECORD_SIZE  # NEW_BUFFER, WALL_TIME, PROCESS_ID and NEW_CPU


@cython.cfunc
@cython.nogil
def raise_unknown_function_kind(file_offset: i64, kind: i64) -> None:
    raise FormatError(f"the function record at offset {file_offset} has the unknown kind {kind}")


@cython.cfunc
@cython.nogil
def raise_unknown_metadata_type(file_offset: i64, metadata_type: i64) -> None:
    raise FormatError(f"the metadata record at offset {file_offset} has the unknown type {metadata_type}")


@cython.final
@cython.cclass
class BufferDecoder:
    """Decodes one FDR buffer, a batch at a time."""

    data: Bytes
    file_offset: i64  # the file offset at which `data` starts
    version: i64
    functions: PairTable
    thread_index: i64
    offset: i64  # the offset of the next record in `data`
    ticks: i64
    cpu: i64
    function_id: i64  # the id in the last function record, to which custom and typed events are attributed
    is_truncated: bool

    def __init__(self, data: Bytes, file_offset: int, version: int, functions: PairTable, thread_index: int) -> None:
        self.data = data
        self.file_offset = file_offset
        self.version = version
        self.functions = functions
        self.thread_index = thread_index
        self.offset = self.ticks = self.cpu = self.function_id = 0
        self.is_truncated = False

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def require_bytes(self, size: i64) -> bool:
        """Return whether `size` bytes remain. If not, mark the buffer as truncated and skip to its end."""
        if self.offset + size > len(self.data):
            self.offset = len(self.data)
            self.is_truncated = True
        return not self.is_truncated

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def decode_function_record(self, events: Events) -> None:
        first_word: i64 = load32(self.data, self.offset)
        kind: i64 = first_word >> FUNCTION_KIND_SHIFT & FUNCTION_KIND_MASK
        if kind > ENTER_WITH_ARGUMENT:
            raise_unknown_function_kind(self.file_offset + self.offset, kind)
        self.ticks += load32(self.data, self.offset + FUNCTION_DELTA_OFFSET)
        self.function_id = first_word >> FUNCTION_ID_SHIFT
        function_index: i64 = intern_pair(self.functions, 0, self.function_id)
        add_llvm_event(events, kind, function_index, self.thread_index, self.ticks, self.cpu)
        self.offset += FUNCTION_RECORD_SIZE

    @cython.cfunc
    @cython.nogil
    def decode_payload_event(self, events: Events, kind: i64, record_offset: i64) -> None:
        """Decode the custom or typed event at `record_offset`, whose payload starts at `self.offset`."""
        payload_size: i64 = load32(self.data, record_offset + BODY_OFFSET)
        if not self.require_bytes(payload_size):
            return
        ticks: i64 = load64(self.data, record_offset + EVENT_TICKS_OFFSET)
        if self.version >= FIRST_VERSION_WITH_EVENT_DELTAS:
            self.ticks += sign_extend(ticks, 32)
            ticks = self.ticks
        function_index: i64 = intern_pair(self.functions, 0, self.function_id)
        row: i64 = add_llvm_event(events, kind, function_index, self.thread_index, ticks, self.cpu)
        events.operand[row] = self.file_offset + self.offset
        events.operand_size[row] = payload_size
        events.event_type[row] = load16(self.data, record_offset + EVENT_TYPE_OFFSET)
        self.offset += payload_size

    @cython.cfunc
    @cython.nogil
    def decode_metadata_record(self, events: Events) -> None:
        record_offset: i64 = self.offset
        metadata_type: i64 = self.data[record_offset] >> METADATA_TYPE_SHIFT
        self.offset += METADATA_RECORD_SIZE
        if metadata_type == NEW_CPU:
            self.cpu = load16(self.data, record_offset + BODY_OFFSET)
            self.ticks = load64(self.data, record_offset + NEW_CPU_TICKS_OFFSET) & TICKS_MASK
        elif metadata_type == TSC_WRAP:
            self.ticks = load64(self.data, record_offset + BODY_OFFSET) & TICKS_MASK
        elif metadata_type == CALL_ARGUMENT:
            add_argument(events, load64(self.data, record_offset + BODY_OFFSET))
        elif metadata_type in (CUSTOM_EVENT_MARKER, TYPED_EVENT_MARKER):
            self.decode_payload_event(
                events, CUSTOM_EVENT if metadata_type == CUSTOM_EVENT_MARKER else TYPED_EVENT, record_offset
            )
        elif metadata_type == END_OF_BUFFER:
            self.offset = len(self.data)
        elif metadata_type > PROCESS_ID:
            raise_unknown_metadata_type(self.file_offset + record_offset, metadata_type)

    def decode_batch(self, events: Events) -> None:
        with cython.nogil:
            # An argument record is decoded even if the batch is full, because it belongs to the preceding entry.
            while self.offset < len(self.data) and (
                events.count < BATCH_SIZE or self.data[self.offset] == CALL_ARGUMENT_FIRST_BYTE
            ):
                if self.data[self.offset] & METADATA_BIT:
                    if self.require_bytes(METADATA_RECORD_SIZE):
                        self.decode_metadata_record(events)
                elif self.require_bytes(FUNCTION_RECORD_SIZE):
                    self.decode_function_record(events)


def split_leading_metadata(data: bytes) -> dict[int, bytes]:
    """Return the metadata records at the start of `data`, by type."""
    records = {}
    for offset in range(0, len(data) - METADATA_RECORD_SIZE + 1, METADATA_RECORD_SIZE):
        if not data[offset] & METADATA_BIT:
            break
        records[data[offset] >> METADATA_TYPE_SHIFT] = data[offset : offset + METADATA_RECORD_SIZE]
    return records


def read_unsigned(record: bytes, offset: int, size: int) -> int:
    return int.from_bytes(record[offset : offset + size], "little")


class FdrLogReader(LogReader):
    """Reads an FDR log, in which each run is the buffers of one thread."""

    def __init__(self, file: LogFile) -> None:
        super().__init__(file, read_file_header(file))
        # The (first timestamp, offset, size) of each buffer, by (thread id, process id)
        self.buffers_by_thread: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for offset, size in self.find_buffers():
            preamble = split_leading_metadata(file.read(offset, min(size, PREAMBLE_SIZE)))
            if offset + size > file.size:
                self.report_truncation()
            if NEW_BUFFER in preamble and NEW_CPU in preamble:
                ticks = read_unsigned(preamble[NEW_CPU], NEW_CPU_TICKS_OFFSET, 8)
                self.buffers_by_thread.setdefault(self.read_thread_key(preamble), []).append((ticks, offset, size))
            elif min(size, file.size - offset) >= PREAMBLE_SIZE:
                raise FormatError(f"the buffer at offset {offset} does not start with NewBuffer and NewCPUId records")

    def read_thread_key(self, preamble: dict[int, bytes]) -> tuple[int, int]:
        """Return the thread id and process id from a buffer's `preamble`."""
        thread_id = read_unsigned(preamble[NEW_BUFFER], BODY_OFFSET, 4)
        if PROCESS_ID in preamble:
            return thread_id, read_unsigned(preamble[PROCESS_ID], BODY_OFFSET, 4)
        # llvm-xray reports the thread id as the process id in version 2.
        return thread_id, thread_id if self.header.version == 2 else 0

    def find_buffers(self) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each buffer."""
        offset = FILE_HEADER.size
        fixed_size = int.from_bytes(self.file.read(BUFFER_SIZE_OFFSET, 8), "little")
        while offset < self.file.size:
            if self.header.version == 1:
                size = max(fixed_size, PREAMBLE_SIZE)
            else:
                record = self.file.read(offset, METADATA_RECORD_SIZE)
                if len(record) < METADATA_RECORD_SIZE or not any(record):
                    self.report_truncation()
                    return
                if BUFFER_EXTENTS not in split_leading_metadata(record):
                    raise FormatError(f"expected a BufferExtents record at offset {offset}, found byte {record[0]:#x}")
                offset += METADATA_RECORD_SIZE
                size = read_unsigned(record, BODY_OFFSET, 8)
            yield offset, size
            offset += size

    def list_runs(self) -> list[Run]:
        return [partial(self.read_thread, thread_id, process_id) for thread_id, process_id in self.buffers_by_thread]

    def read_thread(self, thread_id: int, process_id: int, buffers: Iterator[Events]) -> Iterator[Events]:
        self.threads.reserve(1)
        thread_index = intern_pair(self.threads, thread_id, process_id)
        # The runtime reuses its buffers, so their order in the file is not chronological.
        for _, offset, size in sorted(self.buffers_by_thread[thread_id, process_id]):
            data = memoryview(self.file.read(offset, size))
            decoder = BufferDecoder(data, offset, self.header.version, self.functions, thread_index)
            while decoder.offset < len(data):
                events = self.start_batch(buffers)
                decoder.decode_batch(events)
                yield events
            if decoder.is_truncated:
                self.report_truncation()
