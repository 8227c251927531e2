"""The parse phase: checks the platform of each loaded object, and parses it into the tables."""

lazy from collections.abc import Callable

from probelink.columns.arrays import pack_i32s
from probelink.columns.interner import Interner, InternKeys
from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.constants import PLATFORM_FIRMWARE
from probelink.formats.macho.versions import SIMULATORS, VERSION_MIN_COMMANDS, get_device_platform, get_platform_name
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.load.cpu_subtypes import check_cpu_subtypes
from probelink.linker.load.dylibs import format_newer_version
from probelink.linker.load.files import format_mismatch
from probelink.linker.model.selection import find_nonzero_rows, select_symbols
from probelink.linker.model.tables import DEAD, LIVE, LOST_POINTER_SIGNING, UNDEFINED
from probelink.linker.parse.parser import ObjectParser
from probelink.linker.parse.parser_state import read_section_name
from probelink.linker.parse.row_counter import RowCounter, RowCounts
from probelink.linker.parse.section_types import add_input_section_kinds
lazy from probelink.formats.macho.dylib import read_platforms
lazy from probelink.formats.macho.image import Image
lazy from probelink.linker.model.ids import ObjectId, ObjectIds, SymbolIds
lazy from probelink.linker.parse.literal_differences import join_ambiguous_literals

OBJECTS_PER_TASK = 8
VERSION_MIN_PLATFORMS = {command: platform for platform, command in VERSION_MIN_COMMANDS.items()}


@timed_pass
def parse_objects(ctx: LinkContext) -> SymbolIds:
    """Parse the loaded objects into sections, atoms, relocations and unwind entries. Return the undefined symbols.

    The rows of each object are counted first, so that it has a disjoint range of every table and can be parsed in
    parallel with the others.
    """
    tables, loaded_objects = ctx.tables, pack_i32s(ctx.loaded_objects)
    section_keys, row_counts = InternKeys(), RowCounts(tables.objects.count)
    initial_atom_state = DEAD if ctx.options.dead_strip else LIVE

    def create_counter(objects: ObjectIds) -> RowCounter:
        return RowCounter(tables, objects, section_keys, row_counts)

    def create_parser(objects: ObjectIds) -> ObjectParser:
        return ObjectParser(tables, objects, initial_atom_state)

    counter = create_counter(loaded_objects)
    counter.allocate_sections()
    run_in_parallel(ctx, loaded_objects, create_counter, RowCounter.read_section_headers)
    Interner(tables.data, section_keys).intern(1, section_keys.count, ctx.threads)
    headers = [(*read_section_name(tables, offset), flags) for offset, flags in counter.list_distinct_headers()]
    counter.assign_section_kinds(add_input_section_kinds(ctx, headers))
    run_in_parallel(ctx, loaded_objects, create_counter, RowCounter.count_rows)
    counter.allocate_rows()
    run_in_parallel(ctx, loaded_objects, create_parser, ObjectParser.parse_objects)
    if len(sections := find_nonzero_rows(tables.sections.has_literal_differences, tables.sections.count)):
        join_ambiguous_literals(ctx, sections)
    if objects := ctx.find_objects_with_flag(LOST_POINTER_SIGNING):
        warn_about_lost_signing(ctx, objects[0])
    return select_symbols(tables, UNDEFINED)


def warn_about_lost_signing(ctx: LinkContext, obj: ObjectId) -> None:
    """Warn that the signed pointers of `obj` become plain pointers, as they do with ld64."""
    is_arm64e = ctx.target.has_pointer_authentication
    cause = "-static and -preload need -fixup_chains_section to sign them" if is_arm64e else "the target is not arm64e"
    ctx.warn(f"{ctx.get_object_name(obj)}: signed pointers are linked as unsigned pointers, because {cause}")


def run_in_parallel[Kernel: (RowCounter, ObjectParser)](
    ctx: LinkContext, objects: ObjectIds, create_kernel: Callable[[ObjectIds], Kernel], method: Callable[[Kernel], None]
) -> None:
    """Call `method` on a new kernel for each slice of `objects`, and prefix any error with the name of its object."""

    def process_range(begin: int, end: int) -> None:
        kernel = create_kernel(objects[begin:end])
        try:
            method(kernel)
        except FormatError, EOFError:
            with ErrorContext(ctx.get_object_name(kernel.obj)):
                raise

    ctx.threads.run_ranges(process_range, 0, len(objects), OBJECTS_PER_TASK)


@timed_pass
def check_platforms(ctx: LinkContext) -> None:
    """Check that each loaded object was built for the target platform, and for no later version of it."""
    if ctx.target.has_incompatible_subtypes and not ctx.options.allow_subtype_mismatches:
        check_cpu_subtypes(ctx)
    objects, options = ctx.tables.objects, ctx.options
    if options.platform == PLATFORM_FIRMWARE:  # as in ld64, firmware may use the objects of any platform
        return
    platforms, commands = memoryview(objects.platform), memoryview(objects.version_min_command)
    min_versions = memoryview(objects.min_version)
    # On x86, a device platform means its simulator, which LC_VERSION_MIN cannot name.
    expected_platforms = {options.platform}
    if ctx.target.cputype == macho.CPU_TYPE_X86_64:
        expected_platforms |= {
            get_device_platform(options.platform),
            SIMULATORS.get(options.platform, options.platform),
        }
    min_version, newer_objects = options.min_version, []
    for obj in ctx.loaded_objects:
        platform = VERSION_MIN_PLATFORMS[commands[obj]] if commands[obj] else platforms[obj]
        if platform in expected_platforms:
            if min_versions[obj] > min_version:
                newer_objects.append((obj, min_versions[obj]))
        elif platform and (variant_version := read_variant_version(ctx, obj)) is not None:
            if variant_version > min_version:
                newer_objects.append((obj, variant_version))
        elif platform and options.platform:
            report_platform_mismatch(ctx, obj, platform)
    if newer_objects and options.deployment_mismatch_policy != "suppress":
        report_newer_objects(ctx, newer_objects)


def read_variant_version(ctx: LinkContext, obj: ObjectId) -> int | None:
    """Return the minimum version of `obj` for the target platform, if any of its version commands has that platform.

    A zippered object has commands for both macOS and Mac Catalyst, but `Objects` records only the first.
    """
    with ErrorContext(ctx.get_object_name(obj)):
        return read_platforms(Image(ctx.get_object_data(obj))).get(ctx.options.platform)


def report_platform_mismatch(ctx: LinkContext, obj: ObjectId, platform: int) -> None:
    """Raise an error, except that ld64 only warns if the platforms are visionOS and its simulator."""
    target_platform = ctx.options.platform
    mismatch = format_mismatch("platform", get_platform_name(platform), get_platform_name(target_platform))
    message = f"{ctx.get_object_name(obj)}: {mismatch}"
    if {platform, target_platform} != {macho.PLATFORM_XROS, macho.PLATFORM_XROS_SIMULATOR}:
        raise ProbelinkError(message)
    ctx.warn(message)


def report_newer_objects(ctx: LinkContext, objects: list[tuple[ObjectId, int]]) -> None:
    """Emit one warning or several errors for `objects`, each with a minimum OS version above that of the output."""

    def format_message(index: int) -> str:
        obj, min_version = objects[index]
        return format_newer_version(ctx.get_object_name(obj), min_version, ctx.options.min_version)

    if ctx.options.deployment_mismatch_policy == "error":
        ctx.report_errors(range(len(objects)), format_message)
    message = format_message(0)
    ctx.warn(f"{message} ({len(objects)} objects have a newer version)" if len(objects) > 1 else message)
