"""Warns about the functions that the unwinder must decode from DWARF, for -warn_compact_unwind."""

from probelink.formats.macho.constants import UNWIND_MODE_MASK
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.tables import LIVE


@timed_pass
def warn_about_dwarf_unwind(ctx: LinkContext) -> None:
    """Warn about each live function whose selected encoding defers to its FDE."""
    atoms, entries = ctx.tables.atoms, ctx.tables.unwind_entries
    for atom in range(1, atoms.count):
        entry = atoms.first_unwind[atom] if atoms.state[atom] == LIVE else 0
        while entry:
            if entries.fde[entry] and entries.encoding[entry] & UNWIND_MODE_MASK == ctx.target.unwind_dwarf_mode:
                location = ctx.format_location(atom, entries.offset[entry])
                ctx.warn(f"{location}: the function has no compact unwind encoding, so it unwinds by DWARF")
            entry = entries.next_in_atom[entry]
