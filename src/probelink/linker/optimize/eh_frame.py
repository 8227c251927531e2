"""Accessors for the CIEs and FDEs of __eh_frame. Each record is one atom."""

import cython

from probelink.columns.types import i64
from probelink.formats.macho.constants import UNWIND_MODE_MASK
from probelink.linker.model.ids import AtomId, SectionId, UnwindId
from probelink.linker.model.tables import DEAD, LIVE, SPLIT_EH_FRAME, Tables


@cython.cfunc
@cython.inline
@cython.nogil
def is_eh_frame(tables: Tables, section: SectionId) -> bool:
    return tables.section_kinds.split_mode[tables.sections.kind[section]] == SPLIT_EH_FRAME


@cython.cfunc
@cython.inline
@cython.nogil
def get_cie(tables: Tables, fde: AtomId) -> AtomId:
    """Return the CIE of `fde`, which is the referent of its first relocation."""
    return -tables.relocs.referent[tables.atoms.first_reloc[fde]]


@cython.cfunc
@cython.inline
@cython.nogil
def needs_fde(tables: Tables, entry: UnwindId, dwarf_mode: i64, uses_compact_unwind: bool) -> bool:
    """Return whether `entry` has no usable compact encoding. `dwarf_mode` is the mode that defers to an FDE."""
    mode: i64 = tables.unwind_entries.encoding[entry] & UNWIND_MODE_MASK
    return not uses_compact_unwind or mode in (0, dwarf_mode)


@cython.cfunc
@cython.nogil
def mark_eh_frame_dead(tables: Tables) -> None:
    """Mark every CIE and FDE dead."""
    for section in range(1, tables.sections.count):
        if is_eh_frame(tables, section):
            for atom in range(tables.sections.first_atom[section], tables.sections.atom_end[section]):
                tables.atoms.state[atom] = DEAD


@cython.cfunc
@cython.nogil
def mark_fde_live(tables: Tables, fde: AtomId) -> None:
    """Mark `fde` and its CIE live, unless `fde` is the null atom."""
    if fde:
        cie: AtomId = get_cie(tables, fde)
        tables.atoms.state[fde] = tables.atoms.state[cie] = LIVE
