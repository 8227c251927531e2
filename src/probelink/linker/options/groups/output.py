"""The options that select the kind of output, its target and its load commands."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.formats.macho.constants import (
    MH_ALLOW_STACK_EXECUTION,
    MH_BUNDLE,
    MH_DYLIB,
    MH_EXECUTE,
    MH_OBJECT,
    MH_ROOT_SAFE,
    MH_SETUID_SAFE,
    MH_SIM_SUPPORT,
)
from probelink.formats.macho.fixup_constants import (
    DYLD_CHAINED_STARTS_USE_FILE_OFFSET,
    DYLD_CHAINED_STARTS_USE_VM_OFFSET,
)
from probelink.formats.macho.versions import parse_version
from probelink.linker.options import actions
from probelink.linker.options.actions import append_value, set_values, store_value
from probelink.linker.options.values import (
    parse_environment_setting,
    parse_exact_version,
    parse_source_version,
)
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("-o <path>", store_value("output_path"), "Write the output to this path (default a.out)"),
    ("-execute", set_values(filetype=MH_EXECUTE), "Write an executable (the default)"),
    ("-dylib", set_values(filetype=MH_DYLIB), "Write a dynamic library"),
    ("-bundle", set_values(filetype=MH_BUNDLE), "Write a loadable bundle"),
    ("-static", set_values(uses_dyld=False), "Write an executable that runs without dyld; its default entry point is the symbol start"),
    ("-preload", set_values(uses_dyld=False, preload=True), "Write an executable that runs without dyld and has its header outside the segments, for firmware"),
    ("-fixup_chains_section", set_values(chain_starts=DYLD_CHAINED_STARTS_USE_FILE_OFFSET), "With -static or -preload, write a position-independent image whose fixup chains start at the file offsets in __TEXT,__chain_starts"),
    ("-fixup_chains_section_vm", set_values(chain_starts=DYLD_CHAINED_STARTS_USE_VM_OFFSET), "With -static or -preload, write a position-independent image whose fixup chains start at the address offsets in __TEXT,__chain_starts"),
    ("-r", set_values(filetype=MH_OBJECT), "Merge the inputs into one relocatable object file"),
    ("-keep_private_externs", set_values(keep_private_externs=True), "With -r, keep private externs external instead of making them local"),
    ("-d", set_values(define_commons=True), "With -r, allocate storage for common symbols"),
    ("-arch <name>", store_value("architecture"), "Set the target architecture (default: that of the first object)"),
    ("-platform_version <platform> <minimum> <sdk>", actions.set_platform_version, "Set the platform, the minimum deployment version and the SDK version"),
    ("-macos_version_min <version> | -macosx_version_min", actions.store_min_version("macos"), "Target macOS with this minimum version; a legacy form of -platform_version"),
    ("-ios_version_min <version> | -iphoneos_version_min", actions.store_min_version("ios"), "Target iOS with this minimum version; a legacy form of -platform_version"),
    ("-ios_simulator_version_min <version>", actions.store_min_version("ios-simulator"), "Target the iOS simulator with this minimum version; a legacy form of -platform_version"),
    ("-maccatalyst_version_min <version> | -iosmac_version_min | -uikitformac_version_min", actions.store_min_version("maccatalyst"), "Target Mac Catalyst with this minimum version; a legacy form of -platform_version"),
    ("-tvos_version_min <version>", actions.store_min_version("tvos"), "Target tvOS with this minimum version; a legacy form of -platform_version"),
    ("-tvos_simulator_version_min <version>", actions.store_min_version("tvos-simulator"), "Target the tvOS simulator with this minimum version; a legacy form of -platform_version"),
    ("-watchos_version_min <version>", actions.store_min_version("watchos"), "Target watchOS with this minimum version; a legacy form of -platform_version"),
    ("-watchos_simulator_version_min <version>", actions.store_min_version("watchos-simulator"), "Target the watchOS simulator with this minimum version; a legacy form of -platform_version"),
    ("-bridgeos_version_min <version>", actions.store_min_version("bridgeos"), "Target bridgeOS with this minimum version; a legacy form of -platform_version"),
    ("-driverkit_version_min <version>", actions.store_min_version("driverkit"), "Target DriverKit with this minimum version; a legacy form of -platform_version"),
    ("-sdk_version <version>", store_value("sdk_version", parse_version), "Set the SDK version, for use with a legacy option such as -macos_version_min (default: from the SDKSettings.json or the name of the -syslibroot directory, or else from the objects)"),
    ("-version_load_command", set_values(version_command=True), "Write a load command with the platform and its versions (the default, except with -static or -preload)"),
    ("-no_version_load_command", set_values(version_command=False), "Omit the load command with the platform and its versions"),
    ("-source_version <A.B.C.D.E>", store_value("source_version", parse_source_version, source_version_command=True), "Write LC_SOURCE_VERSION with this version"),
    ("-add_source_version", set_values(source_version_command=True), "Write LC_SOURCE_VERSION, with version 0 unless -source_version sets one (the default from macOS 10.8 and iOS 6, except with -preload)"),
    ("-no_source_version", set_values(source_version_command=False), "Omit LC_SOURCE_VERSION"),
    ("-e <symbol>", store_value("entry_name"), "Set the entry point of an executable (default _main)"),
    ("-init <symbol>", store_value("init_function_name"), "Run this function before all other initializers"),
    ("-no_new_main", set_values(unix_thread=True), "Write LC_UNIXTHREAD instead of LC_MAIN (the default before macOS 10.8 and iOS 6, if crt1.o is linked)"),
    ("-install_name <name> | -dylib_install_name | -dylinker_install_name", store_value("install_name"), "Set the install name, which is the path from which clients load this dylib"),
    ("-final_output <name>", store_value("final_output"), "Set the name of the output after later build steps; it is the default install name"),
    ("-current_version <version> | -dylib_current_version", store_value("current_version", parse_version), "Set the current version of a dylib"),
    ("-compatibility_version <version> | -dylib_compatibility_version", store_value("compatibility_version", parse_exact_version), "Set the compatibility version of a dylib, which is the oldest version that it can replace"),
    ("-rpath <path>", append_value("rpaths"), "Add a directory to the search path for @rpath"),
    ("-umbrella <name>", store_value("umbrella"), "Name the umbrella framework that re-exports this dylib"),
    ("-allowable_client <name>", append_value("allowable_clients"), "Allow this client to link against the dylib; clients that are not listed cannot"),
    ("-client_name <name>", store_value("client_name"), "Set the name that input dylibs check against their allowable clients"),
    ("-mark_dead_strippable_dylib", set_values(dead_strippable=True), "Allow clients to omit this dylib if they use none of its symbols"),
    ("-application_extension", set_values(application_extension=True), "Mark the output as safe for app extensions, and check that its dylibs are safe"),
    ("-no_application_extension", set_values(application_extension=False), "Do not mark the output as safe for app extensions (the default)"),
    ("-dyld_env <setting>", append_value("dyld_environment", parse_environment_setting), "Embed a DYLD_ environment variable in an executable"),
    ("-adhoc_codesign", set_values(adhoc_codesign=True), "Write an ad hoc code signature (the default for arm64 Macs and their simulators)"),
    ("-no_adhoc_codesign", set_values(adhoc_codesign=False), "Omit the code signature"),
    ("-no_uuid", set_values(emit_uuid=False), "Omit LC_UUID"),
    ("-random_uuid", set_values(random_uuid=True), "Use a random UUID instead of a hash of the output"),
    ("-allow_stack_execute", actions.add_header_flag(MH_ALLOW_STACK_EXECUTION), "Allow an executable to run code on its stacks (MH_ALLOW_STACK_EXECUTION)"),
    ("-root_safe", actions.add_header_flag(MH_ROOT_SAFE), "Mark the output as safe for processes that run as root (MH_ROOT_SAFE)"),
    ("-setuid_safe", actions.add_header_flag(MH_SETUID_SAFE), "Mark the output as safe for setuid processes (MH_SETUID_SAFE)"),
    ("-no_dynamic_access", set_values(dynamic_access=False), "Make dyld refuse dlopen and dlsym for this dylib or executable (MH_NO_DYNAMIC_ACCESS)"),
    ("-no_shared_cache_eligible", set_values(shared_cache_marker=True), "Mark the output as excluded from the dyld shared cache, with an empty LC_SEGMENT_SPLIT_INFO"),
    ("-simulator_support", actions.add_header_flag(MH_SIM_SUPPORT), "Allow simulator processes to load this macOS dylib"),
    ("-encryptable", set_values(encryptable=True), "Lay out the output for App Store encryption (the default for devices)"),
    ("-no_encryption", set_values(encryptable=False), "Do not lay out the output for App Store encryption"),
]
# fmt: on
