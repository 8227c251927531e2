"""Reads and writes the DTrace Object Format (DOF), which <sys/dtrace.h> defines.

The writer produces the same layout as Xcode's linker, with one DOF blob for each provider.
"""

import os
import struct
from struct import Struct

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record

__all__ = ["Attribute", "Instance", "Probe", "Provider", "read_dof", "write_dof"]

type Attribute = tuple[int, ...]  # name stability, data stability, dependency class

MAGIC = b"\x7fDOF"
MODEL_BY_WORD_SIZE = {4: 1, 8: 2}  # DOF_MODEL_ILP32, DOF_MODEL_LP64
ENCODE_LSB = 1
VERSION = 3  # in Apple's version, a site offset is relative to the blob instead of the function
DIF_MACHINE = (2, 8, 8)  # instruction set version, integer register count, tuple register count
SECF_LOAD = 1
RELO_SETX = 1

# dof_hdr_t: magic, model, encoding, version, DIF_MACHINE, flags, hdrsize, secsize, secnum, secoff, loadsz, filesz
FILE_HEADER = Struct("<4s6B6x4I3Q8x")
SECTION_HEADER = Struct("<4I2Q")  # dof_sec_t: type, align, flags, entsize, offset, size
# dof_probe_t: addr (always 0), func, name, nargv, xargv, argidx, offidx, nargc, xargc, noffs, enoffidx, nenoffs
PROBE_RECORD = Struct("<8x6I2BHIH6x")
PROVIDER_RECORD = Struct("<5I20sI")  # dof_provider_t: strtab, probes, prargs, proffs, name, attributes, prenoffs
ATTRIBUTE_RECORD = Struct("<x3B")  # dof_attr_t: class, data, name
RELOCATION_RECORD = Struct("<2IQ8x")  # dof_relodesc_t: name, type, offset
RELOCATION_HEADER = Struct("<3I")  # dof_relohdr_t: strtab, relsec, tgtsec
SITE_OFFSET_SIZE = 4

SECT_STRTAB = 8
SECT_RELTAB = 10
SECT_URELHDR = 12
SECT_PROVIDER = 15
SECT_PROBES = 16
SECT_PRARGS = 17
SECT_PROFFS = 18
SECT_PRENOFFS = 26
# Maps each section type to its alignment and entry size, in the order of the section header table.
SECTION_LAYOUTS = {
    SECT_STRTAB: (1, 0),
    SECT_PROBES: (8, PROBE_RECORD.size),
    SECT_PRARGS: (1, 1),
    SECT_PROFFS: (4, SITE_OFFSET_SIZE),
    SECT_PRENOFFS: (4, SITE_OFFSET_SIZE),
    SECT_PROVIDER: (4, 0),
    SECT_RELTAB: (8, RELOCATION_RECORD.size),
    SECT_URELHDR: (4, 0),
}

MAX_ARGUMENT_COUNT = 0xFF
MAX_SITE_COUNT = 0xFFFF  # applies separately to the probe sites and the is-enabled sites of each instance


class Instance:
    """The sites of one probe in one function. Each site is a signed offset from the start of the blob."""

    def __init__(self, function: str, sites: list[int], enabled_sites: list[int]) -> None:
        self.function, self.sites, self.enabled_sites = function, sites, enabled_sites


class Probe:
    """A probe with its native argument types (`arguments`) and one instance for each function that has a site."""

    def __init__(self, name: str, arguments: list[str], instances: list[Instance]) -> None:
        self.name, self.arguments, self.instances = name, arguments, instances


class Provider:
    """A provider. `attributes` has the stability of its provider, module, function, name and args components."""

    def __init__(self, name: str, attributes: list[Attribute], probes: list[Probe]) -> None:
        self.name, self.attributes, self.probes = name, attributes, probes


def write_dof(provider: Provider, word: int) -> bytes:
    """Return the DOF blob of `provider` for a target whose word size is `word` bytes.

    The size of the blob does not depend on the values of the site offsets.
    """
    writer = DofWriter()
    for probe in provider.probes:
        writer.add_probe(probe)
    writer.add_provider(provider)
    return writer.build_blob(word)


class DofWriter:
    def __init__(self) -> None:
        self.sections = {section_type: bytearray() for section_type in SECTION_LAYOUTS}
        self.add_strings("")

    def append_bytes(self, section_type: int, contents: bytes) -> int:
        """Append `contents` to the section of type `section_type`, and return its offset in that section."""
        offset = len(self.sections[section_type])
        self.sections[section_type] += contents
        return offset

    def add_strings(self, *strings: str) -> int:
        """Append `strings` to the string table, and return the offset of the first one."""
        return self.append_bytes(SECT_STRTAB, b"".join(os.fsencode(string) + b"\0" for string in strings))

    def add_sites(self, section_type: int, site_offsets: list[int]) -> int:
        """Append `site_offsets` to the section of type `section_type`, and return the index of the first one."""
        return self.append_bytes(section_type, struct.pack(f"<{len(site_offsets)}i", *site_offsets)) // SITE_OFFSET_SIZE

    def add_probe(self, probe: Probe) -> None:
        name_offset = self.add_strings(probe.name)
        # Probe symbols encode only native types, so each argument is translated to itself.
        argument_count = len(probe.arguments)
        nargv = self.add_strings(*probe.arguments)
        xargv = self.add_strings(*probe.arguments)
        argidx = self.append_bytes(SECT_PRARGS, bytes(range(argument_count)))
        for instance in probe.instances:
            function_offset = self.add_strings(instance.function)
            offidx = self.add_sites(SECT_PROFFS, instance.sites)
            enoffidx = self.add_sites(SECT_PRENOFFS, instance.enabled_sites)
            record = PROBE_RECORD.pack(
                *(function_offset, name_offset, nargv, xargv, argidx, offidx, argument_count, argument_count),
                *(len(instance.sites), enoffidx, len(instance.enabled_sites)),
            )
            record_offset = self.append_bytes(SECT_PROBES, record)
            self.append_bytes(SECT_RELTAB, RELOCATION_RECORD.pack(function_offset, RELO_SETX, record_offset))

    def add_provider(self, provider: Provider) -> None:
        """Add the records that refer to sections by index. All probes must have been added."""
        if not self.sections[SECT_PRENOFFS]:
            del self.sections[SECT_PRENOFFS]
        indexes = {section_type: index for index, section_type in enumerate(self.sections)}
        strtab, probes = indexes[SECT_STRTAB], indexes[SECT_PROBES]
        prargs, proffs, prenoffs = indexes[SECT_PRARGS], indexes[SECT_PROFFS], indexes.get(SECT_PRENOFFS, 0)
        attributes = b"".join(ATTRIBUTE_RECORD.pack(*reversed(attribute)) for attribute in provider.attributes)
        name_offset = self.add_strings(provider.name)
        record = PROVIDER_RECORD.pack(strtab, probes, prargs, proffs, name_offset, attributes, prenoffs)
        self.append_bytes(SECT_PROVIDER, record)
        self.append_bytes(SECT_URELHDR, RELOCATION_HEADER.pack(strtab, indexes[SECT_RELTAB], probes))

    def build_blob(self, word_size: int) -> bytes:
        blob = bytearray(FILE_HEADER.size + len(self.sections) * SECTION_HEADER.size)
        # The string table has the first section header, but its contents come last.
        string_table, *other_sections = enumerate(self.sections.items())
        for index, (section_type, contents) in (*other_sections, string_table):
            alignment, entry_size = SECTION_LAYOUTS[section_type]
            blob += bytes(-len(blob) % alignment)
            fields = section_type, alignment, SECF_LOAD, entry_size, len(blob), len(contents)
            SECTION_HEADER.pack_into(blob, FILE_HEADER.size + index * SECTION_HEADER.size, *fields)
            blob += contents
        ident = MAGIC, MODEL_BY_WORD_SIZE[word_size], ENCODE_LSB, VERSION, *DIF_MACHINE
        table_fields = FILE_HEADER.size, SECTION_HEADER.size, len(self.sections), FILE_HEADER.size
        FILE_HEADER.pack_into(blob, 0, *ident, 0, *table_fields, len(blob), len(blob))
        return bytes(blob)


def read_dof(data: memoryview) -> list[Provider]:
    """Decode the providers in the DOF blob `data`. Each probe has its native argument types."""
    reader = DofReader(data)
    return [
        reader.read_provider(index)
        for index, (section_type, *_) in enumerate(reader.section_headers)
        if section_type == SECT_PROVIDER
    ]


class DofReader:
    def __init__(self, blob: memoryview) -> None:
        header = unpack_record(FILE_HEADER, blob, "the DOF header")
        magic, _, encoding, version, *_, secsize, secnum, secoff, _, filesz = header
        if magic != MAGIC:
            raise FormatError(f"corrupt DOF: the magic number is {magic.hex()}, expected {MAGIC.hex()}")
        if (encoding, version, secsize) != (ENCODE_LSB, VERSION, SECTION_HEADER.size):
            raise FormatError(
                f"unsupported DOF: encoding {encoding}, version {version}, secsize {secsize}; "
                f"expected encoding {ENCODE_LSB} (little-endian), version {VERSION}, secsize {SECTION_HEADER.size}"
            )
        self.blob = slice_checked(blob, 0, filesz, "the DOF")
        header_table = slice_checked(self.blob, secoff, secnum * secsize, "the DOF section table")
        self.section_headers = list(SECTION_HEADER.iter_unpack(header_table))
        self.remaining_budget = 2 * filesz
        self.string_table = b""

    def consume_budget(self, byte_count: int) -> None:
        """Subtract `byte_count` from the number of bytes that may still be decoded.

        No writer shares sites or strings between probes. A corrupt blob that does could decode to gigabytes.
        """
        self.remaining_budget -= byte_count
        if self.remaining_budget < 0:
            raise FormatError(f"corrupt DOF: overlapping records decode to more than twice filesz {len(self.blob)}")

    def get_section_data(self, index: int, expected_type: int) -> memoryview:
        if index >= len(self.section_headers):
            raise FormatError(f"corrupt DOF: section index {index} is not below secnum {len(self.section_headers)}")
        section_type, _, _, entry_size, offset, size = self.section_headers[index]
        if section_type != expected_type:
            raise FormatError(f"corrupt DOF: section {index} has type {section_type}, expected {expected_type}")
        _, expected_entry_size = SECTION_LAYOUTS[expected_type]
        if entry_size != expected_entry_size:
            raise FormatError(f"corrupt DOF: section {index} has entsize {entry_size}, expected {expected_entry_size}")
        if entry_size and size % entry_size:
            raise FormatError(f"corrupt DOF: size {size} of section {index} is not a multiple of entsize {entry_size}")
        return slice_checked(self.blob, offset, size, "a DOF section")

    def read_strings(self, offset: int, string_count: int) -> list[str]:
        """Return `string_count` consecutive strings, starting at `offset` in the string table."""
        strings = []
        for _ in range(string_count):
            end_offset = self.string_table.find(0, offset)
            if end_offset < 0:
                raise FormatError(
                    f"corrupt DOF: the string at offset {offset} extends past "
                    f"the string table of {len(self.string_table)} bytes"
                )
            self.consume_budget(end_offset + 1 - offset)
            strings.append(os.fsdecode(self.string_table[offset:end_offset]))
            offset = end_offset + 1
        return strings

    def read_string(self, offset: int) -> str:
        return self.read_strings(offset, 1)[0]

    def read_sites(self, site_table: memoryview, first_index: int, site_count: int) -> list[int]:
        byte_count = site_count * SITE_OFFSET_SIZE
        self.consume_budget(byte_count)
        entries = slice_checked(site_table, first_index * SITE_OFFSET_SIZE, byte_count, "a DOF site list")
        return list(struct.unpack(f"<{site_count}i", entries))

    def read_provider(self, section_index: int) -> Provider:
        record = unpack_record(PROVIDER_RECORD, self.get_section_data(section_index, SECT_PROVIDER), "a DOF provider")
        strtab, probes_index, _, proffs, name_offset, packed_attributes, prenoffs = record
        self.string_table = bytes(self.get_section_data(strtab, SECT_STRTAB))
        enabled_site_table = self.get_section_data(prenoffs, SECT_PRENOFFS) if prenoffs else memoryview(b"")
        probe_table = self.get_section_data(probes_index, SECT_PROBES)
        probes = self.read_probes(probe_table, self.get_section_data(proffs, SECT_PROFFS), enabled_site_table)
        attributes = [fields[::-1] for fields in ATTRIBUTE_RECORD.iter_unpack(packed_attributes)]
        return Provider(self.read_string(name_offset), attributes, probes)

    def read_probes(
        self, probe_table: memoryview, site_table: memoryview, enabled_site_table: memoryview
    ) -> list[Probe]:
        """Decode `probe_table`. Records that have the same name offset are instances of one probe."""
        self.consume_budget(len(probe_table))
        probes: dict[int, Probe] = {}
        for record in PROBE_RECORD.iter_unpack(probe_table):
            function_offset, name_offset, nargv, _, _, offidx, nargc, _, noffs, enoffidx, nenoffs = record
            if name_offset not in probes:
                probes[name_offset] = Probe(self.read_string(name_offset), self.read_strings(nargv, nargc), [])
            sites = self.read_sites(site_table, offidx, noffs)
            enabled_sites = self.read_sites(enabled_site_table, enoffidx, nenoffs)
            probes[name_offset].instances.append(Instance(self.read_string(function_offset), sites, enabled_sites))
        return list(probes.values())
