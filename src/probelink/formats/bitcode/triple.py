"""Reads the target triple of a bitcode module, such as `arm64-apple-ios15.0.0-simulator`."""

from probelink.formats.macho import constants as macho
from probelink.formats.macho.versions import PLATFORM_ALIASES, PLATFORMS, SIMULATORS, infer_platform, parse_version

# The prefixes of the architecture. The first match applies.
CPUTYPE_BY_PREFIX = {
    "x86_64": macho.CPU_TYPE_X86_64,
    "arm64_32": macho.CPU_TYPE_ARM64_32,
    "aarch64_32": macho.CPU_TYPE_ARM64_32,
    "arm64": macho.CPU_TYPE_ARM64,
    "aarch64": macho.CPU_TYPE_ARM64,
    "arm": macho.CPU_TYPE_ARM,
    "thumb": macho.CPU_TYPE_ARM,
}
# A triple selects Mach-O if one of its other components has one of these prefixes.
MACHO_PREFIXES = ("macho", "darwin", "macos", "ios", "tvos", "watchos", "xros", "visionos", "bridgeos", "driverkit")
VERSION_CHARACTERS = "0123456789."


def get_triple_cputype(triple: str) -> int:
    """Return the Mach-O cputype of `triple`, or 0 if it has another object format or an unknown architecture."""
    architecture, *components = triple.split("-")
    if not any(component.startswith(MACHO_PREFIXES) for component in components):
        return 0
    return next((cputype for prefix, cputype in CPUTYPE_BY_PREFIX.items() if architecture.startswith(prefix)), 0)


def get_triple_architecture(triple: str) -> str:
    """Return the architecture of `triple`, as -arch spells it."""
    return triple.partition("-")[0].replace("aarch64", "arm64").replace("thumb", "arm")


def get_triple_platform(triple: str) -> tuple[int, int]:
    """Return the platform and the minimum OS version of `triple`. Each is 0 if it is not stated, as with `darwin`."""
    system, environment = [*triple.split("-")[2:], "", ""][:2]
    name = system.rstrip(VERSION_CHARACTERS)
    platform = PLATFORMS.get(PLATFORM_ALIASES.get(name, name), 0)
    if not platform:
        return 0, 0
    if environment == "macabi":
        platform = macho.PLATFORM_MACCATALYST
    elif environment == "simulator":
        platform = SIMULATORS.get(platform, platform)
    return infer_platform(platform, get_triple_cputype(triple)), parse_version(system.removeprefix(name) or "0")
