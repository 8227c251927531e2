"""The rules for input sections: how each kind is split into atoms, and which output section it is assigned to."""

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext
from probelink.linker.model.segments import OutputSection
from probelink.linker.model.tables import (
    SPLIT_AT_SYMBOLS,
    SPLIT_COMPACT_UNWIND,
    SPLIT_CSTRINGS,
    SPLIT_EH_FRAME,
    SPLIT_IGNORED,
    SPLIT_RECORDS,
)
from probelink.linker.options.platforms import has_feature
lazy from probelink.linker.model.ids import SectionId, SectionKindId

LITERAL_SIZES = {macho.S_4BYTE_LITERALS: 4, macho.S_8BYTE_LITERALS: 8, macho.S_16BYTE_LITERALS: 16}
POINTER_SECTION_TYPES = (
    macho.S_LITERAL_POINTERS,
    macho.S_NON_LAZY_SYMBOL_POINTERS,
    macho.S_LAZY_SYMBOL_POINTERS,
    macho.S_THREAD_LOCAL_VARIABLE_POINTERS,
    macho.S_MOD_INIT_FUNC_POINTERS,
    macho.S_MOD_TERM_FUNC_POINTERS,
)
WORDS_PER_RECORD = {"__cfstring": 4, "__objc_classrefs": 1, "__objc_selrefs": 1, "__objc_catlist": 1}
SPLIT_MODES = {
    ("__TEXT", "__eh_frame"): SPLIT_EH_FRAME,
    ("__LD", "__compact_unwind"): SPLIT_COMPACT_UNWIND,
    ("__DATA", "__llvm_addrsig"): SPLIT_IGNORED,  # ICF reads this section directly
}
PSEUDO_PROBE_SECTIONS = ("__probes", "__probe_descs")
MAX_P2ALIGN = 24
# dyld and the Objective-C runtime read these sections as arrays, so their atoms must not be padded.
ARRAY_SECTION_TYPES = (
    *POINTER_SECTION_TYPES,
    macho.S_INTERPOSING,
    macho.S_THREAD_LOCAL_VARIABLES,
    macho.S_THREAD_LOCAL_INIT_FUNCTION_POINTERS,
)
ARRAY_SECTION_NAMES = {*WORDS_PER_RECORD, "__objc_classlist", "__objc_nlclslist", "__objc_nlcatlist"}

LEGACY_SECTION_NAMES = {
    ("__TEXT", "__textcoal_nt"): ("__TEXT", "__text"),
    ("__TEXT", "__StaticInit"): ("__TEXT", "__text"),
    ("__TEXT", "__const_coal"): ("__TEXT", "__const"),
    ("__DATA", "__const_coal"): ("__DATA", "__const"),
    ("__DATA", "__datacoal_nt"): ("__DATA", "__data"),
    ("__IMPORT", "__pointers"): ("__DATA", "__nl_symbol_ptr"),
}
# Only dyld and the Objective-C runtime write to these sections, and only while they load the image.
DATA_CONST_SECTIONS = {
    *("__got", "__nl_symbol_ptr", "__const", "__cfstring", "__mod_init_func", "__mod_term_func"),
    *("__objc_classlist", "__objc_nlclslist", "__objc_catlist", "__objc_nlcatlist", "__objc_protolist"),
    *("__objc_catlist2", "__objc_imageinfo", "__auth_got", "__auth_ptr", "__const_cfobj2"),
    *("__objc_intobj", "__objc_floatobj", "__objc_doubleobj", "__objc_dataobj", "__objc_dateobj"),
    *("__objc_dictobj", "__objc_arrayobj", "__objc_arraydata"),
}
CLASS_REFERENCE_SECTIONS = ("__objc_classrefs", "__objc_superrefs", "__objc_protorefs")
HUGE_SECTION_NAME = "__huge"
# This segment is never paged in. It still has a size, because dyld rejects a section that extends past its segment.
PSEUDO_PROBE_SEGMENT = "__PSEUDO_PROBE"
SEGMENT_PROTECTIONS = {
    PSEUDO_PROBE_SEGMENT: 0,
    "__PAGEZERO": 0,
    "__TEXT": macho.VM_PROT_READ | macho.VM_PROT_EXECUTE,
    "__TEXT_EXEC": macho.VM_PROT_READ | macho.VM_PROT_EXECUTE,
    "__LINKEDIT": macho.VM_PROT_READ,
}
CODE_FLAGS = macho.S_ATTR_INSTRUCTIONS
INPUT_ONLY_ATTRIBUTES = macho.S_ATTR_EXT_RELOC | macho.S_ATTR_LOC_RELOC


def get_output_section_name(ctx: LinkContext, segment_name: str, name: str) -> tuple[str, str]:
    options = ctx.options
    if (segment_name, name) in options.section_renames:
        segment_name, name = options.section_renames[segment_name, name]
    elif (segment_name, name) in LEGACY_SECTION_NAMES:
        segment_name, name = LEGACY_SECTION_NAMES[segment_name, name]
    elif options.data_const and segment_name == "__DATA" and is_constant_after_loading(ctx, name):
        segment_name = "__DATA_CONST"
    return options.segment_renames.get(segment_name, segment_name), name


def is_constant_after_loading(ctx: LinkContext, name: str) -> bool:
    if name in CLASS_REFERENCE_SECTIONS:
        return has_feature(ctx.options, "read-only class references")
    return name in DATA_CONST_SECTIONS or (name == "__objc_selrefs" and ctx.options.const_selrefs)


def is_unencrypted_section(ctx: LinkContext, segment_name: str, name: str) -> bool:
    """Return whether the section must be outside the encrypted range, because the log tools read it from the file."""
    return name == "__oslogstring" and segment_name == "__TEXT" and bool(ctx.options.encryptable)


def get_segment_protections(ctx: LinkContext, segment_name: str) -> tuple[int, int]:
    """Return the maximum and the initial protection of the segment `segment_name`."""
    default_protection = SEGMENT_PROTECTIONS.get(segment_name, macho.VM_PROT_READ | macho.VM_PROT_WRITE)
    if ctx.options.symbol_moves and ctx.options.uses_dyld and contains_moved_code(ctx, segment_name):
        default_protection = SEGMENT_PROTECTIONS["__TEXT"]
    return ctx.options.segment_protections.get(segment_name, (default_protection, default_protection))


def contains_moved_code(ctx: LinkContext, segment_name: str) -> bool:
    """Return whether -move_to_ro_segment created the segment for code, which cannot run in a writable segment."""
    return (
        not segment_name.startswith("__DATA")
        and any(move.is_read_only and move.segment == segment_name for move in ctx.options.symbol_moves)
        and any(section.is_code and section.segment_name == segment_name for section in ctx.output_sections)
    )


def get_or_create_output_section(ctx: LinkContext, segment_name: str, name: str, flags: int | None) -> OutputSection:
    """Return the output section for an input section name, and merge `flags` into its flags unless they are None."""
    output_name = get_output_section_name(ctx, segment_name, name)
    if output_name[0] in ("__LINKEDIT", "__PAGEZERO"):
        raise ProbelinkError(f"section {segment_name},{name}: the segment {output_name[0]} cannot hold sections")
    if not (section := ctx.output_sections_by_name.get(output_name)):
        section = OutputSection(len(ctx.output_sections), *output_name, flags or 0)
        ctx.output_sections.append(section)
        ctx.output_sections_by_name[output_name] = section
    if flags is not None:
        merge_section_flags(section, flags)
    return section


def merge_section_flags(section: OutputSection, flags: int) -> None:
    if not section.has_type:
        section.flags, section.has_type = flags, True
    # Inputs of different types make the section S_REGULAR, so zero-fill inputs then take space in the file.
    section_type = section.type if flags & macho.SECTION_TYPE == section.type else macho.S_REGULAR
    section.flags = (section.flags | flags) & ~macho.SECTION_TYPE & ~INPUT_ONLY_ATTRIBUTES | section_type


def get_split_mode(ctx: LinkContext, segment_name: str, name: str, flags: int) -> tuple[int, int]:
    """Return the split mode of an input section, and its record size if that mode is SPLIT_RECORDS."""
    section_type, word_size = flags & macho.SECTION_TYPE, ctx.target.word_size
    if (segment_name, name) in SPLIT_MODES:
        return SPLIT_MODES[segment_name, name], 0
    # As in ld64, DWARF needs both the segment and the attribute. D compilers omit the latter to keep __debug_line.
    is_debug_info = flags & macho.S_ATTR_DEBUG and (segment_name == "__DWARF" or name in PSEUDO_PROBE_SECTIONS)
    if is_debug_info or segment_name == "__LLVM":
        return SPLIT_IGNORED, 0
    if section_type == macho.S_CSTRING_LITERALS:
        return SPLIT_CSTRINGS, 0
    if section_type in POINTER_SECTION_TYPES:
        return SPLIT_RECORDS, word_size
    record_size = LITERAL_SIZES.get(section_type, WORDS_PER_RECORD.get(name, 0) * word_size)
    return SPLIT_RECORDS if record_size else SPLIT_AT_SYMBOLS, record_size


def get_p2align_range(ctx: LinkContext, name: str, flags: int, split_mode: int) -> tuple[int, int]:
    """Return the lowest and the highest alignment for the atoms of an input section."""
    section_type = flags & macho.SECTION_TYPE
    if split_mode == SPLIT_EH_FRAME:  # zero padding between two records would read as the terminator
        return 0, 0
    if section_type in LITERAL_SIZES:
        return LITERAL_SIZES[section_type].bit_length() - 1, MAX_P2ALIGN
    if split_mode != SPLIT_CSTRINGS and (section_type in ARRAY_SECTION_TYPES or name in ARRAY_SECTION_NAMES):
        return ctx.target.word_p2align, ctx.target.word_p2align
    return 0, MAX_P2ALIGN


def select_output_section(ctx: LinkContext, segment_name: str, name: str, flags: int) -> OutputSection:
    """Return the output section for an input section, after applying the rules that depend on its type."""
    options, section_type = ctx.options, flags & macho.SECTION_TYPE
    keeps_name = (segment_name, name) in options.section_renames or options.filetype == macho.MH_OBJECT
    if section_type in LITERAL_SIZES and segment_name == "__TEXT" and not keeps_name:
        name, flags = "__literals", macho.S_REGULAR
    elif section_type == macho.S_CSTRING_LITERALS and not options.separate_cstring_sections:
        is_separate = name == "__objc_methname" or is_unencrypted_section(ctx, segment_name, name)
        name = "__cstring" if segment_name == "__TEXT" and not is_separate else name
    elif section_type == macho.S_MOD_INIT_FUNC_POINTERS and options.init_offsets:
        segment_name, name, flags = "__TEXT", "__init_offsets", macho.S_INIT_FUNC_OFFSETS
    elif section_type == macho.S_ZEROFILL:
        name = "__zerofill" if options.merge_zero_fill and not keeps_name else name
        flags = flags if options.zero_fill else flags & ~macho.SECTION_TYPE
    elif (segment_name, name) in LEGACY_SECTION_NAMES and section_type == macho.S_COALESCED:
        flags &= ~macho.SECTION_TYPE
    return get_or_create_output_section(ctx, segment_name, name, flags)


def add_section_kind(
    ctx: LinkContext, segment_name: str, name: str, flags: int, *, is_synthetic: bool = False
) -> SectionKindId:
    """Add a row to `SectionKinds`. A synthetic section has an output section regardless of its split mode."""
    kinds = ctx.tables.section_kinds
    kind = kinds.extend(1)
    ctx.section_names.append((segment_name, name))
    split_mode, record_size = get_split_mode(ctx, segment_name, name, flags)
    kinds.flags[kind], kinds.split_mode[kind], kinds.record_size[kind] = flags, split_mode, record_size
    kinds.min_p2align[kind], kinds.max_p2align[kind] = get_p2align_range(ctx, name, flags, split_mode)
    # `merge_objc_image_info` assigns the atoms of the image information.
    if is_synthetic or (split_mode not in (SPLIT_IGNORED, SPLIT_COMPACT_UNWIND) and name != "__objc_imageinfo"):
        output_flags = flags if is_synthetic else flags & ~macho.S_ATTR_DEBUG
        kinds.output_section[kind] = select_output_section(ctx, segment_name, name, output_flags).index
        is_literal = split_mode == SPLIT_CSTRINGS or flags & macho.SECTION_TYPE in LITERAL_SIZES
        kinds.is_literal[kind] = is_literal and (ctx.options.merge_strings or name == "__objc_methname")
    return kind


def add_synthetic_section(ctx: LinkContext, segment_name: str, name: str, flags: int) -> SectionId:
    """Add a row to `Sections` for atoms that the linker creates. The rules for input sections apply to it."""
    section = ctx.tables.sections.extend(1)
    ctx.tables.sections.kind[section] = add_section_kind(ctx, segment_name, name, flags, is_synthetic=True)
    return section


def find_section_kinds_by_type(ctx: LinkContext, *section_types: int) -> list[SectionKindId]:
    kinds = ctx.tables.section_kinds
    return [kind for kind in range(1, kinds.count) if kinds.flags[kind] & macho.SECTION_TYPE in section_types]


def find_section_kinds(ctx: LinkContext, *names: str) -> list[SectionKindId]:
    """Return the section kinds that have one of the section names `names`, in any segment."""
    return [kind for kind, (_, name) in enumerate(ctx.section_names) if name in names]
