"""Compares sorting, LEB128, interning and table growth with the results of plain Python."""

import importlib.util
import random
import struct
import sys
import zlib

import pytest

from probelink.columns.arrays import allocate_i64s
from probelink.columns.interner import KEYS_PER_THREAD, Interner, InternKeys
from probelink.columns.pair_table import INITIAL_CAPACITY, PairTable, ensure_length, intern_pair
from probelink.columns.sorting import MAX_INSERTION_SORT_ROWS, SortBuffer, sort_rows
from probelink.columns.table import MAX_ROWS, Table
from probelink.columns.threads import ThreadPool
from probelink.columns.types import MASK64, I32s, I64s, U8s
from probelink.errors import FormatError, ProbelinkError
from probelink.formats.dwarf import line_table
from testkit.tools import SOURCE_DIRECTORY

pytestmark = pytest.mark.quick

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
# Every value at which the size of a signed or unsigned LEB128 encoding changes, and the limits of the type.
BOUNDARY_VALUES = sorted(
    {sign * 2**exponent + delta for exponent in range(63) for sign in (1, -1) for delta in (-1, 0)}
    | {INT64_MIN, INT64_MAX}
)


def sort_range(rows, start, end):
    """Return the (key, item) tuples `rows` after `sort_rows` has sorted those from `start` to `end`."""
    buffer = SortBuffer(len(rows))
    for index, (key, item) in enumerate(rows):
        buffer.keys[index], buffer.items[index] = key, item
    sort_rows(buffer, start, end)
    return [(buffer.keys[index], buffer.items[index]) for index in range(len(rows))]


@pytest.mark.parametrize("row_count", [0, 1, MAX_INSERTION_SORT_ROWS, MAX_INSERTION_SORT_ROWS + 1, 1000])
def test_sort_is_stable(row_count):
    rng = random.Random(row_count)
    rows = [(rng.choice([INT64_MIN, -1, 0, 1, 2**40, INT64_MAX]), item) for item in range(row_count, 0, -1)]
    assert sort_range(rows, 0, row_count) == sorted(rows, key=lambda row: row[0])


def test_sort_changes_only_the_requested_range():
    rows = [(-item, item) for item in range(100)]
    assert sort_range(rows, 10, 90) == rows[:10] + sorted(rows[10:90]) + rows[90:]


def encode_uleb(value):
    byte_count = max(1, -(-value.bit_length() // 7))
    return encode_groups(value, byte_count)


def encode_sleb(value):
    byte_count = max(value, ~value).bit_length() // 7 + 1
    return encode_groups(value, byte_count)


def encode_groups(value, byte_count):
    """Return the low `byte_count` 7-bit groups of `value`, with the continuation bit set in all but the last."""
    groups = [value >> 7 * index & 0x7F for index in range(byte_count)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


@pytest.fixture
def leb128(monkeypatch):
    """The uncompiled `leb128` module. Python cannot call the C functions of the compiled one."""
    for name in ("unaligned", "leb128"):
        source_path = SOURCE_DIRECTORY / f"probelink/columns/{name}.py"
        spec = importlib.util.spec_from_file_location(f"probelink.columns.{name}", source_path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
    return module


def test_uleb_round_trips(leb128):
    for value in BOUNDARY_VALUES:
        expected, output_buffer = encode_uleb(value & MASK64), bytearray(16)
        assert output_buffer[3 : leb128.write_uleb(output_buffer, 3, value)] == expected
        assert leb128.get_uleb_size(value) == len(expected)
        cursor = leb128.Cursor(expected)
        assert (leb128.read_uleb(cursor), cursor.offset) == (value, len(expected))


def test_sleb_round_trips(leb128):
    for value in BOUNDARY_VALUES:
        expected, output_buffer = encode_sleb(value), bytearray(16)
        assert output_buffer[3 : leb128.write_sleb(output_buffer, 3, value)] == expected
        cursor = leb128.Cursor(expected)
        assert (leb128.read_sleb(cursor), cursor.offset) == (value, len(expected))


def decode_line_and_column(line_operand, column_operand):
    """Return the line and column of a DWARF 2 line program that has these SLEB128 and ULEB128 operands.

    This runs the LEB128 decoders as they are compiled into a kernel.
    """
    # minimum_instruction_length, default_is_stmt, line_base, line_range, opcode_base, standard_opcode_lengths
    header = bytes([1, 1, 0, 1, 10, 0, 1, 1, 1, 1, 0, 0, 0, 1])
    header += b"\0" + b"a.c\0\0\0\0" + b"\0"  # The directory list is empty, and the file list has one entry.
    program = bytes([line_table.DW_LNS_ADVANCE_LINE, *line_operand])
    program += bytes([line_table.DW_LNS_SET_COLUMN, *column_operand, line_table.DW_LNS_COPY])
    unit = struct.pack("<HI", 2, len(header)) + header + program
    _, line, column = line_table.find_first_lines(struct.pack("<I", len(unit)) + unit, b"", b"", [(0, 1)])[0]
    return line, column


def test_kernel_decodes_leb128():
    # The line register starts at 1. It must not overflow, and a row with line 0 is ignored.
    for value in set(BOUNDARY_VALUES) - {-1, INT64_MAX}:
        assert decode_line_and_column(encode_sleb(value), encode_uleb(value & MASK64)) == (1 + value, value)


def test_kernel_rejects_overlong_leb128():
    with pytest.raises(FormatError, match="longer than 10 bytes"):
        decode_line_and_column(b"\0", b"\x80" * 10 + b"\0")


def test_truncated_leb128_raises_eof_error(leb128):
    with pytest.raises(EOFError):
        leb128.read_uleb(leb128.Cursor(b"\x80\x80"))


def intern_strings(strings, compute_hash, thread_count=1, batch_count=1):
    """Intern `strings` in `batch_count` calls, and return the canonical row of each. The first string is row 1."""
    keys, offset = InternKeys(len(strings)), 0
    for string in strings:
        row = keys.extend(1)
        keys.start[row], keys.length[row], keys.hash[row] = offset, len(string), compute_hash(string)
        offset += len(string)
    interner = Interner(b"".join(strings) + b"\0", keys)
    batch_size = len(strings) // batch_count
    for first_row in range(1, keys.count, batch_size):
        interner.intern(first_row, min(first_row + batch_size, keys.count), ThreadPool(thread_count))
    return [keys.canonical_row[row] for row in range(1, keys.count)]


def find_first_rows(strings):
    first_rows = {}
    return [first_rows.setdefault(string, row) for row, string in enumerate(strings, 1)]


def generate_strings(string_count):
    """Return `string_count` strings of various lengths, including duplicates and empty strings."""
    rng = random.Random(string_count)
    return [b"%d" % rng.randrange(string_count // 8) * rng.randrange(8) for _ in range(string_count)]


@pytest.mark.parametrize(("thread_count", "batch_count"), [(1, 1), (3, 1), (1, 20)])
def test_interner_maps_each_key_to_its_first_occurrence(thread_count, batch_count):
    strings = generate_strings(3 * KEYS_PER_THREAD)
    actual = intern_strings(strings, lambda string: zlib.crc32(string) | 1, thread_count, batch_count)
    assert actual == find_first_rows(strings)


def test_interner_compares_bytes_when_all_hashes_collide():
    strings = generate_strings(400)
    assert intern_strings(strings, lambda string: 1) == find_first_rows(strings)


def test_interner_skips_rows_with_zero_hash():
    assert intern_strings([b"a", b"", b"a", b""], len) == [1, 0, 1, 0]


def test_pair_table_assigns_indexes_in_insertion_order_while_growing():
    rng, pairs, expected_indexes = random.Random(0), PairTable(), {}
    for _ in range(5000):
        pair = rng.choice(BOUNDARY_VALUES), rng.randrange(-4, 4)
        assert pairs.reserve(1) > pairs.count
        assert intern_pair(pairs, *pair) == expected_indexes.setdefault(pair, len(expected_indexes))
    assert pairs.count > 4 * INITIAL_CAPACITY
    assert [pairs.get_pair(index) for index in range(pairs.count)] == list(expected_indexes)


def test_ensure_length_copies_only_a_short_column():
    column = allocate_i64s(2)
    column[1] = -7
    assert ensure_length(column, 2) is column
    assert ensure_length(column, 5).tolist() == [0, -7, 0, 0, 0]


class SampleTable(Table):
    flags: U8s
    address: I64s
    alias: I32s

    def list_sparse_columns(self):
        return ("alias",)


def test_table_growth_preserves_dense_and_sparse_columns():
    table = SampleTable()
    expected = {"flags": [0], "address": [0], "alias": [0]}
    for row_count in (1, 10, 2000, 100_000, 200_000):  # The last two row counts use anonymous mappings.
        assert table.extend(row_count) == len(expected["flags"])
        for name, value in (("flags", 0xFF), ("address", INT64_MIN + row_count), ("alias", -row_count)):
            getattr(table, name)[table.count - 1] = value
            expected[name] += [0] * (row_count - 1) + [value]
    assert table.capacity >= table.count == len(expected["flags"])
    for name, values in expected.items():
        assert getattr(table, name).tolist() == values + [0] * (table.capacity - table.count)


def test_table_reserve_prevents_reallocation():
    table = SampleTable()
    table.reserve(5000)
    reserved_column = table.address
    assert table.extend(5000) == 1
    assert table.address is reserved_column


def test_table_rejects_too_many_rows():
    with pytest.raises(ProbelinkError, match="table SampleTable is limited to"):
        SampleTable().extend(MAX_ROWS)
