"""Writes the tar archive for --reproduce. In its root directory, `ld64.probelink @response.txt` repeats the link."""

import io
import os
import tarfile

from probelink import __version__
from probelink.files import AtomicFile, read_bytes
from probelink.linker.context import LinkContext
from probelink.linker.options.parser import parse_options
from probelink.linker.reports.dependencies import OUTPUT_PATH_OPTIONS, list_input_paths, split_command_line
lazy from probelink.linker.options.settings import Options

DIRECTORY_MODE = 0o755


def get_archive_path(path: str) -> str:
    """Return the path at which the archive stores `path`, relative to the archive's root directory."""
    return os.path.abspath(path).lstrip("/") or "."


def quote_argument(argument: str) -> str:
    """Quote `argument` for a response file if necessary, in a form that ld64.lld also reads."""
    escaped_argument = argument.replace("\\", "\\\\").replace('"', '\\"')
    return argument if argument.split() == [escaped_argument] and "'" not in argument else f'"{escaped_argument}"'


def rewrite_command_line(options: Options) -> tuple[list[str], list[str]]:
    """Return the lines of the response file, with paths into the archive, and the directories that they name."""
    directories: list[str] = []
    lines = [f"-final_output {quote_argument(options.final_output)}"]  # the install name must not change with -o

    def rewrite_input_path(path: str) -> str:
        sysroot_paths = [root + path for root in options.syslibroots if os.path.isabs(path) and root != path]
        directories.extend(filter(os.path.isdir, [*sysroot_paths, path]))
        # A path that exists under a -syslibroot stays unchanged, because that root is itself rewritten.
        if any(map(os.path.exists, sysroot_paths)) or not os.path.exists(path):
            return path
        return get_archive_path(path)

    for argument in split_command_line(options.arguments):
        values = argument.values
        if argument.name == "-filelist":
            listed_inputs = parse_options([argument.name, *values]).inputs
            lines += [quote_argument(rewrite_input_path(listed_input.name)) for listed_input in listed_inputs]
        elif argument.name != "--reproduce":
            if argument.path_index is not None:
                path, is_output = values[argument.path_index], argument.name in OUTPUT_PATH_OPTIONS
                values[argument.path_index] = os.path.basename(path) if is_output else rewrite_input_path(path)
            lines.append((argument.prefix + " ".join(map(quote_argument, values))).rstrip())
    return lines, directories


def add_directory(archive: tarfile.TarFile, name: str) -> None:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode = tarfile.DIRTYPE, DIRECTORY_MODE
    archive.addfile(entry)


def add_file(archive: tarfile.TarFile, name: str, contents: bytes | memoryview) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(contents)
    archive.addfile(entry, io.BytesIO(contents))


def write_reproducer(ctx: LinkContext) -> None:
    root_directory = os.path.basename(ctx.options.reproducer_path).removesuffix(".tar")
    response_lines, directories = rewrite_command_line(ctx.options)
    with AtomicFile(ctx.options.reproducer_path) as file, tarfile.open(fileobj=file, mode="w|") as archive:
        add_file(archive, f"{root_directory}/response.txt", os.fsencode("\n".join([*response_lines, ""])))
        add_file(archive, f"{root_directory}/version.txt", f"probelink {__version__}\n".encode())
        for directory in sorted({*map(get_archive_path, directories)}):
            add_directory(archive, f"{root_directory}/{directory}")
        for path in list_input_paths(ctx):
            add_file(archive, f"{root_directory}/{get_archive_path(path)}", read_bytes(path))
