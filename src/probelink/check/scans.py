"""Searches columns for the first row that violates a rule. Each search returns NOT_FOUND if there is none."""

import cython

from probelink.columns.sorting import SortBuffer, find_floor_index, sort_rows
from probelink.columns.types import Bytes, I64s, i64
from probelink.columns.unaligned import load16, load32, sign_extend
from probelink.formats.macho.constants import (
    DYNAMIC_LOOKUP_ORDINAL,
    N_SECT,
    N_STAB,
    N_TYPE,
    N_UNDF,
    UNWIND_DWARF_SECTION_OFFSET,
    UNWIND_MODE_MASK,
)
from probelink.formats.macho.fixup_decoder import REBASE
from probelink.formats.macho.records import NLIST_DESC, NLIST_SECT, NLIST_TYPE, NLIST_VALUE

NOT_FOUND = -1
# An authenticating stub is `adrp x17`, `add x17, x17`, `ldr x16, [x17]` and `braa x16, x17`.
ADRP_X17, ADD_X17, LDR_X16_X17, BRAA_X16_X17 = 0x90000011, 0x91000231, 0xF9400230, 0xD71F0A11
ADRP_OPCODE_MASK, ADD_OPCODE_MASK, AUTH_STUB_SIZE = 0x9F00001F, 0xFFC003FF, 16
FDE_CIE_POINTER, FDE_PC_BEGIN, MIN_FDE_SIZE = 4, 8, 16


@cython.ccall
def find_outside(values: I64s, bounds: I64s, flags: I64s, mask: i64, is_set: bool) -> i64:
    """Find a value outside the ranges whose sorted starts and ends alternate in `bounds`.

    Only the rows are searched whose `flags` have a bit of `mask` if `is_set`, or have none of its bits otherwise.
    """
    for row in range(len(values)):
        if (flags[row] & mask != 0) == is_set and find_floor_index(bounds, 0, len(bounds), values[row]) & 1:
            return row
    return NOT_FOUND


@cython.ccall
def find_descent(values: I64s) -> i64:
    """Find a value that is below its predecessor."""
    for row in range(1, len(values)):
        if values[row] < values[row - 1]:
            return row
    return NOT_FOUND


@cython.ccall
def find_absent(values: I64s, sorted_keys: I64s) -> i64:
    """Find a value that is not among `sorted_keys`."""
    for row in range(len(values)):
        index: i64 = find_floor_index(sorted_keys, 0, len(sorted_keys), values[row])
        if index < 0 or sorted_keys[index] != values[row]:
            return row
    return NOT_FOUND


@cython.ccall
def sort_values(values: I64s) -> SortBuffer:
    """Return `values` as the keys of a stable sort, whose items are their rows."""
    buffer: SortBuffer = SortBuffer(len(values))
    for row in range(len(values)):
        buffer.keys[row], buffer.items[row] = values[row], row
    sort_rows(buffer, 0, len(values))
    return buffer


@cython.ccall
def find_overlapping_fixup(order: SortBuffer, kinds: I64s, word_size: i64) -> i64:
    """Find a fixup that partly overlaps another, or rebases a pointer again. `order` has the sorted offsets."""
    for index in range(1, len(kinds)):
        distance: i64 = order.keys[index] - order.keys[index - 1]
        row: i64 = order.items[index]
        # Rebases precede binds in the table, and the sort is stable.
        if 0 < distance < word_size or (distance == 0 and kinds[row] == REBASE):
            return row
    return NOT_FOUND


@cython.ccall
def find_invalid_symbol(table: Bytes, word_size: i64, strings_size: i64, section_count: i64, dylib_count: i64) -> i64:
    """Find an nlist whose name, section or library ordinal does not exist."""
    entry_size: i64 = NLIST_VALUE + word_size
    for row in range(len(table) // entry_size):
        entry: i64 = row * entry_size
        symbol_type: i64 = table[entry + NLIST_TYPE] & (N_STAB | N_TYPE)
        if (
            load32(table, entry) >= strings_size
            or (symbol_type == N_SECT and table[entry + NLIST_SECT] > section_count)
            or (symbol_type == N_UNDF and dylib_count < load16(table, entry + NLIST_DESC) >> 8 < DYNAMIC_LOOKUP_ORDINAL)
        ):
            return row
    return NOT_FOUND


@cython.ccall
def find_missing_fde(function_offsets: I64s, encodings: I64s, dwarf_mode: i64, eh_frame: Bytes, start: i64) -> i64:
    """Find an unwind entry in `dwarf_mode` whose offset into `eh_frame` is not that of its function's FDE.

    `start` is the image offset of `eh_frame`. An offset of 0 makes the unwinder search the whole section.
    """
    for row in range(len(encodings)):
        fde: i64 = encodings[row] & UNWIND_DWARF_SECTION_OFFSET
        if encodings[row] & UNWIND_MODE_MASK != dwarf_mode or (fde == 0 and len(eh_frame) > 0):
            continue
        if fde + MIN_FDE_SIZE > len(eh_frame) or load32(eh_frame, fde + FDE_CIE_POINTER) == 0:
            return row
        # The function's address is relative to its field, whose low 32 bits suffice. Bit 0 marks Thumb code.
        function_offset: i64 = start + fde + FDE_PC_BEGIN + sign_extend(load32(eh_frame, fde + FDE_PC_BEGIN), 32)
        if function_offset | 1 != function_offsets[row] | 1:
            return row
    return NOT_FOUND


def list_authenticated_slots(code: Bytes, start: i64) -> list[int]:
    """Return the image offset of the slot of each authenticating stub in `code`, which is at image offset `start`."""
    slots = []
    for index in range((len(code) - AUTH_STUB_SIZE) // 4 + 1):
        adrp: i64 = load32(code, 4 * index)
        add: i64 = load32(code, 4 * index + 4)
        has_address: bool = adrp & ADRP_OPCODE_MASK == ADRP_X17 and add & ADD_OPCODE_MASK == ADD_X17
        if has_address and load32(code, 4 * index + 8) == LDR_X16_X17 and load32(code, 4 * index + 12) == BRAA_X16_X17:
            page_count: i64 = sign_extend(adrp >> 3 & 0x1FFFFC | adrp >> 29 & 3, 21)
            slots.append((start + 4 * index & ~0xFFF) + page_count * 0x1000 + (add >> 10 & 0xFFF))
    return slots
