"""Keeps data reachable in an image that is larger than the range of a PC-relative reference."""

import cython

from probelink.columns.types import U8s, i64
from probelink.formats.macho.constants import S_ZEROFILL
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom
from probelink.linker.model.ids import AtomId
from probelink.linker.model.selection import create_mask
from probelink.linker.model.tables import GOT_IF_BOUND, LIVE, VIA_GOT, Tables
from probelink.linker.sections import HUGE_SECTION_NAME, get_or_create_output_section
lazy from probelink.linker.context import LinkContext

MAX_NEAR_ATOM_SIZE = 1 << 20


@timed_pass
def move_huge_zero_fill(ctx: LinkContext) -> None:
    """Move the large zero-fill atoms of __DATA to __huge, which is its last section, as ld64 does on x86_64."""
    tables: Tables = ctx.tables
    huge_section = get_or_create_output_section(ctx, "__DATA", HUGE_SECTION_NAME, S_ZEROFILL)
    zero_fill_sections = [
        section.index
        for section in ctx.output_sections
        if section.type == S_ZEROFILL and section.segment_name == huge_section.segment_name
    ]
    is_zero_fill: U8s = create_mask(zero_fill_sections, len(ctx.output_sections))
    huge_index: i64 = huge_section.index
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            if is_zero_fill[tables.atoms.output_section[atom]] and tables.atoms.size[atom] > MAX_NEAR_ATOM_SIZE:
                tables.atoms.output_section[atom] = huge_index
    keep_got_loads(tables, create_mask([huge_index], len(ctx.output_sections)))


@timed_pass
def keep_got_loads_of_distant_segments(ctx: LinkContext) -> None:
    """Keep the GOT loads of the atoms that -segaddr puts out of range of __TEXT."""
    addresses = ctx.options.segment_addresses
    text_address = addresses.get("__TEXT", ctx.options.image_base or ctx.options.pagezero_size or 0)
    distant_sections = [
        section.index
        for section in ctx.output_sections
        if abs(addresses.get(section.segment_name, text_address) - text_address) >= ctx.target.data_reference_range
    ]
    keep_got_loads(ctx.tables, create_mask(distant_sections, len(ctx.output_sections)))


def keep_got_loads(tables: Tables, is_distant: U8s) -> None:
    """Prevent the relaxation of each GOT load from a near atom to a distant one. `is_distant` is by output section."""
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            if tables.atoms.state[atom] != LIVE or is_distant[tables.atoms.output_section[atom]]:
                continue
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                if tables.relocs.indirection[reloc] == GOT_IF_BOUND:
                    referent_atom: AtomId = get_referent_atom(tables, tables.relocs.referent[reloc])
                    if is_distant[tables.atoms.output_section[referent_atom]]:
                        tables.relocs.indirection[reloc] = VIA_GOT
