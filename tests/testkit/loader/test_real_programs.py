"""Lua, SQLite and Rust's test harness run under the loader when a reference linker links them."""

import os
import sqlite3
from contextlib import closing

import pytest

from testkit import loader, tools, workloads
from testkit.project import create_sdk, find_reference_linker


def link_workload(workload_name, output_directory, *options, linker="lld"):
    tools.run(
        find_reference_linker(linker),
        "@link.rsp",
        *options,
        "-o",
        output_directory / workload_name,
        cwd=workloads.build_workload(workload_name),
    )
    return output_directory / workload_name


@pytest.mark.parametrize("linker", ["lld", "ld64"])
def test_lua_passes_its_test_suite(arch, linker, tmp_path):
    result = loader.run_lua_tests(link_workload(f"lua-{arch}", tmp_path, "-no_fixup_chains", linker=linker))
    assert "FILE 'files.lua'" in result.stdout


def test_sqlite_writes_a_database_that_python_reads(arch, tmp_path):
    statements = """
        attach 'squares.db' as squares;
        pragma squares.journal_mode = wal;
        create table squares.t as
            with recursive n(i) as (select 1 union all select i + 1 from n where i < 5000)
            select i * i as square from n;
        select count(*), printf('%.1f', avg(square)) from t"""
    result = loader.run(link_workload(f"sqlite-{arch}", tmp_path, "-fixup_chains"), statements, cwd=tmp_path)
    assert result.stdout == "wal\n5000|8335833.5\n"
    with closing(sqlite3.connect(tmp_path / "squares.db")) as database:
        assert database.execute("select max(square) from t").fetchone() == (25_000_000,)


def test_rust_tests_run_on_threads_and_unwind_their_panics(tmp_path):
    (tmp_path / "checks.rs").write_text("""
        #[test] fn reads_file() {
            std::fs::write("f", "text").unwrap();
            assert_eq!(std::fs::read("f").unwrap(), b"text");
        }
        #[test] #[should_panic(expected = "intentional")] fn panics() { panic!("intentional"); }
        #[test] fn fails() { assert!(std::thread::spawn(|| std::env::args().count()).join().unwrap() > 9); }""")
    rustc_options = [
        "--test",
        "--target=aarch64-apple-darwin",
        f"-Clinker={find_reference_linker('lld')}",
        "-Clinker-flavor=ld",
    ]
    env = {**os.environ, "SDKROOT": str(create_sdk())}
    tools.run(workloads.fetch_rust_toolchain() / "rustc", *rustc_options, "checks.rs", cwd=tmp_path, env=env)
    run_options = {"cwd": tmp_path, "env": {"RUST_BACKTRACE": "0"}, "check": False}
    result = loader.run(tmp_path / "checks", "--test-threads=2", **run_options)
    assert result.returncode == 101, result.stderr
    assert "test fails ... FAILED" in result.stdout and "2 passed; 1 failed" in result.stdout
