"""Builds the link of an iOS app that has two real static libraries, and auto-links the frameworks of an SDK."""

import random
import re
from collections import defaultdict
from pathlib import Path

from testkit import packages, workloads
from testkit.generated_sdk import LIBRARIES, write_stub
from testkit.loader.sdk import get_compiler_flags, load_system_symbols
from testkit.tools import get_llvm_tool, run

MODULE_COUNT = 100
IMPORTS_PER_MODULE = 60
# Maps a library to the pattern of the real symbols that it exports. The first match applies.
EXPORT_PATTERNS = {
    "libc++": r"__Z|___cxa|___gxx|___dynamic_cast",
    "libobjc": r"_{1,3}objc_|NSObject$",
    "libxml2": r"_xml",
    "CoreFoundation": r"^_{1,3}k?CF",
    "CoreGraphics": r"^_k?CG",
    "CoreVideo": r"^_k?CV",
    "CoreBluetooth": r"_CB",
    "QuartzCore": r"_CA",
    "OpenGLES": r"^_gl|_EAGL",
    "ExternalAccessory": r"_EA",
    "Metal": r"_MTL",
    "UIKit": r"_UI",
    "Foundation": r"",
}


def symlink_static_libraries(directory: Path) -> list[str]:
    """Create symbolic links to the libraries of the two real iOS workloads, and return the arguments that load them."""
    arguments = []
    for name in ("epos-objc-ios", "filament-ios"):
        (directory / name).symlink_to(workloads.build_workload(name) / "lib")
    for archive in workloads.glob_relative_paths(directory, "*/*.a"):
        is_forced = Path(archive).stem in ("libepos2", "libfilament", "libgltfio_core")
        arguments += ["-force_load", archive] if is_forced else [archive]
    return arguments


def group_sdk_imports(directory: Path) -> dict[str, set[str]]:
    """Return the symbols that the archives in `directory` need from each library other than libSystem."""
    command = [get_llvm_tool("llvm-nm"), "--extern-only", "--just-symbol-name", *directory.glob("*/*.a")]
    undefined_names, defined_names = (
        set(re.findall(r"(?m)^_.*[^:\n]$", run(*command, flag).stdout))
        for flag in ("--undefined-only", "--defined-only")
    )
    imports = defaultdict(set)
    # The linker synthesizes each selector stub, which calls _objc_msgSend.
    undefined_names = {re.sub(r"^(_objc_msgSend)\$.*", r"\1", name) for name in undefined_names}
    for name in undefined_names - defined_names - load_system_symbols("arm64") - {"___dso_handle"}:
        imports[next(library for library, pattern in EXPORT_PATTERNS.items() if re.search(pattern, name))].add(name)
    return imports


def assemble_module(directory: Path, index: int, sdk_exports: list[str]) -> str:
    """Assemble an object that references some of `sdk_exports`, and return its path relative to `directory`.

    Like an object from swiftc, it has an LC_LINKER_OPTION for each library that its module imports transitively.
    """
    lines = [".linker_option " + ", ".join(f'"{word}"' for word in library.linker_option) for library in LIBRARIES]
    function_name = f"_module{index}" if index else "_main"
    lines += [f".globl {function_name}", ".p2align 2", f"{function_name}:"]
    for name in random.Random(index).sample(sdk_exports, IMPORTS_PER_MODULE):
        is_data = name.startswith("_OBJC_")
        lines += [f'adrp x0, "{name}"@GOTPAGE', f'ldr x0, [x0, "{name}"@GOTPAGEOFF]'] if is_data else [f'bl "{name}"']
    lines += [f"b _module{index + 1}" if index + 1 < MODULE_COUNT else "ret", ".subsections_via_symbols", ""]
    object_path = f"obj/module{index}.o"
    flags = [*get_compiler_flags("arm64", "ios", "16.0"), "-c", "-x", "assembler", "-", "-o", object_path]
    run(get_llvm_tool("clang"), *flags, input="\n".join(lines), cwd=directory)
    return object_path


def build_app(directory: Path) -> None:
    """Prepare the app. Its command line names no framework, and all its undefined symbols are defined by stubs."""
    archive_arguments = symlink_static_libraries(directory)
    imports = group_sdk_imports(directory)
    exports = [write_stub(directory / "sdk", library, imports[library.name]) for library in LIBRARIES]
    # An app uses a small part of the SDK repeatedly, and none of the symbols of many libraries that it auto-links.
    used_exports = [name for names in exports[::2] + exports[1:5:2] for name in names[::40]]
    (directory / "obj").mkdir()
    objects = [assemble_module(directory, index, used_exports) for index in range(MODULE_COUNT)]
    arguments = ["-L/usr/lib/swift", "-dead_strip", "-ObjC", *objects, *archive_arguments]
    workloads.write_link_files(directory, "arm64", "ios 16.0 18.0", *arguments)


def build_workload() -> Path:
    """Return the cache directory that has the inputs and link.rsp."""
    return packages.get_cached_directory("workload-sdk-app", build_app)
