"""Reports weak exports, for -no_weak_exports and -warn_weak_exports."""

from probelink.linker.diagnostics.duplicates import is_dead
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import DEFINED, PRIVATE_EXTERN, WEAK_DEFINITION
lazy from probelink.linker.context import LinkContext


def report_weak_exports(ctx: LinkContext) -> None:
    tables = ctx.tables
    weak_exports = [
        symbol
        for symbol in select_symbols(tables, DEFINED, WEAK_DEFINITION)
        if not tables.symbols.flags[symbol] & PRIVATE_EXTERN and not is_dead(tables, symbol)
    ]
    if ctx.options.no_weak_exports:
        ctx.report_errors(
            weak_exports,
            lambda symbol: f"{ctx.format_referent(symbol)} is a weak export, which -no_weak_exports forbids",
        )
    for symbol in weak_exports:
        ctx.warn(f"{ctx.format_referent(symbol)} is a weak export")
