import os
import shlex
import sys

import pytest

from testkit import tools
from testkit.packages import fetch_macos_headers
from testkit.project import create_sdk


@pytest.fixture(scope="session")
def toolchain_env(tmp_path_factory):
    """Return an environment with SDKROOT set, and with LLVM, ld64.probelink and `run-macho` on the PATH.

    `run-macho` runs a Mach-O executable in the test loader.
    """
    toolchain_directory = tmp_path_factory.mktemp("toolchain")
    sdk_directory = toolchain_directory / "MacOSX.sdk"
    (sdk_directory / "usr").mkdir(parents=True)
    (sdk_directory / "usr/include").symlink_to(fetch_macos_headers())
    (sdk_directory / "usr/lib").symlink_to(create_sdk() / "usr/lib")
    python_path = shlex.quote(f"{tools.SOURCE_DIRECTORY}:{tools.REPOSITORY_ROOT}")
    python_command = f"PYTHONPATH={python_path} exec {shlex.quote(sys.executable)}"
    wrapper_commands = {
        "ld64.probelink": f'{python_command} -m probelink link "$@"',
        "run-macho": f'{python_command} -m testkit.loader "$@"',
    }
    for script_name, command in wrapper_commands.items():
        (toolchain_directory / script_name).write_text(f"#!/bin/sh\n{command}\n")
        (toolchain_directory / script_name).chmod(0o755)
    search_path = os.pathsep.join([str(toolchain_directory), str(tools.get_llvm_directory()), os.environ["PATH"]])
    return {**os.environ, "PATH": search_path, "SDKROOT": str(sdk_directory)}
