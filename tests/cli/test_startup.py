"""The loader that the link command uses for probelink's own modules."""

import os
import py_compile

import pytest

from probelink.cli.startup import CachedBytecodeLoader

pytestmark = pytest.mark.quick

MTIME = 1_700_000_000


def write_source(path, text, mtime=MTIME):
    path.write_text(text)
    os.utime(path, (mtime, mtime))


def load_value(path):
    namespace = {}
    exec(CachedBytecodeLoader("sample", str(path)).get_code("sample"), namespace)
    return namespace["value"]


@pytest.mark.parametrize(
    ("new_text", "new_mtime", "expected_value"),
    [("value = 2", MTIME, 1), ("value = 2", MTIME + 1, 2), ("value = 22", MTIME, 22)],
    ids=["same mtime and size", "new mtime", "new size"],
)
def test_bytecode_is_used_only_if_the_source_mtime_and_size_match(tmp_path, new_text, new_mtime, expected_value):
    path = tmp_path / "sample.py"
    write_source(path, "value = 1")
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    write_source(path, new_text, new_mtime)
    assert load_value(path) == expected_value


def test_a_source_without_bytecode_is_compiled(tmp_path):
    write_source(tmp_path / "sample.py", "value = 3")
    assert load_value(tmp_path / "sample.py") == 3


@pytest.mark.parametrize(("mode", "expected_value"), [("UNCHECKED_HASH", 1), ("CHECKED_HASH", 22)])
def test_only_unchecked_bytecode_is_used_after_any_change_of_the_source(tmp_path, mode, expected_value):
    path = tmp_path / "sample.py"
    write_source(path, "value = 1")
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode[mode])
    write_source(path, "value = 22", MTIME + 1)
    assert load_value(path) == expected_value
