"""Compares the unwind information that an unwinder finds for each function in __unwind_info and __eh_frame."""

import struct
from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

from testkit.structure.image import ByteReader, MalformedError

UNWIND_HAS_LSDA, UNWIND_MODE_MASK, UNWIND_DWARF_OFFSET_MASK = 0x40000000, 0x0F000000, 0x00FFFFFF
UNWIND_PERSONALITY_MASK, UNWIND_PERSONALITY_SHIFT = 0x30000000, 28
UNWIND_DWARF_MODES = {"x86_64": 0x04000000, "arm64": 0x03000000, "arm64_32": 0x03000000, "arm": 0x04000000}
UNWIND_X86_64_MODE_STACK_IND = 0x03000000
UNWIND_SECOND_LEVEL_REGULAR, UNWIND_SECOND_LEVEL_COMPRESSED = 2, 3
INDEX_ENTRY = struct.Struct("<3I")  # first function, page offset, LSDA array offset
DW_EH_PE_ABSPTR, DW_EH_PE_PCREL, DW_EH_PE_FORMAT_MASK = 0x00, 0x10, 0x0F
DW_EH_PE_STRUCT_FORMATS = {0x3: "<I", 0x4: "<Q", 0xB: "<i", 0xC: "<q"}  # udata4, udata8, sdata4, sdata8
CFI_HEADER = struct.Struct("<II")  # length, CIE pointer


class UnwindEntry(NamedTuple):
    rule: str = "none"  # a layout-independent description of the compact encoding or the FDE
    personality: int | None = None
    lsda: int | None = None


NO_UNWIND_ENTRY = UnwindEntry()


class Cie(NamedTuple):
    description: str
    pointer_encodings: dict[str, int]  # The key is an augmentation character.
    personality: int | None


class UnwindTables:
    """The __unwind_info and __eh_frame sections of `view`.

    If `prefers_nonzero_encodings` is true, a zero encoding is ignored where another entry has the same address.
    ld64.lld writes such entries.
    """

    def __init__(self, view, prefers_nonzero_encodings=False):
        self.view, self.image = view, view.image
        self._entries = []  # Each entry is (function address, compact encoding).
        self._lsdas = {}  # Maps each function address to its LSDA address.
        self._personality_slots = []
        self._end_address = 0
        section = self.image.find_section_by_name("__unwind_info")
        if section.name:
            self._parse_unwind_info(self.image.memory[section.start : section.end])
        if prefers_nonzero_encodings:
            self._entries.sort(key=lambda entry: (entry[0], entry[1] != 0))
        self._entry_addresses = [address for address, _ in self._entries]
        if self._entry_addresses != sorted(self._entry_addresses) or list(self._lsdas) != sorted(self._lsdas):
            raise MalformedError("the entries of __unwind_info are not sorted by function address")
        self._eh_frame = self.image.find_section_by_name("__eh_frame")
        self._fdes_by_offset = dict(self._parse_eh_frame())
        self._fde_entries_by_function = dict(reversed(self._fdes_by_offset.values()))  # the first FDE prevails

    def _parse_unwind_info(self, contents):
        version, *header_fields = struct.unpack_from("<7I", contents)
        common_offset, common_count, personality_offset, personality_count, index_offset, index_count = header_fields
        if version != 1:
            raise MalformedError(f"__unwind_info has the unsupported version {version}")
        common_encodings = struct.unpack_from(f"<{common_count}I", contents, common_offset)
        self._personality_slots = struct.unpack_from(f"<{personality_count}I", contents, personality_offset)
        index = INDEX_ENTRY.iter_unpack(contents[index_offset : index_offset + INDEX_ENTRY.size * index_count])
        for (start, page_start_offset, lsdas_offset), (end, _, lsdas_end_offset) in pairwise(index):
            entries = _parse_second_level_page(contents, page_start_offset, start, common_encodings)
            if entries[0][0] != start or entries[-1][0] > end:
                raise MalformedError(f"__unwind_info: the page for {start:#x} to {end:#x} does not match that range")
            self._entries += entries
            self._end_address = end
            # The unwinder searches only the LSDA entries of the page that contains the function.
            lsda_entries = struct.iter_unpack("<II", contents[lsdas_offset:lsdas_end_offset])
            self._lsdas.update(
                (function_address, lsda) for function_address, lsda in lsda_entries if start <= function_address < end
            )

    def _read_encoded_pointer(self, reader, encoding):
        field_address = self._eh_frame.start + reader.offset
        if (value_format := encoding & DW_EH_PE_FORMAT_MASK) == DW_EH_PE_ABSPTR:
            (value,) = reader.read_struct("<q" if self.image.pointer_size == 8 else "<i")
        else:
            (value,) = reader.read_struct(DW_EH_PE_STRUCT_FORMATS[value_format])
        return value + field_address if value and encoding & DW_EH_PE_PCREL else value

    def _parse_eh_frame(self):
        """Yield (section offset, (function address, UnwindEntry)) for each FDE."""
        contents, offset, cies = self.image.memory[self._eh_frame.start : self._eh_frame.end], 0, {}
        while offset + CFI_HEADER.size <= len(contents):
            length, cie_pointer = CFI_HEADER.unpack_from(contents, offset)
            if not length:
                return
            reader, end_offset = ByteReader(contents, offset + CFI_HEADER.size), offset + 4 + length
            if cie_pointer:
                yield offset, self._parse_fde(reader, end_offset, cies[offset + 4 - cie_pointer])
            else:
                cies[offset] = self._parse_cie(reader, end_offset)
            offset = end_offset

    def _parse_cie(self, reader, end_offset):
        _version, augmentation = reader.read_byte(), reader.read_string()
        # The code alignment factor, the data alignment factor and the return address register.
        parameters = reader.read_uleb(), reader.read_sleb(), reader.read_uleb()
        pointer_encodings, personality = {}, None
        for character in augmentation:
            if character in "zLRP":
                pointer_encodings[character] = reader.read_byte()
            if character == "P":
                personality = self.view.resolve_pointer(self._read_encoded_pointer(reader, pointer_encodings["P"]))
        instructions = reader.buffer[reader.offset : end_offset].rstrip(b"\0").hex()
        return Cie(f"CIE {augmentation} {parameters} {instructions}", pointer_encodings, personality)

    def _parse_fde(self, reader, end_offset, cie):
        address_encoding = cie.pointer_encodings.get("R", DW_EH_PE_ABSPTR)
        function_address = self._read_encoded_pointer(reader, address_encoding)
        function_size = self._read_encoded_pointer(reader, address_encoding & DW_EH_PE_FORMAT_MASK)
        augmentation_size = reader.read_uleb() if "z" in cie.pointer_encodings else 0
        instructions = reader.buffer[reader.offset + augmentation_size : end_offset].rstrip(b"\0").hex()
        lsda = self._read_encoded_pointer(reader, cie.pointer_encodings["L"]) if "L" in cie.pointer_encodings else 0
        rule = f"{cie.description}, FDE of {function_size} bytes {instructions}"
        return function_address, UnwindEntry(rule, cie.personality, lsda or None)

    def find_unwind_entry(self, address):
        """Return the UnwindEntry that an unwinder finds for the function at `address`."""
        if self.image.arch == "arm":
            # The tables set bit 0 in the address of a Thumb function, and its landing pads inherit that bit.
            address |= self.image.thumb_bits.get(address, 0)
        index = bisect_right(self._entry_addresses, address) - 1
        entry_address, encoding = self._entries[index] if index >= 0 and address < self._end_address else (address, 0)
        mode, dwarf_mode = encoding & UNWIND_MODE_MASK, UNWIND_DWARF_MODES[self.image.arch]
        if mode == dwarf_mode and encoding & UNWIND_DWARF_OFFSET_MASK:
            return self._decode_dwarf_encoding(address, encoding)
        if mode in (0, dwarf_mode) and address in self._fde_entries_by_function:
            return self._fde_entries_by_function[address]
        return self._decode_compact_encoding(address, entry_address, encoding) if encoding else NO_UNWIND_ENTRY

    def _decode_dwarf_encoding(self, address, encoding):
        if not (fde := self._fdes_by_offset.get(encoding & UNWIND_DWARF_OFFSET_MASK)):
            return UnwindEntry(f"{encoding:#010x}, whose DWARF offset is not the start of an FDE")
        fde_address, entry = fde
        return entry if fde_address == address else entry._replace(rule=f"{entry.rule} from {fde_address - address:+}")

    def _decode_compact_encoding(self, address, entry_address, encoding):
        rule = f"{encoding & ~UNWIND_PERSONALITY_MASK:#010x}"
        # An LSDA and an indirect stack size are relative to the start of the entry, so that address is significant.
        is_stack_indirect = self.image.arch == "x86_64" and encoding & UNWIND_MODE_MASK == UNWIND_X86_64_MODE_STACK_IND
        if entry_address != address and (encoding & UNWIND_HAS_LSDA or is_stack_indirect):
            rule += f" from {entry_address - address:+}"
        personality = None
        if personality_number := (encoding & UNWIND_PERSONALITY_MASK) >> UNWIND_PERSONALITY_SHIFT:
            personality = self.view.resolve_pointer(self._personality_slots[personality_number - 1])
        return UnwindEntry(rule, personality, self._lsdas.get(entry_address) if encoding & UNWIND_HAS_LSDA else None)


def _parse_second_level_page(contents, offset, base_address, common_encodings):
    """Return (function address, encoding) for each entry of the page at `offset` in the __unwind_info `contents`."""
    kind, entries_offset, entry_count, encodings_offset, encoding_count = struct.unpack_from("<I4H", contents, offset)
    entries_offset += offset
    if kind == UNWIND_SECOND_LEVEL_REGULAR:
        return list(struct.iter_unpack("<II", contents[entries_offset : entries_offset + 8 * entry_count]))
    if kind != UNWIND_SECOND_LEVEL_COMPRESSED:
        raise MalformedError(f"__unwind_info: the page at offset {offset:#x} has the unknown kind {kind}")
    encodings = common_encodings + struct.unpack_from(f"<{encoding_count}I", contents, offset + encodings_offset)
    entries = struct.unpack_from(f"<{entry_count}I", contents, entries_offset)
    return [(base_address + (entry & 0xFFFFFF), encodings[entry >> 24]) for entry in entries]


class UnwindComparator:
    def __init__(self, pairing, inputs):
        self.pairing, self.inputs = pairing, inputs
        self.differences = []  # Each entry is (kind, message).
        self._tables = UnwindTables(pairing.actual)
        self._ref_tables = UnwindTables(pairing.reference, prefers_nonzero_encodings=True)
        self._compared_pairs = set()

    def compare_new_functions(self):
        """Compare the unwind entries of the functions that were paired since the previous call."""
        actual = self.pairing.actual
        new_pairs = self.pairing.pairs - self._compared_pairs
        self._compared_pairs |= new_pairs
        for address, ref_address in sorted(new_pairs):
            is_atom_start = address in actual.names or address in actual.function_starts
            if is_atom_start and actual.image.find_section_at(address).is_code:
                self._compare_function(address, ref_address)

    def _compare_function(self, address, ref_address):
        entry, ref_entry = self._tables.find_unwind_entry(address), self._ref_tables.find_unwind_entry(ref_address)
        if (
            entry.rule == ref_entry.rule
            and self._unify_optional_targets(entry.personality, ref_entry.personality, address)
            and self._unify_optional_targets(entry.lsda, ref_entry.lsda, address)
        ):
            return
        kind = "unwind"
        if ref_entry == NO_UNWIND_ENTRY:
            if self._matches_input_encoding(address, entry):
                return
            if entry.rule == self._ref_tables.find_unwind_entry(ref_address - 1).rule:
                kind = "hidden-unwind"
        actual, reference = self.pairing.actual, self.pairing.reference
        message = f"{_format_entry(actual, entry)}; reference has {_format_entry(reference, ref_entry)}"
        self.differences.append((kind, f"{actual.format_target(address)}: {message}"))

    def _matches_input_encoding(self, address, entry):
        """Return whether an input object specifies `entry` for the function, which proves the reference incorrect."""
        names = self.pairing.actual.names.get(address, ())
        encodings = [encoding for name in names for encoding in self.inputs.find_unwind_encodings(name)]
        return any(entry == UnwindEntry(f"{encoding:#010x}") for encoding in encodings)

    def _unify_optional_targets(self, target, ref_target, function_address):
        if target is None or ref_target is None:
            return target is ref_target
        return self.pairing.unify_targets(target, ref_target, site=function_address)


def _format_entry(view, entry):
    targets = {"personality": entry.personality, "LSDA": entry.lsda}
    details = [f"{label} {view.format_target(target)}" for label, target in targets.items() if target is not None]
    return ", ".join([entry.rule, *details])
