"""Converts each undefined symbol to a dynamic-lookup import if the options allow it, and reports the others."""

from probelink.errors import ProbelinkError
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.tables import IMPORTED, UNDEFINED
lazy from probelink.linker.diagnostics.duplicates import report_duplicate_symbols
lazy from probelink.linker.diagnostics.undefined import (
    list_undefined_errors,
    list_unexplained_errors,
    warn_about_dynamic_lookups,
)
lazy from probelink.linker.diagnostics.weak_exports import report_weak_exports
lazy from probelink.linker.load.inputs import LoadResult
lazy from probelink.linker.model.ids import SymbolId, SymbolIds


@timed_pass
def claim_unresolved_symbols(ctx: LinkContext, undefined_symbols: SymbolIds, entry_symbol: SymbolId) -> None:
    """Convert the undefined symbols that -undefined and -U allow to dynamic-lookup imports."""
    options = ctx.options
    required_symbol = entry_symbol if options.unix_thread else 0  # only LC_MAIN can enter through a stub
    allowed_symbols = (
        undefined_symbols
        if options.undefined_policy != "error"
        else ctx.intern_symbols(options.allowed_undefined_symbols)
    )
    kinds = memoryview(ctx.tables.symbols.kind)
    for symbol in allowed_symbols:
        if kinds[symbol] == UNDEFINED and symbol != required_symbol:
            kinds[symbol] = IMPORTED  # its input symbol has no dylib, which means DYNAMIC_LOOKUP_DYLIB


@timed_pass
def check_symbols(
    ctx: LinkContext, load_result: LoadResult, undefined_symbols: SymbolIds, entry_symbol: SymbolId
) -> None:
    """Report duplicate symbols, and undefined symbols that live atoms or the export lists refer to."""
    options = ctx.options
    listed_exports = ctx.intern_symbols(options.exported_symbols + options.reexported_symbols)
    kinds, is_used = memoryview(ctx.tables.symbols.kind), memoryview(ctx.tables.symbols.is_used)
    for symbol in listed_exports:
        is_used[symbol] |= kinds[symbol] == UNDEFINED
    missing_symbols = [symbol for symbol in undefined_symbols if kinds[symbol] == UNDEFINED and is_used[symbol]]
    if load_result.skipped_libraries and any(
        is_used[symbol] and kinds[symbol] in (UNDEFINED, IMPORTED) for symbol in undefined_symbols
    ):
        errors = list_unexplained_errors(ctx, missing_symbols, entry_symbol, load_result.skipped_paths)
        raise ProbelinkError(*load_result.skipped_libraries, *errors)
    for message in load_result.skipped_libraries:
        ctx.warn(f"ignoring {message}")
    if load_result.has_duplicates:
        report_duplicate_symbols(ctx)
    if options.no_weak_exports or options.warn_weak_exports:
        report_weak_exports(ctx)
    if options.undefined_policy == "warning":
        warn_about_dynamic_lookups(ctx, undefined_symbols, entry_symbol)
    if missing_symbols:
        for message in load_result.missing_auto_links:
            ctx.warn(message)
        raise ProbelinkError(*list_undefined_errors(ctx, missing_symbols, entry_symbol, load_result.skipped_paths))
