"""A hash table that assigns consecutive indexes, from 0, to distinct pairs of integers in insertion order."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, resize_column
from probelink.columns.strings import HASH_MULTIPLIER
from probelink.columns.types import MASK64, I32s, I64s, i64, u64

NOT_FOUND = -1
INITIAL_CAPACITY = 256


@cython.final
@cython.cclass
class PairTable:
    """A set of integer pairs. It cannot grow without the GIL, so call `reserve` before a kernel inserts into it."""

    count: i64
    keys: I64s  # the two elements of a pair are adjacent, so that a comparison reads one cache line
    slots: I32s  # the index of a pair plus 1, or 0 for an empty slot; the load factor is at most 1/2

    def __init__(self) -> None:
        self.count = 0
        self.keys = allocate_i64s(2 * INITIAL_CAPACITY)
        self.slots = allocate_i32s(2 * INITIAL_CAPACITY)

    def get_pair(self, index: int) -> tuple[int, int]:
        return self.keys[2 * index], self.keys[2 * index + 1]

    def reserve(self, pair_count: int) -> int:
        """Reserve capacity for `pair_count` more pairs.

        Return the total capacity, which is the length required of a column that is indexed by pair.
        """
        if 2 * (self.count + pair_count) > len(self.slots):
            slot_count = 1 << (2 * int(self.count + pair_count) - 1).bit_length()
            # Another thread may be reading `keys`. A compiled assignment frees the old column while the field is
            # unset, and freeing releases the GIL. This reference defers it until the assignment is complete.
            old_keys: I64s = self.keys
            self.keys = resize_column(old_keys, slot_count, 2 * self.count)
            self.slots = allocate_i32s(slot_count)
            index: i64
            for index in range(self.count):
                self.slots[find_slot(self, get_first(self, index), get_second(self, index))] = index + 1
        return len(self.slots) // 2


@cython.cfunc
@cython.inline
@cython.nogil
def get_first(pairs: PairTable, index: i64) -> i64:
    return pairs.keys[2 * index]


@cython.cfunc
@cython.inline
@cython.nogil
def get_second(pairs: PairTable, index: i64) -> i64:
    return pairs.keys[2 * index + 1]


@cython.cfunc
@cython.inline
@cython.nogil
def find_slot(pairs: PairTable, first: i64, second: i64) -> i64:
    """Return the slot that contains the pair (`first`, `second`), or else the empty slot in which to insert it."""
    first_bits: u64 = first & MASK64
    second_bits: u64 = second & MASK64
    mask: i64 = len(pairs.slots) - 1
    slot: i64 = (((first_bits * HASH_MULTIPLIER & MASK64) >> 24 ^ second_bits) * HASH_MULTIPLIER & MASK64) >> 33
    while True:
        slot &= mask
        index: i64 = pairs.slots[slot] - 1
        if index == NOT_FOUND or (get_first(pairs, index) == first and get_second(pairs, index) == second):
            return slot
        slot += 1


@cython.cfunc
@cython.inline
@cython.nogil
def find_pair(pairs: PairTable, first: i64, second: i64) -> i64:
    """Return the index of the pair (`first`, `second`), or NOT_FOUND."""
    return pairs.slots[find_slot(pairs, first, second)] - 1


@cython.ccall
@cython.inline
@cython.nogil
def intern_pair(pairs: PairTable, first: i64, second: i64) -> i64:
    """Return the index of the pair (`first`, `second`), and insert the pair first if it is new."""
    slot: i64 = find_slot(pairs, first, second)
    if not pairs.slots[slot]:
        pairs.keys[2 * pairs.count], pairs.keys[2 * pairs.count + 1] = first, second
        pairs.count += 1
        pairs.slots[slot] = pairs.count
    return pairs.slots[slot] - 1


def ensure_length(column: memoryview, length: int) -> memoryview:
    """Return `column` if it has at least `length` items, or else a longer copy of it."""
    if len(column) >= length:
        # Reading a field of a compiled class returns a wrapper. Assigning it back repeatedly would nest the wrappers.
        unwrapped: memoryview = getattr(column, "base", column)
        return unwrapped
    resized: memoryview = resize_column(column, max(length, 2 * len(column)), len(column))
    return resized
