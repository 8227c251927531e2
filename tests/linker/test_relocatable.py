"""Tests -r by decoding its output with LLVM's tools, linking it with all three linkers, and running the result."""

import os
import random
import re

import pytest

from testkit import loader, structure, tools, workloads
from testkit.project import Project
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_llvm_tool, run_objdump

ARCHITECTURES = ["x86_64", "arm64"]
LINKERS = ["probelink", "lld", "ld64"]


def get_tool_output(tool, *arguments):
    return run_llvm_tool(tool, *arguments).stdout


def read_symbol_attributes(path):
    """Return the attributes that `llvm-nm -m` prints for each symbol, by name, omitting linker-private labels."""
    entries = [line[17:].rsplit(" ", 1) for line in get_tool_output("llvm-nm", "-m", path).splitlines()]
    return {name: attributes for attributes, name in entries if not name.startswith("l")}


def read_debug_map(path):
    """Return the sorted symbol names of each object in dsymutil's debug map, by the object's base name."""
    objects = get_tool_output("dsymutil", "--dump-debug-map", path).split("- filename:")[1:]
    return {os.path.basename(text.split()[0].strip("'")): sorted(re.findall(r"sym: (\w+)", text)) for text in objects}


def get_lua_objects(arch):
    return sorted((workloads.build_workload(f"lua-{arch}") / "obj").glob("*.o"))


@pytest.mark.parametrize("linker", LINKERS)
def test_merged_lua_passes_its_test_suite(tmp_path, linker):
    project = Project(tmp_path, "x86_64")
    merged_object = project.link("-r", *get_lua_objects("x86_64"), output_path="lua.o")
    loader.run_lua_tests(project.link(merged_object, "-dead_strip", linker=linker).output_path)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("linker", LINKERS)
def test_merged_lua_links_to_the_same_image_as_its_objects(tmp_path, arch, linker):
    project, objects = Project(tmp_path, arch), get_lua_objects(arch)
    options = "-dead_strip", "-S", *(structure.LD64_OPTIONS if linker == "ld64" else structure.LLD_OPTIONS)
    merged_object = project.link("-r", "-keep_private_externs", *objects, output_path="lua.o")
    direct_image = project.link(*objects, *options, linker=linker, output_path="direct")
    assert (
        structure.diff(project.link(merged_object, *options, linker=linker).output_path, direct_image.output_path) == []
    )


SHARED_SOURCE = """
    #include <cstdio>
    #include <stdexcept>
    struct Guard { const char *name; ~Guard() { std::printf("%s ", name); } };
    template <class T> __attribute__((noinline)) T checked(T value) {
        Guard guard{"guard"};
        if (value < 0) throw std::range_error("negative");
        return value;
    }
    inline int &calls() { static int count; return count; }
    extern thread_local int depth;
    int inner(int);
"""
INNER_SOURCE = """
    thread_local int depth = 1;
    static struct Initializer { Initializer() { calls() = 10; } } initializer;
    int inner(int value) { Guard guard{"inner"}; calls()++; return checked(value * 1.5) + checked(value); }
"""
MAIN_SOURCE = """
    int main() {
        depth += checked(1);
        try { inner(-1); }
        catch (const std::exception &error) { std::printf("%s %d %d\\n", error.what(), calls(), depth); }
    }
"""


@pytest.mark.parametrize(("arch", "flags"), [("x86_64", ["-O2", "-fomit-frame-pointer"]), ("arm64", [])])
def test_merged_program_catches_exceptions(tmp_path, arch, flags):
    project = Project(tmp_path, arch)
    objects = [
        project.compile("inner.cpp", SHARED_SOURCE + INNER_SOURCE, *flags),
        project.compile("main.cpp", SHARED_SOURCE + MAIN_SOURCE, *flags),
    ]
    probelink_output = project.link("-r", *objects, output_path="probelink.o")
    cases = [(probelink_output, linker) for linker in LINKERS]
    cases += [(project.link("-r", "-x", probelink_output, output_path="stripped.o"), linker) for linker in LINKERS]
    cases += [(project.link("-r", *objects, linker="ld64", output_path="ld64.o"), "probelink")]
    for merged_object, linker in cases:
        program = project.link(merged_object, project.get_libcxx(), "-dead_strip", linker=linker)
        assert project.run(program).stdout == "guard guard inner negative 11 2\n", (merged_object.output_path, linker)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_dwarf_unwind_info_is_preserved(tmp_path, arch):
    """Compact unwind cannot encode .cfi_escape, so the function needs an FDE."""
    project = Project(tmp_path, arch)
    dwarf_source = SHARED_SOURCE.replace('Guard guard{"guard"};', 'Guard guard{"guard"}; __asm__(".cfi_escape 0");')
    objects = [
        project.compile("inner.cpp", dwarf_source + INNER_SOURCE),
        project.compile("main.cpp", dwarf_source + MAIN_SOURCE),
    ]
    merged_object = project.link("-r", *objects, output_path="merged.o")
    for linker in LINKERS:
        program = project.link(merged_object, project.get_libcxx(), "-dead_strip", linker=linker)
        assert " FDE " in get_tool_output("llvm-objdump", "--dwarf=frames", program)
        assert project.run(program).stdout == "guard guard inner negative 11 2\n", linker


SYMBOL_KINDS_SOURCE = """
    int common[5], large_common __attribute__((aligned(64))), global = 1;
    __attribute__((visibility("hidden"))) int hidden = 2;
    __attribute__((weak)) int weak = 3;
    __attribute__((used)) static int retained = 4;
    __attribute__((cold)) void cold(void) {}
    extern int undefined, optional __attribute__((weak_import));
    int *uses[] = {&undefined, &optional};
    __asm__(".globl _absolute\\n_absolute = 5\\n"
            ".data\\n.globl _auto\\n.weak_def_can_be_hidden _auto\\n_auto: .long 0\\n"
            ".alt_entry _inner\\n_inner: .long 0\\n.globl _unreferenced");
"""


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_symbol_attributes_are_preserved(tmp_path, arch):
    project = Project(tmp_path, arch)
    object_path = project.compile("kinds.c", SYMBOL_KINDS_SOURCE, "-fcommon")
    assert read_symbol_attributes(project.link("-r", "-keep_private_externs", object_path)) == read_symbol_attributes(
        object_path
    )
    localized_attributes = "(__DATA,__data) non-external (was a private external)"
    assert read_symbol_attributes(project.link("-r", object_path)) == {
        **read_symbol_attributes(object_path),
        "_hidden": localized_attributes,
    }
    assert read_symbol_attributes(project.link("-r", "-d", object_path))["_common"] == "(__DATA,__common) external"
    assert not {"_retained", "_inner", "_hidden"} & set(read_symbol_attributes(project.link("-r", "-x", object_path)))
    project.write_file("exports", "_global\n_auto\n_*common")
    attributes = read_symbol_attributes(project.link("-r", "-exported_symbols_list", "exports", object_path))
    assert attributes["_weak"] == localized_attributes
    assert all(attributes[name] == read_symbol_attributes(object_path)[name] for name in ("_global", "_auto"))
    assert (
        read_symbol_attributes(project.link("-r", "-unexported_symbol", "_global", object_path))["_global"]
        == localized_attributes
    )


def test_symbols_are_resolved_from_archives_and_commons(tmp_path):
    project = Project(tmp_path, "arm64")
    main_object = project.compile(
        "first.c", "int required(void), common[2]; int main(void) { return required(); }", "-fcommon"
    )
    member_object = project.compile("member.c", "int common[9]; int required(void) { return 7; }", "-fcommon")
    library_archive = project.create_archive("lib.a", member_object, project.compile("unused.c", "int unused = 1;"))
    merged_object = project.link("-r", main_object, library_archive, "-lSystem", output_path="merged.o")
    assert "-r does not link against dylibs" in merged_object.stderr
    assert get_tool_output("llvm-nm", "-g", merged_object).split()[:3] == [f"{36:016x}", "C", "_common"]
    assert sorted(read_symbol_attributes(merged_object)) == ["_common", "_main", "_required"]
    assert "_unused" in read_symbol_attributes(project.link("-r", "-all_load", library_archive))
    assert "duplicate symbol" in project.link("-r", main_object, main_object, check=False).stderr
    assert "-r cannot be used with -dead_strip" in project.link("-r", main_object, "-dead_strip", check=False).stderr


@pytest.mark.quick
def test_hidden_symbols_become_local_without_keep_private_externs(tmp_path):
    project = Project(tmp_path, "x86_64")
    object_path = project.compile("lib.c", '__attribute__((visibility("hidden"))) int hidden_value(void) { return 9; }')
    main_object = project.compile("main.c", "int hidden_value(void); int main(void) { return hidden_value(); }")
    assert (
        "undefined symbol"
        in project.link(main_object, project.link("-r", object_path, output_path="r.o"), check=False).stderr
    )
    program = project.link(main_object, project.link("-r", "-keep_private_externs", object_path, output_path="r.o"))
    assert project.run(program, check=False).returncode == 9


def test_alias_of_an_undefined_symbol_is_preserved(tmp_path):
    project = Project(tmp_path, "x86_64")
    alias_object = project.compile("alias.s", ".globl _main\n_main = _real")
    alias_target_object = project.compile("real.c", "int real(void) { return 3; }")
    merged_object = project.link("-r", alias_object, output_path="merged.o")
    assert get_tool_output("llvm-nm", merged_object) == get_tool_output("llvm-nm", alias_object)
    for inputs in (
        [merged_object, alias_target_object],
        [project.link("-r", alias_object, alias_target_object, output_path="both.o")],
    ):
        assert project.run(project.link(*inputs), check=False).returncode == 3


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_anonymous_data_remains_a_separate_atom(tmp_path, arch):
    """Data without a symbol must not join the preceding weak definition's atom, which the final link may discard."""
    project = Project(tmp_path, arch)
    weak_object = project.compile("weak.c", "__attribute__((weak)) long overridden = 1;")
    assembly = ".data\n.p2align 3\nLa: .quad 40\n.globl _pointer\n_pointer: .quad La\n"
    anonymous_object = project.compile("data.s", assembly + ".subsections_via_symbols")
    main_object = project.compile(
        "main.c", "long overridden = 2; extern long *pointer; int main(void) { return *pointer + overridden; }"
    )
    merged_object = project.link("-r", weak_object, anonymous_object, output_path="merged.o")
    for linker in LINKERS:
        assert (
            project.run(project.link(main_object, merged_object, "-dead_strip", linker=linker), check=False).returncode
            == 42
        )


@pytest.mark.quick
def test_subsections_via_symbols_is_set_only_if_every_input_has_it(tmp_path):
    project = Project(tmp_path, "x86_64")
    main_object = project.compile("main.c", "int first(void); int main(void) { return first(); }")
    fallthrough_object = project.compile("whole.s", ".globl _first\n_first: mov $5, %eax\n_second: inc %eax\nret")
    split_output = project.link("-r", main_object)
    assert "SUBSECTIONS_VIA_SYMBOLS" in get_tool_output("llvm-objdump", "--macho", "--private-header", split_output)
    merged_object = project.link("-r", main_object, fallthrough_object, output_path="merged.o")
    assert project.run(project.link(merged_object, "-dead_strip"), check=False).returncode == 6


def test_linker_options_data_in_code_and_image_info_are_preserved(tmp_path):
    project = Project(tmp_path, "arm64")
    source = """
        .linker_option "-framework", "Absent"
        .linker_option "-l{0}"
        _{0}: ret
        .data_region jt32
        .long 0
        .end_data_region
        .section __DATA,__objc_imageinfo,regular,no_dead_strip
        .long 0, {1}
    """
    objects = [
        project.compile(f"{name}.s", source.format(name, flags)) for name, flags in (("one", 0x40), ("two", 0x740))
    ]
    merged_object = project.link("-r", *objects, output_path="merged.o")
    load_commands = get_tool_output("llvm-objdump", "--macho", "--private-headers", merged_object)
    assert re.findall(r"string #\d (\S+)", load_commands) == ["-framework", "Absent", "-lone", "-ltwo"]
    data_in_code = run_objdump(merged_object, "--data-in-code")
    assert re.findall(r"0x(\w+) +4 JUMP_TABLE32", data_in_code) == ["00000004", "0000000c"]
    assert "00000000 40070000" in get_tool_output("llvm-objdump", "-s", "--section=__objc_imageinfo", merged_object)
    without_auto_link = project.link("-r", "-ignore_auto_link", *objects)
    assert "LC_LINKER_OPTION" not in get_tool_output("llvm-objdump", "--macho", "--private-headers", without_auto_link)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "armv7"])
@pytest.mark.parametrize(
    ("merging_linker", "final_linker"), [("probelink", "probelink"), ("ld64", "probelink"), ("probelink", "ld64")]
)
def test_dsymutil_finds_the_original_objects(tmp_path, arch, merging_linker, final_linker):
    project = Project(tmp_path, arch)
    static_definitions = "static int state = 1; static int step(void) { return state++; }\n"
    hidden_definition = '__attribute__((visibility("hidden"))) int hidden_value = 1;\n'
    sources = {
        "one.c": static_definitions
        + hidden_definition
        + "int common, global = 2; int one(void) { return step() + global + common + hidden_value; }",
        "two.c": static_definitions + "int two(void) { return step(); } int dead(void) { return 0; }",
        "main.c": "int one(void), two(void); int main(void) { return one() + two(); }",
    }
    first_object, second_object, main_object = (
        project.compile(name, source, "-g", "-fcommon") for name, source in sources.items()
    )
    merged_object = project.link("-r", first_object, second_object, linker=merging_linker, output_path="merged.o")
    if merging_linker == "probelink":
        merged_object = project.link("-r", merged_object, output_path="again.o")
    program = project.link(main_object, merged_object, "-dead_strip", linker=final_linker)
    assert read_debug_map(program) == {
        "main.o": ["_main"],
        "one.o": ["_common", "_global", "_hidden_value", "_one", "_state", "_step"],
        "two.o": ["_state", "_step", "_two"],
    }
    get_tool_output("dsymutil", program)
    step_addresses = [
        line.split()[0] for line in get_tool_output("llvm-nm", "-n", program).splitlines() if line.endswith(" _step")
    ]
    lookups = [
        get_tool_output("llvm-dwarfdump", f"--lookup=0x{address}", f"{program.output_path}.dSYM")
        for address in step_addresses
    ]
    assert [re.findall(r"Line info: file '(\w+\.c)'", text) for text in lookups] == [["one.c"], ["two.c"]]
    assert " OSO " not in get_tool_output("llvm-nm", "-a", project.link("-r", "-S", first_object, second_object))


def test_output_is_independent_of_thread_count_and_kernel_compilation(tmp_path):
    project, objects = Project(tmp_path, "arm64"), get_lua_objects("arm64")[:4]
    expected = project.link("-r", *objects, "--threads=1", output_path="first.o").output_path.read_bytes()
    assert project.link("-r", *objects, "--threads=4").output_path.read_bytes() == expected
    uncompiled = tools.copy_uncompiled(tmp_path / "source")
    assert project.link("-r", *objects, source=uncompiled).output_path.read_bytes() == expected


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "armv7k"])
def test_corrupt_input_links_or_is_rejected(tmp_path, arch):
    project = Project(tmp_path, arch)
    source = SYMBOL_KINDS_SOURCE + "void g(void *); void f(void) { int x __attribute__((cleanup(g))); g(&hidden); }"
    object_path = project.compile("kinds.c", source, "-g", "-fcommon", "-fexceptions", "-femit-dwarf-unwind=always")
    original_bytes, arguments = (
        project.link("-r", object_path).output_path.read_bytes(),
        ["-r", object_path, "-o", tmp_path / "out.o"],
    )
    object_path.write_bytes(original_bytes)
    link_ignoring_warnings(*arguments)
    outcomes = FuzzOutcomes()
    for seed in range(get_fuzz_run_count(150)):
        rng, contents = random.Random(seed), bytearray(original_bytes)
        for _ in range(rng.randint(1, 4)):
            contents[rng.randrange(len(contents))] = rng.choice([0, 1, 0xFF, rng.randrange(256)])
        object_path.write_bytes(contents)
        for message in outcomes.try_link(seed, *arguments):
            # If the Mach-O header is corrupt, the error can be that no input provides the architecture.
            assert object_path.name in message or contents[:16] != original_bytes[:16], f"seed {seed}"
    outcomes.assert_minimum_fractions(link_fraction=0.3, error_fraction=0.25)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_xray_sleds_of_non_prevailing_definitions_are_removed(tmp_path, arch):
    project = Project(tmp_path, arch)
    shared_source = "__attribute__((weak)) int shared(void) { return 0; }\n"
    flags = "-Xclang", "-fxray-instrument", "-Xclang", "-fxray-instruction-threshold=1"
    first_object = project.compile("first.c", shared_source + "int main(void) { return shared(); }", *flags)
    second_object = project.compile("second.c", shared_source + "int other(void) { return 1; }", *flags)
    third_object = project.compile("third.c", shared_source, *flags)

    def link_and_list_sleds(*objects):
        return tools.run_probelink("xray", "extract", "--symbolize", project.link(*objects).output_path).stdout

    expected_sleds = link_and_list_sleds(third_object, first_object, second_object)
    assert expected_sleds.count("shared") == 2
    merged_object = project.link("-r", first_object, second_object, output_path="merged.o")
    assert link_and_list_sleds(third_object, merged_object) == expected_sleds


def test_objc_metadata_is_preserved(tmp_path):
    project = Project(tmp_path, "arm64")
    source = """
        @protocol Named
        - (id)name;
        @end
        __attribute__((objc_root_class)) @interface {0} <Named>
        + (id)make;
        @end
        @implementation {0}
        + (id)make {{ return [@"text" name] ?: @protocol(Named); }}
        - (id)name {{ return [{0} make]; }}
        @end
    """
    objects = [project.compile(f"{name}.m", source.format(name), "-w") for name in ("One", "Two")]
    options = "-dylib", "-install_name", "lib", "-undefined", "dynamic_lookup", "-dead_strip"
    merged_object = project.link("-r", "-keep_private_externs", *objects, output_path="merged.o")
    for linker in LINKERS:
        link_options = [*options, *structure.LD64_OPTIONS] if linker == "ld64" else [*options, *structure.LLD_OPTIONS]
        direct_image = project.link(*objects, *link_options, linker=linker, output_path="direct")
        merged_image = project.link(merged_object, *link_options, linker=linker)
        assert structure.diff(merged_image.output_path, direct_image.output_path) == [], linker


def test_bitcode_is_compiled(tmp_path):
    project = Project(tmp_path, "x86_64")
    main_object = project.compile("main.c", "int part(void); int main(void) { return part(); }")
    merged_object = project.link(
        "-r", project.compile("part.c", "int part(void) { return 8; }", "-flto"), output_path="merged.o"
    )
    assert project.run(project.link(main_object, merged_object, linker="lld"), check=False).returncode == 8


def test_target_is_inferred_from_an_archive_or_a_universal_file(tmp_path):
    project = Project(tmp_path, "x86_64", version="12.3")
    run_llvm_tool(
        "clang", "-target", "x86_64-apple-none-macho", "-xc", "-c", "-", "-o", tmp_path / "no_platform.o", input=""
    )
    project.create_archive("lib.a", "no_platform.o", project.compile("f.c", "int f(void) { return 1; }"))
    run_llvm_tool("llvm-lipo", "-create", "lib.a", "-output", "fat.a", cwd=tmp_path)
    for arguments in ["lib.a"], ["-arch", "x86_64", "fat.a"], ["no_platform.o", "f.o"]:
        tools.run_probelink("link", "-r", "-all_load", *arguments, "-o", "merged.o", cwd=tmp_path)
        assert "_f" in read_symbol_attributes(tmp_path / "merged.o")
        assert "minos 12.3" in get_tool_output("llvm-objdump", "--macho", "--private-headers", tmp_path / "merged.o")
    tools.run_probelink("link", "-r", "no_platform.o", "-o", "merged.o", cwd=tmp_path)
    assert "VERSION" not in get_tool_output("llvm-objdump", "--macho", "--private-headers", tmp_path / "merged.o")
    result = tools.run_probelink("link", "-dylib", "no_platform.o", cwd=tmp_path, check=False)
    assert "-platform_version is missing" in result.stderr
