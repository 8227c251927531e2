// Opens the log file and allocates its chunks to the threads of all processes that share it.
//
// A mapping of the log is never unmapped or reused for another file range, so a store that a signal handler delays
// still writes to the intended file offset.

enum { MIN_MAPPING_ORDER = 18, ZERO_BUFFER_SIZE = 256 << 10, MIN_LOG_FD = 500 };

// Return whether RLIMIT_FSIZE permits `file_size` bytes. Exceeding it raises SIGXFSZ, which terminates the program.
static bool is_within_file_size_limit(u64 file_size) {
  struct { u64 soft, hard; } limit;
  return SYSCALL(prlimit64, 0, RLIMIT_FSIZE, 0, &limit) || file_size <= limit.soft;
}

// Return the base address of a mapping that covers file offsets 0 to `end_offset` of the log, or NULL on failure.
static u8 *map_log(u64 end_offset, long fd) {
  u32 order = MIN_MAPPING_ORDER;
  while (order < MAPPING_ORDER_COUNT && end_offset > (u64)1 << order)
    order++;
  if (order == MAPPING_ORDER_COUNT)
    return NULL;
  if (!load_acquire(process.log_mappings[order])) {
#ifdef MMAP_TRUNCATES_AT_EOF
    u32 mapping_size = 1 << order;
    if (process.log && !process.log->ring_chunks &&
        (!is_within_file_size_limit(mapping_size) || SYSCALL(fallocate, fd, 0, mapping_size - 1, 0, 1, 0)))
      return NULL;
#endif
    u8 *mapping = check_mmap_result(SYSCALL(mmap, 0, (uptr)1 << order, PROT_READ | PROT_WRITE, MAP_SHARED, fd));
    if (mapping && !compare_and_swap(process.log_mappings[order], NULL, mapping))
      SYSCALL(munmap, mapping, (uptr)1 << order);
  }
  return load_acquire(process.log_mappings[order]);
}

// Open process.log_path. Move the descriptor to MIN_LOG_FD or above if possible, so that the program's calls to open()
// return the same descriptors as in an untraced run.
static long open_log_fd(long flags) {
  long fd = open_file(process.log_path, O_RDWR | flags);
  long high_fd = fd < 0 ? fd : SYSCALL(fcntl, fd, F_DUPFD_CLOEXEC, MIN_LOG_FD);
  if (high_fd < 0)
    return fd;
  SYSCALL(close, fd);
  return high_fd;
}

// Return whether `fd` refers to the log that this process has mapped.
static bool is_log_fd(long fd) {
  struct log_header header;
  return transfer_bytes(SYS_preadv, fd, &header, sizeof header, 0) == sizeof header &&
         are_bytes_equal(header.magic, LOG_MAGIC, sizeof header.magic) && header.start_time == process.log->start_time;
}

// Return a descriptor of the log, or a negated error number. The cached descriptor is validated first, because the
// program may have closed it, as a daemon does, and reused its number for another file.
static long acquire_log_fd(void) {
  long fd = load_acquire(process.log_fd);
  if (is_log_fd(fd))
    return fd;
  fd = open_log_fd(0);
  if (fd >= 0 && !is_log_fd(fd)) {
    SYSCALL(close, fd);
    return -EBADF;
  }
  return fd;
}

// Cache or close `fd`, a result of acquire_log_fd(). A cached descriptor stays usable after chroot or setuid. None is
// cached if the executable is not instrumented, because each dlclose of an instrumented library would leak it.
static void release_log_fd(long fd) {
  long cached_fd = load_acquire(process.log_fd);
  if (fd != cached_fd &&
      (!process.objects[0] || is_log_fd(cached_fd) || !compare_and_swap(process.log_fd, cached_fd, fd)))
    SYSCALL(close, fd);
}

// Zero-fill the file from `offset` to `end_offset`, and return 0 or a negated error number. This reserves the disk
// space, so a full disk causes an error here instead of SIGBUS later. It also populates the page cache several times
// faster than page faults do.
static long write_zeros(long fd, u64 offset, u64 end_offset) {
  static u8 zero_buffer[ZERO_BUFFER_SIZE];
  if (!is_within_file_size_limit(end_offset))
    return -EFBIG;
  while (offset < end_offset) {
    long result = transfer_bytes(SYS_pwritev, fd, zero_buffer, min(end_offset - offset, sizeof zero_buffer), offset);
    if (result < 0 && result != -EINTR)
      return result;
    offset += max(result, 0);
  }
  return 0;
}

// Write the header of an empty log to `fd`. Return the number of header bytes written, or a negated error number.
static long write_log_header(long fd) {
  static struct log_header header = {.version = LOG_VERSION, .ticks_per_second = NANOSECONDS_PER_SECOND};
  copy_bytes(header.magic, LOG_MAGIC, sizeof header.magic);
  return write_zeros(fd, 0, CHUNKS_OFFSET) ?: transfer_bytes(SYS_pwritev, fd, &header, sizeof header, 0);
}

// Map the log at process.log_path, creating it first if `create` is true. Return false on failure.
static bool open_log(bool create) {
  long fd = open_log_fd(create ? O_CREAT | O_EXCL : 0);
  if (fd < 0)
    return false;
  struct log_header header, *log = NULL;
  if ((!create || write_log_header(fd) > 0) &&
      transfer_bytes(SYS_preadv, fd, &header, sizeof header, 0) == sizeof header &&
      are_bytes_equal(header.magic, LOG_MAGIC, sizeof header.magic) && header.version == LOG_VERSION)
    log = (struct log_header *)map_log(CHUNKS_OFFSET, fd);
  if (log) {
    acquire_lock(&log->lock);
    process.log = initialize_clock(log) ? log : NULL;
    release_lock(&log->lock);
  }
  if (process.log && log->ring_chunks)
    process.ring_mapping = map_log(CHUNKS_OFFSET + (u64)log->ring_chunks * RING_CHUNK_SIZE, fd);
  SYSCALL(close, fd);
  process.log_fd = -1;
  return process.log;
}

// The result of a chunk allocation. On success, `chunk` is zero-filled except for `size`, `sequence` and `owner`. On
// failure, `chunk` is NULL and `error` is the error number.
struct chunk_allocation {
  u8 *mapping;
  struct chunk *chunk;
  u32 error;
};

static struct chunk_allocation initialize_chunk(u8 *mapping, uptr offset, u32 size, u64 sequence) {
  struct chunk *chunk = (struct chunk *)(mapping + offset);
  chunk->size = size;
  chunk->sequence = sequence;
  return (struct chunk_allocation){mapping, chunk, 0};
}

// Allocate a chunk of `size` bytes at the end of the log.
static struct chunk_allocation append_chunk(u32 size) {
  struct log_header *log = process.log;
  long fd = acquire_log_fd();
  if (fd < 0)
    return (struct chunk_allocation){NULL, NULL, -fd};
  u64 sequence = fetch_add(log->allocated, size), end_offset = CHUNKS_OFFSET + sequence + size;
  long error = write_zeros(fd, end_offset - size, end_offset);
  u8 *mapping = error ? NULL : map_log(end_offset, fd);
  release_log_fd(fd);
  if (!mapping)
    return (struct chunk_allocation){NULL, NULL, error ? -error : ENOMEM};
  for (u64 extent = load_acquire(log->extent);
       extent < end_offset && !compare_and_swap(log->extent, extent, end_offset);)
    extent = load_acquire(log->extent);
  return initialize_chunk(mapping, end_offset - size, size, sequence);
}

// Return dividend / divisor and set `*remainder`. The compiler's builtins library is not available on every target.
static u64 divide_u64(u64 dividend, u64 divisor, u64 *remainder) {
  u64 partial_remainder = 0;
  for (u32 bit_index = 0; bit_index < 64; bit_index++) {
    bool carry = partial_remainder >> 63;
    partial_remainder = partial_remainder << 1 | dividend >> 63;
    dividend <<= 1;
    if (carry || partial_remainder >= divisor) {
      partial_remainder -= divisor;
      dividend |= 1;
    }
  }
  *remainder = partial_remainder;
  return dividend;
}

// Allocate the oldest chunk of the ring buffer that no live thread owns. `probelink xray record` has preallocated the
// entire file.
static struct chunk_allocation reuse_ring_chunk(void) {
  struct log_header *log = process.log;
  u8 *mapping = process.ring_mapping;
  for (u32 attempt = 0; mapping && attempt < 2 * log->ring_chunks; attempt++) {
    u64 sequence = fetch_add(log->allocated, RING_CHUNK_SIZE), chunk_index;
    divide_u64(sequence / RING_CHUNK_SIZE, log->ring_chunks, &chunk_index);
    uptr offset = CHUNKS_OFFSET + chunk_index * RING_CHUNK_SIZE;
    struct chunk *chunk = (struct chunk *)(mapping + offset);
    if (!try_acquire_lock(&chunk->owner))
      continue;
    store_release(chunk->magic, 0);
    signal_fence();
    for (u64 *cursor = (u64 *)(chunk + 1); cursor < (u64 *)(mapping + offset + RING_CHUNK_SIZE); cursor++)
      *cursor = 0;
    return initialize_chunk(mapping, offset, RING_CHUNK_SIZE, sequence);
  }
  return (struct chunk_allocation){NULL, NULL, mapping ? ENOBUFS : ENOMEM};
}

// Allocate a chunk of `size` bytes, or of RING_CHUNK_SIZE bytes if the log is a ring buffer.
static struct chunk_allocation allocate_chunk(u32 size) {
  estimate_clock_frequency(process.log);
  return process.log->ring_chunks ? reuse_ring_chunk() : append_chunk(size);
}

static void release_chunk(struct chunk *chunk) {
  if (process.log->ring_chunks)
    release_lock(&chunk->owner);
  else
    SYSCALL(madvise, chunk, chunk->size, MADV_DONTNEED); // limits the resident set size; the file retains the records
}
