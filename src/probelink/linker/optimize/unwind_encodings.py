"""Selects a compact unwind encoding or an FDE for each live function, and removes the unused FDEs."""

import cython

from probelink.columns.arrays import allocate_i32s
from probelink.columns.types import i64
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import UNWIND_HAS_LSDA, UNWIND_PERSONALITY_MASK, UNWIND_PERSONALITY_SHIFT
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import request_function_slot
from probelink.linker.model.ids import AtomId, SymbolId, SymbolIds, UnwindId, UnwindIds
from probelink.linker.model.tables import LIVE, NEEDS_BINDING, Tables
from probelink.linker.optimize.eh_frame import mark_eh_frame_dead, mark_fde_live, needs_fde
lazy from probelink.linker.context import LinkContext

MAX_PERSONALITIES = 3  # the personality index of an encoding has two bits, and 0 means no personality


@timed_pass
def select_unwind_encodings(ctx: LinkContext) -> list[SymbolId]:
    """Finalize the encoding of each live unwind entry, and return the personality routines in index order.

    An encoding in DWARF mode still lacks the offset of its FDE, which is known only after layout.
    """
    options = ctx.options
    selector = EncodingSelector(
        ctx.tables, ctx.target.unwind_dwarf_mode, options.compact_unwind, bool(options.keep_dwarf_unwind)
    )
    selector.select_encodings()
    if selector.unencodable_atom:
        report_unencodable_atom(ctx, selector.unencodable_atom)
    return [symbol for symbol in selector.personalities if symbol]


def report_unencodable_atom(ctx: LinkContext, atom: AtomId) -> None:
    location = ctx.format_location(atom, 0)
    if ctx.options.compact_unwind:
        raise ProbelinkError(
            f"{location}: compact unwind is limited to {MAX_PERSONALITIES} personality routines, and this function "
            "needs an additional one but has no DWARF unwind information; "
            "compile it with -femit-dwarf-unwind=always -fno-emit-compact-unwind-non-canonical"
        )
    ctx.warn(
        f"{location}: this function has only compact unwind information, "
        "so it cannot handle exceptions with -no_compact_unwind"
    )


@cython.final
@cython.cclass
class EncodingSelector(Tables):
    dwarf_mode: i64
    uses_compact_unwind: bool
    keeps_all_fdes: bool
    personalities: SymbolIds
    unencodable_atom: AtomId  # an atom with a personality that neither a compact encoding nor an FDE can express
    deferred_entries: UnwindIds  # the entries that have a personality, and an FDE as a fallback
    deferred_count: i64

    def __init__(self, tables: Tables, dwarf_mode: i64, uses_compact_unwind: bool, keeps_all_fdes: bool) -> None:
        self.share_tables(tables)
        self.dwarf_mode, self.uses_compact_unwind, self.keeps_all_fdes = dwarf_mode, uses_compact_unwind, keeps_all_fdes
        self.personalities = allocate_i32s(MAX_PERSONALITIES)
        self.deferred_entries = allocate_i32s(self.unwind_entries.count)
        self.unencodable_atom = self.deferred_count = 0

    def select_encodings(self) -> None:
        with cython.nogil:
            mark_eh_frame_dead(self)
            for atom in range(1, self.atoms.count):
                entry: UnwindId = self.atoms.first_unwind[atom] if self.atoms.state[atom] == LIVE else 0
                while entry:
                    self.select_encoding(atom, entry)
                    entry = self.unwind_entries.next_in_atom[entry]
            # Entries with an FDE come last, so that entries without one have priority for the personality indexes.
            for index in range(self.deferred_count):
                if not self.encode_personality(self.deferred_entries[index]):
                    self.use_fde(self.deferred_entries[index])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def select_encoding(self, atom: AtomId, entry: UnwindId) -> None:
        if self.keeps_all_fdes:
            mark_fde_live(self, self.unwind_entries.fde[entry])
        if needs_fde(self, entry, self.dwarf_mode, self.uses_compact_unwind):
            self.use_fde(entry)
            if (
                not self.uses_compact_unwind
                and self.unwind_entries.personality[entry]
                and not self.unwind_entries.fde[entry]
            ):
                self.unencodable_atom = atom
        elif not self.unwind_entries.personality[entry]:
            self.unwind_entries.encoding[entry] &= ~UNWIND_PERSONALITY_MASK
        elif self.unwind_entries.fde[entry]:
            self.deferred_entries[self.deferred_count] = entry
            self.deferred_count += 1
        elif not self.encode_personality(entry):
            self.unencodable_atom = atom

    @cython.cfunc
    @cython.nogil
    def use_fde(self, entry: UnwindId) -> None:
        """Make `entry` defer to its FDE, if it has one. The FDE itself refers to the personality and the LSDA."""
        fde: AtomId = self.unwind_entries.fde[entry]
        self.unwind_entries.encoding[entry] = self.dwarf_mode if fde else 0
        self.unwind_entries.lsda[entry] = 0
        mark_fde_live(self, fde)

    @cython.cfunc
    @cython.nogil
    def encode_personality(self, entry: UnwindId) -> bool:
        """Store the index of the personality of `entry` in its encoding. Return False if no index is available."""
        symbol: SymbolId = self.unwind_entries.personality[entry]
        for index in range(MAX_PERSONALITIES):
            if self.personalities[index] in (0, symbol):
                self.personalities[index] = symbol
                request_function_slot(self, symbol)
                self.symbols.is_used[symbol] = self.symbols.flags[symbol] & NEEDS_BINDING != 0
                encoding: i64 = self.unwind_entries.encoding[entry] & ~UNWIND_PERSONALITY_MASK
                encoding |= UNWIND_HAS_LSDA if self.unwind_entries.lsda[entry] else 0
                self.unwind_entries.encoding[entry] = encoding | (index + 1) << UNWIND_PERSONALITY_SHIFT
                return True
        return False
