// `scenarios NAME` calls the function NAME, which makes a known pattern of calls. If the environment variable FDR is
// set, LLVM's runtime records in FDR mode with its value as the options.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xray/xray_interface.h>
#ifdef WITH_FDR
#include <xray/xray_log_interface.h>
#endif

#define TRACED extern "C" __attribute__((noinline))
#define PREVENT_TAIL_CALL asm volatile("" ::: "memory")
static volatile int opaque_true = 1, sink;

TRACED void leaf() { sink = 1; }
TRACED void sibling() { sink = 2; }
TRACED int fib(int n) {
  int sum = n < 2 ? n : fib(n - 1) + fib(n - 2);
  PREVENT_TAIL_CALL;
  return sum;
}
template <class T> struct Template {
  __attribute__((noinline)) static void recurse(T depth) {
    depth ? recurse(depth - 1) : leaf();
    PREVENT_TAIL_CALL;
  }
};
TRACED void make_nested_calls() {
  fib(15), Template<int>::recurse(2), Template<int>::recurse(0), leaf();
  PREVENT_TAIL_CALL;
}
TRACED void compute_fib_22() { fib(22); PREVENT_TAIL_CALL; }
TRACED void compute_fib_26() { fib(26); PREVENT_TAIL_CALL; }

TRACED void *run_worker(void *) { fib(18); return nullptr; }
TRACED void spawn_threads() {
  pthread_t threads[3];
  for (auto &thread : threads) pthread_create(&thread, nullptr, run_worker, nullptr);
  for (auto &thread : threads) pthread_join(thread, nullptr);
  PREVENT_TAIL_CALL;
}

static void (*volatile leaf_pointer)() = leaf;
TRACED void tail_call_leaf() { leaf(); }
TRACED void tail_call_twice() { tail_call_leaf(); }
TRACED int tail_call_libc() { return getpid(); }
TRACED void tail_call_pointer() { leaf_pointer(); }
TRACED int is_odd(int n);
TRACED int is_even(int n) { sink = n; if (!n) return 1; [[clang::musttail]] return is_odd(n - 1); }
TRACED int is_odd(int n) { sink = n; if (!n) return 0; [[clang::musttail]] return is_even(n - 1); }
TRACED void make_tail_calls() {
  tail_call_twice(), sibling();
  sink = tail_call_libc(), sibling();
  tail_call_pointer(), sibling();
  is_even(99);
  PREVENT_TAIL_CALL;
}

TRACED void throw_exception() { leaf(); if (opaque_true) throw 1; }
TRACED void propagate_exception() { throw_exception(); PREVENT_TAIL_CALL; }
TRACED void catch_exceptions() {
  for (int iteration = 0; iteration < 3; iteration++) try { propagate_exception(); } catch (int) { sibling(); }
  PREVENT_TAIL_CALL;
}

static jmp_buf jump_buffer;
TRACED void call_longjmp() { leaf(); if (opaque_true) longjmp(jump_buffer, 1); }
TRACED void propagate_longjmp() { call_longjmp(); PREVENT_TAIL_CALL; }
TRACED void catch_longjmps() {
  for (volatile int iteration = 0; iteration < 3; iteration = iteration + 1)
    setjmp(jump_buffer) ? sibling() : propagate_longjmp();
  PREVENT_TAIL_CALL;
}

TRACED void recurse(int depth) { depth ? recurse(depth - 1) : leaf(); PREVENT_TAIL_CALL; }
TRACED void make_deep_stack() { recurse(299); PREVENT_TAIL_CALL; }

extern "C" [[clang::xray_always_instrument, clang::xray_log_args(1)]] __attribute__((noinline))
void log_argument(long argument) {
  __xray_customevent("it's\n", 5);
  sink = argument;
}
TRACED void log_payloads() { log_argument(42), log_argument(-1); PREVENT_TAIL_CALL; }

TRACED void fork_child() {
  leaf();
  if (!fork()) sibling(), _exit(0);
  wait(nullptr);
  PREVENT_TAIL_CALL;
}
TRACED void raise_sigkill() { leaf(), raise(SIGKILL); PREVENT_TAIL_CALL; }

[[clang::xray_never_instrument]] int main(int, char **argv) {
#ifdef WITH_FDR
  if (getenv("FDR")) __xray_log_select_mode("xray-fdr"), __xray_log_init_mode("xray-fdr", getenv("FDR")), __xray_patch();
#endif
#define SCENARIO(name) if (!strcmp(argv[1], #name)) name();
  SCENARIO(make_nested_calls) SCENARIO(compute_fib_22) SCENARIO(compute_fib_26) SCENARIO(spawn_threads)
  SCENARIO(make_tail_calls) SCENARIO(catch_exceptions) SCENARIO(catch_longjmps) SCENARIO(make_deep_stack)
  SCENARIO(log_payloads) SCENARIO(fork_child) SCENARIO(raise_sigkill)
#ifdef WITH_FDR
  if (getenv("FDR")) __xray_log_finalize(), __xray_log_flushLog();
#endif
}
