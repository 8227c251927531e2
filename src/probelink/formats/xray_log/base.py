"""The base class of the XRay log readers, and the file header of LLVM's binary logs."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from struct import Struct

from probelink.columns.pair_table import PairTable
from probelink.columns.types import MASK32
from probelink.errors import FormatError
from probelink.formats import xray_log
from probelink.formats.xray_log.events import BATCH_SIZE, Events
from probelink.named_tuples import NamedTuple

FILE_HEADER = Struct("<HHIQ16x")  # the fields of `FileHeader`, then 16 bytes that depend on the mode
MODE_BASIC = 0
MODE_FDR = 1
CONSTANT_TSC = 1  # the bits of `FileHeader.flags`
NONSTOP_TSC = 2
MAX_FREQUENCY = 10**12
SIGNATURE_SEARCH_SIZE = (
    4096  # the number of leading bytes to search, because comments may precede the header of a YAML log
)

# A run is a part of a log that can be decoded independently. It takes a buffer from its argument for each batch, fills
# the buffer and yields it. No event of a batch is earlier than the last event of the previous batch.
type Run = Callable[[Iterator[Events]], Iterator[Events]]


class FileHeader(NamedTuple):
    """The header of an LLVM log."""

    version: int
    mode: int
    flags: int
    frequency: int  # in ticks per second, or 0 if unknown


class LogFile:
    """A log file. It is read with `pread` instead of being mapped, so that a large log does not become resident."""

    descriptor = -1

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError("not a regular file")
        self.size = status.st_size

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""
        return os.pread(self.descriptor, max(0, min(size, self.size - offset)), min(offset, self.size))

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from `offset`, and return the number of bytes read."""
        return min(os.preadv(self.descriptor, [buffer], offset), self.size - offset)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # `close` is bound as a default because module globals may be cleared first at interpreter shutdown.
        if self.descriptor >= 0:
            close(self.descriptor)


class LogReader(ABC):
    """Decodes a log into batches of events. Functions and threads are indexed from 0 in decoding order."""

    is_native = False  # True for probelink's format, in which the runtime has matched each exit with its entry

    def __init__(self, file: LogFile, header: FileHeader) -> None:
        if header.frequency > MAX_FREQUENCY:
            raise FormatError(f"the cycle frequency {header.frequency} exceeds the maximum of {MAX_FREQUENCY}")
        self.file = file
        self.header = header
        self.functions = PairTable()  # each key is (0, function id)
        # Each key is (thread id, process id). The upper 32 bits of the latter distinguish reused thread ids.
        self.threads = PairTable()
        self.binaries: list[xray_log.Binary] = []
        self.warnings: list[str] = []

    @abstractmethod
    def list_runs(self) -> list[Run]:
        """Return the log's runs. Reading them in sequence yields each thread's events in order."""

    def read_batches(self, buffers: Iterator[Events]) -> Generator[Events]:
        for run in self.list_runs():
            yield from run(buffers)

    def start_batch(self, buffers: Iterator[Events]) -> Events:
        """Return the next of `buffers`, cleared, and reserve indexes for a batch of new functions and threads."""
        self.functions.reserve(BATCH_SIZE)
        self.threads.reserve(BATCH_SIZE)
        events = next(buffers)
        events.count = 0
        return events

    def get_function_id(self, function_index: int) -> int:
        """Return the function id that the log uses for the function at `function_index`."""
        return self.functions.get_pair(function_index)[1]

    def get_process_id(self, thread_index: int) -> int:
        """Return the process id of the thread at `thread_index`."""
        return self.threads.get_pair(thread_index)[1] & MASK32

    def get_thread_id(self, thread_index: int) -> int:
        """Return the thread id of the thread at `thread_index`."""
        return self.threads.get_pair(thread_index)[0]

    def read_payload(self, events: Events, row: int) -> bytes:
        """Return the payload of the custom or typed event in `row`."""
        return self.file.read(events.operand[row], events.operand_size[row])

    def add_warning(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def report_truncation(self) -> None:
        self.add_warning("the log is truncated: the results cover only the events before the end of the file")


def read_file_header(file: LogFile) -> FileHeader:
    return FileHeader(*FILE_HEADER.unpack(file.read(0, FILE_HEADER.size)))
