"""Encodes the tables that describe code to debuggers and disassemblers: function starts and data in code."""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u8s
from probelink.columns.leb128 import write_uleb
from probelink.columns.sorting import SortBuffer, sort_rows
from probelink.columns.types import I64s, U8s, i64
from probelink.columns.unaligned import load32, store32
from probelink.formats.macho.records import DATA_IN_CODE_LENGTH, DATA_IN_CODE_SIZE
from probelink.linker.layout.limits import check_field_width
from probelink.linker.model.accessors import is_code
from probelink.linker.model.ids import AtomId, AtomIds, ObjectId, SymbolId
from probelink.linker.model.input_addresses import find_atom_at_input_address
from probelink.linker.model.tables import ALT_ENTRY, LIVE, NOT_IN_SYMTAB, THUMB, Tables
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

OFFSET_BITS = 32  # the width of the offset in a data-in-code entry
MAX_DELTA_SIZE = 5  # the maximum size of a 32-bit value in ULEB128
BUFFER_PADDING = 2048  # the extra bytes for the terminator, and for a 64-bit delta before each of 255 sections


def encode_function_starts(ctx: LinkContext, layout: Layout) -> memoryview:
    """Return the ULEB128 deltas between function addresses, from the image base. Warn about a misaligned function."""
    encoder = FunctionStartsEncoder(ctx.tables, layout.image_base, ctx.target.instruction_p2align)
    for section in layout.sections:
        if section.is_code:
            encoder.add_atoms(section.atoms)
    if symbol := encoder.first_misaligned_symbol:
        location = ctx.format_location(ctx.tables.symbols.atom[symbol], ctx.tables.symbols.offset[symbol])
        ctx.warn(
            f"{location}: this {ctx.target.name} function is not aligned to {encoder.alignment} bytes, "
            "so it cannot be executed"
        )
    return memoryview(encoder.buffer)[: encoder.write_offset + 1]  # includes the zero terminator


@cython.final
@cython.cclass
class FunctionStartsEncoder(Tables):
    buffer: U8s
    write_offset: i64
    previous_address: i64
    alignment: i64
    first_misaligned_symbol: SymbolId

    def __init__(self, tables: Tables, image_base: i64, instruction_p2align: i64) -> None:
        self.share_tables(tables)
        self.buffer = allocate_u8s(MAX_DELTA_SIZE * self.symbols.count + BUFFER_PADDING)
        self.write_offset, self.previous_address = 0, image_base
        self.alignment, self.first_misaligned_symbol = 1 << instruction_p2align, 0

    def add_atoms(self, atoms: AtomIds) -> None:
        with cython.nogil:
            for index in range(len(atoms)):
                symbol: SymbolId = self.atoms.first_symbol[atoms[index]]
                while symbol and self.symbols.offset[symbol] < self.atoms.size[atoms[index]]:
                    self.add_symbol(symbol, self.symbols.flags[symbol], self.symbols.address[symbol])
                    symbol = self.symbols.next_in_atom[symbol]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_symbol(self, symbol: SymbolId, flags: i64, address: i64) -> None:
        if not flags & NOT_IN_SYMTAB and address > self.previous_address:
            self.write_offset = write_uleb(self.buffer, self.write_offset, address - self.previous_address)
            self.previous_address = address
            if address & (self.alignment - 1) and not flags & (THUMB | ALT_ENTRY) and not self.first_misaligned_symbol:
                self.first_misaligned_symbol = symbol


def encode_data_in_code(ctx: LinkContext, layout: Layout) -> bytes:
    """Return the data-in-code entries of the live code atoms, relocated and sorted by address."""
    tables: Tables = ctx.tables
    image_base: i64 = layout.image_base
    objects = [
        obj
        for obj in ctx.loaded_objects
        if tables.objects.data_in_code_end[obj] > tables.objects.data_in_code_start[obj]
    ]
    table_sizes = [tables.objects.data_in_code_end[obj] - tables.objects.data_in_code_start[obj] for obj in objects]
    entries: SortBuffer = SortBuffer(sum(table_sizes) // DATA_IN_CODE_SIZE)
    input_offsets: I64s = allocate_i64s(len(entries.keys))
    entry_count: i64 = 0
    for obj in objects:
        entry_count = collect_live_entries(tables, obj, entries, input_offsets, entry_count)
    sort_rows(entries, 0, entry_count)
    if entry_count:
        for key in (entries.keys[0], entries.keys[entry_count - 1]):
            check_field_width("data-in-code offset", key - image_base, OFFSET_BITS, "link with -no_data_in_code_info")
    buffer: U8s = allocate_u8s(entry_count * DATA_IN_CODE_SIZE)
    for index in range(entry_count):
        length_and_kind: i64 = load32(tables.data, input_offsets[entries.items[index]] + DATA_IN_CODE_LENGTH)
        store32(buffer, index * DATA_IN_CODE_SIZE, entries.keys[index] - image_base)
        store32(buffer, index * DATA_IN_CODE_SIZE + DATA_IN_CODE_LENGTH, length_and_kind)
    return bytes(buffer)


@cython.cfunc
@cython.nogil
def collect_live_entries(
    tables: Tables, obj: ObjectId, entries: SortBuffer, input_offsets: I64s, entry_count: i64
) -> i64:
    """Append the data-in-code entries in the live code of `obj` to `entries`, and return the new `entry_count`.

    Each key is an output address. Each item is an index into `input_offsets`, which locates the entry in the input.
    """
    offset_limit: i64 = tables.objects.data_in_code_end[obj] - DATA_IN_CODE_SIZE + 1
    for entry_offset in range(tables.objects.data_in_code_start[obj], offset_limit, DATA_IN_CODE_SIZE):
        input_address: i64 = load32(tables.data, entry_offset)
        atom: AtomId = find_atom_at_input_address(tables, obj, input_address)
        if tables.atoms.state[atom] == LIVE and is_code(tables, atom):
            entries.keys[entry_count] = tables.atoms.address[atom] + input_address - tables.atoms.input_address[atom]
            entries.items[entry_count], input_offsets[entry_count] = entry_count, entry_offset
            entry_count += 1
    return entry_count
