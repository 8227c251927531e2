"""Decodes DWARF 2 to 5 line tables, and finds the source location of the start of each function."""

import os

import cython

from probelink.columns.arrays import pack_i64s
from probelink.columns.leb128 import Cursor, consume_bytes, read_byte, read_sleb, read_uleb, read_word
from probelink.columns.sorting import find_floor_index
from probelink.columns.table import Table
from probelink.columns.types import MASK64, Bytes, I64s, U8s, i64, u64
from probelink.columns.unaligned import load16, sign_extend, to_signed64
from probelink.errors import FormatError
from probelink.formats.bounds import index_checked
from probelink.formats.dwarf.forms import (
    DATA_FORM_SIZES,
    DW_FORM_BLOCK,
    DW_FORM_LINE_STRP,
    DW_FORM_STRING,
    DW_FORM_STRP,
    DW_FORM_UDATA,
    DWARF64_ESCAPE,
)

ADDRESS_MASK = 0x3FFF_FFFF_FFFF_FFFF

DW_LNS_EXTENDED = 0
DW_LNS_COPY = 1
DW_LNS_ADVANCE_PC = 2
DW_LNS_ADVANCE_LINE = 3
DW_LNS_SET_FILE = 4
DW_LNS_SET_COLUMN = 5
DW_LNS_CONST_ADD_PC = 8
DW_LNS_FIXED_ADVANCE_PC = 9
MAX_OPCODE = 255
DW_LNE_END_SEQUENCE = 1
DW_LNE_SET_ADDRESS = 2
DW_LNCT_PATH, DW_LNCT_DIRECTORY_INDEX = 1, 2
EMPTY_FIELD = b"", 0


@cython.final
@cython.cclass
class LineRows(Table):
    """The rows that line programs emit. The addresses of a sequence ascend, and its last row only marks its end."""

    address: I64s
    file: I64s
    line: I64s
    column: I64s
    ends_sequence: U8s


@cython.final
@cython.cclass
class LineProgramInterpreter:
    """Runs the line program of each unit, and appends its rows to `rows`."""

    cursor: Cursor
    rows: LineRows
    string_sections: dict[int, Bytes]  # by the form that refers to each
    # The header of the current unit.
    version: i64
    offset_size: i64
    minimum_instruction_length: i64
    line_base: i64
    line_range: i64
    opcode_base: i64
    opcode_lengths_offset: i64
    program_offset: i64
    # The registers of the state machine.
    address: i64
    file: i64
    line: i64
    column: i64

    def __init__(self, debug_line: Bytes, debug_line_str: Bytes, debug_str: Bytes) -> None:
        self.cursor, self.rows = Cursor(debug_line), LineRows()
        self.string_sections = {DW_FORM_LINE_STRP: debug_line_str, DW_FORM_STRP: debug_str}

    def read_unit_header(self) -> None:
        cursor: Cursor = self.cursor
        cursor.end = len(cursor.data)
        length: i64 = read_word(cursor, 4)
        self.offset_size = 8 if length == DWARF64_ESCAPE else 4
        length = read_word(cursor, 8) if length == DWARF64_ESCAPE else length
        cursor.offset = consume_bytes(cursor, length)
        cursor.end = cursor.offset + length
        self.version = load16(cursor.data, consume_bytes(cursor, 2))
        consume_bytes(cursor, 2 if self.version >= 5 else 0)  # address_size, segment_selector_size
        length = read_word(cursor, self.offset_size)
        cursor.offset = consume_bytes(cursor, length)
        self.program_offset = cursor.offset + length
        self.minimum_instruction_length = read_byte(cursor)
        consume_bytes(cursor, 2 if self.version >= 4 else 1)  # maximum_operations_per_instruction, default_is_stmt
        self.line_base = sign_extend(read_byte(cursor), 8)
        self.line_range = read_byte(cursor)
        self.opcode_base = read_byte(cursor)
        self.opcode_lengths_offset = consume_bytes(cursor, self.opcode_base - 1)
        if not 2 <= self.version <= 5:
            raise FormatError(f"line table version {self.version} is not supported")
        if not self.line_range:
            raise FormatError("corrupt line table header: line_range is 0")

    @cython.cfunc
    def reset_registers(self) -> None:
        self.address, self.file, self.line, self.column = 0, 1, 1, 0

    @cython.cfunc
    def advance_address(self, instruction_count: i64) -> None:
        self.address = (self.address + instruction_count * self.minimum_instruction_length) & ADDRESS_MASK

    @cython.cfunc
    def advance_line(self, line_count: i64) -> None:
        """Add `line_count` to the line. The sum wraps around, in the same way in compiled and uncompiled code."""
        line_bits: u64 = self.line & MASK64
        self.line = to_signed64((line_bits + (line_count & MASK64)) & MASK64)

    @cython.cfunc
    def emit_row(self, ends_sequence: bool) -> None:
        rows: LineRows = self.rows
        row: i64 = rows.count
        if row == rows.capacity:
            rows.reserve(1)
        rows.count += 1
        rows.address[row], rows.file[row], rows.ends_sequence[row] = self.address, self.file, ends_sequence
        rows.line[row], rows.column[row] = self.line, self.column

    @cython.cfunc
    def execute_extended_opcode(self) -> None:
        size: i64 = read_uleb(self.cursor)
        start: i64 = consume_bytes(self.cursor, size)
        if size and self.cursor.data[start] == DW_LNE_END_SEQUENCE:
            self.emit_row(True)
            self.reset_registers()
        elif size in (5, 9) and self.cursor.data[start] == DW_LNE_SET_ADDRESS:
            self.cursor.offset = start + 1
            self.address = read_word(self.cursor, size - 1) & ADDRESS_MASK

    @cython.cfunc
    def execute_standard_opcode(self, opcode: i64) -> None:
        if opcode == DW_LNS_COPY:
            self.emit_row(False)
        elif opcode == DW_LNS_ADVANCE_PC:
            self.advance_address(read_uleb(self.cursor))
        elif opcode == DW_LNS_ADVANCE_LINE:
            self.advance_line(read_sleb(self.cursor))
        elif opcode == DW_LNS_SET_FILE:
            self.file = read_uleb(self.cursor)
        elif opcode == DW_LNS_SET_COLUMN:
            self.column = read_uleb(self.cursor)
        elif opcode == DW_LNS_CONST_ADD_PC:
            self.advance_address((MAX_OPCODE - self.opcode_base) // self.line_range)
        elif opcode == DW_LNS_FIXED_ADVANCE_PC:
            self.address += load16(self.cursor.data, consume_bytes(self.cursor, 2))
        else:
            for _ in range(self.cursor.data[self.opcode_lengths_offset + opcode - 1]):
                read_uleb(self.cursor)

    def run_line_program(self) -> None:
        self.cursor.offset = self.program_offset
        self.reset_registers()
        while self.cursor.offset < self.cursor.end:
            opcode: i64 = read_byte(self.cursor)
            if opcode >= self.opcode_base:
                self.advance_address((opcode - self.opcode_base) // self.line_range)
                self.advance_line(self.line_base + (opcode - self.opcode_base) % self.line_range)
                self.emit_row(False)
            elif opcode == DW_LNS_EXTENDED:
                self.execute_extended_opcode()
            else:
                self.execute_standard_opcode(opcode)


def read_string(cursor: Cursor) -> bytes:
    start: i64 = cursor.offset
    while read_byte(cursor):
        pass
    return bytes(cursor.data[start : cursor.offset - 1])


def read_form(cursor: Cursor, form: int, interpreter: LineProgramInterpreter) -> tuple[bytes, int]:
    """Consume a field in `form`, and return its string and its number. What `form` does not have is empty or 0."""
    if form == DW_FORM_STRING:
        return read_string(cursor), 0
    if form in interpreter.string_sections:
        string_cursor: Cursor = Cursor(interpreter.string_sections[form])
        consume_bytes(string_cursor, read_word(cursor, interpreter.offset_size))
        return read_string(string_cursor), 0
    if form == DW_FORM_UDATA:
        return b"", read_uleb(cursor)
    if form != DW_FORM_BLOCK and form not in DATA_FORM_SIZES:
        raise FormatError(f"a line table header uses the unsupported form {form:#x}")
    start: i64 = consume_bytes(cursor, DATA_FORM_SIZES.get(form) or read_uleb(cursor))
    return b"", int.from_bytes(bytes(cursor.data[start : cursor.offset]), "little")


def read_entries(cursor: Cursor, interpreter: LineProgramInterpreter) -> list[tuple[bytes, int]]:
    """Return the path and the directory index of each entry of the DWARF 5 directory or file name table at `cursor`."""
    entry_format = [(read_uleb(cursor), read_uleb(cursor)) for _ in range(read_byte(cursor))]
    entries = []
    for _ in range(read_uleb(cursor) if entry_format else 0):
        fields = {content_type: read_form(cursor, form, interpreter) for content_type, form in entry_format}
        entries.append((fields.get(DW_LNCT_PATH, EMPTY_FIELD)[0], fields.get(DW_LNCT_DIRECTORY_INDEX, EMPTY_FIELD)[1]))
    return entries


def read_file_table(interpreter: LineProgramInterpreter) -> tuple[list[bytes], list[tuple[bytes, int]]]:
    """Return the directories of the current unit, and the name and the directory index of each file number.

    Directory 0 is the compilation directory, which is empty before DWARF 5.
    """
    cursor: Cursor = Cursor(interpreter.cursor.data)
    cursor.offset = interpreter.opcode_lengths_offset + interpreter.opcode_base - 1
    cursor.end = interpreter.program_offset
    if interpreter.version >= 5:
        directories = [path for path, _ in read_entries(cursor, interpreter)]
        return directories, read_entries(cursor, interpreter)
    directories, files = [b""], [EMPTY_FIELD]
    while directory := read_string(cursor):
        directories.append(directory)
    while name := read_string(cursor):
        files.append((name, read_uleb(cursor)))
        for _ in range(2):  # the modification time and the file size
            read_uleb(cursor)
    return directories, files


def list_sequences(interpreter: LineProgramInterpreter, first_row: i64) -> list[tuple[int, int]]:
    """Return the first and the last row of each complete sequence that was emitted from `first_row` on."""
    sequences = []
    for row in range(first_row, interpreter.rows.count):
        if interpreter.rows.ends_sequence[row]:
            sequences.append((first_row, row))
            first_row = row + 1
    return sequences


def match_first_rows(rows: LineRows, range_starts: I64s, range_ends: I64s) -> dict[int, int]:
    """Return the row with the lowest address in each address range, by the index of the range.

    The end of each matched range is lowered to that address, so that only an earlier row of another unit matches again.
    """
    first_rows = {}
    for row in range(1, rows.count):
        index: i64 = find_floor_index(range_starts, 0, len(range_starts), rows.address[row])
        if index >= 0 and rows.line[row] and not rows.ends_sequence[row] and rows.address[row] < range_ends[index]:
            range_ends[index], first_rows[index] = rows.address[row], row
    return first_rows


def find_first_lines(
    debug_line: Bytes, debug_line_str: Bytes, debug_str: Bytes, ranges: list[tuple[int, int]]
) -> dict[int, tuple[str, int, int]]:
    """Return the first (file, line, column) in each of `ranges` that has line information, by start address.

    `ranges` is a sorted list of (address, size).
    """
    interpreter: LineProgramInterpreter = LineProgramInterpreter(debug_line, debug_line_str, debug_str)
    rows: LineRows = interpreter.rows
    range_starts = pack_i64s([start & ADDRESS_MASK for start, _ in ranges])
    range_ends = pack_i64s([(start + size) & ADDRESS_MASK for start, size in ranges])
    locations = {}
    while interpreter.cursor.offset < len(debug_line):
        rows.count = 1  # only the rows of one unit are kept
        interpreter.read_unit_header()
        interpreter.run_line_program()
        first_rows = match_first_rows(rows, range_starts, range_ends)
        files = read_file_table(interpreter)[1] if first_rows else []
        for index, row in first_rows.items():
            name, _ = index_checked(files, rows.file[row], "a line table's file number")
            locations[ranges[index][0]] = os.fsdecode(name), rows.line[row], rows.column[row]
    return locations
