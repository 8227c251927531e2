"""Finds the library that a load command names among the files of a directory, as dyld would."""

import os
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import PurePath

from probelink.check.bundles import find_enclosing_bundle
from probelink.check.modules import Module
from probelink.formats.macho import constants as macho
from probelink.named_tuples import NamedTuple

SYSTEM_DIRECTORIES = ("/usr/lib/", "/System/", "/Library/Apple/")
SWIFT_DIRECTORY = "/usr/lib/swift"


class Outcome(Enum):
    FOUND = auto()
    UNVERIFIED = auto()  # the system provides the library, or its file is malformed and has a finding of its own
    EXTERNAL = auto()  # only a path outside the directory, or the host program, can provide the library
    INCOMPATIBLE = auto()
    MISSING = auto()


class SearchResult(NamedTuple):
    outcome: Outcome
    module: Module | None = None
    paths: tuple[str, ...] = ()  # those that were tried, or the one that is incompatible


class DirectoryIndex:
    """The Mach-O files under `directory`. `files` has the loadable images of each, by its path."""

    def __init__(self, directory: str, files: dict[str, list[Module]], malformed_paths: list[str]) -> None:
        self.root = os.path.realpath(directory)
        self.files = {os.path.realpath(path): modules for path, modules in files.items()}
        self.modules = [module for modules in files.values() for module in modules]
        self.malformed_paths = set(map(os.path.realpath, malformed_paths))
        self.paths_by_folded_path = {path.casefold(): path for path in self.files}
        # An executable can host the images under the parent of its directory, as bin/tool does those in lib.
        self.host_directories = {
            (PurePath(module.real_path).parent.parent, module.cputype, module.platform)
            for module in self.modules
            if module.filetype == macho.MH_EXECUTE
        }
        self.file_names = {os.path.basename(path) for path in self.files}
        self.file_names.update(os.path.basename(item.install_name) for items in files.values() for item in items)

    def contains_path(self, real_path: str) -> bool:
        return os.path.isabs(real_path) and os.path.commonpath([self.root, real_path]) == self.root

    def resolve_case(self, real_path: str, platform: int) -> str:
        if real_path not in self.files and platform in (macho.PLATFORM_MACOS, macho.PLATFORM_MACCATALYST):
            return self.paths_by_folded_path.get(real_path.casefold(), real_path)  # by default, macOS ignores case
        return real_path

    def may_contain_host(self, module: Module) -> bool:
        """Return whether the program that loads `module` can plausibly be part of the directory."""
        return self.contains_path(find_enclosing_bundle(module.real_path)) or any(
            (parent, module.cputype, module.platform) in self.host_directories
            for parent in PurePath(module.real_path).parents
        )


class LibrarySearch:
    """The search for the libraries of the process that loads `root`. `executable` is None if it is unknown."""

    def __init__(self, index: DirectoryIndex, root: Module, executable: Module | None) -> None:
        self.index, self.root, self.executable = index, root, executable

    def expand_path(self, path: str, loader: Module) -> str:
        """Replace @loader_path, and @executable_path if the executable is known."""
        prefix, _, suffix = path.partition("/")
        origin = {"@loader_path": loader, "@executable_path": self.executable}.get(prefix)
        return os.path.join(os.path.dirname(origin.real_path), suffix.lstrip("/")) if origin else path

    def list_candidates(self, install_name: str, loader: Module, rpaths: tuple[str, ...]) -> Iterator[str]:
        if not install_name.startswith("@rpath/"):
            yield self.expand_path(install_name, loader)
            return
        suffix = install_name.removeprefix("@rpath/")
        for rpath in rpaths:
            if rpath.rstrip("/") != SWIFT_DIRECTORY or suffix.startswith("libswift"):
                yield f"{rpath.rstrip('/')}/{suffix}"

    def find_library(self, install_name: str, loader: Module, rpaths: tuple[str, ...]) -> SearchResult:
        """Search for a dependency of `loader`. `rpaths` are the expanded paths of the images that led to it."""
        if install_name.startswith(SYSTEM_DIRECTORIES):
            return SearchResult(Outcome.UNVERIFIED)
        candidates = self.list_candidates(install_name, loader, rpaths)
        paths = tuple(dict.fromkeys(os.path.realpath(path) if os.path.isabs(path) else path for path in candidates))
        incompatible_path = ""
        for path in (self.index.resolve_case(path, self.root.platform) for path in paths):
            dylibs = [module for module in self.index.files.get(path, ()) if module.filetype == macho.MH_DYLIB]
            if module := self.root.select_slice(dylibs):
                return SearchResult(Outcome.FOUND, module)
            if path in self.index.malformed_paths or path.startswith(SWIFT_DIRECTORY):
                return SearchResult(Outcome.UNVERIFIED)
            if self.index.contains_path(path) and os.path.isfile(path):
                incompatible_path = incompatible_path or path
        if incompatible_path:
            return SearchResult(Outcome.INCOMPATIBLE, paths=(incompatible_path,))
        return SearchResult(
            Outcome.EXTERNAL if self.may_be_external(install_name, paths) else Outcome.MISSING, None, paths
        )

    def may_be_external(self, install_name: str, paths: tuple[str, ...]) -> bool:
        """Return whether a library that was not found at `paths` can plausibly come from outside the directory."""
        file_name = os.path.basename(install_name)
        if not self.executable:
            # The host program has rpaths of its own, through which it provides frameworks and its language runtime.
            is_runtime = ".framework/" in install_name or file_name.startswith(("libpython", "libswift"))
            if install_name.startswith("@executable_path/"):
                return True
            # It can also load another package first, and dyld then reuses that package's library by its install name.
            if install_name.startswith("@rpath/") and (is_runtime or not self.index.may_contain_host(self.root)):
                return True
        # A library that the directory contains is meant to be found there.
        return file_name not in self.index.file_names and not all(map(self.index.contains_path, paths))
