// Exercises recursion, a tail call, a switch and a callback. It is built as a shared library or into an executable.
__attribute__((noinline)) long sum_digits(long x) { while (x > 9) x = x / 10 + x % 10; return x; }
__attribute__((noinline)) long hash_value(long x) { return sum_digits(x * 3 + 1); }
static long recurse_odd(long n, long (*callback)(long));
__attribute__((noinline)) static long recurse_even(long n, long (*callback)(long)) {
  return n ? recurse_odd(n - 1, callback) * 3 % 101 : callback(n);
}
__attribute__((noinline)) static long recurse_odd(long n, long (*callback)(long)) {
  return n ? recurse_even(n - 1, callback) + hash_value(n) : 1;
}

long run_case(long x, long (*callback)(long)) {
  switch (x % 6) {
    case 0: return hash_value(x) + 1;
    case 1: return recurse_even(x % 9, callback) * 2;
    case 2: return callback(x) - 4;
    case 3: return x * x % 17;
    case 4: return recurse_odd(x % 7, hash_value) + 5;
    default: return sum_digits(x) ^ 9;
  }
}
