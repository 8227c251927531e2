"""Reports the references to the symbols that -poison_symbol and -poison_symbols_list forbid."""

from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.diagnostics.messages import MAX_LOCATIONS_SHOWN, format_message, format_reference_notes
from probelink.linker.diagnostics.references import find_first_references
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.patterns import match_symbols
lazy from probelink.linker.model.ids import SymbolId


@timed_pass
def check_poisoned_symbols(ctx: LinkContext) -> None:
    """Raise ProbelinkError for each poisoned external symbol that a live atom refers to, even an undefined one."""
    is_poisoned = match_symbols(ctx, ctx.options.poisoned_symbols, includes_undefined=True)
    symbols = list(find_nonzero_rows(is_poisoned, ctx.tables.symbols.count))
    locations, reference_counts = find_first_references(ctx.tables, symbols, MAX_LOCATIONS_SHOWN)

    def format_error(symbol: SymbolId) -> str:
        referrers = [ctx.format_location(*location) for location in locations[symbol]]
        notes = format_reference_notes(referrers, reference_counts[symbol])
        return format_message(f"use of poisoned symbol: {ctx.format_referent(symbol)}", notes)

    ctx.report_errors(sorted(filter(locations.get, symbols), key=ctx.get_symbol_name), format_error)
