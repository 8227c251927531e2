"""Locates the LLVM back end, which is llvm-lto2 or libLTO."""

import os
import sys

from probelink.errors import ProbelinkError

LLVM_LTO2 = "llvm-lto2"
DEFAULT_LIBRARY_NAME = "libLTO.dylib"  # clang passes a path with this name to -lto_library, even on Linux
LIBRARY_PREFIXES = (DEFAULT_LIBRARY_NAME, "libLTO.so")
# The developer directories that `xcrun` tries after $DEVELOPER_DIR. /usr/bin/clang only forwards to one of them.
XCODE_DEVELOPER_DIRECTORIES = (
    "/var/db/xcode_select_link",
    "/Applications/Xcode.app/Contents/Developer",
    "/Library/Developer/CommandLineTools",
)
XCODE_TOOLCHAIN = "Toolchains/XcodeDefault.xctoolchain/usr"
NOT_FOUND_MESSAGE = (
    "linking LLVM bitcode requires llvm-lto2 or libLTO, which is not installed with any clang on the PATH. "
    "Install it (Debian: llvm-22; conda-forge: llvm-tools), name it with -lto_library, or compile without -flto"
)


def is_llvm_lto2(path: str) -> bool:
    return os.path.basename(path).startswith(LLVM_LTO2)


def find_backend(requested_path: str, *, prefers_xcode: bool) -> str:
    """Return the absolute path of llvm-lto2 or libLTO. `requested_path` is the argument of -lto_library, or ""."""
    if requested_path and os.path.basename(requested_path) != DEFAULT_LIBRARY_NAME:
        if not os.path.exists(requested_path):
            raise ProbelinkError(f"-lto_library {requested_path}: no such file")
        return os.path.abspath(requested_path)
    if requested_path and (path := find_requested_backend(os.path.abspath(requested_path))):
        return path
    installations = list_path_installations()
    installations = (
        list_xcode_installations() + installations if prefers_xcode else installations + list_xcode_installations()
    )
    for installation in installations:
        if path := find_program(installation, LLVM_LTO2) or find_library(f"{installation}/lib"):
            return path
    raise ProbelinkError(NOT_FOUND_MESSAGE)


def find_requested_backend(library_path: str) -> str:
    """Return the best back end of the installation that would have the library at `library_path`, or ""."""
    library_directory = os.path.dirname(library_path)
    if os.path.basename(library_directory) == "lib" and (
        path := find_program(os.path.dirname(library_directory), LLVM_LTO2)
    ):
        return path
    return library_path if os.path.exists(library_path) else find_library(library_directory)


def find_llvm_program(name: str, requested_path: str) -> str:
    """Return the path of the program `name`, preferably from the installation of -lto_library, or ""."""
    installations = [get_installation(requested_path)] if requested_path else []
    installations += list_path_installations() + list_xcode_installations()
    return next(filter(None, (find_program(installation, name) for installation in installations)), "")


def list_path_installations() -> list[str]:
    """Return the installation of each clang and llvm-lto2 on the PATH, newest first, because it reads older bitcode."""
    installations = {
        get_installation(os.path.realpath(f"{directory}/{name}")): None
        for directory in os.get_exec_path()
        for name in sorted(list_directory(directory, ("clang", LLVM_LTO2)))
        if has_program_name(name, "clang") or has_program_name(name, LLVM_LTO2)
    }
    return sorted(installations, key=get_installation_version, reverse=True)


def list_xcode_installations() -> list[str]:
    if sys.platform == "darwin":
        selected = os.environ.get("DEVELOPER_DIR", "")
        directories = [selected, f"{selected}/Contents/Developer"] if selected else []
        directories += XCODE_DEVELOPER_DIRECTORIES
        return [f"{directory}/{suffix}" for directory in directories for suffix in (XCODE_TOOLCHAIN, "usr")]
    return []


def get_installation(path: str) -> str:
    """Return the parent of the `bin` or `lib` directory that has the file `path`."""
    return os.path.dirname(os.path.dirname(os.path.abspath(path)))


def get_installation_version(installation: str) -> list[int]:
    names = list_directory(f"{installation}/lib", LIBRARY_PREFIXES) + list_directory(f"{installation}/lib/clang", ("",))
    return max(map(parse_version, names), default=[])


def parse_version(name: str) -> list[int]:
    return [int(component) for component in name.replace("-", ".").split(".") if component.isdecimal()]


def has_program_name(file_name: str, program_name: str) -> bool:
    """Return whether `file_name` is `program_name`, with or without a version suffix such as `-22`."""
    return file_name == program_name or file_name.removeprefix(f"{program_name}-").isdecimal()


def find_program(installation: str, name: str) -> str:
    directory = f"{installation}/bin"
    if os.path.isfile(path := f"{directory}/{name}"):
        return path
    names = [file_name for file_name in list_directory(directory, (name,)) if has_program_name(file_name, name)]
    return f"{directory}/{max(names, key=parse_version)}" if names else ""


def find_library(directory: str) -> str:
    names = list_directory(directory, LIBRARY_PREFIXES)
    return f"{directory}/{max(names, key=parse_version)}" if names else ""


def list_directory(directory: str, prefixes: tuple[str, ...]) -> list[str]:
    """Return the names in `directory` that start with one of `prefixes`. A directory that cannot be read has none."""
    try:
        return [name for name in os.listdir(directory or ".") if name.startswith(prefixes)]
    except OSError:
        return []
