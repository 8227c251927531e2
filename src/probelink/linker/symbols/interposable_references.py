"""Makes 32-bit ARM references to interposable symbols name those symbols, so that dyld can bind them.

The assembler writes a reference to a strong symbol of the same object as a section and an address.
"""

from bisect import bisect_right

import cython

from probelink.columns.types import i64
from probelink.linker.arch.relocations import POINTER
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import is_code
from probelink.linker.model.ids import AtomId, RelocId, SymbolId
from probelink.linker.model.tables import DEFINED, NEEDS_BINDING, STUB_IF_BOUND, THUMB, WEAK_DEFINITION, Tables
lazy from probelink.linker.context import LinkContext


@timed_pass
def name_interposable_referents(ctx: LinkContext) -> None:
    ReferentNamer(ctx.tables).rewrite_relocations()


@cython.final
@cython.cclass
class ReferentNamer(Tables):
    # For each atom with an interposable symbol: the offsets of its symbols in ascending order, and for each offset
    # the interposable symbol or 0.
    symbols_by_atom: dict[AtomId, tuple[list[int], list[SymbolId]]]

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.symbols_by_atom = {}
        for symbol in range(1, self.symbols.count):
            if self.is_interposable(symbol) and self.symbols.atom[symbol] not in self.symbols_by_atom:
                self.index_symbols(self.symbols.atom[symbol])

    @cython.cfunc
    def is_interposable(self, symbol: SymbolId) -> bool:
        binding_flags: i64 = self.symbols.flags[symbol] & (NEEDS_BINDING | WEAK_DEFINITION)
        return self.symbols.kind[symbol] == DEFINED and binding_flags == NEEDS_BINDING

    def index_symbols(self, atom: AtomId) -> None:
        symbols_by_offset: dict[int, SymbolId] = {}
        symbol: SymbolId = self.atoms.first_symbol[atom]
        while symbol:
            if not symbols_by_offset.get(self.symbols.offset[symbol]):
                symbols_by_offset[self.symbols.offset[symbol]] = symbol if self.is_interposable(symbol) else 0
            symbol = self.symbols.next_in_atom[symbol]
        self.symbols_by_atom[atom] = list(symbols_by_offset), list(symbols_by_offset.values())

    def rewrite_relocations(self) -> None:
        for atom in range(1, self.atoms.count):
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                is_bindable: bool = (
                    self.relocs.kind[reloc] == POINTER or self.relocs.indirection[reloc] == STUB_IF_BOUND
                )
                if is_bindable and -self.relocs.referent[reloc] in self.symbols_by_atom:
                    self.rewrite_relocation(atom, reloc)

    def rewrite_relocation(self, atom: AtomId, reloc: RelocId) -> None:
        """Refer to the interposable symbol that contains the target of `reloc`, unless it also contains `reloc`."""
        referent_atom: AtomId = -self.relocs.referent[reloc]
        offsets, symbols = self.symbols_by_atom[referent_atom]
        end_index: i64 = bisect_right(offsets, self.relocs.addend[reloc])
        symbol: SymbolId = symbols[end_index - 1] if end_index else 0
        if symbol and (atom != referent_atom or bisect_right(offsets, self.relocs.offset[reloc]) != end_index):
            thumb_bit: i64 = self.symbols.flags[symbol] & THUMB != 0  # the address of the symbol includes it
            addend: i64 = self.relocs.addend[reloc] - self.symbols.offset[symbol] - thumb_bit
            # An address inside a function, such as a label in a table, has no meaning in another definition.
            if not addend or not is_code(self, referent_atom):
                self.relocs.referent[reloc], self.relocs.addend[reloc] = symbol, addend
