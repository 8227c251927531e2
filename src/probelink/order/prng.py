"""A deterministic pseudo-random number generator, so that every run computes the same order."""

import cython

from probelink.columns.strings import combine_hash
from probelink.columns.types import i64, u64

RANDOM_BITS = 31


@cython.final
@cython.cclass
class Prng:
    """A counter-based generator: each value is a hash of `counter`."""

    counter: u64

    def __init__(self) -> None:
        self.counter = 0


@cython.cfunc
@cython.inline
@cython.nogil
def draw_integer(prng: Prng, limit: i64) -> i64:
    """Return a pseudo-random integer in `range(limit)`."""
    prng.counter += 1
    random_bits: i64 = combine_hash(combine_hash(0, prng.counter), 0) >> 64 - RANDOM_BITS
    return random_bits * limit >> RANDOM_BITS
