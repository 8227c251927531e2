"""Makes the initializer and terminator pointers acceptable to dyld, and converts initializers to __init_offsets.

dyld requires each of these slots to point into an executable segment of the same image. A null slot is therefore
removed, and an imported function is called through its stub. So is a weak or interposable function if its pointer is
in a fixup chain, where a bind has no initial value.
"""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load_word
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import (
    S_INIT_FUNC_OFFSETS,
    S_MOD_INIT_FUNC_POINTERS,
    S_MOD_TERM_FUNC_POINTERS,
    VM_PROT_WRITE,
)
from probelink.linker.arch.relocations import IMAGE_OFFSET32, POINTER
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom
from probelink.linker.model.ids import AtomId, AtomIds, RelocId, SectionId, SectionKindId, SymbolId
from probelink.linker.model.selection import find_nonzero_rows, select_live_atoms
from probelink.linker.model.tables import DEAD, DIRECT, EXTERNAL, IMPORTED, LIVE, NEEDS_BINDING, STUB_IF_BOUND, Tables
from probelink.linker.sections import find_section_kinds_by_type, get_segment_protections
lazy from probelink.linker.context import LinkContext

INIT_OFFSET_SIZE, INIT_OFFSET_P2ALIGN = 4, 2  # the size and alignment of an entry in __init_offsets
SECTIONS_PER_TASK = 1024


@timed_pass
def prepare_initializer_slots(ctx: LinkContext) -> None:
    offset_kinds: list[SectionKindId] = []
    pointer_kinds: list[SectionKindId] = []
    for kind in find_section_kinds_by_type(ctx, S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS):
        section = ctx.output_sections[ctx.tables.section_kinds.output_section[kind]]
        if section.type == S_INIT_FUNC_OFFSETS:
            offset_kinds.append(kind)
        elif ctx.options.uses_dyld and is_dyld_pointer_section(ctx, section.segment_name, section.type):
            pointer_kinds.append(kind)
    if offset_kinds:
        convert_to_offsets(ctx, select_live_atoms(ctx.tables, offset_kinds))
    if pointer_kinds:
        prepare_pointers(ctx, select_live_atoms(ctx.tables, pointer_kinds))


def is_dyld_pointer_section(ctx: LinkContext, segment_name: str, section_type: int) -> bool:
    """Return whether dyld rebases and calls the pointers of an output section, which -rename_section can prevent."""
    is_writable = get_segment_protections(ctx, segment_name)[1] & VM_PROT_WRITE != 0
    return is_writable and section_type in (S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS)


def convert_to_offsets(ctx: LinkContext, slots: AtomIds) -> None:
    tables: Tables = ctx.tables
    references = find_slot_references(ctx, slots)
    ctx.report_errors(
        range(len(references)),
        lambda index: (
            f"{ctx.format_relocation(*references[index])} requires an initializer pointer, "
            "but __init_offsets replaces those pointers; link with -no_fixup_chains and without -init_offsets"
        ),
    )
    for index in range(len(slots)):
        slot: AtomId = slots[index]
        if has_pointer_relocation(tables, slot):
            redirect_to_stub(tables, slot, False)
            tables.relocs.kind[tables.atoms.first_reloc[slot]] = IMAGE_OFFSET32
            tables.atoms.size[slot] = INIT_OFFSET_SIZE
        elif is_null(tables, slot):
            tables.atoms.state[slot] = DEAD
        elif tables.atoms.size[slot]:
            raise ProbelinkError(
                f"{ctx.format_location(slot, 0)}: the initializer is neither null nor a relocated pointer, "
                "so __init_offsets cannot encode it"
            )
        tables.atoms.p2align[slot] = INIT_OFFSET_P2ALIGN


def prepare_pointers(ctx: LinkContext, slots: AtomIds) -> None:
    """Redirect the imports in `slots` to stubs, and remove each null slot that no relocation refers to."""
    tables: Tables = ctx.tables
    null_slots = set()
    uses_chains: bool = bool(ctx.options.chained_fixups) or tables.signs_pointers
    for index in range(len(slots)):
        if has_pointer_relocation(tables, slots[index]):
            redirect_to_stub(tables, slots[index], uses_chains)
        elif is_null(tables, slots[index]):
            null_slots.add(slots[index])
    if null_slots:
        for _, reloc in find_slot_references(ctx, slots):
            null_slots.discard(get_referent_atom(tables, tables.relocs.referent[reloc]))
        for slot in null_slots:
            tables.atoms.state[slot] = DEAD


@cython.cfunc
def has_pointer_relocation(tables: Tables, slot: AtomId) -> bool:
    reloc: RelocId = tables.atoms.first_reloc[slot]
    is_direct_pointer: bool = tables.relocs.kind[reloc] == POINTER and tables.relocs.indirection[reloc] == DIRECT
    return tables.atoms.reloc_end[slot] == reloc + 1 and is_direct_pointer


@cython.cfunc
def is_null(tables: Tables, slot: AtomId) -> bool:
    if not tables.atoms.size[slot] or tables.atoms.first_reloc[slot] != tables.atoms.reloc_end[slot]:
        return False
    return load_word(tables.data, tables.atoms.data_offset[slot], tables.word_size) == 0


@cython.cfunc
def redirect_to_stub(tables: Tables, slot: AtomId, includes_definitions: bool) -> None:
    """Make `slot` point to a stub if it refers to an import, or with `includes_definitions` to any bound symbol."""
    reloc: RelocId = tables.atoms.first_reloc[slot]
    symbol: SymbolId = max(tables.relocs.referent[reloc], 0)
    is_bound: bool = tables.symbols.flags[symbol] & NEEDS_BINDING != 0
    if tables.symbols.kind[symbol] == IMPORTED or (includes_definitions and is_bound):
        tables.relocs.indirection[reloc] = STUB_IF_BOUND


def find_slot_references(ctx: LinkContext, slots: AtomIds) -> list[tuple[AtomId, RelocId]]:
    """Return each relocation, with its atom, by which a live atom refers to one of `slots`."""
    tables: Tables = ctx.tables
    finder = SlotReferenceFinder(tables, slots)
    ctx.threads.run_ranges(finder.scan_sections, 1, tables.sections.count, SECTIONS_PER_TASK)
    references = []
    for atom in find_nonzero_rows(finder.refers_to_slot, tables.atoms.count):
        for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
            if finder.is_slot[get_referent_atom(tables, tables.relocs.referent[reloc])]:
                references.append((atom, reloc))
    return references


@cython.final
@cython.cclass
class SlotReferenceFinder(Tables):
    """Scans only the objects that contain a slot, unless a slot has an external symbol."""

    is_slot: U8s  # indexed by atom
    refers_to_slot: U8s  # indexed by atom
    has_slot: U8s  # indexed by object
    has_external_slot: bool

    def __init__(self, tables: Tables, slots: AtomIds) -> None:
        self.share_tables(tables)
        self.is_slot, self.refers_to_slot = allocate_u8s(self.atoms.count), allocate_u8s(self.atoms.count)
        self.has_slot, self.has_external_slot = allocate_u8s(self.objects.count), False
        for index in range(len(slots)):
            slot: AtomId = slots[index]
            self.is_slot[slot] = self.has_slot[self.sections.object[self.atoms.section[slot]]] = True
            symbol: SymbolId = self.atoms.first_symbol[slot]
            while symbol:
                self.has_external_slot = self.has_external_slot or self.symbols.flags[symbol] & EXTERNAL != 0
                symbol = self.symbols.next_in_atom[symbol]

    def scan_sections(self, first_section: SectionId, section_end: SectionId) -> None:
        with cython.nogil:
            for section in range(first_section, section_end):
                if self.has_external_slot or self.has_slot[self.sections.object[section]]:
                    for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
                        self.scan_atom(atom)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def scan_atom(self, atom: AtomId) -> None:
        reloc_end: i64 = self.atoms.reloc_end[atom] if self.atoms.state[atom] == LIVE else 0
        for reloc in range(self.atoms.first_reloc[atom], reloc_end):
            if self.is_slot[get_referent_atom(self, self.relocs.referent[reloc])]:
                self.refers_to_slot[atom] = True
