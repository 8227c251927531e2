"""Writes the files with which a build system compiles each ThinLTO module in a separate process.

Every module that was given as a file gets an index, even if it is not loaded, because a build system declares the
outputs of a command before it runs the command.
"""

import os

from probelink.errors import ErrorContext
from probelink.files import read_bytes
from probelink.formats.bitcode.container import is_bitcode
from probelink.formats.bitcode.index_files import encode_skipped_index, replace_module_paths
from probelink.linker.load.lto.backend import FULL_LTO_TASK, create_directory, get_object_path
from probelink.linker.load.lto.modules import find_object_path
from probelink.linker.load.lto.outputs import encode_empty_object, get_saved_object_path, write_file
from probelink.linker.model.tables import LOADED
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.lto.modules import BitcodeModule
lazy from probelink.linker.load.lto.workspace import Workspace
lazy from probelink.linker.options.settings import Options

INDEX_SUFFIX = ".thinlto.bc"
IMPORTS_SUFFIX = ".imports"


def get_module_path(options: Options, input_path: str) -> str:
    """Return the path of the module whose summary is at `input_path`, for --thinlto-object-suffix-replace."""
    old_suffix, new_suffix = options.thinlto_suffixes
    return input_path.removesuffix(old_suffix) + new_suffix if input_path.endswith(old_suffix) else input_path


def get_output_stem(options: Options, input_path: str, new_prefix: str) -> str:
    """Return the path of a module with `new_prefix` in place of the old prefix, and create its directory."""
    path, old_prefix = get_module_path(options, input_path), options.thinlto_prefixes[0]
    if path.startswith(old_prefix):
        path = new_prefix + path.removeprefix(old_prefix)
    create_directory(os.path.dirname(path))
    return path


def write_module_files(options: Options, input_path: str, index: bytes, imports: bytes = b"") -> None:
    stem = get_output_stem(options, input_path, options.thinlto_prefixes[1])
    write_file(stem + INDEX_SUFFIX, index)
    if options.emit_thinlto_imports:
        write_file(stem + IMPORTS_SUFFIX, imports)


def write_index_files(ctx: LinkContext, workspace: Workspace) -> None:
    """Write the files of each loaded module. The index of a full LTO module is empty."""
    options = ctx.options
    new_paths = {
        os.fsencode(path): os.fsencode(get_module_path(options, module.identifier))
        for module, path in workspace.module_paths.items()
    }
    for module, path in workspace.module_paths.items():
        index, imported_paths = b"", []
        if module.file.is_thin:
            with ErrorContext(f"the ThinLTO index of {module.name}"):
                index = replace_module_paths(read_bytes(path + INDEX_SUFFIX), new_paths)
        if module.file.is_thin and options.emit_thinlto_imports:
            imported_paths = read_bytes(path + IMPORTS_SUFFIX).splitlines()
        write_module_files(options, module.identifier, index, b"".join(new_paths[p] + b"\n" for p in imported_paths))


def write_skipped_index_files(ctx: LinkContext, modules: dict[int, BitcodeModule]) -> None:
    """Write an index that yields an empty object for each bitcode file that is not loaded, under any of its names."""
    objects, index = ctx.tables.objects, encode_skipped_index()
    loaded_paths = {os.path.realpath(m.path) for obj, m in modules.items() if m.path and objects.state[obj] == LOADED}
    for obj in range(1, objects.count):
        if objects.state[obj] != LOADED and (obj in modules or is_bitcode(ctx.get_object_data(obj))):
            path = find_object_path(ctx, obj)
            if path and os.path.realpath(path) not in loaded_paths:
                write_module_files(ctx.options, path, index)


def write_object_list(options: Options, thin_modules: list[BitcodeModule]) -> None:
    """Write the paths at which the final link expects the objects of `thin_modules`."""
    _, index_prefix, object_prefix = options.thinlto_prefixes
    paths = [get_output_stem(options, module.identifier, object_prefix or index_prefix) for module in thin_modules]
    write_file(options.thinlto_object_list_path, os.fsencode("".join(f"{path}\n" for path in paths)))


def write_full_lto_object(ctx: LinkContext, workspace: Workspace | None) -> None:
    """Write the object of the full LTO modules, which includes parts of split units. Without any, it is empty."""
    if workspace and os.path.exists(compiled_path := get_object_path(workspace, FULL_LTO_TASK)):
        contents = read_bytes(compiled_path)
    else:
        contents = encode_empty_object(ctx)
    write_file(get_saved_object_path(ctx, ctx.options.lto_object_path, 0, has_thin_modules=True), contents)
