"""Implements -dead_strip: marks the atoms that are reachable from a root as live. All other atoms stay dead."""

import cython

from probelink.columns.arrays import allocate_i32s
from probelink.columns.table import Table
from probelink.columns.types import I32s, i64
from probelink.formats.macho.constants import (
    S_ATTR_LIVE_SUPPORT,
    S_ATTR_NO_DEAD_STRIP,
    S_INIT_FUNC_OFFSETS,
    S_INTERPOSING,
    S_MOD_INIT_FUNC_POINTERS,
    S_MOD_TERM_FUNC_POINTERS,
    SECTION_TYPE,
)
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom
from probelink.linker.model.ids import AtomId, AtomIds, Referent, SectionId, UnwindId
from probelink.linker.model.tables import DEAD, DEAD_STRIP_ROOT, LIVE, SPLIT_AT_SYMBOLS, SUBSECTIONS_VIA_SYMBOLS, Tables
from probelink.linker.optimize.eh_frame import is_eh_frame
lazy from probelink.linker.context import LinkContext


@timed_pass
def mark_live_atoms(ctx: LinkContext) -> AtomIds:
    """Mark the reachable atoms. With -why_live, return the atom that made each node live.

    The nodes are the atoms, followed by the symbols. Of those, only the ones without an atom have a parent.
    """
    marker = LivenessMarker(ctx.tables, records_parents=bool(ctx.options.why_live_patterns))
    marker.mark_atoms()
    return marker.why_live_parent


@cython.final
@cython.cclass
class SupportEdges(Table):
    """One row for each reference from an S_ATTR_LIVE_SUPPORT atom. That atom is live if its referent is."""

    support_atom: AtomIds
    next_edge: I32s  # the edges with the same referent form a list


@cython.final
@cython.cclass
class LivenessMarker(Tables):
    worklist: AtomIds  # a stack of the live atoms whose references have not been visited
    worklist_size: i64
    why_live_parent: AtomIds  # indexed by the result of `get_node`; empty without -why_live
    current_parent: AtomId  # the `why_live_parent` of the atoms that are enqueued next
    support_edges: SupportEdges
    first_support_edge: I32s  # indexed by the result of `get_node`; empty if there are no edges

    def __init__(self, tables: Tables, records_parents: bool) -> None:
        self.share_tables(tables)
        self.worklist, self.worklist_size = allocate_i32s(self.atoms.count), 0
        self.why_live_parent = allocate_i32s(self.atoms.count + self.symbols.count if records_parents else 0)
        self.current_parent = 0

    def mark_atoms(self) -> None:
        edge_count: i64 = self.count_support_edges()
        self.support_edges = SupportEdges(edge_count)
        self.first_support_edge = allocate_i32s(self.atoms.count + self.symbols.count if edge_count else 0)
        with cython.nogil:
            if edge_count:
                self.add_support_edges()
            self.reset_synthetic_atoms()
            self.enqueue_roots()
            self.mark_transitively()

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_support_section(self, section: SectionId) -> bool:
        flags: i64 = self.section_kinds.flags[self.sections.kind[section]]
        return flags & S_ATTR_LIVE_SUPPORT != 0 and not is_eh_frame(self, section)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_node(self, referent: Referent) -> i64:
        """Return the atom of `referent`. A symbol without an atom, such as an import, is numbered after the atoms."""
        atom: AtomId = get_referent_atom(self, referent)
        return atom if atom else self.atoms.count + referent

    @cython.cfunc
    @cython.nogil
    def count_support_edges(self) -> i64:
        edge_count: i64 = 0
        for section in range(1, self.sections.count):
            if self.is_support_section(section):
                for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                    edge_count += self.atoms.reloc_end[atom] - self.atoms.first_reloc[atom]
        return edge_count

    @cython.cfunc
    @cython.nogil
    def add_support_edges(self) -> None:
        for section in range(1, self.sections.count):
            if self.is_support_section(section):
                for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                    for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                        edge: i64 = self.support_edges.count
                        node: i64 = self.get_node(self.relocs.referent[reloc])
                        self.support_edges.count += 1
                        self.support_edges.support_atom[edge] = atom
                        self.support_edges.next_edge[edge] = self.first_support_edge[node]
                        self.first_support_edge[node] = edge

    @cython.cfunc
    @cython.nogil
    def reset_synthetic_atoms(self) -> None:
        """Mark the synthetic atoms dead. They are created live, whereas the atoms of objects start dead."""
        for section in range(1, self.sections.count):
            if not self.sections.object[section]:
                for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                    self.atoms.state[atom] = DEAD

    @cython.cfunc
    @cython.nogil
    def enqueue_roots(self) -> None:
        for symbol in range(1, self.symbols.count):
            if self.symbols.flags[symbol] & DEAD_STRIP_ROOT:
                self.enqueue_referent(symbol)
        for section in range(1, self.sections.count):
            if self.is_root_section(section):
                for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                    self.enqueue_atom(atom)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_root_section(self, section: SectionId) -> bool:
        flags: i64 = self.section_kinds.flags[self.sections.kind[section]]
        section_type: i64 = flags & SECTION_TYPE
        if section_type in (S_MOD_INIT_FUNC_POINTERS, S_INIT_FUNC_OFFSETS, S_MOD_TERM_FUNC_POINTERS, S_INTERPOSING):
            return True
        return (flags & S_ATTR_NO_DEAD_STRIP != 0 and not is_eh_frame(self, section)) or self.is_unsplit(section)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_unsplit(self, section: SectionId) -> bool:
        """Return whether `section` has contents but its object lacks SUBSECTIONS_VIA_SYMBOLS, so ld64 keeps it."""
        obj: i64 = self.sections.object[section]
        if not obj or self.objects.flags[obj] & SUBSECTIONS_VIA_SYMBOLS or not self.sections.size[section]:
            return False
        return self.section_kinds.split_mode[self.sections.kind[section]] == SPLIT_AT_SYMBOLS

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def enqueue_referent(self, referent: Referent) -> None:
        node: i64 = self.get_node(referent)
        if node < self.atoms.count:
            self.enqueue_atom(node)
        else:
            if node < len(self.why_live_parent) and not self.why_live_parent[node]:
                self.why_live_parent[node] = self.current_parent
            self.enqueue_support_atoms(node)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def enqueue_support_atoms(self, node: i64) -> None:
        """Enqueue the S_ATTR_LIVE_SUPPORT atoms that refer to the live `node`, and remove their edges."""
        while node < len(self.first_support_edge) and self.first_support_edge[node]:
            edge: i64 = self.first_support_edge[node]
            self.first_support_edge[node] = self.support_edges.next_edge[edge]
            self.enqueue_atom(self.support_edges.support_atom[edge])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def enqueue_atom(self, atom: AtomId) -> None:
        if self.atoms.state[atom] == DEAD and atom:
            self.atoms.state[atom] = LIVE
            if atom < len(self.why_live_parent):
                self.why_live_parent[atom] = self.current_parent
            self.worklist[self.worklist_size] = atom
            self.worklist_size += 1

    @cython.cfunc
    @cython.nogil
    def mark_transitively(self) -> None:
        """Mark everything that is reachable from the worklist through relocations, unwind entries and support edges."""
        while self.worklist_size:
            self.worklist_size -= 1
            atom: AtomId = self.worklist[self.worklist_size]
            self.current_parent = atom
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                self.enqueue_referent(self.relocs.referent[reloc])
            self.enqueue_support_atoms(atom)
            entry: UnwindId = self.atoms.first_unwind[atom]
            while entry:
                self.enqueue_atom(self.unwind_entries.lsda[entry])
                self.enqueue_atom(self.unwind_entries.fde[entry])
                self.enqueue_referent(self.unwind_entries.personality[entry])
                entry = self.unwind_entries.next_in_atom[entry]
