// The asm-generic system call numbers, which AArch64 and Hexagon use.

enum {
  SYS_fcntl = 25, SYS_openat = 56, SYS_close = 57, SYS_read = 63, SYS_write = 64, SYS_preadv = 69, SYS_pwritev = 70,
  SYS_exit_group = 94, SYS_nanosleep = 101, SYS_tkill = 130, SYS_sigaltstack = 132, SYS_rt_sigprocmask = 135,
  SYS_getpid = 172, SYS_gettid = 178, SYS_munmap = 215, SYS_mmap = 222, SYS_mprotect = 226, SYS_madvise = 233,
  SYS_fallocate = 47, SYS_readlinkat = 78, SYS_prlimit64 = 261, SYS_membarrier = 283,
  SYS_clock_gettime = sizeof(long) == 8 ? 113 : 403, // 403 is clock_gettime64, which has a 64-bit tv_sec
};
