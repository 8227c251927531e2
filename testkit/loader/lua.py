"""Runs Lua's test suite on a linked interpreter."""

import shutil
import tempfile

from testkit.loader.runner import run
from testkit.packages import fetch_lua_source


def run_lua_tests(interpreter, timeout=600):
    """Run `interpreter -e _U=true all.lua`, assert that the suite completes, and return the Result."""
    with tempfile.TemporaryDirectory() as working_directory:
        shutil.copytree(fetch_lua_source() / "testes", working_directory, dirs_exist_ok=True)
        result = run(interpreter, "-e", "_U=true", "all.lua", cwd=working_directory, timeout=timeout)
    assert "final OK !!!" in result.stdout, result.stdout + result.stderr
    return result
