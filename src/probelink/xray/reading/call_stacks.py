"""Rebuilds properly nested calls from a log's events: each entry has one exit, and the innermost call ends first."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u16s
from probelink.columns.pair_table import NOT_FOUND, PairTable, ensure_length, find_pair, intern_pair
from probelink.columns.types import I32s, I64s, U16s, i64
from probelink.formats.xray_log.events import (
    BATCH_SIZE,
    ENTER,
    EXIT,
    EXIT_RESUMED,
    NO_FUNCTION,
    RESUME,
    TAIL_EXIT,
    Events,
    add_event,
    has_payload,
    is_entry,
)
from probelink.xray.reading.branches import DIRECT_CALL, DIRECT_TAIL_CALL, POSSIBLE_TAIL_CALL
from probelink.xray.reading.prefetch import PREFETCH_DEPTH

NO_FRAME = 0  # the parent of outermost calls; its function is NO_FUNCTION
# Frame states
RUNNING = 0
RESUMED = 1  # the call began before the log did
TAIL_EXITED = 2  # the function has made a tail call, and the frame ends when the callee's does

FLAGS_PENDING = 0x100  # a result of `get_branch_flags` that has none of the branch flags
MAX_CATCH_DISTANCE = 256  # the maximum number of frames that `find_catch_frame` searches, to avoid quadratic time


@cython.final
@cython.cclass
class CallStackBuilder:
    """Tracks each thread's open calls as a linked list of frames, and writes nested events to `output`.

    The kernel cannot decode machine code. When it needs the branch flags of a new (caller, callee) pair, it sets
    `pending_pair_index` and stops. The caller passes the flags to `set_pending_flags` and resumes from the same row.
    """

    output: Events
    output_ring: list[Events]  # the outputs are reused in rotation, as `prefetch_batches` requires
    follow_tail_calls: bool
    exits_only: bool  # whether `output` omits the entries and the custom and typed events
    # These columns are indexed by thread.
    top_frame: I32s
    last_ticks: I64s
    entry_count: I64s
    # These columns are indexed by frame.
    function_index: I32s
    parent: I32s
    start_ticks: I64s
    ordinal: I64s  # the thread's `entry_count` at the frame's entry
    state: U16s
    next_free_frame: I32s
    frame_count: i64
    first_free_frame: i64
    # This column is indexed by function.
    open_call_count: I32s

    branch_pairs: PairTable  # (caller, callee)
    branch_flags: I32s  # by index in `branch_pairs`
    pending_pair_index: i64  # the index of the pair whose flags are needed, or NOT_FOUND
    # The (thread, ordinal) of each call that an exception or `longjmp` unwound. A first pass over the log collects
    # them, so that a second pass can end those calls before the catching function's next call.
    unwound_calls: PairTable
    has_known_unwinds: bool  # whether `unwound_calls` has entries from an earlier pass
    unmatched_exit_count: i64
    unfinished_call_count: i64

    def __init__(self, follow_tail_calls: bool, unwound_calls: PairTable, exits_only: bool) -> None:
        self.output_ring = [Events(0) for _ in range(PREFETCH_DEPTH)]
        self.follow_tail_calls = follow_tail_calls
        self.exits_only = exits_only
        self.top_frame = allocate_i32s(0)
        self.last_ticks = allocate_i64s(0)
        self.entry_count = allocate_i64s(0)
        self.function_index = allocate_i32s(1)
        self.function_index[NO_FRAME] = NO_FUNCTION
        self.parent = allocate_i32s(1)
        self.start_ticks = allocate_i64s(1)
        self.ordinal = allocate_i64s(1)
        self.state = allocate_u16s(1)
        self.next_free_frame = allocate_i32s(1)
        self.frame_count = 1
        self.first_free_frame = NO_FRAME
        self.open_call_count = allocate_i32s(0)
        self.branch_pairs = PairTable()
        self.branch_flags = allocate_i32s(0)
        self.pending_pair_index = NOT_FOUND
        self.unwound_calls = unwound_calls
        self.has_known_unwinds = unwound_calls.count > 0
        self.unmatched_exit_count = self.unfinished_call_count = 0

    def start_batch(self, function_count: int, thread_count: int) -> None:
        """Reserve capacity for one input batch, and switch `output` to an empty buffer."""
        if len(self.top_frame) < thread_count:
            self.top_frame = ensure_length(self.top_frame, thread_count)
            self.last_ticks = ensure_length(self.last_ticks, thread_count)
            self.entry_count = ensure_length(self.entry_count, thread_count)
        self.open_call_count = ensure_length(self.open_call_count, function_count)
        frame_capacity = self.frame_count + BATCH_SIZE
        if len(self.function_index) < frame_capacity:
            self.function_index = ensure_length(self.function_index, frame_capacity)
            self.parent = ensure_length(self.parent, frame_capacity)
            self.start_ticks = ensure_length(self.start_ticks, frame_capacity)
            self.ordinal = ensure_length(self.ordinal, frame_capacity)
            self.state = ensure_length(self.state, frame_capacity)
            self.next_free_frame = ensure_length(self.next_free_frame, frame_capacity)
        self.branch_flags = ensure_length(self.branch_flags, self.branch_pairs.reserve(1))
        self.unwound_calls.reserve(frame_capacity)
        self.output = self.output_ring.pop(0)
        if len(self.output.kind) < BATCH_SIZE + frame_capacity:  # an entry for each event, and an exit for each frame
            self.output = Events(BATCH_SIZE + 2 * frame_capacity)
        self.output_ring.append(self.output)
        self.output.count = 0

    def set_pending_flags(self, flags: int) -> None:
        """Store `flags` as the branch flags of `pending_pair_index`."""
        self.branch_flags[self.pending_pair_index] = flags
        self.pending_pair_index = NOT_FOUND
        self.branch_flags = ensure_length(self.branch_flags, self.branch_pairs.reserve(1))

    @cython.cfunc
    @cython.nogil
    def get_branch_flags(self, frame: i64, callee: i64) -> i64:
        """Return the branch flags from the function of `frame` to `callee`, or FLAGS_PENDING if any pair is pending."""
        if self.pending_pair_index != NOT_FOUND:
            return FLAGS_PENDING
        next_pair_index: i64 = self.branch_pairs.count
        pair_index: i64 = intern_pair(self.branch_pairs, self.function_index[frame], callee)
        if pair_index == next_pair_index:
            self.pending_pair_index = pair_index
            return FLAGS_PENDING
        return self.branch_flags[pair_index]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def push_frame(self, thread_index: i64, parent: i64, function_index: i64, state: i64, ticks: i64) -> None:
        frame: i64 = self.first_free_frame
        if frame == NO_FRAME:
            frame = self.frame_count
            self.frame_count += 1
        else:
            self.first_free_frame = self.next_free_frame[frame]
        self.function_index[frame] = function_index
        self.parent[frame] = parent
        self.start_ticks[frame] = ticks
        self.state[frame] = state
        self.ordinal[frame] = self.entry_count[thread_index]
        self.top_frame[thread_index] = frame
        self.entry_count[thread_index] += 1
        self.open_call_count[function_index] += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_exit(self, kind: i64, function_index: i64, thread_index: i64, parent: i64, start: i64, end: i64) -> None:
        """Append to `output` the exit of a call from the frame `parent` that lasted from tick `start` to `end`."""
        row: i64 = add_event(self.output, kind, function_index, thread_index, end)
        self.output.duration[row] = max(0, end - start)
        self.output.caller[row] = self.function_index[parent]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def pop_frame(self, thread_index: i64, ticks: i64) -> None:
        """End the innermost call of thread `thread_index` at `ticks`, and append its exit to `output`."""
        frame: i64 = self.top_frame[thread_index]
        function_index, parent = self.function_index[frame], self.parent[frame]
        kind: i64 = EXIT_RESUMED if self.state[frame] == RESUMED else EXIT
        self.add_exit(kind, function_index, thread_index, parent, self.start_ticks[frame], ticks)
        self.open_call_count[function_index] -= 1
        self.top_frame[thread_index] = parent
        self.next_free_frame[frame] = self.first_free_frame
        self.first_free_frame = frame

    @cython.cfunc
    @cython.nogil
    def pop_frames_above(self, thread_index: i64, frame: i64) -> None:
        """End the calls inside `frame`. Their exits were not logged, so they end at the thread's previous event."""
        while self.top_frame[thread_index] != frame:
            self.pop_frame(thread_index, self.last_ticks[thread_index])

    @cython.cfunc
    @cython.nogil
    def find_parent_after_tail_call(self, frame: i64, callee: i64) -> i64:
        """Return the parent frame for an entry to `callee`, when the innermost `frame` has made a tail call."""
        return_frame: i64 = frame  # the frame to which the chain of tail calls returns
        cycle_frame: i64 = NO_FRAME  # the outermost frame of `callee` in that chain
        while self.state[return_frame] == TAIL_EXITED:
            if self.function_index[return_frame] == callee:
                cycle_frame = return_frame
            return_frame = self.parent[return_frame]
        flags: i64 = self.get_branch_flags(frame, callee)
        if not flags & DIRECT_TAIL_CALL:
            if not flags & POSSIBLE_TAIL_CALL:  # the tail call's target is not instrumented
                return return_frame
            if return_frame != NO_FRAME and self.get_branch_flags(return_frame, callee) & DIRECT_CALL:
                return return_frame  # the target is unknown, and a direct call accounts for the entry
        # A cycle of tail calls does not increase the stack depth.
        return self.parent[cycle_frame] if cycle_frame != NO_FRAME else frame

    @cython.cfunc
    @cython.nogil
    def find_catch_frame(self, thread_index: i64, innermost_frame: i64, callee: i64) -> i64:
        """Return the parent frame for an entry to `callee`, when `innermost_frame` may already have been unwound.

        The search covers the frames in `unwound_calls` and the first frame below them, and returns the innermost one
        whose function calls `callee` directly. If there is none, the result is `innermost_frame`.
        """
        frame: i64 = innermost_frame
        for _ in range(MAX_CATCH_DISTANCE):
            has_tail_exited: bool = self.state[frame] == TAIL_EXITED
            may_have_ended: bool = (
                has_tail_exited or find_pair(self.unwound_calls, thread_index, self.ordinal[frame]) != NOT_FOUND
            )
            if frame == NO_FRAME or (frame == innermost_frame and (has_tail_exited or not may_have_ended)):
                break
            if not has_tail_exited and self.get_branch_flags(frame, callee) & DIRECT_CALL:
                return frame
            if not may_have_ended:
                break
            frame = self.parent[frame]
        return innermost_frame

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def process_entry(self, kind: i64, function_index: i64, thread_index: i64, ticks: i64) -> bool:
        """Begin a call and return True. If branch flags are pending, leave the stack unchanged and return False."""
        parent: i64 = self.top_frame[thread_index]
        if self.state[parent] == TAIL_EXITED or self.has_known_unwinds:
            if self.state[parent] == TAIL_EXITED:
                parent = self.find_parent_after_tail_call(parent, function_index)
            if self.has_known_unwinds:
                parent = self.find_catch_frame(thread_index, parent, function_index)
            if self.pending_pair_index != NOT_FOUND:
                return False
            self.pop_frames_above(thread_index, parent)
        self.push_frame(thread_index, parent, function_index, RESUMED if kind == RESUME else RUNNING, ticks)
        return True

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_active_frame(self, frame: i64, function_index: i64) -> bool:
        """Return whether `frame` is a call of the function at `function_index` that has not made a tail call."""
        return self.function_index[frame] == function_index and self.state[frame] != TAIL_EXITED

    @cython.cfunc
    @cython.nogil
    def unwind_to_function(self, thread_index: i64, function_index: i64) -> bool:
        """End the calls inside the innermost active frame of `function_index`. Return False if there is none."""
        frame: i64 = self.top_frame[thread_index] if self.open_call_count[function_index] else NO_FRAME
        while frame != NO_FRAME and not self.is_active_frame(frame, function_index):
            frame = self.parent[frame]
        if frame == NO_FRAME:
            return False
        while self.top_frame[thread_index] != frame:
            if self.state[self.top_frame[thread_index]] != TAIL_EXITED:
                intern_pair(self.unwound_calls, thread_index, self.ordinal[self.top_frame[thread_index]])
            self.pop_frame(thread_index, self.last_ticks[thread_index])
        return True

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def process_exit(self, kind: i64, function_index: i64, thread_index: i64, ticks: i64) -> None:
        if not self.is_active_frame(self.top_frame[thread_index], function_index) and not self.unwind_to_function(
            thread_index, function_index
        ):
            self.unmatched_exit_count += 1
        elif kind == TAIL_EXIT and self.follow_tail_calls:
            self.state[self.top_frame[thread_index]] = TAIL_EXITED
        else:
            self.pop_frame(thread_index, ticks)
            while self.state[self.top_frame[thread_index]] == TAIL_EXITED:
                self.pop_frame(thread_index, ticks)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def process_leaf_call(self, events: Events, row: i64) -> bool:
        """If `row` and the next row are the entry and exit of a call that needs no repair, output it and return True.

        Most calls are such leaves, and they need no frame.
        """
        if events.kind[row] != ENTER or row + 1 == events.count or events.kind[row + 1] != EXIT:
            return False
        function_index, thread_index = events.function_index[row], events.thread_index[row]
        if events.function_index[row + 1] != function_index or events.thread_index[row + 1] != thread_index:
            return False
        parent: i64 = self.top_frame[thread_index]
        if self.state[parent] == TAIL_EXITED or self.has_known_unwinds:
            return False
        start_ticks, end_ticks = events.ticks[row], events.ticks[row + 1]
        if not self.exits_only:
            add_event(self.output, ENTER, function_index, thread_index, start_ticks)
        self.add_exit(EXIT, function_index, thread_index, parent, start_ticks, end_ticks)
        self.entry_count[thread_index] += 1
        self.last_ticks[thread_index] = end_ticks
        return True

    @cython.cfunc
    @cython.nogil
    def copy_operand(self, events: Events, row: i64) -> None:
        """Copy the operand and event type from `row` of `events` to the last event of `output`."""
        output_row: i64 = self.output.count - 1
        self.output.operand[output_row] = events.operand[row]
        self.output.operand_size[output_row] = events.operand_size[row]
        self.output.event_type[output_row] = events.event_type[row]

    def process_events(self, events: Events, row: i64) -> i64:
        """Process `events` from `row`. Return the first row that needs pending branch flags, or `events.count`."""
        with cython.nogil:
            while row < events.count:
                if self.process_leaf_call(events, row):
                    row += 2
                    continue
                kind, function_index = events.kind[row], events.function_index[row]
                thread_index, ticks = events.thread_index[row], events.ticks[row]
                if not is_entry(kind) and not has_payload(kind):
                    self.process_exit(kind, function_index, thread_index, ticks)
                elif is_entry(kind) and not self.process_entry(kind, function_index, thread_index, ticks):
                    break
                elif not self.exits_only:
                    add_event(self.output, kind, function_index, thread_index, ticks)
                    if kind != ENTER:
                        self.copy_operand(events, row)
                self.last_ticks[thread_index] = ticks
                row += 1
        return row

    def end_open_calls(self) -> None:
        """End the calls that are open at the end of the log, each at the last event of its thread."""
        thread_index: i64
        for thread_index in range(len(self.top_frame)):
            while self.top_frame[thread_index] != NO_FRAME:
                self.unfinished_call_count += self.state[self.top_frame[thread_index]] == RUNNING
                self.pop_frame(thread_index, self.last_ticks[thread_index])
