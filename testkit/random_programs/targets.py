"""The architectures, platforms and deployment targets of generated programs."""

from typing import NamedTuple


class Platform(NamedTuple):
    number: int  # the value in LC_BUILD_VERSION
    triple_suffix: str  # `{}` is the placeholder for the version
    stub_name: str  # the name in the targets of a .tbd file
    versions_by_arch: dict[str, str]


# visionOS is missing because ld64 956.6 does not know it.
# The versions lie on both sides of each version at which one of Apple's defaults changes.
PLATFORMS = {
    "macos": Platform(
        1,
        "macos{}",
        "macos",
        {
            "x86_64": "10.6 10.7 10.8 10.9 10.13 10.14 10.15 11.0 12.0 13.0 15.0 26.0",
            "arm64": "11.0 12.0 13.0 15.0 26.0",
        },
    ),
    "ios": Platform(
        2, "ios{}", "ios", {"arm64": "7.0 8.0 11.0 12.0 13.0 13.4 14.0 15.0 18.0 26.0", "armv7": "5.0 6.0 7.0 9.0 10.0"}
    ),
    "tvos": Platform(3, "tvos{}", "tvos", {"arm64": "9.0 12.0 13.0 14.0 15.0 26.0"}),
    "watchos": Platform(
        4, "watchos{}", "watchos", {"armv7k": "2.0 5.0 6.0 8.0", "arm64_32": "5.0 6.0 7.0 8.0 11.0", "arm64": "26.0"}
    ),
    "bridgeos": Platform(5, "bridgeos{}", "bridgeos", {"arm64": "3.0 4.0 6.0"}),
    "mac-catalyst": Platform(
        6, "ios{}-macabi", "maccatalyst", {"x86_64": "13.1 14.0 15.0 16.0", "arm64": "14.0 15.0 16.0 26.0"}
    ),
    "ios-simulator": Platform(
        7,
        "ios{}-simulator",
        "ios-simulator",
        {"x86_64": "8.0 12.0 13.0 15.0 16.0", "arm64": "12.0 14.0 15.0 16.0 26.0"},
    ),
    "tvos-simulator": Platform(
        8, "tvos{}-simulator", "tvos-simulator", {"x86_64": "9.0 13.0 15.0", "arm64": "12.0 14.0 15.0 16.0"}
    ),
    "watchos-simulator": Platform(
        9, "watchos{}-simulator", "watchos-simulator", {"x86_64": "5.0 6.0 8.0", "arm64": "5.0 7.0 8.0 9.0"}
    ),
    "driverkit": Platform(10, "driverkit{}", "driverkit", {"x86_64": "19.0 21.0", "arm64": "20.0 21.0 22.0"}),
}
PLATFORM_WEIGHTS = {"macos": 9, "ios": 4, "watchos": 2, "ios-simulator": 2}  # The other platforms have a weight of 1.
LATEST_SDK_VERSION = "26.0"
# arm64e has its own seeds. Its fixups are threaded binds, chains of format 1 or chains of format 12, by version.
ARM64E_VERSIONS = {
    "macos": "11.0 12.0 13.0 15.0 26.0",
    "ios": "12.0 13.0 13.4 14.0 15.0 18.0 26.0",
    "tvos": "14.0 15.0",
    "watchos": "26.0",
    "mac-catalyst": "14.0 15.0",
    "driverkit": "20.0 21.0",
}


class Target(NamedTuple):
    arch: str
    platform_name: str
    version: str
    sdk_version: str

    @property
    def platform(self):
        return PLATFORMS[self.platform_name]

    @property
    def triple(self):
        return f"{self.arch}-apple-{self.platform.triple_suffix.format(self.version)}"

    @property
    def link_options(self):
        return ["-arch", self.arch, "-platform_version", self.platform_name, self.version, self.sdk_version]

    @property
    def system_root(self):
        """The prefix of the install names of the system's libraries."""
        return "/System/DriverKit" if self.platform_name == "driverkit" else ""

    @property
    def supports_thread_locals(self):
        return not (self.arch.startswith("armv7") or self.is_before("macos", 10, 7) or self.is_before("ios", 9))

    @property
    def entry_point_name(self):
        """The symbol at which an executable starts. Before LC_MAIN, it was the `start` routine of crt1.o."""
        return "start" if self.is_before("macos", 10, 8) or self.is_before("ios", 6) else "_main"

    def is_before(self, platform_name, *version):
        """Return whether the platform is `platform_name` or its simulator, in a version before `version`."""
        is_older = tuple(map(int, self.version.split("."))) < version
        return is_older and self.platform_name.removesuffix("-simulator") == platform_name


def choose_target(choices):
    platform_name = _choose_platform_name(choices, list(PLATFORMS))
    arch, versions = choices.choice(list(PLATFORMS[platform_name].versions_by_arch.items()))
    return _choose_versions(choices, arch, platform_name, versions)


def choose_arm64e_target(choices):
    platform_name = _choose_platform_name(choices, list(ARM64E_VERSIONS))
    return _choose_versions(choices, "arm64e", platform_name, ARM64E_VERSIONS[platform_name])


def _choose_platform_name(choices, names):
    return choices.choices(names, [PLATFORM_WEIGHTS.get(name, 1) for name in names])[0]


def _choose_versions(choices, arch, platform_name, versions):
    version = choices.choice(versions.split())
    return Target(arch, platform_name, version, choices.choice([version, LATEST_SDK_VERSION]))
