// Definitions shared by the test programs. This header also compiles without libc.

#define UNTRACED __attribute__((xray_never_instrument))
#define NOINLINE __attribute__((noinline))
#define CHECK(condition) \
  if (!(condition))      \
  return print_value("check failed at line ", __LINE__), 1

// A compiler barrier. After a call, it prevents the compiler from removing the call or converting it to a tail call.
#define PREVENT_TAIL_CALL() ({ __asm__ volatile("" ::: "memory"); })

#ifdef __hexagon__
UNTRACED static inline long invoke_syscall(long number, long arg0, long arg1, long arg2) {
  register long r6 __asm__("r6") = number, r0 __asm__("r0") = arg0, r1 __asm__("r1") = arg1, r2 __asm__("r2") = arg2;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r6), "r"(r1), "r"(r2) : "memory");
  return r0;
}
#define write(fd, buffer, size) invoke_syscall(64, fd, (long)(buffer), size)
#define kill(pid, signal_number) invoke_syscall(129, pid, signal_number, 0)
#define getpid() invoke_syscall(172, 0, 0, 0)
#define fork() invoke_syscall(220, 17, 0, 0)
#define _exit(status) invoke_syscall(94, status, 0, 0)
#elif defined(__aarch64__) && !__STDC_HOSTED__
UNTRACED static inline void write(long fd, const void *buffer, long size) {
  register long x8 __asm__("x8") = 64, x0 __asm__("x0") = fd, x1 __asm__("x1") = (long)buffer, x2 __asm__("x2") = size;
  __asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
}
#else
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

// Write `label`, `value` in decimal, and a newline to standard output.
UNTRACED static inline void print_value(const char *label, unsigned long value) {
  char line[96], *line_end = line + sizeof line, *cursor = line_end;
  int label_length = 0;
  *--cursor = '\n';
  do
    *--cursor = '0' + value % 10;
  while (value /= 10);
  while (((volatile const char *)label)[label_length])
    label_length++;
  while (label_length)
    *--cursor = label[--label_length];
  write(1, cursor, line_end - cursor);
}

UNTRACED static inline int are_strings_equal(const char *left, const char *right) {
  while (*left && *left == *right)
    left++, right++;
  return *left == *right;
}

// fib(15) makes 1,973 calls, fib(10) makes 177, and fib(5) makes 15.
NOINLINE __attribute__((unused)) static int fib(int n) {
  if (n < 2)
    return n;
  int sum = fib(n - 1) + fib(n - 2);
  PREVENT_TAIL_CALL();
  return sum;
}

// In main(), call `function` and return its result if argv[1] is its name.
#define DISPATCH_SCENARIO(function)            \
  if (are_strings_equal(argv[1], #function)) { \
    int status = function();                   \
    PREVENT_TAIL_CALL();                       \
    return status;                             \
  }
