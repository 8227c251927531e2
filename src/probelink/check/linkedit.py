"""Rules for the tables in __LINKEDIT: their bounds, order and alignment, and the symbol tables."""

from array import array
from itertools import pairwise

from probelink.check import scans
from probelink.check.command_format import LINKEDIT_DATA_COMMANDS
from probelink.check.findings import DYLD_REFUSES, Violations, define_rule
from probelink.check.segments import describe_overlaps
from probelink.check.subject import RangeSet, Subject
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.image import Image
from probelink.formats.macho.releases import FALL_2018, FALL_2019
from probelink.named_tuples import NamedTuple

LINKEDIT_BOUNDS = define_rule("linkedit-bounds", DYLD_REFUSES)
LINKEDIT_OVERLAP = define_rule("linkedit-overlap", DYLD_REFUSES)
LINKEDIT_ALIGNMENT = define_rule("linkedit-alignment", DYLD_REFUSES)
STRING_POOL_ALIGNMENT = define_rule("string-pool-alignment", "dyld refuses to load the image, from macOS 27")
LINKEDIT_ORDER = define_rule("linkedit-order", "codesign, strip and install_name_tool refuse the file", "warning")
SYMBOL_RANGES = define_rule("symbol-ranges", DYLD_REFUSES)
SYMBOL_ENTRY = define_rule("symbol-entry", "dladdr, debuggers and strip misread or refuse the symbols", "warning")
MIXED_FIXUPS = define_rule("mixed-fixups", DYLD_REFUSES)

STRING_POOL_REMEDY = (
    "if llvm-strip or llvm-install-name-tool rewrote the file, link with -S, -x, -rpath or -install_name instead"
)
RELOCATION_SIZE = 8
INDIRECT_SYMBOL_SIZE = 4
DYLD_INFO_TABLES = ("rebase opcodes", "bind opcodes", "weak bind opcodes", "lazy bind opcodes", "export trie")
# The order that Apple's tools require. Tables that are not listed may be anywhere before the signature.
TABLE_ORDER = (
    *DYLD_INFO_TABLES[:-1],
    *("chained fixups", "export trie", "local relocations", "split segment info", "function starts", "data in code"),
    *("symbol table", "external relocations", "indirect symbol table", "string pool", "code signature"),
)


class Table(NamedTuple):
    offset: int
    size: int
    name: str


class DynamicSymbolTable(NamedTuple):
    """The fields of LC_DYSYMTAB, without the obsolete ones in its middle."""

    ilocalsym: int
    nlocalsym: int
    iextdefsym: int
    nextdefsym: int
    iundefsym: int
    nundefsym: int
    indirectsymoff: int
    nindirectsyms: int
    extreloff: int
    nextrel: int
    locreloff: int
    nlocrel: int


def read_dynamic_symbol_table(body: memoryview) -> DynamicSymbolTable:
    fields = records.DYSYMTAB.unpack(body)
    return DynamicSymbolTable(*fields[:6], *fields[-6:])


def list_tables(image: Image) -> list[Table]:
    """Return the nonempty tables that the load commands refer to, in file order."""
    tables = []
    for command_type, body in image.commands:
        if name := LINKEDIT_DATA_COMMANDS.get(command_type):
            offset, size = records.LINKEDIT_DATA.unpack(body)
            tables.append(Table(offset, size, name))
        elif command_type in (macho.LC_DYLD_INFO, macho.LC_DYLD_INFO_ONLY):
            fields = records.DYLD_INFO.unpack(body)
            tables += map(Table, fields[::2], fields[1::2], DYLD_INFO_TABLES, strict=True)
        elif command_type == macho.LC_SYMTAB:
            offset, symbol_count, strings_offset, strings_size = records.SYMTAB.unpack(body)
            tables.append(Table(offset, symbol_count * records.NLIST[image.word_size].size, "symbol table"))
            tables.append(Table(strings_offset, strings_size, "string pool"))
        elif command_type == macho.LC_DYSYMTAB:
            table = read_dynamic_symbol_table(body)
            tables += [
                Table(table.locreloff, table.nlocrel * RELOCATION_SIZE, "local relocations"),
                Table(table.extreloff, table.nextrel * RELOCATION_SIZE, "external relocations"),
                Table(table.indirectsymoff, table.nindirectsyms * INDIRECT_SYMBOL_SIZE, "indirect symbol table"),
            ]
    return sorted(table for table in tables if table.size)


def check_table_ranges(subject: Subject) -> Violations:
    """Apply the rules without which the tables cannot be read."""
    segment, tables = subject.find_segment("__LINKEDIT"), list_tables(subject.image)
    if not segment or not segment.offset or not tables:
        yield LINKEDIT_BOUNDS.report("the image has no __LINKEDIT segment, or no table in it")
        return
    start, end = segment.offset, segment.offset + segment.file_size
    for table in tables:
        if not start <= table.offset <= end - table.size:
            yield LINKEDIT_BOUNDS.report(
                f"the {table.name} at offset {table.offset:#x}, of size {table.size:#x}, "
                f"is outside __LINKEDIT, {start:#x} to {end:#x}"
            )
    ranges = [(table.offset, table.offset + table.size, f"the {table.name}") for table in tables]
    yield from map(LINKEDIT_OVERLAP.report, describe_overlaps(ranges))


def check_linkedit(subject: Subject) -> Violations:
    tables = list_tables(subject.image)
    yield from check_alignments(subject, tables)
    yield from check_order(subject, tables)
    yield from check_fixup_encodings(subject, {table.name for table in tables})
    for body in subject.image.get_command_bodies(macho.LC_SYMTAB)[:1]:
        yield from check_symbols(subject, *records.SYMTAB.unpack(body))


def check_alignments(subject: Subject, tables: list[Table]) -> Violations:
    for table in tables:
        alignment = INDIRECT_SYMBOL_SIZE if table.name == "indirect symbol table" else subject.image.word_size
        if table.offset % alignment and subject.is_enforced(FALL_2019 if table.name == "code signature" else FALL_2018):
            message = f"the {table.name} is at offset {table.offset:#x}, which is not a multiple of {alignment}"
            if table.name != "string pool":
                yield LINKEDIT_ALIGNMENT.report(message)
            elif subject.is_executable:
                effect = "macOS 27 refuses such a dylib or bundle, but is not known to refuse an executable"
                yield STRING_POOL_ALIGNMENT.report_warning(f"{message}; {STRING_POOL_REMEDY}", effect)
            else:
                yield STRING_POOL_ALIGNMENT.report(f"{message}; {STRING_POOL_REMEDY}")


def check_order(subject: Subject, tables: list[Table]) -> Violations:
    for previous, table in pairwise(table for table in tables if table.name in TABLE_ORDER):
        if TABLE_ORDER.index(table.name) < TABLE_ORDER.index(previous.name):
            yield LINKEDIT_ORDER.report(f"the {table.name} at offset {table.offset:#x} follows the {previous.name}")
    segment, file_size = subject.find_segment("__LINKEDIT"), len(subject.image.data)
    if segment and (end := segment.offset + segment.file_size) != file_size:
        yield LINKEDIT_ORDER.report(f"__LINKEDIT ends at offset {end:#x}, but the image ends at {file_size:#x}")


def check_fixup_encodings(subject: Subject, table_names: set[str]) -> Violations:
    image = subject.image
    has_chains = bool(image.get_command_bodies(macho.LC_DYLD_CHAINED_FIXUPS))
    has_opcodes = bool(image.get_command_bodies(macho.LC_DYLD_INFO_ONLY))
    has_relocations = not table_names.isdisjoint(("local relocations", "external relocations"))
    if has_chains and has_opcodes:
        yield MIXED_FIXUPS.report("the image has both LC_DYLD_CHAINED_FIXUPS and LC_DYLD_INFO_ONLY")
    elif has_relocations and (has_chains or (has_opcodes and subject.is_enforced(FALL_2018))):
        command_name = "LC_DYLD_CHAINED_FIXUPS" if has_chains else "LC_DYLD_INFO_ONLY"
        yield MIXED_FIXUPS.report(f"the image has both {command_name} and relocations")


def check_symbols(subject: Subject, offset: int, symbol_count: int, _: int, strings_size: int) -> Violations:
    image, nlist = subject.image, records.NLIST[subject.image.word_size]
    table = image.data[offset : offset + symbol_count * nlist.size]
    dylib_count = subject.max_library_ordinal if image.flags & macho.MH_TWOLEVEL else macho.DYNAMIC_LOOKUP_ORDINAL
    row = scans.find_invalid_symbol(table, image.word_size, strings_size, len(image.sections), dylib_count)
    if row != scans.NOT_FOUND:
        name_offset, _, section, description, _ = nlist.unpack_from(table, row * nlist.size)
        yield SYMBOL_ENTRY.report(
            f"symbol {row} has n_strx {name_offset}, n_sect {section} and library ordinal {description >> 8}, "
            f"of {strings_size} bytes of strings, {len(image.sections)} sections and {len(subject.dependencies)} dylibs"
        )
    for body in image.get_command_bodies(macho.LC_DYSYMTAB)[:1]:
        yield from check_dynamic_symbols(image, read_dynamic_symbol_table(body), symbol_count)


def check_dynamic_symbols(image: Image, table: DynamicSymbolTable, symbol_count: int) -> Violations:
    starts = (table.ilocalsym, table.iextdefsym, table.iundefsym)
    ends = (table.nlocalsym, table.iextdefsym + table.nextdefsym, table.iundefsym + table.nundefsym)
    if (*starts, symbol_count) != (0, *ends):
        yield SYMBOL_RANGES.report(
            f"the local, external and undefined symbols start at {starts} and end at {ends}, "
            f"so they do not partition the {symbol_count} symbols"
        )
    entries = image.data[table.indirectsymoff :][: table.nindirectsyms * INDIRECT_SYMBOL_SIZE]
    indexes = memoryview(array("q", entries.cast("I")))
    special_bits = macho.INDIRECT_SYMBOL_LOCAL | macho.INDIRECT_SYMBOL_ABS
    row = RangeSet([(0, symbol_count)]).find_flagged_outside(indexes, indexes, special_bits, is_set=False)
    if row != scans.NOT_FOUND:
        yield SYMBOL_ENTRY.report(f"indirect symbol {row} has index {indexes[row]}, of {symbol_count} symbols")
