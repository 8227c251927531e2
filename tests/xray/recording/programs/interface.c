// Exercises the functions of clang's xray_interface.h.
#include "common.h"
#include <xray/xray_interface.h>

static volatile int sink;
static int event_count, last_function_id, last_kind, custom_checksum, typed_checksum;
static uint64_t last_argument;

NOINLINE void increment_sink(void) { sink++; }
NOINLINE void decrement_sink(void) { sink--; }
[[clang::xray_always_instrument, clang::xray_log_args(1)]] NOINLINE void log_argument(long value) { sink = value; }
[[clang::xray_always_instrument]] NOINLINE int emit_events(const char *text, int size) {
  __xray_customevent(text, size);
  __xray_typedevent(77, text + 1, size - 1); // on x86-64, the sled clobbers the pointer before it copies it
  return size + 1;
}

[[clang::xray_always_instrument]] NOINLINE void emit_with_swapped_registers(size_t size, const char *text) {
  __xray_customevent(text, size); // the sled must swap the two argument registers
}

UNTRACED static void handle_event(int32_t function_id, enum XRayEntryType kind) {
  event_count++, last_function_id = function_id, last_kind = kind;
}

UNTRACED static void handle_argument(int32_t function_id, enum XRayEntryType kind, uint64_t argument) {
  last_argument = argument + kind;
}

UNTRACED static void handle_custom_event(void *payload, size_t size) { custom_checksum = size + *(char *)payload; }

UNTRACED static void handle_typed_event(size_t type, const void *payload, size_t size) {
  typed_checksum = type + size + *(char *)payload;
}

UNTRACED static int find_function_id(void *function) {
  int function_id = __xray_max_function_id();
  while (function_id && __xray_function_address(function_id) != (uintptr_t)function)
    function_id--;
  return function_id;
}

UNTRACED int main(void) {
  __xray_init();
  CHECK(__xray_unpatch() == SUCCESS);
  CHECK(__xray_num_objects() == 1 && __xray_max_function_id() == 5 && __xray_max_function_id_in_object(0) == 5);
  CHECK(!__xray_function_address(0) && !__xray_function_address(6) && !__xray_function_address_in_object(1, 1));
  CHECK(__xray_patch_function(0) == FAILED && __xray_patch_function(6) == FAILED && __xray_patch_object(1) == FAILED);
  CHECK(__xray_unpack_function_id(__xray_pack_id(3, 2)) == 3 && __xray_unpack_object_id(__xray_pack_id(3, 2)) == 2);
  print_value("packed ", __xray_pack_id(3, 2)), print_value("id ", find_function_id(decrement_sink));

  CHECK(__xray_set_handler(handle_event) && __xray_patch_function(find_function_id(decrement_sink)) == SUCCESS);
  increment_sink(), decrement_sink(), sink = -1;
  CHECK(event_count == 2 && last_function_id == find_function_id(decrement_sink) && last_kind == EXIT);
  CHECK(__xray_unpatch_function_in_object(find_function_id(decrement_sink), 0) == SUCCESS);
  decrement_sink(), sink = -1;
  CHECK(event_count == 2 && __xray_patch_object(0) == SUCCESS);

  CHECK(__xray_set_handler_arg1(handle_argument));
  log_argument(40 + sink);
  CHECK(last_argument == 39 + LOG_ARGS_ENTRY && event_count == 3 && __xray_remove_handler_arg1());
  log_argument(sink + 1);
  CHECK(last_argument == 39 + LOG_ARGS_ENTRY && event_count == 5 && __xray_remove_handler());
  increment_sink();
  CHECK(event_count == 5);

  CHECK(__xray_set_customevent_handler(handle_custom_event) && __xray_set_typedevent_handler(handle_typed_event));
  CHECK(emit_events("hello", 5) == 6);
#ifdef __LP64__ // the compiler emits event sleds only for the 64-bit targets
  CHECK(custom_checksum == 5 + 'h' && typed_checksum == 77 + 4 + 'e');
  emit_with_swapped_registers(sink + 2 - sink, "ab");
  CHECK(custom_checksum == 2 + 'a');
  CHECK(__xray_remove_customevent_handler() && __xray_remove_typedevent_handler());
  static char large_payload[300000] = {[299999] = 'z'};
  emit_events("!", 1), emit_events(large_payload, sizeof large_payload);
  CHECK(custom_checksum == 2 + 'a');
#endif
  const char *type_name = "one";
  CHECK(__xray_register_event_type(type_name) == __xray_register_event_type(type_name));
  CHECK(__xray_register_event_type("two") != __xray_register_event_type(type_name));
  return 0;
}
