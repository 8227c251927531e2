"""Finds the symbol that contains an offset in an atom, for messages and for the names of DTrace sites."""

from bisect import bisect_right
lazy from collections.abc import Callable

lazy from probelink.linker.model.ids import AtomId, SymbolId
lazy from probelink.linker.model.tables import Tables

LABEL_PREFIXES = ("l", "L")  # the prefixes of the assembler's temporary labels


class SymbolLocator:
    """Indexes the symbols of each atom on first use, because an atom can be a whole section with many symbols."""

    def __init__(self, tables: Tables, get_symbol_name: Callable[[SymbolId], str]) -> None:
        self.tables, self.get_symbol_name = tables, get_symbol_name
        self.symbol_lists: dict[SymbolId, list[SymbolId]] = {}  # keyed by the first symbol of an atom

    def find_symbol_at(self, atom: AtomId, offset: int) -> SymbolId:
        """Return the last symbol up to `offset` in `atom`, or 0. A label is chosen only if there is no other symbol."""
        first_symbol = self.tables.atoms.first_symbol[atom]
        if first_symbol not in self.symbol_lists:
            self.symbol_lists[first_symbol] = self.list_symbols(first_symbol)
        symbols = self.symbol_lists[first_symbol]
        end_index = bisect_right(symbols, offset, key=memoryview(self.tables.symbols.offset).__getitem__)
        return symbols[end_index - 1] if end_index else 0

    def list_symbols(self, symbol: SymbolId) -> list[SymbolId]:
        """Return `symbol`, and the symbols that follow it in its atom and are not labels."""
        symbols: list[SymbolId] = []
        while symbol:
            if not symbols or not self.get_symbol_name(symbol).startswith(LABEL_PREFIXES):
                symbols.append(symbol)
            symbol = self.tables.symbols.next_in_atom[symbol]
        return symbols
