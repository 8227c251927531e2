// AArch64 support. An unpatched entry, exit or tail-call sled is `b +32` and seven nops. The patched form is:
//
//   nop; stp x17, x30, [sp, #-16]!; adrp x17, trampoline; add x17, x17, :lo12:trampoline; blr x17
//   ldp x17, x30, [sp], #16; b +8; .word sled_info
//
// The first instruction toggles between `b` and `nop`. The architecture permits that change while other cores are
// executing the instruction.

#include "generic_syscalls.h"

enum { ELF_MACHINE = 183 };
enum { RETURN_ADDRESS_ON_STACK = false, HAS_UNMARKED_TAIL_CALLS = false, HAS_FRAMELESS_CALLERS = false };

INLINE long invoke_syscall(long number, long arg0, long arg1, long arg2, long arg3, long arg4, long arg5) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = arg0, x1 __asm__("x1") = arg1, x2 __asm__("x2") = arg2;
  register long x3 __asm__("x3") = arg3, x4 __asm__("x4") = arg4, x5 __asm__("x5") = arg5;
  __asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
  return x0;
}

static bool has_cycle_counter(void) { return true; }

INLINE u64 read_cycle_counter(void) { return __builtin_arm_rsr64("cntvct_el0"); }

// Return nonzero if SVE is available.
static u32 detect_vector_features(void) {
  const u32 hwcap_sve = 1 << 22;
  return getauxval(AT_HWCAP) & hwcap_sve;
}

enum : u32 {
  NOP = 0xd503201f, BRANCH = 0x14000000, PUSH_X17_X30 = 0xa9bf7bf1, POP_X17_X30 = 0xa8c17bf1, ADRP_X17 = 0x90000011,
  ADD_X17 = 0x91000231, BLR_X17 = 0xd63f0220, RET = 0xd65f0000, RET_MASK = 0xffff0000,
  MOV_REGISTER = 0xaa0003e0, MOV_SOURCE_SHIFT = 16,
};
enum { SLED_WORD_COUNT = 8, CUSTOM_SLED_WORD_COUNT = 6, TYPED_SLED_WORD_COUNT = 9, PAGE_SHIFT = 12 };
enum { ADRP_INDEX = 2, RETURN_INDEX = 5, SLED_INFO_INDEX = 7 }; // word indices in a patched sled
typedef u32 sled_head_t;

struct saved_registers {
  uptr x29;
  const u32 *sled_return_address; // the trampoline's return address, which is inside the sled
  uptr x[19], flags;
  uptr x17, x30; // pushed by the sled
};

INLINE struct sled_event decode_sled_event(const struct saved_registers *registers) {
  const u32 *sled = registers->sled_return_address - RETURN_INDEX;
  enum sled_kind kind = sled[SLED_INFO_INDEX] >> FUNCTION_ID_BITS;
  if (kind == EXIT && (sled[SLED_WORD_COUNT] & RET_MASK) != RET) // some compilers emit an exit sled for a tail call
    kind = TAIL;
  return (struct sled_event){kind, sled[SLED_INFO_INDEX] & FUNCTION_ID_MASK, (uptr)(registers + 1), registers->x30,
                             registers->x[0]};
}

#define HAS_EVENT_SLEDS

struct saved_event_registers {
  uptr x29;
  const u32 *sled_return_address;
  uptr x[19], flags;
  uptr spilled_arguments[]; // the original values of the argument registers, pushed by the sled
};

// Write the `argument_count` arguments of a custom or typed event to `arguments`. The sled copies them to the argument
// registers sequentially, so one move can clobber the source of a later move. An argument whose source register was
// spilled is therefore read from the stack.
static void decode_event_arguments(const struct saved_event_registers *registers, u32 argument_count, uptr *arguments) {
  const u32 *moves = registers->sled_return_address - 1 - argument_count;
  for (u32 index = 0; index < argument_count; index++) {
    u32 source = (moves[index] ^ (MOV_REGISTER | index)) >> MOV_SOURCE_SHIFT;
    bool is_spilled = source < argument_count && moves[index] == (MOV_REGISTER | source << MOV_SOURCE_SHIFT | index);
    arguments[index] = is_spilled ? registers->spilled_arguments[source] : registers->x[index];
  }
}

static bool is_unpatched_sled(const u8 *sled, enum sled_kind) {
  const u32 *words = (const u32 *)sled;
  return words[0] == (BRANCH | SLED_WORD_COUNT) && is_filled_with(words + 1, SLED_WORD_COUNT - 1, NOP);
}

// Fill `patch` for `sled`. Return false if the trampoline is out of ADRP range.
static bool encode_patch(const u8 *sled, enum sled_kind kind, u32 sled_info, struct sled_patch *patch) {
  patch->words[0] = NOP;
  if (kind >= CUSTOM_EVENT) { // the compiler emits the call, preceded by a branch over it
    patch->size = sizeof(sled_head_t);
    patch->disabled_head = BRANCH | (kind == CUSTOM_EVENT ? CUSTOM_SLED_WORD_COUNT : TYPED_SLED_WORD_COUNT);
    return true;
  }
  uptr target_address = (uptr)probelink_trampoline;
  long page_delta = (target_address >> PAGE_SHIFT) - ((uptr)(sled + ADRP_INDEX * sizeof(u32)) >> PAGE_SHIFT);
  patch->words[1] = PUSH_X17_X30;
  patch->words[ADRP_INDEX] = ADRP_X17 | (page_delta & 3) << 29 | (page_delta >> 2 & 0x7ffff) << 5;
  patch->words[3] = ADD_X17 | (target_address & ((1 << PAGE_SHIFT) - 1)) << 10;
  patch->words[4] = BLR_X17;
  patch->words[RETURN_INDEX] = POP_X17_X30;
  patch->words[6] = BRANCH | 2;
  patch->words[SLED_INFO_INDEX] = sled_info;
  patch->size = SLED_WORD_COUNT * sizeof(u32);
  patch->disabled_head = BRANCH | SLED_WORD_COUNT;
  return page_delta >= -(1 << 20) && page_delta < 1 << 20;
}

static void flush_instruction_cache(uptr start_address, uptr end_address) {
  u64 cache_type = __builtin_arm_rsr64("ctr_el0");
  uptr dcache_line_size = 4 << (cache_type >> 16 & 15), icache_line_size = 4 << (cache_type & 15);
  for (uptr address = start_address & -dcache_line_size; address < end_address; address += dcache_line_size)
    __asm__ volatile("dc cvau, %0" : : "r"(address) : "memory");
  __asm__ volatile("dsb ish" : : : "memory");
  for (uptr address = start_address & -icache_line_size; address < end_address; address += icache_line_size)
    __asm__ volatile("ic ivau, %0" : : "r"(address) : "memory");
  __asm__ volatile("dsb ish; isb" : : : "memory");
}
