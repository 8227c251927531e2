"""Merges the code generation data of the loaded objects, from which a later build outlines and merges functions."""

from probelink.errors import ProbelinkError
from probelink.files import read_bytes
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.load.lto.compiled_objects import has_section
from probelink.linker.load.lto.llvm_lto2 import escape_argument
from probelink.linker.load.lto.messages import get_failure_reason
from probelink.linker.load.lto.outputs import encode_empty_object, write_file
from probelink.linker.load.lto.toolchain import find_llvm_program
from probelink.linker.load.lto.workspace import Workspace

PROGRAM_NAME = "llvm-cgdata"
SECTION_NAMES = (b"__llvm_outline", b"__llvm_merge")


@timed_pass
def write_codegen_data(ctx: LinkContext) -> None:
    """Write the file of --codegen-data-generate-path. Its format changes with LLVM, so LLVM's own program writes it."""
    if not (program_path := find_llvm_program(PROGRAM_NAME, ctx.options.lto_library_path)):
        raise ProbelinkError(
            f"--codegen-data-generate-path requires {PROGRAM_NAME}, which is not installed with any clang on the PATH"
        )
    objects = [obj for obj in ctx.loaded_objects if any(has_section(ctx, obj, name) for name in SECTION_NAMES)]
    contents = [ctx.get_object_data(obj) for obj in objects] or [memoryview(encode_empty_object(ctx))]
    with Workspace() as workspace:
        paths = [workspace.write_file(workspace.create_path("object"), [data]) for data in contents]
        arguments = [escape_argument(path) + b"\n" for path in paths]
        response_path = workspace.write_file(workspace.create_path("arguments"), arguments)
        merged_path = workspace.create_path("merged")
        result = workspace.run_program([program_path, "--merge", "--output", merged_path, f"@{response_path}"])
        if result.exit_status:
            reason = get_failure_reason(PROGRAM_NAME, result)
            for obj, path in reversed(list(zip(objects, paths, strict=False))):
                reason = reason.replace(path, ctx.get_object_name(obj))
            raise ProbelinkError(f"--codegen-data-generate-path: {reason}")
        write_file(ctx.options.codegen_data_path, read_bytes(merged_path))
