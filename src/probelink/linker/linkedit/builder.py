"""Builds the tables of __LINKEDIT concurrently, and assigns their file offsets."""

lazy from collections.abc import Callable

from probelink.errors import ChainedFixupError, ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.layout.limits import check_file_offset, check_segment_end
from probelink.linker.layout.load_commands import LinkeditLayout, list_lazy_load_tables
from probelink.linker.layout.segments import round_up
from probelink.linker.linkedit.code_signature import get_signature_size
from probelink.linker.linkedit.code_tables import encode_data_in_code, encode_function_starts
from probelink.linker.linkedit.export_trie import ExportTrieBuilder
from probelink.linker.linkedit.fixups import Fixups, collect_fixups
from probelink.linker.linkedit.stabs import DebugMap
from probelink.linker.linkedit.symbol_table import INDIRECT_ENTRY_SIZE, SymbolTable
from probelink.linker.model.tables import WEAK_DEFINITION
lazy from probelink.columns.types import U8s
lazy from probelink.formats.macho.relocations import RELOCATION_SIZE
lazy from probelink.linker.bind.got_and_stubs import LazyBindings
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.linkedit.chained_fixups import ChainedFixupsEncoder
lazy from probelink.linker.linkedit.dyld_info import DyldInfoEncoder
lazy from probelink.linker.linkedit.local_relocations import encode_local_relocations
lazy from probelink.linker.linkedit.section_chains import SectionChainsEncoder
lazy from probelink.linker.model.ids import SymbolId
lazy from probelink.linker.patterns import match_symbols

ENCODED_TABLE_ORDER = (
    "local relocations",
    "chained fixups",
    "rebase",
    "bind",
    "weak bind",
    "lazy bind",
    "exports",
    "split info",
    "function starts",
    "data in code",
)
INDIRECT_SECTION_TYPES = (
    macho.S_NON_LAZY_SYMBOL_POINTERS,
    macho.S_LAZY_SYMBOL_POINTERS,
    macho.S_THREAD_LOCAL_VARIABLE_POINTERS,
    macho.S_SYMBOL_STUBS,
)
SIGNATURE_ALIGNMENT = 16
NEGATION_TABLE = bytes([1, 0]).ljust(256)  # makes `bytes.translate` exchange 0 and 1

type FileRange = tuple[int, int]  # an offset and a size
type Task = tuple[Callable[[], object], FileRange]  # a function, and the range of the output file that it writes


def select_stripped_locals(ctx: LinkContext) -> U8s:
    """Return a flag for each symbol that the lists of local symbols strip, or an empty column if there is no list."""
    options = ctx.options
    if options.keep_listed_locals:
        is_retained = bytearray(match_symbols(ctx, options.keep_local_patterns, externals_only=False))
        return memoryview(is_retained.translate(NEGATION_TABLE))
    if options.strip_local_patterns:
        return match_symbols(ctx, options.strip_local_patterns, externals_only=False)
    return memoryview(bytearray())


class LinkeditBuilder(LinkeditLayout):
    """Encodes the small tables in separate buffers, and writes the large symbol table directly into the output."""

    def __init__(
        self, ctx: LinkContext, layout: Layout, lazy_bindings: LazyBindings, import_aliases: dict[SymbolId, SymbolId]
    ) -> None:
        super().__init__()
        self.ctx, self.layout, self.lazy_bindings, self.import_aliases = ctx, layout, lazy_bindings, import_aliases
        self.encoded_tables: dict[str, bytes | memoryview] = {}
        self.chained_fixups: ChainedFixupsEncoder | SectionChainsEncoder | None = None
        self.debug_map = DebugMap(ctx)
        self.symbol_table = SymbolTable(ctx, layout, select_stripped_locals(ctx), self.debug_map.has_stabs)
        self.indirect_sections = [section for section in layout.sections if section.type in INDIRECT_SECTION_TYPES]

    def build_tables(self, concurrent_tasks: list[Callable[[], None]]) -> None:
        """Build the tables and assign their file ranges.

        The export trie usually takes longest, so the other threads also run `concurrent_tasks`.
        """
        table_tasks = [self.build_export_trie, self.count_symbols, self.build_fixups, self.build_code_tables]
        self.ctx.threads.run_tasks([*table_tasks, *concurrent_tasks])
        for table_name, dylib in zip(list_lazy_load_tables(self.layout), self.layout.image.lazy_dylibs, strict=True):
            self.encoded_tables[table_name] = dylib.encode_record(self.ctx)
        for section in self.indirect_sections:
            section.first_indirect_symbol = self.indirect_count
            self.indirect_count += len(section.atoms)
        *group_sizes, string_table_size = self.symbol_table.assign_block_ranges(
            self.debug_map.stab_count, len(self.debug_map.strings)
        )
        self.local_count, self.external_count, self.undefined_count = group_sizes
        self.assign_file_ranges(sum(group_sizes), string_table_size)

    def build_export_trie(self) -> None:
        if not self.ctx.options.uses_dyld:
            return
        trie_builder = ExportTrieBuilder(self.ctx.tables)
        self.encoded_tables["exports"] = trie_builder.encode_trie(self.layout.image_base)
        self.defines_weak = bool(trie_builder.weak_flags or trie_builder.reexported_flags & WEAK_DEFINITION)
        self.exports_weak = bool(trie_builder.weak_flags & WEAK_DEFINITION)

    def count_symbols(self) -> None:
        if not self.ctx.options.strip_debug:
            self.debug_map.collect_units(self.ctx)
        for block in self.symbol_table.list_blocks():
            self.symbol_table.count_block(block)

    def build_fixups(self) -> None:
        ctx, layout = self.ctx, self.layout
        fixups = collect_fixups(ctx, layout)
        self.binds_to_weak = fixups.binds_to_weak
        if ctx.options.chain_starts:
            section_chains = self.chained_fixups = SectionChainsEncoder(ctx.tables, fixups)
            section_chains.encode_starts(ctx, layout)
        elif not ctx.options.uses_dyld:
            relocations = self.encoded_tables["local relocations"] = encode_local_relocations(ctx, layout, fixups)
            self.relocation_count = len(relocations) // RELOCATION_SIZE
        elif ctx.tables.signs_pointers:
            self.encode_signed_fixups(fixups)
        elif not (ctx.options.chained_fixups and self.try_encode_chained_fixups(fixups)):
            encoder = DyldInfoEncoder(ctx.tables, fixups, layout.image.is_pie)
            self.encoded_tables.update(encoder.encode_tables(ctx, layout, self.lazy_bindings))

    def encode_signed_fixups(self, fixups: Fixups) -> None:
        """Encode `fixups` for arm64e, where only a chain can sign a pointer. Older systems find it by bind opcodes."""
        ctx = self.ctx
        chains = self.chained_fixups = ChainedFixupsEncoder(ctx.tables, fixups, ctx.target.page_size)
        if ctx.options.chained_fixups:
            self.encoded_tables["chained fixups"] = chains.encode_table(ctx, self.layout)
            return
        chain_starts, imports = chains.build_threaded_chains(ctx, self.layout), chains.imports
        self.encoded_tables["bind"] = DyldInfoEncoder(ctx.tables, fixups, True).encode_threaded_binds(
            imports.symbol[1 : imports.count], imports.addend[1 : imports.count], chain_starts
        )

    def try_encode_chained_fixups(self, fixups: Fixups) -> bool:
        """Encode `fixups` as chains, and return whether that is possible. If not, ld64 also uses classic fixups.

        The layout suits both formats: no symbol is bound lazily, and the header has room for either's load commands.
        """
        ctx = self.ctx
        encoder = ChainedFixupsEncoder(ctx.tables, fixups, ctx.target.page_size)
        try:
            self.encoded_tables["chained fixups"] = encoder.encode_table(ctx, self.layout)
        except ChainedFixupError as error:
            if "-fixup_chains" in ctx.options.arguments or ctx.options.fatal_warnings:
                raise ProbelinkError(f"{error}; link with -no_fixup_chains") from None
            ctx.warn(f"{error}; the output uses classic fixups instead")
            return False
        self.chained_fixups = encoder
        return True

    def build_code_tables(self) -> None:
        function_starts = encode_function_starts(self.ctx, self.layout)  # always runs, since it checks alignment
        if self.ctx.options.shared_cache_marker:
            self.encoded_tables["split info"] = b""
        if self.ctx.options.function_starts:
            self.encoded_tables["function starts"] = function_starts
        if self.ctx.options.data_in_code:
            self.encoded_tables["data in code"] = encode_data_in_code(self.ctx, self.layout)

    def assign_file_ranges(self, symbol_count: int, string_table_size: int) -> None:
        """Assign contiguous file ranges to the tables, in the order that Apple's `strip` and `codesign` require."""
        ctx, word_size, segment = self.ctx, self.ctx.target.word_size, self.layout.segments[-1]
        table_names = *ENCODED_TABLE_ORDER, *list_lazy_load_tables(self.layout)
        sizes = {name: len(self.encoded_tables[name]) for name in table_names if name in self.encoded_tables}
        sizes["symbols"] = symbol_count * records.NLIST[word_size].size
        sizes["indirect symbols"] = self.indirect_count * INDIRECT_ENTRY_SIZE
        sizes["strings"] = string_table_size
        file_offset = segment.file_offset
        for table_name, size in sizes.items():
            padded_size = round_up(size, word_size)
            self.file_ranges[table_name] = file_offset, padded_size
            file_offset += padded_size
        if ctx.options.adhoc_codesign:
            signature_offset = round_up(file_offset, SIGNATURE_ALIGNMENT)
            signature_size = get_signature_size(ctx, signature_offset)
            self.file_ranges["signature"] = signature_offset, signature_size
            file_offset = signature_offset + signature_size
        check_file_offset(file_offset, hint="-S and -x reduce the size of the symbol table")
        self.file_size, segment.file_size = file_offset, file_offset - segment.file_offset
        segment.size = round_up(segment.file_size, ctx.options.segment_alignment)
        if not ctx.options.preload:  # otherwise the segment is not mapped
            check_segment_end(segment, word_size)

    def get_table_buffer(self, image: U8s, table_name: str) -> U8s:
        offset, size = self.file_ranges[table_name]
        return image[offset : offset + size]

    def list_write_tasks(self, image: U8s) -> list[Task]:
        """Return the tasks that can write to `image` concurrently with the atoms.

        The range of a symbol block's task covers only its names, although the task also writes its nlists.
        """
        symbol_table = self.symbol_table
        symbol_table.nlists = self.get_table_buffer(image, "symbols")
        symbol_table.strings = self.get_table_buffer(image, "strings")

        def create_copy_task(table_name: str, contents: bytes | bytearray | memoryview) -> Task:
            def copy_contents() -> None:
                self.get_table_buffer(image, table_name)[: len(contents)] = contents

            return copy_contents, (self.get_file_offset(table_name), len(contents))

        def create_block_task(block: int) -> Task:
            start, end = symbol_table.get_string_range(block)
            return lambda: symbol_table.write_block(block), (self.get_file_offset("strings") + start, end - start)

        return [
            *[create_copy_task(table_name, contents) for table_name, contents in self.encoded_tables.items()],
            create_copy_task("strings", self.debug_map.strings),
            *map(create_block_task, symbol_table.list_blocks()),
        ]

    def write_dependent_data(self, image: U8s) -> None:
        """Write the data that depends on the symbol blocks and the atoms, which must be in `image` already."""
        self.debug_map.write_stabs(self.symbol_table)
        self.symbol_table.write_aliases(self.import_aliases)
        indirect_table = self.get_table_buffer(image, "indirect symbols")
        for section in self.indirect_sections:
            entries = indirect_table[section.first_indirect_symbol * INDIRECT_ENTRY_SIZE :]
            self.symbol_table.write_indirect_symbols(entries, section.atoms, section.type == macho.S_SYMBOL_STUBS)
        if self.chained_fixups:
            self.chained_fixups.write_chains(self.layout, image)


@timed_pass
def build_linkedit(
    ctx: LinkContext,
    layout: Layout,
    lazy_bindings: LazyBindings,
    import_aliases: dict[SymbolId, SymbolId],
    concurrent_tasks: list[Callable[[], None]],
) -> LinkeditBuilder:
    linkedit = LinkeditBuilder(ctx, layout, lazy_bindings, import_aliases)
    linkedit.build_tables(concurrent_tasks)
    return linkedit
