"""Reads the symbols of a batch of inputs in parallel: its archive indexes, and every object that it could load."""

lazy from collections.abc import Callable

from probelink.columns.arrays import pack_i32s
from probelink.errors import ErrorContext, FormatError
from probelink.linker.context import LinkContext
from probelink.linker.load.files import diagnose_object_header
from probelink.linker.load.scanner import ObjectHeaderError, ObjectScanner
from probelink.linker.model.tables import UNSCANNED
lazy from probelink.formats.bitcode.container import is_bitcode
lazy from probelink.linker.load.resolver import SymbolResolver
lazy from probelink.linker.model.files import InputFile
lazy from probelink.linker.model.ids import ObjectId

HEADERS_PER_TASK = 96
SYMBOL_TABLES_PER_TASK = 24
ARCHIVE_BYTES_PER_SYMBOL = 160  # typical of C++ archives; reserving rows at this ratio avoids reallocating the table


class BatchScanner:
    def __init__(self, ctx: LinkContext, read_bitcode: Callable[[list[ObjectId]], list[ObjectId]]) -> None:
        """`read_bitcode` replaces bitcode modules with placeholder objects, and returns those that it could read."""
        self.read_bitcode = read_bitcode
        self.ctx, self.objects = ctx, ctx.tables.objects
        self.parse_errors: dict[ObjectId, str] = {}  # an error is deferred until its object is loaded
        self.malformed_objects: set[ObjectId] = set()  # the keys of `parse_errors` that have a valid Mach-O header
        # The first input symbol that `find_candidate_members` has not examined.
        self.first_unexamined_symbol = ctx.tables.input_symbols.count

    def read_archive_indexes(self, indexed_archives: list[tuple[InputFile, ObjectId]]) -> None:
        """Add a LAZY input symbol for each entry in the symbol index of each archive, given with its first member."""
        input_symbols = self.ctx.tables.input_symbols
        input_symbols.reserve(sum(file.size for file, _ in indexed_archives) // ARCHIVE_BYTES_PER_SYMBOL)
        for file, _ in indexed_archives:
            assert file.archive
            file.index_rows = input_symbols.extend(file.archive.index_entry_count), input_symbols.count

        def read_index(archive_index: int) -> None:
            file, first_member = indexed_archives[archive_index]
            assert file.archive
            with ErrorContext(file.path):
                self.ctx.symbol_interner.read_index(file.archive, file.index_rows[0], first_member)

        self.ctx.threads.run_indexed(read_index, len(indexed_archives))

    def scan_reachable_objects(self, resolver: SymbolResolver, objects: list[ObjectId]) -> None:
        """Scan `objects`, and transitively each archive member that they could fetch."""
        input_symbols = self.ctx.tables.input_symbols
        pending_objects = [obj for obj in dict.fromkeys(objects) if self.objects.state[obj] == UNSCANNED]
        while pending_objects or self.first_unexamined_symbol < input_symbols.count:
            self.scan_objects(pending_objects)
            self.ctx.symbol_interner.intern_pending_symbols(self.ctx.threads)
            candidates = resolver.find_candidate_members(self.first_unexamined_symbol, input_symbols.count)
            self.first_unexamined_symbol, pending_objects = input_symbols.count, sorted(candidates)
        resolver.reserve_pending_symbols()

    def scan_objects(self, objects: list[ObjectId]) -> None:
        """Read the load commands and the symbol table of each of `objects`."""
        tables, packed_objects = self.ctx.tables, pack_i32s(objects)
        self.run_scanners(ObjectScanner.read_headers, packed_objects, HEADERS_PER_TASK)
        # A bitcode module fails the header check. It is replaced with a placeholder object, which is then scanned.
        failed_objects = sorted(self.parse_errors.keys() & objects)
        if bitcode_objects := [obj for obj in failed_objects if is_bitcode(self.ctx.get_object_data(obj))]:
            ObjectScanner(tables, pack_i32s(self.read_bitcode(bitcode_objects))).read_headers()
        ObjectScanner(tables, packed_objects).allocate_input_symbols()
        self.run_scanners(ObjectScanner.read_symbol_tables, packed_objects, SYMBOL_TABLES_PER_TASK)

    def run_scanners(self, method: Callable[[ObjectScanner], None], objects: memoryview, objects_per_task: int) -> None:
        """Apply `method` to `objects` in parallel. After an error, record it and resume at the next object."""

        def scan_range(begin: int, end: int) -> None:
            scanner = ObjectScanner(self.ctx.tables, objects[begin:end])
            while scanner.next_index < end - begin:
                try:
                    method(scanner)
                except (FormatError, EOFError) as error:
                    self.record_parse_error(scanner.obj, error)

        self.ctx.threads.run_ranges(scan_range, 0, len(objects), objects_per_task)

    def record_parse_error(self, obj: ObjectId, error: Exception) -> None:
        if isinstance(error, ObjectHeaderError):
            message = diagnose_object_header(self.ctx, self.ctx.get_object_data(obj))
        else:
            message = str(error) or "truncated or malformed object file"
            self.malformed_objects.add(obj)
        self.parse_errors.setdefault(obj, message)
        self.objects.symbol_count[obj] = 0

    def report_parse_errors(self, loaded_objects: list[ObjectId], queued_objects: list[ObjectId]) -> None:
        failed_objects = [obj for obj in loaded_objects if obj in self.parse_errors]
        if not failed_objects and self.malformed_objects:
            # Without an archive index, and with -ObjC, only the contents of a member determine whether it is needed.
            # A malformed member is therefore an error even though it was not loaded.
            failed_objects = [obj for obj in queued_objects if obj in self.malformed_objects]
        self.ctx.report_errors(failed_objects, lambda obj: f"{self.ctx.get_object_name(obj)}: {self.parse_errors[obj]}")
