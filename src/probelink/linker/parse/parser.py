"""Parses each object into the table rows that `RowCounter` allocated for it."""

import cython

from probelink.columns.leb128 import Cursor
from probelink.columns.sorting import SortBuffer
from probelink.columns.types import i64
from probelink.formats.macho.records import SECTION_NRELOC
from probelink.linker.arch.relocations import Relocation
from probelink.linker.model.accessors import read_section_field
from probelink.linker.model.ids import ObjectId, ObjectIds, SectionId
from probelink.linker.model.tables import SPLIT_COMPACT_UNWIND, SPLIT_EH_FRAME, SPLIT_IGNORED, Tables
from probelink.linker.parse.atoms import split_sections
from probelink.linker.parse.compact_unwind import build_unwind_lists, read_compact_unwind
from probelink.linker.parse.eh_frame import read_eh_frame
from probelink.linker.parse.parser_state import ParserState
from probelink.linker.parse.relocations import read_section_relocs


@cython.final
@cython.cclass
class ObjectParser(ParserState):
    pending_objects: ObjectIds  # consecutive in load order, so their ranges of rows are adjacent

    def __init__(self, tables: Tables, pending_objects: ObjectIds, initial_atom_state: i64) -> None:
        self.share_tables(tables)
        self.pending_objects, self.initial_atom_state = pending_objects, initial_atom_state
        self.relocation, self.cursor = Relocation(self.data, self.word_size), Cursor(self.data)
        self.allocate_sort_buffers()

    def allocate_sort_buffers(self) -> None:
        """Allocate sort buffers that are large enough for any of the pending objects."""
        symbol_capacity: i64 = 0
        entry_capacity: i64 = 0
        unwind_capacity: i64 = 0
        for index in range(len(self.pending_objects)):
            self.select_object(self.pending_objects[index])
            symbol_capacity = max(symbol_capacity, self.objects.symbol_count[self.obj])
            unwind_capacity = max(unwind_capacity, self.objects.unwind_count[self.obj])
            for section in range(self.first_section, self.section_end):
                if self.section_kinds.split_mode[self.sections.kind[section]] != SPLIT_IGNORED:
                    entry_count: i64 = read_section_field(self, self.sections.header_offset[section], SECTION_NRELOC)
                    entry_capacity = max(entry_capacity, entry_count)
        self.definitions, self.entries = SortBuffer(symbol_capacity), SortBuffer(entry_capacity)
        self.unwind_rows = SortBuffer(unwind_capacity)

    def parse_objects(self) -> None:
        with cython.nogil:
            for index in range(len(self.pending_objects)):
                self.select_object(self.pending_objects[index])
                self.initialize_next_rows(index == 0)
                split_sections(self)
                for section in range(self.first_section, self.section_end):
                    self.read_section_references(section)
                build_unwind_lists(self)

    @cython.cfunc
    @cython.nogil
    def select_object(self, obj: ObjectId) -> None:
        self.obj, self.first_input_symbol = obj, self.objects.first_input_symbol[obj]
        self.first_section = self.objects.first_section[obj]
        self.section_end = self.first_section + self.objects.section_count[obj]
        self.unwind_row_count = 0

    @cython.cfunc
    @cython.nogil
    def initialize_next_rows(self, is_first_object: bool) -> None:
        """Set the next free row of each table for the current object.

        Its relocations and unwind entries directly follow those of the previous object. Coalesced weak definitions
        leave many allocated rows unused, and compacting the used rows avoids touching the remaining pages.
        """
        obj: ObjectId = self.obj
        self.next_local_symbol, self.next_atom = self.objects.first_local_symbol[obj], self.objects.first_atom[obj]
        if is_first_object:
            self.next_reloc, self.next_unwind = self.objects.first_reloc[obj], self.objects.first_unwind[obj]
        self.objects.first_reloc[obj], self.objects.first_unwind[obj] = self.next_reloc, self.next_unwind

    @cython.cfunc
    @cython.nogil
    def read_section_references(self, section: SectionId) -> None:
        """Add the relocations and unwind entries of `section`."""
        split_mode: i64 = self.section_kinds.split_mode[self.sections.kind[section]]
        if split_mode == SPLIT_COMPACT_UNWIND:
            read_compact_unwind(self, section)
        elif split_mode == SPLIT_EH_FRAME:
            read_eh_frame(self, section)
        elif split_mode != SPLIT_IGNORED:
            read_section_relocs(self, section)
