"""Lays out and writes an MH_OBJECT file: the header, the section contents, the relocations and the symbol tables."""

lazy from collections.abc import Callable

from probelink.columns.arrays import allocate_u8s
from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.files import AtomicFile
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.relocations import RELOCATION_SIZE
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.layout.image_layout import ImageProperties, Layout
from probelink.linker.layout.limits import check_field_width, check_file_offset, check_sections, check_segment_end
from probelink.linker.layout.load_commands import encode_section_header, list_version_commands
from probelink.linker.layout.segments import get_section_rank, round_up
from probelink.linker.linkedit.code_tables import encode_data_in_code
from probelink.linker.linkedit.stabs import DebugMap
from probelink.linker.linkedit.symbol_table import SymbolTable
from probelink.linker.load.auto_link import read_linker_options
from probelink.linker.model.segments import OutputSection, Segment
from probelink.linker.model.tables import HAS_LINKER_OPTIONS, SUBSECTIONS_VIA_SYMBOLS
from probelink.linker.relocatable.contents import ContentWriter
from probelink.linker.relocatable.symbols import NlistPatcher
from probelink.linker.write.output_file import preallocate_file
lazy from probelink.formats.macho.records import LoadCommand
lazy from probelink.linker.model.ids import AtomIds, SymbolId, SymbolIds

SYMBOL_POINTER_TYPES = (
    macho.S_NON_LAZY_SYMBOL_POINTERS,
    macho.S_LAZY_SYMBOL_POINTERS,
    macho.S_THREAD_LOCAL_VARIABLE_POINTERS,
)
VM_PROT_ALL = macho.VM_PROT_READ | macho.VM_PROT_WRITE | macho.VM_PROT_EXECUTE
INDIRECT_SYMBOL_SIZE = 4
R_ADDRESS_BITS = 31  # the top bit marks a scattered relocation
BYTES_PER_TASK = 1 << 21
SYMBOLS_PER_TASK = 1 << 15

type Region = str | OutputSection  # a part of the file: a name, or the section whose relocations it holds
type FileRanges = dict[Region, tuple[int, int]]  # the file offset and the size of each region


@timed_pass
def lay_out_object(ctx: LinkContext, image: ImageProperties) -> Layout:
    """Lay out the sections in one unnamed segment at address 0. __TEXT comes first, which keeps branches short."""
    sections = [section for section in ctx.output_sections[1:] if len(section.atoms) or section.render_contents]
    check_sections(sections, ctx.target.word_size)
    sections.sort(
        key=lambda section: (section.is_zerofill, section.segment_name != "__TEXT", get_section_rank(ctx, section))
    )
    segment = Segment("")
    segment.sections = sections
    for section in sections:
        section.address = round_up(segment.size, 1 << section.p2align)
        segment.size = section.address + section.size
        if not section.is_zerofill:
            segment.file_size = segment.size
    check_file_offset(segment.file_size)
    check_segment_end(segment, ctx.target.word_size)
    return Layout(image, [segment])


@timed_pass
def write_object(
    ctx: LinkContext, layout: Layout, atom_labels: SymbolIds, import_aliases: dict[SymbolId, SymbolId]
) -> None:
    writer = ObjectWriter(ctx, layout, atom_labels)
    writer.build_symbol_table(import_aliases)  # relocation entries need the symbol indexes
    writer.build_contents()
    writer.write_file()


def collect_linker_options(ctx: LinkContext) -> list[LoadCommand]:
    """Return the distinct LC_LINKER_OPTION commands of -add_linker_option and of the loaded objects."""
    linker_options = []
    for obj in [0, *ctx.find_objects_with_flag(HAS_LINKER_OPTIONS)]:
        with ErrorContext(ctx.get_object_name(obj)):
            linker_options += read_linker_options(ctx, obj)
    return [records.create_linker_option_command(strings.split(b"\0")) for strings in dict.fromkeys(linker_options)]


def compute_header_flags(ctx: LinkContext) -> int:
    """Return MH_SUBSECTIONS_VIA_SYMBOLS if every loaded object has that flag, and otherwise 0."""
    is_splittable = len(ctx.find_objects_with_flag(SUBSECTIONS_VIA_SYMBOLS)) == len(ctx.loaded_objects)
    return macho.MH_SUBSECTIONS_VIA_SYMBOLS if is_splittable else 0


class ObjectWriter:
    def __init__(self, ctx: LinkContext, layout: Layout, atom_labels: SymbolIds) -> None:
        self.ctx, self.atom_labels, self.cpusubtype = ctx, atom_labels, layout.image.cpusubtype
        self.word_size, self.segment = ctx.target.word_size, layout.segments[0]
        self.debug_map = DebugMap(ctx)
        self.symtab = SymbolTable(ctx, layout, allocate_u8s(0), self.debug_map.has_stabs)
        # With -x, `assign_labels` has already converted the local symbols to labels.
        self.symtab.strips_all_locals = False
        self.symbol_counts: list[int] = []  # the counts of local, external and undefined symbols
        self.contents = allocate_u8s(round_up(self.segment.file_size, self.word_size))
        self.relocation_chunks: dict[Region, list[memoryview]] = {section: [] for section in layout.sections}
        self.indirect_symbol_chunks: list[memoryview] = []
        self.indirect_symbol_count = 0
        self.data_in_code = encode_data_in_code(ctx, layout)
        self.linker_option_commands = collect_linker_options(ctx) if ctx.options.auto_link else []

    def build_symbol_table(self, import_aliases: dict[SymbolId, SymbolId]) -> None:
        ctx, symtab, debug_map = self.ctx, self.symtab, self.debug_map
        if not ctx.options.strip_debug and not ctx.options.strip_locals:
            debug_map.collect_units(ctx)
        ctx.threads.run_indexed(symtab.count_block, len(symtab.list_blocks()))
        *self.symbol_counts, string_table_size = symtab.assign_block_ranges(
            debug_map.stab_count, len(debug_map.strings)
        )
        symtab.nlists = allocate_u8s(sum(self.symbol_counts) * records.NLIST[self.word_size].size)
        symtab.strings = allocate_u8s(round_up(string_table_size, self.word_size))
        memoryview(symtab.strings)[: len(debug_map.strings)] = debug_map.strings
        ctx.threads.run_indexed(symtab.write_block, len(symtab.list_blocks()))
        debug_map.write_stabs(symtab)
        symtab.write_aliases(import_aliases)
        patcher = NlistPatcher(ctx.tables, symtab.nlists, symtab.nlist_indexes, symtab.name_offsets)
        ctx.threads.run_ranges(patcher.patch_nlists, 1, ctx.tables.symbols.count, SYMBOLS_PER_TASK)

    def create_content_writer(self) -> ContentWriter:
        symtab = self.symtab
        return ContentWriter(
            self.ctx.tables, self.contents, self.atom_labels, symtab.nlist_indexes, symtab.section_numbers
        )

    def build_contents(self) -> None:
        """Build the section contents, the relocation entries and the indirect symbol table."""
        tasks = []
        for section in self.segment.sections:
            if section.render_contents:
                self.contents[section.address : section.address + section.size] = section.render_contents()
            elif section.type in SYMBOL_POINTER_TYPES:
                section.first_indirect_symbol = self.indirect_symbol_count
                self.indirect_symbol_chunks.append(self.create_content_writer().write_symbol_pointers(section.atoms))
                self.indirect_symbol_count += len(section.atoms)
            elif not section.is_zerofill:
                atoms_per_task = len(section.atoms) * BYTES_PER_TASK // (section.size + BYTES_PER_TASK) + 1
                for start in reversed(range(0, len(section.atoms), atoms_per_task)):
                    tasks.append(self.create_write_task(section, section.atoms[start : start + atoms_per_task]))
        self.ctx.threads.run_tasks(tasks)

    def create_write_task(self, section: OutputSection, atoms: AtomIds) -> Callable[[], None]:
        """Return a task that writes `atoms`, and reserve the next relocation chunk of `section` for its entries."""
        chunks = self.relocation_chunks[section]
        chunk_index = len(chunks)
        chunks.append(memoryview(b""))

        def write_chunk() -> None:
            writer = self.create_content_writer()
            try:
                chunks[chunk_index] = writer.write_atoms(atoms, section.address)
            except FormatError as error:
                raise ProbelinkError(f"{self.ctx.format_relocation(writer.atom, writer.reloc)} {error}") from None

        return write_chunk

    def collect_regions(self) -> dict[Region, list[memoryview]]:
        """Return the chunks of each region that follows the load commands, in file order."""
        padding = memoryview(bytes(-INDIRECT_SYMBOL_SIZE * self.indirect_symbol_count % self.word_size))
        return {
            "contents": [self.contents],
            **self.relocation_chunks,
            "data_in_code": [memoryview(self.data_in_code)],
            "symbols": [memoryview(self.symtab.nlists)],
            "indirect_symbols": [*self.indirect_symbol_chunks, padding],
            "strings": [memoryview(self.symtab.strings)],
        }

    def write_file(self) -> None:
        regions = self.collect_regions()
        file_ranges: FileRanges = dict.fromkeys(regions, (0, 0))
        file_size = len(self.encode_header(file_ranges))  # the header size does not depend on the ranges
        for region, chunks in regions.items():
            region_size = sum([chunk.nbytes for chunk in chunks])
            file_ranges[region] = file_size, region_size
            file_size += region_size
        check_file_offset(file_size)
        output_file = AtomicFile(self.ctx.options.output_path, follow_symlink=False)
        with output_file as file:
            if not output_file.in_place:
                preallocate_file(file, file_size)
            file.writelines(
                [self.encode_header(file_ranges), *[chunk for chunks in regions.values() for chunk in chunks]]
            )
            self.ctx.mapped_files.check_unchanged()

    def encode_header(self, file_ranges: FileRanges) -> bytes:
        """Return the Mach-O header and the load commands."""
        target, commands = self.ctx.target, self.list_load_commands(file_ranges)
        flags = compute_header_flags(self.ctx)
        return records.encode_header(self.word_size, target.cputype, self.cpusubtype, macho.MH_OBJECT, commands, flags)

    def list_load_commands(self, file_ranges: FileRanges) -> list[LoadCommand]:
        symtab_offset, _ = file_ranges["symbols"]
        indirect_offset, _ = file_ranges["indirect_symbols"]
        commands = [
            self.create_segment_command(file_ranges),
            records.create_symtab_command((symtab_offset, sum(self.symbol_counts)), file_ranges["strings"]),
            records.create_dysymtab_command(self.symbol_counts, (indirect_offset, self.indirect_symbol_count)),
            *list_version_commands(self.ctx),
        ]
        if self.data_in_code:
            commands.append((macho.LC_DATA_IN_CODE, records.LINKEDIT_DATA.pack(*file_ranges["data_in_code"])))
        return commands + self.linker_option_commands

    def create_segment_command(self, file_ranges: FileRanges) -> LoadCommand:
        segment, section_headers = self.segment, []
        contents_offset, _ = file_ranges["contents"]
        for section in segment.sections:
            file_offset = 0 if section.is_zerofill else contents_offset + section.address
            relocations_offset, relocations_size = file_ranges[section]
            relocations = relocations_offset, relocations_size // RELOCATION_SIZE
            if relocations_size:
                check_field_width(
                    f"section {section.segment_name},{section.name}: r_address", section.size - 1, R_ADDRESS_BITS
                )
            section_headers.append(
                encode_section_header(section, self.word_size, file_offset, section.flags, relocations)
            )
        return records.create_segment_command(
            self.word_size,
            segment.name,
            section_headers,
            address_range=(0, segment.size),
            file_range=(contents_offset, segment.file_size),
            protections=(VM_PROT_ALL, VM_PROT_ALL),
        )
