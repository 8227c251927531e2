#include "assembly.h"

.arch_extension sve

#define SAVE_AREA_SIZE 176 // sizeof(struct saved_registers), excluding the registers that the sled pushes

// Store or load x0 to x17. `operation` is stp or ldp.
.macro transfer_general_registers operation
  \operation x0, x1, [sp, #16]
  \operation x2, x3, [sp, #32]
  \operation x4, x5, [sp, #48]
  \operation x6, x7, [sp, #64]
  \operation x8, x9, [sp, #80]
  \operation x10, x11, [sp, #96]
  \operation x12, x13, [sp, #112]
  \operation x14, x15, [sp, #128]
  \operation x16, x17, [sp, #144]
.endm

// Define the trampoline `name`, which saves the caller-saved registers and calls `target` with a pointer to them.
.macro define_trampoline name, target
begin_function \name
  hint #34 // bti c
  stp x29, x30, [sp, #-SAVE_AREA_SIZE]!
  .cfi_def_cfa_offset SAVE_AREA_SIZE
  .cfi_rel_offset x29, 0
  .cfi_rel_offset x30, 8
  mov x29, sp
  transfer_general_registers stp
  mrs x9, nzcv
  stp x18, x9, [sp, #160]
  mov x0, sp
  bl \target
  ldp x18, x9, [sp, #160]
  msr nzcv, x9
  transfer_general_registers ldp
  ldp x29, x30, [sp], #SAVE_AREA_SIZE
  ret
end_function \name
.endm

define_trampoline probelink_trampoline, probelink_handle_sled
define_trampoline __xray_CustomEvent, probelink_handle_custom_event
define_trampoline __xray_TypedEvent, probelink_handle_typed_event

// Store or load the NEON or SVE registers. `operation` is str or ldr. The 16 SVE predicate registers together have the
// size of two vector registers.
.macro transfer_vector_registers operation
  adrp x9, probelink_vector_features
  ldr w9, [x9, :lo12:probelink_vector_features]
  cbnz w9, 1f
  .ifc \operation, str
  sub sp, sp, #32 * 16
  .endif
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
  \operation q\n, [sp, #\n * 16]
  .endr
  b 2f
1:
  .ifc \operation, str
  addvl sp, sp, #-32
  addvl sp, sp, #-2
  .endif
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
  \operation p\n, [sp, #\n, mul vl]
  .endr
  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
  \operation z\n, [sp, #\n + 2, mul vl]
  .endr
2:
.endm

begin_function probelink_call_preserving_registers
  stp x29, x30, [sp, #-32]!
  mov x29, sp
  .cfi_def_cfa x29, 32
  .cfi_offset x29, -32
  .cfi_offset x30, -24
  mrs x9, fpsr
  str x9, [x29, #16]
  transfer_vector_registers str
  blr x3
  transfer_vector_registers ldr
  ldr x9, [x29, #16]
  msr fpsr, x9
  mov sp, x29
  ldp x29, x30, [sp], #32
  ret
end_function probelink_call_preserving_registers

#ifdef FREESTANDING
begin_function _start
  .cfi_undefined x30
  mov x0, sp
  bl probelink_start_main
end_function _start
#endif
