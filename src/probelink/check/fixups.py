"""Rules for rebases and binds, as opcodes or as chains."""

from bisect import bisect_right
from functools import cached_property

from probelink.check import scans
from probelink.check.findings import DYLD_REFUSES, Violations, define_rule
from probelink.check.subject import RangeSet, Subject
from probelink.formats.macho import constants as macho
from probelink.formats.macho import fixup_constants as chains
from probelink.formats.macho.fixup_decoder import REBASE, TEXT
from probelink.formats.macho.fixups import POINTER_FORMATS, Fixups, SigningSchema
from probelink.formats.macho.image import decode_c_string
from probelink.formats.macho.releases import FALL_2019, SPRING_2020, get_epoch
from probelink.formats.macho.versions import format_version, get_platform_name

FIXUP_FORMAT = define_rule("fixup-format", DYLD_REFUSES)
CHAIN_STARTS = define_rule("chain-starts", DYLD_REFUSES)
FIXUP_SEGMENT = define_rule("fixup-segment", "dyld refuses the image, or crashes when it applies the fixup")
FIXUP_OVERLAP = define_rule("fixup-overlap", "dyld corrupts the pointer, and the process crashes when it uses it")
BIND_ORDINAL = define_rule("bind-ordinal", DYLD_REFUSES)
CHAINS_UNSUPPORTED = define_rule("chains-unsupported", "that version of the system refuses the image", "warning")

TEXT_FIXUP_CPU_TYPES = (macho.CPU_TYPE_I386, macho.CPU_TYPE_ARM)
PLAIN_POINTER_FORMATS = (chains.DYLD_CHAINED_PTR_64, chains.DYLD_CHAINED_PTR_64_OFFSET, chains.DYLD_CHAINED_PTR_32)
MAX_NAME_LENGTH = 1024  # in a message


class Pointers:
    """The fixups of an image, indexed by their image offsets."""

    def __init__(self, subject: Subject, fixups: Fixups) -> None:
        self.subject, self.fixups = subject, fixups
        self.order = scans.sort_values(fixups.offsets)
        self.sorted_offsets = memoryview(self.order.keys)
        fixup_commands = (macho.LC_DYLD_INFO, macho.LC_DYLD_INFO_ONLY, macho.LC_DYLD_CHAINED_FIXUPS)
        # An older image has relocations, which are not decoded, and a fixed executable needs no rebases.
        self.lists_binds = bool(subject.image.get_command_bodies(*fixup_commands))
        self.lists_rebases = self.lists_binds and (
            not subject.is_executable or bool(subject.image.flags & macho.MH_PIE)
        )

    @cached_property
    def signed_rows(self) -> dict[int, int]:
        """The row of each signed pointer, by its image offset."""
        return dict(zip(self.fixups.signed_offsets, range(len(self.fixups.signed_offsets)), strict=True))

    def find_signing_schema(self, offset: int) -> SigningSchema | None:
        return self.fixups.get_signing_schema(self.signed_rows[offset]) if offset in self.signed_rows else None

    def read_target(self, offset: int) -> int | None:
        """Return the image offset that the pointer at `offset` refers to, or None if it is bound or is not rebased."""
        index = bisect_right(self.sorted_offsets, offset - 1)  # a rebase precedes a weak bind of the same pointer
        if index < len(self.sorted_offsets) and self.sorted_offsets[index] == offset:
            row = self.order.items[index]
            return self.fixups.values[row] if self.fixups.kinds[row] == REBASE else None
        subject = self.subject
        contents = subject.read_memory(subject.base_address + offset, subject.image.word_size)
        return None if self.lists_rebases else int.from_bytes(contents, "little") - subject.base_address


def check_fixups(subject: Subject, pointers: Pointers) -> Violations:
    fixups = pointers.fixups
    if subject.image.get_command_bodies(macho.LC_DYLD_CHAINED_FIXUPS):
        yield from check_chain_starts(subject, fixups)
    yield from check_locations(subject, fixups)
    if (row := scans.find_overlapping_fixup(pointers.order, fixups.kinds, subject.image.word_size)) != scans.NOT_FOUND:
        yield FIXUP_OVERLAP.report(f"the fixup at {subject.format_offset(fixups.offsets[row])} overlaps another")
    ordinals = RangeSet([(macho.BIND_SPECIAL_DYLIB_WEAK_LOOKUP, subject.max_library_ordinal + 1)])
    if (row := ordinals.find_outside(fixups.import_ordinals)) != scans.NOT_FOUND:
        name = decode_c_string(subject.image.data[fixups.import_name_offsets[row] :][:MAX_NAME_LENGTH])
        yield BIND_ORDINAL.report(
            f"the import {name} has library ordinal {fixups.import_ordinals[row]}, "
            f"but the image links {len(subject.dependencies)} libraries"
        )


def check_locations(subject: Subject, fixups: Fixups) -> Violations:
    image = subject.image
    if fixups.segment_starts or subject.is_enforced(FALL_2019):
        mask = macho.VM_PROT_WRITE | macho.VM_PROT_EXECUTE
        data_ranges = RangeSet(subject.list_segment_ranges(mask, macho.VM_PROT_WRITE, image.word_size))
        if (row := data_ranges.find_flagged_outside(fixups.offsets, fixups.kinds, ~TEXT)) != scans.NOT_FOUND:
            location = subject.format_offset(fixups.offsets[row])
            yield FIXUP_SEGMENT.report(f"the pointer at {location} is in a read-only or executable segment")
    text_ranges = subject.code_ranges if image.cputype in TEXT_FIXUP_CPU_TYPES else RangeSet([])
    if (row := text_ranges.find_flagged_outside(fixups.offsets, fixups.kinds, TEXT)) != scans.NOT_FOUND:
        location = subject.format_offset(fixups.offsets[row])
        yield FIXUP_SEGMENT.report(f"the text fixup at {location} is not in the code of an i386 or 32-bit ARM image")


def check_chain_starts(subject: Subject, fixups: Fixups) -> Violations:
    image, import_count = subject.image, len(fixups.import_ordinals)
    if 0 < get_epoch(subject.platform, subject.minimum_version) < SPRING_2020:
        version = f"{get_platform_name(subject.platform)} {format_version(subject.minimum_version)}"
        yield CHAINS_UNSUPPORTED.report(f"the image has chained fixups, which its minimum version {version} lacks")
    formats = {(starts.pointer_format, starts.page_size, starts.max_valid_pointer) for starts in fixups.segment_starts}
    if len(formats) > 1:
        yield CHAIN_STARTS.report(f"(pointer_format, page_size, max_valid_pointer) differ: {sorted(formats)}")
    data_end = max(segment.address + segment.size for segment in image.segments if segment.name != "__LINKEDIT")
    for pointer_format, _, max_valid_pointer in sorted(formats):
        if pointer_format not in PLAIN_POINTER_FORMATS and image.architecture != "arm64e":
            yield CHAIN_STARTS.report(f"pointer_format {pointer_format} is for arm64e, not {image.architecture}")
        if import_count >= (1 << POINTER_FORMATS[pointer_format][1]) - 1:
            yield CHAIN_STARTS.report(f"pointer_format {pointer_format} cannot index {import_count} imports")
        if 0 < max_valid_pointer < data_end:
            yield CHAIN_STARTS.report(
                f"max_valid_pointer {max_valid_pointer:#x} is below the image's end {data_end:#x}"
            )
    for starts in fixups.segment_starts:
        segment = image.segments[starts.segment_index]
        if starts.segment_offset != (expected := (segment.address - subject.base_address) % (1 << 64)):
            yield CHAIN_STARTS.report(
                f"{segment.name} has segment_offset {starts.segment_offset:#x}, not {expected:#x}"
            )
