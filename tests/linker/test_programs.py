"""Tests that small programs run correctly, and that their images are structurally equivalent to ld64.lld's."""

import pytest

from tests.linker.llvm_tools import read_symbols, run_objdump
from tests.linker.support import (
    PRINTF_DECLARATION,
    CheckedProject,
    parametrize_architectures,
    parametrize_fixup_formats,
)


@parametrize_fixup_formats(quick_on_x86_64=True)
def test_thread_locals_are_initialized_per_thread(project):
    library_object = project.compile(
        "lib.c", "_Thread_local int shared = 40; __attribute__((weak)) _Thread_local int weak_value = 1;"
    )
    main_object = project.compile(
        "main.c",
        """
        #include <pthread.h>
        #include <stdio.h>
        extern _Thread_local int shared;
        __attribute__((weak)) _Thread_local int weak_value = 2;
        static _Thread_local char odd = 7, zeros[5000];
        _Thread_local _Alignas(64) long aligned;
        static void *show(void *unused) {
          printf("%d %d %d %d %ld\\n", shared++, weak_value++, odd++, zeros[4999]++,
                 aligned++ + (long)&aligned % 16);
          return 0;
        }
        int main(void) { pthread_t t; show(0); pthread_create(&t, 0, show, 0); pthread_join(t, 0); show(0); }""",
    )
    program_output = project.link_and_run(main_object, project.link_dylib("t", library_object), "-dead_strip")
    assert program_output == "40 2 7 0 0\n40 2 7 0 0\n41 3 8 1 1\n"


@parametrize_fixup_formats(quick_on_x86_64=True)
def test_weak_definitions_coalesce_across_dylibs(project):
    weak_attribute = "__attribute__((weak, noinline))"
    library_object = project.compile(
        "lib.c",
        f"""
        {weak_attribute} int both(void) {{ return 1; }}
        {weak_attribute} int overridden(void) {{ return 2; }}
        {weak_attribute} int library_only(void) {{ return 3; }}
        {weak_attribute} int table[3] = {{4, 4, 4}};
        int *last = &table[2];
        int sum(void) {{ return 1000 * both() + 100 * overridden() + 10 * library_only() + *last; }}""",
    )
    main_object = project.compile(
        "main.c",
        f"""{PRINTF_DECLARATION}
        {weak_attribute} int both(void) {{ return 5; }}
        int overridden(void) {{ return 6; }}
        {weak_attribute} int table[3] = {{7, 8, 9}};
        int sum(void), library_only(void);
        int main(void) {{ printf("%d %d\\n", sum(), library_only()); }}""",
    )
    assert project.link_and_run(main_object, project.link_dylib("w", library_object)) == "5639 3\n"


def test_exporting_a_weak_definition_sets_the_weak_header_flags(project):
    library = project.link_dylib("w", project.compile("lib.c", "__attribute__((weak)) int unused = 1;"))
    assert "WEAK_DEFINES BINDS_TO_WEAK" in run_objdump(library, "--private-header")


@parametrize_fixup_formats(quick_on_x86_64=True)
def test_initializers_and_terminators_run_in_link_order(project):

    def compile_initializer(name, extra_source=""):
        body = f'__attribute__((constructor)) static void start(void) {{ printf("{name} "); }}'
        return project.compile(f"{name}.c", PRINTF_DECLARATION + body + extra_source)

    terminator_source = 'static void end(void) { printf("end"); } '
    terminator_source += (
        '__attribute__((used, section("__DATA,__mod_term_func,mod_term_funcs"))) static void (*p)(void) = end;'
    )
    main_object = compile_initializer(
        "main", terminator_source + 'extern int member; int main(void) { printf("%d ", member); }'
    )
    archive = project.create_archive(
        "libm.a", compile_initializer("unused"), compile_initializer("member", "int member = 3;")
    )
    inputs = [compile_initializer("first"), main_object, archive, project.link_dylib("i", compile_initializer("dylib"))]
    assert project.link_and_run(*inputs, "-dead_strip") == "dylib first main member 3 end"


@parametrize_fixup_formats()
def test_exceptions_cross_a_dylib(project):
    declarations = f'extern "C" {PRINTF_DECLARATION}' + "struct Error { int code; virtual ~Error() {} };"
    library_object = project.compile(
        "lib.cpp",
        declarations
        + """
        struct Guard { ~Guard() { printf("unwound "); } };
        struct DerivedError : Error {};
        void fail(int code) {
          Guard guard; volatile char big[70000]; big[code] = 1;
          DerivedError error; error.code = code; throw error;
        }
        """,
        "-O1",
        "-fomit-frame-pointer",
    )
    # No compact encoding describes this frame, so the unwinder uses its FDE.
    main_object = project.compile(
        "main.cpp",
        declarations
        + """
        void fail(int);
        __attribute__((noinline)) int catch_with_fde() {
          asm volatile(".cfi_escape 0");
          try { fail(7); } catch (Error &e) { return e.code; }
          return 0;
        }
        int main() {
          try { fail(catch_with_fde() + 1); } catch (int) {} catch (Error &e) { printf("%d", e.code); }
        }""",
        "-O1",
    )
    program = project.link_and_compare(
        main_object,
        project.link_dylib("e", library_object, project.get_libcxx(), "-dead_strip"),
        project.get_libcxx(),
        "-dead_strip",
    )
    assert "__eh_frame" in run_objdump(program, "-h")
    assert project.run(program).stdout == "unwound unwound 8"


@parametrize_fixup_formats(quick_on_x86_64=True)
def test_pointer_fixups_apply_addends(project):
    library = project.link_dylib("d", project.compile("lib.c", "char big[70000];"))
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        extern char big[];
        static char local_array[9000];
        char *volatile far[] = {big + 1, big + 255, big + 256, big - 8, big + 69999, big + 0x1234567, big + 256};
        struct { char gap[40000]; char *volatile last; } pages = {{1}, local_array + 8999};
        int main(void) {
          for (int i = 0; i < 7; i++) printf("%lx ", far[i] - big & 0xfffffffff);
          printf("%ld", pages.last - local_array);
        }""",
        "-w",
    )
    assert project.link_and_run(main_object, library) == "1 ff 100 ffffffff8 1116f 1234567 100 8999"
    # llvm-objdump, and therefore the test loader, misreads the names of imports that have 64-bit addends.
    project.link_dylib(
        "wide", project.compile("wide.c", "extern char big[]; char *wide[] = {big, big + 0x123456789};"), library
    )


@pytest.mark.parametrize("padding", [1, 0x4000 - 4], ids=["odd", "across-pages"])
def test_unaligned_pointers_fall_back_to_classic_fixups(project, padding):
    main_object = project.compile(
        "main.c",
        f"""{PRINTF_DECLARATION}
        _Alignas(0x4000) struct __attribute__((packed)) {{ char gap[{padding}]; char *text; }} s = {{{{1}}, "fine"}};
        int main(void) {{ printf("%s", s.text); }}""",
    )
    program = project.link(main_object, "-t", "-headerpad", "0")
    assert "_s+" in program.stderr and program.stderr.count("warning") == 1
    assert program.stdout.count("main.o") == 1, "the inputs were loaded more than once"
    assert project.run(program).stdout == "fine"
    assert "link with -no_fixup_chains" in project.get_link_error(main_object, "-fixup_chains")


@parametrize_fixup_formats()
def test_weak_imports_may_be_missing_at_run_time(project):
    newer_library = project.link_dylib(
        "v", project.compile("new.c", "int old = 1, added = 2; int call(void) { return 3; }")
    )
    optional_library = project.link_dylib("optional", project.compile("optional.c", "int extra = 4;"))
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        extern int old, added __attribute__((weak_import)), extra, call(void) __attribute__((weak_import));
        int *volatile pointer = &extra;
        int main(void) { printf("%d %d %d %d", old, &added ? added : 0, call ? call() : 0, pointer ? extra : 0); }""",
    )
    program = project.link_and_compare(main_object, newer_library, "-weak_library", optional_library)
    assert project.run(program).stdout == "1 2 3 4"
    optional_library.output_path.unlink()
    project.link_dylib("v", project.compile("old.c", "int old = 1;"))
    assert project.run(program).stdout == "1 0 0 0"


@parametrize_architectures()
def test_bundle_binds_to_its_bundle_loader(project):
    host = project.link_and_compare(
        project.compile(
            "host.c",
            PRINTF_DECLARATION
            + """
        #include <dlfcn.h>
        int base = 40;
        int main(void) { printf("%d", ((int (*)(void))dlsym(dlopen("./plugin.so", RTLD_NOW), "answer"))()); }""",
        )
    )
    plugin_object = project.compile("plugin.c", "extern int base; int answer(void) { return base + 2; }")
    project.link_and_compare("-bundle", "-bundle_loader", host, plugin_object, output_path="plugin.so")
    assert project.run(host).stdout == "42"


@parametrize_architectures(quick_on_x86_64=True)
def test_equal_literals_are_deduplicated(project):
    source = """
        typedef float four __attribute__((vector_size(16)));
        const char *text_N(void) { return "same"; }
        float sum_N(four v, double d, float f) {
          v *= (four){1.1f, 2.2f, 3.3f, 4.4f};
          return v[3] + v[0] + d * 1.234 + f * 5.6f;
        }"""
    objects = [project.compile(f"{name}.c", source.replace("N", name)) for name in "ab"]
    main_object = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        typedef float four __attribute__((vector_size(16)));
        const char *text_a(void), *text_b(void);
        float sum_a(four, double, float), sum_b(four, double, float);
        int main(void) {
          four v = {1, 1, 1, 1};
          printf("%d %.3f %.3f", text_a() == text_b(), sum_a(v, 1, 1), sum_b(v, 2, 0));
        }""",
    )
    assert project.link_and_run(main_object, *objects) == "1 12.334 7.968"
    assert project.run(project.link(main_object, *objects, "--no-deduplicate-strings")).stdout == "0 12.334 7.968"


@parametrize_architectures(quick_on_x86_64=True)
def test_dead_stripping_keeps_exactly_the_live_symbols(project):
    object_path = project.compile(
        "main.c",
        PRINTF_DECLARATION
        + """
        void never_defined(void);
        void dead(void) { never_defined(); }
        __attribute__((used)) static int marked;
        int required, live = 5, dead_data = 1;
        int main(void) { printf("%d", live); }""",
    )
    live_support_object = project.compile(
        "support.s",
        """
        .section __DATA,__notes,regular,live_support
        .p2align 3
        _note_on_note: .quad _note_on_main
        _note_on_main: .quad _main, _referenced_by_note
        _note_on_dead: .quad _dead
        .section __DATA,__retained,regular,no_dead_strip
        _in_retained_section: .quad 0
        .data
        _referenced_by_note: .long 1
        _whole: .long 1
        .alt_entry _inside
        _inside: .long 2
        .no_dead_strip _inside
        .subsections_via_symbols""",
    )
    program = project.link_and_compare(object_path, live_support_object, "-dead_strip", "-u", "_required")
    live_names = {"_main", "_live", "_marked", "_required", "_note_on_main", "_note_on_note", "_referenced_by_note"}
    live_names |= {"_in_retained_section", "_whole", "_inside", "__mh_execute_header", "_printf"}
    assert {name for name in read_symbols(program) if "dyld" not in name} == live_names
    assert project.run(program).stdout == "5"


@parametrize_architectures(quick_on_x86_64=True)
def test_got_loads_of_local_definitions_are_relaxed(project):
    main_object = project.compile("main.c", "extern int zero; int main(void) { return zero; }")
    program = project.link_and_compare(main_object, project.compile("zero.c", "int zero = 0;"))
    assert "__got" not in run_objdump(program, "-h")
    assert project.run(program, check=False).returncode == 0


def test_no_pie_executable_runs_without_rebases(tmp_path):
    project = CheckedProject(tmp_path, "x86_64", version="10.13")
    main_object = project.compile(
        "main.c", PRINTF_DECLARATION + 'char *text = "fixed"; int main(void) { printf("%s", text); }'
    )
    assert project.run(project.link(main_object, "-no_pie")).stdout == "fixed"
    assert "0x" not in run_objdump(project.directory / "a.out", "--rebase")


@parametrize_fixup_formats()
def test_selector_stubs_pass_their_selector(project):
    runtime_dylib = project.link_dylib(
        "objc",
        project.compile("objc.c", PRINTF_DECLARATION + 'void objc_msgSend(void *o, char *s) { printf("%s ", s); }'),
    )
    main_object = project.compile(
        "main.c",
        """
        void first(void) asm("_objc_msgSend$first"), second(void) asm("_objc_msgSend$with:and:");
        int main(void) { first(); second(); first(); }""",
    )
    stub_options = ["-objc_stubs_fast", "-objc_stubs_small"] if project.arch == "arm64" else ["-objc_stubs_fast"]
    for stub_option in stub_options:
        assert project.link_and_run(main_object, runtime_dylib, stub_option) == "first with:and: first "


@parametrize_architectures()
def test_data_in_code_and_function_starts_omit_dead_functions(project):
    function_template = (
        ".globl _{0}\n.p2align 2\n_{0}: ret\n.p2align 2\n.data_region jt32\n.long 1, 2\n.end_data_region\n"
    )
    object_path = project.compile(
        "code.s", function_template.format("dead") + function_template.format("main") + ".subsections_via_symbols"
    )
    program = project.link_and_compare(object_path, "-dead_strip")
    main_address = read_symbols(program)["_main"][0]
    data_in_code = run_objdump(program, "--data-in-code").split()
    assert data_in_code[-3:] == [f"{main_address % 2**32 + 4:#010x}", "8", "JUMP_TABLE32"]
    assert run_objdump(program, "--function-starts").split()[1:] == [f"{main_address:016x}"]


@parametrize_architectures()
def test_data_only_dylib_has_a_text_section_and_loads(project):
    library = project.link("-dylib", project.compile("lib.c", "int value = 4, *pointer = &value;"), "-dead_strip")
    assert "__text" in run_objdump(library, "-h")
    main_object = project.compile(
        "main.c", PRINTF_DECLARATION + 'extern int *pointer; int main(void) { printf("%d", *pointer); }'
    )
    assert project.run(project.link(main_object, library, output_path="main")).stdout == "4"
