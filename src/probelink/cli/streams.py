"""Makes the standard streams safe to use, whether they are closed, full or have an unsuitable encoding."""

import os
import sys
lazy from collections.abc import Iterable, Iterator
lazy from itertools import batched
lazy from typing import TextIO

STDIN_DESCRIPTOR, STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR = 0, 1, 2
LINES_PER_WRITE = 1024


def redirect_to_null_device(descriptor: int, flags: int) -> None:
    null_descriptor = os.open(os.devnull, flags)
    if null_descriptor == descriptor:
        os.set_inheritable(descriptor, True)
    else:
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)


def reopen_closed_stream(descriptor: int, mode: str, flags: int) -> TextIO:
    """Occupy the closed `descriptor`, so that no file that is opened later is mistaken for a standard stream."""
    redirect_to_null_device(descriptor, flags)
    return open(descriptor, mode, errors="backslashreplace", closefd=False)  # type: ignore[return-value]


def configure_standard_streams() -> None:
    """Replace each closed stream, and make standard output print a name with the bytes that it has in its file."""
    sys.stdin = sys.stdin or reopen_closed_stream(STDIN_DESCRIPTOR, "r", os.O_RDONLY)
    # The descriptor is read-only, so that printing a result still fails instead of discarding it.
    sys.stdout = sys.stdout or reopen_closed_stream(STDOUT_DESCRIPTOR, "w", os.O_RDONLY)
    sys.stderr = sys.stderr or reopen_closed_stream(STDERR_DESCRIPTOR, "w", os.O_WRONLY)
    if sys.stdout is sys.__stdout__:
        sys.stdout.reconfigure(encoding=sys.getfilesystemencoding(), errors="surrogateescape")  # type: ignore[union-attr]


def encode_lines(lines: Iterable[str]) -> Iterator[bytes]:
    """Yield the bytes of `lines`, which include their line feeds, in chunks that amortize the cost of a write."""
    return (os.fsencode("".join(batch)) for batch in batched(lines, LINES_PER_WRITE, strict=False))


def discard_unwritable_output() -> None:
    """Flush both output streams. Discard what cannot be written, which would make the interpreter fail at exit."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            redirect_to_null_device(stream.fileno(), os.O_WRONLY)
