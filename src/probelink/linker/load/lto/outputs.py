"""Copies the files that the options request out of the workspace: objects, intermediate bitcode and LLVM IR."""

import os

from probelink.files import AtomicFile, read_bytes
from probelink.formats.macho import records
from probelink.formats.macho.constants import MH_OBJECT, MH_SUBSECTIONS_VIA_SYMBOLS
from probelink.linker.load.files import get_file_contents
from probelink.linker.load.lto.backend import FIRST_THIN_TASK, FULL_LTO_TASK, OUTPUT_NAME, create_directory
from probelink.linker.load.lto.workspace import get_configured_temporary_directory
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.lto.modules import BitcodeModule
lazy from probelink.linker.load.lto.workspace import Workspace
lazy from probelink.linker.model.files import InputFile

FULL_LTO_SUFFIXES = {"0.preopt.bc": ".lto.bc", "4.opt.bc": ".lto.opt.bc"}
RESOLUTION_FILE = "resolution.txt"
LIBLTO_THIN_PREFIX = "thin"  # libLTO numbers the ThinLTO modules from 0 after this prefix
FINAL_STAGE = "5.precodegen.bc"
CLANG_SUFFIX_LENGTH = 6  # the number of random hexadecimal digits in the name of a temporary file
DSYM_OBJECT_DIRECTORY = "Contents/Resources/LTO"


def write_file(path: str, contents: bytes | memoryview) -> None:
    with AtomicFile(path) as file:
        file.write(contents)


def encode_empty_object(ctx: LinkContext) -> bytes:
    target = ctx.target
    commands = [records.create_segment_command(target.word_size, "", [])]
    return records.encode_header(
        target.word_size, target.cputype, target.object_cpusubtype, MH_OBJECT, commands, MH_SUBSECTIONS_VIA_SYMBOLS
    )


def get_saved_object_path(ctx: LinkContext, object_path: str, object_index: int, *, has_thin_modules: bool) -> str:
    """Return the path of an object for `-object_path_lto object_path`, and create its directory.

    `object_index` is 0 for the full LTO object, and counts the ThinLTO objects from 1.
    """
    if os.path.isfile(object_path) or not (has_thin_modules or os.path.isdir(object_path) or object_path.endswith("/")):
        create_directory(os.path.dirname(object_path))
        return f"{object_path}.{object_index}" if object_index else object_path
    return os.path.join(create_directory(object_path), f"{object_index}.{ctx.target.name}.lto.o")


def save_object(ctx: LinkContext, file: InputFile, object_index: int, saved_path: str) -> None:
    """Write `file` for -save-temps and to `saved_path`, if that is not empty. The debug map records the last path."""
    index_suffix = f".{object_index}" if object_index else ""
    temporary_path = f"{ctx.options.output_path}{index_suffix}.lto.o" if ctx.options.save_temps else ""
    for path in filter(None, (temporary_path, saved_path)):
        write_file(path, get_file_contents(ctx, file))
        file.path, file.mtime = path, int(os.stat(path).st_mtime)


def find_dsym_object_directory(ctx: LinkContext, modules: list[BitcodeModule]) -> str:
    """Return a directory for objects with debug information if clang will run dsymutil next, or else "".

    Clang runs dsymutil if the command that links also compiles with -g, in which case a module is a temporary file.
    It passes -object_path_lto only to a linker that it recognizes. Otherwise, the objects are kept in the bundle that
    dsymutil is about to complete, so that the command creates nothing else.
    """
    has_temporary_module = any(is_clang_temporary(module.path, ctx.target.name) for module in modules)
    if ctx.options.save_temps or ctx.options.strip_debug or not has_temporary_module:
        return ""
    return f"{ctx.options.final_output}.dSYM/{DSYM_OBJECT_DIRECTORY}"


def is_clang_temporary(path: str, arch: str) -> bool:
    """Return whether `path` is `$TMPDIR/STEM-XXXXXX.o`, or in a universal build `$TMPDIR/STEM-XXXXXX/STEM-ARCH.o`."""
    relative_path = path.removeprefix(os.path.join(get_configured_temporary_directory(), ""))
    top_name, _, nested_name = relative_path.partition("/")
    stem, _, suffix = top_name.removesuffix(".o").rpartition("-")
    is_random_suffix = len(suffix) == CLANG_SUFFIX_LENGTH and not suffix.strip("0123456789abcdef")
    expected_names = (f"{stem}-{suffix}.o", "") if not nested_name else (f"{stem}-{suffix}", f"{stem}-{arch}.o")
    return relative_path != path and is_random_suffix and (top_name, nested_name) == expected_names


def save_intermediate_files(ctx: LinkContext, workspace: Workspace) -> None:
    """Copy the files of -save-temps, whose names in the workspace are `out.TASK.STAGE` and `out.NAME`."""
    output_path = ctx.options.output_path
    for file_name in sorted(os.listdir(workspace.directory)):
        prefix, _, name = file_name.partition(".")
        task, _, stage = name.partition(".")
        if prefix != OUTPUT_NAME or not stage:
            continue
        contents = read_bytes(workspace.get_path(file_name))
        if name == RESOLUTION_FILE:
            write_file(f"{output_path}.{name}", os.fsencode(workspace.restore_module_names(os.fsdecode(contents))))
        elif task == str(FULL_LTO_TASK):
            if stage in FULL_LTO_SUFFIXES:
                write_file(output_path + FULL_LTO_SUFFIXES[stage], contents)
        elif os.path.exists(workspace.get_path(f"{OUTPUT_NAME}.{FIRST_THIN_TASK}")):
            name = f"{int(task) - FIRST_THIN_TASK}.{stage}" if task.isdecimal() else name
            directory = create_directory(f"{output_path}.thinlto.bcs")
            write_file(os.path.join(directory, name.removeprefix(f"{LIBLTO_THIN_PREFIX}.")), contents)


def emit_optimized_bitcode(ctx: LinkContext, workspace: Workspace, task_count: int) -> None:
    """Write the bitcode of the first task to the output path, and that of the Nth further task to `OUTPUT.N`."""
    paths = [workspace.get_path(f"{OUTPUT_NAME}.{task}.{FINAL_STAGE}") for task in range(task_count)]
    for index, path in enumerate(filter(os.path.exists, paths)):
        write_file(ctx.options.output_path + (f".{index}" if index else ""), read_bytes(path))
