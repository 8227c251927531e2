"""Finds the undefined symbols in what a link does not use: other architectures, and other libraries in -L directories.

These files are read only for hints, so one that is unreadable or malformed is ignored.
"""

import os
lazy from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.files import get_stem
from probelink.formats.archive import AR_SIZE, AR_SIZE_SIZE, HEADER_SIZE, MAGIC, MAGIC_SIZE, Archive
from probelink.formats.macho.constants import MH_OBJECT
from probelink.formats.macho.dylib import pack_names, read_external_symbols, read_interface
from probelink.formats.macho.image import Image, is_macho
from probelink.formats.macho.universal import is_universal, read_slices
from probelink.formats.tbd.reader import is_stub, read_stub
from probelink.linker.arch.targets import TARGET_NAMES
lazy from probelink.formats.macho.interface import DylibInterface
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.files import InputFile

LIBRARY_SUFFIXES = ".tbd", ".dylib", ".a"
MAX_READ_SIZE = 64 << 20  # the total number of bytes that are read from files, which bounds the time of a failing link
MAX_STUB_SEARCHES = 32  # with more undefined symbols, parsing a stub is faster than searching its text for each
READ_ERRORS = FormatError, EOFError, OSError


class UnusedLibraries:
    """Each search returns the file that defines each name, for those of `names` that it finds."""

    def __init__(self, ctx: LinkContext, names: list[str]) -> None:
        self.ctx, self.names = ctx, set(map(os.fsencode, names))
        self.remaining_read_size = MAX_READ_SIZE

    def search_other_architectures(
        self, skipped_paths: list[str], files: list[InputFile]
    ) -> dict[str, tuple[str, str]]:
        """Search the files at `skipped_paths`, and `files`. The architecture follows the path in each result."""
        results: dict[str, tuple[str, str]] = {}
        inputs = [(path, self.read_library(path, reads_members=True)) for path in skipped_paths]
        for file in files:
            if file.universal_range or file.is_dylib:
                start, end = file.universal_range or (file.start, file.start + file.size)
                inputs.append((file.path, self.ctx.input_space.view[start:end]))
        for path, data in dict(inputs).items():
            for architecture, contents in self.iterate_architectures(data):
                if architecture != self.ctx.target.name:
                    results |= dict.fromkeys(self.find_names(contents, architecture), (path, architecture))
        return results

    def search_library_directories(self) -> dict[str, str]:
        """Search the libraries in the -L directories that the link has not opened."""
        results: dict[str, str] = {}
        for path in self.list_unused_libraries():
            data, architecture = self.read_library(path, reads_members=False), self.ctx.target.name
            if is_universal(data):
                data = dict(self.iterate_architectures(data)).get(architecture, data[:0])
            names = self.find_names(data, architecture)
            if names and self.has_target_architecture(path):
                results = dict.fromkeys(names, path) | results
        return results

    def list_unused_libraries(self) -> list[str]:
        """Return the paths of the libraries that are not inputs, and whose stems differ from that of the output."""
        output_path = self.ctx.options.output_path
        output_stem = get_stem(output_path) if output_path.endswith(LIBRARY_SUFFIXES) else ""
        used_paths = {os.path.realpath(file.path) for file in self.ctx.files if file.archive or file.is_dylib}
        paths = []
        for directory in dict.fromkeys(self.ctx.options.library_paths):
            try:
                names = sorted(os.listdir(directory))
            except OSError:
                continue
            names = [name for name in names if name.startswith("lib") and name.endswith(LIBRARY_SUFFIXES)]
            paths += [os.path.join(directory, name) for name in names if get_stem(name) != output_stem]
        return [path for path in paths if os.path.realpath(path) not in used_paths]

    def read_library(self, path: str, *, reads_members: bool) -> memoryview:
        """Return the contents of the file at `path`, or nothing if they exceed `remaining_read_size`.

        Of an archive, return only the first member, which is its symbol index, and with `reads_members` the second.
        """
        try:
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    if file.read(MAGIC_SIZE) == MAGIC:
                        size = find_member_end(file.fileno(), MAGIC_SIZE)
                        size = find_member_end(file.fileno(), size) if reads_members else size
                    if size <= self.remaining_read_size:
                        self.remaining_read_size -= size
                        return memoryview(os.pread(file.fileno(), size, 0))
        except OSError:
            pass
        return memoryview(b"")

    def has_target_architecture(self, path: str) -> bool:
        data = self.read_library(path, reads_members=True)
        return self.ctx.target.name in dict(self.iterate_architectures(data))

    def iterate_architectures(self, data: memoryview) -> Iterator[tuple[str, memoryview]]:
        """Yield each architecture that the file `data` may have, and the part of the file that is for it."""
        try:
            if is_universal(data):
                yield from ((name, data[start : start + size]) for name, (start, size) in read_slices(data).items())
            elif is_stub(data):
                if self.may_stub_define_names(text := bytes(data)):
                    yield from ((name, data) for name in TARGET_NAMES if name.encode() in text)
            elif is_macho(first_object := get_first_object(data)):
                yield Image(first_object).architecture, data
        except READ_ERRORS:
            return

    def may_stub_define_names(self, text: bytes) -> bool:
        """Return false if the stub `text` lacks all of `names`. It lists Objective-C names without their prefixes."""
        return len(self.names) > MAX_STUB_SEARCHES or any(name.rpartition(b"$_")[2] in text for name in self.names)

    def find_names(self, data: memoryview, architecture: str) -> list[str]:
        """Return those of `names` that the library or object `data`, which is not universal, defines."""
        try:
            if data[:MAGIC_SIZE] == MAGIC:
                archive = Archive(data, 0, len(data))
                names = bytes(data[archive.strings_start : archive.strings_end]) if archive.index_word_size else b""
            elif is_stub(data):
                names = list_exports(next(read_stub(data, architecture, self.ctx.options.platform)))
            elif (image := Image(data)).filetype == MH_OBJECT:
                names = pack_names(read_external_symbols(image, is_defined=True))
            else:
                names = list_exports(read_interface(image))
        except READ_ERRORS:
            return []
        return [os.fsdecode(name) for name in self.names.intersection(names.split(b"\0"))]


def find_member_end(descriptor: int, header_offset: int) -> int:
    """Return the offset after the archive member at `header_offset`, or `header_offset` if it has no valid header."""
    size_field = os.pread(descriptor, AR_SIZE_SIZE, header_offset + AR_SIZE).strip()
    return header_offset + (HEADER_SIZE + int(size_field) + int(size_field) % 2 if size_field.isdigit() else 0)


def get_first_object(data: memoryview) -> memoryview:
    """Return the first regular member of the archive `data`, or `data` if it is not an archive."""
    if data[:MAGIC_SIZE] != MAGIC:
        return data
    members = Archive(data, 0, len(data)).members
    return data[members.data_offset[1] :][: members.size[1]] if members.count > 1 else data[:0]


def list_exports(interface: DylibInterface) -> bytes:
    thread_local_exports = interface.thread_local_exports + interface.weak_thread_local_exports
    return interface.exports + interface.weak_exports + thread_local_exports
