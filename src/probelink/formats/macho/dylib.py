"""Reads the interface of a Mach-O dynamic library."""

import os

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.dylib_use import FLAGS_BY_COMMAND, read_use_flags
from probelink.formats.macho.image import Image, Symbol, decode_c_string
from probelink.formats.macho.interface import DylibInterface
from probelink.formats.macho.trie import ExportTrieReader
from probelink.formats.macho.versions import VERSION_MIN_COMMANDS, infer_platform


def read_command_string(body: memoryview) -> str:
    """Return the string of the `lc_str` field at the start of the load command `body`."""
    string_offset = int.from_bytes(body[:4], "little") - records.COMMAND_HEADER_SIZE
    return decode_c_string(body[max(0, string_offset) :])


def read_command_strings(image: Image, *command_types: int) -> list[str]:
    return [read_command_string(body) for body in image.get_command_bodies(*command_types)]


def read_build_versions(image: Image) -> dict[int, tuple[int, int]]:
    """Return the minimum OS version and the SDK version of each platform that `image` targets."""
    versions = {}
    for platform, command_type in VERSION_MIN_COMMANDS.items():
        for body in image.get_command_bodies(command_type):
            min_version, sdk_version = unpack_record(records.VERSION_MIN, body, "an LC_VERSION_MIN command")
            versions[infer_platform(platform, image.cputype)] = min_version, sdk_version
    for body in image.get_command_bodies(macho.LC_BUILD_VERSION):
        platform, min_version, sdk_version, _ = unpack_record(records.BUILD_VERSION, body, "LC_BUILD_VERSION")
        versions[platform] = min_version, sdk_version
    return versions


def read_platforms(image: Image) -> dict[int, int]:
    """Return the minimum OS version of each platform that `image` targets."""
    return {platform: min_version for platform, (min_version, _) in read_build_versions(image).items()}


def get_export_trie(image: Image) -> memoryview:
    for body in image.get_command_bodies(macho.LC_DYLD_INFO, macho.LC_DYLD_INFO_ONLY):
        offset, size = unpack_record(records.DYLD_INFO, body, "LC_DYLD_INFO")[-2:]
        return slice_checked(image.data, offset, size, "the export trie")
    return image.get_linkedit_data(macho.LC_DYLD_EXPORTS_TRIE)


def has_export_trie(image: Image) -> bool:
    """Return whether `image` has an export trie, which images for macOS 10.5 and iOS 3.0 lack."""
    return bool(image.get_command_bodies(macho.LC_DYLD_INFO, macho.LC_DYLD_INFO_ONLY, macho.LC_DYLD_EXPORTS_TRIE))


def pack_names(symbols: list[Symbol]) -> bytes:
    return b"".join([os.fsencode(symbol.name) + b"\0" for symbol in symbols])


def read_external_symbols(image: Image, *, is_defined: bool) -> list[Symbol]:
    return [
        symbol
        for symbol in image.read_symbols()
        if symbol.type & (macho.N_STAB | macho.N_PEXT | macho.N_EXT) == macho.N_EXT
        and (symbol.type & macho.N_TYPE in (macho.N_SECT, macho.N_ABS, macho.N_INDR)) == is_defined
    ]


def read_exports(image: Image, interface: DylibInterface) -> None:
    """Set the export lists of `interface` from the export trie of `image`, or else from its symbol table."""
    if has_export_trie(image):
        export_lists = ExportTrieReader(get_export_trie(image)).read_names()
        interface.exports, interface.weak_exports = export_lists[:2]
        interface.thread_local_exports, interface.weak_thread_local_exports = export_lists[2:]
    elif image.get_command_bodies(macho.LC_SYMTAB):
        symbols = read_external_symbols(image, is_defined=True)
        interface.exports = pack_names([symbol for symbol in symbols if not symbol.desc & macho.N_WEAK_DEF])
        interface.weak_exports = pack_names([symbol for symbol in symbols if symbol.desc & macho.N_WEAK_DEF])
    else:
        raise FormatError("corrupt: the image has neither an export trie nor LC_SYMTAB")


def read_dependencies(image: Image, interface: DylibInterface) -> None:
    """Set the re-exports and the other dependencies of `interface`."""
    # Before LC_REEXPORT_DYLIB, these commands selected dependencies by name.
    sub_names = set(read_command_strings(image, macho.LC_SUB_UMBRELLA, macho.LC_SUB_LIBRARY))
    for command_type, body in image.commands:
        if command_type in FLAGS_BY_COMMAND and (flags := read_use_flags(command_type, body)) != macho.DYLIB_USE_UPWARD:
            install_name = read_command_string(body)
            base_name = os.path.basename(install_name)
            is_named = not sub_names.isdisjoint((base_name, base_name.partition(".")[0]))
            is_reexported = flags & macho.DYLIB_USE_REEXPORT or is_named
            (interface.reexports if is_reexported else interface.dependencies).append(install_name)
    has_explicit_reexports = (
        has_export_trie(image)
        or image.flags & macho.MH_NO_REEXPORTED_DYLIBS
        or image.get_command_bodies(macho.LC_REEXPORT_DYLIB)
    )
    interface.reexports_subframeworks = bool(interface.install_name) and not has_explicit_reexports


def read_interface(image: Image) -> DylibInterface:
    """Return the interface of `image`, which is a dylib or a bundle loader. Only a dylib has an install name."""
    interface = DylibInterface("")
    if image.filetype == macho.MH_DYLIB_STUB and not image.commands:  # old SDKs have such placeholders
        return interface
    for body in image.get_command_bodies(macho.LC_ID_DYLIB):
        versions = unpack_record(records.DYLIB, body, "LC_ID_DYLIB")[-2:]
        interface.current_version, interface.compatibility_version = versions
        interface.install_name = read_command_string(body)
    if not interface.install_name and image.filetype not in (macho.MH_EXECUTE, macho.MH_BUNDLE):
        raise FormatError("corrupt: the dylib has no install name: LC_ID_DYLIB is missing or its name is empty")
    interface.architecture, interface.platforms = image.architecture, read_platforms(image)
    read_exports(image, interface)
    read_dependencies(image, interface)
    if not image.flags & macho.MH_TWOLEVEL:
        interface.flat_imports = pack_names(read_external_symbols(image, is_defined=False))
    interface.rpaths = read_command_strings(image, macho.LC_RPATH)
    interface.allowable_clients = read_command_strings(image, macho.LC_SUB_CLIENT)
    interface.umbrella = "".join(read_command_strings(image, macho.LC_SUB_FRAMEWORK))
    interface.app_extension_safe = bool(image.flags & macho.MH_APP_EXTENSION_SAFE)
    interface.dead_strippable = bool(image.flags & macho.MH_DEAD_STRIPPABLE_DYLIB)
    return interface
