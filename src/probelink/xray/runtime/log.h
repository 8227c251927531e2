// The log file format. docs/xray-log.md specifies it, and formats/xray_log/__init__.py defines it for readers.

#define LOG_MAGIC "PLNKXRAY"
enum { LOG_VERSION = 1, BLOCK_SIZE = 4096, BINARIES_OFFSET = 256, CHUNKS_OFFSET = 256 << 10 };
enum { RING_CHUNK_SIZE = 32 << 10, CHUNK_MAGIC = 0x4b4e4843, MAX_BUILD_ID_SIZE = 32 };
enum { LOG_CLOCK_NONE, LOG_CLOCK_COUNTER, LOG_CLOCK_MONOTONIC };

enum { SHORT_ENTER = 1, SHORT_FUNCTION_SHIFT = 1, SHORT_FUNCTION_MASK = 0x7fff };
enum { SHORT_STAMP_SHIFT = 16, SHORT_STAMP_MASK = 0xffff, OPERAND_SHIFT = 4, STAMP_MASK = 0xfffffff };
enum { TAG_EXIT = 2, TAG_UNWIND = 4, TAG_LEAVING = 6, TAG_ENTER = 8, TAG_ENTER_ARGUMENT = 10, TAG_CUSTOM = 12 };
enum { TAG_TYPED = 14, CLOCK_WORD = 0x10, CLOCK_RECORD_WORD_COUNT = 3, END_OF_CHUNK_WORD = 0x20 };

struct log_header {
  char magic[8];
  u32 version, clock;
  u64 ticks_per_second, start_ticks, start_time, allocated, lost_events;
  u32 error, ring_chunks, binaries_size, function_count, refused_sleds, lock;
  u64 extent, start_monotonic;
  u32 machine;
};

struct binary_entry {
  u32 size, first_function, function_count, sled_count;
  u16 machine, build_id_size;
  u32 path_size;
  u8 build_id[MAX_BUILD_ID_SIZE];
  char path[];
};

struct chunk {
  u32 magic, size;
  u64 sequence, stream, ticks;
  u32 serial, pid, tid, depth, listed, owner;
  u32 initial_stack[]; // `listed` function numbers, outermost call first
};
