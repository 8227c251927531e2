"""The activators, call stubs and load helpers of arm64, arm64e and arm64_32."""

from probelink.linker.arch.arm64 import ADD_X
from probelink.linker.arch.arm64_hints import ADRP, ADRP_MASK, INSTRUCTION_SIZE, REGISTER_MASK, RN_SHIFT, SP_OR_ZR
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
from probelink.linker.arch.relocations import ARM64_BRANCH26, ARM64_LOAD_OFFSET12, ARM64_PAGE21, ARM64_PAGE_OFFSET12
from probelink.linker.arch.resolver_helpers import BL, POP_Q_PAIR, POP_X_PAIR, PUSH_Q_PAIR, PUSH_X_PAIR, RT2_SHIFT
from probelink.linker.arch.targets import ARM64_B, Template, create_page_relocs, encode_instructions
from probelink.linker.model.tables import DIRECT, STUB_IF_BOUND

SCRATCH_REGISTER, FRAME_POINTER = 16, 29
SAVED_GENERAL_REGISTERS, SAVED_VECTOR_REGISTERS = range(0, 16, 2), range(0, 32, 2)  # the first register of each pair
LDAR_W, CBNZ_W_PLUS_24 = 0x88DF_FC00, 0x3500_00C0
# A thunk clobbers x16, so the caller of an activator saves x16 and x17. It leaves the 128-byte red zone intact.
SAVE_BRANCH_REGISTERS = encode_instructions(0xA9B6_7BFD, 0xA901_47F0)  # stp x29, x30, [sp, #-160]!; stp x16, x17, ...
RESTORE_BRANCH_REGISTERS = encode_instructions(0xA941_47F0, 0xA8CA_7BFD)
MOV_X29_SP, MRS_X0_NZCV, MSR_NZCV_X0 = 0x9100_03FD, 0xD53B_4200, 0xD51B_4200
MOV_W1_0, MOV_W1_1, STLR_W1_X0 = 0x5280_0001, 0x5280_0021, 0x889F_FC01
PACIBSP, RETAB, RET = 0xD503_237F, 0xD65F_0FFF, 0xD65F_03C0


def encode_pair(opcode: int, first_register: int) -> int:
    return opcode | first_register + 1 << RT2_SHIFT | first_register


def create_branch(opcode: int, operand: int, addend: int = 0, indirection: int = DIRECT) -> Template:
    return Template(encode_instructions(opcode), 2, (0, ARM64_BRANCH26, indirection, operand, addend))


def create_address_load(register: int, operand: int) -> Template:
    code = encode_instructions(ADRP | register, ADD_X | register << RN_SHIFT | register)
    return Template(code, 2, *create_page_relocs(0, operand))


def create_flag_check(register: int) -> Template:
    """Return code that calls the activator unless the flag is set. It clobbers only `register`."""
    return join_fragments(
        2,
        create_address_load(register, FLAG),
        encode_instructions(LDAR_W | register << RN_SHIFT | register, CBNZ_W_PLUS_24 | register),
        SAVE_BRANCH_REGISTERS,
        create_branch(BL, ACTIVATOR),
        RESTORE_BRANCH_REGISTERS,
    )


def create_load_helper(adrp: int, offset: int, indirection: int, addend: int) -> Template:
    """Return the helper for `adrp`, which is at `offset` in its atom. The destination register of `adrp` is free."""
    moved_adrp = Template(encode_instructions(adrp), 2, (0, ARM64_PAGE21, indirection, IMPORT, addend))
    branch_back = create_branch(ARM64_B, CALLER, offset + INSTRUCTION_SIZE)
    return join_fragments(2, create_flag_check(adrp & REGISTER_MASK), moved_adrp, branch_back)


class Arm64DeferredCode(DeferredCode):
    branch_kind = ARM64_BRANCH26
    page_offset_kinds = (ARM64_PAGE_OFFSET12,)
    slot_kinds = {  # noqa: RUF012
        ARM64_PAGE21: ARM64_PAGE21,
        ARM64_PAGE_OFFSET12: ARM64_PAGE_OFFSET12,
        ARM64_LOAD_OFFSET12: ARM64_PAGE_OFFSET12,
    }

    def create_activator(self, *, is_lazy: bool) -> Template:
        call = create_branch(BL, FUNCTION, indirection=STUB_IF_BOUND)
        body: list[Template | bytes] = [create_address_load(0, FLAG), create_address_load(1, ARGUMENT), call]
        if not is_lazy:
            set_flag = create_address_load(0, FLAG), encode_instructions(MOV_W1_1, STLR_W1_X0)
            body = [create_address_load(0, ARGUMENT), encode_instructions(MOV_W1_0), call, *set_flag]
        signs_return_address = self.target.has_pointer_authentication
        prologue = encode_instructions(
            *[PACIBSP] * signs_return_address,
            *(encode_pair(PUSH_X_PAIR, FRAME_POINTER), MOV_X29_SP),
            *(encode_pair(PUSH_X_PAIR, register) for register in SAVED_GENERAL_REGISTERS),
            *(encode_pair(PUSH_Q_PAIR, register) for register in SAVED_VECTOR_REGISTERS),
            *(MRS_X0_NZCV, encode_pair(PUSH_X_PAIR, 0)),
        )
        epilogue = encode_instructions(
            *(encode_pair(POP_X_PAIR, 0), MSR_NZCV_X0),
            *(encode_pair(POP_Q_PAIR, register) for register in reversed(SAVED_VECTOR_REGISTERS)),
            *(encode_pair(POP_X_PAIR, register) for register in reversed(SAVED_GENERAL_REGISTERS)),
            *(encode_pair(POP_X_PAIR, FRAME_POINTER), RETAB if signs_return_address else RET),
        )
        return join_fragments(2, prologue, *body, epilogue)

    def create_call_stub(self, jump: Template) -> Template:
        return join_fragments(2, create_flag_check(SCRATCH_REGISTER), jump)

    def displace_instructions(
        self, code: bytes, entry_offsets: list[int], fields: list[tuple[int, int, int]]
    ) -> list[Displacement | None]:
        displacements: list[Displacement | None] = []
        for offset, indirection, addend in fields:
            instruction = int.from_bytes(code[offset : offset + INSTRUCTION_SIZE], "little")
            is_adrp = instruction & ADRP_MASK == ADRP and instruction & REGISTER_MASK != SP_OR_ZR
            helper = create_load_helper(instruction, offset, indirection, addend)
            displacements.append(Displacement(offset, encode_instructions(ARM64_B), helper) if is_adrp else None)
        return displacements
