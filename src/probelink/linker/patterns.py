"""Matches symbols against a list of names and globs."""

import cython

from probelink.columns.arrays import allocate_u8s, pack_i64s
from probelink.columns.types import Bytes, I64s, U8s, i64
from probelink.linker.model.ids import InputSymbolId, SymbolId
from probelink.linker.model.tables import ABSOLUTE, COMMON, DEFINED, EXTERNAL, IMPORTED, UNDEFINED, Tables
from probelink.linker.options.globs import ANY_BYTE, CLASS_SIZE, CLASS_START, ESCAPE, STAR, translate_patterns
lazy from probelink.linker.context import LinkContext

NO_MATCH = -1
SYMBOLS_PER_TASK = 4096


def match_symbols(
    ctx: LinkContext, patterns: list[str], *, externals_only: bool = True, includes_undefined: bool = False
) -> U8s:
    """Return a mask, indexed by symbol, of the defined and imported symbols that match one of `patterns`."""
    matcher = GlobMatcher(ctx.tables, patterns, externals_only, includes_undefined)
    ctx.threads.run_ranges(matcher.match_range, 1, ctx.tables.symbols.count, SYMBOLS_PER_TASK)
    return matcher.is_matched


@cython.final
@cython.cclass
class GlobMatcher(Tables):
    """Searches the sorted keys of the globs as a trie, so that a name is compared only with candidate globs.

    The keys that are not prefixes come last, and are searched for at each offset of the name.
    """

    pattern_text: Bytes  # for each entry: its key, its translated glob, and a NUL
    pattern_starts: I64s
    key_lengths: I64s
    first_infix: i64
    externals_only: bool
    includes_undefined: bool
    is_matched: U8s  # indexed by symbol

    def __init__(self, tables: Tables, patterns: list[str], externals_only: bool, includes_undefined: bool) -> None:
        self.share_tables(tables)
        self.includes_undefined = includes_undefined
        self.externals_only, self.is_matched = externals_only, allocate_u8s(self.symbols.count)
        prefix_entries, infix_entries = translate_patterns(patterns)
        entries, self.first_infix = prefix_entries + infix_entries, len(prefix_entries)
        self.pattern_text = memoryview(b"".join([key + glob + b"\0" for key, glob in entries]))
        self.key_lengths = pack_i64s([len(key) for key, _ in entries])
        self.pattern_starts = pack_i64s([0, *[len(key) + len(glob) + 1 for key, glob in entries]])
        for index in range(len(entries)):
            self.pattern_starts[index + 1] += self.pattern_starts[index]

    def match_range(self, first_symbol: SymbolId, symbol_end: SymbolId) -> None:
        with cython.nogil:
            for symbol in range(first_symbol, symbol_end):
                is_eligible: bool = not self.externals_only or self.symbols.flags[symbol] & EXTERNAL != 0
                is_resolved: bool = self.symbols.kind[symbol] in (DEFINED, ABSOLUTE, IMPORTED, COMMON)
                is_undefined: bool = self.symbols.kind[symbol] == UNDEFINED
                if is_eligible and (is_resolved or (is_undefined and self.includes_undefined)):
                    input_symbol: InputSymbolId = self.symbols.input_symbol[symbol]
                    self.is_matched[symbol] = self.match_name(
                        self.input_symbols.start[input_symbol], self.input_symbols.length[input_symbol]
                    )

    @cython.cfunc
    @cython.nogil
    def match_name(self, start: i64, length: i64) -> bool:
        entry_count: i64 = len(self.key_lengths)
        if self.match_entries(start, start, start + length, 0, self.first_infix):
            return True
        for key_start in range(start, start + length if self.first_infix < entry_count else start):
            if self.match_entries(start, key_start, start + length, self.first_infix, entry_count):
                return True
        return False

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def match_entries(self, name_start: i64, key_start: i64, name_end: i64, low: i64, high: i64) -> bool:
        """Return whether the name matches one of the entries `low` to `high` whose key is at `key_start`."""
        for depth in range(name_end - key_start + 1):  # the keys from `low` to `high` match for `depth` bytes
            while low < high and self.key_lengths[low] == depth:
                glob_input_start: i64 = key_start + depth if low < self.first_infix else name_start
                if self.match_glob(self.pattern_starts[low] + depth, glob_input_start, name_end):
                    return True
                low += 1
            if low == high or key_start + depth == name_end:
                break
            byte: i64 = self.data[key_start + depth]
            low = self.find_lower_bound(low, high, depth, byte)
            high = self.find_lower_bound(low, high, depth, byte + 1)
        return False

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def find_lower_bound(self, low: i64, high: i64, depth: i64, byte: i64) -> i64:
        """Return the first pattern from `low` to `high` whose byte at `depth` is at least `byte`, or else `high`."""
        if low == high or self.pattern_text[self.pattern_starts[low] + depth] >= byte:
            return low
        if self.pattern_text[self.pattern_starts[high - 1] + depth] < byte:
            return high
        while low < high:
            middle: i64 = (low + high) >> 1
            if self.pattern_text[self.pattern_starts[middle] + depth] < byte:
                low = middle + 1
            else:
                high = middle
        return low

    @cython.cfunc
    @cython.nogil
    def match_glob(self, pattern_offset: i64, name_offset: i64, name_end: i64) -> bool:
        """Return whether the rest of a name matches the rest of a pattern.

        A mismatch backtracks to the last star, which then consumes one more byte. Earlier stars need no backtracking.
        """
        retry_pattern_offset: i64 = NO_MATCH
        retry_name_offset: i64 = 0
        while name_offset < name_end:
            if self.pattern_text[pattern_offset] == STAR:
                pattern_offset += 1
                retry_pattern_offset, retry_name_offset = pattern_offset, name_offset
                if not self.pattern_text[pattern_offset]:
                    return True
                continue
            pattern_offset, name_offset = self.match_element(pattern_offset, self.data[name_offset]), name_offset + 1
            if pattern_offset == NO_MATCH:
                if retry_pattern_offset == NO_MATCH:
                    return False
                retry_name_offset += 1
                pattern_offset, name_offset = retry_pattern_offset, retry_name_offset
        while self.pattern_text[pattern_offset] == STAR:
            pattern_offset += 1
        return not self.pattern_text[pattern_offset]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def match_element(self, offset: i64, byte: i64) -> i64:
        """Return the offset after the pattern element at `offset` if that element matches `byte`, or NO_MATCH."""
        if self.pattern_text[offset] == CLASS_START:
            is_member: bool = self.pattern_text[offset + 1 + (byte >> 3)] >> (byte & 7) & 1 != 0
            return offset + 1 + CLASS_SIZE if is_member else NO_MATCH
        if self.pattern_text[offset] == ANY_BYTE:
            return offset + 1
        offset += self.pattern_text[offset] == ESCAPE
        return offset + 1 if self.pattern_text[offset] == byte else NO_MATCH
