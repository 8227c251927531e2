// Adds this binary to the log's binary table, and requests its exclusion table from `probelink xray record`.

struct elf_note {
  u32 name_size, descriptor_size, type;
  u8 name[];
};
enum { NT_GNU_BUILD_ID = 3 };

// Copy this binary's GNU build ID, if it has one, to `entry`.
static void read_build_id(struct binary_entry *entry) {
  for (const struct program_header *segment = get_program_headers();
       segment < get_program_headers() + __ehdr_start.program_header_count; segment++) {
    uptr address = get_segment_address(segment), end_address = address + segment->memory_size;
    uptr alignment_mask = segment->alignment == 8 ? 7 : 3;
    while (segment->type == PT_NOTE && address + sizeof(struct elf_note) <= end_address) {
      const struct elf_note *note = (const struct elf_note *)address;
      uptr descriptor = ((uptr)note->name + note->name_size + alignment_mask) & ~alignment_mask;
      if (note->type == NT_GNU_BUILD_ID && note->name_size == sizeof "GNU" &&
          are_bytes_equal(note->name, "GNU", sizeof "GNU")) {
        entry->build_id_size = min(note->descriptor_size, MAX_BUILD_ID_SIZE);
        copy_bytes(entry->build_id, (const u8 *)descriptor, entry->build_id_size);
      }
      address = (descriptor + note->descriptor_size + alignment_mask) & ~alignment_mask;
    }
  }
}

// Parse the lowercase hexadecimal number at `text` into `*value`, and return the address of the next character.
static const char *parse_hex(const char *text, uptr *value) {
  for (*value = 0; (*text >= '0' && *text <= '9') || (*text >= 'a' && *text <= 'f'); text++)
    *value = *value << 4 | (*text <= '9' ? *text - '0' : *text - 'a' + 10);
  return text;
}

// Return the path field of `line`, a line of /proc/self/maps, or NULL if its address range does not contain `address`.
static const char *match_maps_line(const char *line, uptr address) {
  uptr start, end;
  line = parse_hex(parse_hex(line, &start) + 1, &end);
  while (*line && *line != '/')
    line++;
  return address >= start && address < end ? line : NULL;
}

// Write this binary's absolute path to `path`, a buffer of PATH_MAX bytes that must contain an empty string. The path
// comes from /proc/self/maps, so it does not depend on the name that was passed to exec or dlopen.
static void find_object_path(char *path) {
  char buffer[512], line[PATH_MAX];
  long fd = open_file("/proc/self/maps", O_RDONLY), read_size, line_length = 0;
  while (fd >= 0 && !*path && (read_size = SYSCALL(read, fd, buffer, sizeof buffer)) > 0) {
    for (long index = 0; index < read_size && !*path; index++) {
      if (buffer[index] != '\n') {
        line[line_length] = buffer[index];
        line_length += line_length < PATH_MAX - 1;
        continue;
      }
      line[line_length] = 0;
      line_length = 0;
      append_string(path, match_maps_line(line, (uptr)&__ehdr_start) ?: "");
    }
  }
  SYSCALL(close, fd);
  // Under qemu-user, /proc/self/maps can omit the paths.
  if (!*path && is_main_executable() &&
      (read_size = SYSCALL(readlinkat, AT_FDCWD, "/proc/self/exe", path, PATH_MAX - 1)) > 0)
    path[read_size] = 0;
}

// Return the entry of the binary table that equals `new_entry`. If there is none, append `new_entry` and return it, or
// return NULL if the table is full. The caller must hold log->lock.
static const struct binary_entry *intern_binary(struct log_header *log, struct binary_entry *new_entry) {
  u8 *table = (u8 *)log + BINARIES_OFFSET;
  for (u32 offset = 0; offset < log->binaries_size; offset += ((struct binary_entry *)(table + offset))->size) {
    struct binary_entry *existing_entry = (struct binary_entry *)(table + offset);
    new_entry->first_function = existing_entry->first_function; // excludes this field from the comparison
    if (are_bytes_equal(existing_entry, new_entry, new_entry->size))
      return existing_entry;
  }
  if (BINARIES_OFFSET + log->binaries_size + new_entry->size > CHUNKS_OFFSET)
    return NULL;
  new_entry->first_function = log->function_count + 1;
  log->function_count += new_entry->function_count;
  copy_bytes(table + log->binaries_size, new_entry, new_entry->size);
  store_release(log->binaries_size, log->binaries_size + new_entry->size);
  return new_entry;
}

// Request the binary's exclusion table from the server in xray/selection.py, and wait for the response file, whose name
// is `first_function` in decimal. Return its descriptor, or a negated error number if the server has exited, in which
// case the request FIFO cannot be opened.
static long request_exclusion_table(u32 first_function) {
  char response_path[PATH_MAX], fifo_path[PATH_MAX];
  response_path[0] = fifo_path[0] = 0;
  append_string(fifo_path, process.selection_directory);
  append_string(fifo_path, "/requests");
  append_string(response_path, process.selection_directory);
  append_string(response_path, "/");
  append_decimal(response_path, first_function);
  for (bool is_request_sent = false;; is_request_sent = true) {
    long response_fd = open_file(response_path, O_RDONLY);
    long fifo_fd = response_fd < 0 ? open_file(fifo_path, O_WRONLY | O_NONBLOCK) : -1;
    if (fifo_fd < 0)
      return response_fd;
    if (!is_request_sent)
      SYSCALL(write, fifo_fd, "?", 1);
    SYSCALL(close, fifo_fd);
    sleep_one_millisecond();
  }
}

// Set this_object.exclusion_table, which has one byte per function ID. Return false on failure.
static bool load_exclusion_table(u32 first_function) {
  long fd = request_exclusion_table(first_function), table_size = this_object.function_count + 1;
  u8 *table = fd < 0 ? NULL : allocate_pages(table_size);
  bool is_complete = table && transfer_bytes(SYS_preadv, fd, table, table_size, 0) == table_size;
  SYSCALL(close, fd);
  this_object.exclusion_table = table;
  return is_complete;
}

// Add this_object to the binary table of `log`, and enable the recording of its events.
static void register_binary(struct log_header *log) {
  struct binary_entry *entry = allocate_pages(sizeof *entry + PATH_MAX);
  if (!entry)
    return count_lost_event(ENOMEM);
  find_object_path(entry->path);
  read_build_id(entry);
  entry->path_size = get_string_length(entry->path);
  entry->size = align_up(sizeof *entry + entry->path_size, sizeof(u64));
  entry->machine = ELF_MACHINE;
  entry->function_count = this_object.function_count;
  entry->sled_count = this_object.sleds_end - this_object.sleds;

  acquire_lock(&log->lock);
  const struct binary_entry *interned_entry = intern_binary(log, entry);
  release_lock(&log->lock);
  if (interned_entry && (!*process.selection_directory || load_exclusion_table(interned_entry->first_function))) {
    this_object.function_number_base = interned_entry->first_function - 1;
    this_object.is_recorded = true;
  } else {
    print_warning(interned_entry ? "cannot read the exclusion table, so not recording "
                                 : "the log's binary table is full, so not recording ",
                  entry->path);
  }
  SYSCALL(munmap, entry, sizeof *entry + PATH_MAX);
}
