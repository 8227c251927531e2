// Converts events to log records. A shadow call stack, checked against the stack pointer, keeps entries and exits
// balanced.
//
// A signal handler can interrupt this code at any instruction, record events, and never return. Recording is therefore
// lock-free: it loads thread->state, builds the record, and commits it with one compare-and-swap of that state. If a
// signal handler has changed the state, the compare-and-swap fails and the event is retried, so no event is dropped.

enum { MAX_TAIL_CALL_CHAIN = 16, MAX_STACK_READ_DISTANCE = 4096, MIN_SIGNAL_FRAME_SIZE = 512 };

enum attempt_result { RETRY, DONE };

// A record that has not been written to the log yet.
struct record {
  u32 first_word, second_word; // `second_word` is 0 if `word_count` is 1
  u32 word_count;
  const u64 *value;    // if not NULL, an argument or event type that follows `second_word`
  const void *payload; // if not NULL, `second_word` bytes that end the record
};

INLINE u64 load_thread_state(struct thread *thread) {
  u64 state = __atomic_load_n(&thread->state, __ATOMIC_RELAXED);
  signal_fence();
  return state;
}

// Return the calling thread's `struct thread`. If it cannot be allocated, count a lost event and return NULL.
INLINE struct thread *get_or_create_thread(void) {
  struct thread *thread = get_current_thread();
  if (unlikely(!thread) && !(thread = (struct thread *)call_preserving_registers(initialize_current_thread, 0, 0, 0)))
    count_lost_event(ENOMEM);
  return thread;
}

// Prepare the stream for a record of `word_count` words and return RETRY, or count a lost event and return DONE.
COLD enum attempt_result reserve_record(struct thread *thread, u32 word_count, bool has_timestamp) {
  if (!thread->stream->has_failed && call_preserving_registers(prepare_stream, thread, word_count, has_timestamp))
    return RETRY;
  count_lost_event(0);
  return DONE;
}

// Write thread->pending_record if a signal arrived after its commit and before its stores. The signal handler's first
// event calls this function, because the handler may never return. `cursor` is the address of the next record.
COLD void flush_pending_record(struct thread *thread, const u32 *cursor) {
  u32 *destination = thread->pending_record.destination;
  u32 first_word = thread->pending_record.first_word, second_word = thread->pending_record.second_word;
  signal_fence();
  if (destination == cursor || *destination) // the record was not committed, or is already written
    return;
  if (second_word)
    destination[1] = second_word;
  store_release(*destination, first_word);
}

// Append `record` and add `depth_delta` to the call depth. Return false, without appending, if thread->state no longer
// equals `state`.
INLINE bool commit_record(struct thread *thread, u64 state, struct record record, i32 depth_delta) {
  u32 *destination = thread->stream->log_words + get_cursor(state);
  if (unlikely(thread->pending_record.first_word))
    flush_pending_record(thread, destination);
  thread->pending_record.destination = destination;
  thread->pending_record.second_word = record.second_word;
  signal_fence();
  thread->pending_record.first_word = record.first_word;
  u64 new_state = state + ((u64)record.word_count << DEPTH_BITS) + depth_delta;
  if (unlikely(!compare_and_swap_local(&thread->state, state, new_state)))
    return false;
  if (record.word_count > 1)
    destination[1] = record.second_word;
  if (record.value)
    copy_bytes(destination + 2, record.value, sizeof(u64));
  if (record.payload)
    copy_bytes(destination + (record.value ? 4 : 2), record.payload, record.second_word);
  signal_fence();
  *destination = record.first_word; // stored last, so that a killed program leaves no partial record
  signal_fence();
  thread->pending_record.first_word = 0;
  return true;
}

INLINE bool has_chunk_space(struct thread *thread, u64 state, u32 word_count) {
  return get_cursor(state) + word_count <= thread->stream->cursor_limit;
}

// Add the current timestamp to `record`, whose `first_word` contains only a tag, and commit it.
INLINE enum attempt_result commit_timed_record(struct thread *thread, u64 state, struct record record,
                                               i32 depth_delta) {
  u64 ticks = read_clock(), last_ticks = thread->last_ticks;
  ticks = max(ticks, last_ticks); // the cycle counters of two cores can be slightly out of sync
  if (unlikely(ticks - last_ticks > STAMP_MASK || !has_chunk_space(thread, state, record.word_count)))
    return reserve_record(thread, record.word_count, true);
  bool committed;
  if (record.first_word == TAG_ENTER && record.second_word <= SHORT_FUNCTION_MASK &&
      ticks - last_ticks <= SHORT_STAMP_MASK) {
    u32 short_entry = SHORT_ENTER | record.second_word << SHORT_FUNCTION_SHIFT | (u32)ticks << SHORT_STAMP_SHIFT;
    committed = commit_record(thread, state, (struct record){short_entry, 0, 1, NULL, NULL}, depth_delta);
  } else {
    record.first_word |= (u32)ticks << OPERAND_SHIFT;
    committed = commit_record(thread, state, record, depth_delta);
  }
  if (unlikely(!committed))
    return RETRY;
  __atomic_store_n(&thread->last_ticks, ticks, __ATOMIC_RELAXED);
  return DONE;
}

// Record an unwind that pops the shadow stack down to `target_depth`. Return RETRY, so that the event that detected the
// stale frames is processed again, or DONE if the stream has failed.
NOINLINE enum attempt_result unwind_frames(struct thread *thread, u64 state, u32 target_depth) {
  u32 pop_count = get_depth(state) - target_depth;
  if (unlikely(!has_chunk_space(thread, state, 1)))
    return reserve_record(thread, 1, false);
  commit_record(thread, state, (struct record){TAG_UNWIND | pop_count << OPERAND_SHIFT, 0, 1, NULL, NULL}, -pop_count);
  return RETRY;
}

// Return whether `frame` can be the caller of a function that is entered with `stack_pointer`.
INLINE bool is_possible_caller(const struct frame *frame, uptr stack_pointer) {
  if (frame->stack_pointer <= stack_pointer)
    return false;
  // A more distant address is unsafe to read, because it can belong to a coroutine stack that has been freed.
  if (RETURN_ADDRESS_ON_STACK && frame->stack_pointer - stack_pointer <= MAX_STACK_READ_DISTANCE)
    return *(const uptr *)frame->stack_pointer == frame->return_address;
  return !(frame->flags & FRAME_IN_TAIL_CALL);
}

// Return whether `frame` tail-called the function that is entered with `stack_pointer` and `return_address`. The target
// of a tail call inherits both values from its caller.
INLINE bool is_tail_caller(const struct frame *frame, uptr stack_pointer, uptr return_address) {
  return (HAS_UNMARKED_TAIL_CALLS || frame->flags & FRAME_IN_TAIL_CALL) && frame->stack_pointer == stack_pointer &&
         frame->return_address == return_address;
}

// Return whether `frame` belongs to a noreturn function that allocated no stack frame and contains `return_address`.
static bool is_frameless_caller(const struct frame *frame, uptr stack_pointer, uptr return_address) {
  u32 function_id = frame->function_number - this_object.function_number_base;
  if (!HAS_FRAMELESS_CALLERS || frame->stack_pointer != stack_pointer || function_id - 1 >= this_object.function_count)
    return false;
  const struct sled *entry_sled = this_object.sleds + this_object.first_sled_indices[function_id];
  const struct sled *next_sled = entry_sled + 1;
  uptr start = get_function_address(entry_sled);
  // If the function has an exit sled, `end` equals `start` and the range is empty.
  uptr end = next_sled < this_object.sleds_end ? get_function_address(next_sled) : -1;
  return return_address > start && return_address - start <= end - start;
}

// Cache the bounds of the alternate signal stack if the thread is executing on it, or else an empty range.
static void query_signal_stack(struct thread *thread) {
  struct { uptr base; i32 flags; uptr size; } signal_stack;
  bool is_active = !SYSCALL(sigaltstack, 0, &signal_stack) && signal_stack.flags & SS_ONSTACK;
  thread->signal_stack_base = is_active ? signal_stack.base : 0;
  thread->signal_stack_size = is_active ? signal_stack.size : 0;
}

INLINE bool is_on_signal_stack(const struct thread *thread, uptr stack_pointer) {
  return stack_pointer - thread->signal_stack_base < thread->signal_stack_size;
}

// Return whether `stack_pointer` is on the signal stack and `frame` is not, in which case their addresses cannot be
// compared.
INLINE bool is_interrupted_frame(const struct thread *thread, const struct frame *frame, uptr stack_pointer) {
  return is_on_signal_stack(thread, stack_pointer) && !is_on_signal_stack(thread, frame->stack_pointer);
}

// Return `depth` minus the number of innermost frames that are on a signal stack which the thread has left by longjmp.
INLINE u32 skip_stale_signal_frames(struct thread *thread, u32 depth, uptr stack_pointer) {
  // The cached bounds can be stale, because the program may have reused that memory as ordinary stack.
  if (unlikely(is_on_signal_stack(thread, stack_pointer)) && !(thread->frames[depth].flags & FRAME_ON_SIGNAL_STACK))
    call_preserving_registers(query_signal_stack, thread, 0, 0);
  while (unlikely(thread->frames[depth].flags & FRAME_ON_SIGNAL_STACK) && !is_on_signal_stack(thread, stack_pointer))
    depth--;
  return depth;
}

// Return how many of the `depth` shadow frames are ancestors of the function `function_number`, which is being entered
// with `stack_pointer` and `return_address`.
NOINLINE u32 count_ancestors(struct thread *thread, u32 depth, u32 function_number, uptr stack_pointer,
                             uptr return_address) {
  const struct frame *frames = thread->frames;
  depth = skip_stale_signal_frames(thread, depth, stack_pointer);
  // The stack pointer alone does not distinguish longjmp from a switch to a signal stack at a higher address.
  if (stack_pointer > frames[depth].stack_pointer &&
      stack_pointer - frames[depth].stack_pointer > MIN_SIGNAL_FRAME_SIZE)
    call_preserving_registers(query_signal_stack, thread, 0, 0);
  while (!is_possible_caller(&frames[depth], stack_pointer) &&
         !is_tail_caller(&frames[depth], stack_pointer, return_address) &&
         !is_frameless_caller(&frames[depth], stack_pointer, return_address) &&
         !is_interrupted_frame(thread, &frames[depth], stack_pointer))
    depth--;
  // An unbounded sequence of tail calls uses constant stack space, so it must also use constant shadow stack space.
  for (u32 index = depth; is_tail_caller(&frames[index], stack_pointer, return_address); index--)
    if (frames[index].function_number == function_number || depth - index + 1 == MAX_TAIL_CALL_CHAIN)
      return frames[index].function_number == function_number ? index - 1 : depth - 1;
  return depth;
}

// Attempt to record an entry of the function `function_number`, including `*argument` unless `argument` is NULL.
INLINE enum attempt_result try_record_entry(struct thread *thread, u32 function_number, struct sled_event event,
                                            const u64 *argument) {
  u64 state = load_thread_state(thread);
  u32 depth = get_depth(state), flags = 0;
  struct frame *top_frame = &thread->frames[depth];
  if (unlikely(top_frame->flags || !is_possible_caller(top_frame, event.stack_pointer))) {
    u32 live_depth = count_ancestors(thread, depth, function_number, event.stack_pointer, event.return_address);
    if (live_depth < depth)
      return unwind_frames(thread, state, live_depth);
    flags = is_on_signal_stack(thread, event.stack_pointer) ? FRAME_ON_SIGNAL_STACK : 0;
  }
  if (unlikely(depth + 1 >= thread->frame_capacity))
    return call_preserving_registers(grow_shadow_stack, thread, 0, 0) ? RETRY : (count_lost_event(ENOMEM), DONE);
  signal_fence();
  thread->frames[depth + 1] = (struct frame){event.stack_pointer, event.return_address, function_number, flags};
  struct record record = {argument ? TAG_ENTER_ARGUMENT : TAG_ENTER, function_number, argument ? 4 : 2, argument, NULL};
  return commit_timed_record(thread, state, record, 1);
}

// Unwind the chain of tail callers of a function that has just returned, given its entry `stack_pointer` and its
// `return_address`.
NOINLINE void unwind_tail_callers(struct thread *thread, uptr stack_pointer, uptr return_address) {
  for (;;) {
    u64 state = load_thread_state(thread);
    u32 live_depth = get_depth(state);
    while (is_tail_caller(&thread->frames[live_depth], stack_pointer, return_address))
      live_depth--;
    if (live_depth == get_depth(state) || unwind_frames(thread, state, live_depth) == DONE)
      return;
  }
}

// Attempt to record a return from, or a tail call by, the function `function_number`.
INLINE enum attempt_result try_record_exit(struct thread *thread, u32 function_number, struct sled_event event) {
  u64 state = load_thread_state(thread);
  u32 depth = get_depth(state);
  struct frame *top_frame = &thread->frames[depth];
  if (unlikely(top_frame->stack_pointer < event.stack_pointer || top_frame->function_number != function_number ||
               top_frame->flags & FRAME_ON_SIGNAL_STACK)) {
    u32 live_depth = skip_stale_signal_frames(thread, depth, event.stack_pointer);
    while (thread->frames[live_depth].stack_pointer < event.stack_pointer &&
           !is_interrupted_frame(thread, &thread->frames[live_depth], event.stack_pointer))
      live_depth--;
    if (live_depth < depth)
      return unwind_frames(thread, state, live_depth);
    if (top_frame->function_number != function_number) // the matching entry was not recorded
      return thread->stream->has_failed ? reserve_record(thread, 1, true) : DONE;
  }
  if (event.kind == TAIL) {
    top_frame->flags |= FRAME_IN_TAIL_CALL;
    return commit_timed_record(thread, state, (struct record){TAG_LEAVING, 0, 1, NULL, NULL}, 0);
  }
  uptr stack_pointer = top_frame->stack_pointer, return_address = top_frame->return_address;
  enum attempt_result result = commit_timed_record(thread, state, (struct record){TAG_EXIT, 0, 1, NULL, NULL}, -1);
  if (unlikely(top_frame[-1].stack_pointer == stack_pointer) && result == DONE)
    unwind_tail_callers(thread, stack_pointer, return_address);
  return result;
}

INLINE void record_sled_event(struct sled_event event) {
  struct thread *thread = get_or_create_thread();
  if (unlikely(!thread))
    return;
  u32 function_number = this_object.function_number_base + event.function_id;
  if (event.kind == ENTRY) {
    while (try_record_entry(thread, function_number, event, NULL) == RETRY)
      continue;
  } else if (unlikely(event.kind == ENTRY_WITH_ARGUMENT)) {
    while (try_record_entry(thread, function_number, event, &(u64){event.argument}) == RETRY)
      continue;
  } else {
    while (try_record_exit(thread, function_number, event) == RETRY)
      continue;
  }
}

#ifdef HAS_EVENT_SLEDS
// Record `size` bytes of `payload` as a typed event of type `*type`, or as a custom event if `type` is NULL.
static void record_payload(const u64 *type, const void *payload, uptr size) {
  struct thread *thread = get_or_create_thread();
  size = min(size, process.log->ring_chunks ? MAX_RING_PAYLOAD_SIZE : MAX_PAYLOAD_SIZE);
  u32 word_count = (type ? 4 : 2) + align_up(size, sizeof(u32)) / sizeof(u32);
  struct record record = {type ? TAG_TYPED : TAG_CUSTOM, size, word_count, type, payload};
  while (thread && commit_timed_record(thread, load_thread_state(thread), record, 0) == RETRY)
    continue;
}
#endif
