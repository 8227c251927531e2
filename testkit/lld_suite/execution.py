"""Runs the RUN lines of one test with one linker, and reads what the scripts in bin/ recorded."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from testkit import tools
from testkit.structure import LLD_OPTIONS

WRAPPER_DIRECTORY = Path(__file__).parent / "bin"
LINK_TIMEOUT_SECONDS = 600
CRASH_MESSAGES = ("Traceback (most recent call last)", "internal error")


@dataclass(frozen=True)
class Link:
    """One recorded link command. `outcome` is "success", "error" or "crash"."""

    outcome: str
    stderr: str
    directory: Path


def read_link(directory, prefix=""):
    """Return the link that is recorded in `directory`. The `prefix` "ld64-" selects the run of Apple's linker."""
    status = int((directory / f"{prefix}status").read_text())
    stderr = (directory / f"{prefix}stderr").read_text(errors="replace")
    is_crash = status not in (0, 1) or any(message in stderr for message in CRASH_MESSAGES)
    return Link("crash" if is_crash else "error" if status else "success", stderr, directory)


def read_links(record_directory):
    """Return {(line number, index in the line): link} for the link commands that a run executed."""
    directories = (path.parent for path in record_directory.glob("*/status"))
    return dict(sorted((tuple(map(int, path.name.split("."))), read_link(path)) for path in directories))


def read_failures(record_directory):
    """Return {line number: output} for the RUN lines that failed."""
    line_numbers = (record_directory / "failed-lines").read_text().split()
    return {int(line): (record_directory / f"{line}.log").read_text(errors="replace") for line in line_numbers}


def format_script(commands):
    """Return a script that runs `commands` in one shell. Unlike lit, it continues after a command fails."""
    lines = ["set -o pipefail", ': >"$SUITE_RECORDS/failed-lines"']
    for line_number, command in commands.items():
        lines.append(f"export SUITE_LINE={line_number}")
        lines.append(f'eval {shlex.quote(command)} &>"$SUITE_RECORDS/$SUITE_LINE.log" ||')
        lines.append('  echo $SUITE_LINE >>"$SUITE_RECORDS/failed-lines"')
    return "\n".join(lines) + "\n"


def run_commands(commands, work_directory, record_directory, control_directory="", apple_ld64=""):
    """Run `commands` in an empty `work_directory`, and record the results in `record_directory`.

    The linker is probelink if `control_directory` has the control's records, and otherwise ld64.lld.
    """
    for directory in (work_directory, record_directory):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
    script_path = record_directory / "script"
    script_path.write_text(format_script(commands), errors="surrogateescape")
    environment = {
        "PATH": f"{WRAPPER_DIRECTORY}:{tools.get_llvm_directory()}:{os.environ['PATH']}",
        "PYTHONPATH": tools.SOURCE_DIRECTORY,
        "LLD_VERSION": "LLD 1.0",
        "SUITE_RECORDS": record_directory,
        "SUITE_CONTROL_RECORDS": control_directory,
        "SUITE_TIMEOUT": str(LINK_TIMEOUT_SECONDS),
        "SUITE_REFERENCE_OPTIONS": " ".join(LLD_OPTIONS),
        "SUITE_LLD": tools.get_llvm_tool("ld64.lld"),
        "SUITE_LLVM_MC": tools.get_llvm_tool("llvm-mc"),
        "SUITE_PYTHON": sys.executable,
        "SUITE_APPLE_LD64": apple_ld64,
    }
    tools.run("bash", script_path, cwd=work_directory, env=environment, stdin=subprocess.DEVNULL)
