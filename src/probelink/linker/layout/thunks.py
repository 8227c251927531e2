"""Creates thunks for branches that are out of range or that cannot switch between ARM and Thumb.

Thunks are grouped into islands between atoms, at intervals of a fraction of the branch range. Inserting them moves
code, so a branch is considered in range only if its distance leaves a safety margin. If the total size of the
thunks exceeds that margin, the search is repeated with a larger one.
"""

import cython

from probelink.columns.arrays import allocate_column, allocate_i32s, allocate_u8s, pack_i64s
from probelink.columns.sorting import SortBuffer, find_floor_index, sort_rows
from probelink.columns.table import Table
from probelink.columns.types import MASK32, I32s, I64s, U8s, i64
from probelink.formats.macho.constants import S_SYMBOL_STUBS
from probelink.linker.arch.interworking import is_thumb_branch, needs_interworking_thunk
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import (
    get_direct_referent,
    get_referent_atom,
    get_referent_offset,
    resolve_replacement,
)
from probelink.linker.model.ids import AtomId, AtomIds, Referent, Referents, RelocId, RelocIds
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import DIRECT, THUMB, Tables
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section
from probelink.linker.synthetic import add_suffixed_symbols, instantiate_template
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.model.segments import OutputSection

ATOMS_PER_TASK = 8192
RELOC_KIND_COUNT = 256
ISLANDS_PER_BRANCH_RANGE = 2
# The branch range is divided by these to give the initial margin, and the margin above which the search stops.
INITIAL_MARGIN_DIVISOR, MAX_MARGIN_DIVISOR = 128, 4
# Distances between segments are not final yet, so this spacing makes every branch between segments out of range.
SEGMENT_SPACING = 1 << 44


@cython.final
@cython.cclass
class Islands(Table):
    address: I64s
    output_section: I32s
    insertion_index: I32s  # the index in the atom list of `output_section` at which the thunks are inserted


@cython.final
@cython.cclass
class Thunks(Table):
    """The thunks for one relocation kind, sorted by island."""

    island: I32s
    referent: Referents
    addend: I64s
    original_referent: Referents  # the thunk is named after this; it differs from `referent` if that is a stub
    atom: AtomIds


@timed_pass
def add_thunks(ctx: LinkContext, layout: Layout) -> None:
    """Insert thunks into the atom lists of the code sections, using the tentative addresses in `layout`."""
    sections = [section for section in layout.sections if section.is_code and section.type != S_SYMBOL_STUBS]
    branch_range = min(ctx.target.branch_ranges.values())
    builder = ThunkBuilder(ctx, layout)
    for section in sections:
        builder.add_islands(section.index, section.atoms, branch_range // ISLANDS_PER_BRANCH_RANGE)
    # Each island can also add padding, up to the largest alignment of any atom.
    max_padding = builder.islands.count << max(section.p2align for section in layout.sections if section.is_code)
    max_thunk_size = max(len(template.code) for template in ctx.target.thunk_templates.values())
    while True:
        for section in sections:
            builder.scan_section(ctx, section)
        thunks_by_kind = {kind: builder.plan_thunks(kind) for kind in ctx.target.thunk_templates}
        max_growth = max_padding + max_thunk_size * sum([thunks.count for thunks in thunks_by_kind.values()])
        if max_growth <= builder.margin or builder.margin > branch_range // MAX_MARGIN_DIVISOR:
            break
        builder.margin = 2 * max_growth
    for kind, thunks in thunks_by_kind.items():
        builder.create_thunk_atoms(ctx, kind, thunks)
        builder.redirect_branches(kind, thunks)
    for section in sections:
        section.atoms = builder.insert_thunks(section.index, section.atoms, list(thunks_by_kind.values()))


@cython.final
@cython.cclass
class ThunkBuilder(Tables):
    section_addresses: I64s  # indexed by output section
    branch_ranges: I64s  # indexed by relocation kind; 0 for a kind that cannot use a thunk
    thunk_free_range: i64  # no branch below this distance needs a thunk; 0 if one may switch the instruction set
    margin: i64
    has_blx: bool
    code_start: i64
    code_end: i64
    islands: Islands
    # Indexed by RelocId.
    uses_thunk: U8s
    island_by_reloc: I32s
    thunk_by_reloc: I32s  # a row of the `Thunks` table for the relocation's kind

    def __init__(self, ctx: LinkContext, layout: Layout) -> None:
        self.share_tables(ctx.tables)
        segment_names = dict.fromkeys([section.segment_name for section in layout.sections])
        segment_offsets = {name: index * SEGMENT_SPACING for index, name in enumerate(segment_names)}
        self.section_addresses = pack_i64s(
            [section.address + segment_offsets.get(section.segment_name, 0) for section in ctx.output_sections]
        )
        min_branch_range = min(ctx.target.branch_ranges.values())
        self.branch_ranges = pack_i64s([ctx.target.branch_ranges.get(kind, 0) for kind in range(RELOC_KIND_COUNT)])
        self.thunk_free_range = 0 if ctx.target.has_thumb else min_branch_range
        self.margin, self.has_blx = min_branch_range // INITIAL_MARGIN_DIVISOR, ctx.target.has_blx
        code_sections = [section for section in layout.sections if section.is_code]
        last_section = code_sections[len(code_sections) - 1]
        self.code_start = self.section_addresses[code_sections[0].index]
        self.code_end = self.section_addresses[last_section.index] + last_section.size
        self.islands = Islands()
        self.uses_thunk = allocate_u8s(self.relocs.count)
        self.island_by_reloc = allocate_column("i", self.relocs.count, 0)
        self.thunk_by_reloc = allocate_column("i", self.relocs.count, 0)

    def add_islands(self, section_index: i64, atoms: AtomIds, interval: i64) -> None:
        """Add an island at each end of a section, and between `atoms` at most `interval` bytes apart where possible."""
        island_offset: i64 = 0
        atom_end: i64 = 0
        for index in range(len(atoms)):
            atom_start: i64 = self.atoms.output_offset[atoms[index]]
            atom_end = atom_start + self.atoms.size[atoms[index]]
            if not index or atom_end - island_offset > interval:
                island_offset = atom_start
                self.add_island(section_index, index, island_offset)
        self.add_island(section_index, len(atoms), atom_end)

    def add_island(self, section_index: i64, insertion_index: i64, offset: i64) -> None:
        island: i64 = self.islands.extend(1)
        self.islands.address[island] = self.section_addresses[section_index] + offset
        self.islands.output_section[island], self.islands.insertion_index[island] = section_index, insertion_index

    def scan_section(self, ctx: LinkContext, section: OutputSection) -> None:
        atoms = section.atoms
        ctx.threads.run_ranges(lambda start, end: self.scan_atoms(atoms[start:end]), 0, len(atoms), ATOMS_PER_TASK)

    def scan_atoms(self, atoms: AtomIds) -> None:
        """Mark each branch in `atoms` that needs a thunk, and assign it to the nearest island."""
        with cython.nogil:
            for index in range(len(atoms)):
                atom: AtomId = atoms[index]
                address: i64 = self.get_tentative_address(atom)
                max_distance: i64 = max(address + self.atoms.size[atom] - self.code_start, self.code_end - address)
                if max_distance + self.margin < self.thunk_free_range:
                    continue
                for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                    branch_address: i64 = address + self.relocs.offset[reloc]
                    if self.branch_ranges[self.relocs.kind[reloc]] and self.needs_thunk(atom, reloc, branch_address):
                        self.uses_thunk[reloc] = True
                        self.island_by_reloc[reloc] = self.find_nearest_island(branch_address)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_tentative_address(self, atom: AtomId) -> i64:
        return self.section_addresses[self.atoms.output_section[atom]] + self.atoms.output_offset[atom]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def needs_thunk(self, atom: AtomId, reloc: RelocId, branch_address: i64) -> bool:
        referent: Referent = get_direct_referent(self, reloc)
        referent_atom: AtomId = resolve_replacement(self, get_referent_atom(self, referent))
        referent_offset: i64 = get_referent_offset(self, referent) + self.relocs.addend[reloc]
        distance: i64 = self.get_tentative_address(referent_atom) + referent_offset - branch_address
        if referent_atom and max(distance, -distance) + self.margin >= self.branch_ranges[self.relocs.kind[reloc]]:
            return True
        is_thumb_destination: bool = referent_offset & 1 != 0 or self.symbols.flags[max(referent, 0)] & THUMB != 0
        return needs_interworking_thunk(self, atom, reloc, is_thumb_destination, self.has_blx)

    @cython.cfunc
    @cython.nogil
    def find_nearest_island(self, address: i64) -> i64:
        island: i64 = find_floor_index(self.islands.address, 1, self.islands.count - 1, address)
        is_next_nearer: bool = self.islands.address[island + 1] - address < address - self.islands.address[island]
        return island + 1 if is_next_nearer else island

    def plan_thunks(self, kind: i64) -> Thunks:
        """Return a thunk for each distinct island and destination among the marked branches of `kind`."""
        marked_relocs: RelocIds = find_nonzero_rows(self.uses_thunk, len(self.uses_thunk))
        thunks: Thunks = Thunks(len(marked_relocs))
        branches: SortBuffer = SortBuffer(len(marked_relocs))
        branch_count: i64 = 0
        for index in range(len(marked_relocs)):
            reloc: RelocId = marked_relocs[index]
            if self.relocs.kind[reloc] == kind:
                island: i64 = self.island_by_reloc[reloc]
                branches.keys[branch_count] = island << 32 | get_direct_referent(self, reloc) & MASK32
                branches.items[branch_count] = reloc
                branch_count += 1
        sort_rows(branches, 0, branch_count)
        thunk: i64 = 0
        for index in range(branch_count):
            reloc = branches.items[index]
            is_new_key: bool = not index or branches.keys[index] != branches.keys[index - 1]
            if is_new_key or self.relocs.addend[reloc] != thunks.addend[thunk]:
                thunk = thunks.extend(1)
                thunks.island[thunk], thunks.addend[thunk] = self.island_by_reloc[reloc], self.relocs.addend[reloc]
                thunks.referent[thunk] = get_direct_referent(self, reloc)
                thunks.original_referent[thunk] = self.relocs.referent[reloc]
            self.thunk_by_reloc[reloc] = thunk
        return thunks

    def create_thunk_atoms(self, ctx: LinkContext, kind: i64, thunks: Thunks) -> None:
        """Create an atom and a symbol for each of `thunks`, from the template for the relocation `kind`."""
        section = add_synthetic_section(ctx, "__TEXT", "__text", CODE_FLAGS)
        template = ctx.target.thunk_templates[kind]
        first_atom: AtomId = instantiate_template(ctx, section, template, thunks.referent[1 : thunks.count]).start
        symbol_flags: i64 = THUMB if is_thumb_branch(kind) else 0
        add_suffixed_symbols(ctx, first_atom, thunks.original_referent[1 : thunks.count], b".island", symbol_flags)
        for thunk in range(1, thunks.count):
            atom: AtomId = first_atom + thunk - 1
            thunks.atom[thunk] = atom
            self.atoms.output_section[atom] = self.islands.output_section[thunks.island[thunk]]
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                self.relocs.addend[reloc] += thunks.addend[thunk]

    def redirect_branches(self, kind: i64, thunks: Thunks) -> None:
        """Make each marked branch of `kind` refer to its atom in `thunks`."""
        thumb_bit: i64 = 1 if is_thumb_branch(kind) else 0
        for reloc in range(len(self.uses_thunk)):
            if self.uses_thunk[reloc] and self.relocs.kind[reloc] == kind:
                self.relocs.referent[reloc] = -thunks.atom[self.thunk_by_reloc[reloc]]
                self.relocs.indirection[reloc], self.relocs.addend[reloc] = DIRECT, thumb_bit

    def insert_thunks(self, section_index: i64, atoms: AtomIds, thunk_tables: list[Thunks]) -> AtomIds:
        """Return the `atoms` of an output section, with the thunks of each island at its insertion index."""
        merged_atoms: AtomIds = allocate_i32s(len(atoms) + sum([thunks.count for thunks in thunk_tables]))
        merged_count: i64 = 0
        copy_start: i64 = 0
        for island in range(1, self.islands.count):
            if self.islands.output_section[island] == section_index:
                copy_end: i64 = self.islands.insertion_index[island]
                merged_atoms[merged_count : merged_count + copy_end - copy_start] = atoms[copy_start:copy_end]
                merged_count += copy_end - copy_start
                copy_start = copy_end
                for thunks in thunk_tables:
                    merged_count = append_island_thunks(merged_atoms, merged_count, thunks, island)
        return memoryview(merged_atoms)[:merged_count]


def append_island_thunks(atoms: AtomIds, atom_count: i64, thunks: Thunks, island: i64) -> i64:
    """Append the `thunks` of `island` to the first `atom_count` items of `atoms`, and return the new count."""
    for thunk in range(1, thunks.count):
        if thunks.island[thunk] == island:
            atoms[atom_count] = thunks.atom[thunk]
            atom_count += 1
    return atom_count
