// Prints the slot index of each register that a patched sled modifies. machine_state.py generates load_registers() and
// run_sled().
#include "common.h"
#include <xray/xray_interface.h>

enum { SLOT_SIZE = 256, SLOT_COUNT = 96 };
typedef unsigned char __attribute__((aligned(SLOT_SIZE))) register_buffer[SLOT_COUNT * SLOT_SIZE];
static register_buffer source, clobber_values, unpatched_copy, patched_copy, clobbered_copy;
static int event_count;

void load_registers(const void *source);
void run_sled(const void *source, void *copy);

UNTRACED static void clobber_registers(int32_t function_id, enum XRayEntryType kind) {
  event_count++;
  load_registers(clobber_values);
}

UNTRACED static void print_changed_slots(const unsigned char *copy) {
  for (int offset = 0; offset < SLOT_COUNT * SLOT_SIZE; offset++)
    if (copy[offset] != unpatched_copy[offset])
      print_value("changed ", offset / SLOT_SIZE), offset |= SLOT_SIZE - 1;
}

UNTRACED int main(void) {
  for (unsigned offset = 0, seed = 1; offset < SLOT_COUNT * SLOT_SIZE; offset++)
    clobber_values[offset] = ~(source[offset] = (seed = seed * 1103515245 + 12345) >> 16);
  __xray_unpatch();
  run_sled(source, unpatched_copy);
  CHECK(__xray_patch() == SUCCESS);
  run_sled(source, patched_copy); // the thread's first recorded event takes the runtime's longest code path
  print_changed_slots(patched_copy);
  __xray_set_handler(clobber_registers);
  run_sled(source, clobbered_copy);
  print_changed_slots(clobbered_copy);
  CHECK(event_count == 1);
  return 0;
}
