"""Tests arm64_32, ARM and Thumb by emulating the linked programs and comparing them with ld64's and ld64.lld's."""

import pytest

from testkit import structure
from testkit.project import Project
from tests.linker.llvm_tools import run_llvm_tool

ARM_SUBTYPES = ["armv7", "armv7s", "armv7k", "armv6", "armv4t"]

MAIN_SOURCE = """
    #include <stdio.h>
    extern int counter, table[], missing __attribute__((weak_import));
    int twice(int), tail_call_main_object(int), dispatch(int), (*other_pointer(void))(int);
    __attribute__((weak)) int shared(int x) { return x + 100; }
    __attribute__((noinline)) int plus_one(int x) { return x + 1; }
    __attribute__((noinline)) int tail_call_other_object(int x) { return twice(x + 1); }
    __attribute__((noinline)) static int local(int x) { return x * 3; }
    int (*volatile pointers[])(int) = {twice, plus_one, local, shared};
    int (*volatile library_pointer)(const char *) = puts;
    int *volatile interior_pointer = &table[2];
    int tentative;
    static int started;
    __attribute__((constructor)) static void start(void) { started = pointers[1](8); }
    int main(void) {
        for (int i = 0; i < 4; i++) printf("%d ", pointers[i](5));
        printf("%d %d %d ", tail_call_other_object(1), tail_call_main_object(1), other_pointer()(4));
        tentative += counter;
        printf("%d %d %d %d %d ", *interior_pointer, table[1], tentative, dispatch(counter), started);
        library_pointer("done");
    }
"""
OTHER_SOURCE = """
    #include <stdio.h>
    int counter = 3, table[] = {10, 20, 30}, tentative, plus_one(int);
    static volatile char big[70000];
    __attribute__((weak)) int shared(int x) { return x + 100; }
    int twice(int x) { big[69000] = x; return big[69000] * 2; }
    int tail_call_main_object(int x) { return plus_one(shared(x)); }
    static int negate(int x) { return -x; }
    int (*other_pointer(void))(int) { return negate; }
    int dispatch(int x) {
        switch (x) {
        case 0: return puts("zero");
        case 1: return twice(x) + 7;
        case 2: return putchar('2');
        case 3: return plus_one(x) + 40;
        case 4: return printf("%d", x);
        default: return tentative;
        }
    }
"""
EXPECTED_OUTPUT = "10 6 15 105 4 102 -4 30 20 3 44 9 done\n"


def compile_mixed_objects(project, main_mode="-marm", other_mode="-mthumb", *flags):
    """Compile main.o and other.o in the instruction sets `main_mode` and `other_mode`, which arm64_32 ignores."""
    modes = ([], []) if project.arch == "arm64_32" else ([main_mode], [other_mode])
    return [
        project.compile("main.c", MAIN_SOURCE, "-O2", "-fcommon", *modes[0], *flags),
        project.compile("other.c", OTHER_SOURCE, "-O2", "-fcommon", *modes[1], *flags),
    ]


def diff_against_reference(project, linker, *arguments, **options):
    reference_options = structure.LD64_OPTIONS if linker == "ld64" else structure.LLD_OPTIONS
    reference_image = project.link(*arguments, *reference_options, linker=linker, output_path="reference")
    return structure.diff(
        project.link(*arguments, "-ignore_optimization_hints").output_path, reference_image.output_path, **options
    )


@pytest.mark.parametrize("arch", ARM_SUBTYPES)
@pytest.mark.parametrize("modes", [("-marm", "-mthumb"), ("-mthumb", "-marm")])
def test_mixed_arm_and_thumb_program_runs(tmp_path, arch, modes):
    project = Project(tmp_path, arch)
    objects = compile_mixed_objects(project, *modes)
    result = project.run(project.link(*objects))
    assert result.stdout == EXPECTED_OUTPUT
    assert "_printf" in result.bound_lazily or arch == "armv4t"  # armv4t's Thumb code calls through pointers.
    assert project.run(project.link(*objects, "-dead_strip", "-bind_at_load")).stdout == EXPECTED_OUTPUT


def test_arm64_32_program_runs(tmp_path):
    project = Project(tmp_path, "arm64_32")
    assert project.run(project.link(*compile_mixed_objects(project))).stdout == EXPECTED_OUTPUT


@pytest.mark.parametrize("arch", [*ARM_SUBTYPES[:3], "arm64_32"])
def test_image_structure_matches_ld64(tmp_path, arch):
    project = Project(tmp_path, arch)
    assert diff_against_reference(project, "ld64", *compile_mixed_objects(project, "-marm", "-mthumb", "-g")) == []


def test_arm64_32_differs_from_lld_only_where_ld64_does(tmp_path):
    project = Project(tmp_path, "arm64_32")
    # getchar adds a fourth lazy pointer, so that no padding separates the lazy pointers from __data.
    first_object = project.compile(
        "first.c", "int first_word = 77, getchar(void); int read(void) { return getchar(); }"
    )
    objects = [first_object, *compile_mixed_objects(project)]
    probelink_differences = diff_against_reference(project, "lld", *objects)
    ld64_output = project.link(*objects, *structure.LD64_OPTIONS, linker="ld64", output_path="ld64")
    assert structure.diff(tmp_path / "a.out", ld64_output.output_path) == []
    ld64_differences = structure.diff(ld64_output.output_path, tmp_path / "reference")
    assert {tuple(line.split()[:2]) for line in probelink_differences} <= {
        tuple(line.split()[:2]) for line in ld64_differences
    }
    # ld64.lld zeroes the first word of __data, and drops the unwind entries of functions that have frames.
    assert all(line.startswith(("data: _first_word", "unwind:")) for line in probelink_differences)
    assert all(line.endswith("reference has none") for line in probelink_differences if line.startswith("unwind:"))


@pytest.mark.parametrize("arch", [*ARM_SUBTYPES, "arm64_32"])
def test_relocatable_output_links_and_runs(tmp_path, arch):
    project = Project(tmp_path, arch)
    objects = compile_mixed_objects(project, *(("-mthumb", "-marm") if arch in ("armv7s", "armv6") else ()))
    merged_object = project.link("-r", *objects, output_path="merged.o")
    assert project.run(project.link(merged_object, "-dead_strip")).stdout == EXPECTED_OUTPUT
    assert (
        project.run(project.link(project.link("-r", "-x", merged_object, output_path="again.o"))).stdout
        == EXPECTED_OUTPUT
    )
    if arch not in ("armv6", "armv4t"):  # ld64 no longer supports these subtypes.
        assert project.run(project.link(merged_object, linker="ld64")).stdout == EXPECTED_OUTPUT
        ld64_output = project.link("-r", *objects, linker="ld64", output_path="apple.o")
        assert project.run(project.link(ld64_output)).stdout == EXPECTED_OUTPUT


INTERWORKING_ASSEMBLY = """
    .syntax unified
    .globl _main
    .thumb
    .thumb_func _main
    _main:  push {r4, lr}
            movs r0, #1
            bl _in_arm                              @ 1 + 2
            movw r4, :lower16:(_pointers - (Lpc + 4))
            movt r4, :upper16:(_pointers - (Lpc + 4))
    Lpc:    add r4, pc
            ldr r1, [r4]
            blx r1                                  @ + 4
            ldr r1, [r4, #4]
            blx r1                                  @ + 2
            ldr r1, [r4, #8]
            sub r1, #0x100
            ldr r1, [r1]
            add r0, r1                              @ + 16
            ldr r1, [r4, #12]
            add r1, r4
            blx r1                                  @ + 4
            bl _hop                                 @ + 4
            pop {r4, pc}
    .section __TEXT,__more,regular,pure_instructions
    .arm
    .p2align 2
    _in_arm: add r0, r0, #2
            bx lr
    .thumb
    .thumb_func _in_thumb
    _in_thumb: adds r0, #4
            bx lr
    .section __TEXT,__third,regular,pure_instructions
    .arm
    .p2align 2
    _hop:   b _in_thumb
    .data
    .p2align 2
    _value: .long 16
    _pointers: .long _in_thumb, _in_arm, _value + 0x100, _in_thumb - _pointers
"""


@pytest.mark.parametrize("final_directive", ["", ".subsections_via_symbols"])
def test_local_and_scattered_relocations_between_arm_and_thumb(tmp_path, final_directive):
    project = Project(tmp_path, "armv7")
    preceding_object = project.compile("before.c", "int data = 1; int code(void) { return data; }")
    object_path = project.compile("code.s", INTERWORKING_ASSEMBLY + final_directive)
    merged_object = project.link("-r", preceding_object, object_path, output_path="merged.o")
    for inputs in ([preceding_object, object_path], [merged_object]):
        assert project.run(project.link(*inputs, "-dead_strip"), check=False).returncode == 33


@pytest.mark.parametrize("arch", ["armv7", "armv6"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_absolute_addresses_require_no_pie(tmp_path, arch, is_merged):
    project = Project(tmp_path, arch)
    objects = compile_mixed_objects(project, "-mthumb", "-marm", "-mdynamic-no-pic")
    objects = [project.link("-r", *objects, output_path="merged.o")] if is_merged else objects
    assert project.run(project.link(*objects, "-no_pie")).stdout == EXPECTED_OUTPUT
    assert "linking with -no_pie" in project.link(*objects).stderr
    pie_result = project.link(*objects, "-pie", check=False)
    assert pie_result.returncode == 1
    assert "-fPIC" in pie_result.stderr or "read-only" in pie_result.stderr


@pytest.mark.parametrize("arch", ["armv7", "armv7k", "arm64_32"])
def test_thread_locals_resolve_within_an_image_and_across_dylibs(tmp_path, arch):
    project = Project(tmp_path, arch)
    object_path = project.compile(
        "lib.c", "__thread int shared = 5; int value = 6; int get(void) { return shared; }", "-O2"
    )
    library = project.link(
        "-dylib", object_path, "-install_name", "@executable_path/lib.dylib", output_path="lib.dylib"
    )
    sibling_object = project.compile("near.c", "__thread int near = 4;")
    source = """
        #include <stdio.h>
        extern __thread int shared, near;
        extern int value, get(void);
        static __thread volatile int file_local = 2, zero;
        int main(void) { shared += file_local + zero; printf("%d %d %d\\n", get(), near, value); }
    """
    main_object = project.compile("main.c", source, "-O2")
    assert project.run(project.link(main_object, sibling_object, library)).stdout == "7 4 6\n"
    merged_object = project.link("-r", main_object, sibling_object, output_path="merged.o")
    for linker in ("probelink", "ld64"):
        assert project.run(project.link(merged_object, library, linker=linker)).stdout == "7 4 6\n"
    assert diff_against_reference(project, "ld64", main_object, sibling_object, library) == []


@pytest.mark.parametrize(("arch", "padding_mib"), [("armv7", 36), ("armv6", 8)])
def test_out_of_range_branches_get_thunks(tmp_path, arch, padding_mib):
    project = Project(tmp_path, arch)
    main_object, other_object = compile_mixed_objects(project)
    padding = "".join(f"_pad{index}: .space 0x100000\n" for index in range(padding_mib))
    padding_object = project.compile("far.s", padding + ".subsections_via_symbols")
    for inputs in ([main_object, padding_object, other_object], [other_object, padding_object, main_object]):
        program = project.link(*inputs)
        assert project.run(program).stdout == EXPECTED_OUTPUT
        assert "_plus_one.island" in run_llvm_tool("llvm-nm", program.output_path).stdout


def test_external_branch_at_a_large_object_offset_resolves(tmp_path):
    """An external branch encodes its displacement to address 0, which wraps if it exceeds the branch range."""
    project = Project(tmp_path, "armv7")
    padding = "".join(f"_pad{index}: .space 0x100000\n" for index in range(17))
    padding_object = project.compile("far.s", padding + ".subsections_via_symbols")
    caller_object = project.compile(
        "call.s", ".globl _main\n.thumb\n.thumb_func _main\n_main: b.w _answer\n.subsections_via_symbols"
    )
    callee_object = project.compile("answer.c", "int answer(void) { return 42; }")
    merged_object = project.link("-r", padding_object, caller_object, output_path="merged.o")
    assert project.run(project.link(merged_object, callee_object, "-dead_strip"), check=False).returncode == 42


EXCEPTION_SOURCE = """
    void may_throw(), note(int);
    struct Guard { ~Guard() { note(1); } };
    int catches() { try { Guard guard; may_throw(); } catch (int code) { return code; } return 0; }
    inline __attribute__((noinline)) void cleans_up() { Guard guard; may_throw(); }
    int frame(int size) { volatile char *bytes = (char *)__builtin_alloca(size); cleans_up(); return bytes[0]; }
"""


@pytest.mark.parametrize("arch", ["armv7k", "arm64_32", "armv7"])
@pytest.mark.parametrize("flags", [[], ["-femit-dwarf-unwind=always"]])
def test_unwind_info_matches_ld64(tmp_path, arch, flags):
    project = Project(tmp_path, arch)
    object_path = project.compile("throws.cpp", EXCEPTION_SOURCE, "-O1", *flags)
    options = "-dylib", "-install_name", "lib", "-undefined", "dynamic_lookup"
    assert diff_against_reference(project, "ld64", object_path, *options) == []
    merged_object = project.link("-r", "-keep_private_externs", object_path, output_path="merged.o")
    for linker in ("probelink", "ld64"):
        relinked_image = project.link(
            merged_object, *options, *structure.LD64_OPTIONS, linker=linker, output_path="again"
        )
        assert structure.diff(relinked_image.output_path, tmp_path / "reference") == []


@pytest.mark.parametrize(
    ("object_arch", "target_arch"), [("armv7s", "armv7"), ("armv7", "armv6"), ("armv7k", "armv7s")]
)
def test_incompatible_cpu_subtype_is_rejected(tmp_path, object_arch, target_arch):
    object_path = Project(tmp_path, object_arch, "ios").compile("main.c", "int main(void) {}")
    result = Project(tmp_path, target_arch).link(object_path, check=False)
    assert result.returncode == 1
    assert (
        f"main.o: architecture {object_arch} is incompatible with the target architecture {target_arch}"
        in result.stderr
    )


def test_older_cpu_subtype_is_accepted(tmp_path):
    project = Project(tmp_path, "armv7s")
    assert project.run(project.link(*compile_mixed_objects(Project(tmp_path, "armv6")))).stdout == EXPECTED_OUTPUT
