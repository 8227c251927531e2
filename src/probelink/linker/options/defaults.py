"""Checks the settings for conflicts, and resolves the defaults that depend on the target and the platform."""

import os

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.versions import SIMULATORS
from probelink.linker.arch.targets import TARGET_NAMES, Target
from probelink.linker.options.applicability import list_ineffective_options, supports_no_dynamic_access
from probelink.linker.options.groups.lto import check_thinlto_options
from probelink.linker.options.memory_layout import MIN_PAGE_SIZE, is_dynamic_executable, resolve_memory_layout
from probelink.linker.options.platforms import (
    has_feature,
    resolve_platform_versions,
    select_platform,
    supports_chained_fixups,
)
from probelink.linker.options.settings import Options
from probelink.linker.options.system_rules import list_refused_settings
lazy from probelink.linker.options.inference import infer_from_first_object

PRELOAD_MAX_COMMON_ALIGNMENT = 0x100
ENCRYPTABLE_PLATFORMS = (*SIMULATORS, macho.PLATFORM_DRIVERKIT)  # the keys of SIMULATORS are the device platforms


def select_target(options: Options) -> Target:
    """Return the target for -arch, after inferring the architecture and the platform if `options` lack them."""
    if not options.inputs:
        raise ProbelinkError("no input files")
    select_platform(options)
    if not options.architecture or not options.platform:
        infer_from_first_object(options)
    if options.architecture not in TARGET_NAMES:
        raise ProbelinkError(f"unsupported -arch {options.architecture}: expected one of {', '.join(TARGET_NAMES)}")
    return Target(options.architecture)


def apply_defaults(options: Options, target: Target) -> None:
    """Resolve the unspecified settings in `options` for `target`. Raise ProbelinkError if any settings conflict."""
    resolve_platform_versions(options, target)
    options.warnings += list_ineffective_options(options, target)
    if options.filetype == macho.MH_OBJECT:  # the final link determines these settings
        options.chained_fixups = options.init_offsets = options.data_const = False
        options.uses_dyld = True
    if not options.dynamic_access and supports_no_dynamic_access(options):
        options.header_flags |= macho.MH_NO_DYNAMIC_ACCESS
    options.pie = resolve_pie(options, target)
    if not options.uses_dyld:
        apply_static_defaults(options, target)
    if options.unix_thread:
        apply_unix_thread_defaults(options)
    options.segment_alignment = options.segment_alignment or target.page_size

    # The conflict check precedes the platform defaults, so that it considers only what the options request.
    check_conflicts(options, target)
    check_thinlto_options(options)
    if options.chained_fixups and not options.pie:
        options.chained_fixups = False
        options.warnings.append("-fixup_chains has no effect with -no_pie")
    apply_platform_defaults(options, target)
    resolve_memory_layout(options, target)
    resolve_entry_name(options)
    resolve_output_names(options)
    deduplicate_rpaths(options)
    if options.uses_dyld and options.filetype != macho.MH_OBJECT:
        options.warnings += list_refused_settings(options)
    options.dylib_subtypes_must_match = (
        "LD_DYLIB_CPU_SUBTYPES_MUST_MATCH" in os.environ and not options.allow_subtype_mismatches
    )
    options.reproducer_path = options.reproducer_path or os.environ.get("LLD_REPRODUCE", "")
    options.zero_modification_times |= os.environ.get("ZERO_AR_DATE", "0") != "0"
    options.file_modification_times = os.environ.get("ZERO_AR_DATE") == "0"


def resolve_pie(options: Options, target: Target) -> bool:
    """Return whether the output is position-independent."""
    if not options.uses_dyld:
        return options.pie and options.requests_pie
    if options.filetype != macho.MH_EXECUTE or options.pie:
        return True
    if target.requires_pie:
        options.warnings.append(f"-no_pie has no effect: every {target.name} executable is position-independent")
        return True
    return False


def apply_static_defaults(options: Options, target: Target) -> None:
    """Apply the defaults of -static and -preload, which omit optional content unless an option requests it."""
    options.unix_thread, options.compact_unwind = True, False
    options.fill_unspecified(data_const=False, encryptable=False, adhoc_codesign=False, version_command=False)
    options.fill_unspecified(relative_method_lists=False)
    if options.preload:
        options.fill_unspecified(pagezero_size=0)
        if "-max_default_common_align" not in options.arguments:
            options.max_common_alignment = PRELOAD_MAX_COMMON_ALIGNMENT
    options.function_starts &= "-function_starts" in options.arguments
    options.data_in_code &= "-data_in_code_info" in options.arguments
    if not options.segment_alignment:
        options.segment_alignment = MIN_PAGE_SIZE if options.preload else target.static_page_size


def apply_unix_thread_defaults(options: Options) -> None:
    """Apply the defaults of an image whose entry point is in LC_UNIXTHREAD."""
    options.fill_unspecified(chained_fixups=False)
    if "-e" not in options.arguments:
        options.entry_name = "start"


def check_conflicts(options: Options, target: Target) -> None:
    """Raise ProbelinkError for the first invalid combination of settings in `options`."""
    is_executable, is_dylib = options.filetype == macho.MH_EXECUTE, options.filetype == macho.MH_DYLIB
    has_bundle_loader = any("loader" in input_argument.load_flags for input_argument in options.inputs)
    conflicts = {
        "exported and unexported symbols cannot both be listed": options.has_export_list and options.unexported_symbols,
        "-non_global_symbols_strip_list cannot be used with -non_global_symbols_no_strip_list": (
            options.keep_listed_locals and options.strip_local_patterns
        ),
        "-bundle_loader requires -bundle": has_bundle_loader and options.filetype != macho.MH_BUNDLE,
        "-reexported_symbols_list requires -dylib": options.reexported_symbols and not is_dylib,
        "-r cannot be used with -dead_strip, --icf or -map: they apply only to the final link": (
            options.filetype == macho.MH_OBJECT and (options.dead_strip or options.icf != "none" or options.map_path)
        ),
        "-r cannot be used with -move_to_rw_segment, -move_to_ro_segment or -dirty_data_list": (
            options.filetype == macho.MH_OBJECT and options.symbol_moves
        ),
        "-dyld_env applies only to executables": options.dyld_environment and not is_executable,
        "-fixup_chains requires a 64-bit architecture": options.chained_fixups and target.word_size != 8,
        "-segalign cannot be less than 0x1000": options.segment_alignment < MIN_PAGE_SIZE and options.uses_dyld,
        "-static, -preload and -no_new_main apply only to executables": options.unix_thread and not is_executable,
        "-allow_stack_execute applies only to executables": (
            options.header_flags & macho.MH_ALLOW_STACK_EXECUTION and not is_executable
        ),
        "-stack_addr requires -stack_size, and the address cannot be less than the size": (
            options.stack_address and not 0 < options.stack_size <= options.stack_address
        ),
        "-reexported_symbols_list requires a two-level namespace": (
            options.reexported_symbols and options.flat_namespace
        ),
        "-fixup_chains_section requires -static or -preload, and cannot be used with -no_pie": (
            options.chain_starts and (options.uses_dyld or not options.pie)
        ),
        "the platform firmware requires -static, -preload or -r": (
            options.platform == macho.PLATFORM_FIRMWARE and options.uses_dyld and options.filetype != macho.MH_OBJECT
        ),
        "-fixup_chains requires dyld and LC_MAIN": options.chained_fixups and options.unix_thread,
        "-undefined, -U and -flat_namespace require dyld": (
            not options.uses_dyld
            and (options.undefined_policy != "error" or options.allowed_undefined_symbols or options.flat_namespace)
        ),
        "-preload cannot be used with -adhoc_codesign or -encryptable": (
            options.preload and (options.adhoc_codesign or options.encryptable)
        ),
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise ProbelinkError(message)


def apply_platform_defaults(options: Options, target: Target) -> None:
    runs_on_macos = options.platform in (macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST, *SIMULATORS.values())
    may_be_build_tool = target.runs_on_build_hosts and options.filetype == macho.MH_EXECUTE
    # dyld tolerates a function that no image defines only in a lazy bind, which chained fixups lack.
    needs_lazy_binding = options.undefined_policy == "dynamic_lookup"
    options.fill_unspecified(
        chained_fixups=options.pie and not needs_lazy_binding and supports_chained_fixups(options, target),
        data_const=options.pie and has_feature(options, "__DATA_CONST"),
        relative_method_lists=has_feature(options, "relative method lists") and not may_be_build_tool,
        keep_dwarf_unwind=not has_feature(options, "unwinding without FDEs"),
        encryptable=options.platform in ENCRYPTABLE_PLATFORMS
        and (options.filetype == macho.MH_EXECUTE or has_feature(options, "encrypted libraries")),
        adhoc_codesign=target.requires_code_signature and runs_on_macos,
        version_command=True,
        source_version_command=has_feature(options, "LC_SOURCE_VERSION") and not options.preload,
    )
    options.init_offsets |= bool(options.chained_fixups)
    if not target.allows_text_relocations:
        options.read_only_relocs = "error"


def resolve_entry_name(options: Options) -> None:
    """Clear `options.entry_name` if the output has no entry point."""
    if is_dynamic_executable(options) and options.platform == macho.PLATFORM_DRIVERKIT:
        # The DriverKit runtime starts the process, and dyld rejects both LC_MAIN and LC_UNIXTHREAD.
        if "-e" in options.arguments or options.unix_thread:
            options.warnings.append("-e and -no_new_main have no effect: a driverkit executable has no entry point")
        if options.stack_size:  # only those two commands can select a stack
            options.warnings.append("-stack_size has no effect: a driverkit executable has no entry point")
        options.entry_name = ""
    elif options.filetype != macho.MH_EXECUTE:
        options.entry_name = ""


def resolve_output_names(options: Options) -> None:
    if options.warn_install_name and options.install_name and options.filetype != macho.MH_DYLIB:
        options.warnings.append("-install_name has no effect without -dylib")
    options.final_output = options.final_output or options.output_path
    options.install_name = options.install_name or options.final_output


def deduplicate_rpaths(options: Options) -> None:
    """Remove repeated run paths, because dyld rejects an image that has a duplicate LC_RPATH."""
    is_duplicate: dict[str, bool] = {}
    for path in options.rpaths:
        is_duplicate[path] = path in is_duplicate
    if options.warn_duplicate_rpath:
        options.warnings += [f"duplicate -rpath {path} ignored" for path in is_duplicate if is_duplicate[path]]
    options.rpaths = list(is_duplicate)
