"""The loader locates dylibs and resolves symbols across images."""

import pytest

from testkit import tools
from testkit.loader import LoadError
from tests.testkit.loader.support import create_reference_project

PRELUDE = '#include <stdio.h>\n#define PRINT(value) printf("%d ", (int)(value))\n'


def build_dylib(project, name, source, *arguments, install_name=None):
    options = ["-dylib", "-install_name", install_name or f"@loader_path/lib{name}.dylib"]
    return project.link(
        project.compile(f"{name}.c", PRELUDE + source), *options, *arguments, output_path=f"lib{name}.dylib"
    )


def build_program(project, source, *arguments):
    return project.link(project.compile("main.c", PRELUDE + source), *arguments)


def run_and_parse_output(project, image, **options):
    return [int(token) for token in project.run(image, **options).stdout.split()]


def test_install_names_are_expanded_and_dependencies_are_initialized_first(project):
    format_initializer = "__attribute__((constructor)) static void initialize(void) {{ PRINT({}); }}".format
    inner_dylib = build_dylib(
        project, "inner", format_initializer(1) + "int table[] = {4, 5, 6};", install_name="@rpath/libinner.dylib"
    )
    outer_dylib = build_dylib(
        project,
        "outer",
        format_initializer(2) + "extern int table[]; int *last = table + 2;",
        inner_dylib,
        install_name="/o",
    )
    source = format_initializer(3) + "extern int *last; int main(void) { PRINT(*last); }"
    executable = build_program(
        project, source, outer_dylib, "-rpath", "@loader_path/missing", "-rpath", "@executable_path/lib"
    )
    (project.directory / "lib").mkdir()
    inner_dylib.output_path.rename(project.directory / "lib/libinner.dylib")
    assert run_and_parse_output(project, executable, libraries={"/o": outer_dylib}) == [1, 2, 3, 6]
    with pytest.raises(LoadError, match="library not loaded: /o"):
        project.run(executable)


@pytest.mark.parametrize(("namespace", "expected"), [("-twolevel_namespace", 2), ("-flat_namespace", 1)])
def test_namespace_option_selects_the_definition(project, namespace, expected):
    first_dylib = build_dylib(project, "first", "int get_library_id(void) { return 1; }")
    second_dylib = build_dylib(project, "second", "int get_library_id(void) { return 2; }")
    client_source = "int get_library_id(void); int query_library_id(void) { return get_library_id(); }"
    client_dylib = build_dylib(project, "client", client_source, second_dylib, namespace)
    source = "int query_library_id(void); int main(void) { PRINT(query_library_id()); }"
    assert run_and_parse_output(project, build_program(project, source, first_dylib, client_dylib)) == [expected]


def test_thread_local_and_absolute_symbols_resolve_through_a_reexported_dylib(project):
    inner_dylib = build_dylib(project, "inner", r'__thread int local = 8; __asm__(".globl _fixed\n_fixed = 0x40");')
    outer_dylib = build_dylib(project, "outer", "__thread int outer_local = 9;", "-reexport_library", inner_dylib)
    source = "extern __thread int local, outer_local; extern char fixed[]; char *pointer = fixed;"
    executable = build_program(
        project, source + "int main(void) { PRINT(local); PRINT(outer_local); PRINT((long)pointer); }", outer_dylib
    )
    assert run_and_parse_output(project, executable) == [8, 9, 0x40]


def test_individually_reexported_symbol_resolves(classic_project):
    inner_dylib = build_dylib(classic_project, "inner", "int value = 3;")
    options = ["-dylib", "-install_name", "@loader_path/libouter.dylib", "-reexported_symbols_list"]
    outer_dylib = classic_project.link(
        *options, classic_project.write_file("list", "_value"), inner_dylib, linker="ld64", output_path="libouter.dylib"
    )
    executable = build_program(classic_project, "extern int value; int main(void) { PRINT(value); }", outer_dylib)
    assert run_and_parse_output(classic_project, executable) == [3]


@pytest.mark.parametrize("install_path", ["my lïb.dylib", "libv.1.2.dylib", "F.framework/Versions/A/F", "a dir/plain"])
def test_unusual_install_names_resolve(project, install_path):
    library = build_dylib(
        project, "any", "int value = 1; int function(void) { return 2; }", install_name=f"/opt/{install_path}"
    )
    executable = build_program(
        project, "extern int value, function(void); int main(void) { PRINT(value + function()); }", library
    )
    assert run_and_parse_output(project, executable, libraries={f"/opt/{install_path}": library}) == [3]


def test_matching_slice_of_a_universal_dylib_is_loaded(classic_project):
    slices = [
        build_dylib(
            create_reference_project(classic_project.directory / arch, arch), "universal", f"int arch_id = {arch_id};"
        )
        for arch, arch_id in {"x86_64": 86, "arm64": 64}.items()
    ]
    universal_path = classic_project.directory / "libuniversal.dylib"
    tools.run(tools.get_llvm_tool("llvm-lipo"), "-create", *slices, "-output", universal_path)
    executable = build_program(
        classic_project, "extern int arch_id; int main(void) { PRINT(arch_id); }", "libuniversal.dylib"
    )
    assert run_and_parse_output(classic_project, executable) == [86 if classic_project.arch == "x86_64" else 64]


def test_weak_imports_may_be_missing(project):
    library = build_dylib(project, "old", "int retained; int removed(void) { return 0; }")
    deleted_library = build_dylib(project, "deleted", "int missing;")
    source = """
        extern int retained __attribute__((weak_import)), missing __attribute__((weak_import));
        int removed(void) __attribute__((weak_import));
        int main(void) { PRINT(&retained != 0); PRINT(removed ? removed() : -1); PRINT(&missing != 0); }"""
    executable = build_program(project, source, library, "-weak_library", deleted_library)
    assert run_and_parse_output(project, executable) == [1, 0, 1]
    build_dylib(project, "old", "int retained;")
    deleted_library.output_path.unlink()
    assert run_and_parse_output(project, executable) == [1, -1, 0]


@pytest.mark.parametrize(("attribute", "expected"), [("__attribute__((weak))", 1), ("", 2)])
def test_weak_definitions_coalesce(project, attribute, expected):
    def format_definitions(attribute, value):
        return f"{attribute} int value = {value}; {attribute} int function(void) {{ return {value}; }}"

    weak_attribute, print_statements = "__attribute__((weak))", "PRINT(value); PRINT(function());"
    last_dylib = build_dylib(
        project, "last", format_definitions(weak_attribute, 3) + f"void print_values(void) {{ {print_statements} }}"
    )
    middle_dylib = build_dylib(
        project, "middle", format_definitions(attribute, 2) + f"{weak_attribute} int unrelated_weak;"
    )
    source = f"void print_values(void); int main(void) {{ {print_statements} print_values(); }}"
    executable = build_program(project, format_definitions(weak_attribute, 1) + source, middle_dylib, last_dylib)
    assert run_and_parse_output(project, executable) == [expected] * 4


def test_dlopen_loads_a_bundle_that_binds_to_the_executable(project):
    source = """
        #include <dlfcn.h>
        int get_base(void) { return 40; }
        int main(void) {
          PRINT(!dlopen("missing", RTLD_NOW) && dlerror());
          void *plugin = dlopen("./plugin.so", RTLD_NOW);
          PRINT(((int (*)(void))dlsym(plugin, "get_result"))());
          PRINT(plugin == dlopen("@executable_path/plugin.so", RTLD_NOW) && !dlsym(plugin, "get_base"));
          PRINT(dlsym(RTLD_DEFAULT, "get_base") == get_base);
        }"""
    executable = build_program(project, source)
    plugin_source = """
        static __thread int extra;
        __attribute__((constructor)) static void initialize(void) { extra = 2; }
        int get_base(void); int get_result(void) { return get_base() + extra; }"""
    project.link(
        project.compile("plugin.c", plugin_source), "-bundle", "-bundle_loader", executable, output_path="plugin.so"
    )
    assert run_and_parse_output(project, executable) == [1, 42, 1, 1]


@pytest.mark.parametrize(
    "source", ["extern int removed; int main(void) { return removed; }", "int removed(); int main() { removed(); }"]
)
def test_missing_symbol_is_rejected(project, source):
    executable = build_program(project, source, build_dylib(project, "some", "int removed(void) { return 0; }"))
    build_dylib(project, "some", "int other;")
    with pytest.raises(LoadError, match="symbol not found: _removed, expected in libsome"):
        project.run(executable)
