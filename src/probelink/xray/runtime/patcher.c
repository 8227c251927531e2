// Enables and disables this binary's sleds. Other threads may be executing the sleds concurrently.

// The ELF structures that are needed to locate the executable segments and the build ID.
struct elf_header {
  u8 identification[16];
  u16 type, machine;
  u32 version;
  uptr entry_point, program_header_offset, section_header_offset;
  u32 flags;
  u16 header_size, program_header_size, program_header_count;
};

struct program_header {
#ifdef __LP64__
  u32 type, flags;
  uptr file_offset, virtual_address, physical_address, file_size, memory_size, alignment;
#else
  u32 type, file_offset, virtual_address, physical_address, file_size, memory_size, flags, alignment;
#endif
};
enum { PT_LOAD = 1, PT_NOTE = 4, PF_X = 1, PF_W = 2, PF_R = 4 };

HIDDEN extern const struct elf_header __ehdr_start;
HIDDEN WEAK extern const struct sled __start_xray_instr_map[], __stop_xray_instr_map[];

static const struct program_header *get_program_headers(void) {
  return (const struct program_header *)((uptr)&__ehdr_start + __ehdr_start.program_header_offset);
}

static bool is_main_executable(void) { return getauxval(AT_PHDR) == (uptr)get_program_headers(); }

// Return the run-time address of `segment`.
static uptr get_segment_address(const struct program_header *segment) {
  const struct program_header *first_load = get_program_headers();
  while (first_load->type != PT_LOAD)
    first_load++;
  return (uptr)&__ehdr_start - (first_load->virtual_address - first_load->file_offset) + segment->virtual_address;
}

// Return the absolute address that `field`, an address field of `sled`, encodes.
static uptr decode_sled_field(const struct sled *sled, const uptr *field) {
  return *field + (sled->version < 2 ? 0 : (uptr)field);
}

INLINE uptr get_sled_address(const struct sled *sled) { return decode_sled_field(sled, &sled->address); }
INLINE uptr get_function_address(const struct sled *sled) { return decode_sled_field(sled, &sled->function_address); }

static bool is_first_sled_of_function(const struct object *object, const struct sled *sled) {
  return sled == object->sleds || get_function_address(sled) != get_function_address(sled - 1);
}

// Assign function IDs as llvm-xray does, and set object->first_sled_indices and object->function_count. Return false if
// the allocation fails. The index is built lazily, so a program that is not traced never reads xray_instr_map.
static bool build_function_index(struct object *object) {
  if (load_acquire(object->first_sled_indices))
    return true;
  uptr sled_count = object->sleds_end - object->sleds, table_size = (sled_count + 2) * sizeof(u32);
  u32 *first_sled_indices = allocate_pages(table_size), function_id = 0;
  if (!first_sled_indices)
    return false;
  for (u32 sled_index = 0; sled_index < sled_count; sled_index++)
    if (is_first_sled_of_function(object, object->sleds + sled_index))
      first_sled_indices[++function_id] = sled_index;
  first_sled_indices[function_id + 1] = sled_count;
  object->function_count = min(function_id, FUNCTION_ID_MASK);
  if (!compare_and_swap(object->first_sled_indices, NULL, first_sled_indices))
    SYSCALL(munmap, first_sled_indices, table_size);
  return true;
}

enum patch_phase { WRITE_BODY, ENABLE_HEAD, DISABLE_HEAD };

// Apply `phase` to the sled at `code`. Return false, without modifying the sled, if it contains neither the compiler's
// instructions nor the runtime's patch.
static bool rewrite_sled(u8 *code, enum sled_kind kind, u32 function_id, enum patch_phase phase) {
  struct sled_patch patch;
  if ((uptr)code % sizeof(sled_head_t) || kind > TYPED_EVENT ||
      !encode_patch(code, kind, kind << FUNCTION_ID_BITS | function_id, &patch))
    return false;
  sled_head_t *head = (sled_head_t *)code, enabled_head = patch.words[0], disabled_head = patch.disabled_head;
  u32 body_size = patch.size - sizeof *head;
  if ((*head == enabled_head || *head == disabled_head) &&
      are_bytes_equal(head + 1, patch.bytes + sizeof *head, body_size)) {
    if (phase != WRITE_BODY)
      store_release(*head, phase == ENABLE_HEAD ? enabled_head : disabled_head);
    return true;
  }
  if (!body_size || !is_unpatched_sled(code, kind))
    return false;
  if (phase == WRITE_BODY) {
    store_release(*head, disabled_head);
    copy_bytes(head + 1, patch.bytes + sizeof *head, body_size);
  }
  return true;
}

// The sleds of functions `first_id` to `last_id` (inclusive) that are in [start_address, end_address).
struct sled_batch {
  u32 first_id, last_id;
  uptr start_address, end_address;
  const u8 *exclusion_table;
};

// Apply `phase` to the sleds of `batch`. Return the number of sleds that are valid or excluded.
static u32 rewrite_batch(const struct sled_batch *batch, enum patch_phase phase) {
  u32 success_count = 0;
  for (u32 function_id = batch->first_id; function_id <= batch->last_id; function_id++) {
    for (u32 sled_index = this_object.first_sled_indices[function_id];
         sled_index < this_object.first_sled_indices[function_id + 1]; sled_index++) {
      const struct sled *sled = this_object.sleds + sled_index;
      uptr address = get_sled_address(sled);
      if (address >= batch->start_address && address < batch->end_address)
        success_count += (batch->exclusion_table && batch->exclusion_table[function_id]) ||
                         rewrite_sled((u8 *)address, sled->kind, function_id, phase);
    }
  }
  flush_instruction_cache(batch->start_address, batch->end_address);
  return success_count;
}

// Shrink the address range of `batch` to the pages that contain its sleds. Return false if it has no sleds.
static bool shrink_batch_range(struct sled_batch *batch) {
  uptr min_address = batch->end_address, max_address = 0, page_size = getauxval(AT_PAGESZ);
  for (u32 sled_index = this_object.first_sled_indices[batch->first_id];
       sled_index < this_object.first_sled_indices[batch->last_id + 1]; sled_index++) {
    uptr address = get_sled_address(&this_object.sleds[sled_index]);
    if (address >= batch->start_address && address < batch->end_address) {
      min_address = min(min_address, address);
      max_address = max(max_address, address + sizeof((struct sled_patch *)0)->bytes);
    }
  }
  batch->start_address = min_address & -page_size;
  batch->end_address = min(max_address, batch->end_address);
  return max_address;
}

// Serialize instruction fetch on all cores, so that no core executes a sled's new head with its old body.
static void synchronize_cores(void) {
  if (SYSCALL(membarrier, MEMBARRIER_SYNC_CORE) && !SYSCALL(membarrier, MEMBARRIER_REGISTER_SYNC_CORE))
    SYSCALL(membarrier, MEMBARRIER_SYNC_CORE);
}

// Enable or disable the sleds of `batch` that are in `segment`. Return the number that are valid or excluded.
static u32 patch_segment(const struct program_header *segment, struct sled_batch *batch, bool enable) {
  batch->start_address = get_segment_address(segment);
  batch->end_address = batch->start_address + segment->memory_size;
  if (!shrink_batch_range(batch) || SYSCALL(mprotect, batch->start_address, batch->end_address - batch->start_address,
                                            PROT_READ | PROT_WRITE | PROT_EXEC))
    return 0;
  if (enable) {
    rewrite_batch(batch, WRITE_BODY);
    synchronize_cores();
  }
  u32 success_count = rewrite_batch(batch, enable ? ENABLE_HEAD : DISABLE_HEAD);
  long protection = PROT_EXEC | (segment->flags & PF_R ? PROT_READ : 0) | (segment->flags & PF_W ? PROT_WRITE : 0);
  SYSCALL(mprotect, batch->start_address, batch->end_address - batch->start_address, protection);
  return success_count;
}

// Enable or disable the sleds of functions `first_id` to `last_id`, except those in `exclusion_table`, which can be
// NULL. Return the number of sleds that could not be patched. The caller must hold process.lock.
static u32 patch_selected_functions(const u8 *exclusion_table, u32 first_id, u32 last_id, bool enable) {
  struct sled_batch batch = {first_id, last_id, 0, 0, exclusion_table};
  u32 failure_count = this_object.first_sled_indices[last_id + 1] - this_object.first_sled_indices[first_id];
  for (const struct program_header *segment = get_program_headers();
       segment < get_program_headers() + __ehdr_start.program_header_count; segment++)
    if (segment->type == PT_LOAD && segment->flags & PF_X)
      failure_count -= patch_segment(segment, &batch, enable);
  return failure_count;
}

// Enable or disable the sleds of functions `first_id` to `last_id`. Return whether every sled was patched.
static bool patch_functions(u32 first_id, u32 last_id, bool enable) {
  return !patch_selected_functions(NULL, first_id, last_id, enable);
}
