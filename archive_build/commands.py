"""Runs the programs that the build uses."""

import os
import shlex
import subprocess

from archive_build import BuildError


def run_command(*arguments: str | os.PathLike[str]) -> str:
    """Run `arguments`, and return the standard output. Raise BuildError with all output if the command fails."""
    command = [os.fspath(argument) for argument in arguments]
    try:
        process = subprocess.run(command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if process.returncode:
        output = f"{process.stdout}{process.stderr}".rstrip()
        raise BuildError(f"`{shlex.join(command)}` exited with status {process.returncode}\n{output}")
    return process.stdout
