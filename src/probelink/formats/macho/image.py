"""Parses a Mach-O file into Python objects. The linker instead parses object files in kernels, also using `records`."""

import os
lazy from collections.abc import Iterator
lazy from typing import Any

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.formats.macho.universal import get_architecture_name, is_universal, read_slices

WORD_SIZES = {macho.MH_MAGIC: 4, macho.MH_MAGIC_64: 8}


def is_macho(data: memoryview) -> bool:
    return int.from_bytes(data[:4], "little") in WORD_SIZES


def decode_c_string(data: bytes | memoryview) -> str:
    return os.fsdecode(bytes(data).partition(b"\0")[0])


class Section:
    def __init__(self, fields: tuple[Any, ...]) -> None:
        self.name, self.segment = decode_c_string(fields[0]), decode_c_string(fields[1])
        integer_fields: tuple[int, ...] = fields[2:]
        self.address, self.size, self.offset, self.p2align, self.reloff, self.nreloc, self.flags = integer_fields[:7]
        self.type = self.flags & macho.SECTION_TYPE


class Segment:
    def __init__(self, body: memoryview, word_size: int) -> None:
        segment_record, section_record = records.SEGMENT[word_size], records.SECTION[word_size]
        fields = unpack_record(segment_record, body, "a segment command")
        self.name = decode_c_string(fields[0])
        integer_fields: tuple[int, ...] = fields[1:]
        self.address, self.size, self.offset, self.file_size = integer_fields[:4]
        self.max_protection, self.protection, section_count, self.flags = integer_fields[4:]
        table_size = section_count * section_record.size
        table = slice_checked(body, segment_record.size, table_size, f"the section table of segment {self.name!r}")
        self.sections = [Section(fields) for fields in section_record.iter_unpack(table)]


class Symbol:
    __slots__ = ("desc", "name", "section", "type", "value")

    def __init__(self, name: str, n_type: int, n_sect: int, n_desc: int, n_value: int) -> None:
        self.name, self.type, self.section, self.desc, self.value = name, n_type, n_sect, n_desc, n_value


class Image:
    """A thin (single-architecture) Mach-O file of any file type, 32-bit or 64-bit."""

    def __init__(self, data: memoryview) -> None:
        if not is_macho(data):
            raise FormatError("not a Mach-O file")
        header: tuple[int, ...] = unpack_record(records.MACH_HEADER, data, "the Mach-O header")
        magic, self.cputype, self.cpusubtype, self.filetype, command_count, commands_size, self.flags = header
        self.data = data
        self.word_size = WORD_SIZES[magic]
        self.architecture = get_architecture_name(self.cputype, self.cpusubtype)
        commands_start = records.HEADER_BASE_SIZE + self.word_size
        self.commands_end = commands_start + commands_size
        table = data[commands_start : self.commands_end]  # like ld64, require only that each command is in the file
        self.commands = list(split_commands(table, command_count))
        self.segments = [
            Segment(body, self.word_size) for body in self.get_command_bodies(macho.LC_SEGMENT, macho.LC_SEGMENT_64)
        ]
        self.sections = [section for segment in self.segments for section in segment.sections]

    def get_command_bodies(self, *command_types: int) -> list[memoryview]:
        """Return each load command whose type is in `command_types`, without its cmd and cmdsize fields."""
        return [body for command_type, body in self.commands if command_type in command_types]

    def get_section_data(self, section: Section) -> memoryview:
        size = 0 if section.type in macho.ZEROFILL_TYPES else section.size
        return slice_checked(self.data, section.offset, size, f"section {section.segment},{section.name}")

    def get_linkedit_data(self, command_type: int) -> memoryview:
        """Return the data of the `linkedit_data_command` of type `command_type`, or an empty view if there is none."""
        for body in self.get_command_bodies(command_type):
            offset, size = unpack_record(records.LINKEDIT_DATA, body, f"load command {command_type:#x}")
            return slice_checked(self.data, offset, size, f"the data of load command {command_type:#x}")
        return memoryview(b"")

    def read_symbols(self) -> list[Symbol]:
        """Return the symbol table in file order, including stabs. The `section` of a symbol is one-based."""
        for body in self.get_command_bodies(macho.LC_SYMTAB):
            table_offset, symbol_count, strings_offset, strings_size = unpack_record(records.SYMTAB, body, "LC_SYMTAB")
            nlist = records.NLIST[self.word_size]
            table = slice_checked(self.data, table_offset, symbol_count * nlist.size, "the symbol table")
            names = bytes(slice_checked(self.data, strings_offset, strings_size, "the string table")) + b"\0"
            return [
                Symbol(os.fsdecode(names[name_offset : names.find(0, name_offset)]), *fields)
                for name_offset, *fields in nlist.iter_unpack(table)
            ]
        return []


def split_commands(table: memoryview, command_count: int) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the body of each of the first `command_count` load commands in `table`."""
    offset = 0
    for index in range(command_count):
        command_type, size = unpack_record(records.LOAD_COMMAND, table, "a load command", offset)
        if size < records.COMMAND_HEADER_SIZE:
            raise FormatError(f"corrupt: load command {index}: cmdsize {size} is below {records.COMMAND_HEADER_SIZE}")
        yield command_type, slice_checked(table, offset, size, "a load command")[records.COMMAND_HEADER_SIZE :]
        offset += size


def read_images(data: memoryview) -> list[Image]:
    """Return the image of each slice if `data` is a universal file, or else its only image."""
    if is_universal(data):
        return [Image(data[offset : offset + size]) for offset, size in read_slices(data).values()]
    return [Image(data)]
