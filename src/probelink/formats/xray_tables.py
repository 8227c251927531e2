"""Decodes the entries of `xray_instr_map`, and assigns their function ids from `xray_fn_idx`."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s, allocate_u64s
from probelink.columns.pair_table import NOT_FOUND, PairTable, find_pair, intern_pair
from probelink.columns.types import MASK32, MASK64, Bytes, I32s, U8s, U64s, i64, u64
from probelink.columns.unaligned import load_word, to_signed64
from probelink.errors import FormatError

MAP_SECTION = "xray_instr_map"
INDEX_SECTION = "xray_fn_idx"
# A map entry is a sled address, a function address, three bytes and padding. An index entry is two words.
WORDS_PER_MAP_ENTRY = 4
WORDS_PER_INDEX_ENTRY = 2
KIND_BYTE = 0
ALWAYS_INSTRUMENT_BYTE = 1
VERSION_BYTE = 2
SLED_KIND_COUNT = 6
FIRST_PC_RELATIVE_VERSION = 2
NO_FUNCTION_ID = 0

type SledFields = tuple[int, int, int, int, bool, int]  # the fields of `xray_map.Sled`


@cython.final
@cython.cclass
class SledTable:
    """The entries of `xray_instr_map`, of which there are at most `capacity`."""

    word_size: i64
    address_mask: u64
    entries: PairTable  # each key is (0, the address of the entry), and its index is the sled's row
    address: U64s
    function: U64s
    kind: U8s
    always_instrument: U8s
    version: U8s
    function_id: I32s
    function_count: i64
    ordered_rows: I32s  # the rows that have a function id, in order of that id
    ordered_count: i64

    def __init__(self, word_size: int, capacity: int) -> None:
        self.word_size, self.address_mask = word_size, MASK32 if word_size == 4 else MASK64
        self.entries = PairTable()
        self.entries.reserve(capacity)
        self.address, self.function = allocate_u64s(capacity), allocate_u64s(capacity)
        self.kind, self.version = allocate_u8s(capacity), allocate_u8s(capacity)
        self.always_instrument = allocate_u8s(capacity)
        self.function_id, self.ordered_rows = allocate_i32s(capacity), allocate_i32s(capacity)
        self.function_count = self.ordered_count = 0

    @cython.cfunc
    def load_address(self, contents: Bytes, offset: i64) -> u64:
        return load_word(contents, offset, self.word_size) & self.address_mask

    def add_entries(self, contents: Bytes, section_address: u64, is_object: bool) -> None:
        """Add the entries in `contents`, which is a relocated map section at `section_address`."""
        for index in range(len(contents) // (WORDS_PER_MAP_ENTRY * self.word_size)):
            offset: i64 = index * WORDS_PER_MAP_ENTRY * self.word_size
            bytes_offset: i64 = offset + 2 * self.word_size
            entry_address: u64 = (section_address + offset) & MASK64
            address: u64 = self.load_address(contents, offset)
            function: u64 = self.load_address(contents, offset + self.word_size)
            kind: i64 = contents[bytes_offset + KIND_BYTE]
            if kind >= SLED_KIND_COUNT:
                raise FormatError(f"{MAP_SECTION}: the entry at {entry_address:#x} has the unknown sled kind {kind}")
            if contents[bytes_offset + VERSION_BYTE] >= FIRST_PC_RELATIVE_VERSION:
                address = (entry_address + address) & self.address_mask
                function = (entry_address + self.word_size + function) & self.address_mask
            elif not address and not function and not is_object:  # padding
                continue
            row: i64 = intern_pair(self.entries, 0, to_signed64(entry_address))
            self.address[row], self.function[row], self.kind[row] = address, function, kind
            self.always_instrument[row] = contents[bytes_offset + ALWAYS_INSTRUMENT_BYTE]
            self.version[row] = contents[bytes_offset + VERSION_BYTE]

    @cython.cfunc
    def find_row(self, entry_address: u64) -> i64:
        return find_pair(self.entries, 0, to_signed64(entry_address))

    @cython.cfunc
    def assign_function_id(self, row: i64) -> None:
        self.function_id[row] = self.function_count
        self.ordered_rows[self.ordered_count] = row
        self.ordered_count += 1

    def group_by_index(self, contents: Bytes, section_address: u64) -> bool:
        """Assign a function id to the sleds of each entry in `contents`, which is a relocated index section.

        Return False if an entry refers to a sled that is missing or that already has an id.
        """
        entry_size: u64 = WORDS_PER_MAP_ENTRY * self.word_size
        for index in range(len(contents) // (WORDS_PER_INDEX_ENTRY * self.word_size)):
            offset: i64 = index * WORDS_PER_INDEX_ENTRY * self.word_size
            # The fields are a PC-relative address and a sled count. Older compilers emit start and end addresses.
            first_field: u64 = self.load_address(contents, offset)
            second_field: u64 = self.load_address(contents, offset + self.word_size)
            entry_address: u64 = (section_address + offset + first_field) & self.address_mask
            sled_count: u64 = second_field
            if self.find_row(entry_address) == NOT_FOUND or sled_count > self.entries.count:
                entry_address = first_field
                sled_count = (second_field - first_field - 1) // entry_size + 1 if second_field > first_field else 0
            self.function_count += 1
            for _ in range(sled_count):
                row: i64 = self.find_row(entry_address)
                if row == NOT_FOUND or self.function_id[row] != NO_FUNCTION_ID:
                    return False
                self.assign_function_id(row)
                entry_address = (entry_address + entry_size) & MASK64
        return True

    def is_grouped(self) -> bool:
        """Return whether every sled has a function id."""
        return self.ordered_count == self.entries.count

    def group_by_function(self) -> None:
        """Assign a function id to each run of sleds with the same function address, replacing any earlier ids."""
        self.function_count = self.ordered_count = 0
        for row in range(self.entries.count):
            self.function_count += row == 0 or self.function[row] != self.function[row - 1]
            self.assign_function_id(row)

    def list_sleds(self) -> list[SledFields]:
        sleds = []
        for index in range(self.ordered_count):
            row: i64 = self.ordered_rows[index]
            kind, always_instrument, version = self.kind[row], self.always_instrument[row] != 0, self.version[row]
            sleds.append(
                (self.function_id[row], self.address[row], self.function[row], kind, always_instrument, version)
            )
        return sleds
