"""Corrupts input files deterministically, for fuzz tests."""

import os
import random

FUZZ_RUNS = int(os.environ.get("PROBELINK_FUZZ_RUNS", 300))


def corrupt_bytes(original, seed):
    """Return `original` truncated if `seed` is a multiple of 5, and otherwise with one to six bytes overwritten."""
    rng = random.Random(seed)
    if seed % 5 == 0:
        return original[: rng.randrange(len(original))]
    corrupted = bytearray(original)
    for _ in range(rng.randint(1, 6)):
        corrupted[rng.randrange(len(original))] = rng.choice([0, 1, 10, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    return corrupted
