"""The interface of the two back ends, and the error handling that they share.

A back end compiles in *tasks*. Task 0 merges the full LTO modules, and each later task compiles one ThinLTO module.
"""

import os

from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.formats.bitcode.symtab import parse_symbol_listings
from probelink.linker.load.lto.messages import forward_messages, get_failure_reason
lazy from probelink.formats.bitcode.symtab import SymbolTable
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.lto.modules import BitcodeModule
lazy from probelink.linker.load.lto.workspace import ProgramResult, Workspace

FULL_LTO_TASK = 0
FIRST_THIN_TASK = 1
OUTPUT_NAME = "out"
USAGE_ERROR_MARKERS = ("command line argument", " option: ")
MODULES_PER_LISTING = 256  # this keeps the command line below the system's limit

type Resolutions = dict[BitcodeModule, bytes]  # the loaded modules in layout order, with a byte for each symbol


class Backend:
    """A subclass writes the object of task N to the workspace file `out.N`, and with -save-temps, its bitcode too."""

    def __init__(self, ctx: LinkContext, path: str) -> None:
        self.ctx, self.options, self.path = ctx, ctx.options, path
        self.name = os.path.basename(path)
        self.has_messages = False  # whether the compilation printed anything

    def list_symbols(self, workspace: Workspace, modules: list[BitcodeModule]) -> ProgramResult:
        """Run a program that prints the symbols of `modules`, in the format of `llvm-lto2 dump-symtab`."""
        raise NotImplementedError

    def compile_modules(self, workspace: Workspace, resolutions: Resolutions) -> list[BitcodeModule]:
        """Run all tasks, and return the module of each ThinLTO task."""
        raise NotImplementedError

    def validate_module(self, workspace: Workspace, module: BitcodeModule, resolutions: bytes) -> ProgramResult:
        """Run a program that fails if `module` cannot be compiled on its own."""
        raise NotImplementedError

    def get_cache_directory(self) -> str:
        return self.options.lto_cache_directory

    def get_job_count(self) -> int:
        return self.options.lto_job_count or self.ctx.full_thread_pool.thread_count

    def read_symbol_tables(self, workspace: Workspace, modules: list[BitcodeModule]) -> dict[BitcodeModule, str]:
        """Set the symbol table of each of `modules`, and return an error message for each that LLVM cannot read."""
        errors = {}

        def read_batch(batch: list[BitcodeModule]) -> None:
            try:
                for module, table in zip(batch, self.build_symbol_tables(workspace, batch), strict=True):
                    module.symbol_table = table
            except FormatError as error:
                if len(batch) == 1:
                    errors[batch[0]] = f"the bitcode is malformed, or newer than {self.path}: {error}"
                else:
                    read_batch(batch[: len(batch) // 2])
                    read_batch(batch[len(batch) // 2 :])

        batches = [
            modules[start : start + MODULES_PER_LISTING] for start in range(0, len(modules), MODULES_PER_LISTING)
        ]
        self.ctx.full_thread_pool.run_indexed(lambda index: read_batch(batches[index]), len(batches))
        return errors

    def build_symbol_tables(self, workspace: Workspace, modules: list[BitcodeModule]) -> list[SymbolTable]:
        result = self.list_symbols(workspace, modules)
        if result.exit_status:
            reason = get_failure_reason(self.name, result)
            raise FormatError(reason.removeprefix(f"{modules[0].identifier}: "))
        if len(tables := parse_symbol_listings(result.output)) != len(modules):
            raise FormatError(f"{self.name} listed {len(tables)} symbol tables for {len(modules)} files")
        return tables

    def check_result(self, workspace: Workspace, resolutions: Resolutions, result: ProgramResult) -> None:
        """Report the messages of a compilation. If it failed, raise an error that names the module at fault, if any."""
        if not result.exit_status:
            self.has_messages = bool(result.log or result.output)
            forward_messages(self.ctx, result)
            return
        reason = get_failure_reason(self.name, result)
        for module in resolutions:
            if reason.startswith(f"{module.identifier}: "):
                raise ProbelinkError(self.format_module_error(module, reason))
        # The inputs of a thin link may have only summaries, so they cannot be compiled.
        if not self.options.thinlto_index_only and not any(marker in reason for marker in USAGE_ERROR_MARKERS):
            self.validate_modules(workspace, resolutions)
        raise ProbelinkError(f"link-time optimization failed: {reason}")

    def format_module_error(self, module: BitcodeModule, reason: str) -> str:
        """Return a message that also names both tools, because the compiler may be newer than the back end."""
        producer = module.symbol_table.producer.decode("ascii", "replace") if module.symbol_table else ""
        compiler = f"compiler version: {producer}; " if producer and producer.isprintable() else ""
        reason = reason.removeprefix(f"{module.identifier}: ")
        return f"{module.name}: link-time optimization failed: {reason} ({compiler}back end: {self.path})"

    def validate_modules(self, workspace: Workspace, resolutions: Resolutions) -> None:
        modules = list(resolutions)

        def check_module(index: int) -> None:
            module = modules[index]
            if (result := self.validate_module(workspace, module, resolutions[module])).exit_status:
                raise ProbelinkError(self.format_module_error(module, get_failure_reason(self.name, result)))

        self.ctx.full_thread_pool.run_indexed(check_module, len(modules))


def get_object_path(workspace: Workspace, task: int) -> str:
    return workspace.get_path(f"{OUTPUT_NAME}.{task}")


def read_task_object(ctx: LinkContext, workspace: Workspace, task: int) -> tuple[int, int]:
    """Add the object of `task` to the input space, and return its offset and size. The full LTO task may have none."""
    path = get_object_path(workspace, task)
    if task == FULL_LTO_TASK and not os.path.exists(path):
        return 0, 0
    with ErrorContext(path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        return ctx.input_space.add_file(file.fileno(), size), size


def create_directory(path: str) -> str:
    """Create the directory `path` and its parents, and return `path`."""
    with ErrorContext(f"cannot create the directory {path}"):
        os.makedirs(path or ".", exist_ok=True)
    return path
