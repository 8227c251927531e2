"""Decodes the branch instructions in AArch64 code."""

import cython

from probelink.columns.types import Bytes, i64
from probelink.columns.unaligned import load32, sign_extend
from probelink.isa.instructions import (
    CALL,
    CONDITIONAL_JUMP,
    INDIRECT_JUMP,
    JUMP,
    NO_TARGET,
    NON_BRANCH,
    RETURN,
    InstructionTable,
    append_instruction,
)

INSTRUCTION_SIZE = 4

B_MASK = 0x7C00_0000
B_OPCODE = 0x1400_0000  # also matches BL
LINK_BIT = 0x8000_0000
B_COND_MASK = 0xFF00_0000
B_COND_OPCODE = 0x5400_0000
CBZ_TBZ_MASK = 0x7E00_0000
CBZ_OPCODE = 0x3400_0000  # also matches CBNZ
TBZ_OPCODE = 0x3600_0000  # also matches TBNZ
BRANCH_REGISTER_MASK = 0xFE00_0000
BRANCH_REGISTER_OPCODE = 0xD600_0000  # BR, BLR and RET, with or without pointer authentication

# The `opc` field of a branch to a register.
OPC_SHIFT = 21
OPC_MASK = 7
OPC_BR = 0
OPC_BLR = 1

# The displacement fields, in units of instructions.
B_DISPLACEMENT_BITS = 26
B_COND_DISPLACEMENT_BITS = 19
TBZ_DISPLACEMENT_BITS = 14
CONDITIONAL_DISPLACEMENT_SHIFT = 5


@cython.cfunc
@cython.inline
@cython.nogil
def decode_instruction(table: InstructionTable, encoding: i64, offset: i64) -> None:
    kind: i64 = NON_BRANCH
    target_offset: i64 = NO_TARGET
    conditional_displacement: i64 = encoding >> CONDITIONAL_DISPLACEMENT_SHIFT
    if encoding & B_MASK == B_OPCODE:
        kind = CALL if encoding & LINK_BIT else JUMP
        target_offset = offset + INSTRUCTION_SIZE * sign_extend(encoding, B_DISPLACEMENT_BITS)
    elif encoding & B_COND_MASK == B_COND_OPCODE or encoding & CBZ_TBZ_MASK == CBZ_OPCODE:
        kind = CONDITIONAL_JUMP
        target_offset = offset + INSTRUCTION_SIZE * sign_extend(conditional_displacement, B_COND_DISPLACEMENT_BITS)
    elif encoding & CBZ_TBZ_MASK == TBZ_OPCODE:
        kind = CONDITIONAL_JUMP
        target_offset = offset + INSTRUCTION_SIZE * sign_extend(conditional_displacement, TBZ_DISPLACEMENT_BITS)
    elif encoding & BRANCH_REGISTER_MASK == BRANCH_REGISTER_OPCODE:
        opc: i64 = encoding >> OPC_SHIFT & OPC_MASK
        kind = INDIRECT_JUMP if opc == OPC_BR else CALL if opc == OPC_BLR else RETURN
    append_instruction(table, offset, INSTRUCTION_SIZE, kind, target_offset)


def decode_instructions(table: InstructionTable, code: Bytes, start_offset: i64) -> None:
    """Append the instructions in `code`, whose first byte is at `start_offset`, to `table`."""
    for index in range(len(code) // INSTRUCTION_SIZE):
        decode_instruction(table, load32(code, index * INSTRUCTION_SIZE), start_offset + index * INSTRUCTION_SIZE)
