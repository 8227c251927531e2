"""Formats the map file's lines for atoms. Each line has an address, a size, a file number and a name."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.types import Bytes, I32s, U8s, i64
from probelink.columns.unaligned import copy_bytes
from probelink.linker.model.accessors import resolve_replacement
from probelink.linker.model.ids import AtomId, AtomIds, InputSymbolId, Referent, SectionKindId, SymbolId
from probelink.linker.model.tables import COMMON, DEAD, FOLDED, IMPORTED, NOT_IN_SYMTAB, SPLIT_EH_FRAME, Tables

# Naming modes: how the atoms of a section kind are named. A line starts with the kind's label, unless it lists a symbol
# that the atom defines. `find_pointee` depends on the order of these values.
NAME_BY_SYMBOL = 0  # the names are the symbols that the atom defines
NAME_BY_STRING = 1  # the name is the contents of the C string
NAME_BY_POINTEE = 2  # the name is the symbol that the pointer refers to
NAME_BY_STUB_TARGET = 3  # the name is the symbol that the stub's pointer refers to

TAB, NEWLINE, SPACE, DIGIT_ZERO, BACKSLASH, DOUBLE_QUOTE, TILDE = map(ord, '\t\n 0\\"~')
LETTER_X, LETTER_N, LETTER_T, LEFT_BRACKET, RIGHT_BRACKET = map(ord, "xnt[]")
MAX_LINE_OVERHEAD = 96  # the maximum size of a line, including the label and excluding the name
MAX_ESCAPE_SIZE = 4  # a backslash and three octal digits
MIN_HEX_DIGITS = 8
MAX_HEX_DIGITS = 16


@cython.final
@cython.cclass
class MapLookupTables:
    """The read-only columns that a `MapFormatter` needs in addition to the link's tables."""

    object_file_number: I32s  # indexed by object
    dylib_file_number: I32s  # indexed like `LinkContext.dylibs`
    naming_mode: U8s  # indexed by section kind
    labels: Bytes  # the concatenated labels of all section kinds
    label_offset: I32s  # the offset in `labels` of each section kind's label, which ends at the next offset
    next_folded_atom: AtomIds  # indexed by atom: the result of `chain_folded_atoms`


def chain_folded_atoms(tables: Tables) -> AtomIds:
    """Return a column that links each live atom to the atoms that are folded into it, as a list that ends in 0.

    Merged literals are omitted, because the duplicates have no useful names.
    """
    next_folded_atom: AtomIds = allocate_i32s(tables.atoms.count)
    with cython.nogil:
        for atom in range(tables.atoms.count - 1, 0, -1):
            if (
                tables.atoms.state[atom] == FOLDED
                and not tables.section_kinds.is_literal[tables.sections.kind[tables.atoms.section[atom]]]
            ):
                replacement: AtomId = resolve_replacement(tables, atom)
                next_folded_atom[atom] = next_folded_atom[replacement]
                next_folded_atom[replacement] = atom
    return next_folded_atom


def list_dead_atoms(tables: Tables) -> AtomIds:
    """Return the dead-stripped atoms, except for empty atoms, CIEs and FDEs."""
    dead_atoms: AtomIds = allocate_i32s(tables.atoms.count)
    dead_count: i64 = 0
    with cython.nogil:
        for atom in range(1, tables.atoms.count):
            split_mode: i64 = tables.section_kinds.split_mode[tables.sections.kind[tables.atoms.section[atom]]]
            if tables.atoms.state[atom] == DEAD and tables.atoms.size[atom] and split_mode != SPLIT_EH_FRAME:
                dead_atoms[dead_count] = atom
                dead_count += 1
    return memoryview(dead_atoms)[:dead_count]


@cython.final
@cython.cclass
class MapFormatter(Tables):
    """Formats one batch of atoms into a buffer."""

    lookup: MapLookupTables
    hex_digits: Bytes
    dead_marker: Bytes  # replaces the address of a dead atom
    buffer: U8s
    write_offset: i64

    def __init__(self, tables: Tables, lookup_tables: MapLookupTables) -> None:
        self.share_tables(tables)
        self.lookup = lookup_tables
        self.hex_digits, self.dead_marker = memoryview(b"0123456789ABCDEF"), memoryview(b"<<dead>>")

    def format_atoms(self, atoms: AtomIds) -> memoryview:
        """Return the lines for `atoms`, each followed by the atoms that are folded into it."""
        capacity: i64 = 0
        with cython.nogil:
            for index in range(len(atoms)):
                atom: AtomId = atoms[index]
                while atom:
                    capacity += self.compute_max_text_size(atom)
                    atom = self.lookup.next_folded_atom[atom]
        self.buffer, self.write_offset = allocate_u8s(capacity), 0
        with cython.nogil:
            for index in range(len(atoms)):
                atom = atoms[index]
                while atom:
                    self.write_atom(atom)
                    atom = self.lookup.next_folded_atom[atom]
        return memoryview(self.buffer)[: self.write_offset]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_section_kind(self, atom: AtomId) -> SectionKindId:
        return self.sections.kind[self.atoms.section[atom]]

    @cython.cfunc
    @cython.nogil
    def find_pointee(self, atom: AtomId) -> SymbolId:
        """Return the symbol that `atom` refers to if it is a symbol pointer or a stub. Otherwise return 0."""
        naming_mode: i64 = self.lookup.naming_mode[self.get_section_kind(atom)]
        if naming_mode < NAME_BY_POINTEE or self.atoms.first_reloc[atom] == self.atoms.reloc_end[atom]:
            return 0
        referent: Referent = self.relocs.referent[self.atoms.first_reloc[atom]]
        if (
            naming_mode == NAME_BY_STUB_TARGET
            and referent < 0
            and self.lookup.naming_mode[self.get_section_kind(-referent)] == NAME_BY_POINTEE
        ):
            return self.find_pointee(-referent)
        return max(referent, 0)

    @cython.cfunc
    @cython.nogil
    def compute_max_text_size(self, atom: AtomId) -> i64:
        """Return an upper bound on the number of bytes that `write_atom` writes for `atom`."""
        size: i64 = MAX_LINE_OVERHEAD + self.input_symbols.length[self.symbols.input_symbol[self.find_pointee(atom)]]
        if self.lookup.naming_mode[self.get_section_kind(atom)] == NAME_BY_STRING:
            return size + MAX_ESCAPE_SIZE * self.atoms.size[atom]
        symbol: SymbolId = self.atoms.first_symbol[atom]
        while symbol:
            size += MAX_LINE_OVERHEAD + self.input_symbols.length[self.symbols.input_symbol[symbol]]
            symbol = self.symbols.next_in_atom[symbol]
        return size

    @cython.cfunc
    @cython.nogil
    def write_atom(self, atom: AtomId) -> None:
        """Write the lines for `atom`. Each of its bytes counts toward one line, so that the sizes can be summed."""
        section_kind: SectionKindId = self.get_section_kind(atom)
        file_number: i64 = self.lookup.object_file_number[self.sections.object[self.atoms.section[atom]]]
        symbol: SymbolId = (
            self.atoms.first_symbol[atom] if self.lookup.naming_mode[section_kind] == NAME_BY_SYMBOL else 0
        )
        input_symbol: InputSymbolId = self.symbols.input_symbol[symbol]
        if self.input_symbols.kind[input_symbol] == COMMON:  # the linker creates the atom, but an object declares it
            file_number = self.lookup.object_file_number[self.input_symbols.object[input_symbol]]
        anonymous_size: i64 = self.symbols.offset[symbol] if symbol else self.atoms.size[atom]
        if anonymous_size and self.atoms.state[atom] != FOLDED:
            pointee: SymbolId = self.find_pointee(atom)
            if self.symbols.kind[pointee] == IMPORTED and not file_number:
                dylib_index: i64 = self.input_symbols.dylib_index[self.symbols.input_symbol[pointee]]
                file_number = self.lookup.dylib_file_number[dylib_index]
            self.begin_line(atom, 0, anonymous_size, file_number)
            label_start: i64 = self.lookup.label_offset[section_kind]
            self.write_bytes(self.lookup.labels, label_start, self.lookup.label_offset[section_kind + 1] - label_start)
            if self.lookup.naming_mode[section_kind] == NAME_BY_STRING:
                self.write_escaped_string(self.atoms.data_offset[atom], anonymous_size - 1)
            self.end_line(pointee)
        while symbol:
            symbol = self.write_symbols_at_offset(atom, symbol, file_number)

    @cython.cfunc
    @cython.nogil
    def write_symbols_at_offset(self, atom: AtomId, first_symbol: SymbolId, file_number: i64) -> SymbolId:
        """Write the symbols of `atom` that have the offset of `first_symbol`. Return the next symbol in `atom`, or 0.

        The size is attributed to the last of them that is in the symbol table, or else to `first_symbol`.
        """
        offset: i64 = self.symbols.offset[first_symbol]
        sized_symbol: SymbolId = first_symbol
        next_symbol: SymbolId = first_symbol
        while next_symbol and self.symbols.offset[next_symbol] == offset:
            if not self.symbols.flags[next_symbol] & NOT_IN_SYMTAB:
                sized_symbol = next_symbol
            next_symbol = self.symbols.next_in_atom[next_symbol]
        end_offset: i64 = self.symbols.offset[next_symbol] if next_symbol else self.atoms.size[atom]
        size: i64 = 0 if self.atoms.state[atom] == FOLDED else max(0, end_offset - offset)
        symbol: SymbolId = first_symbol
        while symbol != next_symbol:
            if (symbol == sized_symbol and size) or not self.symbols.flags[symbol] & NOT_IN_SYMTAB:
                self.begin_line(atom, offset, size if symbol == sized_symbol else 0, file_number)
                self.end_line(symbol)
            symbol = self.symbols.next_in_atom[symbol]
        return next_symbol

    @cython.cfunc
    @cython.nogil
    def begin_line(self, atom: AtomId, offset: i64, size: i64, file_number: i64) -> None:
        """Write the address of `offset` in `atom`, then `size` and `file_number`."""
        if self.atoms.state[atom] == DEAD:
            self.write_bytes(self.dead_marker, 0, len(self.dead_marker))
            self.write_byte(TAB)
        else:
            self.write_hex_field(self.atoms.address[atom] + offset)
        self.write_hex_field(size)
        self.write_byte(LEFT_BRACKET)
        self.write_file_number(file_number)
        self.write_byte(RIGHT_BRACKET)
        self.write_byte(SPACE)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def end_line(self, symbol: SymbolId) -> None:
        """Write the name of `symbol`, which is empty for the null symbol, and a newline."""
        input_symbol: InputSymbolId = self.symbols.input_symbol[symbol]
        self.write_bytes(self.data, self.input_symbols.start[input_symbol], self.input_symbols.length[input_symbol])
        self.write_byte(NEWLINE)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_byte(self, byte: i64) -> None:
        self.buffer[self.write_offset] = byte
        self.write_offset += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_bytes(self, source: Bytes, start: i64, length: i64) -> None:
        copy_bytes(self.buffer, self.write_offset, source, start, length)
        self.write_offset += length

    @cython.cfunc
    @cython.nogil
    def write_hex_field(self, value: i64) -> None:
        """Write `value` in the format 0x%08X, followed by a tab."""
        digit_count: i64 = MIN_HEX_DIGITS
        while digit_count < MAX_HEX_DIGITS and value >> 4 * digit_count:
            digit_count += 1
        self.write_byte(DIGIT_ZERO)
        self.write_byte(LETTER_X)
        for digit_index in range(digit_count - 1, -1, -1):
            self.write_byte(self.hex_digits[value >> 4 * digit_index & 0xF])
        self.write_byte(TAB)

    @cython.cfunc
    @cython.nogil
    def write_file_number(self, file_number: i64) -> None:
        """Write `file_number` in the format %3d."""
        divisor: i64 = 100
        while divisor * 10 <= file_number:
            divisor *= 10
        while divisor:
            is_padding: bool = file_number < divisor and divisor > 1
            self.write_byte(SPACE if is_padding else DIGIT_ZERO + file_number // divisor % 10)
            divisor //= 10

    @cython.cfunc
    @cython.nogil
    def write_escaped_string(self, start: i64, length: i64) -> None:
        """Write the `length` input bytes at `start` with C escapes, which are octal for unprintable bytes."""
        for offset in range(start, start + length):
            byte: i64 = self.data[offset]
            if byte in (BACKSLASH, DOUBLE_QUOTE, NEWLINE, TAB):
                self.write_byte(BACKSLASH)
                self.write_byte(LETTER_N if byte == NEWLINE else LETTER_T if byte == TAB else byte)
            elif SPACE <= byte <= TILDE:
                self.write_byte(byte)
            else:
                self.write_byte(BACKSLASH)
                for shift in range(6, -1, -3):
                    self.write_byte(DIGIT_ZERO + (byte >> shift & 7))
