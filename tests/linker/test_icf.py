"""Tests identical code folding (--icf): which atoms fold, which must not, and that folded programs run."""

import random
import re

import pytest

from probelink.columns.arrays import pack_i32s
from probelink.linker.optimize.icf.refinement import refine_partition
from testkit import loader, tools
from testkit.image_checks import expect_violations
from testkit.project import Project
from testkit.workloads import build_workload
from tests.linker.fuzzing import get_fuzz_run_count
from tests.linker.llvm_tools import read_symbol_addresses, run_llvm_tool, run_objdump
from tests.linker.support import link_workload, link_workload_with_lld

ARCHITECTURES = ["arm64", "x86_64"]
DYNAMIC_LOOKUP_DYLIB = "-dylib", "-undefined", "dynamic_lookup"


def find_folded_groups(image):
    """Return each group of symbols in `image` that share an address, as a string of sorted names."""
    groups = {}
    for name, address in read_symbol_addresses(image).items():
        groups.setdefault(address, []).append(name.removeprefix("_"))
    return sorted(" ".join(sorted(names)) for names in groups.values() if len(names) > 1)


def assemble_functions(project, bodies, trailer=""):
    """Assemble a global function for each entry of `bodies`, then `trailer`. A "|" separates instructions."""
    source = "".join(f".globl _{name}\n.p2align 2\n_{name}:\n{body}\n" for name, body in bodies.items())
    return project.compile("code.s", f"{source.replace('|', '\n')}{trailer}\n.subsections_via_symbols")


def link_and_find_folded_groups(project, *inputs):
    return find_folded_groups(project.link(*DYNAMIC_LOOKUP_DYLIB, "--icf=all", *inputs))


RECURSIVE_SOURCE = """
    int printf(const char *, ...);
    #define F __attribute__((noinline)) static int
    #define PAIR(even, odd, base) F odd(int); \\
        F even(int n) { return n ? odd(n - 1) + 1 : 0; } F odd(int n) { return n ? even(n - 1) * 2 : base; }
    PAIR(a1, b1, 5) PAIR(a2, b2, 5) PAIR(a3, b3, 6)
    F hello1(void) { return printf("hello "); }
    F hello2(void) { return printf("hello "); }
    F other(void) { return printf("other "); }
    int main(void) { hello1(), hello2(), other(); printf("%d %d %d", a1(3), a2(3), a3(3)); }
"""


@pytest.mark.parametrize(
    ("arch", "flags"), [("arm64", ()), ("x86_64", ()), ("arm64_32", ()), ("armv7", ("-mthumb",)), ("armv7", ("-marm",))]
)
def test_call_cycles_fold_only_if_identical(tmp_path, arch, flags):
    project = Project(tmp_path, arch)
    image = project.link(project.compile("a.c", RECURSIVE_SOURCE, *flags), "--icf=all")
    assert find_folded_groups(image) == ["a1 a2", "b1 b2", "hello1 hello2"]
    assert project.run(image).stdout == "hello hello other 13 13 15"


@pytest.mark.quick
def test_last_icf_option_takes_precedence(tmp_path):
    project = Project(tmp_path)
    code = assemble_functions(project, {"f": "ret", "g": "ret"})
    for options in ([], ["--icf=all", "-no_deduplicate"], ["--icf=all", "--icf=none"]):
        assert find_folded_groups(project.link(code, "-dylib", *options)) == []
    assert find_folded_groups(project.link(code, "-dylib", "-no_deduplicate", "--icf=all")) == ["f g"]
    assert "'some' is not one of" in project.link(code, "-dylib", "--icf=some", check=False).stderr


@pytest.mark.parametrize("visibility", [".globl", ".private_extern"])
def test_offsets_into_an_unsplit_section_prevent_folding(tmp_path, visibility):
    project = Project(tmp_path, "x86_64")
    data_object = project.compile("data.s", f".data\n{visibility} _a\n{visibility} _b\n_a: .long 1\n_b: .long 2")
    bodies = {
        "f": "movl _a(%rip), %eax|subl _b(%rip), %eax|ret",
        "g": "movl _b(%rip), %eax|subl _a(%rip), %eax|ret",
        "h": "movl _a(%rip), %eax|subl _a+4(%rip), %eax|ret",
        "i": "movl _a(%rip), %eax|subl _b+4(%rip), %eax|ret",
    }
    assert link_and_find_folded_groups(project, assemble_functions(project, bodies), data_object) == ["f h"]


@pytest.mark.quick
def test_different_addends_or_relocation_types_prevent_folding(tmp_path):
    project = Project(tmp_path)
    bodies = {
        "f": "adrp x0, _v@PAGE+8|ret",
        "g": "adrp x0, _v@PAGE+8|ret",
        "larger_addend": "adrp x0, _v@PAGE+16|ret",
        "plain": "adrp x0, _v@PAGE|ret",
        "slot": "adrp x0, _v@GOTPAGE|ret",
        "one": "b _import1",
        "two": "b _import2",
    }
    code = assemble_functions(project, bodies, ".data\n.globl _v\n_v: .space 32")
    assert link_and_find_folded_groups(project, code) == ["f g"]


@pytest.mark.parametrize("binding", ["weak", "-interposable", "-flat_namespace", "fixed"])
def test_callers_of_dynamically_bound_targets_are_not_folded(tmp_path, binding):
    project = Project(tmp_path)
    weak_directives = ".weak_definition _x\n.weak_definition _y" if binding == "weak" else ""
    code = assemble_functions(project, {"x": "ret", "y": "ret", "f": "b _x", "g": "b _y"}, weak_directives)
    options = [binding] if binding.startswith("-") else []
    assert link_and_find_folded_groups(project, code, *options) == (["f g", "x y"] if binding == "fixed" else ["x y"])


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("escape", ["", ".cfi_escape 0x2e, 0"], ids=["compact", "dwarf"])
def test_different_unwind_info_prevents_folding(tmp_path, arch, escape):
    def format_body(personality="_p", lsda="same1", rule=""):
        prologue = f".cfi_startproc|.cfi_personality 155, {personality}|.cfi_lsda 16, _{lsda}"
        return f"{prologue}|nop|{escape}|{rule}|ret|.cfi_endproc"

    project = Project(tmp_path, arch)
    bodies = {
        "f": format_body(),
        "g": format_body(lsda="same2"),
        "personality": format_body(personality="_q"),
        "table": format_body(lsda="other"),
        "frame": format_body(rule=".cfi_def_cfa_offset 32"),
        "no_unwind_info": "nop|ret",
    }
    lsda_section = ".section __TEXT,__gcc_except_tab\n_same1: .long 1\n_same2: .long 1\n_other: .long 2"
    code = assemble_functions(project, bodies, lsda_section)
    assert link_and_find_folded_groups(project, code) == ["f g", "same1 same2"]


def test_folded_function_has_the_largest_alignment(tmp_path):
    project = Project(tmp_path)
    first_object = assemble_functions(project, {"pad": "nop|ret", "f": "ret"})
    second_object = project.compile("b.s", ".globl _g\n.p2align 8\n_g: ret\n.subsections_via_symbols")
    symbol_addresses = read_symbol_addresses(project.link(first_object, second_object, "-dylib", "--icf=all"))
    assert symbol_addresses["_f"] == symbol_addresses["_g"] and symbol_addresses["_g"] % 256 == 0


@expect_violations("code-protection")
def test_section_data_in_code_and_writability_prevent_folding(tmp_path):
    project = Project(tmp_path)
    body_with_data = "ret|.data_region|.long 0xd503201f|.end_data_region"
    other_sections = """
        .section __TEXT,__other,regular,pure_instructions
        _other_section: ret\nnop
        .section __DATA,__patched,regular,pure_instructions
        _w1: ret\n_w2: ret
        .const
        _c1: .long 1\n_c2: .long 1
    """
    code = assemble_functions(project, {"f": body_with_data, "g": body_with_data, "code": "ret|nop"}, other_sections)
    image = project.link(code, "-dylib", "--icf=all")
    assert find_folded_groups(image) == ["f g"]
    entries = run_objdump(image, "--data-in-code")
    entry_addresses = [int(offset, 16) for offset in re.findall(r"(0x\w+) +4 DATA", entries)]
    assert entry_addresses == [read_symbol_addresses(image)["_f"] + 4]


def test_arm_and_thumb_functions_with_equal_bytes_are_not_folded(tmp_path):
    project = Project(tmp_path, "armv7")
    thumb_functions = "".join(f".thumb_func _{name}\n_{name}: .long 0x47704770\n" for name in "tu")
    code = assemble_functions(project, {"a": ".long 0x47704770", "b": ".long 0x47704770"}, f".thumb\n{thumb_functions}")
    assert link_and_find_folded_groups(project, code) == ["a b", "t u"]
    assert "use --icf=safe" in project.link(code, "-dylib", "--icf=safe_thunks", check=False).stderr


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_functions_with_dtrace_sites_are_not_folded(tmp_path, arch):
    project = Project(tmp_path, arch)
    project.write_file("app.d", "provider app { probe start(); probe stop(); };")
    tools.run_probelink("dtrace", "-h", "-s", "app.d", "-o", "app.h", cwd=tmp_path)
    source = """
        #include "app.h"
        void start(void) { APP_START(); }
        void start_too(void) { APP_START(); }
        void stop(void) { APP_STOP(); }
        void calls_start(void) { start(); }
        void calls_stop(void) { stop(); }
    """
    image = project.link(project.compile("a.c", source), "-dylib", "--icf=all")
    assert find_folded_groups(image) == []
    probe_listing = tools.run_probelink("dtrace", "list", image).stdout
    assert "start_too" in probe_listing and "stop" in probe_listing


ADDRESS_COMPARISON_SOURCE = """
    int printf(const char *, ...);
    #define F(name) __attribute__((noinline)) static int name(int n) { return printf("%d ", n * 7); }
    F(called1) F(called2) F(taken1) F(taken2) F(taken3)
    int (*volatile table[])(int) = {taken1, taken2, taken3};
    __attribute__((noinline)) static void *get1(void) { return taken1; }
    __attribute__((noinline)) static void *get2(void) { return taken2; }
    static int last(void) { return 0; }  // This gives all the preceding functions equal padding.
    int main(void) {
        called1(1), called2(2), table[0](3), table[1](4), table[2](5);
        printf("%d%d%d", table[0] == table[1], table[1] == table[2], get1() == get2());
        return last();
    }
"""


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("level", "addrsig_flag", "expected_groups", "expected_comparisons"),
    [
        ("all", "-faddrsig", ["called1 called2 taken1 taken2 taken3", "get1 get2"], "111"),
        ("safe", "-faddrsig", ["called1 called2"], "000"),
        ("safe", "-fno-addrsig", [], "000"),
        ("safe_thunks", "-faddrsig", ["called1 called2 taken1"], "000"),
        ("safe_thunks", "-fno-addrsig", [], "000"),
    ],
)
def test_safe_levels_keep_significant_addresses_distinct(
    tmp_path, arch, level, addrsig_flag, expected_groups, expected_comparisons
):
    project = Project(tmp_path, arch)
    # Add unnamed_addr to the functions whose addresses are not compared. The optimizer would add it too, but would
    # also remove the calls.
    ir_path = tmp_path / "a.ll"
    project.compile("a.c", ADDRESS_COMPARISON_SOURCE, "-S", "-emit-llvm").rename(ir_path)
    ir_text = re.sub(r"(define .*@(called|get)\d\(.*\)) ", r"\1 unnamed_addr ", ir_path.read_text())
    object_path = project.compile("b.ll", ir_text, addrsig_flag, "-Wno-override-module")
    image = project.link(object_path, f"--icf={level}")
    assert find_folded_groups(image) == expected_groups
    assert project.run(image).stdout == f"7 14 21 28 35 {expected_comparisons}"
    if level == "safe_thunks":
        symbol_addresses = read_symbol_addresses(image)
        assert symbol_addresses["_taken3"] - symbol_addresses["_taken2"] <= 16


def test_symbols_referenced_by_an_object_without_addrsig_are_significant(tmp_path):
    project = Project(tmp_path)
    source = "".join(f"int {name}(void) {{ return 1; }}\n" for name in "fghi")
    object_path = project.compile("a.c", source, "-O1", "-faddrsig", "-fvisibility=hidden")
    referencing_object = project.compile("b.c", "int f(void), g(void); void *table[] = {f, g};", "-fno-addrsig")
    assert find_folded_groups(project.link(object_path, referencing_object, "-dylib", "--icf=safe")) == ["h i"]


def test_exports_are_significant_if_other_images_can_bind_them(tmp_path):
    project = Project(tmp_path)
    source = "int f(void) { return 1; } int g(void) { return 1; } int main(void) { return 2; }"
    object_path = project.compile("a.c", source, "-O1", "-faddrsig")
    for options in (["-dylib"], ["-bundle"], ["-export_dynamic"]):
        assert find_folded_groups(project.link(object_path, "--icf=safe", *options)) == []
    for options in ([], ["-dylib", "-exported_symbol", "_main"]):
        assert find_folded_groups(project.link(object_path, "--icf=safe", *options)) == ["f g"]


def test_function_with_an_interior_reference_gets_no_thunk(tmp_path):
    project = Project(tmp_path)
    body = "mov w0, #1|ret|mov w0, #2|ret"
    main_body = "adrp x8, _h@PAGE+8|add x8, x8, _h@PAGEOFF+8|br x8"
    image = project.link(
        assemble_functions(project, {"f": body, "g": body, "h": body, "main": main_body}), "--icf=safe_thunks"
    )
    symbol_addresses = read_symbol_addresses(image)
    assert symbol_addresses["_f"] + 16 == symbol_addresses["_h"] < symbol_addresses["_main"] < symbol_addresses["_g"]
    assert project.run(image, check=False).returncode == 2


def test_corrupt_addrsig_section_is_rejected(tmp_path):
    project = Project(tmp_path)
    object_path = project.compile("a.c", "static void f(void) {} void *p = f;", "-faddrsig")
    contents = bytearray(object_path.read_bytes())
    section_header_offset = contents.index(b"__llvm_addrsig")
    relocation_offset = int.from_bytes(contents[section_header_offset + 56 : section_header_offset + 60], "little")
    contents[relocation_offset + 4 : relocation_offset + 7] = b"\xff\xff\x00"
    object_path.write_bytes(contents)
    result = project.link(object_path, "-dylib", "--icf=safe", check=False)
    assert (
        result.returncode == 1
        and "a.o: __llvm_addrsig relocation 0: r_symbolnum 65535 is not a valid symbol index" in result.stderr
    )


@pytest.mark.parametrize("level", ["all", "safe_thunks"])
def test_keep_icf_stabs_preserves_stabs_of_folded_functions(tmp_path, level):
    def read_function_stabs(*options, linker="probelink"):
        image = project.link(object_path, "-dylib", f"--icf={level}", *options, linker=linker)
        listing = run_llvm_tool("llvm-nm", "-ap", image).stdout
        entries = re.findall(r"(\w+) - \w+ \w+ +FUN (_\w+)\n(\w+)", listing)
        return [
            (name, int(address, 16) - read_symbol_addresses(image)["_f"], int(size, 16))
            for address, name, size in entries
        ]

    project = Project(tmp_path)
    source = "int f(int n) { return n * n + 3; } int g(int n) { return n * n + 3; } void *p[] = {f, g};"
    object_path = project.compile("a.c", source, "-g", "-O1", "-faddrsig")
    assert read_function_stabs() == read_function_stabs(linker="lld") == [("_f", 0, 12)]
    assert read_function_stabs("--keep-icf-stabs") == [("_f", 0, 12), ("_g", 0, 12)]
    assert [stab[:2] for stab in read_function_stabs("--keep-icf-stabs", linker="lld")] == [("_f", 0), ("_g", 0)]


THROWER_SOURCE = """
    #include <cstdio>
    struct A {}; struct B {};
    struct Guard { ~Guard() { std::printf("~"); } };
    extern "C" void throw_a() { Guard guard; throw A(); }
    extern "C" void throw_a_too() { Guard guard; throw A(); }
    extern "C" void throw_b() { Guard guard; throw B(); }
"""
CATCHER_SOURCE = """
    #include <cstdio>
    struct A {}; struct B {};
    extern "C" void throw_a(), throw_a_too(), throw_b();
    #define CATCH(name, T) extern "C" [[gnu::noinline]] int name(void (*f)()) { \\
        try { f(); } catch (T &) { return 1; } catch (...) { return 2; } return 0; }
    CATCH(catch_a, A) CATCH(catch_a_too, A) CATCH(catch_b, B)
    int main() {
        for (auto catcher : (int (*volatile[])(void (*)())){catch_a, catch_a_too, catch_b})
            for (auto thrower : (void (*volatile[])()){throw_a, throw_a_too, throw_b})
                std::printf("%d", catcher(thrower));
    }
"""


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_exceptions_cross_a_dylib_after_folding(tmp_path, arch):
    project = Project(tmp_path, arch)
    dwarf_only_options = ["-no_compact_unwind"] if arch == "x86_64" else []
    thrower_object, catcher_object = (
        project.compile("t.cpp", THROWER_SOURCE, "-O1"),
        project.compile("c.cpp", CATCHER_SOURCE, "-O1"),
    )
    for options in (["--icf=all"], ["--icf=all", "-dead_strip", *dwarf_only_options], ["--icf=safe_thunks"]):
        install_name_options = "-install_name", "@loader_path/libt.dylib"
        library = project.link(
            thrower_object, project.get_libcxx(), "-dylib", *install_name_options, *options, output_path="libt.dylib"
        )
        image = project.link(catcher_object, library, project.get_libcxx(), *options)
        assert project.run(image).stdout == "~1~1~2~1~1~2~2~2~1"
        assert ("throw_a throw_a_too" in find_folded_groups(library)) == ("--icf=all" in options)
        assert ("catch_a catch_a_too" in find_folded_groups(image)) == ("--icf=all" in options)


def test_folded_lua_passes_its_test_suite(tmp_path):
    """Lua has no identical functions, so it is linked after a renamed copy of itself, into which its code folds."""
    objects = sorted(build_workload("lua-x86_64").glob("obj/*.o"))
    defined_names = run_llvm_tool("llvm-nm", "-gj", "--defined-only", *objects).stdout.split()
    rename_map = Project(tmp_path).write_file(
        "names", "\n".join(f"{name} {name}_copy" for name in defined_names if name[0] == "_")
    )
    for object_path in objects:
        run_llvm_tool("llvm-objcopy", f"--redefine-syms={rename_map}", object_path, tmp_path / object_path.name)
    copy_paths = [tmp_path / object_path.name for object_path in objects]
    lua_path = link_workload("lua-x86_64", tmp_path / "lua", *copy_paths, "--icf=all", "--tail-merge-strings")
    assert len(find_folded_groups(lua_path)) > 50
    loader.run_lua_tests(lua_path)


@pytest.mark.parametrize("workload", ["sqlite-arm64", "skia-arm64", "skia-x86_64"])
def test_workload_folds_at_least_as_much_as_with_lld_for_any_thread_count(tmp_path, workload):
    def count_folded_functions(image):
        lines = run_llvm_tool("llvm-nm", "-s", "__TEXT", "__text", image).stdout.splitlines()
        return len(lines) - len({line.split()[0] for line in lines})

    options = "--icf=all", "-dead_strip", "-unexported_symbol", "__ZN[SK]*t3__1*"
    serial_output, parallel_output = [
        link_workload(workload, tmp_path / "actual", *options, f"--threads={thread_count}").read_bytes()
        for thread_count in (1, 5)
    ]
    assert serial_output == parallel_output
    link_workload_with_lld(workload, tmp_path / "lld", *options)
    assert count_folded_functions(tmp_path / "actual") >= count_folded_functions(tmp_path / "lld") > 0


@pytest.mark.parametrize("level", ["all", "safe_thunks"])
def test_uncompiled_kernels_produce_the_same_output(tmp_path, uncompiled, level):
    project = Project(tmp_path)
    object_path = project.compile("a.c", RECURSIVE_SOURCE)
    expected = project.link(object_path, f"--icf={level}").output_path.read_bytes()
    assert project.link(object_path, f"--icf={level}", source=uncompiled).output_path.read_bytes() == expected


def group_nodes_by_class(classes):
    return sorted(
        [node for node, node_class in enumerate(classes) if node_class == class_id] for class_id in set(classes)
    )


def refine_graph(labels, edges):
    """Return the equivalence class of each node, given its initial label in `labels` and its successors in `edges`."""
    edge_starts = [0]
    for targets in edges:
        edge_starts.append(edge_starts[-1] + len(targets))
    first_node_by_label = {}
    columns = (
        [first_node_by_label.setdefault(label, node) for node, label in enumerate(labels)],
        edge_starts,
        [len(targets) for targets in edges],
    )
    return list(
        refine_partition(*map(pack_i32s, columns), pack_i32s([target for targets in edges for target in targets]))
    )


@pytest.mark.quick
def test_partition_refinement_matches_naive_iteration():
    for seed in range(get_fuzz_run_count(300)):
        rng = random.Random(seed)
        labels = [rng.randrange(3) for _ in range(rng.randrange(1, 40))]
        edges = [[rng.randrange(len(labels)) for _ in range(label)] for label in labels]
        expected = labels
        for _ in labels:
            keys = [(expected[node], *[expected[target] for target in targets]) for node, targets in enumerate(edges)]
            expected = [keys.index(key) for key in keys]
        assert group_nodes_by_class(refine_graph(labels, edges)[: len(labels)]) == group_nodes_by_class(expected), seed


@pytest.mark.quick
def test_partition_refinement_splits_a_long_chain():
    chain_length = 100_000
    classes = refine_graph([0] * chain_length + [1], [[node + 1] for node in range(chain_length)] + [[]])
    assert len(set(classes)) == chain_length + 1
