// Initializes the runtime when an instrumented binary is loaded, and unregisters the binary when it is unloaded.

static bool is_separator(char c) { return c == ' ' || c == ':' || c == ',' || c == '\t' || c == '\n' || c == '\r'; }

// Copy the last value of an option in XRAY_OPTIONS, without its quotes, to `value`, a buffer of PATH_MAX bytes.
// `prefix` has the form "name=". Return false if the option is absent.
static bool read_option(const char *prefix, char *value) {
  bool is_present = false;
  for (const char *cursor = get_environment_value("XRAY_OPTIONS=") ?: ""; *cursor; cursor += *cursor != 0) {
    const char *match = strip_prefix(cursor, prefix);
    while (*cursor && *cursor != '=' && !is_separator(*cursor))
      cursor++;
    if (*cursor != '=')
      continue;
    char quote = cursor[1] == '"' || cursor[1] == '\'' ? *++cursor : 0;
    const char *value_start = ++cursor;
    while (*cursor && (quote ? *cursor != quote : !is_separator(*cursor)))
      cursor++;
    if (match) {
      value[0] = 0;
      append_bytes(value, value_start, cursor - value_start);
      is_present = true;
    }
  }
  return is_present;
}

// Set process.log_path for a run without `probelink xray record`, to <xray_logfile_base><program>.<pid>-<timestamp>.
// The timestamp makes the name unique in containers, where process IDs repeat.
static void build_default_log_path(void) {
  char program_path[PATH_MAX];
  program_path[0] = 0;
  find_object_path(program_path);
  const char *basename = program_path;
  for (const char *cursor = program_path; *cursor; cursor++)
    basename = *cursor == '/' ? cursor + 1 : basename;
  if (!read_option("xray_logfile_base=", process.log_path))
    append_string(process.log_path, "xray-log.");
  append_string(process.log_path, basename);
  append_string(process.log_path, ".");
  append_decimal(process.log_path, SYSCALL(getpid));
  append_string(process.log_path, "-");
  append_decimal(process.log_path, get_time_ns(CLOCK_REALTIME) >> 10);
}

// Read the configuration from the environment, and open the log if recording is requested.
static void initialize_process(void) {
  char value[PATH_MAX];
  const char *inherited_log_path = get_environment_value("PROBELINK_XRAY_LOG=");
  process.is_initialized = true;
  process.object_count = 1;
  process.patch_premain = inherited_log_path;
  if (read_option("patch_premain=", value))
    process.patch_premain = strip_prefix(value, "true") || strip_prefix(value, "1") || strip_prefix(value, "yes");
  if (inherited_log_path) {
    append_string(process.log_path, inherited_log_path);
    append_string(process.selection_directory, get_environment_value("PROBELINK_XRAY_SELECTION=") ?: "");
  } else if (read_option("xray_mode=", value) && *value) {
    if (!strip_prefix(value, "xray-basic") && !strip_prefix(value, "xray-fdr"))
      return print_warning("not recording: unknown xray_mode ", value);
    build_default_log_path();
  }
  if (*process.log_path && !open_log(!inherited_log_path))
    print_warning("cannot record to ", process.log_path);
}

// Assign this_object the lowest free object ID. If all MAX_OBJECTS IDs are in use, the object is still recorded, but
// the functions of xray_interface.h cannot refer to it.
static void assign_object_id(void) {
  u32 object_id = !is_main_executable();
  while (object_id && object_id < MAX_OBJECTS && process.objects[object_id])
    object_id++;
  this_object.id = min(object_id, MAX_OBJECTS - 1);
  if (object_id == MAX_OBJECTS)
    return;
  store_release(process.objects[object_id], &this_object);
  process.object_count = max(process.object_count, object_id + 1);
}

// Register this_object with the process and the log, and patch its sleds if patch_premain is set.
static void initialize_object(void) {
  probelink_vector_features = detect_vector_features();
  this_object.sleds = __start_xray_instr_map;
  this_object.sleds_end = __stop_xray_instr_map;
  this_object.patch_functions = patch_functions;
  if (!process.is_initialized)
    initialize_process();
  assign_object_id();
  install_thread_hooks();
  if (process.log)
    release_log_fd(acquire_log_fd()); // caches the descriptor before the program can call chroot or setuid
  if (!(process.log || process.patch_premain) || !build_function_index(&this_object) || !this_object.function_count)
    return;
  if (process.log)
    register_binary(process.log);
  u32 failure_count = process.patch_premain
                          ? patch_selected_functions(this_object.exclusion_table, 1, this_object.function_count, true)
                          : 0;
  if (failure_count && process.log)
    fetch_add(process.log->refused_sleds, failure_count);
}

// Priority 1 runs this before the binary's other constructors, whose priorities start at 101.
__attribute__((constructor(1))) static void register_object(void) {
  acquire_lock(&process.lock);
  if (!this_object.patch_functions)
    initialize_object();
  release_lock(&process.lock);
}

// This runs at dlclose and at exit. The sleds stay patched, so that other threads and later destructors are recorded.
__attribute__((destructor(1))) static void unregister_object(void) {
  if (!this_object.id || load_acquire(process.lock) == SYSCALL(gettid))
    return;
  acquire_lock(&process.lock);
  compare_and_swap(process.objects[this_object.id], &this_object, NULL);
  remove_thread_hooks();
  release_lock(&process.lock);
}
