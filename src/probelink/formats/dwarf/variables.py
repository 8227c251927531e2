"""Reads the compile units of an object file's DWARF, and the declarations of the variables that have an address."""

import cython

from probelink.columns.leb128 import Cursor, read_byte, read_uleb
from probelink.columns.types import Bytes, i64
from probelink.errors import FormatError
from probelink.formats.dwarf.compile_unit import (
    DEBUG_INFO,
    OFFSET_MASK,
    CompileUnitReader,
    read_integer,
    read_value,
    skip_attribute_specifications,
)
from probelink.formats.dwarf.forms import DW_FORM_BLOCK1, DW_FORM_EXPRLOC

DW_TAG_VARIABLE = 0x34
DW_AT_LOCATION, DW_AT_STMT_LIST, DW_AT_DECL_FILE, DW_AT_DECL_LINE, DW_AT_ADDR_BASE = 0x02, 0x10, 0x3A, 0x3B, 0x73
DW_OP_ADDR, DW_OP_CONST4U, DW_OP_CONST8U, DW_OP_PLUS_UCONST = 0x03, 0x0C, 0x0E, 0x23
DW_OP_FORM_TLS_ADDRESS, DW_OP_ADDRX, DW_OP_GNU_PUSH_TLS_ADDRESS = 0x9B, 0xA1, 0xE0
NO_ADDRESS = -1
NO_ATTRIBUTE = 0, -1


class CompileUnit:
    def __init__(self, start: int, directory: bytes, name: bytes, line_table_offset: int, address_base: int) -> None:
        self.start, self.directory, self.name = start, directory, name
        self.line_table_offset = line_table_offset  # DW_AT_stmt_list, or -1
        self.address_base = address_base  # DW_AT_addr_base, or -1


@cython.final
@cython.cclass
class VariableReader(CompileUnitReader):
    debug_addr: Bytes
    # By the start of each abbreviation table: the tag and the start of the attribute specifications of each code.
    abbreviation_tables: dict[int, dict[int, tuple[int, int]]]

    def __init__(self, data: Bytes, section_ranges: list[tuple[int, int]], debug_addr: Bytes) -> None:
        """`section_ranges` has the start and the end in `data` of each of DWARF_SECTION_NAMES."""
        CompileUnitReader.__init__(self, data)
        for index, (start, end) in enumerate(section_ranges):
            self.section_starts[index], self.section_ends[index] = start, end
        self.debug_addr, self.abbreviation_tables = debug_addr, {}

    def read_units(self) -> list[CompileUnit]:
        units = []
        unit_start: i64 = self.section_starts[DEBUG_INFO]
        while unit_start < self.section_ends[DEBUG_INFO]:
            unit_end: i64 = self.read_header(unit_start)
            self.begin_entry(self.get_abbreviations())
            attributes = self.read_attributes()
            directory, name = self.resolve_directory_and_name(attributes)
            _, line_table_offset = attributes.get(DW_AT_STMT_LIST, NO_ATTRIBUTE)
            _, address_base = attributes.get(DW_AT_ADDR_BASE, NO_ATTRIBUTE)
            units.append(CompileUnit(unit_start, directory, name, line_table_offset, address_base))
            unit_start = unit_end
        return units

    def read_variables(self, unit: CompileUnit) -> list[tuple[int, int, int]]:
        """Return the address, DW_AT_decl_file and DW_AT_decl_line of each variable. A missing attribute is -1."""
        unit_end: i64 = min(self.read_header(unit.start), self.section_ends[DEBUG_INFO])
        abbreviations, variables = self.get_abbreviations(), []
        while self.info_cursor.offset < unit_end:
            tag: i64 = self.begin_entry(abbreviations)
            if tag == DW_TAG_VARIABLE:
                attributes = self.read_attributes()
                form, expression_start = attributes.get(DW_AT_LOCATION, NO_ATTRIBUTE)
                address: i64 = self.evaluate_location(form, expression_start, unit.address_base)
                if address != NO_ADDRESS:
                    _, file_number = attributes.get(DW_AT_DECL_FILE, NO_ATTRIBUTE)
                    variables.append((address, file_number, attributes.get(DW_AT_DECL_LINE, NO_ATTRIBUTE)[1]))
            elif tag:
                self.skip_attributes()
        return variables

    def get_abbreviations(self) -> dict[int, tuple[int, int]]:
        """Return the abbreviation table at `abbrev_cursor`. The units that LTO has merged share one table."""
        cursor: Cursor = self.abbrev_cursor
        if cursor.offset in self.abbreviation_tables:
            return self.abbreviation_tables[cursor.offset]
        abbreviations = self.abbreviation_tables.setdefault(cursor.offset, {})
        while code := read_uleb(cursor):
            tag: i64 = read_uleb(cursor)
            read_byte(cursor)  # the DW_CHILDREN flag
            abbreviations[code] = tag, cursor.offset
            skip_attribute_specifications(cursor)
        return abbreviations

    @cython.cfunc
    def begin_entry(self, abbreviations: dict[int, tuple[int, int]]) -> i64:
        """Move `abbrev_cursor` to the attribute specifications of the next DIE. Return its tag, or 0 if it is null."""
        code: i64 = read_uleb(self.info_cursor)
        if not code:
            return 0
        if code not in abbreviations:
            raise FormatError(f"a DIE has the undefined abbreviation code {code}")
        tag, self.abbrev_cursor.offset = abbreviations[code]
        return tag

    @cython.cfunc
    def skip_attributes(self) -> None:
        while read_uleb(self.abbrev_cursor):
            read_value(self, read_uleb(self.abbrev_cursor))

    @cython.cfunc
    def evaluate_location(self, form: i64, start: i64, address_base: i64) -> i64:
        """Return the address in the location expression at `start`, or NO_ADDRESS if it is not a constant address.

        The address of a thread-local variable is that of its descriptor.
        """
        if form not in (DW_FORM_EXPRLOC, DW_FORM_BLOCK1):
            return NO_ADDRESS
        cursor: Cursor = Cursor(self.data)
        cursor.offset = start
        size: i64 = read_uleb(cursor) if form == DW_FORM_EXPRLOC else read_byte(cursor)
        cursor.end = cursor.offset + size
        opcode: i64 = read_byte(cursor) if size else 0
        if opcode == DW_OP_ADDRX:
            address: i64 = self.read_indexed_address(address_base, read_uleb(cursor))
        elif opcode == DW_OP_ADDR or (size == self.address_size + 2 and is_thread_local(cursor, opcode)):
            address = read_integer(cursor, self.address_size)
        else:
            return NO_ADDRESS
        # The variables that the compiler has merged into one symbol are at offsets from it.
        if cursor.offset < cursor.end and read_byte(cursor) == DW_OP_PLUS_UCONST:
            address += read_uleb(cursor) & OFFSET_MASK
        return address

    @cython.cfunc
    def read_indexed_address(self, address_base: i64, index: i64) -> i64:
        cursor: Cursor = Cursor(self.debug_addr)
        cursor.offset = (address_base & OFFSET_MASK) + (index & OFFSET_MASK) * self.address_size
        return read_integer(cursor, self.address_size)


@cython.cfunc
def is_thread_local(cursor: Cursor, first_opcode: i64) -> bool:
    """Return whether the expression that ends at `cursor.end` converts a constant to a thread-local address."""
    last_opcode: i64 = cursor.data[cursor.end - 1]
    return first_opcode in (DW_OP_CONST4U, DW_OP_CONST8U) and last_opcode in (
        DW_OP_FORM_TLS_ADDRESS,
        DW_OP_GNU_PUSH_TLS_ADDRESS,
    )
