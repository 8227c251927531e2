"""Resolves the options that set addresses, alignments and protections, within the limits of the kernel and dyld.

Build systems pass the same options for every file type and architecture. A value that cannot apply is therefore
adjusted or ignored, with a warning.
"""

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.linker.arch.targets import Target
from probelink.linker.options.settings import Options

MIN_PAGE_SIZE = 0x1000
DEFAULT_PAGEZERO_SIZE_64 = 1 << 32


def resolve_memory_layout(options: Options, target: Target) -> None:
    """Resolve the settings of this module. The fixup format and `options.encryptable` must be resolved already."""
    adjust_segment_alignment(options, target)
    adjust_stack_size(options, target)
    adjust_image_base(options)
    if options.pagezero_size is not None:
        adjust_pagezero_size(options, target)
    if options.pagezero_size is None:
        set_default_pagezero_size(options, target)
    if not target.has_separate_max_protection:
        limit_max_protections(options, target)


def is_dynamic_executable(options: Options) -> bool:
    return options.filetype == macho.MH_EXECUTE and options.uses_dyld


def adjust_segment_alignment(options: Options, target: Target) -> None:
    """Raise the segment alignment to the size of the pages that the kernel maps and decrypts."""
    min_alignment = target.page_size if options.encryptable else target.min_page_size
    if options.uses_dyld and options.filetype != macho.MH_OBJECT and options.segment_alignment < min_alignment:
        options.segment_alignment = min_alignment
        options.warnings.append(f"-segalign is raised to {min_alignment:#x}, the page size of {target.name}")


def adjust_stack_size(options: Options, target: Target) -> None:
    if options.stack_size and options.filetype != macho.MH_EXECUTE:
        options.warnings.append("-stack_size has no effect: the output is not an executable")
        return
    options.stack_size += -options.stack_size % target.page_size
    if options.stack_size >> 8 * target.word_size and not options.unix_thread:  # __UNIXSTACK has its own check
        raise ProbelinkError(f"-stack_size {options.stack_size:#x} exceeds the address space of {target.name}")


def adjust_image_base(options: Options) -> None:
    if options.uses_dyld and options.image_base == 0:  # as in ld64, 0 selects the default, which follows __PAGEZERO
        options.image_base = None
    if options.image_base and (options.chained_fixups or (is_dynamic_executable(options) and options.pie)):
        options.image_base = None
        reason = "has chained fixups" if options.chained_fixups else "is a position-independent executable"
        options.warnings.append(f"-image_base has no effect: the output {reason}")
    if options.image_base and options.image_base % options.segment_alignment:
        options.image_base += -options.image_base % options.segment_alignment
        options.warnings.append(f"-image_base is rounded up to {options.image_base:#x}, a multiple of the page size")


def adjust_pagezero_size(options: Options, target: Target) -> None:
    """Round the value of -pagezero_size to whole pages, or reset it to None if the output requires the default."""
    requested_size = options.pagezero_size or 0
    size = requested_size - requested_size % MIN_PAGE_SIZE
    options.pagezero_size = size = size + -size % options.segment_alignment
    if not is_dynamic_executable(options) or size == get_default_pagezero_size(options, target):
        return
    if target.requires_full_pagezero and size < DEFAULT_PAGEZERO_SIZE_64:
        reason = f"the kernel requires 4 GiB on {target.name}"
    elif options.platform in (macho.PLATFORM_IOS, macho.PLATFORM_TVOS):
        reason = "the platform requires the default size"
    elif options.chained_fixups and size > DEFAULT_PAGEZERO_SIZE_64:
        reason = "the maximum with chained fixups is 4 GiB"
    else:
        return
    options.pagezero_size = None
    options.warnings.append(f"-pagezero_size {requested_size:#x} has no effect: {reason}")


def get_default_pagezero_size(options: Options, target: Target) -> int:
    return DEFAULT_PAGEZERO_SIZE_64 if target.word_size == 8 else options.segment_alignment


def set_default_pagezero_size(options: Options, target: Target) -> None:
    """Set the size of __PAGEZERO, which shrinks to end at a lower -image_base."""
    default_size = get_default_pagezero_size(options, target)
    options.pagezero_size = default_size if options.image_base is None else min(default_size, options.image_base)


def limit_max_protections(options: Options, target: Target) -> None:
    """Make the maximum protection of each -segprot segment equal to its initial protection, as ld64 does."""
    for segment_name, (max_protection, initial_protection) in options.segment_protections.items():
        if max_protection != initial_protection:
            options.segment_protections[segment_name] = initial_protection, initial_protection
            options.warnings.append(
                f"-segprot {segment_name}: on {target.name}, the maximum protection is always the initial protection"
            )
