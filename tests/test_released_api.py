"""Tests that the Python examples and function signatures in the documentation of release 0.1.0 remain valid."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from testkit.ordering import write_profile
from testkit.project import Project
from testkit.tools import SOURCE_DIRECTORY, get_llvm_directory, get_llvm_tool, run, run_probelink
from testkit.workloads import build_workload

DATA_DIRECTORY = Path(__file__).with_name("data")
EXAMPLES = dict(re.findall(r"(?s)## (\S+)\n\n```python\n(.*?)```", (DATA_DIRECTORY / "examples-0.1.0.md").read_text()))

PROGRAM_SOURCE = """
namespace app {
__attribute__((noinline)) long step(long value) { return value * 3 + 1; }
}
int main() {
  volatile long total = 0;
  for (long index = 0; index < ITERATIONS; index++) total = app::step(total) & 0xFFFF;
  return 0;
}
"""

# This script imports the uncompiled package, because `inspect` cannot read the signature of a compiled function.
PRINT_SIGNATURES_SCRIPT = """
import importlib, inspect, sys
for path in sys.argv[1:]:
    module_name, _, name = path.rpartition(".")
    module = importlib.import_module(module_name)
    assert name in module.__all__, path
    print(path, *inspect.signature(getattr(module, name)).parameters)
"""


@pytest.fixture(autouse=True)
def clang_on_path(monkeypatch):
    """Put `clang` on PATH, because `probelink xray flags` and `link_flags` compile the runtime with it."""
    monkeypatch.setenv("PATH", str(get_llvm_directory()), prepend=os.pathsep)


def run_example(page, directory):
    environment = {**os.environ, "PYTHONPATH": str(SOURCE_DIRECTORY)}
    return run(sys.executable, "-c", EXAMPLES[page], cwd=directory, env=environment).stdout


def build_linux_program(directory, iteration_count, *flags):
    (directory / "app.cpp").write_text(PROGRAM_SOURCE)
    run(get_llvm_tool("clang"), "-O1", f"-DITERATIONS={iteration_count}", "app.cpp", *flags, "-o", "app", cwd=directory)


@pytest.mark.quick
def test_public_functions_keep_their_paths_and_parameters(uncompiled):
    expected = (DATA_DIRECTORY / "signatures-0.1.0.txt").read_text().splitlines()
    paths = [line.split()[0] for line in expected]
    environment = {**os.environ, "PYTHONPATH": str(uncompiled)}
    assert run(sys.executable, "-c", PRINT_SIGNATURES_SCRIPT, *paths, env=environment).stdout.splitlines() == expected


@pytest.mark.quick
def test_the_link_example_writes_an_executable(tmp_path):
    shutil.copytree(build_workload("lua-arm64"), tmp_path, dirs_exist_ok=True)
    assert run_example("python", tmp_path) == ""
    assert " T _main\n" in run(get_llvm_tool("llvm-nm"), tmp_path / "app").stdout


def test_the_order_example_writes_an_order_file(tmp_path):
    project = Project(tmp_path)
    project.link("-dylib", project.compile("kit.c", "void draw(void) {}"), output_path="Kit")
    project.link(project.compile("app.c", "void start(void) {}\nint main(void) { return 0; }"), output_path="App")
    write_profile(tmp_path / "app.profdata", [["main", "draw", "start", "removed"]])
    assert re.match(r"75\S* \[\('removed', ", run_example("order", tmp_path))
    assert sorted((tmp_path / "app.order").read_text().split()) == ["_main", "_start"]


def test_the_profgen_example_writes_a_profile(tmp_path):
    build_linux_program(tmp_path, 100_000_000, "-g", "-fpseudo-probe-for-profiling")
    run("perf", "record", "-N", "-e", "cpu-clock:u", "-o", "perf.data", "./app", cwd=tmp_path)
    assert int(run_example("profgen", tmp_path).split()[0]) > 0
    profile_text = run(get_llvm_tool("llvm-profdata"), "show", "--sample", tmp_path / "app.prof").stdout
    assert "_ZN3app4stepEl" in profile_text


def test_the_xray_examples_record_and_count_calls(tmp_path):
    build_linux_program(tmp_path, 25, "-fxray-instruction-threshold=1", *run_probelink("xray", "flags").stdout.split())
    assert run_example("xray-record", tmp_path) == "0 [] []\n"
    assert re.fullmatch(r"app::step\(long\) 25 \S+\n\[\]\n", run_example("xray", tmp_path))
