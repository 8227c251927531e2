"""Keeps a literal section in one piece if a difference of addresses does not identify the literal that it refers to.

For `.long L_string - L_base`, an x86-64 assembler emits no symbol for either label. The relocation has the section of
`L_string` and the symbol that precedes `L_base`, and the field holds the address of `L_string` minus the distance from
that symbol to `L_base`. That distance is 0 in a compiler's lookup table, and is the offset of the field in a table of
self-relative pointers. Either value is relocated correctly as long as the literals keep their distances.
"""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.sorting import find_floor_index
from probelink.columns.types import U8s, i64
from probelink.formats.macho.constants import (
    MH_OBJECT,
    S_4BYTE_LITERALS,
    S_8BYTE_LITERALS,
    S_16BYTE_LITERALS,
    S_CSTRING_LITERALS,
    S_REGULAR,
)
from probelink.linker.arch.relocations import DIFFERENCE32, DIFFERENCE64
from probelink.linker.model.accessors import get_section_type
from probelink.linker.model.ids import AtomId, ObjectId, Referent, RelocId, SectionId, SectionIds, SymbolId
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import ALT_ENTRY, DEAD, Tables
from probelink.linker.sections import add_section_kind
lazy from probelink.linker.context import LinkContext


def join_ambiguous_literals(ctx: LinkContext, source_sections: SectionIds) -> None:
    """Join the atoms of each literal section to which one of `source_sections` has an ambiguous difference."""
    tables, joiner = ctx.tables, LiteralJoiner(ctx.tables)
    for section in source_sections:
        joiner.scan_section(section)
    joined_sections = find_nonzero_rows(joiner.is_ambiguous, tables.sections.count)
    for obj in dict.fromkeys([tables.sections.object[section] for section in joined_sections]):
        joiner.redirect_references(obj)
    for section in joined_sections:
        joiner.join_atoms(section)
    if len(joined_sections) and ctx.options.filetype == MH_OBJECT:  # the next link would split a literal section again
        kind = add_section_kind(ctx, "__TEXT", "__const", S_REGULAR)
        for section in joined_sections:
            tables.sections.kind[section] = kind
            tables.atoms.output_section[tables.sections.first_atom[section]] = tables.section_kinds.output_section[kind]


@cython.final
@cython.cclass
class LiteralJoiner(Tables):
    is_ambiguous: U8s  # indexed by section

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.is_ambiguous = allocate_u8s(self.sections.count)

    def scan_section(self, section: SectionId) -> None:
        """Set `is_ambiguous` for the sections that the tables in `section` refer to."""
        for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
            reloc: RelocId = self.atoms.first_reloc[atom]
            while reloc < self.atoms.reloc_end[atom]:
                reloc = self.scan_table(atom, reloc) if self.is_literal_difference(reloc) else reloc + 1

    @cython.cfunc
    def is_literal_difference(self, reloc: RelocId) -> bool:
        if self.relocs.kind[reloc] not in (DIFFERENCE32, DIFFERENCE64) or self.relocs.referent[reloc] >= 0:
            return False
        section_type: i64 = get_section_type(self, -self.relocs.referent[reloc])
        return section_type in (S_CSTRING_LITERALS, S_4BYTE_LITERALS, S_8BYTE_LITERALS, S_16BYTE_LITERALS)

    @cython.cfunc
    def scan_table(self, atom: AtomId, first_reloc: RelocId) -> RelocId:
        """Scan the differences of `atom` from `first_reloc` that have the same subtrahend, and return their end."""
        reloc_end: RelocId = first_reloc
        while reloc_end < self.atoms.reloc_end[atom] and (
            not self.is_literal_difference(reloc_end)
            or self.relocs.referent[reloc_end + 1] == self.relocs.referent[first_reloc + 1]
        ):
            reloc_end += 1
        if not self.is_lookup_table(atom, first_reloc, reloc_end):
            for reloc in range(first_reloc, reloc_end):
                if self.is_literal_difference(reloc):
                    self.is_ambiguous[self.atoms.section[-self.relocs.referent[reloc]]] = True
        return reloc_end

    @cython.cfunc
    def is_lookup_table(self, atom: AtomId, first_reloc: RelocId, reloc_end: RelocId) -> bool:
        """Return whether the differences can only be relative to their subtrahend, which is how they were decoded."""
        subtrahend: Referent = self.relocs.referent[first_reloc + 1]
        if subtrahend < 0:
            return False
        is_in_table: bool = self.symbols.atom[subtrahend] == atom
        if is_in_table and self.symbols.offset[subtrahend] != self.relocs.offset[first_reloc]:
            return False
        may_be_self_relative: bool = is_in_table
        distance: i64 = 0
        for reloc in range(first_reloc, reloc_end):
            if self.is_literal_difference(reloc):
                if not self.is_literal_start(reloc, 0):
                    return False
                distance = self.relocs.offset[reloc] - self.relocs.offset[first_reloc]
                may_be_self_relative = may_be_self_relative and self.is_literal_start(reloc, distance)
        return not may_be_self_relative or distance == 0

    @cython.cfunc
    def is_literal_start(self, reloc: RelocId, distance: i64) -> bool:
        """Return whether a literal starts `distance` bytes after the input address that `reloc` refers to."""
        literal: AtomId = -self.relocs.referent[reloc]
        address: i64 = self.atoms.input_address[literal] + self.relocs.addend[reloc] + distance
        section: SectionId = self.atoms.section[literal]
        first_atom: AtomId = self.sections.first_atom[section]
        literal = find_floor_index(self.atoms.input_address, first_atom, self.sections.atom_end[section], address)
        return literal >= first_atom and self.atoms.input_address[literal] == address

    def redirect_references(self, obj: ObjectId) -> None:
        """Make each relocation of `obj` that refers to an atom of an ambiguous section refer to its first atom."""
        first_section: SectionId = self.objects.first_section[obj]
        for section in range(first_section, first_section + self.objects.section_count[obj]):
            for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                    literal: AtomId = max(-self.relocs.referent[reloc], 0)
                    if self.is_ambiguous[self.atoms.section[literal]]:
                        self.relocs.addend[reloc] += self.get_section_offset(literal)
                        self.relocs.referent[reloc] = -self.sections.first_atom[self.atoms.section[literal]]

    @cython.cfunc
    def get_section_offset(self, atom: AtomId) -> i64:
        return self.atoms.input_address[atom] - self.sections.input_address[self.atoms.section[atom]]

    def join_atoms(self, section: SectionId) -> None:
        """Extend the first atom of `section` over the whole section, and turn the other atoms into unused rows."""
        first_atom: AtomId = self.sections.first_atom[section]
        atom_end: AtomId = self.sections.atom_end[section]
        self.move_symbols(first_atom, atom_end)
        self.atoms.size[first_atom], self.sections.atom_end[section] = self.sections.size[section], first_atom + 1
        for atom in range(first_atom + 1, atom_end):
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                self.relocs.offset[reloc] += self.get_section_offset(atom)
            self.atoms.reloc_end[first_atom] = self.atoms.reloc_end[atom]
            self.atoms.section[atom], self.atoms.state[atom], self.atoms.size[atom] = 0, DEAD, 0
            self.atoms.first_reloc[atom] = self.atoms.reloc_end[atom] = 0

    @cython.cfunc
    def move_symbols(self, first_atom: AtomId, atom_end: AtomId) -> None:
        """Append the symbols of the atoms up to `atom_end` to the list of `first_atom`."""
        last_symbol: SymbolId = 0
        for atom in range(first_atom, atom_end):
            symbol: SymbolId = self.atoms.first_symbol[atom]
            self.atoms.first_symbol[atom] = 0
            if last_symbol:
                self.symbols.next_in_atom[last_symbol] = symbol
            else:
                self.atoms.first_symbol[first_atom] = symbol
            while symbol:
                self.symbols.atom[symbol] = first_atom
                self.symbols.offset[symbol] += self.get_section_offset(atom)
                self.symbols.flags[symbol] |= ALT_ENTRY if self.symbols.offset[symbol] else 0
                last_symbol, symbol = symbol, self.symbols.next_in_atom[symbol]
