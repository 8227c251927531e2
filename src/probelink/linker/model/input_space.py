"""One address range that holds all inputs, so that a kernel can identify any input byte by a single offset."""

import mmap
import os
import sys
lazy import ctypes

import cython

from probelink.columns.arrays import HUGE_PAGE_SIZE, prefer_huge_pages
from probelink.columns.types import i64
from probelink.errors import FormatError, ProbelinkError

MAX_RESERVATION_SIZE = 1 << 37  # unused addresses take no memory
# glibc reserves 136 MiB for the stack and the malloc arena of a thread. The rest is left for the tables.
ADDRESS_SPACE_PER_THREAD = 1 << 29
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
MAP_FIXED = 0x10
# Copying is cheaper than mapping for a small file. A small link copies all its files, so it need not import ctypes.
SMALL_FILE_SIZE = 1 << 16
SMALL_LINK_SIZE = 1 << 22
COPY_ALIGNMENT = 16  # also the offset of the first copy, so that offset 0 can mean "no data"


def try_reserve(size: i64) -> mmap.mmap | None:
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError:
        return None


def reserve_address_range() -> mmap.mmap:
    """Reserve the largest range, or if the address space is limited, half of it. The tables need the other half."""
    if pages := try_reserve(MAX_RESERVATION_SIZE):
        return pages
    available_size: i64 = 0
    step: i64 = MAX_RESERVATION_SIZE // 2
    while step >= 2 * HUGE_PAGE_SIZE:  # a binary search
        if pages := try_reserve(available_size + step):
            pages.close()
            available_size += step
        step //= 2
    if available_size and (pages := try_reserve(available_size // 2)):
        return pages
    raise MemoryError


@cython.final
@cython.cclass
class InputSpace:
    """Copies fill the range upward from its start, and file mappings fill it downward from its end."""

    pages: mmap.mmap
    view: memoryview
    copied_end: i64
    mapped_start: i64
    can_map_files: bool
    file_mapper: FixedAddressMapper | None

    def __init__(self, can_map_files: bool) -> None:
        self.pages = reserve_address_range()
        prefer_huge_pages(self.pages, 2 * SMALL_LINK_SIZE)
        self.view = memoryview(self.pages)
        self.copied_end, self.mapped_start = COPY_ALIGNMENT, len(self.view)
        self.can_map_files, self.file_mapper = can_map_files, None

    def is_small(self) -> bool:
        return self.copied_end < SMALL_LINK_SIZE and not self.file_mapper

    def get_max_thread_count(self) -> int:
        """Return how many threads fit in the address space. As much of it remains as this range occupies."""
        return max(1, len(self.view) // ADDRESS_SPACE_PER_THREAD)

    @cython.ccall
    def allocate_bytes(self, size: i64) -> i64:
        """Return the offset of `size` writable zero bytes."""
        start = self.copied_end
        self.copied_end += size + -size % COPY_ALIGNMENT
        self.check_capacity()
        return start

    @cython.cfunc
    def check_capacity(self) -> None:
        if self.copied_end > self.mapped_start:
            capacity = len(self.view)
            used_size = self.copied_end + capacity - self.mapped_start
            hint = "" if capacity == MAX_RESERVATION_SIZE else ", which is half of the address space; see `ulimit -v`"
            raise ProbelinkError(
                f"the inputs are too large: their total size of {used_size >> 20:,} MiB "
                f"exceeds the limit of {capacity >> 20:,} MiB{hint}"
            )

    def add_bytes(self, data: bytes) -> int:
        """Copy `data` into the range, and return its offset."""
        start = self.allocate_bytes(len(data))
        self.view[start : start + len(data)] = data
        return start

    def add_file(self, descriptor: int, size: i64) -> int:
        """Copy or map the `size` bytes of an open file into the range, and return their offset."""
        if size < SMALL_FILE_SIZE or self.copied_end + size < SMALL_LINK_SIZE or not self.can_map_files:
            return self.copy_file(descriptor, size)
        self.file_mapper = self.file_mapper or FixedAddressMapper(self.pages)
        # Linux can map a file's cached pages as huge pages only if the mapping is aligned to their size.
        self.mapped_start = (self.mapped_start - size) & -(HUGE_PAGE_SIZE if size > HUGE_PAGE_SIZE else SMALL_FILE_SIZE)
        self.check_capacity()
        self.file_mapper.map_file(self.mapped_start, size, descriptor)
        return self.mapped_start

    @cython.cfunc
    def copy_file(self, descriptor: int, size: i64) -> i64:
        start = offset = self.allocate_bytes(size)
        while offset < start + size:
            read_size = os.readinto(descriptor, self.view[offset : start + size])
            if not read_size:
                raise FormatError("the file changed while it was being read")
            offset += read_size
        return start


class FixedAddressMapper:
    """Maps files over parts of `pages`, which Python's `mmap` cannot do. Closing `pages` unmaps them."""

    def __init__(self, pages: mmap.mmap) -> None:
        self.base_address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self.libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
        self.libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        self.libc_mmap.restype = ctypes.c_void_p
        self.get_errno = ctypes.get_errno

    def map_file(self, offset: int, size: int, descriptor: int) -> None:
        address = self.base_address + offset
        if self.libc_mmap(address, size, mmap.PROT_READ, mmap.MAP_PRIVATE | MAP_FIXED, descriptor, 0) != address:
            raise OSError(self.get_errno(), os.strerror(self.get_errno()))
