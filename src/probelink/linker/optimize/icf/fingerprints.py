"""Serializes an atom as a fingerprint: a byte string of its contents, relocations and unwind entries.

A reference to another candidate is written as a placeholder and recorded as an edge. Two atoms are identical if their
fingerprints are equal and their corresponding edges lead to identical atoms, which `refinement.py` determines.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.interner import set_key
from probelink.columns.strings import are_bytes_equal, hash_bytes
from probelink.columns.types import I32s, U8s, i64
from probelink.columns.unaligned import copy_bytes, load32, load64, store32, store64, to_signed64
from probelink.linker.arch.addends import get_addend_mask
from probelink.linker.arch.relocation_decoding import has_thumb_mode
from probelink.linker.arch.relocations import DIFFERENCE64, PC_RELATIVE64, POINTER
from probelink.linker.model.accessors import get_referent_atom, get_referent_offset, get_signing, resolve_replacement
from probelink.linker.model.ids import AtomId, Referent, RelocId, SymbolId, UnwindId
from probelink.linker.model.tables import NEEDS_BINDING, STUB_IF_BOUND, THUMB, Tables
from probelink.linker.optimize.eh_frame import get_cie, needs_fde
from probelink.linker.optimize.icf.candidates import DIGEST_SIZE, Candidates

# The field offsets and sizes of the records in a fingerprint. An atom is a header, its contents and its relocations.
HEADER_CONTENT_SIZE = 0
HEADER_RELOC_COUNT = 4
HEADER_DATA_IN_CODE_HASH = 8
HEADER_SECTION_AND_THUMB = 12
HEADER_SIZE = 16

REFERENT_ADDEND = 4  # the addend follows the 32-bit referent
REFERENT_RECORD_SIZE = 12

RELOC_REFERENT = 8  # the referent follows the packed offset, kind and indirection
RELOC_RECORD_SIZE = RELOC_REFERENT + REFERENT_RECORD_SIZE

UNWIND_FUNCTION_OFFSET = 0
UNWIND_FUNCTION_LENGTH = 8
UNWIND_ENCODING = 16
UNWIND_HAS_FDE = 20
UNWIND_PERSONALITY = 24
UNWIND_LSDA = UNWIND_PERSONALITY + REFERENT_RECORD_SIZE
UNWIND_RECORD_SIZE = UNWIND_LSDA + REFERENT_RECORD_SIZE

MAX_FIELD_SIZE = 8  # the maximum size of a relocated field
EDGE_PLACEHOLDER = -0x7FFF_FFFF  # replaces the referent of an edge; it is neither a symbol nor a negated atom


@cython.final
@cython.cclass
class Fingerprinter(Tables):
    """The state of one thread. Fingerprints are several times larger than the code, so most are not stored."""

    candidates: Candidates
    dwarf_mode: i64
    uses_compact_unwind: bool
    buffer: U8s
    scratch_offset: i64  # the start of this thread's scratch area in `buffer`
    current_edges: I32s  # the edges of the most recently written fingerprint
    current_edge_count: i64

    def __init__(self, tables: Tables, candidates: Candidates, dwarf_mode: i64, uses_compact_unwind: bool) -> None:
        self.share_tables(tables)
        self.candidates, self.dwarf_mode, self.uses_compact_unwind = candidates, dwarf_mode, uses_compact_unwind
        self.set_buffer(allocate_u8s(0), 0, 0)

    def hash_fingerprints(self, first_row: i64, end_row: i64) -> None:
        """Set the key of each row from `first_row` to `end_row` to the hash of its fingerprint."""
        self.reserve_buffer(first_row, end_row)
        with cython.nogil:
            for row in range(first_row, end_row):
                size: i64 = self.write_fingerprint(0, row)
                store64(self.candidates.digests, DIGEST_SIZE * row, to_signed64(hash_bytes(self.buffer, 0, size)))
                set_key(self.candidates, row, self.candidates.digests, DIGEST_SIZE * row, DIGEST_SIZE, 0)
                self.candidates.fingerprint_size[row], self.candidates.edge_count[row] = size, self.current_edge_count

    def write_representatives(self, first_row: i64, end_row: i64) -> None:
        """Write the fingerprint of each row that has duplicates at its `fingerprint_offset` in the shared buffer."""
        with cython.nogil:
            for row in range(first_row, end_row):
                if self.candidates.has_duplicates[row]:
                    self.write_fingerprint(self.candidates.fingerprint_offset[row], row)
                    self.record_edges(row)

    def verify_duplicates(self, first_row: i64, end_row: i64) -> None:
        """Compare each row with its representative. After a hash collision, move the row to a singleton class."""
        with cython.nogil:
            for row in range(first_row, end_row):
                representative: i64 = self.candidates.canonical_row[row]
                if representative == row:
                    continue
                size: i64 = self.write_fingerprint(self.scratch_offset, row) - self.scratch_offset
                expected_offset: i64 = self.candidates.fingerprint_offset[representative]
                has_same_size: bool = self.candidates.fingerprint_size[representative] == size
                if has_same_size and are_bytes_equal(self.buffer, expected_offset, self.scratch_offset, size):
                    self.record_edges(row)
                else:
                    self.candidates.canonical_row[row] = row

    def set_buffer(self, buffer: U8s, scratch_offset: i64, max_fingerprint_size: i64) -> None:
        self.buffer, self.scratch_offset = buffer, scratch_offset
        self.current_edges = allocate_i32s(max_fingerprint_size // REFERENT_RECORD_SIZE)

    def reserve_buffer(self, first_row: i64, end_row: i64) -> None:
        """Grow the private buffer until it can hold the fingerprint of any row from `first_row` to `end_row`."""
        max_size: i64 = 0
        with cython.nogil:
            for row in range(first_row, end_row):
                max_size = max(max_size, self.compute_size_bound(self.candidates.atom[row]))
        if max_size > len(self.buffer):
            self.set_buffer(allocate_u8s(2 * max_size), 0, 2 * max_size)

    @cython.cfunc
    @cython.nogil
    def compute_size_bound(self, atom: AtomId) -> i64:
        """Return an upper bound on the size of the fingerprint of `atom`."""
        size: i64 = self.get_serialized_size(atom)
        entry: UnwindId = self.atoms.first_unwind[atom]
        while entry:
            size += UNWIND_RECORD_SIZE
            fde: AtomId = self.get_required_fde(entry)
            if fde:
                size += self.get_serialized_size(fde) + self.get_serialized_size(get_cie(self, fde))
            entry = self.unwind_entries.next_in_atom[entry]
        return size

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def record_edges(self, row: i64) -> None:
        for index in range(self.current_edge_count):
            self.candidates.edges[self.candidates.first_edge[row] + index] = self.current_edges[index]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_reloc_count(self, atom: AtomId) -> i64:
        return self.atoms.reloc_end[atom] - self.atoms.first_reloc[atom]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_serialized_size(self, atom: AtomId) -> i64:
        return HEADER_SIZE + self.atoms.size[atom] + self.get_reloc_count(atom) * RELOC_RECORD_SIZE

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_required_fde(self, entry: UnwindId) -> AtomId:
        """Return the FDE of `entry`, or 0 if a compact encoding replaces it."""
        return (
            self.unwind_entries.fde[entry] if needs_fde(self, entry, self.dwarf_mode, self.uses_compact_unwind) else 0
        )

    @cython.cfunc
    @cython.nogil
    def write_fingerprint(self, offset: i64, row: i64) -> i64:
        """Write the fingerprint of `row` at `offset` in the buffer, and return the end offset."""
        atom: AtomId = self.candidates.atom[row]
        self.current_edge_count = 0
        offset = self.write_atom(offset, atom, self.atoms.size[atom], True)
        entry: UnwindId = self.atoms.first_unwind[atom]
        while entry:
            offset = self.write_unwind_entry(offset, entry)
            entry = self.unwind_entries.next_in_atom[entry]
        return offset

    @cython.cfunc
    @cython.nogil
    def write_atom(self, offset: i64, atom: AtomId, size: i64, includes_referents: bool) -> i64:
        """Write the first `size` bytes of `atom` without implicit addends, then its relocations. Return the end."""
        output_section: i64 = self.atoms.output_section[atom]
        data_in_code_hash: i64 = self.candidates.data_in_code_hash[self.candidates.atom_row[atom]]
        is_thumb: bool = has_thumb_mode(self.cputype) and self.has_thumb_symbol(atom)
        store32(self.buffer, offset + HEADER_CONTENT_SIZE, size)
        store32(self.buffer, offset + HEADER_RELOC_COUNT, self.get_reloc_count(atom))
        store32(self.buffer, offset + HEADER_DATA_IN_CODE_HASH, data_in_code_hash)
        store32(self.buffer, offset + HEADER_SECTION_AND_THUMB, output_section << 1 | is_thumb)
        content_offset: i64 = offset + HEADER_SIZE
        self.copy_contents(content_offset, self.atoms.data_offset[atom], size)
        offset = content_offset + size
        for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
            kind: i64 = self.relocs.kind[reloc]
            field_offset: i64 = self.relocs.offset[reloc]
            indirection: i64 = self.relocs.indirection[reloc]
            referent: Referent = self.relocs.referent[reloc] if includes_referents else 0
            addend: i64 = self.relocs.addend[reloc] if includes_referents else 0
            self.clear_addend(content_offset + field_offset, reloc, kind)
            store64(self.buffer, offset, field_offset << 16 | kind << 8 | indirection)
            self.write_referent(offset + RELOC_REFERENT, referent, addend, indirection == STUB_IF_BOUND)
            offset += RELOC_RECORD_SIZE
        return offset

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def copy_contents(self, offset: i64, data_offset: i64, size: i64) -> None:
        aligned_size: i64 = size & -8
        for index in range(0, aligned_size, 8):
            store64(self.buffer, offset + index, load64(self.data, data_offset + index))
        copy_bytes(self.buffer, offset + aligned_size, self.data, data_offset + aligned_size, size - aligned_size)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def clear_addend(self, offset: i64, reloc: RelocId, kind: i64) -> None:
        """Remove the implicit addend from the field at `offset`. The field of a signed pointer keeps its signing."""
        if kind in (DIFFERENCE64, PC_RELATIVE64) or (kind == POINTER and self.word_size == 8):
            store64(self.buffer, offset, get_signing(self, reloc))
        elif get_addend_mask(kind):
            store32(self.buffer, offset, load32(self.buffer, offset) & ~get_addend_mask(kind))

    @cython.cfunc
    @cython.nogil
    def has_thumb_symbol(self, atom: AtomId) -> bool:
        symbol: SymbolId = self.atoms.first_symbol[atom]
        while symbol and not self.symbols.flags[symbol] & THUMB:
            symbol = self.symbols.next_in_atom[symbol]
        return symbol != 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_referent(self, offset: i64, referent: Referent, addend: i64, is_call: bool) -> None:
        """Write `referent` as a symbol if dyld binds it, and otherwise as an atom or edge with an offset."""
        flags: i64 = self.symbols.flags[max(referent, 0)]
        atom: AtomId = 0 if flags & NEEDS_BINDING else resolve_replacement(self, get_referent_atom(self, referent))
        if atom:
            addend += get_referent_offset(self, referent) | (flags & THUMB != 0)
            referent = -atom
            row: i64 = self.candidates.atom_row[atom]
            if row and (is_call or not self.candidates.significance[atom]):
                referent = EDGE_PLACEHOLDER
                self.current_edges[self.current_edge_count] = row
                self.current_edge_count += 1
        store32(self.buffer, offset, referent)
        store64(self.buffer, offset + REFERENT_ADDEND, addend)

    @cython.cfunc
    @cython.nogil
    def write_unwind_entry(self, offset: i64, entry: UnwindId) -> i64:
        """Write `entry`, followed by its FDE and CIE if it needs them. Return the end offset."""
        fde: AtomId = self.get_required_fde(entry)
        store64(self.buffer, offset + UNWIND_FUNCTION_OFFSET, self.unwind_entries.offset[entry])
        store64(self.buffer, offset + UNWIND_FUNCTION_LENGTH, self.unwind_entries.length[entry])
        store32(self.buffer, offset + UNWIND_ENCODING, self.unwind_entries.encoding[entry])
        store32(self.buffer, offset + UNWIND_HAS_FDE, fde != 0)
        self.write_referent(offset + UNWIND_PERSONALITY, self.unwind_entries.personality[entry], 0, False)
        self.write_referent(
            offset + UNWIND_LSDA, -self.unwind_entries.lsda[entry], self.unwind_entries.lsda_offset[entry], False
        )
        offset += UNWIND_RECORD_SIZE
        if not fde:
            return offset
        # The referents of the FDE are omitted: the fingerprint already covers the function, the LSDA and the CIE.
        cie_offset: i64 = self.write_atom(offset, fde, self.get_unpadded_size(fde), False)
        store32(self.buffer, offset + HEADER_SIZE, 0)  # clear the FDE's length field, which includes the padding
        cie: AtomId = get_cie(self, fde)
        return self.write_atom(cie_offset, cie, self.atoms.size[cie], True)

    @cython.cfunc
    @cython.nogil
    def get_unpadded_size(self, fde: AtomId) -> i64:
        """Return the size of `fde` without its trailing zeros, whose number depends on its offset in the section."""
        size: i64 = self.atoms.size[fde]
        last_field_end: i64 = self.relocs.offset[self.atoms.reloc_end[fde] - 1] + MAX_FIELD_SIZE
        while size > last_field_end and not self.data[self.atoms.data_offset[fde] + size - 1]:
            size -= 1
        return size
