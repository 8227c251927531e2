"""Prints the number and the size of the thunks, for -verbose_branch_islands."""

from collections import Counter

from probelink.errors import print_diagnostic
from probelink.linker.context import LinkContext


def report_thunks(ctx: LinkContext, thunk_atoms: range) -> None:
    """Print the number and the size of `thunk_atoms` in each output section, and their totals."""
    atoms = ctx.tables.atoms
    thunk_counts, thunk_sizes = Counter[int](), Counter[int]()
    for atom in thunk_atoms:
        thunk_counts[atoms.output_section[atom]] += 1
        thunk_sizes[atoms.output_section[atom]] += atoms.size[atom]
    lines = [
        f"{section.segment_name},{section.name}: {thunk_counts[section.index]} thunks, "
        f"{thunk_sizes[section.index]} of {section.size} bytes"
        for section in ctx.output_sections
        if section.index in thunk_counts
    ]
    print_diagnostic("\n".join([*lines, f"branch islands: {len(thunk_atoms)} thunks, {thunk_sizes.total()} bytes"]))
