"""Prints the functions that ICF folds, for -verbose_deduplicate."""

from probelink.errors import print_diagnostic
from probelink.linker.context import LinkContext
from probelink.linker.model.tables import FOLDED
lazy from probelink.linker.model.ids import AtomId, AtomIds


def format_atom_name(ctx: LinkContext, atom: AtomId) -> str:
    return ctx.format_referent(ctx.find_symbol_at(atom, 0) or -atom)


def report_folded_functions(ctx: LinkContext, candidate_atoms: AtomIds, thunk_bytes: int) -> None:
    """Print each of `candidate_atoms` that is a folded function, and the bytes saved after adding `thunk_bytes`."""
    atoms = ctx.tables.atoms
    folded_atoms = [
        atom
        for atom in candidate_atoms
        if atoms.state[atom] == FOLDED and ctx.output_sections[atoms.output_section[atom]].is_code
    ]
    lines = [
        f"folded {format_atom_name(ctx, atom)} into {format_atom_name(ctx, atoms.replacement[atom])} "
        f"({atoms.size[atom]} bytes)"
        for atom in folded_atoms
    ]
    saved_size = sum(atoms.size[atom] for atom in folded_atoms) - thunk_bytes
    print_diagnostic("\n".join([*lines, f"deduplication folded {len(lines)} functions and saved {saved_size} bytes"]))
