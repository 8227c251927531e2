"""Rules for the export trie."""

import os

from probelink.check import scans
from probelink.check.findings import DYLD_REFUSES, Violations, define_rule
from probelink.check.linkedit import list_tables
from probelink.check.subject import RangeSet, Subject
from probelink.errors import FormatError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.trie import REGULAR, ExportTrieReader

EXPORT_FORMAT = define_rule("export-format", "dyld refuses the image, or cannot find its exports")
EXPORT_ADDRESS = define_rule("export-address", DYLD_REFUSES)
EXPORT_ORDINAL = define_rule("export-ordinal", "dyld refuses to load any image that imports the symbol")

FLAG_BIT_COUNT = 6


class Exports:
    """The flags and the value of each symbol in the export trie. Few checks need the names, which are much larger."""

    def __init__(self, subject: Subject) -> None:
        tries = (table for table in list_tables(subject.image) if table.name == "export trie")
        offset, size, _ = next(tries, (0, 0, ""))
        self.reader = ExportTrieReader(subject.image.data[offset : offset + size])
        try:
            self.flags, self.values = self.reader.read_values()
        except EOFError:
            raise FormatError(f"a node of the export trie extends past its {size} bytes") from None

    def read_names(self) -> bytes:
        """Return the concatenated NUL-terminated names."""
        return self.reader.read_names()[REGULAR]

    def read_name(self, row: int) -> str:
        return os.fsdecode(self.read_names().split(b"\0", row + 1)[row])


def check_exports(subject: Subject, exports: Exports) -> Violations:
    if (row := RangeSet([(0, 1 << FLAG_BIT_COUNT)]).find_outside(exports.flags)) != scans.NOT_FOUND:
        yield EXPORT_FORMAT.report(f"the export {exports.read_name(row)} has unknown flags {exports.flags[row]:#x}")
    segments = [segment for segment in subject.mapped_segments if segment.name != "__LINKEDIT"]
    start = min(segment.address for segment in segments) - subject.base_address
    end = max(segment.address + segment.size for segment in segments) - subject.base_address
    has_no_offset = macho.EXPORT_SYMBOL_FLAGS_KIND_ABSOLUTE | macho.EXPORT_SYMBOL_FLAGS_REEXPORT
    row = RangeSet([(start, end + 1)]).find_flagged_outside(exports.values, exports.flags, has_no_offset, is_set=False)
    if row != scans.NOT_FOUND:
        yield EXPORT_ADDRESS.report(
            f"the export {exports.read_name(row)} has offset {exports.values[row]:#x}, but the image ends at {end:#x}"
        )
    ordinals = RangeSet([(1, len(subject.dependencies) + 1)])
    row = ordinals.find_flagged_outside(exports.values, exports.flags, macho.EXPORT_SYMBOL_FLAGS_REEXPORT)
    if row != scans.NOT_FOUND:
        yield EXPORT_ORDINAL.report(
            f"the re-export {exports.read_name(row)} has library ordinal {exports.values[row]}, "
            f"but the image links {len(subject.dependencies)} libraries"
        )
