"""Finds the files that a link reads, and writes -dependency_info, from which Xcode decides when to relink."""

import os
lazy from collections.abc import Iterator

from probelink import __version__
from probelink.files import AtomicFile
from probelink.linker.context import LinkContext
from probelink.linker.options.parser import SEPARATE_OPTIONS, consume_option, get_primary_spelling

# A record of the dependency file is one of these opcodes, followed by a C string.
OPCODE_VERSION, OPCODE_INPUT, OPCODE_NOT_FOUND, OPCODE_OUTPUT = b"\x00", b"\x10", b"\x11", b"\x40"

# A value is a path if its placeholder in the option table starts with one of these names.
PATH_PLACEHOLDERS = ("path", "file", "directory", "executable")
# The link writes to the path of these options.
OUTPUT_PATH_OPTIONS = (
    *("-o", "-map", "-dependency_info", "--time-trace", "--print-symbol-order", "--reproduce"),
    *("-dot", "-sdk_imports", "-trace_symbol_layout_file"),
    *("-object_path_lto", "-cache_path_lto", "--codegen-data-generate-path", "--thinlto-index-only"),
)
# The path of these options is neither an input nor an output of the link.
UNTRACKED_PATH_OPTIONS = ("-rpath", "-oso_prefix", "-add_ast_path", "-dtrace", "-lto_library", "-executable_path")


class ParsedArgument:
    """An option with its values, or an input file, which has an empty `name` and its path as the only value."""

    def __init__(self, prefix: str, values: list[str], path_index: int | None) -> None:
        self.prefix = prefix  # the text before the first value, such as "-o ", "-L" or "--icf="
        self.name = prefix.rstrip(" =")
        self.values = values
        # The index in `values` of an input or output path, if there is one.
        self.path_index = None if self.name in UNTRACKED_PATH_OPTIONS else path_index


def split_command_line(arguments: list[str]) -> Iterator[ParsedArgument]:
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if not argument.startswith("-"):
            yield ParsedArgument("", [argument], 0)
            continue
        row, values = consume_option(argument, remaining_arguments)
        prefix = argument + " " if argument in SEPARATE_OPTIONS else argument.removesuffix("".join(values))
        placeholders = get_primary_spelling(row).split("<")[1:]
        path_indexes = (index for index, name in enumerate(placeholders) if name.startswith(PATH_PLACEHOLDERS))
        yield ParsedArgument(prefix, values, next(path_indexes, None))


def list_input_paths(ctx: LinkContext) -> list[str]:
    """Return the sorted absolute paths of the loaded files and of the input files that options name."""
    paths = [file.path for file in ctx.files if not file.is_lto_output] + [ctx.options.sdk_settings_path]
    for argument in split_command_line(ctx.options.arguments):
        if argument.path_index is not None and argument.name not in OUTPUT_PATH_OPTIONS:
            path = argument.values[argument.path_index]
            paths.append(path)
            if argument.name == "-filelist":  # its value may be file,directory
                paths.append(path.partition(",")[0])
    return sorted({os.path.abspath(path) for path in paths if os.path.isfile(path)})


def write_dependency_info(ctx: LinkContext, missing_paths: list[str]) -> None:
    """Write the dependency file. `missing_paths` are the paths that library searches tried and did not find."""
    options = ctx.options
    paths_by_opcode = {
        OPCODE_INPUT: list_input_paths(ctx),
        OPCODE_NOT_FOUND: missing_paths,
        OPCODE_OUTPUT: [path for path in (options.output_path, options.map_path, options.sdk_imports_path) if path],
    }
    records = [OPCODE_VERSION + f"probelink {__version__}\0".encode()]
    for opcode, paths in paths_by_opcode.items():
        records += [opcode + os.fsencode(path) + b"\0" for path in sorted({*map(os.path.abspath, paths)})]
    with AtomicFile(options.dependency_info_path) as file:
        file.writelines(records)
