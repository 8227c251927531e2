// Computes a checksum with the sleds unpatched, patched and unpatched again. The XRay handler clobbers every
// caller-saved register.
#include "common.h"
#include <xray/xray_interface.h>

typedef int int_vector __attribute__((vector_size(16)));
struct large_struct { long words[9]; };

static unsigned char __attribute__((aligned(256))) clobber_values[96 * 256];
static int entry_counts[64], exit_counts[64];
static volatile int volatile_one = 1;

void load_registers(const void *source);

UNTRACED static void count_event(int32_t function_id, enum XRayEntryType kind) {
  (kind == ENTRY ? entry_counts : exit_counts)[function_id]++;
  load_registers(clobber_values);
}

NOINLINE long sum_integers(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
  return a + 3 * b + 5 * c + 7 * d + 11 * e + 13 * f + 17 * g + 19 * h + 23 * i;
}
NOINLINE float sum_floats(float a, float b, float c, float d, float e, float f, float g, float h) {
  return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
}
NOINLINE int_vector multiply_vectors(int_vector left, int_vector right) { return left * right + left; }
NOINLINE long long multiply_64_bit(long long value) { return value * 0x100000003; }
NOINLINE struct large_struct return_struct(long value) { return (struct large_struct){{value, [8] = value + 8}}; }
NOINLINE int tail_call_fib(int value) { return fib(value + 1); }
NOINLINE int return_early(int *destination, int value) {
  if (!destination)
    return value;
  *destination = multiply_64_bit(value);
  return *destination + 1;
}
NOINLINE int sum_variadic(int argument_count, ...) {
  __builtin_va_list arguments;
  __builtin_va_start(arguments, argument_count);
  int sum = 0;
  while (argument_count--)
    sum = sum * 3 + (int)__builtin_va_arg(arguments, double);
  __builtin_va_end(arguments);
  return sum;
}
#ifdef __x86_64__
NOINLINE long double triple_long_double(long double value) { return value * 3; }
#else
#define triple_long_double(value) (3 * (value))
#endif

UNTRACED static unsigned long compute_checksum(void) {
  int n = volatile_one, destination;
  unsigned long sum = tail_call_fib(13 + n);
  sum = sum * 31 + sum_integers(n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7, n + 8);
  sum = sum * 31 + (int)sum_floats(n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7);
  int_vector product = multiply_vectors((int_vector){n, 2, 3, 4}, (int_vector){5, 6, 7, n});
  sum = sum * 31 + product[0] + product[3] + (multiply_64_bit(n) >> 32) +
        return_struct(n).words[8] + (int)triple_long_double(n);
  sum = sum * 31 + return_early(n ? &destination : 0, n) + return_early(n ? 0 : &destination, n);
  return (sum * 31 + sum_variadic(3, 1.5, 2.5, 3.5)) & 0xffffffff;
}

UNTRACED static void print_call_counts(const char *name, void *function) {
  for (int function_id = 1; function_id <= __xray_max_function_id(); function_id++)
    if (__xray_function_address(function_id) == (uintptr_t)function)
      print_value(name, entry_counts[function_id]), print_value(name, exit_counts[function_id]);
}

UNTRACED int main(void) {
  for (int offset = 0; offset < sizeof clobber_values; offset++)
    clobber_values[offset] = offset * 37 + 11;
  __xray_set_handler(count_event);
  print_value("result ", compute_checksum());
  CHECK(__xray_patch() == SUCCESS);
  print_value("result ", compute_checksum());
  CHECK(__xray_unpatch() == SUCCESS);
  print_value("result ", compute_checksum());
  print_call_counts("fib ", fib);
  print_call_counts("return_early ", return_early);
  print_call_counts("multiply_64_bit ", multiply_64_bit);
  return 0;
}
