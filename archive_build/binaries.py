"""Reads the dynamic dependencies of ELF and Mach-O files with `objdump`, and strips ELF files."""

import re
from pathlib import Path
from typing import NamedTuple

from archive_build.commands import run_command

ELF_MAGIC = b"\x7fELF"
MACHO_MAGICS = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
LIBRARY_PATTERN = re.compile(r"^ *NEEDED +(.+)$|cmd LC_(?:LOAD|LOAD_WEAK|REEXPORT)_DYLIB\n.*\n *name (.+) \(", re.M)
RELATIVE_RPATH_PATTERN = re.compile(r"^ *(?:RPATH|RUNPATH|path) .*(?:\$ORIGIN|@loader_path|@executable_path)", re.M)
GLIBC_VERSION_PATTERN = re.compile(r"^ *0x\w+ 0x\w+ \d+ GLIBC_(\d+)\.(\d+)", re.M)


class Dependencies(NamedTuple):
    libraries: list[str]  # sonames or install names
    has_relative_rpath: bool
    glibc_version: tuple[int, ...]  # the highest that a symbol requires, or () if none does


def read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(ELF_MAGIC))


def find_binaries(directory: Path) -> list[Path]:
    paths = sorted(filter(Path.is_file, directory.rglob("*")))
    return [path for path in paths if read_magic(path) in (ELF_MAGIC, *MACHO_MAGICS)]


def read_dependencies(path: Path) -> Dependencies:
    headers = run_command("objdump", "-p", path)
    return Dependencies(
        [soname or install_name for soname, install_name in LIBRARY_PATTERN.findall(headers)],
        bool(RELATIVE_RPATH_PATTERN.search(headers)),
        max((tuple(map(int, version)) for version in GLIBC_VERSION_PATTERN.findall(headers)), default=()),
    )


def strip_binary(path: Path) -> None:
    """Strip an ELF file. A Mach-O file holds no DWARF, and changing it would invalidate its signature."""
    if read_magic(path) == ELF_MAGIC:
        run_command("strip", "--strip-unneeded", path)
