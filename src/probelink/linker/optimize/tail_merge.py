"""--tail-merge-strings: folds each C string that is a suffix of another into that string."""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.interner import InternKeys
from probelink.columns.sorting import SortBuffer
from probelink.columns.strings import are_bytes_equal
from probelink.columns.types import U8s, i64
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.alignment import merge_alignment
from probelink.linker.model.ids import (
    AtomId,
    AtomIds,
    SectionKindId,
)
from probelink.linker.model.name_sort import StringSorter
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.model.tables import FOLDED, SPLIT_CSTRINGS, Tables
from probelink.linker.optimize.literals import is_mergeable


@timed_pass
def merge_string_tails(ctx: LinkContext) -> None:
    """Merge the suffixes within each output section. Equal strings must have been merged already."""
    section_kinds = ctx.tables.section_kinds
    kinds_by_output_section: dict[int, list[SectionKindId]] = {}
    for kind in range(1, section_kinds.count):
        if section_kinds.is_literal[kind] and section_kinds.split_mode[kind] == SPLIT_CSTRINGS:
            kinds_by_output_section.setdefault(section_kinds.output_section[kind], []).append(kind)
    for kinds in kinds_by_output_section.values():
        atoms = select_plain_strings(ctx.tables, select_live_atoms(ctx.tables, kinds))
        fold_suffixes(ctx.tables, sort_by_reversed_contents(ctx.tables, atoms))


def select_plain_strings(tables: Tables, atoms: AtomIds) -> AtomIds:
    """Move the atoms that have contents and are mergeable to the start of `atoms`, and return that prefix."""
    string_count: i64 = 0
    with cython.nogil:
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            if tables.atoms.size[atom] and is_mergeable(tables, atom):
                atoms[string_count] = atom
                string_count += 1
    return memoryview(atoms)[:string_count]


def sort_by_reversed_contents(tables: Tables, atoms: AtomIds) -> AtomIds:
    total_size: i64 = 0
    for index in range(len(atoms)):
        total_size += tables.atoms.size[atoms[index]]
    reversed_text: U8s = allocate_u8s(total_size)
    strings: InternKeys = InternKeys(len(atoms))  # row `index + 1` is the reverse of `atoms[index]`
    buffer: SortBuffer = SortBuffer(len(atoms))
    start: i64 = 0
    with cython.nogil:
        for index in range(len(atoms)):
            length: i64 = tables.atoms.size[atoms[index]] - 1  # without the NUL
            for offset in range(length):
                reversed_text[start + offset] = tables.data[
                    tables.atoms.data_offset[atoms[index]] + length - 1 - offset
                ]
            strings.start[index + 1], strings.length[index + 1], buffer.items[index] = start, length, index + 1
            start += length + 1
    StringSorter(reversed_text, strings, buffer).sort_strings()
    for index in range(len(atoms)):
        buffer.items[index] = atoms[buffer.items[index] - 1]
    return buffer.items


def fold_suffixes(tables: Tables, sorted_atoms: AtomIds) -> None:
    """Fold each string in `sorted_atoms` into a later string of which it is a suffix, if it remains aligned."""
    container: AtomId = 0
    with cython.nogil:
        for index in range(len(sorted_atoms) - 1, -1, -1):
            atom: AtomId = sorted_atoms[index]
            size: i64 = tables.atoms.size[atom]
            offset: i64 = tables.atoms.size[container] - size
            if offset < 0 or not are_bytes_equal(
                tables.data, tables.atoms.data_offset[container] + offset, tables.atoms.data_offset[atom], size
            ):
                container = atom
            elif not offset & (1 << tables.atoms.p2align[atom]) - 1:
                tables.atoms.state[atom], tables.atoms.replacement[atom] = FOLDED, container
                tables.atoms.replacement_offset[atom] = offset
                merge_alignment(tables, container, atom)
