"""Writes events as an LLVM basic log. That format cannot represent resumed calls, custom events or typed events."""

from collections.abc import Iterable, Iterator

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.pair_table import PairTable, get_first, get_second
from probelink.columns.types import I64s, i64
from probelink.columns.unaligned import sign_extend
from probelink.formats.xray_log.base import CONSTANT_TSC, FILE_HEADER, MODE_BASIC, NONSTOP_TSC, LogReader
from probelink.formats.xray_log.basic import (
    ARGUMENT_IDS_WORD,
    ARGUMENT_RECORD,
    ARGUMENT_VALUE_WORD,
    CPU_MASK,
    CPU_SHIFT,
    EVENT_IDS_WORD,
    EVENT_RECORD,
    EVENT_TICKS_WORD,
    FIRST_VERSION_WITH_PROCESS_ID,
    FUNCTION_ID_SHIFT,
    KIND_SHIFT,
    PROCESS_ID_SHIFT,
    WORDS_PER_RECORD,
)
from probelink.formats.xray_log.events import BATCH_SIZE, ENTER_WITH_ARGUMENT, Events, has_argument, has_payload


@cython.cfunc
@cython.nogil
def encode_records(words: I64s, events: Events, functions: PairTable, threads: PairTable) -> i64:
    """Encode `events` as records in `words`, and return the number of words used."""
    word_index: i64 = 0
    for row in range(events.count):
        kind: i64 = events.kind[row]
        if kind > ENTER_WITH_ARGUMENT:
            continue
        function_bits: i64 = sign_extend(get_second(functions, events.function_index[row]), 32) << FUNCTION_ID_SHIFT
        process_bits: i64 = sign_extend(get_second(threads, events.thread_index[row]), 32) << PROCESS_ID_SHIFT
        packed_ids: i64 = process_bits | get_first(threads, events.thread_index[row])
        words[word_index] = (
            EVENT_RECORD | (events.cpu[row] & CPU_MASK) << CPU_SHIFT | kind << KIND_SHIFT | function_bits
        )
        words[word_index + EVENT_TICKS_WORD] = events.ticks[row]
        words[word_index + EVENT_IDS_WORD] = packed_ids
        word_index += WORDS_PER_RECORD
        if has_argument(events, row):
            words[word_index] = ARGUMENT_RECORD | function_bits
            words[word_index + ARGUMENT_IDS_WORD] = packed_ids
            words[word_index + ARGUMENT_VALUE_WORD] = events.operand[row]
            word_index += WORDS_PER_RECORD
    return word_index


def has_payload_events(events: Events) -> bool:
    row: i64 = 0
    while row < events.count and not has_payload(events.kind[row]):
        row += 1
    return row < events.count


def encode_basic_log(log: LogReader, batches: Iterable[Events]) -> Iterator[bytes | memoryview]:
    """Yield the chunks of a basic log that contains `batches`, which are the events of `log`."""
    flags = log.header.flags & (CONSTANT_TSC | NONSTOP_TSC)
    yield FILE_HEADER.pack(FIRST_VERSION_WITH_PROCESS_ID, MODE_BASIC, flags, log.header.frequency)
    words = allocate_i64s(2 * WORDS_PER_RECORD * BATCH_SIZE)  # each event may be followed by an argument record
    for events in batches:
        if has_payload_events(events):
            log.add_warning("custom and typed events are omitted, because a basic log cannot represent them")
        word_count = encode_records(words, events, log.functions, log.threads)
        yield words[:word_count].cast("B")
