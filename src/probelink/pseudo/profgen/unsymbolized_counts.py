"""Converts between SampleCounts, which refer to instructions, and unsymbolized profiles, which refer to offsets."""

from probelink.columns.types import MASK32, MASK64
from probelink.formats.sample_profile.unsymbolized import ContextCounts
from probelink.isa.instructions import EXTERNAL, FIRST_INSTRUCTION, MID_INSTRUCTION, find_instruction
from probelink.pseudo.profgen.counts import SampleCounts, add_branch
from probelink.pseudo.profgen.tables import ROOT, add_count, intern_child, pack_indexes, unpack_high, unpack_low
lazy from probelink.pseudo.profgen.options import Options
lazy from probelink.pseudo.profgen.profiled_binary import ProfiledBinary


class OffsetTranslator:
    """Translates between the offsets in an unsymbolized profile and the instructions of a binary."""

    def __init__(self, binary: ProfiledBinary, options: Options) -> None:
        self.binary = binary
        executable_only = not options.use_first_loadable_segment_as_base
        self.base_address = binary.get_first_page_address(executable_only=executable_only) if options.use_offset else 0
        self.aligned_address_count = self.misaligned_address_count = 0

    def resolve_offset(self, offset: int) -> int:
        """Return the instruction that starts at `offset`, or EXTERNAL."""
        instructions = self.binary.instructions
        code_offset = ((offset + self.base_address) & MASK64) - instructions.base_address
        instruction = find_instruction(instructions, max(-1, min(code_offset, MASK32)))  # clamped to fit in an i64
        if instruction >= FIRST_INSTRUCTION:
            self.aligned_address_count += 1
            return instruction
        if instruction == MID_INSTRUCTION:
            self.misaligned_address_count += 1
        return EXTERNAL

    def get_offset(self, instruction: int) -> int:
        return (self.binary.get_address(instruction) - self.base_address) & MASK64


def import_counts(
    counts: SampleCounts, contexts: list[ContextCounts], translator: OffsetTranslator, use_contexts: bool
) -> None:
    """Add the counts in `contexts` to `counts`. Unless `use_contexts` is true, they all go to the root context."""
    resolve_offset = translator.resolve_offset
    for call_offsets, ranges, branches in contexts:
        context = ROOT
        for call_offset in call_offsets if use_contexts else ():
            context = intern_child(counts.contexts, context, resolve_offset(call_offset))
        for start_offset, end_offset, execution_count in ranges:
            if FIRST_INSTRUCTION <= (start := resolve_offset(start_offset)) <= (end := resolve_offset(end_offset)):
                add_count(counts.ranges, context, pack_indexes(start, end), execution_count)
        for source_offset, target_offset, taken_count in branches:
            add_branch(counts, context, resolve_offset(source_offset), resolve_offset(target_offset), taken_count)


def export_counts(counts: SampleCounts, translator: OffsetTranslator) -> list[ContextCounts]:
    """Return the ranges and branches in `counts`, grouped by calling context."""
    get_offset = translator.get_offset
    contexts: dict[int, ContextCounts] = {}
    for counter in counts.ranges, counts.branches:
        for context, key, execution_count in sorted(counter.list_entries()):
            if context not in contexts:
                contexts[context] = ContextCounts([*map(get_offset, counts.contexts.get_path(context))], [], [])
            records = contexts[context].ranges if counter is counts.ranges else contexts[context].branches
            records.append((get_offset(unpack_high(key)), get_offset(unpack_low(key)), execution_count))
    return list(contexts.values())
