"""Infers a missing -arch or -platform_version from the first input object, as Apple's linker does."""

import os

from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.files import read_bytes
from probelink.formats.archive import iterate_members
from probelink.formats.macho.constants import MH_OBJECT
from probelink.formats.macho.dylib import read_build_versions, read_platforms
from probelink.formats.macho.image import Image, is_macho
from probelink.formats.macho.universal import is_universal, read_slices
from probelink.linker.options.settings import Options
lazy from probelink.formats.bitcode.container import BitcodeFile, is_bitcode
lazy from probelink.formats.bitcode.triple import get_triple_architecture, get_triple_platform

MAX_EXAMINED_OBJECTS = 16  # keeps a link of many objects without an SDK version fast
MAX_COMMANDS_SIZE = 1 << 16


def infer_from_first_object(options: Options) -> None:
    """Set the architecture and the platform that `options` lack. A -r, -static or -preload link needs no platform."""
    for input_argument in options.inputs:
        with ErrorContext(input_argument.name):
            if input_argument.lookup == "file" and infer_from_file(input_argument.name, options):
                return
    if not options.architecture or (options.uses_dyld and options.filetype != MH_OBJECT):
        missing_option = "-platform_version" if options.architecture else "-arch"
        raise ProbelinkError(f"{missing_option} is missing, and cannot be inferred from any object on the command line")


def infer_from_file(path: str, options: Options) -> bool:
    """Set the architecture and the platform that `options` lack from the file at `path`. Return whether both are known.

    An object may have no platform load command, in which case a later object determines the platform.
    """
    file_data = memoryview(read_bytes(path))
    if is_universal(file_data):
        offset, size = read_slices(file_data).get(options.architecture, (0, 0))
        file_data = file_data[offset : offset + size]
    for _, member_data in iterate_members(path, file_data):
        if is_macho(member_data):
            image = Image(member_data)
            options.architecture = options.architecture or image.architecture
            if not options.platform:
                options.platform, options.min_version = min(read_platforms(image).items(), default=(0, 0))
        elif is_bitcode(member_data):
            triple = os.fsdecode(BitcodeFile(member_data).triple)
            options.architecture = options.architecture or get_triple_architecture(triple)
            if not options.platform:
                options.platform, options.min_version = get_triple_platform(triple)
        else:
            continue
        if options.platform:
            return True
    return False


def read_object_sdk_version(options: Options, platform: int) -> int:
    """Return the highest SDK version for `platform` in the first object files of the command line, or else 0."""
    paths = [argument.name for argument in options.inputs if argument.lookup == "file" and not argument.load_flags]
    sdk_version = 0
    for path in filter(os.path.isfile, paths[:MAX_EXAMINED_OBJECTS]):
        try:
            with open(path, "rb") as file:
                image = Image(memoryview(file.read(MAX_COMMANDS_SIZE)))
            if image.filetype == MH_OBJECT:
                sdk_version = max(sdk_version, read_build_versions(image).get(platform, (0, 0))[1])
        except FormatError, OSError:  # it is another type of file, or the load phase reports it
            continue
    return sdk_version
