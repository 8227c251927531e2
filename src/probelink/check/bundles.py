"""Rules for the files of an app, extension or service that no load command names: its executable and its plug-ins."""

import os
import stat
from collections.abc import Iterator

from probelink.check.file_formats import ELF_FILE, EMPTY_FILE, LFS_POINTER, describe_file, describe_magic, read_header
from probelink.check.findings import Finding, define_rule
from probelink.check.modules import Module
from probelink.errors import ErrorContext
from probelink.formats.macho import constants as macho

BUNDLE_EXECUTABLE = define_rule("bundle-executable", "the bundle does not launch")
PLUGIN_INCOMPATIBLE = define_rule("plugin-incompatible", "dlopen of the plug-in fails", "warning")

BUNDLE_SUFFIXES = (".app", ".appex", ".xpc")
LIBRARY_SUFFIXES = (".so", ".dylib", ".bundle", ".node")
# The contents that a faulty build or checkout leaves instead of an image. A script, in contrast, can be launched.
INVALID_FORMATS = (EMPTY_FILE, ELF_FILE, LFS_POINTER)


def find_enclosing_bundle(real_path: str) -> str:
    """Return the path of the innermost app, extension or service that contains `real_path`, or else ""."""
    directory = os.path.dirname(real_path)
    while not directory.endswith(BUNDLE_SUFFIXES) and directory != "/":
        directory = os.path.dirname(directory)
    return directory.removesuffix("/")


def rank_main_executable(real_path: str) -> tuple[bool, bool]:
    """Return a key that is lowest, with both items False, for the executable that a bundle launches."""
    bundle = find_enclosing_bundle(real_path)
    directory, file_name = os.path.split(real_path)
    bundle_name = os.path.splitext(os.path.basename(bundle))[0]
    return directory not in (bundle, f"{bundle}/Contents/MacOS"), file_name != bundle_name


def is_plugin(real_path: str) -> bool:
    bundle = find_enclosing_bundle(real_path)
    return bool(bundle) and real_path.startswith((f"{bundle}/PlugIns/", f"{bundle}/Contents/PlugIns/"))


def has_execute_permission(path: str) -> bool:
    with ErrorContext(path):
        return bool(os.stat(path).st_mode & stat.S_IXUSR)


class Bundles:
    """The bundles that contain `modules`."""

    def __init__(self, modules: list[Module]) -> None:
        self.modules = modules
        self.executables: dict[str, dict[tuple[str, int], Module]] = {}  # by bundle, then architecture and platform
        executables = [module for module in modules if module.filetype == macho.MH_EXECUTE]
        for executable in sorted(executables, key=lambda module: rank_main_executable(module.real_path)):
            if bundle := find_enclosing_bundle(executable.real_path):
                targets = self.executables.setdefault(bundle, {})
                targets.setdefault((executable.architecture, executable.platform), executable)

    def list_hosts(self, module: Module) -> list[Module]:
        """Return the executable of the bundle of `module` for each target. The main executable's slices are first."""
        return list(self.executables.get(find_enclosing_bundle(module.real_path), {}).values())

    def check_plugin(self, slices: list[Module]) -> Iterator[Finding]:
        """Report each slice of the main executable that can load none of `slices`, which are those of one file."""
        plugin = slices[0]
        if plugin.filetype == macho.MH_EXECUTE or not is_plugin(plugin.real_path):
            return
        hosts = self.list_hosts(plugin)
        for host in hosts:
            if host.path == hosts[0].path and not host.select_slice(slices):
                message = f"the plug-in is {describe_file(plugin.path)}, but {host.path} runs as {host.format_target()}"
                yield Finding(plugin.path, "", *PLUGIN_INCOMPATIBLE.report(message))

    def check_permissions(self) -> Iterator[Finding]:
        # Some tools, such as Python's zipfile, discard modes. An image with the permission shows that they were kept.
        paths = {module.path: module.real_path for module in self.modules}
        bundles_with_modes = {find_enclosing_bundle(paths[path]) for path in paths if has_execute_permission(path)}
        for bundle, targets in self.executables.items():
            executable = next(iter(targets.values()))
            is_main = not any(rank_main_executable(executable.real_path))
            if is_main and bundle in bundles_with_modes and not has_execute_permission(executable.path):
                yield Finding(executable.path, "", *BUNDLE_EXECUTABLE.report("the file lacks the execute permission"))


def check_non_macho_file(path: str, real_path: str) -> Iterator[Finding]:
    """Report a file without a Mach-O magic if its path in a bundle is that of the executable or of a plug-in."""
    if not any(rank_main_executable(real_path)):
        rule, role = BUNDLE_EXECUTABLE, "executable"
    elif path.endswith(LIBRARY_SUFFIXES) and is_plugin(real_path):
        rule, role = PLUGIN_INCOMPATIBLE, "plug-in"
    else:
        return
    if (description := describe_magic(read_header(path))) in INVALID_FORMATS:
        yield Finding(path, "", *rule.report(f"the {role} is {description}, not a Mach-O image"))
