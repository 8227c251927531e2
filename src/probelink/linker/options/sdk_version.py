"""Determines the SDK version when the command line has none, as when Clang takes the linker for an old ld64."""

import os
lazy from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.formats.macho.constants import PLATFORM_MACCATALYST
from probelink.formats.macho.releases import FIRST_UNIFIED_VERSION
from probelink.formats.macho.versions import parse_version
lazy from probelink.linker.options.inference import read_object_sdk_version
lazy from probelink.linker.options.settings import Options

SETTINGS_FILE_NAME = "SDKSettings.json"
VERSION_KEY = ("Version",)
CATALYST_MAP_KEY = "VersionMap", "macOS_iOSMac"
MAJOR_VERSION_SHIFT = 16
CATALYST_MAJOR_VERSION_OFFSET = 3  # before FIRST_UNIFIED_VERSION, macOS N contains Mac Catalyst N + 3
MAX_KEY_COUNT = 3  # no member that is nested more deeply is needed


def get_settings_path(options: Options) -> str:
    return os.path.join(options.syslibroots[0], SETTINGS_FILE_NAME) if options.syslibroots else ""


def infer_sdk_version(options: Options, platform: int, min_version: int) -> int:
    """Return the version in the first SDK's settings, else in its name, else in the objects, else `min_version`."""
    settings = read_settings(get_settings_path(options))
    version_text = settings.get(VERSION_KEY, "")
    version = parse_optional_version(version_text) or parse_directory_name(options.syslibroots)
    if not version:
        return max(read_object_sdk_version(options, platform), min_version)
    if platform == PLATFORM_MACCATALYST:  # it is built with the macOS SDK, but has the versions of iOS
        mapped_version = parse_optional_version(settings.get((*CATALYST_MAP_KEY, version_text), ""))
        return mapped_version or max(get_catalyst_version(version), min_version)
    return version


def get_catalyst_version(macos_version: int) -> int:
    """Return the version of Mac Catalyst that `macos_version` contains."""
    is_unified = macos_version >> MAJOR_VERSION_SHIFT >= FIRST_UNIFIED_VERSION
    return macos_version if is_unified else macos_version + (CATALYST_MAJOR_VERSION_OFFSET << MAJOR_VERSION_SHIFT)


def parse_optional_version(text: str) -> int:
    try:
        return parse_version(text)
    except FormatError:
        return 0


def parse_directory_name(syslibroots: list[str]) -> int:
    """Return the version in a name such as MacOSX14.2.sdk of the first of `syslibroots` or its target, or else 0."""
    for path in (*syslibroots[:1], *map(os.path.realpath, syslibroots[:1])):
        name = os.path.basename(path.rstrip("/"))
        stem = name.removesuffix(".sdk").removesuffix(".Internal")
        if name.endswith(".sdk") and (version := parse_optional_version(stem[len(stem.rstrip("0123456789.")) :])):
            return version
    return 0


def read_settings(path: str) -> dict[tuple[str, ...], str]:
    """Return the string members of the JSON file at `path` by their key paths, or nothing if it cannot be read."""
    try:
        if not os.path.isfile(path):
            return {}
        with open(path, "rb") as file:
            return dict(iterate_string_members(os.fsdecode(file.read())))
    except OSError:
        return {}


def iterate_string_members(text: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the key path and the value of each member of an object in the JSON `text` whose value is a string.

    Escapes are not decoded. The `json` module is not used, because importing it takes a quarter of a small link.
    """
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"')  # punctuation and strings alternate
    keys: list[str] = []  # the current key of each open object
    for punctuation, string, next_punctuation in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
        for character in punctuation:
            if character == "{":
                keys.append("")
            elif character == "}":
                del keys[-1:]
        if keys and next_punctuation.lstrip().startswith(":"):
            keys[-1] = string
        elif punctuation.strip() == ":" and len(keys) <= MAX_KEY_COUNT:
            yield tuple(keys), string
