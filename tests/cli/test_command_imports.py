"""Each command imports only the slow modules that it needs, because imports dominate its time on a small input."""

import shutil
import sys

import pytest

from testkit.ordering import write_profile
from testkit.tools import REPOSITORY_ROOT, get_llvm_tool, run
from tests.xray.reading.support import INSTRUMENT_FLAGS, record_with_llvm

# Each of these takes at least 1 ms to import.
SLOW_MODULES = {
    *("capstone", "cython", "elftools", "numpy", "pycxxfilt", "rich", "xxhash"),
    *("_colorize", "dataclasses", "hashlib", "inspect", "json", "pathlib", "queue", "shutil", "site"),
    *("subprocess", "tempfile", "threading", "traceback"),
    *("argparse", "re", "typing"),
}
COMMON_MODULES = {"argparse", "re"}
EXPECTED_MODULES = {
    "--version": set(),
    "xray extract -s program": COMMON_MODULES,
    "xray account -m program log": COMMON_MODULES,
    "xray stack -m program log": COMMON_MODULES,
    "xray graph -m program log": COMMON_MODULES,
    "order --profile p.profdata program -o order": COMMON_MODULES | {"dataclasses"},
    "pseudo dump program": COMMON_MODULES,
    "pseudo check program": COMMON_MODULES,
    "dtrace header provider.d -o provider.h": COMMON_MODULES | {"dataclasses", "inspect"},
}
SOURCE = """
__attribute__((noinline)) int get_status(int argument_count) { return argument_count - 1; }
int main(int argc, char **argv) { return get_status(argc); }
"""


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "main.c").write_text(SOURCE)
    flags = [*INSTRUMENT_FLAGS, "-fpseudo-probe-for-profiling"]
    run(get_llvm_tool("clang"), *flags, "main.c", "-o", "program", cwd=directory)
    shutil.move(record_with_llvm(directory, directory / "program").log, directory / "log")
    write_profile(directory / "p.profdata", [["main", "get_status"]])
    (directory / "provider.d").write_text("provider app { probe start(int); };")
    return directory


@pytest.mark.parametrize(("command", "expected_modules"), EXPECTED_MODULES.items(), ids=EXPECTED_MODULES)
def test_a_command_imports_only_the_expected_slow_modules(input_directory, command, expected_modules):
    launcher = [sys.executable, "-I", "-S", "-X", "importtime", REPOSITORY_ROOT / "bin/_probelink_main.py"]
    result = run(*launcher, *command.split(), cwd=input_directory)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "probelink.cli.launcher" in modules
    assert modules & SLOW_MODULES == expected_modules
