#include "assembly.h"

// Push the caller-saved registers, align the stack, and call `target` with a pointer to the saved registers.
.macro save_registers_and_call target
  .irp register, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, rbp
  push %\register
  .cfi_adjust_cfa_offset 8
  .endr
  .cfi_rel_offset rbp, 0
  mov %rsp, %rbp
  .cfi_def_cfa_register rbp
  lea 8(%rsp), %rdi
  and $-16, %rsp
  call \target
  mov %rbp, %rsp
  .cfi_def_cfa_register rsp
  .irp register, rbp, rdi, rsi, rdx, rcx, rax, r8, r9, r10, r11
  pop %\register
  .cfi_adjust_cfa_offset -8
  .cfi_same_value rbp
  .endr
.endm

begin_function probelink_trampoline
  save_registers_and_call probelink_handle_sled
  ret
end_function probelink_trampoline

// An event sled is in the middle of a function, where the flags can be live, so its trampoline also saves them.
.macro define_event_trampoline name, target
begin_function \name
  pushf
  .cfi_adjust_cfa_offset 8
  save_registers_and_call \target
  popf
  .cfi_adjust_cfa_offset -8
  ret
end_function \name
.endm

define_event_trampoline __xray_CustomEvent, probelink_handle_custom_event
define_event_trampoline __xray_TypedEvent, probelink_handle_typed_event

#define XSAVE_COMPONENTS 0x800e7 // x87, SSE, AVX, AVX-512 and APX
#define XSAVE_HEADER_OFFSET 512
#define XSAVE_SIZE 2688 // the end offset of the AVX-512 state, which is the last of these components in the save area

begin_function probelink_call_preserving_registers
  push %rbp
  .cfi_def_cfa_offset 16
  .cfi_offset rbp, -16
  mov %rsp, %rbp
  .cfi_def_cfa_register rbp
  sub $XSAVE_SIZE, %rsp
  and $-64, %rsp
  cmpl $0, probelink_vector_features(%rip)
  je 1f

  mov %rdx, %r9
  xor %edx, %edx
  .irp offset, 0, 8, 16, 24, 32, 40, 48, 56
  mov %rdx, XSAVE_HEADER_OFFSET + \offset(%rsp)
  .endr
  mov $XSAVE_COMPONENTS, %eax
  xsave64 (%rsp)
  emms // the ABI requires an empty x87 stack at a call, but at an exit sled it can hold a long double return value
  mov %r9, %rdx
  call *%rcx
  mov %rax, %r9
  mov $XSAVE_COMPONENTS, %eax
  xor %edx, %edx
  xrstor64 (%rsp)
  mov %r9, %rax
  jmp 2f

1:fxsave64 (%rsp)
  emms
  call *%rcx
  fxrstor64 (%rsp)
2:leave
  .cfi_def_cfa rsp, 8
  ret
end_function probelink_call_preserving_registers

#ifdef FREESTANDING
begin_function _start
  .cfi_undefined rip
  mov %rsp, %rdi
  call probelink_start_main
end_function _start
#endif
