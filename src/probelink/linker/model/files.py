"""The input files and dylibs of a link."""

lazy from collections.abc import Callable

from probelink.formats.macho import constants as macho
lazy from probelink.formats.archive import Archive
lazy from probelink.formats.macho.interface import DylibInterface

DYNAMIC_LOOKUP_DYLIB = 0  # the index in `LinkContext.dylibs` for imports that dyld looks up in every image
# Dylib.deferral: what dyld postpones until the dylib's first use. Each value is also the load flag that requests it.
DELAYED = "delay"  # running its initializers
LAZY_LOADED = "lazy_load"  # loading it


class InputFile:
    """A file, or the slice of a universal file that is being linked."""

    is_lto_output = False  # whether this link compiled it from bitcode
    # For such a file, this returns the bitcode object that defined the symbol with a given name, or 0 if it is unknown.
    find_source_object: Callable[[str], int] | None = None
    identity = 0, 0  # the device and inode numbers, which are the same for every path of one file
    is_dylib = False  # whether it was read as a dylib or a stub
    universal_range: tuple[int, int] | None = None  # the start and end of the whole file, if this is a slice
    archive: Archive | None = None
    force_load_option = ""  # the option that loads all members of `archive`, if there is one
    index_rows = 0, 0  # the range of InputSymbolIds for the symbol index of `archive`

    def __init__(self, path: str, start: int, size: int, mtime: int) -> None:
        self.path, self.start, self.size, self.mtime = path, start, size, mtime


class Dylib:
    """A library for which the output can have a load command. Several dylibs can share an install name."""

    is_public = False  # whether a client of a library that re-exports this one would load it directly
    moved_from: Dylib | None = None  # the dylib whose `$ld$previous` directives name this one, if there is no file
    deferral = ""  # DELAYED or LAZY_LOADED, if `select_deferred_dylibs` defers the dylib
    activation_name = ""  # the install name that the first use of a deferred dylib opens
    export_rows = 0, 0  # the range of InputSymbolIds that a direct dylib adds at its position among the inputs

    def __init__(self, path: str, interface: DylibInterface | None) -> None:
        self.path, self.interface = path, interface
        self.install_name = interface.install_name if interface else ""
        self.current_version = interface.current_version if interface else 0
        self.compatibility_version = interface.compatibility_version if interface else 0
        # The requested flags: the `InputArgument.load_flags` that name the dylib, and "explicit" for the command line.
        self.load_flags: set[str] = set()
        # `assign_dylib_ordinals` sets these two attributes.
        self.load_command_type = macho.LC_LOAD_DYLIB
        self.ordinal = macho.BIND_SPECIAL_DYLIB_FLAT_LOOKUP
