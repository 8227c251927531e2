"""Writes the output image to its file, and computes its UUID and code signature.

Each chunk of the image is hashed, written and freed as soon as it is complete, while it is still in the CPU cache. The
UUID and the signature are derived from the same hashes.
"""

import _thread
import mmap
import os
import sys
lazy import _sha2  # type: ignore[import-not-found]
lazy import hashlib
lazy from collections.abc import Callable, Iterable
lazy from typing import BinaryIO

from probelink.columns.arrays import HUGE_PAGE_SIZE, map_anonymous_pages
from probelink.linker.layout.load_commands import UUID_SIZE, encode_header_and_commands
from probelink.linker.linkedit.code_signature import PAGE_SIZE, encode_signature
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.linkedit.builder import FileRange, LinkeditBuilder, Task

type Sha256 = Callable[[bytes | memoryview], hashlib._Hash]

CHUNK_SIZE = HUGE_PAGE_SIZE
DISCARD_ADVICE = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED  # the latter keeps pages on macOS
# A larger write makes Linux cache the file in huge pages. A virtual machine returns free huge pages to its host, so
# reusing them costs page faults.
MAX_WRITE_SIZE = 1 << 18
# Importing hashlib loads OpenSSL, which was measured at 4.5 ms. Below this size in bytes, the slower SHA-256 in the
# interpreter's private `_sha2` module finishes sooner.
OPENSSL_MIN_SIZE = 1 << 19
# The RFC 4122 version and variant fields, with the values that ld64 sets in a UUID that is a hash.
UUID_VERSION_INDEX, UUID_VERSION_MASK, UUID_VERSION = 6, 0xF0, 0x30
UUID_VARIANT_INDEX, UUID_VARIANT_MASK, UUID_VARIANT = 8, 0xC0, 0x80


def select_sha256(input_size: int) -> Sha256:
    """Return the SHA-256 constructor that hashes `input_size` bytes soonest, including the time to import it."""
    try:
        sha256: Sha256 = _sha2.sha256 if input_size < OPENSSL_MIN_SIZE else hashlib.sha256
    except ModuleNotFoundError:  # an interpreter can be built without `_sha2`
        sha256 = hashlib.sha256
    return sha256


def hash_pages(sha256: Sha256, contents: memoryview, page_size: int) -> bytes:
    """Return the concatenated digests of the pages of `contents`.

    Hashing a page releases the GIL briefly. The pages are sliced before and the digests read after the `map`, which
    minimizes the time that the GIL is held between two pages.
    """
    pages = [contents[offset : offset + page_size] for offset in range(0, len(contents), page_size)]
    return b"".join([hasher.digest() for hasher in list(map(sha256, pages))])


def compute_uuid(sha256: Sha256, seed: bytes) -> bytes:
    uuid = bytearray(sha256(seed).digest()[:UUID_SIZE])
    uuid[UUID_VERSION_INDEX] = uuid[UUID_VERSION_INDEX] & ~UUID_VERSION_MASK | UUID_VERSION
    uuid[UUID_VARIANT_INDEX] = uuid[UUID_VARIANT_INDEX] & ~UUID_VARIANT_MASK | UUID_VARIANT
    return bytes(uuid)


def preallocate_file(file: BinaryIO, size: int) -> None:
    """Allocate `size` bytes for `file`. Otherwise ext4 starts to flush it when it is renamed over an existing file."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)


def get_chunk_indexes(file_range: FileRange) -> range:
    """Return the indexes of the chunks that overlap `file_range`."""
    offset, size = file_range
    return range(offset // CHUNK_SIZE, (offset + size - 1) // CHUNK_SIZE + 1 if size else 0)


class OutputFile:
    """The buffer `image` for the whole file. A chunk is complete when every range that overlaps it is written."""

    def __init__(self, ctx: LinkContext, linkedit: LinkeditBuilder, file: BinaryIO, *, is_seekable: bool) -> None:
        self.ctx, self.linkedit, self.file, self.is_seekable = ctx, linkedit, file, is_seekable
        self.mapping = map_anonymous_pages(linkedit.file_size, use_huge_pages=linkedit.file_size > CHUNK_SIZE)
        self.image = memoryview(self.mapping)[: linkedit.file_size]
        self.code_limit = linkedit.get_file_range("signature")[0] or linkedit.file_size
        self.hashed_contents = self.image[: self.code_limit]  # everything before the signature
        self.sha256 = select_sha256(self.code_limit)
        chunk_count = len(get_chunk_indexes((0, self.code_limit)))
        self.chunk_hashes = [b""] * chunk_count
        self.pending_range_counts = [0] * chunk_count
        self.unflushed_chunks = set(range(chunk_count))
        self.lock = _thread.allocate_lock()  # guards `pending_range_counts`
        self.header_chunks = get_chunk_indexes((0, self.write_header()))
        if is_seekable:
            preallocate_file(file, len(self.image))

    def write_header(self) -> int:
        """Write the Mach-O header and the load commands to `image`, and return their size."""
        header = encode_header_and_commands(self.ctx, self.linkedit.layout, self.linkedit)
        self.image[: len(header)] = header
        return len(header)

    def run_tasks(self, tasks: list[Task], deferred_ranges: Iterable[FileRange]) -> None:
        """Run `tasks` in parallel. Chunks in `deferred_ranges`, which the caller writes later, are not flushed."""
        for file_range in [*deferred_ranges, *(file_range for _, file_range in tasks)]:
            for chunk_index in get_chunk_indexes(file_range):
                self.pending_range_counts[chunk_index] += 1
        self.ctx.threads.run_indexed(lambda index: self.run_task(*tasks[index]), len(tasks))

    def run_task(self, write_range: Callable[[], object], file_range: FileRange) -> None:
        write_range()
        for chunk_index in get_chunk_indexes(file_range):
            with self.lock:
                self.pending_range_counts[chunk_index] -= 1
                is_complete = not self.pending_range_counts[chunk_index]
            if is_complete:
                self.flush_chunk(chunk_index)

    def flush_chunk(self, chunk_index: int) -> None:
        """Hash a complete chunk. Also write and free it, unless it holds the header or the file is not seekable."""
        options, offset = self.ctx.options, chunk_index * CHUNK_SIZE
        contents = self.hashed_contents[offset : offset + CHUNK_SIZE]
        if options.adhoc_codesign or options.emit_uuid:
            page_size = PAGE_SIZE if options.adhoc_codesign else CHUNK_SIZE
            self.chunk_hashes[chunk_index] = hash_pages(self.sha256, contents, page_size)
        self.unflushed_chunks.remove(chunk_index)
        if self.is_seekable and chunk_index not in self.header_chunks:
            self.write_to_file(offset, contents)
            if len(contents) == CHUNK_SIZE:
                self.mapping.madvise(DISCARD_ADVICE, offset, CHUNK_SIZE)

    def write_to_file(self, offset: int, contents: memoryview) -> None:
        while contents:
            written_size = os.pwrite(self.file.fileno(), contents[:MAX_WRITE_SIZE], offset)
            offset, contents = offset + written_size, contents[written_size:]

    def finish_file(self) -> None:
        """Flush the remaining chunks. Then write the header and the signature, which depend on all the hashes."""
        remaining_chunks = sorted(self.unflushed_chunks)
        self.ctx.threads.run_indexed(lambda index: self.flush_chunk(remaining_chunks[index]), len(remaining_chunks))
        self.write_uuid_and_signature()
        if self.is_seekable:
            self.write_to_file(0, self.hashed_contents[: len(self.header_chunks) * CHUNK_SIZE])
            self.write_to_file(self.code_limit, self.image[self.code_limit :])
        else:
            self.file.write(self.image)

    def write_uuid_and_signature(self) -> None:
        options, hashes = self.ctx.options, b"".join(self.chunk_hashes)
        if options.emit_uuid:
            self.linkedit.uuid = compute_uuid(self.sha256, os.urandom(UUID_SIZE) if options.random_uuid else hashes)
            header_size = self.write_header()
            if options.adhoc_codesign:  # the signature covers the UUID, so the pages of the header are hashed again
                header_pages = self.hashed_contents[: header_size + -header_size % PAGE_SIZE]
                header_hashes = hash_pages(self.sha256, header_pages, PAGE_SIZE)
                hashes = header_hashes + hashes[len(header_hashes) :]
        if options.adhoc_codesign:
            self.image[self.code_limit :] = encode_signature(self.ctx, self.linkedit.layout, self.code_limit, hashes)
