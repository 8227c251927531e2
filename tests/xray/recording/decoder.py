"""A reference decoder for the record format in docs/xray-log.md.

It shares no code with probelink's kernels, and gets the function names from llvm-nm.
"""

import struct
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from probelink.formats import xray_log
from testkit.tools import get_llvm_tool, run

MAX_CALL_PATH_LENGTH = 20


class Event(NamedTuple):
    kind: str  # "enter", "exit", "unwind", "tail_call" or "payload"
    function_name: str | None  # None for a payload event
    ticks: int
    value: object  # the logged argument of an entry, or the (event type, bytes) pair of a payload event


@dataclass
class Stream:
    """The decoded records of one thread."""

    pid: int
    tid: int
    ticks: int
    next_serial: int
    stack: list
    initial_stack: tuple  # the calls that were active before the stream's first record
    path_counts: Counter = field(default_factory=Counter)  # the key is a call path, such as "main outer inner"
    events: list = field(default_factory=list)


@cache
def read_function_names(path, build_id):
    """Return the symbol names of the binary at `path` in function ID order. `build_id` is part of the cache key."""
    nm_output = run(get_llvm_tool("llvm-nm"), "--defined-only", path).stdout
    symbols = [line.split(maxsplit=2) for line in nm_output.splitlines()]
    name_by_address = {
        int(address, 16): name
        for address, symbol_type, name in symbols
        if symbol_type in "tTwW" and name[0] not in "$."
    }
    with open(path, "rb") as file:
        elf = ELFFile(file)
        word_size, section = elf.elfclass // 8, elf.get_section_by_name("xray_instr_map")
        # An entry has four words. The second is the function's address, relative to the address of that word.
        entries = struct.iter_unpack({4: "<4xi8x", 8: "<8xq16x"}[word_size], section.data())
        addresses = [
            section["sh_addr"] + (4 * index + 1) * word_size + offset for index, (offset,) in enumerate(entries)
        ]
    return [name_by_address[address] for address, _ in groupby(addresses)]


class Trace:
    """A fully decoded log."""

    def __init__(self, path):
        with open(path, "rb") as file:
            self.header, self.binaries, self.chunks, self.truncated = xray_log.read_log(file.fileno())
            log_bytes = file.read()
        self.function_names = {0: "?"}
        for binary in self.binaries:
            names = read_function_names(binary.path, binary.build_id)
            self.function_names.update(enumerate(names, binary.first_function))
        stream_by_id = {}
        for chunk in self.chunks:
            if chunk.stream not in stream_by_id:
                stream_by_id[chunk.stream] = self.create_stream(chunk, log_bytes)
            stream = stream_by_id[chunk.stream]
            assert (chunk.serial, chunk.depth) == (stream.next_serial, len(stream.stack))
            stream.next_serial, stream.ticks = chunk.serial + 1, chunk.ticks
            self.decode_records(stream, iter(memoryview(log_bytes)[chunk.start : chunk.end].cast("I")))
        self.streams = list(stream_by_id.values())
        self.path_counts = sum((stream.path_counts for stream in self.streams), Counter())
        self.events = [event for stream in self.streams for event in stream.events]
        self.entry_counts = Counter(event.function_name for event in self.events if event.kind == "enter")
        self.exit_counts = Counter(event.function_name for event in self.events if event.kind == "exit")

    def create_stream(self, first_chunk, log_bytes):
        listed_count = first_chunk.listed
        function_numbers = struct.unpack_from(f"<{listed_count}I", log_bytes, first_chunk.start - 4 * listed_count)
        stack = [self.function_names[number] for number in function_numbers]
        stack += ["?"] * (first_chunk.depth - listed_count)
        return Stream(first_chunk.pid, first_chunk.tid, first_chunk.ticks, first_chunk.serial, stack, tuple(stack))

    def decode_records(self, stream, words):
        """Append the events in `words`, an iterator over the 32-bit words of one chunk, to `stream`."""

        def read_u64():
            return next(words) | next(words) << 32

        def add_event(kind, function_name, value=None):
            stream.events.append(Event(kind, function_name, stream.ticks, value))

        def enter_function(function_number, argument=None):
            stream.stack.append(self.function_names[function_number])
            stream.path_counts[" ".join(stream.stack[:MAX_CALL_PATH_LENGTH])] += 1
            add_event("enter", stream.stack[-1], argument)

        for word in words:
            tag, operand = word & 15, word >> 4
            if word & 1:
                stream.ticks += ((word >> 16) - stream.ticks) & 0xFFFF
                enter_function(word >> 1 & 0x7FFF)
            elif word == xray_log.CLOCK_WORD:
                stream.ticks = read_u64()
            elif tag == xray_log.TAG_CONTROL:
                return
            elif tag == xray_log.TAG_UNWIND:
                for _ in range(operand):
                    add_event("unwind", stream.stack.pop())
            else:
                stream.ticks += (operand - stream.ticks) & xray_log.STAMP_MASK
                if tag == xray_log.TAG_EXIT:
                    add_event("exit", stream.stack.pop())
                elif tag == xray_log.TAG_LEAVING:
                    add_event("tail_call", stream.stack[-1])
                elif tag in (xray_log.TAG_ENTER, xray_log.TAG_ENTER_ARGUMENT):
                    enter_function(next(words), read_u64() if tag == xray_log.TAG_ENTER_ARGUMENT else None)
                else:
                    payload_size = next(words)
                    event_type = read_u64() if tag == xray_log.TAG_TYPED else None
                    payload = b"".join(next(words).to_bytes(4, "little") for _ in range(0, payload_size, 4))
                    add_event("payload", None, (event_type, payload[:payload_size]))

    def get_call_duration(self, function_name):
        """Return the duration of the first call to `function_name`, in seconds."""
        start_ticks, end_ticks = [
            event.ticks for event in self.events if event.function_name == function_name and event.kind != "tail_call"
        ][:2]
        return (end_ticks - start_ticks) / self.header.ticks_per_second
