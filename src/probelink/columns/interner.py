"""Parallel, lock-free deduplication of byte strings."""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u64s
from probelink.columns.strings import are_bytes_equal, hash_bytes, prefetch_string
from probelink.columns.table import Table
from probelink.columns.types import MASK32, Bytes, I32s, I64s, U32s, U64s, i64, u64
lazy from probelink.columns.threads import ThreadPool

# The hash of a key selects its shard, which is an independent hash table. One thread inserts all the keys of a shard
# in row order, so the result does not depend on the number of threads.
SHARD_BITS = 4
SHARD_COUNT = 1 << SHARD_BITS
KEYS_PER_THREAD = 8192
BATCH_SIZE = 32  # in keys; less than half of the minimum shard size, so a batch cannot fill a shard


@cython.cclass
class InternKeys(Table):
    """The strings to intern, as ranges of one buffer."""

    start: I64s
    length: I32s
    hash: U32s  # bit 0 is set in every hash; a row whose hash is 0 is not interned
    canonical_row: I32s  # after interning, the first row with the same hash and bytes


@cython.cfunc
@cython.inline
@cython.nogil
def set_key(keys: InternKeys, row: i64, data: Bytes, start: i64, length: i64, scope: i64) -> None:
    """Set `row` of `keys` to the `length` bytes at `start` in `data`.

    `scope` has at most 31 bits. Keys with different scopes never compare equal.
    """
    keys.start[row] = start
    keys.length[row] = length
    keys.hash[row] = (hash_bytes(data, start, length) >> 33 ^ scope) << 1 & MASK32 | 1


@cython.final
@cython.cclass
class Interner:
    """A sharded hash set of the rows of `keys`, with open addressing."""

    data: Bytes
    keys: InternKeys
    slots: U64s  # `hash << 32 | row`, or 0 for an empty slot
    shard_size: i64  # in slots; a power of two
    key_counts: I64s  # indexed by shard

    def __init__(self, data: Bytes, keys: InternKeys) -> None:
        self.data, self.keys = data, keys
        self.shard_size = 0
        self.slots, self.key_counts = allocate_u64s(0), allocate_i64s(SHARD_COUNT)

    def intern(self, first_row: int, end_row: int, threads: ThreadPool) -> None:
        """Set `keys.canonical_row` for rows `first_row` to `end_row`, which must follow all rows interned so far."""
        worker_count = max(1, min(threads.thread_count, SHARD_COUNT, (end_row - first_row) // KEYS_PER_THREAD))
        self.grow_shards((end_row - first_row) // SHARD_COUNT)
        next_rows = [first_row] * worker_count

        def run_worker(worker: int) -> None:
            shard_mask = sum([1 << shard for shard in range(worker, SHARD_COUNT, worker_count)])
            next_rows[worker] = self.intern_shards(shard_mask, next_rows[worker], end_row)

        threads.run_indexed(run_worker, worker_count)
        while min(next_rows) < end_row:
            self.grow_shards(2 * self.shard_size)
            threads.run_indexed(run_worker, worker_count)

    def grow_shards(self, required_size: i64) -> None:
        """Rehash into larger shards, unless a shard already has more than `required_size` slots."""
        if required_size < self.shard_size:
            return
        old_slots: U64s = self.slots
        self.shard_size = 1 << max(required_size, 2 * BATCH_SIZE).bit_length()
        self.slots = allocate_u64s(self.shard_size * SHARD_COUNT)
        for index in range(len(old_slots)):
            if old_slots[index]:
                slot: i64 = self.get_initial_slot(old_slots[index] >> 32)
                while self.slots[slot]:
                    slot = self.get_next_slot(slot)
                self.slots[slot] = old_slots[index]

    def intern_shards(self, shard_mask: i64, first_row: i64, end_row: i64) -> i64:
        """Intern the keys in rows `first_row` to `end_row` whose shards are in `shard_mask`.

        Return the next row to process, which is less than `end_row` if a shard became half full.
        """
        # Each thread updates a private copy, to avoid false sharing of the cache lines of `self.key_counts`.
        key_counts: I64s = allocate_i64s(SHARD_COUNT)
        key_counts[:] = self.key_counts
        batch: I64s = allocate_i64s(BATCH_SIZE + 1)  # the last item stores the result of `prefetch_batch`
        row: i64 = first_row
        with cython.nogil:
            while row < end_row and self.has_capacity(key_counts):
                batch_length: i64 = 0
                while row < end_row and batch_length < BATCH_SIZE:
                    # Append the row without a branch, if it has a hash and its shard is in the mask.
                    batch[batch_length] = row
                    batch_length += self.keys.hash[row] & shard_mask >> (self.keys.hash[row] >> 1 & SHARD_COUNT - 1) & 1
                    row += 1
                batch[BATCH_SIZE] = self.prefetch_batch(batch, batch_length)
                for index in range(batch_length):
                    key_counts[self.keys.hash[batch[index]] >> 1 & SHARD_COUNT - 1] += self.insert_key(batch[index])
        for shard in range(SHARD_COUNT):
            if shard_mask >> shard & 1:
                self.key_counts[shard] = key_counts[shard]
        return row

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def has_capacity(self, key_counts: I64s) -> bool:
        max_key_count: i64 = 0
        for shard in range(SHARD_COUNT):
            max_key_count = max(max_key_count, key_counts[shard])
        return 2 * max_key_count < self.shard_size

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def prefetch_batch(self, batch: I64s, batch_length: i64) -> i64:
        """Prefetch the initial slot of each key in `batch`, and then the strings that are likely to be compared."""
        checksum: i64 = 0
        for index in range(batch_length):
            checksum += self.slots[self.get_initial_slot(self.keys.hash[batch[index]])] & 1
        for index in range(batch_length):
            entry: u64 = self.slots[self.get_initial_slot(self.keys.hash[batch[index]])]
            has_same_hash: i64 = entry >> 32 == self.keys.hash[batch[index]]
            row, candidate_row = batch[index] * has_same_hash, (entry & MASK32) * has_same_hash
            checksum += prefetch_string(self.data, self.keys.start[row], self.keys.length[row])
            checksum += prefetch_string(self.data, self.keys.start[candidate_row], self.keys.length[candidate_row])
        return checksum

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_initial_slot(self, key_hash: i64) -> i64:
        return (key_hash >> 1 & SHARD_COUNT - 1) * self.shard_size + (key_hash >> SHARD_BITS + 1 & self.shard_size - 1)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_next_slot(self, slot: i64) -> i64:
        return slot & -self.shard_size | slot + 1 & self.shard_size - 1

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def insert_key(self, row: i64) -> bool:
        """Set the canonical row of the key in `row`, and return whether the key is new."""
        key_hash: u64 = self.keys.hash[row]
        length: i64 = self.keys.length[row]
        slot: i64 = self.get_initial_slot(key_hash)
        while self.slots[slot]:
            candidate_row: i64 = self.slots[slot] & MASK32
            may_match: bool = self.slots[slot] >> 32 == key_hash and self.keys.length[candidate_row] == length
            if may_match and are_bytes_equal(self.data, self.keys.start[candidate_row], self.keys.start[row], length):
                self.keys.canonical_row[row] = candidate_row
                return False
            slot = self.get_next_slot(slot)
        self.slots[slot] = key_hash << 32 | row
        self.keys.canonical_row[row] = row
        return True
