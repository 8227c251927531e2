// Support for a program without libc: the startup code, and the library functions that compiler-generated code calls.
// The library functions are weak, so the program can override them.

int main(int argc, char **argv, char **envp);

typedef void (*array_function)(void);
HIDDEN extern const array_function __init_array_start[], __init_array_end[], __fini_array_start[], __fini_array_end[];

WEAK char **environ;
static const uptr *auxiliary_vector;

WEAK unsigned long getauxval(unsigned long type) {
  for (const uptr *entry = auxiliary_vector; entry && entry[0]; entry += 2)
    if (entry[0] == type)
      return entry[1];
  return 0;
}

// Run the constructors, main() and the destructors, and then exit. `initial_stack` points to argc, which is followed by
// three null-terminated arrays: argv, envp and the auxiliary vector.
HIDDEN void probelink_start_main(uptr *initial_stack) {
  char **argv = (char **)(initial_stack + 1), **envp_end = environ = argv + initial_stack[0] + 1;
  while (*envp_end)
    envp_end++;
  auxiliary_vector = (const uptr *)(envp_end + 1);
  for (const array_function *constructor = __init_array_start; constructor < __init_array_end; constructor++)
    (*constructor)();
  int exit_status = main(initial_stack[0], argv, environ);
  for (const array_function *destructor = __fini_array_end; destructor > __fini_array_start;)
    (*--destructor)();
  SYSCALL(exit_group, exit_status);
}

WEAK void *memmove(void *destination, const void *source, uptr size) {
  if (destination < source)
    copy_bytes(destination, source, size);
  else
    while (size--)
      ((u8 *)destination)[size] = ((const u8 *)source)[size];
  return destination;
}

WEAK void *memcpy(void *destination, const void *source, uptr size) {
  copy_bytes(destination, source, size);
  return destination;
}

WEAK void *memset(void *destination, int value, uptr size) {
  while (size--)
    ((u8 *)destination)[size] = value;
  return destination;
}

WEAK int memcmp(const void *left, const void *right, uptr size) {
  for (uptr index = 0; index < size; index++)
    if (((const u8 *)left)[index] != ((const u8 *)right)[index])
      return ((const u8 *)left)[index] - ((const u8 *)right)[index];
  return 0;
}

#ifdef __hexagon__
// Hexagon has no integer division instruction, so the compiler calls these functions.
WEAK u64 __hexagon_udivdi3(u64 dividend, u64 divisor) { return divide_u64(dividend, divisor, &(u64){0}); }

WEAK u64 __hexagon_umoddi3(u64 dividend, u64 divisor) {
  return dividend - __hexagon_udivdi3(dividend, divisor) * divisor;
}

WEAK long long __hexagon_divdi3(long long dividend, long long divisor) {
  u64 quotient =
      __hexagon_udivdi3(dividend < 0 ? -(u64)dividend : (u64)dividend, divisor < 0 ? -(u64)divisor : (u64)divisor);
  return (dividend < 0) == (divisor < 0) ? quotient : -quotient;
}

WEAK long long __hexagon_moddi3(long long dividend, long long divisor) {
  return dividend - __hexagon_divdi3(dividend, divisor) * divisor;
}

WEAK u32 __hexagon_udivsi3(u32 dividend, u32 divisor) { return __hexagon_udivdi3(dividend, divisor); }
WEAK u32 __hexagon_umodsi3(u32 dividend, u32 divisor) { return __hexagon_umoddi3(dividend, divisor); }
WEAK i32 __hexagon_divsi3(i32 dividend, i32 divisor) { return __hexagon_divdi3(dividend, divisor); }
WEAK i32 __hexagon_modsi3(i32 dividend, i32 divisor) { return __hexagon_moddi3(dividend, divisor); }

WEAK void __hexagon_memcpy_likely_aligned_min32bytes_mult8bytes(void *destination, const void *source, uptr size) {
  copy_bytes(destination, source, size);
}
#endif
