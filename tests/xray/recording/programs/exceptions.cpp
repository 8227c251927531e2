// Throws exceptions through instrumented frames, and has a global object with a constructor and a destructor.
#include "common.h"

static volatile int sink;

namespace app {
NOINLINE void run_cleanup() { sink++; }
NOINLINE void store_value(int value) { sink = value; }

struct Guard {
  __attribute__((always_inline)) ~Guard() { run_cleanup(); }
};

NOINLINE void throw_value(int value) {
  if (value)
    throw value;
}

NOINLINE void call_with_guard(int value) {
  Guard guard;
  throw_value(value);
}

NOINLINE void run_iteration(int value) { call_with_guard(value), PREVENT_TAIL_CALL(); }

struct GlobalObject {
  NOINLINE GlobalObject() { sink = 1; }
  NOINLINE ~GlobalObject() { sink = 0; }
} global_object;
} // namespace app

int main(int argc, char **) {
  for (int iteration = 0; iteration < 3; iteration++) {
    try {
      app::run_iteration(argc);
    } catch (int value) {
      app::store_value(value);
    }
  }
}
