// Call patterns that compile for every target.
#include "common.h"

static volatile int volatile_one = 1, sink;

NOINLINE int store_value(int value) { return sink = value; }
UNTRACED NOINLINE int store_untraced(int value) { return sink = value; }
NOINLINE int tail_call_once(int value) { return store_value(value + 1); }
NOINLINE int tail_call_twice(int value) { return tail_call_once(value + 1); }
NOINLINE int tail_call_untraced(int value) { return store_untraced(value + 1); }
NOINLINE int store_successor(int value) { return sink = value + 1; }

NOINLINE int run_tail_calls(void) {
  for (int iteration = 0; iteration < 3 * volatile_one; iteration++)
    tail_call_twice(volatile_one), tail_call_untraced(volatile_one), store_successor(volatile_one);
  for (int iteration = 0; iteration < 3 * volatile_one; iteration++)
    tail_call_untraced(volatile_one);
  return 0;
}

int is_odd(int value);
NOINLINE int is_even(int value) { return value ? is_odd(value - 1) : (sink = 0); }
NOINLINE int is_odd(int value) { return value ? is_even(value - 1) : (sink = 1); }
NOINLINE int run_tail_call_cycle(void) { return is_even(10000 * volatile_one), PREVENT_TAIL_CALL(), 0; }

NOINLINE void store_unless_null(int *destination) {
  if (destination)
    *destination = store_value(1);
}

NOINLINE int run_conditional_returns(void) {
  int destination;
  for (int iteration = 0; iteration < 10 * volatile_one; iteration++)
    store_unless_null(iteration & 1 ? &destination : 0);
  return 0;
}

NOINLINE int measure_depth(int value) {
  int depth = value ? measure_depth(value - 1) : 0;
  PREVENT_TAIL_CALL();
  return depth + 1;
}
NOINLINE int recurse_deeply(void) { return measure_depth(20000 * volatile_one) != 20001; }

NOINLINE int make_many_calls(void) { return fib(22 * volatile_one) != 17711; }

NOINLINE int raise_sigkill(void) {
  sink = fib(15 * volatile_one);
  kill(getpid(), 9);
  return 0;
}

NOINLINE int raise_sigsegv(void) {
  sink = fib(15 * volatile_one);
  return *(volatile int *)(long)volatile_one;
}

NOINLINE int raise_sigterm(void) {
  sink = fib(15 * volatile_one);
  kill(getpid(), 15);
  for (;;)
    sink++;
}

NOINLINE int exit_immediately(void) {
  sink = fib(15 * volatile_one);
  _exit(7);
  return 0;
}

NOINLINE int fork_child(void) {
  sink = fib(10 * volatile_one);
  int child_pid = fork();
  sink = fib((child_pid ? 5 : 15) * volatile_one);
  return 0;
}

[[clang::xray_always_instrument, clang::xray_log_args(1)]] NOINLINE long log_argument(long value) {
  return sink = value;
}

NOINLINE int pass_arguments(void) { return log_argument(0x7654321 * volatile_one), log_argument(volatile_one - 1); }

int main(int argc, char **argv) {
  DISPATCH_SCENARIO(run_tail_calls)
  DISPATCH_SCENARIO(run_tail_call_cycle)
  DISPATCH_SCENARIO(run_conditional_returns)
  DISPATCH_SCENARIO(recurse_deeply)
  DISPATCH_SCENARIO(make_many_calls)
  DISPATCH_SCENARIO(pass_arguments)
  DISPATCH_SCENARIO(raise_sigkill)
  DISPATCH_SCENARIO(raise_sigsegv)
  DISPATCH_SCENARIO(raise_sigterm)
  DISPATCH_SCENARIO(exit_immediately)
  DISPATCH_SCENARIO(fork_child)
  return 2;
}
