"""Compiles the test programs for each target, and runs or records them."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from probelink.xray.flags import link_flags
from testkit.packages import get_cached_directory
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.xray.recording.decoder import Trace

PROGRAMS_DIRECTORY = Path(__file__).with_name("programs")
TIMEOUT_SECONDS = 60


class Target(NamedTuple):
    name: str
    triple: str | None
    emulator_command: tuple = ()
    freestanding: bool = False
    hvx: bool = False


X86_64 = Target("x86_64", None)
AARCH64 = Target("aarch64", "aarch64-linux-gnu", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"))
ARM = Target("arm", "arm-linux-gnueabihf", ("qemu-arm", "-L", "/usr/arm-linux-gnueabihf"))
HEXAGON = Target("hexagon", "hexagon-unknown-linux-musl", ("qemu-hexagon",), freestanding=True)
LIBC_TARGETS = [X86_64, AARCH64, ARM]
ALL_TARGETS = [*LIBC_TARGETS, HEXAGON]


def parametrize_targets(targets):
    """Return a decorator that runs a test once for each of `targets`, as its `target` parameter."""
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


@cache
def get_link_flags(target):
    return link_flags(
        target.triple, freestanding=target.freestanding, hvx=target.hvx, compiler=str(get_llvm_tool("clang"))
    )


def build_program(target, *sources, flags=(), output_name="program"):
    """Compile and link `sources` for `target` unless the output is cached, and return the output's path.

    Each source is either the name of a file in PROGRAMS_DIRECTORY or a (file name, contents) pair.
    """
    contents_by_name = dict(
        (source, (PROGRAMS_DIRECTORY / source).read_text()) if isinstance(source, str) else source
        for source in (*sources, "common.h")
    )
    compiler = get_llvm_tool("clang++" if any(name.endswith(".cpp") for name in contents_by_name) else "clang")
    input_names = [name for name in contents_by_name if not name.endswith(".h")]
    command = [compiler, "-O2", "-fxray-instruction-threshold=1", *input_names, *get_link_flags(target), *flags]
    command += ["-o", output_name]

    def compile_sources(directory):
        for name, contents in contents_by_name.items():
            (directory / name).write_text(contents)
        run(*command, cwd=directory)

    cache_key = hashlib.sha256(repr((contents_by_name, command)).encode()).hexdigest()[:16]
    return get_cached_directory(f"xray-recording-{cache_key}", compile_sources) / output_name


def run_program(target, program, *arguments, env=None, **options):
    """Run `program` without `probelink xray record`, with the variables in `env` added to the environment."""
    environment = {**os.environ, **(env or {})}
    return run(*target.emulator_command, program, *arguments, env=environment, timeout=TIMEOUT_SECONDS, **options)


def run_record_command(directory, *arguments, **options):
    """Run `probelink xray record -o log` with `arguments` in `directory`."""
    options = {"check": False, "timeout": TIMEOUT_SECONDS, **options}
    return run_probelink("xray", "record", "-o", "log", *arguments, cwd=directory, **options)


def record_trace(directory, target, program, *arguments, record_options=(), expected_status=0):
    """Record `program`, assert that probelink prints no diagnostic, and return the Trace with `stdout` set."""
    result = run_record_command(directory, *record_options, "--", *target.emulator_command, program, *arguments)
    assert (result.returncode, "probelink" in result.stderr) == (expected_status, False), result.stderr + result.stdout
    trace = Trace(directory / "log")
    assert not trace.truncated
    trace.stdout = result.stdout
    return trace
