"""Tests the search for a back end, the libLTO back end, and the lifetime of LLVM's processes."""

import os
import resource
import select
import signal
import struct
import subprocess
import sys

import pytest

from probelink.errors import ProbelinkError
from probelink.formats.bitcode.container import BitcodeFile
from probelink.linker.load.lto import toolchain
from testkit.project import Project, create_sdk
from testkit.tools import SOURCE_DIRECTORY, get_llvm_tool
from tests.linker.fuzzing import link_ignoring_warnings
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

TARGET_FLAGS = ["-arch", "x86_64", "-platform_version", "macos", "13", "13"]
TIMEOUT_SECONDS = 30


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, "x86_64")


@pytest.fixture(scope="module")
def liblto_path():
    return next(get_llvm_tool("clang").resolve().parent.parent.glob("lib/libLTO.so.*"))


@pytest.fixture
def liblto_flags(liblto_path):
    return "-lto_library", liblto_path


def create_files(directory, *paths):
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).touch()


def remove_symbol_table(path):
    """Give the symbol table of the bitcode file at `path` an unknown version, so that LLVM must list its symbols."""
    contents = bytearray(path.read_bytes())
    symtab = BitcodeFile(memoryview(contents)).symtab
    struct.pack_into("<I", symtab, 0, 99)
    path.write_bytes(contents)


# The search.


def test_newest_installation_on_the_path_is_selected(tmp_path, monkeypatch):
    create_files(
        tmp_path, "9/bin/clang", "9/bin/llvm-lto2", "9/lib/libLTO.so.9", "10/bin/clang-10", "10/lib/libLTO.so.10"
    )
    monkeypatch.setenv("PATH", f"{tmp_path}/9/bin:{tmp_path}/10/bin")
    assert toolchain.find_backend("", prefers_xcode=False) == f"{tmp_path}/10/lib/libLTO.so.10"
    create_files(tmp_path, "10/bin/llvm-lto2-10")
    assert toolchain.find_backend("absent/libLTO.dylib", prefers_xcode=False) == f"{tmp_path}/10/bin/llvm-lto2-10"
    assert (
        toolchain.find_backend(f"{tmp_path}/9/lib/libLTO.dylib", prefers_xcode=False) == f"{tmp_path}/9/bin/llvm-lto2"
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ProbelinkError, match=r"Install it \(Debian: llvm-22"):
        toolchain.find_backend("", prefers_xcode=False)


def test_macos_host_finds_the_liblto_of_xcode(tmp_path, monkeypatch):
    xcode_library = "Xcode.app/Contents/Developer/Toolchains/XcodeDefault.xctoolchain/usr/lib/libLTO.dylib"
    create_files(tmp_path, "usr/bin/clang", xcode_library, "Tools/usr/lib/libLTO.dylib", "brew/bin/llvm-lto2")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(toolchain, "XCODE_DEVELOPER_DIRECTORIES", [f"{tmp_path}/Tools"])
    monkeypatch.setenv("PATH", f"{tmp_path}/usr/bin")
    monkeypatch.delenv("DEVELOPER_DIR", raising=False)
    assert toolchain.find_backend("", prefers_xcode=False) == f"{tmp_path}/Tools/usr/lib/libLTO.dylib"
    monkeypatch.setenv("DEVELOPER_DIR", f"{tmp_path}/Xcode.app")
    monkeypatch.setenv("PATH", f"{tmp_path}/usr/bin:{tmp_path}/brew/bin")
    assert toolchain.find_backend("", prefers_xcode=True) == f"{tmp_path}/{xcode_library}"
    assert toolchain.find_backend("", prefers_xcode=False) == f"{tmp_path}/brew/bin/llvm-lto2"


def test_macos_host_links_without_resource_limits(project, liblto_path, monkeypatch):
    """The toolchain has only libLTO.dylib, as Xcode has, and the host has no `prlimit` and refuses `setrlimit`."""
    (library_path := project.directory / "usr/lib/libLTO.dylib").parent.mkdir(parents=True)
    library_path.symlink_to(liblto_path)
    monkeypatch.delattr(resource, "prlimit")
    monkeypatch.delattr(resource, "setrlimit")
    arguments = [*TARGET_FLAGS, "-syslibroot", create_sdk(), "-lSystem", *compile_two_modules(project, THIN)]
    link_ignoring_warnings(*arguments, "-lto_library", library_path, "-o", project.directory / "out")
    assert project.run("out").stdout == "42"


def test_backend_is_needed_only_to_compile(project):
    objects, env_without_llvm = compile_two_modules(project, FULL), {"PATH": str(project.directory)}
    assert "Install it (Debian: llvm-22" in get_link_error(project, *objects, env=env_without_llvm)
    # clang passes the file name libLTO.dylib even on Linux.
    project.link(*objects, "-lto_library", get_llvm_tool("../lib/libLTO.dylib"), env=env_without_llvm)
    assert "-lto_library absent.so: no such file" in get_link_error(project, *objects, "-lto_library", "absent.so")
    assert "main.c: " in get_link_error(project, *objects, "-lto_library", "main.c")
    native_object = project.compile("native.c", "int main(void) {}", NATIVE)
    project.link(native_object, "--start-lib", *objects, "--end-lib", "--lto-emit-llvm", env=env_without_llvm)


# libLTO.


@pytest.mark.parametrize("backend", ["llvm-lto2", "libLTO"])
def test_llvm_lists_the_symbols_of_a_module_without_a_usable_table(project, liblto_flags, backend):
    flags = liblto_flags if backend == "libLTO" else ()
    source = """
        asm(".globl _answer\\n_answer: jmp _compute");
        int table[64]; __attribute__((weak)) int bias = 2;
        __attribute__((visibility("hidden"))) int compute(void) { return 40 + bias + table[1]; }
    """
    objects = project.compile("main.c", MAIN_SOURCE, THIN), project.compile("answer.c", source, "-fcommon", THIN)
    for path in objects:
        remove_symbol_table(path)
    assert link_and_run(project, *objects, *flags) == "42"
    contents = objects[1].read_bytes()
    objects[1].write_bytes(
        contents.replace(b"compute", b"comput\0").replace(contents[24:48], contents[24:32] + b"\xff" * 16)
    )
    assert f"{objects[1]}: the bitcode is malformed" in get_link_error(project, *objects, *flags)


@for_each_lto_mode
def test_liblto_keeps_the_definitions_that_the_linker_selected(project, liblto_flags, lto_flag):
    weak_source = "__attribute__((weak)) int weak_value(void) {{ return {}; }} char table[{}];"
    member_source = weak_source.format(2, 4096) + "int from_member(void) { return 10 * weak_value() + table[4095]; }"
    answer_source = (
        weak_source.format(4, 1) + "int from_member(void), native(void), unused; int two(void) { return 2; }"
    )
    answer_source += "int get_answer(void) { return from_member() + native(); }"
    objects = [
        project.create_archive("lib.a", project.compile("member.c", member_source, "-O2", "-fcommon", lto_flag)),
        project.compile("answer.c", answer_source, "-O2", "-fcommon", lto_flag),
        project.compile("main.c", 'int answer(void) asm("_get_answer");' + MAIN_SOURCE, "-O2", lto_flag),
        project.compile("native.c", "int two(void); int native(void) { return two(); }"),
    ]
    image = project.link(*objects, *liblto_flags, "-fatal_warnings", "-undefined", "dynamic_lookup")
    assert project.run(image).stdout == "42"
    assert not read_symbol_names(image) & {"_from_member", "_unused"}


@for_each_lto_mode
def test_liblto_saves_files_and_skips_only_the_optimizer_at_level_0(project, liblto_flags, lto_flag):
    arguments = *compile_two_modules(project, lto_flag, "-g"), *liblto_flags
    image = project.link(*arguments, "-save-temps", "-object_path_lto", "saved")
    assert "<_answer>" not in str(disassemble_function(image, "_main"))
    assert run_llvm_tool("dsymutil", image).stderr == ""
    bitcode_path = "a.out.lto.opt.bc" if lto_flag == FULL else "a.out.thinlto.bcs/0.4.opt.bc"
    assert "define" in run_llvm_tool("llvm-dis", project.directory / bitcode_path, "-o", "-").stdout
    code = str(disassemble_function(project.link(*arguments, "--lto-O0"), "_main"))
    assert "<_answer>" in code
    assert "xorl" in code  # at level 0, the code generator clears a register with movb


def test_liblto_cache_is_reused_and_separates_llvm_options(project, liblto_flags):
    def link_with_cache(*flags):
        project.link(*objects, *liblto_flags, "-cache_path_lto", "cache", *flags)
        return {path: path.stat().st_ino for path in project.directory.glob("cache/**/llvmcache-*")}

    objects = compile_two_modules(project, THIN)
    assert len(entries := link_with_cache()) == 2
    assert link_with_cache() == entries
    assert len(link_with_cache("-mllvm", "-enable-misched=0")) == 4


def test_liblto_refuses_what_it_cannot_do(project, liblto_flags):
    flags = ["--lto-newpm-passes=dce", "--load-pass-plugin=p.so", "--lto-debug-pass-manager", "--thinlto-index-only"]
    objects = compile_virtual_call(project, *SPLIT_FLAGS)
    message = get_link_error(project, *objects, *liblto_flags, *flags, "--lto-CGO3", "--cs-profile-generate")
    subjects = [flag.partition("=")[0] for flag in flags] + ["--lto-CGO3 with --lto-O2", "shape.o: a split LTO unit"]
    for subject in (*subjects, "--cs-profile-generate with ThinLTO"):
        assert f"{subject} requires llvm-lto2" in message


# Processes.


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT], ids=lambda value: value.name)
def test_no_process_or_file_outlives_a_killed_linker(project, signal_number):
    """The mock back end never exits. Every process inherits a pipe, which reaches its end when all have exited."""
    (temporary_directory := project.directory / "tmp").mkdir()
    read_end, write_end = os.pipe()
    mock_source = f"#!{sys.executable} -IS\nimport os, time\nos.write({write_end}, b'started')\ntime.sleep(600)"
    (mock_path := project.write_file("llvm-lto2", mock_source)).chmod(0o755)
    command = [sys.executable, "-m", "probelink", "link", *TARGET_FLAGS, "-dylib", "-lto_library", mock_path]
    command += [project.compile("a.c", "int value;", THIN), "-o", project.directory / "out"]
    env = {**os.environ, "TMPDIR": str(temporary_directory), "PYTHONPATH": str(SOURCE_DIRECTORY)}

    def read_pipe():
        assert select.select([pipe], [], [], TIMEOUT_SECONDS)[0], f"a process is running after {TIMEOUT_SECONDS} s"
        return pipe.read(100)

    def restore_interrupt():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell makes a background job ignore this signal

    with (
        open(read_end, "rb", buffering=0) as pipe,
        subprocess.Popen(command, env=env, pass_fds=[write_end], preexec_fn=restore_interrupt) as linker,
    ):
        os.close(write_end)
        assert read_pipe() == b"started"
        assert os.listdir(temporary_directory)
        linker.send_signal(signal_number)
        assert read_pipe() == b""
    assert not os.listdir(temporary_directory)
