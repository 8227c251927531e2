"""The decoder for 32-bit ARM and Thumb: finds the relocation sites in code, and decodes stubs and thunks.

As in a function pointer, bit 0 of a code target is set if the target is Thumb code.
"""

import re
from bisect import bisect_left
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import capstone
import numpy as np

from testkit.structure.image import sign_extend
from testkit.structure.pairing import PLAUSIBLE_SCORE

THUMB_BIT = MODE_BITS = 1
INSTRUCTION_ALIGNMENT = 2
# This includes the upper half of an ARM nop, because ld64 may pad with only that half.
PADDING_PATTERN = re.compile(rb"(\0|\0\xbf|\xc0\x46|\xa0\xe1|\0\xf0\x20\xe3)*")

MOVE_OPERAND_MASKS = (0x000F0FFF, 0x70FF040F)  # The index is the Thumb bit.
THUMB_BRANCH_OPERAND_MASK = 0x3FFF07FF  # The mask includes the bit that distinguishes `bl` from `blx`
ARM_BRANCH_OPERAND_MASK, FULL_WORD_MASK = 0x00FFFFFF, 0xFFFFFFFF
ARM_BL = 0xEB000000
MAX_TRAMPOLINE_SIZE = 20

CONDITION_PATTERN = "(?:eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?"
BRANCH_PATTERN = re.compile(rf"(b|bl|blx){CONDITION_PATTERN} #(\w+)")
MOVE_PATTERN = re.compile(rf"mov([wt]){CONDITION_PATTERN} (\w+), #(\w+)")
LITERAL_LOAD_PATTERN = re.compile(rf"ldr{CONDITION_PATTERN} (\w+), \[pc(?:, #(-?\w+))?\]")
ADD_PC_PATTERN = re.compile(r"add\w* (\w+), (?:\1, )?pc$|add\w* \w+, pc, (\w+)$|(?:ldr|str)\w* \w+, \[pc, (\w+)\]")
# The instructions after which no register is assumed to keep its constant.
CLOBBERING_PREFIXES = ("b ", "bl ", "blx ", "bx ", "pop", "ldm", "ldrd")


class Move(NamedTuple):
    """A `movw` or `movt` instruction."""

    register: str
    value: int  # For `movt`, the immediate is shifted left by 16 bits.
    is_upper_half: bool


class LiteralLoad(NamedTuple):
    register: str
    literal_address: int


class Instruction(NamedTuple):
    """A disassembled instruction. Each `decode_` method returns None for an instruction of another type."""

    address: int
    size: int
    text: str
    thumb_bit: int

    @property
    def pc(self):
        return self.address + (4 if self.thumb_bit else 8)

    def decode_move(self):
        if not (match := MOVE_PATTERN.fullmatch(self.text)):
            return None
        is_upper_half, immediate = match[1] == "t", int(match[3], 0)
        return Move(match[2], immediate << 16 if is_upper_half else immediate, is_upper_half)

    def decode_literal_load(self):
        match = LITERAL_LOAD_PATTERN.fullmatch(self.text)
        return match and LiteralLoad(match[1], (self.pc & ~3) + int(match[2] or "0", 0))

    def decode_destination(self):
        """Return the destination of a direct branch, including its Thumb bit."""
        match = BRANCH_PATTERN.fullmatch(self.text)
        return match and sign_extend(int(match[2], 0), 32) | self.thumb_bit ^ (match[1] == "blx")

    def decode_pc_addend(self):
        """Return the name of the register that this instruction adds to the PC."""
        match = ADD_PC_PATTERN.match(self.text)
        return match and match[match.lastindex]


@cache
def _get_disassembler(thumb_bit):
    disassembler = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB if thumb_bit else capstone.CS_MODE_ARM)
    disassembler.skipdata = True
    return disassembler


def _disassemble_range(image, start, end, thumb_bit):
    return [
        Instruction(address, size, f"{mnemonic.removesuffix('.w')} {operands}", thumb_bit)
        for address, size, mnemonic, operands in _get_disassembler(thumb_bit).disasm_lite(
            image.memory[start:end], start
        )
    ]


def _interpret_trampoline(image, entry_address):
    """Interpret the stub or thunk at `entry_address`, which may use only the register `ip`.

    Return (destination, None) for a direct jump, (None, pointer address) for an indirect jump, or (None, None).
    """
    start, ip_value = entry_address & ~THUMB_BIT, 0
    for instruction in _disassemble_range(image, start, start + MAX_TRAMPOLINE_SIZE, entry_address & THUMB_BIT):
        text, load, move = instruction.text, instruction.decode_literal_load(), instruction.decode_move()
        if load and load.register == "pc":
            return None, load.literal_address
        if load and load.register == "ip":
            ip_value = image.read_integer(load.literal_address) - image.base
        elif move and move.register == "ip":
            ip_value = ip_value + move.value if move.is_upper_half else move.value - image.base
        elif instruction.decode_pc_addend() == "ip" and text.startswith("add"):
            ip_value = sign_extend(ip_value + image.base + instruction.pc, 32)
            if text.startswith("add pc"):
                return ip_value, None
        elif text == "bx pc":
            return _interpret_trampoline(image, instruction.pc)
        elif text.startswith("b #"):
            return instruction.decode_destination(), None
        else:
            return {"bx ip": (ip_value, None), "ldr pc, [ip]": (None, ip_value)}.get(text, (None, None))
    return None, None


def decode_stub(image, address):
    """Return the address of the pointer that the stub at `address` jumps through, or None if it is not a stub."""
    return _interpret_trampoline(image, address)[1]


def decode_objc_stub(view, address):
    """Return None, because compilers call selector stubs only on 64-bit targets."""
    return None


def decode_stub_helper(image, address):
    """Return the lazy bind offset and the branch destination of the stub helper at `address`."""
    return image.read_integer(address + 8), address + 12 + 4 * sign_extend(image.read_integer(address + 4), 24)


def _iterate_code_runs(view, start, end):
    """Split the range from `start` to `end` at each function and literal pool, and yield each run's instructions."""
    thumb_bits, thumb_bit = view.image.thumb_bits, 0
    pool_ends = {address: address + size + size % 2 for address, size, _ in view.image.data_in_code}
    boundaries = sorted({start, end, *thumb_bits, *pool_ends, *pool_ends.values()})
    for run_start, run_end in pairwise(boundaries[bisect_left(boundaries, start) : bisect_left(boundaries, end) + 1]):
        thumb_bit = thumb_bits.get(run_start, thumb_bit)
        if run_start not in pool_ends:
            yield _disassemble_range(view.image, run_start, run_end, thumb_bit)


def _clear_operand(view, address, operand_mask, replacement=0):
    value = view.image.read_integer(address) & ~operand_mask | replacement
    view.normalized_bytes[address : address + 4] = value.to_bytes(4, "little")


def extract_sites(view, section):
    """Return the arrays of the sites in `section` and of their referents, and zero the operands in `view`."""
    referents_by_site = {}
    for instructions in _iterate_code_runs(view, section.start, section.end):
        referents_by_site.update(_extract_branch_sites(view, instructions))
        referents_by_site.update(_extract_pc_relative_sites(view, instructions))
    return np.array(list(referents_by_site.items()), np.int64).reshape(-1, 2).T


def _extract_branch_sites(view, instructions):
    for instruction in instructions:
        if instruction.size != 4 or (destination := instruction.decode_destination()) is None:
            continue
        label, next_label = view.get_label_range(instruction.address)
        code_address = destination & ~THUMB_BIT
        is_local = label < code_address < next_label and code_address not in view.image.thumb_bits
        _record_thunks(view, destination, is_local)
        if destination in view.thunk_destinations or not is_local:
            _normalize_branch(view, instruction)
            yield instruction.address, destination if 0 <= destination < view.image.size else -1


def _normalize_branch(view, instruction):
    """Zero the operand of the branch `instruction` in `view`, and give `blx` and `bl` the same encoding."""
    if instruction.thumb_bit:
        _clear_operand(view, instruction.address, THUMB_BRANCH_OPERAND_MASK)
    elif instruction.text.startswith("blx"):
        _clear_operand(view, instruction.address, FULL_WORD_MASK, ARM_BL)
    else:
        _clear_operand(view, instruction.address, ARM_BRANCH_OPERAND_MASK)


def _record_thunks(view, entry_address, is_local):
    """Add the chain of thunks that starts at `entry_address`, if there is one, to `view.thunk_destinations`.

    `is_local` means that the address is inside the calling function, where a single branch is not a thunk.
    """
    image, address = view.image, entry_address & ~THUMB_BIT
    if entry_address in view.thunk_destinations or address in view.names or not image.find_section_at(address).is_code:
        return
    first_instruction = _disassemble_range(image, address, address + 4, entry_address & THUMB_BIT)[0]
    if is_local and first_instruction.decode_destination() is not None:
        return
    if (destination := _interpret_trampoline(image, entry_address)[0]) is not None:
        view.thunk_destinations[entry_address] = destination
        _record_thunks(view, destination, is_local=False)


def _extract_pc_relative_sites(view, instructions):
    """Propagate constants from `movw`, `movt` and literal loads, and yield a site for each that is added to the PC."""
    constants = {}  # Maps each register to (value, {field address: operand mask}).
    for instruction in instructions:
        move, load = instruction.decode_move(), instruction.decode_literal_load()
        if (register := instruction.decode_pc_addend()) in constants:
            value, fields = constants.pop(register)
            for field_address, operand_mask in fields.items():
                _clear_operand(view, field_address, operand_mask)
            yield min(fields), sign_extend(value + instruction.pc, 32)
        elif move:
            value, fields = constants.get(move.register, (0, {})) if move.is_upper_half else (0, {})
            fields = fields | {instruction.address: MOVE_OPERAND_MASKS[instruction.thumb_bit]}
            constants[move.register] = value + move.value, fields
        elif load and 0 <= load.literal_address < view.image.size:
            value = view.image.read_integer(load.literal_address)
            constants[load.register] = value, {load.literal_address: FULL_WORD_MASK}
        elif instruction.text.startswith(CLOBBERING_PREFIXES):
            constants.clear()
        else:
            first_operand = instruction.text.partition(" ")[2].partition(",")[0]
            constants.pop(first_operand, None)


def _collect_constants(view, start, end):
    """Return the constants of the function from `start` to `end`, and the PC at each instruction that adds the PC.

    The constants are a dictionary from the offsets of a constant's fields to its value and the fields' other bits.
    Offsets and PC values are relative to `start`.
    """
    constants, pc_offsets, lower_halves = {}, [], {}
    for instruction in (instruction for run in _iterate_code_runs(view, start, end) for instruction in run):
        move, load = instruction.decode_move(), instruction.decode_literal_load()
        if instruction.decode_pc_addend():
            pc_offsets.append(instruction.pc - start)
        elif load and start <= load.literal_address < end:
            constants[(load.literal_address - start,)] = view.image.read_integer(load.literal_address), 0
        elif move:
            offset = instruction.address - start
            opcode_bits = view.image.read_integer(instruction.address) & ~MOVE_OPERAND_MASKS[instruction.thumb_bit]
            if not move.is_upper_half:
                lower_halves[move.register] = offset, move.value, opcode_bits
            elif move.register in lower_halves:
                lower_offset, lower_value, lower_opcode_bits = lower_halves.pop(move.register)
                constants[lower_offset, offset] = lower_value + move.value, (lower_opcode_bits, opcode_bits)
    return constants, pc_offsets


def filter_differences(pairing, address, ref_address, size, offsets):
    """Return the differing byte `offsets` of a region that are not in constants with equivalent targets.

    Such a constant is an absolute address, or is added to the PC by an instruction that `extract_sites` did not match.
    """
    actual, reference = pairing.actual, pairing.reference
    constants, pc_offsets = _collect_constants(actual, address, address + size)
    ref_constants, _ = _collect_constants(reference, ref_address, ref_address + size)
    base_pairs = [(-actual.image.base, -reference.image.base)]
    base_pairs += [(address + pc_offset, ref_address + pc_offset) for pc_offset in pc_offsets]
    remaining_offsets = set(offsets)
    for field_offsets in sorted(constants.keys() & ref_constants.keys()):
        byte_offsets = {field_offset + index for field_offset in field_offsets for index in range(4)}
        (value, opcode_bits), (ref_value, ref_opcode_bits) = constants[field_offsets], ref_constants[field_offsets]
        if not byte_offsets & remaining_offsets or opcode_bits != ref_opcode_bits:
            continue
        candidates = [
            (_resolve_constant(actual, base, value), _resolve_constant(reference, ref_base, ref_value))
            for base, ref_base in base_pairs
        ]
        best_targets = max(candidates, key=lambda targets: pairing.score_targets(*targets))
        is_plausible = pairing.score_targets(*best_targets) > PLAUSIBLE_SCORE
        if is_plausible and pairing.unify_targets(*best_targets, site=address + field_offsets[0]):
            remaining_offsets -= byte_offsets
    return sorted(remaining_offsets)


def _resolve_constant(view, base, value):
    return view.resolve_address(sign_extend(base + value, 32))
