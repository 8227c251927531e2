"""Maps the addresses of a Mach-O object file to source files and lines."""

import os
from bisect import bisect_right

from probelink.formats.bounds import index_checked
from probelink.formats.dwarf.compile_unit import DWARF_SECTION_NAMES
from probelink.formats.dwarf.line_table import LineProgramInterpreter, list_sequences, read_file_table
from probelink.formats.dwarf.variables import VariableReader
lazy from probelink.formats.macho.image import Image

type SourceLocation = tuple[bytes, int]  # a path, and a line that is 0 if it is unknown


class FileTable:
    """The source files of one line table."""

    def __init__(self, interpreter: LineProgramInterpreter, compilation_directory: bytes) -> None:
        self.directories, self.files = read_file_table(interpreter)
        self.compilation_directory = compilation_directory

    def get_path(self, file_number: int) -> bytes:
        name, directory_index = index_checked(self.files, file_number, "a file number")
        directory = index_checked(self.directories, directory_index, "a directory index") if directory_index else b""
        return os.path.join(self.compilation_directory or b"".join(self.directories[:1]), directory, name)


class SourceIndex:
    """The line tables and the variables of one object. Malformed DWARF raises FormatError or EOFError.

    Relocations need not be applied: in an object file, the DWARF already has the addresses of the object's sections.
    """

    def __init__(self, image: Image) -> None:
        sections = {section.name: section for section in image.sections if section.segment == "__DWARF"}
        contents = {name: image.get_section_data(section) for name, section in sections.items()}
        debug_line, debug_line_str, debug_str, debug_addr = (
            contents.get(name, image.data[:0])
            for name in ("__debug_line", "__debug_line_str", "__debug_str", "__debug_addr")
        )
        ranges = {name: (sections[name].offset, sections[name].offset + len(data)) for name, data in contents.items()}
        self.reader = VariableReader(image.data, [ranges.get(name, (0, 0)) for name in DWARF_SECTION_NAMES], debug_addr)
        self.units = self.reader.read_units()
        self.interpreter = LineProgramInterpreter(debug_line, debug_line_str, debug_str)
        self.file_tables: dict[int, FileTable] = {}  # by the offset of each line table
        # The start address, the first row, the last row and the line table offset of each sequence.
        self.sequences: list[tuple[int, int, int, int]] = []
        self.variables: dict[int, SourceLocation | None] | None = None  # by address; read on first use
        self.read_line_tables(len(debug_line))

    def read_line_tables(self, section_size: int) -> None:
        interpreter, rows = self.interpreter, self.interpreter.rows
        directories = {unit.line_table_offset: unit.directory for unit in self.units}
        while (offset := interpreter.cursor.offset) < section_size:
            first_row = rows.count
            interpreter.read_unit_header()
            interpreter.run_line_program()
            self.file_tables[offset] = FileTable(interpreter, directories.get(offset, b""))
            for sequence_start, sequence_end in list_sequences(interpreter, first_row):
                self.sequences.append((rows.address[sequence_start], sequence_start, sequence_end, offset))
        self.sequences.sort()

    def find_code_location(self, address: int) -> SourceLocation | None:
        rows = self.interpreter.rows
        if not (end_index := bisect_right(self.sequences, address, key=lambda sequence: sequence[0])):
            return None
        _, first_row, last_row, table_offset = self.sequences[end_index - 1]
        if address >= rows.address[last_row]:
            return None
        row = bisect_right(memoryview(rows.address), address, first_row + 1, last_row) - 1
        return self.file_tables[table_offset].get_path(rows.file[row]), max(rows.line[row], 0)

    def find_variable_location(self, address: int) -> SourceLocation | None:
        """Return the declaration of the variable that starts at `address`, unless several variables start there."""
        if self.variables is None:
            self.variables = {}
            for unit in self.units:
                for variable_address, file_number, line in self.reader.read_variables(unit):
                    # The definition of a static data member has no line, because it refers to the declaration.
                    location = os.path.join(unit.directory, unit.name), 0
                    if file_number >= 0 and line > 0 and unit.line_table_offset in self.file_tables:
                        location = self.file_tables[unit.line_table_offset].get_path(file_number), line
                    if self.variables.setdefault(variable_address, location) != location:
                        self.variables[variable_address] = None
        return self.variables.get(address)
