"""Tracks the runtime addresses of the profiled binary, from perf's mmap events."""

import os
from array import array
from bisect import bisect_left, bisect_right

from probelink.errors import FormatError
from probelink.pseudo.profgen.profiled_binary import USER_SPACE_END, ProfiledBinary
lazy from probelink.columns.types import I64s
lazy from probelink.formats.binary import Binary, Segment
lazy from probelink.formats.perf.script import MmapEvent

MAX_OTHER_PATH_COUNT = 4
PERF_BUILD_ID_SIZE = 20


def has_same_file_name(image: Binary, path: str) -> bool:
    """Return whether `path` has the base name of `image`. The directory may differ on the machine that was sampled."""
    return os.path.basename(path) in (os.path.basename(image.path), os.path.basename(os.path.realpath(image.path)))


def has_same_build_id(image: Binary, build_id: str) -> bool:
    """Return whether `image` has `build_id`, which perf truncates and may pad with zeros to PERF_BUILD_ID_SIZE."""
    digit_count = 2 * PERF_BUILD_ID_SIZE
    return build_id.ljust(digit_count, "0") == image.build_id[:PERF_BUILD_ID_SIZE].hex().ljust(digit_count, "0")


def create_build_id_error(image: Binary, sampled_path: str, sampled_build_id: str) -> FormatError:
    return FormatError(
        f"the samples are from a different binary: {sampled_path} had build ID {sampled_build_id}, "
        f"but {image.path} has {image.build_id.hex() or 'none'}"
    )


def compute_file_overlap(segment: Segment, event: MmapEvent) -> int:
    """Return the number of file bytes that `segment` and `event` share, which is negative if they are disjoint."""
    overlap_end = min(segment.offset + segment.file_size, event.file_offset + event.size)
    return overlap_end - max(segment.offset, event.file_offset)


class MappingTable:
    """The mappings of the binary in all processes, combined because a sample does not identify its process.

    A new mapping replaces those that it overlaps. Until the first mmap event of the binary, the table holds one mapping
    at the link-time addresses.
    """

    def __init__(self, binary: ProfiledBinary, pid: int | None) -> None:
        self.binary, self.pid = binary, pid
        self.has_mmap_event = False  # whether an mmap event has mapped the binary
        self.other_paths: list[str] = []  # the first few other mapped files, for diagnostics
        base_address = binary.instructions.base_address
        self.starts = array("q", [base_address])
        self.ends = array("q", [base_address + len(binary.instructions.index_by_offset)])
        self.biases = array("q", [base_address])  # a runtime address minus the instruction's offset

    def get_snapshot(self) -> tuple[I64s, I64s, I64s]:
        """Return `starts`, `ends` and `biases`. Later events replace the arrays, so the result does not change."""
        return memoryview(self.starts), memoryview(self.ends), memoryview(self.biases)

    def is_binary_mapping(self, event: MmapEvent) -> bool:
        """Return whether `event` maps the binary. Raise FormatError if only the build ID differs."""
        image = self.binary.image
        is_same_name = has_same_file_name(image, event.path)
        if not event.build_id:
            return is_same_name
        is_same_build = has_same_build_id(image, event.build_id)
        if is_same_name and not is_same_build:
            raise create_build_id_error(image, event.path, event.build_id)
        return is_same_build

    def add_event(self, event: MmapEvent) -> None:
        if self.pid not in (None, event.pid) or max(event.address, event.size, event.file_offset) >= USER_SPACE_END:
            return
        if self.is_binary_mapping(event):
            segment = max(self.binary.code_segments, key=lambda segment: compute_file_overlap(segment, event))
            slide = event.address - event.file_offset + segment.offset - segment.address
            self.insert_mapping(
                event.address, event.address + event.size, slide + self.binary.instructions.base_address
            )
        elif len(self.other_paths) < MAX_OTHER_PATH_COUNT and event.path not in self.other_paths:
            self.other_paths.append(event.path)

    def insert_mapping(self, start: int, end: int, bias: int) -> None:
        if self.has_mmap_event:
            start_index, end_index = bisect_right(self.ends, start), bisect_left(self.starts, end)
        else:
            start_index, end_index = 0, 1
        self.starts, self.ends, self.biases = (
            column[:start_index] + array("q", [value]) + column[end_index:]
            for column, value in ((self.starts, start), (self.ends, end), (self.biases, bias))
        )
        self.has_mmap_event = True
