// The program from which version1.xray.xz was recorded. README.md has the commands.
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRACED __attribute__((noinline))
static volatile long sink;

TRACED void leaf(void) { sink = 1; }

TRACED void call_leaf(int call_count) {
  for (int index = 0; index < call_count; index++) leaf();
}

TRACED void recurse(int depth) {
  if (depth) recurse(depth - 1);
}

[[clang::xray_always_instrument, clang::xray_log_args(1)]] TRACED void log_events(long argument) {
  __xray_customevent("custom", 6);
  __xray_typedevent(7, "typed", 5);
  sink = argument;
}

TRACED void *run_thread(void *unused) {
  call_leaf(5);
  return unused;
}

TRACED void run_child(void) { call_leaf(2); }

// The child's stream starts inside `main` and `fork_child`, which its first chunk lists as open calls.
TRACED void fork_child(void) {
  if (!fork()) {
    run_child();
    _exit(0);
  }
  wait(NULL);
}

int main(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, run_thread, NULL);
  call_leaf(3);
  recurse(3);
  pthread_join(thread, NULL);
  log_events(42);
  fork_child();
  return 0;
}
