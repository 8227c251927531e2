"""Reads text-based dylib stubs (.tbd), which are YAML up to version 4 and JSON in version 5."""

import os
lazy from collections.abc import Iterator

import cython

from probelink.errors import FormatError
from probelink.files import BYTE_ORDER_MARK
from probelink.formats.macho import constants as macho
from probelink.formats.macho.interface import DylibInterface
from probelink.formats.macho.versions import PLATFORM_ALIASES, PLATFORMS, infer_platform, parse_version
from probelink.formats.tbd.yaml_reader import TAG_KEY, StubMapping, StubScanner
lazy from probelink.formats.tbd.json_reader import parse_json_stub

DETECTION_SIZE = 4096  # the number of leading bytes that are examined to detect the format
DEFAULT_VERSION = parse_version("1")
# The tags of versions 1 and 2, in which Objective-C names have a leading underscore.
LEGACY_TAGS = (b"", b"!tapi-tbd-v1\0", b"!tapi-tbd-v2\0")
# An Objective-C name under one of these keys exports one symbol for each prefix.
OBJC_PREFIXES = {
    b"objc-classes": (b"_OBJC_CLASS_$_", b"_OBJC_METACLASS_$_"),
    b"objc-eh-types": (b"_OBJC_EHTYPE_$_",),
    b"objc-ivars": (b"_OBJC_IVAR_$_",),
}


def is_stub(data: memoryview) -> bool:
    prefix = bytes(data[:DETECTION_SIZE]).removeprefix(BYTE_ORDER_MARK).lstrip()
    return prefix.startswith((b"---", b"{", b"#", b"%YAML"))


def read_stub(data: memoryview, architecture: str, platform: int) -> Iterator[DylibInterface]:
    """Yield the interface of the main library in the stub `data`, and then that of each inlined library.

    Each library is read for the target that best matches `architecture` and `platform`. YAML is parsed on demand.
    """
    text = data[len(BYTE_ORDER_MARK) :] if data[: len(BYTE_ORDER_MARK)] == BYTE_ORDER_MARK else data
    is_json = bytes(text[:DETECTION_SIZE]).lstrip().startswith(b"{")
    documents = iterate_json_documents(text) if is_json else iter(StubScanner(text).read_document, None)
    reader = StubReader(architecture, platform)
    if (main_document := next(documents, None)) is None:
        raise FormatError("malformed stub: the file contains no library document")
    main_library = reader.read_interface(main_document)
    if not main_library.platforms:
        targets = ", ".join(get_targets(main_document))
        raise FormatError(f"the stub has no {architecture} target (available targets: {targets or 'none'})")
    yield main_library
    yield from map(reader.read_interface, documents)


def iterate_json_documents(text: memoryview) -> Iterator[StubMapping]:
    # This is a separate function because a compiled function resolves its lazy imports on entry.
    return iter(parse_json_stub(bytes(text)))


@cython.cfunc
def get_packed_strings(mapping: StubMapping, key: bytes) -> bytes:
    """Return the concatenated NUL-terminated strings under `key`. The result is empty if `key` has no strings."""
    value = mapping.get(key)
    return value if isinstance(value, bytes) else b""


@cython.cfunc
def get_strings(mapping: StubMapping, key: bytes) -> list[str]:
    packed_strings = get_packed_strings(mapping, key)
    return (
        packed_strings[: len(packed_strings) - 1].decode(errors="surrogateescape").split("\0") if packed_strings else []
    )


@cython.cfunc
def get_scalar(mapping: StubMapping, key: bytes) -> str:
    return "".join(get_strings(mapping, key))


@cython.cfunc
def get_packed_targets(mapping: StubMapping) -> bytes:
    return get_packed_strings(mapping, b"targets") + get_packed_strings(mapping, b"archs")


@cython.cfunc
def get_targets(mapping: StubMapping) -> list[str]:
    return get_strings(mapping, b"targets") + get_strings(mapping, b"archs")


@cython.cfunc
def read_version(document: StubMapping, key: bytes) -> int:
    text = get_scalar(document, key)
    return parse_version(text) if text else DEFAULT_VERSION


def parse_stub_platform(name: str) -> int:
    """Return the platform that `name` specifies by name or as `<number>`, or 0 if it is unknown."""
    digits = name.strip("<>")
    return PLATFORMS.get(PLATFORM_ALIASES.get(name, name), int(digits) if digits.isdecimal() and len(name) < 9 else 0)


class StubReader:
    """Converts stub documents to library interfaces for one architecture and platform.

    From version 4, a target has the form `architecture-platform`. In earlier versions it is only an architecture, and
    the document has a single `platform` key.
    """

    def __init__(self, architecture: str, platform: int) -> None:
        self.architecture, self.platform = architecture, platform
        self.cputype = macho.ARCHITECTURES[architecture][0]
        # Caches the results of `select_target`, because most documents of a stub have the same targets.
        self.target_cache: dict[tuple[bytes, bytes], tuple[bytes, list[int]]] = {}
        self.delimited_target = b""  # the target selected for the current document, with a NUL on each side

    def select_target(self, document: StubMapping) -> tuple[bytes, list[int]]:
        """Return the best target in `document`, delimited by NULs, and the platforms of all targets for `cputype`.

        A matching platform takes precedence over a matching CPU subtype.
        """
        candidates = []
        for target in get_targets(document):
            architecture, _, platform_name = target.partition("-")
            if macho.ARCHITECTURES.get(architecture, (0,))[0] != self.cputype:
                continue
            platforms = [parse_stub_platform(platform_name)] if platform_name else self.get_legacy_platforms(document)
            for platform in platforms:
                candidates.append((platform != self.platform, architecture != self.architecture, target, platform))
        best_target = min(candidates)[2] if candidates else ""
        return b"\0%s\0" % os.fsencode(best_target), [candidate[3] for candidate in candidates]

    def get_legacy_platforms(self, document: StubMapping) -> list[int]:
        """Return the platforms that the `platform` key of a document before version 4 specifies."""
        name = get_scalar(document, b"platform")
        if name == "zippered":
            return [macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST]
        # A stub with an Intel architecture is from a simulator SDK, so its arm64 target serves the simulator too.
        platform = parse_stub_platform(name)
        cputypes = [macho.ARCHITECTURES.get(architecture, (0,))[0] for architecture in get_targets(document)]
        candidates = [infer_platform(platform, cputype) for cputype in [self.cputype, *cputypes] if cputype]
        return list(dict.fromkeys(candidates if self.cputype == macho.CPU_TYPE_ARM64 else candidates[:1]))

    def find_entries(self, document: StubMapping, *keys: bytes) -> list[StubMapping]:
        """Return the mappings under `keys` that apply to the selected target."""
        matches = []
        for key in keys:
            value = document.get(key)
            for entry in value if isinstance(value, list) else ():
                if self.delimited_target in b"\0" + get_packed_targets(entry):
                    matches.append(entry)
        return matches

    def collect_strings(self, document: StubMapping, key: bytes, value_key: bytes) -> list[str]:
        """Return the strings under `value_key` in each entry of `key` that applies to the selected target."""
        return [string for entry in self.find_entries(document, key) for string in get_strings(entry, value_key)]

    def read_interface(self, document: StubMapping) -> DylibInterface:
        if get_strings(document, b"tbd-version") not in ([], ["4"]):
            raise FormatError(f"unsupported stub version {' '.join(get_strings(document, b'tbd-version'))}")
        cache_key = get_packed_targets(document), get_packed_strings(document, b"platform")
        selection = self.target_cache[cache_key] = self.target_cache.get(cache_key) or self.select_target(document)
        self.delimited_target, platforms = selection
        interface = DylibInterface(get_scalar(document, b"install-name"))
        if not interface.install_name:
            raise FormatError("truncated or malformed stub: a library has no install-name")
        interface.current_version = read_version(document, b"current-version")
        interface.compatibility_version = read_version(document, b"compatibility-version")
        interface.architecture = os.fsdecode(self.delimited_target.strip(b"\0")).partition("-")[0]
        interface.platforms = dict.fromkeys(platforms, 0)
        interface.app_extension_safe = "not_app_extension_safe" not in get_strings(document, b"flags")
        interface.reexports = self.collect_strings(document, b"reexported-libraries", b"libraries")
        interface.allowable_clients = self.collect_strings(document, b"allowable-clients", b"clients")
        umbrellas = self.collect_strings(document, b"parent-umbrella", b"umbrella")
        umbrellas += get_strings(document, b"parent-umbrella")  # a scalar before version 4
        interface.umbrella = umbrellas[0] if umbrellas else ""
        interface.rpaths = self.collect_strings(document, b"rpaths", b"paths")
        for entry in self.find_entries(document, b"exports", b"reexports", b"re-exports"):
            add_exports(interface, entry, get_packed_strings(document, TAG_KEY) in LEGACY_TAGS)
        if "flat_namespace" in get_strings(document, b"flags"):
            undefineds = self.find_entries(document, b"undefineds")
            interface.flat_imports = b"".join([get_packed_strings(entry, b"symbols") for entry in undefineds])
        return interface


def add_exports(interface: DylibInterface, entry: StubMapping, has_objc_underscores: bool) -> None:
    """Add the symbols, re-exported libraries and allowable clients of the export list `entry` to `interface`."""
    interface.exports += get_packed_strings(entry, b"symbols")
    for key, prefixes in OBJC_PREFIXES.items():
        if names := get_packed_strings(entry, key):
            # With a NUL before each name instead of after it, one `replace` call changes the start of every name.
            names = (b"\0" + names.removesuffix(b"\0")).replace(b"\0_" if has_objc_underscores else b"\0", b"\0")
            interface.exports += b"".join([names.replace(b"\0", b"\0" + prefix)[1:] + b"\0" for prefix in prefixes])
    interface.weak_exports += get_packed_strings(entry, b"weak-symbols")
    interface.weak_exports += get_packed_strings(entry, b"weak-def-symbols")
    interface.thread_local_exports += get_packed_strings(entry, b"thread-local-symbols")
    interface.reexports += get_strings(entry, b"re-exports")
    interface.allowable_clients += get_strings(entry, b"allowable-clients") + get_strings(entry, b"allowed-clients")
