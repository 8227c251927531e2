"""Tests -dot, -sdk_imports, -verbose_deduplicate, -verbose_branch_islands and -warn_compact_unwind."""

import json
import re

from tests.linker.llvm_tools import read_imports, read_symbol_addresses, run_llvm_tool
from tests.linker.support import CheckedProject

QUOTED_LABEL = r'"((?:[^"\\]|\\.)*)"'
IDENTICAL_FUNCTIONS = r"""
    #define DEFINE(name) __attribute__((noinline)) static int name(int x) { return x * x * x + 7 * x + 1; }
    DEFINE(first) DEFINE(second) DEFINE(third) DEFINE(fourth)
    int main(int x) { return first(x) + second(x + 1) + third(x + 2) + fourth(x + 3) - 198; }
"""


def read_graph(path):
    """Return the edges of a graph as pairs of labels. Every line must be a statement whose label is one string."""
    labels, edges = {}, []
    for line in path.read_text().splitlines()[3:-1]:
        if node := re.fullmatch(rf"  (\w+) \[(?:shape = plaintext, )?label = {QUOTED_LABEL}\];", line):
            labels[node[1]] = node[2]
        else:
            edges.append(re.fullmatch(r"  (\w+) -> (\w+);", line).groups())
    return {(labels[source], labels[target]) for source, target in edges}


def test_dot_writes_the_live_references_with_names_as_text(project):
    source = r"""
        int puts(const char *);
        int odd_name(void) __asm__("_a\"]; b -> c \\N&lt;");
        int odd_name(void) { return puts("say \"x\"\n\xff"); }
        int unused(void) { return 0; }
        int main(void) { return odd_name() + odd_name(); }
    """
    main_object, name = project.compile("main.c", source), r"_a\"]; b -> c \\N&amp;lt;"
    expected_edges = {("_main", name), (name, "_puts"), (name, r"string: 'say \"x\"\\n\\xff'")}
    graph_path = project.directory / "graph.dot"
    project.link(main_object, "-dead_strip", "-dot", graph_path)
    assert read_graph(graph_path) == expected_edges
    assert "_unused" not in graph_path.read_text()
    project.link("-r", main_object, "-dot", graph_path)
    assert read_graph(graph_path) == expected_edges
    assert "_unused" in graph_path.read_text()


def test_sdk_imports_lists_the_imports_of_each_dylib(project):
    install_name = '/opt/lib"quoted".dylib'
    library_object = project.compile("library.c", "int helper(void) { return 1; }")
    library = project.link("-dylib", library_object, "-install_name", install_name, output_path="library.dylib")
    project.compile("main.c", "int helper(void), getpid(void); int main(void) { return helper() + getpid(); }")
    project.compile("other.c", 'int puts(char *), lookup(void); int other(void) { return puts("a") + lookup(); }')
    arguments = ["main.o", "other.o", library, "-U", "_lookup", "-fixup_chains", "-sdk_imports", "imports.json"]

    def link_and_read_report(*options):
        result = project.link(*arguments, *options)
        assert set(read_imports(result)) == {"_helper", "_getpid", "_puts", "_lookup"}
        report = json.loads((project.directory / "imports.json").read_text())
        assert [report[key] for key in ("version", "output", "arch", "platform")] == [1, "a.out", "arm64", "macos"]
        return {
            entry["path"]: {dylib["installName"]: dylib["symbols"] for dylib in entry["sdkImports"]}
            for entry in report["inputs"]
        }

    system = "/usr/lib/libSystem.B.dylib"
    assert link_and_read_report() == {"a.out": {install_name: ["_helper"], system: ["_getpid", "_puts"]}}
    assert link_and_read_report("-sdk_imports_each_object") == {
        "main.o": {install_name: ["_helper"], system: ["_getpid"]},
        "other.o": {system: ["_puts"]},
    }


def test_deduplication_reports_each_folded_function_and_keeps_the_listed_ones(project):
    main_object = project.compile("main.c", IDENTICAL_FUNCTIONS, "-O1", "-faddrsig", "-Wno-main")
    unfolded_addresses = read_symbol_addresses(project.link(main_object))
    size = unfolded_addresses["_second"] - unfolded_addresses["_first"]
    keep_options = ["-keep_duplicate", "_second", "-keep_duplicates_list", project.write_file("keep", "# list\n_fou*")]
    result = project.link(main_object, "-deduplicate", "-verbose_deduplicate", *keep_options)
    assert result.stderr.splitlines() == [
        f"folded _third into _first ({size} bytes)",
        f"deduplication folded 1 functions and saved {size} bytes",
    ]
    addresses = read_symbol_addresses(result)
    assert addresses["_first"] == addresses["_third"]
    assert len({addresses[name] for name in ("_first", "_second", "_fourth")}) == 3


def test_verbose_branch_islands_counts_the_thunks(project):
    source = """
        .globl _main
        _main: bl _far
        b _farther
        .section __FAR,__text,regular,pure_instructions
        .p2align 2
        _far: ret
        _farther: ret
        .subsections_via_symbols
    """
    main_object = project.compile("main.s", source)
    options = ["-segprot", "__FAR", "rx", "rx", "-segaddr", "__FAR", "0x110000000", "-verbose_branch_islands"]
    result = project.link(main_object, *options)
    assert sum(".island" in name for name in read_symbol_addresses(result)) == 2
    assert result.stderr == "__TEXT,__text: 2 thunks, 24 of 32 bytes\nbranch islands: 2 thunks, 24 bytes\n"
    near_result = project.link(project.compile("near.c", "int main(void) {}"), "-verbose_branch_islands")
    assert near_result.stderr == "branch islands: 0 thunks, 0 bytes\n"


def test_warn_compact_unwind_names_the_functions_that_unwind_by_dwarf(tmp_path):
    project = CheckedProject(tmp_path, "x86_64")
    source = """
        .globl _main
        _main: .cfi_startproc
        pushq %rbp
        .cfi_def_cfa_offset 16
        .cfi_offset %rbp, -16
        movq %rsp, %rbp
        .cfi_def_cfa_register %rbp
        ret
        .cfi_endproc
        _escaped: .cfi_startproc
        .cfi_escape 0x2e, 0x10
        ret
        .cfi_endproc
        .subsections_via_symbols
    """
    main_object = project.compile("main.s", source)
    assert project.link(main_object).stderr == ""
    result = project.link(main_object, "-warn_compact_unwind")
    assert run_llvm_tool("llvm-dwarfdump", "--eh-frame", result).stdout.count(" FDE ") == 1
    [warning] = result.stderr.splitlines()
    assert "escaped+0x0: the function has no compact unwind encoding" in warning
