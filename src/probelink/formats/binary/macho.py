"""The `Binary` implementation for Mach-O files."""

from functools import cached_property
from struct import Struct

from probelink.errors import FormatError
from probelink.formats.binary.model import Binary, Function, Section, Segment, add_to_field, build_functions
from probelink.formats.bounds import index_checked, slice_checked
from probelink.formats.macho import constants as macho
from probelink.formats.macho.image import Image, Symbol
from probelink.formats.macho.relocations import (
    ARM64_RELOC_SUBTRACTOR,
    GENERIC_RELOC_VANILLA,
    R_EXTERN_SHIFT,
    R_LENGTH_MASK,
    R_LENGTH_SHIFT,
    R_SCATTERED,
    R_SYMBOLNUM_MASK,
    R_TYPE_SHIFT,
    X86_64_RELOC_SUBTRACTOR,
)

RELOCATION_INFO = Struct("<II")  # r_address, and the word of bit fields
SUBTRACTOR_TYPES = {
    macho.CPU_TYPE_X86_64: X86_64_RELOC_SUBTRACTOR,
    macho.CPU_TYPE_ARM64: ARM64_RELOC_SUBTRACTOR,
    macho.CPU_TYPE_ARM64_32: ARM64_RELOC_SUBTRACTOR,
}
TEMPORARY_LABEL_PREFIXES = ("ltmp", "L")


class MachOBinary(Binary):
    format = "macho"

    def __init__(self, path: str, image: Image) -> None:
        self.path, self.image, self.data = path, image, image.data
        self.architecture, self.word_size = image.architecture, image.word_size
        self.is_object = image.filetype == macho.MH_OBJECT
        self.build_id = b"".join(image.get_command_bodies(macho.LC_UUID)[:1])
        self.segments = []
        for segment in image.segments:
            if segment.protection:
                is_executable = bool(segment.protection & macho.VM_PROT_EXECUTE)
                self.segments.append(
                    Segment(segment.address, segment.size, segment.offset, segment.file_size, is_executable)
                )
        self.sections = []
        for number, header in enumerate(image.sections, 1):
            # In a dSYM, the sections of the original image have headers but no contents, and their offset is 0.
            contents = image.get_section_data(header) if header.offset else memoryview(b"")
            is_executable = bool(header.flags & macho.S_ATTR_INSTRUCTIONS)
            self.sections.append(
                Section(header.name, header.address, header.size, header.offset, contents, is_executable, number)
            )

    @cached_property
    def symbols(self) -> list[Symbol]:
        return self.image.read_symbols()

    def get_debug_section(self, name: str) -> memoryview:
        section = self.find_section(f"__debug_{name}")
        return section.data if section else memoryview(b"")

    def read_functions(self) -> list[Function]:
        section_ends = {
            section.number: section.address + section.size for section in self.sections if section.is_executable
        }
        return build_functions(
            [
                (symbol.value, 0, symbol.name, bool(symbol.type & macho.N_EXT), section_ends[symbol.section])
                for symbol in self.symbols
                if symbol.type & (macho.N_STAB | macho.N_TYPE) == macho.N_SECT
                and symbol.section in section_ends
                and symbol.value >= self.sections[symbol.section - 1].address  # excludes __mh_execute_header
                and not symbol.name.startswith(TEMPORARY_LABEL_PREFIXES)
            ]
        )

    def apply_relocations(self, section: Section, contents: bytearray) -> None:
        header = self.image.sections[section.number - 1]
        table_size = header.nreloc * RELOCATION_INFO.size
        table = slice_checked(self.data, header.reloff, table_size, f"the relocation table of {section.name}")
        # The UNSIGNED type of each 64-bit architecture has the value of GENERIC_RELOC_VANILLA.
        signs_by_type = {GENERIC_RELOC_VANILLA: 1, SUBTRACTOR_TYPES.get(self.image.cputype): -1}
        for r_address, bit_fields in RELOCATION_INFO.iter_unpack(table):
            # The field of a scattered or section-relative relocation already contains the address.
            if r_address & R_SCATTERED or not bit_fields >> R_EXTERN_SHIFT & 1:
                continue
            if (r_type := bit_fields >> R_TYPE_SHIFT) not in signs_by_type:
                raise FormatError(f"{section.name}: {self.architecture} relocation type {r_type} is not supported")
            field_size = 1 << (bit_fields >> R_LENGTH_SHIFT & R_LENGTH_MASK)
            symbol = index_checked(self.symbols, bit_fields & R_SYMBOLNUM_MASK, "r_symbolnum")
            add_to_field(contents, r_address, field_size, signs_by_type[r_type] * symbol.value)
