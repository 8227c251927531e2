"""Reads LLVM's basic log: a file header, then a 32-byte record for each event and for each argument."""

from collections.abc import Iterator
from functools import partial

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.pair_table import PairTable, intern_pair
from probelink.columns.types import MASK32, I32s, I64s, i64
from probelink.errors import FormatError
from probelink.formats.xray_log.base import FILE_HEADER, LogFile, LogReader, Run, read_file_header
from probelink.formats.xray_log.events import BATCH_SIZE, ENTER_WITH_ARGUMENT, Events, add_argument, add_llvm_event

# A record is four 64-bit words. The first contains the record type (16 bits), CPU (8), kind (8) and function id (32).
RECORD_SIZE = 32
WORDS_PER_RECORD = 4
RECORD_TYPE_MASK = 0xFFFF
CPU_SHIFT = 16
CPU_MASK = 0xFF
KIND_SHIFT = 24
KIND_MASK = 0xFF
FUNCTION_ID_SHIFT = 32

# Record types
EVENT_RECORD = 0
ARGUMENT_RECORD = 1

# The indexes of the other words in each record type
EVENT_TICKS_WORD = 1
EVENT_IDS_WORD = 2
ARGUMENT_IDS_WORD = 1
ARGUMENT_VALUE_WORD = 2

PROCESS_ID_SHIFT = 32  # in an ids word, whose low half is the thread id
FIRST_VERSION_WITH_PROCESS_ID = 3
CACHED_ID_COUNT = 1 << 16  # an executable's function ids are consecutive from 1, so most are below this number


@cython.cfunc
@cython.inline
@cython.nogil
def intern_function(functions: PairTable, cached_indexes: I32s, function_id: i64) -> i64:
    """Return the index of `function_id` in `functions`. `cached_indexes` has the index plus 1, or 0, by function id."""
    if not 0 <= function_id < CACHED_ID_COUNT:
        return intern_pair(functions, 0, function_id)
    if not cached_indexes[function_id]:
        cached_indexes[function_id] = intern_pair(functions, 0, function_id) + 1
    return cached_indexes[function_id] - 1


@cython.cfunc
@cython.nogil
def decode_records(
    words: I64s,
    record_count: i64,
    events: Events,
    functions: PairTable,
    cached_indexes: I32s,
    threads: PairTable,
    has_process_id: bool,
) -> i64:
    """Decode the records in `words` into `events`, and return the index of the first invalid one, or `record_count`.

    The record after the first BATCH_SIZE is decoded only if it is an argument, which belongs to the preceding entry.
    """
    packed_ids: i64 = 0
    thread_index: i64 = -1
    for record_index in range(record_count):
        word_index: i64 = record_index * WORDS_PER_RECORD
        first_word, ticks = words[word_index], words[word_index + EVENT_TICKS_WORD]
        kind: i64 = first_word >> KIND_SHIFT & KIND_MASK
        if first_word & RECORD_TYPE_MASK == ARGUMENT_RECORD:
            add_argument(events, words[word_index + ARGUMENT_VALUE_WORD])
        elif record_index < BATCH_SIZE:
            if first_word & RECORD_TYPE_MASK != EVENT_RECORD or kind > ENTER_WITH_ARGUMENT or not (first_word or ticks):
                return record_index
            if packed_ids != words[word_index + EVENT_IDS_WORD] or thread_index < 0:
                packed_ids = words[word_index + EVENT_IDS_WORD]
                process_id: i64 = packed_ids >> PROCESS_ID_SHIFT & MASK32 if has_process_id else 0
                thread_index = intern_pair(threads, packed_ids & MASK32, process_id)
            cpu: i64 = first_word >> CPU_SHIFT & CPU_MASK
            function_index: i64 = intern_function(functions, cached_indexes, first_word >> FUNCTION_ID_SHIFT)
            add_llvm_event(events, kind, function_index, thread_index, ticks, cpu)
    return record_count


class BasicLogReader(LogReader):
    """Reads a basic log, in which each run is one batch of records."""

    def __init__(self, file: LogFile) -> None:
        super().__init__(file, read_file_header(file))
        self.words = allocate_i64s((BATCH_SIZE + 1) * WORDS_PER_RECORD)
        self.cached_indexes = allocate_i32s(CACHED_ID_COUNT)
        if file.size % RECORD_SIZE:
            self.report_truncation()

    def list_runs(self) -> list[Run]:
        offsets = range(FILE_HEADER.size, self.file.size, BATCH_SIZE * RECORD_SIZE)
        return [partial(self.read_batch, offset) for offset in offsets]

    def read_batch(self, offset: int, buffers: Iterator[Events]) -> Iterator[Events]:
        record_count = self.file.read_into(self.words, offset) // RECORD_SIZE
        events = self.start_batch(buffers)
        valid_count = self.decode_batch(record_count, events)
        undecoded_words = self.words[valid_count * WORDS_PER_RECORD : record_count * WORDS_PER_RECORD]
        if any(undecoded_words):
            raise FormatError(describe_invalid_record(offset + valid_count * RECORD_SIZE, undecoded_words[0]))
        if valid_count < record_count:  # the rest is zeros: the file was extended, but the records were not written
            self.report_truncation()
        yield events

    def decode_batch(self, record_count: i64, events: Events) -> int:
        """Decode `record_count` records from `self.words` without the GIL, and return the number of valid ones."""
        words: I64s = self.words
        functions: PairTable = self.functions
        cached_indexes: I32s = self.cached_indexes
        threads: PairTable = self.threads
        has_process_id: bool = self.header.version >= FIRST_VERSION_WITH_PROCESS_ID
        with cython.nogil:
            valid_count: i64 = decode_records(
                words, record_count, events, functions, cached_indexes, threads, has_process_id
            )
        return valid_count


def describe_invalid_record(offset: int, first_word: int) -> str:
    if not first_word:
        return f"the record at offset {offset} has function id 0 and timestamp 0, but nonzero data follows"
    record_type, kind = first_word & RECORD_TYPE_MASK, first_word >> KIND_SHIFT & KIND_MASK
    return f"the record at offset {offset} is neither an event nor an argument: record type {record_type}, kind {kind}"
