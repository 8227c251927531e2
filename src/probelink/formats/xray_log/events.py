"""The columns into which every XRay log format is decoded."""

import cython

from probelink.columns.arrays import allocate_column
from probelink.columns.types import I32s, I64s, U16s, i64

# Event kinds. The first four have the same values as in LLVM's logs.
ENTER = 0
EXIT = 1
TAIL_EXIT = 2
ENTER_WITH_ARGUMENT = 3
CUSTOM_EVENT = 4
TYPED_EVENT = 5
# A resumed call began before the log did, in a parent process or in an overwritten chunk. It is part of the stack and
# has a duration, but it is not included in call counts.
RESUME = 6
EXIT_RESUMED = 7

BATCH_SIZE = 16384  # the number of events in a batch, which is small enough to stay in the CPU cache
TICKS_MASK = 0x3FFF_FFFF_FFFF_FFFF  # 62 bits, so that the sum or difference of two timestamps cannot overflow
ARGUMENT_SIZE = 8
NO_FUNCTION = -1
DECODED_COLUMNS = ("kind", "function_index", "thread_index", "ticks", "cpu", "operand", "operand_size", "event_type")


@cython.final
@cython.cclass
class Events:
    """A batch of events, in which each thread's events are in order. The columns are reused for later batches."""

    count: i64
    kind: U16s
    function_index: I32s  # an index in `LogReader.functions`
    thread_index: I32s  # an index in `LogReader.threads`
    ticks: I64s
    cpu: U16s
    # The operand of ENTER_WITH_ARGUMENT is the argument. For CUSTOM_EVENT and TYPED_EVENT,
    # it is the file offset of the payload.
    operand: I64s
    operand_size: I64s  # the operand's size in bytes, or 0 if the argument was not logged
    event_type: I64s  # set only for TYPED_EVENT
    # `CallStackBuilder` sets these columns, for exits only.
    duration: I64s
    caller: I32s  # a function index, or NO_FUNCTION

    def __init__(self, capacity: int = BATCH_SIZE) -> None:
        self.count = 0
        # Only the pages that are expected to be written are populated in advance.
        expected_count = min(capacity, BATCH_SIZE)
        self.kind = allocate_column("H", capacity, expected_count)
        self.function_index = allocate_column("i", capacity, expected_count)
        self.thread_index = allocate_column("i", capacity, expected_count)
        self.ticks = allocate_column("q", capacity, expected_count)
        self.cpu = allocate_column("H", capacity, 0)
        self.operand = allocate_column("q", capacity, 0)
        self.operand_size = allocate_column("q", capacity, 0)
        self.event_type = allocate_column("q", capacity, 0)
        self.duration = allocate_column("q", capacity, 0)
        self.caller = allocate_column("i", capacity, 0)


@cython.cfunc
@cython.inline
@cython.nogil
def add_event(events: Events, kind: i64, function_index: i64, thread_index: i64, ticks: i64) -> i64:
    """Append an event, and return its row."""
    row: i64 = events.count
    events.kind[row] = kind
    events.function_index[row] = function_index
    events.thread_index[row] = thread_index
    events.ticks[row] = ticks
    events.count = row + 1
    return row


@cython.cfunc
@cython.inline
@cython.nogil
def is_entry(kind: i64) -> bool:
    return kind in (ENTER, ENTER_WITH_ARGUMENT, RESUME)


@cython.cfunc
@cython.inline
@cython.nogil
def has_payload(kind: i64) -> bool:
    return kind in (CUSTOM_EVENT, TYPED_EVENT)


@cython.cfunc
@cython.inline
@cython.nogil
def has_argument(events: Events, row: i64) -> bool:
    return events.kind[row] == ENTER_WITH_ARGUMENT and events.operand_size[row] != 0


@cython.cfunc
@cython.nogil
def add_argument(events: Events, argument: i64) -> None:
    """Attach `argument` to the last event if that is an entry without one. XRay logs only a call's first argument."""
    row: i64 = events.count - 1
    if row < 0 or not is_entry(events.kind[row]):
        return
    if events.kind[row] == ENTER or not events.operand_size[row]:
        events.kind[row] = ENTER_WITH_ARGUMENT
        events.operand[row] = argument
        events.operand_size[row] = ARGUMENT_SIZE


@cython.cfunc
@cython.inline
@cython.nogil
def add_llvm_event(events: Events, kind: i64, function_index: i64, thread_index: i64, ticks: i64, cpu: i64) -> i64:
    """Append an event from the fields of a record in an LLVM log, and return its row."""
    row: i64 = add_event(events, kind, function_index, thread_index, ticks & TICKS_MASK)
    events.cpu[row] = cpu & 0xFFFF
    if kind >= ENTER_WITH_ARGUMENT:
        events.operand_size[row] = 0
    return row
