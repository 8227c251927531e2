"""Resolves the addresses in samples to instructions, and counts the executed ranges and branches by calling context.

Consecutive branch records delimit the ranges that were executed. Reversing the recorded calls and returns, starting
from the sampled call stack, gives the calling context of each range.
"""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.sorting import find_floor_index
from probelink.columns.types import I64s, i64
from probelink.formats.perf.samples import SampleScanner, read_sample
from probelink.isa.instructions import (
    CALL,
    EXTERNAL,
    FIRST_INSTRUCTION,
    MID_INSTRUCTION,
    NO_INSTRUCTION,
    RETURN,
    InstructionTable,
    can_fall_through,
    find_instruction,
    find_preceding_call,
)
from probelink.pseudo.profgen.recursion import RecursionCompressor, compress_path
from probelink.pseudo.profgen.tables import (
    ROOT,
    PairCounter,
    Trie,
    add_count,
    get_label,
    get_parent,
    intern_child,
    pack_indexes,
)

# The status of a sample: attributed, or the reason why it is not.
ATTRIBUTED = 0
IN_KERNEL = 1
OUTSIDE_BINARY = 2
MISALIGNED = 3
IN_PROLOGUE_OR_EPILOGUE = 4
NO_BRANCH_RECORDS = 5
NO_CALL_STACK = 6
STATUS_COUNT = 7

MAX_CACHED_STACK_COUNT = 1 << 19


@cython.final
@cython.cclass
class Unwinder:
    """Counts the samples that one thread reads."""

    instructions: InstructionTable
    scanner: SampleScanner
    compressor: RecursionCompressor
    use_stacks: bool

    # The mappings of the binary, sorted by address. An address minus its mapping's bias is an offset in `instructions`.
    mapping_starts: I64s
    mapping_ends: I64s
    mapping_biases: I64s
    cached_mapping_index: i64  # the index of the most recently used mapping
    file_offset_bias: i64  # subtracted from a file offset to get an offset in `instructions`

    stacks: Trie  # its labels are call instructions
    contexts: Trie  # the compressed forms of the paths in `stacks`
    # Each entry is a range and the branch that ends it, so that a branch record costs one lookup. Its context packs the
    # calling context and the range start (or NO_INSTRUCTION), and its key packs the branch's source and target.
    range_branches: PairCounter
    instruction_samples: I64s  # the number of plain samples, by instruction
    status_counts: I64s
    aligned_address_count: i64  # the number of sampled addresses that are at an instruction boundary
    misaligned_address_count: i64

    def __init__(
        self,
        instructions: InstructionTable,
        scanner: SampleScanner,
        compressor: RecursionCompressor,
        use_stacks: bool,
        file_offset_bias: int,
    ) -> None:
        self.instructions, self.scanner, self.compressor = instructions, scanner, compressor
        self.use_stacks, self.file_offset_bias = use_stacks, file_offset_bias
        self.stacks, self.contexts, self.range_branches = Trie(), Trie(), PairCounter()
        self.instruction_samples = allocate_i64s(0 if scanner.has_branches else instructions.end_index)
        self.status_counts = allocate_i64s(STATUS_COUNT)
        self.aligned_address_count = self.misaligned_address_count = 0

    def count_samples(self, start_offset: i64, end_offset: i64, mappings: tuple[I64s, I64s, I64s]) -> None:
        """Count the samples from `start_offset` to `end_offset` in the scanner's buffer, using `mappings`."""
        self.mapping_starts, self.mapping_ends, self.mapping_biases = mappings
        self.cached_mapping_index = 0
        self.scanner.offset, self.scanner.end_offset = start_offset, end_offset
        if self.stacks.pairs.count > MAX_CACHED_STACK_COUNT:
            self.stacks = Trie()
        with cython.nogil:
            while read_sample(self.scanner):
                status: i64 = self.count_branch_sample() if self.scanner.has_branches else self.count_plain_sample()
                self.status_counts[status] += self.scanner.repeat_count

    def accumulate_plain_samples(self, totals: I64s) -> None:
        """Add the plain sample count of each instruction to `totals`."""
        for instruction in range(len(self.instruction_samples)):
            totals[instruction] += self.instruction_samples[instruction]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def resolve_address(self, address: i64) -> i64:
        """Return the instruction that starts at the runtime `address`, or EXTERNAL."""
        if not self.mapping_starts[self.cached_mapping_index] <= address < self.mapping_ends[self.cached_mapping_index]:
            mapping_index: i64 = find_floor_index(self.mapping_starts, 0, len(self.mapping_starts), address)
            if mapping_index < 0 or address >= self.mapping_ends[mapping_index]:
                return EXTERNAL
            self.cached_mapping_index = mapping_index
        instruction: i64 = find_instruction(self.instructions, address - self.mapping_biases[self.cached_mapping_index])
        self.aligned_address_count += instruction >= FIRST_INSTRUCTION
        self.misaligned_address_count += instruction == MID_INSTRUCTION
        return max(instruction, EXTERNAL)

    @cython.cfunc
    @cython.nogil
    def count_plain_sample(self) -> i64:
        """Count the scanner's current sample, which has no branch records, and return its status."""
        previous_misaligned_count: i64 = self.misaligned_address_count
        address: i64 = self.scanner.frames[0]
        instruction: i64 = self.resolve_address(address)
        if instruction != EXTERNAL:
            self.instruction_samples[instruction] += 1
            return ATTRIBUTED
        if self.misaligned_address_count > previous_misaligned_count:
            return MISALIGNED
        return IN_KERNEL if address < 0 else OUTSIDE_BINARY

    @cython.cfunc
    @cython.nogil
    def count_branch_sample(self) -> i64:
        """Count the ranges and branches of the scanner's current sample, and return its status."""
        if not self.scanner.branch_count:
            return NO_BRANCH_RECORDS
        is_in_kernel: bool = self.scanner.targets[0] < 0
        if not self.resolve_branches():
            return IN_KERNEL if is_in_kernel else OUTSIDE_BINARY
        if self.scanner.has_stacks:
            if not self.scanner.frame_count:
                return NO_CALL_STACK
            if self.instructions.in_prologue_or_epilogue[self.resolve_frame(0)]:
                return IN_PROLOGUE_OR_EPILOGUE
        if self.use_stacks:
            self.unwind_branches()
        else:
            for branch_index in range(self.scanner.branch_count):
                self.count_branch(ROOT, branch_index)
        return ATTRIBUTED

    @cython.cfunc
    @cython.nogil
    def resolve_branches(self) -> i64:
        """Replace the scanner's branch addresses with instructions, and drop the branches that are entirely external.

        Return the number of remaining branches.
        """
        branch_count: i64 = 0
        for branch_index in range(self.scanner.branch_count):
            source: i64 = self.resolve_address(self.scanner.sources[branch_index])
            target: i64 = self.resolve_address(self.scanner.targets[branch_index])
            self.scanner.sources[branch_count], self.scanner.targets[branch_count] = source, target
            branch_count += source != EXTERNAL or target != EXTERNAL
        self.scanner.branch_count = branch_count
        return branch_count

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def count_branch(self, context: i64, branch_index: i64) -> bool:
        """Count the branch at `branch_index` and the range before it in `context`.

        Return whether the preceding branch is consistent with it.
        """
        source: i64 = self.scanner.sources[branch_index]
        range_start: i64 = (
            self.scanner.targets[branch_index + 1] if branch_index + 1 < self.scanner.branch_count else NO_INSTRUCTION
        )
        is_valid_range: bool = can_fall_through(self.instructions, range_start, source)
        range_key: i64 = pack_indexes(context, range_start if is_valid_range else NO_INSTRUCTION)
        branch_key: i64 = pack_indexes(source, self.scanner.targets[branch_index])
        add_count(self.range_branches, range_key, branch_key, self.scanner.repeat_count)
        return is_valid_range or (range_start == EXTERNAL and source == EXTERNAL)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def resolve_frame(self, frame_index: i64) -> i64:
        """Return the instruction at the address of the scanner's frame at `frame_index`, or EXTERNAL.

        Some versions of perf print frames as file offsets. Such an offset may refer to any mapped file, so it is
        accepted only for the innermost frame or if it follows a call.
        """
        address: i64 = self.scanner.frames[frame_index]
        instruction: i64 = self.resolve_address(address)
        if instruction != EXTERNAL or address <= 0:
            return instruction
        instruction = find_instruction(self.instructions, address - self.file_offset_bias)
        if instruction < FIRST_INSTRUCTION:
            return EXTERNAL
        is_plausible: bool = frame_index == 0 or find_preceding_call(self.instructions, instruction) != NO_INSTRUCTION
        return instruction if is_plausible else EXTERNAL

    @cython.cfunc
    @cython.nogil
    def intern_sampled_stack(self) -> i64:
        """Return the node of `stacks` for the sample's calls, up to the first return address that follows no call."""
        depth: i64 = 1
        while depth < self.scanner.frame_count:
            call: i64 = find_preceding_call(self.instructions, self.resolve_frame(depth))
            if call == NO_INSTRUCTION:
                break
            self.scanner.frames[depth] = call
            depth += 1
        stack: i64 = ROOT
        for frame_index in range(depth - 1, 0, -1):
            # Consecutive external frames, including the innermost frame, collapse into one.
            callee_frame: i64 = self.scanner.frames[frame_index - 1] if frame_index > 1 else self.resolve_frame(0)
            if self.scanner.frames[frame_index] != EXTERNAL or callee_frame != EXTERNAL:
                stack = intern_child(self.stacks, stack, self.scanner.frames[frame_index])
        return stack

    @cython.cfunc
    @cython.nogil
    def unwind_branches(self) -> None:
        """Count each branch of the current sample, newest first, in the calling context in which it was taken."""
        stack: i64 = self.intern_sampled_stack()
        is_consistent: bool = True  # after an inconsistency, the context of the older branches is unknown
        for branch_index in range(self.scanner.branch_count):
            if is_consistent:
                stack = self.reverse_branch(
                    stack, self.scanner.sources[branch_index], self.scanner.targets[branch_index]
                )
            else:
                stack = ROOT
            # A context includes only the calls since the innermost external frame.
            context: i64 = compress_path(self.compressor, self.stacks, stack, self.contexts, FIRST_INSTRUCTION)
            is_consistent &= self.count_branch(context, branch_index)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def reverse_branch(self, stack: i64, source: i64, target: i64) -> i64:
        """Return the call stack before the branch from `source` to `target`, given the `stack` after it."""
        kind: i64 = self.instructions.kind[source]
        if source == EXTERNAL:
            kind = CALL if find_preceding_call(self.instructions, target) == NO_INSTRUCTION else RETURN
        if kind == RETURN:
            return intern_child(self.stacks, stack, max(find_preceding_call(self.instructions, target), EXTERNAL))
        # If the sample was taken before the callee set up its frame, the stack does not contain the call.
        return get_parent(self.stacks, stack) if kind == CALL and get_label(self.stacks, stack) == source else stack
