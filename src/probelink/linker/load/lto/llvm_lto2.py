"""The back end that runs llvm-lto2, which exposes the interface of LLVM that lld uses."""

import os

from probelink.formats.bitcode.symtab import SYMBOL
from probelink.linker.load.lto.backend import OUTPUT_NAME, Backend, create_directory
from probelink.linker.load.lto.cache import compute_options_digest
from probelink.linker.load.lto.resolution_file import COMMA, COMMA_SUBSTITUTE, ResolutionFormatter
from probelink.linker.load.lto.resolutions import PRESERVED
lazy from probelink.linker.load.lto.backend import Resolutions
lazy from probelink.linker.load.lto.modules import BitcodeModule
lazy from probelink.linker.load.lto.workspace import ProgramResult, Workspace

DEFAULT_CODEGEN_LEVEL = "2"
# Clang and users pass these options of libLTO through -mllvm. llvm-lto2 has them without the prefix `lto-`.
LIBLTO_OPTION_PREFIXES = ("lto-pass-remarks-", "lto-stats-file")
LIBLTO_ONLY_OPTIONS = ("disable-llvm-verifier",)
VALIDATION_OPTIONS = ["-O0", "-cg-opt-level=0", "-thinlto-threads=1"]
SPECIAL_CHARACTERS = b"\\ \t\n\r'\""  # in a response file


class LlvmLto2Backend(Backend):
    def list_symbols(self, workspace: Workspace, modules: list[BitcodeModule]) -> ProgramResult:
        return workspace.run_program([self.path, "dump-symtab", *map(workspace.module_paths.__getitem__, modules)])

    def compile_modules(self, workspace: Workspace, resolutions: Resolutions) -> list[BitcodeModule]:
        response_path, renamed_modules = self.write_response_file(workspace, resolutions)
        workspace.add_modules(list(resolutions), {module: substitute_commas(module) for module in renamed_modules})
        options = self.list_options(workspace)
        command = [self.path, "run", "-o", workspace.get_path(OUTPUT_NAME), *options, f"@{response_path}"]
        self.check_result(workspace, resolutions, workspace.run_program(command, trust_symbol_tables(renamed_modules)))
        return [module for module in resolutions if module.file.is_thin]

    def validate_module(self, workspace: Workspace, module: BitcodeModule, resolutions: bytes) -> ProgramResult:
        live_resolutions = bytes([resolution | PRESERVED for resolution in resolutions])
        response_path, renamed_modules = self.write_response_file(workspace, {module: live_resolutions})
        command = [self.path, "run", "-o", workspace.create_path("valid"), *VALIDATION_OPTIONS, f"@{response_path}"]
        return workspace.run_program(command, trust_symbol_tables(renamed_modules))

    def write_response_file(self, workspace: Workspace, resolutions: Resolutions) -> tuple[str, list[BitcodeModule]]:
        """Write the inputs and their resolutions. Return the file's path, and the modules with a comma in a name."""
        formatter, parts, renamed_modules = ResolutionFormatter(self.ctx.tables), [], []
        for module, module_resolutions in resolutions.items():
            path = escape_argument(workspace.module_paths[module])
            prefix = memoryview(b"-r=%s," % path)
            parts += [path, b"\n", formatter.format_module(module.obj, prefix, memoryview(module_resolutions))]
            if formatter.has_substitutes:
                renamed_modules.append(module)
        return workspace.write_file(workspace.create_path("arguments"), parts), renamed_modules

    def list_options(self, workspace: Workspace) -> list[str]:
        options = self.options
        values = {
            "cg-opt-level": options.lto_codegen_level or DEFAULT_CODEGEN_LEVEL,
            "thinlto-threads": str(self.get_job_count()),
            "mcpu": options.cpu,
            "opt-pipeline": options.lto_passes,
            "lto-cspgo-profile-file": options.cs_profile_path,
            "cache-dir": self.get_cache_alias(workspace),
            # The cache keys include this triple, which has no other effect because every module has its own.
            "default-triple": self.get_cache_directory() and f"options{compute_options_digest(options)}",
            "select-save-temps": "precodegen" if options.emit_llvm and not options.save_temps else "",
        }
        flags = {
            "addrsig": True,  # --icf=safe reads these tables, and they are not copied to the output
            "lto-cspgo-gen": options.generate_cs_profile,
            "debug-pass-manager": options.debug_pass_manager,
            "save-temps": options.save_temps,
            "thinlto-distributed-indexes": options.thinlto_index_only,
            "thinlto-emit-indexes": options.emit_thinlto_indexes,
            "thinlto-emit-imports": options.emit_thinlto_imports,
        }
        return [
            f"-O{options.lto_level}",
            *(f"-{name}={value}" for name, value in values.items() if value),
            *(f"-{name}" for name, is_set in flags.items() if is_set),
            *(f"-load-pass-plugin={path}" for path in options.pass_plugins),
            *filter(None, map(translate_llvm_option, options.llvm_options)),
        ]

    def get_cache_alias(self, workspace: Workspace) -> str:
        """Return a path to the cache without a `%`, which LLVM replaces with a digit when it creates an entry."""
        if "%" not in (directory := self.get_cache_directory()):
            return directory
        os.symlink(os.path.abspath(create_directory(directory)), alias := workspace.create_path("cache"))
        return alias

    def get_cache_directory(self) -> str:
        """A cache hit would skip the stage that --lto-emit-llvm saves, and a thin link compiles no ThinLTO module."""
        return "" if self.options.emit_llvm or self.options.thinlto_index_only else self.options.lto_cache_directory


def translate_llvm_option(option: str) -> str:
    """Return the argument of llvm-lto2 for the value `option` of -mllvm, or "" if it needs none."""
    name = option.lstrip("-")
    if option.startswith("-") and name.startswith(LIBLTO_OPTION_PREFIXES):
        return name.removeprefix("lto")
    return "" if name in LIBLTO_ONLY_OPTIONS else option


def escape_argument(argument: str) -> bytes:
    encoded_argument = os.fsencode(argument)
    for character in SPECIAL_CHARACTERS:
        encoded_argument = encoded_argument.replace(b"%c" % character, b"\\%c" % character)
    return encoded_argument


def substitute_commas(module: BitcodeModule) -> bytearray:
    """Return the bitcode of `module` with the names that `ResolutionFormatter` writes in its symbol table.

    LLVM uses those names only to match resolutions. It derives the names in the compiled object from the IR names.
    """
    contents = bytearray(module.contents)
    if module.symbol_table and module.symbol_table.strtab is module.file.strtab:
        for name_start, name_size, *_ in SYMBOL.iter_unpack(module.symbol_table.symbols):
            name = slice(start := module.file.strtab_offset + name_start, start + name_size)
            contents[name] = contents[name].replace(bytes([COMMA]), bytes([COMMA_SUBSTITUTE]))
    return contents


def trust_symbol_tables(modules: list[BitcodeModule]) -> dict[str, str]:
    """Return the environment variable that stops LLVM from rebuilding the tables of the compiler of `modules`."""
    producers = [module.symbol_table.producer for module in modules if module.symbol_table]
    return {"LLVM_OVERRIDE_PRODUCER": os.fsdecode(producers[0].partition(b"\0")[0])} if producers else {}
