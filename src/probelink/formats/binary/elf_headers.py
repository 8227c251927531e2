"""The file, program and section headers of little-endian ELF files."""

from struct import Struct

lazy from elftools.elf.enums import ENUM_E_MACHINE

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record
from probelink.named_tuples import NamedTuple

EI_CLASS = 4
EI_DATA = 5
ELFCLASS32, ELFCLASS64 = 1, 2
ELFDATA2LSB = 1
WORD_SIZES = {ELFCLASS32: 4, ELFCLASS64: 8}
ET_REL = 1
EM_386, EM_ARM, EM_X86_64, EM_QDSP6, EM_AARCH64 = 3, 40, 62, 164, 183
ARCHITECTURES = {EM_386: "i386", EM_ARM: "arm", EM_X86_64: "x86_64", EM_QDSP6: "hexagon", EM_AARCH64: "arm64"}

PT_LOAD = 1
PF_X = 1

SHT_NULL, SHT_SYMTAB, SHT_RELA, SHT_NOTE, SHT_NOBITS, SHT_REL, SHT_DYNSYM, SHT_SYMTAB_SHNDX = 0, 2, 4, 7, 8, 9, 11, 18
SHF_ALLOC, SHF_EXECINSTR, SHF_COMPRESSED = 0x2, 0x4, 0x800
SHN_LORESERVE, SHN_XINDEX = 0xFF00, 0xFFFF

# The layouts, by word size. They skip the fields that the following classes lack.
FILE_HEADERS = {4: Struct("<16xHH8xII8xH2xHH"), 8: Struct("<16xHH12xQQ8xH2xHH")}
SECTION_HEADERS = {4: Struct("<9I4x"), 8: Struct("<IIQQQQIIQ8x")}
PROGRAM_HEADERS = {4: Struct("<III4xIII4x"), 8: Struct("<IIQQ8xQQ8x")}


class FileHeader(NamedTuple):
    e_type: int
    e_machine: int
    e_phoff: int
    e_shoff: int
    e_phnum: int
    e_shnum: int
    e_shstrndx: int


class ProgramHeader(NamedTuple):
    p_type: int
    p_flags: int
    p_offset: int
    p_vaddr: int
    p_filesz: int
    p_memsz: int


class SectionHeader(NamedTuple):
    sh_name: int
    sh_type: int
    sh_flags: int
    sh_addr: int
    sh_offset: int
    sh_size: int
    sh_link: int
    sh_info: int
    sh_addralign: int


def read_word_size(data: memoryview) -> int:
    """Validate the `e_ident` field of the file `data`, and return its word size in bytes."""
    slice_checked(data, 0, EI_DATA + 1, "e_ident")
    if data[EI_CLASS] not in WORD_SIZES:
        raise FormatError(f"not a 32-bit or 64-bit little-endian ELF file: EI_CLASS is {data[EI_CLASS]}")
    if data[EI_DATA] != ELFDATA2LSB:
        raise FormatError(f"not a little-endian ELF file: EI_DATA is {data[EI_DATA]}")
    return WORD_SIZES[data[EI_CLASS]]


def read_file_header(data: memoryview, word_size: int) -> FileHeader:
    return FileHeader(*unpack_record(FILE_HEADERS[word_size], data, "the ELF header"))


def read_program_headers(data: memoryview, word_size: int, header: FileHeader) -> list[ProgramHeader]:
    record = PROGRAM_HEADERS[word_size]
    table = slice_checked(data, header.e_phoff, header.e_phnum * record.size, "the program header table")
    if word_size == 4:  # Elf32_Phdr has p_flags after p_memsz
        return [ProgramHeader(p_type, p_flags, *fields) for p_type, *fields, p_flags in record.iter_unpack(table)]
    return list(map(ProgramHeader._make, record.iter_unpack(table)))


def read_section_headers(data: memoryview, word_size: int, offset: int, section_count: int) -> list[SectionHeader]:
    record = SECTION_HEADERS[word_size]
    table = slice_checked(data, offset, section_count * record.size, "the section header table")
    return list(map(SectionHeader._make, record.iter_unpack(table)))


def get_architecture_name(e_machine: int) -> str:
    """Return the name of `e_machine`, or its number if it is unknown. Only an uncommon machine imports pyelftools."""
    if e_machine in ARCHITECTURES:
        return ARCHITECTURES[e_machine]
    names = {value: name for name, value in ENUM_E_MACHINE.items()}
    return names.get(e_machine, str(e_machine)).removeprefix("EM_").lower()
