"""Rules for segments and sections."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from probelink.check.findings import DYLD_REFUSES, KERNEL_REFUSES, Violations, define_rule
from probelink.check.subject import Subject, format_section, get_page_size
from probelink.formats.macho import constants as macho
from probelink.formats.macho.image import Segment
from probelink.formats.macho.releases import FALL_2015, FALL_2019, FALL_2020, FALL_2025

SEGMENT_BOUNDS = define_rule("segment-bounds", DYLD_REFUSES)
TEXT_SEGMENT = define_rule("text-segment", DYLD_REFUSES)
SEGMENT_OVERLAP = define_rule("segment-overlap", DYLD_REFUSES)
SECTION_BOUNDS = define_rule("section-bounds", DYLD_REFUSES)
SECTION_OVERLAP = define_rule("section-overlap", "the program uses the same bytes as two things, and crashes")
SEGMENT_ORDER = define_rule("segment-order", DYLD_REFUSES)
DUPLICATE_SEGMENT = define_rule("duplicate-segment", DYLD_REFUSES)
SEGMENT_ALIGNMENT = define_rule("segment-alignment", "the segment cannot be mapped, so the image is refused")
SEGMENT_PROTECTION = define_rule("segment-protection", DYLD_REFUSES)
MAXIMUM_PROTECTION = define_rule("maximum-protection", "the kernel cannot map the segment as its command requests")
READ_ONLY_FLAG = define_rule("read-only-flag", DYLD_REFUSES)
CODE_PROTECTION = define_rule("code-protection", "the process crashes when it calls that code")
HEADER_PADDING = define_rule("header-padding", "install_name_tool cannot add an rpath or a longer name", "warning")

READ_WRITE = macho.VM_PROT_READ | macho.VM_PROT_WRITE
READ_EXECUTE = macho.VM_PROT_READ | macho.VM_PROT_EXECUTE
ALL_PROTECTIONS = READ_WRITE | READ_EXECUTE
# The initial protection of a standard segment, and the SDKs from which it is required of libraries and executables.
REQUIRED_PROTECTIONS = {
    "__TEXT": (READ_EXECUTE, FALL_2019, FALL_2019),
    "__LINKEDIT": (macho.VM_PROT_READ, FALL_2015, FALL_2025),
    "__DATA": (READ_WRITE, FALL_2025, FALL_2025),
    "__DATA_CONST": (READ_WRITE, FALL_2025, FALL_2025),
}
MAX_ADDRESS = 1 << 62  # no user address space is larger, and differences of lower addresses fit in a column
RPATH_COMMAND_SIZE = 48  # for @executable_path/../Frameworks

type NamedRange = tuple[int, int, str]  # the start, the end and a description


def format_protection(protection: int) -> str:
    letters = "".join(letter if protection >> bit & 1 else "-" for bit, letter in enumerate("rwx"))
    return f"{protection:#x}" if protection & ~ALL_PROTECTIONS else letters


def describe_overlaps(ranges: Iterable[NamedRange]) -> Iterator[str]:
    """Yield a description of each nonempty range that starts within the range before it."""
    for (_, end, name), (start, _, next_name) in pairwise(sorted(item for item in ranges if item[0] < item[1])):
        if start < end:
            yield f"{next_name} starts at {start:#x}, before {name} ends at {end:#x}"


def check_segment_ranges(subject: Subject) -> Violations:
    """Apply the rules without which the contents of the image cannot be located."""
    image, text = subject.image, subject.text_segment
    for segment in image.segments:
        yield from check_segment_bounds(subject, segment)
    if not text:
        yield TEXT_SEGMENT.report("the image has no __TEXT segment")
    elif text.offset or min(text.size, text.file_size) < image.commands_end:
        yield TEXT_SEGMENT.report(
            f"__TEXT has fileoff {text.offset:#x} and filesize {text.file_size:#x}, "
            f"so it does not contain the {image.commands_end:#x} bytes of the header and the load commands"
        )
    memory_ranges = [(item.address, item.address + item.size, f"segment {item.name}") for item in image.segments]
    file_ranges = [(item.offset, item.offset + item.file_size, f"segment {item.name}") for item in image.segments]
    yield from (SEGMENT_OVERLAP.report(f"in memory, {overlap}") for overlap in describe_overlaps(memory_ranges))
    yield from (SEGMENT_OVERLAP.report(f"in the file, {overlap}") for overlap in describe_overlaps(file_ranges))
    section_ranges = [(item.address, item.address + item.size, format_section(item)) for item in subject.sections]
    if text and not text.offset:
        section_ranges.append((text.address, text.address + image.commands_end, "the load command table"))
    yield from map(SECTION_OVERLAP.report, describe_overlaps(section_ranges))


def check_segment_bounds(subject: Subject, segment: Segment) -> Violations:
    name, end, file_size = f"segment {segment.name}", segment.address + segment.size, len(subject.image.data)
    if segment.offset + segment.file_size > file_size:
        yield SEGMENT_BOUNDS.report(f"{name} ends at offset {segment.offset + segment.file_size}, of {file_size} bytes")
    if end > min(MAX_ADDRESS, 1 << 8 * subject.image.word_size):
        yield SEGMENT_BOUNDS.report(f"{name} ends at {end:#x}, beyond the address space")
    if not segment.size and not segment.protection:
        return
    if segment.file_size > segment.size:
        yield SEGMENT_BOUNDS.report(f"{name} has filesize {segment.file_size:#x}, above its vmsize {segment.size:#x}")
    max_end = end if subject.is_enforced(FALL_2020) else MAX_ADDRESS
    for section in segment.sections:
        if section.address < segment.address or section.address + section.size > max_end:
            yield SECTION_BOUNDS.report(
                f"{format_section(section)} at {section.address:#x}, of size {section.size:#x}, "
                f"is outside its segment, {segment.address:#x} to {end:#x}"
            )


def check_segments(subject: Subject) -> Violations:
    yield from check_segment_order(subject)
    for segment in subject.mapped_segments:
        yield from check_protections(subject, segment)
        page_size = get_page_size(subject.image)
        if segment.file_size and (segment.offset % page_size or (segment.address - subject.base_address) % page_size):
            yield SEGMENT_ALIGNMENT.report(
                f"segment {segment.name} has vmaddr {segment.address:#x} and fileoff {segment.offset:#x}, "
                f"but the page size of {subject.image.architecture} is {page_size:#x}"
            )
    yield from check_read_only_flags(subject)
    yield from check_header_padding(subject)


def check_segment_order(subject: Subject) -> Violations:
    image = subject.image
    if subject.is_enforced(FALL_2025):
        for name, segment_count in Counter(segment.name for segment in image.segments).items():
            if segment_count > 1:
                yield DUPLICATE_SEGMENT.report(f"{segment_count} segments are named {name}")
    if not subject.is_enforced(FALL_2019, FALL_2025):
        return
    has_fixed_addresses = (
        subject.is_executable and image.cputype == macho.CPU_TYPE_X86_64 and not image.flags & macho.MH_PIE
    )
    for previous, segment in pairwise(image.segments[:-1]):  # dyld exempts the last segment
        description = f"segment {segment.name} follows {previous.name} in the load commands, but has the lower"
        if segment.file_size and segment.offset < previous.offset:
            yield SEGMENT_ORDER.report(f"{description} fileoff {segment.offset:#x}")
        elif segment.address < previous.address and not has_fixed_addresses:
            yield SEGMENT_ORDER.report(f"{description} vmaddr {segment.address:#x}")


def check_protections(subject: Subject, segment: Segment) -> Violations:
    description = f"segment {segment.name} has initprot {format_protection(segment.protection)}"
    required, *epochs = REQUIRED_PROTECTIONS.get(segment.name, (segment.protection & ALL_PROTECTIONS, 0, 0))
    if segment.protection & ~ALL_PROTECTIONS or (segment.protection != required and subject.is_enforced(*epochs)):
        yield SEGMENT_PROTECTION.report(f"{description}, not {format_protection(required)}")
    elif subject.is_executable and segment is subject.text_segment and segment.protection & required != required:
        yield SEGMENT_PROTECTION.report(f"{description}, which lacks {format_protection(required)}", KERNEL_REFUSES)
    if segment.protection & ALL_PROTECTIONS & ~segment.max_protection:
        message = f"{description}, beyond maxprot {format_protection(segment.max_protection)}"
        if subject.is_executable:
            yield MAXIMUM_PROTECTION.report(message)
        else:
            yield MAXIMUM_PROTECTION.report_warning(
                message, "dyld ignores the maximum, so it does not protect the data"
            )
    if not segment.protection & macho.VM_PROT_EXECUTE:
        for section in segment.sections:
            if section.size and section.flags & macho.S_ATTR_PURE_INSTRUCTIONS:
                yield CODE_PROTECTION.report(f"{format_section(section)} has instructions, but {description}")


def check_read_only_flags(subject: Subject) -> Violations:
    image = subject.image
    names = [segment.name for segment in subject.mapped_segments if segment.flags & macho.SG_READ_ONLY and segment.size]
    if len(names) > 1 and subject.is_executable:
        yield READ_ONLY_FLAG.report(f"several segments have SG_READ_ONLY: {', '.join(names)}", KERNEL_REFUSES)
    segment = subject.find_segment("__DATA_CONST")
    split_info = image.get_command_bodies(macho.LC_SEGMENT_SPLIT_INFO)
    is_for_shared_cache = image.filetype == macho.MH_DYLIB and any(any(body[4:]) for body in split_info)
    if (
        segment
        and not segment.flags & macho.SG_READ_ONLY
        and not is_for_shared_cache
        and subject.is_enforced(FALL_2025)
    ):
        yield READ_ONLY_FLAG.report(f"__DATA_CONST has flags {segment.flags:#x}, without SG_READ_ONLY")


def check_header_padding(subject: Subject) -> Violations:
    """Report a header without room for one more rpath, if __TEXT has that room unused at its end."""
    text = subject.text_segment
    if not text or not (sections := [section for section in text.sections if section.size]):
        return
    padding = min(section.address for section in sections) - text.address - subject.image.commands_end
    unused_size = text.address + text.file_size - max(section.address + section.size for section in sections)
    alignment = 1 << min(max(section.p2align for section in sections), 32)
    if padding < RPATH_COMMAND_SIZE and unused_size >= max(alignment, RPATH_COMMAND_SIZE):
        yield HEADER_PADDING.report(
            f"{padding} bytes follow the load commands, although the last {unused_size} bytes of __TEXT are unused"
        )
