"""Selects the rows that meet a condition, so that plain Python iterates over only those rows."""

lazy from collections.abc import Iterable

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.strings import starts_with
from probelink.columns.types import Bytes, I32s, U8s, i64
from probelink.linker.model.ids import (
    AtomId,
    AtomIds,
    InputSymbolIds,
    RelocId,
    SectionIds,
    SectionKindId,
    SymbolId,
    SymbolIds,
)
from probelink.linker.model.tables import LIVE, UNDEFINED, Tables


def create_mask(rows: Iterable[int], row_count: int) -> U8s:
    """Return a column of `row_count` bytes that is 1 at each of `rows` and 0 elsewhere."""
    mask = allocate_u8s(row_count)
    for row in rows:
        mask[row] = True
    return mask


def find_nonzero_rows(column: U8s, row_count: i64) -> I32s:
    rows: I32s = allocate_i32s(row_count)
    match_count: i64 = 0
    with cython.nogil:
        for row in range(row_count):
            if column[row]:
                rows[match_count] = row
                match_count += 1
    return memoryview(rows)[:match_count]


def select_symbols(tables: Tables, kind: i64, flags: i64 = 0) -> SymbolIds:
    """Return the symbols of `kind`. If `flags` is not 0, return only those that have at least one of the flags."""
    mask: U8s = allocate_u8s(tables.symbols.count)
    with cython.nogil:
        for symbol in range(1, tables.symbols.count):
            mask[symbol] = tables.symbols.kind[symbol] == kind and (
                not flags or tables.symbols.flags[symbol] & flags != 0
            )
    return find_nonzero_rows(mask, tables.symbols.count)


def filter_undefined_by_prefix(tables: Tables, symbols: SymbolIds, prefix: Bytes) -> list[SymbolId]:
    """Return those of `symbols` that are still undefined and whose names start with `prefix`."""
    matches = []
    for index in range(len(symbols)):
        symbol: SymbolId = symbols[index]
        if tables.symbols.kind[symbol] == UNDEFINED and starts_with(
            tables.data, tables.input_symbols.start[tables.symbols.input_symbol[symbol]], prefix
        ):
            matches.append(symbol)
    return matches


def select_input_symbols(tables: Tables, flags: i64) -> InputSymbolIds:
    """Return the input symbols that have at least one of `flags`."""
    mask: U8s = allocate_u8s(tables.input_symbols.count)
    for input_symbol in range(tables.input_symbols.count):
        mask[input_symbol] = tables.input_symbols.flags[input_symbol] & flags != 0
    return find_nonzero_rows(mask, tables.input_symbols.count)


def select_sections(tables: Tables, kinds: Iterable[SectionKindId]) -> SectionIds:
    kind_mask: U8s = create_mask(kinds, tables.section_kinds.count)
    section_mask: U8s = allocate_u8s(tables.sections.count)
    for section in range(1, tables.sections.count):
        section_mask[section] = kind_mask[tables.sections.kind[section]]
    return find_nonzero_rows(section_mask, tables.sections.count)


def select_live_atoms(tables: Tables, kinds: Iterable[SectionKindId]) -> AtomIds:
    """Return the live atoms in the sections of `kinds`."""
    sections: SectionIds = select_sections(tables, kinds)
    atom_count: i64 = 0
    for index in range(len(sections)):
        atom_count += tables.sections.atom_end[sections[index]] - tables.sections.first_atom[sections[index]]
    atoms: AtomIds = allocate_i32s(atom_count)
    live_count: i64 = 0
    with cython.nogil:
        for index in range(len(sections)):
            for atom in range(tables.sections.first_atom[sections[index]], tables.sections.atom_end[sections[index]]):
                if tables.atoms.state[atom] == LIVE:
                    atoms[live_count] = atom
                    live_count += 1
    return memoryview(atoms)[:live_count]


def find_references(tables: Tables, symbols: Iterable[SymbolId]) -> list[tuple[AtomId, RelocId]]:
    """Return each relocation, with its atom, by which a live atom refers to one of `symbols`."""
    symbol_mask: U8s = create_mask(symbols, tables.symbols.count)
    references = []
    for atom in range(1, tables.atoms.count):
        if tables.atoms.state[atom] == LIVE:
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                if tables.relocs.referent[reloc] > 0 and symbol_mask[tables.relocs.referent[reloc]]:
                    references.append((atom, reloc))
    return references
