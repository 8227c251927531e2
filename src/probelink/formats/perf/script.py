"""Streams the output of `perf script`: detects its layout, and splits it into mmap events and ranges of samples."""

import os
import re
lazy from io import BufferedIOBase

from probelink.errors import FormatError
from probelink.files import BYTE_ORDER_MARK
from probelink.formats.perf.samples import PADDING_SIZE
from probelink.named_tuples import NamedTuple

SCRIPT_COMMAND = "perf script --show-mmap-events -F ip,brstack"
NO_SAMPLES_MESSAGE = f"the file contains no samples in the format of `{SCRIPT_COMMAND}`"
PERF_DATA_MAGIC = b"PERFILE"
BLOCK_SIZE = 1 << 19
BUFFER_SIZE = BLOCK_SIZE + PADDING_SIZE
LAYOUT_WINDOW_SIZE = 1 << 16  # the number of bytes from which the layout is detected
MAX_PREAMBLE_SIZE = 1 << 26  # the maximum number of bytes before the first sample

MMAP_EVENT = re.compile(
    rb"PERF_RECORD_MMAP2? (?P<pid>-?\d{1,10})/-?\d+: "
    rb"\[(?P<address>0x[0-9a-f]{1,16})\((?P<size>0x[0-9a-f]{1,16})\) @ (?P<offset>0x[0-9a-f]{1,16}|0)"
    rb"(?: <(?P<build_id>[0-9a-f]+)>)?[^\]]{0,80}\]: (?P<protection>[-a-z]+) (?P<path>.*)"
)
SAMPLE_LINE = re.compile(rb"^[ \t]*(?:[0-9a-f]{1,16}(?:[ \t\r]*$|[ \t]+0x)|0x)", re.MULTILINE)
BRANCH_RECORD = re.compile(rb"0x[0-9a-f]{1,16}/0x[0-9a-f]{1,16}/")
FRAME_BEFORE_BRANCHES = re.compile(rb"^[ \t]+[0-9a-f]{1,16}[ \t\r]*\n[ \t]*0x", re.MULTILINE)
FRAME_LINE = re.compile(rb"^ *\t *[0-9a-f]", re.MULTILINE)
NUMBER_LINE = re.compile(rb"(?P<indent>[ \t]*)[0-9a-f]+\s*")


class MmapEvent(NamedTuple):
    """An executable mapping of a file in one process."""

    pid: int
    address: int
    size: int
    file_offset: int
    build_id: str  # empty unless recorded with --buildid-mmap
    path: str


def parse_mmap_event(line: bytes | bytearray) -> MmapEvent | None:
    """Return the mmap event in `line`, or None if there is none or its mapping is not executable."""
    if not (match := MMAP_EVENT.search(line)) or b"x" not in match["protection"]:
        return None
    address, size, file_offset = (int(match[group], 16) for group in ("address", "size", "offset"))
    path = os.fsdecode(bytes(match["path"])).strip().removesuffix(" (deleted)")
    return MmapEvent(int(match["pid"]), address, size, file_offset, (match["build_id"] or b"").decode(), path)


class PerfScriptReader:
    """Reads a file or a pipe in a single pass, one block at a time."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self.stream = stream
        self.is_truncated = False  # whether the last line is unterminated
        self.pending_bytes, first_sample_offset = read_preamble(stream)  # bytes that were read ahead
        window = bytes(self.pending_bytes[first_sample_offset : first_sample_offset + LAYOUT_WINDOW_SIZE])
        self.has_branches = bool(BRANCH_RECORD.search(window))
        self.has_stacks = bool((FRAME_BEFORE_BRANCHES if self.has_branches else FRAME_LINE).search(window))

    def read_block(self, buffer: bytearray) -> list[range | MmapEvent] | None:
        """Read the next block into `buffer`, which must have BUFFER_SIZE bytes.

        Return the block's mmap events and byte ranges of complete samples in input order, or None at end of file.
        """
        size = min(len(self.pending_bytes), BLOCK_SIZE)
        buffer[:size] = self.pending_bytes[:size]
        del self.pending_bytes[:size]
        size += self.stream.readinto(memoryview(buffer)[size:BLOCK_SIZE])
        if not size:
            return None
        if size < BLOCK_SIZE:
            return split_block(buffer, self.terminate_last_line(buffer, size))
        end = self.find_last_sample_boundary(buffer)
        self.pending_bytes[:0] = buffer[end:size]
        return split_block(buffer, end)

    def find_last_sample_boundary(self, buffer: bytearray) -> int:
        """Return the end offset of the last sample in `buffer` that cannot continue in the next block."""
        end = buffer.rfind(b"\n", 0, BLOCK_SIZE) + 1
        while end:
            start = buffer.rfind(b"\n", 0, end - 1) + 1
            match = NUMBER_LINE.fullmatch(buffer, start, end)
            is_frame_or_repeat_count = match and (self.has_stacks or (self.has_branches and not match["indent"]))
            if not is_frame_or_repeat_count:
                return end
            end = start
        raise FormatError(f"a sample is longer than {BLOCK_SIZE >> 10} KiB; expected the output of `{SCRIPT_COMMAND}`")

    def terminate_last_line(self, buffer: bytearray, size: int) -> int:
        """Terminate the last line of `buffer[:size]` after its last complete branch record, and return the new size."""
        start = buffer.rfind(b"\n", 0, size) + 1
        self.is_truncated = bool(buffer[start:size].strip())
        end = max((branch.end() for branch in BRANCH_RECORD.finditer(buffer, start, size)), default=start)
        buffer[end] = ord("\n")
        return end + 1


def read_preamble(stream: BufferedIOBase) -> tuple[bytearray, int]:
    """Read `stream` to one layout window past its first sample. Return the bytes and the offset of that sample."""
    text = bytearray(stream.read(LAYOUT_WINDOW_SIZE).removeprefix(BYTE_ORDER_MARK))
    if text.startswith(PERF_DATA_MAGIC):
        raise FormatError("the input is a perf.data file, not a perf script: pass it with --perfdata")
    if b"\0" in text:
        raise FormatError("not a perf script: it contains NUL bytes, so it may be a binary or UTF-16 file")
    search_offset = 0
    while not (first_sample := SAMPLE_LINE.search(text, search_offset)):
        search_offset = text.rfind(b"\n") + 1
        if len(text) > MAX_PREAMBLE_SIZE or not (chunk := stream.read(len(text) + 1)):
            raise FormatError(NO_SAMPLES_MESSAGE)
        text += chunk
    return text + stream.read(LAYOUT_WINDOW_SIZE), first_sample.start()


def split_block(buffer: bytearray, size: int) -> list[range | MmapEvent]:
    """Split `buffer[:size]` at each PERF_RECORD line, and return the mmap events and the ranges between the lines."""
    items: list[range | MmapEvent] = []
    range_start = line_end = 0
    # No sample contains an underscore, and a single byte is the fastest pattern to search for.
    while (underscore_offset := buffer.find(b"_", line_end, size)) >= 0:
        line_start = buffer.rfind(b"\n", 0, underscore_offset) + 1
        line_end = buffer.find(b"\n", underscore_offset) + 1
        if b"PERF_RECORD_" in (line := buffer[line_start:line_end]):
            items += filter(None, [range(range_start, line_start), parse_mmap_event(line)])
            range_start = line_end
    return [*items, range(range_start, size)]
