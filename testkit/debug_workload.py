"""Builds a large C++ debug link, by compiling most of the Z3 theorem prover with `-g -O0`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from testkit import packages
from testkit.loader.cxx import get_cxx_flags
from testkit.loader.sdk import get_compiler_flags
from testkit.tools import get_llvm_tool, run
from testkit.workloads import MACOS_13, get_dylib_arguments, glob_relative_paths, write_link_files

Z3_VERSION = "4.15.4.0"
# The flags of Z3's own debug build.
Z3_FLAGS = "-std=c++20 -g -O0 -D_MP_INTERNAL -DZ3DEBUG -D_TRACE -fvisibility=hidden -fvisibility-inlines-hidden"
# The steps of Z3's scripts/mk_make.py that generate sources. Its last step needs files that the package omits.
GENERATE_SOURCES = """
import mk_project, mk_util
api_headers = mk_project.init_project_def()
mk_util.update_version()
mk_util.mk_auto_src()
mk_util.mk_bindings(api_headers)
"""
COMMON_HEADERS = ["ast/ast_pp.h", "ast/ast_util.h", "ast/rewriter/rewriter_def.h", "tactic/tactical.h"]
# Maps each compiled source directory to its precompiled headers, without which a typical file takes five times as long.
PRECOMPILED_HEADERS = {
    "tactic": COMMON_HEADERS,
    "ast": COMMON_HEADERS,
    "model": COMMON_HEADERS,
    "solver": COMMON_HEADERS,
    "muz": [*COMMON_HEADERS, "wctype.h", "muz/base/dl_context.h"],  # datalog_parser.cpp needs wctype.h but omits it
    "smt": [*COMMON_HEADERS, "smt/smt_context.h"],
    "qe": COMMON_HEADERS,
    "opt": COMMON_HEADERS,
}


def fetch_z3_source() -> Path:
    """Return the `src` directory of Z3, with the sources and headers that its build system generates."""

    def extract_and_configure(directory: Path) -> None:
        archive_path = packages.download_pypi_package("z3-solver", Z3_VERSION, "--no-binary", "z3-solver")
        member_prefix = f"z3_solver-{Z3_VERSION}/core"
        run("tar", "--no-same-owner", "--strip-components=2", "-xf", archive_path, member_prefix, cwd=directory)
        run(sys.executable, "-c", GENERATE_SOURCES, cwd=directory, env={**os.environ, "PYTHONPATH": "scripts"})

    return packages.get_cached_directory(f"z3-source-{Z3_VERSION}", extract_and_configure) / "src"


def run_compiler(*arguments: str | Path) -> None:
    flags = [*get_cxx_flags(), *get_compiler_flags("arm64", "macos", "13.0"), *Z3_FLAGS.split()]
    run(get_llvm_tool("clang"), *flags, "-w", "-I.", "-fdebug-compilation-dir=.", *arguments, cwd=fetch_z3_source())


def precompile_headers(headers: list[str], output_directory: Path) -> Path:
    """Return a precompiled header in `output_directory` that includes `headers`. An existing one is reused."""
    output_path = output_directory / f"{Path(headers[-1]).stem}.pch"
    if not output_path.exists():
        header_path = output_path.with_suffix(".h")
        header_path.write_text("".join(f'#include "{header}"\n' for header in headers))
        run_compiler("-x", "c++-header", "-fpch-instantiate-templates", header_path, "-o", output_path)
    return output_path


def compile_missing_object(directory: Path, pch_path: Path, source_path: str) -> str:
    """Compile `source_path` unless its object exists, and return the object's path relative to `directory`."""
    object_path = Path("obj", source_path).with_suffix(".o")
    if not (directory / object_path).exists():  # clang renames a temporary file, so an object is never incomplete
        (directory / object_path).parent.mkdir(parents=True, exist_ok=True)
        run_compiler("-include-pch", pch_path, "-c", source_path, "-o", directory / object_path)
    return str(object_path)


def build_z3(directory: Path) -> None:
    """Compile the objects that `directory` lacks, for a dylib that looks up the rest of Z3 and libc++ at run time."""
    objects = []
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for component, headers in PRECOMPILED_HEADERS.items():
            print(f"compiling Z3's src/{component}", file=sys.stderr)
            compile_source = partial(compile_missing_object, directory, precompile_headers(headers, directory))
            objects += pool.map(compile_source, glob_relative_paths(fetch_z3_source(), f"{component}/**/*.cpp"))
    for pch_path in directory.glob("*.pch"):
        pch_path.unlink()
    write_link_files(directory, "arm64", MACOS_13, *get_dylib_arguments("libz3.dylib"), *objects)


def build_workload() -> Path:
    """Return the cache directory that has the inputs and link.rsp. An interrupted build resumes."""
    return packages.get_cached_directory("workload-z3-debug", build_z3, is_resumable=True)
