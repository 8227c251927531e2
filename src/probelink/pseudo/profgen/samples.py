"""Aggregates the samples of one binary from any number of files, and counts those that cannot be attributed."""

import os
from collections import Counter
from threading import Lock
lazy from collections.abc import Iterable
lazy from io import BufferedIOBase

from probelink.columns.arrays import allocate_i64s
from probelink.columns.threads import ThreadPool, count_available_cores
from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.files import StrPath, read_text
from probelink.formats.perf.samples import SampleScanner
from probelink.formats.perf.script import BUFFER_SIZE, SCRIPT_COMMAND, MmapEvent, PerfScriptReader
from probelink.isa.instructions import NO_FUNCTION
from probelink.pseudo.profgen.counts import SampleCounts
from probelink.pseudo.profgen.diagnostics import NO_PROBES_REASON, REASONS_BY_STATUS, format_no_samples_error
from probelink.pseudo.profgen.mappings import MappingTable
from probelink.pseudo.profgen.options import DEFAULT_OPTIONS, Options
from probelink.pseudo.profgen.profiled_binary import ProfiledBinary
from probelink.pseudo.profgen.recursion import UNLIMITED, RecursionCompressor
from probelink.pseudo.profgen.unwinder import ATTRIBUTED, STATUS_COUNT, Unwinder
lazy from probelink.formats.sample_profile.unsymbolized import format_unsymbolized_profile, parse_unsymbolized_profile
lazy from probelink.pseudo.profgen.perf_data import open_perf_script
lazy from probelink.pseudo.profgen.unsymbolized_counts import OffsetTranslator, export_counts, import_counts

# The values of `Samples.kind`.
PLAIN_SAMPLES = "plain samples"
BRANCH_SAMPLES = "branch samples"
CONTEXT_SAMPLES = "branch samples with call stacks"

# Limits on the fraction of addresses or branches that contradict the code. Interrupts and hardware errors cause a few.
MISMATCH_WARNING_RATIO = 0.02
MISMATCH_ERROR_RATIO = 0.2
MAX_DEFAULT_THREAD_COUNT = 8  # reading is serialized, so additional threads would only block on it


def read_samples(
    binary: StrPath,
    *,
    perf_scripts: Iterable[StrPath] = (),
    perf_data: Iterable[StrPath] = (),
    unsymbolized_profiles: Iterable[StrPath] = (),
    options: Options = DEFAULT_OPTIONS,
) -> Samples:
    """Return the sum of the samples of `binary` in `perf_scripts`, `perf_data` and `unsymbolized_profiles`."""
    samples = Samples(ProfiledBinary(binary, options.arch), options)
    for add_file, paths in [
        (samples.add_perf_script, perf_scripts),
        (samples.add_perf_data, perf_data),
        (samples.add_unsymbolized_profile, unsymbolized_profiles),
    ]:
        for path in paths:
            add_file(os.fspath(path))
    if not samples.kind:
        raise ProbelinkError("no sample files: specify --perfscript, --perfdata or --unsymbolized-profile")
    if samples.kind == PLAIN_SAMPLES:
        samples.convert_plain_samples()
    if unowned_count := sum(orphan.owner is None for orphan in samples.binary.orphans):
        samples.warnings.append(f"{binary}: the probes of {unowned_count} GUIDs without a descriptor are omitted")
    return samples


class Samples:
    """The aggregated samples of one binary. `total`, `unattributed` and `warnings` are public."""

    def __init__(self, binary: ProfiledBinary, options: Options) -> None:
        self.binary, self.options = binary, options
        self.counts = SampleCounts(binary.instructions)
        self.kind = ""  # set by the first file
        self.instruction_samples = allocate_i64s(binary.instructions.end_index)  # plain samples, by instruction
        self.total = 0
        self.unattributed: Counter[str] = Counter()  # by reason
        self.warnings: list[str] = []

    def add_perf_script(self, path: str) -> None:
        with ErrorContext(path), open(path, "rb") as stream:
            self.add_stream(path, stream, MappingTable(self.binary, self.options.pid))

    def add_perf_data(self, path: str) -> None:
        with ErrorContext(path), open_perf_script(path, MappingTable(self.binary, self.options.pid)) as stream:
            # The mmap events are not filtered by PID, because a forked process inherits those of its parent.
            self.add_stream(path, stream, MappingTable(self.binary, None))

    def add_unsymbolized_profile(self, path: str) -> None:
        translator = OffsetTranslator(self.binary, self.options)
        with ErrorContext(path):
            has_contexts, contexts = parse_unsymbolized_profile(read_text(path))
            use_contexts = has_contexts and not self.options.ignore_stack_samples
            self.set_kind(CONTEXT_SAMPLES if use_contexts else BRANCH_SAMPLES)
            import_counts(self.counts, contexts, translator, use_contexts)
            self.check_alignment(path, translator.aligned_address_count, translator.misaligned_address_count)
            if not translator.aligned_address_count:
                raise FormatError(f"no address is in {self.binary.path}: check --binary and --use-offset")

    def set_kind(self, kind: str) -> None:
        """Record the sample `kind` of a file. Raise FormatError if it differs from that of an earlier file."""
        if self.kind not in ("", kind):
            hint = "" if PLAIN_SAMPLES in (kind, self.kind) else "; use --ignore-stack-samples to combine them"
            raise FormatError(f"the file contains {kind}, but an earlier file contains {self.kind}{hint}")
        self.kind = kind

    def add_stream(self, path: str, stream: BufferedIOBase, mappings: MappingTable) -> None:
        """Add the samples in `stream`, which is `perf script` output. `path` names the input in warnings."""
        reader = PerfScriptReader(stream)
        use_stacks = reader.has_stacks and not self.options.ignore_stack_samples
        self.set_kind(PLAIN_SAMPLES if not reader.has_branches else CONTEXT_SAMPLES if use_stacks else BRANCH_SAMPLES)
        unwinders = self.run_unwinders(reader, mappings)
        self.merge_unwinders(path, unwinders)

        status_counts = [
            sum(unwinder.status_counts[status] for unwinder in unwinders) for status in range(STATUS_COUNT)
        ]
        self.total += sum(status_counts)
        self.unattributed += Counter({reason: status_counts[status] for status, reason in REASONS_BY_STATUS.items()})
        if not status_counts[ATTRIBUTED]:
            raise FormatError(format_no_samples_error(reader, mappings, status_counts))
        if line_count := sum(unwinder.scanner.malformed_line_count for unwinder in unwinders):
            self.warnings.append(
                f"{path}: skipped {line_count:,} line(s) that are not in the format of `{SCRIPT_COMMAND}`"
            )
        if reader.is_truncated:
            self.warnings.append(f"{path}: the last line is truncated; the complete records before it were used")

    def run_unwinders(self, reader: PerfScriptReader, mappings: MappingTable) -> list[Unwinder]:
        """Count all samples from `reader` with one Unwinder per thread. Reading a block is serialized by a lock."""
        thread_pool = ThreadPool(self.options.threads or min(count_available_cores(), MAX_DEFAULT_THREAD_COUNT))
        unwinders, reader_lock = [], Lock()

        def count_blocks(_thread_index: int) -> None:
            buffer = bytearray(BUFFER_SIZE)
            unwinder = self.create_unwinder(SampleScanner(memoryview(buffer), reader.has_stacks, reader.has_branches))
            unwinders.append(unwinder)
            while True:
                sample_ranges = []
                with reader_lock:
                    if (items := reader.read_block(buffer)) is None:
                        return
                    for item in items:
                        if isinstance(item, MmapEvent):
                            mappings.add_event(item)
                        else:
                            sample_ranges.append((item, mappings.get_snapshot()))
                for sample_range, snapshot in sample_ranges:
                    unwinder.count_samples(sample_range.start, sample_range.stop, snapshot)

        thread_pool.run_indexed(count_blocks, thread_pool.thread_count)
        return unwinders

    def create_unwinder(self, scanner: SampleScanner) -> Unwinder:
        options, instructions, segment = self.options, self.binary.instructions, self.binary.code_segments[0]
        depth_limits = {options.csprof_max_context_depth, options.csprof_max_unsymbolized_context_depth} - {UNLIMITED}
        compressor = RecursionCompressor(options.compress_recursion, min(depth_limits, default=UNLIMITED))
        file_offset_bias = instructions.base_address - segment.address + segment.offset
        return Unwinder(instructions, scanner, compressor, self.kind == CONTEXT_SAMPLES, file_offset_bias)

    def merge_unwinders(self, path: str, unwinders: list[Unwinder]) -> None:
        """Add the counts that `unwinders` collected from `path`, and check that they match the binary's code."""
        counts = self.counts
        previous_taken_count, previous_invalid_count = counts.taken_branch_count, counts.invalid_branch_count
        for unwinder in unwinders:
            counts.merge_unwinder_counts(unwinder.contexts, unwinder.range_branches)
            unwinder.accumulate_plain_samples(self.instruction_samples)
        aligned_count = sum(unwinder.aligned_address_count for unwinder in unwinders)
        self.check_alignment(path, aligned_count, sum(unwinder.misaligned_address_count for unwinder in unwinders))
        invalid_count = counts.invalid_branch_count - previous_invalid_count
        taken_count = counts.taken_branch_count - previous_taken_count
        self.check_mismatch_ratio(path, invalid_count, taken_count, "branches do not match the instructions")

    def check_alignment(self, path: str, aligned_count: int, misaligned_count: int) -> None:
        address_count = aligned_count + misaligned_count
        self.check_mismatch_ratio(path, misaligned_count, address_count, "addresses are not at instruction boundaries")

    def check_mismatch_ratio(self, path: str, mismatch_count: int, total_count: int, description: str) -> None:
        """Add a warning or raise FormatError if `mismatch_count` is too large a fraction of `total_count`."""
        message = f"{mismatch_count / max(total_count, 1):.0%} of the {description} in {self.binary.path}"
        if mismatch_count > MISMATCH_ERROR_RATIO * total_count:
            raise FormatError(f"the samples are from a different binary or a different build: {message}")
        if mismatch_count > MISMATCH_WARNING_RATIO * total_count:
            self.warnings.append(f"{path}: {message}; the samples may be from a different build")

    def convert_plain_samples(self) -> None:
        """Estimate range and branch counts from the plain samples of all files."""
        self.counts.estimate_from_plain_samples(self.instruction_samples)
        functions, function_indexes = self.binary.functions, self.binary.instructions.function_index
        unprobed_count = sum(
            sample_count
            for instruction, sample_count in enumerate(self.instruction_samples)
            if sample_count and ((index := function_indexes[instruction]) == NO_FUNCTION or not functions[index].guids)
        )
        self.unattributed += Counter({NO_PROBES_REASON: unprobed_count})

    def encode_unsymbolized_profile(self) -> bytes:
        """Return the counts in the format that `--unsymbolized-profile` reads."""
        contexts = export_counts(self.counts, OffsetTranslator(self.binary, self.options))
        return format_unsymbolized_profile(self.kind == CONTEXT_SAMPLES, contexts).encode()
