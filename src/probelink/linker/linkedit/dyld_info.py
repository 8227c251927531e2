"""Encodes the tables of LC_DYLD_INFO_ONLY: the rebase and bind opcodes that <mach-o/loader.h> defines."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.leb128 import write_sleb, write_uleb
from probelink.columns.sorting import SortBuffer, sort_rows
from probelink.columns.types import I32s, I64s, U8s, i64
from probelink.errors import ProbelinkError
from probelink.formats.macho.fixup_constants import (
    BIND_OPCODE_ADD_ADDR_ULEB,
    BIND_OPCODE_DO_BIND,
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
    BIND_SYMBOL_FLAGS_NON_WEAK_DEFINITION,
    BIND_SYMBOL_FLAGS_WEAK_IMPORT,
    IMMEDIATE_MASK,
    OPCODE_DONE,
    REBASE_OPCODE_ADD_ADDR_IMM_SCALED,
    REBASE_OPCODE_ADD_ADDR_ULEB,
    REBASE_OPCODE_DO_REBASE_IMM_TIMES,
    REBASE_OPCODE_DO_REBASE_ULEB_TIMES,
    REBASE_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB,
    REBASE_OPCODE_SET_TYPE_IMM,
    TYPE_POINTER,
)
from probelink.linker.linkedit.fixups import Fixups, get_chain_ordinal, get_library_ordinal
from probelink.linker.linkedit.symbol_table import copy_name
from probelink.linker.model.accessors import is_global, is_in_output, is_weak_import
from probelink.linker.model.ids import AtomId, RelocId, SymbolId, SymbolIds
from probelink.linker.model.name_sort import sort_symbols_by_name
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import DEFINED, IMPORTED, OVERRIDES_WEAK, WEAK_DEFINITION, Tables
lazy from probelink.linker.bind.got_and_stubs import LazyBindings
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

MAX_BYTES_PER_FIXUP = 40  # an upper bound on the opcodes of one fixup, excluding the symbol name
NO_SEGMENT = -1


@cython.cfunc
@cython.nogil
def raise_segment_index_error(segment_index: i64) -> None:
    raise ProbelinkError(
        f"segment index {segment_index} of a fixup exceeds the LC_DYLD_INFO limit of 15; link with -fixup_chains"
    )


@cython.final
@cython.cclass
class DyldInfoEncoder(Tables):
    fixups: Fixups
    is_pie: bool
    buffer: U8s  # reused for each table
    write_offset: i64
    # The state of dyld's interpreter after the opcodes that have been written.
    segment_index: i64
    segment_offset: i64
    addend: i64

    def __init__(self, tables: Tables, fixups: Fixups, is_pie: bool) -> None:
        self.share_tables(tables)
        self.fixups, self.is_pie = fixups, is_pie

    def encode_tables(self, ctx: LinkContext, layout: Layout, lazy_bindings: LazyBindings) -> dict[str, bytes]:
        """Return the opcode tables by name, and store the lazy binding offsets in the stub helper's relocations."""
        has_fixup: U8s = allocate_u8s(self.symbols.count)
        max_table_size: i64 = self.fixups.count * MAX_BYTES_PER_FIXUP
        for fixup in range(1, self.fixups.count):
            has_fixup[self.fixups.symbol[fixup]] = True
        for symbol in range(1, self.symbols.count):
            if has_fixup[symbol] or self.symbols.stub_atom[symbol] or self.is_strong_override(symbol):
                max_table_size += self.input_symbols.length[self.symbols.input_symbol[symbol]] + MAX_BYTES_PER_FIXUP
        self.buffer = allocate_u8s(max_table_size)
        return {
            "rebase": self.encode_rebases(),
            "bind": self.encode_binds(),
            "weak bind": self.encode_weak_binds(has_fixup),
            "lazy bind": self.encode_lazy_binds(ctx, layout, lazy_bindings),
        }

    @cython.cfunc
    @cython.nogil
    def begin_table(self, set_type_opcode: i64) -> None:
        self.write_offset, self.segment_index, self.segment_offset, self.addend = 0, NO_SEGMENT, 0, 0
        self.emit_byte(set_type_opcode | TYPE_POINTER)

    def finish_table(self) -> bytes:
        """Return the terminated table, or an empty one if no opcode followed `begin_table`."""
        return bytes(self.buffer[: self.write_offset]) + bytes([OPCODE_DONE]) if self.write_offset > 1 else b""

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def emit_byte(self, byte: i64) -> None:
        self.buffer[self.write_offset] = byte
        self.write_offset += 1

    @cython.cfunc
    @cython.nogil
    def emit_uleb_opcode(self, opcode: i64, operand: i64) -> None:
        self.emit_byte(opcode)
        self.write_offset = write_uleb(self.buffer, self.write_offset, operand)

    @cython.cfunc
    @cython.nogil
    def emit_address(self, segment_index: i64, offset: i64, set_opcode: i64, add_opcode: i64) -> None:
        """Move the interpreter to `offset` in a segment, with `add_opcode` if possible or else with `set_opcode`."""
        if segment_index > IMMEDIATE_MASK:
            raise_segment_index_error(segment_index)
        if segment_index != self.segment_index or offset < self.segment_offset:
            self.emit_uleb_opcode(set_opcode | segment_index, offset)
        elif offset > self.segment_offset:
            self.emit_uleb_opcode(add_opcode, offset - self.segment_offset)
        self.segment_index, self.segment_offset = segment_index, offset

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def needs_rebase(self, fixup: i64) -> bool:
        """Return whether `fixup` needs a rebase. A pointer to a weak definition in this image is also rebased."""
        symbol: SymbolId = self.fixups.symbol[fixup]
        return self.is_pie and (not symbol or self.is_weak_definition(symbol))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_weak_definition(self, symbol: SymbolId) -> bool:
        """Return whether this image, rather than a dylib, defines `symbol` weakly."""
        return self.symbols.kind[symbol] == DEFINED and self.symbols.flags[symbol] & WEAK_DEFINITION != 0

    def encode_rebases(self) -> bytes:
        run_length: i64 = 0  # the number of consecutive pointers whose opcode is not written yet
        with cython.nogil:
            self.begin_table(REBASE_OPCODE_SET_TYPE_IMM)
            for fixup in range(1, self.fixups.count):
                if self.needs_rebase(fixup):
                    segment_index, offset = self.fixups.segment_index[fixup], self.fixups.offset[fixup]
                    if segment_index != self.segment_index or offset != self.segment_offset:
                        self.emit_rebase_run(run_length)
                        self.emit_rebase_address(segment_index, offset)
                        run_length = 0
                    run_length, self.segment_offset = run_length + 1, offset + self.word_size
            self.emit_rebase_run(run_length)
        return self.finish_table()

    @cython.cfunc
    @cython.nogil
    def emit_rebase_run(self, run_length: i64) -> None:
        if run_length > IMMEDIATE_MASK:
            self.emit_uleb_opcode(REBASE_OPCODE_DO_REBASE_ULEB_TIMES, run_length)
        elif run_length:
            self.emit_byte(REBASE_OPCODE_DO_REBASE_IMM_TIMES | run_length)

    @cython.cfunc
    @cython.nogil
    def emit_rebase_address(self, segment_index: i64, offset: i64) -> None:
        delta: i64 = offset - self.segment_offset
        is_in_range: bool = segment_index == self.segment_index and 0 < delta <= IMMEDIATE_MASK * self.word_size
        if is_in_range and not delta % self.word_size:
            self.emit_byte(REBASE_OPCODE_ADD_ADDR_IMM_SCALED | delta // self.word_size)
        else:
            self.emit_address(
                segment_index, offset, REBASE_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB, REBASE_OPCODE_ADD_ADDR_ULEB
            )

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def emit_bind_address(self, segment_index: i64, offset: i64) -> None:
        self.emit_address(segment_index, offset, BIND_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB, BIND_OPCODE_ADD_ADDR_ULEB)

    @cython.cfunc
    @cython.nogil
    def emit_symbol(self, symbol: SymbolId, flags: i64) -> None:
        self.emit_byte(BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM | flags)
        self.write_offset += copy_name(self.buffer, self.write_offset, self, self.symbols.input_symbol[symbol])
        self.emit_byte(0)

    @cython.cfunc
    @cython.nogil
    def emit_ordinal_and_symbol(self, symbol: SymbolId) -> None:
        ordinal: i64 = get_library_ordinal(self, self.fixups, symbol)
        if self.signs_pointers:
            ordinal = get_chain_ordinal(self, self.fixups, symbol)
        if ordinal > IMMEDIATE_MASK:
            self.emit_uleb_opcode(BIND_OPCODE_SET_DYLIB_ORDINAL_ULEB, ordinal)
        elif ordinal > 0:
            self.emit_byte(BIND_OPCODE_SET_DYLIB_ORDINAL_IMM | ordinal)
        else:
            self.emit_byte(BIND_OPCODE_SET_DYLIB_SPECIAL_IMM | ordinal & IMMEDIATE_MASK)
        is_weak: bool = self.symbols.kind[symbol] == IMPORTED and is_weak_import(self, symbol)
        self.emit_symbol(symbol, BIND_SYMBOL_FLAGS_WEAK_IMPORT if is_weak else 0)

    @cython.cfunc
    @cython.nogil
    def emit_bind(self, segment_index: i64, offset: i64, addend: i64) -> None:
        self.emit_bind_address(segment_index, offset)
        self.emit_addend_and_bind(addend)
        self.segment_offset += self.word_size

    @cython.cfunc
    @cython.nogil
    def emit_addend_and_bind(self, addend: i64) -> None:
        if addend != self.addend:
            self.emit_byte(BIND_OPCODE_SET_ADDEND_SLEB)
            self.write_offset, self.addend = write_sleb(self.buffer, self.write_offset, addend), addend
        self.emit_byte(BIND_OPCODE_DO_BIND)

    def encode_threaded_binds(self, symbols: SymbolIds, addends: I64s, chain_starts: I32s) -> bytes:
        """Return an arm64e bind table: the imports, which are `symbols` plus `addends`, and the start of each chain."""
        max_table_size: i64 = (1 + len(symbols) + len(chain_starts)) * MAX_BYTES_PER_FIXUP
        for index in range(len(symbols)):
            max_table_size += self.input_symbols.length[self.symbols.input_symbol[symbols[index]]]
        self.buffer = allocate_u8s(max_table_size)
        self.write_offset = self.addend = 0
        self.emit_uleb_opcode(
            BIND_OPCODE_THREADED | BIND_SUBOPCODE_THREADED_SET_BIND_ORDINAL_TABLE_SIZE_ULEB, len(symbols)
        )
        self.emit_byte(BIND_OPCODE_SET_TYPE_IMM | TYPE_POINTER)
        for index in range(len(symbols)):
            self.emit_ordinal_and_symbol(symbols[index])
            self.emit_addend_and_bind(addends[index])
        for index in range(len(chain_starts)):
            fixup: i64 = chain_starts[index]
            self.segment_index = NO_SEGMENT  # the address after a chain is unspecified
            self.emit_bind_address(self.fixups.segment_index[fixup], self.fixups.offset[fixup])
            self.emit_byte(BIND_OPCODE_THREADED | BIND_SUBOPCODE_THREADED_APPLY)
        return self.finish_table()

    def encode_binds(self) -> bytes:
        """Return the bind table, grouped by symbol so that dyld looks up each symbol once."""
        binds: SortBuffer = SortBuffer(self.fixups.count)
        bind_count: i64 = 0
        with cython.nogil:
            for fixup in range(1, self.fixups.count):
                if self.fixups.symbol[fixup] and not self.is_weak_definition(self.fixups.symbol[fixup]):
                    binds.keys[bind_count], binds.items[bind_count] = self.fixups.symbol[fixup], fixup
                    bind_count += 1
            sort_rows(binds, 0, bind_count)
            self.begin_table(BIND_OPCODE_SET_TYPE_IMM)
            for index in range(bind_count):
                if not index or binds.keys[index] != binds.keys[index - 1]:
                    self.emit_ordinal_and_symbol(binds.keys[index])
                fixup = binds.items[index]
                self.emit_bind(self.fixups.segment_index[fixup], self.fixups.offset[fixup], self.fixups.addend[fixup])
        return self.finish_table()

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_strong_override(self, symbol: SymbolId) -> bool:
        """Return whether `symbol` is an exported strong definition that overrides a dylib's weak definition."""
        is_strong: bool = self.symbols.flags[symbol] & (OVERRIDES_WEAK | WEAK_DEFINITION) == OVERRIDES_WEAK
        return is_strong and is_global(self, symbol) and is_in_output(self, symbol)

    def list_weak_bind_symbols(self, has_fixup: U8s) -> SymbolIds:
        """Return the symbols of the weak bind table, sorted by name because dyld merges the tables of all images."""
        is_selected: U8s = allocate_u8s(self.symbols.count)
        for symbol in range(self.symbols.count):
            if (has_fixup[symbol] and self.symbols.flags[symbol] & WEAK_DEFINITION) or self.is_strong_override(symbol):
                is_selected[symbol] = True
        return sort_symbols_by_name(self, find_nonzero_rows(is_selected, len(is_selected)))

    def encode_weak_binds(self, has_fixup: U8s) -> bytes:
        symbols: SymbolIds = self.list_weak_bind_symbols(has_fixup)
        # The fixups of each symbol form a linked list in address order.
        first_fixup: I32s = allocate_i32s(self.symbols.count)
        next_fixup: I32s = allocate_i32s(self.fixups.count)
        for fixup in range(self.fixups.count - 1, 0, -1):
            next_fixup[fixup] = first_fixup[self.fixups.symbol[fixup]]
            first_fixup[self.fixups.symbol[fixup]] = fixup
        with cython.nogil:
            self.begin_table(BIND_OPCODE_SET_TYPE_IMM)
            for index in range(len(symbols)):
                is_strong: bool = self.is_strong_override(symbols[index])
                self.emit_symbol(symbols[index], BIND_SYMBOL_FLAGS_NON_WEAK_DEFINITION if is_strong else 0)
                fixup = 0 if is_strong else first_fixup[symbols[index]]
                while fixup:
                    segment_index, offset = self.fixups.segment_index[fixup], self.fixups.offset[fixup]
                    self.emit_bind(segment_index, offset, self.fixups.addend[fixup])
                    fixup = next_fixup[fixup]
        return self.finish_table()

    def encode_lazy_binds(self, ctx: LinkContext, layout: Layout, lazy_bindings: LazyBindings) -> bytes:
        """Return the lazy bind table. Each entry is self-contained: the stub helper passes its offset to dyld."""
        if not lazy_bindings.pointers:
            return b""
        first_pointer: AtomId = lazy_bindings.pointers.start
        pointer_end: AtomId = lazy_bindings.pointers.stop
        segment_name = ctx.output_sections[self.atoms.output_section[first_pointer]].segment_name
        segment_index: i64 = [segment.name for segment in layout.segments].index(segment_name)
        segment_address: i64 = layout.segments[segment_index].address
        helper_reloc: RelocId = lazy_bindings.offset_relocs.start
        reloc_stride: i64 = lazy_bindings.offset_relocs.step
        self.write_offset = self.addend = 0
        for pointer in range(first_pointer, pointer_end):
            self.relocs.addend[helper_reloc], self.segment_index = self.write_offset, NO_SEGMENT
            offset: i64 = self.atoms.address[pointer] - segment_address
            self.emit_bind_address(segment_index, offset)  # by convention, the address precedes the symbol
            self.emit_ordinal_and_symbol(self.relocs.referent[self.atoms.first_reloc[pointer]])
            self.emit_bind(segment_index, offset, 0)
            self.emit_byte(OPCODE_DONE)
            helper_reloc += reloc_stride
        return bytes(self.buffer[: self.write_offset])
