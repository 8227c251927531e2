"""Loads inputs until symbol resolution reaches a fixed point and the set of objects in the link is known.

Inputs are processed in batches: first the command line, then the libraries that the loaded objects auto-link. A batch
has three stages. Its files are opened; every object that it could possibly load is scanned, in parallel; and its
symbols are resolved, as `resolver.py` describes.
"""

import os
lazy from collections.abc import Callable

from probelink.columns.arrays import allocate_i32s
from probelink.errors import ErrorContext, ProbelinkError
from probelink.formats.archive import MAGIC, MAGIC_SIZE, THIN_MAGIC, Archive
from probelink.formats.macho.constants import MH_OBJECT
from probelink.linker.context import LinkContext
from probelink.linker.load.batch_scanner import BatchScanner
from probelink.linker.load.dylibs import DylibLoader, PlatformMismatchError, is_dylib_or_stub
from probelink.linker.load.files import (
    ArchitectureMismatchError,
    build_object_header_prefix,
    check_architecture,
    get_file_contents,
    open_file,
)
from probelink.linker.load.resolver import SymbolResolver
from probelink.linker.load.search_paths import SearchPaths
from probelink.linker.model.files import Dylib, InputFile
from probelink.linker.model.tables import HAS_LINKER_OPTIONS, LOAD_HIDDEN, STRONG_REFERENCE, UNDEFINED
from probelink.linker.options.settings import InputArgument, Options
lazy from probelink.linker.load.auto_link import collect_auto_link_requests
lazy from probelink.linker.load.commons import override_common_symbols
lazy from probelink.linker.model.ids import ObjectId, SymbolIds


class InputLoader:
    def __init__(self, ctx: LinkContext, read_bitcode: Callable[[list[ObjectId]], list[ObjectId]]) -> None:
        self.ctx, self.options, self.objects = ctx, ctx.options, ctx.tables.objects
        self.search_paths = SearchPaths(ctx.options, ctx.warn)
        self.object_header_prefix = build_object_header_prefix(ctx)
        self.dylib_loader = DylibLoader(ctx, self.search_paths)
        self.dylibs: dict[str, Dylib] = {}  # keyed by path
        self.archive_members: dict[str, range] = {}  # keyed by path
        self.archives_by_identity: dict[tuple[int, int], range] = {}  # the same ranges, keyed by `InputFile.identity`
        self.objects_by_identity: dict[tuple[int, int], tuple[ObjectId, InputArgument]] = {}
        self.library_rows: list[range] = []  # the input symbols of the archives and dylibs, in search order
        self.alias_targets = index_alias_targets(ctx)
        self.scanner = BatchScanner(ctx, read_bitcode)
        self.duplicate_count = self.common_count = 0
        self.seen_linker_options: set[bytes] = set()
        self.missing_auto_links: list[str] = []
        self.skipped_libraries: list[str] = []
        self.skipped_paths: list[str] = []
        self.usable_groups: set[int] = set()  # the --start-lib groups that have an object for the target

        # The work that the current batch has queued for `resolve_batch`.
        self.unscanned_objects: list[ObjectId] = []
        self.indexed_archives: list[tuple[InputFile, ObjectId]] = []  # each archive, and the object of its first member
        self.resolution_steps: list[Callable[[SymbolResolver], object] | range] = []  # a range is objects to load

    # Opening files.

    def require_symbols(self, names: list[str], reference_flag: int = STRONG_REFERENCE) -> None:
        """Queue a reference to each of `names`."""
        encoded_names = os.fsencode("\0".join([*names, ""]))
        rows = self.ctx.add_input_symbols(encoded_names, UNDEFINED, reference_flag)
        self.resolution_steps.append(lambda resolver: resolver.add_symbols(rows.start, rows.stop))

    def queue_input_symbols(self, input_symbols: range) -> None:
        """Queue `input_symbols`, which are exports of dylibs."""
        self.resolution_steps.append(lambda resolver: self.add_library_symbols(resolver, input_symbols))

    def queue_lazy_objects(self, objects: range, argument: InputArgument) -> None:
        """Queue `objects`, which have no archive index, to be loaded on demand or by -ObjC."""
        self.unscanned_objects += objects
        loads_objc = self.options.load_objc and "auto" not in argument.load_flags
        self.resolution_steps.append(lambda resolver: self.add_lazy_objects(resolver, objects, loads_objc))

    def queue_objects(self, objects: range) -> None:
        """Queue `objects` to be loaded unconditionally."""
        self.unscanned_objects += objects
        steps = self.resolution_steps
        if steps and isinstance(last_step := steps[-1], range) and last_step.stop == objects.start:
            steps[-1] = range(last_step.start, objects.stop)
        else:
            steps.append(objects)

    def open_input(self, argument: InputArgument, path: str) -> None:
        """Add the file at `path` to the current batch, unless it is for another architecture and can be skipped."""
        try:
            self.open_by_file_type(argument, path)
        except ArchitectureMismatchError as error:
            self.skipped_paths.append(path)
            if self.options.architecture_mismatch_policy == "suppress":
                return
            if not (self.can_skip_member(argument) if error.is_object else self.can_skip_library(argument)):
                raise
            self.skipped_libraries.append(str(error))

    def can_skip_member(self, argument: InputArgument) -> bool:
        """Return whether the object `argument` is a lazy member of a group whose earlier members are for the target."""
        is_forced = self.options.all_load or "force" in argument.load_flags
        is_allowed = not is_forced and self.options.architecture_mismatch_policy != "error"
        return is_allowed and argument.group in self.usable_groups

    def can_skip_library(self, argument: InputArgument) -> bool:
        """Return whether the library `argument` only resolves undefined symbols, so that the link may not need it."""
        options = self.options
        is_required = options.all_load or options.load_objc or {"force", "reexport", "needed"} & {*argument.load_flags}
        return not is_required and options.architecture_mismatch_policy != "error" and options.filetype != MH_OBJECT

    def open_by_file_type(self, argument: InputArgument, path: str) -> None:
        if path in self.dylibs:
            add_dylib_load_flags(self.dylibs[path], argument)
            return
        if path in self.archive_members:
            if "auto" not in argument.load_flags:  # as in ld64, auto-linking does not change how an archive is loaded
                self.apply_force_load(self.archive_members[path], path, argument)
            return
        file = open_file(self.ctx, path)
        contents = get_file_contents(self.ctx, file)
        if contents[: len(self.object_header_prefix)] == self.object_header_prefix:  # fast path for nearly all inputs
            self.open_object(file, argument)
            return
        check_architecture(self.ctx, path, contents)
        if contents[:MAGIC_SIZE] in (MAGIC, THIN_MAGIC):
            self.open_archive(file, argument)
        elif is_dylib_or_stub(contents, argument.load_flags):
            self.open_dylib(file, argument)
        else:
            self.open_object(file, argument)

    def open_object(self, file: InputFile, argument: InputArgument) -> None:
        obj, first_argument = self.objects_by_identity.get(file.identity, (0, argument))
        # As in ld64, an object that is given twice by its path is linked twice, but a library is linked once.
        if not obj or not (is_library_argument(first_argument) or is_library_argument(argument)):
            obj = self.objects.add_file(len(self.ctx.files), file.start, file.size, get_object_flags(argument))
            self.objects_by_identity[file.identity] = obj, argument
        self.ctx.files.append(file)
        if "lazy" in argument.load_flags and "force" not in argument.load_flags and not self.options.all_load:
            self.usable_groups.add(argument.group)
            self.queue_lazy_objects(range(obj, obj + 1), argument)
        else:
            self.queue_objects(range(obj, obj + 1))

    def open_dylib(self, file: InputFile, argument: InputArgument) -> None:
        if not self.options.uses_dyld:
            self.ctx.warn(f"{file.path} is ignored: an image that dyld does not load cannot link with a dylib")
            return
        dylib = self.dylibs[file.path] = self.dylib_loader.open_dylib(file, argument.load_flags)
        add_dylib_load_flags(dylib, argument)
        self.resolution_steps.append(lambda resolver: self.add_library_symbols(resolver, range(*dylib.export_rows)))

    def allocate_objects(self, file: InputFile, object_count: int, object_flags: int) -> range:
        """Add `file` to the link, and return `object_count` new rows of `Objects` for its contents."""
        first_object = self.objects.extend(object_count)
        self.objects.assign_members(first_object, object_count, len(self.ctx.files), object_flags)
        self.ctx.files.append(file)
        return range(first_object, first_object + object_count)

    def open_archive(self, file: InputFile, argument: InputArgument) -> None:
        if file.identity in self.archives_by_identity:
            members = self.archive_members[file.path] = self.archives_by_identity[file.identity]
            self.ctx.files.append(file)
            first_file = self.ctx.files[self.objects.file_index[members.start]] if members else file
            if "force" in argument.load_flags and first_file.force_load_option == "-force_load":
                self.ctx.warn(f"-force_load {file.path} has no effect: the file is already loaded as {first_file.path}")
            self.apply_force_load(members, file.path, argument)
            return
        with ErrorContext(file.path):
            archive = file.archive = Archive(self.ctx.tables.data, file.start, file.start + file.size)
        members = self.add_archive_members(file, archive, argument)
        self.archive_members[file.path] = self.archives_by_identity[file.identity] = members
        if not members or self.apply_force_load(members, file.path, argument):
            return
        if (self.options.load_objc and "auto" not in argument.load_flags) or not archive.index_word_size:
            self.queue_lazy_objects(members, argument)
        else:
            self.indexed_archives.append((file, members.start))
            self.resolution_steps.append(lambda resolver: self.add_library_symbols(resolver, range(*file.index_rows)))

    def apply_force_load(self, members: range, path: str, argument: InputArgument) -> bool:
        """Queue all `members` of the archive at `path` if an option requests that, and return whether one does."""
        if not members or not (option := find_force_load_option(self.options, path, argument)):
            return False
        file = self.ctx.files[self.objects.file_index[members.start]]
        if not file.force_load_option:
            file.force_load_option = option
            self.queue_objects(members)
        return True

    def add_archive_members(self, file: InputFile, archive: Archive, argument: InputArgument) -> range:
        """Add a row of `Objects` for each member of `archive`, and return those rows."""
        if archive.members.count > 1 and not archive.is_thin:
            start, size = archive.members.data_offset[1], archive.members.size[1]
            check_architecture(self.ctx, file.path, self.ctx.input_space.view[start : start + size], is_member=True)
        members = self.allocate_objects(file, archive.members.count - 1, get_object_flags(argument))
        self.objects.start[members.start : members.stop] = archive.members.data_offset[1 : archive.members.count]
        self.objects.size[members.start : members.stop] = archive.members.size[1 : archive.members.count]
        if archive.is_thin:
            self.open_thin_members(file, archive, members)
        return members

    def open_thin_members(self, file: InputFile, archive: Archive, members: range) -> None:
        directory = os.path.dirname(file.path)
        for member_index, obj in enumerate(members, 1):
            self.objects.start[obj] = self.objects.size[obj] = 0
            try:
                member_name = os.fsdecode(archive.get_member_name(member_index))
                member_file = open_file(self.ctx, os.path.join(directory, member_name))
            except (ProbelinkError, ValueError) as error:
                self.scanner.parse_errors[obj] = f"cannot read the thin archive member: {error}"
            else:
                self.objects.start[obj], self.objects.size[obj] = member_file.start, member_file.size
                self.ctx.files.append(member_file)

    def open_auto_linked_inputs(self, objects: list[ObjectId]) -> None:
        """Add the libraries and frameworks that `objects` request to the current batch."""
        object_flags = memoryview(self.objects.flags)
        requesting_objects = [obj for obj in objects if object_flags[obj] & HAS_LINKER_OPTIONS]
        if self.options.linker_options:
            requesting_objects.insert(0, 0)  # the null object
        if not requesting_objects or not self.options.auto_link or self.options.filetype == MH_OBJECT:
            return
        for argument, obj in collect_auto_link_requests(self.ctx, requesting_objects, self.seen_linker_options):
            if not (path := self.search_paths.find_input(argument)):
                self.record_missing_auto_link(argument, obj, "was not found")
                continue
            try:
                self.open_input(argument, path)
            except PlatformMismatchError as error:
                self.record_missing_auto_link(argument, obj, f"is ignored: {error}")

    def record_missing_auto_link(self, argument: InputArgument, obj: ObjectId, cause: str) -> None:
        message = f"{self.ctx.get_object_name(obj)}: auto-linked {argument.lookup} {argument.name} {cause}"
        if self.options.strict_auto_link:
            self.ctx.warn(message)
        else:
            self.missing_auto_links.append(message)

    # Resolving symbols.

    def load_pending_inputs(self) -> None:
        """Resolve the current batch, then batches of auto-linked inputs until none remains, then indirect dylibs."""
        while self.resolution_steps:
            self.open_auto_linked_inputs(self.resolve_batch())
            if not self.resolution_steps and (input_symbols := self.dylib_loader.add_indirect_exports()):
                self.queue_input_symbols(input_symbols)

    def resolve_batch(self) -> list[ObjectId]:
        """Scan and resolve the current batch, and return the objects that it adds to the link."""
        self.dylib_loader.add_direct_exports()
        self.ctx.update_thread_count()
        self.scanner.read_archive_indexes(self.indexed_archives)
        resolver = SymbolResolver(self.ctx.tables, self.options, self.alias_targets)
        self.scanner.scan_reachable_objects(resolver, self.unscanned_objects)
        for step in self.resolution_steps:
            if isinstance(step, range):
                resolver.load_objects(step.start, step.stop)
            else:
                step(resolver)
        resolver.fetch_pending_members()
        self.search_common_symbols(resolver)
        loaded_objects = resolver.get_loaded_objects()
        self.scanner.report_parse_errors(loaded_objects, self.unscanned_objects)
        self.unscanned_objects, self.indexed_archives, self.resolution_steps = [], [], []
        self.duplicate_count += resolver.duplicate_count
        self.ctx.loaded_objects += loaded_objects
        return loaded_objects

    def search_common_symbols(self, resolver: SymbolResolver) -> None:
        """Search the libraries for the common symbols of this batch and of earlier ones, if there are any."""

        def scan_members(members: list[ObjectId]) -> None:
            self.unscanned_objects += members
            self.scanner.scan_reachable_objects(resolver, members)

        if self.common_count or resolver.common_count:
            override_common_symbols(self.ctx, resolver, self.library_rows, scan_members)
        self.common_count += resolver.common_count

    def add_library_symbols(self, resolver: SymbolResolver, input_symbols: range) -> None:
        self.library_rows.append(input_symbols)
        resolver.add_symbols(input_symbols.start, input_symbols.stop)

    def add_lazy_objects(self, resolver: SymbolResolver, objects: range, loads_objc: bool) -> None:
        first_rows, last_object = self.objects.first_input_symbol, objects[-1]  # they were scanned consecutively
        end_row = first_rows[last_object] + self.objects.symbol_count[last_object]
        self.library_rows.append(range(first_rows[objects.start], end_row))
        resolver.add_lazy_members(objects.start, objects.stop, loads_objc)


def add_dylib_load_flags(dylib: Dylib, argument: InputArgument) -> None:
    dylib.load_flags.update(argument.load_flags)
    if "auto" not in argument.load_flags:
        dylib.load_flags.add("explicit")


def index_alias_targets(ctx: LinkContext) -> SymbolIds:
    """Return a column, indexed by symbol, with the target of each name that -alias defines. It may be empty."""
    if not ctx.options.aliases:
        return allocate_i32s(0)
    symbols = ctx.intern_symbols(name for names in ctx.options.aliases for name in names)
    alias_targets = allocate_i32s(ctx.tables.symbols.count)
    for target, alias in zip(symbols[::2], symbols[1::2], strict=True):
        alias_targets[alias] = target
    return alias_targets


def is_library_argument(argument: InputArgument) -> bool:
    return argument.lookup != "file" or bool(argument.load_flags)


def find_force_load_option(options: Options, path: str, argument: InputArgument) -> str:
    """Return the option that loads every member of the archive at `path`, or an empty string."""
    if "force" in argument.load_flags:
        return "-force_load"
    if "auto" in argument.load_flags:
        is_forced = options.force_load_swift and os.path.basename(path).startswith("libswift")
        return "-force_load_swift_libs" if is_forced else ""
    return "-all_load" if options.all_load else ""


def get_object_flags(argument: InputArgument) -> int:
    """Return the initial `Objects.flags` for the objects in `argument`."""
    return LOAD_HIDDEN if "hidden" in argument.load_flags else 0
