"""Opens an ELF or Mach-O file as a `Binary`, which provides its sections, segments, functions and build ID."""

import os

from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.files import map_file
from probelink.formats.binary.model import Binary, Function, Section, Segment
lazy from probelink.formats.binary.elf import ElfBinary
lazy from probelink.formats.binary.macho import MachOBinary
lazy from probelink.formats.macho.image import is_macho, read_images
lazy from probelink.formats.macho.universal import is_universal

__all__ = ["Binary", "Function", "MachOBinary", "Section", "Segment", "is_binary", "open_binaries", "open_binary"]

ELF_MAGIC = b"\x7fELF"


def is_binary(data: memoryview) -> bool:
    return data[:4] == ELF_MAGIC or is_macho(data) or is_universal(data)


def open_binaries(path: str | os.PathLike[str]) -> list[Binary]:
    """Return one binary for each architecture of the file at `path`. Only a universal file has more than one."""
    data, file_name = map_file(path), os.fspath(path)
    with ErrorContext(file_name):
        if not is_binary(data):
            raise FormatError("not an ELF or Mach-O file")
        if data[:4] == ELF_MAGIC:
            return [ElfBinary(file_name, data)]
        if not (images := read_images(data)):
            raise FormatError("the universal file contains no architectures: nfat_arch is 0")
        return [MachOBinary(file_name, image) for image in images]


def open_binary(path: str | os.PathLike[str], architecture: str | None = None) -> Binary:
    """Return the binary for `architecture` in the file at `path`. `architecture` is optional for a thin file."""
    binaries = open_binaries(path)
    matches = [binary for binary in binaries if architecture in (None, binary.architecture)]
    if len(matches) == 1:
        return matches[0]
    available_architectures = ", ".join(binary.architecture for binary in binaries)
    if architecture:
        raise ProbelinkError(
            f"{path}: the file contains {available_architectures}, not the requested architecture {architecture}"
        )
    raise ProbelinkError(
        f"{path}: the file contains the architectures {available_architectures}: select one with --arch"
    )
