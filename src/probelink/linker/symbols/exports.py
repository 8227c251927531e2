"""Computes which symbols are exported, which of them dyld must bind, and which are roots for dead stripping."""

import cython

from probelink.columns.types import U8s, i64
from probelink.formats.macho.constants import MH_DYLIB, N_PEXT, S_ATTR_LIVE_SUPPORT
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.accessors import get_section_flags, is_global
from probelink.linker.model.ids import (
    SymbolId,
)
from probelink.linker.model.tables import (
    ABSOLUTE,
    AUTO_HIDE,
    DEAD_STRIP_ROOT,
    DEFINED,
    EXTERNAL,
    IMPORTED,
    LOAD_HIDDEN,
    NEEDS_BINDING,
    NO_DEAD_STRIP,
    PRIVATE_EXTERN,
    REEXPORTED,
    REFERENCE_FLAGS,
    REFERENCED_DYNAMICALLY,
    STRONG_REFERENCE,
    UNDEFINED,
    WEAK_DEFINITION,
    Tables,
)
from probelink.linker.symbols.definitions import read_nlist
lazy from probelink.linker.patterns import match_symbols


@timed_pass
def compute_exports(ctx: LinkContext, entry_symbol: SymbolId) -> None:
    """Set the PRIVATE_EXTERN, REEXPORTED, NEEDS_BINDING and DEAD_STRIP_ROOT flags of all symbols."""
    options, tables = ctx.options, ctx.tables
    apply_export_lists(ctx)
    if options.filetype == MH_DYLIB:
        export_dynamically_referenced_symbols(tables)
    for symbol in ([entry_symbol] if entry_symbol else []) + ctx.intern_symbols(options.required_symbols):
        tables.symbols.flags[symbol] |= DEAD_STRIP_ROOT
        tables.symbols.is_used[symbol] = tables.symbols.kind[symbol] in (UNDEFINED, IMPORTED)
    mark_bindings_and_roots(tables, options.exports_are_roots, options.exports_are_interposable)


def apply_export_lists(ctx: LinkContext) -> None:
    options, tables = ctx.options, ctx.tables
    if options.has_export_list:
        is_listed = match_symbols(ctx, options.exported_symbols)
        for symbol in export_only_listed_symbols(tables, is_listed):
            if is_global_label(ctx, symbol):
                tables.symbols.flags[symbol] &= ~PRIVATE_EXTERN
            else:
                ctx.warn(f"cannot export the hidden symbol {ctx.format_referent(symbol)}")
        if options.filetype == MH_DYLIB and not options.flat_namespace:
            reexport_listed_symbols(tables, is_listed, requires_reference=True)
    if options.unexported_symbols:
        hide_listed_symbols(tables, match_symbols(ctx, options.unexported_symbols))
    if options.reexported_symbols:
        reexport_listed_symbols(tables, match_symbols(ctx, options.reexported_symbols), requires_reference=False)


def is_global_label(ctx: LinkContext, symbol: SymbolId) -> bool:
    """Return whether the hidden `symbol` is declared global, and is hidden only because its name starts with `l`."""
    input_symbol = ctx.tables.symbols.input_symbol[symbol]
    if not ctx.get_symbol_name(symbol).startswith("l") or ctx.tables.input_symbols.kind[input_symbol] < DEFINED:
        return False
    obj, n_type, _, _ = read_nlist(ctx, input_symbol)
    return not (n_type & N_PEXT or ctx.tables.objects.flags[obj] & LOAD_HIDDEN)


def export_only_listed_symbols(tables: Tables, is_listed: U8s) -> list[SymbolId]:
    """Hide every external definition that is not listed. Return the listed symbols that are hidden regardless."""
    hidden_symbols = []
    for symbol in range(1, tables.symbols.count):
        flags: i64 = tables.symbols.flags[symbol]
        if flags & EXTERNAL and tables.symbols.kind[symbol] in (DEFINED, ABSOLUTE):
            if not is_listed[symbol]:
                tables.symbols.flags[symbol] |= PRIVATE_EXTERN
            elif flags & AUTO_HIDE:
                tables.symbols.flags[symbol] = flags & ~PRIVATE_EXTERN
            elif flags & PRIVATE_EXTERN:
                hidden_symbols.append(symbol)
    return hidden_symbols


def hide_listed_symbols(tables: Tables, is_listed: U8s) -> None:
    for symbol in range(1, tables.symbols.count):
        if is_listed[symbol] and tables.symbols.kind[symbol] != IMPORTED:
            tables.symbols.flags[symbol] |= PRIVATE_EXTERN


def export_dynamically_referenced_symbols(tables: Tables) -> None:
    """Export each symbol that another process looks up by name, such as `___crashreporter_info__`, as ld64 does."""
    for symbol in range(1, tables.symbols.count):
        if tables.symbols.flags[symbol] & REFERENCED_DYNAMICALLY and tables.symbols.kind[symbol] == DEFINED:
            tables.symbols.flags[symbol] &= ~PRIVATE_EXTERN


def reexport_listed_symbols(tables: Tables, is_listed: U8s, requires_reference: bool) -> None:
    """Re-export the listed imports. With `requires_reference`, a glob matches only those that an input refers to."""
    for symbol in range(1, tables.symbols.count):
        if is_listed[symbol] and tables.symbols.kind[symbol] == IMPORTED:
            if not tables.symbols.flags[symbol] & REFERENCE_FLAGS:
                if requires_reference:
                    continue
                tables.symbols.flags[symbol] |= STRONG_REFERENCE
            tables.symbols.flags[symbol] |= REEXPORTED
            tables.symbols.is_used[symbol] = True


def mark_bindings_and_roots(tables: Tables, exports_are_roots: bool, exports_are_interposable: bool) -> None:
    with cython.nogil:
        for symbol in range(1, tables.symbols.count):
            flags: i64 = tables.symbols.flags[symbol]
            if tables.symbols.kind[symbol] == DEFINED:
                if is_global(tables, symbol):
                    flags |= NEEDS_BINDING if exports_are_interposable or flags & WEAK_DEFINITION else 0
                    flags |= DEAD_STRIP_ROOT if exports_are_roots else 0
                # Compilers mark a record as used to hide it from their optimizer, so S_ATTR_LIVE_SUPPORT has priority.
                if flags & (NO_DEAD_STRIP | REFERENCED_DYNAMICALLY):
                    section_flags: i64 = get_section_flags(tables, tables.symbols.atom[symbol])
                    flags |= 0 if section_flags & S_ATTR_LIVE_SUPPORT else DEAD_STRIP_ROOT
                tables.symbols.flags[symbol] = flags
            elif tables.symbols.kind[symbol] in (UNDEFINED, IMPORTED):
                tables.symbols.flags[symbol] = flags | NEEDS_BINDING
