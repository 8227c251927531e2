"""Assigns the labels of a relocatable output: local symbols that exist only for the next link.

That link splits sections at symbols, and most relocation types can refer only to a symbol. An atom therefore needs a
symbol at its start in order to remain a separate atom, or if such a relocation refers to it.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.types import U8s, i64
from probelink.linker.arch.encoding.encoder import is_section_relative
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import is_in_output, resolve_replacement
from probelink.linker.model.ids import AtomId, AtomIds, InputSymbolId, Referent, RelocId, SymbolId, SymbolIds
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import (
    ALT_ENTRY,
    DEFINED,
    EXTERNAL,
    FOLDED,
    LIVE,
    NO_DEAD_STRIP,
    NOT_IN_SYMTAB,
    SPLIT_AT_SYMBOLS,
    THUMB,
    Tables,
)
from probelink.linker.optimize.eh_frame import is_eh_frame
from probelink.linker.parse.atoms import starts_atom
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.patterns import match_symbols

ATOMS_PER_TASK = 8192
LABEL_PREFIX = ord("l")  # ld64 splits a section at a symbol that starts with "l", but not at one that starts with "L"
ASCII_ZERO = ord("0")
MAX_LABEL_LENGTH = 11  # the prefix and the decimal digits of a 32-bit index


@timed_pass
def assign_labels(ctx: LinkContext) -> SymbolIds:
    """Return a column, indexed by atom, with the symbol at the start of each atom that needs one.

    Each required symbol that is NOT_IN_SYMTAB loses that flag and gets a generated name.
    """
    options, assigner = ctx.options, LabelAssigner(ctx.tables)
    ctx.threads.run_ranges(assigner.scan_atoms, 1, ctx.tables.atoms.count, ATOMS_PER_TASK)
    assigner.label_atoms()
    if options.keep_listed_locals or options.strip_locals:
        is_match = match_symbols(ctx, options.keep_local_patterns, externals_only=False)
        assigner.strip_local_names(is_match, strips_matches=False)
    if options.strip_local_patterns:
        is_match = match_symbols(ctx, options.strip_local_patterns, externals_only=False)
        assigner.strip_local_names(is_match, strips_matches=True)
    labels = assigner.find_unnamed_labels()
    assigner.generate_names(
        labels, ctx.input_space.view, ctx.input_space.allocate_bytes(MAX_LABEL_LENGTH * len(labels))
    )
    return assigner.atom_label


@cython.cfunc
@cython.inline
@cython.nogil
def is_implicit_eh_frame_pointer(tables: Tables, atom: AtomId, reloc: RelocId) -> bool:
    """Return whether `reloc` points from __eh_frame to an atom. Linkers resolve those by address, without an entry."""
    return tables.relocs.referent[reloc] < 0 and is_eh_frame(tables, tables.atoms.section[atom])


@cython.final
@cython.cclass
class LabelAssigner(Tables):
    is_required: U8s  # indexed by symbol, including the labels that are still to be added
    needs_label: U8s  # indexed by atom
    atom_label: SymbolIds  # indexed by atom

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.is_required = allocate_u8s(self.symbols.count + self.atoms.count)
        self.needs_label, self.atom_label = allocate_u8s(self.atoms.count), allocate_i32s(self.atoms.count)

    def scan_atoms(self, first_atom: AtomId, end_atom: AtomId) -> None:
        """Mark the atoms and symbols that need a label, for the atoms from `first_atom` to `end_atom`."""
        with cython.nogil:
            for atom in range(first_atom, end_atom):
                if self.atoms.state[atom] == LIVE:
                    if self.section_kinds.split_mode[self.sections.kind[self.atoms.section[atom]]] == SPLIT_AT_SYMBOLS:
                        self.mark_boundary(atom)
                    for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                        self.mark_referent(atom, reloc)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def mark_boundary(self, atom: AtomId) -> None:
        """Require a label for a non-empty `atom`. At section offset 0, only an unwind entry makes one necessary."""
        if self.atoms.size[atom] and (self.atoms.output_offset[atom] or self.atoms.first_unwind[atom]):
            self.needs_label[atom] = True

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def mark_referent(self, atom: AtomId, reloc: RelocId) -> None:
        referent: Referent = self.relocs.referent[reloc]
        if referent < 0:
            if not is_section_relative(self, reloc) and not is_implicit_eh_frame_pointer(self, atom, reloc):
                self.needs_label[resolve_replacement(self, -referent)] = True
        elif self.symbols.flags[referent] & NOT_IN_SYMTAB:
            referent_atom: AtomId = self.symbols.atom[referent]
            if self.atoms.state[referent_atom] == FOLDED and not self.symbols.offset[referent]:
                # Merged literals share the label of their replacement.
                self.relocs.referent[reloc] = -referent_atom
                self.needs_label[resolve_replacement(self, referent_atom)] = True
            else:
                self.is_required[referent] = True

    def label_atoms(self) -> None:
        """Set `atom_label` for each atom that needs a label, and add a symbol where the atom has no suitable one."""
        atoms: AtomIds = find_nonzero_rows(self.needs_label, self.atoms.count)
        new_symbol_count: i64 = 0
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            self.atom_label[atom] = self.find_start_symbol(atom)
            if not self.atom_label[atom]:
                new_symbol_count += 1
        symbol: SymbolId = self.symbols.extend(new_symbol_count)
        for index in range(len(atoms)):
            atom = atoms[index]
            if not self.atom_label[atom]:
                self.symbols.kind[symbol], self.symbols.flags[symbol] = DEFINED, NOT_IN_SYMTAB
                self.symbols.atom[symbol], self.atom_label[atom] = atom, symbol
                symbol += 1
            self.is_required[self.atom_label[atom]] = True

    @cython.cfunc
    @cython.inline
    def find_start_symbol(self, atom: AtomId) -> SymbolId:
        """Return a symbol at offset 0 of `atom` that is not ALT_ENTRY, or 0. Prefer one in the symbol table."""
        best_symbol: SymbolId = 0
        symbol: SymbolId = self.atoms.first_symbol[atom]
        while symbol and not self.symbols.offset[symbol]:
            is_replaceable: bool = not best_symbol or self.symbols.flags[best_symbol] & NOT_IN_SYMTAB != 0
            if is_replaceable and not self.symbols.flags[symbol] & ALT_ENTRY:
                best_symbol = symbol
            symbol = self.symbols.next_in_atom[symbol]
        return best_symbol

    def strip_local_names(self, is_match: U8s, strips_matches: bool) -> None:
        """Convert each local symbol whose element of the mask `is_match` equals `strips_matches` to a label.

        The symbols lose only their names, because they still mark atom boundaries.
        """
        for symbol in range(1, len(is_match)):
            is_named_local: bool = not self.symbols.flags[symbol] & (EXTERNAL | NOT_IN_SYMTAB)
            if is_named_local and (is_match[symbol] != 0) == strips_matches:
                self.symbols.flags[symbol] |= NOT_IN_SYMTAB
                self.is_required[symbol] = True

    def find_unnamed_labels(self) -> SymbolIds:
        """Return the NOT_IN_SYMTAB symbols that the output needs, including those with flags for the next link."""
        needs_name: U8s = allocate_u8s(self.symbols.count)
        for symbol in range(1, self.symbols.count):
            flags: i64 = self.symbols.flags[symbol]
            is_required: bool = self.is_required[symbol] != 0 or flags & (NO_DEAD_STRIP | THUMB) != 0
            needs_name[symbol] = is_required and flags & NOT_IN_SYMTAB != 0 and is_in_output(self, symbol)
        return find_nonzero_rows(needs_name, self.symbols.count)

    def generate_names(self, labels: SymbolIds, buffer: U8s, buffer_offset: i64) -> None:
        """Name `labels` l1, l2 and so on. Each name is right-aligned in a slot of `buffer`, from `buffer_offset`."""
        first_input_symbol: InputSymbolId = self.input_symbols.extend(len(labels))
        for index in range(len(labels)):
            symbol: SymbolId = labels[index]
            if self.symbols.offset[symbol] and not starts_atom(self, self.symbols.input_symbol[symbol]):
                self.symbols.flags[symbol] |= ALT_ENTRY  # otherwise the next link would split the atom at the new name
            input_symbol: InputSymbolId = first_input_symbol + index
            self.symbols.input_symbol[symbol], self.input_symbols.symbol[input_symbol] = input_symbol, symbol
            self.symbols.flags[symbol] &= ~NOT_IN_SYMTAB
            name_end: i64 = buffer_offset + (index + 1) * MAX_LABEL_LENGTH
            name_start: i64 = name_end - 1
            label_number: i64 = index + 1
            while label_number:
                buffer[name_start] = ASCII_ZERO + label_number % 10
                name_start, label_number = name_start - 1, label_number // 10
            buffer[name_start] = LABEL_PREFIX
            self.input_symbols.start[input_symbol] = name_start
            self.input_symbols.length[input_symbol] = name_end - name_start
