"""Encodes the local relocations with which a position-independent image that does not use dyld rebases itself."""

import cython

from probelink.columns.arrays import allocate_u8s, pack_i64s
from probelink.columns.types import I64s, U8s, i64
from probelink.columns.unaligned import store32
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import VM_PROT_WRITE
from probelink.formats.macho.relocations import R_LENGTH_SHIFT, R_SECOND_WORD, RELOCATION_SIZE
from probelink.linker.linkedit.fixups import Fixups
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

MAX_R_ADDRESS = 0x7FFF_FFFF


def get_relocation_base(ctx: LinkContext, layout: Layout) -> int:
    """Return the address that r_address is relative to, by the rules of Apple's ld64."""
    options = ctx.options
    if ctx.target.relocates_from_writable_segment:
        return next((segment.address for segment in layout.segments if segment.initial_protection & VM_PROT_WRITE), 0)
    if options.preload or options.image_base is not None:
        return layout.image_base
    return (options.pagezero_size or 0) if ctx.target.word_size == 8 else 0


def encode_local_relocations(ctx: LinkContext, layout: Layout, fixups: Fixups) -> memoryview:
    relocation_base = get_relocation_base(ctx, layout)
    segment_offsets: I64s = pack_i64s([segment.address - relocation_base for segment in layout.segments])
    section_addresses: I64s = pack_i64s([section.address for section in layout.sections])
    r_length: i64 = ctx.target.word_p2align
    buffer: U8s = allocate_u8s((fixups.count - 1) * RELOCATION_SIZE)
    with cython.nogil:
        for fixup in range(1, fixups.count):
            r_address: i64 = segment_offsets[fixups.segment_index[fixup]] + fixups.offset[fixup]
            if not 0 <= r_address <= MAX_R_ADDRESS:
                raise ProbelinkError(
                    f"local relocation: r_address {r_address:#x} is out of range; "
                    "-pie without dyld requires every pointer to be within 2 GiB above the relocation base"
                )
            # r_symbolnum is the 1-based number of the section that contains the pointer's target.
            r_symbolnum: i64 = len(section_addresses)
            while r_symbolnum > 1 and section_addresses[r_symbolnum - 1] > fixups.addend[fixup]:
                r_symbolnum -= 1
            entry_offset: i64 = (fixup - 1) * RELOCATION_SIZE
            store32(buffer, entry_offset, r_address)
            store32(buffer, entry_offset + R_SECOND_WORD, r_symbolnum | r_length << R_LENGTH_SHIFT)
    return memoryview(buffer)
