"""Finds libraries and frameworks by name in the search directories."""

import os
lazy from collections.abc import Callable

from probelink.errors import print_diagnostic
from probelink.files import print_report
from probelink.formats.macho.constants import PLATFORM_DRIVERKIT
from probelink.linker.options.settings import InputArgument, Options

STANDARD_LIBRARY_PATHS = ("/usr/lib", "/usr/local/lib")
STANDARD_FRAMEWORK_PATHS = ("/Library/Frameworks", "/System/Library/Frameworks")
DRIVERKIT_LIBRARY_PATHS = ("/System/DriverKit/usr/lib",)
DRIVERKIT_FRAMEWORK_PATHS = ("/System/DriverKit/System/Library/Frameworks",)
DYLIB_SUFFIX, SHARED_OBJECT_SUFFIX, ARCHIVE_SUFFIX = ".dylib", ".so", ".a"
# The options with these load flags are meant for dylibs, so an archive in an earlier directory does not hide one.
DYLIB_LOAD_FLAGS = frozenset(("reexport", "upward", "delay", "lazy_load"))
MAX_UNINDEXED_DIRECTORIES = 16  # trying each of a few directories is faster than listing them


class DirectoryList:
    """Search directories. Many directories are listed once, so that a search does not have to try each of them."""

    def __init__(self, paths: list[str], *, tries_all: bool) -> None:
        self.paths = paths
        self.is_indexed = len(paths) > MAX_UNINDEXED_DIRECTORIES and not tries_all
        self.indexes_by_key: dict[str, set[int]] = {}  # the directories that have an entry with each key
        self.unlisted_indexes: set[int] = set()  # a directory can be searchable without being readable
        for index, path in enumerate(paths if self.is_indexed else ()):
            try:
                for entry in os.listdir(path):
                    self.indexes_by_key.setdefault(get_entry_key(entry), set()).add(index)
            except OSError:
                self.unlisted_indexes.add(index)

    def list_candidates(self, relative_path: str) -> list[str]:
        """Return `relative_path` in each directory that may have it, with any extension."""
        key, directories = get_entry_key(relative_path.partition("/")[0]), self.paths
        if self.is_indexed and key and key.isascii():  # a file system may normalize other characters
            indexes = self.indexes_by_key.get(key, set()) | self.unlisted_indexes
            directories = [self.paths[index] for index in sorted(indexes)]
        return [os.path.join(directory, relative_path) for directory in directories]


def get_entry_key(name: str) -> str:
    """Return `name` without its extensions, and in lower case because a file system may ignore case."""
    return name.partition(".")[0].lower()


def get_stub_path(path: str) -> str:
    return os.path.splitext(path)[0] + ".tbd"


class SearchPaths:
    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        self.options, self.warn = options, warn
        # As in ld64, a final `-syslibroot /` cancels all the others.
        self.sysroots = [] if options.syslibroots[-1:] == ["/"] else [root.rstrip("/") for root in options.syslibroots]
        self.missing_paths: list[str] = []  # the candidates that do not exist; creating one could change the output
        is_driverkit = options.platform == PLATFORM_DRIVERKIT
        library_paths = DRIVERKIT_LIBRARY_PATHS if is_driverkit else STANDARD_LIBRARY_PATHS
        framework_paths = DRIVERKIT_FRAMEWORK_PATHS if is_driverkit else STANDARD_FRAMEWORK_PATHS
        self.library_directories = self.resolve_directories("-L", options.library_paths, library_paths)
        self.framework_directories = self.resolve_directories("-F", options.framework_paths, framework_paths)
        self.search_results: dict[tuple[str, str, bool], str | None] = {}  # `find_input` defines the key

    def print_directories(self) -> None:
        for title, directories in (("Library", self.library_directories), ("Framework", self.framework_directories)):
            print_diagnostic("\n\t".join([f"{title} search paths:", *directories.paths]))

    def prepend_sysroots(self, path: str) -> list[str]:
        """Return `path` under each -syslibroot directory. The result is empty if `path` is relative."""
        return [sysroot + path for sysroot in self.sysroots] if os.path.isabs(path) else []

    def resolve_directories(
        self, option: str, option_paths: list[str], standard_paths: tuple[str, ...]
    ) -> DirectoryList:
        """Return the existing directories for `option_paths` and then `standard_paths`, without duplicates."""
        directories = []
        for path in option_paths:
            matches = list(filter(os.path.isdir, self.prepend_sysroots(path))) or list(filter(os.path.isdir, [path]))
            if not matches:
                self.warn(f"directory not found for option {option}{path}")
            directories += matches
        if self.options.search_standard_paths:
            for path in standard_paths:
                directories += filter(os.path.isdir, self.prepend_sysroots(path) or [path])
        reports_missing_paths = bool(self.options.dependency_info_path) or self.options.print_dylib_search
        tries_all = reports_missing_paths or bool(self.options.image_suffixes)  # a variant has another entry key
        return DirectoryList(list(dict.fromkeys(directories)), tries_all=tries_all)

    def list_variants(self, paths: list[str]) -> list[str]:
        """Return `paths`, each preceded by its variants, which have an -image_suffix before the extension."""
        if not (suffixes := self.options.image_suffixes):
            return paths
        return [
            stem + suffix + extension for stem, extension in map(os.path.splitext, paths) for suffix in (*suffixes, "")
        ]

    def find_first_file(self, paths: list[str]) -> str | None:
        """Return the first of `paths` that is a file, and add those before it to `missing_paths`."""
        for path in paths:
            is_file = os.path.isfile(path)
            if self.options.print_dylib_search:
                print_report([f"searched {path}, {'found' if is_file else 'not found'}"])
            if is_file:
                return path
            self.missing_paths.append(path)
        return None

    def find_first_dylib(self, paths: list[str]) -> str | None:
        """Return the first of `paths` that exists, preferring for each the .tbd stub with the same stem."""
        candidates = [candidate for path in self.list_variants(paths) for candidate in (get_stub_path(path), path)]
        return self.find_first_file(candidates)

    def find_library(self, name: str, *, prefers_dylib: bool) -> str | None:
        """Return the file for `-l<name>`. With `prefers_dylib`, search every directory for a dylib first."""
        if name.endswith(".o"):
            return self.find_first_file(self.list_variants(self.library_directories.list_candidates(name)))
        suffix_groups: list[tuple[str, ...]] = [(DYLIB_SUFFIX,), (SHARED_OBJECT_SUFFIX,), (ARCHIVE_SUFFIX,)]
        if not self.options.uses_dyld:
            suffix_groups = [(ARCHIVE_SUFFIX,)]
        elif not prefers_dylib:
            suffix_groups = [(DYLIB_SUFFIX, SHARED_OBJECT_SUFFIX, ARCHIVE_SUFFIX)]
        stems = self.library_directories.list_candidates(f"lib{name}")
        paths = [stem + suffix for group in suffix_groups for stem in stems for suffix in group]
        candidates = []
        for path in self.list_variants(paths):
            candidates += [path.removesuffix(DYLIB_SUFFIX) + ".tbd", path] if path.endswith(DYLIB_SUFFIX) else [path]
        return self.find_first_file(candidates)

    def find_framework(self, specifier: str) -> str | None:
        """Return the file for `-framework <specifier>`, where `specifier` is NAME or NAME,VARIANT_SUFFIX."""
        name, _, variant_suffix = specifier.partition(",")
        paths = self.framework_directories.list_candidates(f"{name}.framework/{name}")
        if self.options.search_sparse_frameworks:
            paths += self.framework_directories.list_candidates(f"{name}.framework/Versions/Current/{name}")
        variant_paths = [os.path.realpath(path) + variant_suffix for path in paths if variant_suffix]
        candidates = self.list_variants(variant_paths + paths)
        return self.find_first_file([path + suffix for path in candidates for suffix in (".tbd", "")])

    def find_input(self, argument: InputArgument) -> str | None:
        """Return the path to open for `argument`, or None if it is a library or framework that does not exist."""
        if argument.lookup == "file":
            return self.find_file(argument.name)
        prefers_dylib = self.options.search_dylibs_first or not DYLIB_LOAD_FLAGS.isdisjoint(argument.load_flags)
        if (key := (argument.lookup, argument.name, prefers_dylib)) not in self.search_results:
            self.search_results[key] = (
                self.find_library(argument.name, prefers_dylib=prefers_dylib)
                if argument.lookup == "library"
                else self.find_framework(argument.name)
            )
        return self.search_results[key]

    def find_file(self, path: str) -> str:
        """Return the file to open for `path`. A library may be under a -syslibroot, and may exist only as a stub."""
        if path.endswith(".o"):
            return self.find_variant(path) if self.options.image_suffixes else path
        if path.endswith((ARCHIVE_SUFFIX, ".tbd")):
            return self.find_first_file(self.list_variants(self.prepend_sysroots(path))) or self.find_variant(path)
        if sdk_path := self.find_first_dylib(self.prepend_sysroots(path)):
            return sdk_path
        for variant in self.list_variants([path]):
            if os.path.exists(variant):
                return variant
            if os.path.isfile(stub_path := get_stub_path(variant)):
                return stub_path
        return path

    def find_variant(self, path: str) -> str:
        """Return the first -image_suffix variant of `path` that exists, or else `path`."""
        return self.find_first_file(self.list_variants([path])[:-1]) or path

    def find_dependent_dylib(self, install_name: str, parent_path: str, rpaths: list[str]) -> str | None:
        """Return the file for `install_name`, which the dylib at `parent_path` re-exports or depends on."""
        base_name = os.path.basename(install_name)
        paths = self.prepend_sysroots(install_name) + self.expand_install_name(install_name, parent_path, rpaths)
        bundle_name = f"{base_name}.framework/"
        if f"/{bundle_name}" in install_name:
            # The install name selects a version, but a framework that lacks the directory of that version is accepted.
            versioned_path = bundle_name + install_name.rpartition(f"/{bundle_name}")[2]
            paths = self.framework_directories.list_candidates(versioned_path) + paths
            paths += self.framework_directories.list_candidates(bundle_name + base_name)
        elif ".framework/" in install_name:  # a library in a framework, such as libGL, may share its name with another
            paths += self.library_directories.list_candidates(base_name)
        else:
            paths = self.library_directories.list_candidates(base_name) + paths
        return self.find_first_dylib(list(dict.fromkeys(paths)))

    def expand_install_name(self, install_name: str, parent_path: str, rpaths: list[str]) -> list[str]:
        """Return the paths that result from expanding @rpath, @loader_path and @executable_path in `install_name`."""
        paths = [install_name]
        if install_name.startswith("@rpath/"):
            paths = [os.path.join(rpath, install_name.removeprefix("@rpath/")) for rpath in [*rpaths, "@loader_path"]]
        loader_directory = os.path.dirname(os.path.realpath(parent_path))
        executable_directory = os.path.dirname(
            os.path.realpath(self.options.executable_path or self.options.output_path)
        )
        return [
            path.replace("@loader_path", loader_directory).replace("@executable_path", executable_directory)
            for path in paths
        ]
