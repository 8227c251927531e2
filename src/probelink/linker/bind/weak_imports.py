"""Decides whether an import with both weak and strong references is weak, and checks the options about weak imports."""

from probelink.linker.model.selection import find_references, select_input_symbols
from probelink.linker.model.tables import REFERENCE_FLAGS, STRONG_REFERENCE, WEAK_REFERENCE
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.files import Dylib
lazy from probelink.linker.model.ids import SymbolId


def resolve_weak_mismatches(ctx: LinkContext, mismatches: list[SymbolId]) -> None:
    """Apply -weak_reference_mismatches to the imports `mismatches`. Only references from live atoms count."""
    flags, policy = memoryview(ctx.tables.symbols.flags), ctx.options.weak_mismatch_policy
    for symbol, live_flags in merge_live_reference_flags(ctx, mismatches).items():
        flags[symbol] = flags[symbol] & ~REFERENCE_FLAGS | live_flags
    mismatches = [symbol for symbol in mismatches if flags[symbol] & REFERENCE_FLAGS == REFERENCE_FLAGS]
    if policy == "error":
        is_used = memoryview(ctx.tables.symbols.is_used)
        ctx.report_errors(
            [symbol for symbol in mismatches if is_used[symbol]],
            lambda symbol: f"{ctx.format_referent(symbol)} is imported both weakly and strongly",
        )
    elif policy == "weak":
        for symbol in mismatches:
            flags[symbol] &= ~STRONG_REFERENCE


def merge_live_reference_flags(ctx: LinkContext, symbols: list[SymbolId]) -> dict[SymbolId, int]:
    """Return the union of the REFERENCE_FLAGS of the objects whose live atoms refer to each of `symbols`."""
    input_symbols = ctx.tables.input_symbols
    weak_rows = select_input_symbols(ctx.tables, WEAK_REFERENCE)
    weak_references = {(input_symbols.object[row], input_symbols.symbol[row]) for row in memoryview(weak_rows)}
    live_flags: dict[SymbolId, int] = {}
    for atom, reloc in find_references(ctx.tables, symbols):
        if obj := ctx.get_atom_object(atom):  # a stub or a GOT slot only forwards the references of other atoms
            symbol = ctx.tables.relocs.referent[reloc]
            flag = WEAK_REFERENCE if (obj, symbol) in weak_references else STRONG_REFERENCE
            live_flags[symbol] = live_flags.get(symbol, 0) | flag
    return live_flags


def check_asserted_weak_imports(ctx: LinkContext, live_imports: dict[SymbolId, Dylib]) -> None:
    """Report each strong import from a dylib that -assert-weak-l or its variants name."""
    flags = memoryview(ctx.tables.symbols.flags)
    symbols = [
        symbol
        for symbol, dylib in live_imports.items()
        if "assert_weak" in dylib.load_flags and flags[symbol] & STRONG_REFERENCE
    ]
    input_symbols = ctx.tables.input_symbols
    strong_rows = memoryview(select_input_symbols(ctx.tables, STRONG_REFERENCE)).tolist() if symbols else []
    first_objects = {input_symbols.symbol[row]: input_symbols.object[row] for row in reversed(strong_rows)}
    ctx.report_errors(
        symbols,
        lambda symbol: (
            f"{ctx.get_object_name(first_objects.get(symbol, 0))}: {ctx.format_referent(symbol)} is not a weak import, "
            f"but {live_imports[symbol].path} is asserted to be weak; declare it with __attribute__((weak_import))"
        ),
    )


def check_no_weak_imports(ctx: LinkContext, imports: list[SymbolId]) -> None:
    flags, is_used = memoryview(ctx.tables.symbols.flags), memoryview(ctx.tables.symbols.is_used)
    ctx.report_errors(
        [symbol for symbol in imports if is_used[symbol] and flags[symbol] & REFERENCE_FLAGS == WEAK_REFERENCE],
        lambda symbol: f"{ctx.format_referent(symbol)} is a weak import, which -no_weak_imports forbids",
    )
