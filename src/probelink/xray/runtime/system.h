// The Linux system interface and string utilities. The runtime makes raw system calls, because they do not modify
// errno, are async-signal-safe and need no libc. A failed system call returns the negated error number.

enum { ESRCH = 3, EINTR = 4, EBADF = 9, ENOMEM = 12, EINVAL = 22, EFBIG = 27, ENOBUFS = 105, MAX_ERRNO = 4095 };
enum { AT_FDCWD = -100, O_RDONLY = 0, O_WRONLY = 1, O_RDWR = 2, O_CREAT = 0100, O_EXCL = 0200, O_NONBLOCK = 04000 };
enum { O_CLOEXEC = 02000000, F_DUPFD_CLOEXEC = 1030, STDERR_FILENO = 2, PATH_MAX = 4096 };
enum { PROT_READ = 1, PROT_WRITE = 2, PROT_EXEC = 4, MAP_SHARED = 1, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20 };
enum { MADV_DONTNEED = 4, MADV_WIPEONFORK = 18, RLIMIT_FSIZE = 1, SIG_SETMASK = 2, SS_ONSTACK = 1, ALL_SIGNALS = -1 };
enum { CLOCK_REALTIME = 0, CLOCK_MONOTONIC = 1, NANOSECONDS_PER_SECOND = 1000000000 };
enum { MEMBARRIER_SYNC_CORE = 32, MEMBARRIER_REGISTER_SYNC_CORE = 64 };

// Invoke the system call SYS_<name>. Omitted arguments are 0.
#define SYSCALL(name, ...) SYSCALL6(SYS_##name, __VA_ARGS__ __VA_OPT__(,) 0, 0, 0, 0, 0, 0)
#define SYSCALL6(number, arg0, arg1, arg2, arg3, arg4, arg5, ...) \
  invoke_syscall(number, (long)(arg0), (long)(arg1), (long)(arg2), (long)(arg3), (long)(arg4), (long)(arg5))

// Convert the result of mmap to a pointer, or to NULL if it is an error number.
static void *check_mmap_result(long result) { return (uptr)result >= (uptr)-MAX_ERRNO ? NULL : (void *)result; }

// Return `size` bytes of zero-filled pages, or NULL on failure.
static void *allocate_pages(uptr size) {
  return check_mmap_result(SYSCALL(mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
}

static long open_file(const char *path, long flags) { return SYSCALL(openat, AT_FDCWD, path, flags | O_CLOEXEC, 0666); }

// Read or write `size` bytes at file offset `offset`. `syscall_number` is SYS_preadv or SYS_pwritev, which, unlike
// pread and pwrite, take the offset in the same arguments on every target.
static long transfer_bytes(long syscall_number, long fd, void *buffer, uptr size, uptr offset) {
  uptr iovec[] = {(uptr)buffer, size};
  return invoke_syscall(syscall_number, fd, (long)iovec, 1, offset, 0, 0);
}

static u64 get_time_ns(long clock_id) {
  struct { u64 seconds, nanoseconds; } timespec;
  SYSCALL(clock_gettime, clock_id, &timespec);
  return timespec.seconds * NANOSECONDS_PER_SECOND + (u32)timespec.nanoseconds;
}

static void sleep_one_millisecond(void) {
  static const long duration[] = {0, NANOSECONDS_PER_SECOND / 1000};
  SYSCALL(nanosleep, duration);
}

// Set the calling thread's signal mask to `mask`, and return the previous mask.
static u64 set_signal_mask(u64 mask) {
  u64 previous_mask;
  SYSCALL(rt_sigprocmask, SIG_SETMASK, &mask, &previous_mask, sizeof mask);
  return previous_mask;
}

static bool is_thread_alive(u32 tid) { return SYSCALL(tkill, tid, 0) != -ESRCH; }

// Acquire `lock` without blocking. A held lock contains its owner's thread ID, so that the lock can be acquired again
// if the owner was killed.
static bool try_acquire_lock(u32 *lock) {
  u32 owner_tid = load_acquire(*lock);
  return (!owner_tid || !is_thread_alive(owner_tid)) && compare_and_swap(*lock, owner_tid, SYSCALL(gettid));
}

static void acquire_lock(u32 *lock) {
  while (!try_acquire_lock(lock))
    sleep_one_millisecond();
}

INLINE void release_lock(u32 *lock) { store_release(*lock, 0); }

static void copy_bytes(void *destination, const void *source, uptr size) {
  for (uptr index = 0; index < size; index++)
    ((u8 *)destination)[index] = ((const u8 *)source)[index];
}

static bool are_bytes_equal(const void *left, const void *right, uptr size) {
  uptr index = 0;
  while (index < size && ((const u8 *)left)[index] == ((const u8 *)right)[index])
    index++;
  return index == size;
}

static uptr get_string_length(const char *string) {
  uptr length = 0;
  while (string[length])
    length++;
  return length;
}

// Return the suffix of `string` that follows `prefix`, or NULL if `string` does not start with `prefix`.
static const char *strip_prefix(const char *string, const char *prefix) {
  return are_bytes_equal(string, prefix, get_string_length(prefix)) ? string + get_string_length(prefix) : NULL;
}

// Return the value of an environment variable, given `prefix` in the form "NAME=". Return NULL if the variable is
// unset or if the process runs in secure-execution mode (AT_SECURE).
static const char *get_environment_value(const char *prefix) {
  const char *value = NULL;
  for (char **entry = environ; entry && *entry && !value && !getauxval(AT_SECURE); entry++)
    value = strip_prefix(*entry, prefix);
  return value;
}

// Append `size` bytes to the NUL-terminated string in `buffer`, truncating the result to fit in PATH_MAX bytes.
static void append_bytes(char *buffer, const char *bytes, uptr size) {
  uptr length = get_string_length(buffer);
  size = min(size, PATH_MAX - 1 - length);
  copy_bytes(buffer + length, bytes, size);
  buffer[length + size] = 0;
}

static void append_string(char *buffer, const char *string) { append_bytes(buffer, string, get_string_length(string)); }

static void append_decimal(char *buffer, u32 value) {
  if (value >= 10)
    append_decimal(buffer, value / 10);
  append_bytes(buffer, &"0123456789"[value % 10], 1);
}

// Write `message`, followed by `value`, to standard error as one line.
static void print_warning(const char *message, const char *value) {
  char line[PATH_MAX];
  line[0] = 0;
  append_string(line, "probelink xray: ");
  append_string(line, message);
  append_string(line, value);
  append_string(line, "\n");
  SYSCALL(write, STDERR_FILENO, line, get_string_length(line));
}
