"""Parses the load commands, sections and symbols of a linked Mach-O image.

Every address in this package is relative to the Mach header, unless it is described as a VM address.
"""

import mmap
import struct
from bisect import bisect_right
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

lazy import numpy as np

MH_MAGIC, MH_MAGIC_64 = 0xFEEDFACE, 0xFEEDFACF
MH_EXECUTE, MH_PIE = 2, 0x200000
# Maps each cputype value to its architecture name.
ARCHITECTURES = {0x01000007: "x86_64", 0x0100000C: "arm64", 0x0200000C: "arm64_32", 12: "arm"}
CPU_SUBTYPE_MASK, CPU_SUBTYPE_ARM64E = 0x00FFFFFF, 2

LC_SEGMENT, LC_SYMTAB, LC_DYSYMTAB, LC_SEGMENT_64, LC_CODE_SIGNATURE = 0x1, 0x2, 0xB, 0x19, 0x1D
LC_DYLD_INFO_ONLY, LC_DYLD_EXPORTS_TRIE, LC_DYLD_CHAINED_FIXUPS = 0x80000022, 0x80000033, 0x80000034
LC_FUNCTION_STARTS, LC_DATA_IN_CODE, LC_MAIN = 0x26, 0x29, 0x80000028
# Maps the cmd value of each dylib load command to its load kind.
DYLIB_LOAD_KINDS = {0xC: "load", 0x80000018: "weak", 0x8000001F: "reexport", 0x80000023: "upward"}
LOAD_COMMAND_HEADER_SIZE = 8

SECTION_TYPE = 0xFF
S_ZEROFILL, S_CSTRING_LITERALS, S_LITERAL_POINTERS = 0x1, 0x2, 0x5
S_NON_LAZY_SYMBOL_POINTERS, S_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS = 0x6, 0x7, 0x8
S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS, S_INIT_FUNC_OFFSETS = 0x9, 0xA, 0x16
S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_ZEROFILL, S_THREAD_LOCAL_VARIABLES = 0x11, 0x12, 0x13
S_THREAD_LOCAL_VARIABLE_POINTERS, S_DTRACE_DOF = 0x14, 0xF
S_4BYTE_LITERALS, S_8BYTE_LITERALS, S_16BYTE_LITERALS = 0x3, 0x4, 0xE
S_ATTR_INSTRUCTIONS = 0x80000400  # S_ATTR_PURE_INSTRUCTIONS | S_ATTR_SOME_INSTRUCTIONS

N_STAB, N_PEXT, N_TYPE, N_EXT = 0xE0, 0x10, 0x0E, 0x01
N_UNDF, N_ABS, N_SECT = 0x0, 0x2, 0xE
N_ARM_THUMB_DEF, N_WEAK_REF, N_WEAK_DEF = 0x8, 0x40, 0x80

WEAK_LOOKUP_ORDINAL = -3
SPECIAL_ORDINAL_NAMES = {0: "this image", -1: "the main executable", -2: "flat lookup", -3: "weak lookup"}
MEMORY_PADDING_SIZE = 64  # The padding allows fixed-size reads near the end of the last segment


class MalformedError(Exception):
    """The image violates the Mach-O format, so it cannot be compared."""


class Segment(NamedTuple):
    name: str
    start: int
    size: int
    file_offset: int
    file_size: int
    max_protection: int
    protection: int
    flags: int


class Section(NamedTuple):
    segment_name: str
    name: str
    start: int
    end: int
    file_offset: int
    p2align: int
    flags: int
    first_indirect_index: int
    stub_size: int

    def __str__(self):
        return f"{self.segment_name},{self.name}"

    @property
    def type(self):
        return self.flags & SECTION_TYPE

    @property
    def is_zerofill(self):
        return self.type in (S_ZEROFILL, S_THREAD_LOCAL_ZEROFILL)

    @property
    def is_code(self):
        return bool(self.flags & S_ATTR_INSTRUCTIONS) and not self.is_synthetic

    @property
    def has_mergeable_pointers(self):
        """Whether the section contains pointers that a linker may deduplicate by target."""
        return self.type == S_LITERAL_POINTERS or self.name == "__objc_classrefs"

    @property
    def has_word_literals(self):
        """Whether the section contains literals of 4, 8 or 16 bytes, which a linker deduplicates by value."""
        return self.name == "__literals" or self.type in (S_4BYTE_LITERALS, S_8BYTE_LITERALS, S_16BYTE_LITERALS)

    @property
    def is_got(self):
        return self.type in (S_NON_LAZY_SYMBOL_POINTERS, S_LAZY_SYMBOL_POINTERS, S_THREAD_LOCAL_VARIABLE_POINTERS)

    @property
    def is_synthetic(self):
        """Whether the layout is linker-specific, so that only the targets of the entries can be compared."""
        has_synthetic_name = self.name in ("__stub_helper", "__objc_stubs", "__unwind_info", "__eh_frame")
        return has_synthetic_name or self.is_got or self.type in (S_SYMBOL_STUBS, S_DTRACE_DOF)


NULL_SECTION = Section("", "", 0, 0, 0, 0, 0, 0, 0)


class Symbol(NamedTuple):
    """An nlist entry. `value` is a VM address, and `section_number` starts at 1."""

    name: str
    type: int
    section_number: int
    desc: int
    value: int


class ByteReader:
    """Reads values sequentially from `buffer`, starting at `offset`."""

    def __init__(self, buffer, offset=0):
        self.buffer, self.offset = buffer, offset

    def read_byte(self):
        self.offset += 1
        return self.buffer[self.offset - 1]

    def read_struct(self, struct_format):
        values = struct.unpack_from(struct_format, self.buffer, self.offset)
        self.offset += struct.calcsize(struct_format)
        return values

    def read_uleb(self):
        value = shift = 0
        while (byte := self.read_byte()) & 0x80:
            value |= (byte & 0x7F) << shift
            shift += 7
        return value | byte << shift

    def read_sleb(self):
        start_offset, value = self.offset, self.read_uleb()
        return sign_extend(value, 7 * (self.offset - start_offset))

    def read_string(self):
        start_offset, self.offset = self.offset, self.buffer.index(0, self.offset) + 1
        return self.buffer[start_offset : self.offset - 1].decode("latin-1")


def sign_extend(value, bit_width):
    """Interpret the low `bit_width` bits of `value`, an integer or an array, as two's complement."""
    sign_bit = 1 << bit_width - 1
    return ((value & 2 * sign_bit - 1) ^ sign_bit) - sign_bit


def read_string_at(buffer, offset):
    return ByteReader(buffer, offset).read_string()


def read_command_string(command):
    """Return the string whose offset is the first field after the header of the load command `command`."""
    return read_string_at(command + b"\0", int.from_bytes(command[8:12], "little"))


def _decode_name(padded_name):
    return read_string_at(padded_name + b"\0", 0)


class Image:
    """The thin image at `path`, or in the bytes `contents` if they are passed."""

    def __init__(self, path, contents=None):
        self.file_contents = Path(path).read_bytes() if contents is None else contents
        header = struct.unpack_from("<7I", self.file_contents)
        magic, cpu_type, self.cpu_subtype, self.file_type, command_count, _, self.flags = header
        if magic not in (MH_MAGIC, MH_MAGIC_64) or cpu_type not in ARCHITECTURES:
            raise MalformedError(f"not a supported thin Mach-O file: magic {magic:#x}, cputype {cpu_type:#x}")
        self.arch = ARCHITECTURES[cpu_type]
        self.is_arm64e = self.arch == "arm64" and self.cpu_subtype & CPU_SUBTYPE_MASK == CPU_SUBTYPE_ARM64E
        self.pointer_size = 8 if magic == MH_MAGIC_64 else 4
        self.is_position_independent = self.file_type != MH_EXECUTE or bool(self.flags & MH_PIE)
        self._parse_commands(command_count)
        self._parse_segments()
        content_segments = (segment for segment in self.segments if segment.name not in ("__LINKEDIT", "__UNIXSTACK"))
        self.size = max(segment.start + segment.size for segment in content_segments)
        nonempty_sections = (section for section in self.sections if section.end > section.start)
        self.nonempty_sections = sorted(nonempty_sections, key=lambda section: section.start)
        self._section_starts = [section.start for section in self.nonempty_sections]
        self.memory = self._map_segments()

    def _parse_commands(self, command_count):
        self.commands = []  # Each entry is (cmd, the bytes of the whole command).
        offset = 32 if self.pointer_size == 8 else 28
        for _ in range(command_count):
            command_type, command_size = struct.unpack_from("<II", self.file_contents, offset)
            self.commands.append((command_type, self.file_contents[offset : offset + command_size]))
            offset += command_size
        self.header_size = offset

    def _parse_segments(self):
        readers = [
            ByteReader(command, LOAD_COMMAND_HEADER_SIZE)
            for command_type, command in self.commands
            if command_type in (LC_SEGMENT, LC_SEGMENT_64)
        ]
        headers = [reader.read_struct("<16s4Q4I" if self.pointer_size == 8 else "<16s4I4I") for reader in readers]
        # `base` is the VM address of the Mach header.
        self.base = next(vmaddr for _, vmaddr, _, fileoff, filesize, *_ in headers if fileoff == 0 and filesize)
        self.segments, self.sections = [], []
        for reader, (name, vmaddr, *fields, section_count, flags) in zip(readers, headers, strict=True):
            self.segments.append(Segment(_decode_name(name), vmaddr - self.base, *fields, flags))
            self.sections += [self._parse_section(reader) for _ in range(section_count)]

    def _parse_section(self, reader):
        struct_format = "<16s16s2QII8x3I4x" if self.pointer_size == 8 else "<16s16s2III8x3I"
        name, segment_name, vm_address, size, *fields = reader.read_struct(struct_format)
        start = vm_address - self.base
        return Section(_decode_name(segment_name), _decode_name(name), start, start + size, *fields)

    def _map_segments(self):
        """Return a new writable buffer that contains the segments as dyld would map them."""
        memory = mmap.mmap(-1, self.size + MEMORY_PADDING_SIZE)
        for segment in self.segments:
            if segment.file_size and segment.name != "__LINKEDIT":
                contents = memoryview(self.file_contents)[segment.file_offset : segment.file_offset + segment.file_size]
                memory[segment.start : segment.start + segment.file_size] = contents
        return memory

    def copy_memory(self):
        """Return a writable copy of `memory`. Zero fill is not copied, so that it takes no space."""
        memory = mmap.mmap(-1, len(self.memory))
        for segment in self.segments:
            if segment.file_size and segment.name != "__LINKEDIT":
                contents = slice(segment.start, segment.start + segment.file_size)
                memory[contents] = self.memory[contents]
        return memory

    def read_command(self, command_type, struct_format):
        """Return the fields after the header of the first load command of type `command_type`, or None."""
        for candidate_type, command in self.commands:
            if candidate_type == command_type:
                return struct.unpack_from(struct_format, command, LOAD_COMMAND_HEADER_SIZE)
        return None

    def read_linkedit_data(self, command_type):
        """Return the bytes that the linkedit_data_command of type `command_type` describes, or b"" if there is none."""
        offset, size = self.read_command(command_type, "<II") or (0, 0)
        return self.file_contents[offset : offset + size]

    def find_section_at(self, address):
        """Return the section that contains `address`, or NULL_SECTION."""
        index = bisect_right(self._section_starts, address) - 1
        if index >= 0 and address < self.nonempty_sections[index].end:
            return self.nonempty_sections[index]
        return NULL_SECTION

    def find_section_by_name(self, name):
        return next((section for section in self.sections if section.name == name), NULL_SECTION)

    def create_section_mask(self, addresses, predicate):
        """Return a boolean array that marks the `addresses` that are in a section that satisfies `predicate`."""
        sections = filter(predicate, self.nonempty_sections)
        boundaries = [boundary for section in sections for boundary in (section.start, section.end)]
        return np.searchsorted(np.array(boundaries, np.int64), addresses, "right") % 2 == 1

    def read_integer(self, address, size=4, is_signed=False):
        return int.from_bytes(self.memory[address : address + size], "little", signed=is_signed)

    def read_address(self, pointer_address):
        """Return the VM address that is stored at `pointer_address`, converted to a header-relative address."""
        return self.read_integer(pointer_address, self.pointer_size) - self.base

    @cached_property
    def dylibs(self):
        """(install name, load kind, current version, compatibility version) for each dylib, in ordinal order."""
        return [
            (read_command_string(command), DYLIB_LOAD_KINDS[command_type], *struct.unpack_from("<II", command, 16))
            for command_type, command in self.commands
            if command_type in DYLIB_LOAD_KINDS
        ]

    def get_library_name(self, ordinal):
        return SPECIAL_ORDINAL_NAMES[ordinal] if ordinal <= 0 else self.dylibs[ordinal - 1][0]

    @cached_property
    def symbols(self):
        table_offset, symbol_count, strings_offset, strings_size = self.read_command(LC_SYMTAB, "<4I")
        strings = self.file_contents[strings_offset : strings_offset + strings_size].decode("latin-1")
        nlist = struct.Struct("<IBBHQ" if self.pointer_size == 8 else "<IBBHI")
        entries = nlist.iter_unpack(self.file_contents[table_offset : table_offset + symbol_count * nlist.size])
        return [
            Symbol(strings[name_offset : strings.index("\0", name_offset)] if name_offset else "", *fields)
            for name_offset, *fields in entries
        ]

    @cached_property
    def function_starts(self):
        """The addresses in LC_FUNCTION_STARTS. Bit 0 is set for a Thumb function."""
        reader, addresses = ByteReader(self.read_linkedit_data(LC_FUNCTION_STARTS)), [0]
        while reader.offset < len(reader.buffer) and (delta := reader.read_uleb()):
            addresses.append(addresses[-1] + delta)
        return addresses[1:]

    @cached_property
    def thumb_bits(self):
        """A dictionary from the address of each function or symbol to 1 for Thumb code, and to 0 otherwise."""
        defined_symbols = (symbol for symbol in self.symbols if symbol.type & (N_STAB | N_TYPE) == N_SECT)
        symbol_bits = {symbol.value - self.base: int(bool(symbol.desc & N_ARM_THUMB_DEF)) for symbol in defined_symbols}
        return {address & ~1: address & 1 for address in self.function_starts} | symbol_bits

    @cached_property
    def data_in_code(self):
        """(address, size, kind) for each entry of LC_DATA_IN_CODE."""
        return list(struct.iter_unpack("<IHH", self.read_linkedit_data(LC_DATA_IN_CODE)))
