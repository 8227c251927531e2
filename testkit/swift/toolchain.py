"""Fetches Debian's Swift toolchain, and derives from it the standard library modules and stubs of Apple's targets."""

import json
import shlex
import subprocess
from functools import cache, partial

from testkit.debian import download_debian_binaries
from testkit.packages import get_cached_directory
from testkit.tools import get_llvm_tool, run

SUITE = "trixie"
# The toolchain needs a more recent C library than the host may have, so it runs with the libraries of its own suite.
PACKAGES = (
    *("swiftlang", "libswiftlang", "libc6", "libstdc++6", "libgcc-s1", "libncurses6", "libtinfo6", "libsqlite3-0"),
    *("libuuid1", "libzstd1", "zlib1g"),
)
TOOL_NAMES = ("swift-frontend", "swift-driver", "swift-demangle")
SWIFT_PREFIX = "usr/libexec/swift"
LIBRARY_DIRECTORY = "usr/lib/x86_64-linux-gnu"
# Omitting these members halves the size of the unpacked toolchain.
UNUSED_MEMBERS = ("*lldb*", "*sourcekit*", "*/bin/clang*", "*/bin/lld", "*/swift_static", "*/libLTO*", "./usr/share")

HOST_TRIPLE = "x86_64-pc-linux-gnu"
LIBRARY_BY_MODULE = {
    "Swift": "libswiftCore",
    "SwiftOnoneSupport": "libswiftSwiftOnoneSupport",
    "_Concurrency": "libswift_Concurrency",
}
# These triples replace HOST_TRIPLE in a binary module, so they have its length.
MODULE_TRIPLES = {"x86_64": "x86_64-apple-macosx", "arm64": "arm64-apple-macos11", "arm64e": "arm64e-apple-macosx"}
RUNTIME_INSTALL_DIRECTORY = "/usr/lib/swift"


def _unpack_packages(root_directory):
    exclusions = [f"--exclude={pattern}" for pattern in UNUSED_MEMBERS]
    for package_path in download_debian_binaries(PACKAGES, root_directory, SUITE):
        with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package_path], stdout=subprocess.PIPE) as decompressor:
            run("tar", "--no-same-owner", *exclusions, "-x", stdin=decompressor.stdout, cwd=root_directory)
        package_path.unlink()


@cache
def fetch_toolchain():
    """Return the root directory of the unpacked packages. The download is about 470 MB."""
    return get_cached_directory(f"debian-swiftlang-{SUITE}", _unpack_packages)


def get_resource_directory():
    return fetch_toolchain() / SWIFT_PREFIX / "lib/swift"


def get_runtime_library(library_name):
    """Return the path of the Linux build of a runtime library, such as "libswiftCore"."""
    return get_resource_directory() / "linux" / f"{library_name}.so"


def get_dynamic_loader_command():
    """Return the command prefix that runs a Linux executable with the C and C++ libraries of the toolchain."""
    library_directory = fetch_toolchain() / LIBRARY_DIRECTORY
    return [str(library_directory / "ld-linux-x86-64.so.2"), "--library-path", str(library_directory)]


def _write_launchers(directory):
    for tool_name in TOOL_NAMES:
        command = [*get_dynamic_loader_command(), str(fetch_toolchain() / SWIFT_PREFIX / "bin" / tool_name)]
        (directory / tool_name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (directory / tool_name).chmod(0o755)


def get_swift_tool(tool_name):
    """Return the path of a script that runs `tool_name`, which is one of TOOL_NAMES."""
    return get_cached_directory(f"swift-launchers-{SUITE}", _write_launchers) / tool_name


def _copy_module(source_directory, source_triple, triple, output_directory):
    """Copy the binary module for `source_triple`, and replace the triple in its control block with `triple`.

    Debian builds no standard library for macOS. A module holds declarations and SIL, which are lowered to machine code
    only when a client is compiled, so the module of another 64-bit little-endian target can stand in for it.
    """
    assert len(triple) == len(source_triple), f"{triple} must have the length of {source_triple}"
    contents = (source_directory / f"{source_triple}.swiftmodule").read_bytes()
    (output_directory / source_directory.name).write_bytes(contents.replace(source_triple.encode(), triple.encode(), 1))


def _write_modules(arch, directory):
    for module_name in LIBRARY_BY_MODULE:
        source_directory = get_resource_directory() / "linux" / f"{module_name}.swiftmodule"
        _copy_module(source_directory, HOST_TRIPLE, MODULE_TRIPLES[arch], directory)


def create_standard_modules(arch):
    """Return a directory with the modules of LIBRARY_BY_MODULE for macOS on `arch`."""
    return get_cached_directory(f"swift-modules-{SUITE}-{arch}", partial(_write_modules, arch))


def create_embedded_modules(arch):
    """Return a directory with the Embedded Swift standard library for Mach-O on `arch`."""
    embedded_directory = get_resource_directory() / "embedded"
    if arch != "x86_64":
        return embedded_directory
    source_directory = embedded_directory / "Swift.swiftmodule"
    copy_module = partial(_copy_module, source_directory, "x86_64-unknown-none-elf", "x86_64-apple-none-macho")
    return get_cached_directory(f"swift-embedded-modules-{SUITE}-{arch}", copy_module)


def _write_runtime_stubs(directory):
    for library_name in LIBRARY_BY_MODULE.values():
        listing = run(get_llvm_tool("llvm-nm"), "-DUj", get_runtime_library(library_name)).stdout
        symbols = [f"_{name}" for name in listing.split() if name.startswith(("$s", "swift_", "_swift"))]
        library = {
            "target_info": [{"target": f"{arch}-macos", "min_deployment": "10.9"} for arch in MODULE_TRIPLES],
            "install_names": [{"name": f"{RUNTIME_INSTALL_DIRECTORY}/{library_name}.dylib"}],
            "swift_abi": [{"abi": 7}],
            "exported_symbols": [{"text": {"global": symbols}}],
        }
        (directory / f"{library_name}.tbd").write_text(json.dumps({"tapi_tbd_version": 5, "main_library": library}))


def create_runtime_stubs():
    """Return a directory with a .tbd stub for each runtime library, which lists the exports of its Linux build."""
    return get_cached_directory(f"swift-stubs-{SUITE}", _write_runtime_stubs)
