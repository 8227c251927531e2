"""Places the load helpers of deferred dylibs, which `arch/deferred/` describes."""

from probelink.columns.arrays import pack_i32s
lazy from probelink.linker.bind.deferred.redirection import LoadHelpers
lazy from probelink.linker.context import LinkContext


def move_load_helpers(ctx: LinkContext, load_helpers: LoadHelpers) -> None:
    """Move each load helper behind its caller. A thunk between the two would clobber a register that may be live."""
    all_helpers = {helper for helpers in load_helpers.values() for helper in helpers}
    for section_index in {ctx.tables.atoms.output_section[atom] for atom in load_helpers}:
        section, atoms = ctx.output_sections[section_index], []
        for atom in memoryview(section.atoms).tolist():
            if atom not in all_helpers:
                atoms += [atom, *load_helpers.get(atom, ())]
        section.atoms = pack_i32s(atoms)
