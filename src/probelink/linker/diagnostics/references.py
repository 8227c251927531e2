"""Counts the references to undefined symbols, and finds the first few."""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.types import I64s, U8s, i64
from probelink.linker.arch.relocation_pairs import SECOND_HALF_KINDS
from probelink.linker.model.ids import AtomId, RelocId, SymbolId
from probelink.linker.model.selection import create_mask
from probelink.linker.model.tables import LIVE, Tables

RELOCATION_KIND_COUNT = 256


@cython.cfunc
@cython.inline
def get_referent_symbol(tables: Tables, reloc: RelocId) -> SymbolId:
    """Return the symbol that `reloc` refers to, or 0 if it refers to an atom."""
    return max(tables.relocs.referent[reloc], 0)


def find_first_references(
    tables: Tables, symbols: list[SymbolId], max_count: i64
) -> tuple[dict[SymbolId, list[tuple[AtomId, int]]], I64s]:
    """Return the atom and offset of up to `max_count` live references to each of `symbols`, and the number of all.

    The numbers are indexed by symbol. Two instructions that compute one address count as one reference.
    """
    is_selected: U8s = create_mask(symbols, tables.symbols.count)
    is_second_half: U8s = create_mask(SECOND_HALF_KINDS, RELOCATION_KIND_COUNT)
    reference_counts: I64s = allocate_i64s(tables.symbols.count)
    locations: dict[SymbolId, list[tuple[AtomId, int]]] = {selected_symbol: [] for selected_symbol in symbols}
    for atom in range(1, tables.atoms.count):
        if tables.atoms.state[atom] == LIVE:
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                symbol: SymbolId = get_referent_symbol(tables, reloc)
                if is_selected[symbol] and not (is_second_half[tables.relocs.kind[reloc]] and reference_counts[symbol]):
                    reference_counts[symbol] += 1
                    if reference_counts[symbol] <= max_count:
                        locations[symbol].append((atom, tables.relocs.offset[reloc]))
    return locations, reference_counts
