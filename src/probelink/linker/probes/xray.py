"""Keeps the XRay tables consistent with the output: `xray_instr_map` lists sleds, and `xray_fn_idx` groups them.

Each entry starts with a relocated address. A map entry refers to a sled, and an index entry refers to the first map
entry of a function. Recent compilers emit one atom for each function's entries. Older compilers emit a single atom.
"""

lazy from collections.abc import Callable

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s, pack_i32s
from probelink.columns.types import I32s, U8s, i64
from probelink.columns.unaligned import copy_bytes
from probelink.errors import FormatError, ProbelinkError
from probelink.linker.arch.relocations import (
    CONSTANT32,
    DIFFERENCE32,
    DIFFERENCE64,
    PC_RELATIVE32,
    PC_RELATIVE64,
    POINTER,
)
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom, get_referent_offset
from probelink.linker.model.ids import AtomId, ObjectId, RelocId, SectionId, SectionIds
from probelink.linker.model.selection import select_sections
from probelink.linker.model.tables import DEAD, LIVE, TO_COALESCED, Tables
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.context import LinkContext

MAP_SECTION, INDEX_SECTION = "xray_instr_map", "xray_fn_idx"
MAP_ENTRY_WORDS, INDEX_ENTRY_WORDS = 4, 2


@timed_pass
def prune_xray_tables(ctx: LinkContext) -> None:
    """Keep only the entries whose sled is in a live atom of the same object. This overrides dead stripping."""
    pruner = XrayTablePruner(ctx)
    try:
        pruner.prune_tables()
    except FormatError as error:
        raise ProbelinkError(f"{ctx.format_location(pruner.current_atom, 0)}: {error}") from None


@timed_pass
def restore_xray_table_order(ctx: LinkContext) -> None:
    """Restore the input order of both tables. Readers derive function IDs from the order of either one."""
    for kind in find_section_kinds(ctx, MAP_SECTION, INDEX_SECTION):
        section = ctx.output_sections[ctx.tables.section_kinds.output_section[kind]]
        section.atoms = pack_i32s(sorted(section.atoms))


@cython.final
@cython.cclass
class XrayTablePruner(Tables):
    """Removes the entries of dead functions. The entries of both tables are numbered consecutively from 1."""

    map_sections: SectionIds
    index_sections: SectionIds
    map_entry_size: i64
    allocate_bytes: Callable[[int], int]
    writable_data: U8s  # a writable view of `data`
    has_relative_index: bool  # some index entry is PC-relative, so the absolute entries are converted to that format
    current_atom: AtomId

    first_entry: I32s  # the number of each atom's first entry, or 0 if the atom has not been visited
    next_entry: i64
    is_live: U8s  # indexed by entry
    new_offset: I32s  # the offset of each entry in its atom after pruning

    def __init__(self, ctx: LinkContext) -> None:
        self.share_tables(ctx.tables)
        self.map_sections = select_sections(ctx.tables, find_section_kinds(ctx, MAP_SECTION))
        self.index_sections = select_sections(ctx.tables, find_section_kinds(ctx, INDEX_SECTION))
        self.map_entry_size = MAP_ENTRY_WORDS * self.word_size
        self.allocate_bytes, self.writable_data = ctx.input_space.allocate_bytes, ctx.input_space.view
        self.has_relative_index = self.find_relative_index() != 0
        sections = list(self.map_sections) + list(self.index_sections)
        entry_capacity: i64 = sum([self.sections.size[section] for section in sections]) // self.word_size + 1
        self.is_live, self.new_offset = allocate_u8s(entry_capacity), allocate_i32s(entry_capacity)
        self.first_entry, self.next_entry = allocate_i32s(self.atoms.count), 1

    @cython.cfunc
    def find_relative_index(self) -> AtomId:
        """Return the first index atom that is in the PC-relative format, or 0."""
        for section in self.index_sections:
            for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                reloc: RelocId = self.atoms.first_reloc[atom]
                if reloc < self.atoms.reloc_end[atom] and self.relocs.kind[reloc] != POINTER:
                    return atom
        return 0

    def prune_tables(self) -> None:
        """Prune the map, and then the index, whose entries depend on the new offsets of the map entries."""
        for section in self.map_sections:
            self.prune_section(section, self.map_entry_size, True)
        for section in self.index_sections:
            self.prune_section(section, INDEX_ENTRY_WORDS * self.word_size, False)

    @cython.cfunc
    def prune_section(self, section: SectionId, entry_size: i64, is_map: bool) -> None:
        for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
            self.current_atom = atom
            size: i64 = self.atoms.size[atom]
            if size % entry_size:
                raise FormatError(f"XRay table size {size} is not a multiple of the entry size {entry_size}")
            if not self.atoms.data_offset[atom]:
                raise FormatError("the XRay table is in a zero-fill section")
            new_size: i64 = self.mark_live_entries(atom, entry_size, is_map)
            self.atoms.state[atom] = LIVE if new_size else DEAD
            if 0 < new_size < size:
                self.compact_atom(atom, entry_size, new_size)

    @cython.cfunc
    def mark_live_entries(self, atom: AtomId, entry_size: i64, is_map: bool) -> i64:
        """Set `is_live` and `new_offset` for the entries of `atom`, and return the total size of the live entries."""
        self.first_entry[atom] = self.next_entry
        new_size: i64 = 0
        reloc: RelocId = self.atoms.first_reloc[atom]
        for offset in range(0, self.atoms.size[atom], entry_size):
            while reloc < self.atoms.reloc_end[atom] and self.relocs.offset[reloc] < offset:
                reloc += 1
            if reloc == self.atoms.reloc_end[atom] or self.relocs.offset[reloc] != offset:
                raise FormatError(f"the XRay table entry at offset {offset:#x} does not start with a relocation")
            is_live: bool = self.update_map_entry(reloc) if is_map else self.update_index_entry(reloc)
            self.is_live[self.next_entry], self.new_offset[self.next_entry] = is_live, new_size
            self.next_entry += 1
            if is_live:
                new_size += entry_size
        return new_size

    @cython.cfunc
    def update_map_entry(self, reloc: RelocId) -> bool:
        """Resolve the pointers of the map entry that starts with `reloc`, and return whether its sled is live."""
        code_atom: AtomId = get_referent_atom(self, self.relocs.referent[reloc])
        # The symbol of a coalesced function resolves to the prevailing definition, and that of a folded function may
        # resolve to a thunk. Neither contains this entry's sled.
        is_original_code: bool = (
            self.get_atom_object(code_atom) == self.get_atom_object(self.current_atom)
            and self.relocs.indirection[reloc] != TO_COALESCED
        )
        # Dyld must not bind these pointers to a definition in another image.
        if self.relocs.kind[reloc] == POINTER and code_atom:
            self.convert_to_atom_referent(reloc, 0)
            if self.has_second_pointer(reloc):
                self.convert_to_atom_referent(reloc + 1, 0)
        return is_original_code and self.atoms.state[code_atom] == LIVE

    @cython.cfunc
    def update_index_entry(self, reloc: RelocId) -> bool:
        """Redirect the index entry that starts with `reloc` to the pruned map, and return whether it is live.

        The map entries of one function are all live or all dead, so only the first is tested.
        """
        map_atom: AtomId = get_referent_atom(self, self.relocs.referent[reloc])
        map_offset: i64 = self.get_offset_in_referent_atom(reloc)
        if self.relocs.kind[reloc] in (DIFFERENCE32, DIFFERENCE64):
            # The addend also compensates for the distance from the subtrahend to the field.
            map_offset += self.relocs.offset[reloc] - self.get_offset_in_referent_atom(reloc + 1)
        entry: i64 = self.first_entry[map_atom] + map_offset // self.map_entry_size
        is_entry_start: bool = map_offset >= 0 and map_offset % self.map_entry_size == 0
        if not self.first_entry[map_atom] or not is_entry_start or entry >= self.next_entry:
            raise FormatError(
                f"the {INDEX_SECTION} entry at offset {self.relocs.offset[reloc]:#x} "
                f"does not refer to an {MAP_SECTION} entry"
            )
        if self.relocs.kind[reloc] == POINTER:
            self.update_absolute_index_entry(reloc, map_atom, map_offset, self.new_offset[entry])
        else:
            self.convert_to_atom_referent(reloc, self.new_offset[entry] - map_offset)
        return self.is_live[entry] != 0

    @cython.cfunc
    def update_absolute_index_entry(self, reloc: RelocId, map_atom: AtomId, old_offset: i64, new_offset: i64) -> None:
        """Redirect an index entry in the older format, a start and an end pointer, to `new_offset` in `map_atom`."""
        if not self.has_second_pointer(reloc):
            raise FormatError(
                f"the {INDEX_SECTION} entry at offset {self.relocs.offset[reloc]:#x} "
                "has no relocation for its end pointer"
            )
        end_atom: AtomId = get_referent_atom(self, self.relocs.referent[reloc + 1])
        end_address: i64 = self.atoms.input_address[end_atom] + self.get_offset_in_referent_atom(reloc + 1)
        range_size: i64 = end_address - self.atoms.input_address[map_atom] - old_offset
        self.relocs.referent[reloc], self.relocs.addend[reloc] = -map_atom, new_offset
        self.relocs.referent[reloc + 1], self.relocs.addend[reloc + 1] = -map_atom, new_offset + range_size
        if self.has_relative_index:  # the newer format: a PC-relative start and an entry count
            self.relocs.kind[reloc] = PC_RELATIVE64 if self.word_size == 8 else PC_RELATIVE32
            self.relocs.kind[reloc + 1] = CONSTANT32
            self.relocs.addend[reloc + 1] = range_size // self.map_entry_size

    @cython.cfunc
    def compact_atom(self, atom: AtomId, entry_size: i64, new_size: i64) -> None:
        """Replace the contents and the relocations of `atom` with those of its live entries."""
        new_start: i64 = self.allocate_bytes(new_size)
        for index in range(self.atoms.size[atom] // entry_size):
            entry: i64 = self.first_entry[atom] + index
            if self.is_live[entry]:
                source_offset: i64 = self.atoms.data_offset[atom] + index * entry_size
                copy_bytes(self.writable_data, new_start + self.new_offset[entry], self.data, source_offset, entry_size)
        next_reloc: RelocId = self.atoms.first_reloc[atom]
        for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
            index = self.relocs.offset[reloc] // entry_size
            entry = self.first_entry[atom] + index
            if self.is_live[entry]:
                self.move_reloc(reloc, next_reloc, index * entry_size - self.new_offset[entry])
                next_reloc += 1
        self.atoms.data_offset[atom], self.atoms.size[atom], self.atoms.reloc_end[atom] = (
            new_start,
            new_size,
            next_reloc,
        )

    @cython.cfunc
    def move_reloc(self, source: RelocId, destination: RelocId, distance: i64) -> None:
        """Copy the relocation `source` to the row `destination`, and reduce its offset by `distance`.

        A difference is relative to its own field, so its addend increases by `distance`.
        """
        kind: i64 = self.relocs.kind[source]
        addend_delta: i64 = distance if kind in (DIFFERENCE32, DIFFERENCE64) else 0
        self.relocs.kind[destination] = kind
        self.relocs.indirection[destination] = self.relocs.indirection[source]
        self.relocs.offset[destination] = self.relocs.offset[source] - distance
        self.relocs.referent[destination] = self.relocs.referent[source]
        self.relocs.addend[destination] = self.relocs.addend[source] + addend_delta

    @cython.cfunc
    def has_second_pointer(self, reloc: RelocId) -> bool:
        """Return whether the word after the field of `reloc` has a POINTER relocation."""
        return (
            reloc + 1 < self.atoms.reloc_end[self.current_atom]
            and self.relocs.kind[reloc + 1] == POINTER
            and self.relocs.offset[reloc + 1] == self.relocs.offset[reloc] + self.word_size
        )

    @cython.cfunc
    def convert_to_atom_referent(self, reloc: RelocId, addend_delta: i64) -> None:
        """Make `reloc` refer to the atom that contains its referent, and add `addend_delta` to its addend."""
        self.relocs.addend[reloc] = self.get_offset_in_referent_atom(reloc) + addend_delta
        self.relocs.referent[reloc] = -get_referent_atom(self, self.relocs.referent[reloc])

    @cython.cfunc
    def get_offset_in_referent_atom(self, reloc: RelocId) -> i64:
        return get_referent_offset(self, self.relocs.referent[reloc]) + self.relocs.addend[reloc]

    @cython.cfunc
    def get_atom_object(self, atom: AtomId) -> ObjectId:
        return self.sections.object[self.atoms.section[atom]]
