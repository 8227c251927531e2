"""Reads the input objects, to resolve the ambiguities that the two images alone cannot resolve."""

import mmap
import struct
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from testkit.structure.image import (
    ARCHITECTURES,
    LC_SEGMENT,
    LC_SEGMENT_64,
    LC_SYMTAB,
    LOAD_COMMAND_HEADER_SIZE,
    MH_MAGIC,
    MH_MAGIC_64,
    N_SECT,
    N_STAB,
    N_TYPE,
    N_UNDF,
    N_WEAK_REF,
    S_4BYTE_LITERALS,
    S_8BYTE_LITERALS,
    S_16BYTE_LITERALS,
    S_ATTR_INSTRUCTIONS,
    SECTION_TYPE,
)

MH_OBJECT = 1
MACH_HEADER_64_SIZE = 32
FAT_MAGIC, ARCHIVE_MAGIC, MEMBER_HEADER_SIZE = b"\xca\xfe\xba\xbe", b"!<arch>\n", 60
FAT_ARCH = struct.Struct(">8x2I4x")  # offset, size
RELOCATION = struct.Struct("<II")  # r_address, bit fields
R_EXTERN, R_SYMBOLNUM = 1 << 27, 0xFFFFFF
LITERAL_SIZES = {S_4BYTE_LITERALS: 4, S_8BYTE_LITERALS: 8, S_16BYTE_LITERALS: 16}
COMMON_P2ALIGN_SHIFT, COMMON_P2ALIGN_MASK = 8, 0xF  # the field of n_desc
JUMP_TABLE_PREFIX, PRIVATE_LABEL_PREFIX = b"lJTI", b"l"


class Layout(NamedTuple):
    """The records that depend on the pointer size."""

    header_size: int
    segment_command_size: int
    section: struct.Struct  # the fields of InputSection
    nlist: struct.Struct  # n_strx, n_type, n_sect, n_desc, n_value
    compact_unwind_entry: struct.Struct  # function address, length, encoding


LAYOUTS_BY_MAGIC = {
    MH_MAGIC: Layout(28, 56, *map(struct.Struct, ["<16s16x7I8x", "<IBBHI", "<3I8x"])),
    MH_MAGIC_64: Layout(32, 72, *map(struct.Struct, ["<16s16x2Q5I12x", "<IBBHQ", "<QII16x"])),
}


class Definition(NamedTuple):
    """A symbol's definition in an object. It extends to the next symbol, and starts at `modulus` mod `alignment`."""

    padded_section_name: bytes  # empty for a common symbol
    size: int
    alignment: int
    modulus: int

    def is_aligned_at(self, address):
        return address % self.alignment == self.modulus


class InputSection(NamedTuple):
    padded_name: bytes
    address: int
    size: int
    file_offset: int
    p2align: int
    relocations_offset: int
    relocation_count: int
    flags: int


def list_input_files(workload_directory):
    """Return the paths of the files that link.rsp in `workload_directory` lists."""
    paths = [Path(workload_directory, line) for line in Path(workload_directory, "link.rsp").read_text().splitlines()]
    return [path for path in paths if path.is_file()]


def _extract_objects(buffer):
    """Yield each object in `buffer`, which is an object, an archive or a universal file."""
    if buffer[:4] == FAT_MAGIC:
        slice_count = buffer[7]
        for offset, size in FAT_ARCH.iter_unpack(buffer[8 : 8 + FAT_ARCH.size * slice_count]):
            yield from _extract_objects(buffer[offset : offset + size])
    elif buffer[:8] == ARCHIVE_MAGIC:
        offset = len(ARCHIVE_MAGIC)
        while header := bytes(buffer[offset : offset + MEMBER_HEADER_SIZE]):
            member_offset, member_size = offset + MEMBER_HEADER_SIZE, int(header[48:58])
            name_size = int(header[3:16]) if header.startswith(b"#1/") else 0
            yield from _extract_objects(buffer[member_offset + name_size : member_offset + member_size])
            offset = member_offset + member_size + member_size % 2
    elif len(buffer) >= MACH_HEADER_64_SIZE:
        magic, file_type = struct.unpack_from("<I8xI", buffer)
        if magic in LAYOUTS_BY_MAGIC and file_type == MH_OBJECT:
            yield ObjectFile(buffer, LAYOUTS_BY_MAGIC[magic])


def _encode_name(name):
    return name.encode("latin-1") + b"\0"


class ObjectFile:
    def __init__(self, buffer, layout):
        self.layout = layout
        self.buffer, self.sections, self.symbol_table, self.string_table = buffer, [], b"", b""
        cpu_type, command_count = struct.unpack_from("<4xI8xI", buffer)
        self.arch = ARCHITECTURES.get(cpu_type)
        offset = layout.header_size
        for _ in range(command_count):
            command_type, command_size = struct.unpack_from("<II", buffer, offset)
            if command_type in (LC_SEGMENT, LC_SEGMENT_64):
                section_headers = buffer[offset + layout.segment_command_size : offset + command_size]
                self.sections += map(InputSection._make, layout.section.iter_unpack(section_headers))
            elif command_type == LC_SYMTAB:
                symoff, nsyms, stroff, strsize = struct.unpack_from("<4I", buffer, offset + LOAD_COMMAND_HEADER_SIZE)
                self.symbol_table = buffer[symoff : symoff + layout.nlist.size * nsyms]
                self.string_table = bytes(buffer[stroff : stroff + strsize])
            offset += command_size

    def has_symbol_name(self, name):
        return _encode_name(name) in self.string_table

    def iterate_definitions(self):
        """Yield (name, Definition) for each symbol that is defined in a section, and for each common symbol."""
        labels, strings = [], self.string_table.decode("latin-1")
        for name_offset, symbol_type, section_number, desc, value in self.layout.nlist.iter_unpack(self.symbol_table):
            name = strings[name_offset : strings.index("\0", name_offset)]
            if symbol_type & (N_STAB | N_TYPE) == N_SECT:
                labels.append((section_number, value, name))
            elif symbol_type & (N_STAB | N_TYPE) == N_UNDF and value:
                yield name, Definition(b"", value, 1 << (desc >> COMMON_P2ALIGN_SHIFT & COMMON_P2ALIGN_MASK), 0)
        previous_section_number = start = end = None
        for section_number, value, name in sorted(labels, reverse=True):
            section = self.sections[section_number - 1]
            if section_number != previous_section_number:
                previous_section_number, start = section_number, section.address + section.size
                end = start
            if value < start:
                start, end = value, start
            alignment = 1 << section.p2align
            yield name, Definition(section.padded_name, end - start, alignment, value % alignment)

    def has_unreferenced_undefined_symbol(self):
        """Return whether the object lists an undefined symbol that no relocation refers to, as `ld -r` can."""
        fields = (bit_fields for section in self.sections for _, bit_fields in self._iterate_relocations(section))
        referenced_indexes = {bit_fields & R_SYMBOLNUM for bit_fields in fields if bit_fields & R_EXTERN}
        return any(
            symbol_type & (N_STAB | N_TYPE) == N_UNDF and not value and index not in referenced_indexes
            for index, (_, symbol_type, _, _, value) in enumerate(self.layout.nlist.iter_unpack(self.symbol_table))
        )

    def iterate_reference_weaknesses(self, name):
        """Yield whether the undefined symbol `name` is a weak reference, if the object has that symbol."""
        for name_offset, symbol_type, _, desc, _ in self.layout.nlist.iter_unpack(self.symbol_table):
            if symbol_type & (N_STAB | N_TYPE) == N_UNDF and self.string_table.startswith(
                _encode_name(name), name_offset
            ):
                yield bool(desc & N_WEAK_REF)

    def _iterate_relocations(self, section):
        return RELOCATION.iter_unpack(
            self.buffer[section.relocations_offset :][: RELOCATION.size * section.relocation_count]
        )

    def iterate_literals(self):
        for section in self.sections:
            if literal_size := LITERAL_SIZES.get(section.flags & SECTION_TYPE):
                for offset in range(section.file_offset, section.file_offset + section.size, literal_size):
                    yield bytes(self.buffer[offset : offset + literal_size])

    def iterate_labeled_contents(self, prefix, is_code):
        """Yield the contents from each label that starts with `prefix` to the next label, in code or in data."""
        for section_number, section in enumerate(self.sections, 1):
            if bool(section.flags & S_ATTR_INSTRUCTIONS) != is_code or not section.file_offset:
                continue
            labels = sorted(
                (value - section.address, name_offset)
                for name_offset, _, symbol_section, _, value in self.layout.nlist.iter_unpack(self.symbol_table)
                if symbol_section == section_number
            )
            for (start, name_offset), (end, _) in pairwise([*labels, (section.size, 0)]):
                if self.string_table.startswith(prefix, name_offset):
                    yield bytes(self.buffer[section.file_offset + start : section.file_offset + end])

    def iterate_unwind_encodings(self, function_name):
        """Yield the compact unwind encoding of each function named `function_name`."""
        symbols, encoded_name = list(self.layout.nlist.iter_unpack(self.symbol_table)), _encode_name(function_name)
        function_addresses = {
            value
            for name_offset, symbol_type, _, _, value in symbols
            if symbol_type & (N_STAB | N_TYPE) == N_SECT and self.string_table.startswith(encoded_name, name_offset)
        }
        for section in self.sections:
            if section.padded_name != b"__compact_unwind":
                continue
            for offset, bit_fields in self._iterate_relocations(section):
                if offset % self.layout.compact_unwind_entry.size == 0:
                    addend, length, encoding = self.layout.compact_unwind_entry.unpack_from(
                        self.buffer, section.file_offset + offset
                    )
                    symbol_value = symbols[bit_fields & R_SYMBOLNUM][-1] if bit_fields & R_EXTERN else 0
                    if length and symbol_value + addend in function_addresses:
                        yield encoding


class InputObjects:
    """The objects for `arch` in the files at `paths`. The files are read on first use."""

    def __init__(self, paths, arch):
        self.paths, self.arch = paths, arch

    @cached_property
    def objects(self):
        objects = []
        for path in self.paths:
            with open(path, "rb") as file:
                objects += _extract_objects(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        return [object_file for object_file in objects if object_file.arch == self.arch]

    @cached_property
    def definitions(self):
        """A dictionary from each symbol name to the set of its Definitions."""
        definitions = {}
        for object_file in self.objects:
            for name, definition in object_file.iterate_definitions():
                definitions.setdefault(name, set()).add(definition)
        return definitions

    @cached_property
    def has_unreferenced_undefined_symbol(self):
        return any(object_file.has_unreferenced_undefined_symbol() for object_file in self.objects)

    @cached_property
    def literals(self):
        return {literal for object_file in self.objects for literal in object_file.iterate_literals()}

    @cached_property
    def jump_tables(self):
        """The distinct jump tables without their trailing zero bytes, in order of decreasing length."""
        objects = (object_file for object_file in self.objects if JUMP_TABLE_PREFIX in object_file.string_table)
        contents = (object_file.iterate_labeled_contents(JUMP_TABLE_PREFIX, is_code=True) for object_file in objects)
        tables = {table.rstrip(b"\0") for table in chain.from_iterable(contents)}
        return sorted(filter(None, tables), key=len, reverse=True)

    @cached_property
    def anonymous_constants(self):
        """The contents of the data atoms that have a private label, without their trailing zero bytes."""
        contents = (item.iterate_labeled_contents(PRIVATE_LABEL_PREFIX, is_code=False) for item in self.objects)
        return {constant.rstrip(b"\0") for constant in chain.from_iterable(contents)}

    def strip_jump_tables(self, code):
        """Return `code` without any trailing jump tables and zero bytes."""
        code = code.rstrip(b"\0")
        table = next((table for table in self.jump_tables if len(table) < len(code) and code.endswith(table)), None)
        return self.strip_jump_tables(code.removesuffix(table)) if table else code

    def has_strong_and_weak_references(self, name):
        return len({is_weak for item in self.objects for is_weak in item.iterate_reference_weaknesses(name)}) > 1

    def count_definitions(self, name):
        return sum(other == name for object_file in self.objects for other, _ in object_file.iterate_definitions())

    def has_symbol_name(self, name):
        return any(object_file.has_symbol_name(name) for object_file in self.objects)

    def find_unwind_encodings(self, function_name):
        objects = (object_file for object_file in self.objects if object_file.has_symbol_name(function_name))
        return {encoding for object_file in objects for encoding in object_file.iterate_unwind_encodings(function_name)}
