"""Resolves the platform options, and determines which features a deployment target supports."""

from probelink.errors import ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.versions import (
    format_version,
    get_device_platform,
    get_platform_name,
    infer_platform,
    parse_version,
)
from probelink.linker.arch.targets import Target
from probelink.linker.options.settings import Options
lazy from probelink.linker.options.sdk_version import get_catalyst_version, get_settings_path, infer_sdk_version

UNAVAILABLE = "65535"  # a version that no release reaches
# The minimum version of each feature, by platform. A simulator or Mac Catalyst that is not listed inherits the entry
# of its device platform, and every version of any other platform has the feature.
FEATURE_MIN_VERSIONS = {
    "LC_DYLD_INFO": {"macos": "10.6", "ios": "3.1"},
    "LC_MAIN": {"macos": "10.8", "ios": "6"},
    "LC_LOAD_UPWARD_DYLIB": {"macos": "10.7", "ios": "4.2"},
    "LC_SOURCE_VERSION": {"macos": "10.8", "ios": "6"},
    "unwinding without FDEs": {"macos": "10.9", "ios": "7"},
    "encrypted libraries": {"ios": "7"},
    "LC_BUILD_VERSION": {
        "macos": "10.14",
        "ios": "12",
        "tvos": "12",
        "watchos": "5",
        "ios-simulator": "13",
        "tvos-simulator": "13",
        "watchos-simulator": "6",
    },
    "__DATA_CONST": {"macos": "10.15", "ios": "13", "tvos": "13", "watchos": "6", "bridgeos": "4"},
    "relative method lists": {"macos": "10.16", "ios": "14", "tvos": "14", "watchos": "7", "bridgeos": "5"},
    "chained fixups": {
        "macos": "12",
        "maccatalyst": "14",
        "ios": "13.4",
        "tvos": "14",
        "watchos": "7",
        "ios-simulator": "15",
        "tvos-simulator": "15",
        "watchos-simulator": "8",
        "bridgeos": UNAVAILABLE,
        "driverkit": "20",
    },
    "chained fixups in x86 executables": {"macos": "13"},
    "chained fixups in libraries": {"ios-simulator": "16", "tvos-simulator": "16", "watchos-simulator": "9"},
    "DYLD_CHAINED_PTR_64_OFFSET": {"macos": "12", "ios": "15", "tvos": "15", "watchos": "8", "bridgeos": "6"},
    "read-only class references": {
        "macos": "14.4",
        "ios": "17.4",
        "tvos": "17.4",
        "watchos": "10.4",
        "bridgeos": UNAVAILABLE,
        "xros": "1.1",
    },
}
ZIPPERED_PLATFORMS = [macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST]
FIRST_CATALYST_VERSION = 13 << 16
MAJOR_VERSION_MASK = 0xFFFF_0000


def has_feature(options: Options, feature: str) -> bool:
    """Return whether the deployment target in `options` supports `feature`, which is a key of FEATURE_MIN_VERSIONS."""
    min_versions, platform = FEATURE_MIN_VERSIONS[feature], options.platform
    base_platform = macho.PLATFORM_IOS if platform == macho.PLATFORM_MACCATALYST else get_device_platform(platform)
    min_version = min_versions.get(get_platform_name(platform)) or min_versions.get(get_platform_name(base_platform))
    return not min_version or options.min_version >= parse_version(min_version)


def uses_build_version(options: Options, target: Target) -> bool:
    """Return whether LC_BUILD_VERSION identifies `options.platform`, instead of an LC_VERSION_MIN_* command."""
    # The system infers a simulator from LC_VERSION_MIN_* only on x86, and no arm64 Mac predates LC_BUILD_VERSION.
    if target.prefers_build_version and options.platform not in (macho.PLATFORM_IOS, macho.PLATFORM_TVOS):
        return True
    return has_feature(options, "LC_BUILD_VERSION")


def supports_chained_fixups(options: Options, target: Target) -> bool:
    """Return whether chained fixups are the default for the output's deployment target and file type."""
    if target.word_size != 8 or not has_feature(options, "chained fixups"):
        return False
    if options.filetype != macho.MH_EXECUTE:
        return has_feature(options, "chained fixups in libraries")
    return not target.runs_on_build_hosts or has_feature(options, "chained fixups in x86 executables")


def select_platform(options: Options) -> None:
    """Set the platform and its versions from the platform options, if there are any.

    macOS and Mac Catalyst together make a zippered output. In any other pair, -platform_version overrides a legacy
    option, which a compiler driver may have added by default.
    """
    requested_versions = {
        platform: (min_version, options.sdk_version) for platform, min_version in options.legacy_min_versions.items()
    }
    requested_versions |= options.platform_versions
    if sorted(requested_versions) == ZIPPERED_PLATFORMS:
        options.zippered_platform = macho.PLATFORM_MACCATALYST, *requested_versions.pop(macho.PLATFORM_MACCATALYST)
    elif options.platform_versions:
        requested_versions = options.platform_versions
    if len(requested_versions) > 1:
        raise ProbelinkError(
            f"the options specify the platforms {' and '.join(map(get_platform_name, requested_versions))}, "
            "but only macos and maccatalyst can share an output"
        )
    if requested_versions:
        [(options.platform, (options.min_version, options.sdk_version))] = requested_versions.items()


def resolve_platform_versions(options: Options, target: Target) -> None:
    """Complete the platform and the versions that a legacy option or the first object has determined."""
    if options.platform not in options.platform_versions:
        options.platform = infer_platform(options.platform, target.cputype)
        options.sdk_version = options.sdk_version or resolve_sdk_version(options, options.platform, options.min_version)
    if options.platform == macho.PLATFORM_MACCATALYST:
        options.min_version, options.sdk_version = raise_catalyst_versions(
            options, options.min_version, options.sdk_version, FIRST_CATALYST_VERSION
        )
    if options.zippered_platform:
        resolve_zippered_platform(options, *options.zippered_platform)


def resolve_sdk_version(options: Options, platform: int, min_version: int) -> int:
    options.sdk_settings_path = get_settings_path(options)
    return infer_sdk_version(options, platform, min_version)


def resolve_zippered_platform(options: Options, platform: int, min_version: int, sdk_version: int) -> None:
    if options.filetype == macho.MH_EXECUTE:  # the kernel rejects an executable that has two version commands
        options.warnings.append("an executable cannot be zippered, so the output is for macos only")
        options.zippered_platform = None
        return
    if platform not in options.platform_versions:
        sdk_version = sdk_version or resolve_sdk_version(options, platform, min_version)
    lowest_version = get_catalyst_version(options.min_version) & MAJOR_VERSION_MASK
    options.zippered_platform = platform, *raise_catalyst_versions(options, min_version, sdk_version, lowest_version)


def raise_catalyst_versions(
    options: Options, min_version: int, sdk_version: int, lowest_version: int
) -> tuple[int, int]:
    """Return the minimum and the SDK version for Mac Catalyst, given that the output needs `lowest_version`."""
    if min_version < lowest_version:
        options.warnings.append(
            f"the minimum maccatalyst version is raised from {format_version(min_version)} to "
            f"{format_version(lowest_version)}, the first on which the output can run"
        )
    return max(min_version, lowest_version), max(sdk_version or min_version, FIRST_CATALYST_VERSION)
