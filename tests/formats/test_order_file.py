import pytest

from probelink.errors import ProbelinkError
from probelink.formats.order_file import read_order_file
from testkit.fuzzing import FUZZ_RUNS, corrupt_bytes

pytestmark = pytest.mark.quick

ORDER_FILE = """_main
arm64:_on_arm
x86_64:_on_intel
a.o:_helper
arm64:lib b.a(b.o):_helper
-[View draw:in:]
CSTR;0x1f
a.o:CSTR;12
"""


def parse_entries(tmp_path, contents, architecture="arm64"):
    """Return the (object name, symbol or string hash) pairs of an order file with `contents`."""
    (path := tmp_path / "app.order").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return [(entry.object_name, entry.symbol or entry.string_hash) for entry in read_order_file(path, architecture)]


def test_architecture_and_object_prefixes_are_parsed(tmp_path):
    assert parse_entries(tmp_path, ORDER_FILE) == [
        ("", "_main"),
        ("", "_on_arm"),
        ("a.o", "_helper"),
        ("lib b.a(b.o)", "_helper"),
        ("", "-[View draw:in:]"),
        ("", 31),
        ("a.o", 12),
    ]
    assert parse_entries(tmp_path, ORDER_FILE, "x86_64")[:3] == [("", "_main"), ("", "_on_intel"), ("a.o", "_helper")]
    assert parse_entries(tmp_path, "arm:_a\narmv7k:_b\narm64:_c", "armv7k") == [("", "_a"), ("", "_b")]


@pytest.mark.parametrize("line_ending", ["\r\n", "\r", " \t# comment\n\n  ", "\n# _main\n"])
def test_byte_order_mark_line_endings_whitespace_and_comments_are_ignored(tmp_path, line_ending):
    reformatted_text = "\ufeff" + ORDER_FILE.replace("\n", line_ending).replace(":_", ": _")
    assert parse_entries(tmp_path, reformatted_text) == parse_entries(tmp_path, ORDER_FILE)


def test_invalid_file_error_states_the_cause(tmp_path):
    with pytest.raises(ProbelinkError, match="UTF-16"):
        parse_entries(tmp_path, ORDER_FILE.encode("utf-16"))


def test_corrupt_file_parses_or_raises_an_error_with_its_path(tmp_path):
    for seed in range(FUZZ_RUNS):
        try:
            assert all(name != "" for _, name in parse_entries(tmp_path, corrupt_bytes(ORDER_FILE.encode(), seed)))
        except ProbelinkError as error:
            assert "app.order" in str(error)
