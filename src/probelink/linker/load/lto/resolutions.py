"""Determines what LLVM may assume about each symbol of a module. The result is the symbol's *resolution*."""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.types import U8s, i64
from probelink.formats.macho.constants import MH_EXECUTE, MH_OBJECT
from probelink.linker.model.ids import InputSymbolId, ObjectId, SymbolId
from probelink.linker.model.tables import (
    COMMON,
    DEFINED,
    EXTERNAL,
    FROM_BITCODE,
    IMPORTED,
    LAZY,
    LOADED,
    OVERRIDES_WEAK,
    PLACEHOLDER,
    PRIVATE_EXTERN,
    WEAK_DEFINITION,
    Tables,
)
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.patterns import match_symbols

PREVAILING = 0x1  # the linker selected this definition
FINAL = 0x2  # the definition is in the output, and dyld cannot replace it, so references need not be indirect
PRESERVED = 0x4  # the prevailing definition is in bitcode, and code that LLVM does not see can use it
REDEFINED = 0x8  # references to the prevailing definition must remain, so it is neither inlined nor analyzed


@cython.cfunc
@cython.inline
def is_loaded_external(tables: Tables, input_symbol: InputSymbolId) -> bool:
    """Return whether `input_symbol` is an external symbol of a loaded object, or a reference from an option."""
    kind: i64 = tables.input_symbols.kind[input_symbol]
    if not tables.input_symbols.flags[input_symbol] & EXTERNAL or kind in (PLACEHOLDER, LAZY, IMPORTED):
        return False
    obj: ObjectId = tables.input_symbols.object[input_symbol]
    return obj == 0 or tables.objects.state[obj] == LOADED


def match_any(ctx: LinkContext, patterns: list[str]) -> U8s:
    """Return `match_symbols`, without importing it if there are no `patterns`."""
    return match_symbols(ctx, patterns) if patterns else allocate_u8s(ctx.tables.symbols.count)


@cython.final
@cython.cclass
class ResolutionBuilder(Tables):
    # Indexed by symbol.
    is_used_by_native_code: U8s  # a machine-code object or an option references or defines the symbol
    is_listed: U8s  # the symbol matches the export list, or if there is none, the list of unexported symbols
    is_replaceable: U8s  # an option lets dyld replace the symbol, if it is exported
    is_poisoned: U8s  # references to the symbol are errors, which are reported after LTO

    has_export_list: bool
    exports_all: bool  # other images can reference every exported symbol
    exports_private_externs: bool
    rebinds_exports: bool  # the options can make dyld bind the image's references to its own exports
    allows_direct_references: bool

    def __init__(self, ctx: LinkContext) -> None:
        self.share_tables(ctx.tables)
        options = ctx.options
        patterns = options.exported_symbols if options.has_export_list else options.unexported_symbols
        self.is_listed, self.is_poisoned = match_any(ctx, patterns), match_any(ctx, options.poisoned_symbols)
        replaceable_patterns = options.force_weak_symbols + options.interposable_symbols
        self.is_replaceable = match_any(ctx, ["*"] if options.interposable else replaceable_patterns)
        self.has_export_list = options.has_export_list
        self.exports_all = options.has_export_list or options.filetype != MH_EXECUTE or options.export_dynamic
        self.exports_private_externs = options.has_export_list or options.filetype == MH_OBJECT
        self.rebinds_exports = options.overrides_binding or options.exports_are_interposable
        # With -segaddr, a definition can be out of the range of a direct reference.
        self.allows_direct_references = options.filetype != MH_OBJECT and not options.segment_addresses
        self.is_used_by_native_code = allocate_u8s(self.symbols.count)
        for input_symbol in range(1, self.input_symbols.count):
            if not self.is_from_bitcode(input_symbol) and is_loaded_external(self, input_symbol):
                self.is_used_by_native_code[self.input_symbols.symbol[input_symbol]] = True

    @cython.cfunc
    def is_preserved(self, symbol: SymbolId) -> bool:
        """Return whether LTO must keep the definition of `symbol`, with its name and its calling convention.

        A symbol that the linker's own code uses is preserved by passing its name to `InputLoader.require_symbols`.
        Even an executable keeps the exports that dyld coalesces, such as type information and `operator new`.
        """
        is_coalesced_by_dyld: bool = self.symbols.flags[symbol] & (WEAK_DEFINITION | OVERRIDES_WEAK) != 0
        is_used_by_other_images: bool = self.is_exported(symbol) and (self.exports_all or is_coalesced_by_dyld)
        return self.is_used_by_native_code[symbol] != 0 or is_used_by_other_images

    @cython.cfunc
    def is_exported(self, symbol: SymbolId) -> bool:
        is_hidden: bool = self.symbols.flags[symbol] & PRIVATE_EXTERN != 0 and not self.exports_private_externs
        return not is_hidden and (self.is_listed[symbol] != 0) == self.has_export_list

    @cython.cfunc
    def is_redefined(self, symbol: SymbolId) -> bool:
        is_replaceable: bool = self.is_replaceable[symbol] != 0 and self.is_exported(symbol)
        return self.symbols.kind[symbol] == DEFINED and (is_replaceable or self.is_poisoned[symbol] != 0)

    @cython.cfunc
    def is_final(self, symbol: SymbolId) -> bool:
        if not self.allows_direct_references or self.symbols.kind[symbol] not in (COMMON, DEFINED):
            return False
        is_weak: bool = self.symbols.flags[symbol] & WEAK_DEFINITION != 0
        return not ((is_weak or self.rebinds_exports) and self.is_exported(symbol))

    @cython.cfunc
    @cython.inline
    def is_from_bitcode(self, input_symbol: InputSymbolId) -> bool:
        return self.objects.flags[self.input_symbols.object[input_symbol]] & FROM_BITCODE != 0

    def resolve_module(self, obj: ObjectId) -> bytes:
        """Return the resolution of each symbol of the placeholder object `obj`."""
        resolutions: U8s = allocate_u8s(self.objects.symbol_count[obj])
        for index in range(len(resolutions)):
            input_symbol: InputSymbolId = self.objects.first_input_symbol[obj] + index
            symbol: SymbolId = self.input_symbols.symbol[input_symbol]
            definition: InputSymbolId = self.symbols.input_symbol[symbol]
            resolution: i64 = FINAL if self.is_final(symbol) else 0
            if self.symbols.kind[symbol] >= COMMON and self.is_from_bitcode(definition):
                resolution |= PREVAILING if definition == input_symbol else 0
                resolution |= REDEFINED if self.is_redefined(symbol) else 0
                resolution |= PRESERVED if self.is_preserved(symbol) else 0
            resolutions[index] = resolution
        return bytes(resolutions)
