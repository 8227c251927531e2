"""Searches the libraries for definitions that override common symbols.

As in ld64, a common symbol fetches an archive member that defines it as data. The `-commons` option decides whether a
dylib's definition is ignored, overrides the common symbol, or is an error.
"""

lazy from collections.abc import Callable

import cython

from probelink.columns.arrays import allocate_i32s, pack_i32s
from probelink.columns.types import i64
from probelink.formats.macho.constants import MH_OBJECT, S_ATTR_PURE_INSTRUCTIONS
from probelink.formats.macho.records import NLIST_SECT, SECTION_FLAGS
from probelink.linker.load.resolver import set_prevailing_definition
from probelink.linker.model.accessors import get_nlist_offset, get_section_header_offset, read_section_field
from probelink.linker.model.ids import InputSymbolId, InputSymbolIds, ObjectId, SymbolId
from probelink.linker.model.name_sort import sort_symbols_by_name
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import (
    COMMON,
    DEFINED,
    EXTERNAL,
    IMPORTED,
    LAZY,
    LOADED,
    PRIVATE_EXTERN,
    STRONG_REFERENCE,
    Tables,
)
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.resolver import SymbolResolver


@cython.final
@cython.cclass
class LibraryIndex(Tables):
    """Lists the definitions of each symbol in all archives and dylibs, in search order."""

    first_definition: InputSymbolIds  # indexed by symbol
    next_definition: InputSymbolIds  # indexed by input symbol
    data_symbols: dict[ObjectId, set[SymbolId]]  # a cache for `is_data_definition`

    def __init__(self, tables: Tables, library_rows: list[range]) -> None:
        """`library_rows` has the input symbols of each archive index, member without an index, and dylib."""
        self.share_tables(tables)
        self.first_definition = allocate_i32s(self.symbols.count)
        self.next_definition = allocate_i32s(self.input_symbols.count)
        self.data_symbols = {}
        for rows in reversed(library_rows):
            self.prepend_definitions(rows.start, rows.stop)

    def prepend_definitions(self, begin: InputSymbolId, end: InputSymbolId) -> None:
        with cython.nogil:
            for row in range(end - 1, begin - 1, -1):
                kind: i64 = self.input_symbols.kind[row]
                if self.input_symbols.flags[row] & EXTERNAL and kind >= LAZY and kind != COMMON:
                    self.next_definition[row] = self.first_definition[self.input_symbols.symbol[row]]
                    self.first_definition[self.input_symbols.symbol[row]] = row

    def list_definitions(self, symbol: SymbolId) -> list[InputSymbolId]:
        """Return the first definition of `symbol` in each archive, and its first definition in any dylib."""
        row_by_file: dict[int, InputSymbolId] = {}
        row: InputSymbolId = self.first_definition[symbol] if symbol < len(self.first_definition) else 0
        while row:
            obj: ObjectId = self.input_symbols.object[row]
            row_by_file.setdefault(self.objects.file_index[obj] if obj else -1, row)
            row = self.next_definition[row]
        return list(row_by_file.values())

    def list_common_symbols(self, objects: list[ObjectId]) -> set[SymbolId]:
        """Return the symbols whose prevailing definition is a common symbol of one of `objects`."""
        common_symbols = set()
        for obj in objects:
            first_row: InputSymbolId = self.objects.first_input_symbol[obj]
            for row in range(first_row, first_row + self.objects.symbol_count[obj]):
                symbol: SymbolId = self.input_symbols.symbol[row]
                if self.symbols.kind[symbol] == COMMON and self.symbols.input_symbol[symbol] == row:
                    common_symbols.add(symbol)
        return common_symbols

    def is_data_definition(self, member: ObjectId, symbol: SymbolId) -> bool:
        """Return whether the scanned `member` defines `symbol` as neither a common symbol nor a function."""
        if member not in self.data_symbols:
            self.data_symbols[member] = self.list_data_symbols(member)
        return symbol in self.data_symbols[member]

    def list_data_symbols(self, obj: ObjectId) -> set[SymbolId]:
        data_symbols = set()
        for index in range(self.objects.symbol_count[obj]):
            row: InputSymbolId = self.objects.first_input_symbol[obj] + index
            is_data: bool = self.input_symbols.kind[row] > DEFINED
            if self.input_symbols.kind[row] == DEFINED:
                n_sect: i64 = self.data[get_nlist_offset(self, obj, index) + NLIST_SECT]
                flags: i64 = read_section_field(self, get_section_header_offset(self, obj, n_sect - 1), SECTION_FLAGS)
                is_data = not flags & S_ATTR_PURE_INSTRUCTIONS
            if is_data:
                data_symbols.add(self.input_symbols.symbol[row])
        return data_symbols


def override_common_symbols(
    ctx: LinkContext,
    resolver: SymbolResolver,
    library_rows: list[range],
    scan_members: Callable[[list[ObjectId]], None],
) -> None:
    """Search the libraries for each common symbol, including those of the members that this search loads."""
    tables: Tables = ctx.tables
    index = LibraryIndex(tables, library_rows)
    common_symbols = set(select_symbols(tables, COMMON))
    while common_symbols:
        definitions = {symbol: rows for symbol in common_symbols if (rows := index.list_definitions(symbol))}
        members = {tables.input_symbols.object[row] for rows in definitions.values() for row in rows}
        scan_members(sorted(members - {0}))
        previous_loaded_count = resolver.loaded_count
        for symbol in sort_symbols_by_name(tables, pack_i32s(list(definitions))):
            for row in definitions[symbol]:
                if tables.symbols.kind[symbol] == COMMON:
                    try_definition(ctx, resolver, index, row)
        resolver.fetch_pending_members()
        common_symbols = index.list_common_symbols(resolver.get_loaded_objects(previous_loaded_count))


def try_definition(ctx: LinkContext, resolver: SymbolResolver, index: LibraryIndex, row: InputSymbolId) -> None:
    """Override a common symbol with the library definition `row`, if that definition qualifies."""
    tables: Tables = ctx.tables
    symbol: SymbolId = tables.input_symbols.symbol[row]
    member: ObjectId = tables.input_symbols.object[row]
    if member:
        if tables.objects.state[member] != LOADED and index.is_data_definition(member, symbol):
            resolver.load_objects(member, member + 1, symbol)
    elif ctx.options.commons_policy == "use_dylibs" and ctx.options.filetype != MH_OBJECT:
        if ctx.options.warn_commons:
            ctx.warn(format_conflict(ctx, row, "is replaced by"))
        set_prevailing_definition(tables, symbol, row, IMPORTED)
        tables.symbols.flags[symbol] |= STRONG_REFERENCE


def report_dylib_conflicts(ctx: LinkContext, library_rows: list[range]) -> None:
    """Report each global common symbol that a dylib also defines, for `-commons error` and -warn_commons."""
    tables: Tables = ctx.tables
    index = LibraryIndex(tables, library_rows)
    conflicts = [
        row
        for symbol in select_symbols(tables, COMMON)
        for row in index.list_definitions(symbol)
        if tables.input_symbols.kind[row] == IMPORTED and not tables.symbols.flags[symbol] & PRIVATE_EXTERN
    ]
    if ctx.options.commons_policy == "error":
        ctx.report_errors(conflicts, lambda row: f"-commons error: {format_conflict(ctx, row, 'conflicts with')}")
    for row in conflicts:
        ctx.warn(format_conflict(ctx, row, "overrides"))


def format_conflict(ctx: LinkContext, dylib_row: InputSymbolId, relation: str) -> str:
    """Return a sentence whose subject is a common symbol, and whose object is the dylib's definition `dylib_row`."""
    input_symbols = ctx.tables.input_symbols
    symbol = input_symbols.symbol[dylib_row]
    object_name = ctx.get_object_name(input_symbols.object[ctx.tables.symbols.input_symbol[symbol]])
    dylib_path = ctx.dylibs[input_symbols.dylib_index[dylib_row]].path
    return f"the common symbol {ctx.format_referent(symbol)} in {object_name} {relation} the definition in {dylib_path}"
