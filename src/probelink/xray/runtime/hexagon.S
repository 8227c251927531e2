#include "assembly.h"

#define SAVE_AREA_SIZE 112 // sizeof(struct saved_registers), excluding the registers that the sled pushes

// Expand `operation` for each caller-saved control register, with the register's offset in `struct saved_registers`.
.macro for_each_control_register operation
  \operation p3:0, 72
  \operation usr, 76
  \operation sa0, 80
  \operation lc0, 84
  \operation sa1, 88
  \operation lc1, 92
  \operation m0, 96
  \operation m1, 100
  \operation cs0, 104
  \operation cs1, 108
.endm

.macro save_control_register register, offset
  r0 = \register
  memw(r29 + #\offset) = r0
.endm

.macro restore_control_register register, offset
  r0 = memw(r29 + #\offset)
  \register = r0
.endm

begin_function probelink_trampoline
  r29 = add(r29, #-SAVE_AREA_SIZE)
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
  memw(r29 + #4 * \n) = r\n
  .endr
  memw(r29 + #64) = r28
  memw(r29 + #68) = r31
  for_each_control_register save_control_register
  r0 = r29
  call probelink_handle_sled
  for_each_control_register restore_control_register
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
  r\n = memw(r29 + #4 * \n)
  .endr
  r28 = memw(r29 + #64)
  r31 = memw(r29 + #68)
  r31 = add(r31, #4)
  r29 = add(r29, #SAVE_AREA_SIZE)
  jumpr r31
end_function probelink_trampoline

#define VECTOR_SIZE 128

// Hexagon stores floating-point values in general-purpose registers, so only the HVX registers need to be saved. Each
// vector predicate register is converted to a vector in order to store it.
begin_function probelink_call_preserving_registers
#ifdef __HVX__
  allocframe(#0)
  r29 = add(r29, #-36 * VECTOR_SIZE)
  r29 = and(r29, #-VECTOR_SIZE)
  r5 = r29
  r6 = #-1
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
  vmem(r5++#1) = v\n
  .endr
  .irp n, 0,1,2,3
  v0 = vand(q\n, r6)
  vmem(r5++#1) = v0
  .endr
  callr r3
  r5 = add(r29, #32 * VECTOR_SIZE)
  r6 = #-1
  .irp n, 0,1,2,3
  v0 = vmem(r5++#1)
  q\n = vand(v0, r6)
  .endr
  r5 = r29
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
  v\n = vmem(r5++#1)
  .endr
  dealloc_return
#else
  jumpr r3
#endif
end_function probelink_call_preserving_registers

#ifdef FREESTANDING
begin_function _start
  r0 = r29
  r29 = and(r29, #-8)
  call probelink_start_main
end_function _start
#endif
