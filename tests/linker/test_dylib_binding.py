"""Tests the load commands of dylibs, the `$ld$` directives, and the ordinals and flags of binds."""

import pytest

import probelink
from testkit.structure.image import Image
from tests.linker.dylib_inputs import compile_client, link_like_ld64, read_bindings, write_public_stub, write_stub
from tests.linker.llvm_tools import run_objdump
from tests.linker.load_commands import find_commands
from tests.linker.support import CheckedProject

CALLER_SOURCE = "int callee(void); int caller(void) { return callee(); }"


def format_previous(library, symbol, version="", start="10.0"):
    return f"$ld$previous$/opt/lib{library}.dylib${version}$1${start}$15.0${symbol}$"


def format_versions(current, compatibility):
    return [f"current-version: {current}", f"compatibility-version: {compatibility}"]


def test_library_whose_used_symbols_all_moved_is_not_loaded(project):
    directives = [format_previous("old", "_moved"), format_previous("older", "_versioned", "5")]
    write_stub(project, "new", ["_moved", "_versioned", "_fresh", *directives], lines=format_versions(9, 8))
    write_stub(project, "old", ["_kept"], lines=format_versions(3, 2))
    bindings = link_like_ld64(project, compile_client(project, "_moved", "_kept"), "-lnew", "-lold")
    assert (bindings.versions, bindings.imports) == ({"libold": (3, 2)}, {"_moved": "libold", "_kept": "libold"})
    bindings = link_like_ld64(project, compile_client(project, "_fresh", "_versioned", weak=["_moved"]), "-lnew")
    assert bindings.versions == {"libnew": (9, 8), "libold": (9, 8), "libolder": (5, 5)}
    assert bindings.dylibs == {"libnew": "load", "libold": "weak", "libolder": "load"}


def test_directives_apply_to_a_library_that_a_previous_directive_names(project):
    write_stub(project, "new", ["_moved", format_previous("old", "_moved")])
    directives = ["$ld$hide$os13.0$_hidden", "$ld$compatibility_version$os13.0$4", "$ld$add$os13.0$_added"]
    write_stub(project, "old", ["_hidden", *directives], lines=format_versions(7, 6))
    write_stub(project, "last", ["_hidden"])
    bindings = link_like_ld64(
        project, compile_client(project, "_moved", "_hidden", "_added"), "-lnew", "-lold", "-llast"
    )
    assert bindings.imports == {"_moved": "libold", "_added": "libold", "_hidden": "liblast"}
    assert bindings.versions["libold"] == (7, 4)


def test_previous_directive_overrides_the_install_name_directive(project):
    directives = [format_previous("previous", "", "2"), "$ld$install_name$os13.0$/opt/libnamed.dylib"]
    write_stub(project, "new", ["_value", *directives, "$ld$compatibility_version$os13.0$7"])
    assert link_like_ld64(project, compile_client(project, "_value"), "-lnew").versions == {"libprevious": (1, 2)}


def test_weak_export_yields_to_another_dylib_but_not_to_a_reexport(project):
    write_stub(project, "child", ["_shared"])
    write_stub(project, "other", ["_shared"])
    top_stub = write_stub(project, "top", ["_shared"], reexports=["/opt/libchild.dylib"])
    top_stub.write_text(top_stub.read_text().replace("symbols:", "weak-symbols:"))
    arguments = [compile_client(project, "_shared"), "-ltop"]
    assert link_like_ld64(project, *arguments).imports == {"_shared": "weak lookup"}
    assert link_like_ld64(project, *arguments, "-lother").imports == {"_shared": "libother"}


def test_weak_directive_hides_a_symbol_only_with_no_weak_imports(project):
    write_stub(project, "first", ["_recent", "$ld$weak$os13.0$_recent"])
    write_stub(project, "second", ["_recent"])
    arguments = [compile_client(project, "_recent"), "-lfirst", "-lsecond"]
    assert link_like_ld64(project, *arguments).imports == {"_recent": "libfirst"}
    assert link_like_ld64(project, *arguments, "-no_weak_imports").imports == {"_recent": "libsecond"}


def test_malformed_directives_are_ignored_with_warnings(project):
    directives = [format_previous("old", "_value", start="10.x"), "$ld$install_name$os9.y$/opt/libother.dylib"]
    directives += ["$ld$compatibility_version$os13.0$z", "$ld$install_name$os13.0$"]
    result = project.link(
        "-dylib", compile_client(project, "_value"), write_stub(project, "new", ["_value", *directives])
    )
    assert read_bindings(result).imports == {"_value": "libnew"}
    assert all(f"libnew.tbd: ignoring the directive {directive}: " in result.stderr for directive in directives)


def test_weak_umbrella_makes_its_implicit_dylibs_weak(project):
    write_public_stub(project, "grandchild", ["_grandchild"])
    write_public_stub(project, "child", ["_child"], reexports=["/usr/lib/libgrandchild.dylib"])
    write_public_stub(project, "named", ["_named"])
    write_stub(project, "top", ["_top"], reexports=["/usr/lib/libchild.dylib", "/usr/lib/libnamed.dylib"])
    bindings = link_like_ld64(
        project, compile_client(project, "_child", "_grandchild", "_named"), "-weak-ltop", "-lnamed"
    )
    assert bindings.dylibs == {"libtop": "weak", "libnamed": "load", "libchild": "weak", "libgrandchild": "weak"}
    assert bindings.imports == {"_child": "weak libchild", "_grandchild": "weak libgrandchild", "_named": "libnamed"}


def test_strong_reference_from_dead_code_leaves_an_import_weak(project):
    write_stub(project, "optional", ["_optional"])
    objects = [compile_client(project, weak=["_optional"]), compile_client(project, "_optional", name="dead")]
    arguments = [*objects, "-loptional", "-exported_symbol", "_client"]
    assert link_like_ld64(project, *arguments).imports == {"_optional": "liboptional"}
    bindings = link_like_ld64(project, *arguments, "-dead_strip", "-weak_reference_mismatches", "error")
    assert (bindings.dylibs, bindings.imports) == ({"liboptional": "weak"}, {"_optional": "weak liboptional"})


def test_import_without_a_relocation_leaves_a_dylib_weak(project):
    write_stub(project, "optional", ["_optional", "_listed"])
    objects = [compile_client(project, weak=["_optional"]), project.compile("listing.s", ".globl _listed")]
    assert link_like_ld64(project, *objects, "-loptional").dylibs == {"liboptional": "weak"}


def test_upward_linking_overrides_weakness_only_in_a_dylib(project):
    write_stub(project, "above", ["_above"])
    arguments = [compile_client(project, weak=["_above"]), "-upward-labove"]
    assert link_like_ld64(project, *arguments).dylibs == {"libabove": "upward"}
    assert link_like_ld64(project, *arguments, filetype="-bundle").dylibs == {"libabove": "weak"}


def test_umbrella_reexports_its_subframeworks_and_binds_them_to_itself(project):
    write_stub(project, "member", ["_member"], umbrella="Top")
    write_stub(project, "private", ["_private", "_listed"])
    write_public_stub(project, "public", ["_public"])
    arguments = [compile_client(project, "_member", "_private", "_public"), "-install_name", "/opt/Top"]
    arguments += ["-lmember", "-lprivate", "-reexport-lpublic"]
    bindings = link_like_ld64(project, *arguments)
    assert bindings.dylibs == {"libmember": "reexport", "libprivate": "load", "libpublic": "reexport"}
    assert bindings.imports["_member"] == "libmember"
    bindings = link_like_ld64(project, *arguments, "-sub_library", "libprivate.dylib")
    assert bindings.imports == {"_member": "this image", "_private": "this image", "_public": "libpublic"}
    symbol_list = project.write_file("list.txt", "_listed")
    result = project.link("-dylib", "-L.", *arguments, "-reexport-lprivate", "-reexported_symbols_list", symbol_list)
    assert "_listed (from libprivate)" in run_objdump(result, "--exports-trie")


def test_weak_thread_local_of_a_dylib_is_bound_by_weak_lookup(project):
    source = "__attribute__((weak)) _Thread_local int depth = 1;"
    dylib = project.link("-dylib", project.compile("depth.c", source), output_path="libdepth.dylib")
    client = project.compile("client.c", "extern _Thread_local int depth; int get(void) { return depth; }")
    assert link_like_ld64(project, client, dylib).imports == {"_depth": "weak lookup"}


@pytest.mark.parametrize("fixups", ["-fixup_chains", "-no_fixup_chains"])
def test_own_symbols_are_bound_to_self_unless_the_namespace_is_flat(project, fixups):
    arguments = [project.compile("caller.c", CALLER_SOURCE), compile_client(project, "_printf", name="callee"), fixups]
    assert link_like_ld64(project, *arguments, "-interposable").imports == {"_callee": "this image"}
    for listed_name, expected in (("_callee", {"_callee": "this image"}), ("_caller", {})):
        symbol_list = project.write_file("list.txt", listed_name)
        assert link_like_ld64(project, *arguments, "-interposable_list", symbol_list).imports == expected
    assert link_like_ld64(project, *arguments, "-flat_namespace").imports["_callee"] == "flat lookup"
    assert [symbol.desc for symbol in Image(project.directory / "a.out").symbols if symbol.name == "_printf"] == [0]


@pytest.mark.parametrize("instruction_set", ["-marm", "-mthumb"])
def test_arm_references_within_one_object_are_interposable(tmp_path, instruction_set):
    project = CheckedProject(tmp_path, "armv7")
    source = """
        int array[4] = {1}, *element = &array[2];
        static int count_calls(void) { return array[1]++; }
        int callee(void) { return count_calls(); }
        int caller(void) { return callee(); }
        int (*pointer)(void) = caller;"""
    arguments = [project.compile("all.c", source, instruction_set), "-interposable"]
    expected = dict.fromkeys(["_array", "_callee", "_caller"], "this image")
    assert link_like_ld64(project, *arguments).imports == expected
    binds = [line.split() for line in run_objdump(tmp_path / "a.out", "--bind").splitlines() if "this-image" in line]
    addends = {fields[-1]: fields[4] for fields in binds}
    assert (addends["_array"], addends["_caller"]) == ("8", "0")


def test_dynamic_lookup_binds_functions_lazily_by_default(project):
    arguments = ["-bundle", project.compile("caller.c", CALLER_SOURCE)]
    for linker in ("ld64", "probelink"):
        bundle = project.link(*arguments, "-undefined", "dynamic_lookup", linker=linker)
        assert run_objdump(bundle, "--lazy-bind").split()[-2:] == ["flat-namespace", "_callee"], linker
        assert find_commands(project.link(*arguments, "-U", "_callee", linker=linker), "LC_DYLD_CHAINED_FIXUPS"), linker
    bundle = project.link(*arguments, "-undefined", "dynamic_lookup", "-fixup_chains")
    assert find_commands(bundle, "LC_DYLD_CHAINED_FIXUPS")
    # Without libSystem, dyld_stub_binder is also left to dynamic lookup.
    probelink.link(*arguments, "-undefined", "dynamic_lookup", "-o", project.directory / "alone")
    assert read_bindings(project.directory / "alone").imports.keys() == {"_callee", "dyld_stub_binder"}


def test_entry_point_may_be_left_to_dynamic_lookup(tmp_path):
    project = CheckedProject(tmp_path, "x86_64")
    arguments = ["-dylib", project.compile("main.c", "int main(void) { return 7; }")]
    dylib = project.link(*arguments, output_path=tmp_path / "libmain.dylib")
    # The stub hides `main` from the linker, but dyld finds it in the real dylib.
    arguments = [project.compile("empty.c", ""), write_stub(project, "stub", ["_other"], str(dylib.output_path))]
    assert link_like_ld64(project, *arguments, "-U", "_main", filetype="-execute").imports == {"_main": "flat lookup"}
    assert project.run("a.out", check=False).returncode == 7


def test_image_for_a_recent_sdk_loads_at_least_one_dylib(project):
    def link_for_sdk(sdk_version, *arguments):
        target_options = ["-arch", "arm64", "-platform_version", "macos", "13", sdk_version]
        probelink.link(*target_options, "-dylib", value_object, *arguments, "-o", project.directory / "out")
        return read_bindings(project.directory / "out").dylibs

    value_object = project.compile("value.c", "int value = 1;")
    assert link_for_sdk("15.3") == link_for_sdk("26", "-install_name", "/usr/lib/system/libsystem_low.dylib") == {}
    assert link_for_sdk("26", write_stub(project, "unused", ["_unused"]), "-dead_strip_dylibs") == {"libunused": "load"}
    with pytest.raises(probelink.ProbelinkError, match="links no dylib, but dyld requires an LC_LOAD_DYLIB"):
        link_for_sdk("15.4")


def test_unmatched_sub_library_causes_a_warning_as_in_ld64(project):
    arguments = ["-dylib", compile_client(project, "_printf"), "-sub_library", "libabsent", "-sub_umbrella", "Absent"]
    for linker in ("ld64", "probelink"):
        warnings = project.link(*arguments, linker=linker).stderr.splitlines()
        assert sorted(" libabsent " in line for line in warnings if "bsent" in line) == [False, True], linker
