// Entry points that must preserve all of the caller's registers except x0, x16 and x17.

.macro for_each_register operation
  .irp index, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  \operation x\index, [sp, #8*\index]
  .endr
  .irp index, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
  \operation q\index, [sp, #128+16*\index]
  .endr
.endm

.macro save_registers
  stp x29, x30, [sp, #-16]!
  mov x29, sp
  sub sp, sp, #640
  for_each_register str
.endm

.macro restore_registers
  for_each_register ldr
  mov sp, x29
  ldp x29, x30, [sp], #16
.endm

// The stub helper has pushed a register pair: the lazy bind offset and the image cookie, an address in its image.
.globl darwindyld_stub_binder
darwindyld_stub_binder:
  save_registers
  str x0, [sp]
  ldp x1, x0, [x29, #16]
  bl bind_lazy_symbol
  mov x16, x0
  ldr x0, [sp]
  restore_registers
  add sp, sp, #16
  br x16

.globl darwin__tlv_bootstrap
darwin__tlv_bootstrap:
  save_registers
  bl get_tlv_address
  restore_registers
  ret

// Linux grows the stack on demand, so no stack probe is necessary.
.globl darwin____chkstk_darwin
darwin____chkstk_darwin:
  ret
