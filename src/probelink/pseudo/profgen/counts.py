"""Unsymbolized sample counts: the execution count of each instruction range and branch, by calling context."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.types import I32s, I64s, U8s, i64
from probelink.isa.instructions import (
    CALL,
    EXTERNAL,
    FIRST_INSTRUCTION,
    JUMP,
    NO_FUNCTION,
    NO_INSTRUCTION,
    NO_TARGET,
    NON_BRANCH,
    InstructionTable,
    find_branch_target,
)
from probelink.pseudo.profgen.tables import (
    ROOT,
    PairCounter,
    Trie,
    add_count,
    get_context,
    get_key,
    get_label,
    get_parent,
    intern_child,
    pack_indexes,
    unpack_high,
    unpack_low,
)

PLAIN_SAMPLE_SCALE = 100  # the estimated count of a basic block that has one plain sample per instruction


@cython.final
@cython.cclass
class SampleCounts:
    instructions: InstructionTable
    contexts: Trie  # its labels are call instructions, outermost first
    ranges: PairCounter  # the key packs the first and the last instruction
    branches: PairCounter  # the key packs the source and the target instruction
    taken_branch_count: i64  # the number of taken branches whose source is in the binary
    invalid_branch_count: i64  # the number of taken branches that do not match their source instruction

    def __init__(self, instructions: InstructionTable) -> None:
        self.instructions = instructions
        self.contexts = Trie()
        self.ranges = PairCounter()
        self.branches = PairCounter()
        self.taken_branch_count = self.invalid_branch_count = 0

    def merge_unwinder_counts(self, contexts: Trie, range_branches: PairCounter) -> None:
        """Add the `contexts` and `range_branches` of one Unwinder."""
        merged_contexts: I32s = allocate_i32s(contexts.pairs.count)  # by node of `contexts`
        for node in range(ROOT + 1, contexts.pairs.count):
            merged_parent: i64 = merged_contexts[get_parent(contexts, node)]
            merged_contexts[node] = intern_child(self.contexts, merged_parent, get_label(contexts, node))
        for entry_index in range(range_branches.pairs.count):
            context: i64 = merged_contexts[unpack_high(get_context(range_branches, entry_index))]
            range_start: i64 = unpack_low(get_context(range_branches, entry_index))
            source: i64 = unpack_high(get_key(range_branches, entry_index))
            target: i64 = unpack_low(get_key(range_branches, entry_index))
            if range_start != NO_INSTRUCTION:
                add_count(self.ranges, context, pack_indexes(range_start, source), range_branches.counts[entry_index])
            add_branch(self, context, source, target, range_branches.counts[entry_index])

    def estimate_from_plain_samples(self, instruction_samples: I64s) -> None:
        """Estimate range and direct branch counts from `instruction_samples`, the sample count of each instruction.

        The estimate assumes that all instructions take equal time, so that the samples in a basic block are
        proportional to its execution count times its length.
        """
        is_leader: U8s = find_block_leaders(self.instructions)
        block_start: i64 = FIRST_INSTRUCTION
        block_samples: i64 = 0
        for instruction in range(FIRST_INSTRUCTION, self.instructions.end_index):
            block_samples += instruction_samples[instruction]
            if is_leader[instruction + 1]:
                if block_samples:
                    estimated_count: i64 = block_samples * PLAIN_SAMPLE_SCALE // (instruction + 1 - block_start)
                    add_basic_block(self, block_start, instruction, max(1, estimated_count))
                block_start, block_samples = instruction + 1, 0

    def collect_range_functions(self) -> set[int]:
        """Return the functions in which a range starts."""
        is_range_start: U8s = allocate_u8s(self.instructions.end_index)
        for entry_index in range(self.ranges.pairs.count):
            is_range_start[unpack_high(get_key(self.ranges, entry_index))] = True
        return collect_functions(self.instructions, is_range_start)

    def collect_sampled_functions(self) -> set[int]:
        """Return the functions that contain a range start, either end of a branch, or a call in a context."""
        is_sampled: U8s = allocate_u8s(self.instructions.end_index)
        for node in range(ROOT + 1, self.contexts.pairs.count):
            is_sampled[get_label(self.contexts, node)] = True
        for entry_index in range(self.branches.pairs.count):
            branch: i64 = get_key(self.branches, entry_index)
            is_sampled[unpack_high(branch)] = is_sampled[unpack_low(branch)] = True
        return collect_functions(self.instructions, is_sampled) | self.collect_range_functions()


def collect_functions(instructions: InstructionTable, is_selected: U8s) -> set[int]:
    """Return the functions that contain an instruction whose entry in `is_selected` is set."""
    function_indexes = set()
    for instruction in range(FIRST_INSTRUCTION, instructions.end_index):
        if is_selected[instruction] and instructions.function_index[instruction] != NO_FUNCTION:
            function_indexes.add(instructions.function_index[instruction])
    return function_indexes


@cython.ccall
def add_branch(counts: SampleCounts, context: i64, source: i64, target: i64, taken_count: i64) -> None:
    """Count the branch from `source` to `target` unless it leaves the binary, and validate it against the code."""
    if target == EXTERNAL:
        return
    add_count(counts.branches, ROOT if source == EXTERNAL else context, pack_indexes(source, target), taken_count)
    if source != EXTERNAL:
        counts.taken_branch_count += taken_count
        encoded_target: i64 = counts.instructions.target_offset[source]
        is_valid_target: bool = encoded_target in (NO_TARGET, counts.instructions.offset[target])
        if counts.instructions.kind[source] == NON_BRANCH or not is_valid_target:
            counts.invalid_branch_count += taken_count


@cython.cfunc
def add_basic_block(counts: SampleCounts, start: i64, end: i64, execution_count: i64) -> None:
    """Count the instructions `start` to `end` inclusive, and each direct call or unconditional jump among them."""
    add_count(counts.ranges, ROOT, pack_indexes(start, end), execution_count)
    for source in range(start, end + 1):
        target: i64 = find_branch_target(counts.instructions, source)
        if target >= FIRST_INSTRUCTION and counts.instructions.kind[source] >= JUMP:
            add_count(counts.branches, ROOT, pack_indexes(source, target), execution_count)


def find_block_leaders(instructions: InstructionTable) -> U8s:
    """Return, for each instruction, whether it starts a basic block. A call does not end a block."""
    is_leader: U8s = allocate_u8s(instructions.end_index + 1)
    for instruction in range(FIRST_INSTRUCTION, instructions.end_index):
        if instructions.kind[instruction] not in (NON_BRANCH, CALL):
            is_leader[instruction + 1] = True
            is_leader[max(NO_INSTRUCTION, find_branch_target(instructions, instruction))] = True
        if instructions.function_index[instruction] != instructions.function_index[instruction - 1]:
            is_leader[instruction] = True
    is_leader[instructions.end_index] = True
    return is_leader
