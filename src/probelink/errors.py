"""The errors and warnings that are reported to users. Any other exception is a bug in probelink."""

import os
import sys

__all__ = ["ChainedFixupError", "ErrorContext", "FormatError", "ProbelinkError", "print_warning"]

NOTE_PREFIX = ">>> "  # starts each further line of a message
HINT_LABEL = "hint:"
# Select Graphic Rendition sequences of ECMA-48.
RESET, BOLD, BOLD_RED, BOLD_MAGENTA, BOLD_CYAN = "\x1b[0m", "\x1b[1m", "\x1b[1;31m", "\x1b[1;35m", "\x1b[1;36m"


class ProbelinkError(Exception):
    """A command failed. The message states the cause and, where applicable, the file."""


class FormatError(ProbelinkError):
    """The input violates its file format. The message omits the file name, which `ErrorContext` adds."""


class ChainedFixupError(ProbelinkError):
    """A pointer cannot be encoded as a chained fixup, but can be encoded with rebase and bind opcodes."""


def print_diagnostic(text: str) -> None:
    """Print `text` to standard error. A failure to do so does not change the result of a command."""
    try:
        if sys.stderr:
            print(text, file=sys.stderr, flush=True)
    except OSError:
        pass


def escape_unprintable(line: str) -> str:
    """Escape the unprintable characters in `line`.

    A name from an input file can contain terminal control sequences, or surrogates that cannot be encoded.
    """
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def should_use_color(color_mode: str) -> bool:
    """Return whether standard error gets color in `color_mode`, which is "always", "never" or "auto"."""
    if color_mode != "auto":
        return color_mode == "always"
    if os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb":
        return False
    try:
        return sys.stderr.isatty()
    except AttributeError, ValueError:  # the stream is absent or closed
        return False


def print_message(label: str, label_style: str, message: str, color_mode: str) -> None:
    """Print `message` after `label`. Line feeds and tabs are its only control characters that are not escaped."""
    title, *notes = ["\t".join(map(escape_unprintable, line.split("\t"))) for line in message.split("\n")]
    if should_use_color(color_mode):
        label, title = f"{label_style}{label}{RESET}", f"{BOLD}{title}{RESET}"
        hint_prefix, colored_prefix = NOTE_PREFIX + HINT_LABEL, f"{NOTE_PREFIX}{BOLD_CYAN}{HINT_LABEL}{RESET}"
        notes = [colored_prefix + note[len(hint_prefix) :] if note.startswith(hint_prefix) else note for note in notes]
    print_diagnostic("\n".join([f"probelink: {label} {title}", *notes]))


def print_error(message: str, color_mode: str = "auto") -> None:
    print_message("error:", BOLD_RED, message, color_mode)


def print_warning(message: str, color_mode: str = "auto") -> None:
    print_message("warning:", BOLD_MAGENTA, message, color_mode)


class ErrorContext:
    """A context manager that converts FormatError, EOFError and OSError to a ProbelinkError that starts with `name`.

    A read past the end of an input raises EOFError. An IndexError is not converted: it is a bug in probelink.
    """

    def __init__(self, name: object) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, FormatError):
            raise ProbelinkError(f"{self.name}: {error}") from None
        if isinstance(error, EOFError):
            message = "the file is truncated or corrupt: it contains an offset or index that is out of bounds"
            raise ProbelinkError(f"{self.name}: {message}") from error
        if isinstance(error, OSError):
            raise ProbelinkError(f"{self.name}: {error.strerror or error}") from None
