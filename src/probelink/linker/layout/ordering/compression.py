"""Orders the remaining atoms so that similar contents are adjacent, for the --bp-compression-sort options."""

from itertools import pairwise

from probelink.columns.arrays import pack_i32s
from probelink.linker.layout.ordering.approximate_contents import build_approximate_contents, list_reference_edges
from probelink.linker.layout.ordering.queries import list_live_fdes
from probelink.order.compression import is_more_compressible_than_input, order_for_compression
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.ordering.atom_order import AtomOrder
lazy from probelink.linker.model.ids import AtomId, SectionKindId
lazy from probelink.linker.model.segments import OutputSection

# Only the compiler's standard data sections are reordered, since a program may read a custom section as an array.
DATA_SECTIONS = ("__const", "__data", "__gcc_except_tab", "__objc_const", "__objc_data", "__cfstring", "__ustring")
# From this size in bytes, contents have enough matches to benefit from ordering, and trial compression is slow.
TRIAL_COMPRESSION_LIMIT = 2 << 20

type DuplicateGroup = list[AtomId]  # atoms with identical contents


def list_standard_sections(ctx: LinkContext, *, is_code: bool) -> list[OutputSection]:
    """Return the sections that --bp-compression-sort orders: the code if `is_code`, or else the data."""
    return [
        section
        for section in ctx.output_sections[1:]
        if (section.is_code if is_code else section.name in DATA_SECTIONS and not section.is_code)
    ]


def apply_compression_order(
    ctx: LinkContext, atom_order: AtomOrder, sections: list[OutputSection], kinds: set[SectionKindId]
) -> list[DuplicateGroup]:
    """Order the atoms of `sections` whose input sections have one of `kinds`. Return the groups of atoms, in order."""
    atom_order.update_tentative_layout()
    atom_sizes, groups = memoryview(ctx.tables.atoms.size), []
    atom_sections, section_kinds = memoryview(ctx.tables.atoms.section), memoryview(ctx.tables.sections.kind)
    has_code = False
    for section in sections:
        atoms = [atom for atom in section.atoms if section_kinds[atom_sections[atom]] in kinds]
        if not section.is_zerofill and any(map(atom_order.is_movable, atoms)):
            has_code |= section.is_code
            atoms = [atom for atom in atoms if atom_sizes[atom] and atom not in atom_order.leading_atoms]
            groups += order_by_similarity(ctx, [atom for atom in atoms if atom not in atom_order.trailing_atoms])
            cold_groups = order_by_similarity(ctx, [atom for atom in atoms if atom in atom_order.trailing_atoms])
            atom_order.add_trailing_atoms(atom for group in cold_groups for atom in group)
            groups += cold_groups
    atom_order.add_leading_atoms(atom for group in groups for atom in group if atom not in atom_order.trailing_atoms)
    if has_code and list(atom_order.leading_atoms) != sorted(atom_order.leading_atoms):
        order_fdes(ctx, atom_order)
    return groups


def order_fdes(ctx: LinkContext, atom_order: AtomOrder) -> None:
    """Move the FDEs to the end of __eh_frame in function order, so that each FDE still follows its CIE."""
    if any(section.name == "__eh_frame" and len(section.atoms) for section in ctx.output_sections):
        atom_order.reorder_sections()
        for section in ctx.output_sections:
            if section.is_code:
                atom_order.add_trailing_atoms(list_live_fdes(ctx.tables, section.atoms))


def order_by_similarity(ctx: LinkContext, atoms: list[AtomId]) -> list[DuplicateGroup]:
    """Return `atoms` grouped and ordered for compression, or in input order if trial compression shows no gain."""
    if not atoms:
        return []
    contents = build_approximate_contents(ctx, pack_i32s(atoms))
    node_groups = order_for_compression(contents, range(len(atoms)), ctx.full_thread_pool)
    if len(contents.data) < TRIAL_COMPRESSION_LIMIT:
        node_order = [node for group in node_groups for node in group]
        if not is_more_compressible_than_input(
            contents, node_order, list_delta_pairs(ctx, atoms), ctx.full_thread_pool
        ):
            return [[atom] for atom in atoms]
    return [[atoms[node] for node in group] for group in node_groups]


def list_delta_pairs(ctx: LinkContext, atoms: list[AtomId]) -> list[tuple[int, int]]:
    """Return the pairs of indexes into `atoms` whose address difference is encoded in the output.

    Relocations encode such differences, and so do the tables that list functions in input order.
    """
    pairs = list_reference_edges(ctx.tables, atoms)
    if ctx.output_sections[ctx.tables.atoms.output_section[atoms[0]]].is_code:
        pairs += pairwise(range(len(atoms)))
    return pairs
