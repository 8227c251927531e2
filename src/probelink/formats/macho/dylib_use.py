"""The dylib_use_command, whose flags can combine the kinds of dependency and can delay initialization."""

import os
from struct import Struct

from probelink.formats.macho import constants as macho
from probelink.formats.macho import records

DYLIB_USE = Struct("<5I")  # nameoff, marker, current_version, compat_version, flags
NAME_OFFSET = records.COMMAND_HEADER_SIZE + DYLIB_USE.size
COMPATIBILITY_VERSION = 0x1_0000  # dyld defines this field as a constant
# The flags that are equivalent to each type of dylib_command.
FLAGS_BY_COMMAND = {
    macho.LC_LOAD_DYLIB: 0,
    macho.LC_LOAD_WEAK_DYLIB: macho.DYLIB_USE_WEAK_LINK,
    macho.LC_REEXPORT_DYLIB: macho.DYLIB_USE_REEXPORT,
    macho.LC_LOAD_UPWARD_DYLIB: macho.DYLIB_USE_UPWARD,
}


def read_use_flags(command_type: int, body: memoryview) -> int:
    """Return the DYLIB_USE_* flags of a dependency's command, which is a dylib_command or a dylib_use_command."""
    if len(body) >= DYLIB_USE.size:
        fields: tuple[int, ...] = DYLIB_USE.unpack_from(body)
        if fields[:2] == (NAME_OFFSET, macho.DYLIB_USE_MARKER):
            return fields[-1]
    return FLAGS_BY_COMMAND[command_type]


def create_use_command(install_name: str, current_version: int, flags: int) -> tuple[int, bytes]:
    fields = DYLIB_USE.pack(NAME_OFFSET, macho.DYLIB_USE_MARKER, current_version, COMPATIBILITY_VERSION, flags)
    command_type = macho.LC_LOAD_WEAK_DYLIB if flags & macho.DYLIB_USE_WEAK_LINK else macho.LC_LOAD_DYLIB
    return command_type, fields + os.fsencode(install_name) + b"\0"
