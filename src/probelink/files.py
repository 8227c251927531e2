"""File input and atomic file output, shared by all commands."""

import _thread  # importing `threading` would add over 2 ms to every link
import mmap
import os
import stat
import sys
lazy from collections.abc import Iterable
lazy from typing import BinaryIO

from probelink.errors import ErrorContext, ProbelinkError

type StrPath = str | os.PathLike[str]

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
STANDARD_OUTPUT = "-"  # the output path that means standard output
STANDARD_OUTPUT_DESCRIPTOR = 1
DESCRIPTOR_DIRECTORY = "/proc/self/fd"
MAX_SYMLINK_DEPTH = 40  # the limit in Linux


def get_stem(path: str) -> str:
    """Return the file name of `path` up to its first dot, such as `libz` for `/usr/lib/libz.1.dylib`."""
    return os.path.basename(path).partition(".")[0]


def map_file(path: StrPath) -> memoryview:
    """Return a read-only view of the file at `path`. If the file is truncated later, a read can raise SIGBUS."""
    with ErrorContext(path), open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:  # an empty file or a pipe cannot be mapped
            return memoryview(file.read())
        # By default, a mapping keeps a descriptor open, and macOS allows a process only 256.
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))


def read_bytes(path: StrPath) -> bytes:
    with ErrorContext(path), open(path, "rb") as file:
        return file.read()


def read_text(path: StrPath) -> str:
    """Return the text of the UTF-8 file at `path`, without a byte order mark and with normalized line endings.

    Invalid bytes are decoded as surrogate escapes, so `os.fsencode` restores them.
    """
    contents = read_bytes(path)
    if (nul_offset := contents.find(b"\0")) >= 0:
        raise ProbelinkError(f"{path}: not UTF-8 text: NUL byte at offset {nul_offset}; it may be binary or UTF-16")
    return os.fsdecode(contents.removeprefix(BYTE_ORDER_MARK)).replace("\r\n", "\n").replace("\r", "\n")


def get_working_directory() -> str:
    with ErrorContext("cannot determine the working directory"):
        return os.getcwd()


def check_not_overwritten(input_paths: Iterable[StrPath], output_path: StrPath) -> None:
    """Raise ProbelinkError if `output_path` is the same regular file as one of `input_paths`."""
    is_file = output_path != STANDARD_OUTPUT and os.path.isfile(output_path)
    if is_file and any(os.path.isfile(path) and os.path.samefile(path, output_path) for path in input_paths):
        raise ProbelinkError(f"{output_path}: the output file is also an input, and would be overwritten")


def print_report(lines: Iterable[str]) -> None:
    """Print `lines` to standard output, with an escape sequence for each character that the stream cannot encode."""
    text = "".join([f"{line}\n" for line in lines])
    with ErrorContext("cannot write to standard output"):
        try:
            print(text, end="", flush=True)
        except UnicodeEncodeError as error:
            print(text.encode(error.encoding, "backslashreplace").decode(error.encoding), end="", flush=True)


def find_named_descriptor(path: str) -> int | None:
    """Return the open descriptor that `path` names, as `-`, /dev/stdout and /dev/fd/3 do, or None."""
    if path == STANDARD_OUTPUT:
        return STANDARD_OUTPUT_DESCRIPTOR
    for _ in range(MAX_SYMLINK_DEPTH):
        directory, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(directory) == os.path.realpath("/dev/fd"):
            return int(name) if os.path.exists(path) else None
        if not os.path.islink(path):
            break
        path = os.path.join(directory, os.readlink(path))
    return None


class AtomicFile:
    """A context manager that opens a temporary file, and renames it to `path` if the block raises no exception.

    If `path` is a symbolic link to a regular file, `follow_symlink` selects whether the file or the link is replaced.
    A device, a pipe or an open descriptor is written in place, and a descriptor keeps its offset and its append mode.
    """

    def __init__(self, path: StrPath, *, executable: bool = False, follow_symlink: bool = True) -> None:
        self.path = os.fspath(path)
        self.mode = 0o777 if executable else 0o666
        self.target_path = os.path.realpath(self.path) if follow_symlink and os.path.islink(self.path) else self.path
        self.error_prefix = "cannot write to standard output" if path == STANDARD_OUTPUT else f"cannot write {path}"
        temporary_name = f".probelink-{os.getpid()}-{_thread.get_ident():x}-{id(self):x}"
        self.temporary_path = os.path.join(os.path.dirname(self.target_path), temporary_name)

    def __enter__(self) -> BinaryIO:
        with ErrorContext(self.error_prefix):
            named_descriptor = find_named_descriptor(self.path)
            is_special_file = os.path.exists(self.path) and not stat.S_ISREG(os.stat(self.path).st_mode)
            self.in_place = named_descriptor is not None or is_special_file
            self.tmpfile_descriptor = None if self.in_place else self.open_tmpfile()
            if self.tmpfile_descriptor is not None:
                self.file = open(self.tmpfile_descriptor, "wb", closefd=False)
            elif named_descriptor is not None:
                if sys.stdout:
                    sys.stdout.flush()  # what was printed earlier precedes the contents of the file
                self.file = open(named_descriptor, "wb", closefd=False)
            elif self.in_place:
                self.file = open(self.path, "wb")
            else:
                self.file = open(self.temporary_path, "xb", opener=self.open_descriptor)
        return self.file

    def open_descriptor(self, path: str, flags: int) -> int:
        return os.open(path, flags, self.mode)

    def open_tmpfile(self) -> int | None:
        """Return the descriptor of a new O_TMPFILE file in the target's directory, or None if that is unsupported.

        Such a file has no directory entry, so the system deletes it if the process is killed.
        """
        if not hasattr(os, "O_TMPFILE") or not os.path.isdir(DESCRIPTOR_DIRECTORY):
            return None
        try:
            return self.open_descriptor(os.path.dirname(self.target_path) or ".", os.O_TMPFILE | os.O_WRONLY)
        except OSError:
            return None

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with ErrorContext(self.error_prefix):
            try:
                self.close_file(is_complete=error is None)
                if isinstance(error, OSError):
                    raise error
                if error is None and not self.in_place:
                    os.replace(self.temporary_path, self.target_path)
            finally:
                if not self.in_place and os.path.lexists(self.temporary_path):
                    os.unlink(self.temporary_path)

    def close_file(self, *, is_complete: bool) -> None:
        """Close the file. If `is_complete`, first link an O_TMPFILE file to `temporary_path`."""
        descriptor = self.tmpfile_descriptor
        try:
            self.file.close()
            if is_complete and descriptor is not None:
                # `os.link` follows the symbolic link in /proc only if it is passed a directory descriptor.
                os.link(f"{DESCRIPTOR_DIRECTORY}/{descriptor}", self.temporary_path, src_dir_fd=descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)
