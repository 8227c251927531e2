"""Computes the visibility of the symbols in a relocatable output, and sets the nlist fields that only objects have."""

import cython

from probelink.columns.types import I32s, U8s, U32s, i64
from probelink.columns.unaligned import load16, store16, store_word
from probelink.formats.macho.constants import (
    N_ALT_ENTRY,
    N_COLD_FUNC,
    N_NO_DEAD_STRIP,
    N_PEXT,
    N_SYMBOL_RESOLVER,
    N_WEAK_REF,
)
from probelink.formats.macho.records import NLIST_DESC, NLIST_TYPE, NLIST_VALUE
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_nlist_offset, read_nlist_value
from probelink.linker.model.ids import InputSymbolId, ObjectId, SymbolId
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import (
    ABSOLUTE,
    ALIAS,
    ALT_ENTRY,
    AUTO_HIDE,
    COLD,
    COMMON,
    DEFINED,
    EXTERNAL,
    HAS_RESOLVERS,
    IMPORTED,
    KEEP_PRIVATE_EXTERN,
    NO_DEAD_STRIP,
    PRIVATE_EXTERN,
    REEXPORTED,
    REFERENCE_FLAGS,
    UNDEFINED,
    WEAK_DEFINITION,
    Tables,
)
from probelink.linker.symbols.aliases import define_aliases, read_alias_target_name
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.diagnostics.duplicates import report_duplicate_symbols
lazy from probelink.linker.load.inputs import LoadResult
lazy from probelink.linker.patterns import match_symbols


@timed_pass
def check_inputs(ctx: LinkContext, load_result: LoadResult) -> None:
    """Warn about each dylib on the command line, and report duplicate symbols."""
    for dylib in ctx.dylibs[1:]:
        if "explicit" in dylib.load_flags:
            ctx.warn(f"{dylib.path}: -r does not link against dylibs, so references to its symbols stay undefined")
    if load_result.has_duplicates:
        report_duplicate_symbols(ctx)


@timed_pass
def resolve_aliases(ctx: LinkContext) -> dict[SymbolId, SymbolId]:
    """Define the aliases, and return those whose target is undefined. They stay aliases, for the next link."""
    symbols = ctx.tables.symbols
    target_names = [read_alias_target_name(ctx, alias) for alias in select_symbols(ctx.tables, ALIAS)]
    target_names += [target_name for target_name, _ in ctx.options.aliases]
    for symbol in ctx.intern_symbols(target_names):
        if symbols.kind[symbol] <= COMMON:
            symbols.kind[symbol], symbols.is_used[symbol] = IMPORTED, True
    import_aliases = define_aliases(ctx)
    for alias in import_aliases:
        symbols.kind[alias] = ALIAS
        symbols.flags[alias] |= REEXPORTED
    return import_aliases


@timed_pass
def compute_symbol_visibility(ctx: LinkContext) -> None:
    """Apply the export lists and -keep_private_externs, and convert undefined and common symbols to imports."""
    options = ctx.options
    if options.has_export_list:
        hide_symbols(ctx.tables, match_symbols(ctx, options.exported_symbols), hides_matches=False)
    if options.unexported_symbols:
        hide_symbols(ctx.tables, match_symbols(ctx, options.unexported_symbols), hides_matches=True)
    finalize_visibility(ctx.tables, options.keep_private_externs)


def hide_symbols(tables: Tables, is_match: U8s, hides_matches: bool) -> None:
    """Hide each external definition whose element of the mask `is_match` equals `hides_matches`.

    AUTO_HIDE is cleared, because it would allow the final link to export the symbol.
    """
    for symbol in range(1, tables.symbols.count):
        flags: i64 = tables.symbols.flags[symbol]
        if flags & EXTERNAL and tables.symbols.kind[symbol] >= COMMON and (is_match[symbol] != 0) == hides_matches:
            tables.symbols.flags[symbol] = flags & ~AUTO_HIDE | PRIVATE_EXTERN


def finalize_visibility(tables: Tables, keeps_private_externs: bool) -> None:
    for symbol in range(1, tables.symbols.count):
        flags: i64 = tables.symbols.flags[symbol]
        kind: i64 = tables.symbols.kind[symbol]
        is_defined: bool = kind in (DEFINED, ABSOLUTE)
        if flags & EXTERNAL and flags & PRIVATE_EXTERN:
            if flags & AUTO_HIDE or keeps_private_externs or not is_defined:
                tables.symbols.flags[symbol] = flags & ~PRIVATE_EXTERN | KEEP_PRIVATE_EXTERN
            else:
                tables.symbols.flags[symbol] = flags & ~(EXTERNAL | WEAK_DEFINITION)
        if kind in (UNDEFINED, IMPORTED, COMMON):  # the symbol table writer emits used imports as undefined symbols
            tables.symbols.kind[symbol] = IMPORTED
            tables.symbols.flags[symbol] &= ~WEAK_DEFINITION  # on an import, it describes the definition in a dylib
            if kind == COMMON or flags & REFERENCE_FLAGS:
                tables.symbols.is_used[symbol] = True


@cython.final
@cython.cclass
class NlistPatcher(Tables):
    """Adds the fields of an object file to nlists that were written in the format of a linked image."""

    nlists: U8s
    symtab_index: I32s  # indexed by symbol
    string_offset: U32s  # indexed by symbol; 0 if the symbol is not in the symbol table

    def __init__(self, tables: Tables, nlists: U8s, symtab_index: I32s, string_offset: U32s) -> None:
        self.share_tables(tables)
        self.nlists, self.symtab_index, self.string_offset = nlists, symtab_index, string_offset

    def patch_nlists(self, first_symbol: SymbolId, end_symbol: SymbolId) -> None:
        with cython.nogil:
            for symbol in range(first_symbol, end_symbol):
                if self.string_offset[symbol]:
                    self.patch_nlist(symbol, self.symtab_index[symbol] * (NLIST_VALUE + self.word_size))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def patch_nlist(self, symbol: SymbolId, nlist_offset: i64) -> None:
        flags: i64 = self.symbols.flags[symbol]
        n_desc: i64 = load16(self.nlists, nlist_offset + NLIST_DESC)
        n_desc |= N_NO_DEAD_STRIP if flags & NO_DEAD_STRIP else 0
        n_desc |= N_ALT_ENTRY if flags & ALT_ENTRY else 0
        n_desc |= N_COLD_FUNC if flags & COLD else 0
        input_symbol: InputSymbolId = self.symbols.input_symbol[symbol]
        input_kind: i64 = self.input_symbols.kind[input_symbol]
        if input_kind == COMMON and self.symbols.kind[symbol] == IMPORTED:
            # A common symbol has its alignment in n_desc and its size in n_value.
            n_desc = self.read_input_n_desc(input_symbol)
            store_word(self.nlists, nlist_offset + NLIST_VALUE, self.word_size, read_nlist_value(self, input_symbol))
        elif input_kind == DEFINED and self.objects.flags[self.input_symbols.object[input_symbol]] & HAS_RESOLVERS:
            n_desc |= self.read_input_n_desc(input_symbol) & N_SYMBOL_RESOLVER
        if flags & KEEP_PRIVATE_EXTERN and flags & AUTO_HIDE:
            n_desc |= N_WEAK_REF  # together with N_WEAK_DEF, this encodes .weak_def_can_be_hidden
        elif flags & KEEP_PRIVATE_EXTERN:
            self.nlists[nlist_offset + NLIST_TYPE] |= N_PEXT
        store16(self.nlists, nlist_offset + NLIST_DESC, n_desc)

    @cython.cfunc
    @cython.nogil
    def read_input_n_desc(self, input_symbol: InputSymbolId) -> i64:
        obj: ObjectId = self.input_symbols.object[input_symbol]
        nlist_offset: i64 = get_nlist_offset(self, obj, input_symbol - self.objects.first_input_symbol[obj])
        return load16(self.data, nlist_offset + NLIST_DESC)
