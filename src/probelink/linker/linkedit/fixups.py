"""Collects the pointers that dyld must rebase or bind, in address order."""

import cython

from probelink.columns.table import Table
from probelink.columns.types import I32s, I64s, U8s, i64
from probelink.formats.macho.constants import (
    BIND_SPECIAL_DYLIB_FLAT_LOOKUP,
    BIND_SPECIAL_DYLIB_WEAK_LOOKUP,
    S_ATTR_EXT_RELOC,
    S_ATTR_LOC_RELOC,
    VM_PROT_WRITE,
)
from probelink.linker.arch.relocations import POINTER
from probelink.linker.model.accessors import get_direct_referent, get_referent_address, get_referent_atom, get_signing
from probelink.linker.model.ids import AtomId, AtomIds, Referent, RelocId, SymbolId, SymbolIds
from probelink.linker.model.tables import NEEDS_BINDING, WEAK_DEFINITION, Tables
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.model.segments import OutputSection


@cython.final
@cython.cclass
class Fixups(Table):
    """Each pointer's target is the address of `symbol` plus `addend`.

    A rebase has the null symbol, whose address is 0, so its addend is the target address before the slide.
    """

    segment_index: U8s  # an index into `Layout.segments`
    offset: I64s  # the offset of the pointer in its segment
    symbol: SymbolIds
    addend: I64s
    signing: I32s  # as in `Relocs`
    binds_to_weak: bool  # whether any fixup binds to a weak definition
    is_flat_namespace: bool

    def list_sparse_columns(self) -> tuple[str, ...]:
        return ("signing",)


def collect_fixups(ctx: LinkContext, layout: Layout) -> Fixups:
    tables = ctx.tables
    allows_text_relocations = ctx.options.read_only_relocs != "error"
    segments = [
        (segment_index, segment)
        for segment_index, segment in enumerate(layout.segments)
        if segment.initial_protection & VM_PROT_WRITE or allows_text_relocations
    ]
    reloc_counts = [count_relocs(tables, section.atoms) for _, segment in segments for section in segment.sections]
    fixups = Fixups(sum(reloc_counts))
    fixups.binds_to_weak, fixups.is_flat_namespace = False, ctx.options.flat_namespace
    for segment_index, segment in segments:
        for section in segment.sections:
            first_fixup = fixups.count
            add_fixups(tables, fixups, section.atoms, segment_index, segment.address, layout.image.is_pie)
            if fixups.count > first_fixup and not segment.initial_protection & VM_PROT_WRITE:
                mark_text_relocations(ctx, section, memoryview(fixups.symbol)[first_fixup : fixups.count])
    return fixups


def mark_text_relocations(ctx: LinkContext, section: OutputSection, fixup_symbols: memoryview) -> None:
    """Set the attributes of the read-only `section` that make dyld map it as writable while it applies fixups."""
    if any(fixup_symbols):
        section.flags |= S_ATTR_EXT_RELOC
    if not all(fixup_symbols):
        section.flags |= S_ATTR_LOC_RELOC
    if ctx.options.read_only_relocs == "warning":
        ctx.warn(
            f"the read-only section {section.segment_name},{section.name} has {len(fixup_symbols)} text relocations"
        )


def count_relocs(tables: Tables, atoms: AtomIds) -> int:
    reloc_count: i64 = 0
    with cython.nogil:
        for index in range(len(atoms)):
            reloc_count += tables.atoms.reloc_end[atoms[index]] - tables.atoms.first_reloc[atoms[index]]
    return reloc_count


def add_fixups(
    tables: Tables, fixups: Fixups, atoms: AtomIds, segment_index: i64, segment_address: i64, is_pie: bool
) -> None:
    with cython.nogil:
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                if tables.relocs.kind[reloc] == POINTER and set_fixup_target(tables, fixups, reloc, is_pie):
                    pointer_address: i64 = tables.atoms.address[atom] + tables.relocs.offset[reloc]
                    fixups.segment_index[fixups.count] = segment_index
                    fixups.offset[fixups.count] = pointer_address - segment_address
                    if get_signing(tables, reloc):
                        fixups.signing[fixups.count] = tables.relocs.signing[reloc]
                    fixups.count += 1


@cython.cfunc
@cython.inline
@cython.nogil
def set_fixup_target(tables: Tables, fixups: Fixups, reloc: RelocId, is_pie: bool) -> bool:
    """Store the symbol and the addend for `reloc` in the next row of `fixups`. Return whether it needs a fixup."""
    referent: Referent = get_direct_referent(tables, reloc)
    flags: i64 = tables.symbols.flags[max(referent, 0)]
    if flags & NEEDS_BINDING:
        fixups.symbol[fixups.count], fixups.addend[fixups.count] = referent, tables.relocs.addend[reloc]
        fixups.binds_to_weak = fixups.binds_to_weak or flags & WEAK_DEFINITION != 0
        return True
    fixups.addend[fixups.count] = get_referent_address(tables, referent) + tables.relocs.addend[reloc]
    return is_pie and get_referent_atom(tables, referent) != 0


@cython.cfunc
@cython.inline
@cython.nogil
def get_library_ordinal(tables: Tables, fixups: Fixups, symbol: SymbolId) -> i64:
    """Return the ordinal with which dyld looks up `symbol`. It is BIND_SPECIAL_DYLIB_SELF for a definition."""
    return BIND_SPECIAL_DYLIB_FLAT_LOOKUP if fixups.is_flat_namespace else tables.symbols.dylib_ordinal[symbol]


@cython.cfunc
@cython.inline
@cython.nogil
def get_chain_ordinal(tables: Tables, fixups: Fixups, symbol: SymbolId) -> i64:
    """Return the ordinal of `symbol` for a bind in a chain, where a special ordinal replaces the weak bind table."""
    if tables.symbols.flags[symbol] & WEAK_DEFINITION:
        return BIND_SPECIAL_DYLIB_WEAK_LOOKUP
    return get_library_ordinal(tables, fixups, symbol)
