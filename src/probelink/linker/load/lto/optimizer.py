"""Drives LTO: resolves symbols against placeholder objects, then replaces them with compiled code."""

import os
lazy from collections.abc import Callable

from probelink.errors import FormatError, ProbelinkError
from probelink.linker.load.lto.backend import FIRST_THIN_TASK, FULL_LTO_TASK, read_task_object
from probelink.linker.load.lto.modules import BitcodeModule, TripleMismatchError
from probelink.linker.load.lto.outputs import find_dsym_object_directory, get_saved_object_path, save_object
from probelink.linker.load.lto.placeholder_objects import build_placeholder_object, find_protected_name
from probelink.linker.load.lto.resolutions import FINAL, ResolutionBuilder
from probelink.linker.load.lto.symbols import FULL_LTO_UNIT, LtoSymbolResolver, assign_units
from probelink.linker.load.lto.toolchain import find_backend, is_llvm_lto2
from probelink.linker.model.files import InputFile
from probelink.linker.model.selection import select_input_symbols
from probelink.linker.model.tables import DUPLICATE, FROM_BITCODE
lazy from probelink.linker.diagnostics.duplicates import DuplicateReport
lazy from probelink.linker.load.loader import InputLoader
lazy from probelink.linker.load.lto import distributed
lazy from probelink.linker.load.lto.backend import Backend, Resolutions, create_directory
lazy from probelink.linker.load.lto.cache import parse_cache_policy, prune_cache
lazy from probelink.linker.load.lto.compiled_objects import SourceIndex, has_section
lazy from probelink.linker.load.lto.liblto import LibLtoBackend
lazy from probelink.linker.load.lto.link_cache import LinkCacheEntry, ObjectRange, can_cache_link
lazy from probelink.linker.load.lto.llvm_lto2 import LlvmLto2Backend
lazy from probelink.linker.load.lto.outputs import emit_optimized_bitcode, save_intermediate_files
lazy from probelink.linker.load.lto.workspace import Workspace
lazy from probelink.linker.model.ids import ObjectId

# Code that was compiled without the knowledge that a definition is final remains correct.
CLEAR_FINAL_TABLE = bytes([resolution & ~FINAL for resolution in range(256)])


class Compilation:
    """The result of compiling the loaded modules. Its objects are scanned but not loaded."""

    def __init__(self, resolutions: Resolutions, thin_modules: list[BitcodeModule]) -> None:
        self.resolutions, self.thin_modules = resolutions, thin_modules
        self.object_by_unit: dict[int, ObjectId] = {}

    def is_valid_for(self, resolutions: Resolutions) -> bool:
        return resolutions.keys() == self.resolutions.keys() and all(
            values.translate(CLEAR_FINAL_TABLE) == self.resolutions[module].translate(CLEAR_FINAL_TABLE)
            for module, values in resolutions.items()
        )


class LinkTimeOptimizer:
    def __init__(self, loader: InputLoader) -> None:
        self.loader, self.ctx, self.tables, self.options = loader, loader.ctx, loader.ctx.tables, loader.options
        self.modules: dict[ObjectId, BitcodeModule] = {}

    def create_backend(self, modules: list[BitcodeModule]) -> Backend:
        prefers_xcode = any(module.is_from_apple_compiler() for module in modules)
        path = find_backend(self.options.lto_library_path, prefers_xcode=prefers_xcode)
        return LlvmLto2Backend(self.ctx, path) if is_llvm_lto2(path) else LibLtoBackend(self.ctx, path)

    # Before symbol resolution.

    def add_placeholder_objects(self, objects: list[ObjectId]) -> list[ObjectId]:
        """Replace the bitcode of each of `objects` with a placeholder object, and return those that were replaced.

        Each of the others has a parse error, which the loader reports if that object is loaded.
        """
        modules = []
        for obj in objects:
            try:
                modules.append(BitcodeModule(self.ctx, obj))
            except TripleMismatchError as error:
                self.loader.scanner.parse_errors[obj] = str(error)
            except FormatError as error:
                self.record_malformed_module(obj, str(error))
        if incomplete_modules := [module for module in modules if not module.symbol_table]:
            self.build_symbol_tables(incomplete_modules)
        for module in modules:
            try:
                self.add_placeholder_object(module)
            except FormatError as error:
                self.record_malformed_module(module.obj, f"the bitcode is malformed: {error}")
        return [obj for obj in objects if obj in self.modules]

    def record_malformed_module(self, obj: ObjectId, message: str) -> None:
        self.loader.scanner.parse_errors[obj] = message
        self.loader.scanner.malformed_objects.add(obj)

    def build_symbol_tables(self, modules: list[BitcodeModule]) -> None:
        backend = self.create_backend(modules)
        with Workspace() as workspace:
            workspace.assign_module_paths(modules)
            workspace.add_modules(modules, {})
            for module, message in backend.read_symbol_tables(workspace, modules).items():
                self.record_malformed_module(module.obj, message)

    def add_placeholder_object(self, module: BitcodeModule) -> None:
        if module.symbol_table:
            contents = build_placeholder_object(self.ctx.target, module.file, module.symbol_table)
            objects, obj = self.tables.objects, module.obj
            objects.start[obj], objects.size[obj] = self.ctx.input_space.add_bytes(contents), len(contents)
            objects.flags[obj] |= FROM_BITCODE
            objects.platform[obj] = module.platform  # full LTO keeps only one of the triples, so each is checked
            self.modules[obj], self.ctx.bitcode_files[obj] = module, module.contents
            del self.loader.scanner.parse_errors[obj]

    # After symbol resolution.

    def compile_bitcode(self) -> bool:
        """Compile the loaded modules and load the objects. Return False if the options end the link here instead.

        Code generation adds library calls, so compiled code can fetch archive members that the bitcode did not. If such
        a member is bitcode, or references a symbol that the optimizer removed, all modules are compiled again.
        """
        resolutions = self.resolve_modules()
        if not resolutions:
            self.write_distributed_files(None, [])
            return not self.options.thinlto_index_only
        self.report_protected_symbols(list(resolutions))
        while compilation := self.compile_modules(resolutions):
            loaded_count = len(self.ctx.loaded_objects)
            self.load_dependencies(list(compilation.object_by_unit.values()))
            resolutions = resolutions if len(self.ctx.loaded_objects) == loaded_count else self.resolve_modules()
            if compilation.is_valid_for(resolutions):
                self.replace_placeholder_objects(compilation)
                return True
        return False

    def resolve_modules(self) -> Resolutions:
        self.report_duplicate_symbols()
        builder = ResolutionBuilder(self.ctx)
        return {
            self.modules[obj]: builder.resolve_module(obj) for obj in self.ctx.loaded_objects if obj in self.modules
        }

    def report_protected_symbols(self, modules: list[BitcodeModule]) -> None:
        for module in modules:
            if module.symbol_table and (name := os.fsdecode(find_protected_name(module.symbol_table))):
                self.ctx.warn(f"{module.name}: Mach-O has no protected visibility, so {name} has default visibility")

    def report_duplicate_symbols(self) -> None:
        """Report each duplicate symbol for which either definition is in bitcode."""
        if not self.loader.duplicate_count:
            return
        input_symbols, duplicates = self.tables.input_symbols, []
        for duplicate in select_input_symbols(self.tables, DUPLICATE):
            prevailing = self.tables.symbols.input_symbol[input_symbols.symbol[duplicate]]
            if input_symbols.object[duplicate] in self.modules or input_symbols.object[prevailing] in self.modules:
                duplicates.append(duplicate)
        DuplicateReport(self.ctx, duplicates).raise_errors()

    def compile_modules(self, resolutions: Resolutions) -> Compilation | None:
        """Get the objects from the cache or from the back end. Return None if the options request no image."""
        options, backend = self.options, self.create_backend(list(resolutions))
        cache_policy = parse_cache_policy(options.lto_cache_policy)
        caches_link = is_llvm_lto2(backend.path) and can_cache_link(options)
        entry = LinkCacheEntry(self.ctx, backend.path, resolutions) if caches_link else None
        if entry and (ranges := entry.load_objects()):
            thin_modules = [module for module in resolutions if module.file.is_thin]
        else:
            thin_modules, ranges = self.run_backend(backend, resolutions)
            if not ranges:
                return None
            if entry and not backend.has_messages:  # the next link must repeat any warnings
                entry.store_objects(ranges)
        if os.path.isdir(cache_directory := backend.get_cache_directory()):
            prune_cache(self.ctx, cache_directory, cache_policy, [size for _, size in ranges[FIRST_THIN_TASK:]])
        return self.add_compiled_objects(Compilation(resolutions, thin_modules), ranges)

    def run_backend(self, backend: Backend, resolutions: Resolutions) -> tuple[list[BitcodeModule], list[ObjectRange]]:
        """Write the files that the options request. Return the ThinLTO modules, and any objects for an image."""
        options = self.options
        with Workspace() as workspace:
            workspace.assign_module_paths(list(resolutions))
            try:
                thin_modules = backend.compile_modules(workspace, resolutions)
            finally:
                if options.save_temps:
                    save_intermediate_files(self.ctx, workspace)
            self.write_distributed_files(workspace, thin_modules)
            task_count = FIRST_THIN_TASK + len(thin_modules)
            if options.emit_llvm:
                emit_optimized_bitcode(self.ctx, workspace, task_count)
            if options.thinlto_index_only or options.emit_llvm:
                return thin_modules, []
            return thin_modules, [read_task_object(self.ctx, workspace, task) for task in range(task_count)]

    def write_distributed_files(self, workspace: Workspace | None, thin_modules: list[BitcodeModule]) -> None:
        """Write the files of distributed ThinLTO, if any are requested. `workspace` is None if no module is loaded."""
        options = self.options
        if options.thinlto_index_only or options.emit_thinlto_indexes:
            distributed.write_skipped_index_files(self.ctx, self.modules)
            if workspace:
                distributed.write_index_files(self.ctx, workspace)
        if options.thinlto_object_list_path:
            distributed.write_object_list(options, thin_modules)
        if options.thinlto_index_only and options.lto_object_path:
            distributed.write_full_lto_object(self.ctx, workspace)

    def add_compiled_objects(self, compilation: Compilation, ranges: list[ObjectRange]) -> Compilation:
        """Add the object of each task to the link and to `compilation`, and return `compilation`."""
        for task, module in enumerate([None, *compilation.thin_modules]):
            start, size = ranges[task]
            if task == FULL_LTO_TASK and not size:
                continue
            file = InputFile(f"{module.name}.lto.o" if module else "lto.o", start, size, 0)
            file.is_lto_output = True
            file.find_source_object = create_source_finder(module, compilation.resolutions)
            (obj,) = self.loader.allocate_objects(file, object_count=1, object_flags=FROM_BITCODE)
            self.tables.objects.start[obj], self.tables.objects.size[obj] = start, size
            compilation.object_by_unit[FULL_LTO_UNIT + task] = obj
        self.scan_compiled_objects(list(compilation.object_by_unit.values()))
        return compilation

    def scan_compiled_objects(self, objects: list[ObjectId]) -> None:
        """Scan `objects`. LLVM does not validate its cache entries, so a malformed object comes from the cache."""
        scanner, cache_directory = self.loader.scanner, self.options.lto_cache_directory
        self.loader.unscanned_objects += objects
        try:
            self.loader.resolve_batch()
        finally:
            if cache_directory and (obj := next(filter(scanner.parse_errors.get, objects), 0)):
                raise ProbelinkError(
                    f"{cache_directory}: the ThinLTO cache has a corrupt entry, so delete the directory; "
                    f"{self.ctx.get_object_name(obj)}: {scanner.parse_errors[obj]}"
                )

    def load_dependencies(self, compiled_objects: list[ObjectId]) -> None:
        """Load the libraries that `compiled_objects` auto-link, and the archive members that they reference."""
        resolver = LtoSymbolResolver(self.tables, {})
        self.loader.open_auto_linked_inputs(compiled_objects)
        self.loader.load_pending_inputs()
        while symbols := [symbol for obj in compiled_objects for symbol in resolver.find_lazy_references(obj)]:
            self.loader.require_symbols([*map(self.ctx.get_symbol_name, symbols)])
            self.loader.load_pending_inputs()

    def replace_placeholder_objects(self, compilation: Compilation) -> None:
        """Load the compiled objects. The placeholder objects stay loaded but empty, so reports list the bitcode."""
        objects, object_by_unit = self.tables.objects, compilation.object_by_unit
        placeholder_units = assign_units(compilation.resolutions, compilation.thin_modules)
        resolver = LtoSymbolResolver(self.tables, placeholder_units | {obj: u for u, obj in object_by_unit.items()})
        resolver.remove_bitcode_symbols()
        for obj in placeholder_units:
            objects.symbol_count[obj] = objects.section_count[obj] = 0
        # The full LTO object comes first. The others follow in layout order, which can differ from task order.
        units = [FULL_LTO_UNIT, *(unit for unit in placeholder_units.values() if unit != FULL_LTO_UNIT)]
        object_by_index = {index: object_by_unit[unit] for index, unit in enumerate(units) if unit in object_by_unit}
        self.save_objects(compilation, object_by_index)
        for obj in object_by_index.values():
            self.loader.queue_objects(range(obj, obj + 1))
        self.loader.load_pending_inputs()
        resolver.restore_resolution()

    def save_objects(self, compilation: Compilation, object_by_index: dict[int, ObjectId]) -> None:
        ctx, object_path = self.ctx, self.options.lto_object_path
        dsym_directory = "" if object_path else find_dsym_object_directory(ctx, list(compilation.resolutions))
        has_thin_modules = bool(compilation.thin_modules)
        for index, obj in object_by_index.items():
            path = object_path
            if dsym_directory and has_section(ctx, obj, b"__debug_info"):
                path = create_directory(dsym_directory)
            saved_path = path and get_saved_object_path(ctx, path, index, has_thin_modules=has_thin_modules)
            save_object(ctx, ctx.files[self.tables.objects.file_index[obj]], index, saved_path)


def create_source_finder(thin_module: BitcodeModule | None, resolutions: Resolutions) -> Callable[[str], ObjectId]:
    """Return `InputFile.find_source_object` for the object of `thin_module`, or for the full LTO object."""
    if thin_module:
        return lambda _: thin_module.obj
    return SourceIndex(resolutions).find_object
