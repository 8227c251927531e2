"""Runs probelink and the external tools that the tests use as references."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

lazy from testkit.image_checks import check_link_output

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORY = REPOSITORY_ROOT / "src"


def run(*command, check=True, **options):
    """Run `command` with the `subprocess.run` keywords `options`, and capture its output, as text by default.

    If `check` is true, a nonzero exit status fails an assertion whose message includes that output.
    """
    options = {"text": True, "errors": None if options.get("text") is False else "surrogateescape", **options}
    process = subprocess.run([os.fspath(argument) for argument in command], capture_output=True, **options)
    assert not check or process.returncode == 0, (
        f"{command} exited with status {process.returncode}\n{process.stdout}{process.stderr}"
    )
    return process


@cache
def get_llvm_directory():
    return Path(run("llvm-config-22", "--bindir").stdout.strip())


def get_llvm_tool(tool_name):
    """Return the path of the LLVM 22 executable `tool_name`."""
    return get_llvm_directory() / tool_name


def run_probelink(*arguments, source=SOURCE_DIRECTORY, env=None, **options):
    """Run `probelink` with `arguments`, importing the package from the directory `source`.

    Pass the `uncompiled` fixture as `source` to run the kernels as plain Python. The output of a link goes through
    `probelink check`, as `testkit.image_checks` describes.
    """
    env = {**os.environ, **(env or {}), "PYTHONPATH": str(source)}
    process = run(sys.executable, "-m", "probelink", *arguments, env=env, **options)
    if arguments[:1] == ("link",) and process.returncode == 0:
        check_link_output(arguments[1:], options.get("cwd"))
    return process


def copy_uncompiled(directory):
    """Copy the probelink package into `directory` without its compiled kernels, and return `directory`."""
    shutil.copytree(SOURCE_DIRECTORY / "probelink", directory / "probelink", ignore=shutil.ignore_patterns("*.so"))
    return directory
