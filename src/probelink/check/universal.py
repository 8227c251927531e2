"""Rules for the header of a universal file."""

from probelink.check.findings import Violations, define_rule
from probelink.check.segments import describe_overlaps
from probelink.check.subject import get_page_size
from probelink.errors import FormatError
from probelink.formats.macho.image import Image
from probelink.formats.macho.universal import FAT_HEADER, get_architecture_name, read_slice_table
from probelink.named_tuples import NamedTuple

UNIVERSAL_HEADER = define_rule("universal-header", "the kernel and dyld refuse the file")
SLICE_ALIGNMENT = define_rule("slice-alignment", "the kernel and dyld refuse the file")

MAX_SLICES = 16


class Slice(NamedTuple):
    cputype: int
    cpusubtype: int
    offset: int
    size: int

    @property
    def architecture(self) -> str:
        return get_architecture_name(self.cputype, self.cpusubtype)


def read_slices(data: memoryview) -> list[Slice]:
    table = read_slice_table(data)
    if not 1 <= len(table) <= MAX_SLICES:
        raise FormatError(f"nfat_arch is {len(table)}, not between 1 and {MAX_SLICES}")
    return [Slice(*entry) for entry in table]


def check_slice_table(slices: list[Slice]) -> Violations:
    if len({(entry.cputype, entry.cpusubtype) for entry in slices}) < len(slices):
        names = ", ".join(entry.architecture for entry in slices)
        yield UNIVERSAL_HEADER.report(f"an architecture has several slices: {names}")
    ranges = [(entry.offset, entry.offset + entry.size, f"the {entry.architecture} slice") for entry in slices]
    yield from map(UNIVERSAL_HEADER.report, describe_overlaps([(0, FAT_HEADER.size, "the header"), *ranges]))


def check_slice(entry: Slice, image: Image, *, is_mapped: bool) -> Violations:
    if entry.architecture != image.architecture:
        yield UNIVERSAL_HEADER.report(f"the header lists this {image.architecture} slice as {entry.architecture}")
    if is_mapped and entry.offset % (page_size := get_page_size(image)):
        yield SLICE_ALIGNMENT.report(f"the slice is at offset {entry.offset:#x}, not a multiple of {page_size:#x}")
