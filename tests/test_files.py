"""Tests atomic file output and the check that an output does not overwrite an input."""

import errno
import os
import stat

import pytest

from probelink.errors import ProbelinkError
from probelink.files import AtomicFile, check_not_overwritten

pytestmark = pytest.mark.quick


@pytest.fixture(params=["O_TMPFILE", "named temporary file"])
def output_path(request, tmp_path, monkeypatch):
    """An existing output file, with and without system support for O_TMPFILE."""
    if request.param != "O_TMPFILE":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "output"
    path.write_bytes(b"old")
    return path


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_output_is_replaced_only_on_exit(output_path):
    with AtomicFile(output_path) as file:
        file.write(b"new")
        file.flush()
        assert output_path.read_bytes() == b"old"
    assert read_directory(output_path.parent) == {"output": b"new"}


def test_relative_path_is_created_in_working_directory(output_path, monkeypatch):
    monkeypatch.chdir(output_path.parent)
    with AtomicFile("created") as file:
        file.write(b"new")
    assert read_directory(output_path.parent) == {"output": b"old", "created": b"new"}


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_exception_preserves_previous_output(output_path, error_type):
    with pytest.raises(error_type), AtomicFile(output_path) as file:
        file.write(b"new")
        raise error_type
    assert file.closed
    assert read_directory(output_path.parent) == {"output": b"old"}


def test_write_error_includes_output_path(output_path):
    with pytest.raises(ProbelinkError) as exception_info, AtomicFile(output_path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert str(exception_info.value) == f"cannot write {output_path}: No space left on device"
    assert read_directory(output_path.parent) == {"output": b"old"}


def test_missing_directory_is_reported(tmp_path):
    with pytest.raises(ProbelinkError, match=r"cannot write .*missing/output: No such file or directory"):
        AtomicFile(tmp_path / "missing/output").__enter__()


@pytest.mark.parametrize(("executable", "expected_mode"), [(False, 0o640), (True, 0o750)])
def test_mode_respects_umask(output_path, executable, expected_mode):
    previous_umask = os.umask(0o027)
    try:
        with AtomicFile(output_path, executable=executable):
            pass
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(output_path.stat().st_mode) == expected_mode


def test_symbolic_link_target_is_replaced(output_path):
    link_path = output_path.with_name("link")
    link_path.symlink_to(output_path.name)
    with AtomicFile(link_path) as file:
        file.write(b"new")
    assert link_path.is_symlink() and output_path.read_bytes() == b"new"


def test_pipe_is_written_in_place(tmp_path):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    with open(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with AtomicFile(pipe_path) as file:
            file.write(b"new")
        assert reader.read() == b"new"
    assert pipe_path.is_fifo()


@pytest.mark.parametrize("output_name", ["input", "./input", "symbolic_link", "hard_link"])
def test_output_that_aliases_an_input_is_rejected(tmp_path, output_name):
    input_path = tmp_path / "input"
    input_path.touch()
    (tmp_path / "symbolic_link").symlink_to(input_path)
    (tmp_path / "hard_link").hardlink_to(input_path)
    with pytest.raises(ProbelinkError, match=f"{output_name}: the output file is also an input"):
        check_not_overwritten([tmp_path / "missing", input_path], f"{tmp_path}/{output_name}")


@pytest.mark.parametrize("output_name", ["identical_copy", "missing", "pipe"])
def test_distinct_missing_or_special_output_is_accepted(tmp_path, output_name):
    (tmp_path / "input").write_bytes(b"contents")
    (tmp_path / "identical_copy").write_bytes(b"contents")
    os.mkfifo(tmp_path / "pipe")
    check_not_overwritten([tmp_path / "input", tmp_path / "missing", tmp_path / "pipe"], tmp_path / output_name)
