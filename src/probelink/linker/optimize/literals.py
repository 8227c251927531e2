"""Merges equal literals: C strings, and constants of 4, 8 and 16 bytes."""

import cython

from probelink.columns.interner import Interner, InternKeys, set_key
from probelink.columns.types import i64
from probelink.linker.context import timed_pass
from probelink.linker.model.alignment import merge_alignment
from probelink.linker.model.ids import AtomId, AtomIds, SymbolId
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.model.tables import FOLDED, NOT_IN_SYMTAB, Tables
lazy from probelink.linker.context import LinkContext

LITERALS_PER_TASK = 8192


@timed_pass
def merge_literals(ctx: LinkContext) -> None:
    """Fold each literal into the first equal one in its output section, which gets the larger alignment."""
    tables = ctx.tables
    literal_kinds = [kind for kind in range(tables.section_kinds.count) if tables.section_kinds.is_literal[kind]]
    merger = LiteralMerger(tables, select_live_atoms(tables, literal_kinds))
    ctx.threads.run_ranges(merger.hash_literals, 1, merger.keys.count, LITERALS_PER_TASK)
    Interner(tables.data, merger.keys).intern(1, merger.keys.count, ctx.threads)
    merger.fold_duplicates()


@cython.cfunc
@cython.inline
@cython.nogil
def is_mergeable(tables: Tables, literal: AtomId) -> bool:
    """Return whether `literal` has no relocations and only labels. As in ld64, a name gives it a unique address."""
    symbol: SymbolId = tables.atoms.first_symbol[literal]
    while symbol and tables.symbols.flags[symbol] & NOT_IN_SYMTAB:
        symbol = tables.symbols.next_in_atom[symbol]
    return not symbol and tables.atoms.first_reloc[literal] == tables.atoms.reloc_end[literal]


@cython.final
@cython.cclass
class LiteralMerger(Tables):
    literals: AtomIds
    keys: InternKeys  # row N is the key of `literals[N - 1]`

    def __init__(self, tables: Tables, literals: AtomIds) -> None:
        self.share_tables(tables)
        self.literals, self.keys = literals, InternKeys(len(literals))
        self.keys.extend(len(literals))

    def hash_literals(self, first_row: i64, end_row: i64) -> None:
        """Set the keys from `first_row` to `end_row`. A literal that is not mergeable gets no key."""
        with cython.nogil:
            for row in range(first_row, end_row):
                atom: AtomId = self.literals[row - 1]
                if is_mergeable(self, atom):
                    data_offset, size = self.atoms.data_offset[atom], self.atoms.size[atom]
                    set_key(self.keys, row, self.data, data_offset, size, self.atoms.output_section[atom])

    def fold_duplicates(self) -> None:
        with cython.nogil:
            for row in range(1, self.keys.count):
                if 0 < self.keys.canonical_row[row] < row:
                    atom: AtomId = self.literals[row - 1]
                    replacement: AtomId = self.literals[self.keys.canonical_row[row] - 1]
                    self.atoms.state[atom], self.atoms.replacement[atom] = FOLDED, replacement
                    merge_alignment(self, replacement, atom)
