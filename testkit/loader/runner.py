"""Runs a program on the machine implementation for its architecture."""

import os
from dataclasses import dataclass
from pathlib import Path

from testkit.loader.dyld import Dyld
from testkit.loader.hosted import HostedMachine
from testkit.loader.image import Image
from testkit.loader.traps import Hit, Tracer
lazy from testkit.loader.emulated import EmulatedMachine


@dataclass
class Result:
    returncode: int  # the negated signal number after a crash, in which case stderr ends with a backtrace
    stdout: str
    stderr: str
    hits: list[Hit]
    bound_lazily: list[str]  # the symbols that were bound through the stub helper, in binding order


def run(program, *arguments, cwd=".", env=None, input="", libraries=None, traps=(), timeout=60, check=True):
    """Run the Mach-O executable `program`, and return a Result. Raise LoadError if the system would not load it.

    `env` is added to the environment. `libraries` maps install names to file paths. `traps` are installed before any
    code runs. If `check` is true, a nonzero exit status raises AssertionError.
    """
    executable = Image(Path(program).absolute())
    machine = HostedMachine(executable.arch) if executable.pointer_size == 8 else EmulatedMachine(executable)
    tracer = Tracer(traps)
    dyld = Dyld(machine, executable, Path(cwd).absolute(), libraries or {}, tracer.install_traps)
    command = [os.fspath(argument) for argument in (executable.path, *arguments)]
    environment = {**os.environ, **(env or {})}
    exit_status, *outputs = machine.run_program(dyld, tracer, command, cwd, environment, input.encode(), timeout)
    stdout, stderr = (output.decode(errors="surrogateescape") for output in outputs)
    assert not check or exit_status == 0, f"{command} exited with status {exit_status}\n{stdout}{stderr}"
    return Result(exit_status, stdout, stderr, tracer.hits, dyld.lazily_bound_symbols)
