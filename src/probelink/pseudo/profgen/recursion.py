"""Compresses recursion in calling contexts and limits their depth, which bounds the number of distinct contexts."""

import cython

from probelink.columns.arrays import allocate_i64s
from probelink.columns.types import I64s, i64
from probelink.pseudo.profgen.tables import ROOT, Trie, get_label, get_parent, intern_child

UNLIMITED = -1
# Outer frames past this depth are dropped, so that a recursive traversal of a nested profile cannot overflow the stack.
MAX_CONTEXT_DEPTH = 800


@cython.final
@cython.cclass
class RecursionCompressor:
    max_cycle_length: i64  # the longest sequence of frames whose repetitions are removed
    max_depth: i64
    frames: I64s  # the context being compressed, outermost frame first

    def __init__(self, max_cycle_length: int, max_depth: int) -> None:
        self.max_cycle_length = max_cycle_length
        self.max_depth = max_depth
        self.frames = allocate_i64s(MAX_CONTEXT_DEPTH)


@cython.cfunc
@cython.nogil
def remove_repeated_cycles(compressor: RecursionCompressor, depth: i64, cycle_length: i64) -> i64:
    """Remove from `frames[:depth]` each sequence of `cycle_length` frames that equals the preceding sequence.

    Return the new depth.
    """
    new_depth: i64 = cycle_length
    match_length: i64 = 0
    for index in range(cycle_length, depth):
        frame: i64 = compressor.frames[index]
        compressor.frames[new_depth] = frame
        match_length = match_length + 1 if frame == compressor.frames[new_depth - cycle_length] else 0
        new_depth += 1
        if match_length == cycle_length:
            new_depth, match_length = new_depth - cycle_length, 0
    return new_depth


@cython.cfunc
@cython.nogil
def compress_frames(compressor: RecursionCompressor, depth: i64) -> i64:
    """Remove repeated cycles from `frames[:depth]`, shortest first, and then the outer frames past `max_depth`.

    Return the new depth.
    """
    cycle_length: i64 = 1
    max_cycle_length: i64 = compressor.max_cycle_length
    while 2 * cycle_length <= depth and (max_cycle_length == UNLIMITED or cycle_length <= max_cycle_length):
        depth = remove_repeated_cycles(compressor, depth, cycle_length)
        cycle_length += 1
    if compressor.max_depth == UNLIMITED or depth <= compressor.max_depth:
        return depth
    for index in range(compressor.max_depth):
        compressor.frames[index] = compressor.frames[depth - compressor.max_depth + index]
    return compressor.max_depth


@cython.cfunc
@cython.nogil
def intern_compressed_path(
    compressor: RecursionCompressor, source: Trie, node: i64, destination: Trie, min_label: i64
) -> i64:
    depth: i64 = 0
    ancestor: i64 = node
    while ancestor != ROOT and get_label(source, ancestor) >= min_label and depth < MAX_CONTEXT_DEPTH:
        ancestor, depth = get_parent(source, ancestor), depth + 1
    for index in range(depth - 1, -1, -1):
        compressor.frames[index] = get_label(source, node)
        node = get_parent(source, node)
    compressed_node: i64 = ROOT
    for index in range(compress_frames(compressor, depth)):
        compressed_node = intern_child(destination, compressed_node, compressor.frames[index])
    return compressed_node


@cython.cfunc
@cython.inline
@cython.nogil
def compress_path(compressor: RecursionCompressor, source: Trie, node: i64, destination: Trie, min_label: i64) -> i64:
    """Compress the path to `node` of `source`, add the result to `destination`, and return its node there.

    The path starts after its last label below `min_label`. The result is cached in `source`, so the other arguments
    must be the same in every call with that trie.
    """
    if not source.compression_cache[node]:
        source.compression_cache[node] = intern_compressed_path(compressor, source, node, destination, min_label) + 1
    return source.compression_cache[node] - 1
