"""Merges equal selector references, class references and CFStrings. Their strings must be merged first."""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.interner import Interner, InternKeys, set_key
from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load_word, store32, store64
from probelink.linker.arch.relocations import POINTER
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom, get_referent_offset, get_signing
from probelink.linker.model.ids import AtomId, AtomIds, Referent, RelocId, SymbolId
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.model.tables import FOLDED, NEEDS_BINDING, SPLIT_RECORDS, Tables
from probelink.linker.optimize.objc.metadata import has_global_symbol
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.context import LinkContext

# For each word of its record, a key has the referent, the signing and the addend, or two zeros and the word's value.
KEY_SIGNING_OFFSET = 4
KEY_VALUE_OFFSET = 8
KEY_BYTES_PER_WORD = 16


@timed_pass
def merge_objc_references(ctx: LinkContext) -> None:
    tables = ctx.tables
    section_names = ["__objc_selrefs", "__objc_classrefs"]
    if ctx.options.merge_strings:
        section_names.append("__cfstring")
    record_kinds = [
        kind
        for kind in find_section_kinds(ctx, *section_names)
        if tables.section_kinds.split_mode[kind] == SPLIT_RECORDS
    ]
    merger = RecordMerger(tables, select_live_atoms(tables, record_kinds))
    merger.build_keys()
    if merger.irregular_record and ctx.options.icf != "none":
        location = ctx.format_location(merger.irregular_record, 0)
        ctx.warn(f"{location}: the record has an unknown layout, so --icf does not merge it or fold its users")
    Interner(merger.key_data, merger.keys).intern(1, merger.keys.count, ctx.threads)
    merger.fold_duplicates()


@cython.final
@cython.cclass
class RecordMerger(Tables):
    records: AtomIds
    keys: InternKeys  # row N is the key of `records[N - 1]`
    key_data: U8s
    irregular_record: AtomId  # a record that has an unexpected size or a symbol past its start, or 0

    def __init__(self, tables: Tables, records: AtomIds) -> None:
        self.share_tables(tables)
        self.records, self.keys, self.irregular_record = records, InternKeys(len(records)), 0
        self.keys.extend(len(records))
        total_size: i64 = 0
        for index in range(len(records)):
            total_size += self.get_key_size(records[index])
        self.key_data = allocate_u8s(total_size)

    @cython.cfunc
    def get_key_size(self, atom: AtomId) -> i64:
        return self.atoms.size[atom] // self.word_size * KEY_BYTES_PER_WORD

    def build_keys(self) -> None:
        key_offset: i64 = 0
        for row in range(1, self.keys.count):
            atom: AtomId = self.records[row - 1]
            key_size: i64 = self.get_key_size(atom)
            if self.is_mergeable(atom) and self.write_key(key_offset, atom):
                set_key(self.keys, row, self.key_data, key_offset, key_size, self.atoms.output_section[atom])
            key_offset += key_size

    @cython.cfunc
    def is_mergeable(self, atom: AtomId) -> bool:
        symbol: SymbolId = self.atoms.first_symbol[atom]
        while symbol and not self.symbols.offset[symbol]:
            symbol = self.symbols.next_in_atom[symbol]
        record_size: i64 = self.section_kinds.record_size[self.sections.kind[self.atoms.section[atom]]]
        if symbol or self.atoms.size[atom] not in (0, record_size):
            self.irregular_record = atom
            return False
        return self.atoms.data_offset[atom] != 0 and not has_global_symbol(self, atom)

    @cython.cfunc
    def write_key(self, key_offset: i64, atom: AtomId) -> bool:
        """Write the key of `atom`. Return whether it has relocations, and all of them are word-aligned pointers."""
        reloc: RelocId = self.atoms.first_reloc[atom]
        for word_index in range(self.atoms.size[atom] // self.word_size):
            offset: i64 = word_index * self.word_size
            if reloc < self.atoms.reloc_end[atom] and self.relocs.offset[reloc] == offset:
                if self.relocs.kind[reloc] != POINTER:
                    return False
                self.write_pointer(key_offset, self.relocs.referent[reloc], self.relocs.addend[reloc])
                store32(self.key_data, key_offset + KEY_SIGNING_OFFSET, get_signing(self, reloc))
                reloc += 1
            else:
                value: i64 = load_word(self.data, self.atoms.data_offset[atom] + offset, self.word_size)
                store64(self.key_data, key_offset + KEY_VALUE_OFFSET, value)
            key_offset += KEY_BYTES_PER_WORD
        return self.atoms.first_reloc[atom] < reloc == self.atoms.reloc_end[atom]

    @cython.cfunc
    def write_pointer(self, key_offset: i64, referent: Referent, addend: i64) -> None:
        """Write `referent` as a symbol if dyld binds it, and otherwise as an unfolded atom with an offset."""
        atom: AtomId = get_referent_atom(self, referent)
        if atom and not self.symbols.flags[max(referent, 0)] & NEEDS_BINDING:
            addend += get_referent_offset(self, referent)
            while self.atoms.state[atom] == FOLDED:
                addend += self.atoms.replacement_offset[atom]
                atom = self.atoms.replacement[atom]
            referent = -atom
        store32(self.key_data, key_offset, referent)
        store64(self.key_data, key_offset + KEY_VALUE_OFFSET, addend)

    def fold_duplicates(self) -> None:
        for row in range(1, self.keys.count):
            if 0 < self.keys.canonical_row[row] < row:
                atom: AtomId = self.records[row - 1]
                self.atoms.state[atom] = FOLDED
                self.atoms.replacement[atom] = self.records[self.keys.canonical_row[row] - 1]
