"""llvm-profgen's unsymbolized profile format: counts of address ranges and branches, optionally per calling context."""

import re
lazy from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.named_tuples import NamedTuple

type CountRecord = tuple[int, int, int]  # the start and end of a range, or the source and target of a branch; its count

CONTEXT_LINE = re.compile(r"\[((?:0x[0-9a-fA-F]{1,16}(?: @ )?)*)\]")
RECORD_COUNT_LINE = re.compile(r"[0-9]{1,15}")
RANGE_LINE = re.compile(r"([0-9a-fA-F]{1,16})-([0-9a-fA-F]{1,16}):([0-9]{1,14})")
BRANCH_LINE = re.compile(r"([0-9a-fA-F]{1,16})->([0-9a-fA-F]{1,16}):([0-9]{1,14})")
MAX_QUOTED_LENGTH = 60  # the maximum number of characters of a malformed line that an error message quotes


class ContextCounts(NamedTuple):
    """The counts of one calling context."""

    call_addresses: list[int]  # outermost first
    ranges: list[CountRecord]
    branches: list[CountRecord]


def parse_unsymbolized_profile(text: str) -> tuple[bool, list[ContextCounts]]:
    """Return whether the profile in `text` has calling contexts, and the counts of each context."""
    numbered_lines = enumerate(map(str.strip, text.split("\n")), 1)
    remaining_lines = [(line_number, line) for line_number, line in numbered_lines if line][::-1]
    has_contexts = bool(remaining_lines) and remaining_lines[-1][1].startswith("[")

    def consume_line(pattern: re.Pattern[str], description: str) -> re.Match[str]:
        if not remaining_lines:
            raise FormatError(f"truncated unsymbolized profile: expected {description}, found the end of the file")
        line_number, line = remaining_lines.pop()
        if not (match := pattern.fullmatch(line)):
            excerpt = line[:MAX_QUOTED_LENGTH]
            raise FormatError(
                f"line {line_number}: expected {description} in an unsymbolized profile, found {excerpt!r}"
            )
        return match

    def parse_context() -> list[int]:
        context = consume_line(CONTEXT_LINE, "a calling context")[1]
        return [int(address, 16) for address in context.replace(" @ ", "").split("0x")[1:]]

    def parse_records(pattern: re.Pattern[str], description: str) -> list[CountRecord]:
        record_count = int(consume_line(RECORD_COUNT_LINE, "a record count")[0])
        matches = (consume_line(pattern, description) for _ in range(record_count))
        return [(int(match[1], 16), int(match[2], 16), int(match[3])) for match in matches]

    contexts = []
    while remaining_lines:
        call_addresses = parse_context() if has_contexts else []
        ranges = parse_records(RANGE_LINE, "a range record")
        contexts.append(ContextCounts(call_addresses, ranges, parse_records(BRANCH_LINE, "a branch record")))
    return has_contexts, contexts


def format_unsymbolized_profile(has_contexts: bool, contexts: list[ContextCounts]) -> str:
    def generate_lines() -> Iterator[str]:
        indent = "  " if has_contexts else ""
        for label, counts in sorted((" @ ".join(map(hex, counts.call_addresses)), counts) for counts in contexts):
            if has_contexts:
                yield f"[{label}]\n"
            for records, separator in (counts.ranges, "-"), (counts.branches, "->"):
                yield f"{indent}{len(records)}\n"
                yield from (f"{indent}{start:x}{separator}{end:x}:{count}\n" for start, end, count in records)

    return "".join(generate_lines())
