"""Edits the fields of a 64-bit Mach-O image. It shares no code with probelink."""

import hashlib
import struct

HEADER_SIZE, SEGMENT_SIZE, SECTION_SIZE = 32, 72, 80
COMMANDS = {
    "SYMTAB": 0x2,
    "UNIXTHREAD": 0x5,
    "DYSYMTAB": 0xB,
    "LOAD_DYLIB": 0xC,
    "ID_DYLIB": 0xD,
    "LOAD_DYLINKER": 0xE,
    "SEGMENT_64": 0x19,
    "ROUTINES_64": 0x1A,
    "UUID": 0x1B,
    "CODE_SIGNATURE": 0x1D,
    "VERSION_MIN_IPHONEOS": 0x25,
    "FUNCTION_STARTS": 0x26,
    "ENCRYPTION_INFO_64": 0x2C,
    "BUILD_VERSION": 0x32,
    "RPATH": 0x8000001C,
    "DYLD_INFO_ONLY": 0x80000022,
    "MAIN": 0x80000028,
    "DYLD_EXPORTS_TRIE": 0x80000033,
    "DYLD_CHAINED_FIXUPS": 0x80000034,
}
# The `struct` format of each field of a record, in order.
LAYOUTS = {
    "header": "magic:I cputype:I cpusubtype:I filetype:I ncmds:I sizeofcmds:I flags:I",
    "SEGMENT_64": "cmd:I cmdsize:I name:16s vmaddr:Q vmsize:Q fileoff:Q filesize:Q maxprot:I initprot:I "
    "nsects:I flags:I",
    "section": "name:16s segname:16s addr:Q size:Q offset:I align:I reloff:I nreloc:I flags:I",
    "SYMTAB": "cmd:I cmdsize:I symoff:I nsyms:I stroff:I strsize:I",
    "DYSYMTAB": "cmd:I cmdsize:I ilocalsym:I nlocalsym:I unused:40s indirectsymoff:I nindirectsyms:I",
    "BUILD_VERSION": "cmd:I cmdsize:I platform:I minos:I sdk:I ntools:I",
    "MAIN": "cmd:I cmdsize:I entryoff:Q",
    "DYLD_INFO_ONLY": "cmd:I cmdsize:I rebase_off:I rebase_size:I bind_off:I bind_size:I",
    "other": "cmd:I cmdsize:I dataoff:I datasize:I",
    "chained_header": "version:I starts_offset:I imports_offset:I symbols_offset:I imports_count:I imports_format:I",
    "chain_starts": "size:I page_size:H pointer_format:H segment_offset:Q max_valid_pointer:I page_count:H",
    "unwind_header": "version:I encodings:I encoding_count:I personalities:I personality_count:I index:I index_count:I",
    "unwind_index": "function:I page:I lsdas:I",
    "code_directory": "magic:I length:I version:I flags:I hash_offset:I ident_offset:I special_count:I page_count:I "
    "code_limit:I hash_size:B hash_type:B platform:B page_shift:B",
}


class Record:
    """A view of the record at offset `start` of `data`, whose attributes read and write its fields."""

    def __init__(self, data, start, layout_name):
        fields, offset = {}, start
        for field in LAYOUTS.get(layout_name, LAYOUTS["other"]).split():
            name, field_format = field.split(":")
            fields[name] = (">" if layout_name == "code_directory" else "<") + field_format, offset
            offset += struct.calcsize(fields[name][0])
        self.__dict__.update(data=data, start=start, fields=fields)

    def __getattr__(self, name):
        field_format, offset = self.fields[name]
        return struct.unpack_from(field_format, self.data, offset)[0]

    def set_fields(self, **values):
        for name, value in values.items():
            field_format, offset = self.fields[name]
            struct.pack_into(field_format, self.data, offset, value)

    def add_to_field(self, name, addend):
        self.set_fields(**{name: getattr(self, name) + addend})


class Editor:
    def __init__(self, contents):
        self.data = bytearray(contents)
        self.header = Record(self.data, 0, "header")
        self.is_resigned = True
        commands = self.list_commands("CODE_SIGNATURE")
        self.signature_offset = commands[0].dataoff if commands else 0

    def list_commands(self, name):
        commands, offset = [], HEADER_SIZE
        for _ in range(self.header.ncmds):
            command = Record(self.data, offset, name)
            commands += [command] * (command.cmd == COMMANDS[name])
            offset += command.cmdsize
        return commands

    def get_command(self, name):
        return self.list_commands(name)[0]

    def get_segment(self, name):
        return next(item for item in self.list_commands("SEGMENT_64") if item.name.rstrip(b"\0") == name.encode())

    def get_section(self, name):
        sections = (
            Record(self.data, segment.start + SEGMENT_SIZE + index * SECTION_SIZE, "section")
            for segment in self.list_commands("SEGMENT_64")
            for index in range(segment.nsects)
        )
        return next(section for section in sections if section.name.rstrip(b"\0") == name.encode())

    def get_record(self, start, layout_name):
        return Record(self.data, start, layout_name)

    def get_code_directory(self):
        return self.get_record(
            self.signature_offset + self.read_integer(self.signature_offset + 16, ">I"), "code_directory"
        )

    def read_integer(self, offset, integer_format="<I"):
        return struct.unpack_from(integer_format, self.data, offset)[0]

    def write_integer(self, offset, value, integer_format="<I"):
        struct.pack_into(integer_format, self.data, offset, value)

    def write_bytes(self, offset, contents):
        self.data[offset : offset + len(contents)] = contents

    def replace_bytes(self, old, new):
        """Overwrite the start of the first occurrence of `old` with `new`."""
        self.write_bytes(self.data.index(old), new)

    def add_command(self, name, body):
        command = struct.pack("<2I", COMMANDS[name], 8 + len(body)) + body
        self.write_bytes(HEADER_SIZE + self.header.sizeofcmds, command)
        self.header.set_fields(ncmds=self.header.ncmds + 1, sizeofcmds=self.header.sizeofcmds + len(command))

    def duplicate_command(self, name):
        command = self.get_command(name)
        self.add_command(name, bytes(self.data[command.start + 8 : command.start + command.cmdsize]))

    def remove_command(self, name):
        command, end = self.get_command(name), HEADER_SIZE + self.header.sizeofcmds
        start, size = command.start, command.cmdsize
        self.data[start:end] = self.data[start + size : end] + bytes(size)
        self.header.set_fields(ncmds=self.header.ncmds - 1, sizeofcmds=self.header.sizeofcmds - size)

    def write_opcodes(self, table_name, opcodes):
        """Replace the "rebase" or "bind" table with the shorter `opcodes`."""
        command = self.get_command("DYLD_INFO_ONLY")
        assert len(opcodes) <= getattr(command, f"{table_name}_size")
        self.write_bytes(getattr(command, f"{table_name}_off"), opcodes)
        command.set_fields(**{f"{table_name}_size": len(opcodes)})

    def build_contents(self):
        """Return the image, with new page hashes unless `is_resigned` was cleared."""
        if self.signature_offset and self.is_resigned:
            directory = self.get_code_directory()
            hashes = compute_page_hashes(self.data[: self.signature_offset], "sha256", 12)
            self.write_bytes(directory.start + directory.hash_offset, hashes)
        return bytes(self.data)


def compute_page_hashes(code, algorithm, page_shift):
    pages = (code[offset : offset + (1 << page_shift)] for offset in range(0, len(code), 1 << page_shift))
    return b"".join(hashlib.new(algorithm, page).digest() for page in pages)


def create_universal_file(*images, alignment=0x4000):
    header, body = struct.pack(">2I", 0xCAFEBABE, len(images)), b""
    for image in images:
        cpu = struct.unpack_from("<2I", image, 4)
        header += struct.pack(">5I", *cpu, alignment + len(body), len(image), alignment.bit_length() - 1)
        body += image + bytes(-len(image) % alignment)
    return header.ljust(alignment, b"\0") + body
