"""Builds the symbol table, the string table and the indirect symbol table."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u8s, allocate_u32s, pack_i64s
from probelink.columns.strings import prefetch_string
from probelink.columns.types import I32s, I64s, U8s, U32s, i64
from probelink.columns.unaligned import copy_bytes, store32, store_word
from probelink.formats.macho.constants import (
    DYNAMIC_LOOKUP_ORDINAL,
    INDIRECT_SYMBOL_ABS,
    INDIRECT_SYMBOL_LOCAL,
    N_ABS,
    N_ARM_THUMB_DEF,
    N_EXT,
    N_INDR,
    N_PEXT,
    N_SECT,
    N_WEAK_DEF,
    N_WEAK_REF,
)
from probelink.formats.macho.constants import REFERENCED_DYNAMICALLY as N_REFERENCED_DYNAMICALLY
from probelink.formats.macho.records import NLIST_TYPE, NLIST_VALUE
from probelink.linker.model.accessors import is_global, is_in_output, is_weak_import
from probelink.linker.model.ids import AtomId, AtomIds, InputSymbolId, ObjectId, SymbolId
from probelink.linker.model.tables import (
    ABSOLUTE,
    ALIAS,
    IMPORTED,
    NEEDS_BINDING,
    NOT_IN_SYMTAB,
    PRIVATE_EXTERN,
    REEXPORTED,
    REFERENCED_DYNAMICALLY,
    THUMB,
    WEAK_DEFINITION,
    Tables,
)
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

# Symbol groups. The first three are the consecutive ranges of the symbol table that LC_DYSYMTAB describes.
GROUP_LOCAL, GROUP_EXTERNAL, GROUP_UNDEFINED = 0, 1, 2
NLIST_GROUP_COUNT = 3
GROUP_NAME_ONLY = 3  # a stripped local symbol whose name a stab may use
GROUP_OMITTED = 4

SYMBOLS_PER_BLOCK = 1 << 14
PREFETCH_BATCH_SIZE = 64
STRING_TABLE_PREFIX = b" \0"  # offset 1 is the empty name
INDIRECT_ENTRY_SIZE = 4
LIBRARY_ORDINAL_MASK, LIBRARY_ORDINAL_SHIFT = 0xFF, 8  # the library ordinal field of n_desc
N_SECT_SHIFT, N_DESC_SHIFT = 8, 16  # the bit offsets in the 32-bit word that starts with n_type


@cython.final
@cython.cclass
class SymbolTable(Tables):
    """Processes the symbols in blocks: every block is counted, then assigned its ranges, then written."""

    is_stripped: U8s  # a mask of the local symbols to omit, indexed by symbol; it may be empty
    strips_all_locals: bool  # whether all local symbols are omitted
    has_stabs: U8s  # indexed by object: whether its stabs need the names of its stripped symbols
    section_numbers: I64s  # the n_sect of each output section
    # Indexed by SymbolId.
    symbol_groups: U8s
    nlist_indexes: I32s  # the index of the symbol's nlist in the symbol table
    name_offsets: U32s  # the offset of the name in the string table
    # Indexed by block.
    block_string_sizes: I64s
    block_string_offsets: I64s
    # Indexed by `block * NLIST_GROUP_COUNT + group`.
    block_nlist_counts: I64s
    block_nlist_starts: I64s
    # The output buffers, which the caller sets before any block is written.
    nlists: U8s
    strings: U8s

    def __init__(self, ctx: LinkContext, layout: Layout, is_stripped: U8s, has_stabs: U8s) -> None:
        self.share_tables(ctx.tables)
        self.is_stripped, self.strips_all_locals, self.has_stabs = is_stripped, ctx.options.strip_locals, has_stabs
        section_numbers = {section.index: number for number, section in enumerate(layout.sections, 1)}
        self.section_numbers = pack_i64s([section_numbers.get(section.index, 1) for section in ctx.output_sections])
        self.symbol_groups = allocate_u8s(self.symbols.count)
        self.nlist_indexes = allocate_i32s(self.symbols.count)
        self.name_offsets = allocate_u32s(self.symbols.count)
        block_count: i64 = self.symbols.count // SYMBOLS_PER_BLOCK + 1
        self.block_string_sizes = allocate_i64s(block_count)
        self.block_string_offsets = allocate_i64s(block_count)
        self.block_nlist_counts = allocate_i64s(block_count * NLIST_GROUP_COUNT)
        self.block_nlist_starts = allocate_i64s(block_count * NLIST_GROUP_COUNT)

    def list_blocks(self) -> range:
        return range(len(self.block_string_sizes))

    def count_block(self, block: i64) -> None:
        """Classify the symbols of `block`, and count their nlists and the bytes of their names."""
        string_size: i64 = 0
        with cython.nogil:
            for symbol in range(block * SYMBOLS_PER_BLOCK, min((block + 1) * SYMBOLS_PER_BLOCK, self.symbols.count)):
                group: i64 = self.classify_symbol(symbol)
                self.symbol_groups[symbol] = group
                if group < NLIST_GROUP_COUNT:
                    self.block_nlist_counts[block * NLIST_GROUP_COUNT + group] += 1
                if group != GROUP_OMITTED:
                    string_size += self.input_symbols.length[self.symbols.input_symbol[symbol]] + 1
        self.block_string_sizes[block] = string_size

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def classify_symbol(self, symbol: SymbolId) -> i64:
        if self.symbols.kind[symbol] == IMPORTED:
            return GROUP_UNDEFINED if self.symbols.is_used[symbol] else GROUP_OMITTED
        if self.symbols.kind[symbol] == ALIAS:
            return GROUP_EXTERNAL if self.symbols.flags[symbol] & REEXPORTED else GROUP_OMITTED
        if self.symbols.flags[symbol] & NOT_IN_SYMTAB or not is_in_output(self, symbol):
            return GROUP_OMITTED
        if is_global(self, symbol):
            return GROUP_EXTERNAL
        if self.strips_all_locals or (symbol < len(self.is_stripped) and self.is_stripped[symbol]):
            obj: ObjectId = self.input_symbols.object[self.symbols.input_symbol[symbol]]
            return GROUP_NAME_ONLY if self.has_stabs[obj] else GROUP_OMITTED
        return GROUP_LOCAL

    def assign_block_ranges(self, stab_count: i64, first_string_offset: i64) -> list[int]:
        """Assign each block its nlist indexes after `stab_count` stabs, and its names from `first_string_offset`.

        Return the counts of local (including stabs), external and undefined nlists, then the string table size.
        """
        group_sizes = []
        group_start: i64 = 0
        nlist_index: i64 = stab_count
        for group in range(NLIST_GROUP_COUNT):
            for block_group in range(group, len(self.block_nlist_counts), NLIST_GROUP_COUNT):
                self.block_nlist_starts[block_group] = nlist_index
                nlist_index += self.block_nlist_counts[block_group]
            group_sizes.append(nlist_index - group_start)
            group_start = nlist_index
        string_offset: i64 = first_string_offset
        for block in range(len(self.block_string_sizes)):
            self.block_string_offsets[block] = string_offset
            string_offset += self.block_string_sizes[block]
        return [*group_sizes, string_offset]

    def get_string_range(self, block: i64) -> tuple[int, int]:
        """Return the start and the end of the names of `block` in the string table, with any final padding."""
        is_last: bool = block + 1 == len(self.block_string_offsets)
        return self.block_string_offsets[block], len(self.strings) if is_last else self.block_string_offsets[block + 1]

    def write_block(self, block: i64) -> None:
        """Write the names and the nlists of the symbols in `block`."""
        next_indexes: I64s = allocate_i64s(NLIST_GROUP_COUNT)  # the next nlist index of each group
        next_indexes[:] = self.block_nlist_starts[block * NLIST_GROUP_COUNT : (block + 1) * NLIST_GROUP_COUNT]
        string_offset: i64 = self.block_string_offsets[block]
        # This store prevents the C compiler from eliminating the prefetching loads.
        prefetch_sink: I64s = allocate_i64s(1)
        with cython.nogil:
            for symbol in range(block * SYMBOLS_PER_BLOCK, min((block + 1) * SYMBOLS_PER_BLOCK, self.symbols.count)):
                if not symbol % PREFETCH_BATCH_SIZE:
                    batch_end: SymbolId = min(symbol + PREFETCH_BATCH_SIZE, self.symbols.count)
                    prefetch_sink[0] = self.prefetch_names(symbol, batch_end)
                group: i64 = self.symbol_groups[symbol]
                if group != GROUP_OMITTED:
                    self.name_offsets[symbol] = string_offset
                    string_offset += copy_name(self.strings, string_offset, self, self.symbols.input_symbol[symbol]) + 1
                if group < NLIST_GROUP_COUNT:
                    self.nlist_indexes[symbol] = next_indexes[group]
                    next_indexes[group] += 1
                    self.write_symbol(symbol, group)

    @cython.cfunc
    @cython.nogil
    def prefetch_names(self, first_symbol: SymbolId, symbol_end: SymbolId) -> i64:
        """Load the names of a range of symbols into the cache. Return a checksum, which the caller must store."""
        checksum: i64 = 0
        for symbol in range(first_symbol, symbol_end):
            is_omitted: bool = self.symbol_groups[symbol] == GROUP_OMITTED
            input_symbol: InputSymbolId = 0 if is_omitted else self.symbols.input_symbol[symbol]
            name_start: i64 = self.input_symbols.start[input_symbol]
            checksum += prefetch_string(self.data, name_start, self.input_symbols.length[input_symbol])
        return checksum

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_symbol(self, symbol: SymbolId, group: i64) -> None:
        flags: i64 = self.symbols.flags[symbol]
        n_type: i64 = N_EXT if group != GROUP_LOCAL else N_PEXT if flags & PRIVATE_EXTERN else 0
        n_sect: i64 = 0
        n_desc: i64 = N_WEAK_DEF if flags & WEAK_DEFINITION and group != GROUP_LOCAL else 0
        if group == GROUP_UNDEFINED:
            # The special ordinals are negative, and their low bytes equal the values that n_desc uses for them.
            ordinal: i64 = min(self.symbols.dylib_ordinal[symbol], DYNAMIC_LOOKUP_ORDINAL)
            n_desc |= (ordinal & LIBRARY_ORDINAL_MASK) << LIBRARY_ORDINAL_SHIFT
            n_desc |= N_WEAK_REF if is_weak_import(self, symbol) else 0
        else:
            n_desc |= N_ARM_THUMB_DEF if flags & THUMB else 0
            n_desc |= N_REFERENCED_DYNAMICALLY if flags & REFERENCED_DYNAMICALLY else 0
            is_absolute: bool = self.symbols.kind[symbol] == ABSOLUTE
            n_type |= N_ABS if is_absolute else N_SECT
            n_sect = 0 if is_absolute else self.section_numbers[self.atoms.output_section[self.symbols.atom[symbol]]]
        n_value: i64 = get_nlist_address(self, symbol)
        write_nlist(
            self.nlists,
            self.word_size,
            self.nlist_indexes[symbol],
            self.name_offsets[symbol],
            n_type,
            n_sect,
            n_desc,
            n_value,
        )

    def write_aliases(self, import_aliases: dict[SymbolId, SymbolId]) -> None:
        """Write each exported alias of an import as an N_INDR nlist, whose n_value is the import's name offset."""
        for alias, imported_symbol in import_aliases.items():
            if self.symbol_groups[alias] == GROUP_EXTERNAL:
                n_strx: i64 = self.name_offsets[alias]
                n_value: i64 = self.name_offsets[imported_symbol]
                write_nlist(
                    self.nlists, self.word_size, self.nlist_indexes[alias], n_strx, N_INDR | N_EXT, 0, 0, n_value
                )

    def write_indirect_symbols(self, buffer: U8s, atoms: AtomIds, is_stub_section: bool) -> None:
        """Write to `buffer` the indirect symbol table entries for `atoms`, which are symbol pointers or stubs.

        A stub's first relocation refers to its pointer, and a pointer's first relocation refers to its symbol.
        """
        with cython.nogil:
            for index in range(len(atoms)):
                atom: AtomId = atoms[index]
                pointer: AtomId = -self.relocs.referent[self.atoms.first_reloc[atom]] if is_stub_section else atom
                entry: i64 = INDIRECT_SYMBOL_LOCAL | INDIRECT_SYMBOL_ABS
                if pointer > 0 and self.atoms.first_reloc[pointer] < self.atoms.reloc_end[pointer]:
                    symbol: SymbolId = max(0, self.relocs.referent[self.atoms.first_reloc[pointer]])
                    entry = (
                        self.nlist_indexes[symbol]
                        if self.symbols.flags[symbol] & NEEDS_BINDING
                        else INDIRECT_SYMBOL_LOCAL
                    )
                store32(buffer, index * INDIRECT_ENTRY_SIZE, entry)


@cython.cfunc
@cython.inline
@cython.nogil
def copy_name(buffer: U8s, offset: i64, tables: Tables, input_symbol: InputSymbolId) -> i64:
    """Copy the name of `input_symbol`, without its NUL terminator, to `offset` in `buffer`. Return its length."""
    name_length: i64 = tables.input_symbols.length[input_symbol]
    copy_bytes(buffer, offset, tables.data, tables.input_symbols.start[input_symbol], name_length)
    return name_length


@cython.cfunc
@cython.inline
@cython.nogil
def get_nlist_address(tables: Tables, symbol: SymbolId) -> i64:
    """Return the n_value of `symbol`: its address without the Thumb bit."""
    address: i64 = tables.symbols.address[symbol]
    return address & ~1 if tables.symbols.flags[symbol] & THUMB else address


@cython.cfunc
@cython.inline
@cython.nogil
def write_nlist(
    nlists: U8s, word_size: i64, nlist_index: i64, n_strx: i64, n_type: i64, n_sect: i64, n_desc: i64, n_value: i64
) -> None:
    offset: i64 = nlist_index * (NLIST_VALUE + word_size)
    store32(nlists, offset, n_strx)
    store32(nlists, offset + NLIST_TYPE, n_type | n_sect << N_SECT_SHIFT | n_desc << N_DESC_SHIFT)
    store_word(nlists, offset + NLIST_VALUE, word_size, n_value)
