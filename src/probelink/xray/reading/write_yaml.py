"""Writes events as an LLVM YAML log. That format cannot represent resumed calls."""

from collections.abc import Callable, Iterable, Iterator

import cython

from probelink.columns.types import i64
from probelink.formats.xray_log.base import CONSTANT_TSC, NONSTOP_TSC, FileHeader, LogReader
from probelink.formats.xray_log.events import RESUME, TYPED_EVENT, Events, has_argument, has_payload
from probelink.formats.xray_log.yaml_text import EVENT_KIND_NAMES, format_boolean, quote_scalar
from probelink.xray.reading.output import OutputBuffer, StringCache, cache_literals, write_decimal, write_string

# Indexes in LITERALS
RECORD_START = 0
ARGUMENTS_START = 1
ARGUMENTS_END = 2
CPU_KEY = 3
DATA_KEY = 4
EMPTY_DATA_AND_RECORD_END = 5
LITERALS = (b"  - { type: ", b"args: [ ", b" ], ", b"cpu: ", b", data: ", b"'' }\n")
MAX_FIXED_SIZE = 256  # an upper bound on the size of one record's literals, kind and integers


@cython.final
@cython.cclass
class YamlWriter:
    output: OutputBuffer
    literals: StringCache
    kind_strings: StringCache
    function_strings: StringCache
    thread_strings: StringCache

    def __init__(self, function_strings: StringCache, thread_strings: StringCache) -> None:
        self.output = OutputBuffer()
        self.literals = cache_literals(*LITERALS)
        self.kind_strings = cache_literals(*[f"{name}, tsc: ".encode() for name in EVENT_KIND_NAMES])
        self.function_strings = function_strings
        self.thread_strings = thread_strings

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_record_prefix(self, events: Events, row: i64) -> None:
        """Write the record for `row`, up to the value of its `data` key."""
        write_string(self.output, self.literals, RECORD_START)
        write_decimal(self.output, events.event_type[row] if events.kind[row] == TYPED_EVENT else 0)
        write_string(self.output, self.function_strings, events.function_index[row])
        if has_argument(events, row):
            write_string(self.output, self.literals, ARGUMENTS_START)
            write_decimal(self.output, events.operand[row])
            write_string(self.output, self.literals, ARGUMENTS_END)
        write_string(self.output, self.literals, CPU_KEY)
        write_decimal(self.output, events.cpu[row])
        write_string(self.output, self.thread_strings, events.thread_index[row])
        write_string(self.output, self.kind_strings, events.kind[row])
        write_decimal(self.output, events.ticks[row])
        write_string(self.output, self.literals, DATA_KEY)

    def write_records(self, events: Events, row: i64) -> i64:
        """Replace `output` with the records of `events` from `row`, stopping where a payload must be written.

        Return the row of that payload, or `events.count` if there is none.
        """
        max_record_size = MAX_FIXED_SIZE + self.function_strings.max_size + self.thread_strings.max_size
        self.output.reset(events.count * max_record_size)
        with cython.nogil:
            while row < events.count:
                if events.kind[row] < RESUME:
                    self.write_record_prefix(events, row)
                    if has_payload(events.kind[row]):
                        break
                    write_string(self.output, self.literals, EMPTY_DATA_AND_RECORD_END)
                row += 1
        return row


def format_header(header: FileHeader) -> str:
    fields = {
        "version": header.version,
        "type": header.mode,
        "constant-tsc": format_boolean(header.flags & CONSTANT_TSC != 0),
        "nonstop-tsc": format_boolean(header.flags & NONSTOP_TSC != 0),
        "cycle-frequency": header.frequency,
    }
    return "header:\n" + "".join(f"  {key + ':':<17}{value}\n" for key, value in fields.items())


def encode_yaml_log(
    log: LogReader, batches: Iterable[Events], get_name: Callable[[int], str]
) -> Iterator[bytes | memoryview]:
    """Yield the chunks of a YAML log that contains `batches`. `get_name` returns the name for a function index."""

    def format_function_fields(function_index: int) -> bytes:
        function_id, name = log.get_function_id(function_index), quote_scalar(get_name(function_index))
        return f", func-id: {function_id}, function: {name}, ".encode()

    def format_thread_fields(thread_index: int) -> bytes:
        process_id = log.get_process_id(thread_index)
        process_field = f"process: {process_id}, " if process_id else ""
        return f", thread: {log.get_thread_id(thread_index)}, {process_field}kind: ".encode()

    writer = YamlWriter(StringCache(format_function_fields), StringCache(format_thread_fields))
    yield f"---\n{format_header(log.header)}records:\n".encode()
    for events in batches:
        writer.function_strings.extend_to(log.functions.count)
        writer.thread_strings.extend_to(log.threads.count)
        row = writer.write_records(events, 0)
        while row < events.count:
            yield writer.output.get_contents()
            yield quote_scalar(log.read_payload(events, row).decode(errors="surrogateescape")).encode() + b" }\n"
            row = writer.write_records(events, row + 1)
        yield writer.output.get_contents()
    yield b"...\n"
