// Creates threads without libc. Each thread makes a fixed number of calls, and then keeps calling fib() while the main
// thread unpatches and patches the sleds.
#include "common.h"
#include <xray/xray_interface.h>

enum { THREAD_COUNT = 2, STACK_SIZE = 1 << 16 };
// CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM
enum { CLONE_FLAGS = 0x50f00 };
static long long stacks[THREAD_COUNT][STACK_SIZE / 8];
static volatile int volatile_one = 1, ready_thread_count, has_event, has_wrong_result;

NOINLINE void compute_once(void) { has_wrong_result |= fib(15 * volatile_one) != 610; }
UNTRACED static void handle_event(int32_t function_id, enum XRayEntryType kind) { has_event = 1; }

UNTRACED static void run_worker(void) {
  compute_once();
  __sync_fetch_and_add(&ready_thread_count, 1);
  for (;;)
    has_wrong_result |= fib(5 * volatile_one) != 5;
}

UNTRACED NOINLINE static void start_thread(void *stack) {
  __asm__ volatile("r0 = %0; r1 = %1; r6 = #220; trap0(#1); p0 = cmp.eq(r0, #0); if (p0) jumpr %2"
                   :
                   : "r"(CLONE_FLAGS), "r"(stack), "r"(run_worker)
                   : "r0", "r1", "r6", "p0", "memory");
}

UNTRACED int main(void) {
  for (int index = 0; index < THREAD_COUNT; index++)
    start_thread(stacks[index] + STACK_SIZE / 8);
  while (ready_thread_count < THREAD_COUNT)
    continue;
  __xray_set_handler(handle_event);
  for (int iteration = 0; iteration < 20; iteration++) {
    CHECK(__xray_unpatch() == SUCCESS && __xray_patch() == SUCCESS);
    for (has_event = 0; !has_event;)
      continue;
  }
  return has_wrong_result;
}
