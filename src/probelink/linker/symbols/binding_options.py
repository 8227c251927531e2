"""Overrides the binding that `compute_exports` selected, for the options that request it and for aliases of imports."""

import cython

from probelink.columns.types import U8s, i64
from probelink.errors import ProbelinkError
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.accessors import is_global
from probelink.linker.model.ids import (
    Referent,
    SymbolId,
)
from probelink.linker.model.tables import (
    ALIAS,
    DEFINED,
    EXTERNAL,
    NEEDS_BINDING,
    PRIVATE_EXTERN,
    REEXPORTED,
    REFERENCE_FLAGS,
    STRONG_REFERENCE,
    WEAK_DEFINITION,
    Tables,
)
lazy from probelink.linker.patterns import match_symbols


@timed_pass
def apply_binding_options(ctx: LinkContext) -> None:
    """Apply -force_symbol_weak, -force_symbol_not_weak, -interposable_list and -static."""
    options = ctx.options
    weak_flags = WEAK_DEFINITION if options.exports_are_interposable else WEAK_DEFINITION | NEEDS_BINDING
    for patterns, added_flags, removed_flags in (
        (options.force_weak_symbols, WEAK_DEFINITION | NEEDS_BINDING, 0),
        (options.force_not_weak_symbols, 0, weak_flags),
        (options.interposable_symbols, NEEDS_BINDING, 0),
        ([] if options.uses_dyld else ["*"], 0, NEEDS_BINDING),
    ):
        if patterns:
            change_export_flags(ctx.tables, match_symbols(ctx, patterns), added_flags, removed_flags)


def change_export_flags(tables: Tables, is_listed: U8s, added_flags: i64, removed_flags: i64) -> None:
    for symbol in range(1, tables.symbols.count):
        if is_listed[symbol] and tables.symbols.kind[symbol] == DEFINED and is_global(tables, symbol):
            tables.symbols.flags[symbol] = tables.symbols.flags[symbol] & ~removed_flags | added_flags


@timed_pass
def reexport_import_aliases(ctx: LinkContext, import_aliases: dict[SymbolId, SymbolId]) -> None:
    """Redirect all references from each alias to its import, and make each exported alias a re-export."""
    symbols = ctx.tables.symbols
    for alias, target in import_aliases.items():
        is_exported = not symbols.flags[alias] & PRIVATE_EXTERN
        if is_exported and ctx.options.flat_namespace:
            raise ProbelinkError(f"-flat_namespace cannot export {ctx.get_symbol_name(alias)}, an alias of an import")
        symbols.flags[target] |= symbols.flags[alias] & REFERENCE_FLAGS
        symbols.flags[target] |= 0 if symbols.flags[target] & REFERENCE_FLAGS else STRONG_REFERENCE
        symbols.is_used[target] |= is_exported
        symbols.kind[alias], symbols.alias_target[alias] = ALIAS, target
        symbols.flags[alias] = EXTERNAL | REEXPORTED | symbols.flags[target] & WEAK_DEFINITION if is_exported else 0
    redirect_alias_relocations(ctx.tables)


def redirect_alias_relocations(tables: Tables) -> None:
    with cython.nogil:
        for reloc in range(1, tables.relocs.count):
            referent: Referent = tables.relocs.referent[reloc]
            if referent > 0 and tables.symbols.kind[referent] == ALIAS:
                tables.relocs.referent[reloc] = tables.symbols.alias_target[referent]
