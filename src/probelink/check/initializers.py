"""Rules for the initializers, the terminators and the thread-local variables that dyld sets up."""

from array import array

from probelink.check import scans
from probelink.check.findings import DYLD_REFUSES, Violations, define_rule
from probelink.check.fixups import Pointers
from probelink.check.subject import RangeSet, Subject, format_section
from probelink.formats.macho import constants as macho
from probelink.formats.macho.image import Section

INITIALIZER_SECTION = define_rule("initializer-section", DYLD_REFUSES)
INITIALIZER_ADDRESS = define_rule("initializer-address", "dyld refuses the image, or crashes when it calls the address")
INITIALIZER_TYPE = define_rule("initializer-type", "dyld calls none of these functions", "warning")
THREAD_LOCAL_DESCRIPTORS = define_rule("thread-local-descriptors", "dyld refuses the image, or an access crashes")
THREAD_LOCAL_OFFSET = define_rule("thread-local-offset", DYLD_REFUSES)
THREAD_LOCAL_FLAG = define_rule("thread-local-flag", "the first access to a thread-local variable aborts the process")

POINTER_TYPES = (macho.S_MOD_INIT_FUNC_POINTERS, macho.S_MOD_TERM_FUNC_POINTERS)
INITIALIZER_NAMES = ("__mod_init_func", "__mod_term_func", "__init_offsets")
TEMPLATE_TYPES = (macho.S_THREAD_LOCAL_REGULAR, macho.S_THREAD_LOCAL_ZEROFILL)
OFFSET_SIZE = 4
DESCRIPTOR_WORDS = 3  # the accessor function, the key, and the offset in the template
MAX_TEMPLATE_SIZE = 0xFFFF_FFFF


def check_initializers(subject: Subject, pointers: Pointers) -> Violations:
    word_size = subject.image.word_size
    for body in subject.image.get_command_bodies(macho.LC_ROUTINES, macho.LC_ROUTINES_64):
        address = int.from_bytes(body[:word_size], "little")
        if address - subject.base_address not in subject.code_ranges:
            yield INITIALIZER_ADDRESS.report(f"the LC_ROUTINES initializer {address:#x} is not in executable code")
    writable_ranges = RangeSet(subject.list_segment_ranges(macho.VM_PROT_WRITE, macho.VM_PROT_WRITE))
    for section in subject.sections:
        name, entry_size = format_section(section), word_size if section.type in POINTER_TYPES else OFFSET_SIZE
        if section.type not in (*POINTER_TYPES, macho.S_INIT_FUNC_OFFSETS):
            if section.name in INITIALIZER_NAMES:
                yield INITIALIZER_TYPE.report(f"{name} has section type {section.type:#x}")
        elif section.size % entry_size or section.address % entry_size:
            yield INITIALIZER_SECTION.report(
                f"{name} has address {section.address:#x} and size {section.size}, not multiples of {entry_size}"
            )
        elif section.type in POINTER_TYPES:
            yield from check_initializer_pointers(subject, pointers, section)
        elif section.address - subject.base_address in writable_ranges:
            yield INITIALIZER_SECTION.report(f"{name} has initializer offsets, but is in a writable segment")
        elif not subject.is_encrypted:
            offsets = subject.read_words(section, OFFSET_SIZE)
            if (row := subject.code_ranges.find_outside(offsets)) != scans.NOT_FOUND:
                yield INITIALIZER_ADDRESS.report(f"entry {row} of {name}, {offsets[row]:#x}, is not in executable code")


def check_initializer_pointers(subject: Subject, pointers: Pointers, section: Section) -> Violations:
    start = section.address - subject.base_address
    for index, offset in enumerate(range(start, start + section.size, subject.image.word_size)):
        target = pointers.read_target(offset)
        if target is None or target not in subject.code_ranges:
            value = "an import or null" if target is None else subject.format_offset(target)
            yield INITIALIZER_ADDRESS.report(
                f"entry {index} of {format_section(section)}, {value}, is not in the image's executable code"
            )
            return


def check_thread_locals(subject: Subject, pointers: Pointers) -> Violations:
    sections = [section for section in subject.sections if section.type == macho.S_THREAD_LOCAL_VARIABLES]
    if not sections:
        return
    if not subject.image.flags & macho.MH_HAS_TLV_DESCRIPTORS:
        yield THREAD_LOCAL_FLAG.report(f"the header flags {subject.image.flags:#x} lack MH_HAS_TLV_DESCRIPTORS")
    templates = [section for section in subject.sections if section.type in TEMPLATE_TYPES]
    template_size = templates[-1].address + templates[-1].size - templates[0].address if templates else 0
    if not 0 <= template_size <= MAX_TEMPLATE_SIZE:
        yield THREAD_LOCAL_OFFSET.report(f"the thread-local data has size {template_size:#x}, not less than 4 GiB")
        return
    for section in sections:
        yield from check_descriptors(subject, pointers, section, template_size)


def check_descriptors(subject: Subject, pointers: Pointers, section: Section, template_size: int) -> Violations:
    name, descriptor_size = format_section(section), DESCRIPTOR_WORDS * subject.image.word_size
    if section.size % descriptor_size:
        yield THREAD_LOCAL_DESCRIPTORS.report(f"{name} has size {section.size}, not a multiple of {descriptor_size}")
        return
    words = subject.read_words(section, subject.image.word_size)
    offsets = memoryview(array("q", words[DESCRIPTOR_WORDS - 1 :: DESCRIPTOR_WORDS]))
    start = section.address - subject.base_address
    descriptors = memoryview(array("q", range(start, start + len(offsets) * descriptor_size, descriptor_size)))
    if pointers.lists_binds and (row := scans.find_absent(descriptors, pointers.sorted_offsets)) != scans.NOT_FOUND:
        yield THREAD_LOCAL_DESCRIPTORS.report(f"descriptor {row} of {name} does not start with a function pointer")
    elif (row := RangeSet([(0, template_size + 1)]).find_outside(offsets)) != scans.NOT_FOUND:
        yield THREAD_LOCAL_OFFSET.report(
            f"descriptor {row} of {name} has offset {offsets[row]:#x}, in {template_size:#x} bytes of thread-local data"
        )
