// Per-thread state: the stream of log records, and the shadow stack of active calls.

// An entry of the shadow stack. frames[0] is a sentinel whose `stack_pointer` is the maximum address.
struct frame {
  uptr stack_pointer, return_address;
  u32 function_number;
  u32 flags;
};
enum { FRAME_IN_TAIL_CALL = 1, FRAME_ON_SIGNAL_STACK = 2 };

// The per-thread state that a forked child must not inherit. It occupies a separate page with MADV_WIPEONFORK.
struct stream {
  u32 *log_words;   // a mapping of the log from file offset 0
  u64 cursor_limit; // the index in `log_words` of the chunk's last word, which is reserved for END_OF_CHUNK_WORD
  struct chunk *chunk;
  bool has_failed;
};

enum { DEPTH_BITS = 24, DEPTH_MASK = (1 << DEPTH_BITS) - 1 };
enum { INITIAL_FRAME_CAPACITY = 256, GROWTH_FACTOR = 4, MAX_FRAME_ARRAYS = 8 };
enum { MAX_CHUNK_SIZE = 256 << 10, MAX_RING_LISTED_FRAMES = 1024 };
enum { MAX_RING_PAYLOAD_SIZE = 24 << 10, MAX_PAYLOAD_SIZE = 64 << 20 };

struct thread {
  // cursor << DEPTH_BITS | depth, where `cursor` is the index of the next record in stream->log_words and `depth` is
  // the index of the top frame. One compare-and-swap of this field commits an event.
  u64 state;
  u64 last_ticks; // at most the timestamp of the last record
  struct stream *stream;
  struct frame *frames;
  u32 frame_capacity;
  struct {
    u32 *destination, first_word, second_word;
  } pending_record; // if `first_word` is nonzero, a record that may be committed but not yet written
  uptr signal_stack_base, signal_stack_size;
  // Every array that grow_shadow_stack() has allocated. An interrupted event can still reference a replaced array, so
  // none is freed before the thread exits.
  struct frame *frame_arrays[MAX_FRAME_ARRAYS];
  u32 tid, destructor_call_count;
  struct thread *next;
  struct frame initial_frames[INITIAL_FRAME_CAPACITY];
};

INLINE u32 get_depth(u64 state) { return state & DEPTH_MASK; }
INLINE u64 get_cursor(u64 state) { return state >> DEPTH_BITS; }

// Increment the log's `lost_events`, and set its `error` field to `error` if that field is still 0.
COLD void count_lost_event(u32 error) {
  compare_and_swap(process.log->error, 0, error);
  fetch_add(process.log->lost_events, 1);
}

static struct thread *allocate_thread(void) {
  struct thread *thread = allocate_pages(sizeof *thread);
  if (!thread || !(thread->stream = allocate_pages(sizeof *thread->stream)))
    return NULL;
  SYSCALL(madvise, thread->stream, sizeof *thread->stream, MADV_WIPEONFORK);
  thread->frames = thread->initial_frames;
  thread->frames[0].stack_pointer = -1;
  thread->frame_capacity = INITIAL_FRAME_CAPACITY;
  return thread;
}

#ifdef LOOKUP_THREADS_BY_TID

// Search process.threads for the calling thread's ID, because this build has no thread-local storage. A forked child
// has a new thread ID, so it starts a new stream.
static struct thread *find_current_thread(void) {
  u32 tid = SYSCALL(gettid);
  struct thread *thread = load_acquire(process.threads);
  while (thread && thread->tid != tid)
    thread = thread->next;
  return thread;
}

INLINE struct thread *get_current_thread(void) {
  return (struct thread *)call_preserving_registers(find_current_thread, 0, 0, 0);
}

static void set_current_thread(struct thread *thread) {
  thread->tid = SYSCALL(gettid);
  do
    thread->next = load_acquire(process.threads);
  while (!compare_and_swap(process.threads, thread->next, thread));
}

static void install_thread_hooks(void) {}
static void remove_thread_hooks(void) {}

#else

int pthread_key_create(u32 *key, void (*destructor)(void *));
int pthread_key_delete(u32 key);
int pthread_setspecific(u32 key, const void *value);
int pthread_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void));

EXPORT __attribute__((tls_model("initial-exec"))) _Thread_local struct thread *current_thread
    __asm__("__probelink_xray_thread_1");

INLINE struct thread *get_current_thread(void) { return current_thread; }

static void set_current_thread(struct thread *thread) {
  current_thread = thread;
  if (process.thread_key_owner)
    pthread_setspecific(process.thread_key, thread);
}

// The destructor of process.thread_key. The first call defers the cleanup to the next round of destructors, because the
// program's thread-local destructors can be instrumented.
static void destroy_thread(void *key_value) {
  struct thread *thread = key_value;
  if (!thread->destructor_call_count++ && !pthread_setspecific(process.thread_key, thread))
    return;
  current_thread = NULL;
  signal_fence();
  if (thread->stream->chunk)
    release_chunk(thread->stream->chunk);
  for (uptr index = 0, capacity = INITIAL_FRAME_CAPACITY * GROWTH_FACTOR;
       index < MAX_FRAME_ARRAYS && thread->frame_arrays[index]; index++, capacity *= GROWTH_FACTOR)
    SYSCALL(munmap, thread->frame_arrays[index], capacity * sizeof(struct frame));
  SYSCALL(munmap, thread->stream, sizeof *thread->stream);
  SYSCALL(munmap, thread, sizeof *thread);
}

static void reset_state_after_fork(void) {
  process.lock = 0;
  if (current_thread) // needed on kernels and emulators that do not support MADV_WIPEONFORK
    *current_thread->stream = (struct stream){};
}

// Register the thread destructor and the fork handler, unless another copy of the runtime has done so.
static void install_thread_hooks(void) {
  if (process.thread_key_owner || pthread_key_create(&process.thread_key, destroy_thread))
    return;
  process.thread_key_owner = &this_object;
  pthread_atfork(NULL, NULL, reset_state_after_fork);
}

// Delete process.thread_key if its destructor is in this_object, which is about to be unloaded.
static void remove_thread_hooks(void) {
  if (compare_and_swap(process.thread_key_owner, &this_object, NULL))
    pthread_key_delete(process.thread_key);
}

#endif

// The following functions run under call_preserving_registers() with all signals blocked, so that a signal handler
// cannot observe a partially updated `struct thread`.

static struct thread *initialize_current_thread(void) {
  u64 previous_mask = set_signal_mask(ALL_SIGNALS);
  struct thread *thread = get_current_thread();
  if (!thread && (thread = allocate_thread()))
    set_current_thread(thread);
  set_signal_mask(previous_mask);
  return thread;
}

// Multiply the capacity of thread->frames by GROWTH_FACTOR. Return 0 on failure.
static uptr grow_shadow_stack(struct thread *thread) {
  u64 previous_mask = set_signal_mask(ALL_SIGNALS);
  u32 array_index = 0, capacity = thread->frame_capacity * GROWTH_FACTOR;
  while (array_index < MAX_FRAME_ARRAYS && thread->frame_arrays[array_index])
    array_index++;
  struct frame *frames = array_index < MAX_FRAME_ARRAYS ? allocate_pages(capacity * sizeof *frames) : NULL;
  if (frames) {
    copy_bytes(frames, thread->frames, thread->frame_capacity * sizeof *frames);
    thread->frames = thread->frame_arrays[array_index] = frames;
    thread->frame_capacity = capacity;
  }
  set_signal_mask(previous_mask);
  return frames != NULL;
}

// Switch the stream to a new chunk with space for at least `word_count` words. Return 0 or an error number. Chunk sizes
// double up to MAX_CHUNK_SIZE, so that a short-lived thread uses little file space.
static u32 start_chunk(struct thread *thread, u32 word_count) {
  struct stream *stream = thread->stream;
  struct chunk *old_chunk = stream->chunk;
  u32 depth = get_depth(thread->state);
  u32 listed_count = process.log->ring_chunks ? min(depth, MAX_RING_LISTED_FRAMES) : old_chunk ? 0 : depth;
  u32 min_size = align_up(sizeof(struct chunk) + (listed_count + word_count + 1) * sizeof(u32), BLOCK_SIZE);
  struct chunk_allocation allocation =
      allocate_chunk(max(min_size, old_chunk ? min(2 * old_chunk->size, MAX_CHUNK_SIZE) : 0));
  struct chunk *chunk = allocation.chunk;
  if (!chunk)
    return allocation.error;

  chunk->stream = old_chunk ? old_chunk->stream : chunk->sequence;
  chunk->serial = old_chunk ? old_chunk->serial + 1 : 0;
  chunk->ticks = thread->last_ticks = old_chunk ? thread->last_ticks : read_clock();
  chunk->pid = SYSCALL(getpid);
  chunk->tid = SYSCALL(gettid);
  chunk->depth = depth;
  chunk->listed = listed_count;
  for (u32 index = 0; index < listed_count; index++)
    chunk->initial_stack[index] = thread->frames[index + 1].function_number;
  store_release(chunk->magic, CHUNK_MAGIC);

  if (old_chunk) {
    stream->log_words[get_cursor(thread->state)] = END_OF_CHUNK_WORD;
    release_chunk(old_chunk);
  }
  stream->log_words = (u32 *)allocation.mapping;
  stream->chunk = chunk;
  stream->cursor_limit = (u32 *)((u8 *)chunk + chunk->size) - stream->log_words - 1;
  thread->state = (u64)(chunk->initial_stack + listed_count - stream->log_words) << DEPTH_BITS | depth;
  return 0;
}

// Ensure that the current chunk has space for a record of `word_count` words. If `has_timestamp` is true and the time
// since the last record exceeds half of the 28-bit timestamp range, also write a clock record. Return 0 on failure.
static uptr prepare_stream(struct thread *thread, u32 word_count, bool has_timestamp) {
  struct stream *stream = thread->stream;
  u64 previous_mask = set_signal_mask(ALL_SIGNALS);
  u32 error = get_cursor(thread->state) + CLOCK_RECORD_WORD_COUNT + word_count > stream->cursor_limit
                  ? start_chunk(thread, CLOCK_RECORD_WORD_COUNT + word_count)
                  : 0;
  u64 ticks = read_clock();
  if (error) {
    compare_and_swap(process.log->error, 0, error);
    stream->has_failed = true; // permanent, because the call stacks that follow a gap in the records would be wrong
    stream->cursor_limit = 0;
  } else if (has_timestamp && ticks > thread->last_ticks + STAMP_MASK / 2) {
    u32 *clock_record = stream->log_words + get_cursor(thread->state);
    clock_record[1] = ticks;
    clock_record[2] = ticks >> 32;
    store_release(clock_record[0], CLOCK_WORD);
    thread->last_ticks = ticks;
    thread->state += (u64)CLOCK_RECORD_WORD_COUNT << DEPTH_BITS;
  }
  set_signal_mask(previous_mask);
  return !error;
}
