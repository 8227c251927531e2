// Scenarios that use threads, signals and longjmp, for the targets that have a libc.
#define _GNU_SOURCE
#include "common.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <xray/xray_interface.h>

#ifdef __x86_64__
enum { SIGNAL_PERIOD_US = 40 };
#else
enum { SIGNAL_PERIOD_US = 200 };
#endif

static volatile int volatile_one = 1, sink, signal_count, should_stop;
static sigjmp_buf jump_buffer;
static pthread_barrier_t barrier;

NOINLINE void increment_sink(void) { sink++; }

NOINLINE void *run_worker(void *should_block) {
  sink = fib(15 * volatile_one);
  if (should_block)
    pthread_barrier_wait(&barrier), pause();
  return 0;
}

UNTRACED static void run_thread(void *(*function)(void *)) {
  pthread_t thread;
  pthread_create(&thread, 0, function, 0);
  pthread_join(thread, 0);
}

NOINLINE int exit_with_live_threads(void) {
  pthread_t thread;
  pthread_barrier_init(&barrier, 0, 9);
  for (int index = 0; index < 8; index++)
    pthread_create(&thread, 0, run_worker, &barrier);
  pthread_barrier_wait(&barrier);
  return 0;
}

// Create more live threads than a 1 MiB ring buffer has chunks.
NOINLINE int exhaust_ring_chunks(void) {
  pthread_t thread;
  pthread_barrier_init(&barrier, 0, 41);
  for (int index = 0; index < 40; index++)
    pthread_create(&thread, 0, run_worker, &barrier);
  pthread_barrier_wait(&barrier);
  return 0;
}

NOINLINE void *run_short_thread(void *unused) { return increment_sink(), PREVENT_TAIL_CALL(), unused; }

NOINLINE int create_short_threads(void) {
  for (int index = 0; index < 300; index++)
    run_thread(run_short_thread);
  return 0;
}

NOINLINE int fork_with_clone(void) {
  int child_pid = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
  sink = fib((child_pid ? 10 : 15) * volatile_one);
  return child_pid && wait(0) < 0;
}

NOINLINE void recurse_and_longjmp(int depth) {
  if (depth)
    recurse_and_longjmp(depth - 1);
  else if (volatile_one)
    siglongjmp(jump_buffer, 1);
  PREVENT_TAIL_CALL();
}

NOINLINE void pass_stack_arguments(long arg0, long arg1, long arg2, long arg3, long arg4, long arg5, long arg6,
                                   long arg7) {
  sink = arg6 + arg7;
}

NOINLINE void recurse_with_setjmp(int depth) {
  if (depth == 2 && sigsetjmp(jump_buffer, 0))
    return;
  depth ? recurse_with_setjmp(depth - 1) : recurse_and_longjmp(0);
  PREVENT_TAIL_CALL();
}

NOINLINE int run_longjmps(void) {
  for (volatile int iteration = 0; iteration < 3; iteration++) {
    if (!sigsetjmp(jump_buffer, 0))
      recurse_and_longjmp(2);
    iteration == 2 ? pass_stack_arguments(1, 2, 3, 4, 5, 6, volatile_one, volatile_one) : increment_sink();
  }
  recurse_with_setjmp(2 * volatile_one);
  increment_sink();
  return 0;
}

NOINLINE void handle_signal(int signal_number) {
  signal_count++;
  increment_sink();
  PREVENT_TAIL_CALL();
}

NOINLINE void longjmp_from_handler(int signal_number) {
  signal_count++;
  siglongjmp(jump_buffer, 1);
}

UNTRACED static void set_timer(void (*handler)(int), int period_us) {
  if (handler)
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler}, 0);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, period_us}, {0, period_us}}, 0);
}

// Most of these signals interrupt the XRay runtime.
NOINLINE int receive_signals(void) {
  int iteration_count = 0;
  set_timer(handle_signal, SIGNAL_PERIOD_US);
  for (; signal_count < 200 || iteration_count < 20; iteration_count++)
    sink = fib(10 * volatile_one);
  set_timer(0, 0);
  print_value("", iteration_count), print_value("", signal_count);
  return 0;
}

// The signal handlers interrupt the XRay runtime and never return to it.
NOINLINE int longjmp_from_signals(void) {
  if (!sigsetjmp(jump_buffer, 1))
    set_timer(longjmp_from_handler, SIGNAL_PERIOD_US);
  while (signal_count < 200)
    sink = fib(10 * volatile_one);
  signal(SIGALRM, SIG_IGN);
  increment_sink();
  print_value("", signal_count);
  return 0;
}

NOINLINE void raise_signal(void) { raise(SIGUSR1), increment_sink(), PREVENT_TAIL_CALL(); }

// The alternate signal stack is at a higher address than the interrupted frames.
NOINLINE int use_signal_stack(void) {
  char stack_buffer[1 << 16];
  sigaltstack(&(stack_t){.ss_sp = stack_buffer, .ss_size = sizeof stack_buffer}, 0);
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle_signal, .sa_flags = SA_ONSTACK}, 0);
  raise_signal();
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = longjmp_from_handler, .sa_flags = SA_ONSTACK}, 0);
  if (!sigsetjmp(jump_buffer, 1))
    raise_signal();
  increment_sink();
  return 0;
}

NOINLINE void allocate_large_frame(void) {
  char stack_buffer[1 << 17];
  __asm__ volatile("" : : "r"(stack_buffer) : "memory");
  recurse_and_longjmp(0), PREVENT_TAIL_CALL();
}

NOINLINE void return_after_longjmp(void) {
  if (!sigsetjmp(jump_buffer, 0))
    allocate_large_frame();
  PREVENT_TAIL_CALL();
}

NOINLINE void overlap_old_signal_stack(void) {
  char stack_buffer[1 << 12];
  __asm__ volatile("" : : "r"(stack_buffer) : "memory");
  return_after_longjmp(), PREVENT_TAIL_CALL();
}

NOINLINE int reuse_signal_stack(void) {
  use_signal_stack();
  sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, 0);
  overlap_old_signal_stack();
  return 0;
}

NOINLINE void sleep_2_ms(void) { usleep(2000), PREVENT_TAIL_CALL(); }
NOINLINE void sleep_300_ms(void) { usleep(300000), PREVENT_TAIL_CALL(); }

UNTRACED static unsigned long measure_microseconds(void (*function)(void)) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  function();
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1000000 + (end.tv_nsec - start.tv_nsec) / 1000;
}

NOINLINE int measure_sleeps(void) {
  return print_value("", measure_microseconds(sleep_2_ms)), print_value("", measure_microseconds(sleep_300_ms)), 0;
}

// Close the log's file descriptor and reuse its number for another file, which the runtime must not write to.
NOINLINE int reuse_descriptors(void) {
  struct stat file_status;
  for (int fd = 3; fd < 1000; fd++)
    close(fd);
  int application_fd = open("application_file", O_RDWR | O_CREAT, 0666);
  for (int fd = application_fd + 1; fd < 600; fd++)
    dup2(application_fd, fd);
  chdir("/");
  errno = 1234;
  sink = fib(22 * volatile_one);
  CHECK(errno == 1234);
  return fstat(application_fd, &file_status) || file_status.st_size;
}

NOINLINE void *call_until_stopped(void *unused) {
  while (!should_stop)
    if (fib(10 * volatile_one) != 55)
      abort();
  return 0;
}

static volatile int has_event;

UNTRACED static void handle_xray_event(int32_t function_id, enum XRayEntryType kind) { has_event = 1; }

UNTRACED int toggle_patching(void) {
  pthread_t threads[3];
  __xray_set_handler(handle_xray_event);
  for (int index = 0; index < 3; index++)
    pthread_create(threads + index, 0, call_until_stopped, 0);
  for (int iteration = 0; iteration < 50; iteration++) {
    CHECK(__xray_patch() == SUCCESS);
    for (has_event = 0; !has_event;)
      sched_yield();
    CHECK(__xray_unpatch() == SUCCESS);
  }
  should_stop = 1;
  for (int index = 0; index < 3; index++)
    pthread_join(threads[index], 0);
  return 0;
}

NOINLINE int wait_for_signal(void) {
  sink = fib(15 * volatile_one);
  print_value("", getpid());
  return pause();
}

int main(int argc, char **argv) {
  DISPATCH_SCENARIO(exit_with_live_threads)
  DISPATCH_SCENARIO(exhaust_ring_chunks)
  DISPATCH_SCENARIO(create_short_threads)
  DISPATCH_SCENARIO(fork_with_clone)
  DISPATCH_SCENARIO(run_longjmps)
  DISPATCH_SCENARIO(receive_signals)
  DISPATCH_SCENARIO(longjmp_from_signals)
  DISPATCH_SCENARIO(use_signal_stack)
  DISPATCH_SCENARIO(measure_sleeps)
  DISPATCH_SCENARIO(reuse_descriptors)
  DISPATCH_SCENARIO(toggle_patching)
  DISPATCH_SCENARIO(wait_for_signal)
  DISPATCH_SCENARIO(reuse_signal_stack)
  return 2;
}
