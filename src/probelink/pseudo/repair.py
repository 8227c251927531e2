"""Writes a copy of a binary in which each orphan GUID is replaced with the GUID of its owning function."""

import os
from struct import Struct

from probelink.errors import ProbelinkError
from probelink.files import AtomicFile, StrPath
from probelink.formats.binary import Binary, MachOBinary, Section
from probelink.formats.macho.constants import LC_CODE_SIGNATURE
from probelink.formats.pseudo_probes import encode_probes
from probelink.pseudo.orphans import Orphan, find_orphans, replace_orphan_guids
from probelink.pseudo.probed import ProbedFile

__all__ = ["repair"]

# By word size: e_shoff in the ELF header; a section header, with the fields around sh_offset and sh_size as bytes.
SECTION_TABLE_OFFSET = {4: Struct("<32xI"), 8: Struct("<40xQ")}
SECTION_HEADER = {4: Struct("<16sII16s"), 8: Struct("<24sQQ24s")}
RELINK_HINT = "repair its object files and link again"


def repair(path: StrPath, output: StrPath) -> list[Orphan]:
    """Write a repaired copy of `path` to `output`, and return the orphans of `path`.

    An orphan without an owner remains in `output`.
    """
    file = ProbedFile(path)
    binary, orphans = file.binary, find_orphans(file)
    if len(binary.data) != os.path.getsize(path):
        raise ProbelinkError(f"{path}: a universal file cannot be repaired: {RELINK_HINT}")
    image = bytearray(binary.data)
    original_encodings = [encode_probes(table) for _, table, _ in file.sections]
    replace_orphan_guids(file, orphans)
    for (section, table, _), original_encoding in zip(file.sections, original_encodings, strict=True):
        if (encoding := encode_probes(table)) != original_encoding:
            replace_section(binary, image, section, encoding)
    with AtomicFile(output, executable=os.access(path, os.X_OK)) as output_file:
        output_file.write(image)
    return orphans


def replace_section(binary: Binary, image: bytearray, section: Section, contents: bytes) -> None:
    """Replace the data of `section` with `contents` in `image`, which is a copy of the bytes of `binary`."""
    if isinstance(binary, MachOBinary) and binary.image.get_command_bodies(LC_CODE_SIGNATURE):
        raise ProbelinkError(f"{binary.path}: repairing the file would invalidate its code signature: {RELINK_HINT}")
    if len(contents) == len(section.data):
        image[section.offset : section.offset + len(contents)] = contents
        return
    if binary.format != "elf" or section.address:
        raise ProbelinkError(
            f"{binary.path}: section {section.name} must grow from {len(section.data)} to {len(contents)} bytes, "
            "but cannot be moved"
        )
    # Added sentinels enlarge the section. It is not loaded at run time, so it can move to the end of the file.
    header = SECTION_HEADER[binary.word_size]
    header_offset = SECTION_TABLE_OFFSET[binary.word_size].unpack_from(image)[0] + section.number * header.size
    leading_fields, _, _, trailing_fields = header.unpack_from(image, header_offset)
    header.pack_into(image, header_offset, leading_fields, len(image), len(contents), trailing_fields)
    image += contents
