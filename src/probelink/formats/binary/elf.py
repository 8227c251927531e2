"""The `Binary` implementation for little-endian ELF files."""

import sys
from functools import cached_property
from struct import Struct
lazy import zlib
lazy from typing import Any

from probelink.errors import FormatError
from probelink.formats.binary import elf_headers as elf
from probelink.formats.binary.elf_relocations import DATA_RELOCATIONS, R_NONE, R_SYMBOL_SHIFTS, RELOCATION_RECORDS
from probelink.formats.binary.model import Binary, Function, Section, Segment, add_to_field, build_functions
from probelink.formats.bounds import index_checked, slice_checked, unpack_record

SYMBOL_RECORDS = {4: Struct("<IIIBxH"), 8: Struct("<IBxHQQ")}  # Elf32_Sym and Elf64_Sym, by word size
EXTENDED_SECTION_INDEX = Struct("<I")
STT_MASK = 0xF
STT_FUNC, STT_FILE, STT_GNU_IFUNC = 2, 4, 10
FUNCTION_TYPES = (STT_FUNC, STT_GNU_IFUNC)
STB_SHIFT = 4
STB_LOCAL = 0
THUMB_BIT = 1

COMPRESSION_HEADERS = {4: Struct("<II4x"), 8: Struct("<I4xQ8x")}  # ch_type, ch_size; by word size
ELFCOMPRESS_ZLIB = 1
NOTE_HEADER = Struct("<3I")  # n_namesz, n_descsz, n_type
NOTE_ALIGNMENT = 4
NT_GNU_BUILD_ID = 3
FILE_SYSTEM_ENCODING = sys.getfilesystemencoding()

type ElfSymbol = tuple[int, int, int, int, int]  # st_name, st_info, st_shndx, st_value, st_size


def decode_name(string_table: bytes, offset: int) -> str:
    """Decode the string at `offset` as `os.fsdecode` does, but without its overhead for each symbol."""
    return string_table[offset : string_table.find(0, offset)].decode(FILE_SYSTEM_ENCODING, "surrogateescape")


class ElfBinary(Binary):
    format = "elf"

    def __init__(self, path: str, data: memoryview) -> None:
        self.path, self.data = path, data
        self.word_size = elf.read_word_size(data)
        header = elf.read_file_header(data, self.word_size)
        self.architecture = elf.get_architecture_name(header.e_machine)
        self.is_object = header.e_type == elf.ET_REL
        self.segments = [
            Segment(phdr.p_vaddr, phdr.p_memsz, phdr.p_offset, phdr.p_filesz, bool(phdr.p_flags & elf.PF_X))
            for phdr in elf.read_program_headers(data, self.word_size, header)
            if phdr.p_type == elf.PT_LOAD
        ]
        self.section_headers: list[elf.SectionHeader] = []
        self.sections = self.read_sections(header) if header.e_shoff else []
        self.build_id = self.read_build_id()

    def read_sections(self, elf_header: elf.FileHeader) -> list[Section]:
        # If e_shnum or e_shstrndx overflows its field, the header of section 0 contains the value.
        (null_header,) = elf.read_section_headers(self.data, self.word_size, elf_header.e_shoff, 1)
        section_count = elf_header.e_shnum or null_header.sh_size
        self.section_headers = elf.read_section_headers(self.data, self.word_size, elf_header.e_shoff, section_count)
        has_extended_index = elf_header.e_shstrndx == elf.SHN_XINDEX
        string_table = self.read_string_table(null_header.sh_link if has_extended_index else elf_header.e_shstrndx)
        if self.is_object:
            self.assign_addresses()
        sections = []
        for index, header in enumerate(self.section_headers):
            name, contents = decode_name(string_table, header.sh_name), self.get_section_data(index)
            is_executable = bool(header.sh_flags & elf.SHF_EXECINSTR)
            sections.append(
                Section(name, header.sh_addr, header.sh_size, header.sh_offset, contents, is_executable, index)
            )
        return sections

    def assign_addresses(self) -> None:
        """Assign consecutive addresses from 0 to the allocated sections of an object, executable sections first."""
        address = 0
        headers = enumerate(self.section_headers)
        for index, header in sorted(headers, key=lambda item: not item[1].sh_flags & elf.SHF_EXECINSTR):
            if header.sh_flags & elf.SHF_ALLOC:
                address += -address % (header.sh_addralign or 1)
                self.section_headers[index] = header._replace(sh_addr=address)
                address += header.sh_size

    def get_section_data(self, section_index: int) -> memoryview:
        header = index_checked(self.section_headers, section_index, "a section index")
        if header.sh_type in (elf.SHT_NULL, elf.SHT_NOBITS):
            return memoryview(b"")
        return slice_checked(self.data, header.sh_offset, header.sh_size, f"section {section_index}")

    def read_string_table(self, section_index: int) -> bytes:
        """Return the contents of a string table with a NUL appended, so that every string is terminated."""
        return bytes(self.get_section_data(section_index)) + b"\0"

    def unpack_section(self, section_index: int, record: Struct) -> list[Any]:
        """Unpack a section as an array of `record`. A trailing partial record is ignored."""
        contents = self.get_section_data(section_index)
        return list(record.iter_unpack(contents[: len(contents) - len(contents) % record.size]))

    def find_section_indexes(self, *section_types: int) -> list[int]:
        return [index for index, header in enumerate(self.section_headers) if header.sh_type in section_types]

    def read_build_id(self) -> bytes:
        for section_index in self.find_section_indexes(elf.SHT_NOTE):
            notes = self.get_section_data(section_index)
            while len(notes) >= NOTE_HEADER.size:
                name_size, descriptor_size, note_type = NOTE_HEADER.unpack_from(notes)
                descriptor_start = NOTE_HEADER.size + name_size + -name_size % NOTE_ALIGNMENT
                if note_type == NT_GNU_BUILD_ID and bytes(notes[NOTE_HEADER.size : descriptor_start]) == b"GNU\0":
                    return bytes(notes[descriptor_start : descriptor_start + descriptor_size])
                notes = notes[descriptor_start + descriptor_size + -descriptor_size % NOTE_ALIGNMENT :]
        return b""

    @cached_property
    def symtab_index(self) -> int:
        """The index of the SHT_SYMTAB section, or else of the SHT_DYNSYM section, or else 0."""
        return [*self.find_section_indexes(elf.SHT_SYMTAB), *self.find_section_indexes(elf.SHT_DYNSYM), 0][0]

    @cached_property
    def symbols(self) -> list[ElfSymbol]:
        """The symbol table. st_shndx is 0 for a symbol in no section, and st_value is an address even in an object."""
        symbols = self.unpack_section(self.symtab_index, SYMBOL_RECORDS[self.word_size]) if self.symtab_index else []
        if self.word_size == 4:  # convert to the field order of Elf64_Sym
            symbols = [(name, info, section_index, value, size) for name, value, size, info, section_index in symbols]
        extended_indexes = self.read_extended_indexes()
        # In a linked file, a symbol whose st_shndx is an ordinary section index needs no conversion.
        min_converted_index = 0 if self.is_object else min(len(self.sections), elf.SHN_LORESERVE)
        for symbol_index in [index for index, symbol in enumerate(symbols) if symbol[2] >= min_converted_index]:
            name_offset, info, section_index, value, size = symbols[symbol_index]
            if section_index >= elf.SHN_LORESERVE:
                is_extended = section_index == elf.SHN_XINDEX
                section_index = index_checked(extended_indexes, symbol_index, "a symbol index") if is_extended else 0
            section_address = index_checked(self.sections, section_index, "st_shndx").address
            address = section_address + value if self.is_object else value
            symbols[symbol_index] = name_offset, info, section_index, address, size
        return symbols

    def read_extended_indexes(self) -> list[int]:
        """Return the SHT_SYMTAB_SHNDX table, which has the section of each symbol whose st_shndx is SHN_XINDEX."""
        for table_index in self.find_section_indexes(elf.SHT_SYMTAB_SHNDX):
            return [section_index for (section_index,) in self.unpack_section(table_index, EXTENDED_SECTION_INDEX)]
        return []

    def read_symbol_names(self) -> bytes:
        return self.read_string_table(self.section_headers[self.symtab_index].sh_link)

    def read_functions(self) -> list[Function]:
        if not self.symtab_index:
            return []
        names = self.read_symbol_names()
        section_ends = [section.address + section.size for section in self.sections]
        address_mask = ~THUMB_BIT if self.architecture == "arm" else ~0
        return build_functions(
            [
                (
                    address & address_mask,
                    size,
                    decode_name(names, name_offset),
                    info >> STB_SHIFT != STB_LOCAL,
                    section_ends[section_index],
                )
                for name_offset, info, section_index, address, size in self.symbols
                if section_index and info & STT_MASK in FUNCTION_TYPES
            ]
        )

    def read_source_files(self) -> dict[int, str]:
        names = self.read_symbol_names() if self.symtab_index else b""
        files_by_address, current_file = {}, ""
        for name_offset, info, _, address, _ in self.symbols:
            if info & STT_MASK == STT_FILE:
                current_file = decode_name(names, name_offset)
            elif current_file and info in FUNCTION_TYPES:  # st_info equals the type only if the binding is STB_LOCAL
                files_by_address[address] = current_file
        return files_by_address

    def get_debug_section(self, name: str) -> memoryview:
        section = self.find_section(f".debug_{name}")
        if not section or not self.section_headers[section.number].sh_flags & elf.SHF_COMPRESSED:
            return section.data if section else memoryview(b"")
        header = COMPRESSION_HEADERS[self.word_size]
        compression_type, uncompressed_size = unpack_record(header, section.data, section.name)
        if compression_type != ELFCOMPRESS_ZLIB:
            return memoryview(b"")
        try:
            return memoryview(zlib.decompressobj().decompress(section.data[header.size :], uncompressed_size))
        except (zlib.error, OverflowError) as error:
            raise FormatError(f"corrupt: {section.name} cannot be decompressed: {error}") from None

    @cached_property
    def relocation_tables(self) -> dict[int, list[int]]:
        """The indexes of the relocation sections, by target section. Dynamic relocations have the key 0."""
        tables: dict[int, list[int]] = {}
        for table_index in self.find_section_indexes(elf.SHT_REL, elf.SHT_RELA):
            header = self.section_headers[table_index]
            if self.is_object or header.sh_flags & elf.SHF_ALLOC:
                tables.setdefault(header.sh_info if self.is_object else 0, []).append(table_index)
        return tables

    def apply_relocations(self, section: Section, contents: bytearray) -> None:
        if not self.is_object and not self.section_headers[section.number].sh_flags & elf.SHF_ALLOC:
            return  # the section's address is 0, so dynamic relocations at low addresses would appear to be in it
        for table_index in self.relocation_tables.get(section.number if self.is_object else 0, []):
            self.apply_relocation_table(table_index, section, contents)

    def apply_relocation_table(self, table_index: int, section: Section, contents: bytearray) -> None:
        supported_types = DATA_RELOCATIONS.get(self.architecture, {})
        record = RELOCATION_RECORDS[self.section_headers[table_index].sh_type, self.word_size]
        relocations = self.unpack_section(table_index, record)
        if not self.is_object:  # a dynamic relocation table covers every section
            start, end = section.address, section.address + len(contents)
            relocations = [relocation for relocation in relocations if start <= relocation[0] < end]
        for r_offset, r_info, *addend in relocations:
            symbol_index, r_type = divmod(r_info, 1 << R_SYMBOL_SHIFTS[self.word_size])
            offset = r_offset if self.is_object else r_offset - section.address
            if r_type == R_NONE or (symbol_index and not self.is_object):
                continue
            if r_type not in supported_types:
                raise FormatError(f"{section.name}: {self.architecture} relocation type {r_type} is not supported")
            size, is_pc_relative = supported_types[r_type]
            if addend:  # an explicit addend replaces the contents of the field
                implicit_addend = int.from_bytes(contents[offset : offset + size], "little")
                add_to_field(contents, offset, size, addend[0] - implicit_addend)
            _, _, _, target, _ = index_checked(self.symbols, symbol_index, "r_sym") if symbol_index else (0,) * 5
            add_to_field(contents, offset, size, target - section.address - offset if is_pc_relative else target)
