"""Opens input files, identifies their type, and diagnoses those that cannot be linked."""

import os
import stat

import cython

from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.formats.macho import constants as macho
from probelink.formats.macho.records import (
    HEADER_BASE_SIZE,
    HEADER_NCMDS,
    MACH_HEADER,
    MAGIC_BY_WORD_SIZE,
    encode_header,
)
from probelink.formats.macho.universal import get_architecture_name, is_universal, read_slices
from probelink.linker.context import LinkContext
from probelink.linker.model.files import InputFile

OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # opening a FIFO must not block
MAGIC_SIZE = 4
UNLINKABLE_FILETYPES = {
    macho.MH_EXECUTE: "MH_EXECUTE (an executable)",
    macho.MH_PRELOAD: "MH_PRELOAD (a preloaded executable)",
    macho.MH_BUNDLE: "MH_BUNDLE (a bundle)",
    macho.MH_DSYM: "MH_DSYM (a debug symbol file)",
}
UNSUPPORTED_FORMATS = {b"\x7fELF": "an ELF file", b"!<ar": "a nested archive"}


class ArchitectureMismatchError(ProbelinkError):
    """A file contains no code for the target architecture. `is_object` is false if it is a library."""

    def __init__(self, message: str, *, is_object: bool) -> None:
        super().__init__(message)
        self.is_object = is_object


def open_file(ctx: LinkContext, path: str) -> InputFile:
    """Add the file at `path` to the input space. For a universal file, return the slice for the target."""
    with ErrorContext(path):
        return read_file(ctx, path)


@cython.cfunc
def read_file(ctx: LinkContext, path: str) -> InputFile:
    descriptor = os.open(path, OPEN_FLAGS)
    try:
        file_status = os.fstat(descriptor)
        if not stat.S_ISREG(file_status.st_mode):
            raise FormatError("not a regular file")
        size = file_status.st_size
        start = ctx.input_space.add_file(descriptor, size)
    finally:
        os.close(descriptor)
    if start >= ctx.input_space.mapped_start:
        ctx.mapped_files.add_file(path, file_status)
    universal_range = None
    if is_universal(contents := ctx.input_space.view[start : start + size]):
        universal_range = start, start + size
        slice_offset, size = select_slice(ctx, path, contents)
        start += slice_offset
    file = InputFile(path, start, size, int(file_status.st_mtime))
    file.identity = file_status.st_dev, file_status.st_ino
    if universal_range:
        file.universal_range = universal_range
    return file


def get_file_contents(ctx: LinkContext, file: InputFile) -> memoryview:
    return ctx.input_space.view[file.start : file.start + file.size]


def select_slice(ctx: LinkContext, path: str, contents: memoryview) -> tuple[int, int]:
    """Return the offset and size of the slice of a universal file that best matches the target architecture."""
    slices = read_slices(contents)
    for architecture in (ctx.target.name, *ctx.target.compatible_architectures):
        if architecture in slices:
            return slices[architecture]
    # The system's libraries may have only an arm64e slice. An arm64 image can use its exports, but not its objects.
    if ctx.target.name == "arm64" and (arm64e_slice := slices.get("arm64e")):
        slice_contents = contents[arm64e_slice[0] :]
        if read_filetype(slice_contents) not in (0, macho.MH_OBJECT):
            return arm64e_slice
    is_object = any(read_filetype(contents[offset:]) == macho.MH_OBJECT for offset, _ in slices.values())
    message = f"{path}: the universal file has no {ctx.target.name} slice (slices: {', '.join(slices) or 'none'})"
    raise ArchitectureMismatchError(message, is_object=is_object)


def build_object_header_prefix(ctx: LinkContext) -> bytes:
    """Return the magic, cputype, cpusubtype and filetype fields of an object file for exactly the target."""
    target = ctx.target
    header = encode_header(target.word_size, target.cputype, target.object_cpusubtype, macho.MH_OBJECT, [])
    return header[:HEADER_NCMDS]


def read_filetype(contents: memoryview) -> int:
    """Return the filetype field of the Mach-O header that starts `contents`, or 0 if there is no such header."""
    if len(contents) < MACH_HEADER.size:
        return 0
    header: tuple[int, ...] = MACH_HEADER.unpack_from(contents)
    magic, _, _, filetype = header[:4]
    return filetype if magic in (macho.MH_MAGIC, macho.MH_MAGIC_64) else 0


def read_architecture(contents: memoryview) -> tuple[int, int]:
    """Return the cputype and cpusubtype fields of the Mach-O header that starts `contents`."""
    _, cputype, cpusubtype = MACH_HEADER.unpack_from(contents)[:3]
    return cputype, cpusubtype


def format_mismatch(attribute: str, actual: str, expected: str) -> str:
    """Return the message for an input whose `attribute`, "architecture" or "platform", differs from the target's."""
    return f"{attribute} {actual} is incompatible with the target {attribute} {expected}"


def is_arm64e(cputype: int, cpusubtype: int) -> bool:
    return (cputype, cpusubtype & macho.CPU_SUBTYPE_MASK) == macho.ARCHITECTURES["arm64e"]


def has_compatible_abi(ctx: LinkContext, contents: memoryview) -> bool:
    """Return whether the target can use the Mach-O file `contents`, as far as pointer authentication is concerned.

    An arm64 process can load an arm64e dylib, because its keys are disabled. The reverse is not possible.
    """
    if is_arm64e(*read_architecture(contents)) == ctx.target.has_pointer_authentication:
        return True
    if read_filetype(contents) == macho.MH_OBJECT:
        return ctx.options.allow_subtype_mismatches
    return not ctx.target.has_pointer_authentication


def diagnose_architecture(ctx: LinkContext, contents: memoryview) -> str:
    """Return an error message if the Mach-O file `contents` is for an incompatible architecture, or else ""."""
    cputype, cpusubtype = read_architecture(contents)
    if cputype == ctx.target.cputype and has_compatible_abi(ctx, contents):
        return ""
    return format_mismatch("architecture", get_architecture_name(cputype, cpusubtype), ctx.target.name)


def check_architecture(ctx: LinkContext, path: str, contents: memoryview, *, is_member: bool = False) -> None:
    """Raise ArchitectureMismatchError if `contents` is a Mach-O file for a known architecture other than the target.

    With `is_member`, `contents` is the first member of the archive at `path`. An unknown cputype passes this check,
    and is reported later as a malformed file.
    """
    if (filetype := read_filetype(contents)) and (message := diagnose_architecture(ctx, contents)):
        cputype, _ = read_architecture(contents)
        if cputype in [known_cputype for known_cputype, _ in macho.ARCHITECTURES.values()]:
            is_object = not is_member and filetype == macho.MH_OBJECT
            raise ArchitectureMismatchError(f"{path}: {message}", is_object=is_object)


def diagnose_object_header(ctx: LinkContext, contents: memoryview) -> str:
    """Return an error message that says why `contents` does not start with an object file header for the target."""
    if not contents:
        return "the file is empty"
    magic_bytes = bytes(contents[:MAGIC_SIZE])
    if magic_bytes in UNSUPPORTED_FORMATS:
        return f"expected a Mach-O file, but found {UNSUPPORTED_FORMATS[magic_bytes]}"
    magic = int.from_bytes(magic_bytes, "little")
    if magic not in MAGIC_BY_WORD_SIZE.values():
        return f"unknown file type: the magic bytes are {magic_bytes.hex(' ')}"
    header_size = HEADER_BASE_SIZE + ctx.target.word_size
    truncation_message = f"truncated: file size {len(contents)} is below the Mach-O header size {header_size}"
    if len(contents) < MACH_HEADER.size:
        return truncation_message
    if message := diagnose_architecture(ctx, contents):
        return message
    if (filetype := read_filetype(contents)) != macho.MH_OBJECT:
        return f"expected an object file, but found filetype {UNLINKABLE_FILETYPES.get(filetype, filetype)}"
    if magic != MAGIC_BY_WORD_SIZE[ctx.target.word_size]:
        return f"magic {magic:#x} does not match the word size of {ctx.target.name}"
    return truncation_message
