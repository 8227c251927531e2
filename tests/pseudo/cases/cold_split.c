// Hot/cold splitting outlines the cold branch of `f`, which contains an inlined call.
volatile int sink;
__attribute__((cold, noinline)) void log_error(int x) { sink = x; }
__attribute__((noinline)) int read_value(int x) { return sink + x % 5; }
static inline int inlined_helper(int x) { return x & 1 ? read_value(x) : x / 2; }

int f(int x) {
  if (x % 16 == 7) {
    log_error(inlined_helper(read_value(x)));
    log_error(read_value(x + 1));
    log_error(read_value(x) * 3);
    log_error(inlined_helper(x * x));
    for (int i = 0; i < x % 9; i++) log_error(read_value(i));
    return 3;
  }
  return read_value(x);
}

int (*volatile not_inlined)(int) = f;

int main(void) {
  for (int i = 0; i < 3000; i++) sink += not_inlined(i) & 1;
}
