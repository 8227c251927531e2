"""The activators, call stubs and load helpers of x86_64."""

from itertools import pairwise

from probelink.isa.instructions import FIRST_INSTRUCTION, MID_INSTRUCTION, InstructionTable
from probelink.isa.x86_64 import decode_instructions
from probelink.linker.arch.deferred.interface import (
    ACTIVATOR,
    ARGUMENT,
    CALLER,
    FLAG,
    FUNCTION,
    IMPORT,
    DeferredCode,
    Displacement,
)
from probelink.linker.arch.fragments import join_fragments
from probelink.linker.arch.relocations import PC_RELATIVE32, X86_64_BRANCH, X86_64_BRANCH_ADDEND, X86_64_LOAD
from probelink.linker.arch.targets import X86_64_JUMP, X86_64_NOP, Template, create_rip_reloc
from probelink.linker.model.tables import DIRECT, STUB_IF_BOUND

FIELD_SIZE = 4
MODRM_ADDRESSING_MASK, MODRM_RIP_RELATIVE = 0xC7, 0x05
CALL, INDIRECT_CALL_OPCODE = bytes.fromhex("e8 00000000"), bytes.fromhex("ff15")
LEA_RDI, LEA_RSI = bytes.fromhex("488d3d 00000000"), bytes.fromhex("488d35 00000000")
CLEAR_ESI = bytes.fromhex("31f6")
SKIP_RED_ZONE, RESTORE_RED_ZONE = bytes.fromhex("488d642480"), bytes.fromhex("488da42480000000")  # lea -128(%rsp), ...
SET_FLAG = Template(bytes.fromhex("c705 00000000 01000000"), 0, (2, PC_RELATIVE32, DIRECT, FLAG, -8))  # movl $1
SKIP_CALL_IF_FLAG_IS_SET = Template(bytes.fromhex("833d 00000000 00 7505"), 0, (2, PC_RELATIVE32, DIRECT, FLAG, -5))
# This test changes no status flag: push %rcx; mov FLAG, %ecx; jrcxz 1f; pop %rcx; ret; 1: pop %rcx
RETURN_IF_FLAG_IS_SET = Template(bytes.fromhex("51 8b0d 00000000 e302 59 c3 59"), 0, create_rip_reloc(3, FLAG))

# FXSAVE saves the x87 and SSE state. XSAVE, where the system enables it, adds the AVX state. %ebx says whether it does.
SAVE_STATE = bytes.fromhex(
    "55 4889e5 9c"  # push %rbp; mov %rsp, %rbp; pushf
    "50 53 51 52 56 57 4150 4151 4152 4153"  # push %rax, %rbx, %rcx, %rdx, %rsi, %rdi, and %r8 to %r11
    "b801000000 0fa2 0fbae11b"  # mov $1, %eax; cpuid; bt $OSXSAVE, %ecx
    "b940020000 bb00000000 730e"  # mov $576, %ecx; mov $0, %ebx; jnc 1f
    "b80d000000 31c9 0fa2 bb01000000"  # mov $13, %eax; xor %ecx, %ecx; cpuid, which gives the size; mov $1, %ebx
    "4829cc 4883e4c0 0fae0424"  # 1: sub %rcx, %rsp; and $-64, %rsp; fxsave (%rsp)
    "488dbc2400020000 b940000000 31c0 f3aa"  # clear the XSAVE header: 64 bytes at 512(%rsp)
    "85db 7408 b0ff 31d2 0fae2424"  # test %ebx, %ebx; jz 2f; mov $255, %al; xor %edx, %edx; xsave (%rsp)
    "0f77"  # 2: emms, because a callee expects an empty x87 stack
)
RESTORE_STATE = bytes.fromhex(
    "0fae0c24 85db 740b"  # fxrstor (%rsp); test %ebx, %ebx; jz 1f
    "b8ff000000 31d2 0fae2c24"  # mov $255, %eax; xor %edx, %edx; xrstor (%rsp)
    "488d65a8 415b 415a 4159 4158 5f 5e 5a 59 5b 58"  # 1: lea -88(%rbp), %rsp; pop the registers
    "9d 5d c3"  # popf; pop %rbp; ret
)


def create_branch(code: bytes, operand: int, addend: int = 0, indirection: int = DIRECT) -> Template:
    return Template(code, 0, (1, X86_64_BRANCH, indirection, operand, addend + X86_64_BRANCH_ADDEND))


def create_address_load(code: bytes, operand: int) -> Template:
    return Template(code, 0, create_rip_reloc(len(code) - FIELD_SIZE, operand))


def find_instruction_range(table: InstructionTable, offset: int, code_size: int) -> range:
    """Return the offsets of the instruction that contains the byte at `offset`, or an empty range if there is none."""
    start, end = offset, offset + 1
    while table.index_by_offset[start] == MID_INSTRUCTION:
        start -= 1
    while end < code_size and table.index_by_offset[end] == MID_INSTRUCTION:
        end += 1
    return range(start, end) if table.index_by_offset[start] >= FIRST_INSTRUCTION else range(0)


def displace_instruction(code: bytes, extent: range, offset: int, indirection: int, addend: int) -> Displacement | None:
    """Move the instruction at `extent` in `code`, provided that its RIP-relative displacement is at `offset`."""
    field_offset, immediate_size = offset - extent.start, extent.stop - offset - FIELD_SIZE
    if field_offset < 2 or immediate_size < 0 or code[offset - 1] & MODRM_ADDRESSING_MASK != MODRM_RIP_RELATIVE:
        return None
    padding = X86_64_NOP * (field_offset - 1)
    if code[offset - 2 : offset] == INDIRECT_CALL_OPCODE:  # the unwinder needs a return address inside the function
        return Displacement(extent.start, padding + CALL, None)
    helper = join_fragments(
        0,
        *(SKIP_RED_ZONE, create_branch(CALL, ACTIVATOR), RESTORE_RED_ZONE),
        Template(code[extent.start : extent.stop], 0, (field_offset, PC_RELATIVE32, indirection, IMPORT, addend)),
        create_branch(X86_64_JUMP, CALLER, extent.stop),
    )
    return Displacement(extent.start, padding + X86_64_JUMP + X86_64_NOP * immediate_size, helper)


class X86DeferredCode(DeferredCode):
    branch_kind = X86_64_BRANCH
    slot_kinds = {X86_64_LOAD: PC_RELATIVE32, PC_RELATIVE32: PC_RELATIVE32}  # noqa: RUF012

    def create_activator(self, *, is_lazy: bool) -> Template:
        call = create_branch(CALL, FUNCTION, indirection=STUB_IF_BOUND)
        body: list[Template | bytes] = [
            create_address_load(LEA_RDI, FLAG),
            create_address_load(LEA_RSI, ARGUMENT),
            call,
        ]
        if not is_lazy:
            body = [create_address_load(LEA_RDI, ARGUMENT), CLEAR_ESI, call, SET_FLAG]
        return join_fragments(0, RETURN_IF_FLAG_IS_SET, SAVE_STATE, *body, RESTORE_STATE)

    def create_call_stub(self, jump: Template) -> Template:
        return join_fragments(0, SKIP_CALL_IF_FLAG_IS_SET, create_branch(CALL, ACTIVATOR), jump)

    def displace_instructions(
        self, code: bytes, entry_offsets: list[int], fields: list[tuple[int, int, int]]
    ) -> list[Displacement | None]:
        table = InstructionTable(0, len(code))
        for start, end in pairwise([0, *entry_offsets, len(code)]):  # data may precede a symbol
            decode_instructions(table, memoryview(code)[start:end], start)
        return [
            displace_instruction(code, find_instruction_range(table, offset, len(code)), offset, indirection, addend)
            for offset, indirection, addend in fields
        ]
