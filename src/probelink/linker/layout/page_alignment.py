"""Starts each variable on its own page, for -page_align_data_atoms."""

from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import DEFINED, NOT_IN_SYMTAB, SPLIT_AT_SYMBOLS
lazy from probelink.linker.model.ids import SectionKindId

VARIABLE_SECTION_TYPES = (macho.S_REGULAR, macho.S_COALESCED, macho.S_ZEROFILL)
# The runtimes read the other sections with these prefixes as arrays, which must not be padded.
RUNTIME_SECTION_PREFIXES = ("__objc_", "__llvm_", "xray_")
OBJC_VARIABLE_SECTIONS = ("__objc_const", "__objc_data")


def contains_variables(ctx: LinkContext, kind: SectionKindId) -> bool:
    kinds, (segment_name, name) = ctx.tables.section_kinds, ctx.section_names[kind]
    return (
        segment_name.startswith("__DATA")
        and kinds.split_mode[kind] == SPLIT_AT_SYMBOLS
        and kinds.flags[kind] & macho.SECTION_TYPE in VARIABLE_SECTION_TYPES
        and (name in OBJC_VARIABLE_SECTIONS or not name.startswith(RUNTIME_SECTION_PREFIXES))
    )


@timed_pass
def page_align_variables(ctx: LinkContext) -> None:
    """Raise the alignment of each data atom that has a symbol table entry to the page size."""
    tables = ctx.tables
    page_p2align = min(ctx.target.page_size, ctx.options.segment_alignment).bit_length() - 1
    variable_kinds = {kind for kind in range(1, tables.section_kinds.count) if contains_variables(ctx, kind)}
    for symbol in select_symbols(tables, DEFINED):
        atom = tables.symbols.atom[symbol]
        is_variable = tables.sections.kind[tables.atoms.section[atom]] in variable_kinds
        is_named = not tables.symbols.flags[symbol] & NOT_IN_SYMTAB
        if is_variable and is_named and tables.atoms.p2align[atom] < page_p2align:
            tables.atoms.p2align[atom], tables.atoms.alignment_modulus[atom] = page_p2align, 0
