"""The format-independent interface to ELF and Mach-O files."""

from abc import ABC, abstractmethod
from functools import cached_property
from operator import itemgetter

from probelink.errors import ErrorContext, FormatError
from probelink.named_tuples import NamedTuple, create_named_tuples


class Section(NamedTuple):
    name: str  # excludes the Mach-O segment name
    address: int
    size: int
    offset: int  # relative to the file or, in a universal file, to the slice
    data: memoryview  # empty if the section has no contents in the file
    is_executable: bool
    number: int  # the st_shndx or n_sect value that refers to the section


class Segment(NamedTuple):
    """A range of the file that is mapped into memory at run time."""

    address: int
    size: int
    offset: int
    file_size: int
    is_executable: bool


class Function(NamedTuple):
    address: int  # excludes the ARM Thumb bit
    size: int  # if the symbol has no size, the distance to the next function or the end of the section
    name: str  # the symbol name, not demangled
    is_external: bool


class Binary(ABC):
    """An executable, a shared library or an object file. Its error messages include `path`.

    The sections of an ELF object have no addresses, so they are assigned consecutive ones from 0, code first.
    """

    path: str
    data: memoryview
    format: str  # "elf" or "macho"
    architecture: str  # an `-arch` name such as x86_64, arm64 or i386; for ELF, also arm or hexagon
    word_size: int  # 4 or 8 bytes
    is_object: bool
    sections: list[Section]
    segments: list[Segment]
    build_id: bytes  # the GNU build ID or the Mach-O UUID; empty if there is none

    def find_sections(self, name: str) -> list[Section]:
        """Return all sections named `name`. An object file can have more than one."""
        return [section for section in self.sections if section.name == name]

    def find_section(self, name: str) -> Section | None:
        return next(iter(self.find_sections(name)), None)

    def read(self, address: int, size: int) -> memoryview:
        """Return up to `size` bytes at `address`, truncated at the end of the section that contains `address`.

        The result is empty if no section contains it.
        """
        for section in self.sections:
            is_mapped = section.address or section.is_executable
            if is_mapped and 0 <= (offset := address - section.address) < len(section.data):
                return section.data[offset : offset + size]
        return memoryview(b"")

    @cached_property
    def functions(self) -> list[Function]:
        """The defined function symbols, sorted by address. All aliases are included, in symbol table order."""
        with ErrorContext(self.path):
            return self.read_functions()

    def read_relocated(self, section: Section) -> bytes:
        """Return the contents of the data section `section` with its relocations applied."""
        contents = bytearray(section.data)
        with ErrorContext(self.path):
            self.apply_relocations(section, contents)
        return bytes(contents)

    def read_source_files(self) -> dict[int, str]:
        """Return the source file that the symbol table records for each local function, by address."""
        return {}

    @abstractmethod
    def get_debug_section(self, name: str) -> memoryview:
        """Return the DWARF section `name`, such as "line", or an empty view if it is absent or unsupported."""

    @abstractmethod
    def read_functions(self) -> list[Function]: ...

    @abstractmethod
    def apply_relocations(self, section: Section, contents: bytearray) -> None: ...


def build_functions(symbols: list[tuple[int, int, str, bool, int]]) -> list[Function]:
    """Return the functions for `symbols`, sorted by address, and infer each size that is 0.

    A symbol is a tuple of (address, size, name, is_external, section end address).
    """
    symbols.sort(key=itemgetter(0))
    functions = []
    current_address = next_address = 1 << 64
    for address, size, name, is_external, section_end in reversed(symbols):
        if address != current_address:
            current_address, next_address = address, current_address
        size = size or max(0, min(next_address, section_end) - address)
        functions.append((address, size, name, is_external))
    return create_named_tuples(Function, reversed(functions))


def add_to_field(contents: bytearray, offset: int, size: int, addend: int) -> None:
    """Add `addend` to the little-endian field of `size` bytes at `offset`, with wraparound."""
    if not 0 <= offset <= len(contents) - size:
        raise FormatError(f"corrupt: the relocation at offset {offset} is outside its section of size {len(contents)}")
    value = int.from_bytes(contents[offset : offset + size], "little") + addend
    contents[offset : offset + size] = (value % (1 << 8 * size)).to_bytes(size, "little")
