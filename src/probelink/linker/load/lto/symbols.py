"""Finds the symbols that units share, and transfers symbols from placeholder objects to compiled objects.

A *unit* is the code that LLVM optimizes together: either all the full LTO modules, or one ThinLTO module.
"""

lazy from collections.abc import Iterable

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s, allocate_u32s
from probelink.columns.types import Bytes, I32s, U8s, U32s, i64
from probelink.linker.load.lto.resolutions import PRESERVED, is_loaded_external
from probelink.linker.load.resolver import VISIBILITY_FLAGS, set_prevailing_definition
from probelink.linker.model.accessors import read_nlist_value
from probelink.linker.model.ids import InputSymbolId, ObjectId, SymbolId
from probelink.linker.model.tables import (
    AUTO_HIDE,
    COMMON,
    DEFINED,
    EXTERNAL,
    IMPORTED,
    LAZY,
    NO_DEAD_STRIP,
    OVERRIDES_WEAK,
    PLACEHOLDER,
    PRIVATE_EXTERN,
    REFERENCE_FLAGS,
    UNDEFINED,
    WEAK_DEFINITION,
    Tables,
)
lazy from probelink.linker.load.lto.modules import BitcodeModule

NO_UNIT = -1  # the input symbol is not an external symbol of a loaded object or of the command line
NATIVE_UNIT = 0  # all machine-code objects, and the command line
FULL_LTO_UNIT = 1
FIRST_THIN_UNIT = 2


def assign_units(modules: Iterable[BitcodeModule], thin_modules: list[BitcodeModule]) -> dict[ObjectId, int]:
    """Return the unit of the placeholder object of each of `modules`, in their order."""
    unit_by_object = {module.obj: FULL_LTO_UNIT for module in modules}
    return unit_by_object | {module.obj: unit for unit, module in enumerate(thin_modules, FIRST_THIN_UNIT)}


@cython.final
@cython.cclass
class LtoSymbolResolver(Tables):
    # Indexed by object; a placeholder object and the object compiled from its module have the same unit.
    object_units: I32s
    # Indexed by symbol: the result of resolution before LTO, for each symbol that bitcode defines or references.
    original_flags: U32s
    prevailing_units: I32s  # the unit of the prevailing definition, if that is in bitcode

    def __init__(self, tables: Tables, unit_by_object: dict[ObjectId, int]) -> None:
        self.share_tables(tables)
        self.object_units = allocate_i32s(self.objects.count)
        for obj, unit in unit_by_object.items():
            self.object_units[obj] = unit

    @cython.cfunc
    def get_unit(self, input_symbol: InputSymbolId) -> i64:
        if not is_loaded_external(self, input_symbol):
            return NO_UNIT
        obj: ObjectId = self.input_symbols.object[input_symbol]
        return self.object_units[obj] if obj < len(self.object_units) else NATIVE_UNIT

    @cython.cfunc
    def is_in_bitcode(self, input_symbol: InputSymbolId) -> bool:
        return self.get_unit(input_symbol) > NATIVE_UNIT

    def find_definition_conflicts(self) -> tuple[set[tuple[ObjectId, ObjectId]], set[ObjectId]]:
        """Return the pairs of modules whose weak definitions may differ, and the modules that share a common symbol.

        The first module of a pair has the prevailing definition. AUTO_HIDE definitions, such as inline functions, are
        equivalent by the one-definition rule, so they do not conflict.
        """
        weak_conflicts, common_conflicts = set(), set()
        for input_symbol in range(1, self.input_symbols.count):
            symbol: SymbolId = self.input_symbols.symbol[input_symbol]
            prevailing_definition: InputSymbolId = self.symbols.input_symbol[symbol]
            if (
                self.is_in_bitcode(input_symbol)
                and prevailing_definition != input_symbol
                and self.is_in_bitcode(prevailing_definition)
            ):
                flags: i64 = self.input_symbols.flags[input_symbol]
                prevailing_object: ObjectId = self.input_symbols.object[prevailing_definition]
                if self.input_symbols.kind[input_symbol] == COMMON and self.symbols.kind[symbol] == COMMON:
                    common_conflicts |= {prevailing_object, self.input_symbols.object[input_symbol]}
                elif flags & self.symbols.flags[symbol] & WEAK_DEFINITION and not flags & AUTO_HIDE:
                    weak_conflicts.add((prevailing_object, self.input_symbols.object[input_symbol]))
        return weak_conflicts, common_conflicts

    def mark_cross_unit_symbols(self) -> U8s:
        """Return, for each symbol, whether more than one unit defines or references it."""
        first_unit_plus_one: I32s = allocate_i32s(self.symbols.count)
        is_cross_unit: U8s = allocate_u8s(self.symbols.count)
        for input_symbol in range(1, self.input_symbols.count):
            unit: i64 = self.get_unit(input_symbol)
            if unit != NO_UNIT:
                symbol: SymbolId = self.input_symbols.symbol[input_symbol]
                first_unit_plus_one[symbol] = first_unit_plus_one[symbol] or unit + 1
                is_cross_unit[symbol] |= first_unit_plus_one[symbol] != unit + 1
        return is_cross_unit

    def list_preserved_names(self, obj: ObjectId, resolutions: Bytes, is_cross_unit: U8s) -> list[bytes]:
        """Return the names of the definitions in the placeholder object `obj` that code outside its unit can use."""
        names = []
        for index in range(len(resolutions)):
            input_symbol: InputSymbolId = self.objects.first_input_symbol[obj] + index
            symbol: SymbolId = self.input_symbols.symbol[input_symbol]
            is_shared: bool = is_cross_unit[symbol] != 0 or self.symbols.kind[symbol] == IMPORTED  # -commons use_dylibs
            if self.input_symbols.kind[input_symbol] != UNDEFINED and (is_shared or resolutions[index] & PRESERVED):
                name_start: i64 = self.input_symbols.start[input_symbol]
                names.append(bytes(self.data[name_start : name_start + self.input_symbols.length[input_symbol]]))
        return names

    def find_lazy_references(self, obj: ObjectId) -> list[SymbolId]:
        """Return the symbols that the scanned object `obj` references and that an unloaded archive member defines."""
        first_input_symbol: InputSymbolId = self.objects.first_input_symbol[obj]
        lazy_symbols = []
        for input_symbol in range(first_input_symbol, first_input_symbol + self.objects.symbol_count[obj]):
            symbol: SymbolId = self.input_symbols.symbol[input_symbol]
            if self.input_symbols.kind[input_symbol] == UNDEFINED and self.symbols.kind[symbol] == LAZY:
                lazy_symbols.append(symbol)
        return lazy_symbols

    def remove_bitcode_symbols(self) -> None:
        """Remove the definitions and references of the placeholder objects, because LTO may eliminate them."""
        self.original_flags = allocate_u32s(self.symbols.count)
        self.prevailing_units = allocate_i32s(self.symbols.count)
        for input_symbol in range(1, self.input_symbols.count):
            if self.is_in_bitcode(input_symbol):
                self.remove_input_symbol(input_symbol)
        for input_symbol in range(1, self.input_symbols.count):
            if self.get_unit(input_symbol) == NATIVE_UNIT and self.input_symbols.kind[input_symbol] == UNDEFINED:
                self.restore_native_reference(input_symbol)

    @cython.cfunc
    def remove_input_symbol(self, input_symbol: InputSymbolId) -> None:
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        self.original_flags[symbol] = self.original_flags[symbol] or self.symbols.flags[symbol] | EXTERNAL
        self.symbols.flags[symbol] &= ~REFERENCE_FLAGS
        if self.symbols.input_symbol[symbol] == input_symbol and self.symbols.kind[symbol] >= COMMON:
            self.symbols.kind[symbol], self.prevailing_units[symbol] = PLACEHOLDER, self.get_unit(input_symbol)
            self.symbols.flags[symbol] &= EXTERNAL | OVERRIDES_WEAK
        elif self.symbols.kind[symbol] == UNDEFINED:
            self.symbols.kind[symbol] = PLACEHOLDER
        self.input_symbols.kind[input_symbol] = PLACEHOLDER

    @cython.cfunc
    def restore_native_reference(self, input_symbol: InputSymbolId) -> None:
        """Add the reference `input_symbol` again, if `remove_input_symbol` cleared the references to its symbol."""
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        if self.original_flags[symbol]:
            self.symbols.flags[symbol] |= self.input_symbols.flags[input_symbol] & REFERENCE_FLAGS
            if self.symbols.kind[symbol] == PLACEHOLDER:
                self.symbols.kind[symbol], self.symbols.input_symbol[symbol] = UNDEFINED, input_symbol

    def restore_resolution(self) -> None:
        """Restore the prevailing definition and the visibility of each symbol after loading the compiled objects."""
        for input_symbol in range(1, self.input_symbols.count):
            self.restore_prevailing_definition(input_symbol)
            if self.input_symbols.kind[input_symbol] == COMMON and self.get_unit(input_symbol) == NATIVE_UNIT:
                self.restore_native_common(input_symbol)
        for symbol in range(1, len(self.original_flags)):
            original_flags: i64 = self.original_flags[symbol]
            if original_flags and self.symbols.kind[symbol] in (COMMON, DEFINED):
                flags: i64 = self.symbols.flags[symbol]
                if original_flags & (PRIVATE_EXTERN | WEAK_DEFINITION) or flags & AUTO_HIDE:
                    flags = flags & ~VISIBILITY_FLAGS | original_flags & VISIBILITY_FLAGS
                if self.prevailing_units[symbol] and not original_flags & WEAK_DEFINITION:
                    flags &= ~WEAK_DEFINITION  # LLVM makes a REDEFINED symbol weak
                self.symbols.flags[symbol] = flags | original_flags & NO_DEAD_STRIP

    @cython.cfunc
    def restore_native_common(self, input_symbol: InputSymbolId) -> None:
        """Select `input_symbol`, and so its alignment, over a compiled common symbol of equal size, as ld64 does."""
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        prevailing_definition: InputSymbolId = self.symbols.input_symbol[symbol]
        if (
            self.symbols.kind[symbol] == COMMON
            and self.is_in_bitcode(prevailing_definition)
            and read_nlist_value(self, input_symbol) == read_nlist_value(self, prevailing_definition)
        ):
            set_prevailing_definition(self, symbol, input_symbol, COMMON)

    @cython.cfunc
    def restore_prevailing_definition(self, input_symbol: InputSymbolId) -> None:
        """Select `input_symbol` if it is the weak definition that prevailed before LTO, or the only definition."""
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        if symbol >= len(self.prevailing_units) or not self.prevailing_units[symbol]:
            return
        unit: i64 = self.get_unit(input_symbol)
        kind: i64 = self.input_symbols.kind[input_symbol]
        both_are_weak: bool = self.input_symbols.flags[input_symbol] & self.symbols.flags[symbol] & WEAK_DEFINITION != 0
        is_only_definition: bool = self.symbols.kind[symbol] < COMMON and kind >= COMMON
        if unit != NO_UNIT and (is_only_definition or (both_are_weak and unit == self.prevailing_units[symbol])):
            set_prevailing_definition(self, symbol, input_symbol, kind)
