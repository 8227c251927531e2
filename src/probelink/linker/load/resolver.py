"""Symbol resolution: selects the prevailing definition of each symbol, and fetches archive members on demand.

The member or weak definition that prevails depends on the processing order, so resolution runs on one thread, in the
order that ld64 uses. The objects that are loaded unconditionally come first, wherever the archives are on the command
line. Members are then fetched in rounds, each of which takes the symbols that are still undefined in order of name.

The resolver parses no input: every member that it could fetch has already been scanned, in parallel. Each range of
objects or input symbols is half-open, from `begin` up to `end`.
"""

import cython

from probelink.columns.arrays import allocate_i32s
from probelink.columns.strings import starts_with
from probelink.columns.types import Bytes, i64
from probelink.linker.model.accessors import read_nlist_value
from probelink.linker.model.ids import InputSymbolId, ObjectId, ObjectIds, SymbolId, SymbolIds
from probelink.linker.model.tables import (
    AUTO_HIDE,
    COMMON,
    DEFINED,
    DUPLICATE,
    EXTERNAL,
    FROM_BITCODE,
    HAS_OBJC_CONTENT,
    IMPORTED,
    LAZY,
    LOADED,
    NO_DEAD_STRIP,
    OVERRIDES_WEAK,
    PLACEHOLDER,
    PRIVATE_EXTERN,
    REFERENCE_FLAGS,
    REFERENCED_DYNAMICALLY,
    SCANNED,
    UNDEFINED,
    UNSCANNED,
    WEAK_DEFINITION,
    Tables,
)
lazy from probelink.linker.model.name_sort import sort_symbols_by_name
lazy from probelink.linker.options.settings import Options

VISIBILITY_FLAGS = PRIVATE_EXTERN | AUTO_HIDE


@cython.cfunc
@cython.inline
@cython.nogil
def set_prevailing_definition(tables: Tables, symbol: SymbolId, input_symbol: InputSymbolId, kind: i64) -> None:
    """Make `input_symbol` the prevailing definition of `symbol`. The flags that earlier inputs accumulated remain."""
    tables.symbols.input_symbol[symbol], tables.symbols.kind[symbol] = input_symbol, kind
    accumulated_flags: i64 = tables.symbols.flags[symbol] & (REFERENCE_FLAGS | OVERRIDES_WEAK)
    tables.symbols.flags[symbol] = accumulated_flags | tables.input_symbols.flags[input_symbol]


@cython.final
@cython.cclass
class SymbolResolver(Tables):
    """Resolves the symbols of one batch of inputs.

    A LAZY symbol that has a reference is pending: its `lazy_member` will be fetched, unless an object defines the
    symbol first. Its `input_symbol` is the reference or the weak import that remains if the member lacks a definition.
    """

    candidate_members: ObjectIds  # the buffer for the result of `find_candidate_members`
    loaded_objects: ObjectIds  # in load order
    loaded_count: i64
    pending_symbols: SymbolIds  # the symbols for the next round
    pending_count: i64
    alias_targets: SymbolIds  # indexed by symbol: the target of each name that -alias defines
    allows_duplicates: bool
    allows_fetched_duplicates: bool
    duplicate_count: i64
    common_count: i64
    objc_class_prefix: Bytes

    def __init__(self, tables: Tables, options: Options, alias_targets: SymbolIds) -> None:
        self.share_tables(tables)
        self.candidate_members = allocate_i32s(self.objects.count)
        self.loaded_objects = allocate_i32s(self.objects.count)
        self.pending_symbols, self.alias_targets = allocate_i32s(0), alias_targets
        self.allows_duplicates = options.dead_strip and options.allow_duplicates
        self.allows_fetched_duplicates = options.dead_strip
        self.loaded_count = self.pending_count = self.duplicate_count = self.common_count = 0
        self.objc_class_prefix = memoryview(b"_OBJC_CLASS_$_")

    def reserve_pending_symbols(self) -> None:
        """Make room for every symbol to become pending. Call this after interning symbols, while none is pending."""
        if len(self.pending_symbols) < self.symbols.count:
            self.pending_symbols = allocate_i32s(max(self.symbols.count, 2 * len(self.pending_symbols)))

    def get_loaded_objects(self, first_index: i64 = 0) -> list[ObjectId]:
        return memoryview(self.loaded_objects)[first_index : self.loaded_count].tolist()

    def find_candidate_members(self, begin: InputSymbolId, end: InputSymbolId) -> list[ObjectId]:
        """Return the unscanned archive members that input symbols `begin` to `end` could fetch, in any order of inputs.

        Each is marked SCANNED so that it is returned only once. The caller must scan it.
        """
        candidate_count: i64 = 0
        with cython.nogil:
            for input_symbol in range(begin, end):
                symbol: SymbolId = self.input_symbols.symbol[input_symbol]
                if self.input_symbols.kind[input_symbol] == UNDEFINED:
                    self.symbols.is_referenced[symbol] = True
                elif self.input_symbols.kind[input_symbol] == LAZY and not self.symbols.lazy_member[symbol]:
                    self.symbols.lazy_member[symbol] = self.input_symbols.object[input_symbol]
                else:
                    continue
                member: ObjectId = self.symbols.lazy_member[symbol]
                if member and self.symbols.is_referenced[symbol] and self.objects.state[member] == UNSCANNED:
                    self.objects.state[member] = SCANNED
                    self.candidate_members[candidate_count] = member
                    candidate_count += 1
        return memoryview(self.candidate_members)[:candidate_count].tolist()

    def load_objects(self, begin: ObjectId, end: ObjectId, fetched_by: SymbolId = 0) -> None:
        with cython.nogil:
            for obj in range(begin, end):
                self.load_object(obj, fetched_by)

    def add_symbols(self, begin: InputSymbolId, end: InputSymbolId) -> None:
        """Add input symbols `begin` to `end`: an archive index, a dylib's exports, or command-line references."""
        with cython.nogil:
            for input_symbol in range(begin, end):
                if self.input_symbols.kind[input_symbol] == LAZY:
                    self.add_lazy_symbol(input_symbol)
                elif self.input_symbols.kind[input_symbol] == IMPORTED:
                    self.add_import(input_symbol)
                else:
                    self.add_reference(input_symbol)

    def add_lazy_members(self, begin: ObjectId, end: ObjectId, loads_objc: bool) -> None:
        """Add the external definitions of members `begin` to `end` as lazy symbols, as an archive index would.

        With `loads_objc`, also load the members that define classes or categories.
        """
        with cython.nogil:
            for obj in range(begin, end):
                for input_symbol in range(self.objects.first_input_symbol[obj], self.get_input_symbol_end(obj)):
                    is_external: bool = self.input_symbols.flags[input_symbol] & EXTERNAL != 0
                    if is_external and self.input_symbols.kind[input_symbol] >= COMMON:
                        self.add_lazy_symbol(input_symbol)
                if loads_objc and (self.objects.flags[obj] & HAS_OBJC_CONTENT or self.has_new_objc_class(obj)):
                    self.load_object(obj, 0)

    def fetch_pending_members(self) -> None:
        """Fetch members in rounds until no symbol is pending."""
        while self.pending_count:
            symbols: SymbolIds = sort_symbols_by_name(self, self.take_pending_symbols())
            with cython.nogil:
                for index in range(len(symbols)):
                    self.fetch_member(symbols[index])

    def take_pending_symbols(self) -> SymbolIds:
        """Empty `pending_symbols`, and return a view of those that no object has defined since they were added."""
        lazy_count: i64 = 0
        for index in range(self.pending_count):
            self.pending_symbols[lazy_count] = self.pending_symbols[index]
            lazy_count += self.symbols.kind[self.pending_symbols[index]] == LAZY
        self.pending_count = 0
        return memoryview(self.pending_symbols)[:lazy_count]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def fetch_member(self, symbol: SymbolId) -> None:
        if self.symbols.kind[symbol] == LAZY:
            self.symbols.kind[symbol] = self.input_symbols.kind[self.symbols.input_symbol[symbol]]
            if symbol >= len(self.alias_targets) or self.symbols.kind[self.alias_targets[symbol]] < COMMON:
                self.load_object(self.symbols.lazy_member[symbol], symbol)

    @cython.cfunc
    @cython.nogil
    def has_new_objc_class(self, obj: ObjectId) -> bool:
        """Return whether `obj` defines an Objective-C class that no loaded object defines."""
        for input_symbol in range(self.objects.first_input_symbol[obj], self.get_input_symbol_end(obj)):
            if (
                self.input_symbols.kind[input_symbol] == DEFINED
                and LAZY <= self.symbols.kind[self.input_symbols.symbol[input_symbol]] < DEFINED
                and starts_with(self.data, self.input_symbols.start[input_symbol], self.objc_class_prefix)
            ):
                return True
        return False

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_input_symbol_end(self, obj: ObjectId) -> InputSymbolId:
        return self.objects.first_input_symbol[obj] + self.objects.symbol_count[obj]

    @cython.cfunc
    @cython.nogil
    def load_object(self, obj: ObjectId, fetched_by: SymbolId) -> None:
        """Add the definitions and references of `obj`, unless it is already loaded."""
        if self.objects.state[obj] != SCANNED:
            return
        self.objects.state[obj], self.objects.fetched_by[obj] = LOADED, fetched_by
        self.loaded_objects[self.loaded_count] = obj
        self.loaded_count += 1
        for input_symbol in range(self.objects.first_input_symbol[obj], self.get_input_symbol_end(obj)):
            if self.input_symbols.flags[input_symbol] & EXTERNAL:
                if self.input_symbols.kind[input_symbol] == UNDEFINED:
                    self.add_reference(input_symbol)
                elif self.input_symbols.kind[input_symbol] == COMMON:
                    self.add_common(input_symbol)
                else:
                    self.add_definition(input_symbol)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_definition(self, input_symbol: InputSymbolId) -> None:
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        old_is_weak: bool = self.symbols.flags[symbol] & WEAK_DEFINITION != 0
        new_is_weak: bool = self.input_symbols.flags[input_symbol] & WEAK_DEFINITION != 0
        if self.symbols.kind[symbol] < DEFINED or (old_is_weak and not new_is_weak):
            set_prevailing_definition(self, symbol, input_symbol, self.input_symbols.kind[input_symbol])
        elif old_is_weak:
            self.merge_weak_definition(symbol, input_symbol)
        elif not new_is_weak:
            self.add_duplicate(symbol, input_symbol)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def merge_weak_definition(self, symbol: SymbolId, input_symbol: InputSymbolId) -> None:
        """Select one of two weak definitions, and give `symbol` the wider visibility of the two."""
        old_flags: i64 = self.symbols.flags[symbol]
        new_flags: i64 = self.input_symbols.flags[input_symbol]
        if self.is_preferred_weak_definition(input_symbol, self.symbols.input_symbol[symbol]):
            set_prevailing_definition(self, symbol, input_symbol, self.input_symbols.kind[input_symbol])
        retention_flags: i64 = (old_flags | new_flags) & (NO_DEAD_STRIP | REFERENCED_DYNAMICALLY)
        visibility_flags: i64 = old_flags & new_flags & VISIBILITY_FLAGS
        self.symbols.flags[symbol] = self.symbols.flags[symbol] & ~VISIBILITY_FLAGS | visibility_flags | retention_flags

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_preferred_weak_definition(self, new_row: InputSymbolId, old_row: InputSymbolId) -> bool:
        """Return whether the weak definition `new_row` replaces `old_row`.

        The criteria are machine code over bitcode, then visibility, then alignment. Among bitcode modules the first
        prevails, because the order of the modules is the only way to tell libLTO which definition to keep.
        """
        if self.objects.flags[self.input_symbols.object[new_row]] & FROM_BITCODE:
            return False
        if self.objects.flags[self.input_symbols.object[old_row]] & FROM_BITCODE:
            return True
        # As integers, these flags are ordered: global, then PRIVATE_EXTERN, then PRIVATE_EXTERN with AUTO_HIDE.
        new_restriction: i64 = self.input_symbols.flags[new_row] & VISIBILITY_FLAGS
        old_restriction: i64 = self.input_symbols.flags[old_row] & VISIBILITY_FLAGS
        if new_restriction != old_restriction:
            return new_restriction < old_restriction
        return self.input_symbols.p2align[new_row] > self.input_symbols.p2align[old_row]

    @cython.cfunc
    @cython.nogil
    def add_duplicate(self, symbol: SymbolId, input_symbol: InputSymbolId) -> None:
        """Mark one of two strong definitions as DUPLICATE. If that is not an error, the later input prevails."""
        old_row: InputSymbolId = self.symbols.input_symbol[symbol]
        obj: ObjectId = self.input_symbols.object[input_symbol]
        is_allowed: bool = self.allows_duplicates or (
            self.allows_fetched_duplicates and self.objects.fetched_by[obj] != 0
        )
        if is_allowed and obj > self.input_symbols.object[old_row]:
            set_prevailing_definition(self, symbol, input_symbol, self.input_symbols.kind[input_symbol])
            self.input_symbols.flags[old_row] |= DUPLICATE
        else:
            self.input_symbols.flags[input_symbol] |= DUPLICATE
        self.duplicate_count += 1

    @cython.cfunc
    @cython.nogil
    def add_common(self, input_symbol: InputSymbolId) -> None:
        """Add a tentative definition. Without a regular definition, the largest prevails, and then the later input."""
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        self.common_count += 1
        prevails: bool = self.symbols.kind[symbol] < COMMON
        if self.symbols.kind[symbol] == COMMON:
            old_row: InputSymbolId = self.symbols.input_symbol[symbol]
            size, old_size = read_nlist_value(self, input_symbol), read_nlist_value(self, old_row)
            is_later: bool = self.input_symbols.object[input_symbol] > self.input_symbols.object[old_row]
            prevails = size > old_size or (size == old_size and is_later)
        if prevails:
            set_prevailing_definition(self, symbol, input_symbol, COMMON)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_reference(self, input_symbol: InputSymbolId) -> None:
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        if self.symbols.kind[symbol] == PLACEHOLDER:
            self.symbols.input_symbol[symbol], self.symbols.kind[symbol] = input_symbol, UNDEFINED
        elif self.symbols.kind[symbol] == LAZY and not self.symbols.flags[symbol] & REFERENCE_FLAGS:
            self.symbols.input_symbol[symbol] = input_symbol
            self.add_pending_symbol(symbol)
        self.symbols.flags[symbol] |= self.input_symbols.flags[input_symbol] & REFERENCE_FLAGS

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_pending_symbol(self, symbol: SymbolId) -> None:
        self.pending_symbols[self.pending_count] = symbol
        self.pending_count += 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_lazy_symbol(self, input_symbol: InputSymbolId) -> None:
        """Record that a member defines `input_symbol`, unless an earlier library or a loaded object prevails."""
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        kind: i64 = self.symbols.kind[symbol]
        if kind in (PLACEHOLDER, UNDEFINED) or (kind == IMPORTED and self.symbols.flags[symbol] & WEAK_DEFINITION):
            self.symbols.kind[symbol], self.symbols.lazy_member[symbol] = LAZY, self.input_symbols.object[input_symbol]
            if self.symbols.flags[symbol] & REFERENCE_FLAGS:
                self.add_pending_symbol(symbol)
            else:
                self.symbols.input_symbol[symbol] = input_symbol
                self.symbols.flags[symbol] = self.symbols.flags[symbol] & OVERRIDES_WEAK | EXTERNAL

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def add_import(self, input_symbol: InputSymbolId) -> None:
        symbol: SymbolId = self.input_symbols.symbol[input_symbol]
        kind: i64 = self.symbols.kind[symbol]
        old_is_weak: bool = self.symbols.flags[symbol] & WEAK_DEFINITION != 0
        new_is_weak: bool = self.input_symbols.flags[input_symbol] & WEAK_DEFINITION != 0
        prevails: bool = kind in (PLACEHOLDER, UNDEFINED)
        if kind == IMPORTED and old_is_weak and not new_is_weak:
            # Among a dylib and its re-exports, the first definition hides the others.
            old_dylib_index: i64 = self.input_symbols.dylib_index[self.symbols.input_symbol[symbol]]
            prevails = self.input_symbols.dylib_index[input_symbol] != old_dylib_index
        if prevails:
            set_prevailing_definition(self, symbol, input_symbol, IMPORTED)
        if new_is_weak:
            self.symbols.flags[symbol] |= OVERRIDES_WEAK
