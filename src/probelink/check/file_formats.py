"""Describes the contents of a file for a message that says why it is not the expected image."""

from probelink.check.command_format import check_command_format
from probelink.check.images import has_macho_magic, read_file
from probelink.check.subject import Subject
from probelink.check.universal import read_slices
from probelink.errors import ErrorContext, FormatError
from probelink.formats import archive
from probelink.formats.macho import constants as macho
from probelink.formats.macho.image import Image, is_macho
from probelink.formats.macho.universal import is_universal
from probelink.formats.macho.versions import get_platform_name

HEADER_SIZE = 32  # covers each magic
EMPTY_FILE = "an empty file"
ELF_FILE = "an ELF file"
LFS_POINTER = "a Git LFS pointer"
STATIC_ARCHIVE = "a static archive"
ZIP_ARCHIVE = "a ZIP archive"
GZIP_FILE = "a gzip file"
FORMATS_BY_MAGIC = {
    b"\x7fELF": ELF_FILE,
    b"version https://git-lfs": LFS_POINTER,
    archive.MAGIC: STATIC_ARCHIVE,
    b"!<thin>\n": STATIC_ARCHIVE,
    b"PK\x03\x04": ZIP_ARCHIVE,
    b"\x1f\x8b": GZIP_FILE,
    b"--- !tapi": "a text-based stub",
}
FILE_TYPE_NAMES = {
    macho.MH_OBJECT: "an object",
    macho.MH_EXECUTE: "an executable",
    macho.MH_DYLIB: "a dylib",
    macho.MH_BUNDLE: "a bundle",
    macho.MH_DYLIB_STUB: "a stub library",
    macho.MH_DSYM: "a dSYM",
    macho.MH_KEXT_BUNDLE: "a kernel extension",
}


def read_header(path: str) -> memoryview:
    with ErrorContext(path), open(path, "rb", buffering=0) as file:
        return memoryview(file.read(HEADER_SIZE))


def describe_file(path: str) -> str:
    """Return a noun phrase for the contents of `path`, such as "a dylib for x86_64 macos"."""
    if not has_macho_magic(header := read_header(path)):
        return describe_magic(header)
    data = read_file(path)
    try:
        slices = [data[item.offset :][: item.size] for item in read_slices(data)] if is_universal(data) else [data]
        return " and ".join(dict.fromkeys(map(describe_slice, slices)))
    except FormatError:
        return "a malformed Mach-O file"


def describe_magic(data: memoryview) -> str:
    names = (name for magic, name in FORMATS_BY_MAGIC.items() if data[: len(magic)] == magic)
    return next(names, "a file of an unknown format" if data else EMPTY_FILE)


def describe_slice(data: memoryview) -> str:
    if not is_macho(data):
        return describe_magic(data)
    image = Image(data)
    name = FILE_TYPE_NAMES.get(image.filetype, f"an image with filetype {image.filetype}")
    if image.filetype not in (macho.MH_DYLIB, macho.MH_BUNDLE):
        return name
    if any(check_command_format(image)):
        return f"a malformed {image.architecture} image"
    return f"{name} for {image.architecture} {get_platform_name(Subject(image).platform)}"
