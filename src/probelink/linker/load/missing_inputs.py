"""Reports all the libraries, frameworks and files of the command line that do not exist."""

import errno
import os

from probelink.linker.diagnostics.messages import format_message
from probelink.linker.options.settings import InputArgument
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.search_paths import SearchPaths

LIBRARY_EXTENSIONS = ".a", ".dylib", ".tbd", ".so", ".framework"


def report_input_errors(
    ctx: LinkContext, search_paths: SearchPaths, first_errors: list[str], arguments: list[InputArgument]
) -> None:
    """Raise ProbelinkError with `first_errors`, and with an error for each of `arguments` that does not exist."""
    missing_errors = [message for argument in arguments if (message := diagnose_input(search_paths, argument))]
    messages = list(dict.fromkeys(first_errors + missing_errors))
    ctx.report_errors(range(len(messages)), messages.__getitem__)


def diagnose_input(search_paths: SearchPaths, argument: InputArgument) -> str:
    """Return an error message if `argument` does not exist, or else ""."""
    if not (path := search_paths.find_input(argument)):
        prefix = "-l" if argument.lookup == "library" else ""
        title = f"{argument.lookup} not found: {prefix}{argument.name}"
        return format_message(title, [], find_hint(search_paths, argument))
    try:
        os.stat(path)
    except OSError as error:
        return f"{path}: {error.strerror}" if error.errno == errno.ENOENT else ""
    except ValueError:  # the path has a NUL
        pass
    return ""


def find_hint(search_paths: SearchPaths, argument: InputArgument) -> str:
    """Return a hint if another spelling of `argument` exists or the link has no SDK, or else ""."""
    stem, extension = os.path.splitext(argument.name)
    stem = stem if extension in LIBRARY_EXTENSIONS else argument.name
    spellings = [("library", stem.removeprefix("lib")), ("library", stem), ("framework", stem)]
    for lookup, name in spellings:
        if name and (path := search_paths.find_input(InputArgument(lookup, name))):
            return f"{'-l' if lookup == 'library' else '-framework '}{name} would find {path}"
    if absent_roots := [root for root in search_paths.options.syslibroots if not os.path.isdir(root)]:
        return f"the -syslibroot {absent_roots[0]} is not a directory"
    if not search_paths.sysroots and (argument.lookup == "framework" or argument.name == "System"):
        return "the link has no SDK; pass -syslibroot to the linker, or -isysroot to Clang"
    return ""
