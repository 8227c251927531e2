"""Tests that real programs run, are structurally equivalent to ld64.lld's output, and link deterministically."""

import re
import sqlite3
from contextlib import closing

import pytest

import probelink
from testkit import loader, structure, workloads
from testkit.structure.inputs import list_input_files
from tests.linker.llvm_tools import read_symbols, run_llvm_tool, run_objdump
from tests.linker.support import link_workload, link_workload_with_lld, parametrize_architectures


@pytest.mark.parametrize(("arch", "options"), [("arm64", ["-dead_strip"]), ("x86_64", ["-no_fixup_chains"])])
def test_lua_passes_its_test_suite(tmp_path, arch, options):
    assert "FILE 'files.lua'" in loader.run_lua_tests(link_workload(f"lua-{arch}", tmp_path / "lua", *options)).stdout


@pytest.mark.parametrize(("arch", "options"), [("x86_64", ["-dead_strip"]), ("arm64", ["-no_fixup_chains"])])
def test_sqlite_writes_a_database(tmp_path, arch, options):
    statements = """attach 'n.db' as n; create table n.t as
        with recursive c(i) as (select 1 union all select i + 1 from c where i < 999) select i from c;
        select sum(i) from t"""
    program = link_workload(f"sqlite-{arch}", tmp_path / "sql", *options)
    assert loader.run(program, statements, cwd=tmp_path).stdout == "499500\n"
    with closing(sqlite3.connect(tmp_path / "n.db")) as database:
        assert database.execute("select max(i) from t").fetchone() == (999,)


@pytest.mark.parametrize("case", ["lua-x86_64", "skia-arm64 -dead_strip"])
def test_structural_diff_against_lld_is_empty(tmp_path, case):
    workload, *options = *case.split(), *structure.LLD_OPTIONS
    directory = workloads.build_workload(workload)
    reference = link_workload_with_lld(workload, tmp_path / "reference", *options)
    actual = link_workload(workload, tmp_path / "actual", *options)
    assert structure.diff(actual, reference, inputs=list_input_files(directory)) == []


def test_output_is_independent_of_thread_count_and_interface(tmp_path, monkeypatch):
    output_path = tmp_path / "skia"
    expected = link_workload("skia-arm64", output_path, "--threads=1", env={"PYTHONHASHSEED": "1"}).read_bytes()
    assert link_workload("skia-arm64", output_path, "--threads=7", env={"PYTHONHASHSEED": "2"}).read_bytes() == expected
    monkeypatch.chdir(workloads.build_workload("skia-arm64"))
    probelink.link("@link.rsp", "-o", output_path)
    assert output_path.read_bytes() == expected


@pytest.mark.parametrize(("arch", "options"), [("arm64", ["-dead_strip"]), ("x86_64", ["-no_fixup_chains"])])
def test_uncompiled_kernels_produce_the_same_output(tmp_path, uncompiled, arch, options):
    expected = link_workload(f"lua-{arch}", tmp_path / "lua", *options).read_bytes()
    assert link_workload(f"lua-{arch}", tmp_path / "lua", *options, source=uncompiled).read_bytes() == expected


@pytest.mark.quick
def test_uuid_depends_only_on_the_contents(project):
    def link_and_read_uuid(exit_status):
        program = project.link(project.compile("main.c", f"int main(void) {{ return {exit_status}; }}"))
        return re.search(r"uuid (\S+)", run_objdump(program, "--private-headers"))[1]

    assert link_and_read_uuid(1) == link_and_read_uuid(1) != link_and_read_uuid(2)


@parametrize_architectures(quick_on_x86_64=True)
def test_dsymutil_builds_dwarf_from_the_stabs(project):
    member_object = project.compile(
        "src/member.c", "static int count;\nvoid dead(void) {}\nint next(void) { return ++count; }", "-g"
    )
    main_object = project.compile(
        "main.c", "int next(void), tentative;\nint main(void) { return next() + tentative; }", "-g", "-fcommon"
    )
    program = project.link(main_object, project.create_archive("liba.a", member_object), "-dead_strip")
    assert run_llvm_tool("dsymutil", "--flat", program, cwd="/").stderr == ""
    dwarf_path, symbol_table = f"{program.output_path}.dwarf", read_symbols(program)
    for name, source_location in (("_next", "src/member.c:3"), ("_main", "main.c:2")):
        result = run_llvm_tool("llvm-symbolizer", f"--obj={dwarf_path}", hex(symbol_table[name][0]))
        assert source_location in result.stdout
    dwarf_dump = run_llvm_tool("llvm-dwarfdump", dwarf_path).stdout
    assert all(f"DW_OP_addr {symbol_table[name][0]:#x}" in dwarf_dump for name in ("_count", "_tentative"))
    assert '"dead"' not in dwarf_dump
    assert " OSO " not in run_llvm_tool("llvm-nm", "-a", project.link(main_object, member_object, "-S")).stdout
