"""Encodes the fixup chains of an image without dyld, which its startup code finds through __TEXT,__chain_starts."""

from struct import Struct

import cython

from probelink.columns.arrays import allocate_u8s, pack_i64s
from probelink.columns.types import MASK32, I64s, U8s, i64
from probelink.columns.unaligned import store32, store64
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import S_REGULAR
from probelink.formats.macho.fixup_constants import (
    DYLD_CHAINED_PTR_32_FIRMWARE,
    DYLD_CHAINED_PTR_64_OFFSET,
    DYLD_CHAINED_PTR_ARM64E_KERNEL,
    DYLD_CHAINED_STARTS_USE_VM_OFFSET,
)
from probelink.linker.arch.relocations import POINTER
from probelink.linker.context import timed_pass
from probelink.linker.linkedit.chained_pointers import NEXT_SHIFT, PLAIN_STRIDE, can_encode_rebase, encode_rebase
from probelink.linker.linkedit.fixups import Fixups
from probelink.linker.model.accessors import get_direct_referent, get_referent_atom
from probelink.linker.model.ids import AtomId, AtomIds
from probelink.linker.model.tables import Tables
from probelink.linker.sections import get_or_create_output_section
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.linkedit.chain_errors import format_input_location
lazy from probelink.linker.model.segments import OutputSection

STARTS_HEADER = Struct("<2I")  # pointer_format, starts_count
START_SIZE, SECTION_P2ALIGN = 4, 2
FIRMWARE32_TARGET_BITS = 26  # in dyld_chained_ptr_32_firmware_rebase, whose `next` field follows the target
NEXT_FIELD_BITS = {DYLD_CHAINED_PTR_32_FIRMWARE: 6, DYLD_CHAINED_PTR_64_OFFSET: 12, DYLD_CHAINED_PTR_ARM64E_KERNEL: 11}


def select_pointer_format(tables: Tables) -> int:
    if tables.word_size == 4:
        return DYLD_CHAINED_PTR_32_FIRMWARE
    return DYLD_CHAINED_PTR_ARM64E_KERNEL if tables.signs_pointers else DYLD_CHAINED_PTR_64_OFFSET


def get_max_distance(tables: Tables) -> int:
    """Return the largest distance in bytes between two consecutive pointers of a chain."""
    return ((1 << NEXT_FIELD_BITS[select_pointer_format(tables)]) - 1) * PLAIN_STRIDE


def get_starts_section(ctx: LinkContext) -> OutputSection:
    return get_or_create_output_section(ctx, "__TEXT", "__chain_starts", S_REGULAR)


@timed_pass
def add_chain_starts_section(ctx: LinkContext) -> None:
    """Reserve __chain_starts. The size is an upper bound, because a chain may continue in the next section."""
    chain_count = sum([count_chains(ctx.tables, section.atoms) for section in ctx.output_sections[1:]])
    section = get_starts_section(ctx)
    section.size, section.p2align = STARTS_HEADER.size + START_SIZE * chain_count, SECTION_P2ALIGN
    section.chain_starts_kind = ctx.options.chain_starts
    section.render_contents = bytes  # `SectionChainsEncoder` replaces this once the addresses are known


def count_chains(tables: Tables, atoms: AtomIds) -> int:
    """Return the number of chains for the `atoms` of one output section, whose offsets must be assigned."""
    max_distance: i64 = get_max_distance(tables)
    chain_count: i64 = 0
    previous_offset: i64 = 0
    with cython.nogil:
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                is_pointer: bool = tables.relocs.kind[reloc] == POINTER
                if is_pointer and get_referent_atom(tables, get_direct_referent(tables, reloc)):
                    offset: i64 = tables.atoms.output_offset[atom] + tables.relocs.offset[reloc]
                    chain_count += not chain_count or offset - previous_offset > max_distance
                    previous_offset = offset
    return chain_count


@cython.final
@cython.cclass
class SectionChainsEncoder(Tables):
    fixups: Fixups
    max_distance: i64
    target_base: i64  # the address to which the target of a rebase is relative

    def __init__(self, tables: Tables, fixups: Fixups) -> None:
        self.share_tables(tables)
        self.fixups, self.max_distance, self.target_base = fixups, get_max_distance(tables), 0

    def encode_starts(self, ctx: LinkContext, layout: Layout) -> None:
        """Set the contents of __chain_starts, whose offsets are relative to the start of its segment."""
        section = get_starts_section(ctx)
        [base_segment] = [segment for segment in layout.segments if segment.name == section.segment_name]
        uses_addresses = ctx.options.chain_starts == DYLD_CHAINED_STARTS_USE_VM_OFFSET
        segment_offsets: I64s = pack_i64s(
            [
                segment.address - base_segment.address
                if uses_addresses
                else segment.file_offset - base_segment.file_offset
                for segment in layout.segments
            ]
        )
        self.target_base = base_segment.address if self.word_size == 8 else 0
        contents: U8s = allocate_u8s(section.size)
        chain_count: i64 = 0
        for fixup in range(1, self.fixups.count):
            start: i64 = segment_offsets[self.fixups.segment_index[fixup]] + self.fixups.offset[fixup]
            if start % PLAIN_STRIDE or not 0 <= start <= MASK32 or not self.has_encodable_target(fixup):
                address = layout.segments[self.fixups.segment_index[fixup]].address + self.fixups.offset[fixup]
                raise create_unencodable_error(ctx, layout, address)
            if fixup == 1 or not self.get_distance_to_next(fixup - 1):
                store32(contents, STARTS_HEADER.size + START_SIZE * chain_count, start)
                chain_count += 1
        encoded_section = STARTS_HEADER.pack(select_pointer_format(self), chain_count)
        encoded_section += bytes(contents)[STARTS_HEADER.size :]
        section.render_contents = lambda: encoded_section

    @cython.cfunc
    @cython.nogil
    def get_signing(self, fixup: i64) -> i64:
        return self.fixups.signing[fixup] if self.signs_pointers else 0

    @cython.cfunc
    @cython.nogil
    def has_encodable_target(self, fixup: i64) -> bool:
        target: i64 = self.fixups.addend[fixup] - self.target_base
        if self.word_size == 4:
            return target >> FIRMWARE32_TARGET_BITS == 0
        return can_encode_rebase(self.signs_pointers, target, self.get_signing(fixup))

    @cython.cfunc
    @cython.nogil
    def get_distance_to_next(self, fixup: i64) -> i64:
        """Return the distance in bytes from `fixup` to the next fixup, or 0 if `fixup` ends its chain."""
        if fixup + 1 == self.fixups.count or self.fixups.segment_index[fixup + 1] != self.fixups.segment_index[fixup]:
            return 0
        distance: i64 = self.fixups.offset[fixup + 1] - self.fixups.offset[fixup]
        return distance if distance <= self.max_distance else 0

    def write_chains(self, layout: Layout, image: U8s) -> None:
        """Overwrite each pointer in `image` with its chained fixup. The atoms must be written already."""
        segment_offsets: I64s = pack_i64s([segment.file_offset for segment in layout.segments])
        with cython.nogil:
            for fixup in range(1, self.fixups.count):
                file_offset: i64 = segment_offsets[self.fixups.segment_index[fixup]] + self.fixups.offset[fixup]
                target: i64 = self.fixups.addend[fixup] - self.target_base
                next_field: i64 = self.get_distance_to_next(fixup) // PLAIN_STRIDE
                if self.word_size == 4:
                    store32(image, file_offset, target | next_field << FIRMWARE32_TARGET_BITS)
                else:
                    rebase: i64 = encode_rebase(self.signs_pointers, target, self.get_signing(fixup))
                    store64(image, file_offset, rebase | next_field << NEXT_SHIFT)


def create_unencodable_error(ctx: LinkContext, layout: Layout, address: int) -> ProbelinkError:
    target_range = "below 64 MiB" if ctx.target.word_size == 4 else "in range above __TEXT"
    return ProbelinkError(
        f"{format_input_location(ctx, layout, address)}: the pointer at {address:#x} cannot be in __chain_starts, "
        f"where it must be aligned to 4 bytes, lie within 4 GiB above __TEXT and have a target {target_range}"
    )
