"""Assembles arm64e objects, and reads the signed pointers of a linked image."""

import struct
from pathlib import Path

from testkit.structure import dyld
from testkit.structure.image import Image
from testkit.structure.signing import KEY_NAMES
from tests.linker.support import CheckedProject

CPU_SUBTYPE_OFFSET = 8


def create_project(directory, **target):
    return CheckedProject(directory, "arm64e", **target)


def assemble_data(project, name, *lines):
    """Return an object whose __data section has the assembly `lines`."""
    return project.compile(f"{name}.s", "\n".join([".data", ".p2align 3", *lines]))


def read_cpu_subtype(path):
    return struct.unpack_from("<I", Path(path).read_bytes(), CPU_SUBTYPE_OFFSET)[0]


def read_pointers(path):
    """Return the target and the signing of each fixup, by image offset. A signing has the syntax of `@AUTH(...)`."""
    image = Image(path)
    fixups = dyld.read_fixups(image)
    signings = {
        offset: f"{KEY_NAMES[schema.key].lower()},{schema.discriminator}{',addr' * schema.has_address_diversity}"
        for offset, schema in dyld.read_signing_schemas(image, fixups).items()
    }
    return {offset: (target, signings.get(offset)) for offset, target in fixups.items()}


def read_section_pointers(path, section_name):
    """Return the target and the signing of each fixup in a section, with an import as its name and its addend."""
    section = Image(path).find_section_by_name(section_name)
    return [
        ((target.name, target.addend) if isinstance(target, dyld.Import) else target, signing)
        for offset, (target, signing) in sorted(read_pointers(path).items())
        if section.start <= offset < section.end
    ]
