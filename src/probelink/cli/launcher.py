"""The entry point of the installed commands, which `bin/probelink` starts with `python -I -S`."""

import os
import sys
lazy import binascii
lazy import site
lazy from collections.abc import Sequence
lazy from importlib.machinery import ModuleSpec, PathFinder
lazy from typing import NoReturn

from probelink.cli import main


class SiteFallbackFinder:
    """The last meta path finder. It adds the interpreter's site directories when a module is not found without them.

    Dependencies are usually installed beside probelink, so most commands do not pay for `site` and its .pth files.
    """

    def __init__(self) -> None:
        self.has_run = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if self.has_run or path is not None or name in sys.stdlib_module_names:
            return None
        self.has_run = True
        site.main()  # an isolated interpreter omits the user's site directory
        return PathFinder.find_spec(name)


def restore_environment() -> None:
    """Restore the variables that `bin/probelink` saved, for the programs that a command starts."""
    if (executable := os.environ.pop("PROBELINK_SAVED_PYTHONEXECUTABLE", None)) is not None:
        os.environ["PYTHONEXECUTABLE"] = executable
    if descriptor := os.environ.pop("PROBELINK_ENVIRONMENT_DESCRIPTOR", None):
        with open(int(descriptor), "rb") as file:
            entries = binascii.a2b_base64(file.read()).split(b"\0")[:-1]
        if entries:  # there are none if the host lacks the `base64` program
            os.environb.clear()
            os.environb.update(entry.partition(b"=")[::2] for entry in entries if entry.find(b"=") > 0)


def run_isolated(arguments: list[str]) -> NoReturn:
    """Run the command line `arguments`, and exit with its status."""
    if arguments[:1] != ["link"]:  # a link starts this interpreter again for LTO, which PYTHONEXECUTABLE would affect
        restore_environment()
    sys.meta_path.append(SiteFallbackFinder())
    # `main` has flushed the streams. The operating system frees memory faster than the interpreter's finalization does.
    os._exit(main(arguments))
