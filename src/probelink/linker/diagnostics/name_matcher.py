"""Finds the definitions whose names resemble those of some undefined symbols, in one pass and without demangling.

Names are compared by their *identifier*, ignoring case. For a C++ name, that is the last component before any template
arguments, and for any other name it is the name without its leading underscore. Two identifiers are *similar* if
deleting at most one character from each makes them equal, which holds after any single typing error.
"""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u8s
from probelink.columns.pair_table import NOT_FOUND, PairTable, find_pair, intern_pair
from probelink.columns.strings import combine_hash, get_string_length
from probelink.columns.types import I64s, U8s, i64, u64
from probelink.columns.unaligned import load32, load_word
from probelink.formats.macho.constants import LC_SYMTAB, MH_MAGIC, MH_MAGIC_64, N_EXT, N_STAB, N_TYPE, N_UNDF
from probelink.formats.macho.records import (
    COMMAND_CMDSIZE,
    COMMAND_HEADER_SIZE,
    HEADER_BASE_SIZE,
    HEADER_NCMDS,
    NLIST_TYPE,
    NLIST_VALUE,
    SYMTAB_NSYMS,
    SYMTAB_STROFF,
    SYMTAB_STRSIZE,
    SYMTAB_SYMOFF,
)
from probelink.linker.model.ids import InputSymbolId, SymbolId
from probelink.linker.model.tables import EXTERNAL, LAZY, Tables

MAX_IDENTIFIER_LENGTH = 200  # a longer identifier is truncated
MAX_LENGTH_PREFIX = 0x100_0000
OPERATOR_CODE_LENGTH = 2
RUST_HASH_LENGTH = 17  # the last component of a legacy Rust name is `h` and 16 hexadecimal digits
SYMTAB_COMMAND_SIZE = 24
BYTE_VALUE_COUNT = 256
LOWERCASE_BIT = 0x20
WEIGHT_SHIFT = 24  # leaves 40 bits, so that the hash of an identifier cannot overflow
UNDERSCORE, DIGIT_ZERO, DIGIT_NINE = map(ord, "_09")
LETTER_B, LETTER_G, LETTER_K, LETTER_L, LETTER_N, LETTER_O, LETTER_R, LETTER_S, LETTER_T, LETTER_V, LETTER_Z = map(
    ord, "BGKLNORSTVZ"
)
SMALL_H, SMALL_T = map(ord, "ht")

# The second element of each pair in `NameMatcher.hashes`. A positive value is the length of a whole name.
EQUAL_IDENTIFIER, SIMILAR_IDENTIFIER = -1, -2
# The flags in `NameMatcher.edge_flags`.
IS_FIRST_CHARACTER, IS_LAST_CHARACTER = 1, 2
# The external symbols that `search_image` returns.
NO_EXTERNALS, EQUAL_EXTERNALS, SIMILAR_EXTERNALS = range(3)


@cython.final
@cython.cclass
class NameMatcher(Tables):
    """Each result starts with an identifier in lower case and a name. It may include a few names that do not match."""

    hashes: PairTable
    weights: I64s  # the hash of a string is the sum of each character times the weight of its index
    # Indexed by length and character. Most identifiers are rejected by their first and last characters, before hashing.
    edge_flags: U8s
    # The result of `locate_identifier`.
    identifier_start: i64
    identifier_length: i64

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.hashes, self.weights = PairTable(), allocate_i64s(MAX_IDENTIFIER_LENGTH)
        self.edge_flags = allocate_u8s((MAX_IDENTIFIER_LENGTH + 2) * BYTE_VALUE_COUNT)
        weight_bits: u64 = 1
        for index in range(MAX_IDENTIFIER_LENGTH):
            weight_bits = combine_hash(weight_bits, index)
            self.weights[index] = weight_bits >> WEIGHT_SHIFT

    def add_undefined_symbol(self, symbol: SymbolId) -> bytes:
        """Make the searches match the name of `symbol`, and return its identifier."""
        row: InputSymbolId = self.symbols.input_symbol[symbol]
        self.locate_identifier(self.input_symbols.start[row], self.input_symbols.length[row])
        start, length = self.identifier_start, self.identifier_length
        self.hashes.reserve(length + 3)
        for tag in (EQUAL_IDENTIFIER, SIMILAR_IDENTIFIER, self.input_symbols.length[row]):
            intern_pair(self.hashes, self.hash_identifier(length), tag)
        for deleted_index in range(length):
            intern_pair(self.hashes, self.hash_identifier(deleted_index), SIMILAR_IDENTIFIER)
        for similar_length in range(max(length - 1, 1), length + 2 if length else 0):
            self.edge_flags[self.get_edge_index(similar_length, start)] |= IS_FIRST_CHARACTER
            self.edge_flags[self.get_edge_index(similar_length, start + length - 1)] |= IS_LAST_CHARACTER
        return self.copy_bytes(start, length)

    def search_symbols(self) -> list[tuple[bytes, bytes, SymbolId]]:
        """Return the external symbols with similar identifiers that an object, an archive or a dylib defines."""
        matches = []
        for symbol in range(1, self.symbols.count):
            if self.symbols.kind[symbol] >= LAZY and self.symbols.flags[symbol] & EXTERNAL:
                row: InputSymbolId = self.symbols.input_symbol[symbol]
                start: i64 = self.input_symbols.start[row]
                self.locate_identifier(start, self.input_symbols.length[row])
                if self.is_possible_match() and self.is_similar_identifier():
                    name = self.copy_bytes(start, self.input_symbols.length[row])
                    matches.append((self.copy_identifier(), name, symbol))
        return matches

    def search_image(self, start: i64, size: i64, externals: i64) -> list[tuple[bytes, bytes, int, int]]:
        """Return the local definitions with equal identifiers in the Mach-O file at `start`, with n_type and n_value.

        `externals` selects the external ones. The file need not have been validated: if it is malformed, none matches.
        """
        magic: i64 = load32(self.data, start) if size >= HEADER_BASE_SIZE else 0
        word_size: i64 = 8 if magic == MH_MAGIC_64 else 4
        command: i64 = self.find_symtab_command(start, size, word_size) if magic in (MH_MAGIC, MH_MAGIC_64) else 0
        matches: list[tuple[bytes, bytes, int, int]] = []
        if not command:
            return matches
        table_start: i64 = start + load32(self.data, command + SYMTAB_SYMOFF)
        symbol_count: i64 = load32(self.data, command + SYMTAB_NSYMS)
        strings_start: i64 = start + load32(self.data, command + SYMTAB_STROFF)
        strings_end: i64 = strings_start + load32(self.data, command + SYMTAB_STRSIZE)
        if max(table_start + symbol_count * (NLIST_VALUE + word_size), strings_end) > start + size:
            return matches
        for index in range(symbol_count):
            nlist: i64 = table_start + index * (NLIST_VALUE + word_size)
            n_type: i64 = self.data[nlist + NLIST_TYPE]
            if n_type & N_STAB or (n_type & N_EXT and externals == NO_EXTERNALS):
                continue
            n_value: i64 = load_word(self.data, nlist + NLIST_VALUE, word_size)
            name_start: i64 = strings_start + load32(self.data, nlist)
            is_defined: bool = n_type & N_TYPE != N_UNDF or n_value != 0
            if is_defined and self.match_name(name_start, strings_end, externals if n_type & N_EXT else NO_EXTERNALS):
                name = self.copy_bytes(name_start, get_string_length(self.data, name_start, strings_end))
                matches.append((self.copy_identifier(), name, n_type, n_value))
        return matches

    @cython.cfunc
    def find_symtab_command(self, start: i64, size: i64, word_size: i64) -> i64:
        offset: i64 = start + HEADER_BASE_SIZE + word_size
        for _ in range(load32(self.data, start + HEADER_NCMDS)):
            if offset + SYMTAB_COMMAND_SIZE > start + size:
                break
            if load32(self.data, offset) == LC_SYMTAB:
                return offset
            offset += max(load32(self.data, offset + COMMAND_CMDSIZE), COMMAND_HEADER_SIZE)
        return 0

    @cython.cfunc
    def match_name(self, start: i64, limit: i64, externals: i64) -> bool:
        """Return whether the name at `start`, which must have a NUL before `limit`, matches as `externals` requests."""
        self.locate_identifier(start, limit - start)
        if not self.is_possible_match():
            return False
        name_length: i64 = get_string_length(self.data, start, limit)
        if name_length <= 0:
            return False
        if externals == SIMILAR_EXTERNALS:
            return self.is_similar_identifier()
        tag: i64 = name_length if externals == EQUAL_EXTERNALS else EQUAL_IDENTIFIER
        return find_pair(self.hashes, self.hash_identifier(self.identifier_length), tag) != NOT_FOUND

    @cython.cfunc
    def copy_bytes(self, start: i64, length: i64) -> bytes:
        return bytes(self.data[start : start + length])

    @cython.cfunc
    def copy_identifier(self) -> bytes:
        return self.copy_bytes(self.identifier_start, self.identifier_length).lower()

    # Identifiers.

    @cython.cfunc
    @cython.inline
    def locate_identifier(self, start: i64, max_length: i64) -> None:
        """Locate the identifier of the name at `start`, which ends at a NUL or after `max_length` bytes."""
        end: i64 = start + max_length
        if max_length > 0 and self.data[start] == UNDERSCORE:
            start += 1
        if start + 4 <= end and self.data[start] == UNDERSCORE and self.data[start + 1] == LETTER_Z:
            self.locate_mangled_identifier(start + 2, end)
            return
        end = min(end, start + MAX_IDENTIFIER_LENGTH)
        length: i64 = get_string_length(self.data, start, end)
        self.identifier_start, self.identifier_length = start, length if length >= 0 else max(end - start, 0)

    @cython.cfunc
    def locate_mangled_identifier(self, offset: i64, end: i64) -> None:
        """Locate the identifier in the Itanium <encoding> at `offset`. That of a global operator is its code."""
        self.identifier_start, self.identifier_length = offset, OPERATOR_CODE_LENGTH
        if self.data[offset] in (LETTER_T, LETTER_G):  # a special name, such as that of a vtable
            offset += 2
        is_nested: bool = offset < end and self.data[offset] == LETTER_N
        offset += is_nested
        is_abi_tag: bool = False
        while offset + 1 < end:
            character: i64 = self.data[offset]
            if DIGIT_ZERO <= character <= DIGIT_NINE:
                offset = self.read_source_name(offset, end, is_abi_tag)
                if not is_nested:  # the parameter types follow
                    break
            elif character == LETTER_S and self.data[offset + 1] == SMALL_T:  # std::
                offset += 2
            elif character in (LETTER_L, LETTER_B, LETTER_K, LETTER_V, LETTER_R, LETTER_O):  # linkage and qualifiers
                offset += 1
            else:
                break
            is_abi_tag = character == LETTER_B

    @cython.cfunc
    @cython.inline
    def read_source_name(self, offset: i64, end: i64, is_abi_tag: bool) -> i64:
        """Make the <source-name> at `offset` the identifier, unless it is a tag or a hash, and return its end."""
        length: i64 = 0
        while offset < end and DIGIT_ZERO <= self.data[offset] <= DIGIT_NINE and length < MAX_LENGTH_PREFIX:
            length = 10 * length + self.data[offset] - DIGIT_ZERO
            offset += 1
        is_component: bool = length > 0 and offset + length <= end and not is_abi_tag
        if is_component and not (length == RUST_HASH_LENGTH and self.data[offset] == SMALL_H):
            self.identifier_start, self.identifier_length = offset, min(length, MAX_IDENTIFIER_LENGTH)
        return offset + length

    @cython.cfunc
    @cython.inline
    def get_edge_index(self, length: i64, character_offset: i64) -> i64:
        return length * BYTE_VALUE_COUNT + (self.data[character_offset] | LOWERCASE_BIT)

    @cython.cfunc
    @cython.inline
    def is_possible_match(self) -> bool:
        start, length = self.identifier_start, self.identifier_length
        return length > 0 and (
            self.edge_flags[self.get_edge_index(length, start)] & IS_FIRST_CHARACTER != 0
            or self.edge_flags[self.get_edge_index(length, start + length - 1)] & IS_LAST_CHARACTER != 0
        )

    @cython.cfunc
    def hash_identifier(self, deleted_index: i64) -> i64:
        """Return the hash of the identifier without the character at `deleted_index`, which may be its length."""
        total: i64 = 0
        for index in range(self.identifier_length):
            if index != deleted_index:
                weight: i64 = self.weights[index - 1 if index > deleted_index else index]
                total += weight * (self.data[self.identifier_start + index] | LOWERCASE_BIT)
        return total

    @cython.cfunc
    def is_similar_identifier(self) -> bool:
        start, length = self.identifier_start, self.identifier_length
        total: i64 = self.hash_identifier(0)
        for index in range(length):
            if find_pair(self.hashes, total, SIMILAR_IDENTIFIER) != NOT_FOUND:
                return True
            # Deleting the next character instead changes only the character at `index`.
            next_character: i64 = self.data[start + index + 1] | LOWERCASE_BIT if index + 1 < length else 0
            total += self.weights[index] * ((self.data[start + index] | LOWERCASE_BIT) - next_character)
        return find_pair(self.hashes, total, SIMILAR_IDENTIFIER) != NOT_FOUND
