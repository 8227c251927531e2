"""The back end that calls libLTO, for toolchains that have no llvm-lto2, such as Xcode.

libLTO accepts no resolutions. It takes a list of names to preserve, and selects definitions by the order of modules.
"""

import marshal
import os
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from probelink.errors import ProbelinkError
from probelink.linker.load.lto.backend import OUTPUT_NAME, Backend, create_directory
from probelink.linker.load.lto.cache import compute_options_digest
from probelink.linker.load.lto.messages import get_failure_reason
from probelink.linker.load.lto.placeholder_objects import has_resolution
from probelink.linker.load.lto.symbols import FULL_LTO_UNIT, LtoSymbolResolver, assign_units
from probelink.linker.load.lto.worker import LIBRARY_ERROR_STATUS
from probelink.linker.load.lto.workspace import format_script_command
lazy from probelink.linker.load.lto.backend import Resolutions
lazy from probelink.linker.load.lto.modules import BitcodeModule
lazy from probelink.linker.load.lto.workspace import ProgramResult, Workspace
lazy from probelink.linker.model.ids import ObjectId

MAX_MODULE_SIZE = 0x7FFF_FFFF  # libLTO takes the size as an int
DEFAULT_CODEGEN_LEVEL = "2"
ASSEMBLER_NAME_PREFIX = b"\x01"  # an IR name with this prefix is not mangled

type WorkerCall = tuple[object, ...]  # the name of a method of `worker.LtoLibrary`, and its arguments


class LibLtoBackend(Backend):
    def list_symbols(self, workspace: Workspace, modules: list[BitcodeModule]) -> ProgramResult:
        return self.run_worker(workspace, [], [("list_symbols", source) for source in list_sources(workspace, modules)])

    def validate_module(self, workspace: Workspace, module: BitcodeModule, resolutions: bytes) -> ProgramResult:
        return self.run_worker(workspace, [], [("parse_module", *list_sources(workspace, [module]))])

    def compile_modules(self, workspace: Workspace, resolutions: Resolutions) -> list[BitcodeModule]:
        options, calls = self.options, list[WorkerCall]()
        full_modules, thin_modules = self.partition_modules(list(resolutions))
        self.check_support(list(resolutions), has_thin_modules=bool(thin_modules))
        workspace.add_modules(list(resolutions), {})
        full_names, thin_names = self.list_preserved_names(resolutions, full_modules, thin_modules)
        output_prefix, cpu = os.fsencode(workspace.get_path(OUTPUT_NAME)), os.fsencode(options.cpu)
        settings = output_prefix, cpu, options.save_temps, self.skips_optimization()
        if full_modules:
            calls.append(("compile_full_lto", list_sources(workspace, full_modules), full_names, settings))
        if thin_modules:
            cache_directory = self.get_cache_directory() and create_directory(self.get_cache_directory())
            sources = list_sources(workspace, thin_modules)
            calls.append(("compile_thin_lto", sources, thin_names, settings, os.fsencode(cache_directory)))
        self.check_result(workspace, resolutions, self.run_worker(workspace, self.list_llvm_options(), calls))
        return thin_modules

    def run_worker(self, workspace: Workspace, llvm_options: list[str], calls: list[WorkerCall]) -> ProgramResult:
        request = marshal.dumps([("load_library", self.path, [*map(os.fsencode, llvm_options)]), *calls])
        request_path = workspace.write_file(workspace.create_path("request"), [request])
        result = workspace.run_program(format_script_command("worker.py", request_path))
        if result.exit_status == LIBRARY_ERROR_STATUS:
            raise ProbelinkError(f"{self.path}: {get_failure_reason(self.name, result)}")
        return result

    def skips_optimization(self) -> bool:
        """libLTO has one level for the optimizer and the code generator, but it can skip the optimizer."""
        return self.options.lto_level == "0" and self.options.lto_codegen_level != "0"

    def list_llvm_options(self) -> list[str]:
        options = self.options
        level = (options.lto_codegen_level or DEFAULT_CODEGEN_LEVEL) if self.skips_optimization() else options.lto_level
        llvm_options = [f"-O{level}", f"-threads={self.get_job_count()}", "-addrsig"]
        llvm_options += ["-cs-profile-generate"] if options.generate_cs_profile else []
        llvm_options += [f"-cs-profile-path={options.cs_profile_path}"] if options.cs_profile_path else []
        llvm_options += [] if options.verify_bitcode else ["-disable-llvm-verifier"]
        return llvm_options + options.llvm_options

    def get_cache_directory(self) -> str:
        """libLTO's cache keys cannot be extended, so each set of options that they omit has a subdirectory."""
        directory, digest = self.options.lto_cache_directory, compute_options_digest(self.options)
        return os.path.join(directory, f"options-{digest}") if directory and digest else directory

    def check_support(self, modules: list[BitcodeModule], *, has_thin_modules: bool) -> None:
        """Raise an error that lists the options and the modules that libLTO cannot handle, if there are any."""
        options = self.options
        has_two_levels = options.lto_codegen_level not in ("", options.lto_level) and not self.skips_optimization()
        features = {
            f"--lto-CGO{options.lto_codegen_level} with --lto-O{options.lto_level}": has_two_levels,
            "--lto-newpm-passes": options.lto_passes,
            "--load-pass-plugin": options.pass_plugins,
            "--lto-debug-pass-manager": options.debug_pass_manager,
            "--lto-emit-llvm": options.emit_llvm,
            "--thinlto-index-only": options.thinlto_index_only,
            "--thinlto-emit-index-files": options.emit_thinlto_indexes,
            "--cs-profile-generate with ThinLTO": has_thin_modules and options.generate_cs_profile,
            "--cs-profile-path with ThinLTO": has_thin_modules and options.cs_profile_path,
        }
        for module in modules:
            features[f"{module.name}: a split LTO unit"] = module.file.module_count > 1
            features[f"{module.name}: bitcode of 2 GiB or more"] = len(module.contents) > MAX_MODULE_SIZE
        messages = [
            f"{name} requires llvm-lto2, but the back end is {self.path}"
            for name, is_used in features.items()
            if is_used
        ]
        self.ctx.report_errors(range(len(messages)), messages.__getitem__)

    def partition_modules(self, modules: list[BitcodeModule]) -> tuple[list[BitcodeModule], list[BitcodeModule]]:
        """Return the modules for full LTO and for ThinLTO, ordered so that libLTO selects the prevailing definitions.

        libLTO selects the first weak definition, so the module with the prevailing one must come first. ThinLTO selects
        the first common symbol instead of the largest, so modules that share one are compiled with full LTO.
        """
        module_by_object = {module.obj: module for module in modules}
        resolver = LtoSymbolResolver(self.ctx.tables, dict.fromkeys(module_by_object, FULL_LTO_UNIT))
        weak_conflicts, common_conflicts = resolver.find_definition_conflicts()
        partitions: tuple[list[BitcodeModule], list[BitcodeModule]] = [], []
        for obj in sort_prevailing_first(list(module_by_object), weak_conflicts):
            module = module_by_object[obj]
            partitions[module.file.is_thin and obj not in common_conflicts].append(module)
        return partitions

    def list_preserved_names(
        self, resolutions: Resolutions, full_modules: list[BitcodeModule], thin_modules: list[BitcodeModule]
    ) -> tuple[list[bytes], list[bytes]]:
        """Return the names to preserve in `full_modules` and in `thin_modules`. Each is defined in those modules."""
        resolver = LtoSymbolResolver(self.ctx.tables, assign_units(resolutions, thin_modules))
        is_shared = resolver.mark_cross_unit_symbols()
        assembler_names = [name for module in resolutions for name in list_assembler_names(module)]
        for symbol in self.ctx.intern_symbols(map(os.fsdecode, assembler_names)) if assembler_names else []:
            is_shared[symbol] = True

        def list_names(modules: list[BitcodeModule]) -> list[bytes]:
            name_lists = [resolver.list_preserved_names(m.obj, memoryview(resolutions[m]), is_shared) for m in modules]
            return list({name: None for names in name_lists for name in names})

        return list_names(full_modules), list_names(thin_modules)


def list_sources(workspace: Workspace, modules: list[BitcodeModule]) -> list[bytes]:
    return [os.fsencode(workspace.module_paths[module]) for module in modules]


def list_assembler_names(module: BitcodeModule) -> list[bytes]:
    """Return the symbols that `module` names in inline assembly or with `asm`, whose uses libLTO cannot follow."""
    assert module.symbol_table
    return [
        name
        for name, ir_name, flags in module.symbol_table.iterate_symbols()
        if ir_name[:1] in ASSEMBLER_NAME_PREFIX and has_resolution(flags) and b"\0" not in name
    ]


def sort_prevailing_first(objects: list[ObjectId], weak_conflicts: set[tuple[ObjectId, ObjectId]]) -> list[ObjectId]:
    """Sort `objects` topologically, so that the first object of each pair in `weak_conflicts` precedes the second.

    The order changes as little as possible, because it is also the order of static initializers. Symbol resolution
    guarantees that the pairs form no cycle.
    """
    index_by_object = {obj: index for index, obj in enumerate(objects)}
    if all(index_by_object[prevailing] < index_by_object[coalesced] for prevailing, coalesced in weak_conflicts):
        return objects
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(index_by_object.values(), ()))
    for prevailing, coalesced in weak_conflicts:
        sorter.add(index_by_object[coalesced], index_by_object[prevailing])
    sorter.prepare()
    sorted_objects: list[ObjectId] = []
    ready_heap: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready_heap, index)
        sorter.done(index := heappop(ready_heap))
        sorted_objects.append(objects[index])
    return sorted_objects
