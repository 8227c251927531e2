// The state that all copies of the runtime in one process share. The numeric suffix of each shared symbol's name is
// the layout version of the shared structures.

// An entry of xray_instr_map. From version 2 on, each address is relative to the address of its field.
struct sled {
  uptr address, function_address;
  u8 kind, always_instrument, version, padding[2 * sizeof(uptr) - 3];
};

// An instrumented executable or shared library.
struct object {
  const struct sled *sleds, *sleds_end;
  u32 *first_sled_indices; // indexed by function ID, with a final sentinel; build_function_index() allocates it
  u32 function_count;
  u32 id;                   // the object ID of xray_interface.h, where 0 is the executable
  u32 function_number_base; // function_number_base + function ID is the function number in the log
  bool is_recorded;
  const u8 *exclusion_table; // indexed by function ID, nonzero if `probelink xray record` excludes it; can be NULL
  // Points into the object's copy of the runtime, so that the patched sleds call that copy's trampoline.
  bool (*patch_functions)(u32 first_id, u32 last_id, bool enable);
};

enum { MAX_OBJECTS = 256, MAX_EVENT_TYPES = 1024, MAPPING_ORDER_COUNT = sizeof(uptr) == 8 ? 43 : 31 };

struct process {
  u32 lock; // must be held to patch sleds, and to add or remove an object
  bool is_initialized, patch_premain, use_cycle_counter;
  struct object *objects[MAX_OBJECTS];
  u32 object_count;

  void (*handler)(i32 packed_id, enum sled_kind kind);
  void (*argument_handler)(i32 packed_id, enum sled_kind kind, u64 argument);
  void (*custom_event_handler)(void *payload, uptr size);
  void (*typed_event_handler)(uptr type, const void *payload, uptr size);
  const char *event_types[MAX_EVENT_TYPES];

  struct log_header *log;                // NULL unless the process is being recorded
  u8 *log_mappings[MAPPING_ORDER_COUNT]; // log_mappings[order] maps the first 2^order bytes of the log
  u8 *ring_mapping;                      // for a ring buffer, the mapping that covers the entire log
  long log_fd;
  char log_path[PATH_MAX], selection_directory[PATH_MAX];

  struct thread *threads;          // with LOOKUP_THREADS_BY_TID, the linked list of all threads
  struct object *thread_key_owner; // otherwise, the object that contains the destructor of `thread_key`
  u32 thread_key;
};

EXPORT struct process process __asm__("__probelink_xray_process_1");

// The object that contains this copy of the runtime.
static struct object this_object;
