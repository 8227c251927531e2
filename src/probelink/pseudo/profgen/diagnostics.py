"""The messages that explain why samples could not be attributed to the binary."""

import os

from probelink.formats.perf.script import NO_SAMPLES_MESSAGE, PerfScriptReader
from probelink.pseudo.profgen.unwinder import (
    IN_KERNEL,
    IN_PROLOGUE_OR_EPILOGUE,
    MISALIGNED,
    NO_BRANCH_RECORDS,
    NO_CALL_STACK,
    OUTSIDE_BINARY,
)
lazy from probelink.pseudo.profgen.mappings import MappingTable

# These are the keys of `Samples.unattributed`.
REASONS_BY_STATUS = {
    IN_KERNEL: "in the kernel",
    OUTSIDE_BINARY: "in other files or in stubs",
    MISALIGNED: "inside an instruction",
    IN_PROLOGUE_OR_EPILOGUE: "in a prologue or an epilogue, where the call stack is unreliable",
    NO_BRANCH_RECORDS: "without branch records",
    NO_CALL_STACK: "without a call stack",
}
NO_PROBES_REASON = "in functions without probes"


def format_no_samples_error(reader: PerfScriptReader, mappings: MappingTable, status_counts: list[int]) -> str:
    """Return the most likely reason why no sample from `reader` was attributed to the binary."""
    binary_name = os.path.basename(mappings.binary.path)
    if not sum(status_counts):
        return NO_SAMPLES_MESSAGE
    if reader.has_stacks and not reader.has_branches and mappings.has_mmap_event:
        return (
            f"no sample is in {binary_name}: perf may have printed call stacks as file offsets; "
            "run `perf script` with -G"
        )
    if mappings.has_mmap_event or status_counts[IN_PROLOGUE_OR_EPILOGUE] or status_counts[NO_CALL_STACK]:
        reasons = ", ".join(
            f"{status_counts[status]:,} {reason}"
            for status, reason in REASONS_BY_STATUS.items()
            if status_counts[status]
        )
        return f"the samples are from a different binary, or too few are in {binary_name}; not attributed: {reasons}"
    if mappings.other_paths:
        paths = ", ".join(mappings.other_paths)
        return (
            f"the samples are from a different binary: no mmap event maps {binary_name}; "
            f"the mapped files include {paths}"
        )
    return f"no sample is in {binary_name}: the samples are from a different binary, or --show-mmap-events was not used"
