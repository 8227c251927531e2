"""probelink: a Mach-O linker with support for DTrace, XRay and pseudo probes."""

lazy import os
lazy from collections.abc import Callable

from probelink.errors import ProbelinkError
lazy from probelink.linker.driver import run_link

__all__ = ["ProbelinkError", "link"]
__version__ = "0.1.0"


def link(*arguments: str | os.PathLike[str], on_warning: Callable[[str], object] | None = None) -> None:
    """Run a link with the `ld64.probelink` command line `arguments`.

    Each warning is passed to `on_warning`, or printed to standard error if that is None. A failed link raises
    `ProbelinkError`, whose `args` has one message for each error, and leaves an existing output file unchanged.
    Calls share no state, so they may be repeated or run concurrently on several threads.
    """
    run_link(arguments, on_warning)
