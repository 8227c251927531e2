"""Reads dylibs and .tbd stubs, and finds the libraries that they re-export or depend on."""

import os
lazy from collections.abc import Iterator

from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.versions import get_device_platform, get_platform_name
from probelink.formats.tbd.reader import read_stub
from probelink.linker.load.dylib_directives import Directives
from probelink.linker.load.files import (
    diagnose_architecture,
    format_mismatch,
    get_file_contents,
    open_file,
    read_filetype,
)
lazy from probelink.formats.macho.dylib import read_interface
lazy from probelink.formats.macho.image import Image
lazy from probelink.formats.macho.interface import DylibInterface
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.search_paths import SearchPaths
lazy from probelink.linker.model.files import InputFile


class Library:
    """A dylib, or one of the libraries in a stub. It gets a `Dylib` only if the output can have its load command."""

    def __init__(self, ctx: LinkContext, path: str, interface: DylibInterface) -> None:
        self.path, self.interface = path, interface
        self.directives = Directives(ctx, path, interface)
        self.reexports: list[Library] | None = None  # None until `LibraryFinder.list_reexports` has found them

    @property
    def is_renamed(self) -> bool:
        """Whether a directive gives the library another install name for the deployment target."""
        return self.directives.install_name != self.interface.install_name


def diagnose_platform(ctx: LinkContext, interface: DylibInterface, *, is_indirect: bool) -> str:
    """Return an error message if `interface` is not built for the target platform, or else ""."""
    platform, platforms = ctx.options.platform, interface.platforms
    if not platforms or platform in platforms:
        return ""
    # A simulator process loads the low-level libsystem_* libraries of the macOS host.
    if get_device_platform(platform) != platform and "/system/libsystem_" in interface.install_name:
        return ""
    # The libraries of Mac Catalyst are built on those of macOS.
    if is_indirect and platform == macho.PLATFORM_MACCATALYST and macho.PLATFORM_MACOS in platforms:
        return ""
    return format_mismatch("platform", ", ".join(map(get_platform_name, platforms)), get_platform_name(platform))


def check_extension_safety(ctx: LinkContext, library: Library) -> None:
    if ctx.options.application_extension and not library.interface.app_extension_safe:
        ctx.warn(f"{library.path}: {library.interface.install_name} is not safe for use in application extensions")


class LibraryFinder:
    def __init__(self, ctx: LinkContext, search_paths: SearchPaths) -> None:
        self.ctx, self.search_paths = ctx, search_paths
        self.libraries: dict[str, Library] = {}  # by the install name that the library has or was searched for
        self.libraries_by_path: dict[str, Library] = {}  # the main library of each file
        # The libraries that stubs inline are parsed on demand, because libc.tbd repeats all of libSystem.tbd.
        self.unparsed_interfaces: dict[str, Iterator[DylibInterface]] = {}  # by the path of the stub
        self.inlined_interfaces: dict[str, tuple[str, DylibInterface]] = {}  # with the stub's path, by install name

    def read_library(self, file: InputFile) -> Library:
        """Return the main library in `file`. Files with the same install name and exports share one result."""
        contents = get_file_contents(self.ctx, file)
        file.is_dylib = True
        self.ctx.files.append(file)
        if read_filetype(contents):
            if message := diagnose_architecture(self.ctx, contents):
                raise FormatError(message)
            interface = read_interface(Image(contents))
        else:
            interfaces = read_stub(contents, self.ctx.target.name, self.ctx.options.platform)
            interface = next(interfaces)
        if self.ctx.options.dylib_subtypes_must_match and interface.architecture != self.ctx.target.name:
            mismatch = format_mismatch("architecture", interface.architecture, self.ctx.target.name)
            raise FormatError(f"{mismatch}, because LD_DYLIB_CPU_SUBTYPES_MUST_MATCH is set")
        library = self.libraries.get(interface.install_name)
        if not library or vars(library.interface) != vars(interface):
            library = Library(self.ctx, file.path, interface)
            self.libraries.setdefault(interface.install_name, library)
            if not read_filetype(contents):
                self.unparsed_interfaces[file.path] = interfaces
        self.libraries_by_path[file.path] = library
        return library

    def list_reexports(self, parent: Library) -> list[Library]:
        """Return the libraries that `parent` re-exports, except the one that this link is building."""
        if parent.reexports is None:
            parent.reexports = []
            for install_name in parent.interface.reexports:
                if install_name != self.ctx.options.install_name:
                    parent.reexports.append(self.require_library(install_name, parent))
            if parent.interface.reexports_subframeworks:
                name = os.path.basename(parent.interface.install_name)
                dependencies = self.list_dependencies(parent)
                parent.reexports += [child for child in dependencies if child.interface.umbrella == name]
        return parent.reexports

    def list_dependencies(self, parent: Library) -> list[Library]:
        """Return those of the other dependencies of `parent` that exist."""
        install_names = [name for name in parent.interface.dependencies if name != self.ctx.options.install_name]
        return [library for name in install_names if (library := self.find_library(name, parent))]

    def require_library(self, install_name: str, parent: Library) -> Library:
        if not (library := self.find_library(install_name, parent)):
            raise ProbelinkError(f"{parent.path}: cannot find the re-exported dylib {install_name}")
        if message := diagnose_platform(self.ctx, library.interface, is_indirect=True):
            self.ctx.warn(f"{library.path}: {message}")
        check_extension_safety(self.ctx, library)
        return library

    def find_library(self, install_name: str, parent: Library) -> Library | None:
        """Return the library `install_name`, which `parent` refers to. A library that is already known prevails."""
        library = (
            self.libraries.get(install_name)
            or self.read_dylib_file_option(install_name)
            or self.find_inlined_library(install_name, [parent.path])
            or self.search_library(install_name, parent)
            or self.find_inlined_library(install_name, list(self.unparsed_interfaces))
        )
        if library:
            self.libraries[install_name] = library
        return library

    def read_dylib_file_option(self, install_name: str) -> Library | None:
        """Return the library that -dylib_file gives for `install_name`. An unusable file causes only a warning."""
        if (path := self.ctx.options.dylib_files.get(install_name)) is None:
            return None
        try:
            return self.open_library(self.search_paths.find_file(path))
        except ProbelinkError as error:
            self.ctx.warn(f"ignoring -dylib_file for {install_name}: {error}")
            return None

    def find_inlined_library(self, install_name: str, stub_paths: list[str]) -> Library | None:
        """Return the library `install_name` if one of `stub_paths`, or a stub that was parsed before, inlines it."""
        for path in stub_paths:
            with ErrorContext(path):
                for interface in self.unparsed_interfaces.pop(path, ()):
                    self.inlined_interfaces.setdefault(interface.install_name, (path, interface))
        match = self.inlined_interfaces.get(install_name)
        return Library(self.ctx, *match) if match else None

    def search_library(self, install_name: str, parent: Library) -> Library | None:
        options = self.ctx.options
        rpaths = parent.interface.rpaths + options.rpaths
        path = self.search_paths.find_dependent_dylib(install_name, parent.path, rpaths)
        if not path:
            return None
        is_executable_known = options.filetype == macho.MH_EXECUTE or options.executable_path
        if install_name.startswith("@executable_path/") and not is_executable_known:
            self.ctx.warn(
                f"{parent.path}: assuming that {install_name} is {path}; -executable_path names the executable"
            )
        return self.open_library(path)

    def open_library(self, path: str) -> Library:
        with ErrorContext(path):
            return self.libraries_by_path.get(path) or self.read_library(open_file(self.ctx, path))
