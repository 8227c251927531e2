"""Orders segments and sections, and assigns their addresses and file offsets."""

lazy from itertools import pairwise

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.releases import FALL_2025, get_epoch
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.layout.addresses import assign_atom_offsets, compute_live_size
from probelink.linker.layout.image_layout import ImageProperties, Layout
from probelink.linker.layout.limits import (
    check_file_offset,
    check_sections,
    check_segment_count,
    check_segment_end,
    check_thread_local_size,
)
from probelink.linker.layout.load_commands import LinkeditLayout, encode_header_and_commands, list_mapped_segments
from probelink.linker.model.segments import OutputSection, Segment
from probelink.linker.sections import (
    HUGE_SECTION_NAME,
    get_or_create_output_section,
    get_segment_protections,
    is_unencrypted_section,
)

MAXPATHLEN = 1024
DEFAULT_SEGMENT_ORDER = ("__TEXT", "__TEXT_EXEC", "__DATA_CONST", "__AUTH_CONST", "__AUTH", "__DATA")
THREAD_LOCAL_DATA_TYPES = (macho.S_THREAD_LOCAL_REGULAR, macho.S_THREAD_LOCAL_ZEROFILL)

# Sections are sorted by rank, then by first appearance. Code is contiguous, to keep branches short. The thread-local
# template is contiguous too. Zero-fill sections are last, because they occupy no space in the file.
CODE_RANK, DEFAULT_RANK, UNENCRYPTED_RANK, HUGE_RANK = 1, 7, 12, 17
RANK_BY_NAME = {
    "__text": 0,
    "__stubs": 2,
    "__auth_stubs": 2,
    "__picsymbolstub4": 2,
    "__stub_helper": 3,
    "__objc_stubs": 4,
    "__init_offsets": 5,
    "__auth_got": 4,
    "__got": 5,
    "__nl_symbol_ptr": 5,
    "__la_symbol_ptr": 6,
    "__auth_ptr": 6,
    "__gcc_except_tab": 9,
    "__unwind_info": 10,
    "__eh_frame": 11,
    # In continuous mode, LLVM's profile runtime maps whole pages over the counters, up to the page-aligned records.
    "__llvm_prf_cnts": 9,
    "__llvm_prf_data": 10,
}
RANK_BY_TYPE = {
    macho.S_DTRACE_DOF: 8,
    macho.S_THREAD_LOCAL_REGULAR: 13,
    macho.S_THREAD_LOCAL_ZEROFILL: 14,
    macho.S_ZEROFILL: 15,
    macho.S_GB_ZEROFILL: 16,
}


def round_up(value: int, alignment: int) -> int:
    return value + -value % alignment


@timed_pass
def measure_sections(ctx: LinkContext) -> None:
    """Compute the offset of each atom in its output section, and the size and alignment of each section."""
    sections = [section for section in ctx.output_sections[1:] if not section.render_contents]
    for section in sections:
        section.size, p2align = assign_atom_offsets(ctx.tables, section.atoms)
        # These sections contain pointers, regardless of the alignment that their atoms declare.
        if section.type == macho.S_THREAD_LOCAL_VARIABLES or section.name == "__eh_frame":
            p2align = max(p2align, ctx.target.word_p2align)
        section.p2align = max(p2align, ctx.options.section_alignments.get((section.segment_name, section.name), 0))
    # Each thread's copy of the thread-local template has only the alignment of the template's first section.
    template_sections = [section for section in sections if section.type in THREAD_LOCAL_DATA_TYPES]
    template_p2align = max([section.p2align for section in template_sections], default=0)
    for section in template_sections:
        section.p2align = template_p2align


def get_section_rank(ctx: LinkContext, section: OutputSection) -> tuple[int, int, int]:
    """Return the sort key of `section` in its segment. A rank that the system requires overrides -section_order."""
    if is_unencrypted_section(ctx, section.segment_name, section.name) and not section.is_zerofill:
        return UNENCRYPTED_RANK, 0, 0
    if section.name == HUGE_SECTION_NAME and section.type == macho.S_ZEROFILL:
        return HUGE_RANK, 0, 0
    requested_order = ctx.options.section_orders.get(section.segment_name, [])
    requested_index = requested_order.index(section.name) if section.name in requested_order else len(requested_order)
    name_rank = RANK_BY_NAME.get(section.name, CODE_RANK if section.is_code else DEFAULT_RANK)
    type_rank = RANK_BY_TYPE.get(section.type, 0)
    has_required_rank = section.is_zerofill or section.type in THREAD_LOCAL_DATA_TYPES
    return type_rank if has_required_rank else 0, requested_index, type_rank or name_rank


def select_output_sections(ctx: LinkContext, image: ImageProperties) -> list[OutputSection]:
    """Return the output sections that have contents or that a boundary symbol refers to."""
    boundary_regions = {region for _, region in image.boundaries.values()}
    sections = [
        section
        for section in ctx.output_sections[1:]
        if len(section.atoms) or section.render_contents or section in boundary_regions
    ]
    if ctx.options.uses_dyld and all(section.segment_name != "__TEXT" for section in sections):
        # LLVM's tools derive segment indexes from the sections, and crash on the fixups if __TEXT has no section.
        text_section = get_or_create_output_section(ctx, "__TEXT", "__text", macho.S_REGULAR)
        if text_section not in sections:
            sections.append(text_section)
    check_sections(sections, ctx.target.word_size)
    return sections


def list_segment_names(ctx: LinkContext, image: ImageProperties, sections: list[OutputSection]) -> list[str]:
    """Return the names of the output's segments, in order."""
    options = ctx.options
    used_names = [section.segment_name for section in sections]
    used_names += [region for _, region in image.boundaries.values() if isinstance(region, str)]
    if options.filetype == macho.MH_EXECUTE and options.pagezero_size:
        used_names.append("__PAGEZERO")
    leading_names = ["__PAGEZERO"]
    if not options.preload:  # __TEXT contains the Mach-O header, so it must exist and precede the other contents
        used_names.append("__TEXT")
        leading_names.append("__TEXT")
    check_segment_count(len({*used_names, "__LINKEDIT"}))
    ordered_names = dict.fromkeys([*leading_names, *options.segment_order, *DEFAULT_SEGMENT_ORDER, *used_names])
    return [name for name in ordered_names if name in used_names and name != "__LINKEDIT"] + ["__LINKEDIT"]


def create_segments(ctx: LinkContext, image: ImageProperties) -> list[Segment]:
    sections = select_output_sections(ctx, image)
    segments = [Segment(name) for name in list_segment_names(ctx, image, sections)]
    for segment in segments:
        segment.sections = [section for section in sections if section.segment_name == segment.name]
        segment.sections.sort(key=lambda section: get_section_rank(ctx, section))
        segment.max_protection, segment.initial_protection = get_segment_protections(ctx, segment.name)
        segment.flags = macho.SG_READ_ONLY if segment.name == "__DATA_CONST" and protects_data_const(ctx) else 0
    return segments


def protects_data_const(ctx: LinkContext) -> bool:
    """Return whether __DATA_CONST becomes read-only after its fixups. For a recent SDK, dyld requires that."""
    options = ctx.options
    return options.data_const or (options.uses_dyld and get_epoch(options.platform, options.sdk_version) >= FALL_2025)


def compute_header_size(ctx: LinkContext, layout: Layout) -> int:
    """Return the size of the header and the load commands, including padding for commands that tools add later."""
    options, padding = ctx.options, ctx.options.header_padding
    if options.pad_for_install_names:
        install_name_count = len(layout.image.dylibs) + (options.filetype == macho.MH_DYLIB)
        padding = max(padding, install_name_count * MAXPATHLEN)
    if options.startup_sort != "none":  # this replaces the slack that `extend_header_padding` would add
        padding = max(padding, MAXPATHLEN)
    header_size = len(encode_header_and_commands(ctx, layout, LinkeditLayout())) + padding
    return round_up(header_size, ctx.target.page_size) if options.encryptable else header_size


@timed_pass
def lay_out_segments(ctx: LinkContext, image: ImageProperties) -> Layout:
    """Assign the addresses and file offsets of segments and sections. The size of __LINKEDIT is set later."""
    layout = Layout(image, create_segments(ctx, image))
    layout.header_size = compute_header_size(ctx, layout)
    assign_segment_addresses(ctx, layout)
    # The encrypted range starts at a page boundary, and a startup order depends on the address of the first function.
    if not (ctx.options.preload or ctx.options.encryptable or ctx.options.startup_sort != "none"):
        extend_header_padding(ctx, layout)
    assign_file_offsets(ctx, layout)
    if thread_local_sections := [section for section in layout.sections if section.type in THREAD_LOCAL_DATA_TYPES]:
        check_thread_local_size(ctx, thread_local_sections)
    return layout


def extend_header_padding(ctx: LinkContext, layout: Layout) -> None:
    """Move the sections of __TEXT to the end of its last page, so that tools can add load commands in the slack."""
    segment = layout.text_segment
    if any(section.is_zerofill for section in segment.sections) or not any(
        section.size for section in segment.sections
    ):
        return
    address = segment.address + segment.file_size
    for section in reversed(segment.sections):
        address = (address - section.size) >> section.p2align << section.p2align
    # Assembly without .p2align relies on the first section being aligned for instructions.
    layout.header_size = (address - segment.address) >> ctx.target.instruction_p2align << ctx.target.instruction_p2align
    assign_section_addresses(ctx, segment, layout.header_size)


def assign_file_offsets(ctx: LinkContext, layout: Layout) -> None:
    options, word_size, linkedit_segment = ctx.options, ctx.target.word_size, layout.segments[-1]
    offset = round_up(layout.header_size, max(options.segment_alignment, word_size)) if options.preload else 0
    for segment in layout.segments:
        segment.file_offset = round_up(offset, word_size) if segment is linkedit_segment else offset
        for section in segment.sections:
            section.file_offset = 0 if section.is_zerofill else offset + section.address - segment.address
        offset += segment.file_size
        check_file_offset(offset)
        check_segment_end(segment, word_size)


def assign_segment_addresses(ctx: LinkContext, layout: Layout) -> None:
    options, alignment = ctx.options, ctx.options.segment_alignment
    base_segment = next(segment for segment in layout.segments if segment.name != "__PAGEZERO")
    previous_end = highest_end = 0
    for segment in layout.segments:
        is_base = segment is base_segment
        requested_address = options.segment_addresses.get(segment.name, options.image_base if is_base else None)
        if requested_address is None:
            segment.address = previous_end if options.preload and segment is not layout.segments[-1] else highest_end
        elif requested_address % alignment:
            raise ProbelinkError(
                f"segment {segment.name}: address {requested_address:#x} is not a multiple of "
                f"the segment alignment {alignment:#x}"
            )
        else:
            segment.address = requested_address
        assign_section_addresses(ctx, segment, layout.header_size if is_base and not options.preload else 0)
        if segment.name == "__PAGEZERO":
            segment.size = options.pagezero_size or 0
        previous_end = segment.address + segment.size
        highest_end = max(highest_end, previous_end)
    layout.image_base = ctx.header_section.address = base_segment.address
    if options.segment_addresses or options.image_base is not None or layout.image.entry.uses_unix_thread:
        check_segment_overlap(ctx, layout)
        if options.uses_dyld:
            sort_segments_by_address(layout, base_segment)


def check_segment_overlap(ctx: LinkContext, layout: Layout) -> None:
    segments = sorted(list_mapped_segments(ctx, layout), key=lambda segment: segment.address)
    for lower_segment, upper_segment in pairwise(segments):
        lower_end = lower_segment.address + lower_segment.size
        if lower_segment.address < 0 or lower_end > upper_segment.address:
            raise ProbelinkError(
                f"segment {upper_segment.name} cannot start at {upper_segment.address:#x}: "
                f"it overlaps segment {lower_segment.name} ({lower_segment.address:#x} to {lower_end:#x})"
            )


def sort_segments_by_address(layout: Layout, base_segment: Segment) -> None:
    """Sort the segments as dyld requires, and check that `base_segment` starts the file and __LINKEDIT ends it."""
    layout.segments.sort(key=lambda segment: segment.address)
    first_file_segment = next(segment for segment in layout.segments if segment.file_size)
    if first_file_segment is not base_segment:
        raise ProbelinkError(
            f"-segaddr: segment {first_file_segment.name} is below {base_segment.name} but is not zero-fill"
        )
    if layout.segments[-1].name != "__LINKEDIT":
        raise ProbelinkError(f"-segaddr: segment {layout.segments[-1].name} is above __LINKEDIT, which must be last")


def assign_section_addresses(ctx: LinkContext, segment: Segment, reserved_size: int) -> None:
    """Assign addresses to the sections of `segment` after its first `reserved_size` bytes, and set its sizes."""
    memory_end = file_backed_end = segment.address + reserved_size
    alignment = max(ctx.options.segment_alignment, ctx.options.segment_page_sizes.get(segment.name, 0))
    for section in segment.sections:
        if is_unencrypted_section(ctx, segment.name, section.name):
            memory_end = round_up(memory_end, ctx.target.page_size)
        section.address = round_up(memory_end, 1 << section.p2align)
        memory_end = section.address + section.size
        if not section.is_zerofill:
            file_backed_end = memory_end
    segment.size = round_up(memory_end - segment.address, alignment)
    segment.file_size = round_up(file_backed_end - segment.address, alignment)


def has_huge_data(ctx: LinkContext) -> bool:
    """Return whether the live atoms together exceed the range of a PC-relative reference."""
    return 0 < ctx.target.data_reference_range <= compute_live_size(ctx.tables)


def may_need_thunks(ctx: LinkContext, layout: Layout) -> bool:
    code_sections = [section for section in layout.sections if section.is_code]
    if not code_sections or not ctx.target.thunk_templates:
        return False
    first_section, last_section = code_sections[0], code_sections[-1]
    has_multiple_segments = first_section.segment_name != last_section.segment_name
    code_size = last_section.address + last_section.size - first_section.address
    return ctx.target.has_thumb or has_multiple_segments or 2 * code_size > min(ctx.target.branch_ranges.values())
