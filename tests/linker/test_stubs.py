"""Tests text-based stubs, re-exports, and the `$ld$` symbols that depend on the deployment target."""

import pytest
import yaml

from probelink.formats.macho.constants import PLATFORM_MACOS
from probelink.formats.tbd.reader import read_stub
from testkit import structure
from testkit.project import create_sdk
from tests.linker.llvm_tools import read_dylib_names, read_exports, read_imports, run_llvm_tool, run_objdump
from tests.linker.support import (
    PRINTF_DECLARATION,
    CheckedProject,
    parametrize_architectures,
    parametrize_fixup_formats,
)

FULL_STUB = """\
    --- !tapi-tbd
    tbd-version:     4
    targets:         [ x86_64-macos, arm64-macos ]
    install-name:    '/usr/lib/lib rich.dylib'
    current-version: 2.3.4
    compatibility-version: 1.2
    reexported-libraries:
      - targets:     [ x86_64-macos, arm64-macos ]
        libraries:   [ /usr/lib/inner/libinner.dylib ]
    exports:
      # a comment
      - targets:     [ x86_64-macos ]
        symbols:     [ _intel ]
      - targets:     [ x86_64-macos, arm64-macos ]
        symbols:     [ _plain, '_with$dollar', "_double",
                       '_a[b], c', '_it''s' ]
        objc-classes: [ Thing ]
        objc-eh-types: [ Thing ]
        objc-ivars:  [ Thing.field ]
        weak-symbols:
          - _weak
        thread-local-symbols: [ _local ]
    --- !tapi-tbd
    tbd-version:     4
    targets:         [ x86_64-macos, arm64-macos ]
    install-name:    /usr/lib/inner/libinner.dylib
    exports:
      - targets:     [ x86_64-macos, arm64-macos ]
        symbols:     [ _inner ]
    ..."""


def write_stub(project, name, symbols, install_name=None, reexports=()):
    targets = "targets: [ arm64-macos ]"
    lines = ["--- !tapi-tbd", "tbd-version: 4", targets, f"install-name: {install_name or f'/opt/lib{name}.dylib'}"]
    if reexports:
        lines += ["reexported-libraries:", f"  - {targets}", f"    libraries: {list(reexports)}"]
    lines += ["exports:", f"  - {targets}", f"    symbols: {symbols}", "..."]
    return project.write_file(f"lib{name}.tbd", "\n".join(lines))


def compile_client(project, *symbols):
    """Return an object file that references each of `symbols`."""
    return project.compile("client.s", ".data\n.p2align 3\n" + "".join(f'.quad "{name}"\n' for name in symbols))


def convert_stub(path, version):
    output_path = path.with_suffix(f".v{version}.tbd")
    run_llvm_tool("llvm-readtapi", path, f"--filetype=tbd-v{version}", "-o", output_path)
    # In version 3, llvm-readtapi writes class names with the leading underscore of version 2.
    output_path.write_text(output_path.read_text().replace("[ _Thing", "[ Thing"))
    return output_path


@pytest.mark.parametrize("version", [3, 4, 5])
@parametrize_architectures()
def test_stub_versions_3_to_5_match_lld(project, version):
    symbols = ["_plain", "_with$dollar", "_double", "_a[b], c", "_it's", "_weak", "_inner", "_OBJC_CLASS_$_Thing"]
    symbols += ["_OBJC_METACLASS_$_Thing", "_OBJC_EHTYPE_$_Thing", "_OBJC_IVAR_$_Thing.field"]
    stub_path = project.write_file("rich.tbd", FULL_STUB)
    objects = [
        compile_client(project, *symbols),
        project.compile("local.c", "extern _Thread_local int local; int get(void) { return local; }"),
    ]
    library = project.link_dylib("c", *objects, convert_stub(stub_path, version))
    assert "(compatibility version 1.2.0, current version 2.3.4)" in run_objdump(library, "--dylibs-used")
    stub_path.write_bytes(b"\xef\xbb\xbf" + stub_path.read_bytes().replace(b"\n", b" \r\n"))
    project.link("-dylib", "-install_name", "@loader_path/libc.dylib", *objects, stub_path, output_path="libc.dylib")
    assert structure.diff(library, f"{library.output_path}.lld", inputs=objects) == []
    result = project.link("-dylib", compile_client(project, "_intel"), stub_path, check=False)
    assert result.returncode == (1 if project.arch == "arm64" else 0)


@pytest.mark.parametrize("tag", ["", " !tapi-tbd-v2"], ids=["1", "2"])
def test_stub_versions_1_and_2_resolve_symbols(project, tag):
    lines = [f"---{tag}", "archs: [ arm64 ]", "platform: macosx", "install-name: /opt/libold.dylib", "exports:"]
    lines += ["  - archs: [ arm64 ]", "    symbols: [ _plain ]", "    objc-classes: [ _Thing ]", "..."]
    client_object = compile_client(project, "_plain", "_OBJC_CLASS_$_Thing")
    assert (
        read_imports(project.link_dylib("c", client_object, project.write_file("old.tbd", "\n".join(lines))))["_plain"]
        == "libold"
    )


@pytest.mark.parametrize(("arch", "target"), [("x86_64", "x86_64-macos"), ("arm64", "arm64-macos")])
def test_libsystem_exports_match_pyyaml_in_yaml_and_json(tmp_path, arch, target):
    path = tmp_path / "libSystem.tbd"
    path.write_bytes((create_sdk() / "usr/lib/libSystem.tbd").read_bytes())
    expected = {}
    for library in yaml.load_all(path.read_text(), yaml.CBaseLoader):
        selected_target = target if target in library["targets"] else target.replace("arm64", "arm64e")
        groups = [
            group
            for group in library.get("exports", []) + library.get("reexports", [])
            if selected_target in group["targets"]
        ]
        keys = ("symbols", "weak-symbols", "thread-local-symbols")
        expected[library["install-name"]] = [{name for group in groups for name in group.get(key, [])} for key in keys]
    assert sum(len(symbol_sets[0]) for symbol_sets in expected.values()) > 5000
    for stub_path in (path, convert_stub(path, 5)):
        actual = {}
        for interface in read_stub(memoryview(stub_path.read_bytes()), arch, PLATFORM_MACOS):
            export_lists = interface.exports, interface.weak_exports, interface.thread_local_exports
            actual[interface.install_name] = [
                {name for name in packed_names.decode().split("\0")[:-1] if "OBJC_" not in name}
                for packed_names in export_lists
            ]
        assert actual == expected


@parametrize_fixup_formats()
def test_reexported_symbols_bind_to_umbrella_library(project):
    inner_dylib = project.link_dylib("inner", project.compile("inner.c", "int deep(void) { return 7; }"))
    middle_dylib = project.link_dylib(
        "middle", project.compile("empty.c", ""), "-reexport_library", inner_dylib, ignore=["dylibs", "imports"]
    )
    outer_dylib = project.link(
        "-dylib", "empty.o", middle_dylib, "-sub_library", "libmiddle", output_path=project.directory / "libouter.dylib"
    )
    program = project.link_and_compare(
        project.compile("main.c", PRINTF_DECLARATION + 'int deep(void); int main(void) { printf("%d", deep()); }'),
        outer_dylib,
    )
    assert read_imports(program)["_deep"] == "libouter"
    assert project.run(program).stdout == "7"


@parametrize_architectures()
def test_single_symbols_can_be_reexported(project):
    inner_dylib = project.link_dylib("inner", project.compile("inner.c", "int chosen = 7, other = 8;"))
    symbol_list = project.write_file("list.txt", "_chosen")
    arguments = ["-dylib", project.compile("empty.c", ""), inner_dylib, "-reexported_symbols_list", symbol_list]
    outer_dylib = project.link(*arguments, output_path=project.directory / "libouter.dylib")
    assert read_exports(outer_dylib) == {"_chosen"}
    main_object = project.compile(
        "main.c", PRINTF_DECLARATION + 'extern int chosen; int main(void) { printf("%d", chosen); }'
    )
    assert project.link_and_run(main_object, outer_dylib) == "7"


def test_public_reexports_are_bound_directly(project):
    write_stub(project, "public", ["_x"], "/usr/lib/libpublic.dylib")
    umbrella_stub = write_stub(project, "top", ["_top"], reexports=["/usr/lib/libpublic.dylib"])
    arguments = [compile_client(project, "_x"), "-L.", umbrella_stub]
    assert (
        read_imports(project.link_dylib("c", *arguments, reference_linker="ld64", ignore=["header"]))["_x"]
        == "libpublic"
    )
    assert read_imports(project.link_dylib("c", *arguments, "-no_implicit_dylibs"))["_x"] == "libtop"


def test_reexports_may_form_a_cycle(project):
    write_stub(project, "b", ["_b"], reexports=["/opt/liba.dylib"])
    stub_a = write_stub(project, "a", ["_a"], reexports=["/opt/libb.dylib"])
    assert read_imports(project.link("-dylib", compile_client(project, "_b"), "-L.", stub_a))["_b"] == "liba"


def test_stubs_with_same_install_name_share_one_load_command(project):
    stubs = [write_stub(project, name, [f"_{name}"], "/opt/libsame.dylib") for name in "ab"]
    assert (
        read_dylib_names(project.link_dylib("c", compile_client(project, "_a", "_b"), *stubs)).count("libsame.dylib")
        == 1
    )


@pytest.mark.parametrize(("version", "uses_old_libraries"), [("11.0", True), ("13.0", False)])
def test_ld_symbols_select_library_by_deployment_target(tmp_path, version, uses_old_libraries):
    project = CheckedProject(tmp_path, version=version)
    write_stub(project, "child", ["_in_child"])
    hiding_symbols = ["_hidden", "$ld$hide$os11.0$_hidden", "$ld$hide$os11.0$_in_child"]
    stubs = [
        write_stub(project, "hides", hiding_symbols, reexports=["/opt/libchild.dylib"]),
        write_stub(project, "moved", ["_moved", "$ld$previous$/opt/libhome.dylib$1.2$1$10.15$12.0$_moved$"]),
        write_stub(project, "renamed", ["_renamed", "$ld$install_name$os11.0$/opt/libformer.dylib"]),
        write_stub(project, "whole", ["_whole", "$ld$previous$/opt/libpast.dylib$$1$10.15$12.0$$"]),
        write_stub(project, "fallback", ["_hidden", "_in_child"]),
    ]
    old_libraries = {
        "_hidden": "fallback",
        "_in_child": "fallback",
        "_moved": "home",
        "_renamed": "former",
        "_whole": "past",
    }
    new_libraries = {
        "_hidden": "hides",
        "_in_child": "hides",
        "_moved": "moved",
        "_renamed": "renamed",
        "_whole": "whole",
    }
    arguments = ["-dylib", compile_client(project, *old_libraries), "-L.", *stubs]
    for linker in ("lld", "probelink"):
        actual = read_imports(project.link(*arguments, linker=linker))
        assert {name: actual[name].removeprefix("lib") for name in old_libraries} == (
            old_libraries if uses_old_libraries else new_libraries
        ), linker


def test_dead_strip_dylibs_removes_only_unused_dylibs(project):
    for name in ("used", "unused", "needed"):
        write_stub(project, name, [f"_{name}"])
    arguments = [compile_client(project, "_used"), "-L.", "-lused", "-lunused", "-needed-lneeded"]
    assert "libunused.dylib" in read_dylib_names(project.link_dylib("c", *arguments))
    stripped_dylib = project.link("-dylib", *arguments, "-dead_strip_dylibs")
    assert read_dylib_names(stripped_dylib)[1:] == ["libused.dylib", "libneeded.dylib", "libSystem.B.dylib"]


@pytest.mark.parametrize("fixups", ["chained", "classic"])
def test_large_library_ordinals_are_encoded(tmp_path, fixups):
    project, names = CheckedProject(tmp_path, fixup_format=fixups), [f"_s{number}" for number in range(250)]
    stubs = [write_stub(project, name[1:], [name]) for name in names]
    assert read_imports(project.link_dylib("c", compile_client(project, *names), *stubs))["_s249"] == "libs249"
