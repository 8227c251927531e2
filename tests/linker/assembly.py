"""Assembles and patches the objects of tests that need exact sections, alignments or relocations."""

import struct
from textwrap import dedent

from testkit.structure import Image
from tests.linker.llvm_tools import read_symbol_addresses

# The offsets of fields in a 64-bit section header.
SECTION_OFFSET, SECTION_RELOFF, SECTION_FLAGS = 48, 56, 64


def assemble(project, name, source, *flags):
    """Assemble `source` with .subsections_via_symbols, and return the path of the object."""
    return project.compile(f"{name}.s", dedent(source) + "\n.subsections_via_symbols", *flags)


def link_with_both(project, *arguments):
    """Link with probelink and with Apple's ld64, and return the two results in that order."""
    return [project.link(*arguments, linker=linker, output_path=f"{linker}.out") for linker in ("probelink", "ld64")]


def read_named_symbols(image):
    """Return the address of each symbol whose name has one leading underscore, by name."""
    addresses = read_symbol_addresses(image)
    return {name: address for name, address in addresses.items() if name[0] == "_" and name[1] != "_"}


def read_section_bytes(path, section_name):
    image = Image(path)
    section = image.find_section_by_name(section_name)
    return image.memory[section.start : section.end]


def find_section_field(object_path, section_name, field_offset):
    """Return the file offset of a field in the header of the section `section_name`."""
    return object_path.read_bytes().index(section_name.encode().ljust(16, b"\0")) + field_offset


def read_section_field(object_path, section_name, field_offset):
    offset = find_section_field(object_path, section_name, field_offset)
    return struct.unpack_from("<I", object_path.read_bytes(), offset)[0]


def patch_file(path, offset, struct_format, *values):
    contents = bytearray(path.read_bytes())
    struct.pack_into(struct_format, contents, offset, *values)
    path.write_bytes(contents)
