"""Finds the source file and line of an address or a definition in an input object, for messages."""

import _thread
import os

from probelink.errors import FormatError
from probelink.formats.macho import records
from probelink.formats.macho.image import Image
from probelink.linker.model.tables import DEFINED
lazy from probelink.formats.bitcode.debug_info import read_definition_locations
lazy from probelink.formats.dwarf.source_index import SourceIndex
lazy from probelink.linker.model.ids import InputSymbolId, ObjectId
lazy from probelink.linker.model.tables import Tables


class SourceLocator:
    """Reads the DWARF of each object on first use. Malformed DWARF gives no location, so it cannot hide an error."""

    def __init__(self, tables: Tables, bitcode_files: dict[ObjectId, memoryview]) -> None:
        self.tables, self.bitcode_files = tables, bitcode_files
        self.bitcode_locations: dict[ObjectId, dict[bytes, tuple[bytes, int]]] = {}
        self.indexes: dict[ObjectId, SourceIndex | None] = {}
        self.lock = _thread.allocate_lock()  # the threads that apply relocations format their own errors

    def locate_address(self, obj: ObjectId, address: int, symbol_address: int) -> str:
        """Return `FILE:LINE` for the code at `address` or the variable at `symbol_address`, or "" if it is unknown."""
        try:
            with self.lock:
                index = self.get_index(obj) if obj else None
                location = index and (index.find_code_location(address) or index.find_variable_location(symbol_address))
        except FormatError, EOFError:
            self.indexes[obj] = None
            return ""
        return format_source_location(*location) if location else ""

    def locate_definition(self, row: InputSymbolId) -> str:
        """Return `FILE:LINE` for the input symbol `row`, or "" if it is unknown."""
        objects, obj = self.tables.objects, self.tables.input_symbols.object[row]
        if self.tables.input_symbols.kind[row] != DEFINED:
            return ""
        nlist = records.NLIST[self.tables.word_size]
        nlist_offset = objects.symbol_table_start[obj] + (row - objects.first_input_symbol[obj]) * nlist.size
        *_, n_value = nlist.unpack_from(self.tables.data, nlist_offset)
        start = self.tables.input_symbols.start[row]
        name = bytes(self.tables.data[start : start + self.tables.input_symbols.length[row]])
        return self.locate_symbol(obj, name, n_value)

    def locate_symbol(self, obj: ObjectId, name: bytes, address: int) -> str:
        """Return `FILE:LINE` for the definition `name` at `address`, or "". In bitcode, only the name identifies it."""
        if obj not in self.bitcode_files:
            return self.locate_address(obj, address, address)
        if obj not in self.bitcode_locations:
            try:
                self.bitcode_locations[obj] = read_definition_locations(self.bitcode_files[obj])
            except FormatError, EOFError:
                self.bitcode_locations[obj] = {}
        return format_source_location(*self.bitcode_locations[obj].get(name, (b"", 0)))

    def get_index(self, obj: ObjectId) -> SourceIndex | None:
        if obj not in self.indexes:
            start = self.tables.objects.start[obj]
            image = Image(memoryview(self.tables.data)[start : start + self.tables.objects.size[obj]])
            has_dwarf = any(section.segment == "__DWARF" for section in image.sections)
            self.indexes[obj] = SourceIndex(image) if has_dwarf else None
        return self.indexes[obj]


def prefix_source_location(source_location: str, origin: str) -> str:
    """Return `origin`, which names an object, after the `source_location` unless that is empty."""
    return f"{source_location} ({origin})" if source_location else origin


def format_source_location(path: bytes, line: int) -> str:
    """Return `FILE:LINE`, or `FILE` if `line` is 0. A file under the working directory gets a relative path."""
    if not path:
        return ""
    path = os.path.normpath(path) if b".." not in path else path  # `..` may follow a symbolic link
    try:
        path = path.removeprefix(os.getcwdb() + b"/")
    except OSError:  # the working directory was removed
        pass
    return f"{os.fsdecode(path)}:{line}" if line else os.fsdecode(path)
