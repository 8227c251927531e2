"""Decides which dylib provides each export, and in which order the exports take part in symbol resolution.

The rules are ld64's. A library is *direct* if the command line or an object's linker option names it. It is *implicit*
if it is public and a direct or implicit library re-exports it. These two kinds can have a load command, and provide
their own symbols. The symbols of any other re-exported library are provided by the library that re-exports it. The
implicit libraries are searched after all direct libraries and archives.
"""

import os

from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.interface import DylibInterface
from probelink.formats.macho.versions import format_version
from probelink.formats.tbd.reader import is_stub
from probelink.linker.load.files import read_filetype
from probelink.linker.load.libraries import Library, LibraryFinder, check_extension_safety, diagnose_platform
from probelink.linker.model.files import Dylib
from probelink.linker.model.tables import IMPORTED, STRONG_REFERENCE, THREAD_LOCAL, UNDEFINED, WEAK_DEFINITION
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.dylib_directives import PreviousLibrary
lazy from probelink.linker.load.search_paths import SearchPaths
lazy from probelink.linker.model.files import InputFile

PUBLIC_FRAMEWORK_DIRECTORY = "/System/Library/Frameworks/"
SYSTEM_DIRECTORIES = ("/usr/lib/", "/System/Library/")


class PlatformMismatchError(ProbelinkError):
    """A dylib is not built for the target platform."""


def is_dylib_or_stub(contents: memoryview, load_flags: tuple[str, ...]) -> bool:
    """Return whether `contents` is linked as a dylib. That includes the image that -bundle_loader names."""
    filetype = read_filetype(contents)
    is_bundle_loader = filetype in (macho.MH_EXECUTE, macho.MH_BUNDLE) and "loader" in load_flags
    return filetype in (macho.MH_DYLIB, macho.MH_DYLIB_STUB) or is_bundle_loader or is_stub(contents)


def is_public_library(library: Library) -> bool:
    """Return whether any client may load `library` itself: it is in /usr/lib, or is a top-level system framework."""
    if library.interface.allowable_clients or library.is_renamed:
        return False
    install_name = library.interface.install_name
    directory, _, base_name = install_name.rpartition("/")
    return directory == "/usr/lib" or install_name.startswith(f"{PUBLIC_FRAMEWORK_DIRECTORY}{base_name}.")


def get_short_name(path: str) -> str:
    """Return the short name of the dylib at `path`: for example, `foo` for `/usr/lib/libfoo_debug.A.dylib`."""
    return os.path.basename(path).removeprefix("lib").partition(".")[0].partition("_")[0]


def format_newer_version(path: str, min_version: int, target_min_version: int) -> str:
    """Return the warning for an input at `path` that was built for a later OS version than the output."""
    return (
        f"{path}: minimum OS version {format_version(min_version)} "
        f"is newer than the target minimum {format_version(target_min_version)}"
    )


class DylibLoader:
    """Adds dylibs to `LinkContext.dylibs`, which a dylib index refers to, and their exports to `InputSymbols`."""

    def __init__(self, ctx: LinkContext, search_paths: SearchPaths) -> None:
        self.ctx, self.options = ctx, ctx.options
        self.finder = LibraryFinder(ctx, search_paths)
        self.dylib_indexes: dict[Library, int] = {}  # the first dylib of each direct or implicit library
        self.previous_dylib_indexes: dict[tuple[int, PreviousLibrary], int] = {}  # the key has the source's index
        self.pending_dylibs: list[tuple[Library, int]] = []  # direct dylibs whose exports have not been added
        # Auto-linked dylibs that ld64 ignores, because another library is meant to provide their symbols.
        self.fallback_dylibs: list[tuple[Library, int]] = []
        self.implicit_libraries: dict[Library, None] = {}  # an ordered set, which includes auto-linked libraries
        self.exported_libraries: set[Library] = set()  # those whose exports have all been added

    # Direct dylibs.

    def open_dylib(self, file: InputFile, load_flags: tuple[str, ...]) -> Dylib:
        """Return a dylib for `file`. `add_direct_exports` later sets its `export_rows`."""
        with ErrorContext(file.path):
            library = self.finder.read_library(file)
        is_auto_linked, interface = "auto" in load_flags, library.interface
        if message := diagnose_platform(self.ctx, interface, is_indirect=False):
            raise PlatformMismatchError(f"{file.path}: {message}")
        min_version = interface.platforms.get(self.options.platform, 0)
        # A system library has the version of its SDK, but each OS release provides its own build.
        if min_version > self.options.min_version and not interface.install_name.startswith(SYSTEM_DIRECTORIES):
            self.ctx.warn(format_newer_version(file.path, min_version, self.options.min_version))
        check_extension_safety(self.ctx, library)
        is_allowed = self.is_allowed_client(interface)
        if interface.allowable_clients and not is_allowed and not is_auto_linked:
            message = f"{self.get_client_name()} is not one of its allowed clients"
            raise ProbelinkError(f"{file.path}: cannot link directly with this dylib: {message}")
        is_renamed_framework = library.is_renamed and ".framework/" in file.path
        is_fallback = is_auto_linked and (not is_allowed or is_renamed_framework)
        (self.fallback_dylibs if is_fallback else self.pending_dylibs).append((library, self.add_dylib(library)))
        self.ctx.dylibs[-1].path = file.path
        if is_auto_linked and not is_fallback:
            self.implicit_libraries[library] = None
        return self.ctx.dylibs[-1]

    def get_client_name(self) -> str:
        return self.options.client_name or get_short_name(self.options.install_name)

    def is_allowed_client(self, interface: DylibInterface) -> bool:
        """Return whether `interface` is unrestricted, or the output is its umbrella, its sibling or a listed client."""
        if not interface.umbrella and not interface.allowable_clients:
            return True
        client_name, options = self.get_client_name(), self.options
        umbrella_names = client_name, get_short_name(options.install_name), options.umbrella
        is_in_umbrella = bool(interface.umbrella) and interface.umbrella in umbrella_names
        return is_in_umbrella or any(name.startswith(client_name) for name in interface.allowable_clients)

    def add_dylib(self, library: Library) -> int:
        dylib = Dylib(library.path, library.interface)
        dylib.install_name = library.directives.install_name
        dylib.compatibility_version = library.directives.compatibility_version
        dylib.is_public = self.options.implicit_dylibs and is_public_library(library)
        self.dylib_indexes.setdefault(library, len(self.ctx.dylibs))
        self.ctx.dylibs.append(dylib)
        return len(self.ctx.dylibs) - 1

    def add_direct_exports(self) -> None:
        """Add the exports of the dylibs that were opened since the last call."""
        dylibs, self.pending_dylibs = self.pending_dylibs, []
        input_symbols = self.ctx.tables.input_symbols
        self.find_implicit_libraries([library for library, _ in dylibs])
        for library, dylib_index in dylibs:
            first_row = input_symbols.count
            self.add_exports(library, dylib_index)
            if self.options.flat_namespace and self.options.filetype == macho.MH_EXECUTE:
                # The dylib may expect the executable to define these, so they fetch archive members.
                self.ctx.add_input_symbols(library.interface.flat_imports, UNDEFINED, STRONG_REFERENCE)
            self.ctx.dylibs[dylib_index].export_rows = first_row, input_symbols.count

    # Indirect dylibs.

    def list_public_reexports(self, library: Library) -> list[Library]:
        reexports = self.finder.list_reexports(library)
        links_implicitly = self.options.implicit_dylibs and not self.options.flat_namespace
        return list(filter(is_public_library, reexports)) if links_implicitly else []

    def find_implicit_libraries(self, direct_libraries: list[Library]) -> None:
        worklist = direct_libraries
        while worklist:
            for child in self.list_public_reexports(worklist.pop()):
                if child not in self.implicit_libraries:
                    self.implicit_libraries[child] = None
                    worklist.append(child)

    def add_indirect_exports(self) -> range:
        """Add and return the input symbols of the libraries that are searched last."""
        first_row = self.ctx.tables.input_symbols.count
        self.add_implicit_exports()
        if self.fallback_dylibs:
            self.pending_dylibs, self.fallback_dylibs = self.fallback_dylibs, []
            self.add_direct_exports()
            self.add_implicit_exports()
        self.propagate_weak_linking()
        if self.options.flat_namespace:
            self.add_dependency_exports()
        return range(first_row, self.ctx.tables.input_symbols.count)

    def add_implicit_exports(self) -> None:
        for library in sorted(self.implicit_libraries, key=lambda library: library.interface.install_name):
            self.add_exports(library, self.dylib_indexes.get(library) or self.add_dylib(library))

    def propagate_weak_linking(self) -> None:
        """Link each implicit library weakly if a weak library re-exports it, unless the command line names it."""
        load_flags = {library: self.ctx.dylibs[index].load_flags for library, index in self.dylib_indexes.items()}
        worklist = [library for library, flags in load_flags.items() if "weak" in flags]
        while worklist:
            for child in self.list_public_reexports(worklist.pop()):
                if not load_flags[child] & {"weak", "explicit"}:
                    load_flags[child].add("weak")
                    worklist.append(child)

    def add_dependency_exports(self) -> None:
        """Attribute the exports of all transitive dependencies, which a flat lookup searches, to a direct dylib."""
        worklist, visited_libraries = list(self.dylib_indexes.items()), set(self.dylib_indexes)
        for library, dylib_index in worklist:
            for child in self.finder.list_reexports(library) + self.finder.list_dependencies(library):
                if child not in visited_libraries:
                    visited_libraries.add(child)
                    worklist.append((child, dylib_index))
                    self.add_exports(child, dylib_index)

    # Exports.

    def add_exports(self, root: Library, dylib_index: int) -> None:
        """Add the exports of `root`, and of its re-exports that are not implicit, as those of dylib `dylib_index`."""
        stack: list[tuple[Library, set[bytes]]] = [(root, set())]  # each with the names that its parents hide
        visited_libraries = set()
        while stack:
            library, hidden_names = stack.pop()
            if library in visited_libraries or library in self.exported_libraries:
                continue
            visited_libraries.add(library)
            if not hidden_names:
                self.exported_libraries.add(library)
            if library.directives.hidden_names:
                hidden_names = hidden_names | library.directives.hidden_names
            self.add_moved_exports(library, dylib_index, hidden_names)
            self.add_own_exports(library, dylib_index, hidden_names)
            reexports = reversed(self.finder.list_reexports(library))
            stack += [(child, hidden_names) for child in reexports if child not in self.implicit_libraries]

    def add_own_exports(self, library: Library, dylib_index: int, hidden_names: set[bytes]) -> None:
        interface = library.interface
        for flags, names in (
            (0, interface.exports + b"\0".join([*library.directives.added_names, b""])),
            (WEAK_DEFINITION, interface.weak_exports),
            (THREAD_LOCAL, interface.thread_local_exports),
            (WEAK_DEFINITION | THREAD_LOCAL, interface.weak_thread_local_exports),
        ):
            if hidden_names:
                names = b"".join([name + b"\0" for name in names.split(b"\0")[:-1] if name not in hidden_names])
            if names:
                self.ctx.add_input_symbols(names, IMPORTED, flags, dylib_index)

    def add_moved_exports(self, library: Library, dylib_index: int, hidden_names: set[bytes]) -> None:
        """Add the symbols that `$ld$previous` moves. They prevail over the regular exports, which are added later."""
        if not library.directives.moved_names:
            return
        thread_local_names = set(library.interface.thread_local_exports.split(b"\0"))
        groups: dict[tuple[PreviousLibrary, int], list[bytes]] = {}
        for name, previous_library in library.directives.moved_names.items():
            if name not in hidden_names:
                flags = THREAD_LOCAL if name in thread_local_names else 0
                groups.setdefault((previous_library, flags), []).append(name)
        for (previous_library, flags), names in groups.items():
            previous_index = self.get_previous_dylib(dylib_index, previous_library)
            self.ctx.add_input_symbols(b"\0".join([*names, b""]), IMPORTED, flags, previous_index)

    def get_previous_dylib(self, source_index: int, previous_library: PreviousLibrary) -> int:
        """Return the index of the dylib for the symbols that dylib `source_index` had in `previous_library`."""
        if (key := (source_index, previous_library)) not in self.previous_dylib_indexes:
            (install_name, version), source = previous_library, self.ctx.dylibs[source_index]
            dylib = Dylib(source.path, DylibInterface(install_name))
            dylib.current_version = version or source.current_version
            dylib.compatibility_version = version or source.compatibility_version
            dylib.moved_from = source
            self.previous_dylib_indexes[key] = len(self.ctx.dylibs)
            self.ctx.dylibs.append(dylib)
        return self.previous_dylib_indexes[key]
