// Hexagon support. An unpatched sled is a jump over four or six nops. Patching replaces its first five words with:
//
//   { allocframe(#0) }  { immext; call trampoline }  .word sled_info  { deallocframe }
//
// The trampoline returns to the word after sled_info. The exit sled of a conditional return executes before the
// predicate is tested, so decode_sled_event() decodes the packet that follows the sled.

#include "generic_syscalls.h"

enum { ELF_MACHINE = 164 };
enum { RETURN_ADDRESS_ON_STACK = false, HAS_UNMARKED_TAIL_CALLS = true, HAS_FRAMELESS_CALLERS = false };

INLINE long invoke_syscall(long number, long arg0, long arg1, long arg2, long arg3, long arg4, long arg5) {
  register long r6 __asm__("r6") = number, r0 __asm__("r0") = arg0, r1 __asm__("r1") = arg1, r2 __asm__("r2") = arg2;
  register long r3 __asm__("r3") = arg3, r4 __asm__("r4") = arg4, r5 __asm__("r5") = arg5;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r6), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
  return r0;
}

// The cycle counter reads as zero unless the kernel has enabled it.
static bool has_cycle_counter(void) { return false; }

INLINE u64 read_cycle_counter(void) { return 0; }

// HVX support is selected at compile time.
static u32 detect_vector_features(void) { return 0; }

// qemu truncates a file mapping at end-of-file when the target's page size exceeds the host's, as Hexagon's does.
// map_log() therefore extends the log with a sparse region up to the size of each new mapping.
#define MMAP_TRUNCATES_AT_EOF

enum : u32 {
  NOP = 0x7f00c000, SHORT_SLED_JUMP = 0x5800c00a, LONG_SLED_JUMP = 0x5800c00e, ALLOCFRAME = 0xa09dc000,
  IMMEXT = 0x00004000, CALL = 0x5a00c000, DEALLOCFRAME = 0x901ec01e,
  PARSE_MASK = 0xc000, PARSE_END = 0xc000, PARSE_DUPLEX = 0,
  JUMPR = 0x52800000, JUMPR_MASK = 0xffe00000, CONDITIONAL_JUMPR = 0x53400000, CONDITIONAL_JUMPR_MASK = 0xffc00000,
  DEALLOC_RETURN = 0x96000000, DEALLOC_RETURN_MASK = 0xffe00000,
  // These apply to the low sub-instruction of a duplex.
  DUPLEX_RETURN = 0x1f40, DUPLEX_RETURN_MASK = 0x1f40, DUPLEX_NO_DEALLOC = 0x80,
};
enum { PATCH_WORD_COUNT = 5, LONG_SLED_WORD_COUNT = 7, SLED_INFO_INDEX = 3, MAX_PACKET_WORD_COUNT = 4 };
enum { LINK_REGISTER = 31, CACHE_LINE_SIZE = 32 };
typedef u32 sled_head_t;

struct saved_registers {
  uptr r[16], r28;
  const u32 *sled_info; // the trampoline's return address
  uptr predicates, control_registers[9];
  uptr fp, lr; // pushed by the sled
};

static u32 get_sled_word_count(u32 jump) { return jump == LONG_SLED_JUMP ? LONG_SLED_WORD_COUNT : PATCH_WORD_COUNT; }

// The return or tail-call instruction in the packet that follows an exit sled.
struct exit_instruction {
  enum sled_kind kind;
  bool is_conditional, is_negated, deallocates_frame;
  u32 predicate_index;
};

INLINE struct exit_instruction decode_exit_packet(const u32 *packet) {
  for (u32 index = 0; index < MAX_PACKET_WORD_COUNT; index++) {
    u32 instruction = packet[index], predicate_index = instruction >> 8 & 3;
    if ((instruction & PARSE_MASK) == PARSE_DUPLEX) {
      u32 duplex_class = (instruction >> 29) << 1 | (instruction >> 13 & 1);
      bool is_low_group_l2 = duplex_class == 1 || duplex_class == 2 || duplex_class == 5;
      if (is_low_group_l2 && (instruction & DUPLEX_RETURN_MASK) == DUPLEX_RETURN)
        return (struct exit_instruction){EXIT, instruction & 4, instruction & 1, !(instruction & DUPLEX_NO_DEALLOC), 0};
      break;
    }
    enum sled_kind jump_kind = (instruction >> 16 & 31) == LINK_REGISTER ? EXIT : TAIL;
    if ((instruction & DEALLOC_RETURN_MASK) == DEALLOC_RETURN)
      return (struct exit_instruction){EXIT, instruction >> 10 & 15, instruction >> 13 & 1, true, predicate_index};
    if ((instruction & CONDITIONAL_JUMPR_MASK) == CONDITIONAL_JUMPR)
      return (struct exit_instruction){jump_kind, true, instruction >> 21 & 1, false, predicate_index};
    if ((instruction & JUMPR_MASK) == JUMPR)
      return (struct exit_instruction){jump_kind, false, false, false, 0};
    if ((instruction & PARSE_MASK) == PARSE_END)
      break;
  }
  return (struct exit_instruction){TAIL, false, false, false, 0};
}

INLINE struct sled_event decode_sled_event(const struct saved_registers *registers) {
  struct sled_event event = {*registers->sled_info >> FUNCTION_ID_BITS, *registers->sled_info & FUNCTION_ID_MASK,
                             (uptr)(registers + 1), registers->lr, registers->r[0]};
  if (event.kind != EXIT && event.kind != TAIL)
    return event;
  const u32 *packet = registers->sled_info - SLED_INFO_INDEX + PATCH_WORD_COUNT;
  while (*packet == NOP)
    packet++;
  struct exit_instruction instruction = decode_exit_packet(packet);
  bool is_taken = (registers->predicates >> 8 * instruction.predicate_index & 1) != instruction.is_negated;
  event.kind = instruction.is_conditional && !is_taken ? NO_EVENT : instruction.kind;
  if (instruction.deallocates_frame)
    event.stack_pointer = registers->fp + 2 * sizeof(uptr);
  return event;
}

static bool is_unpatched_sled(const u8 *sled, enum sled_kind) {
  const u32 *words = (const u32 *)sled;
  return (words[0] == SHORT_SLED_JUMP || words[0] == LONG_SLED_JUMP) &&
         is_filled_with(words + 1, get_sled_word_count(words[0]) - 1, NOP);
}

// Fill `patch` for `sled`. Return false for a custom or typed event sled, which the compiler does not emit for Hexagon.
static bool encode_patch(const u8 *sled, enum sled_kind kind, u32 sled_info, struct sled_patch *patch) {
  const u32 *words = (const u32 *)sled;
  u32 displacement = (uptr)probelink_trampoline - (uptr)(words + 1);
  patch->words[0] = ALLOCFRAME;
  patch->words[1] = IMMEXT | (displacement >> 20) << 16 | (displacement >> 6 & 0x3fff);
  patch->words[2] = CALL | (displacement & 63) << 1;
  patch->words[SLED_INFO_INDEX] = sled_info;
  patch->words[4] = DEALLOCFRAME;
  patch->size = PATCH_WORD_COUNT * sizeof(u32);
  // An enabled sled no longer contains its jump, so a long sled is then identified by its two trailing nops.
  bool is_long_sled =
      words[0] == ALLOCFRAME ? is_filled_with(words + PATCH_WORD_COUNT, 2, NOP) : words[0] == LONG_SLED_JUMP;
  patch->disabled_head = is_long_sled ? LONG_SLED_JUMP : SHORT_SLED_JUMP;
  return kind < CUSTOM_EVENT;
}

static void flush_instruction_cache(uptr start_address, uptr end_address) {
  for (uptr address = start_address & -CACHE_LINE_SIZE; address < end_address; address += CACHE_LINE_SIZE)
    __asm__ volatile("dccleaninva(%0)" : : "r"(address) : "memory");
  __asm__ volatile("syncht" : : : "memory");
  for (uptr address = start_address & -CACHE_LINE_SIZE; address < end_address; address += CACHE_LINE_SIZE)
    __asm__ volatile("icinva(%0)" : : "r"(address) : "memory");
  __asm__ volatile("isync" : : : "memory");
}
