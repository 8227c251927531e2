"""The load phase: loads the inputs on the command line and their dependencies, then compiles any bitcode."""

from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import MH_OBJECT
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.load.loader import InputLoader
from probelink.linker.load.selector_stubs import load_stub_referents
from probelink.linker.model.files import DELAYED, LAZY_LOADED
lazy from probelink.linker.load.commons import report_dylib_conflicts
lazy from probelink.linker.load.deferred_dylibs import select_deferred_dylibs
lazy from probelink.linker.load.library_reports import trace_implicit_libraries, warn_about_duplicate_libraries
lazy from probelink.linker.load.lto.optimizer import LinkTimeOptimizer
lazy from probelink.linker.load.missing_inputs import report_input_errors
lazy from probelink.linker.model.ids import ObjectId


class LoadResult:
    """The order of loading, and the diagnostics from loading that a later phase reports."""

    def __init__(self, loader: InputLoader, load_order: list[ObjectId], *, needs_output: bool) -> None:
        self.needs_output = needs_output  # false if LTO wrote indexes or bitcode instead of objects
        self.load_order = load_order  # the objects that were loaded before LTO
        self.missing_paths = loader.search_paths.missing_paths  # the searched paths that do not exist
        self.missing_auto_links = loader.missing_auto_links  # a message for each library that was not found
        self.skipped_libraries = loader.skipped_libraries  # a message for each library of another architecture
        self.skipped_paths = loader.skipped_paths  # the path of each input of another architecture
        self.has_duplicates = loader.duplicate_count > 0


@timed_pass
def load_inputs(ctx: LinkContext) -> LoadResult:
    """Fill in `ctx.loaded_objects`, and resolve each external symbol to its prevailing input symbol."""
    optimizer: LinkTimeOptimizer | None = None

    def read_bitcode(objects: list[ObjectId]) -> list[ObjectId]:
        nonlocal optimizer
        optimizer = optimizer or LinkTimeOptimizer(loader)
        return optimizer.add_placeholder_objects(objects)

    loader: InputLoader = InputLoader(ctx, read_bitcode)
    try:
        load_order = resolve_inputs(ctx, loader)
        if ctx.options.thinlto_index_only:  # a thin link writes its files even if no input is bitcode
            optimizer = optimizer or LinkTimeOptimizer(loader)
        return LoadResult(loader, load_order, needs_output=not optimizer or optimizer.compile_bitcode())
    finally:
        vars(loader).clear()  # the cycle through `read_bitcode` would keep every dylib's exports in memory


def resolve_inputs(ctx: LinkContext, loader: InputLoader) -> list[ObjectId]:
    """Load the inputs without compiling bitcode, and return the objects in the order in which they were loaded."""
    open_command_line_inputs(ctx, loader)
    loader.load_pending_inputs()
    load_stub_referents(ctx, loader)
    if ctx.options.filetype != MH_OBJECT and any(dylib.load_flags & {DELAYED, LAZY_LOADED} for dylib in ctx.dylibs):
        loader.require_symbols(select_deferred_dylibs(ctx, loader.dylib_loader))
        loader.load_pending_inputs()
    if ctx.options.warn_duplicate_libraries:
        warn_about_duplicate_libraries(ctx)
    if ctx.options.traced_libraries:
        trace_implicit_libraries(ctx, loader.dylib_loader.finder)
    # The rows of `Objects` follow the command line and each archive's members. ld64 uses that order for the layout.
    load_order = ctx.loaded_objects.copy()
    ctx.loaded_objects.sort()
    checks_commons = ctx.options.commons_policy == "error" or ctx.options.warn_commons
    if checks_commons and loader.common_count and ctx.options.filetype != MH_OBJECT:
        report_dylib_conflicts(ctx, loader.library_rows)
    return load_order


def open_command_line_inputs(ctx: LinkContext, loader: InputLoader) -> None:
    if ctx.options.verbose:
        loader.search_paths.print_directories()
    loader.require_symbols(list_command_line_references(ctx))
    for index, argument in enumerate(ctx.options.inputs):
        errors = []
        try:
            if path := loader.search_paths.find_input(argument):
                loader.open_input(argument, path)
                continue
        except ProbelinkError as error:
            errors = [*error.args]
        report_input_errors(ctx, loader.search_paths, errors, ctx.options.inputs[index:])


def list_command_line_references(ctx: LinkContext) -> list[str]:
    """Return the names of the symbols that the options reference, and that can therefore fetch archive members."""
    options = ctx.options
    names = [options.entry_name] if options.entry_name else []
    if options.init_function_name:
        names.append(options.init_function_name)
    names += options.required_symbols
    names += [name for name in options.exported_symbols if not ("*" in name or "?" in name or "[" in name)]
    names += options.reexported_symbols
    names += [name for name, _ in options.aliases]
    return names
