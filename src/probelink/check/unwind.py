"""Rules for __unwind_info, as the unwinder reads it."""

from array import array

from probelink.check import scans
from probelink.check.arm64e import describe_wrong_slot
from probelink.check.findings import Violations, define_rule
from probelink.check.fixups import Pointers
from probelink.check.subject import ARM64_CPU_TYPES, RangeSet, Subject
from probelink.errors import FormatError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.unwind_info import NO_LSDA, UnwindInfoDecoder

EXCEPTIONS_ABORT = "an exception that reaches that code terminates the process"
UNWIND_FORMAT = define_rule("unwind-format", "an exception that reaches the image terminates the process")
UNWIND_ORDER = define_rule("unwind-order", EXCEPTIONS_ABORT)
UNWIND_FUNCTION = define_rule("unwind-function", "the function that the entry is for cannot be unwound", "warning")
UNWIND_PERSONALITY = define_rule("unwind-personality", EXCEPTIONS_ABORT)
UNWIND_LSDA = define_rule("unwind-lsda", EXCEPTIONS_ABORT)
UNWIND_FDE = define_rule("unwind-fde", EXCEPTIONS_ABORT)

DWARF_MODES = {
    **dict.fromkeys(ARM64_CPU_TYPES, macho.UNWIND_ARM64_MODE_DWARF),
    macho.CPU_TYPE_ARM: macho.UNWIND_ARM_MODE_DWARF,
}
MAX_PERSONALITIES = 3


def check_unwind_info(subject: Subject, pointers: Pointers) -> Violations:
    if subject.is_encrypted or not (section := subject.find_section("__unwind_info")):
        return
    decoder = UnwindInfoDecoder(subject.read_memory(section.address, section.size))
    try:
        (functions, encodings, lsdas), personalities = decoder.read_entries(), decoder.read_personalities()
    except FormatError as error:
        yield UNWIND_FORMAT.report(f"__unwind_info: {error}")
        return
    except EOFError:
        yield UNWIND_FORMAT.report(f"__unwind_info: a table extends past the section's {section.size} bytes")
        return

    def describe_entry(row: int) -> str:
        return f"the unwind entry for {subject.format_offset(functions[row])}, with encoding {encodings[row]:#x},"

    if (row := scans.find_descent(functions)) != scans.NOT_FOUND:
        yield UNWIND_ORDER.report(f"{describe_entry(row)} follows that for {subject.format_offset(functions[row - 1])}")
    if (row := subject.code_ranges.find_flagged_outside(functions, encodings, -1)) != scans.NOT_FOUND:
        yield UNWIND_FUNCTION.report(f"{describe_entry(row)} is not in executable code")
    readable_ranges = RangeSet(subject.list_segment_ranges(macho.VM_PROT_READ, macho.VM_PROT_READ))
    if (row := readable_ranges.find_flagged_outside(lsdas, encodings, macho.UNWIND_HAS_LSDA)) != scans.NOT_FOUND:
        problem = "is missing" if lsdas[row] == NO_LSDA else f"at {subject.format_offset(lsdas[row])} is unreadable"
        yield UNWIND_LSDA.report(f"{describe_entry(row)} has an LSDA that {problem}")
    if len(personalities) < MAX_PERSONALITIES:
        # The personality index is in the highest bits but two, so each valid range of encodings occurs four times.
        limit, period = len(personalities) + 1 << macho.UNWIND_PERSONALITY_SHIFT, macho.UNWIND_HAS_LSDA
        valid_encodings = RangeSet((start, start + limit) for start in range(0, 1 << 32, period))
        if (row := valid_encodings.find_outside(encodings)) != scans.NOT_FOUND:
            yield UNWIND_PERSONALITY.report(f"{describe_entry(row)} indexes beyond {len(personalities)} personalities")
    yield from check_personality_pointers(subject, pointers, personalities[:MAX_PERSONALITIES], readable_ranges)
    if (row := find_missing_fde(subject, functions, encodings)) == scans.NOT_FOUND:
        return
    if subject.find_section("__eh_frame"):
        effect = "the unwinder searches all of __eh_frame, and terminates the process if the FDE is not there"
        yield UNWIND_FDE.report_warning(f"{describe_entry(row)} does not have the offset of its FDE", effect)
    else:
        yield UNWIND_FDE.report(f"{describe_entry(row)} needs an FDE, but there is no __eh_frame")


def check_personality_pointers(
    subject: Subject, pointers: Pointers, offsets: list[int], readable_ranges: RangeSet
) -> Violations:
    column = memoryview(array("q", offsets))
    if pointers.lists_rebases:
        row = scans.find_absent(column, pointers.sorted_offsets)
    else:
        row = readable_ranges.find_outside(column)
    if row != scans.NOT_FOUND:
        yield UNWIND_PERSONALITY.report(f"personality {row + 1} at {subject.format_offset(offsets[row])} is no pointer")
    elif subject.image.architecture == "arm64e" and (problem := describe_wrong_slot(subject, pointers, offsets)):
        yield UNWIND_PERSONALITY.report(f"the unwinder authenticates {problem}")


def find_missing_fde(subject: Subject, functions: memoryview, encodings: memoryview) -> int:
    section = subject.find_section("__eh_frame")
    address, size = (section.address, section.size) if section else (subject.base_address, 0)
    dwarf_mode = DWARF_MODES.get(subject.image.cputype, macho.UNWIND_X86_64_MODE_DWARF)  # i386 has the same value
    eh_frame = subject.read_memory(address, size)
    return scans.find_missing_fde(functions, encodings, dwarf_mode, eh_frame, address - subject.base_address)
