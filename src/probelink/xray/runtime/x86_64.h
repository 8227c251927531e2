// x86-64 support. An entry, exit or tail-call sled has 11 bytes:
//
//   kind               unpatched       patched
//   entry, tail call   jmp +9; nops    call trampoline; test $sled_info, %eax; nop
//   exit               ret; nops       call trampoline; test $sled_info, %eax; ret
//
// The `test` instruction only embeds sled_info. It clobbers the flags, which are not live across a call or a return.

enum { ELF_MACHINE = 62 };
enum { RETURN_ADDRESS_ON_STACK = true, HAS_UNMARKED_TAIL_CALLS = false, HAS_FRAMELESS_CALLERS = false };
enum {
  SYS_read = 0,
  SYS_write = 1,
  SYS_close = 3,
  SYS_mmap = 9,
  SYS_mprotect = 10,
  SYS_munmap = 11,
  SYS_rt_sigprocmask = 14,
  SYS_madvise = 28,
  SYS_nanosleep = 35,
  SYS_getpid = 39,
  SYS_fcntl = 72,
  SYS_sigaltstack = 131,
  SYS_gettid = 186,
  SYS_tkill = 200,
  SYS_clock_gettime = 228,
  SYS_exit_group = 231,
  SYS_openat = 257,
  SYS_readlinkat = 267,
  SYS_preadv = 295,
  SYS_pwritev = 296,
  SYS_prlimit64 = 302,
  SYS_membarrier = 324,
};

INLINE long invoke_syscall(long number, long arg0, long arg1, long arg2, long arg3, long arg4, long arg5) {
  register long r10 __asm__("r10") = arg3, r8 __asm__("r8") = arg4, r9 __asm__("r9") = arg5;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(arg0), "S"(arg1), "d"(arg2), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}

// Compare and swap `*field` atomically with respect to the calling thread's signal handlers. That needs no `lock`
// prefix, so it takes only a few cycles.
INLINE bool compare_and_swap_local(u64 *field, u64 expected, u64 desired) {
  bool swapped;
  __asm__ volatile("cmpxchgq %3, %1" : "=@ccz"(swapped), "+m"(*field), "+a"(expected) : "r"(desired) : "memory");
  return swapped;
}

struct cpuid_result {
  u32 eax, ebx, ecx, edx;
};

static struct cpuid_result query_cpuid(u32 leaf) {
  struct cpuid_result result;
  __asm__("cpuid" : "=a"(result.eax), "=b"(result.ebx), "=c"(result.ecx), "=d"(result.edx) : "a"(leaf), "c"(0));
  return result;
}

static bool has_cycle_counter(void) {
  const u32 extended_base_leaf = 0x80000000, power_management_leaf = 0x80000007, invariant_tsc_bit = 1 << 8;
  return query_cpuid(extended_base_leaf).eax >= power_management_leaf &&
         query_cpuid(power_management_leaf).edx & invariant_tsc_bit;
}

INLINE u64 read_cycle_counter(void) { return __builtin_ia32_rdtsc(); }

// Return nonzero if XSAVE is available.
static u32 detect_vector_features(void) {
  const u32 feature_leaf = 1, osxsave_bit = 1 << 27;
  return query_cpuid(feature_leaf).ecx & osxsave_bit;
}

enum { CALL = 0xe8, TEST_EAX = 0xa9, NOP = 0x90, RET = 0xc3, JMP_SHORT = 0xeb, PREFIX_DATA16 = 0x66, PREFIX_CS = 0x2e };
enum { TWO_BYTE_ESCAPE = 0x0f, MULTI_BYTE_NOP = 0x1f, MODRM_REGISTER_DIRECT = 0xc0 };
enum { SLED_SIZE = 11, CALL_SIZE = 5 };
enum { CUSTOM_JUMP_DISPLACEMENT = 15, CUSTOM_CALL_OFFSET = 10, TYPED_JUMP_DISPLACEMENT = 20, TYPED_CALL_OFFSET = 14 };
typedef u16 sled_head_t;
typedef u32 __attribute__((aligned(1), may_alias)) unaligned_u32;

struct saved_registers {
  uptr arguments[3], other_registers[6];
  const u8 *sled_return_address; // the trampoline's return address, which is inside the sled
  uptr return_address;           // the instrumented function's return address
};

INLINE struct sled_event decode_sled_event(const struct saved_registers *registers) {
  u32 sled_info = *(const unaligned_u32 *)(registers->sled_return_address + 1);
  return (struct sled_event){sled_info >> FUNCTION_ID_BITS, sled_info & FUNCTION_ID_MASK,
                             (uptr)&registers->return_address, registers->return_address, registers->arguments[0]};
}

#define HAS_EVENT_SLEDS

// An event trampoline also pushes the flags. An event sled pushes each argument register that it overwrites.
struct saved_event_registers {
  uptr arguments[3], other_registers[6], flags;
  const u8 *sled_return_address;
  uptr spilled_arguments[];
};

// Write the `argument_count` arguments of a custom or typed event to `arguments`. The sled copies them to the argument
// registers sequentially, so one move can clobber the source of a later move. An argument whose source register was
// spilled is therefore read from the stack.
static void decode_event_arguments(const struct saved_event_registers *registers, u32 argument_count, uptr *arguments) {
  enum { PUSH = 0x50, REX_W = 0x48, MOV = 0x89, MOV_SIZE = 3, BYTES_PER_ARGUMENT = 4, RDI = 7, RSI = 6, RDX = 2 };
  const u8 register_codes[] = {RDI, RSI, RDX};
  const u8 *code = registers->sled_return_address - CALL_SIZE - argument_count * BYTES_PER_ARGUMENT;
  u32 moved_indices[3], move_count = 0;
  // The sled starts with one instruction per argument: a push if the argument must be moved, or else a nop.
  for (u32 index = 0; index < argument_count; index++) {
    arguments[index] = registers->arguments[index];
    bool is_push = *code == (PUSH | register_codes[index]);
    if (is_push)
      moved_indices[move_count++] = index;
    code += is_push ? BYTES_PER_ARGUMENT - MOV_SIZE : BYTES_PER_ARGUMENT;
  }
  for (u32 move_index = 0; move_index < move_count; move_index++, code += MOV_SIZE)
    for (u32 push_index = 0; push_index < move_count; push_index++)
      if (code[0] == REX_W && code[1] == MOV &&
          code[2] == (MODRM_REGISTER_DIRECT | register_codes[moved_indices[push_index]] << 3 |
                      register_codes[moved_indices[move_index]]))
        arguments[moved_indices[move_index]] = registers->spilled_arguments[move_count - 1 - push_index];
}

// Return whether the range from `code` to `end` contains only nops. Their encoding depends on the processor that the
// compiler tunes for: optional prefixes, followed by either 90 or 0f 1f with a ModRM operand.
static bool is_nop_sequence(const u8 *code, const u8 *end) {
  while (code < end) {
    if (*code == NOP || *code == PREFIX_DATA16 || *code == PREFIX_CS) {
      code++;
    } else if (code + 3 <= end && code[0] == TWO_BYTE_ESCAPE && code[1] == MULTI_BYTE_NOP) {
      u32 modrm_mode = code[2] >> 6, has_sib = (code[2] & 7) == 4;
      code += 3 + has_sib + (modrm_mode == 1 ? 1 : modrm_mode == 2 ? 4 : 0);
    } else {
      return false;
    }
  }
  return code == end;
}

static bool is_unpatched_sled(const u8 *sled, enum sled_kind kind) {
  if (kind == EXIT)
    return sled[0] == RET && is_nop_sequence(sled + 1, sled + SLED_SIZE);
  return sled[0] == JMP_SHORT && sled[1] == SLED_SIZE - 2 && is_nop_sequence(sled + 2, sled + SLED_SIZE);
}

// Fill `patch` for `sled`. Return false if the trampoline is out of range or an event sled has no call instruction.
static bool encode_patch(const u8 *sled, enum sled_kind kind, u32 sled_info, struct sled_patch *patch) {
  if (kind >= CUSTOM_EVENT) { // the compiler emits the call, preceded by a jump over it
    patch->words[0] = PREFIX_DATA16 | NOP << 8;
    patch->size = sizeof(sled_head_t);
    patch->disabled_head = JMP_SHORT | (kind == CUSTOM_EVENT ? CUSTOM_JUMP_DISPLACEMENT : TYPED_JUMP_DISPLACEMENT) << 8;
    return sled[kind == CUSTOM_EVENT ? CUSTOM_CALL_OFFSET : TYPED_CALL_OFFSET] == CALL;
  }
  long displacement = (uptr)probelink_trampoline - (uptr)(sled + CALL_SIZE);
  patch->bytes[0] = CALL;
  *(unaligned_u32 *)(patch->bytes + 1) = displacement;
  patch->bytes[CALL_SIZE] = TEST_EAX;
  *(unaligned_u32 *)(patch->bytes + CALL_SIZE + 1) = sled_info;
  patch->bytes[SLED_SIZE - 1] = kind == EXIT ? RET : NOP;
  patch->size = SLED_SIZE;
  patch->disabled_head = kind == EXIT ? RET | PREFIX_CS << 8 : JMP_SHORT | (SLED_SIZE - 2) << 8;
  return displacement == (i32)displacement;
}

// On x86-64, the instruction cache is coherent with stores.
static void flush_instruction_cache(uptr, uptr) {}
