"""Reads the section headers of the loaded objects, and computes an upper bound on the table rows that each needs."""

import cython

from probelink.columns.interner import InternKeys, set_key
from probelink.columns.table import MAX_ROWS, Table
from probelink.columns.types import MASK32, I32s, i64
from probelink.columns.unaligned import load_word
from probelink.errors import FormatError
from probelink.formats.macho.constants import S_GB_ZEROFILL, S_THREAD_LOCAL_ZEROFILL, S_ZEROFILL, SECTION_TYPE
from probelink.formats.macho.records import (
    SECTION_ADDR,
    SECTION_ALIGN,
    SECTION_FLAGS,
    SECTION_NAME_SIZE,
    SECTION_NRELOC,
    SECTION_OFFSET,
    SECTION_RELOFF,
)
from probelink.formats.macho.relocations import RELOCATION_SIZE
from probelink.linker.model.accessors import get_section_header_offset, read_section_field
from probelink.linker.model.ids import InputSymbolId, ObjectId, ObjectIds, SectionId, SectionKindId
from probelink.linker.model.tables import (
    ABSOLUTE,
    DEFINED,
    EXTERNAL,
    SPLIT_AT_SYMBOLS,
    SPLIT_COMPACT_UNWIND,
    SPLIT_CSTRINGS,
    SPLIT_EH_FRAME,
    SPLIT_IGNORED,
    SPLIT_RECORDS,
    SUBSECTIONS_VIA_SYMBOLS,
    Tables,
)
from probelink.linker.parse.atoms import measure_record
from probelink.linker.parse.compact_unwind import get_compact_entry_size
from probelink.linker.parse.eh_frame import MAX_RELOCS_PER_FDE
from probelink.linker.parse.parser_state import format_section, format_unsigned
from probelink.linker.sections import MAX_P2ALIGN

ADDRESS_LIMIT = 1 << 40  # the exclusive upper bound on the address and the size of a section
MAX_SECTION_SIZE = 0x7FFF_FFFF  # this limit does not apply to zero-fill sections
# The scope of an interner key has 31 bits, so bit 31 of the section flags is folded into a bit that has no meaning.
TOP_FLAG_BIT = 31
UNASSIGNED_FLAG_BIT = 16


@cython.final
@cython.cclass
class RowCounts(Table):
    """For each object, an upper bound on the number of rows that it needs in each table."""

    local_symbols: I32s
    atoms: I32s
    relocs: I32s


@cython.final
@cython.cclass
class RowCounter(Tables):
    pending_objects: ObjectIds
    section_keys: InternKeys  # the key of each section, which consists of its segment name, section name and flags
    row_counts: RowCounts

    # The current object, and its running totals.
    obj: ObjectId
    atom_count: i64
    reloc_count: i64
    unwind_count: i64

    def __init__(
        self, tables: Tables, pending_objects: ObjectIds, section_keys: InternKeys, row_counts: RowCounts
    ) -> None:
        self.share_tables(tables)
        self.pending_objects, self.section_keys, self.row_counts = pending_objects, section_keys, row_counts

    def allocate_sections(self) -> None:
        section_count: i64 = 0
        for index in range(len(self.pending_objects)):
            obj: ObjectId = self.pending_objects[index]
            self.objects.first_section[obj] = self.sections.count + section_count
            section_count += self.objects.section_count[obj]
        self.sections.extend(section_count)
        self.section_keys.extend(section_count)

    def read_section_headers(self) -> None:
        """Fill in the rows of `Sections` and `section_keys` for the pending objects."""
        with cython.nogil:
            for index in range(len(self.pending_objects)):
                self.obj = self.pending_objects[index]
                for section_index in range(self.objects.section_count[self.obj]):
                    section: SectionId = self.objects.first_section[self.obj] + section_index
                    header_offset: i64 = get_section_header_offset(self, self.obj, section_index)
                    self.sections.object[section], self.sections.header_offset[section] = self.obj, header_offset
                    self.read_address_range(section, header_offset)
                    self.read_file_ranges(section, header_offset)
                    self.set_section_key(section, header_offset)

    @cython.cfunc
    @cython.nogil
    def read_address_range(self, section: SectionId, header_offset: i64) -> None:
        input_address: i64 = load_word(self.data, header_offset + SECTION_ADDR, self.word_size)
        size: i64 = load_word(self.data, header_offset + SECTION_ADDR + self.word_size, self.word_size)
        p2align: i64 = read_section_field(self, header_offset, SECTION_ALIGN)
        if not 0 <= input_address < ADDRESS_LIMIT or not 0 <= size < ADDRESS_LIMIT:
            raise FormatError(
                f"{format_section(self, section)}: addr {format_unsigned(input_address)} "
                f"or size {format_unsigned(size)} is not below the limit {ADDRESS_LIMIT:#x}"
            )
        if p2align > MAX_P2ALIGN:
            raise FormatError(f"{format_section(self, section)}: align {p2align} exceeds the maximum {MAX_P2ALIGN}")
        self.sections.input_address[section], self.sections.size[section] = input_address, size
        self.sections.p2align[section] = p2align

    @cython.cfunc
    @cython.nogil
    def read_file_ranges(self, section: SectionId, header_offset: i64) -> None:
        """Check the bounds of the relocation table and the contents of `section`, and set `Sections.data_offset`."""
        entry_count: i64 = read_section_field(self, header_offset, SECTION_NRELOC)
        table_offset: i64 = read_section_field(self, header_offset, SECTION_RELOFF)
        self.check_file_range(section, "reloff", table_offset, entry_count * RELOCATION_SIZE)
        section_type: i64 = read_section_field(self, header_offset, SECTION_FLAGS) & SECTION_TYPE
        if section_type not in (S_ZEROFILL, S_GB_ZEROFILL, S_THREAD_LOCAL_ZEROFILL):
            size: i64 = self.sections.size[section]
            file_offset: i64 = read_section_field(self, header_offset, SECTION_OFFSET) if size else 0
            self.check_file_range(section, "offset", file_offset, size)
            self.sections.data_offset[section] = self.objects.start[self.obj] + file_offset
        elif entry_count:
            raise FormatError(
                f"{format_section(self, section)}: nreloc {entry_count} is nonzero in a zero-fill section"
            )

    @cython.cfunc
    @cython.nogil
    def check_file_range(self, section: SectionId, field_name: str, file_offset: i64, size: i64) -> None:
        """Check `size` bytes at `file_offset`, which is the value of the header field `field_name` of `section`."""
        if size and file_offset + size > self.objects.size[self.obj]:
            raise FormatError(
                f"truncated: {format_section(self, section)}: {field_name} {file_offset} plus size {size} "
                f"extends past the file size {self.objects.size[self.obj]}"
            )
        if size > MAX_SECTION_SIZE:
            raise FormatError(f"{format_section(self, section)}: size {size} exceeds the limit of 2 GiB")

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def set_section_key(self, section: SectionId, header_offset: i64) -> None:
        flags: i64 = read_section_field(self, header_offset, SECTION_FLAGS)
        set_key(self.section_keys, section, self.data, header_offset, 2 * SECTION_NAME_SIZE, 0)
        self.section_keys.hash[section] ^= (flags ^ flags >> TOP_FLAG_BIT << UNASSIGNED_FLAG_BIT) << 1 & MASK32

    def list_distinct_headers(self) -> list[tuple[int, int]]:
        """Return the header offset and the flags of the first section with each distinct key."""
        headers = []
        for section in range(1, self.section_keys.count):
            if self.section_keys.canonical_row[section] == section:
                header_offset: i64 = self.sections.header_offset[section]
                headers.append((header_offset, read_section_field(self, header_offset, SECTION_FLAGS)))
        return headers

    def assign_section_kinds(self, kinds: list[SectionKindId]) -> None:
        """Fill in `Sections.kind`. `kinds` has an element for each element of `list_distinct_headers`."""
        kind_iterator = iter(kinds)
        for section in range(1, self.section_keys.count):
            if self.section_keys.canonical_row[section] == section:
                self.sections.kind[section] = next(kind_iterator)
            else:
                self.sections.kind[section] = self.sections.kind[self.section_keys.canonical_row[section]]

    def count_rows(self) -> None:
        """Fill in `row_counts` and `Objects.unwind_count` for the pending objects."""
        with cython.nogil:
            for index in range(len(self.pending_objects)):
                self.obj = self.pending_objects[index]
                self.count_symbol_rows()
                first_section: SectionId = self.objects.first_section[self.obj]
                for section in range(first_section, first_section + self.objects.section_count[self.obj]):
                    self.count_section_rows(section)
                self.row_counts.atoms[self.obj] = self.atom_count
                self.row_counts.relocs[self.obj] = self.reloc_count
                self.objects.unwind_count[self.obj] = self.unwind_count

    @cython.cfunc
    @cython.nogil
    def count_symbol_rows(self) -> None:
        """Count the local symbols, and initialize the running totals with the rows that definitions can add."""
        defined_count: i64 = 0
        local_count: i64 = 0
        first_input_symbol: InputSymbolId = self.objects.first_input_symbol[self.obj]
        for input_symbol in range(first_input_symbol, first_input_symbol + self.objects.symbol_count[self.obj]):
            kind: i64 = self.input_symbols.kind[input_symbol]
            defined_count += kind == DEFINED
            local_count += kind in (DEFINED, ABSOLUTE) and not self.input_symbols.flags[input_symbol] & EXTERNAL
        self.row_counts.local_symbols[self.obj] = local_count
        self.atom_count, self.reloc_count = defined_count, 0
        self.unwind_count = 0 if self.objects.flags[self.obj] & SUBSECTIONS_VIA_SYMBOLS else defined_count

    @cython.cfunc
    @cython.nogil
    def count_section_rows(self, section: SectionId) -> None:
        split_mode: i64 = self.section_kinds.split_mode[self.sections.kind[section]]
        start, size = self.sections.data_offset[section], self.sections.size[section]
        if split_mode == SPLIT_IGNORED:
            return
        if split_mode != SPLIT_AT_SYMBOLS and not start:
            section_type: i64 = self.section_kinds.flags[self.sections.kind[section]] & SECTION_TYPE
            raise FormatError(
                f"{format_section(self, section)}: zero-fill type {section_type:#x} is invalid for a section of records"
            )
        if split_mode == SPLIT_COMPACT_UNWIND:
            self.unwind_count += size // get_compact_entry_size(self.word_size)
            return
        atom_count: i64 = 1  # the atom at offset 0, or an empty atom after the last record
        if split_mode == SPLIT_RECORDS:
            atom_count += size // self.section_kinds.record_size[self.sections.kind[section]]
            self.reloc_count += atom_count  # each record may be a pointer that the indirect symbol table describes
        elif split_mode in (SPLIT_CSTRINGS, SPLIT_EH_FRAME):
            offset: i64 = start
            while offset < start + size:
                offset += measure_record(self, section, split_mode, offset, start + size)
                atom_count += 1
        self.atom_count += atom_count
        self.reloc_count += read_section_field(self, self.sections.header_offset[section], SECTION_NRELOC)
        if split_mode == SPLIT_EH_FRAME:
            self.reloc_count += MAX_RELOCS_PER_FDE * atom_count
            self.unwind_count += atom_count

    def allocate_rows(self) -> None:
        self.allocate_table_rows(self.symbols, self.row_counts.local_symbols, self.objects.first_local_symbol)
        self.allocate_table_rows(self.atoms, self.row_counts.atoms, self.objects.first_atom)
        self.allocate_table_rows(self.relocs, self.row_counts.relocs, self.objects.first_reloc)
        self.allocate_table_rows(self.unwind_entries, self.objects.unwind_count, self.objects.first_unwind)

    def allocate_table_rows(self, table: Table, row_counts: I32s, first_rows: I32s) -> None:
        """Add `row_counts[obj]` rows to `table` for each pending object, and set `first_rows[obj]` to the first."""
        total_row_count: i64 = 0
        for index in range(len(self.pending_objects)):
            obj: ObjectId = self.pending_objects[index]
            first_rows[obj] = min(table.count + total_row_count, MAX_ROWS)
            total_row_count += row_counts[obj]
        table.extend(total_row_count)
