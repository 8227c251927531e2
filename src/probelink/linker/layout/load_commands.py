"""Encodes the Mach-O header and the load commands."""

import os
from struct import Struct

from probelink.columns.types import MASK64
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.versions import VERSION_MIN_COMMANDS, get_device_platform
from probelink.linker.context import LinkContext
from probelink.linker.model.files import DELAYED, Dylib
from probelink.linker.model.segments import OutputSection, Segment
from probelink.linker.model.tables import IMPORTED
from probelink.linker.options.platforms import uses_build_version
from probelink.linker.sections import is_unencrypted_section
lazy from probelink.formats.macho.dylib_use import FLAGS_BY_COMMAND, create_use_command
lazy from probelink.formats.macho.records import LoadCommand
lazy from probelink.linker.layout.image_layout import Layout
lazy from probelink.linker.layout.unix_thread import create_stack_segment, encode_thread_state

DYLD_PATH = "/usr/lib/dyld"
LC_STR = Struct("<I")  # the offset of a string from the start of its command
ENTRY_POINT = Struct("<2Q")  # entryoff, stacksize
ENCRYPTION_INFO = Struct("<3I")  # cryptoff, cryptsize, cryptid
SOURCE_VERSION = Struct("<Q")
UUID_SIZE = 16
DYLIB_TIMESTAMP = 0
STATIC_LINKER_ATTRIBUTES = (
    macho.S_ATTR_NO_TOC | macho.S_ATTR_STRIP_STATIC_SYMS | macho.S_ATTR_LIVE_SUPPORT | macho.S_ATTR_NO_DEAD_STRIP
)
# ld64 leaves S_ATTR_NO_DEAD_STRIP on these sections.
OBJC_ROOT_SECTIONS = {
    *("__objc_classlist", "__objc_nlclslist", "__objc_catlist", "__objc_nlcatlist"),
    *("__objc_classrefs", "__objc_superrefs", "__objc_selrefs"),
}
DYLD_INFO_TABLES = ("rebase", "bind", "weak bind", "lazy bind", "exports")


class LinkeditLayout:
    """The file range of each __LINKEDIT table, and the other values that the header derives from those tables."""

    def __init__(self) -> None:
        self.file_ranges: dict[str, tuple[int, int]] = {}  # the file offset and size, by table name
        self.local_count = self.external_count = self.undefined_count = self.indirect_count = 0
        self.relocation_count = 0
        self.defines_weak = self.exports_weak = self.binds_to_weak = False
        self.uuid = bytes(UUID_SIZE)
        self.file_size = 0

    def get_file_range(self, table_name: str) -> tuple[int, int]:
        return self.file_ranges.get(table_name, (0, 0))

    def get_file_offset(self, table_name: str) -> int:
        return self.get_file_range(table_name)[0]


def encode_header_and_commands(ctx: LinkContext, layout: Layout, linkedit: LinkeditLayout) -> bytes:
    """Return the Mach-O header and the load commands.

    No addresses affect their size, and an empty `linkedit` maximizes it.
    """
    target, options = ctx.target, ctx.options
    commands = [
        *[create_segment_command(segment, target.word_size) for segment in list_mapped_segments(ctx, layout)],
        *list_dyld_info_commands(ctx, linkedit),
        *list_symbol_table_commands(linkedit),
        *list_identity_commands(ctx, linkedit),
        *list_entry_point_commands(ctx, layout),
        *list_encryption_commands(ctx, layout),
        *list_dependency_commands(ctx, layout, linkedit),
        *list_linkedit_data_commands(ctx, linkedit),
    ]
    filetype = macho.MH_PRELOAD if options.preload else options.filetype
    flags = compute_header_flags(ctx, layout, linkedit)
    return records.encode_header(target.word_size, target.cputype, layout.image.cpusubtype, filetype, commands, flags)


def compute_header_flags(ctx: LinkContext, layout: Layout, linkedit: LinkeditLayout) -> int:
    options, is_dylib = ctx.options, ctx.options.filetype == macho.MH_DYLIB
    has_reexports = any(dylib.load_command_type == macho.LC_REEXPORT_DYLIB for dylib in layout.image.dylibs)
    has_tlv_descriptors = any(section.type == macho.S_THREAD_LOCAL_VARIABLES for section in layout.sections)
    conditions = {
        macho.MH_DYLDLINK: options.uses_dyld,
        macho.MH_NOUNDEFS: not options.flat_namespace,
        macho.MH_TWOLEVEL: options.uses_dyld and not options.flat_namespace,
        macho.MH_NO_REEXPORTED_DYLIBS: is_dylib and not has_reexports,
        macho.MH_DEAD_STRIPPABLE_DYLIB: is_dylib and options.dead_strippable,
        macho.MH_APP_EXTENSION_SAFE: is_dylib and options.application_extension,
        macho.MH_PIE: options.filetype == macho.MH_EXECUTE and layout.image.is_pie,
        macho.MH_WEAK_DEFINES: linkedit.defines_weak,
        macho.MH_BINDS_TO_WEAK: linkedit.binds_to_weak or linkedit.exports_weak,
        macho.MH_HAS_TLV_DESCRIPTORS: has_tlv_descriptors,
    }
    return sum(flag for flag, is_set in conditions.items() if is_set) | options.header_flags


def list_mapped_segments(ctx: LinkContext, layout: Layout) -> list[Segment]:
    """Return the segments that have a load command.

    These include __UNIXSTACK, which is not in `layout`, and exclude the __LINKEDIT of a -preload image.
    """
    *segments, linkedit_segment = layout.segments
    if layout.image.entry.uses_unix_thread and ctx.options.stack_size:
        segments.append(create_stack_segment(ctx))
    if not ctx.options.preload:
        segments.append(linkedit_segment)
    return segments


def create_segment_command(segment: Segment, word_size: int) -> LoadCommand:
    return records.create_segment_command(
        word_size,
        segment.name,
        [
            encode_section_header(section, word_size, section.file_offset, get_image_section_flags(section))
            for section in segment.sections
        ],
        address_range=(segment.address, segment.size),
        file_range=(segment.file_offset, segment.file_size),
        protections=(segment.max_protection, segment.initial_protection),
        flags=segment.flags,
    )


def get_image_section_flags(section: OutputSection) -> int:
    """Return the flags of `section` without those that only direct a static linker."""
    flags = section.flags & ~STATIC_LINKER_ATTRIBUTES
    if section.name in OBJC_ROOT_SECTIONS:
        flags |= section.flags & macho.S_ATTR_NO_DEAD_STRIP
    return flags & ~macho.SECTION_TYPE if section.type == macho.S_COALESCED else flags


def encode_section_header(
    section: OutputSection, word_size: int, file_offset: int, flags: int, relocations: tuple[int, int] = (0, 0)
) -> bytes:
    """Return the header of `section`, whose contents are at `file_offset`. `relocations` is reloff and nreloc."""
    return records.encode_section_header(
        word_size,
        section.segment_name,
        section.name,
        address_range=(section.address, section.size),
        file_offset=file_offset,
        p2align=section.p2align,
        relocations=relocations,
        flags=flags,
        first_indirect_symbol=section.first_indirect_symbol or section.chain_starts_kind,  # both are in reserved1
        stub_size=section.stub_size,
    )


def create_linkedit_data_command(linkedit: LinkeditLayout, cmd: int, table_name: str) -> LoadCommand:
    return cmd, records.LINKEDIT_DATA.pack(*linkedit.get_file_range(table_name))


def list_dyld_info_commands(ctx: LinkContext, linkedit: LinkeditLayout) -> list[LoadCommand]:
    """Return the commands that locate the fixups and the export trie."""
    if not ctx.options.uses_dyld:
        return []
    if "chained fixups" in linkedit.file_ranges:
        return [
            create_linkedit_data_command(linkedit, macho.LC_DYLD_CHAINED_FIXUPS, "chained fixups"),
            create_linkedit_data_command(linkedit, macho.LC_DYLD_EXPORTS_TRIE, "exports"),
        ]
    fields: list[int] = []
    for table_name in DYLD_INFO_TABLES:
        fields += records.clear_offset_if_empty(*linkedit.get_file_range(table_name))
    return [(macho.LC_DYLD_INFO_ONLY, records.DYLD_INFO.pack(*fields))]


def list_symbol_table_commands(linkedit: LinkeditLayout) -> list[LoadCommand]:
    symbol_counts = [linkedit.local_count, linkedit.external_count, linkedit.undefined_count]
    symbols = linkedit.get_file_offset("symbols"), sum(symbol_counts)
    indirect_symbols = linkedit.get_file_offset("indirect symbols"), linkedit.indirect_count
    local_relocations = linkedit.get_file_offset("local relocations"), linkedit.relocation_count
    return [
        records.create_symtab_command(symbols, linkedit.get_file_range("strings")),
        records.create_dysymtab_command(symbol_counts, indirect_symbols, local_relocations),
    ]


def encode_string_body(text: str) -> bytes:
    """Return the body of a command whose only field is the string `text`."""
    return LC_STR.pack(records.COMMAND_HEADER_SIZE + LC_STR.size) + os.fsencode(text) + b"\0"


def encode_dylib_body(install_name: str, current_version: int, compatibility_version: int) -> bytes:
    name_offset = records.COMMAND_HEADER_SIZE + records.DYLIB.size
    fields = records.DYLIB.pack(name_offset, DYLIB_TIMESTAMP, current_version, compatibility_version)
    return fields + os.fsencode(install_name) + b"\0"


def list_identity_commands(ctx: LinkContext, linkedit: LinkeditLayout) -> list[LoadCommand]:
    """Return the commands that give the image's dynamic linker or install name, its UUID and its versions."""
    options, commands = ctx.options, []
    if options.filetype == macho.MH_EXECUTE and options.uses_dyld:
        commands.append((macho.LC_LOAD_DYLINKER, encode_string_body(DYLD_PATH)))
    if options.filetype == macho.MH_DYLIB:
        versions = options.current_version, options.compatibility_version
        commands.append((macho.LC_ID_DYLIB, encode_dylib_body(options.install_name, *versions)))
        if options.umbrella:
            commands.append((macho.LC_SUB_FRAMEWORK, encode_string_body(options.umbrella)))
        commands += [(macho.LC_SUB_CLIENT, encode_string_body(client)) for client in options.allowable_clients]
    if options.emit_uuid:
        commands.append((macho.LC_UUID, linkedit.uuid))
    commands += list_version_commands(ctx)
    if options.source_version_command:
        commands.append((macho.LC_SOURCE_VERSION, SOURCE_VERSION.pack(options.source_version)))
    return commands


def list_version_commands(ctx: LinkContext) -> list[LoadCommand]:
    options = ctx.options
    if not options.version_command or not options.platform:
        return []
    versions = options.min_version, options.sdk_version
    if uses_build_version(options, ctx.target):
        commands = [create_build_version_command(options.platform, *versions)]
    else:
        commands = [(VERSION_MIN_COMMANDS[get_device_platform(options.platform)], records.VERSION_MIN.pack(*versions))]
    if options.zippered_platform:
        commands.append(create_build_version_command(*options.zippered_platform))
    return commands


def create_build_version_command(platform: int, min_version: int, sdk_version: int) -> LoadCommand:
    return macho.LC_BUILD_VERSION, records.BUILD_VERSION.pack(platform, min_version, sdk_version, 0)


def list_entry_point_commands(ctx: LinkContext, layout: Layout) -> list[LoadCommand]:
    if layout.image.entry.uses_unix_thread:
        return [(macho.LC_UNIXTHREAD, encode_thread_state(ctx, get_entry_address(ctx, layout)))]
    if layout.image.entry.symbol:
        entry_offset = (get_entry_address(ctx, layout) - layout.image_base) & MASK64  # dyld adds it modulo 2 ** 64
        return [(macho.LC_MAIN, ENTRY_POINT.pack(entry_offset, ctx.options.stack_size))]
    return []


def get_entry_address(ctx: LinkContext, layout: Layout) -> int:
    """Return the address of the entry symbol, or of its stub if it is imported."""
    symbols, entry_symbol = ctx.tables.symbols, layout.image.entry.symbol
    stub_atom = symbols.stub_atom[entry_symbol] if symbols.kind[entry_symbol] == IMPORTED else 0
    return ctx.tables.atoms.address[stub_atom] if stub_atom else symbols.address[entry_symbol]


def list_encryption_commands(ctx: LinkContext, layout: Layout) -> list[LoadCommand]:
    if not ctx.options.encryptable:
        return []
    cmd = macho.LC_ENCRYPTION_INFO_64 if ctx.target.word_size == 8 else macho.LC_ENCRYPTION_INFO
    segment = layout.text_segment
    unencrypted_offsets = [
        section.address - segment.address
        for section in segment.sections
        if is_unencrypted_section(ctx, segment.name, section.name)
    ]
    end_offset = min([segment.file_size, *unencrypted_offsets])
    encrypted_size = max(0, end_offset - end_offset % ctx.target.page_size - layout.header_size)
    return [(cmd, ENCRYPTION_INFO.pack(layout.header_size, encrypted_size, 0))]


def list_lazy_load_tables(layout: Layout) -> list[str]:
    """Return the name of the __LINKEDIT table of each lazy dylib."""
    return [f"lazy load {index}" for index in range(len(layout.image.lazy_dylibs))]


def create_dylib_command(dylib: Dylib) -> LoadCommand:
    if dylib.deferral == DELAYED:
        flags = FLAGS_BY_COMMAND[dylib.load_command_type] | macho.DYLIB_USE_DELAYED_INIT
        return create_use_command(dylib.install_name, dylib.current_version, flags)
    body = encode_dylib_body(dylib.install_name, dylib.current_version, dylib.compatibility_version)
    return dylib.load_command_type, body


def list_dependency_commands(ctx: LinkContext, layout: Layout, linkedit: LinkeditLayout) -> list[LoadCommand]:
    return [
        *map(create_dylib_command, layout.image.dylibs),
        *[
            create_linkedit_data_command(linkedit, macho.LC_LAZY_LOAD_DYLIB_INFO, table_name)
            for table_name in list_lazy_load_tables(layout)
        ],
        *[(macho.LC_RPATH, encode_string_body(path)) for path in ctx.options.rpaths],
        *[(macho.LC_DYLD_ENVIRONMENT, encode_string_body(setting)) for setting in ctx.options.dyld_environment],
    ]


def list_linkedit_data_commands(ctx: LinkContext, linkedit: LinkeditLayout) -> list[LoadCommand]:
    optional_tables = [
        (ctx.options.shared_cache_marker, macho.LC_SEGMENT_SPLIT_INFO, "split info"),
        (ctx.options.function_starts, macho.LC_FUNCTION_STARTS, "function starts"),
        (ctx.options.data_in_code, macho.LC_DATA_IN_CODE, "data in code"),
        (ctx.options.adhoc_codesign, macho.LC_CODE_SIGNATURE, "signature"),
    ]
    return [
        create_linkedit_data_command(linkedit, cmd, table_name)
        for is_enabled, cmd, table_name in optional_tables
        if is_enabled
    ]
