"""Parses and validates the values of options."""

import os
lazy from collections.abc import Callable

from probelink.errors import FormatError
from probelink.files import read_text
from probelink.formats.macho import constants as macho
from probelink.formats.macho.records import SECTION_NAME_SIZE
from probelink.formats.macho.versions import parse_version
from probelink.linker.options.settings import CompressionGroup
lazy from probelink.linker.options.globs import parse_glob

PROTECTION_BITS = {"r": macho.VM_PROT_READ, "w": macho.VM_PROT_WRITE, "x": macho.VM_PROT_EXECUTE, "-": 0}
MAX_INTEGER = 1 << 62
MAX_ALIGNMENT = 1 << 30
SOURCE_VERSION_WIDTHS = (24, 10, 10, 10, 10)  # the bit widths of A.B.C.D.E in LC_SOURCE_VERSION


def make_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        if text not in choices:
            raise FormatError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse_choice


def parse_integer(text: str, base: int = 10) -> int:
    try:
        if 0 <= (value := int(text, base)) <= MAX_INTEGER:
            return value
    except ValueError:
        pass
    raise FormatError(f"{text!r} is not a {'hexadecimal' if base == 16 else 'decimal'} integer from 0 to 2^62")


def parse_hexadecimal(text: str) -> int:
    return parse_integer(text, 16)


def parse_alignment(text: str) -> int:
    if (alignment := parse_hexadecimal(text)).bit_count() != 1 or alignment > MAX_ALIGNMENT:
        raise FormatError(f"alignment {text} (hexadecimal) is not a power of two up to 2^30")
    return alignment


def parse_exact_version(text: str, max_component_count: int = 3) -> int:
    """Parse a version that is compared with others, so that truncating it would change its meaning."""
    version = parse_version(text)
    if text.removesuffix(".").count(".") >= max_component_count:
        raise FormatError(f"version {text} has more than {max_component_count} components")
    return version


def parse_platform_version(text: str) -> int:
    """Parse a minimum or SDK version. Like ld64.lld, ignore a fourth component, which is a build number."""
    return parse_exact_version(text, 4)


def parse_environment_setting(text: str) -> list[str]:
    if "=" not in text:
        raise FormatError(f"{text!r} does not have the form NAME=value")
    return [text]


def parse_job_count(text: str) -> int:
    return 0 if text == "all" else parse_integer(text)


def parse_source_version(text: str) -> int:
    """Pack the version A.B.C.D.E in `text` into 64 bits. Omitted components are 0."""
    components = [parse_integer(component) for component in text.split(".")]
    components += [0] * (len(SOURCE_VERSION_WIDTHS) - len(components))
    packed_version = 0
    for component, width in zip(components, SOURCE_VERSION_WIDTHS, strict=False):
        if component >> width or len(components) > len(SOURCE_VERSION_WIDTHS):
            raise FormatError(f"version {text} is too large: the maximum is 16777215.1023.1023.1023.1023")
        packed_version = packed_version << width | component
    return packed_version


def validate_name(name: str) -> str:
    """Return the segment or section `name` if it fits in a load command. Otherwise raise FormatError."""
    if not 0 < len(os.fsencode(name)) <= SECTION_NAME_SIZE:
        raise FormatError(f"{name!r} is not a segment or section name of 1 to {SECTION_NAME_SIZE} bytes")
    return name


def parse_protection(text: str) -> int:
    """Return the VM_PROT_* bits for a string such as rw-."""
    letters = set(text.lower())
    if not letters <= PROTECTION_BITS.keys():
        raise FormatError(f"protection {text!r} has a character other than r, w, x and -")
    return sum(PROTECTION_BITS[letter] for letter in letters)


def parse_compression_group(text: str) -> CompressionGroup:
    """Parse GLOB[=LAYOUT_PRIORITY[=MATCH_PRIORITY]], in which either priority may be empty."""
    glob, layout_priority, match_priority, *extra_fields = *text.split("="), "", ""
    if len(extra_fields) > 2:
        raise FormatError(f"{text!r} does not have the form glob[=layout_priority[=match_priority]]")
    if frozenset() in parse_glob(os.fsencode(glob)):
        raise FormatError(f"the glob {glob!r} has an unterminated or empty character class")
    return CompressionGroup(
        glob, parse_integer(layout_priority or "0"), parse_integer(match_priority) if match_priority else None
    )


def split_at_colons(text: str) -> list[str]:
    return text.split(":")


def read_symbol_list(path: str) -> list[str]:
    """Return the symbol names and globs in the file at `path`, which has one per line. `#` starts a comment."""
    return [pattern for line in read_text(path).split("\n") if (pattern := line.partition("#")[0].strip())]
