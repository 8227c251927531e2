"""Adds input symbols that are not nlists, and creates one symbol for each distinct external name."""

import cython

from probelink.columns.interner import Interner, set_key
from probelink.columns.sorting import find_floor_index
from probelink.columns.strings import get_string_length
from probelink.columns.types import Bytes, i64
from probelink.errors import FormatError
from probelink.formats.archive import Archive, get_indexed_member_header, get_indexed_name_offset
from probelink.linker.model.ids import (
    InputSymbolId,
    ObjectId,
    SymbolId,
)
from probelink.linker.model.tables import EXTERNAL, LAZY, Tables
lazy from probelink.columns.threads import ThreadPool


@cython.cfunc
@cython.nogil
def raise_missing_member(entry_index: i64, header_offset: i64) -> None:
    raise FormatError(
        f"archive symbol index: entry {entry_index} has the member offset {header_offset}, where no member starts"
    )


@cython.cfunc
@cython.nogil
def raise_unterminated_name(remaining_size: i64) -> None:
    raise FormatError(f"archive symbol index: a name has no NUL in the {remaining_size} bytes left in the string table")


def count_names(names: Bytes) -> i64:
    """Return the number of NUL-terminated names in `names`. This is several times as fast as `bytes.count`."""
    name_count: i64 = 0
    for index in range(len(names)):
        name_count += names[index] == 0
    return name_count


@cython.final
@cython.cclass
class SymbolInterner(Tables):
    interner: Interner
    interned_end: InputSymbolId  # each external input symbol before this row has been assigned a symbol

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.interner = Interner(self.data, self.input_symbols)
        self.interned_end = self.input_symbols.count

    def add_names(
        self, start: i64, size: i64, name_count: i64, kind: i64, flags: i64, dylib_index: i64
    ) -> InputSymbolId:
        """Add an input symbol for each of `name_count` consecutive NUL-terminated names, and return the first."""
        first_row: InputSymbolId = self.input_symbols.extend(name_count)
        end: i64 = start + size
        with cython.nogil:
            for row in range(first_row, first_row + name_count):
                start = self.set_input_symbol(row, start, end, kind, 0) + 1
                self.input_symbols.flags[row] = flags
                if dylib_index:
                    self.input_symbols.dylib_index[row] = dylib_index
        return first_row

    def read_index(self, archive: Archive, first_row: InputSymbolId, first_object: ObjectId) -> None:
        """Fill in a LAZY input symbol for each entry of the symbol index of `archive`, starting at `first_row`."""
        member_index: i64 = 0
        name_end: i64 = 0
        with cython.nogil:
            for entry_index in range(archive.index_entry_count):
                header_offset: i64 = get_indexed_member_header(archive, entry_index)
                if archive.members.header_offset[member_index] != header_offset:
                    member_index = find_floor_index(
                        archive.members.header_offset, 1, archive.members.count, header_offset
                    )
                    if not member_index or archive.members.header_offset[member_index] != header_offset:
                        raise_missing_member(entry_index, header_offset - archive.start)
                name_start: i64 = get_indexed_name_offset(archive, entry_index, name_end)
                obj: ObjectId = first_object + member_index - 1
                name_end = self.set_input_symbol(first_row + entry_index, name_start, archive.strings_end, LAZY, obj)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def set_input_symbol(self, row: InputSymbolId, name_start: i64, limit: i64, kind: i64, obj: ObjectId) -> i64:
        """Fill in an external input symbol, and return the offset of the NUL that ends its name before `limit`."""
        length: i64 = get_string_length(self.data, name_start, limit)
        if length < 0:
            raise_unterminated_name(max(limit - name_start, 0))
        set_key(self.input_symbols, row, self.data, name_start, length, 0)
        self.input_symbols.kind[row], self.input_symbols.flags[row] = kind, EXTERNAL
        self.input_symbols.object[row] = obj
        return name_start + length

    def intern_pending_symbols(self, threads: ThreadPool) -> None:
        """Assign a symbol to each external input symbol that was added since the last call."""
        self.interner.intern(self.interned_end, self.input_symbols.count, threads)
        new_name_count: i64 = 0
        with cython.nogil:
            for row in range(self.interned_end, self.input_symbols.count):
                new_name_count += self.input_symbols.canonical_row[row] == row
        symbol: SymbolId = self.symbols.extend(new_name_count)
        with cython.nogil:
            for row in range(self.interned_end, self.input_symbols.count):
                if self.input_symbols.canonical_row[row] == row:
                    self.input_symbols.symbol[row] = symbol
                    self.symbols.input_symbol[symbol], self.symbols.flags[symbol] = row, EXTERNAL
                    symbol += 1
                elif self.input_symbols.canonical_row[row]:
                    self.input_symbols.symbol[row] = self.input_symbols.symbol[self.input_symbols.canonical_row[row]]
        self.interned_end = self.input_symbols.count
