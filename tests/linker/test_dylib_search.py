"""Tests which files are read as dylibs, and which dylib provides a symbol."""

import os
import struct

import pytest

import probelink
from testkit.structure.image import Image
from tests.linker.dylib_inputs import compile_client, link_like_ld64, read_bindings, write_public_stub, write_stub
from tests.linker.llvm_tools import read_exports, run_llvm_tool
from tests.linker.support import CheckedProject

LC_SUB_LIBRARY, LC_REEXPORT_DYLIB = 0x15, 0x8000001F
CPU_SUBTYPE_OFFSET, CPU_SUBTYPE_ARM64E = 8, 2


def test_implicit_dylibs_are_searched_last_and_by_install_name(project):
    write_public_stub(project, "z", ["_in_both", "_in_z", "_in_archive", "_in_later"])
    write_public_stub(project, "a", ["_in_both"])
    write_public_stub(project, "unused", ["_unused"])
    write_stub(project, "top", ["_top"], reexports=[f"/usr/lib/lib{name}.dylib" for name in ("z", "unused", "a")])
    write_stub(project, "later", ["_in_later"])
    write_stub(project, "auto", ["_in_auto"], "/usr/lib/private/libauto.dylib")
    archive = project.create_archive("libstatic.a", compile_client(project, "_top", name="in_archive"))
    client = compile_client(project, "_in_both", "_in_z", "_in_archive", "_in_later", "_in_auto", auto_link=["auto"])
    bindings = link_like_ld64(project, client, "-ltop", archive, "-llater")
    assert list(bindings.dylibs) == ["libtop", "liblater", "liba", "libz", "libauto"]
    expected = {"_in_both": "liba", "_in_z": "libz", "_in_later": "liblater", "_in_auto": "libauto", "_top": "libtop"}
    assert bindings.imports == expected


def test_reexports_that_clients_cannot_load_are_bound_through_the_umbrella(project):
    write_public_stub(project, "restricted", ["_restricted"], clients=["top"])
    write_public_stub(project, "renamed", ["_renamed", "$ld$install_name$os13.0$/usr/lib/libformer.dylib"])
    write_public_stub(project, "deep", ["_deep"])
    write_stub(project, "private", ["_private"], reexports=["/usr/lib/libdeep.dylib"])
    reexports = ["/usr/lib/librestricted.dylib", "/usr/lib/librenamed.dylib", "/opt/libprivate.dylib"]
    write_stub(project, "top", ["_top"], reexports=reexports)
    symbols = ["_restricted", "_renamed", "_deep", "_private"]
    client = compile_client(project, *symbols, auto_link=["restricted"])
    bindings = link_like_ld64(project, client, "-ltop")
    assert (bindings.dylibs, bindings.imports) == ({"libtop": "load"}, dict.fromkeys(symbols, "libtop"))
    # Another direct library makes libdeep implicit, even if it is later on the command line.
    write_stub(project, "other", ["_other"], reexports=["/usr/lib/libdeep.dylib"])
    assert link_like_ld64(project, client, "-ltop", "-lother").imports["_deep"] == "libdeep"


def test_auto_linked_library_yields_to_its_umbrella_or_is_ignored(project):
    write_stub(project, "child", ["_child"], umbrella="Top")
    write_stub(project, "top", ["_top"], reexports=["/opt/libchild.dylib"])
    foreign_stub = write_stub(project, "foreign", ["_child"])
    foreign_stub.write_text(foreign_stub.read_text().replace("macos", "ios"))
    client = compile_client(project, "_child", auto_link=["child", "foreign", "top"])
    assert read_bindings(project.link("-dylib", "-L.", client)).imports == {"_child": "libtop"}
    client = compile_client(project, "_child", auto_link=["child"])
    assert read_bindings(project.link("-dylib", "-L.", client)).imports == {"_child": "libchild"}
    error = project.get_link_error("-dylib", "-L.", compile_client(project, "_child", auto_link=["foreign"]))
    assert "auto-linked library foreign is ignored" in error and "undefined symbol: _child" in error


def test_reexport_is_found_on_the_command_line_or_is_the_output(project):
    write_stub(project, "top", ["_top"], reexports=["@rpath/libchild.dylib", "/opt/libself.dylib"])
    child_stub = write_stub(project, "elsewhere/child.tbd", ["_child"], "@rpath/libchild.dylib")
    arguments = [compile_client(project, "_child"), "-ltop", child_stub, "-install_name", "/opt/libself.dylib"]
    assert link_like_ld64(project, *arguments).imports == {"_child": "libtop"}


def test_reexports_in_frameworks_are_found_by_their_full_path(project):
    versioned_name, embedded_name = "/opt/Kit.framework/Versions/A/Kit", "/opt/Kit.framework/Libraries/libGL.dylib"
    write_stub(project, "Kit.framework/Versions/A/Kit.tbd", ["_kit"], versioned_name)
    write_stub(project, "Kit.framework/Kit.tbd", ["_newer_kit"], "/opt/Kit.framework/Versions/B/Kit")
    write_stub(project, "sdk/opt/Kit.framework/Libraries/libGL.tbd", ["_gl"], embedded_name)
    write_stub(project, "GL", ["_unrelated"])
    write_stub(
        project, "sdk/opt/Top.framework/Top.tbd", ["_top"], "/opt/Top", reexports=[versioned_name, embedded_name]
    )
    arguments = [compile_client(project, "_kit", "_gl"), "-F.", "-syslibroot", "sdk", "/opt/Top.framework/Top"]
    assert link_like_ld64(project, *arguments).imports == {"_kit": "Top", "_gl": "Top"}


def test_unusable_dylib_file_option_falls_back_to_the_search(project):
    write_stub(project, "child", ["_child"])
    write_stub(project, "top", ["_top"], reexports=["/opt/libchild.dylib"])
    arguments = [compile_client(project, "_child"), "-ltop", "-dylib_file", "/opt/libchild.dylib:absent.dylib"]
    assert link_like_ld64(project, *arguments).imports == {"_child": "libtop"}
    assert "warning: ignoring -dylib_file for /opt/libchild.dylib" in project.link("-dylib", "-L.", *arguments).stderr


def test_reexported_library_is_checked_for_extension_safety(project):
    write_public_stub(project, "unsafe", ["_unsafe"], lines=["flags: [ not_app_extension_safe ]"])
    write_stub(project, "top", ["_top"], reexports=["/usr/lib/libunsafe.dylib"])
    arguments = ["-dylib", compile_client(project, "_unsafe"), "-L.", "-ltop"]
    assert project.link(*arguments).stderr == ""
    assert "/usr/lib/libunsafe.dylib is not safe" in project.link(*arguments, "-application_extension").stderr


def test_dylibs_for_macos_10_4_export_their_symbol_tables_and_sub_libraries(tmp_path):
    old_project, project = (CheckedProject(tmp_path, "x86_64", version=version) for version in ("10.4", "13.0"))

    def link_old_dylib(name, source, *arguments):
        dylib_options = ["-dylib", old_project.compile("old.c", source), "-install_name", f"/opt/{name}"]
        return old_project.link(*dylib_options, *arguments, linker="ld64", output_path=name)

    named = link_old_dylib("libnamed.dylib", "int named = 1;")
    member = link_old_dylib("libmember.dylib", "int member = 1;", "-umbrella", "Old")
    source = (
        'int plain = 1; __attribute__((weak)) int shared = 1; __attribute__((visibility("hidden"))) int secret = 1;'
    )
    old = link_old_dylib("Old", source, named, member, "-sub_library", "libnamed")
    command_types = {command_type for command_type, _ in Image(old).commands}
    assert not read_exports(old) and command_types & {LC_SUB_LIBRARY, LC_REEXPORT_DYLIB} == {LC_SUB_LIBRARY}
    imports = link_like_ld64(project, compile_client(project, "_plain", "_shared", "_named", "_member"), old).imports
    assert imports == {"_plain": "Old", "_named": "Old", "_member": "Old", "_shared": "weak lookup"}
    assert "undefined symbol: _secret" in project.get_link_error(
        "-dylib", "-L.", compile_client(project, "_secret"), old
    )


def test_arm64_link_uses_the_arm64e_slice_of_a_dylib(project):
    arguments = ["-dylib", compile_client(project, "_printf", name="value"), "-install_name", "/opt/libfat.dylib"]
    thin_path = project.link(*arguments, output_path="thin.dylib").output_path
    contents = bytearray(thin_path.read_bytes())
    struct.pack_into("<I", contents, CPU_SUBTYPE_OFFSET, CPU_SUBTYPE_ARM64E)
    thin_path.write_bytes(contents)
    run_llvm_tool("llvm-lipo", "-create", thin_path, "-output", project.directory / "libfat.dylib")
    assert link_like_ld64(project, compile_client(project, "_value"), "-lfat").imports == {"_value": "libfat"}


@pytest.mark.parametrize(("architectures", "is_accepted"), [("x86_64, arm64", True), ("armv7, arm64", False)])
def test_version_3_stub_with_an_intel_slice_serves_the_arm64_simulator(tmp_path, architectures, is_accepted):
    project = CheckedProject(tmp_path)
    lines = ["--- !tapi-tbd-v3", f"archs: [ {architectures} ]", "platform: ios", "install-name: /opt/libold.dylib"]
    lines += ["exports:", f"  - archs: [ {architectures} ]", "    symbols: [ _value ]", "..."]
    client = project.compile("client.c", "extern int value; int *p = &value;", "--target=arm64-apple-ios16-simulator")
    arguments = ["-arch", "arm64", "-platform_version", "ios-simulator", "16", "16", "-dylib", client]
    arguments += [project.write_file("old.tbd", "\n".join(lines)), "-o", tmp_path / "out"]
    if is_accepted:
        probelink.link(*arguments)
        assert read_bindings(tmp_path / "out").imports == {"_value": "libold"}
    else:
        with pytest.raises(probelink.ProbelinkError, match="platform ios is incompatible"):
            probelink.link(*arguments)


def test_zippered_object_links_for_mac_catalyst(project):
    source = "int value = 1;"
    zippered_object = project.compile("both.c", source, "-darwin-target-variant", "arm64-apple-ios17-macabi")
    arguments = ["-arch", "arm64", "-platform_version", "mac-catalyst", "16", "16", "-dylib"]
    arguments += ["-o", project.directory / "out"]
    warnings = []
    probelink.link(*arguments, zippered_object, on_warning=warnings.append)
    assert read_exports(project.directory / "out") == {"_value"}
    assert warnings == [f"{zippered_object}: minimum OS version 17.0 is newer than the target minimum 16.0"]
    with pytest.raises(probelink.ProbelinkError, match="platform macos is incompatible"):
        probelink.link(*arguments, project.compile("macos.c", source))


def test_bundle_loader_may_be_a_bundle_or_a_dylib(project):
    host_object, client = compile_client(project, "_printf", name="host"), compile_client(project, "_host")
    for filetype, expected in (("-bundle", "the main executable"), ("-dylib", "host")):
        host = project.link(filetype, host_object, output_path="host")
        assert link_like_ld64(project, client, "-bundle_loader", host, filetype="-bundle").imports == {
            "_host": expected
        }


def test_flat_dylib_fetches_archive_members_for_a_flat_executable(project):
    dylib_options = ["-dylib", "-flat_namespace", "-undefined", "suppress", compile_client(project, "_callback")]
    flat_dylib = project.link(*dylib_options, output_path="libflat.dylib")
    archive = project.create_archive("libcallback.a", project.compile("callback.c", "int callback = 1;"))
    arguments = ["-flat_namespace", project.compile("main.c", "int main(void) { return 0; }"), flat_dylib, archive]
    for linker in ("ld64", "probelink"):
        assert "_callback" in read_exports(project.link(*arguments, linker=linker)), linker


def test_file_system_queries_are_linear_in_libraries_and_directories(project, monkeypatch):
    count = 60
    for index in range(count):
        write_stub(project, f"d{index}/lib{index}.tbd", [f"_s{index}"], f"/opt/lib{index}.dylib")
    write_stub(project, "d50/lib7.tbd", ["_s7"], "/opt/libshadowed.dylib")
    queried_paths, is_file = [], os.path.isfile
    monkeypatch.setattr(os.path, "isfile", lambda path: queried_paths.append(path) or is_file(path))
    arguments = ["-dylib", compile_client(project, *[f"_s{index}" for index in range(count)])]
    arguments += [f"-L{project.directory}/d{index}" for index in range(count)]
    probelink.link(*project.build_arguments(*arguments, *[f"-l{index}" for index in range(count)] * 5))
    assert read_bindings(project.directory / "a.out").imports == {f"_s{index}": f"lib{index}" for index in range(count)}
    assert count <= len(queried_paths) < 2 * count
