"""Rebuilds __compact_unwind from the rows of `UnwindEntries`, and keeps only the FDEs of live functions."""

import cython

from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import store32
from probelink.formats.macho.constants import S_ATTR_DEBUG, UNWIND_MODE_MASK
from probelink.linker.arch.relocations import POINTER
from probelink.linker.context import timed_pass
from probelink.linker.model.ids import AtomId, Referent, RelocId, UnwindId
from probelink.linker.model.tables import LIVE, Tables
from probelink.linker.optimize.eh_frame import mark_eh_frame_dead, mark_fde_live
from probelink.linker.parse.compact_unwind import LENGTH_AND_ENCODING_SIZE, LENGTH_FIELD_SIZE
from probelink.linker.sections import add_synthetic_section
from probelink.linker.synthetic import add_atoms
lazy from probelink.linker.context import LinkContext

POINTERS_PER_RECORD = 3  # to the function, the personality routine and the LSDA


@timed_pass
def rebuild_unwind_info(ctx: LinkContext) -> None:
    """Mark the FDEs of live functions, and add a __compact_unwind section with one atom for each record."""
    target = ctx.target
    builder = CompactUnwindBuilder(ctx.tables, target.unwind_dwarf_mode, ctx.input_space.view)
    record_count = builder.scan_live_functions()
    if record_count and ctx.options.compact_unwind:
        record_size = POINTERS_PER_RECORD * target.word_size + LENGTH_AND_ENCODING_SIZE
        section = add_synthetic_section(ctx, "__LD", "__compact_unwind", S_ATTR_DEBUG)
        data_offset = ctx.input_space.allocate_bytes(record_count * record_size)
        record_atoms = add_atoms(
            ctx.tables, section, record_count, data_offset, record_size, target.word_p2align, POINTERS_PER_RECORD
        )
        builder.write_records(record_atoms.start)


@cython.final
@cython.cclass
class CompactUnwindBuilder(Tables):
    dwarf_mode: i64
    writable_data: U8s  # a writable view of `data`

    def __init__(self, tables: Tables, dwarf_mode: i64, writable_data: U8s) -> None:
        self.share_tables(tables)
        self.dwarf_mode, self.writable_data = dwarf_mode, writable_data

    def scan_live_functions(self) -> i64:
        """Mark only the FDEs of live functions as live, and return the number of compact unwind records."""
        record_count: i64 = 0
        mark_eh_frame_dead(self)
        for atom in range(1, self.atoms.count):
            entry: UnwindId = self.atoms.first_unwind[atom] if self.atoms.state[atom] == LIVE else 0
            while entry:
                mark_fde_live(self, self.unwind_entries.fde[entry])
                if self.needs_record(entry):
                    record_count += 1
                entry = self.unwind_entries.next_in_atom[entry]
        return record_count

    @cython.cfunc
    @cython.inline
    def needs_record(self, entry: UnwindId) -> bool:
        """Return whether `entry` needs a record. An empty function has none, because it has no unique address."""
        return self.unwind_entries.length[entry] != 0 and (
            self.unwind_entries.encoding[entry] != 0 or not self.unwind_entries.fde[entry]
        )

    def write_records(self, first_record: AtomId) -> None:
        """Fill in the record atoms, which start at `first_record` and initially all have its data offset."""
        record: AtomId = first_record
        for atom in range(1, first_record):
            entry: UnwindId = self.atoms.first_unwind[atom] if self.atoms.state[atom] == LIVE else 0
            while entry:
                if self.needs_record(entry):
                    self.atoms.data_offset[record] += (record - first_record) * self.atoms.size[record]
                    self.write_record(record, atom, entry)
                    record += 1
                entry = self.unwind_entries.next_in_atom[entry]

    @cython.cfunc
    def write_record(self, record: AtomId, function_atom: AtomId, entry: UnwindId) -> None:
        length_offset: i64 = self.atoms.data_offset[record] + self.word_size
        store32(self.writable_data, length_offset, self.unwind_entries.length[entry])
        store32(self.writable_data, length_offset + LENGTH_FIELD_SIZE, self.unwind_entries.encoding[entry])
        self.atoms.reloc_end[record] = self.atoms.first_reloc[record]
        self.append_pointer(record, 0, -function_atom, self.unwind_entries.offset[entry])
        # In DWARF mode, the FDE refers to the personality and the LSDA instead.
        if self.unwind_entries.encoding[entry] & UNWIND_MODE_MASK != self.dwarf_mode:
            lsda_field_offset: i64 = self.atoms.size[record] - self.word_size
            self.append_pointer(record, lsda_field_offset - self.word_size, self.unwind_entries.personality[entry], 0)
            self.append_pointer(
                record, lsda_field_offset, -self.unwind_entries.lsda[entry], self.unwind_entries.lsda_offset[entry]
            )

    @cython.cfunc
    @cython.inline
    def append_pointer(self, record: AtomId, offset: i64, referent: Referent, addend: i64) -> None:
        """Append a POINTER relocation to `record`, unless `referent` is null."""
        if referent:
            reloc: RelocId = self.atoms.reloc_end[record]
            self.relocs.offset[reloc], self.relocs.kind[reloc] = offset, POINTER
            self.relocs.referent[reloc], self.relocs.addend[reloc] = referent, addend
            self.atoms.reloc_end[record] += 1
