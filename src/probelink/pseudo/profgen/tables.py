"""A counter and a trie that are keyed by pairs of integers, and that grow on demand inside a kernel.

The number of distinct keys in a block of samples has no useful upper bound, so capacity cannot be reserved in advance.
Growth acquires the GIL and replaces the columns, so only one thread may use a table at a time.
"""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, resize_column
from probelink.columns.pair_table import NOT_FOUND, PairTable, find_pair, get_first, get_second, intern_pair
from probelink.columns.types import MASK32, I32s, I64s, i64

ROOT = 0
ROOT_KEY = -1  # the parent and the label of ROOT
INITIAL_CAPACITY = 1 << 10
# Reserving twice the capacity halves PairTable's load factor, since each branch record costs a lookup.
RESERVE_FACTOR = 2


@cython.cclass
class GrowingPairTable:
    """Assigns consecutive indexes, starting at 0, to distinct keys. A subclass adds columns with `capacity` rows."""

    pairs: PairTable
    capacity: i64

    def __init__(self) -> None:
        self.pairs = PairTable()
        self.capacity = INITIAL_CAPACITY
        self.pairs.reserve(RESERVE_FACTOR * self.capacity)

    def grow_capacity(self) -> None:
        self.capacity *= 2
        self.pairs.reserve(RESERVE_FACTOR * self.capacity - self.pairs.count)


@cython.final
@cython.cclass
class PairCounter(GrowingPairTable):
    """Maps each (context, key) pair to a count."""

    counts: I64s

    def __init__(self) -> None:
        GrowingPairTable.__init__(self)
        self.counts = allocate_i64s(self.capacity)

    def grow_capacity(self) -> None:
        GrowingPairTable.grow_capacity(self)
        self.counts = resize_column(self.counts, self.capacity, self.pairs.count)

    def list_entries(self) -> list[tuple[int, int, int]]:
        """Return the context, key and count of each entry."""
        return [
            (get_context(self, entry_index), get_key(self, entry_index), self.counts[entry_index])
            for entry_index in range(self.pairs.count)
        ]

    def collect_keys(self) -> set[int]:
        return {get_key(self, entry_index) for entry_index in range(self.pairs.count)}


@cython.final
@cython.cclass
class Trie(GrowingPairTable):
    """A trie of integer labels. The key of a node is (parent, label), and its index is greater than its parent's."""

    compression_cache: I32s  # by node: the result of `recursion.compress_path` plus 1, or 0 if not yet computed

    def __init__(self) -> None:
        GrowingPairTable.__init__(self)
        self.compression_cache = allocate_i32s(self.capacity)
        intern_child(self, ROOT_KEY, ROOT_KEY)

    def grow_capacity(self) -> None:
        GrowingPairTable.grow_capacity(self)
        self.compression_cache = resize_column(self.compression_cache, self.capacity, self.pairs.count)

    def get_path(self, node: i64) -> list[int]:
        """Return the labels on the path from the root to `node`."""
        labels = []
        while node != ROOT:
            labels.append(get_label(self, node))
            node = get_parent(self, node)
        return labels[::-1]


@cython.cfunc
@cython.nogil
def insert_key(table: GrowingPairTable, first: i64, second: i64) -> i64:
    if table.pairs.count == table.capacity:
        with cython.gil:
            table.grow_capacity()
    return intern_pair(table.pairs, first, second)


@cython.cfunc
@cython.inline
@cython.nogil
def intern_key(table: GrowingPairTable, first: i64, second: i64) -> i64:
    """Return the index of the key (`first`, `second`), and add the key if it is new."""
    index: i64 = find_pair(table.pairs, first, second)
    return index if index != NOT_FOUND else insert_key(table, first, second)


@cython.ccall
@cython.inline
@cython.nogil
def add_count(counter: PairCounter, context: i64, key: i64, increment: i64) -> None:
    entry_index: i64 = intern_key(counter, context, key)  # may replace `counter.counts`, so it must be evaluated first
    counter.counts[entry_index] += increment


@cython.cfunc
@cython.inline
@cython.nogil
def get_context(counter: PairCounter, entry_index: i64) -> i64:
    return get_first(counter.pairs, entry_index)


@cython.cfunc
@cython.inline
@cython.nogil
def get_key(counter: PairCounter, entry_index: i64) -> i64:
    return get_second(counter.pairs, entry_index)


@cython.ccall
@cython.inline
@cython.nogil
def intern_child(trie: Trie, parent: i64, label: i64) -> i64:
    """Return the child of `parent` that has `label`, and add it if it is new."""
    return intern_key(trie, parent, label)


@cython.cfunc
@cython.inline
@cython.nogil
def get_parent(trie: Trie, node: i64) -> i64:
    return get_first(trie.pairs, node)


@cython.cfunc
@cython.inline
@cython.nogil
def get_label(trie: Trie, node: i64) -> i64:
    return get_second(trie.pairs, node)


@cython.ccall
@cython.inline
@cython.nogil
def pack_indexes(high: i64, low: i64) -> i64:
    """Pack two non-negative 32-bit indexes into one half of a key."""
    return high << 32 | low


@cython.ccall
@cython.inline
@cython.nogil
def unpack_high(packed: i64) -> i64:
    return packed >> 32


@cython.ccall
@cython.inline
@cython.nogil
def unpack_low(packed: i64) -> i64:
    return packed & MASK32
