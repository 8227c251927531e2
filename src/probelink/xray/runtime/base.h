// Definitions shared by the portable code and the target headers. The runtime includes no system headers, because a
// freestanding target has none.
//
// Each target header defines:
//   ELF_MACHINE                  the target's e_machine
//   SYS_*, invoke_syscall()      the system call numbers and calling convention
//   RETURN_ADDRESS_ON_STACK      true if the return address stays at the entry stack pointer until the call returns
//   HAS_UNMARKED_TAIL_CALLS      true if the compiler can emit a tail call without a sled
//   HAS_FRAMELESS_CALLERS        true if a noreturn function can make calls without allocating a stack frame
//   has_cycle_counter(), read_cycle_counter()
//                                access to the cycle counter, if user code can read it
//   struct saved_registers, decode_sled_event()
//                                the registers that the trampoline saves, and the event that they describe
//   HAS_EVENT_SLEDS, struct saved_event_registers, decode_event_arguments()
//                                the equivalent for custom and typed events, if the compiler emits sleds for them
//   sled_head_t, encode_patch(), is_unpatched_sled()
//                                the instruction encodings of a sled
//   flush_instruction_cache(), detect_vector_features()
//
// Each target's assembly file defines the trampolines, probelink_call_preserving_registers() and, for a freestanding
// build, _start.

typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef __INT32_TYPE__ i32;
typedef __UINTPTR_TYPE__ uptr;

#define NULL ((void *)0)
#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#define WEAK __attribute__((weak))
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define COLD static __attribute__((noinline, cold))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define align_up(value, alignment) (((value) + (alignment) - 1) / (alignment) * (alignment))

#define load_acquire(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define store_release(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELEASE)
#define fetch_add(field, value) __atomic_fetch_add(&(field), value, __ATOMIC_RELAXED)
#define compare_and_swap(field, expected, desired) __sync_bool_compare_and_swap(&(field), expected, desired)
#define signal_fence() __atomic_signal_fence(__ATOMIC_SEQ_CST)

// The sled kinds of xray_instr_map, which equal the values of XRayEntryType in xray_interface.h. NO_EVENT is internal:
// it denotes the exit sled of a conditional return that is not taken.
enum sled_kind { ENTRY, EXIT, TAIL, ENTRY_WITH_ARGUMENT, CUSTOM_EVENT, TYPED_EVENT, NO_EVENT };

// A patched sled embeds a 32-bit `sled_info` value: kind << FUNCTION_ID_BITS | function_id.
enum { FUNCTION_ID_BITS = 24, FUNCTION_ID_MASK = (1 << FUNCTION_ID_BITS) - 1 };

// One execution of an entry, exit or tail-call sled.
struct sled_event {
  enum sled_kind kind;
  u32 function_id;
  // For an entry, the stack pointer on entry. For an exit, a value that is greater than the entry stack pointer of
  // every callee and at most the function's entry stack pointer.
  uptr stack_pointer;
  uptr return_address; // valid for an entry
  uptr argument;       // valid for an entry
};

// The machine code of a patched sled. Storing its first sled_head_t, the head, enables the sled, and storing
// `disabled_head` there disables it. The remaining bytes, the body, are written once while they are unreachable. They
// are never restored, because another thread may be executing them.
struct sled_patch {
  union {
    u8 bytes[32];
    u32 words[8];
  };
  u32 size;
  u32 disabled_head;
};

HIDDEN void probelink_trampoline(void);

// Call function(arg0, arg1, arg2), saving and restoring the floating-point, vector and predicate registers.
HIDDEN uptr probelink_call_preserving_registers(uptr arg0, uptr arg1, uptr arg2, const void *function);
#define call_preserving_registers(function, arg0, arg1, arg2) \
  probelink_call_preserving_registers((uptr)(arg0), (uptr)(arg1), (uptr)(arg2), function)

// The result of detect_vector_features(). It selects the registers that call_preserving_registers() saves.
HIDDEN u32 probelink_vector_features;

// libc or freestanding.c defines getauxval() and `environ`.
enum { AT_PHDR = 3, AT_PAGESZ = 6, AT_HWCAP = 16, AT_SECURE = 23 };
unsigned long getauxval(unsigned long type);
extern char **environ;

INLINE bool is_filled_with(const u32 *words, u32 word_count, u32 value) {
  while (word_count && words[word_count - 1] == value)
    word_count--;
  return !word_count;
}

#ifndef __x86_64__
// Compare and swap `*field` atomically with respect to the calling thread's signal handlers. These targets have no
// instruction for that which is cheaper than a full atomic compare-and-swap.
INLINE bool compare_and_swap_local(u64 *field, u64 expected, u64 desired) {
  signal_fence();
  bool swapped = __atomic_compare_exchange_n(field, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  signal_fence();
  return swapped;
}
#endif
