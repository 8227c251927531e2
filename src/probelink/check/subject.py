"""The image that is being checked, with the derived values that several families of rules need."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property

from probelink.check import scans
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.dylib import read_command_string
from probelink.formats.macho.dylib_use import read_use_flags
from probelink.formats.macho.image import Image, Section, Segment
from probelink.formats.macho.releases import Epoch, get_epoch
from probelink.formats.macho.versions import VERSION_MIN_COMMANDS, format_version, get_platform_name, infer_platform
from probelink.named_tuples import NamedTuple

DYLIB_COMMANDS = (macho.LC_LOAD_DYLIB, macho.LC_LOAD_WEAK_DYLIB, macho.LC_REEXPORT_DYLIB, macho.LC_LOAD_UPWARD_DYLIB)
ENCRYPTION_COMMANDS = (macho.LC_ENCRYPTION_INFO, macho.LC_ENCRYPTION_INFO_64)
VERSION_MIN_PLATFORMS = {command_type: platform for platform, command_type in VERSION_MIN_COMMANDS.items()}
# The macOS version that dyld assumes for an image without a version command.
IMPLICIT_VERSIONS = {macho.CPU_TYPE_X86_64: 0x0A0500, macho.CPU_TYPE_I386: 0x0A0500, macho.CPU_TYPE_ARM64: 0x0B0000}
ARM64_CPU_TYPES = (macho.CPU_TYPE_ARM64, macho.CPU_TYPE_ARM64_32)


class BuildVersion(NamedTuple):
    platform: int
    minimum_version: int
    sdk_version: int


class Dependency(NamedTuple):
    install_name: str
    is_weak: bool
    is_reexported: bool


class RangeSet:
    """A union of half-open ranges of integers."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        bounds = array("q")
        for start, end in sorted(ranges):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], end)
            elif start < end:
                bounds.extend((start, end))
        self.bounds = memoryview(bounds)

    def __contains__(self, value: int) -> bool:
        return bool(bisect_right(self.bounds, value) & 1)

    def find_outside(self, values: memoryview) -> int:
        """Return the first row of `values` that is not in this set, or NOT_FOUND."""
        return scans.find_outside(values, self.bounds, values, 0, False)

    def find_flagged_outside(self, values: memoryview, flags: memoryview, mask: int, *, is_set: bool = True) -> int:
        """Like `find_outside`, for the rows whose `flags` have a bit of `mask`, or have none if not `is_set`."""
        return scans.find_outside(values, self.bounds, flags, mask, is_set)


def get_page_size(image: Image) -> int:
    return 0x4000 if image.cputype in ARM64_CPU_TYPES or image.architecture == "armv7k" else 0x1000


def format_section(section: Section) -> str:
    return f"section {section.segment},{section.name}"


def read_build_versions(image: Image) -> list[BuildVersion]:
    versions = []
    for command_type, body in image.commands:
        if command_type == macho.LC_BUILD_VERSION:
            versions.append(BuildVersion(*records.BUILD_VERSION.unpack_from(body)[:3]))
        elif platform := VERSION_MIN_PLATFORMS.get(command_type):
            minimum_version, sdk_version = records.VERSION_MIN.unpack_from(body)
            if platform == macho.PLATFORM_MACOS:  # the first version of the command had no SDK field
                sdk_version = sdk_version or minimum_version
            versions.append(BuildVersion(infer_platform(platform, image.cputype), minimum_version, sdk_version))
    return versions


def read_dependency(command_type: int, body: memoryview) -> Dependency:
    flags = read_use_flags(command_type, body)
    is_weak, is_reexported = bool(flags & macho.DYLIB_USE_WEAK_LINK), bool(flags & macho.DYLIB_USE_REEXPORT)
    return Dependency(read_command_string(body), is_weak and not is_reexported, is_reexported)


class Subject:
    """An executable, dylib or bundle whose load commands have valid sizes.

    The properties that use image offsets, which are relative to the Mach-O header, also require valid segments.
    """

    def __init__(self, image: Image) -> None:
        self.image = image
        self.is_executable = image.filetype == macho.MH_EXECUTE
        self.build_versions = read_build_versions(image)
        implicit_version = IMPLICIT_VERSIONS.get(image.cputype, 0)
        default = BuildVersion(macho.PLATFORM_MACOS if implicit_version else 0, implicit_version, implicit_version)
        # A zippered image follows the rules for macOS, which has the lowest platform number.
        self.platform, self.minimum_version, self.sdk_version = min(self.build_versions, default=default)
        self.sdk_epoch = get_epoch(self.platform, self.sdk_version)
        self.dependencies = [read_dependency(*command) for command in image.commands if command[0] in DYLIB_COMMANDS]
        self.max_library_ordinal = max(1, len(self.dependencies))  # dyld adds libSystem if there is no library
        # A segment without memory and protections, such as Go's __DWARF, is only data in the file.
        self.mapped_segments = [segment for segment in image.segments if segment.size or segment.protection]
        self.text_segment = self.find_segment("__TEXT")
        self.base_address = self.text_segment.address if self.text_segment else 0
        self.is_encrypted = any(any(body[8:12]) for body in image.get_command_bodies(*ENCRYPTION_COMMANDS))

    def find_segment(self, segment_name: str) -> Segment | None:
        return next((segment for segment in self.image.segments if segment.name == segment_name), None)

    def find_section(self, section_name: str) -> Section | None:
        return next((section for section in self.sections if section.name == section_name), None)

    def is_enforced(self, epoch: Epoch, executable_epoch: Epoch = 0) -> bool:
        """Return whether dyld applies a rule that starts with the SDK of `epoch`, or `executable_epoch` if later."""
        return self.sdk_epoch >= (max(epoch, executable_epoch) if self.is_executable else epoch)

    def format_sdk(self) -> str:
        return f"{get_platform_name(self.platform)} SDK {format_version(self.sdk_version)}"

    def format_offset(self, image_offset: int) -> str:
        return f"{self.base_address + image_offset:#x}"

    @cached_property
    def sections(self) -> list[Section]:
        """The nonempty sections of the mapped segments."""
        return [section for segment in self.mapped_segments for section in segment.sections if section.size]

    @cached_property
    def file_backed_segments(self) -> list[Segment]:
        segments = (segment for segment in self.mapped_segments if segment.file_size)
        return sorted(segments, key=lambda segment: segment.address)

    @cached_property
    def code_ranges(self) -> RangeSet:
        """The image offsets of the executable segments, without the header and the load commands."""
        return RangeSet(
            (start or self.image.commands_end, end)
            for start, end in self.list_segment_ranges(macho.VM_PROT_EXECUTE, macho.VM_PROT_EXECUTE)
        )

    def list_segment_ranges(self, mask: int, protection: int, last_size: int = 1) -> list[tuple[int, int]]:
        """Return the image offsets at which `last_size` bytes fit in a segment whose `mask` bits are `protection`."""
        return [
            (segment.address - self.base_address, segment.address - self.base_address + segment.size - last_size + 1)
            for segment in self.mapped_segments
            if segment.protection and segment.protection & mask == protection
        ]

    def read_memory(self, address: int, size: int) -> memoryview:
        """Return up to `size` bytes that the file maps at `address`. The result ends where the segment's data does."""
        index = bisect_right(self.file_backed_segments, address, key=lambda segment: segment.address) - 1
        if index < 0:
            return self.image.data[:0]
        segment = self.file_backed_segments[index]
        return self.image.data[segment.offset : segment.offset + segment.file_size][address - segment.address :][:size]

    def read_words(self, section: Section, word_size: int) -> memoryview:
        """Return the contents of `section` as a column of 64-bit integers, one for each `word_size` bytes."""
        contents = self.read_memory(section.address, section.size)
        contents = contents[: len(contents) - len(contents) % word_size]
        return contents.cast("q") if word_size == 8 else memoryview(array("q", contents.cast("I")))
