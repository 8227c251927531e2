// Partial inlining copies the early return of `f` into `main`, and outlines the rest.
volatile int sink;
__attribute__((noinline)) int read_value(int x) { return sink + x % 5; }
#define READ_FOUR_VALUES(x) \
  sink = read_value(x), sink = read_value(x + 1) * 3, sink = read_value(x * 5), sink = read_value(x - 9)

void f(int x) {
  if (x % 4) return;
  for (int i = 0; i < x % 5; i++)
    READ_FOUR_VALUES(i), READ_FOUR_VALUES(x), READ_FOUR_VALUES(i * x), READ_FOUR_VALUES(i + x);
  READ_FOUR_VALUES(x);
}

int main(void) {
  for (int i = 0; i < 2000; i++) f(i + sink % 2);
}
