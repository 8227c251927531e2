"""Tests that LTO applies the linker's rules to bitcode as to machine code, and handles its files and directories."""

import pytest

from testkit import tools
from testkit.project import Project
from tests.linker.llvm_tools import run_llvm_tool, run_objdump

CALLER = "int hook(void); int call_hook(void) { return hook(); }"
HOOK = "int hook(void) { return 1; }"
both_lto_modes = pytest.mark.parametrize("lto_flag", ["-flto=full", "-flto=thin"])


def compile_modules(project, lto_flag):
    return project.compile("caller.c", CALLER, "-O2", lto_flag), project.compile("hook.c", HOOK, "-O2", lto_flag)


@both_lto_modes
def test_symbol_that_an_option_makes_replaceable_is_not_inlined(project, lto_flag):
    arguments = "-dylib", *compile_modules(project, lto_flag)
    assert "symbol stub" not in run_objdump(project.link(*arguments), "-d")
    for options, is_weak in [
        (["-force_symbol_weak", "_hook"], True),
        (["-interposable"], False),
        (["-interposable_list", project.write_file("symbols", "_ho*")], False),
    ]:
        image = project.link(*arguments, *options)
        assert "symbol stub for: _hook" in run_objdump(image, "-d")
        assert ("weak external _hook" in run_llvm_tool("llvm-nm", "-m", image).stdout) == is_weak
    assert "use of poisoned symbol: _hook" in project.get_link_error(*arguments, "-poison_symbol", "_hook")


@both_lto_modes
def test_module_for_another_platform_is_refused_by_name(tmp_path, lto_flag):
    project = Project(tmp_path, "arm64", "ios")
    caller = project.compile("caller.c", CALLER, lto_flag)
    hook = Project(tmp_path, "arm64", "ios-simulator").compile("hook.c", HOOK, lto_flag)
    for modules in (caller, hook), (hook, caller):
        refused_link = project.link("-dylib", *modules, check=False)
        assert refused_link.returncode == 1
        assert "hook.o: platform ios-simulator is incompatible with the target platform ios" in refused_link.stderr


def test_architecture_and_platform_are_inferred_from_bitcode(tmp_path):
    module = Project(tmp_path, "arm64", "ios-simulator", "15.2").compile("hook.c", HOOK, "-flto=thin")
    tools.run_probelink("link", "-r", module, "-o", tmp_path / "merged.o")
    headers = run_objdump(tmp_path / "merged.o", "--private-headers").split()
    assert "ARM64" in headers and "iossimulator" in headers and headers[headers.index("minos") + 1] == "15.2"


def test_truncated_member_of_an_archive_without_an_index_is_an_error(project):
    caller, hook = compile_modules(project, "-flto=thin")
    hook.write_bytes(hook.read_bytes()[:900])
    tools.run(tools.get_llvm_tool("llvm-ar"), "rcS", "libhook.a", hook, cwd=project.directory)
    message = project.get_link_error("-dylib", caller, "libhook.a", "-undefined", "dynamic_lookup")
    assert "libhook.a(hook.o): the bitcode is malformed" in message


def test_object_path_of_full_lto_gets_its_directories(project):
    arguments = "-dylib", *compile_modules(project, "-flto=full")
    for object_path, expected_path in ("a/objects/", "a/objects/0.arm64.lto.o"), ("b/lto.o", "b/lto.o"):
        project.link(*arguments, "-object_path_lto", object_path)
        assert (project.directory / expected_path).is_file()


def test_cache_may_have_a_percent_sign_and_is_named_if_it_is_corrupt(project):
    cache_directory = project.directory / "feature%2Fx"
    arguments = "-dylib", *compile_modules(project, "-flto=thin"), "-cache_path_lto", cache_directory
    for size in (100, 0):
        project.link(*arguments)
        entries = [path for path in cache_directory.iterdir() if "llvmcache-" in path.name]
        assert sum(path.name.startswith("llvmcache-") for path in entries) == 2
        for entry in entries:
            entry.write_bytes(entry.read_bytes()[:size])
        assert "feature%2Fx: the ThinLTO cache has a corrupt entry" in project.get_link_error(*arguments)
        for entry in entries:
            entry.unlink()


def test_invalid_lto_options_are_diagnosed(project):
    arguments = "-dylib", *compile_modules(project, "-flto=thin")
    assert "cache policy 'x' is not valid" in project.get_link_error(*arguments, "--thinlto-cache-policy=x")
    assert "not a recognized processor" in project.get_link_error(*arguments, "-mcpu", "x", "-fatal_warnings")
    assert project.link(*arguments, "-mcpu", "x", "-w").stderr == ""
    assert "did you mean -cache_path_lto?" in project.get_link_error(*arguments, "--thinlto-cache-dir=x")
    assert "did you mean" not in project.get_link_error(*arguments, "-Bstatic")
