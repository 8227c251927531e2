"""Builds the __unwind_info section, whose format is defined in <mach-o/compact_unwind_encoding.h>.

The unwinder uses the last entry at or before an address. Therefore all code is covered by an entry, with encoding 0 if
it has no unwind information, and no address has two entries. A second-level page never spans output sections, so the
size of __unwind_info is known before addresses are assigned.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u8s, pack_i64s
from probelink.columns.strings import combine_hash
from probelink.columns.table import Table
from probelink.columns.types import MASK32, I32s, I64s, U8s, U32s, i64
from probelink.columns.unaligned import store32
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import S_REGULAR, UNWIND_DWARF_SECTION_OFFSET, UNWIND_MODE_MASK, VM_PROT_EXECUTE
from probelink.formats.macho.unwind_info import (
    FIELD_SIZE,
    FUNCTION_OFFSET_BITS,
    HEADER_SIZE,
    INDEX_ENTRY_SIZE,
    LSDA_ENTRY_SIZE,
    UNWIND_SECOND_LEVEL_COMPRESSED,
    UNWIND_SECTION_VERSION,
)
from probelink.linker.arch.relocation_decoding import has_thumb_mode
from probelink.linker.arch.unwind_folding import can_fold_unwind_mode
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_function_slot
from probelink.linker.model.ids import AtomId, AtomIds, SymbolId, UnwindId, UnwindIds
from probelink.linker.model.tables import THUMB, Tables
from probelink.linker.sections import get_or_create_output_section, get_segment_protections
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.model.segments import OutputSection

SECTION_P2ALIGN = 2
PAGE_SIZE = 4096
PAGE_HEADER_SIZE = 12  # the kind, then the 16-bit offset and count of the entries and of the page-local encodings
MAX_FIELDS_PER_PAGE = (PAGE_SIZE - PAGE_HEADER_SIZE) // FIELD_SIZE
MAX_COMMON_ENCODINGS = 127
MAX_ENCODINGS = 256  # common and page-local encodings together

MAX_COUNTED_ENCODINGS = 4096  # only the first distinct encodings are candidates for the common encodings
ENCODING_SLOT_COUNT = 2 * MAX_COUNTED_ENCODINGS
NOT_COMMON = -1


@cython.final
@cython.cclass
class PageEntries(Table):
    """The entries of all second-level pages, in address order."""

    output_section: I32s
    offset: I64s  # the offset of the function in `output_section`
    encoding: U32s
    lsda_entry: UnwindIds  # the function's row in `UnwindEntries` if it has an LSDA, or else 0
    encoding_index: U8s  # an index into the common encodings followed by the page-local encodings


@cython.final
@cython.cclass
class SecondLevelPages(Table):
    first_entry: I32s
    local_encoding_count: I32s


@timed_pass
def add_unwind_info_section(ctx: LinkContext, layout: Layout, personalities: list[SymbolId]) -> None:
    """Create __unwind_info if any function needs it. The atom offsets and the section order must be final."""
    code_sections = [section for section in layout.sections if section.size and contains_functions(ctx, section)]
    for section in layout.sections if ctx.options.compact_unwind else ():
        if section.size and section not in code_sections and has_unwind_entries(ctx.tables, section.atoms):
            name = f"{section.segment_name},{section.name}"
            ctx.warn(f"section {name} is not executable, so __unwind_info omits the functions in it")
    atom_count = sum([len(section.atoms) for section in code_sections])
    builder = UnwindInfoBuilder(ctx.tables, ctx.target.unwind_dwarf_mode, atom_count)
    for section in code_sections:
        builder.add_section(section.index, section.atoms)
    if builder.has_nonzero_encoding and ctx.options.compact_unwind:
        builder.select_common_encodings()
        builder.split_into_pages()
        unwind_section = get_or_create_output_section(ctx, "__TEXT", "__unwind_info", S_REGULAR)
        unwind_section.size, unwind_section.p2align = builder.compute_size(len(personalities)), SECTION_P2ALIGN
        last_section = code_sections[len(code_sections) - 1]
        unwind_section.render_contents = lambda: builder.encode_section(
            ctx, personalities, last_section.address + last_section.size - ctx.header_section.address
        )


def contains_functions(ctx: LinkContext, section: OutputSection) -> bool:
    """Return whether `section` has code. Apple's `ld -r` removes S_ATTR_SOME_INSTRUCTIONS from custom sections."""
    max_protection, _ = get_segment_protections(ctx, section.segment_name)
    if not max_protection & VM_PROT_EXECUTE:
        return False
    return section.is_code or (section.type == S_REGULAR and has_unwind_entries(ctx.tables, section.atoms))


def has_unwind_entries(tables: Tables, atoms: AtomIds) -> bool:
    index: i64 = 0
    while index < len(atoms) and not tables.atoms.first_unwind[atoms[index]]:
        index += 1
    return index < len(atoms)


@cython.cfunc
@cython.nogil
def raise_offset_overflow(offset: i64) -> None:
    raise ProbelinkError(
        f"__unwind_info: offset {offset:#x} does not fit in 32 bits; "
        "code, exception tables and the GOT must be within 4 GiB of the Mach-O header"
    )


@cython.final
@cython.cclass
class UnwindInfoBuilder(Tables):
    dwarf_mode: i64
    has_nonzero_encoding: bool
    entries: PageEntries
    pages: SecondLevelPages
    lsda_count: i64
    common_encodings: list[int]
    # An open-addressing hash table of encodings, indexed by slot.
    encoding_keys: I64s  # the encoding plus 1, or 0 in an empty slot
    encoding_frequencies: I64s
    common_indexes: I32s  # an index into `common_encodings`, or NOT_COMMON
    used_slot_count: i64
    # Set by `encode_section`.
    buffer: U8s
    section_offsets: I64s  # the offset of each output section from the image base

    def __init__(self, tables: Tables, dwarf_mode: i64, atom_count: i64) -> None:
        self.share_tables(tables)
        self.dwarf_mode, self.has_nonzero_encoding = dwarf_mode, False
        self.entries, self.lsda_count = PageEntries(atom_count + self.unwind_entries.count), 0
        self.encoding_keys, self.used_slot_count = allocate_i64s(ENCODING_SLOT_COUNT), 0
        self.encoding_frequencies = allocate_i64s(ENCODING_SLOT_COUNT)
        self.common_indexes = allocate_i32s(ENCODING_SLOT_COUNT)

    def add_section(self, section_index: i64, atoms: AtomIds) -> None:
        with cython.nogil:
            for index in range(len(atoms)):
                atom: AtomId = atoms[index]
                unwind_entry: UnwindId = self.atoms.first_unwind[atom]
                if self.atoms.size[atom] and (not unwind_entry or self.unwind_entries.offset[unwind_entry]):
                    self.add_entry(section_index, self.atoms.output_offset[atom], 0)
                self.add_functions(section_index, atom, unwind_entry)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_functions(self, section_index: i64, atom: AtomId, unwind_entry: UnwindId) -> None:
        """Add the entries of `atom` from `unwind_entry` on. Like its symbols, they are in order of offset."""
        symbol: SymbolId = self.atoms.first_symbol[atom] if has_thumb_mode(self.cputype) else 0
        symbol_offset: i64 = -1
        is_thumb: bool = False  # whether one of the symbols at `symbol_offset` is a Thumb function
        while unwind_entry and self.unwind_entries.offset[unwind_entry] < self.atoms.size[atom]:
            function_start: i64 = self.unwind_entries.offset[unwind_entry]
            while symbol and self.symbols.offset[symbol] <= function_start:
                is_thumb = is_thumb and self.symbols.offset[symbol] == symbol_offset
                is_thumb = is_thumb or self.symbols.flags[symbol] & THUMB != 0
                symbol_offset, symbol = self.symbols.offset[symbol], self.symbols.next_in_atom[symbol]
            # Landing pads are relative to the function start, so they inherit its Thumb bit.
            self.add_entry(section_index, self.atoms.output_offset[atom] + (function_start | is_thumb), unwind_entry)
            unwind_entry = self.unwind_entries.next_in_atom[unwind_entry]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_entry(self, section_index: i64, offset: i64, unwind_entry: UnwindId) -> None:
        """Append an entry for the function at `offset`, unless it can be folded into the previous entry."""
        encoding: i64 = self.unwind_entries.encoding[unwind_entry]
        mode: i64 = encoding & UNWIND_MODE_MASK
        if mode == self.dwarf_mode:
            # If the FDE offset does not fit, the field is 0, which makes the unwinder search __eh_frame.
            fde_offset: i64 = self.atoms.output_offset[self.unwind_entries.fde[unwind_entry]]
            encoding |= fde_offset if fde_offset <= UNWIND_DWARF_SECTION_OFFSET else 0
        # The offsets in an LSDA are relative to the function start, so its function needs a separate entry.
        has_lsda: bool = self.unwind_entries.lsda[unwind_entry] != 0
        can_fold: bool = not has_lsda and can_fold_unwind_mode(self.cputype, mode)
        entry: i64 = self.entries.count
        matches_previous: bool = (
            self.entries.output_section[entry - 1] == section_index and self.entries.encoding[entry - 1] == encoding
        )
        if can_fold and matches_previous and not self.entries.lsda_entry[entry - 1]:
            return
        self.entries.count += 1
        self.entries.output_section[entry], self.entries.offset[entry] = section_index, offset
        self.entries.encoding[entry], self.entries.lsda_entry[entry] = encoding, unwind_entry if has_lsda else 0
        self.lsda_count += has_lsda
        self.has_nonzero_encoding = self.has_nonzero_encoding or encoding != 0
        if mode != self.dwarf_mode:
            self.count_encoding(encoding)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def find_slot(self, encoding: i64) -> i64:
        """Return the hash table slot that holds `encoding`, or else the empty slot in which to insert it."""
        slot: i64 = combine_hash(encoding, 0) & (ENCODING_SLOT_COUNT - 1)
        while self.encoding_keys[slot] not in (0, encoding + 1):
            slot = (slot + 1) & (ENCODING_SLOT_COUNT - 1)
        return slot

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def count_encoding(self, encoding: i64) -> None:
        slot: i64 = self.find_slot(encoding)
        if self.encoding_keys[slot] or self.used_slot_count < MAX_COUNTED_ENCODINGS:
            self.used_slot_count += not self.encoding_keys[slot]
            self.encoding_keys[slot] = encoding + 1
            self.encoding_frequencies[slot] += 1

    def select_common_encodings(self) -> None:
        """Select the most frequent encodings, which all pages share."""
        sort_keys = []
        for slot in range(len(self.encoding_keys)):
            self.common_indexes[slot] = NOT_COMMON
            if self.encoding_keys[slot]:
                sort_keys.append((-self.encoding_frequencies[slot], self.encoding_keys[slot] - 1))
        self.common_encodings = [encoding for _, encoding in sorted(sort_keys)[:MAX_COMMON_ENCODINGS]]
        for index, encoding in enumerate(self.common_encodings):
            self.common_indexes[self.find_slot(encoding)] = index

    def split_into_pages(self) -> None:
        self.pages = SecondLevelPages()
        page_encodings: I64s = allocate_i64s(MAX_ENCODINGS)
        entry: i64 = 1
        while entry < self.entries.count:
            page: i64 = self.pages.extend(1)
            entry = self.fill_page(page, entry, len(self.common_encodings), page_encodings)

    @cython.cfunc
    @cython.nogil
    def fill_page(self, page: i64, first_entry: i64, common_count: i64, page_encodings: I64s) -> i64:
        """Assign the entries from `first_entry` to `page`, and return the first entry that does not fit.

        `page_encodings` is scratch space, which holds the page-local encodings by encoding index.
        """
        entry: i64 = first_entry
        encoding_count: i64 = common_count
        section_index: i64 = self.entries.output_section[first_entry]
        while entry < self.entries.count and self.entries.output_section[entry] == section_index:
            offset_in_page: i64 = self.entries.offset[entry] - self.entries.offset[first_entry]
            field_count: i64 = entry - first_entry + encoding_count - common_count
            # An entry needs up to two fields: itself and a page-local encoding.
            is_full: bool = encoding_count == MAX_ENCODINGS or field_count + 2 > MAX_FIELDS_PER_PAGE
            if is_full or offset_in_page >> FUNCTION_OFFSET_BITS:
                break
            encoding: i64 = self.entries.encoding[entry]
            encoding_index: i64 = self.common_indexes[self.find_slot(encoding)]
            if encoding_index == NOT_COMMON:
                page_encodings[encoding_count] = encoding  # the sentinel for the linear search
                encoding_index = common_count
                while page_encodings[encoding_index] != encoding:
                    encoding_index += 1
                encoding_count += encoding_index == encoding_count
            self.entries.encoding_index[entry] = encoding_index
            entry += 1
        self.pages.first_entry[page], self.pages.local_encoding_count[page] = first_entry, encoding_count - common_count
        return entry

    def compute_size(self, personality_count: i64) -> int:
        """Return the size of the section in bytes."""
        page_count: i64 = self.pages.count - 1
        field_count: i64 = len(self.common_encodings) + personality_count + self.entries.count - 1
        for page in range(1, self.pages.count):
            field_count += self.pages.local_encoding_count[page]
        # The first-level index ends with a sentinel entry.
        index_size: i64 = (page_count + 1) * INDEX_ENTRY_SIZE + self.lsda_count * LSDA_ENTRY_SIZE
        return HEADER_SIZE + index_size + page_count * PAGE_HEADER_SIZE + field_count * FIELD_SIZE

    def encode_section(self, ctx: LinkContext, personalities: list[SymbolId], code_end: i64) -> bytes:
        """Return the section contents. `code_end` is the end of the last code section, relative to the image base."""
        image_base = ctx.header_section.address
        got_offsets = [self.atoms.address[get_function_slot(self, symbol)] - image_base for symbol in personalities]
        max_offset = max(code_end, max(got_offsets, default=0))
        if max_offset > MASK32:
            raise_offset_overflow(max_offset)
        self.buffer = allocate_u8s(self.compute_size(len(personalities)))
        self.section_offsets = pack_i64s([section.address - image_base for section in ctx.output_sections])
        common_count = len(self.common_encodings)
        personalities_offset = HEADER_SIZE + FIELD_SIZE * common_count
        index_offset = personalities_offset + FIELD_SIZE * len(got_offsets)
        header_fields = [UNWIND_SECTION_VERSION, HEADER_SIZE, common_count]
        header_fields += [personalities_offset, len(got_offsets), index_offset, self.pages.count]
        for field_index, field in enumerate(header_fields + self.common_encodings + got_offsets):
            store32(self.buffer, FIELD_SIZE * field_index, field)
        self.write_pages(index_offset, common_count, image_base, code_end)
        return bytes(self.buffer)

    def write_pages(self, index_offset: i64, common_count: i64, image_base: i64, code_end: i64) -> None:
        """Write the first-level index at `index_offset`, followed by the LSDA index and the second-level pages."""
        lsda_index_offset: i64 = index_offset + self.pages.count * INDEX_ENTRY_SIZE
        page_offset: i64 = lsda_index_offset + self.lsda_count * LSDA_ENTRY_SIZE
        with cython.nogil:
            for page in range(1, self.pages.count):
                first_entry: i64 = self.pages.first_entry[page]
                entry_end: i64 = self.pages.first_entry[page + 1] if page + 1 < self.pages.count else self.entries.count
                function_offset: i64 = self.get_function_offset(first_entry)
                local_count: i64 = self.pages.local_encoding_count[page]
                index_offset = self.write_index_entry(index_offset, function_offset, page_offset, lsda_index_offset)
                page_offset = self.write_page(page_offset, first_entry, entry_end, local_count, common_count)
                lsda_index_offset = self.write_lsda_entries(lsda_index_offset, first_entry, entry_end, image_base)
            self.write_index_entry(index_offset, code_end, 0, lsda_index_offset)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_function_offset(self, entry: i64) -> i64:
        return self.section_offsets[self.entries.output_section[entry]] + self.entries.offset[entry]

    @cython.cfunc
    @cython.nogil
    def write_index_entry(self, offset: i64, function_offset: i64, page_offset: i64, lsda_index_offset: i64) -> i64:
        """Write a first-level index entry at `offset`, and return its end offset."""
        store32(self.buffer, offset, function_offset)
        store32(self.buffer, offset + FIELD_SIZE, page_offset)
        store32(self.buffer, offset + 2 * FIELD_SIZE, lsda_index_offset)
        return offset + INDEX_ENTRY_SIZE

    @cython.cfunc
    @cython.nogil
    def write_page(self, offset: i64, first_entry: i64, entry_end: i64, local_count: i64, common_count: i64) -> i64:
        """Write a compressed page with `local_count` page-local encodings at `offset`, and return its end offset."""
        entry_count: i64 = entry_end - first_entry
        entries_offset: i64 = offset + PAGE_HEADER_SIZE
        encodings_offset: i64 = entries_offset + FIELD_SIZE * entry_count
        store32(self.buffer, offset, UNWIND_SECOND_LEVEL_COMPRESSED)
        store32(self.buffer, offset + FIELD_SIZE, PAGE_HEADER_SIZE | entry_count << 16)
        store32(self.buffer, offset + 2 * FIELD_SIZE, (encodings_offset - offset) | local_count << 16)
        for entry in range(first_entry, entry_end):
            encoding_index: i64 = self.entries.encoding_index[entry]
            function_offset: i64 = self.entries.offset[entry] - self.entries.offset[first_entry]
            compressed_entry: i64 = encoding_index << FUNCTION_OFFSET_BITS | function_offset
            store32(self.buffer, entries_offset + FIELD_SIZE * (entry - first_entry), compressed_entry)
            if encoding_index >= common_count:
                local_index: i64 = encoding_index - common_count
                store32(self.buffer, encodings_offset + FIELD_SIZE * local_index, self.entries.encoding[entry])
        return encodings_offset + FIELD_SIZE * local_count

    @cython.cfunc
    @cython.nogil
    def write_lsda_entries(self, offset: i64, first_entry: i64, entry_end: i64, image_base: i64) -> i64:
        """Write the LSDA index entries for a range of page entries at `offset`, and return their end offset."""
        for entry in range(first_entry, entry_end):
            unwind_entry: UnwindId = self.entries.lsda_entry[entry]
            if unwind_entry:
                lsda_atom: AtomId = self.unwind_entries.lsda[unwind_entry]
                lsda_address: i64 = self.atoms.address[lsda_atom] + self.unwind_entries.lsda_offset[unwind_entry]
                if not 0 <= lsda_address - image_base <= MASK32:
                    raise_offset_overflow(lsda_address - image_base)
                store32(self.buffer, offset, self.get_function_offset(entry))
                store32(self.buffer, offset + FIELD_SIZE, lsda_address - image_base)
                offset += LSDA_ENTRY_SIZE
        return offset
