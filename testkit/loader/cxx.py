"""Builds LLVM's libunwind, libc++abi and libc++ for macOS, from the sources in the ziglang package."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from testkit import tools
from testkit.loader.sdk import create_sdk, get_compiler_flags
from testkit.packages import fetch_apple_ld64, fetch_zig_lib, get_cached_directory

INSTALL_NAME = "/usr/lib/libc++.1.dylib"
_MACOS_VERSION = "11.0"
_SOURCES = {
    "libunwind": "libunwind.cpp UnwindLevel1.c UnwindLevel1-gcc-ext.c UnwindRegistersRestore.S UnwindRegistersSave.S",
    "libcxxabi": """abort_message.cpp cxa_aux_runtime.cpp cxa_default_handlers.cpp cxa_exception.cpp
        cxa_exception_storage.cpp cxa_guard.cpp cxa_handlers.cpp cxa_personality.cpp cxa_virtual.cpp
        fallback_malloc.cpp private_typeinfo.cpp stdlib_exception.cpp stdlib_new_delete.cpp stdlib_stdexcept.cpp
        stdlib_typeinfo.cpp""",
    "libcxx": """algorithm.cpp any.cpp call_once.cpp chrono.cpp condition_variable.cpp
        condition_variable_destructor.cpp error_category.cpp exception.cpp functional.cpp future.cpp hash.cpp ios.cpp
        ios.instantiations.cpp iostream.cpp locale.cpp memory.cpp mutex.cpp mutex_destructor.cpp new_helpers.cpp
        optional.cpp stdexcept.cpp string.cpp system_error.cpp thread.cpp variant.cpp vector.cpp verbose_abort.cpp""",
}
_BUILD_FLAGS = {
    "libunwind": "-D_LIBUNWIND_IS_NATIVE_ONLY -fno-exceptions -fno-rtti -funwind-tables",
    "libcxxabi": "-D_LIBCXXABI_BUILDING_LIBRARY -D_LIBCPP_BUILDING_LIBRARY -DLIBCXXABI_NON_DEMANGLING_TERMINATE",
    "libcxx": "-D_LIBCPP_BUILDING_LIBRARY -DLIBCXX_BUILDING_LIBCXXABI",
}
_AUTHENTICATE_PERSONALITY = (
    "(pint_t)__builtin_ptrauth_auth_and_resign(*(void **){0}, /*IA*/ 0, (void *){0}, /*IA*/ 0, 0)"
).format
# This libunwind predates its support for arm64e. Each patch is (file name, old text, new text). As in Apple's
# libunwind, a personality's GOT slot is authenticated with its address. Return addresses are only stripped.
_ARM64E_LIBUNWIND_PATCHES = [
    ("UnwindCursor.hpp", "_addressSpace.getP(personalityPointer)", _AUTHENTICATE_PERSONALITY("personalityPointer")),
    ("AddressSpace.hpp", "getP(result)", _AUTHENTICATE_PERSONALITY("result")),
    ("Registers.hpp", "{ _registers.__pc = value; }", "{ _registers.__pc = value & 0xFFFFFFFFFFFF; }"),
]
# These _LIBCPP_ macros are normally defined in the header __config_site, which the ziglang package omits.
_CONFIGURATION = """ABI_VERSION=1 ABI_NAMESPACE=__1 HAS_THREADS=1 HAS_MONOTONIC_CLOCK=1 HAS_TERMINAL=1 HAS_MUSL_LIBC=0
    HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0 HAS_FILESYSTEM=1 HAS_RANDOM_DEVICE=0 HAS_LOCALIZATION=1 HAS_UNICODE=1
    HAS_WIDE_CHARACTERS=0 PSTL_BACKEND_SERIAL HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE"""


def get_cxx_flags():
    """Return clang's options for the C++ headers. They must precede the options for the C headers."""
    includes = [f"-isystem{fetch_zig_lib() / library / 'include'}" for library in ("libcxx", "libcxxabi", "libunwind")]
    return ["-nostdinc++", *includes, *(f"-D_LIBCPP_{setting}" for setting in _CONFIGURATION.split())]


def _compile_source(arch, library, source_path, output_directory):
    zig_lib, file_name = fetch_zig_lib(), source_path.name
    flags = ["-std=c++23", *get_cxx_flags()] if file_name.endswith(".cpp") else [f"-I{zig_lib}/libunwind/include"]
    flags += [*get_compiler_flags(arch, "macos", _MACOS_VERSION), *_BUILD_FLAGS[library].split(), "-DNDEBUG", "-w"]
    flags += [f"-I{zig_lib}/libcxx/src", f"-I{zig_lib}/libcxx/libc"]
    object_path = output_directory / f"{library}-{file_name}.o"
    tools.run(tools.get_llvm_tool("clang"), *flags, "-c", source_path, "-o", object_path)
    return object_path


def _patch_libunwind(output_directory):
    """Copy libunwind's sources into `output_directory`, adapt them to arm64e, and return their directory."""
    source_directory = shutil.copytree(fetch_zig_lib() / "libunwind/src", output_directory / "libunwind")
    for file_name, old_text, new_text in _ARM64E_LIBUNWIND_PATCHES:
        text = (source_directory / file_name).read_text()
        assert old_text in text, f"libunwind's {file_name} does not contain {old_text!r}"
        (source_directory / file_name).write_text(text.replace(old_text, new_text))
    return source_directory


def _build_libraries(arch, output_directory):
    directories = {library: fetch_zig_lib() / library / "src" for library in _SOURCES}
    if arch == "arm64e":  # Compiling libc++ takes most of the time, and no arm64e test needs it.
        directories = {"libunwind": _patch_libunwind(output_directory), "libcxxabi": directories["libcxxabi"]}
    sources = [(library, path / name) for library, path in directories.items() for name in _SOURCES[library].split()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        object_paths = list(pool.map(lambda source: _compile_source(arch, *source, output_directory), sources))
    tools.run(tools.get_llvm_tool("llvm-ar"), "--format=darwin", "rcs", output_directory / "libc++.a", *object_paths)
    options = ["-arch", arch, "-platform_version", "macos", _MACOS_VERSION, _MACOS_VERSION]
    options += ["-syslibroot", create_sdk(), "-lSystem", "-dylib", "-install_name", INSTALL_NAME]
    tools.run(fetch_apple_ld64(), *options, *object_paths, "-o", output_directory / "libc++.dylib")
    for path in object_paths:
        path.unlink()


@cache
def build_cxx_runtime(arch):
    """Return a cached directory with libc++.a for `arch`, and the same objects linked by ld64 as libc++.dylib."""
    patches = _ARM64E_LIBUNWIND_PATCHES if arch == "arm64e" else []
    digest = hashlib.sha256(repr((_SOURCES, _BUILD_FLAGS, _CONFIGURATION, *patches)).encode()).hexdigest()
    return get_cached_directory(f"cxx-runtime-{arch}-{digest[:12]}", partial(_build_libraries, arch))
