"""The loops over all symbols or atoms that the ordering algorithms share."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.strings import hash_bytes
from probelink.columns.types import Bytes, U8s, i64, u64
from probelink.linker.model.accessors import is_code, is_in_output, resolve_replacement
from probelink.linker.model.ids import AtomId, AtomIds, InputSymbolId, SymbolId, UnwindId
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import COLD, DEFINED, LIVE, Tables

STEM_HASH_BITS = 22
ASCII_DOT = 0x2E
ASCII_UNDERSCORE = 0x5F
ASCII_LOWERCASE_L = 0x6C


def find_cold_atoms(tables: Tables) -> AtomIds:
    """Return the live code atoms that define a cold symbol, in input order."""
    is_cold: U8s = allocate_u8s(tables.atoms.count)
    with cython.nogil:
        for symbol in range(1, tables.symbols.count):
            if tables.symbols.flags[symbol] & COLD and tables.symbols.kind[symbol] == DEFINED:
                atom: AtomId = tables.symbols.atom[symbol]
                is_cold[atom] = tables.atoms.state[atom] == LIVE and is_code(tables, atom)
    return find_nonzero_rows(is_cold, len(is_cold))


def mark_output_sections(tables: Tables, atoms: AtomIds, is_marked: U8s) -> None:
    """Set `is_marked` for the output section of each of `atoms`."""
    for index in range(len(atoms)):
        is_marked[tables.atoms.output_section[atoms[index]]] = True


def list_live_fdes(tables: Tables, atoms: AtomIds) -> list[AtomId]:
    """Return the live FDEs of the functions in `atoms`, in the same order."""
    fdes = []
    for index in range(len(atoms)):
        unwind_entry: UnwindId = tables.atoms.first_unwind[atoms[index]]
        while unwind_entry:
            if tables.atoms.state[tables.unwind_entries.fde[unwind_entry]] == LIVE:
                fdes.append(tables.unwind_entries.fde[unwind_entry])
            unwind_entry = tables.unwind_entries.next_in_atom[unwind_entry]
    return fdes


def get_canonical_atom(tables: Tables, atom: AtomId) -> AtomId:
    """Return the atom that holds the bytes of `atom`. This exposes `resolve_replacement` to plain Python."""
    return resolve_replacement(tables, atom)


def reorder_section_atoms(
    tables: Tables, section_index: i64, atoms: AtomIds, leading_atoms: AtomIds, trailing_atoms: AtomIds
) -> AtomIds:
    """Return the `atoms` of an output section, with those in `leading_atoms` first and in `trailing_atoms` last."""
    is_moved: U8s = allocate_u8s(tables.atoms.count)
    ordered_atoms: AtomIds = allocate_i32s(len(atoms))
    head_index: i64 = 0
    tail_index: i64 = len(atoms)
    for index in range(len(leading_atoms)):
        if tables.atoms.output_section[leading_atoms[index]] == section_index:
            ordered_atoms[head_index], is_moved[leading_atoms[index]] = leading_atoms[index], True
            head_index += 1
    for index in range(len(trailing_atoms) - 1, -1, -1):
        if tables.atoms.output_section[trailing_atoms[index]] == section_index:
            tail_index -= 1
            ordered_atoms[tail_index], is_moved[trailing_atoms[index]] = trailing_atoms[index], True
    for index in range(len(atoms)):
        if not is_moved[atoms[index]]:
            ordered_atoms[head_index] = atoms[index]
            head_index += 1
    return memoryview(ordered_atoms)


@cython.cfunc
@cython.nogil
def hash_name_stem(data: Bytes, start: i64, end: i64) -> u64:
    """Hash the name `data[start:end]`, excluding leading `_` and `l` characters and everything from the first dot.

    Names with the same root therefore have the same hash.
    """
    while start < end and (data[start] == ASCII_UNDERSCORE or data[start] == ASCII_LOWERCASE_L):
        start += 1
    stem_end: i64 = start
    while stem_end < end and data[stem_end] != ASCII_DOT:
        stem_end += 1
    return hash_bytes(data, start, stem_end - start) >> (64 - STEM_HASH_BITS)


def find_candidate_symbols(tables: Tables, name_roots: list[bytes]) -> list[SymbolId]:
    """Return the symbols defined in the output whose root is in `name_roots`, and some false positives."""
    hash_filter: U8s = allocate_u8s(1 << STEM_HASH_BITS)
    for root in name_roots:
        hash_filter[hash_name_stem(memoryview(root), 0, len(root))] = True
    candidates = []
    for symbol in range(1, tables.symbols.count):
        if tables.symbols.kind[symbol] == DEFINED and is_in_output(tables, symbol):
            input_symbol: InputSymbolId = tables.symbols.input_symbol[symbol]
            name_start: i64 = tables.input_symbols.start[input_symbol]
            name_end: i64 = name_start + tables.input_symbols.length[input_symbol]
            if hash_filter[hash_name_stem(tables.data, name_start, name_end)]:
                candidates.append(symbol)
    return candidates
