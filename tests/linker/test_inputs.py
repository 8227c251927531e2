"""Tests archives, universal files, search paths, auto-linking, response files and file lists."""

import pytest

from probelink.linker.options.response_files import split_arguments
from testkit.project import Project
from tests.linker.llvm_tools import read_dylib_names, read_exports, read_symbols, run_llvm_tool
from tests.linker.support import PRINTF_DECLARATION, parametrize_architectures

MAIN_SOURCE = PRINTF_DECLARATION + 'int first(void); int main(void) { printf("%d", first()); }'


def compile_members(project):
    """Return three objects. first.o refers to a symbol in the object that precedes it."""
    sources = {
        "a_member_with_a_name_too_long_for_its_header": "int second(void) { return 2; }",
        "first": "int second(void); int first(void) { return 40 + second(); }",
        "unused": "int unused = 1;",
    }
    return [project.compile(f"objects/{name}.c", source) for name, source in sources.items()]


@pytest.mark.parametrize(
    ("flags", "sym64_threshold"),
    [
        ("--format=darwin rcs", None),
        ("--format=darwin rcs", "0"),
        ("--format=bsd rcs", None),
        ("--format=gnu rcs", None),
        ("--format=gnu rcs", "0"),
        ("--format=darwin rcS", None),
        ("--format=gnu --thin rcs", None),
    ],
    ids=["darwin", "darwin64", "bsd", "gnu", "gnu64", "no-index", "thin"],
)
def test_archive_formats_are_supported(project, flags, sym64_threshold):
    env = {"SYM64_THRESHOLD": sym64_threshold} if sym64_threshold else {}
    (project.directory / "lib").mkdir()
    member_paths = [path.relative_to(project.directory) for path in compile_members(project)]
    run_llvm_tool("llvm-ar", *flags.split(), "lib/libk.a", *member_paths, cwd=project.directory, env=env)
    main_object = project.compile("main.c", MAIN_SOURCE)
    program = project.link_and_compare("-Llib", "-lk", main_object)
    assert project.run(program).stdout == "42" and "_unused" not in read_symbols(program)
    assert "_unused" in read_symbols(project.link(main_object, "-force_load", "lib/libk.a"))


@pytest.mark.quick
def test_options_select_archive_members(project):
    objects = compile_members(project)
    archive = project.create_archive("liba.a", *objects)
    other_archive = project.create_archive("libb.a", project.compile("b.c", "int b = 1;"))
    all_symbols = {"_first", "_second", "_unused"}
    assert read_exports(project.link_dylib("x", archive, other_archive, "-u", "_second")) == {"_second"}
    assert read_exports(project.link_dylib("x", archive, other_archive, archive, "-all_load")) == {*all_symbols, "_b"}
    assert read_exports(project.link("-dylib", archive, other_archive, "-force_load", archive)) == all_symbols
    with_hidden_archive = project.link_dylib("x", "-L.", "-hidden-la", "-u", "_first", other_archive, "-u", "_b")
    assert read_exports(with_hidden_archive) == {"_b"}
    with_start_lib = project.link_dylib("x", "-u", "_first", "--start-lib", *objects, "--end-lib")
    assert read_exports(with_start_lib) == {"_first", "_second"}


def test_objc_option_loads_classes_and_categories(project):
    root_interface = "__attribute__((objc_root_class)) @interface Root @end\n"
    sources = {
        "class.m": root_interface + "@implementation Root @end int with_class;",
        "category.m": root_interface + "@implementation Root (More) - (void)more {} @end int with_category;",
        "plain.c": "int plain = 1;",
    }
    archive = project.create_archive("libo.a", *(project.compile(name, source) for name, source in sources.items()))
    exported_names = read_exports(project.link_dylib("o", archive, "-ObjC", "-undefined", "dynamic_lookup"))
    assert {"_with_class", "_with_category"} <= exported_names and "_plain" not in exported_names


@parametrize_architectures()
def test_universal_files_provide_the_target_slice(project):
    slice_projects = [Project(project.directory / arch, arch) for arch in ("x86_64", "arm64")]

    def create_universal_file(name, create_slice, *flags):
        run_llvm_tool(
            "llvm-lipo", "-create", *map(create_slice, slice_projects), *flags, "-output", project.directory / name
        )
        return name

    main_source = (
        PRINTF_DECLARATION + 'int first(void); extern int base; int main(void) { printf("%d", first() + base); }'
    )
    dylib_options = ["-dylib", "-install_name", "@loader_path/libd.dylib"]
    inputs = [
        create_universal_file("main.o", lambda slice_project: slice_project.compile("main.c", main_source)),
        create_universal_file(
            "liba.a", lambda slice_project: slice_project.create_archive("liba.a", *compile_members(slice_project))
        ),
        create_universal_file(
            "libd.dylib",
            lambda slice_project: slice_project.link(*dylib_options, slice_project.compile("d.c", "int base = 100;")),
        ),
    ]
    assert project.link_and_run(*inputs) == "142"
    # ld64.lld cannot read fat64.
    create_universal_file("liba.a", lambda slice_project: slice_project.directory / "liba.a", "-fat64")
    assert project.run(project.link(*inputs)).stdout == "142"


def test_library_search_order_matches_lld(project):
    object_path, main_object = (
        project.compile("first.c", "int first(void) { return 1; }"),
        project.compile("main.c", MAIN_SOURCE),
    )
    for directory in ("static", "both", "root/opt/lib"):
        (project.directory / directory).mkdir(parents=True)
        project.create_archive(f"{directory}/libs.a", object_path)
    for directory in ("both", "root/opt/lib"):
        project.link(
            "-dylib",
            object_path,
            "-install_name",
            f"/{directory.replace('/', '-')}",
            output_path=f"{directory}/libs.dylib",
        )

    def find_linked_dylibs(*options):
        return read_dylib_names(project.link_and_compare(main_object, *options, "-ls"))[:-1]

    assert find_linked_dylibs("-Lstatic", "-Lboth") == []
    assert (
        find_linked_dylibs("-Lboth", "-Lstatic")
        == find_linked_dylibs("-Lstatic", "-Lboth", "-search_dylibs_first")
        == ["both"]
    )
    assert find_linked_dylibs("-syslibroot", "root", "-L/opt/lib") == ["root-opt-lib"]


def test_frameworks_and_auto_linking(project):
    for name in ("Used", "Unused"):
        (project.directory / f"F/{name}.framework").mkdir(parents=True)
        path = f"F/{name}.framework/{name}"
        object_path = project.compile(f"{name}.c", f"int {name} = 2;")
        project.link("-dylib", object_path, "-install_name", f"@executable_path/{path}", output_path=path)
    directive_template = 'asm(".linker_option \\"-framework\\", \\"{}\\"");'
    directives = directive_template.format("Used") + directive_template.format("Unused")
    project.create_archive(
        "libfirst.a", project.compile("first.c", directives + "extern int Used; int first(void) { return Used; }")
    )
    main_object = project.compile(
        "main.c", MAIN_SOURCE + 'asm(".linker_option \\"-lfirst\\"\\n.linker_option \\"-lmissing\\"");'
    )
    program = project.link(main_object, "-L.", "-FF")
    assert (project.run(program).stdout, program.stderr) == ("2", "")
    ld64_output = project.link(main_object, "-L.", "-FF", linker="ld64", output_path="apple")
    assert read_dylib_names(program) == read_dylib_names(ld64_output)
    with_weak_framework = project.link_and_compare(
        main_object, "-L.", "-FF", "-framework", "Used", "-weak_framework", "Unused"
    )
    assert "Unused" in read_dylib_names(with_weak_framework)
    assert "main.o: auto-linked library missing was not found" in project.get_link_error(main_object, "-FF")
    assert "undefined symbol: _first" in project.get_link_error(main_object, "-L.", "-FF", "-ignore_auto_link")


def test_response_files_and_file_lists_accept_special_characters(project):
    main_object = project.compile("a b/mäin.c", MAIN_SOURCE)
    first_object = project.compile("日本\u3000語/it's.c", "int first(void) { return 1; }")
    non_utf8_path = first_object.with_name("\udcff\udcfe.o")  # The file name is invalid UTF-8.
    non_utf8_path.write_bytes(first_object.read_bytes())
    expected = project.link(main_object, first_object, output_path="öut put").output_path.read_bytes()
    (project.directory / "inner.rsp").write_bytes(
        b"\xef\xbb\xbf" + "日本\u3000語/\udcff\udcfe.o\r\n".encode(errors="surrogateescape")
    )
    project.write_file("outer.rsp", '"a b/mäin.o" @inner.rsp')
    project.write_file("escaped.rsp", "a\\ b/mäin.o '日本\u3000語/it'\\''s.o'")
    (project.directory / "list.txt").write_text("a b/mäin.o \r\n\r\n日本\u3000語/it's.o\r\n")
    project.write_file("relative.txt", "mäin.o")
    argument_lists = [
        ["@outer.rsp"],
        ["@escaped.rsp"],
        ["-filelist", "list.txt"],
        ["-filelist", "relative.txt,a b", non_utf8_path],
    ]
    for arguments in argument_lists:
        assert project.link(*arguments, output_path="öut put").output_path.read_bytes() == expected


@pytest.mark.parametrize(
    ("text", "expected_arguments"),
    [
        ("", []),
        ("a\x01b\r\nc", ["a\x01b", "c"]),
        (" \t\n", []),
        ('"" a\n', ["", "a"]),
        (r""""a b"'c d'e\ f "it's" '"' "\\\"" é""", ["a bc de f", "it's", '"', '\\"', "é"]),
    ],
)
@pytest.mark.quick
def test_response_file_is_split_into_arguments(text, expected_arguments):
    assert split_arguments(text) == expected_arguments


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("a 'b", "unterminated quoted string"), ("a\\", "trailing backslash at the end of the file")],
)
def test_unterminated_response_file_is_rejected(project, text, expected_message):
    (project.directory / "bad.rsp").write_text(text)
    assert project.get_link_error("@bad.rsp") == f"probelink: error: bad.rsp: {expected_message}\n"
