"""Generates stress workloads, each of which scales one input dimension far beyond the real workloads.

The directory of a synthetic workload has the same layout as one from `testkit.workloads`.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from testkit import packages, workloads
from testkit.workloads import MACOS_13, compile_sources, get_dylib_arguments, write_link_files, write_response_file


def _compile_source(directory: Path, filename: str, source: str, *flags: str) -> str:
    (directory / filename).write_text(source)
    return compile_sources(directory, "arm64", [filename], *flags)[0]


def _format_function(name: str, *instructions: str) -> str:
    return "\n".join([f".globl {name}", ".p2align 2", f"{name}:", *instructions, "ret", ""])


def _assemble_object(directory: Path, stem: str, definitions: list[str]) -> str:
    source = "".join(definitions) + ".subsections_via_symbols\n"
    return _compile_source(directory, f"{stem}.s", source, "-Wno-unused-command-line-argument")


def build_many_objects(directory: Path, object_count: int = 20_000) -> None:
    """Generate `object_count` small objects that call each other.

    Each is a copy of one compiled template, with digits substituted for the placeholders in its symbols and strings.
    """
    source = """
        int puts(const char *), work_BBBBBB(int), work_CCCCCC(int);
        int total_AAAAAA = 1;
        static int (*volatile next)(int) = work_CCCCCC;
        __attribute__((noinline)) static int report(int n) { return puts("unit AAAAAA") + puts("finished") + n; }
        int work_AAAAAA(int n) { return n ? work_BBBBBB(n - 1) + next(n / 2) : report(total_AAAAAA++); }
    """
    template = (directory / _compile_source(directory, "unit.c", source, "-O1")).read_bytes()
    rng = random.Random(0)
    object_paths = [f"obj/{index:06}.o" for index in range(object_count)]
    for index, object_path in enumerate(object_paths):
        substitutions = {
            b"AAAAAA": index,
            b"BBBBBB": (index + 1) % object_count,
            b"CCCCCC": rng.randrange(object_count),
        }
        contents = template
        for placeholder, value in substitutions.items():
            contents = contents.replace(placeholder, b"%06d" % value)
        (directory / object_path).write_bytes(contents)
    main_source = "int work_000000(int); int main(void) { return work_000000(3) < 0; }"
    write_link_files(directory, "arm64", MACOS_13, _compile_source(directory, "main.c", main_source), *object_paths)


def build_huge_object(directory: Path) -> None:
    """Generate one 500 MB object, with 100 MB of code in 100,000 functions and 400 MB of data in 100,000 tables."""
    rng, function_count = random.Random(0), 100_000
    definitions = []
    for index in range(function_count):
        address_load = [f"adrp x0, _table{index}@PAGE", f"add x0, x0, _table{index}@PAGEOFF"]
        call = f"bl _f{rng.randrange(function_count)}"
        definitions.append(_format_function(f"_f{index}", *address_load, call, ".fill 246, 4, 0xd503201f"))
    definitions += [".const\n", *(f"_table{index}: .fill 1000, 4, {index}\n" for index in range(function_count))]
    object_path = _assemble_object(directory, "huge", definitions)
    write_link_files(directory, "arm64", MACOS_13, *get_dylib_arguments("libhuge.dylib"), object_path)


def build_many_stubs(directory: Path) -> None:
    """Generate 500 .tbd stubs with 2,000 symbols each, and a program that calls 1% of the symbols of 250 stubs."""
    (directory / "lib").mkdir()
    library_flags, calls = [], []
    for library_index in range(500):
        symbols = [f"_Kit{library_index}PerformOperation{index}" for index in range(2000)]
        symbol_list = ",\n      ".join(", ".join(symbols[index : index + 2]) for index in range(0, len(symbols), 2))
        (directory / f"lib/libKit{library_index}.tbd").write_text(
            "--- !tapi-tbd\ntbd-version: 4\ntargets: [ x86_64-macos, arm64-macos ]\n"
            f"install-name: '/usr/lib/libKit{library_index}.dylib'\n"
            f"exports:\n  - targets: [ x86_64-macos, arm64-macos ]\n    symbols: [ {symbol_list} ]\n...\n"
        )
        library_flags.append(f"-lKit{library_index}")
        calls += [f"bl {symbol}" for symbol in symbols[::100]]
    # The symbol table can encode 253 library ordinals, so half of the libraries are unreferenced and dead-stripped.
    main_object = _assemble_object(directory, "main", [_format_function("_main", *calls[: len(calls) // 2])])
    write_link_files(directory, "arm64", MACOS_13, main_object, "-Llib", *library_flags, "-dead_strip_dylibs")


def build_export_globs(directory: Path) -> None:
    """Generate 200,000 functions, and an export list with 50,000 literal names and 1,000 glob patterns."""
    symbols = [f"_module{module}_function{index}" for module in range(2000) for index in range(100)]
    glob_templates = ["_module{}_*", "_module{}_function?", "*dule{}_function[1-4]*", "_module{}_*7"]
    patterns = [glob_templates[module % len(glob_templates)].format(module) for module in range(1000)]
    (directory / "exports.txt").write_text("\n".join([*symbols[100_000::2], *patterns, ""]))
    object_path = _assemble_object(directory, "modules", [_format_function(symbol) for symbol in symbols])
    arguments = [*get_dylib_arguments("libmodules.dylib"), object_path, "-exported_symbols_list", "exports.txt"]
    write_link_files(directory, "arm64", MACOS_13, *arguments)


def build_relocatable(directory: Path) -> None:
    """Prepare a relocatable link (-r) of all LLVM 23 libraries. ld64.lld does not support -r."""
    (directory / "lib").symlink_to(workloads.build_workload("llvm23") / "lib")
    archives = workloads.glob_relative_paths(directory, "lib/*.a")
    write_response_file(directory, ["-arch", "arm64", "-r", "-all_load", *archives])


RECIPES: dict[str, Callable[[Path], None]] = {
    "many-objects": build_many_objects,
    "many-objects-x10": partial(build_many_objects, object_count=200_000),
    "huge-object": build_huge_object,
    "many-stubs": build_many_stubs,
    "export-globs": build_export_globs,
    "relocatable": build_relocatable,
    "lua-thin-lto": partial(workloads.build_lua, "arm64", extra_flags=("-flto=thin",)),
}


def build_workload(name: str) -> Path:
    """Return the cache directory that has the inputs and link.rsp of the synthetic workload `name`."""
    return packages.get_cached_directory(f"workload-{name}", RECIPES[name])
