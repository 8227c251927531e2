"""The format of the logs that `probelink xray record` writes, which docs/xray-log.md specifies.

This module parses the log header, the binary table and the chunk headers. Kernels decode the records in each chunk,
using the constants below. xray/runtime/log.h defines the same format for the runtime.
"""

import os
import struct
from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.named_tuples import NamedTuple

__all__ = [
    "BINARIES_OFFSET",
    "BINARY",
    "BLOCK_SIZE",
    "CHUNK",
    "CHUNKS_OFFSET",
    "CHUNK_MAGIC",
    "CLOCK_COUNTER",
    "CLOCK_MONOTONIC",
    "CLOCK_NONE",
    "CLOCK_WORD",
    "HEADER",
    "MAGIC",
    "NANOSECONDS",
    "OPERAND_SHIFT",
    "RING_CHUNK_SIZE",
    "SHORT_ENTER",
    "SHORT_FUNCTION_MASK",
    "SHORT_FUNCTION_SHIFT",
    "SHORT_STAMP_MASK",
    "SHORT_STAMP_SHIFT",
    "STAMP_MASK",
    "TAG_CONTROL",
    "TAG_CUSTOM",
    "TAG_ENTER",
    "TAG_ENTER_ARGUMENT",
    "TAG_EXIT",
    "TAG_LEAVING",
    "TAG_MASK",
    "TAG_TYPED",
    "TAG_UNWIND",
    "UNKNOWN_FUNCTION",
    "VERSION",
    "WORD_SIZE",
    "Binary",
    "Chunk",
    "Header",
    "Log",
    "read_binaries",
    "read_header",
    "read_log",
]

MAGIC = b"PLNKXRAY"
VERSION = 1

# A record is one 32-bit word, which is followed by additional words for some tags. A "stamp" is a timestamp that is
# truncated to its low bits. A word with bit 0 set is a short entry record: a function number and a 16-bit stamp.
SHORT_ENTER = 1
SHORT_FUNCTION_SHIFT = 1
SHORT_FUNCTION_MASK = 0x7FFF
SHORT_STAMP_SHIFT = 16
SHORT_STAMP_MASK = 0xFFFF

# A word with bit 0 clear has a tag and an operand. The operand is a 28-bit stamp, except in TAG_CONTROL and TAG_UNWIND.
TAG_MASK = 0xF
OPERAND_SHIFT = 4
STAMP_MASK = 0xFFFFFFF
TAG_CONTROL = 0  # terminates the chunk's records, unless the word is CLOCK_WORD
TAG_EXIT = 2
TAG_UNWIND = 4  # the operand is the number of frames to pop, at the timestamp of the previous record
TAG_LEAVING = 6  # a tail call; it advances the clock and does not change the call stack
TAG_ENTER = 8  # followed by the function number
TAG_ENTER_ARGUMENT = 10  # followed by the function number and the 64-bit argument
TAG_CUSTOM = 12  # followed by the payload size in bytes and the payload, padded to a word boundary
TAG_TYPED = 14  # followed by the payload size in bytes, the 64-bit type and the payload, padded to a word boundary
CLOCK_WORD = 0x10  # followed by the 64-bit tick count

UNKNOWN_FUNCTION = 0
WORD_SIZE = 4
BLOCK_SIZE = 4096  # the alignment of a chunk's file offset and size
BINARIES_OFFSET = 256
CHUNKS_OFFSET = 256 * 1024
RING_CHUNK_SIZE = 32 * 1024
CHUNK_MAGIC = 0x4B4E4843  # "CHNK"

CLOCK_NONE, CLOCK_COUNTER, CLOCK_MONOTONIC = range(3)
NANOSECONDS = 10**9

HEADER = struct.Struct("<8sIIQQQQQIIIIIIQQI")
BINARY = struct.Struct("<IIIIHHI32s")
CHUNK = struct.Struct("<IIQQQIIIIII")


class Header(NamedTuple):
    """The log header. The defaults describe an empty log."""

    magic: bytes = MAGIC
    version: int = VERSION
    clock: int = CLOCK_NONE
    ticks_per_second: int = NANOSECONDS
    start_ticks: int = 0
    start_time: int = 0  # the Unix time at `start_ticks`, in nanoseconds
    allocated: int = 0  # the total size of all chunk allocations, including the reuse of ring buffer chunks
    lost_events: int = 0
    error: int = 0  # the errno of the first failure that caused `lost_events`
    ring_chunks: int = 0  # the number of chunks in the ring buffer, or 0 if the log is unbounded
    binaries_size: int = 0
    function_count: int = 0
    refused_sleds: int = 0  # the number of sleds that the runtime could not patch
    lock: int = 0
    extent: int = 0  # a lower bound on the file size; a smaller file has been truncated
    start_monotonic: int = 0  # the value of CLOCK_MONOTONIC at `start_ticks`
    machine: int = 0  # the ELF e_machine of the process that selected the clock


class Binary(NamedTuple):
    """An instrumented executable or shared library.

    Its XRay function ID N has the function number `first_function + N - 1` in the log.
    """

    path: str
    build_id: bytes  # empty if the binary has no GNU build ID
    machine: int  # the ELF e_machine
    first_function: int
    function_count: int
    sled_count: int


class Chunk(NamedTuple):
    """Consecutive records of one thread, which begin at file offset `start` and end at or before `end`."""

    stream: int  # identifies the thread; unlike `tid`, it is never reused
    serial: int  # the zero-based index of this chunk in its stream
    pid: int
    tid: int
    ticks: int  # the clock value before the first record
    depth: int  # the call stack depth before the first record
    listed: int  # the number of outermost frames whose function numbers are stored in the words before `start`
    start: int
    end: int


class Log(NamedTuple):
    """The metadata of a log."""

    header: Header
    binaries: list[Binary]
    chunks: list[Chunk]  # in allocation order, so the chunks of each stream are in chronological order
    truncated: bool  # whether the file is shorter than its header or a chunk header specifies


class ScannedChunk(NamedTuple):
    """A result of `scan_chunks`. Instances sort in allocation order."""

    sequence: int
    chunk: Chunk
    is_truncated: bool  # whether the chunk extends past the end of the file


def read_header(buffer: memoryview) -> Header:
    """Parse and validate the log header at the start of `buffer`."""
    if (magic := bytes(buffer[: len(MAGIC)])) != MAGIC:
        raise FormatError(f"not a probelink XRay log: the magic number is {magic!r}, expected {MAGIC!r}")
    if len(buffer) < HEADER.size:
        raise FormatError(f"truncated log: file size {len(buffer)} is less than the header size {HEADER.size}")
    header = Header(*HEADER.unpack_from(buffer))
    if header.version != VERSION:
        raise FormatError(f"unsupported log version {header.version}: this probelink reads version {VERSION}")
    if not header.ticks_per_second:
        raise FormatError("corrupt log header: ticks_per_second is 0")
    return header


def read_binaries(buffer: memoryview, header: Header) -> Iterator[Binary]:
    """Yield the complete entries of the binary table. `buffer` contains the log from file offset 0."""
    offset = BINARIES_OFFSET
    table_end = min(BINARIES_OFFSET + header.binaries_size, CHUNKS_OFFSET, len(buffer))
    while offset + BINARY.size <= table_end:
        fields = BINARY.unpack_from(buffer, offset)
        entry_size, first_function, function_count, sled_count, machine, build_id_size, path_size, build_id = fields
        if entry_size < BINARY.size + path_size:
            raise FormatError(
                f"corrupt binary table entry at offset {offset}: "
                f"size {entry_size} is too small for path_size {path_size}"
            )
        if offset + entry_size > table_end:
            return
        path = os.fsdecode(bytes(buffer[offset + BINARY.size :][:path_size]))
        yield Binary(path, build_id[:build_id_size], machine, first_function, function_count, sled_count)
        offset += entry_size


def scan_chunks(descriptor: int, file_size: int) -> Iterator[ScannedChunk]:
    """Yield the chunks of the log that is open as `descriptor`, in file order."""
    offset = CHUNKS_OFFSET
    aligned_file_size = file_size - file_size % WORD_SIZE
    while offset + CHUNK.size <= file_size:
        fields = CHUNK.unpack(os.pread(descriptor, CHUNK.size, offset))
        magic, chunk_size, sequence, stream, ticks, serial, pid, tid, depth, listed_count, _owner = fields
        if magic != CHUNK_MAGIC:  # the thread that allocated this block terminated before it wrote the chunk header
            offset += BLOCK_SIZE
            continue
        records_start = offset + CHUNK.size + listed_count * WORD_SIZE
        chunk_end = offset + chunk_size
        if chunk_size % BLOCK_SIZE:
            raise FormatError(f"corrupt chunk at offset {offset}: size {chunk_size} is not a multiple of {BLOCK_SIZE}")
        if records_start > chunk_end or listed_count > depth:
            raise FormatError(
                f"corrupt chunk at offset {offset}: {listed_count} listed frames do not fit in size {chunk_size} "
                f"or exceed depth {depth}"
            )
        if records_start > file_size:
            return
        records_end = min(chunk_end, aligned_file_size)
        chunk = Chunk(stream, serial, pid, tid, ticks, depth, listed_count, records_start, records_end)
        yield ScannedChunk(sequence, chunk, chunk_end > file_size)
        offset = chunk_end


def read_log(descriptor: int) -> Log:
    """Read the header, the binary table and the chunk headers of the log that is open as `descriptor`.

    The file is read with `pread` instead of being mapped, so that a large log does not increase the resident set size.
    """
    file_size = os.fstat(descriptor).st_size
    log_metadata = memoryview(os.pread(descriptor, CHUNKS_OFFSET, 0))
    header = read_header(log_metadata)
    scanned_chunks = sorted(scan_chunks(descriptor, file_size))
    chunks = [scanned_chunk.chunk for scanned_chunk in scanned_chunks]
    is_truncated = file_size < max(CHUNKS_OFFSET, header.extent) or any(
        scanned_chunk.is_truncated for scanned_chunk in scanned_chunks
    )
    return Log(header, list(read_binaries(log_metadata, header)), chunks, is_truncated)
