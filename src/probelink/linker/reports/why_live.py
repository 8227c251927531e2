"""Prints the chain of references from a symbol to a dead-stripping root, for -why_live."""

from probelink.files import print_report
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import ABSOLUTE, DEAD_STRIP_ROOT, DEFINED, LIVE
lazy from probelink.linker.model.ids import AtomId, AtomIds, SymbolId
lazy from probelink.linker.patterns import match_symbols

INDENT = "  "
MAX_INDENT_LEVEL = 40  # keeps the size of the output linear in the length of a chain


def format_chain_entry(ctx: LinkContext, atom: AtomId, symbol: SymbolId) -> str:
    """Return the name of `symbol`, or of the section of `atom` if `symbol` is 0, followed by the atom's object."""
    segment_and_section = ctx.section_names[ctx.tables.sections.kind[ctx.tables.atoms.section[atom]]]
    name = ctx.format_reported_symbol(symbol) if symbol else ",".join(segment_and_section)
    return f"{name} from {ctx.get_object_name(ctx.get_atom_object(atom))}"


def format_atomless_symbol(ctx: LinkContext, symbol: SymbolId) -> str:
    """Return the name of an imported or absolute `symbol`, followed by its dylib or its object."""
    input_symbols, row = ctx.tables.input_symbols, ctx.tables.symbols.input_symbol[symbol]
    if ctx.tables.symbols.kind[symbol] == ABSOLUTE:
        origin = ctx.get_object_name(input_symbols.object[row])
    else:
        origin = ctx.dylibs[input_symbols.dylib_index[row]].path or "a dynamic lookup"
    return f"{ctx.format_reported_symbol(symbol)} from {origin}"


@timed_pass
def report_why_live(ctx: LinkContext, why_live_parents: AtomIds) -> None:
    """Print the reference chain of each live symbol that matches -why_live.

    `why_live_parents` is the result of `mark_live_atoms`, in which the parent of a root is 0.
    """
    tables = ctx.tables
    is_matched = match_symbols(ctx, ctx.options.why_live_patterns, externals_only=False)
    for symbol in find_nonzero_rows(is_matched, tables.symbols.count):
        if tables.symbols.kind[symbol] == DEFINED:
            atom = tables.symbols.atom[symbol]
            if tables.atoms.state[atom] == LIVE:
                print_chain(ctx, format_chain_entry(ctx, atom, symbol), why_live_parents[atom], why_live_parents)
            continue
        parent = why_live_parents[tables.atoms.count + symbol]
        if parent or tables.symbols.flags[symbol] & DEAD_STRIP_ROOT:
            print_chain(ctx, format_atomless_symbol(ctx, symbol), parent, why_live_parents)


def print_chain(ctx: LinkContext, first_line: str, atom: AtomId, why_live_parents: AtomIds) -> None:
    """Print `first_line`, and then `atom` and each of its ancestors."""
    lines = [first_line]
    while atom:
        indent = INDENT * min(len(lines), MAX_INDENT_LEVEL)
        lines.append(indent + format_chain_entry(ctx, atom, ctx.find_symbol_at(atom, 0)))
        atom = why_live_parents[atom]
    print_report(lines)
