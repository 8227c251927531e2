"""Encodes chained fixups, as defined in <mach-o/fixup-chains.h>.

Each pointer holds its fixup and the distance to the next fixup in the same page.
"""

from struct import Struct

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s, allocate_u16s, pack_i64s
from probelink.columns.table import Table
from probelink.columns.types import I32s, I64s, U8s, U16s, i64
from probelink.columns.unaligned import align_up, sign_extend, store32, store64
from probelink.formats.macho.fixup_constants import (
    DYLD_CHAINED_IMPORT,
    DYLD_CHAINED_IMPORT_ADDEND,
    DYLD_CHAINED_IMPORT_ADDEND64,
    DYLD_CHAINED_PTR_64,
    DYLD_CHAINED_PTR_64_OFFSET,
    DYLD_CHAINED_PTR_ARM64E,
    DYLD_CHAINED_PTR_ARM64E_USERLAND24,
    DYLD_CHAINED_PTR_START_NONE,
)
from probelink.linker.linkedit.chained_pointers import (
    ARM64E_STRIDE,
    LOW56_MASK,
    MAX_INLINE_ADDEND,
    NEXT_SHIFT,
    PLAIN_STRIDE,
    can_encode_rebase,
    encode_bind,
    encode_rebase,
)
from probelink.linker.linkedit.fixups import Fixups, get_chain_ordinal, get_library_ordinal
from probelink.linker.linkedit.symbol_table import copy_name
from probelink.linker.model.accessors import is_weak_import
from probelink.linker.model.ids import SymbolId, SymbolIds
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import IMPORTED, Tables
from probelink.linker.options.platforms import has_feature
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.linkedit.chain_errors import create_import_count_error, create_unencodable_error

# fixups_version, starts_offset, imports_offset, symbols_offset, imports_count, imports_format, symbols_format
FIXUPS_HEADER = Struct("<7I4x")
# size, page_size, pointer_format, segment_offset, max_valid_pointer, page_count
STARTS_IN_SEGMENT = Struct("<IHHQIH")
STARTS_ALIGNMENT = 8
MAX_PAGE_COUNT = 0xFFFF
MAX_IMPORT_COUNT = 0xFF_FFFF
MAX_16_BIT_IMPORT_COUNT = 0xFFFF  # the limit of DYLD_CHAINED_PTR_ARM64E

IMPORT_SIZES = {DYLD_CHAINED_IMPORT: 4, DYLD_CHAINED_IMPORT_ADDEND: 8, DYLD_CHAINED_IMPORT_ADDEND64: 16}
# The fields of dyld_chained_import and dyld_chained_import_addend.
IMPORT32_ORDINAL_MASK, IMPORT32_MAX_ORDINAL = 0xFF, 0xF0
IMPORT32_WEAK_SHIFT = 8
IMPORT32_NAME_SHIFT, IMPORT32_NAME_BITS = 9, 23
IMPORT32_ADDEND_OFFSET = 4
# The fields of dyld_chained_import_addend64.
IMPORT64_ORDINAL_MASK = 0xFFFF
IMPORT64_WEAK_SHIFT = 16
IMPORT64_NAME_SHIFT = 32
IMPORT64_ADDEND_OFFSET = 8


@cython.final
@cython.cclass
class ChainedImports(Table):
    symbol: SymbolIds
    addend: I64s
    name_offset: I64s  # the offset of the name in the string pool that follows the imports


@cython.final
@cython.cclass
class ChainedFixupsEncoder(Tables):
    fixups: Fixups
    page_size: i64
    imports: ChainedImports
    import_by_fixup: I32s  # a row of `imports`, or 0 for a rebase
    import_format: i64
    pointer_format: i64
    stride: i64  # the unit of the `next` field in bytes
    image_base: i64
    target_base: i64  # the address to which the target of an unsigned rebase is relative
    string_pool_size: i64

    def __init__(self, tables: Tables, fixups: Fixups, page_size: i64) -> None:
        self.share_tables(tables)
        self.fixups, self.page_size = fixups, page_size
        self.imports, self.import_by_fixup = ChainedImports(fixups.count), allocate_i32s(fixups.count)
        self.import_format, self.string_pool_size = DYLD_CHAINED_IMPORT, 0
        self.stride = ARM64E_STRIDE if self.signs_pointers else PLAIN_STRIDE

    def encode_table(self, ctx: LinkContext, layout: Layout) -> bytes:
        """Return the contents of LC_DYLD_CHAINED_FIXUPS."""
        self.collect_imports(ctx, MAX_INLINE_ADDEND, MAX_IMPORT_COUNT)
        uses_offsets = has_feature(ctx.options, "DYLD_CHAINED_PTR_64_OFFSET") and not self.has_rebase_below(
            layout.image_base
        )
        needs_wide_ordinals = self.signs_pointers and self.imports.count - 1 > MAX_16_BIT_IMPORT_COUNT
        self.select_pointer_format(layout, uses_offsets or needs_wide_ordinals)
        starts = encode_image_starts(
            [self.encode_segment_starts(ctx, layout, segment_index) for segment_index in range(len(layout.segments))]
        )
        import_count, import_size = self.imports.count - 1, IMPORT_SIZES[self.import_format]
        imports_offset = FIXUPS_HEADER.size + len(starts)
        symbols_offset = imports_offset + import_count * import_size
        header: bytes = FIXUPS_HEADER.pack(
            0, FIXUPS_HEADER.size, imports_offset, symbols_offset, import_count, self.import_format, 0
        )
        return header + starts + self.encode_imports(import_size)

    def build_threaded_chains(self, ctx: LinkContext, layout: Layout) -> I32s:
        """Prepare the chains that BIND_OPCODE_THREADED describes, and return the first fixup of each."""
        self.collect_imports(ctx, 0, MAX_16_BIT_IMPORT_COUNT)
        self.select_pointer_format(layout, False)
        starts_chain: U8s = allocate_u8s(self.fixups.count)
        for fixup in range(1, self.fixups.count):
            self.check_encodable(ctx, layout, fixup)
            starts_chain[fixup] = fixup == 1 or not self.get_distance_to_next(fixup - 1)
        return find_nonzero_rows(starts_chain, len(starts_chain))

    def select_pointer_format(self, layout: Layout, uses_offsets: bool) -> None:
        if self.signs_pointers:
            self.pointer_format = DYLD_CHAINED_PTR_ARM64E_USERLAND24 if uses_offsets else DYLD_CHAINED_PTR_ARM64E
        else:
            self.pointer_format = DYLD_CHAINED_PTR_64_OFFSET if uses_offsets else DYLD_CHAINED_PTR_64
        self.image_base, self.target_base = layout.image_base, layout.image_base if uses_offsets else 0

    def has_rebase_below(self, address: i64) -> bool:
        """Return whether any rebase has a target below `address`, disregarding the high 8 bits."""
        for fixup in range(1, self.fixups.count):
            if not self.fixups.symbol[fixup] and self.fixups.addend[fixup] & LOW56_MASK < address:
                return True
        return False

    def collect_imports(self, ctx: LinkContext, max_inline_addend: i64, max_import_count: i64) -> None:
        """Assign an import to each bind. The binds of a symbol share one import if their addends fit in the pointer."""
        zero_addend_import: I32s = allocate_i32s(self.symbols.count)
        latest_import: I32s = allocate_i32s(self.symbols.count)
        with cython.nogil:
            for fixup in range(1, self.fixups.count):
                symbol: SymbolId = self.fixups.symbol[fixup]
                if not symbol:
                    continue
                is_inline: bool = 0 <= self.fixups.addend[fixup] <= max_inline_addend and not self.get_signing(fixup)
                addend: i64 = 0 if is_inline else self.fixups.addend[fixup]
                import_row: i64 = latest_import[symbol] if addend else zero_addend_import[symbol]
                if not import_row or self.imports.addend[import_row] != addend:
                    import_row = self.add_import(symbol, addend, latest_import[symbol])
                    latest_import[symbol] = import_row
                    if not addend:
                        zero_addend_import[symbol] = import_row
                self.import_by_fixup[fixup] = import_row
        import_count: i64 = self.imports.count - 1
        if import_count > max_import_count:
            raise create_import_count_error(ctx, import_count, max_import_count)

    @cython.cfunc
    @cython.nogil
    def add_import(self, symbol: SymbolId, addend: i64, previous_import: i64) -> i64:
        """Append an import and return its row. It shares the name of `previous_import`, unless that is 0."""
        import_row: i64 = self.imports.count
        self.imports.count += 1
        self.imports.symbol[import_row], self.imports.addend[import_row] = symbol, addend
        name_offset: i64 = self.imports.name_offset[previous_import] if previous_import else self.string_pool_size
        self.imports.name_offset[import_row] = name_offset
        if not previous_import:
            self.string_pool_size += self.input_symbols.length[self.symbols.input_symbol[symbol]] + 1
        has_wide_field: bool = sign_extend(addend, 32) != addend or name_offset >> IMPORT32_NAME_BITS != 0
        if has_wide_field or get_library_ordinal(self, self.fixups, symbol) > IMPORT32_MAX_ORDINAL:
            self.import_format = DYLD_CHAINED_IMPORT_ADDEND64
        elif addend:
            self.import_format = max(self.import_format, DYLD_CHAINED_IMPORT_ADDEND)
        return import_row

    def encode_imports(self, import_size: i64) -> bytes:
        """Return the import table, followed by its string pool."""
        string_pool_offset: i64 = (self.imports.count - 1) * import_size
        buffer: U8s = allocate_u8s(string_pool_offset + self.string_pool_size)
        with cython.nogil:
            for import_row in range(1, self.imports.count):
                self.write_import(buffer, (import_row - 1) * import_size, import_row)
                name_offset: i64 = string_pool_offset + self.imports.name_offset[import_row]
                copy_name(buffer, name_offset, self, self.symbols.input_symbol[self.imports.symbol[import_row]])
        return bytes(buffer)

    @cython.cfunc
    @cython.nogil
    def write_import(self, buffer: U8s, offset: i64, import_row: i64) -> None:
        symbol: SymbolId = self.imports.symbol[import_row]
        name_offset: i64 = self.imports.name_offset[import_row]
        weak_import_bit: i64 = self.symbols.kind[symbol] == IMPORTED and is_weak_import(self, symbol)
        ordinal: i64 = get_chain_ordinal(self, self.fixups, symbol)
        if self.import_format == DYLD_CHAINED_IMPORT_ADDEND64:
            lookup_bits: i64 = ordinal & IMPORT64_ORDINAL_MASK | weak_import_bit << IMPORT64_WEAK_SHIFT
            store64(buffer, offset, lookup_bits | name_offset << IMPORT64_NAME_SHIFT)
            store64(buffer, offset + IMPORT64_ADDEND_OFFSET, self.imports.addend[import_row])
        else:
            lookup_bits = ordinal & IMPORT32_ORDINAL_MASK | weak_import_bit << IMPORT32_WEAK_SHIFT
            store32(buffer, offset, lookup_bits | name_offset << IMPORT32_NAME_SHIFT)
            if self.import_format == DYLD_CHAINED_IMPORT_ADDEND:
                store32(buffer, offset + IMPORT32_ADDEND_OFFSET, self.imports.addend[import_row])

    def encode_segment_starts(self, ctx: LinkContext, layout: Layout, segment_index: i64) -> bytes:
        """Return the dyld_chained_starts_in_segment of a segment, or an empty result if it has no fixups."""
        segment = layout.segments[segment_index]
        page_starts: U16s = allocate_u16s(min(segment.file_size // self.page_size + 1, MAX_PAGE_COUNT))
        for page in range(len(page_starts)):
            page_starts[page] = DYLD_CHAINED_PTR_START_NONE
        page_count: i64 = 0
        for fixup in range(1, self.fixups.count):
            if self.fixups.segment_index[fixup] == segment_index:
                offset: i64 = self.fixups.offset[fixup]
                self.check_encodable(ctx, layout, fixup)
                if offset >= page_count * self.page_size:
                    page_count = offset // self.page_size + 1
                    page_starts[page_count - 1] = offset % self.page_size
        if not page_count:
            return b""
        encoded_starts = bytes(page_starts[:page_count])
        record_size = align_up(STARTS_IN_SEGMENT.size + len(encoded_starts), STARTS_ALIGNMENT)
        header = STARTS_IN_SEGMENT.pack(
            record_size, self.page_size, self.pointer_format, segment.address - layout.image_base, 0, page_count
        )
        return (header + encoded_starts).ljust(record_size, b"\0")

    @cython.cfunc
    @cython.inline
    def check_encodable(self, ctx: LinkContext, layout: Layout, fixup: i64) -> None:
        if not self.is_encodable(fixup):
            segment = layout.segments[self.fixups.segment_index[fixup]]
            raise create_unencodable_error(ctx, layout, segment.address + self.fixups.offset[fixup])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_signing(self, fixup: i64) -> i64:
        return self.fixups.signing[fixup] if self.signs_pointers else 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_rebase_target(self, fixup: i64) -> i64:
        """Return the target field of a rebase. In every format, that of a signed rebase is an offset."""
        return self.fixups.addend[fixup] - (self.image_base if self.get_signing(fixup) else self.target_base)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_encodable(self, fixup: i64) -> bool:
        offset: i64 = self.fixups.offset[fixup]
        crosses_page: bool = (offset & (self.page_size - 1)) + self.word_size > self.page_size
        if offset & (self.stride - 1) or crosses_page or offset >= MAX_PAGE_COUNT * self.page_size:
            return False
        if self.fixups.symbol[fixup]:
            return True
        return can_encode_rebase(self.signs_pointers, self.get_rebase_target(fixup), self.get_signing(fixup))

    def write_chains(self, layout: Layout, image: U8s) -> None:
        """Overwrite each pointer in `image` with its chained fixup. The atoms must be written already."""
        segment_offsets: I64s = pack_i64s([segment.file_offset for segment in layout.segments])
        with cython.nogil:
            for fixup in range(1, self.fixups.count):
                file_offset: i64 = segment_offsets[self.fixups.segment_index[fixup]] + self.fixups.offset[fixup]
                distance: i64 = self.get_distance_to_next(fixup)
                next_field: i64 = distance // ARM64E_STRIDE if self.signs_pointers else distance // PLAIN_STRIDE
                store64(image, file_offset, self.encode_pointer(fixup) | next_field << NEXT_SHIFT)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def encode_pointer(self, fixup: i64) -> i64:
        """Return the bind or the rebase for `fixup`, without its `next` field."""
        import_row: i64 = self.import_by_fixup[fixup]
        if import_row:
            inline_addend: i64 = self.fixups.addend[fixup] - self.imports.addend[import_row]
            return encode_bind(self.signs_pointers, import_row - 1, inline_addend, self.get_signing(fixup))
        return encode_rebase(self.signs_pointers, self.get_rebase_target(fixup), self.get_signing(fixup))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_distance_to_next(self, fixup: i64) -> i64:
        """Return the distance in bytes from `fixup` to the next fixup in its page, or 0 if it is the last."""
        if fixup + 1 == self.fixups.count or self.fixups.segment_index[fixup + 1] != self.fixups.segment_index[fixup]:
            return 0
        offset, next_offset = self.fixups.offset[fixup], self.fixups.offset[fixup + 1]
        is_same_page: bool = (offset ^ next_offset) < self.page_size
        return next_offset - offset if is_same_page else 0


def encode_image_starts(segment_records: list[bytes]) -> bytes:
    """Return dyld_chained_starts_in_image, followed by the `segment_records` whose offsets it lists."""
    header_format = Struct(f"<{len(segment_records) + 1}I")
    header_size = align_up(header_format.size, STARTS_ALIGNMENT)
    record_offsets, next_offset = [], header_size
    for record in segment_records:
        record_offsets.append(next_offset if record else 0)
        next_offset += len(record)
    header = header_format.pack(len(segment_records), *record_offsets)
    return header.ljust(header_size, b"\0") + b"".join(segment_records)
