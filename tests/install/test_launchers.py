"""The commands ignore the Python settings of their environment, and pass that environment on to other programs."""

import os
import sys
from pathlib import Path

import pytest

from testkit.tools import REPOSITORY_ROOT, run
from testkit.workloads import build_workload
from tests.install.support import assert_lua_runs, create_python_settings

pytestmark = pytest.mark.quick

BIN_DIRECTORY = REPOSITORY_ROOT / "bin"
SEARCH_PATH = str(Path(sys.executable).parent)  # in a checkout, the commands run `python3` from PATH


def test_python_variables_and_the_working_directory_do_not_affect_a_link(tmp_path):
    workload_directory, module_directory = build_workload("lua-x86_64"), tmp_path / "modules"
    environment = {**create_python_settings(module_directory), "PATH": SEARCH_PATH}
    for path in workload_directory.iterdir():
        (module_directory / path.name).symlink_to(path)
    command = [BIN_DIRECTORY / "ld64.probelink", "@link.rsp", "-o", tmp_path / "lua"]
    result = run(*command, cwd=module_directory, env=environment)
    assert (result.stdout, result.stderr) == ("", "")
    assert_lua_runs(tmp_path / "lua")


def test_a_recorded_program_gets_the_exact_environment(tmp_path):
    environment = {name: os.fspath(value) for name, value in create_python_settings(tmp_path).items()}
    environment |= {
        "PATH": SEARCH_PATH,
        "not-an.identifier": "a b\nc=\udcff",
        "IFS": "x",
        "PWD": "/absent",
        "EMPTY": "",
    }
    command = [BIN_DIRECTORY / "probelink", "xray", "record", "-o", tmp_path / "log", "--", "/usr/bin/env", "-0"]
    entries = run(*command, env=environment, check=False).stdout.split("\0")[:-1]
    assert dict(entry.split("=", 1) for entry in entries if not entry.startswith("PROBELINK_XRAY_")) == environment


def test_a_tool_gets_the_python_variables(tmp_path):
    environment = {**create_python_settings(tmp_path), "PATH": SEARCH_PATH}
    preprocessor = tmp_path / "preprocessor"
    preprocessor.write_text('#!/bin/sh\necho "$PYTHONHOME $PYTHONEXECUTABLE" >variables\n/bin/cat\n')
    preprocessor.chmod(0o755)
    (tmp_path / "app.d").write_text("provider app { probe start(); };\n")
    command = [BIN_DIRECTORY / "probelink", "dtrace", "header", "-C", f"-xcpppath={preprocessor}", "app.d"]
    run(*command, cwd=tmp_path, env=environment)
    assert (tmp_path / "variables").read_text() == f"invalid {environment['PYTHONEXECUTABLE']}\n"


@pytest.mark.parametrize("shell", ["dash", "bash"])  # /bin/sh is bash on macOS
def test_the_linker_starts_through_symbolic_links(tmp_path, shell):
    (tmp_path / "tool directory").symlink_to(BIN_DIRECTORY)
    (tmp_path / "first link").symlink_to("tool directory/ld64.probelink")
    (tmp_path / "ld").symlink_to(tmp_path / "first link")
    for path in ("ld", "tool directory/ld64.probelink"):
        result = run(f"/bin/{shell}", path, "-a b\n*", cwd=tmp_path, env={"PATH": SEARCH_PATH}, check=False)
        assert result.returncode == 1
        assert "-a b" in result.stderr
        assert "*" in result.stderr
