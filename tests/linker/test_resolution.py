"""Tests which members are loaded and which definitions prevail. Apple's ld64 confirms most expectations."""

import os
import re

import pytest

from tests.linker.llvm_tools import (
    read_exports,
    read_imports,
    read_symbol_addresses,
    read_symbols,
    run_llvm_tool,
    run_objdump,
)
from tests.linker.support import PRINTF_DECLARATION, CheckedProject

LINKERS = ("ld64", "probelink")
PRINT_VALUE_SOURCE = PRINTF_DECLARATION + 'extern int value; int main(void) { printf("%d", value); }'
ROOT_INTERFACE = "__attribute__((objc_root_class)) @interface Root @end\n"
CATEGORY_SOURCE = ROOT_INTERFACE + "@implementation Root (More) - (void)more {} @end\n"


@pytest.fixture
def project(tmp_path):
    return CheckedProject(tmp_path, "x86_64", "classic")


def assert_output(project, expected, *arguments):
    for linker in LINKERS:
        assert project.run(project.link(*arguments, linker=linker)).stdout == expected, linker


def assert_exports(project, expected, *arguments):
    for linker in LINKERS:
        library = project.link("-dylib", "-undefined", "dynamic_lookup", *arguments, linker=linker)
        assert read_exports(library) == {f"_{name}" for name in expected.split()}, linker


def create_library(project, name, *sources, flags=()):
    """Return an archive with one member for each of `sources`. A source with an `@` is Objective-C."""
    members = [
        project.compile(f"{name}{index}.{'m' if '@' in source else 'c'}", source, *flags)
        for index, source in enumerate(sources)
    ]
    return project.create_archive(f"lib{name}.a", *members)


def link_dylib(project, name, source):
    arguments = "-dylib", "-install_name", f"@loader_path/{name}.dylib", project.compile(f"{name}.c", source)
    return project.link(*arguments, output_path=f"{name}.dylib")


def test_later_object_takes_precedence_over_an_archive(project):
    main_object = project.compile("main.c", PRINT_VALUE_SOURCE)
    archive, override = create_library(project, "a", "int value = 1;"), project.compile("override.c", "int value = 2;")
    assert_output(project, "2", main_object, archive, override)
    assert_output(project, "2", main_object, archive, project.compile("o.c", "int o = 2;"), "-alias", "_o", "_value")


def test_members_are_fetched_breadth_first_in_order_of_name(project):
    # The member for `_a` also defines `_value`, and `_b` is resolved before the reference that `_a` adds.
    archive = create_library(
        project,
        "a",
        "int value = 1;",
        "int inner = 1;",
        "int b = 0, inner = 20;",
        "extern int inner; int value = 2, *a = &inner;",
    )
    source = 'extern int value, b, *a; int main(void) { printf("%d", value + b + *a); }'
    assert_output(project, "22", project.compile("main.c", PRINTF_DECLARATION + source), archive)


def test_initializers_follow_the_command_line_and_the_member_order(project):
    def add_initializer(name, source):
        return (
            PRINTF_DECLARATION + f'__attribute__((constructor)) static void init(void) {{ printf("{name}"); }}{source}'
        )

    main_object = project.compile("main.c", add_initializer("m", "extern int *y; int main(void) { return *y; }"))
    sources = {"x": "int x = 0;", "y": "extern int x, z; int *y = &x, *w = &z;", "z": "int z = 0;"}
    archive = create_library(project, "a", *(add_initializer(*item) for item in sources.items()))
    assert_output(project, "xyzm", archive, main_object)
    assert_output(project, "mxyzl", main_object, archive, project.compile("last.c", add_initializer("l", "")))


@pytest.mark.parametrize(
    ("first_attributes", "second_attributes", "expected_value", "expected_alignment"),
    [
        ("aligned(4)", "aligned(64)", "2", 64),
        ("aligned(64)", "aligned(64)", "1", 64),
        ('aligned(64), visibility("hidden")', "aligned(4)", "2", 4),
    ],
)
def test_weak_definition_is_selected_by_visibility_and_alignment(
    project, first_attributes, second_attributes, expected_value, expected_alignment
):
    objects = [
        project.compile("first.c", f"int pad = 1; __attribute__((weak, {first_attributes})) int value = 1;"),
        project.compile("second.c", f"__attribute__((weak, {second_attributes})) int value = 2;"),
    ]
    assert_output(project, expected_value, project.compile("main.c", PRINT_VALUE_SOURCE), *objects)
    assert read_symbol_addresses(project.directory / "a.out")["_value"] % expected_alignment == 0


def test_weak_definition_in_machine_code_prevails_over_bitcode(project):
    bitcode = project.compile("first.c", "__attribute__((weak)) int value = 1;" + PRINT_VALUE_SOURCE, "-flto")
    native_object = project.compile("second.c", "__attribute__((weak)) int value = 2;")
    assert project.run(project.link(bitcode, native_object)).stdout == "2"


def test_common_symbol_fetches_a_data_definition(project):
    source = 'int value, code, other; int main(void) { printf("%d %d %d", value, code, other); }'
    main_object = project.compile("main.c", PRINTF_DECLARATION + source, "-fcommon")
    tentative = create_library(project, "t", "int value, unused = 1;", "void code(void) {}", flags=["-fcommon"])
    # The member for `_value` adds the common symbol `_next`, whose member needs the member that defines `_other`.
    sources = "int value = 42, next;", "extern int last; int *next = &last;", "int last = 1, other = 7;"
    assert_output(project, "42 0 7", main_object, tentative, create_library(project, "d", *sources, flags=["-fcommon"]))
    assert "_unused" not in read_symbols(project.directory / "a.out")
    for arguments in ["libd.a", "-ObjC"], ["--start-lib", "t0.o", "d0.o", "d1.o", "d2.o"]:
        assert project.run(project.link(main_object, *arguments)).stdout == "42 0 7"


def test_commons_option_selects_between_a_common_symbol_and_a_dylib(project):
    main_object = project.compile("main.c", "int value;" + PRINT_VALUE_SOURCE, "-fcommon")
    library, archive = link_dylib(project, "v", "int value = 5;"), create_library(project, "a", "int value = 6;")
    assert_output(project, "0", main_object, library)
    assert_output(project, "6", main_object, library, archive)
    assert_output(project, "5", main_object, library, archive, "-commons", "use_dylibs")
    assert_output(project, "6", main_object, archive, library, "-commons", "use_dylibs")
    assert project.link(main_object, library, "-commons", "error", linker="ld64", check=False).returncode == 1
    assert project.get_link_error(main_object, library, "-commons", "error") == (
        "probelink: error: -commons error: the common symbol _value in main.o "
        "conflicts with the definition in v.dylib\n"
    )
    assert "main.o overrides the definition in" in project.link(main_object, library, "-warn_commons").stderr
    assert project.link(main_object, "-commons", "error", "-warn_commons").stderr == ""


def test_member_that_overrides_a_weak_export_is_marked(project):
    library = link_dylib(project, "w", "__attribute__((weak)) int value = 1;")
    archive, main_object = create_library(project, "a", "int value = 2;"), project.compile("main.c", PRINT_VALUE_SOURCE)
    for linker in LINKERS:
        program = project.link(library, archive, main_object, linker=linker)
        assert re.search(r"strong +_value", run_objdump(program, "--weak-bind")), linker


def test_objc_option_loads_members_before_any_is_fetched(project):
    archive = create_library(project, "a", "int value = 1, plain = 1;", CATEGORY_SOURCE + "int value = 2, more = 1;")
    assert_exports(project, "value more", "-u", "_value", archive, "-ObjC")
    library = project.link(
        "-dylib", "-undefined", "dynamic_lookup", "-ObjC", "--start-lib", "a0.o", "a1.o", "--end-lib"
    )
    assert read_exports(library) == {"_value", "_more"}


def test_objc_option_loads_a_class_that_a_dylib_also_defines(project):
    library = link_dylib(project, "c", 'int root asm("_OBJC_CLASS_$_Root") = 1;')
    archive = create_library(project, "a", ROOT_INTERFACE + "@implementation Root @end")
    assert_exports(project, "OBJC_CLASS_$_Root OBJC_METACLASS_$_Root", library, archive, "-ObjC")


def test_library_with_two_paths_is_loaded_once(project):
    archive = create_library(project, "a", "int used = 1;", "int forced = 1;")
    assert_exports(project, "used forced", "-u", "_used", "-L.", "-la", "-force_load", archive)
    (project.directory / "link.a").symlink_to(archive)
    assert read_exports(project.link("-dylib", "-all_load", archive, "link.a")) == {"_used", "_forced"}
    why_load = project.link("-dylib", "link.a", "-force_load", archive, "-why_load").stdout
    assert why_load.splitlines()[0] == "-force_load forced load of link.a(a0.o)"
    framework_object = project.compile("Kit.framework/Kit.c", "int kit = 1;")
    framework_object.rename(framework_object.with_suffix(""))
    assert_exports(project, "kit", "-F.", "-framework", "Kit", "-framework", "Kit")
    assert read_exports(project.link("-dylib", "-F.", "-framework", "Kit", "Kit.framework/Kit")) == {"_kit"}
    assert "duplicate symbol: _used" in project.get_link_error("-dylib", "a0.o", "a0.o")


def test_start_lib_extends_to_the_end_of_the_command_line(project):
    objects = project.compile("used.c", "int used = 1;"), project.compile("unused.c", "int unused = 1;")
    assert read_exports(project.link("-dylib", "-u", "_used", "--start-lib", *objects)) == {"_used"}
    assert "--end-lib: there is no matching --start-lib" in project.get_link_error(*objects, "--end-lib")
    assert "previous --start-lib has no matching" in project.get_link_error("--start-lib", "--start-lib", *objects)


def test_dead_stripping_relaxes_duplicate_symbols(project):
    objects = [project.compile(f"{name}.c", f"int value = {index}, {name} = 0;") for index, name in enumerate("ab", 1)]
    main_object = project.compile("main.c", PRINT_VALUE_SOURCE)
    archive_arguments = main_object, project.create_archive("liba.a", *objects), "-u", "_a", "-u", "_b"
    assert_exports(project, "a", *objects, "-dead_strip", "-exported_symbol", "_a")
    assert_output(project, "2", main_object, *objects, "-dead_strip", "-allow_dead_duplicates")
    assert_output(project, "2", *archive_arguments, "-dead_strip")
    assert "warning: duplicate symbol: _value" in project.link(*archive_arguments, "-dead_strip").stderr
    for arguments in archive_arguments, (main_object, *objects, "-dead_strip"):
        assert project.link(*arguments, linker="ld64", check=False).returncode == 1
        assert "error: duplicate symbol: _value" in project.get_link_error(*arguments)


def test_folded_duplicate_is_an_error(project):
    objects = [project.compile(f"{name}.c", f"void {name}(void) {{}} void twice(void) {{}}") for name in "ab"]
    assert "duplicate symbol: _twice" in project.get_link_error("-dylib", *objects, "-dead_strip", "--icf=all")


def test_labels_of_objc_records_are_local(project):
    sections = {
        "classrefs": "regular",
        "selrefs": "literal_pointers",
        **dict.fromkeys(["classlist", "nlclslist", "catlist", "nlcatlist"], "regular"),
    }
    lines = ['.section __TEXT,__objc_methname,cstring_literals\nLname: .asciz "NAME"']
    lines += [".data\n.p2align 3\n_NAME: .fill 16, 8, 0\n.globl _slot_NAME\n_slot_NAME: .quad l000"]
    for index, (name, section_type) in enumerate(sections.items()):
        lines += [f".section __DATA,__objc_{name},{section_type},no_dead_strip\n.p2align 3\n.private_extern l00{index}"]
        lines += [f"l00{index}: .quad {'Lname' if name == 'selrefs' else '_NAME'}"]
    objects = [project.compile(f"{name}.s", "\n".join(lines).replace("NAME", name)) for name in ("left", "right")]
    source = 'extern char **slot_left, **slot_right; int main(void) { printf("%d", *slot_left != *slot_right); }'
    program = project.link(
        *objects, project.compile("main.c", PRINTF_DECLARATION + source), "-no_objc_category_merging"
    )
    assert project.run(program).stdout == "1"
    assert project.link("-r", *objects, linker="ld64", check=False).returncode == 0


def test_symbols_of_the_llvm_segment_and_global_labels_are_not_exported(project):
    source = ".section __LLVM,__module\n.globl _module\n_module: .long 1\n"
    first_object = project.compile("first.s", source + ".data\n.globl label\nlabel: .long 1")
    second_object = project.compile("second.s", source + ".data\n.globl _pointer\n_pointer: .quad label")
    assert_exports(project, "pointer", first_object, second_object)
    assert "label" not in read_imports(project.directory / "a.out")


def test_export_list_reexports_imports(project):
    object_path = project.compile("lib.c", PRINTF_DECLARATION + 'void print(void) { printf("%d", 1); }')
    assert_exports(project, "print printf puts", object_path, "-exported_symbol", "_p*", "-exported_symbol", "_puts")


def test_undefined_export_names_its_list(project):
    object_path = project.compile("lib.c", "int value = 1;")
    project.write_file("first.txt", "_value")
    project.write_file("second.txt", "_absent")
    for option in "-exported_symbols_list", "-reexported_symbols_list":
        message = project.get_link_error(
            "-dylib", object_path, "-exported_symbols_list", "first.txt", option, "second.txt"
        )
        assert message == f"probelink: error: undefined symbol: _absent\n>>> referenced by {option} second.txt\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-x -non_global_symbols_no_strip_list list.txt", {"_listed"}),
        ("-x -non_global_symbols_strip_list list.txt", {"_unlisted"}),
        ("-non_global_symbols_no_strip_list list.txt -x", set()),
    ],
)
def test_last_option_for_local_symbols_applies(project, options, expected):
    object_path = project.compile("data.s", ".data\n_listed: .long 1\n_unlisted: .long 2")
    project.write_file("list.txt", "_listed")
    for linker in LINKERS:
        for output_type in "-dylib", "-r":
            symbols = read_symbols(project.link(output_type, object_path, *options.split(), linker=linker))
            assert {name for name in symbols if "listed" in name} == expected, (linker, output_type)


def test_order_file_orders_common_symbols(project):
    object_path = project.compile("commons.c", "int alpha, beta, gamma, delta;", "-fcommon")
    project.write_file("order.txt", "other.o:_beta\n_gamma\ncommons.o:_delta\n_alpha")
    for linker in LINKERS:
        addresses = read_symbol_addresses(
            project.link("-dylib", object_path, "-order_file", "order.txt", linker=linker)
        )
        assert sorted(addresses, key=addresses.get) == ["_gamma", "_delta", "_alpha", "_beta"], linker


def test_debug_map_distinguishes_members_of_one_name(project, monkeypatch):
    def read_times(*arguments, **options):
        listing = run_llvm_tool("llvm-nm", "-ap", project.link("-dylib", *arguments, **options)).stdout
        return [int(line.split()[0], 16) for line in listing.splitlines() if " OSO " in line]

    monkeypatch.delenv("ZERO_AR_DATE", raising=False)
    times = {"first": 1_600_000_000, "second": 1_600_000_100}
    members = [project.compile(f"{name}/util.c", f"void {name}(void) {{}}", "-g") for name in times]
    for member, time in zip(members, times.values(), strict=True):
        os.utime(member, (time, time))
    run_llvm_tool("llvm-ar", "--format=darwin", "qcsU", "libutil.a", *members, cwd=project.directory)
    arguments = "-all_load", "libutil.a"
    assert read_times(*arguments, "-reproducible") == read_times(*arguments, env={"ZERO_AR_DATE": "1"}) == [0, 0]
    assert read_times(*members) == [0, 0]
    assert read_times(project.link("-r", *arguments, output_path="merged.o")) == [*times.values()]
    assert read_times(*arguments, linker="ld64") == read_times(*arguments) == [*times.values()]
    run_llvm_tool("dsymutil", "--flat", "a.out", cwd=project.directory)
    dwarf = run_llvm_tool("llvm-dwarfdump", project.directory / "a.out.dwarf").stdout
    assert all(f'("{name}")' in dwarf for name in times)


@pytest.mark.parametrize("linker", ["ld64", "probelink"])
def test_dylib_exports_a_hidden_symbol_that_is_referenced_dynamically(project, linker):
    source = ".data\n.private_extern _info\n.globl _api\n.desc _info, 0x10\n_info: .quad 1\n_api: .quad 2"
    object_path = project.compile("info.s", source)
    for options, expected_names in [(["-dylib"], ["_api", "_info"]), (["-bundle"], ["_api"])]:
        image = project.link(object_path, *options, "-exported_symbol", "_api", linker=linker)
        assert run_llvm_tool("llvm-nm", "-gUj", image).stdout.split() == expected_names
