"""The atom order that the ordering algorithms build incrementally."""

lazy from collections.abc import Iterable

from probelink.columns.arrays import allocate_u8s, pack_i32s
from probelink.formats.macho import constants as macho
from probelink.linker.layout.ordering.queries import find_cold_atoms, mark_output_sections, reorder_section_atoms
from probelink.linker.layout.segments import lay_out_segments, measure_sections
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import LIVE, SPLIT_EH_FRAME
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import ImageProperties
lazy from probelink.linker.model.ids import AtomId

# The other types are pointer tables, such as initializers, whose order is significant or is defined by the linker.
MOVABLE_SECTION_TYPES = (
    macho.S_REGULAR,
    macho.S_COALESCED,
    macho.S_ZEROFILL,
    macho.S_CSTRING_LITERALS,
    macho.S_THREAD_LOCAL_REGULAR,
    macho.S_THREAD_LOCAL_ZEROFILL,
)


class AtomOrder:
    """The atoms to move to the start and to the end of their output sections. The dictionaries are ordered sets."""

    def __init__(self, ctx: LinkContext, image: ImageProperties) -> None:
        self.ctx, self.image = ctx, image
        self.leading_atoms: dict[AtomId, None] = {}
        self.cold_atoms = find_cold_atoms(ctx.tables)
        self._trailing_atoms: dict[AtomId, None] | None = None  # built on first use, since most links do not need it

    @property
    def trailing_atoms(self) -> dict[AtomId, None]:
        """The atoms that end their sections, initially the cold ones. `leading_atoms` takes precedence."""
        if self._trailing_atoms is None:
            self._trailing_atoms = dict.fromkeys(self.cold_atoms)
        return self._trailing_atoms

    def is_movable(self, atom: AtomId) -> bool:
        tables = self.ctx.tables
        section = tables.atoms.section[atom]
        if tables.atoms.state[atom] != LIVE or not tables.sections.object[section]:
            return False
        is_eh_frame = tables.section_kinds.split_mode[tables.sections.kind[section]] == SPLIT_EH_FRAME
        output_section = self.ctx.output_sections[tables.atoms.output_section[atom]]
        return output_section.type in MOVABLE_SECTION_TYPES and not is_eh_frame

    def add_leading_atoms(self, atoms: Iterable[AtomId]) -> None:
        """Append `atoms` to `leading_atoms`. An atom that is already present keeps its position."""
        self.leading_atoms.update(dict.fromkeys(atoms))

    def add_trailing_atoms(self, atoms: Iterable[AtomId]) -> None:
        """Append `atoms` to `trailing_atoms`. An atom that is already present moves to the end."""
        for atom in atoms:
            self.trailing_atoms[atom] = self.trailing_atoms.pop(atom, None)

    def reorder_sections(self) -> None:
        """Apply the current order to the atom lists of the output sections."""
        tables, output_sections = self.ctx.tables, self.ctx.output_sections
        leading_atoms, trailing_atoms = pack_i32s(list(self.leading_atoms)), self.cold_atoms
        if self.leading_atoms or self._trailing_atoms is not None:
            trailing_atoms = pack_i32s([atom for atom in self.trailing_atoms if atom not in self.leading_atoms])
        needs_reordering = allocate_u8s(len(output_sections))
        mark_output_sections(tables, leading_atoms, needs_reordering)
        mark_output_sections(tables, trailing_atoms, needs_reordering)
        for section_index in find_nonzero_rows(needs_reordering, len(needs_reordering)):
            section = output_sections[section_index]
            section.atoms = reorder_section_atoms(tables, section_index, section.atoms, leading_atoms, trailing_atoms)

    def update_tentative_layout(self) -> None:
        """Assign the section addresses and the atom offsets that result from the current order."""
        self.reorder_sections()
        measure_sections(self.ctx)
        lay_out_segments(self.ctx, self.image)
