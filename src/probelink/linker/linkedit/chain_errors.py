"""The errors for fixups that a chain cannot encode."""

from probelink.errors import ChainedFixupError, ProbelinkError
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

PLAIN_REQUIREMENTS = "be aligned to 4 bytes, lie within one page and have a target below 64 GiB"
ARM64E_REQUIREMENTS = (
    "be aligned to 8 bytes on arm64e, and have a target below 8 TiB, or within 4 GiB above the header if it is signed"
)


def create_import_count_error(ctx: LinkContext, import_count: int, max_import_count: int) -> ProbelinkError:
    if not ctx.options.chained_fixups:
        limit = f"threaded binds limit of {max_import_count}; link with -fixup_chains"
    else:
        hint = "" if ctx.tables.signs_pointers else "; link with -no_fixup_chains"
        limit = f"chained fixups limit of {max_import_count}{hint}"
    return ProbelinkError(f"{import_count} imports exceed the {limit}")


def create_unencodable_error(ctx: LinkContext, layout: Layout, address: int) -> ChainedFixupError:
    return ChainedFixupError(
        f"{format_input_location(ctx, layout, address)}: the pointer at {address:#x} cannot be a chained fixup, "
        f"which must {ARM64E_REQUIREMENTS if ctx.tables.signs_pointers else PLAIN_REQUIREMENTS}"
    )


def format_input_location(ctx: LinkContext, layout: Layout, address: int) -> str:
    """Return the input location of the output address `address`, which must be in an atom."""
    atom_addresses, atom_sizes = memoryview(ctx.tables.atoms.address), memoryview(ctx.tables.atoms.size)
    for section in layout.sections:
        for atom in section.atoms:
            if 0 <= address - atom_addresses[atom] < atom_sizes[atom]:
                return ctx.format_location(atom, address - atom_addresses[atom])
    raise AssertionError(f"no atom contains the address {address:#x}")
