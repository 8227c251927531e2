"""Checks that the sizes, addresses and counts of the output fit in their fields, and within the limits of dyld."""

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.segments import OutputSection, Segment

FILE_OFFSET_BITS = 32
ADDRESS_BITS = {4: 32, 8: 63}  # by word size; the tables hold addresses as signed integers
MAX_SEGMENT_COUNT = 255  # the fixups identify a segment by one byte
# By word size, the bits in which dyld stores the size of the thread-local data.
THREAD_LOCAL_SIZE_BITS = {4: 31, 8: 32}
MAX_WATCHOS_THREAD_LOCAL_OFFSET = 0xFFFF  # a 32-bit dyld stores the offset of a variable in 16 bits


def check_field_width(field_name: str, value: int, bit_count: int, hint: str = "") -> None:
    """Raise ProbelinkError if `value` needs more than `bit_count` bits. The message ends with `hint`, if any."""
    if value >> bit_count:
        message = f"the output is too large: {field_name} {value:#x} does not fit in {bit_count} bits"
        raise ProbelinkError(f"{message}; {hint}" if hint else message)


def check_file_offset(file_offset: int, hint: str = "") -> None:
    check_field_width("file offset", file_offset, FILE_OFFSET_BITS, hint)


def check_sections(sections: list[OutputSection], word_size: int) -> None:
    """Check the number of `sections` and the size of each."""
    if len(sections) > macho.MAX_SECT:
        raise ProbelinkError(f"the output would have {len(sections)} sections; Mach-O allows {macho.MAX_SECT}")
    for section in sections:
        check_field_width(f"section {section.segment_name},{section.name}: size", section.size, ADDRESS_BITS[word_size])


def check_segment_count(segment_count: int) -> None:
    if segment_count > MAX_SEGMENT_COUNT:
        raise ProbelinkError(f"the output would have {segment_count} segments; the limit is {MAX_SEGMENT_COUNT}")


def check_segment_end(segment: Segment, word_size: int) -> None:
    field_name = f"segment {segment.name}: end address" if segment.name else "end address"
    check_field_width(field_name, segment.address + segment.size, ADDRESS_BITS[word_size])


def check_thread_local_size(ctx: LinkContext, sections: list[OutputSection]) -> None:
    """Check that dyld can describe the thread-local data in `sections`, which are in address order."""
    start_address, last_section, word_size = sections[0].address, sections[-1], ctx.target.word_size
    data_size = last_section.address + last_section.size - start_address
    check_field_width("thread-local data size", data_size, THREAD_LOCAL_SIZE_BITS[word_size])
    if word_size == 4 and ctx.options.platform == macho.PLATFORM_WATCHOS and len(last_section.atoms):
        last_atom = last_section.atoms[len(last_section.atoms) - 1]
        offset = last_section.address + ctx.tables.atoms.output_offset[last_atom] - start_address
        if offset > MAX_WATCHOS_THREAD_LOCAL_OFFSET:
            ctx.warn(
                f"{ctx.format_location(last_atom, 0)}: the thread-local offset {offset:#x} does not fit in "
                f"the 16 bits that dyld keeps on {ctx.target.name}"
            )
