"""Assembly templates for each instruction set. `{0}` is the operand, and `{1}` is a unique temporary label."""

from typing import NamedTuple


class InstructionSet(NamedTuple):
    pointer_directive: str
    pointer_p2align: int
    code_p2align: int
    load_constant: str
    call: str
    tail_call: str
    load_address: str
    load_from_got: str
    load_thread_local: str
    got_offset: str  # a data directive for the offset from itself to the GOT slot of the operand
    prologue: str  # This template and the next one have the CFI directives that compact unwind can encode.
    epilogue: str
    return_instruction: str = "ret"


X86_64 = InstructionSet(
    pointer_directive=".quad",
    pointer_p2align=3,
    code_p2align=0,
    load_constant="movl ${0}, %ecx",
    call="callq {0}",
    tail_call="jmp {0}",
    load_address="leaq {0}(%rip), %rax",
    load_from_got="movq {0}@GOTPCREL(%rip), %rax",
    load_thread_local="movq {0}@TLVP(%rip), %rdi",
    got_offset=".long {0}@GOTPCREL+4",
    prologue="pushq %rbp\n.cfi_def_cfa_offset 16\n.cfi_offset %rbp, -16\nmovq %rsp, %rbp\n.cfi_def_cfa_register %rbp",
    epilogue="popq %rbp",
)
ARM64 = InstructionSet(
    pointer_directive=".quad",
    pointer_p2align=3,
    code_p2align=2,
    load_constant="mov w9, #{0}",
    call="bl {0}",
    tail_call="b {0}",
    load_address="adrp x8, {0}@PAGE\nadd x8, x8, {0}@PAGEOFF",
    load_from_got="adrp x8, {0}@GOTPAGE\nldr x8, [x8, {0}@GOTPAGEOFF]",
    load_thread_local="adrp x0, {0}@TLVPPAGE\nldr x0, [x0, {0}@TLVPPAGEOFF]",
    got_offset="{1}: .long {0}@GOT-{1}",
    prologue="stp x29, x30, [sp, #-16]!\nmov x29, sp\n.cfi_def_cfa w29, 16\n.cfi_offset w30, -8\n.cfi_offset w29, -16",
    epilogue="ldp x29, x30, [sp], #16",
)
ARM64_32 = ARM64._replace(
    pointer_directive=".long",
    pointer_p2align=2,
    load_from_got=ARM64.load_from_got.replace("ldr x8", "ldr w8"),
    load_thread_local=ARM64.load_thread_local.replace("ldr x0", "ldr w0"),
)
THUMB = InstructionSet(
    pointer_directive=".long",
    pointer_p2align=2,
    code_p2align=1,
    load_constant="movw r1, #{0}",
    call="bl {0}",
    tail_call="b.w {0}",
    load_address="movw r0, :lower16:({0}-({1}+4))\nmovt r0, :upper16:({0}-({1}+4))\n{1}: add r0, pc",
    load_from_got=(
        "movw r0, :lower16:({1}$ptr-({1}+4))\nmovt r0, :upper16:({1}$ptr-({1}+4))\n{1}: add r0, pc\nldr r0, [r0]\n"
        ".pushsection __DATA,__nl_symbol_ptr,non_lazy_symbol_pointers\n.p2align 2\n"
        "{1}$ptr: .indirect_symbol {0}\n.long 0\n.popsection"
    ),
    load_thread_local="",
    got_offset="",
    prologue="push {r7, lr}\nmov r7, sp",
    epilogue="pop.w {r7, lr}",
    return_instruction="bx lr",
)
INSTRUCTION_SETS = {"x86_64": X86_64, "arm64": ARM64, "arm64_32": ARM64_32, "armv7": THUMB, "armv7k": THUMB}
INSTRUCTION_SETS["arm64e"] = ARM64
