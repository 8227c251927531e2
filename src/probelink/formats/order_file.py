"""Reads and writes order files.

Each line is `[ARCHITECTURE:][OBJECT.o:]SYMBOL`, and `#` starts a comment. `CSTR;HASH` instead of a symbol identifies a
C string.
"""

import os
lazy from collections.abc import Iterable

lazy import xxhash

from probelink.errors import ErrorContext
from probelink.files import AtomicFile, read_text
lazy from probelink.files import StrPath

# A line that is prefixed with a CPU family also applies to that family's subtypes.
CPU_FAMILY_BY_SUBTYPE = {"x86_64h": "x86_64", "arm64e": "arm64", "armv7": "arm", "armv7s": "arm", "armv7k": "arm"}
ARCHITECTURES = {"i386", "x86_64", "arm", "arm64", "arm64_32", "ppc", "ppc64", *CPU_FAMILY_BY_SUBTYPE}
OBJECT_TERMINATORS = (".o:", ".o):")
CSTRING_PREFIX = "CSTR;"
CSTRING_HASH_MASK = 0x7FFF_FFFF


class OrderFileEntry:
    """One line, which has either a `symbol` or a `string_hash`. An empty `object_name` matches any object file."""

    __slots__ = ("object_name", "string_hash", "symbol")

    def __init__(self, object_name: str, symbol: str, string_hash: int | None = None) -> None:
        self.object_name, self.symbol, self.string_hash = object_name, symbol, string_hash


def read_order_file(path: StrPath, architecture: str) -> list[OrderFileEntry]:
    """Return the entries of the order file at `path` that apply to `architecture`, in file order."""
    entries = []
    with ErrorContext(path):
        for line in read_text(path).split("\n"):
            entry_text = apply_architecture_prefix(line.partition("#")[0].strip(), architecture)
            object_name, name = split_object_prefix(entry_text)
            if (string_hash := parse_string_hash(name)) is not None:
                entries.append(OrderFileEntry(object_name, "", string_hash))
            elif name:
                entries.append(OrderFileEntry(object_name, name))
    return entries


def apply_architecture_prefix(line: str, architecture: str) -> str:
    """Return `line` without its architecture prefix, or an empty string if the prefix excludes `architecture`."""
    prefix, colon, remainder = line.partition(":")
    prefix = prefix.rstrip()
    if not colon or prefix not in ARCHITECTURES:
        return line
    return remainder.lstrip() if prefix in (architecture, CPU_FAMILY_BY_SUBTYPE.get(architecture)) else ""


def split_object_prefix(line: str) -> tuple[str, str]:
    """Return the object name in `line`, which is empty if there is none, and the text that follows it."""
    for terminator in OBJECT_TERMINATORS:
        stem, separator, remainder = line.partition(terminator)
        if separator:
            return stem + terminator.removesuffix(":"), remainder.lstrip()
    return "", line


def parse_string_hash(name: str) -> int | None:
    """Return the hash that follows `CSTRING_PREFIX` in `name`, or None if `name` must be matched as a symbol."""
    if not name.startswith(CSTRING_PREFIX):
        return None
    text = name.removeprefix(CSTRING_PREFIX).strip()
    try:
        return int(text, 16 if text.lower().startswith("0x") else 10) & CSTRING_HASH_MASK
    except ValueError:
        return None


def hash_cstring(string: bytes | memoryview) -> int:
    """Return the hash that identifies `string` in an order file. `string` excludes the NUL terminator."""
    return xxhash.xxh3_64_intdigest(string) & CSTRING_HASH_MASK


def is_listable_symbol(symbol: str) -> bool:
    """Return whether a line that contains only `symbol` is parsed as that symbol."""
    if not symbol or symbol != symbol.strip() or symbol.startswith(CSTRING_PREFIX):
        return False
    return not any(map(symbol.__contains__, ("#", "\n", "\r", *OBJECT_TERMINATORS)))


def write_order_file(path: StrPath, symbols: Iterable[str]) -> None:
    with AtomicFile(path) as file:
        file.write(os.fsencode("".join(f"{symbol}\n" for symbol in symbols)))
