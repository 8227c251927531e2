"""Reports the fixups that are not aligned to the pointer size, for -unaligned_pointers."""

from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.linkedit.fixups import collect_fixups
lazy from probelink.linker.layout.image_layout import Layout


@timed_pass
def check_pointer_alignment(ctx: LinkContext, layout: Layout) -> None:
    """Warn about each unaligned pointer that is rebased or bound, or raise ProbelinkError, as the option requests."""
    fixups, word_size, atoms = collect_fixups(ctx, layout), ctx.target.word_size, ctx.tables.atoms
    addresses = {
        layout.segments[fixups.segment_index[fixup]].address + offset
        for fixup, offset in enumerate(memoryview(fixups.offset)[: fixups.count])
        if offset % word_size
    }
    if not addresses:
        return
    messages = {
        address: f"{ctx.format_location(atom, offset)}: the pointer at {address:#x} is not aligned to {word_size} bytes"
        for section in layout.sections
        for atom in section.atoms
        for offset in ctx.tables.relocs.offset[atoms.first_reloc[atom] : atoms.reloc_end[atom]]
        if (address := atoms.address[atom] + offset) in addresses
    }
    if ctx.options.unaligned_pointer_policy == "error":
        ctx.report_errors(list(messages), messages.__getitem__)
    for message in messages.values():
        ctx.warn(message)
