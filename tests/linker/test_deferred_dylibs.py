"""Tests of the dylibs that dyld initializes (-delay-l) or loads (-lazy-l) at their first use."""

import re

import pytest

from testkit.loader import deferred
from testkit.loader.image import Image, LoadError
from tests.linker.dylib_inputs import compile_client, write_public_stub, write_stub
from tests.linker.llvm_tools import read_symbol_addresses, read_symbols
from tests.linker.support import PRINTF_DECLARATION, CheckedProject

DEFERRALS = ["delay", "lazy"]
LIBRARY_SOURCE = r"""
    int value, usleep(unsigned);
    _Thread_local int local_value = 3;
    __attribute__((constructor)) static void initialize(void) {
        usleep(20000);
        printf("initialize %s %.1f\n", NAME, 0.5);
        value = 40;
    }
    double add(int a, int b, int c, int d, int e, int f, double x, double y) {
        return value + a + b + c + d + e + f + x * y;
    }
"""
MAIN_SOURCE = r"""
    #include <pthread.h>
    double call_add(int, int, int, int, int, int, double, double);
    double got_add(int, int, int, int, int, int, double, double);
    extern int data_value, threads_value;
    extern _Thread_local int tls_local_value;
    __attribute__((noinline)) int read_in_leaf(void) { return data_value; }
    void *read_in_thread(void *unused) { return (void *)(long)threads_value; }
    int main(void) {
        printf("main\n");
        for (int i = 0; i < 2; i++) printf("%.1f\n", call_add(1, 2, 3, 4, 5, 6, 1.5, 3));
        for (int i = 0; i < 2; i++) printf("%d\n", read_in_leaf());
        double (*volatile pointer)(int, int, int, int, int, int, double, double) = got_add;
        printf("%.1f\n", pointer(1, 0, 0, 0, 0, 0, 2, 2));
        printf("%d\n", tls_local_value);
        pthread_t threads[4];
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, read_in_thread, 0);
        long sum = 0;
        for (int i = 0; i < 4; i++) { void *result; pthread_join(threads[i], &result); sum += (long)result; }
        printf("%ld\n", sum);
    }
"""
EXPECTED_RESULTS = {"call": "65.5\n65.5", "data": "40\n40", "got": "45.0", "tls": "3", "threads": "160"}


def create_project(directory, arch="arm64", version="27.0"):
    return CheckedProject(directory, arch, version=version)


def link_library(project, name, *inputs):
    install_name = f"@rpath/lib{name}.dylib"
    return project.link("-dylib", "-install_name", install_name, *inputs, output_path=f"lib{name}.dylib")


def build_library(project, name):
    """Build a dylib whose initializer prints `name`, and whose symbols start with `name`."""
    macros = [f'-DNAME="{name}"', *(f"-D{symbol}={name}_{symbol}" for symbol in ("value", "local_value", "add"))]
    return link_library(project, name, project.compile(f"{name}.c", PRINTF_DECLARATION + LIBRARY_SOURCE, *macros))


def link_program(project, deferral, names, *arguments):
    return project.link(*arguments, "-L.", "-rpath", "@loader_path", *(f"-{deferral}-l{name}" for name in names))


@pytest.mark.parametrize("arch", ["arm64", "arm64e", "x86_64"])
def test_initializer_runs_once_at_the_first_call_load_or_thread_local_access(tmp_path, arch):
    project, names = create_project(tmp_path, arch), [*EXPECTED_RESULTS, "unused"]
    for name in names:
        build_library(project, name)
    main = project.compile("main.c", PRINTF_DECLARATION + MAIN_SOURCE, "-O2")
    expected = "main\n" + "".join(f"initialize {name} 0.5\n{result}\n" for name, result in EXPECTED_RESULTS.items())
    classic_options = [] if arch == "arm64e" else ["-no_fixup_chains"]
    assert project.run(link_program(project, "delay", names, main, *classic_options)).stdout == expected
    image = link_program(project, "lazy", names, main, "-dead_strip", "--icf=all")
    assert project.run(image).stdout == expected
    assert [dependency.short_name for dependency in Image(image).dependencies] == ["libSystem"]
    assert not any(name.endswith(("_value", "_add")) for name in read_symbols(image))


def generate_x86_64_register_test():
    """Return a function that copies its registers from its first argument, uses `value`, and saves them again."""
    general_registers = ["rax", "rbx", "rcx", "rdx", "rsi", "rbp", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"]
    loads = [f"movq {8 * index}(%rdi), %{register}" for index, register in enumerate(general_registers)]
    loads += [f"vmovdqu {256 + 32 * index}(%rdi), %ymm{index}" for index in range(16)]
    stores = [re.sub(r"(\w+) (\d+)\(%rdi\), (.*)", r"\1 \3, 1024+\2(%rdi)", load) for load in loads]
    callee_saved = ["rbx", "rbp", "r12", "r13", "r14", "r15"]
    return [
        *[f"pushq %{register}" for register in callee_saved],
        *["movq 128(%rdi), %rax", "movq %rax, -128(%rsp)", "movq %rax, -8(%rsp)", *loads, "stc"],
        *["movq _value@GOTPCREL(%rip), %r11", "setc 1024+136(%rdi)"],
        *["movq 72(%rdi), %r11", *stores, "movq -128(%rsp), %rax", "andq -8(%rsp), %rax", "movq %rax, 1024+128(%rdi)"],
        *[f"popq %{register}" for register in reversed(callee_saved)],
        "ret",
    ]


def generate_arm64_register_test():
    loads = [f"ldr x{index}, [x0, #{8 * index}]" for index in (*range(1, 9), *range(10, 18), 30)]
    loads += [f"ldr q{index}, [x0, #{256 + 16 * index}]" for index in range(32)]
    stores = [load.replace("ldr", "str").replace("#", "#1024+") for load in loads]
    return [
        *["str x30, [x0, #2040]", "ldr x1, [x0, #152]", "stur x1, [sp, #-128]", "stur x1, [sp, #-8]", *loads],
        *["cmp x0, x0", "adrp x9, _value@GOTPAGE", "ldr x9, [x9, _value@GOTPAGEOFF]", "cset w9, eq", *stores],
        *["strb w9, [x0, #1024+160]", "ldur x1, [sp, #-128]", "ldur x2, [sp, #-8]", "and x1, x1, x2"],
        *["str x1, [x0, #1024+152]", "ldr x30, [x0, #2040]", "ret"],
    ]


# For each architecture: the test function, an initializer that clobbers the caller-saved registers, and the number of
# bytes that the function copies. The copy includes a word from the red zone, and a byte with the value 1 for a flag.
REGISTER_TESTS = {
    "x86_64": (
        generate_x86_64_register_test(),
        [
            "vzeroall",
            *(f"xorq %{name}, %{name}" for name in ["rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11"]),
            "ret",
        ],
        14 * 8 + 16 * 32 + 8 + 1,
    ),
    "arm64": (
        generate_arm64_register_test(),
        [
            *(f"movi v{index}.2d, #0" for index in (*range(8), *range(16, 32))),
            *(f"fmov d{index}, d{index}" for index in range(8, 16)),
            *(f"mov x{index}, #0" for index in range(18)),
            *("cmp x0, #1", "ret"),
        ],
        17 * 8 + 32 * 16 + 8 + 1,
    ),
}
REGISTER_TEST_MAIN = r"""
    void copy_registers(unsigned char *);
    _Alignas(16) unsigned char state[2048];
    int main(void) {
        int equal_count = 0;
        for (int i = 0; i < 1016; i++) state[i] = i == FLAG_OFFSET ? 1 : 2 + i % 251;
        copy_registers(state);
        for (int i = 0; i < 1016; i++) equal_count += state[i] == state[1024 + i];
        printf("%d\n", equal_count);
    }
"""


def compile_function(project, name, instructions, *other_lines):
    lines = [f".globl _{name}", ".p2align 2", f"_{name}:", *instructions, *other_lines, ".subsections_via_symbols"]
    return project.compile(f"{name}.s", "\n".join(lines))


@pytest.mark.parametrize("arch", REGISTER_TESTS)
def test_first_use_preserves_registers_flags_and_the_red_zone(tmp_path, arch):
    project, (test_code, clobber_code, expected_count) = create_project(tmp_path, arch), REGISTER_TESTS[arch]
    data = [".mod_init_func", ".p2align 3", ".quad _clobber", ".data", ".globl _value", "_value: .quad 0"]
    link_library(project, "clobber", compile_function(project, "clobber", clobber_code, *data))
    flag_macro = f"-DFLAG_OFFSET={136 if arch == 'x86_64' else 160}"
    objects = [
        project.compile("main.c", PRINTF_DECLARATION + REGISTER_TEST_MAIN, flag_macro),
        compile_function(project, "copy_registers", test_code),
    ]
    for deferral in DEFERRALS:
        assert project.run(link_program(project, deferral, ["clobber"], *objects)).stdout == f"{expected_count}\n"


def test_every_x86_64_instruction_with_a_got_operand_activates_the_dylib(tmp_path):
    project = create_project(tmp_path, "x86_64")
    source = "int value; __attribute__((constructor)) void start(void) { value = 9; } int get(void) { return value; }"
    link_library(project, "value", project.compile("value.c", source))
    load_result = ["movl (%rax), %eax", "ret"]
    for instructions in (
        ["pushq %rax", "callq *_get@GOTPCREL(%rip)", "popq %rcx", "ret"],
        ["jmpq *_get@GOTPCREL(%rip)"],
        ["pushq _value@GOTPCREL(%rip)", "popq %rax", *load_result],
        ["movhps _value@GOTPCREL(%rip), %xmm9", "pextrq $1, %xmm9, %rax", *load_result],
        ["cmpq $0, _value@GOTPCREL(%rip)", "movl $0, %eax", "je 1f", "movl $9, %eax", "1: ret"],
    ):
        main = compile_function(project, "main", instructions)
        assert project.run(link_program(project, "lazy", ["value"], main), check=False).returncode == 9, instructions


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_class_reference_activates_the_dylib_and_exceptions_pass_through_its_function(tmp_path, arch):
    project = create_project(tmp_path, arch)
    library_source = r"""
        long class_data __asm("_OBJC_CLASS_$_Kit");
        __attribute__((constructor)) void start(void) { class_data = 5; }
    """
    library_object = project.compile("kit.c", library_source)
    link_library(project, "kit", library_object)
    runtime = link_library(project, "objc", project.compile("objc.c", "long objc_msgSend(long *p) { return *p; }"))
    interface = "__attribute__((objc_root_class)) @interface Kit + (Class)class; @end\n"
    objects = [
        project.compile(f"{name}.m", interface + f"long {name}(void) {{ return (long)[Kit class]; }}", "-O1")
        for name in ("first", "second")
    ]
    main_source = """
        extern "C" long first(), second(), class_data __asm("_OBJC_CLASS_$_Kit");
        __attribute__((noinline)) void fail(long sum) { throw sum + class_data; }
        int main() { try { fail(second() + first()); } catch (long sum) { return sum; } }
    """
    objects += [project.compile("main.cpp", main_source, "-O1"), runtime, project.get_libcxx()]
    for deferral in DEFERRALS:
        assert project.run(link_program(project, deferral, ["kit"], *objects), check=False).returncode == 15


def test_weak_imports_may_be_missing_and_a_lazy_dylib_is_needed_only_when_it_is_used(tmp_path):
    project = create_project(tmp_path, "x86_64")
    required = project.compile("required.c", "int required(void) { return 4; }")
    optional = project.compile("optional.c", "int optional(void) { return 10; }")
    source = """
        int required(void), optional(void) __attribute__((weak_import));
        int main(int argc, char **argv) { return (optional ? optional() : 1) + (argc > 1 ? required() : 0); }
    """
    main = project.compile("main.c", source, "-O1")
    for deferral in DEFERRALS:
        library = link_library(project, "kit", required, optional)
        image = link_program(project, deferral, ["kit"], main)
        assert project.run(image, "x", check=False).returncode == 14
        link_library(project, "kit", required)
        assert project.run(image, "x", check=False).returncode == 5
    library.output_path.unlink()
    assert project.run(image, check=False).returncode == 1
    with pytest.raises(LoadError, match=r"lazy load of @rpath/libkit\.dylib failed"):
        project.run(image, "x")


def compile_caller(project, *names):
    declarations = "".join(f"int {name}(void);" for name in names)
    return project.compile(
        "caller.c", f"{declarations} int run(void) {{ return {'+'.join(f'{name}()' for name in names)}; }}"
    )


def test_load_commands_record_the_deferral_of_libraries_frameworks_and_their_reexports(tmp_path):
    project = create_project(tmp_path)
    for name in ("own", "shared"):
        write_public_stub(project, name, [f"_{name}"])
    write_stub(
        project,
        "Kit.framework/Kit.tbd",
        ["_kit"],
        "/opt/Kit",
        reexports=["/usr/lib/libown.dylib", "/usr/lib/libshared.dylib"],
    )
    write_stub(project, "regular", [], reexports=["/usr/lib/libshared.dylib"])
    for name in ("weak", "upward"):
        write_stub(project, name, [f"_{name}"])
    caller = compile_caller(project, "kit", "own", "shared", "weak", "upward")
    arguments = ["-dylib", caller, "-L.", "-F.", "-lregular", "-weak-lweak", "-upward-lupward"]

    def link_deferred(deferral):
        options = f"-{deferral}_framework Kit -{deferral}_library libweak.tbd -{deferral}-lupward"
        return Image(project.link(*arguments, *options.split()))

    image = link_deferred("delay")
    assert deferred.read_dylib_use_flags(image) == {
        "/opt/Kit": 8,
        "/usr/lib/libown.dylib": 8,
        "/opt/libweak.dylib": 9,
        "/opt/libupward.dylib": 12,
    }
    assert {name for name in read_symbols(image.path) if name.startswith("_dlopenHelper$")} == {
        f"_dlopenHelper${name}" for name in ("Kit", "libweak.dylib", "libupward.dylib")
    }
    image = link_deferred("lazy")
    assert [dependency.short_name for dependency in image.dependencies] == ["libregular", "libSystem", "libshared"]
    assert {
        dylib.install_name: ([slot.symbol for slot in dylib.slots], dylib.may_be_missing)
        for dylib in deferred.read_lazy_dylibs(image)
    } == {
        "/opt/Kit": (["_kit"], False),
        "/usr/lib/libown.dylib": (["_own"], False),
        "/opt/libweak.dylib": (["_weak"], True),
        "/opt/libupward.dylib": (["_upward"], False),
    }


def test_lazy_dylib_of_arm64_32_has_a_chain_of_32_bit_pointers(tmp_path):
    project = create_project(tmp_path, "arm64_32")
    link_library(
        project, "kit", project.compile("kit.c", "int first(void) { return 1; } int second(void) { return 2; }")
    )
    image = link_program(project, "lazy", ["kit"], "-dylib", compile_caller(project, "first", "second"))
    [dylib] = deferred.read_lazy_dylibs(Image(image))
    start = read_symbol_addresses(image)["_lazyGOT$libkit.dylib"]
    assert [slot[:2] for slot in dylib.slots] == [(start, "_first"), (start + 4, "_second")]


def test_load_helper_follows_its_caller_so_that_it_needs_no_thunk(tmp_path):
    project = create_project(tmp_path)
    write_stub(project, "kit", ["_value"])
    source = (
        "extern int value; int first(void) { return value; } int second(void) { return value + 1; } void last(void) {}"
    )
    arguments = ["-dylib", project.compile("a.c", source, "-O1"), "-order_file", project.write_file("order", "_second")]
    symbols = Image(link_program(project, "delay", ["kit"], *arguments)).symbols
    assert [name for _, name in symbols][:5] == ["_second", "_value$loadHelper", "_first", "_value$loadHelper", "_last"]


@pytest.mark.parametrize(
    ("version", "options", "expected_warning"),
    [
        ("14.6", "-delay-lkit", "is not delayed: that requires a deployment target of macOS 15"),
        ("26.4", "-lazy-lkit", "is not loaded lazily: that requires a deployment target of macOS 27"),
        ("27.0", "-lazy-lkit -flat_namespace", "is not loaded lazily: with -flat_namespace"),
    ],
)
def test_dylib_is_linked_regularly_if_dyld_could_not_defer_it(tmp_path, version, options, expected_warning):
    project = create_project(tmp_path, version=version)
    write_stub(project, "kit", ["_value"])
    arguments = ["-dylib", "-L.", compile_client(project, "_value")]
    expected = project.link(*arguments, "-lkit", *options.split()[1:]).output_path.read_bytes()
    result = project.link(*arguments, *options.split())
    assert f"/opt/libkit.dylib {expected_warning}" in result.stderr
    assert result.output_path.read_bytes() == expected


def test_use_that_cannot_activate_the_dylib_is_an_error(tmp_path):
    project = create_project(tmp_path)
    write_stub(project, "kit", ["_value", "_main", "___gcc_personality_v0"])
    pointer, caller = compile_client(project, "_value"), compile_caller(project, "value")
    unwinder = compile_function(
        project, "f", [".cfi_startproc", ".cfi_personality 155, ___gcc_personality_v0", "ret", ".cfi_endproc"]
    )
    for arguments, expected_error in (
        (
            ["-dylib", pointer, "-delay-lkit"],
            r"client\.o: .*value is neither a call nor a GOT load, so /opt/libkit.dylib cannot be delayed",
        ),
        (["-dylib", unwinder, "-lazy-lkit"], "personality.*cannot be loaded lazily"),
        ([caller, "-lazy-lkit"], "main is the entry point, so"),
        (["-dylib", caller, "-lazy-lkit", "-exported_symbol", "_value"], "value is re-exported, so"),
        (["-dylib", caller, "-delay-lkit", "-reexport-lkit"], "libkit.dylib is re-exported, so"),
        (["-dylib", caller, "-delay-lkit", "-lazy-lkit"], "cannot be both delayed and loaded lazily"),
        (["-dylib", caller, "-lkit", "-delay-lSystem"], "dlopen is the function that activates"),
        (["-dylib", caller, "-lazy-lkit", "-assert-weak-lkit"], "value is not a weak import"),
    ):
        assert re.search(expected_error, project.get_link_error("-L.", *arguments))
    project.link("-dylib", "-L.", pointer, caller, "-delay-lkit", "-dead_strip", "-exported_symbol", "_run")


def test_reexport_flag_of_a_dylib_use_command_is_followed(tmp_path):
    project = create_project(tmp_path, "x86_64")
    link_library(project, "child", project.compile("child.c", "int child(void) { return 6; }"))
    parent = link_library(project, "parent", project.compile("parent.c", "int parent;"), "-L.", "-delay-lchild")
    contents, name = parent.output_path.read_bytes(), b"@rpath/libchild.dylib"
    main = project.compile("main.c", "int child(void); int main(void) { return child(); }")
    assert "undefined symbol" in project.get_link_error(main, parent)
    parent.output_path.write_bytes(
        contents.replace(b"\x08\0\0\0" + name, b"\x06\0\0\0" + name)
    )  # re-exported and upward
    assert [bind[1:3] for bind in Image(project.link(main, parent)).binds] == [("libparent", "_child")]


def test_previous_library_of_a_moved_symbol_is_deferred_unless_it_is_linked_regularly(tmp_path):
    project = create_project(tmp_path)
    write_stub(project, "kit", ["_moved", "$ld$previous$/opt/libold.dylib$$1$1.0$28.0$_moved$"])
    write_stub(project, "old", [])
    arguments = ["-dylib", "-L.", compile_caller(project, "moved"), "-delay-lkit"]
    assert deferred.read_dylib_use_flags(Image(project.link(*arguments))) == {"/opt/libold.dylib": 8}
    assert deferred.read_dylib_use_flags(Image(project.link(*arguments, "-lold"))) == {}


def test_delayed_weak_definition_causes_a_warning(tmp_path):
    project = create_project(tmp_path)
    link_library(project, "kit", project.compile("kit.c", "__attribute__((weak)) int value(void) { return 1; }"))
    result = link_program(project, "delay", ["kit"], "-dylib", compile_caller(project, "value"))
    assert "dyld may initialize @rpath/libkit.dylib at launch" in result.stderr
