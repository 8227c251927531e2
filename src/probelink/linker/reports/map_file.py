"""Writes the map file for -map, in the format that ld64.lld shares with Apple's linker."""

import os

from probelink.columns.arrays import allocate_i32s, pack_i32s
from probelink.files import AtomicFile
from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.segments import OutputSection
from probelink.linker.reports.map_lines import (
    NAME_BY_POINTEE,
    NAME_BY_STRING,
    NAME_BY_STUB_TARGET,
    NAME_BY_SYMBOL,
    MapFormatter,
    MapLookupTables,
    chain_folded_atoms,
    list_dead_atoms,
)
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.model.ids import AtomIds

ATOMS_PER_TASK = 1 << 12
# The naming mode and the label of atoms, by section type. Other types are named by symbol.
NAMING_BY_SECTION_TYPE = {
    macho.S_CSTRING_LITERALS: (NAME_BY_STRING, "literal string: "),
    macho.S_4BYTE_LITERALS: (NAME_BY_SYMBOL, "4-byte-literal"),
    macho.S_8BYTE_LITERALS: (NAME_BY_SYMBOL, "8-byte-literal"),
    macho.S_16BYTE_LITERALS: (NAME_BY_SYMBOL, "16-byte-literal"),
    macho.S_NON_LAZY_SYMBOL_POINTERS: (NAME_BY_POINTEE, "non-lazy-pointer-to-local: "),
    macho.S_LAZY_SYMBOL_POINTERS: (NAME_BY_POINTEE, ""),
    macho.S_SYMBOL_STUBS: (NAME_BY_STUB_TARGET, ""),
}
LABELS_BY_SECTION_NAME = {
    "__unwind_info": "compact unwind info",
    "__stub_helper": "stub helper",
    "__eh_frame": "CIE or FDE",
}
ANONYMOUS_LABEL = "anon"
SYMBOL_COLUMN_TITLES = "\tSize    \tFile  Name\n"


@timed_pass
def write_map(ctx: LinkContext, layout: Layout) -> None:
    # A chunk is either finished text or a batch of atoms. The threads format the chunks independently.
    chunks: list[str | AtomIds] = [format_header(ctx, layout)]
    for section in layout.sections:
        if section.render_contents:  # the section has no atoms
            label = LABELS_BY_SECTION_NAME.get(section.name, section.name)
            chunks.append(f"{format_address_and_size(section)}\t[  0] {label}\n")
        chunks += split_into_batches(section.atoms)
    if ctx.options.dead_strip:
        chunks.append("# Dead Stripped Symbols:\n#        " + SYMBOL_COLUMN_TITLES)
        chunks += split_into_batches(list_dead_atoms(ctx.tables))
    lookup_tables = build_lookup_tables(ctx, layout)
    formatted_chunks: list[bytes | memoryview] = [b""] * len(chunks)

    def format_chunk(index: int) -> None:
        chunk = chunks[index]
        if isinstance(chunk, str):
            formatted_chunks[index] = os.fsencode(chunk)
        else:
            formatted_chunks[index] = MapFormatter(ctx.tables, lookup_tables).format_atoms(chunk)

    ctx.threads.run_indexed(format_chunk, len(chunks))
    with AtomicFile(ctx.options.map_path) as file:
        file.writelines(formatted_chunks)


def format_header(ctx: LinkContext, layout: Layout) -> str:
    """Return the lines that precede the symbols: the output path, the numbered input files and the sections."""
    file_names = [
        "linker synthesized",
        *map(ctx.get_object_name, ctx.loaded_objects),
        *(dylib.path for dylib in layout.image.dylibs),
    ]
    lines = [f"# Path: {ctx.options.output_path}", f"# Arch: {ctx.target.name}", "# Object files:"]
    lines += [f"[{file_number:3}] {name}" for file_number, name in enumerate(file_names)]
    lines += ["# Sections:", "# Address\tSize    \tSegment\tSection"]
    lines += [
        f"{format_address_and_size(section)}\t{section.segment_name}\t{section.name}" for section in layout.sections
    ]
    return "\n".join([*lines, "# Symbols:", "# Address" + SYMBOL_COLUMN_TITLES])


def format_address_and_size(section: OutputSection) -> str:
    return f"0x{section.address:08X}\t0x{section.size:08X}"


def split_into_batches(atoms: AtomIds) -> list[AtomIds]:
    return [atoms[start : start + ATOMS_PER_TASK] for start in range(0, len(atoms), ATOMS_PER_TASK)]


def build_lookup_tables(ctx: LinkContext, layout: Layout) -> MapLookupTables:
    lookup_tables = MapLookupTables()
    assign_file_numbers(ctx, layout, lookup_tables)
    assign_section_labels(ctx, lookup_tables)
    lookup_tables.next_folded_atom = chain_folded_atoms(ctx.tables)
    return lookup_tables


def assign_file_numbers(ctx: LinkContext, layout: Layout, lookup_tables: MapLookupTables) -> None:
    """Number the objects and the dylibs in the order in which `format_header` lists them."""
    lookup_tables.object_file_number = allocate_i32s(ctx.tables.objects.count)
    for file_number, obj in enumerate(ctx.loaded_objects, 1):
        lookup_tables.object_file_number[obj] = file_number
    numbered_dylibs = enumerate(layout.image.dylibs, len(ctx.loaded_objects) + 1)
    file_numbers = {dylib.install_name: file_number for file_number, dylib in numbered_dylibs}
    lookup_tables.dylib_file_number = pack_i32s([file_numbers.get(dylib.install_name, 0) for dylib in ctx.dylibs])


def assign_section_labels(ctx: LinkContext, lookup_tables: MapLookupTables) -> None:
    """Store the naming mode and the label of each section kind in `lookup_tables`."""
    naming_modes, labels, label_offsets = bytearray(), "", [0]
    for section_kind, (_, section_name) in enumerate(ctx.section_names):
        section_type = ctx.tables.section_kinds.flags[section_kind] & macho.SECTION_TYPE
        default_naming = NAME_BY_SYMBOL, LABELS_BY_SECTION_NAME.get(section_name, ANONYMOUS_LABEL)
        naming_mode, label = NAMING_BY_SECTION_TYPE.get(section_type, default_naming)
        naming_modes.append(naming_mode)
        labels += label
        label_offsets.append(len(labels))
    lookup_tables.naming_mode = memoryview(naming_modes)
    lookup_tables.labels = memoryview(labels.encode())
    lookup_tables.label_offset = pack_i32s(label_offsets)
