"""Maps OS versions to release seasons, which dyld calls epochs, and by which it applies newer rules to newer SDKs."""

from probelink.formats.macho import constants as macho
from probelink.formats.macho.versions import get_device_platform

type Epoch = float  # the year of a fall release; the following spring release adds 0.5

FALL_2015, FALL_2018, FALL_2019, SPRING_2020, FALL_2020 = 2015, 2018, 2019, 2019.5, 2020
FALL_2021, FALL_2024, SPRING_2025, FALL_2025, FALL_2026 = 2021, 2024, 2024.5, 2025, 2026

# The year of a platform's fall release, minus its major version.
BASE_YEARS = {
    macho.PLATFORM_MACOS: 2009,
    macho.PLATFORM_IOS: 2006,
    macho.PLATFORM_TVOS: 2006,
    macho.PLATFORM_MACCATALYST: 2006,
    macho.PLATFORM_WATCHOS: 2013,
    macho.PLATFORM_BRIDGEOS: 2015,
    macho.PLATFORM_DRIVERKIT: 2000,
    macho.PLATFORM_XROS: 2022,
}
MACOS_10_BASE_YEAR = 2004  # the year of macOS 10.N, minus N
FIRST_UNIFIED_VERSION = 26  # the version of most platforms in fall 2025
SPRING_MINOR_VERSION = 4  # in the years for which a rule starts in spring
LIBSYSTEM_DIRECTORIES = ("/usr/lib/system/", "/System/DriverKit/usr/lib/system/")


def get_epoch(platform: int, version: int) -> Epoch:
    """Return the season in which `version` of `platform` was released, or 0 if the platform has no releases."""
    platform = get_device_platform(platform)
    major, minor = version >> 16, version >> 8 & 0xFF
    if platform not in BASE_YEARS or not major:
        return 0
    if platform == macho.PLATFORM_MACOS and major <= 10:
        return MACOS_10_BASE_YEAR + minor if major == 10 else 0
    year = BASE_YEARS[platform] + major
    if major >= FIRST_UNIFIED_VERSION and platform not in (macho.PLATFORM_BRIDGEOS, macho.PLATFORM_DRIVERKIT):
        year = FALL_2025 + major - FIRST_UNIFIED_VERSION
    return year + 0.5 if minor >= SPRING_MINOR_VERSION else year


def requires_linked_dylib(platform: int, sdk_version: int, install_name: str) -> bool:
    """Return whether dyld refuses an image that loads no dylib. The libraries that make up libSystem are exempt."""
    return get_epoch(platform, sdk_version) >= SPRING_2025 and not install_name.startswith(LIBSYSTEM_DIRECTORIES)
