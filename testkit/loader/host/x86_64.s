# Entry points that must preserve the caller's registers.

.macro save_registers
  push %rbp
  mov %rsp, %rbp
  .irp register, rdi, rsi, rdx, rcx, r8, r9, r10, r11
  push %\register
  .endr
  and $-16, %rsp
  sub $256, %rsp
  .irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  movaps %xmm\index, 16*\index(%rsp)
  .endr
.endm

.macro restore_registers
  .irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  movaps 16*\index(%rsp), %xmm\index
  .endr
  lea -64(%rbp), %rsp
  .irp register, r11, r10, r9, r8, rcx, rdx, rsi, rdi, rbp
  pop %\register
  .endr
.endm

# The stub helper has pushed the lazy bind offset, and then the image cookie, an address in its image.
.globl darwindyld_stub_binder
darwindyld_stub_binder:
  push %rax
  save_registers
  mov 16(%rbp), %rdi
  mov 24(%rbp), %rsi
  call bind_lazy_symbol
  mov %rax, 24(%rbp)
  restore_registers
  pop %rax
  add $8, %rsp
  ret

.globl darwin__tlv_bootstrap
darwin__tlv_bootstrap:
  save_registers
  call get_tlv_address
  restore_registers
  ret

# Linux grows the stack on demand, so no stack probe is necessary.
.globl darwin____chkstk_darwin
darwin____chkstk_darwin:
  ret
