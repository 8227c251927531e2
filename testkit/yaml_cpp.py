"""Builds yaml-cpp and its GoogleTest suite as ThinLTO bitcode, from Debian 12's source packages.

In the directory that `build_yaml_cpp` returns, `ld64.lld @link.rsp -o OUTPUT` links the test program.
"""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

from testkit import loader, workloads
from testkit.debian import download_debian_source
from testkit.loader.cxx import INSTALL_NAME, build_cxx_runtime, get_cxx_flags
from testkit.loader.sdk import get_compiler_flags
from testkit.packages import fetch_zig_lib, get_cached_directory
from testkit.tools import get_llvm_tool, run

ARCH = "arm64"
RUNTIME_NAME = "libc++.dylib"
TEST_TIMEOUT_SECONDS = 600
INCLUDE_DIRECTORIES = [
    *("yaml-cpp/include", "yaml-cpp/src", "yaml-cpp/test"),
    *(f"googletest/{library}{suffix}" for library in ("googletest", "googlemock") for suffix in ("", "/include")),
]
LIBRARY_SOURCES = ["yaml-cpp/src/**/*.cpp", "googletest/google*/src/*-all.cc"]
# The test loader's libraries lack regular expressions and std::wstring. GoogleTest still needs the wchar_t headers.
GOOGLETEST_FLAGS = ["-DGTEST_HAS_POSIX_RE=0", "-DGTEST_HAS_STD_WSTRING=0", "-D_LIBCPP_HAS_WIDE_CHARACTERS=1"]


class Configuration(NamedTuple):
    compiler_flags: list[str]
    linker_flags: list[str]


CONFIGURATIONS = {
    "default": Configuration(["-flto=thin"], []),
    "chromium": Configuration(
        ["-flto=thin", "-fsplit-lto-unit", "-fwhole-program-vtables", "-fvisibility=hidden"],
        ["--lto-O0", "--thinlto-jobs=all", "-mllvm", "-import-instr-limit=30", "-dead_strip", "--icf=all"],
    ),
}


def download_sources(directory: Path) -> None:
    for package in ("yaml-cpp", "googletest"):
        (package_directory := directory / package).mkdir()
        tarball_path = download_debian_source(package, package_directory)
        run("tar", "--no-same-owner", "--strip-components=1", "-xf", tarball_path, cwd=package_directory)


def add_cxx_runtime(directory: Path) -> list[str]:
    """Add libc++, and the demangler that GoogleTest uses and libc++ lacks. Return their relative paths."""
    shutil.copy(build_cxx_runtime(ARCH) / RUNTIME_NAME, directory)
    source_path = fetch_zig_lib() / "libcxxabi/src/cxa_demangle.cpp"
    flags = ["-std=c++23", "-w", "-DNDEBUG", *get_cxx_flags(), *get_compiler_flags(ARCH, "macos", "13")]
    run(get_llvm_tool("clang"), *flags, "-c", source_path, "-o", "demangle.o", cwd=directory)
    return ["demangle.o", RUNTIME_NAME]


def compile_test_program(configuration: Configuration, directory: Path) -> None:
    """Compile the libraries into an archive and the tests into objects, and write link.rsp."""
    shutil.copytree(get_cached_directory("yaml-cpp-source", download_sources), directory, dirs_exist_ok=True)
    flags = ["-std=c++17", "-O2", "-w", "-include", "cstdint"]
    flags += [flag.replace("-isystem", "-I") for flag in get_cxx_flags()]  # they must precede the C headers
    flags += [*(f"-I{path}" for path in INCLUDE_DIRECTORIES), *GOOGLETEST_FLAGS, *configuration.compiler_flags]
    library_sources = workloads.glob_relative_paths(directory, *LIBRARY_SOURCES)
    library_objects = workloads.compile_sources(directory, ARCH, library_sources, *flags, object_directory="lib")
    run(get_llvm_tool("llvm-ar"), "--format=darwin", "rcs", "libyaml-cpp.a", *library_objects, cwd=directory)
    test_sources = workloads.glob_relative_paths(directory, "yaml-cpp/test/**/*.cpp")
    test_objects = workloads.compile_sources(directory, ARCH, test_sources, *flags)
    inputs = [*test_objects, "libyaml-cpp.a", *add_cxx_runtime(directory)]
    workloads.write_link_files(directory, ARCH, workloads.MACOS_13, *inputs, *configuration.linker_flags)


def build_yaml_cpp(configuration_name: str) -> Path:
    """Return the shared cache directory with the inputs and link.rsp for a key of CONFIGURATIONS."""
    compile_program = partial(compile_test_program, CONFIGURATIONS[configuration_name])
    return get_cached_directory(f"workload-yaml-cpp-{configuration_name}", compile_program)


def run_yaml_cpp_tests(program: Path, workload_directory: Path) -> str:
    """Run the linked test program under the test loader, and return GoogleTest's count of passed and failed tests."""
    libraries = {INSTALL_NAME: workload_directory / RUNTIME_NAME}
    result = loader.run(program, "--gtest_brief=1", libraries=libraries, timeout=TEST_TIMEOUT_SECONDS, check=False)
    counts = re.findall(r"(?m)^\[  (PASSED|FAILED)  \] (\d+) test", result.stdout)
    summary = [f"{count} {outcome.lower()}" for outcome, count in counts]
    if result.returncode or not counts:
        summary.append(f"exit status {result.returncode}")
    return ", ".join(summary)
