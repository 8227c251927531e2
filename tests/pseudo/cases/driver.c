#include <stdlib.h>
long run_case(long x, long (*callback)(long));
static long square(long x) { return x & 1 ? x * x : x / 2; }

int main(int argc, char **argv) {
  long total = 0;
  for (long i = atol(argv[1]); i; i--) total += run_case(i, square);
  return total == 0;
}
