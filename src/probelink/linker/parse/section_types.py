"""Determines the type of each distinct input section, which may depend on the other sections of its name."""

from probelink.formats.macho import constants as macho
from probelink.linker.sections import add_section_kind
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import SectionKindId

# dyld selects the sections of these types by their type, and not by their name.
DYLD_SECTION_TYPES = (
    macho.S_MOD_INIT_FUNC_POINTERS,
    macho.S_MOD_TERM_FUNC_POINTERS,
    macho.S_INTERPOSING,
    macho.S_THREAD_LOCAL_REGULAR,
    macho.S_THREAD_LOCAL_VARIABLES,
    macho.S_THREAD_LOCAL_INIT_FUNCTION_POINTERS,
)


def add_input_section_kinds(ctx: LinkContext, headers: list[tuple[str, str, int]]) -> list[SectionKindId]:
    """Add a row to `SectionKinds` for each segment name, section name and flags in `headers`.

    Assembly may name a section without its type. If another input gives that name a type that dyld needs, the
    S_REGULAR section gets that type too, because an S_REGULAR output section would disable the contents of both.
    """
    types_by_name = {
        (segment_name, name): flags & macho.SECTION_TYPE
        for segment_name, name, flags in headers
        if flags & macho.SECTION_TYPE in DYLD_SECTION_TYPES
    }
    if ctx.options.filetype != macho.MH_OBJECT:  # code that is compiled with -static has its initializers here
        types_by_name["__TEXT", "__constructor"] = macho.S_MOD_INIT_FUNC_POINTERS
    kinds = []
    for segment_name, name, flags in headers:
        implied_type = 0 if flags & macho.SECTION_TYPE else types_by_name.get((segment_name, name), 0)
        kinds.append(add_section_kind(ctx, segment_name, name, flags | implied_type))
    return kinds
