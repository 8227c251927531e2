"""Removes the binds of the pointers through which Swift objects make the linker load the overlays of frameworks."""

import cython

from probelink.columns.strings import starts_with
from probelink.columns.types import Bytes, i64
from probelink.linker.arch.relocations import NO_FIXUP, POINTER
from probelink.linker.context import timed_pass
from probelink.linker.model.ids import AtomId, AtomIds, RelocId, SymbolId
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.model.tables import IMPORTED, NOT_IN_SYMTAB, Tables
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.context import LinkContext

FORCE_LOAD_PREFIX = b"__swift_FORCE_LOAD_$_swift"


@timed_pass
def remove_force_load_binds(ctx: LinkContext) -> None:
    """Leave each pointer to an overlay's marker symbol null, as ld64 does. The reference still loads the dylib.

    The compiler names such a pointer after the marker, and nothing reads it. After `ld -r -x`, it has no name.
    """
    tables: Tables = ctx.tables
    atoms: AtomIds = select_live_atoms(tables, find_section_kinds(ctx, "__const"))
    prefix: Bytes = memoryview(FORCE_LOAD_PREFIX)
    with cython.nogil:
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            reloc: RelocId = tables.atoms.first_reloc[atom]
            if is_pointer_to_marker(tables, atom, reloc, prefix):
                symbol: SymbolId = tables.atoms.first_symbol[atom]
                if not symbol or tables.symbols.flags[symbol] & NOT_IN_SYMTAB or has_prefix(tables, symbol, prefix):
                    tables.relocs.kind[reloc] = NO_FIXUP


@cython.cfunc
@cython.inline
@cython.nogil
def is_pointer_to_marker(tables: Tables, atom: AtomId, reloc: RelocId, prefix: Bytes) -> bool:
    """Return whether `reloc` is the only content of `atom`, and points to a dylib's symbol that has `prefix`."""
    if tables.atoms.reloc_end[atom] != reloc + 1 or tables.atoms.size[atom] != tables.word_size:
        return False
    symbol: i64 = max(tables.relocs.referent[reloc], 0)
    return (
        tables.relocs.kind[reloc] == POINTER
        and tables.symbols.kind[symbol] == IMPORTED
        and tables.input_symbols.dylib_index[tables.symbols.input_symbol[symbol]] != 0
        and has_prefix(tables, symbol, prefix)
    )


@cython.cfunc
@cython.inline
@cython.nogil
def has_prefix(tables: Tables, symbol: SymbolId, prefix: Bytes) -> bool:
    return starts_with(tables.data, tables.input_symbols.start[tables.symbols.input_symbol[symbol]], prefix)
