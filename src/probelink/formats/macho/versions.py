"""Platform identifiers, and version numbers that are packed as xxxx.yy.zz in 32 bits."""

from probelink.errors import FormatError
from probelink.formats.macho import constants as macho

PLATFORMS = {
    "macos": macho.PLATFORM_MACOS,
    "ios": macho.PLATFORM_IOS,
    "tvos": macho.PLATFORM_TVOS,
    "watchos": macho.PLATFORM_WATCHOS,
    "bridgeos": macho.PLATFORM_BRIDGEOS,
    "maccatalyst": macho.PLATFORM_MACCATALYST,
    "ios-simulator": macho.PLATFORM_IOSSIMULATOR,
    "tvos-simulator": macho.PLATFORM_TVOSSIMULATOR,
    "watchos-simulator": macho.PLATFORM_WATCHOSSIMULATOR,
    "driverkit": macho.PLATFORM_DRIVERKIT,
    "xros": macho.PLATFORM_XROS,
    "xros-simulator": macho.PLATFORM_XROS_SIMULATOR,
    "firmware": macho.PLATFORM_FIRMWARE,
}
PLATFORM_NAMES = {platform: name for name, platform in PLATFORMS.items()}
PLATFORM_ALIASES = {
    "macosx": "macos",
    "mac-catalyst": "maccatalyst",
    "iosmac": "maccatalyst",
    "visionos": "xros",
    "visionos-simulator": "xros-simulator",
}
SIMULATORS = {
    macho.PLATFORM_IOS: macho.PLATFORM_IOSSIMULATOR,
    macho.PLATFORM_TVOS: macho.PLATFORM_TVOSSIMULATOR,
    macho.PLATFORM_WATCHOS: macho.PLATFORM_WATCHOSSIMULATOR,
    macho.PLATFORM_XROS: macho.PLATFORM_XROS_SIMULATOR,
}
VERSION_MIN_COMMANDS = {
    macho.PLATFORM_MACOS: macho.LC_VERSION_MIN_MACOSX,
    macho.PLATFORM_IOS: macho.LC_VERSION_MIN_IPHONEOS,
    macho.PLATFORM_TVOS: macho.LC_VERSION_MIN_TVOS,
    macho.PLATFORM_WATCHOS: macho.LC_VERSION_MIN_WATCHOS,
}


def parse_platform(text: str) -> int:
    """Return the platform that `text` specifies by name or by number."""
    name = text.lower().replace(" ", "-")
    platform = int(name) if name.isdecimal() else PLATFORMS.get(PLATFORM_ALIASES.get(name, name), 0)
    if platform not in PLATFORM_NAMES:
        raise FormatError(f"unknown platform {text!r}")
    return platform


def get_platform_name(platform: int) -> str:
    return PLATFORM_NAMES.get(platform, str(platform))


def get_device_platform(platform: int) -> int:
    """Return the device platform that corresponds to a simulator `platform`, or else `platform` itself."""
    return next((device for device, simulator in SIMULATORS.items() if simulator == platform), platform)


def infer_platform(platform: int, cputype: int) -> int:
    """Return the simulator variant of `platform` if `cputype` is x86, or else `platform`.

    Formats that predate the simulator platforms identify a simulator only by its CPU type.
    """
    return SIMULATORS.get(platform, platform) if cputype in (macho.CPU_TYPE_X86_64, macho.CPU_TYPE_I386) else platform


def parse_version(text: str) -> int:
    components = text.removesuffix(".").split(".")
    if len(components) > 5 or not all(component.isdecimal() and len(component) < 10 for component in components):
        raise FormatError(f"malformed version {text!r}")
    major, minor, patch = map(int, [*components, "0", "0"][:3])
    if major > 0xFFFF or minor > 0xFF or patch > 0xFF:
        raise FormatError(f"version {text} is too large: the maximum is 65535.255.255")
    return major << 16 | minor << 8 | patch


def format_version(version: int) -> str:
    return f"{version >> 16}.{version >> 8 & 0xFF}.{version & 0xFF}".removesuffix(".0")
