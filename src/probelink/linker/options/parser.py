"""Parses a command line into `Options`, using the option table."""

import os
lazy import difflib
lazy from collections.abc import Iterable, Iterator

from probelink.errors import ErrorContext, ProbelinkError
from probelink.files import read_text
from probelink.linker.options.actions import add_input_file, reject_option
from probelink.linker.options.response_files import split_arguments
from probelink.linker.options.settings import Options
from probelink.linker.options.table import OPTIONS
lazy from probelink.linker.options.actions import Row

MAX_RESPONSE_FILE_DEPTH = 32
# An argument with one of these prefixes is an install name or a run path, not a response file.
DYLD_PATH_PREFIXES = ("@rpath", "@loader_path", "@executable_path")
# An argument with one of these prefixes is an option of Apple's linker, not -l<name>.
NON_LIBRARY_PREFIXES = ("-lazy", "-lto_", "-load_", "-ld_")
COLOR_OPTIONS = "--color-diagnostics", "--no-color-diagnostics"
# The suggestions for options of ELF linkers, for which a similar spelling has another meaning or does not exist.
EQUIVALENTS_OF_ELF_OPTIONS = {
    "-Bstatic": [],
    "-Bdynamic": [],
    "--gc-sections": ["-dead_strip"],
    "--whole-archive": ["-force_load"],
    "-soname": ["-install_name"],
    "--thinlto-cache-dir": ["-cache_path_lto"],
}


def index_options() -> tuple[dict[str, tuple[int, Row]], dict[str, Row]]:
    """Return two indexes of the option table.

    The first maps each option whose values are separate arguments to its value count and its row. The second maps the
    prefix of each option whose value is joined to it, such as -l or --icf=, to its row.
    """
    separate_options, joined_options = {}, {}
    for rows in OPTIONS.values():
        for row in rows:
            spellings = row[0].split(" | ")
            value_count = spellings[0].count("<")
            for spelling in spellings:
                name, bracket, _ = spelling.partition(" ")[0].partition("<")
                if bracket:
                    joined_options[name] = row
                else:
                    separate_options[name] = value_count, row
                if name.endswith("="):  # --name=value can also be written as --name value
                    separate_options.setdefault(name[:-1], (1, row))
    return separate_options, joined_options


SEPARATE_OPTIONS, JOINED_OPTIONS = index_options()


def get_primary_spelling(row: Row) -> str:
    """Return the first spelling in `row`, which has a placeholder for each value."""
    return row[0].partition(" | ")[0]


def read_response_file(path: str) -> list[str]:
    with ErrorContext(path):
        return split_arguments(read_text(path))


def is_response_file(argument: str) -> bool:
    """Return whether `argument` is @ followed by the path of a file. Any other argument is literal, as in ld64."""
    if not argument.startswith("@") or argument.startswith(DYLD_PATH_PREFIXES):
        return False
    return os.path.exists(argument[1:]) and not os.path.isdir(argument[1:])


def expand_response_files(arguments: Iterable[str], depth: int = 0) -> Iterator[str]:
    """Yield `arguments`, with each @file replaced recursively by the arguments in that file."""
    for argument in arguments:
        if not is_response_file(argument):
            yield argument
        elif depth == MAX_RESPONSE_FILE_DEPTH:
            raise ProbelinkError(f"{argument[1:]}: response files nest more than {MAX_RESPONSE_FILE_DEPTH} levels deep")
        else:
            yield from expand_response_files(read_response_file(argument[1:]), depth + 1)


def format_unknown_option(argument: str) -> str:
    known_names = [*SEPARATE_OPTIONS, *JOINED_OPTIONS]
    matches = difflib.get_close_matches(argument.partition("=")[0], known_names, n=1, cutoff=0.8)
    if (name := argument.partition("=")[0]) in EQUIVALENTS_OF_ELF_OPTIONS:
        matches = EQUIVALENTS_OF_ELF_OPTIONS[name]
    suggestion = f"; did you mean {matches[0]}?" if matches else ""
    return f"unknown or unsupported option {argument}{suggestion}"


def consume_option(argument: str, remaining_arguments: Iterator[str]) -> tuple[Row, list[str]]:
    """Return the row and the values of the option `argument`, consuming separate values from `remaining_arguments`."""
    if argument in SEPARATE_OPTIONS:
        value_count, row = SEPARATE_OPTIONS[argument]
        values = [value for _, value in zip(range(value_count), remaining_arguments, strict=False)]
        if len(values) < value_count:
            raise ProbelinkError(f"{argument}: a value is missing; expected {get_primary_spelling(row)}")
        return row, values
    prefix = max(filter(argument.startswith, JOINED_OPTIONS), key=len, default="")
    is_malformed_alias = prefix == "-i" and ":" not in argument  # many options of other linkers start with -i
    if not prefix or is_malformed_alias or (prefix == "-l" and argument.startswith(NON_LIBRARY_PREFIXES)):
        raise ProbelinkError(format_unknown_option(argument))
    value = argument[len(prefix) :]
    if not value and not prefix.endswith("="):  # the value is the next argument, as in `-l name`
        value = next(remaining_arguments, "")
    return JOINED_OPTIONS[prefix], [value]


def parse_options(arguments: Iterable[str | os.PathLike[str]]) -> Options:
    options = Options()
    options.arguments = list(expand_response_files([os.fspath(argument) for argument in arguments]))
    remaining_arguments = iter(options.arguments)
    for argument in remaining_arguments:
        if not argument.startswith("-"):
            add_input_file(options, argument)
            continue
        (_, action, description), values = consume_option(argument, remaining_arguments)
        if action is reject_option:
            raise ProbelinkError(f"{argument} is not supported: {description}")
        with ErrorContext(argument):
            action(options, *values)
    return options


def find_color_mode(arguments: list[str]) -> str:
    """Return the color mode that `arguments` request, even if one of their other options is invalid."""
    # A response file that is a pipe cannot be read again.
    arguments = [each for each in arguments if not is_response_file(each) or os.path.isfile(each[1:])]
    try:
        color_options = [each for each in expand_response_files(arguments) if each.startswith(COLOR_OPTIONS)]
        return parse_options(color_options).color_mode
    except ProbelinkError:
        return "auto"
