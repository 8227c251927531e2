"""--bp-startup-sort: orders the functions in a temporal profile's traces to minimize page faults at startup."""

import os

from probelink.columns.arrays import pack_i32s, pack_i64s
from probelink.formats.macho.records import SECTION
from probelink.formats.profdata import read_profile
from probelink.linker.layout.ordering.approximate_contents import build_approximate_contents, compute_padded_sizes
from probelink.linker.layout.ordering.queries import find_candidate_symbols, get_canonical_atom
from probelink.linker.layout.segments import round_up
from probelink.order.names import get_profile_name_root, match_names
from probelink.order.startup import order_for_startup
from probelink.order.traces import Traces
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.ordering.atom_order import AtomOrder
lazy from probelink.linker.model.ids import AtomId
lazy from probelink.linker.model.segments import OutputSection
lazy from probelink.order.compression import chain_within_pages
lazy from probelink.order.coverage import Coverage, count_references

REPORT_PAGE_SIZE = 1 << 14  # like lld's report, this report assumes the same page size for every target


class StartupOrderer:
    """Matches the function names in --irpgo-profile to atoms, and orders those atoms."""

    def __init__(self, ctx: LinkContext, atom_order: AtomOrder) -> None:
        self.ctx, self.atom_order = ctx, atom_order
        self.profile = read_profile(ctx.options.irpgo_profile_path)
        name_roots = [os.fsencode(get_profile_name_root(name)) for name in self.profile.names]
        candidates = [
            (ctx.get_symbol_name(symbol), get_canonical_atom(ctx.tables, ctx.tables.symbols.atom[symbol]))
            for symbol in find_candidate_symbols(ctx.tables, name_roots)
        ]
        self.atoms_by_name_index = match_names(self.profile.names, candidates, has_macho_prefix=True)
        self.profiled_atoms = sorted({atom for atoms in self.atoms_by_name_index for atom in atoms})
        if not self.profiled_atoms:
            ctx.warn(
                f"{ctx.options.irpgo_profile_path}: no function in the profile matches a symbol in the output; "
                "run `probelink order` for details"
            )

    def build_traces(self, atoms: list[AtomId]) -> Traces:
        """Return the profile's traces, restricted to `atoms`. Node `n` is `atoms[n]`."""
        node_by_atom = {atom: node for node, atom in enumerate(atoms)}
        nodes_by_name_index = [
            [node_by_atom[atom] for atom in matching_atoms if atom in node_by_atom]
            for matching_atoms in self.atoms_by_name_index
        ]
        return Traces(self.profile, nodes_by_name_index, len(atoms))

    def apply_order(self) -> list[AtomId]:
        """Order the profiled atoms that are not ordered yet, and return them."""
        ctx, atom_order = self.ctx, self.atom_order
        atoms_by_section: dict[int, list[AtomId]] = {}
        for atom in self.profiled_atoms:
            if atom not in atom_order.leading_atoms and atom_order.is_movable(atom):
                atoms_by_section.setdefault(ctx.tables.atoms.output_section[atom], []).append(atom)
        atom_order.update_tentative_layout()
        ordered_atoms = []
        for section_index, atoms in atoms_by_section.items():
            ordered_atoms += self.order_section(ctx.output_sections[section_index], atoms)
        atom_order.add_leading_atoms(ordered_atoms)
        return ordered_atoms

    def order_section(self, section: OutputSection, atoms: list[AtomId]) -> list[AtomId]:
        """Return `atoms` in startup order, given that they will follow the leading atoms of `section`."""
        ctx, tables = self.ctx, self.ctx.tables
        leading_atoms, page_size = self.atom_order.leading_atoms, ctx.target.page_size
        leading_count = sum(tables.atoms.output_section[atom] == section.index for atom in leading_atoms)
        start_address = self.predict_section_address(section) + tables.atoms.output_offset[section.atoms[leading_count]]
        sizes = compute_padded_sizes(tables, pack_i32s(atoms))
        node_order = order_for_startup(self.build_traces(atoms), sizes, page_size, start_address, ctx.full_thread_pool)
        if ctx.options.compress_startup:
            contents = build_approximate_contents(ctx, pack_i32s(atoms))
            node_order = chain_within_pages(contents, node_order, sizes, start_address, page_size)
        return [atoms[node] for node in node_order]

    def predict_section_address(self, section: OutputSection) -> int:
        """Return the address of `section`, allowing for the __unwind_info section header that a later pass adds."""
        ctx = self.ctx
        is_shifted = ctx.tables.unwind_entries.count > 1 and ctx.options.compact_unwind and not ctx.options.encryptable
        header_growth = SECTION[ctx.target.word_size].size if is_shifted else 0
        return round_up(section.address + header_growth, 1 << section.p2align)

    def format_report(self) -> list[str]:
        """Return the lines that give the profile coverage and the page fault area of the final order."""
        self.atom_order.update_tentative_layout()
        ctx, atoms, profiled_atoms = self.ctx, self.ctx.tables.atoms, self.profiled_atoms
        image_base = ctx.header_section.address
        section_offsets = [self.predict_section_address(section) - image_base for section in ctx.output_sections]
        offsets = [section_offsets[atoms.output_section[atom]] + atoms.output_offset[atom] for atom in profiled_atoms]
        sizes = [atoms.size[atom] for atom in profiled_atoms]
        area = self.build_traces(profiled_atoms).compute_area(pack_i64s(offsets), pack_i64s(sizes), REPORT_PAGE_SIZE)
        coverage = Coverage(count_references(self.profile), self.atoms_by_name_index)
        return [
            f"  Temporal profile function references: {coverage}",
            f"Total area under the page fault curve: {area:e}",
        ]
