"""Reports undefined symbols, each with its references and a hint."""

from probelink.linker.diagnostics.messages import (
    MAX_LOCATIONS_SHOWN,
    format_distinct_names,
    format_message,
    format_reference_notes,
)
from probelink.linker.diagnostics.references import find_first_references
from probelink.linker.model.tables import IMPORTED
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.diagnostics.hints import HintFinder
lazy from probelink.linker.diagnostics.unused_libraries import UnusedLibraries
lazy from probelink.linker.model.ids import SymbolId, SymbolIds


def warn_about_dynamic_lookups(ctx: LinkContext, undefined_symbols: SymbolIds, entry_symbol: SymbolId) -> None:
    """Warn about each symbol that `-undefined warning` has made a dynamic lookup."""
    exempt_symbols, symbols = set(ctx.intern_symbols(ctx.options.allowed_undefined_symbols)), ctx.tables.symbols
    lookup_symbols = [
        symbol
        for symbol in undefined_symbols
        if symbols.kind[symbol] == IMPORTED and symbols.is_used[symbol] and symbol not in exempt_symbols
    ]
    if ctx.reports_warnings:
        for message in format_undefined_symbols(ctx, lookup_symbols, entry_symbol, []).values():
            ctx.warn(message)


def list_undefined_errors(
    ctx: LinkContext, missing_symbols: list[SymbolId], entry_symbol: SymbolId, skipped_paths: list[str]
) -> list[str]:
    """Return the errors for `missing_symbols`. `skipped_paths` are the inputs that are for another architecture."""
    shown_symbols = missing_symbols[: ctx.options.error_limit or None]
    messages = format_undefined_symbols(ctx, shown_symbols, entry_symbol, skipped_paths)
    return ctx.format_errors(missing_symbols, messages.__getitem__)


def list_unexplained_errors(
    ctx: LinkContext, missing_symbols: list[SymbolId], entry_symbol: SymbolId, skipped_paths: list[str]
) -> list[str]:
    """Return the errors for those of `missing_symbols` that no file at `skipped_paths` defines for any architecture."""
    names = {symbol: ctx.get_symbol_name(symbol) for symbol in missing_symbols}
    skipped_names = UnusedLibraries(ctx, [*names.values()]).search_other_architectures(skipped_paths, [])
    symbols = [symbol for symbol, name in names.items() if name not in skipped_names]
    return list_undefined_errors(ctx, symbols, entry_symbol, [])


def format_undefined_symbols(
    ctx: LinkContext, symbols: list[SymbolId], entry_symbol: SymbolId, skipped_paths: list[str]
) -> dict[SymbolId, str]:
    if not symbols:
        return {}
    locations, reference_counts = find_first_references(ctx.tables, symbols, MAX_LOCATIONS_SHOWN)
    list_options = {name: option for option, names in reversed(ctx.options.symbol_lists) for name in names}
    hint_finder, messages = HintFinder(ctx, symbols, skipped_paths), {}
    for symbol, name in format_distinct_names(ctx, symbols).items():
        referrers = [ctx.format_location(*location) for location in locations[symbol]]
        referrers = referrers or [format_referrer(ctx, symbol, entry_symbol, list_options)]
        notes = format_reference_notes(referrers, reference_counts[symbol])
        messages[symbol] = format_message(f"undefined symbol: {name}", notes, hint_finder.find_hint(symbol))
    return messages


def format_referrer(ctx: LinkContext, symbol: SymbolId, entry_symbol: SymbolId, list_options: dict[str, str]) -> str:
    """Return the source of the reference to the undefined `symbol`, which no live relocation refers to.

    `list_options` has the option and path of the export list that contains each name.
    """
    if symbol == entry_symbol:
        return "the entry point"
    obj = ctx.tables.input_symbols.object[ctx.tables.symbols.input_symbol[symbol]]
    return ctx.get_object_name(obj) if obj else list_options.get(ctx.get_symbol_name(symbol), "the command line")
