"""Tests the features of LTO that need llvm-lto2: split units, per-symbol resolutions and LLVM's options."""

import os
import sys
from pathlib import Path

import pytest

from testkit.project import Project, create_sdk
from testkit.tools import SOURCE_DIRECTORY, get_llvm_tool, run
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.lto_programs import (
    FULL,
    MAIN_SOURCE,
    NATIVE,
    SPLIT_FLAGS,
    THIN,
    compile_two_modules,
    compile_virtual_call,
    disassemble_function,
    for_each_lto_mode,
    get_link_error,
    link_and_run,
    read_symbol_names,
)

LAYOUT = 'target datalayout = "e-m:o-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128"\n'


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "x86_64")


def assemble_bitcode(project, name, source, *flags, triple="x86_64-apple-macosx13.0.0"):
    """Convert the IR `source` to bitcode. Unlike clang, this keeps its triple."""
    source_path = project.write_file(f"{name}.ll", f'{LAYOUT}target triple = "{triple}"\n{source}')
    run_llvm_tool("opt", *flags, source_path, "-o", source_path.with_suffix(".o"))
    return source_path.with_suffix(".o")


@pytest.mark.parametrize("flags", [SPLIT_FLAGS, (THIN, "-funified-lto")], ids=["split", "unified"])
def test_file_of_two_modules_links_from_an_archive(project, flags):
    main_object, shape_object = compile_virtual_call(project, *flags)
    assert run_llvm_tool("llvm-bcanalyzer", "-dump", shape_object).stdout.count("<MODULE_BLOCK") == 2
    image = project.link(main_object, project.create_archive("libshape.a", shape_object), "-fatal_warnings")
    assert project.run(image).stdout == "4"
    is_devirtualized = not any(line.startswith("callq\t*") for line in disassemble_function(image, "_main"))
    assert is_devirtualized == (flags == SPLIT_FLAGS)


@for_each_lto_mode
def test_ir_and_code_generation_levels_are_independent(project, lto_flag):
    sources = {
        "caller.c": "int scale(int); int call(int a, int b, int c) { return scale(a) + b * c; }",
        "scale.c": "int scale(int value) { return value * 5; }",
    }
    objects = [project.compile(name, source, "-O2", lto_flag) for name, source in sources.items()]
    mnemonics = {}
    for levels in ("--lto-O0", "--lto-O0 --lto-CGO0", "--lto-CGO0"):
        for linker in ("probelink", "lld"):
            image = project.link("-dylib", *objects, *levels.split(), linker=linker)
            mnemonics[levels, linker] = [line.split()[0] for line in disassemble_function(image, "_call")]
        assert mnemonics[levels, "probelink"] == mnemonics[levels, "lld"]
        assert ("callq" in mnemonics[levels, "probelink"]) == ("--lto-O0" in levels)
    assert mnemonics["--lto-O0", "probelink"] != mnemonics["--lto-O0 --lto-CGO0", "probelink"]


@for_each_lto_mode
def test_definitions_are_those_that_the_linker_selected(project, lto_flag):
    """The assembler name refers to `base`, and the weak definition of `level` prevails over the common symbol."""
    sources = {
        "base.c": "int level; int base(void) { return 4200 + level; }",
        "main.c": MAIN_SOURCE + 'int renamed(void) asm("_base"); int answer(void) { return renamed(); }',
        "weak.c": "__attribute__((weak)) int level = 42;",
    }
    objects = [project.compile(name, source, "-O2", "-fcommon", lto_flag) for name, source in sources.items()]
    assert link_and_run(project, *objects, "-undefined", "dynamic_lookup") == "4242"


@for_each_lto_mode
def test_names_and_paths_may_have_any_character(tmp_path, lto_flag):
    """A block's descriptor symbol has the names of its parameter types, which may include commas and quotes."""
    project = Project(tmp_path / "a, 'b'", "x86_64")
    (temporary_directory := tmp_path / 'c "d\\').mkdir()
    name = '@"pair<int, \\22\\5C\\0A\'>"'
    objects = [
        project.compile("main.c", MAIN_SOURCE),
        assemble_bitcode(
            project,
            "caller",
            f"declare i32 {name}()\ndefine i32 @answer() {{ %value = call i32 {name}() ret i32 %value }}",
            *(["-thinlto-bc"] if lto_flag == THIN else []),
        ),
        assemble_bitcode(project, "callee", f"define i32 {name}() {{ ret i32 42 }}"),
    ]
    image = project.link(*objects, env={"TMPDIR": str(temporary_directory)})
    assert project.run(image).stdout == "42"
    assert not os.listdir(temporary_directory)
    project.link(*objects, env={"TMPDIR": str(project.directory)})


def test_references_are_direct_only_if_dyld_cannot_rebind_them(project):
    source = """
        extern int strong_value, weak_value;
        int *get_strong(void) { return &strong_value; } int *get_weak(void) { return &weak_value; }
    """
    native_object = project.compile("values.c", "int strong_value = 1; __attribute__((weak)) int weak_value = 2;")
    arguments = "-dylib", project.compile("get.c", source, "-O2", FULL), native_object, "-object_path_lto", "lto.o"

    def list_indirect_references(*flags):
        project.link(*arguments, *flags)
        relocations = run_llvm_tool("llvm-objdump", "-r", project.directory / "lto.o").stdout.splitlines()
        return {line.split()[-1].partition("@")[0] for line in relocations if "GOT_LOAD" in line}

    assert list_indirect_references() == {"_weak_value"}
    assert list_indirect_references("-flat_namespace") == {"_strong_value", "_weak_value"}


def test_code_model_reaches_the_code_generator(project):
    """Large-model code has absolute addresses, which Apple's ld64 also refuses in an image that dyld slides."""
    bitcode = project.compile("main.c", "int counter; void *start(void) { return &counter; }", "-O2", FULL)
    for model in ("small", "large"):
        merged_object = project.link("-r", bitcode, "-mllvm", f"-code-model={model}", output_path="merged.o")
        code = disassemble_function(merged_object, "_start")
        assert any(line.startswith("movabsq") for line in code) == (model == "large")
    assert "read-only segment" in get_link_error(project, "-dylib", bitcode, "-mllvm", "-code-model=large")


def test_darwin_and_macosx_triples_mix_in_thinlto(project):
    caller_source = "declare i32 @value()\ndefine i32 @answer() { %result = call i32 @value() ret i32 %result }"
    objects = [
        project.compile("main.c", MAIN_SOURCE),
        assemble_bitcode(project, "caller", caller_source, "-thinlto-bc", triple="x86_64-apple-darwin"),
        assemble_bitcode(project, "value", "define i32 @value() { ret i32 42 }", "-thinlto-bc"),
    ]
    assert link_and_run(project, *objects) == "42"


def test_pass_options_reach_llvm(project):
    objects = compile_two_modules(project, FULL)
    image = project.link(*objects, "--lto-newpm-passes=globaldce", "--lto-debug-pass-manager", "-fatal_warnings")
    assert "Running pass: GlobalDCEPass" in image.stderr
    assert read_symbol_names(image) & {"_answer", "_unused"} == {"_answer"}
    assert "absent.so" in get_link_error(project, *objects, "--load-pass-plugin=absent.so")
    project.link(*objects, "-mllvm", "-lto-pass-remarks-output", "-mllvm", "remarks.yaml")
    assert "Name:            NoDefinition" in (project.directory / "remarks.yaml").read_text()
    project.link(*objects, "--lto-emit-llvm", output_path="merged.bc")
    assert "i32 noundef 42" in run_llvm_tool("llvm-dis", project.directory / "merged.bc", "-o", "-").stdout


def test_llvm_warnings_follow_the_warning_options(project):
    profile_text = ":csir\n:ir\nanswer\n1152921504606846977\n1\n1"  # the hash is not that of the function
    run_llvm_tool("llvm-profdata", "merge", project.write_file("cs.txt", profile_text), "-o", project.directory / "cs")
    source = "int answer(int value) { return value ? answer(value - 1) * 3 + answer(value / 2) : 1; }"
    arguments = "-dylib", project.compile("answer.c", source, "-O2", THIN), "--cs-profile-path=cs"
    (warning,) = project.link(*arguments).stderr.splitlines()
    assert f"warning: {arguments[1]}: function control flow change detected (hash mismatch)" in warning
    assert "(hash mismatch)" in get_link_error(project, *arguments, "-fatal_warnings")
    assert project.link(*arguments, "-fatal_warnings", "--no-pgo-warn-mismatch").stderr == ""


def test_cache_limits_apply_and_are_never_fatal(project):
    arguments = *compile_two_modules(project, THIN), "-cache_path_lto", "cache", "-fatal_warnings"
    for limit, entry_count in (("cache_size_files=1", 1), ("cache_size_bytes=1", 0)):
        image = project.link(*arguments, f"--thinlto-cache-policy=prune_interval=0s:{limit}")
        assert "warning: ThinLTO cache pruning happens" in image.stderr
        assert len(list(project.directory.glob("cache/llvmcache-*"))) == entry_count
    assert project.run(image).stdout == "42"


def test_back_end_runs_only_if_a_module_resolution_or_option_changes(project):
    wrapper_source = f'#!/bin/sh\necho >> runs\nexec {get_llvm_tool("llvm-lto2")} "$@"'
    (wrapper_path := project.write_file("llvm-lto2", wrapper_source)).chmod(0o755)
    runs_path, objects = project.write_file("runs", ""), compile_two_modules(project, THIN)
    objects += [project.compile("full.c", "int full(void) { return 1; }", FULL), project.compile("native.c", "")]

    def link_with_cache(*flags):
        """Return the program's output, and whether the back end ran."""
        previous_runs = runs_path.read_text()
        output = link_and_run(project, *objects, "-lto_library", wrapper_path, "-cache_path_lto", "cache", *flags)
        return output, runs_path.read_text() != previous_runs

    assert link_with_cache() == ("42", True)
    entries = {path: path.stat().st_ino for path in project.directory.glob("cache/llvmcache-*")}
    project.compile("native.c", "int native = 1;")
    assert link_with_cache() == ("42", False)
    (link_entry,) = project.directory.glob("cache/.llvmcache-link-*")
    link_entry.write_bytes(link_entry.read_bytes()[:-1])
    assert link_with_cache() == ("42", True)
    assert {path: path.stat().st_ino for path in project.directory.glob("cache/llvmcache-*")} == entries
    project.compile("native.c", "int full(void); int native(void) { return full(); }")
    assert link_with_cache() == ("42", True)
    project.compile("helper.c", "int unused(void) { return 1; } int answer(void) { return 43; }", "-O2", THIN)
    assert link_with_cache() == ("43", True)
    assert link_with_cache("--lto-CGO1") == ("43", True)
    assert link_with_cache("--lto-CGO1") == ("43", False)


@pytest.mark.parametrize("lto_flag", [NATIVE, THIN])
def test_codegen_data_equals_llds(tmp_path, lto_flag):
    project = Project(tmp_path, "arm64")
    source = "int g(int, int, int);" + "".join(f"int f{i}(void) {{ return g(1, 2, 3) + {i}; }}" for i in range(1, 4))
    flags = ["-mllvm", "-enable-machine-outliner", "-mllvm", "-codegen-data-generate"]
    arguments = ["-dylib", project.compile("f.c", source, "-Oz", lto_flag, *flags), "-U", "_g", *flags]
    for linker in ("probelink", "lld"):
        project.link(*arguments, f"--codegen-data-generate-path={linker}.cgdata", linker=linker)
    assert "Outlined hash tree" in run_llvm_tool("llvm-cgdata", "--show", tmp_path / "probelink.cgdata").stdout
    assert (tmp_path / "probelink.cgdata").read_bytes() == (tmp_path / "lld.cgdata").read_bytes()


@for_each_lto_mode
def test_order_file_names_compiled_code_by_its_bitcode_file(project, lto_flag):
    source = "__attribute__((noinline)) static int {0}_local(int x) {{ return x * {1}; }}"
    source += "int {0}(int x) {{ return {0}_local(x) + 1; }}"
    objects = [project.compile(f"{name}.c", source.format(name, len(name)), "-O2", lto_flag) for name in ("a", "bb")]
    order_file = project.write_file("order.txt", "a.o:_bb\nbb.o:_bb_local\nbb.o:_bb")

    def list_functions(*flags):
        image = project.link("-dylib", *objects, "-order_file", order_file, *flags)
        return run_llvm_tool("llvm-nm", "--just-symbol-name", "--defined-only", "-n", image).stdout.split()[:2]

    assert list_functions() == ["_bb_local", "_bb"]
    assert list_functions("-no_use_lto_filenames_in_order_file_matching") == ["_a", "_bb"]


@for_each_lto_mode
def test_one_clang_command_writes_a_dsym_without_object_path_lto(project, lto_flag):
    """Clang passes -object_path_lto only to a linker that it recognizes, but it runs dsymutil for any linker."""
    project.write_file("main.c", "int triple(int); int main(int count, char **words) { return triple(count); }")
    project.write_file("triple.c", "__attribute__((noinline)) int triple(int value) { return 3 * value; }")
    (project.directory / "tmp").mkdir()
    command = [get_llvm_tool("clang"), "--target=x86_64-apple-macos13", "-isysroot", create_sdk(), "-O1", lto_flag]
    command += [f"--ld-path={Path(sys.executable).with_name('ld64.probelink')}", "main.c", "triple.c"]
    env = {**os.environ, "TMPDIR": str(project.directory / "tmp"), "PYTHONPATH": str(SOURCE_DIRECTORY)}
    run(*command, "-o", "plain", cwd=project.directory, env=env)
    assert run(*command, "-g", "-o", "app", cwd=project.directory, env=env).stderr == ""
    assert "triple.c" in run_llvm_tool("llvm-dwarfdump", "--name=triple", project.directory / "app.dSYM").stdout
    assert sorted(os.listdir(project.directory)) == ["app", "app.dSYM", "main.c", "plain", "tmp", "triple.c"]
    assert not os.listdir(project.directory / "tmp")
