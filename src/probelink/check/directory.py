"""Rules for the images of a directory, such as an app or an unpacked wheel, that one process loads together."""

import os
from collections.abc import Iterator

from probelink.check.bundles import Bundles
from probelink.check.file_formats import describe_file
from probelink.check.findings import Finding, Violation, define_rule
from probelink.check.modules import Module
from probelink.check.search import DirectoryIndex, LibrarySearch, Outcome, SearchResult
from probelink.formats.macho import constants as macho
from probelink.formats.macho.versions import SIMULATORS, format_version

LIBRARY_NOT_LOADED = 'dyld fails with "Library not loaded"'
LIBRARY_MISSING = define_rule("library-missing", LIBRARY_NOT_LOADED)
LIBRARY_INCOMPATIBLE = define_rule("library-incompatible", LIBRARY_NOT_LOADED)
LIBRARY_EXTERNAL = define_rule(
    "library-external", "the image loads only where the machine or the host program provides the library", "warning"
)
SYMBOL_MISSING = define_rule("symbol-missing", 'dyld fails with "Symbol not found"')
DUPLICATE_CLASS = define_rule(
    "duplicate-class", "the Objective-C runtime uses either class, so casts fail and state is duplicated", "warning"
)
MINIMUM_VERSION = define_rule(
    "minimum-version", "the app can crash on the versions in between, and the App Store rejects it", "warning"
)

MAX_LISTED_CLASSES = 3
# The first version of each platform that runs arm64 code, to which a linker raises the minimum version.
FIRST_ARM64_VERSIONS = {
    macho.PLATFORM_MACOS: 11 << 16,
    macho.PLATFORM_MACCATALYST: 14 << 16,
    SIMULATORS[macho.PLATFORM_IOS]: 14 << 16,
    SIMULATORS[macho.PLATFORM_TVOS]: 14 << 16,
    SIMULATORS[macho.PLATFORM_WATCHOS]: 7 << 16,
}

type Libraries = list[Module | None]  # by library ordinal minus 1; None if the library is not known


class DirectoryChecker:
    def __init__(self, index: DirectoryIndex) -> None:
        self.index, self.modules, self.bundles = index, index.modules, Bundles(index.modules)
        self.findings: dict[Finding, None] = {}  # an ordered set, since several processes may load one image
        self.checked_imports: set[tuple[Module, int, Module]] = set()

    def add_violation(self, module: Module, violation: Violation) -> None:
        self.findings[Finding(module.path, module.architecture, *violation)] = None

    def check_directory(self) -> list[Finding]:
        """Simulate the launch of each executable, and then a `dlopen` of each image that no other image loads."""
        # The images of each process, by its executable. Those without one are grouped by architecture and platform.
        processes: dict[Module | tuple[str, int], dict[Module, None]] = {}
        loaded_modules: set[Module] = set()
        for root, host in self.list_loads():
            if root in loaded_modules:
                continue
            process = processes.setdefault(host or (root.architecture, root.platform), {})
            modules = self.load_modules(LibrarySearch(self.index, root, host), list(process) if host else [])
            process.update(dict.fromkeys(modules))
            loaded_modules.update(modules)
        for key, process in processes.items():
            self.check_classes(list(process), has_executable=isinstance(key, Module))
            if isinstance(key, Module):
                self.check_minimum_versions(key, list(process))
        plugin_findings = [
            finding for slices in self.index.files.values() if slices for finding in self.bundles.check_plugin(slices)
        ]
        return [*self.findings, *plugin_findings, *self.bundles.check_permissions()]

    def list_loads(self) -> Iterator[tuple[Module, Module | None]]:
        """Yield each root with the executable of its process, or with None if that is unknown.

        A process loads one slice of a file, so a slice is omitted if its bundle's executables select only others.
        """
        for root in self.list_roots():
            if root.filetype == macho.MH_EXECUTE:
                yield root, root
                continue
            slices = self.index.files[root.real_path]
            selected_slices = {host: host.select_slice(slices) for host in self.bundles.list_hosts(root)}
            if hosts := [host for host, module in selected_slices.items() if module is root]:
                yield root, min(hosts, key=lambda host: host.platform != root.platform)
            elif not any(selected_slices.values()):
                yield root, None

    def list_roots(self) -> list[Module]:
        """Return the executables, then the images that no load command names, and then the others."""
        names = {os.path.basename(item.install_name) for module in self.modules for item in module.dependencies}

        def rank_root(module: Module) -> tuple[bool, bool]:
            is_named = not names.isdisjoint(map(os.path.basename, (module.path, module.install_name)))
            return module.filetype != macho.MH_EXECUTE, is_named

        return sorted(self.modules, key=rank_root)

    def load_modules(self, search: LibrarySearch, preloaded_modules: list[Module]) -> list[Module]:
        """Resolve the libraries and the imports of `search.root` and its dependencies, and return these images."""
        root, executable = search.root, search.executable
        by_install_name = {module.install_name: module for module in (*preloaded_modules, root)}
        libraries: dict[Module, Libraries] = {}
        visited_modules = {root, *preloaded_modules}
        host_rpaths = [search.expand_path(path, executable) for path in executable.rpaths] if executable else []
        stack = [(root, tuple(host_rpaths))]
        while stack:  # like dyld, load all of an image's libraries before the libraries of those
            module, inherited_rpaths = stack.pop()
            own_rpaths = (search.expand_path(path, module) for path in module.rpaths)
            rpaths = tuple(dict.fromkeys((*own_rpaths, *inherited_rpaths)))
            libraries[module] = list(self.load_libraries(search, module, rpaths, by_install_name))
            new_modules = [item for item in dict.fromkeys(libraries[module]) if item and item not in visited_modules]
            visited_modules.update(new_modules)
            stack += [(item, rpaths) for item in reversed(new_modules)]
        for module in libraries:
            self.check_imports(module, executable, libraries)
        return list(libraries)

    def load_libraries(
        self, search: LibrarySearch, module: Module, rpaths: tuple[str, ...], by_install_name: dict[str, Module]
    ) -> Iterator[Module | None]:
        for install_name, is_weak, _ in module.dependencies:
            # dyld reuses an image that has this install name, unless the name is relative to the loader.
            if install_name in by_install_name and install_name.startswith(("@rpath/", "/")):
                yield by_install_name[install_name]
                continue
            result = search.find_library(install_name, module, rpaths)
            if result.module:
                by_install_name.setdefault(result.module.install_name, result.module)
            elif not is_weak and result.outcome != Outcome.UNVERIFIED:
                self.add_violation(module, self.describe_failure(search.root, install_name, result))
            yield result.module

    def describe_failure(self, root: Module, install_name: str, result: SearchResult) -> Violation:
        paths = [
            os.path.relpath(path, self.index.root) if self.index.contains_path(path) else path for path in result.paths
        ]
        if result.outcome == Outcome.INCOMPATIBLE:
            return LIBRARY_INCOMPATIBLE.report(
                f"{install_name} is found at {paths[0]}, which is {describe_file(result.paths[0])}, "
                f"not a dylib for {root.format_target()}"
            )
        attempts = f"tried {', '.join(paths)}" if paths else "no LC_RPATH applies"
        rule = LIBRARY_EXTERNAL if result.outcome == Outcome.EXTERNAL else LIBRARY_MISSING
        return rule.report(f"{install_name} is not found: {attempts}")

    def check_imports(self, module: Module, executable: Module | None, libraries: dict[Module, Libraries]) -> None:
        providers = {
            macho.BIND_SPECIAL_DYLIB_MAIN_EXECUTABLE: executable,
            **dict(enumerate([module, *libraries[module]], macho.BIND_SPECIAL_DYLIB_SELF)),
        }
        for ordinal, names in module.required_imports.items():
            provider = providers.get(ordinal)
            if not provider or (module, ordinal, provider) in self.checked_imports:
                continue
            self.checked_imports.add((module, ordinal, provider))
            if exporters := list_exporters(provider, libraries):
                for name in names:
                    if not any(name in exporter.exports for exporter in exporters):
                        message = f"{os.fsdecode(name)} is not exported by {provider.path}"
                        self.add_violation(module, SYMBOL_MISSING.report(message))

    def check_classes(self, modules: list[Module], *, has_executable: bool) -> None:
        definitions: dict[str, Module] = {}
        duplicates: dict[tuple[Module, Module], list[str]] = {}
        for module in modules:
            for class_name in module.class_names:
                first = definitions.setdefault(class_name, module)
                if first.path != module.path and (has_executable or not are_variants(first, module)):
                    duplicates.setdefault((first, module), []).append(class_name)
        for (first, module), class_names in duplicates.items():
            self.add_violation(module, DUPLICATE_CLASS.report(describe_duplicate_classes(class_names, first.path)))

    def check_minimum_versions(self, executable: Module, modules: list[Module]) -> None:
        app_version = executable.minimum_version
        if executable.cputype == macho.CPU_TYPE_ARM64:
            app_version = max(app_version, FIRST_ARM64_VERSIONS.get(executable.platform, 0))
        for module in modules:
            if module.platform == executable.platform and module.minimum_version > app_version:
                message = (
                    f"its minimum version is {format_version(module.minimum_version)}, "
                    f"but that of {executable.path} is {format_version(executable.minimum_version)}"
                )
                self.add_violation(module, MINIMUM_VERSION.report(message))


def describe_duplicate_classes(class_names: list[str], other_path: str) -> str:
    if len(class_names) == 1:
        return f"class {class_names[0]} is also in {other_path}"
    omitted_count = len(class_names) - MAX_LISTED_CLASSES
    names = ", ".join(sorted(class_names)[:MAX_LISTED_CLASSES])
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"{len(class_names)} classes are also in {other_path}: {names}{suffix}"


def are_variants(first: Module, second: Module) -> bool:
    """Return whether two images are alternative builds of one library, such as for two versions of Python."""
    first_stem, second_stem = (os.path.basename(module.path).partition(".")[0] for module in (first, second))
    return first_stem == second_stem


def list_exporters(library: Module, libraries: dict[Module, Libraries]) -> list[Module]:
    """Return `library` and the libraries that it re-exports, or an empty list if the exports of one are unknown."""
    exporters, visited_modules = [library], {library}
    for exporter in exporters:
        if exporter.export_names is None:
            return []
        for index, dependency in enumerate(exporter.dependencies):
            if not dependency.is_reexported:
                continue
            if exporter not in libraries or not (child := libraries[exporter][index]):
                return []
            if child not in visited_modules:
                visited_modules.add(child)
                exporters.append(child)
    return exporters
