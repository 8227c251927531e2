// The entry points that the trampolines call, and the implementation of clang's <xray/xray_interface.h>.

// XRayPatchingStatus in xray_interface.h.
enum patching_status { NOT_INITIALIZED, SUCCESS, ONGOING, FAILED };

EXPORT i32 __xray_pack_id(i32 function_id, i32 object_id) {
  return (u32)object_id << FUNCTION_ID_BITS | (function_id & FUNCTION_ID_MASK);
}

EXPORT i32 __xray_unpack_function_id(i32 packed_id) { return packed_id & FUNCTION_ID_MASK; }
EXPORT i32 __xray_unpack_object_id(i32 packed_id) { return (u32)packed_id >> FUNCTION_ID_BITS; }

// Call `handler` with `argument` extended to 64 bits. call_preserving_registers() passes only pointer-sized arguments.
static void call_argument_handler(i32 packed_id, uptr argument, void (*handler)(i32, enum sled_kind, u64)) {
  handler(packed_id, ENTRY_WITH_ARGUMENT, argument);
}

NOINLINE void call_user_handler(const struct saved_registers *registers) {
  struct sled_event event = decode_sled_event(registers);
  i32 packed_id = this_object.id << FUNCTION_ID_BITS | event.function_id;
  void *handler = load_acquire(process.handler), *argument_handler = load_acquire(process.argument_handler);
  if (event.kind == ENTRY_WITH_ARGUMENT && argument_handler)
    call_preserving_registers(call_argument_handler, packed_id, event.argument, argument_handler);
  else if (event.kind != NO_EVENT && handler)
    call_preserving_registers(handler, packed_id, event.kind == ENTRY_WITH_ARGUMENT ? ENTRY : event.kind, 0);
}

HIDDEN void probelink_handle_sled(const struct saved_registers *registers) {
  if (unlikely((uptr)process.handler | (uptr)process.argument_handler))
    call_user_handler(registers);
  struct sled_event event = decode_sled_event(registers);
  if (unlikely(!this_object.is_recorded || event.kind == NO_EVENT))
    return;
  if (!unlikely(this_object.exclusion_table && this_object.exclusion_table[event.function_id]))
    record_sled_event(event);
}

#ifdef HAS_EVENT_SLEDS
HIDDEN void probelink_handle_custom_event(const struct saved_event_registers *registers) {
  enum { PAYLOAD, SIZE, ARGUMENT_COUNT };
  uptr arguments[ARGUMENT_COUNT];
  decode_event_arguments(registers, ARGUMENT_COUNT, arguments);
  void *handler = load_acquire(process.custom_event_handler);
  if (this_object.is_recorded)
    record_payload(NULL, (void *)arguments[PAYLOAD], arguments[SIZE]);
  if (handler)
    call_preserving_registers(handler, arguments[PAYLOAD], arguments[SIZE], 0);
}

HIDDEN void probelink_handle_typed_event(const struct saved_event_registers *registers) {
  enum { TYPE, PAYLOAD, SIZE, ARGUMENT_COUNT };
  uptr arguments[ARGUMENT_COUNT];
  decode_event_arguments(registers, ARGUMENT_COUNT, arguments);
  void *handler = load_acquire(process.typed_event_handler);
  if (this_object.is_recorded)
    record_payload(&(u64){arguments[TYPE]}, (void *)arguments[PAYLOAD], arguments[SIZE]);
  if (handler)
    call_preserving_registers(handler, arguments[TYPE], arguments[PAYLOAD], arguments[SIZE]);
}
#endif

EXPORT void __xray_init(void) { register_object(); }

#define DEFINE_HANDLER_SETTERS(name, field)                      \
  EXPORT int __xray_set_##name(typeof(process.field) callback) { \
    store_release(process.field, callback);                      \
    return 1;                                                    \
  }                                                              \
  EXPORT int __xray_remove_##name(void) { return __xray_set_##name(NULL); }

DEFINE_HANDLER_SETTERS(handler, handler)
DEFINE_HANDLER_SETTERS(handler_arg1, argument_handler)
DEFINE_HANDLER_SETTERS(customevent_handler, custom_event_handler)
DEFINE_HANDLER_SETTERS(typedevent_handler, typed_event_handler)

// Return the event type ID for `name`, which is compared by address. IDs start at 1. Return 0 if the table is full.
EXPORT u16 __xray_register_event_type(const char *name) {
  for (u32 index = 0; index < MAX_EVENT_TYPES; index++)
    if (compare_and_swap(process.event_types[index], NULL, name) || process.event_types[index] == name)
      return index + 1;
  return 0;
}

// Return the object `object_id` with its function index built, or NULL if the ID is unused or the allocation fails.
static struct object *find_object(u32 object_id) {
  struct object *object = object_id < MAX_OBJECTS ? load_acquire(process.objects[object_id]) : NULL;
  return object && build_function_index(object) ? object : NULL;
}

// As an object ID or a function ID, this value selects all objects or all functions.
enum { ALL_IDS = -1 };

static enum patching_status patch_object(u32 object_id, i32 function_id, bool enable) {
  struct object *object = find_object(object_id);
  if (!object || (function_id != ALL_IDS && (u32)function_id - 1 >= object->function_count))
    return FAILED;
  if (!object->function_count)
    return NOT_INITIALIZED;
  bool patch_all = function_id == ALL_IDS;
  return object->patch_functions(patch_all ? 1 : function_id, patch_all ? object->function_count : function_id, enable)
             ? SUCCESS
             : FAILED;
}

static enum patching_status patch_all_objects(bool enable) {
  enum patching_status status = NOT_INITIALIZED;
  for (u32 object_id = 0; object_id < process.object_count; object_id++) {
    enum patching_status object_status =
        process.objects[object_id] ? patch_object(object_id, ALL_IDS, enable) : NOT_INITIALIZED;
    status = max(status, object_status);
  }
  return status;
}

// Enable or disable the selected sleds under process.lock. Return ONGOING if the lock is already held.
static enum patching_status patch_sleds(i32 object_id, i32 function_id, bool enable) {
  if (!process.is_initialized)
    return NOT_INITIALIZED;
  if (!try_acquire_lock(&process.lock))
    return ONGOING;
  enum patching_status status =
      object_id == ALL_IDS ? patch_all_objects(enable) : patch_object(object_id, function_id, enable);
  release_lock(&process.lock);
  return status;
}

// Replace a negative `id` with an out-of-range positive one, so that it is not interpreted as ALL_IDS.
static i32 sanitize_id(i32 id) { return id < 0 ? __INT32_MAX__ : id; }

#define DEFINE_PATCH_FUNCTIONS(operation, enable)                                                         \
  EXPORT enum patching_status __xray_##operation(void) { return patch_sleds(ALL_IDS, ALL_IDS, enable); }  \
  EXPORT enum patching_status __xray_##operation##_object(i32 object_id) {                                \
    return patch_sleds(sanitize_id(object_id), ALL_IDS, enable);                                          \
  }                                                                                                       \
  EXPORT enum patching_status __xray_##operation##_function_in_object(i32 function_id, i32 object_id) {   \
    return patch_sleds(sanitize_id(object_id), sanitize_id(function_id), enable);                         \
  }                                                                                                       \
  EXPORT enum patching_status __xray_##operation##_function(i32 packed_id) {                              \
    return patch_sleds(__xray_unpack_object_id(packed_id), __xray_unpack_function_id(packed_id), enable); \
  }

DEFINE_PATCH_FUNCTIONS(patch, true)
DEFINE_PATCH_FUNCTIONS(unpatch, false)

EXPORT uptr __xray_function_address_in_object(i32 function_id, i32 object_id) {
  struct object *object = find_object(object_id);
  if (!object || (u32)function_id - 1 >= object->function_count)
    return 0;
  return get_function_address(object->sleds + object->first_sled_indices[function_id]);
}

EXPORT uptr __xray_function_address(i32 packed_id) {
  return __xray_function_address_in_object(__xray_unpack_function_id(packed_id), __xray_unpack_object_id(packed_id));
}

EXPORT uptr __xray_max_function_id_in_object(i32 object_id) {
  struct object *object = find_object(object_id);
  return object ? object->function_count : 0;
}

EXPORT uptr __xray_max_function_id(void) { return __xray_max_function_id_in_object(0); }
EXPORT uptr __xray_num_objects(void) { return process.object_count; }
