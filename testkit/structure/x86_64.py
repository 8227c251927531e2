"""The decoder for x86-64: finds the relocation sites in code, and decodes stubs."""

import re
import struct
from bisect import bisect_left
from itertools import pairwise

import capstone
import numpy as np

from testkit.structure.view import GOT_LOAD

MODE_BITS = 0
INSTRUCTION_ALIGNMENT = 1
PADDING_PATTERN = re.compile(rb"(\0|[\x66\x2e]*(\x90|\x0f\x1f[\0\x40\x44\x80\x84]))*")

MOV_OPCODE, LEA_OPCODE = 0x8B, 0x8D
JMP_RIP_RELATIVE, MOV_RSI_RIP_RELATIVE = b"\xff\x25", b"\x48\x8b\x35"
DISPLACEMENT_SIZE = 4
RIP_RELATIVE_PATTERN = re.compile(r"\[rip(?: ([-+]) (\w+))?\]")


def _decode_displacement(image, field_address):
    """Return the address that the 32-bit displacement at `field_address` refers to. It must end its instruction."""
    return field_address + DISPLACEMENT_SIZE + image.read_integer(field_address, is_signed=True)


def decode_stub(image, address):
    """Return the address of the pointer that the stub at `address` jumps through, or None if it is not a stub."""
    return _decode_displacement(image, address + 2) if image.memory[address : address + 2] == JMP_RIP_RELATIVE else None


def decode_objc_stub(view, address):
    """Return the targets of the selector and the callee of the selector stub at `address`, or None."""
    callee_slot = decode_stub(view.image, address + 7)
    if view.image.memory[address : address + 3] != MOV_RSI_RIP_RELATIVE or callee_slot is None:
        return None
    return view.resolve_pointer(_decode_displacement(view.image, address + 3)), view.resolve_pointer(callee_slot)


def decode_stub_helper(image, address):
    """Return the lazy bind offset and the branch destination of the stub helper at `address`."""
    return image.read_integer(address + 1), _decode_displacement(image, address + 6)


def _list_code_ranges(view, section):
    """Split `section` at each label, function start and data-in-code entry, and return the ranges that are code."""
    data_ends = {start: start + size for start, size, _ in view.image.data_in_code}
    boundaries = sorted({*view.labels, *view.function_starts, *data_ends, *data_ends.values()})
    boundaries = boundaries[bisect_left(boundaries, section.start) : bisect_left(boundaries, section.end) + 1]
    return [(start, end) for start, end in pairwise(boundaries) if start not in data_ends]


def _iterate_references(view, disassembler, start, end):
    """Yield (field address, referent) for each 32-bit PC-relative operand from `start` to `end`, relaxing GOT loads."""
    image = view.image
    for address, size, mnemonic, operands in disassembler.disasm_lite(image.memory[start:end], start):
        if size <= DISPLACEMENT_SIZE:
            continue
        if match := RIP_RELATIVE_PATTERN.search(operands):
            displacement = int(match[1] + match[2], 0) if match[1] else 0
            field_address = image.memory.find(struct.pack("<i", displacement), address + 2, address + size)
            opcode_address, referent = field_address - 2, address + size + displacement
            is_load = mnemonic == "mov" and image.memory[opcode_address] == MOV_OPCODE
            if is_load and image.find_section_at(referent).is_got:
                view.normalized_bytes[opcode_address] = LEA_OPCODE
                referent |= GOT_LOAD
            yield field_address, referent
        elif (mnemonic == "call" or mnemonic[0] == "j") and operands.startswith("0x"):
            field_address = address + size - DISPLACEMENT_SIZE
            yield field_address, _decode_displacement(image, field_address)


def extract_sites(view, section):
    """Return the arrays of the sites in `section` and of their referents, and zero the operands in `view`."""
    disassembler = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    disassembler.skipdata = True
    sites = []
    for start, end in _list_code_ranges(view, section):
        label, next_label = view.get_label_range(start)
        for field_address, referent in _iterate_references(view, disassembler, start, end):
            is_local = label < referent < next_label and referent not in view.function_starts
            if not is_local and 0 <= referent & ~GOT_LOAD <= view.image.size:
                view.normalized_bytes[field_address : field_address + DISPLACEMENT_SIZE] = bytes(DISPLACEMENT_SIZE)
                sites.append((field_address, referent))
    return np.array(sites, np.int64).reshape(-1, 2).T


def filter_differences(pairing, address, ref_address, size, offsets):
    """Return `offsets` unchanged, because `extract_sites` finds every x86-64 site."""
    return offsets
