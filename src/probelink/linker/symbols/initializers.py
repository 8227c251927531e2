"""Orders the initializers, and implements -init, which adds one that runs first, and -no_inits, which forbids them."""

from probelink.columns.arrays import pack_i32s
from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.sections import add_synthetic_section, find_section_kinds_by_type
from probelink.linker.synthetic import instantiate_template
lazy from probelink.linker.model.ids import AtomId, ObjectId


@timed_pass
def add_init_function(ctx: LinkContext) -> AtomId:
    """Add an initializer pointer to the function that -init names. dyld calls it as it would call LC_ROUTINES."""
    section = add_synthetic_section(ctx, "__DATA", "__mod_init_func", macho.S_MOD_INIT_FUNC_POINTERS)
    function_referents = pack_i32s([ctx.intern_symbol(ctx.options.init_function_name)])
    return instantiate_template(ctx, section, ctx.target.function_pointer_template, function_referents).start


@timed_pass
def order_initializer_offsets(ctx: LinkContext, load_order: list[ObjectId]) -> None:
    """Sort __init_offsets by `load_order`, because ld64 creates that section before it sorts the atoms by input."""
    ranks = {obj: rank for rank, obj in enumerate(load_order)}
    for section in ctx.output_sections:
        if section.type == macho.S_INIT_FUNC_OFFSETS:
            atoms = sorted(section.atoms, key=lambda atom: ranks.get(ctx.get_atom_object(atom), len(ranks)))
            section.atoms = pack_i32s(atoms)


@timed_pass
def move_initializer_first(ctx: LinkContext, atom: AtomId) -> None:
    section = ctx.output_sections[ctx.tables.atoms.output_section[atom]]
    section.atoms = pack_i32s([atom, *(other_atom for other_atom in section.atoms if other_atom != atom)])


@timed_pass
def check_no_initializers(ctx: LinkContext) -> None:
    kinds = find_section_kinds_by_type(ctx, macho.S_MOD_INIT_FUNC_POINTERS, macho.S_INIT_FUNC_OFFSETS)
    objects = list(dict.fromkeys(map(ctx.get_atom_object, select_live_atoms(ctx.tables, kinds))))
    ctx.report_errors(objects, lambda obj: f"{ctx.get_object_name(obj)} has an initializer, which -no_inits forbids")
