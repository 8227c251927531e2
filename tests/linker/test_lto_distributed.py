"""Tests distributed ThinLTO: a thin link, a clang process for each module, and a final link without bitcode."""

import shutil

import pytest

from testkit.project import Project
from testkit.tools import get_llvm_tool, run
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.lto_programs import (
    FULL,
    MAIN_SOURCE,
    SPLIT_FLAGS,
    THIN,
    compile_two_modules,
    compile_virtual_call,
    disassemble_function,
    get_link_error,
    link_and_run,
    read_symbol_names,
)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "x86_64")


def run_backend(project, module_path, index_stem, object_path):
    """Compile one module as a remote worker does, in a directory with only the files that its imports file lists."""
    worker_directory = project.directory / "workers" / module_path.replace("/", "-")
    imported_paths = (project.directory / f"{index_stem}.imports").read_text().splitlines()
    for path in (module_path, f"{index_stem}.thinlto.bc", *imported_paths):
        (worker_directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(project.directory / path, worker_directory / path)
    (project.directory / object_path).parent.mkdir(parents=True, exist_ok=True)
    command = [get_llvm_tool("clang"), "--target=x86_64-apple-macos13", "-O2", "-c", "-x", "ir", module_path]
    run(
        *command,
        f"-fthinlto-index={index_stem}.thinlto.bc",
        "-o",
        project.directory / object_path,
        cwd=worker_directory,
    )


def read_index(path):
    return run_llvm_tool("llvm-dis", path, "-o", "-").stdout.partition("\n^0")[2]


def test_bazel_flow_links_summaries_and_compiles_each_module_separately(project):
    sources = {
        "main": MAIN_SOURCE,
        "lib/answer": "int native(void); static int calls; int answer(void) { return 40 + native() + calls++; }",
        "lib/unused": "int missing(void); int unused(void) { return missing(); } int answer(void) { return 0; }",
        "lib/bias": "int bias(void) { return 2; }",
    }
    for name, source in sources.items():
        project.compile(f"bin/{name}.c", source, "-O2", THIN, f"-fthin-link-bitcode=bin/{name}.indexing.o")
    native_object = project.compile("native.c", "int bias(void); int native(void) { return bias(); }")
    main_summary, *library_summaries = [f"bin/{name}.indexing.o" for name in sources]
    for linker in ("lld", "probelink"):
        image = project.link(
            *(main_summary, native_object, "--start-lib", *library_summaries, "--end-lib"),
            *(f"--thinlto-index-only={linker}.txt", "--thinlto-emit-imports-files"),
            *(f"--thinlto-prefix-replace=bin/;{linker}/;objects/", "--thinlto-object-suffix-replace=.indexing.o;.o"),
            linker=linker,
        )
    assert not image.output_path.exists()
    assert not list(project.directory.glob("bin/**/*.thinlto.bc"))
    assert (project.directory / "probelink.txt").read_text() == (project.directory / "lld.txt").read_text()
    assert (project.directory / "probelink/main.o.imports").read_text() == "bin/lib/answer.o\n"
    for name in sources:
        index, lld_index = (
            read_index(project.directory / f"{linker}/{name}.o.thinlto.bc") for linker in ("probelink", "lld")
        )
        assert index == lld_index
        run_backend(project, f"bin/{name}.o", f"probelink/{name}.o", f"objects/{name}.o")
    assert read_symbol_names(project.directory / "objects/lib/unused.o") == set()
    image = project.link("-filelist", "probelink.txt", native_object)
    assert project.run(image).stdout == "42"
    assert "<_answer>" not in str(disassemble_function(image, "_main"))


def test_chromium_flow_devirtualizes_split_units_from_a_thin_archive(project):
    compile_virtual_call(project, *SPLIT_FLAGS)
    project.compile("unused.c", "int unused;", *SPLIT_FLAGS)
    run(get_llvm_tool("llvm-ar"), "rcs", "--thin", "libshape.a", "shape.o", "unused.o", cwd=project.directory)
    flags = "--thinlto-index-only=objects.txt", "--thinlto-emit-imports-files", "--thinlto-prefix-replace=;lto/"
    project.link("main.o", "libshape.a", *flags, "-object_path_lto", "merged")
    assert (project.directory / "objects.txt").read_text() == "lto/main.o\nlto/shape.o\n"
    for name in ("main.o", "shape.o", "unused.o"):
        run_backend(project, name, f"lto/{name}", f"lto/{name}")
    image = project.link("-filelist", "objects.txt", "merged/0.x86_64.lto.o")
    assert project.run(image).stdout == "4"
    assert not any(line.startswith("callq\t*") for line in disassemble_function(image, "_main"))


def test_thin_link_without_bitcode_writes_its_declared_outputs(project):
    objects = compile_two_modules(project, "-fno-lto")
    image = project.link(*objects, "--thinlto-index-only=objects.txt", "-object_path_lto", "merged")
    assert (image.output_path.exists(), (project.directory / "objects.txt").read_text()) == (False, "")
    assert link_and_run(project, *objects, "merged/0.x86_64.lto.o", "-fatal_warnings") == "42"


def test_emit_index_files_also_links(project):
    main_object, helper_object = compile_two_modules(project, THIN)
    full_object = project.compile("full.c", "int full;", FULL)
    flags = "--thinlto-emit-index-files", "--thinlto-emit-imports-files"
    assert link_and_run(project, main_object, helper_object, full_object, *flags) == "42"
    assert f'path: "{helper_object}"' in read_index(f"{main_object}.thinlto.bc")
    assert (project.directory / "main.o.imports").read_text() == f"{helper_object}\n"
    assert (project.directory / "full.o.thinlto.bc").read_bytes() == b""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--thinlto-prefix-replace=old:new"], "'old:new' does not have the form OLD;NEW"),
        (["--thinlto-index-only", "--thinlto-prefix-replace=a;b;c"], "requires --thinlto-index-only=FILE"),
        (["--thinlto-emit-index-files", "--thinlto-object-suffix-replace=a;b"], "is not supported with --thinlto-emit"),
    ],
)
def test_invalid_replacements_are_errors(project, flags, message):
    assert message in get_link_error(project, "main.o", *flags)
