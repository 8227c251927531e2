"""Reads the temporal traces of an LLVM instrumentation profile, in the indexed or the text format."""

import itertools
from array import array
from collections import defaultdict, deque
from struct import Struct
lazy from collections.abc import Iterable, Iterator

from probelink.errors import ErrorContext, FormatError
from probelink.files import read_bytes, read_text
from probelink.formats.bounds import slice_checked, unpack_record
lazy from probelink.files import StrPath

INDEXED_MAGIC = b"\xfflprofi\x81"
# The 64-bit and 32-bit magic numbers, in both byte orders.
RAW_MAGICS = (b"\x81rforpl\xff", b"\x81Rforpl\xff", b"\xfflprofr\x81", b"\xfflprofR\x81")
FIRST_VERSION_WITH_TRACES = 10
MAX_VERSION = 13
VARIANT_TEMPORAL_PROF = 1 << 31

HEADER_PREFIX = Struct("<8sII")  # magic, version, variant flags
HEADER_OFFSETS = Struct("<16xQ16xQ")  # HashOffset and TemporalProfTracesOffset; the other fields are skipped
HASH_TABLE_HEADER = Struct("<QQ")  # bucket count, entry count
BUCKET_OFFSET = Struct("<Q")
BUCKET_HEADER = Struct("<H")  # entry count
ENTRY_HEADER = Struct("<QQQ")  # MD5 of the name, size of the name, size of the counter data
TRACE_TABLE_HEADER = Struct("<QQ")  # trace count, stream size
TRACE_HEADER = Struct("<QQ")  # weight, step count
MD5_SIZE = 8  # LLVM truncates the digest to 64 bits

TEXT_TRACES_FLAG = ":temporal_prof_traces"
MAX_INTEGER_DIGITS = 20  # the maximum number of decimal digits in a 64-bit value
UNNAMED_PREFIX = "<unnamed "  # starts the placeholder name for an MD5 that has no function record

type WeightedTrace = tuple[int, Iterable[str]]


class Profile:
    """Weighted traces, each of which lists functions in first-call order, as indexes into `names`."""

    def __init__(self, traces: Iterable[WeightedTrace]) -> None:
        """`traces` yields the weight and the function names of each trace."""
        name_indexes = defaultdict[str, int](itertools.count().__next__)
        self.weights: list[int] = []
        self.traces: list[array[int]] = []
        for weight, names in traces:
            self.weights.append(weight)
            self.traces.append(array("i", map(name_indexes.__getitem__, names)))
        self.names = list(name_indexes)


def read_profile(path: StrPath) -> Profile:
    """Read the profile at `path`. It is an error if no trace contains a function."""
    contents = memoryview(read_bytes(path))
    with ErrorContext(path):
        magic = bytes(contents[: len(INDEXED_MAGIC)])
        if magic in RAW_MAGICS:
            raise FormatError("this is a raw profile; merge it first: llvm-profdata merge -o app.profdata *.profraw")
        if not magic:
            raise FormatError("the profile is empty")
        is_indexed = magic == INDEXED_MAGIC
        if not is_indexed and b"\0" in bytes(contents[: HEADER_PREFIX.size]):
            raise FormatError(f"not an indexed profile or a UTF-8 text profile: the magic is {magic.hex(' ')}")
        profile = Profile(parse_indexed_traces(contents) if is_indexed else parse_text_traces(read_text(path)))
        if not profile.names:
            raise FormatError(
                "the profile has no temporal traces; "
                "build the program with `-fprofile-generate -mllvm -pgo-temporal-instrumentation` and run it again"
            )
        return profile


class FunctionNameTable(dict[int, str]):
    """Maps an MD5 to a function name, reading the profile's chained hash table on demand and skipping the counters."""

    def __init__(self, contents: memoryview, table_offset: int) -> None:
        self.contents = contents
        self.bucket_count, _ = unpack_record(HASH_TABLE_HEADER, contents, "the function table", table_offset)
        if self.bucket_count.bit_count() != 1:
            raise FormatError(f"corrupt: the function table's bucket count {self.bucket_count} is not a power of two")
        self.bucket_offsets = slice_checked(
            contents,
            table_offset + HASH_TABLE_HEADER.size,
            self.bucket_count * BUCKET_OFFSET.size,
            "the function table",
        )
        self.visited_offsets = {0}  # an empty bucket has offset 0
        self.bytes_read = 0  # can exceed the file size only if records overlap

    def __missing__(self, md5: int) -> str:
        (offset,) = BUCKET_OFFSET.unpack_from(self.bucket_offsets, md5 % self.bucket_count * BUCKET_OFFSET.size)
        if offset not in self.visited_offsets:
            self.visited_offsets.add(offset)
            self.read_bucket(offset)
        return self.setdefault(md5, f"{UNNAMED_PREFIX}{md5:#018x}>")

    def read_bucket(self, bucket_offset: int) -> None:
        (entry_count,) = unpack_record(BUCKET_HEADER, self.contents, "a function record", bucket_offset)
        offset = bucket_offset + BUCKET_HEADER.size
        for _ in range(entry_count):
            md5, name_size, counters_size = unpack_record(ENTRY_HEADER, self.contents, "a function record", offset)
            name = slice_checked(self.contents, offset + ENTRY_HEADER.size, name_size, "a function's name")
            self[md5] = str(name, "utf-8", "surrogateescape")
            offset += ENTRY_HEADER.size + name_size + counters_size
            self.bytes_read += ENTRY_HEADER.size + name_size
            if self.bytes_read > len(self.contents):
                raise FormatError(
                    f"corrupt: function records overlap: after the bucket at offset {bucket_offset:#x}, "
                    f"their total size {self.bytes_read} exceeds the file size {len(self.contents)}"
                )


def parse_indexed_traces(contents: memoryview) -> Iterator[WeightedTrace]:
    _, version, variant_flags = unpack_record(HEADER_PREFIX, contents, "the profile's header")
    if not 0 < version <= MAX_VERSION:
        raise FormatError(
            f"unknown indexed profile version {version} (the latest supported version is {MAX_VERSION}); "
            "convert it with `llvm-profdata merge --text`"
        )
    if version < FIRST_VERSION_WITH_TRACES or not variant_flags & VARIANT_TEMPORAL_PROF:
        return
    hash_table_offset, offset = unpack_record(HEADER_OFFSETS, contents, "the profile's header", HEADER_PREFIX.size)
    name_table = FunctionNameTable(contents, hash_table_offset)
    trace_count, _ = unpack_record(TRACE_TABLE_HEADER, contents, "the trace table", offset)
    offset += TRACE_TABLE_HEADER.size
    for _ in range(trace_count):
        weight, step_count = unpack_record(TRACE_HEADER, contents, "a trace", offset)
        name_hashes = slice_checked(contents, offset + TRACE_HEADER.size, step_count * MD5_SIZE, "a trace")
        yield weight, map(name_table.__getitem__, name_hashes.cast("Q"))
        offset += TRACE_HEADER.size + len(name_hashes)


def parse_text_traces(text: str) -> Iterator[WeightedTrace]:
    numbered_lines = enumerate(map(str.strip, text.split("\n")), 1)
    lines = deque((line_number, line) for line_number, line in numbered_lines if line and not line.startswith("#"))
    while lines and lines.popleft()[1].lower() != TEXT_TRACES_FLAG:
        pass
    if not lines:
        return

    def consume_integer(field_name: str) -> int:
        if not lines:
            raise FormatError(f"truncated: the profile ends before {field_name}")
        line_number, line = lines.popleft()
        if not is_unsigned_integer(line):
            raise FormatError(f"line {line_number}: expected {field_name}, found {line[:40]!r}")
        return int(line)

    trace_count = consume_integer("the number of traces")
    consume_integer("the stream size")
    for trace_number in range(1, trace_count + 1):
        weight = consume_integer(f"the weight of trace {trace_number} of {trace_count}")
        # An empty trace is a blank line, which was filtered out, so the next line is then the next trace's weight.
        name_list = lines.popleft()[1] if lines and not is_unsigned_integer(lines[0][1]) else ""
        yield weight, filter(None, map(str.strip, name_list.split(",")))


def is_unsigned_integer(line: str) -> bool:
    return line.isascii() and line.isdigit() and len(line) <= MAX_INTEGER_DIGITS
