"""The --bp- options: startup ordering, compression ordering, and the report on both."""

from probelink.errors import print_diagnostic
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.ordering.atom_order import AtomOrder
lazy from probelink.linker.layout.ordering.compression import apply_compression_order, list_standard_sections
lazy from probelink.linker.layout.ordering.compression_groups import assign_section_kinds
lazy from probelink.linker.layout.ordering.startup import StartupOrderer
lazy from probelink.linker.model.ids import AtomId


def apply_balanced_partitioning(ctx: LinkContext, atom_order: AtomOrder) -> None:
    options = ctx.options
    startup_orderer = StartupOrderer(ctx, atom_order) if options.startup_sort == "function" else None
    atoms_by_title = {"Functions for startup": startup_orderer.apply_order() if startup_orderer else []}
    remaining_kinds = set(range(1, ctx.tables.section_kinds.count))
    for section_group, kinds in assign_section_kinds(ctx) if options.compression_groups else []:
        remaining_kinds -= kinds
        duplicate_groups = apply_compression_order(ctx, atom_order, ctx.output_sections[1:], kinds) if kinds else []
        group_atoms = atoms_by_title.setdefault(f"Compression group {section_group.glob}", [])
        group_atoms += [atom for group in duplicate_groups for atom in group]
    for is_code, option_value, category in (True, "function", "functions"), (False, "data", "data"):
        duplicate_groups = []
        if options.compression_sort in (option_value, "both"):
            sections = list_standard_sections(ctx, is_code=is_code)
            duplicate_groups = apply_compression_order(ctx, atom_order, sections, remaining_kinds)
        if options.verbose_ordering:
            atoms_by_title[f"{category.capitalize()} for compression"] = [group[0] for group in duplicate_groups]
            atoms_by_title[f"Duplicate {category}"] = [atom for group in duplicate_groups for atom in group[1:]]
    if options.verbose_ordering:
        report_lines = format_ordering_summary(ctx, atoms_by_title)
        if startup_orderer:
            report_lines += startup_orderer.format_report()
        print_diagnostic("\n".join(report_lines))


def format_ordering_summary(ctx: LinkContext, atoms_by_title: dict[str, list[AtomId]]) -> list[str]:
    """Return the lines that give the count and the size of the ordered atoms, in lld's format."""
    sizes = {title: sum(ctx.tables.atoms.size[atom] for atom in atoms) for title, atoms in atoms_by_title.items()}
    atom_count = sum(map(len, atoms_by_title.values()))
    return [
        f"Ordered {atom_count} sections ({sum(sizes.values())} bytes) using balanced partitioning:",
        *(f"  {title}: {len(atoms)} ({sizes[title]} bytes)" for title, atoms in atoms_by_title.items()),
    ]
