"""Assigns atoms to output sections, and computes the offsets and addresses of atoms and symbols."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, pack_i64s
from probelink.columns.types import I64s, i64
from probelink.linker.context import timed_pass
from probelink.linker.model.alignment import align_atom_offset
from probelink.linker.model.ids import AtomId, AtomIds, SymbolId
from probelink.linker.model.tables import ABSOLUTE, DEFINED, FOLDED, LIVE, THUMB, Tables
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

ROWS_PER_TASK = 1 << 15


@timed_pass
def assign_atoms_to_sections(ctx: LinkContext) -> None:
    """Set the atom list of each output section to its live atoms in input order, with a counting sort."""
    tables: Tables = ctx.tables
    section_count: i64 = len(ctx.output_sections)
    atom_counts: I64s = allocate_i64s(section_count)
    # Indexed by output section: the index in `sorted_atoms` of its next atom.
    cursors: I64s = allocate_i64s(section_count)
    live_count: i64 = 0
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            atom_counts[tables.atoms.output_section[atom]] += tables.atoms.state[atom] == LIVE
        for section_index in range(section_count):
            cursors[section_index] = live_count
            live_count += atom_counts[section_index]
    sorted_atoms: AtomIds = allocate_i32s(live_count)
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            if tables.atoms.state[atom] == LIVE:
                sorted_atoms[cursors[tables.atoms.output_section[atom]]] = atom
                cursors[tables.atoms.output_section[atom]] += 1
    for section in ctx.output_sections[1:]:
        section.atoms = memoryview(sorted_atoms)[cursors[section.index - 1] : cursors[section.index]]


def compute_live_size(tables: Tables) -> int:
    """Return the total size of the live atoms, without alignment padding."""
    live_size: i64 = 0
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            live_size += tables.atoms.size[atom] if tables.atoms.state[atom] == LIVE else 0
    return live_size


def assign_atom_offsets(tables: Tables, atoms: AtomIds) -> tuple[int, int]:
    """Set `output_offset` for the `atoms` of one output section. Return the section's size and p2align."""
    section_size: i64 = 0
    p2align: i64 = 0
    with cython.nogil:
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            p2align = max(p2align, tables.atoms.p2align[atom])
            tables.atoms.output_offset[atom] = align_atom_offset(tables, atom, section_size)
            section_size = tables.atoms.output_offset[atom] + tables.atoms.size[atom]
    return section_size, p2align


@timed_pass
def assign_addresses(ctx: LinkContext, layout: Layout) -> None:
    """Set the final address of every atom and symbol."""
    tables, section_addresses = ctx.tables, pack_i64s([section.address for section in ctx.output_sections])
    ctx.threads.run_ranges(
        lambda start, end: assign_live_atom_addresses(tables, section_addresses, start, end),
        1,
        tables.atoms.count,
        ROWS_PER_TASK,
    )
    assign_boundary_addresses(ctx, layout)
    compress_replacement_chains(tables)
    assign_folded_atom_addresses(tables)
    ctx.threads.run_ranges(
        lambda start, end: assign_symbol_addresses(tables, start, end), 1, tables.symbols.count, ROWS_PER_TASK
    )


def assign_live_atom_addresses(tables: Tables, section_addresses: I64s, first_atom: AtomId, atom_end: AtomId) -> None:
    with cython.nogil:
        for atom in range(first_atom, atom_end):
            if tables.atoms.state[atom] == LIVE:
                section_address: i64 = section_addresses[tables.atoms.output_section[atom]]
                tables.atoms.address[atom] = section_address + tables.atoms.output_offset[atom]


def assign_boundary_addresses(ctx: LinkContext, layout: Layout) -> None:
    """Set the addresses of the atoms that mark the start or the end of a section or a segment."""
    segments_by_name = {segment.name: segment for segment in layout.segments}
    for atom, (side, region) in layout.image.boundaries.items():
        extent = segments_by_name[region] if isinstance(region, str) else region
        ctx.tables.atoms.address[atom] = extent.address + (extent.size if side == "end" else 0)


def compress_replacement_chains(tables: Tables) -> None:
    """Update each folded atom whose replacement is also folded, so that it refers to the end of the chain."""
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            while tables.atoms.state[atom] == FOLDED and tables.atoms.state[tables.atoms.replacement[atom]] == FOLDED:
                replacement: AtomId = tables.atoms.replacement[atom]
                tables.atoms.replacement_offset[atom] += tables.atoms.replacement_offset[replacement]
                tables.atoms.replacement[atom] = tables.atoms.replacement[replacement]


def assign_folded_atom_addresses(tables: Tables) -> None:
    """Derive the address and the output section of each folded atom from its replacement."""
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            if tables.atoms.state[atom] == FOLDED:
                replacement: AtomId = tables.atoms.replacement[atom]
                tables.atoms.address[atom] = tables.atoms.address[replacement] + tables.atoms.replacement_offset[atom]
                tables.atoms.output_section[atom] = tables.atoms.output_section[replacement]


def assign_symbol_addresses(tables: Tables, first_symbol: SymbolId, symbol_end: SymbolId) -> None:
    with cython.nogil:
        for symbol in range(first_symbol, symbol_end):
            if tables.symbols.kind[symbol] in (DEFINED, ABSOLUTE):
                address: i64 = tables.atoms.address[tables.symbols.atom[symbol]] + tables.symbols.offset[symbol]
                tables.symbols.address[symbol] = address | (tables.symbols.flags[symbol] & THUMB != 0)
