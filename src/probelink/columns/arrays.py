"""Allocation of zero-filled columns. A large column is an anonymous mapping, so its unused capacity costs no memory."""

import mmap
import struct
import sys
lazy from collections.abc import Sequence
lazy from typing import Any

lazy from probelink.columns.types import F32s, F64s, I32s, I64s, U8s, U16s, U32s, U64s

# Linux's values for madvise(2).
MADV_HUGEPAGE = 14
MADV_POPULATE_WRITE = 23

MMAP_THRESHOLD = 1 << 16  # in bytes; a smaller column is a bytearray
HUGE_PAGE_SIZE = 1 << 21
# A huge page takes a single page fault, but is zeroed in full, so it is faster only if most of it is used.
HUGE_PAGE_THRESHOLD = HUGE_PAGE_SIZE * 3 // 4
CACHE_LINE_SIZE = 64
ITEM_SIZES = {"B": 1, "H": 2, "i": 4, "I": 4, "f": 4, "q": 8, "Q": 8, "d": 8}


def try_madvise(mapping: mmap.mmap, advice: int, start: int, size: int) -> None:
    try:
        if sys.platform == "linux":
            mapping.madvise(advice, start, size)
    except OSError, ValueError:  # the Linux version lacks `advice`, or the mapping ends before `start`
        pass


def prefer_huge_pages(mapping: mmap.mmap, start: int = 0) -> None:
    try_madvise(mapping, MADV_HUGEPAGE, start, len(mapping))


def map_anonymous_pages(size: int, *, use_huge_pages: bool) -> mmap.mmap:
    """Return a private, zero-filled mapping of at least `size` bytes. Optionally, request huge pages for it."""
    if use_huge_pages:  # Linux aligns a mapping to a huge page only if its size is a multiple of the huge page size
        size += -size % HUGE_PAGE_SIZE
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError, OverflowError:
        raise MemoryError from None
    if use_huge_pages:
        prefer_huge_pages(mapping)
    return mapping


def allocate_column(item_format: Any, length: int, expected_length: int | None = None) -> Any:
    """Return a column of `length` items in the `struct` format `item_format`.

    The last argument is the number of items that are expected to be written, by default all of them.
    """
    size = length * ITEM_SIZES[item_format]
    if size < MMAP_THRESHOLD:
        return memoryview(bytearray(size)).cast(item_format)
    used_size = size if expected_length is None else expected_length * ITEM_SIZES[item_format]
    mapping = map_anonymous_pages(size, use_huge_pages=used_size >= HUGE_PAGE_THRESHOLD)
    if used_size < HUGE_PAGE_THRESHOLD:
        # One system call is faster than a fault for each page, or two if the page is read before it is written.
        try_madvise(mapping, MADV_POPULATE_WRITE, 0, used_size)
    return memoryview(mapping)[:size].cast(item_format)


def allocate_columns(item_formats: list[str], length: int, expected_length: int) -> list[Any]:
    """Return a column of `length` items for each of `item_formats`.

    If `expected_length` is at least 3/4 of `length`, the columns share one mapping and therefore its huge pages.
    """
    if 4 * expected_length < 3 * length:
        return [allocate_column(item_format, length, expected_length) for item_format in item_formats]
    sizes = [length * ITEM_SIZES[item_format] for item_format in item_formats]
    block, columns = allocate_column("B", sum(sizes) + CACHE_LINE_SIZE * len(item_formats)), []
    for item_format, size in zip(item_formats, sizes, strict=True):
        columns.append(block[:size].cast(item_format))
        block = block[size + -size % CACHE_LINE_SIZE :]
    return columns


def resize_column(column: Any, length: int, used_length: int) -> Any:
    """Return a new column of `length` items that starts with the first `used_length` items of `column`."""
    view = memoryview(column)
    resized = allocate_column(view.format, length)
    resized[:used_length] = view[:used_length]
    return resized


def allocate_u8s(length: int) -> U8s:
    column: U8s = allocate_column("B", length)
    return column


def allocate_u16s(length: int) -> U16s:
    column: U16s = allocate_column("H", length)
    return column


def allocate_u32s(length: int) -> U32s:
    column: U32s = allocate_column("I", length)
    return column


def allocate_u64s(length: int) -> U64s:
    column: U64s = allocate_column("Q", length)
    return column


def allocate_i32s(length: int) -> I32s:
    column: I32s = allocate_column("i", length)
    return column


def allocate_i64s(length: int) -> I64s:
    column: I64s = allocate_column("q", length)
    return column


def allocate_f32s(length: int) -> F32s:
    column: F32s = allocate_column("f", length)
    return column


def allocate_f64s(length: int) -> F64s:
    column: F64s = allocate_column("d", length)
    return column


def pack_i32s(values: Sequence[int]) -> I32s:
    return memoryview(bytearray(struct.pack(f"{len(values)}i", *values))).cast("i")


def pack_i64s(values: Sequence[int]) -> I64s:
    return memoryview(bytearray(struct.pack(f"{len(values)}q", *values))).cast("q")
