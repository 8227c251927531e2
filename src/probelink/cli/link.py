"""The `probelink link` command, which is also installed as `ld64.probelink`."""

import os

from probelink.cli.startup import configure_link_startup
from probelink.errors import ProbelinkError, print_error
lazy from probelink.linker.driver import run_link
lazy from probelink.linker.options.parser import find_color_mode


def main(arguments: list[str]) -> int:
    configure_link_startup()  # must precede the first use of `run_link`, which imports the linker
    try:
        context = run_link(arguments, None, owns_process=True)
    except ProbelinkError as error:
        color_mode = find_color_mode(arguments)
        for message in error.args:
            print_error(message, color_mode)
        os._exit(1)  # the traceback still references the context
    if context is None:
        return 0
    # Everything that a link prints is flushed already.
    # Exit while `context` is still referenced: the operating system frees its memory faster than Python does.
    os._exit(0)
