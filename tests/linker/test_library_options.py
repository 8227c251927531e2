"""Tests of the options that find, trace and check libraries."""

import pytest

from testkit.project import Project
from tests.linker.dylib_inputs import compile_client, link_like_ld64, read_bindings, write_public_stub, write_stub
from tests.linker.llvm_tools import run_llvm_tool


def test_image_suffix_selects_the_variants_that_ld64_selects(project):
    for name in ("a", "a_debug", "b", "c", "c_profile", "d", "d_debug", "child", "child_debug"):
        write_stub(project, name, [f"_{name}"])
    write_stub(project, "child_debug", ["_child_debug"], "/opt/libchild.dylib")
    write_stub(project, "parent", ["_parent"], reexports=["/opt/libchild.dylib"])
    for name in ("Kit", "Kit_debug"):
        write_stub(project, f"Kit.framework/{name}.tbd", ["_kit"], f"/opt/{name}")
    member = project.compile("member.c", "int member_debug;")
    project.create_archive("libmember_debug.a", member)
    client = compile_client(
        project, "_a_debug", "_b", "_c_profile", "_d_debug", "_kit", "_child_debug", "_member_debug"
    )
    suffixes = ["-image_suffix", "_debug", "-image_suffix", "_profile"]
    libraries = ["-la", "-lb", "-lc", "libd.dylib", "-F.", "-framework", "Kit", "-lparent", "-lmember"]
    bindings = link_like_ld64(project, client, *suffixes, *libraries)
    assert list(bindings.dylibs) == ["liba_debug", "libb", "libc_profile", "libd_debug", "Kit_debug", "libparent"]


def test_sparse_framework_is_found_only_with_the_option(project):
    write_stub(project, "Kit.framework/Versions/Current/Kit_debug.tbd", ["_kit"], "/opt/Kit_debug")
    arguments = [compile_client(project, "_kit"), "-F.", "-framework", "Kit,_debug"]
    assert "not found" in project.get_link_error("-dylib", *arguments)
    assert link_like_ld64(project, "-search_in_sparse_frameworks", *arguments).imports == {"_kit": "Kit_debug"}


def test_reexported_dylib_is_not_hidden_by_an_archive_in_an_earlier_directory(project):
    project.create_archive("libvalue.a", project.compile("value.c", "int value = 1;"))
    write_stub(project, "later/libvalue.tbd", ["_value"], "/opt/libvalue.dylib")
    client = compile_client(project, "_value")
    assert link_like_ld64(project, client, "-Llater", "-reexport-lvalue").imports == {"_value": "libvalue"}


def test_asserted_weak_dylib_accepts_only_weak_imports(project):
    for file_name in ("libkit.tbd", "Kit.framework/Kit.tbd"):
        write_stub(project, file_name, ["_first", "_second"], "/opt/libkit.dylib")
    weak_client = compile_client(project, name="weak", weak=["_first"])
    arguments = ["-dylib", "-L.", "-F.", weak_client, compile_client(project, "_second", name="strong")]
    for option in ("-assert-weak-lkit", "-assert_weak_library libkit.tbd", "-assert_weak_framework Kit"):
        error = project.get_link_error(*arguments, *option.split())
        assert "strong.o: " in error and "second is not a weak import" in error and "first" not in error
    bindings = read_bindings(project.link(*arguments, "-assert-weak-lkit", "-dead_strip", "-exported_symbol", "_weak"))
    assert (bindings.dylibs, bindings.imports) == ({"libkit": "weak"}, {"_first": "weak libkit"})


def test_force_and_hidden_options_apply_to_one_library(project):
    for name in ("forced", "regular", "hidden"):
        project.create_archive(f"lib{name}.a", project.compile(f"{name}.c", f"int {name} = 1;"))
    (project.directory / "Kit.framework").mkdir()
    (project.directory / "libhidden.a").rename(project.directory / "Kit.framework/Kit")
    libraries = ["-L.", "-force-lforced", "-lregular", "-F.", "-hidden_framework", "Kit"]
    image = project.link("-dylib", compile_client(project, "_hidden"), *libraries)
    symbols = [line.split()[1:] for line in run_llvm_tool("llvm-nm", image).stdout.splitlines()]
    assert symbols == [["D", "_client"], ["D", "_forced"], ["d", "_hidden"]]


def test_implicit_libraries_are_traced_with_the_files_that_name_them(project):
    write_public_stub(project, "child", ["_child"])
    write_stub(project, "parent", ["_parent"], reexports=["/usr/lib/libchild.dylib"])
    clients = [compile_client(project, "_child", name=name, auto_link=["parent"]).name for name in ("first", "second")]
    arguments = ["-dylib", "-L.", *clients]
    auto_link_lines = [f"library parent is auto-linked by {client}" for client in clients]
    reexport_line = "library /usr/lib/libchild.dylib is re-exported by /opt/libparent.dylib in ./libparent.tbd"
    assert {*auto_link_lines, reexport_line} < {
        *project.link(*arguments, "-trace_implicit_libraries").stdout.split("\n")
    }
    assert project.link(*arguments, "-trace_implicit_library", "child").stdout.splitlines() == [reexport_line]
    assert project.link(*arguments, "-trace_implicit_library", "paren").stdout.splitlines() == auto_link_lines


def test_duplicate_libraries_are_reported_on_request(project):
    for name in ("a", "b"):
        write_stub(project, name, [f"_{name}"])
    arguments = ["-dylib", compile_client(project, "_a"), "-L.", "-la", "-lb", "-weak-lb", "-la"]
    assert project.link(*arguments, "-warn_duplicate_libraries").stderr.endswith("duplicate libraries: -la\n")
    assert project.link(*arguments, "-warn_duplicate_libraries", "-no_warn_duplicate_libraries").stderr == ""


def test_newer_dylib_causes_a_warning_unless_it_is_a_system_library(project):
    newer_project = Project(project.directory, version="15.0")
    library_object, client = newer_project.compile("value.c", "int value = 1;"), compile_client(project, "_value")
    for install_name, expects_warning in ("/opt/libvalue.dylib", True), ("/usr/lib/libvalue.dylib", False):
        library = newer_project.link("-dylib", library_object, "-install_name", install_name, output_path="value.dylib")
        for linker in ("ld64", "probelink"):
            assert ("newer" in project.link("-dylib", client, library, linker=linker).stderr) == expects_warning


def test_added_linker_option_is_recorded_by_a_relocatable_link_and_followed_by_a_final_link(project):
    write_stub(project, "Kit.framework/Kit.tbd", ["_kit"], "/opt/Kit")
    write_stub(project, "unused", ["_unused"])
    client = compile_client(project, "_kit")
    options = ["-add_linker_option", "-framework Kit", "-add_linker_option", "-lunused"]
    merged = project.link("-r", client, *options, output_path="merged.o")
    bindings = link_like_ld64(project, merged, "-F.")
    assert bindings.dylibs == {"Kit": "load"}
    assert read_bindings(project.link("-dylib", "-L.", "-F.", client, *options)) == bindings
    assert "-dead_strip is not allowed" in project.get_link_error("-dylib", client, "-add_linker_option", "-dead_strip")


def test_deployment_target_mismatches_selects_the_treatment_of_newer_objects(project):
    newer_project = Project(project.directory, version="15.0")
    objects = [newer_project.compile(f"{name}.c", f"int {name};") for name in ("first", "second")]
    arguments = ["-dylib", *objects, "-deployment_target_mismatches"]
    assert "first.o: minimum OS version 15.0 is newer" in project.link(*arguments, "warning").stderr
    assert project.link(*arguments, "suppress", "-fatal_warnings").stderr == ""
    assert project.get_link_error(*arguments, "error").count("minimum OS version 15.0 is newer") == 2


@pytest.mark.parametrize(
    ("arch", "directive", "platform", "is_accepted"),
    [
        ("arm64", ".build_version ios, 16, 0", "ios-simulator", False),
        ("arm64", ".ios_version_min 11, 0", "ios-simulator", False),
        ("arm64", ".build_version iossimulator, 16, 0", "ios", False),
        ("x86_64", ".ios_version_min 11, 0", "ios-simulator", True),
        ("x86_64", ".build_version ios, 16, 0", "ios-simulator", True),
    ],
)
def test_device_and_simulator_objects_are_distinguished_as_by_ld64(tmp_path, arch, directive, platform, is_accepted):
    project = Project(tmp_path, arch, platform)
    client = project.compile("client.s", f"{directive}\n.data\n.globl _value\n_value: .long 1")
    for linker in ("ld64", "probelink"):
        result = project.link("-dylib", client, linker=linker, check=False)
        assert (result.returncode, result.stderr == "") == (int(not is_accepted), is_accepted), result.stderr
