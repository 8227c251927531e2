"""Writes a directory as a tar file whose bytes depend only on the names, the contents and the executable bits."""

import gzip
import lzma
import stat
import tarfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

TOP_DIRECTORY = "probelink"
MODIFICATION_TIME = 315_532_800  # 1980-01-01, since some tools reject earlier times
COMPRESSORS_BY_SUFFIX: dict[str, Callable[[BinaryIO], AbstractContextManager[Any]]] = {
    ".tar": nullcontext,
    ".tar.gz": lambda file: gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0),
    ".tar.xz": partial(lzma.LZMAFile, mode="wb"),
}


def find_suffix(path: Path) -> str | None:
    return next(filter(path.name.endswith, COMPRESSORS_BY_SUFFIX), None)


def normalize_member(member: tarfile.TarInfo) -> tarfile.TarInfo:
    mode = 0o755 if member.mode & stat.S_IXUSR else 0o644
    return member.replace(mtime=MODIFICATION_TIME, mode=mode, uid=0, gid=0, uname="", gname="", deep=False)


def write_tar(directory: Path, output_path: Path, suffix: str) -> None:
    """Write `directory` to `output_path` with the compression for `suffix`, and replace the file atomically."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = output_path.with_name(f".{output_path.name}.partial")
    try:
        with (
            temporary_path.open("wb") as file,
            COMPRESSORS_BY_SUFFIX[suffix](file) as stream,
            tarfile.open(fileobj=stream, mode="w", dereference=True) as archive,
        ):
            archive.add(directory, TOP_DIRECTORY, filter=normalize_member)  # this sorts each directory's entries
        temporary_path.replace(output_path)
    finally:
        temporary_path.unlink(missing_ok=True)
