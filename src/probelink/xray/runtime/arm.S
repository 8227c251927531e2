#include "assembly.h"

.syntax unified
.arm
.fpu vfpv3
.eabi_attribute Tag_FP_arch, 0 // VFP is not required: its instructions execute only if AT_HWCAP reports it

#define HWCAP_VFP (1 << 6)
#define HWCAP_VFPD32 (1 << 19)

begin_function probelink_trampoline
  mrs r0, apsr
  push {r0-r4, r12, lr}
  mov r0, sp
  mov r4, sp
  bic sp, sp, #7 // the stack pointer of a leaf function is not necessarily 8-byte aligned
  bl probelink_handle_sled
  mov sp, r4
  pop {r0-r4, r12, lr}
  msr apsr_nzcvqg, r0
  bx lr
end_function probelink_trampoline

begin_function probelink_call_preserving_registers
  push {r4-r6, lr}
  ldr r4, 2f
1:ldr r4, [pc, r4]
  tst r4, #HWCAP_VFP
  vmrsne r5, fpscr
  vpushne {d0-d7}
  tst r4, #HWCAP_VFPD32
  vpushne {d16-d31}
  blx r3
  tst r4, #HWCAP_VFPD32
  vpopne {d16-d31}
  tst r4, #HWCAP_VFP
  vpopne {d0-d7}
  vmsrne fpscr, r5
  pop {r4-r6, pc}
2:.word probelink_vector_features - (1b + 8)
end_function probelink_call_preserving_registers

#ifdef FREESTANDING
begin_function _start
  mov r0, sp
  bl probelink_start_main
end_function _start
#endif
