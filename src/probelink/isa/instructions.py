"""The table of a binary's instructions: the offset of each, and how it transfers control."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.types import I32s, U8s, i64

# Instructions are indexed in address order from FIRST_INSTRUCTION. The lower indexes are sentinels.
MID_INSTRUCTION = -1  # any byte of an instruction other than its first
NO_INSTRUCTION = 0
EXTERNAL = 1  # any address outside the binary's functions
FIRST_INSTRUCTION = 2

# Instruction kinds. JUMP and the kinds above it always take their branch.
NON_BRANCH = 0
CONDITIONAL_JUMP = 1
INDIRECT_JUMP = 2
JUMP = 3
CALL = 4
RETURN = 5

NO_TARGET = -1
NO_FUNCTION = -1


@cython.final
@cython.cclass
class InstructionTable:
    """The decoded instructions of one binary. Offsets are relative to `base_address`."""

    base_address: i64
    index_by_offset: I32s
    end_index: i64  # the index of the last instruction, plus 1

    # Indexed by instruction.
    offset: I32s
    kind: U8s
    target_offset: I32s  # the target of a direct branch, or NO_TARGET for any other instruction
    preceding_barrier_count: I32s  # the number of earlier instructions that never fall through
    function_index: I32s
    in_prologue_or_epilogue: U8s  # whether the frame pointer points to the caller's frame at the instruction

    def __init__(self, base_address: int, code_size: int) -> None:
        self.base_address = base_address
        self.index_by_offset = allocate_i32s(code_size)
        self.end_index = FIRST_INSTRUCTION
        capacity = code_size + FIRST_INSTRUCTION + 1
        self.offset = allocate_i32s(capacity)
        self.kind = allocate_u8s(capacity)
        self.target_offset = allocate_i32s(capacity)
        self.preceding_barrier_count = allocate_i32s(capacity)
        self.function_index = allocate_i32s(capacity)
        self.in_prologue_or_epilogue = allocate_u8s(capacity)
        self.function_index[NO_INSTRUCTION] = self.function_index[EXTERNAL] = NO_FUNCTION

    def assign_function(self, function_index: i64, entry_instruction: i64, end_offset: i64) -> None:
        """Assign the instructions from `entry_instruction` up to `end_offset` to the function `function_index`.

        The instructions past `end_offset` are padding, and belong to no function.
        """
        instruction: i64 = entry_instruction
        if instruction < self.end_index and self.offset[instruction] < end_offset:
            self.in_prologue_or_epilogue[instruction] = self.in_prologue_or_epilogue[instruction + 1] = True
        while instruction < self.end_index and self.offset[instruction] < end_offset:
            self.function_index[instruction] = function_index
            instruction += 1


@cython.cfunc
@cython.inline
@cython.nogil
def append_instruction(table: InstructionTable, offset: i64, size: i64, kind: i64, target_offset: i64) -> None:
    index: i64 = table.end_index
    table.end_index += 1
    table.index_by_offset[offset] = index
    for byte_offset in range(offset + 1, offset + size):
        table.index_by_offset[byte_offset] = MID_INSTRUCTION
    table.offset[index], table.kind[index], table.function_index[index] = offset, kind, NO_FUNCTION
    table.offset[index + 1] = offset + size
    table.target_offset[index] = target_offset if 0 <= target_offset < len(table.index_by_offset) else NO_TARGET
    table.preceding_barrier_count[index + 1] = table.preceding_barrier_count[index] + (kind >= JUMP)
    if kind == RETURN:
        table.in_prologue_or_epilogue[index] = True
        table.in_prologue_or_epilogue[index - 1] = index > FIRST_INSTRUCTION


@cython.ccall
@cython.inline
@cython.nogil
def find_instruction(table: InstructionTable, offset: i64) -> i64:
    """Return the index of the instruction that starts at `offset`, or else MID_INSTRUCTION or NO_INSTRUCTION."""
    return table.index_by_offset[offset] if 0 <= offset < len(table.index_by_offset) else NO_INSTRUCTION


@cython.cfunc
@cython.inline
@cython.nogil
def find_branch_target(table: InstructionTable, branch: i64) -> i64:
    """Return the target instruction of `branch`, or a sentinel if it is not a direct branch to an instruction."""
    return find_instruction(table, table.target_offset[branch])


@cython.ccall
@cython.inline
@cython.nogil
def can_fall_through(table: InstructionTable, start: i64, end: i64) -> bool:
    """Return whether control can flow from instruction `start` to instruction `end` without a taken branch."""
    return (
        FIRST_INSTRUCTION <= start <= end and table.preceding_barrier_count[start] == table.preceding_barrier_count[end]
    )


@cython.cfunc
@cython.inline
@cython.nogil
def find_preceding_call(table: InstructionTable, instruction: i64) -> i64:
    """Return the call that returns to `instruction`, or NO_INSTRUCTION. Return EXTERNAL for a sentinel index."""
    if instruction < FIRST_INSTRUCTION:
        return EXTERNAL
    return instruction - 1 if table.kind[instruction - 1] == CALL else NO_INSTRUCTION
