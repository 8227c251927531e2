"""Decodes rebase opcodes, bind opcodes and fixup chains into columns. `fixups.py` finds these tables in an image.

An image offset is an address minus the address of the Mach-O header.
"""

import cython

from probelink.columns.arrays import allocate_i64s, pack_i64s, resize_column
from probelink.columns.leb128 import Cursor, consume_bytes, read_byte, read_uleb
from probelink.columns.strings import get_string_length
from probelink.columns.types import MASK64, Bytes, I64s, i64, u64
from probelink.columns.unaligned import load_word, to_signed64
from probelink.errors import FormatError
from probelink.formats.macho.constants import BIND_SPECIAL_DYLIB_WEAK_LOOKUP
from probelink.formats.macho.fixup_constants import (
    BIND_OPCODE_ADD_ADDR_ULEB,
    BIND_OPCODE_DO_BIND,
    BIND_OPCODE_DO_BIND_ADD_ADDR_IMM_SCALED,
    BIND_OPCODE_DO_BIND_ADD_ADDR_ULEB,
    BIND_OPCODE_DO_BIND_ULEB_TIMES_SKIPPING_ULEB,
    BIND_OPCODE_SET_ADDEND_SLEB,
    BIND_OPCODE_SET_DYLIB_ORDINAL_IMM,
    BIND_OPCODE_SET_DYLIB_ORDINAL_ULEB,
    BIND_OPCODE_SET_DYLIB_SPECIAL_IMM,
    BIND_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB,
    BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM,
    BIND_OPCODE_SET_TYPE_IMM,
    BIND_OPCODE_THREADED,
    BIND_SUBOPCODE_THREADED_APPLY,
    BIND_SUBOPCODE_THREADED_SET_BIND_ORDINAL_TABLE_SIZE_ULEB,
    BIND_SYMBOL_FLAGS_WEAK_IMPORT,
    DYLD_CHAINED_PTR_32,
    DYLD_CHAINED_PTR_64,
    DYLD_CHAINED_PTR_64_OFFSET,
    DYLD_CHAINED_PTR_ARM64E,
    DYLD_CHAINED_PTR_ARM64E_USERLAND24,
    IMMEDIATE_MASK,
    OPCODE_DONE,
    OPCODE_MASK,
    REBASE_OPCODE_ADD_ADDR_IMM_SCALED,
    REBASE_OPCODE_ADD_ADDR_ULEB,
    REBASE_OPCODE_DO_REBASE_ADD_ADDR_ULEB,
    REBASE_OPCODE_DO_REBASE_IMM_TIMES,
    REBASE_OPCODE_DO_REBASE_ULEB_TIMES,
    REBASE_OPCODE_DO_REBASE_ULEB_TIMES_SKIPPING_ULEB,
    REBASE_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB,
    REBASE_OPCODE_SET_TYPE_IMM,
    TYPE_POINTER,
    TYPE_TEXT_PCREL32,
)

# The kinds of fixups are distinct bits, so that a mask selects several. TEXT is a rebase or a bind in an instruction.
REBASE, BIND, LAZY_BIND, WEAK_BIND, TEXT = 0x1, 0x2, 0x4, 0x8, 0x10

UNSET = -0x1_0000_0000
INITIAL_CAPACITY = 256
MIN_FIXUP_SIZE = 4
MAX_REBASE_PADDING = 15  # the bytes that may follow OPCODE_DONE


@cython.cfunc
@cython.inline
@cython.nogil
def extract_bits(bits: u64, first_bit: i64, bit_count: i64) -> i64:
    mask: u64 = 1
    return bits >> first_bit & (mask << bit_count) - 1


@cython.final
@cython.cclass
class TripleList:
    """A list of rows of three integers, which grows on demand."""

    first: I64s
    second: I64s
    third: I64s
    row_count: i64

    def __init__(self) -> None:
        self.first, self.second = allocate_i64s(INITIAL_CAPACITY), allocate_i64s(INITIAL_CAPACITY)
        self.third = allocate_i64s(INITIAL_CAPACITY)
        self.row_count = 0

    @cython.ccall
    def append_row(self, first: i64, second: i64, third: i64) -> None:
        row: i64 = self.row_count
        if row == len(self.first):
            self.first = resize_column(self.first, 4 * row, row)
            self.second = resize_column(self.second, 4 * row, row)
            self.third = resize_column(self.third, 4 * row, row)
        self.first[row], self.second[row], self.third[row] = first, second, third
        self.row_count += 1

    def get_columns(self) -> list[memoryview]:
        columns = [memoryview(self.first), memoryview(self.second), memoryview(self.third)]
        return [column[: self.row_count] for column in columns]


@cython.final
@cython.cclass
class FixupDecoder:
    cursor: Cursor  # its data is the whole image
    word_size: i64
    base_address: u64
    segment_starts: I64s  # image offsets
    segment_sizes: I64s
    segment_file_offsets: I64s
    segment_file_sizes: I64s
    fixups: TripleList  # image offset; kind; the image offset of a rebase's target, or a bind's row in `imports`
    imports: TripleList  # file offset of the name; library ordinal; whether the import is weak
    signed_pointers: TripleList  # image offset; key; discriminator, with the address diversity in bit 16
    remaining_steps: i64  # a repeat count is not bounded by the size of its opcode, so the file size bounds it
    # The state of the opcode interpreter.
    segment_index: i64
    segment_offset: u64
    fixup_type: i64
    name_offset: i64
    ordinal: i64
    is_weak_import: bool
    is_import_listed: bool
    is_threaded: bool  # BIND_OPCODE_DO_BIND then only adds an import, for the chains of BIND_SUBOPCODE_THREADED_APPLY

    def __init__(self, data: Bytes, word_size: int, base_address: int, segment_columns: list[list[int]]) -> None:
        self.cursor, self.word_size, self.base_address = Cursor(data), word_size, base_address
        self.segment_starts, self.segment_sizes = pack_i64s(segment_columns[0]), pack_i64s(segment_columns[1])
        self.segment_file_offsets = pack_i64s(segment_columns[2])
        self.segment_file_sizes = pack_i64s(segment_columns[3])
        self.fixups, self.imports, self.signed_pointers = TripleList(), TripleList(), TripleList()
        self.remaining_steps = 2 * len(data) // MIN_FIXUP_SIZE  # a pointer may have both a rebase and a bind

    def decode_opcodes(self, file_offset: i64, size: i64, kind: i64) -> None:
        """Decode the opcode table at `file_offset`, whose fixups are of `kind`."""
        self.cursor.offset, self.cursor.end = file_offset, file_offset + size
        self.segment_index, self.segment_offset, self.name_offset, self.is_threaded = UNSET, 0, UNSET, False
        self.fixup_type = TYPE_POINTER if kind == LAZY_BIND else 0
        self.ordinal = BIND_SPECIAL_DYLIB_WEAK_LOOKUP if kind == WEAK_BIND else UNSET
        while self.cursor.offset < self.cursor.end:
            byte: i64 = read_byte(self.cursor)
            if byte & OPCODE_MASK == OPCODE_DONE:
                if kind == REBASE and self.cursor.end - self.cursor.offset > MAX_REBASE_PADDING:
                    raise FormatError(f"{self.cursor.end - self.cursor.offset} bytes follow REBASE_OPCODE_DONE")
                if kind & (BIND | WEAK_BIND):
                    return
            elif kind == REBASE:
                self.run_rebase_opcode(byte & OPCODE_MASK, byte & IMMEDIATE_MASK)
            elif byte & OPCODE_MASK <= BIND_OPCODE_ADD_ADDR_ULEB:
                self.set_bind_state(byte & OPCODE_MASK, byte & IMMEDIATE_MASK)
            else:
                self.run_bind_opcode(byte & OPCODE_MASK, byte & IMMEDIATE_MASK, kind)

    @cython.cfunc
    def run_rebase_opcode(self, opcode: i64, immediate: i64) -> None:
        if opcode == REBASE_OPCODE_SET_TYPE_IMM:
            self.fixup_type = immediate
        elif opcode == REBASE_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB:
            self.segment_index, self.segment_offset = immediate, read_uleb(self.cursor) & MASK64
        elif opcode == REBASE_OPCODE_ADD_ADDR_ULEB:
            self.advance_offset(read_uleb(self.cursor))
        elif opcode == REBASE_OPCODE_ADD_ADDR_IMM_SCALED:
            self.advance_offset(immediate * self.word_size)
        elif opcode == REBASE_OPCODE_DO_REBASE_IMM_TIMES:
            self.append_run(REBASE, immediate, 0)
        elif opcode == REBASE_OPCODE_DO_REBASE_ULEB_TIMES:
            self.append_run(REBASE, read_uleb(self.cursor), 0)
        elif opcode == REBASE_OPCODE_DO_REBASE_ADD_ADDR_ULEB:
            self.append_run(REBASE, 1, read_uleb(self.cursor))
        elif opcode == REBASE_OPCODE_DO_REBASE_ULEB_TIMES_SKIPPING_ULEB:
            repeat_count: i64 = read_uleb(self.cursor)
            self.append_run(REBASE, repeat_count, read_uleb(self.cursor))
        else:
            raise FormatError(f"unknown opcode {opcode:#x}")

    @cython.cfunc
    def set_bind_state(self, opcode: i64, immediate: i64) -> None:
        if opcode == BIND_OPCODE_SET_DYLIB_ORDINAL_IMM:
            self.ordinal, self.is_import_listed = immediate, False
        elif opcode == BIND_OPCODE_SET_DYLIB_ORDINAL_ULEB:
            self.ordinal, self.is_import_listed = read_uleb(self.cursor), False
        elif opcode == BIND_OPCODE_SET_DYLIB_SPECIAL_IMM:
            self.ordinal, self.is_import_listed = immediate - (IMMEDIATE_MASK + 1) if immediate else 0, False
        elif opcode == BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM:
            name_length: i64 = get_string_length(self.cursor.data, self.cursor.offset, self.cursor.end)
            self.name_offset = consume_bytes(self.cursor, name_length)
            self.cursor.offset += 1
            self.is_weak_import, self.is_import_listed = immediate & BIND_SYMBOL_FLAGS_WEAK_IMPORT != 0, False
        elif opcode == BIND_OPCODE_SET_TYPE_IMM:
            self.fixup_type = immediate
        elif opcode == BIND_OPCODE_SET_ADDEND_SLEB:
            read_uleb(self.cursor)
        elif opcode == BIND_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB:
            self.segment_index, self.segment_offset = immediate, read_uleb(self.cursor) & MASK64
        else:
            self.advance_offset(read_uleb(self.cursor))

    @cython.cfunc
    def run_bind_opcode(self, opcode: i64, immediate: i64, kind: i64) -> None:
        if opcode == BIND_OPCODE_DO_BIND and self.is_threaded:
            self.append_import()
        elif opcode == BIND_OPCODE_DO_BIND:
            self.append_run(kind, 1, 0)
        elif opcode == BIND_OPCODE_DO_BIND_ADD_ADDR_ULEB:
            self.append_run(kind, 1, read_uleb(self.cursor))
        elif opcode == BIND_OPCODE_DO_BIND_ADD_ADDR_IMM_SCALED:
            self.append_run(kind, 1, immediate * self.word_size)
        elif opcode == BIND_OPCODE_DO_BIND_ULEB_TIMES_SKIPPING_ULEB:
            repeat_count: i64 = read_uleb(self.cursor)
            self.append_run(kind, repeat_count, read_uleb(self.cursor))
        elif opcode | immediate == BIND_OPCODE_THREADED | BIND_SUBOPCODE_THREADED_SET_BIND_ORDINAL_TABLE_SIZE_ULEB:
            read_uleb(self.cursor)
            self.is_threaded = True
        elif opcode | immediate == BIND_OPCODE_THREADED | BIND_SUBOPCODE_THREADED_APPLY and self.word_size == 8:
            start: i64 = self.check_location()
            end: i64 = self.segment_sizes[self.segment_index]
            self.decode_chain(self.segment_index, start, end, DYLD_CHAINED_PTR_ARM64E, 0)
        else:
            raise FormatError(f"unknown opcode {opcode | immediate:#x}")

    @cython.cfunc
    def advance_offset(self, distance: i64) -> None:
        bits: u64 = distance & MASK64
        self.segment_offset = self.segment_offset + bits & MASK64

    @cython.cfunc
    def append_import(self) -> None:
        if self.name_offset == UNSET or self.ordinal == UNSET:
            raise FormatError("a bind precedes the opcode that sets its symbol name or its library ordinal")
        self.imports.append_row(self.name_offset, self.ordinal, self.is_weak_import)
        self.is_import_listed = True

    @cython.cfunc
    def check_location(self) -> i64:
        """Return the interpreter's offset in its segment, or raise FormatError if no pointer fits there."""
        if self.segment_index == UNSET:
            raise FormatError("a fixup precedes the opcode that sets its segment")
        if self.segment_index >= len(self.segment_sizes):
            raise FormatError(f"segment index {self.segment_index} exceeds the {len(self.segment_sizes)} segments")
        offset: i64 = to_signed64(self.segment_offset)
        if offset < 0 or offset > self.segment_sizes[self.segment_index] - self.word_size:
            raise FormatError(f"offset {self.segment_offset:#x} is outside segment {self.segment_index}")
        return offset

    @cython.cfunc
    def consume_step(self) -> None:
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            raise FormatError(f"there are more fixups than an image of {len(self.cursor.data)} bytes has pointers")

    @cython.cfunc
    def append_run(self, kind: i64, repeat_count: i64, gap: i64) -> None:
        """Append `repeat_count` fixups of `kind`, with `gap` bytes after each pointer."""
        if not TYPE_POINTER <= self.fixup_type <= TYPE_TEXT_PCREL32:
            raise FormatError(f"unknown fixup type {self.fixup_type}")
        if kind != REBASE and (self.name_offset == UNSET or not self.is_import_listed):
            self.append_import()
        while repeat_count:
            self.consume_step()
            offset: i64 = self.check_location()
            value: i64 = self.imports.row_count - 1
            if kind == REBASE:
                value = to_signed64(self.load_pointer(self.segment_index, offset) - self.base_address & MASK64)
            row_kind: i64 = kind if self.fixup_type == TYPE_POINTER else TEXT
            self.fixups.append_row(self.segment_starts[self.segment_index] + offset, row_kind, value)
            self.advance_offset(gap)
            self.advance_offset(self.word_size)
            if repeat_count > 0:  # a negative count is 2**63 or more, and ends in an error
                repeat_count -= 1

    @cython.cfunc
    def load_pointer(self, segment_index: i64, offset: i64) -> u64:
        if offset + self.word_size > self.segment_file_sizes[segment_index]:
            return 0  # zero fill
        return load_word(self.cursor.data, self.segment_file_offsets[segment_index] + offset, self.word_size) & MASK64

    @cython.ccall
    def decode_chain(self, segment_index: i64, offset: i64, end: i64, pointer_format: i64, max_pointer: i64) -> None:
        """Decode the chain that starts at `offset` in a segment. Each of its pointers must start before `end`.

        In DYLD_CHAINED_PTR_32, a target above `max_pointer` is not a pointer, and only links the chain.
        """
        distance: i64 = 1
        while distance:
            self.consume_step()
            if offset >= end or offset + self.word_size > self.segment_file_sizes[segment_index]:
                raise FormatError(f"a chain in segment {segment_index} leaves its page or segment, at {offset:#x}")
            bits: u64 = self.load_pointer(segment_index, offset)
            location: i64 = self.segment_starts[segment_index] + offset
            if pointer_format == DYLD_CHAINED_PTR_32:
                distance = self.decode_32_bit_pointer(location, bits, max_pointer)
            elif pointer_format == DYLD_CHAINED_PTR_64 or pointer_format == DYLD_CHAINED_PTR_64_OFFSET:  # noqa: SIM109
                distance = self.decode_64_bit_pointer(location, bits, pointer_format)
            else:
                distance = self.decode_arm64e_pointer(location, bits, pointer_format)
            offset += distance

    # These methods append the fixup of one pointer, and return the distance in bytes to the next.

    @cython.cfunc
    def decode_32_bit_pointer(self, location: i64, bits: u64, max_pointer: i64) -> i64:
        """The fields from bit 0 are target:26, or ordinal:20 and addend:6; then next:5 and bind:1."""
        if bits >> 31:
            self.append_chained_bind(location, extract_bits(bits, 0, 20))
        elif extract_bits(bits, 0, 26) <= max_pointer:
            self.append_chained_rebase(location, extract_bits(bits, 0, 26), True)
        return 4 * extract_bits(bits, 26, 5)

    @cython.cfunc
    def decode_64_bit_pointer(self, location: i64, bits: u64, pointer_format: i64) -> i64:
        """The fields from bit 0 are target:36 or ordinal:24; and from bit 51, next:12 and bind:1."""
        if bits >> 63:
            self.append_chained_bind(location, extract_bits(bits, 0, 24))
        else:
            self.append_chained_rebase(location, extract_bits(bits, 0, 36), pointer_format == DYLD_CHAINED_PTR_64)
        return 4 * extract_bits(bits, 51, 12)

    @cython.cfunc
    def decode_arm64e_pointer(self, location: i64, bits: u64, pointer_format: i64) -> i64:
        """The fields from bit 0 are target:43, signed target:32 or the ordinal; from 51, next:11, bind:1 and auth:1.

        From bit 32, a signed pointer has discriminator:16, address diversity:1 and key:2.
        """
        if bits >> 63:
            self.signed_pointers.append_row(location, extract_bits(bits, 49, 2), extract_bits(bits, 32, 17))
        if extract_bits(bits, 62, 1):
            ordinal_bits: i64 = 24 if pointer_format == DYLD_CHAINED_PTR_ARM64E_USERLAND24 else 16
            self.append_chained_bind(location, extract_bits(bits, 0, ordinal_bits))
        elif bits >> 63:
            self.append_chained_rebase(location, extract_bits(bits, 0, 32), False)
        else:
            self.append_chained_rebase(location, extract_bits(bits, 0, 43), pointer_format == DYLD_CHAINED_PTR_ARM64E)
        return 8 * extract_bits(bits, 51, 11)

    @cython.cfunc
    def append_chained_rebase(self, location: i64, target: u64, is_address: bool) -> None:
        if is_address:
            target = target - self.base_address & MASK64
        self.fixups.append_row(location, REBASE, to_signed64(target))

    @cython.cfunc
    def append_chained_bind(self, location: i64, import_index: i64) -> None:
        if import_index >= self.imports.row_count:
            raise FormatError(f"a chained bind has import index {import_index}, of {self.imports.row_count} imports")
        self.fixups.append_row(location, BIND, import_index)

    def decode_chained_imports(self, table: Bytes, entry_size: i64, pool_offset: i64, pool_size: i64) -> None:
        """Decode an import table whose names are at file offset `pool_offset`.

        The fields from bit 0 are ordinal:8, weak:1 and name:23, or for 16-byte entries ordinal:16, weak:1, 15 reserved
        bits and name:32. The 15 highest ordinals are negative.
        """
        ordinal_bits: i64 = 16 if entry_size == 16 else 8
        for index in range(len(table) // entry_size):
            bits: u64 = load_word(table, index * entry_size, 8 if entry_size == 16 else 4) & MASK64
            name_offset: i64 = bits >> (32 if entry_size == 16 else 9)
            if name_offset >= pool_size:
                raise FormatError(f"import {index} has name_offset {name_offset}, in a pool of {pool_size} bytes")
            ordinal: i64 = extract_bits(bits, 0, ordinal_bits)
            if ordinal > (1 << ordinal_bits) - 16:
                ordinal -= 1 << ordinal_bits
            self.imports.append_row(pool_offset + name_offset, ordinal, extract_bits(bits, ordinal_bits, 1))
