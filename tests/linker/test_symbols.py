"""Tests symbol resolution, export control and linker-synthesized symbols."""

import pytest

from tests.linker.llvm_tools import read_exports, read_imports, read_symbols, run_objdump
from tests.linker.support import PRINTF_DECLARATION, parametrize_architectures, parametrize_fixup_formats

PRINT_VALUE_SOURCE = PRINTF_DECLARATION + 'extern int value; int main(void) { printf("%d", value); }'
DEFINITIONS = {
    "weak": "__attribute__((weak)) int value = 1;",
    "other-weak": "__attribute__((weak)) int value = 2;",
    "strong": "int value = 3;",
    "common": "int value;",
}


@pytest.mark.parametrize(
    ("input_names", "expected_value"),
    [
        ("weak other-weak", "1"),
        ("weak strong other-weak", "3"),
        ("common weak", "1"),
        ("strong common", "3"),
        ("weak strong.a", "1"),
        ("weak.a strong.a", "1"),
        ("strong.dylib weak", "1"),
        ("strong.dylib weak.a", "3"),
        ("weak.a strong.dylib", "1"),
    ],
)
def test_prevailing_definition_follows_precedence(project, input_names, expected_value):
    inputs = []
    for name, _, suffix in (input_name.partition(".") for input_name in input_names.split()):
        object_path = project.compile(f"{name}.c", DEFINITIONS[name], "-fcommon")
        if suffix == "a":
            inputs.append(project.create_archive(f"{name}.a", object_path))
        elif suffix == "dylib":
            inputs.append(project.link_dylib(name, object_path))
        else:
            inputs.append(object_path)
    assert project.link_and_run(*inputs, project.compile("main.c", PRINT_VALUE_SOURCE)) == expected_value


@parametrize_architectures()
def test_largest_common_symbol_prevails(project):
    small_common_object = project.compile("small.c", "char pad; int table[2]; int after;", "-fcommon")
    large_common_object = project.compile("large.c", "_Alignas(512) int table[1000];", "-fcommon")
    symbol_table = read_symbols(project.link_dylib("c", small_common_object, large_common_object))
    table_address = symbol_table["_table"][0]
    assert table_address % 512 == 0
    assert not any(table_address < address < table_address + 4000 for address, _ in symbol_table.values())


def test_weak_definition_has_the_widest_visibility_of_its_copies(project):
    def assemble_weak_definitions(name, **directives):
        lines = [
            f".globl _{symbol}\n.{directive} _{symbol}\n.weak_definition _{symbol}\n_{symbol}: .long 0"
            for symbol, directive in directives.items()
        ]
        return project.compile(name, "\n".join([".data", *lines, ".subsections_via_symbols"]))

    hidden, auto_hide = "private_extern", "weak_def_can_be_hidden"
    first_object = assemble_weak_definitions("first.s", a=hidden, b=hidden, c=auto_hide, d=auto_hide, e="globl")
    second_object = assemble_weak_definitions("second.s", a=hidden, b="globl", c=auto_hide, d="globl", e=hidden)
    assert read_exports(project.link_dylib("v", first_object, second_object)) == {"_b", "_d", "_e"}
    assert read_exports(project.link_dylib("v", first_object, second_object, "-exported_symbol", "_c")) == {"_c"}


@parametrize_fixup_formats()
def test_absolute_symbols_and_aliases_resolve(project):
    alias_object = project.compile("names.s", ".globl _absolute, _indirect\n_absolute = 0x1234\n_indirect = _original")
    library = project.link_dylib("n", project.compile("exported.s", ".globl _far\n_far = 0x77"))
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        extern char absolute[], far[];
        extern int indirect, renamed;
        char *volatile stored = absolute + 1;
        int main(void) { printf("%p %p %d %d", stored, far, indirect, renamed); }""",
    )
    original_object = project.compile("original.c", "int original = 9;")
    program = project.link(
        main_object, alias_object, original_object, library, "-alias", "_original", "_renamed", "-dead_strip"
    )
    assert project.run(program).stdout == "0x1235 0x77 9 9"


@parametrize_fixup_formats(quick_on_x86_64=True)
def test_section_and_segment_boundary_symbols_resolve(project):
    entry_template = '__attribute__((used, section("__CUSTOM,__list"))) static int entry = {};'
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + entry_template.format(1)
        + """
        extern int first[] asm("section$start$__CUSTOM$__list"), last[] asm("section$end$__CUSTOM$__list");
        extern char none[] asm("section$start$__DATA$__none"), none_end[] asm("section$end$__DATA$__none");
        extern char text[] asm("segment$start$__TEXT"), end[] asm("segment$end$__CUSTOM");
        extern char _mh_execute_header[], __dso_handle[];
        char *volatile boundaries[] = {none, none_end, text, _mh_execute_header, __dso_handle, end};
        int main(void) {
          for (int *volatile item = first; item != last; item++) printf("%d ", *item);
          printf("%d %d", boundaries[0] == boundaries[1], boundaries[2] == boundaries[3]);
          printf(" %d", boundaries[3] == boundaries[4]);
          printf(" %d", boundaries[5] - (char *)first == PAGE);
        }""",
        f"-DPAGE={0x4000 if project.arch == 'arm64' else 0x1000}",
    )
    second_entry_object = project.compile("more.c", entry_template.format(2))
    assert project.run(project.link(main_object, second_entry_object, "-dead_strip")).stdout == "1 2 1 1 1 1"


def test_boundary_symbol_preserves_the_type_of_a_synthetic_section(project):
    source = 'extern char got[] asm("section$start$__DATA_CONST$__got"); int main(void) { printf("%p", got); }'
    program = project.link(project.compile("main.c", PRINTF_DECLARATION + source))
    assert "_printf" in run_objdump(program, "--indirect-symbols").split("__got")[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "api_a api_b api_10 other"),
        (["-exported_symbols_list", "list.txt"], "api_a api_b other"),
        (["-exported_symbol", "_api_[!a]*"], "api_b api_10"),
        (["-unexported_symbols_list", "list.txt"], "api_10"),
        (["-unexported_symbol", "*_*[0-9]", "-dead_strip"], "api_a api_b other"),
        (["-no_exported_symbols"], ""),
    ],
)
def test_export_lists_select_the_exports(project, options, expected):
    (project.directory / "list.txt").write_text("# the API\n_api_?  # one letter\n\n  _other \n")
    object_path = project.compile(
        "lib.c", 'int api_a, api_b, api_10, other; __attribute__((visibility("hidden"))) int api_h;'
    )
    (project.directory / "saved.txt").write_bytes(b"\xef\xbb\xbf_api_?\r\n\r\n_other \r\n")
    assert read_exports(project.link_dylib("e", object_path, *options)) == {f"_{name}" for name in expected.split()}
    if "list.txt" in options:
        library = project.link("-dylib", object_path, options[0], "saved.txt")
        assert read_exports(library) == {f"_{name}" for name in expected.split()}


@parametrize_fixup_formats()
def test_flat_namespace_allows_interposition(project):
    source = "__attribute__((noinline)) int get_id(void) { return 1; } int query_id(void) { return get_id(); }"
    object_path = project.compile("lib.c", source)
    main_source = (
        PRINTF_DECLARATION
        + 'int query_id(void); int get_id(void) { return 2; } int main(void) { printf("%d", query_id()); }'
    )
    program = project.link_and_compare(project.compile("main.c", main_source), project.link_dylib("n", object_path))
    assert project.run(program).stdout == "1"
    project.link_dylib("n", object_path, "-flat_namespace")
    assert project.run(program).stdout == "2"


@pytest.mark.parametrize("options", [["-undefined", "dynamic_lookup"], ["-U", "_value"]], ids=" ".join)
@parametrize_architectures()
def test_undefined_symbols_can_use_dynamic_lookup(project, options):
    library = project.link_dylib("u", project.compile("lib.c", PRINT_VALUE_SOURCE.replace("main", "show")), *options)
    assert read_imports(library)["_value"] == "dynamically looked up"
    main_object = project.compile("main.c", "int value = 8, show(void); int main(void) { show(); }")
    assert project.link_and_run(main_object, library) == "8"


def test_private_extern_labels_on_literals_are_local(project):
    """Old versions of Xcode emit such labels. ld64 links them, and ld64.lld reports duplicate symbols."""
    source = """
        .section __DATA,__cfstring
        .p2align 3
        .globl l001, l002, _NAME
        .private_extern l001, l002
        l001: .quad 0, 1992, l002, 4
        .cstring
        l002: .asciz "NAME"
        .data
        .p2align 3
        _NAME: .quad l001
        .subsections_via_symbols"""
    objects = [project.compile(f"{name}.s", source.replace("NAME", name)) for name in ("left", "rite")]
    main_source = (
        PRINTF_DECLARATION + 'extern char **left, **rite; int main(void) { printf("%s %s", left[2], rite[2]); }'
    )
    objects.append(project.compile("main.c", main_source))
    for linker in ("probelink", "ld64"):
        assert project.run(project.link(*objects, "-no_fixup_chains", linker=linker)).stdout == "left rite"


RESOLVER_SOURCE = """
    int resolutions;
    #define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, \\
        double s, double t, double u, double v, double w, double x, double y, double z
    static double sum(PARAMETERS) {
      return a + 2*b + 3*c + 4*d + 5*e + 6*f + 7*g + 8*h + 9*i + s + 2*t + 3*u + 4*v + 5*w + 6*x + 7*y + 8*z;
    }
    void *resolve(void) asm("_weighted_sum");
    void *resolve(void) {
      resolutions += sum(1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);  // Sets every argument register.
      return sum;
    }
    asm(".symbol_resolver _weighted_sum");"""
RESOLVER_CLIENT_SOURCE = """
    extern int resolutions;
    double weighted_sum(long, long, long, long, long, long, long, long, long,
                 double, double, double, double, double, double, double, double);
    int main(void) {
      for (int n = 0; n < 2; n++)
        printf("%d ", (int)weighted_sum(9, 8, 7, 6, 5, 4, 3, 2, 1, 1, 2, 3, 4, 5, 6, 7, 8));
      printf("%d", resolutions);
    }"""


@parametrize_architectures()
def test_symbol_resolver_runs_once_and_preserves_the_arguments(project):
    object_path = project.compile("lib.c", RESOLVER_SOURCE, "-g")
    main_object = project.compile("main.c", PRINTF_DECLARATION + RESOLVER_CLIENT_SOURCE)
    library = project.link(
        "-dylib", "-install_name", "@loader_path/lib.dylib", object_path, "-dead_strip", output_path="lib.dylib"
    )
    merged_object = project.link("-r", object_path, output_path="merged.o")
    for inputs in [library], [object_path, "-dead_strip", "--icf=all"], [merged_object]:
        assert project.run(project.link(main_object, *inputs)).stdout == "369 369 1"


def test_local_symbols_can_be_stripped(project):
    object_path = project.compile("lib.c", "static int one, two; int *both[] = {&one, &two};")
    project.write_file("list.txt", "_o*")
    retained_name_by_option = {"-non_global_symbols_strip_list": "_two", "-non_global_symbols_no_strip_list": "_one"}
    for option, retained_name in retained_name_by_option.items():
        library = project.link_dylib("l", object_path, option, "list.txt")
        assert set(read_symbols(library)) - {"dyld_stub_binder"} == {"_both", retained_name}
    assert set(read_symbols(project.link_dylib("l", object_path, "-x"))) - {"dyld_stub_binder"} == {"_both"}
