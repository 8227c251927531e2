#!/usr/bin/env python3
# The `probelink` script beside this file runs it with `python -I -S`. It is compiled at each start, so it is short.
import os
import sys


def find_import_paths() -> list[str]:
    """Return the `sys.path` entries for the package that was installed with this script, or none if it is elsewhere."""
    prefix = os.path.dirname(os.path.realpath(os.path.dirname(__file__)))
    python = f"python{sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
    for directory in (
        f"{prefix}/lib/{python}/site-packages",
        f"{prefix}/{sys.platlibdir}/{python}/site-packages",
        f"{prefix}/lib/{python}/dist-packages",  # Debian
        f"{prefix}/lib/python/site-packages",  # --user, with a framework build on macOS
        f"{prefix}/src",  # a checkout
        prefix,  # --target
    ):
        if os.path.isfile(f"{directory}/probelink/__init__.py"):
            return [directory]
        for name in os.listdir(directory) if os.access(directory, os.R_OK | os.X_OK) else ():
            if name.startswith("__editable__.probelink-"):
                with open(f"{directory}/{name}", "rb") as file:
                    return [os.fsdecode(file.readline().rstrip(b"\n")), directory]
    return []


sys.path += (import_paths := find_import_paths())
if not import_paths:
    __import__("site").main()
__import__("probelink.cli.launcher").cli.launcher.run_isolated(sys.argv[1:])
