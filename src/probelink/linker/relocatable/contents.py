"""Copies atoms into a relocatable output, and encodes their relocations."""

import cython

from probelink.columns.arrays import allocate_u32s
from probelink.columns.types import I32s, I64s, U8s, U32s, i64
from probelink.columns.unaligned import copy_bytes, store_word
from probelink.errors import FormatError
from probelink.formats.macho.constants import INDIRECT_SYMBOL_ABS, INDIRECT_SYMBOL_LOCAL
from probelink.linker.arch.encoding.dispatch import encode_relocation
from probelink.linker.arch.encoding.encoder import RelocationEncoder
from probelink.linker.arch.relocations import CIE_POINTER, CONSTANT32, PC_RELATIVE32, PC_RELATIVE64, SUBTRAHEND
from probelink.linker.model.accessors import get_referent_address
from probelink.linker.model.ids import AtomId, AtomIds, RelocId, SymbolId, SymbolIds
from probelink.linker.model.tables import EXTERNAL, Tables
from probelink.linker.relocatable.labels import is_implicit_eh_frame_pointer

MAX_WORDS_PER_RELOC = 4  # a relocation needs up to two entries of two words each


@cython.final
@cython.cclass
class ContentWriter(RelocationEncoder):
    """Writes section contents. After a FormatError, `atom` and `reloc` identify the relocation that caused it."""

    def __init__(
        self, tables: Tables, contents: U8s, atom_label: SymbolIds, symtab_index: I32s, section_number: I64s
    ) -> None:
        self.share_tables(tables)
        self.contents, self.atom_label = contents, atom_label
        self.symtab_index, self.section_number = symtab_index, section_number

    def write_atoms(self, atoms: AtomIds, section_address: i64) -> memoryview:
        """Write `atoms`, which are in the section at `section_address`, and return their relocation entries.

        The entries are in descending address order, as assemblers emit them.
        """
        reloc_count: i64 = 0
        with cython.nogil:
            for index in range(len(atoms)):
                reloc_count += self.atoms.reloc_end[atoms[index]] - self.atoms.first_reloc[atoms[index]]
        self.entry_words, self.word_count = allocate_u32s(MAX_WORDS_PER_RELOC * reloc_count), 0
        self.section_address = section_address
        with cython.nogil:
            for index in range(len(atoms) - 1, -1, -1):
                self.atom = atoms[index]
                self.copy_atom(self.atom)
                for reloc in range(self.atoms.reloc_end[self.atom] - 1, self.atoms.first_reloc[self.atom] - 1, -1):
                    self.reloc, self.field_address = reloc, self.atoms.address[self.atom] + self.relocs.offset[reloc]
                    self.write_relocation(self.relocs.kind[reloc])
        return memoryview(self.entry_words)[: self.word_count]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def copy_atom(self, atom: AtomId) -> None:
        if self.atoms.data_offset[atom]:
            copy_bytes(
                self.contents, self.atoms.address[atom], self.data, self.atoms.data_offset[atom], self.atoms.size[atom]
            )

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_destination_address(self, reloc: RelocId) -> i64:
        return get_referent_address(self, self.relocs.referent[reloc]) + self.relocs.addend[reloc]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_relocation(self, kind: i64) -> None:
        is_relative: bool = kind in (CIE_POINTER, PC_RELATIVE32, PC_RELATIVE64)
        if is_relative and is_implicit_eh_frame_pointer(self, self.atom, self.reloc):
            displacement: i64 = self.get_destination_address(self.reloc) - self.field_address
            size: i64 = 8 if kind == PC_RELATIVE64 else 4
            store_word(self.contents, self.field_address, size, -displacement if kind == CIE_POINTER else displacement)
        elif kind in (PC_RELATIVE64, CONSTANT32):
            raise FormatError(
                "is in an XRay index with two pointers per entry, which -r cannot merge with the newer index format"
            )
        elif kind != SUBTRAHEND:  # a subtrahend is encoded together with the preceding relocation
            encode_relocation(self, kind)

    def write_symbol_pointers(self, atoms: AtomIds) -> memoryview:
        """Write the symbol pointers `atoms`. Return their indirect symbol table entries, which replace relocations."""
        indirect_symbols: U32s = allocate_u32s(len(atoms))
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            self.copy_atom(atom)
            reloc: RelocId = self.atoms.first_reloc[atom]
            indirect_symbols[index] = INDIRECT_SYMBOL_LOCAL | INDIRECT_SYMBOL_ABS
            if reloc < self.atoms.reloc_end[atom]:
                symbol: SymbolId = max(self.relocs.referent[reloc], 0)
                is_external: bool = self.symbols.flags[symbol] & EXTERNAL != 0
                indirect_symbols[index] = self.symtab_index[symbol] if is_external else INDIRECT_SYMBOL_LOCAL
                pointer_value: i64 = 0 if is_external else self.get_destination_address(reloc)
                store_word(self.contents, self.atoms.address[atom], self.word_size, pointer_value)
        return memoryview(indirect_symbols)
