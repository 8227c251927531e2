"""The layouts of Mach-O records, and encoders for the header and the load commands that images and objects share.

A layout is a `Struct` object for plain Python, and a set of field offsets for kernels.
"""

import os
from struct import Struct

from probelink.formats.macho import constants as macho

type LoadCommand = tuple[int, bytes]  # the cmd field, and the body that follows cmdsize

MAGIC_BY_WORD_SIZE = {4: macho.MH_MAGIC, 8: macho.MH_MAGIC_64}
SEGMENT_COMMAND_BY_WORD_SIZE = {4: macho.LC_SEGMENT, 8: macho.LC_SEGMENT_64}

MACH_HEADER = Struct("<7I")  # magic, cputype, cpusubtype, filetype, ncmds, sizeofcmds, flags
HEADER_CPUTYPE = 4
HEADER_CPUSUBTYPE = 8
HEADER_CPUSUBTYPE = 8
HEADER_FILETYPE = 12
HEADER_NCMDS = 16
HEADER_SIZEOFCMDS = 20
HEADER_FLAGS = 24
HEADER_BASE_SIZE = 24  # the header size minus the word size: the flags field is padded to a word

LOAD_COMMAND = Struct("<2I")  # cmd, cmdsize
COMMAND_CMDSIZE = 4
COMMAND_HEADER_SIZE = 8

# A load command's `Struct` excludes cmd and cmdsize, but its field offsets are relative to the start of the command.
# A layout that depends on the word size is a dictionary keyed by the word size.

# segname, vmaddr, vmsize, fileoff, filesize, maxprot, initprot, nsects, flags
SEGMENT = {4: Struct("<16s4I4I"), 8: Struct("<16s4Q4I")}
SEGMENT_FIXED_SIZE = 40  # includes cmd and cmdsize, and excludes the four word-sized fields
SEGMENT_NSECTS_FROM_END = 8
SYMTAB = Struct("<4I")  # symoff, nsyms, stroff, strsize
SYMTAB_SYMOFF = 8
SYMTAB_NSYMS = 12
SYMTAB_STROFF = 16
SYMTAB_STRSIZE = 20
DYSYMTAB = Struct("<18I")
DYSYMTAB_INDIRECTSYMOFF = 56
DYSYMTAB_NINDIRECTSYMS = 60
LINKEDIT_DATA = Struct("<2I")  # dataoff, datasize
LINKEDIT_DATAOFF = 8
LINKEDIT_DATASIZE = 12
DYLIB = Struct("<4I")  # name offset, timestamp, current version, compatibility version
DYLD_INFO = Struct("<10I")  # offset and size of: rebase, bind, weak bind, lazy bind, export
BUILD_VERSION = Struct("<4I")  # platform, minos, sdk, ntools
BUILD_VERSION_PLATFORM = 8
BUILD_VERSION_MINOS = 12
VERSION_MIN = Struct("<2I")  # version, sdk
VERSION_MIN_VERSION = 8
LINKER_OPTION_COUNT_SIZE = 4  # the body of LC_LINKER_OPTION is a count, followed by that many NUL-terminated strings

# sectname, segname, addr, size, offset, align, reloff, nreloc, flags, reserved1, reserved2
SECTION = {4: Struct("<16s16s2I7I"), 8: Struct("<16s16s2Q7I4x")}
SECTION_NAME_SIZE = 16
SECTION_ADDR = 32  # followed by size; the offsets below are relative to the end of these two word-sized fields
SECTION_OFFSET = 0
SECTION_ALIGN = 4
SECTION_RELOFF = 8
SECTION_NRELOC = 12
SECTION_FLAGS = 16
SECTION_RESERVED1 = 20
SECTION_FIXED_SIZE = 56  # excludes the three word-sized fields

NLIST = {4: Struct("<IBBHI"), 8: Struct("<IBBHQ")}  # n_strx, n_type, n_sect, n_desc, n_value
NLIST_TYPE = 4
NLIST_SECT = 5
NLIST_DESC = 6
NLIST_VALUE = 8  # word-sized, and the last field

DATA_IN_CODE_SIZE = 8  # offset (4 bytes), length (2), kind (2)
DATA_IN_CODE_LENGTH = 4


def encode_header(
    word_size: int, cputype: int, cpusubtype: int, filetype: int, commands: list[LoadCommand], flags: int = 0
) -> bytes:
    """Return the Mach-O header, followed by `commands`."""
    encoded_commands = b"".join([encode_command(word_size, cmd, body) for cmd, body in commands])
    header = MACH_HEADER.pack(
        MAGIC_BY_WORD_SIZE[word_size], cputype, cpusubtype, filetype, len(commands), len(encoded_commands), flags
    )
    return header.ljust(HEADER_BASE_SIZE + word_size, b"\0") + encoded_commands


def encode_command(word_size: int, cmd: int, body: bytes) -> bytes:
    """Return the load command of type `cmd`, with `body` padded to a multiple of `word_size`."""
    body += bytes(-len(body) % word_size)
    return LOAD_COMMAND.pack(cmd, COMMAND_HEADER_SIZE + len(body)) + body


def create_segment_command(
    word_size: int,
    segment_name: str,
    section_headers: list[bytes],
    *,
    address_range: tuple[int, int] = (0, 0),
    file_range: tuple[int, int] = (0, 0),
    protections: tuple[int, int] = (0, 0),
    flags: int = 0,
) -> LoadCommand:
    """Return a segment command. Each range is a start and a size, and `protections` is maxprot and initprot."""
    fields = SEGMENT[word_size].pack(
        os.fsencode(segment_name), *address_range, *file_range, *protections, len(section_headers), flags
    )
    return SEGMENT_COMMAND_BY_WORD_SIZE[word_size], fields + b"".join(section_headers)


def encode_section_header(
    word_size: int,
    segment_name: str,
    section_name: str,
    *,
    address_range: tuple[int, int] = (0, 0),
    file_offset: int = 0,
    p2align: int = 0,
    relocations: tuple[int, int] = (0, 0),
    flags: int = 0,
    first_indirect_symbol: int = 0,
    stub_size: int = 0,
) -> bytes:
    """Return a section header. `address_range` is addr and size, and `relocations` is reloff and nreloc."""
    return SECTION[word_size].pack(
        *(os.fsencode(section_name), os.fsencode(segment_name)),
        *(*address_range, file_offset, p2align),
        *clear_offset_if_empty(*relocations),
        *(flags, first_indirect_symbol, stub_size),
    )


def create_symtab_command(symbols: tuple[int, int], strings: tuple[int, int]) -> LoadCommand:
    """Return LC_SYMTAB. `symbols` is symoff and nsyms, and `strings` is stroff and strsize."""
    return macho.LC_SYMTAB, SYMTAB.pack(*symbols, *strings)


def create_dysymtab_command(
    symbol_counts: list[int], indirect_symbols: tuple[int, int], local_relocations: tuple[int, int] = (0, 0)
) -> LoadCommand:
    """Return LC_DYSYMTAB for the `symbol_counts` of the local, external and undefined symbols.

    `indirect_symbols` and `local_relocations` are each the file offset and the entry count of a table.
    """
    local_count, external_count, undefined_count = symbol_counts
    return macho.LC_DYSYMTAB, DYSYMTAB.pack(
        *(0, local_count),
        *(local_count, external_count),
        *(local_count + external_count, undefined_count),
        *(0, 0, 0, 0, 0, 0),  # tocoff, ntoc, modtaboff, nmodtab, extrefsymoff, nextrefsyms
        *clear_offset_if_empty(*indirect_symbols),
        *(0, 0),  # extreloff, nextrel
        *clear_offset_if_empty(*local_relocations),
    )


def create_linker_option_command(tokens: list[bytes]) -> LoadCommand:
    count_field = len(tokens).to_bytes(LINKER_OPTION_COUNT_SIZE, "little")
    return macho.LC_LINKER_OPTION, count_field + b"\0".join([*tokens, b""])


def clear_offset_if_empty(file_offset: int, length: int) -> tuple[int, int]:
    """Return the offset and length fields of a table. By convention, an empty table has file offset 0."""
    return file_offset if length else 0, length
