// 32-bit ARM support. An unpatched sled is `b +28` and six nops. The patched form is:
//
//   nop; push {r0, lr}; add lr, pc, #8; ldr pc, [pc, #-4]; .word trampoline; .word sled_info; pop {r0, lr}
//
// The compiler emits an exit sled before every instruction that can leave the function, including conditional returns
// and tail calls. decode_sled_event() decodes that instruction to determine the kind of event.

enum { ELF_MACHINE = 40 };
enum { RETURN_ADDRESS_ON_STACK = false, HAS_UNMARKED_TAIL_CALLS = false, HAS_FRAMELESS_CALLERS = true };
enum {
  SYS_read = 3, SYS_write = 4, SYS_close = 6, SYS_getpid = 20, SYS_munmap = 91, SYS_mprotect = 125,
  SYS_nanosleep = 162, SYS_rt_sigprocmask = 175, SYS_sigaltstack = 186, SYS_mmap = 192, SYS_madvise = 220,
  SYS_fcntl = 221, SYS_gettid = 224, SYS_tkill = 238, SYS_exit_group = 248, SYS_openat = 322, SYS_preadv = 361,
  SYS_pwritev = 362, SYS_prlimit64 = 369, SYS_membarrier = 389, SYS_clock_gettime = 403,
  SYS_readlinkat = 332, SYS_cacheflush = 0xf0002,
};

INLINE long invoke_syscall(long number, long arg0, long arg1, long arg2, long arg3, long arg4, long arg5) {
  register long r7 __asm__("r7") = number, r0 __asm__("r0") = arg0, r1 __asm__("r1") = arg1, r2 __asm__("r2") = arg2;
  register long r3 __asm__("r3") = arg3, r4 __asm__("r4") = arg4, r5 __asm__("r5") = arg5;
  __asm__ volatile("svc #0" : "+r"(r0) : "r"(r7), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
  return r0;
}

// Some cores lack the generic timer, and some kernels deny user-mode access to it.
static bool has_cycle_counter(void) { return false; }

INLINE u64 read_cycle_counter(void) { return 0; }

static u32 detect_vector_features(void) { return getauxval(AT_HWCAP); }

enum : u32 {
  NOP = 0xe320f000, MOV_R0_R0 = 0xe1a00000, BRANCH_OVER_SLED = 0xea000005, PUSH_R0_LR = 0xe92d4001,
  POP_R0_LR = 0xe8bd4001, ADD_LR_PC_8 = 0xe28fe008, LDR_PC_NEXT_WORD = 0xe51ff004,
  // The following encodings exclude the condition field.
  OPERATION_MASK = 0x0fffffff, BX_LR = 0x012fff1e, MOV_PC_LR = 0x01a0f00e, POP_SINGLE_PC = 0x049df004,
  POP_MULTIPLE_PC = 0x08bd8000, POP_MULTIPLE_PC_MASK = 0x0fff8000,
};
enum { SLED_WORD_COUNT = 7, CONDITION_SHIFT = 28 };
enum { SLED_INFO_INDEX = 5, RETURN_INDEX = 6 }; // word indices in a patched sled
typedef u32 sled_head_t;

struct saved_registers {
  uptr flags, r1, r2, r3, r4, r12;
  const u32 *sled_return_address; // the trampoline's return address, which is inside the sled
  uptr r0, lr;                    // pushed by the sled
};

// Return whether the condition code `condition` is true for the APSR value `flags`.
INLINE bool evaluate_condition(u32 condition, u32 flags) {
  bool n = flags >> 31 & 1, z = flags >> 30 & 1, c = flags >> 29 & 1, v = flags >> 28 & 1;
  // One bit for each even condition code: EQ, CS, MI, VS, HI, GE, GT and AL. An odd code negates the preceding one.
  u32 even_results = z | c << 1 | n << 2 | v << 3 | (c && !z) << 4 | (n == v) << 5 | (!z && n == v) << 6 | 1 << 7;
  return (even_results >> (condition >> 1) & 1) != (condition & 1);
}

INLINE struct sled_event decode_sled_event(const struct saved_registers *registers) {
  const u32 *sled = registers->sled_return_address - RETURN_INDEX;
  struct sled_event event = {sled[SLED_INFO_INDEX] >> FUNCTION_ID_BITS, sled[SLED_INFO_INDEX] & FUNCTION_ID_MASK,
                             (uptr)(registers + 1), registers->lr, registers->r0};
  if (event.kind != EXIT && event.kind != TAIL)
    return event;
  u32 operation = sled[SLED_WORD_COUNT] & OPERATION_MASK;
  if (!evaluate_condition(sled[SLED_WORD_COUNT] >> CONDITION_SHIFT, registers->flags))
    event.kind = NO_EVENT;
  else if (operation == POP_SINGLE_PC || (operation & POP_MULTIPLE_PC_MASK) == POP_MULTIPLE_PC)
    event.stack_pointer += sizeof(uptr); // the frame is not popped yet, so sp equals the callees' entry stack pointer
  else if (operation != BX_LR && operation != MOV_PC_LR)
    event.kind = TAIL;
  return event;
}

static bool is_unpatched_sled(const u8 *sled, enum sled_kind) {
  const u32 *words = (const u32 *)sled;
  return words[0] == BRANCH_OVER_SLED && (words[1] == NOP || words[1] == MOV_R0_R0) &&
         is_filled_with(words + 1, SLED_WORD_COUNT - 1, words[1]);
}

// Fill `patch`. Return false for a custom or typed event sled, which the compiler does not emit for this target.
static bool encode_patch(const u8 *, enum sled_kind kind, u32 sled_info, struct sled_patch *patch) {
  patch->words[0] = NOP;
  patch->words[1] = PUSH_R0_LR;
  patch->words[2] = ADD_LR_PC_8;
  patch->words[3] = LDR_PC_NEXT_WORD;
  patch->words[4] = (uptr)probelink_trampoline;
  patch->words[SLED_INFO_INDEX] = sled_info;
  patch->words[RETURN_INDEX] = POP_R0_LR;
  patch->size = SLED_WORD_COUNT * sizeof(u32);
  patch->disabled_head = BRANCH_OVER_SLED;
  return kind < CUSTOM_EVENT;
}

static void flush_instruction_cache(uptr start_address, uptr end_address) {
  invoke_syscall(SYS_cacheflush, start_address, end_address, 0, 0, 0, 0);
}
