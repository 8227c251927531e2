"""Installs probelink, and links Lua with an installation."""

import os
import re
import sys

from kernel_build.command import CACHE_DIRECTORY
from testkit import loader
from testkit.tools import REPOSITORY_ROOT, run
from testkit.workloads import build_workload


def create_build_environment(**variables):
    """Return an environment in which a build uses the checkout's kernel cache, and cannot import the checkout."""
    cache_directory = str(REPOSITORY_ROOT / CACHE_DIRECTORY)
    return {**os.environ, "PYTHONPATH": "", "PROBELINK_KERNEL_CACHE": cache_directory, **variables}


def run_pip(command, *arguments, python=sys.executable, **variables):
    """Run pip's `command` for the interpreter `python`, without a package index."""
    python_options = [] if python == sys.executable else ["--python", python]
    options = [*python_options, "-q", command, "--no-deps", "--no-index"]
    return run(sys.executable, "-m", "pip", *options, *arguments, env=create_build_environment(**variables))


def create_virtual_environment(directory, *options):
    """Create a virtual environment without pip, and return the path of its interpreter."""
    run(sys.executable, "-m", "venv", "--without-pip", *options, directory)
    return directory / "bin/python"


def create_python_settings(directory):
    """Return an invalid or disruptive value for each variable of the interpreter. Its modules exit with status 3."""
    user_site = directory / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    user_site.mkdir(parents=True)
    for name in ("struct", "probelink", "sitecustomize", "usercustomize", "elftools"):
        for module_directory in (directory, user_site):
            (module_directory / f"{name}.py").write_text("import os; os._exit(3)")
    settings = dict.fromkeys(re.findall(r"(?m)^PYTHON\w+", run(sys.executable, "--help-env").stdout), "invalid")
    assert "PYTHONHOME" in settings
    other_python = create_virtual_environment(directory / "other")
    (directory / "other/pyvenv.cfg").write_text(f"home = {directory}/bin\n")
    (user_site.parent / "os.py").touch()  # makes `directory` look like an installation of Python
    return settings | {"PYTHONPATH": directory, "PYTHONUSERBASE": directory, "PYTHONEXECUTABLE": other_python}


def assert_lua_runs(path):
    assert loader.run(path, "-e", "io.write(6 * 7)").stdout == "42"


def assert_links_lua(linker, output_directory):
    """Assert that `linker` links a working Lua, with an empty environment."""
    run(linker, "@link.rsp", "-o", output_directory / "lua", cwd=build_workload("lua-x86_64"), env={})
    assert_lua_runs(output_directory / "lua")
