"""Runs the C preprocessor on a provider file, as `dtrace -C` does."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
lazy import shutil
lazy import subprocess

from probelink.errors import ErrorContext, ProbelinkError

__all__ = ["Preprocessor"]

DEFAULT_PROGRAMS = ("clang", "cpp")
D_MACRO_FLAGS = ("-D__SUNW_D=1",)
# These flags make a preprocessor other than clang select the conditional branches for Apple's platforms.
APPLE_MACRO_FLAGS = ("-D__APPLE__=1", "-D__MACH__=1", "-U__linux__", "-U__linux", "-Ulinux", "-Uunix")
# The operating system in the target triple of each architecture that macOS does not support.
OS_BY_ARCHITECTURE = {
    "arm64_32": "watchos",
    "armv7k": "watchos",
    "armv7": "ios",
    "armv7s": "ios",
    "armv6": "ios",
    "armv4t": "ios",
}


@dataclass(frozen=True)
class Preprocessor:
    """The configuration of the C preprocessor.

    `options` are -D, -I and -U flags. `program` defaults to clang, or to cpp if clang is not on the PATH.
    Setting `architecture` requires clang.
    """

    options: Sequence[str] = ()
    architecture: str | None = None
    program: str | None = None

    def build_command(self) -> list[str]:
        program = self.program or next(filter(shutil.which, DEFAULT_PROGRAMS), None)
        if not program:
            raise ProbelinkError("-C requires clang or cpp: install one, or select a program with -xcpppath=PROGRAM")
        if "clang" in os.path.basename(program):
            architecture = self.architecture or "arm64"
            target_flags = [f"--target={architecture}-apple-{OS_BY_ARCHITECTURE.get(architecture, 'macos')}"]
        elif self.architecture:
            raise ProbelinkError(f"-arch with -C requires clang, not {program}: select clang with -xcpppath=PROGRAM")
        else:
            target_flags = list(APPLE_MACRO_FLAGS)
        return [program, "-E", "-x", "c", *target_flags, *D_MACRO_FLAGS, *self.options]

    def preprocess_source(self, text: str, filename: str) -> str:
        """Return `text` after preprocessing, with line markers that refer to `filename`."""
        escaped_filename = "".join(f"\\{byte:03o}" for byte in os.fsencode(filename))
        if text.startswith("#!"):  # a shebang line is not a valid directive
            text = "//" + text
        source = f'#line 1 "{escaped_filename}"\n{text}'
        command = [*self.build_command(), "-iquote", os.path.dirname(filename) or ".", "-"]
        with ErrorContext(f"cannot run {command[0]}"):
            process = subprocess.run(command, input=os.fsencode(source), capture_output=True)
        diagnostics = process.stderr.decode(errors="replace")
        if process.returncode:
            message = f"the C preprocessor failed with exit status {process.returncode}"
            raise ProbelinkError(f"{filename}: {message}\n{diagnostics}".rstrip())
        sys.stderr.write(diagnostics)
        return os.fsdecode(process.stdout)
