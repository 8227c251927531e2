"""The decoder for arm64, arm64e and arm64_32: finds the relocation sites in code, and decodes stubs and thunks."""

import re
import struct

import numpy as np

from testkit.structure.arm64_flow import (
    ControlFlowGraph,
    get_base_register,
    get_destination_register,
    get_second_pair_register,
)
from testkit.structure.image import sign_extend
from testkit.structure.pairing import CERTAIN_SCORE, PLAUSIBLE_SCORE
from testkit.structure.view import GOT_LOAD, is_thunk_symbol

MODE_BITS = 0
INSTRUCTION_ALIGNMENT = 4
PADDING_PATTERN = re.compile(rb"(\0|\x1f\x20\x03\xd5)*")

BRANCH_OPERAND_MASK, PAGE_OPERAND_MASK, OFFSET_OPERAND_MASK = 0x03FFFFFF, 0x60FFFFE0, 0x003FFC00
REGISTERS_MASK = 0x3FF  # the destination and base register fields
ADD_IMMEDIATE, BR_X16 = 0x91000000, 0xD61F0200
ADD_X17_X17, LDR_X16_X17, BRAA_X16_X17 = 0x91000231, 0xF9400230, 0xD71F0A11
MAX_ADRP_LOOKAHEAD = 64  # The unit is instructions.
MIN_SECTION_SIZE_FOR_ISLANDS = 1 << 26

# The following functions accept an instruction or an array of instructions.


def is_branch(instruction):
    return instruction & 0x7C000000 == 0x14000000


def is_adrp(instruction):
    return instruction & 0x9F000000 == 0x90000000


def is_add(instruction):
    return instruction & 0x7FC00000 == 0x11000000


def is_load_or_store(instruction):
    return instruction & 0x3B000000 == 0x39000000


def is_integer_load(instruction):
    return instruction & 0xBFC00000 == 0xB9400000


def has_page_offset(instruction):
    return is_add(instruction) | is_load_or_store(instruction)


def decode_page_address(adrp, address):
    """Return the page address that the instruction `adrp` at `address` computes."""
    return (address & ~0xFFF) + (sign_extend(adrp >> 3 & 0x1FFFFC | adrp >> 29 & 3, 21) << 12)


def decode_page_offset(instruction):
    """Return the 12-bit immediate of an add, a load or a store, scaled by the access size."""
    is_128_bit = instruction & 0x04800000 == 0x04800000
    shift = ((instruction >> 30) + 4 * is_128_bit) * is_load_or_store(instruction)
    return (instruction >> 10 & 0xFFF) << shift


def decode_branch_target(instruction, address):
    return address + 4 * sign_extend(instruction, 26)


def _may_clobber_register(instruction, register):
    """Return whether `register` may have a different value after `instruction`. False positives are possible."""
    is_indirect_branch, is_exception = instruction & 0xFE000000 == 0xD6000000, instruction & 0xFF000000 == 0xD4000000
    is_pair = instruction & 0x3A000000 == 0x28000000
    is_destination = get_destination_register(instruction) == register
    is_pair_destination = is_pair & (get_second_pair_register(instruction) == register)
    return is_branch(instruction) | is_indirect_branch | is_exception | is_destination | is_pair_destination


def _decode_referent(image, adrp, adrp_address, use):
    """Return the address that the instruction `adrp` at `adrp_address` and the instruction `use` compute together."""
    return decode_page_address(adrp, image.base + adrp_address) + decode_page_offset(use) - image.base


def _decode_adrp_sequence(image, address):
    """Return the referent of the `adrp` at `address` and the next instruction, or None if they are not such a pair."""
    adrp, use = struct.unpack_from("<II", image.memory, address)
    is_pair = is_adrp(adrp) and has_page_offset(use) and get_base_register(use) == get_destination_register(adrp)
    return _decode_referent(image, adrp, address, use) if is_pair else None


def is_authenticating_stub(image, address):
    """Return whether the `adrp` at `address` is followed by `add x17`, `ldr x16, [x17]` and `braa x16, x17`."""
    add, load, branch = struct.unpack_from("<3I", image.memory, address + 4)
    return (add & ~OFFSET_OPERAND_MASK, load, branch) == (ADD_X17_X17, LDR_X16_X17, BRAA_X16_X17)


def decode_stub(image, address):
    """Return the address of the pointer that the stub at `address` jumps through, or None if it is not a stub."""
    is_plain_stub = is_integer_load(image.read_integer(address + 4)) and image.read_integer(address + 8) == BR_X16
    return _decode_adrp_sequence(image, address) if is_plain_stub or is_authenticating_stub(image, address) else None


def decode_objc_stub(view, address):
    """Return the targets of the selector and the callee of the selector stub at `address`, or None."""
    selector_slot, callee_slot = _decode_adrp_sequence(view.image, address), decode_stub(view.image, address + 8)
    if selector_slot is None:
        return None
    if callee_slot is not None:
        return view.resolve_pointer(selector_slot), view.resolve_stub(address + 8, callee_slot)
    if is_branch(branch := view.image.read_integer(address + 8)):
        return view.resolve_pointer(selector_slot), view.resolve_address(decode_branch_target(branch, address + 8))
    return None


def decode_stub_helper(image, address):
    """Return the lazy bind offset and the branch destination of the stub helper at `address`."""
    return image.read_integer(address + 8), decode_branch_target(image.read_integer(address + 4), address + 4)


def _record_thunks(view, section, instructions):
    """Add the thunks (adrp, add, br x16) and the branch islands in `section` to `view.thunk_destinations`."""
    image = view.image
    for address in (section.start + 4 * np.flatnonzero(instructions[2:] == BR_X16)).tolist():
        is_candidate = address not in view.names and is_add(image.read_integer(address + 4))
        if is_candidate and (destination := _decode_adrp_sequence(image, address)) is not None:
            view.thunk_destinations[address] = destination
    if section.end - section.start <= MIN_SECTION_SIZE_FOR_ISLANDS:
        return
    for symbol in image.symbols:
        address = symbol.value - image.base
        is_candidate = is_thunk_symbol(symbol.name) and section.start <= address < section.end
        if is_candidate and is_branch(instruction := image.read_integer(address)):
            view.thunk_destinations[address] = decode_branch_target(instruction, address)


def extract_sites(view, section):
    """Return the arrays of the sites in `section` and of their referents, and zero the operands in `view`."""
    instructions = np.frombuffer(view.normalized_bytes, np.uint32, (section.end - section.start) // 4, section.start)
    _record_thunks(view, section, instructions)
    is_code = np.ones(len(instructions), bool)
    for start, size, _ in view.image.data_in_code:
        if section.start <= start < section.end:
            is_code[(start - section.start) // 4 : (start + size - section.start + 3) // 4] = False
    branch_sites, branch_referents = _extract_branch_sites(view, section, instructions, is_code)
    page_sites, page_referents = _extract_page_sites(view, section, instructions, is_code)
    return np.concatenate([branch_sites, page_sites]), np.concatenate([branch_referents, page_referents])


def _extract_branch_sites(view, section, instructions, is_code):
    indexes = np.flatnonzero(is_branch(instructions) & is_code)
    addresses = section.start + 4 * indexes
    destinations = decode_branch_target(instructions[indexes].astype(np.int64), addresses)
    label_indexes = np.searchsorted(view.label_array, addresses, "right")
    is_local = (view.label_array[label_indexes - 1] < destinations) & (destinations < view.label_array[label_indexes])
    is_local &= ~np.isin(destinations, np.array([*view.function_starts, *view.thunk_destinations], np.int64))
    # A constant in a code section can decode as a branch, but its destination is rarely in code.
    is_into_code = view.image.create_section_mask(destinations, lambda section: section.is_code or section.is_synthetic)
    is_site = ~is_local & is_into_code
    instructions[indexes[is_site]] &= ~np.uint32(BRANCH_OPERAND_MASK)
    return addresses[is_site], destinations[is_site]


def _find_page_uses(instructions, is_code):
    """Follow each `adrp` through straight-line code. Return the indexes of its uses, and of the `adrp` of each use."""
    live_indexes = np.flatnonzero(is_adrp(instructions) & is_code)
    use_indexes, adrp_indexes = [live_indexes[:0]], [live_indexes[:0]]
    for distance in range(1, MAX_ADRP_LOOKAHEAD):
        live_indexes = live_indexes[live_indexes + distance < len(instructions)]
        candidates = instructions[live_indexes + distance]
        registers = get_destination_register(instructions[live_indexes])
        is_use = has_page_offset(candidates) & (get_base_register(candidates) == registers)
        used_indexes = live_indexes[is_use & is_code[live_indexes + distance]]
        use_indexes.append(used_indexes + distance)
        adrp_indexes.append(used_indexes)
        live_indexes = live_indexes[~_may_clobber_register(candidates, registers)]
    return np.concatenate(use_indexes), np.concatenate(adrp_indexes)


def _extract_page_sites(view, section, instructions, is_code):
    use_indexes, adrp_indexes = _find_page_uses(instructions, is_code)
    uses, adrps = instructions[use_indexes].astype(np.int64), instructions[adrp_indexes].astype(np.int64)
    referents = _decode_referent(view.image, adrps, section.start + 4 * adrp_indexes, uses)
    is_got_load = is_integer_load(uses) & view.image.create_section_mask(referents, lambda section: section.is_got)
    instructions[adrp_indexes] &= ~np.uint32(PAGE_OPERAND_MASK)
    relaxed_uses = ADD_IMMEDIATE | uses & REGISTERS_MASK
    instructions[use_indexes] = np.where(is_got_load | is_add(uses), relaxed_uses, uses & ~OFFSET_OPERAND_MASK)
    return section.start + 4 * use_indexes, np.where(is_got_load, referents | GOT_LOAD, referents)


def _resolve_page_reference(view, adrp_address, use_address):
    """Return the target of the instructions at `adrp_address` and `use_address`, and the normalized use instruction."""
    use = view.image.read_integer(use_address)
    referent = _decode_referent(view.image, view.image.read_integer(adrp_address), adrp_address, use)
    relaxed_use = ADD_IMMEDIATE | use & REGISTERS_MASK
    if is_integer_load(use) and view.image.find_section_at(referent).is_got:
        return view.resolve_pointer(referent), relaxed_use
    return view.resolve_address(referent), relaxed_use if is_add(use) else use & ~OFFSET_OPERAND_MASK


class _PageReferenceMatcher:
    """Matches the `adrp` instructions of a pair of functions with uses that follow a call, a branch or a spill.

    Control flow determines the candidates. Other instructions are tried only if the page was spilled or copied.
    """

    def __init__(self, pairing, address, ref_address, size):
        self._pairing, self._address, self._ref_address, self._size = pairing, address, ref_address, size
        instructions = np.frombuffer(pairing.actual.image.memory, np.uint32, size // 4, address)
        ref_instructions = np.frombuffer(pairing.reference.image.memory, np.uint32, size // 4, ref_address)
        self._destination_registers = get_destination_register(instructions)
        self._base_registers = get_base_register(instructions)
        has_same_destination = self._destination_registers == get_destination_register(ref_instructions)
        self._is_adrp = is_adrp(instructions) & is_adrp(ref_instructions) & has_same_destination
        self._is_use = has_page_offset(instructions) & has_page_offset(ref_instructions)
        self._adrp_indexes = np.flatnonzero(self._is_adrp)
        self._graph = ControlFlowGraph(instructions.tolist())
        self._matched_indexes = set()

    def match_instructions(self, differing_indexes):
        """Try to match the instructions at `differing_indexes`, and return the indexes of all matched instructions."""
        for index in differing_indexes:
            if self._is_use[index]:
                self._match_use(index)
        for index in differing_indexes:
            if self._is_adrp[index] and index not in self._matched_indexes:
                self._match_adrp(index)
        return self._matched_indexes

    def _match_use(self, use_index):
        definitions = self._graph.find_definitions(use_index)
        reaching_adrps = np.array([index for index in definitions if self._is_adrp[index]], np.int64)
        self._match_best_candidate(reaching_adrps, use_index)
        if use_index not in self._matched_indexes and len(reaching_adrps) < max(len(definitions), 1):
            self._match_best_candidate(self._adrp_indexes, use_index)

    def _match_adrp(self, adrp_index):
        use_indexes = np.array([index for index in self._graph.find_uses(adrp_index) if self._is_use[index]], np.int64)
        self._match_best_candidate(adrp_index, use_indexes if len(use_indexes) else np.flatnonzero(self._is_use))

    def _rank_candidates(self, adrp_indexes, use_indexes):
        """Return (adrp index, use index, whether their registers differ) tuples: same register first, then nearest."""
        adrp_indexes, use_indexes = np.broadcast_arrays(adrp_indexes, use_indexes)
        is_spilled = self._destination_registers[adrp_indexes] != self._base_registers[use_indexes]
        order = np.lexsort(((use_indexes - adrp_indexes) % self._size, is_spilled))
        return zip(*(column[order].tolist() for column in (adrp_indexes, use_indexes, is_spilled)), strict=True)

    def _match_best_candidate(self, adrp_indexes, use_indexes):
        """Unify the targets of the first candidate with the best score. One argument is an index, the other an array.

        A candidate whose two instructions use different registers requires a score above PLAUSIBLE_SCORE.
        """
        pairing, address, ref_address = self._pairing, self._address, self._ref_address
        best_score, best_indexes, best_targets = 0, None, None
        for adrp_index, use_index, is_spilled in self._rank_candidates(adrp_indexes, use_indexes):
            adrp_offset, use_offset = 4 * adrp_index, 4 * use_index
            target, use = _resolve_page_reference(pairing.actual, address + adrp_offset, address + use_offset)
            ref_target, ref_use = _resolve_page_reference(
                pairing.reference, ref_address + adrp_offset, ref_address + use_offset
            )
            score = pairing.score_targets(target, ref_target) if use == ref_use else 0
            if score > best_score and (score > PLAUSIBLE_SCORE or not is_spilled):
                best_score, best_indexes, best_targets = score, (adrp_index, use_index), (target, ref_target)
            if score == CERTAIN_SCORE:
                break
        if best_score and pairing.unify_targets(*best_targets, site=address + 4 * best_indexes[1]):
            self._matched_indexes.update(best_indexes)


def filter_differences(pairing, address, ref_address, size, offsets):
    """Return the differing byte `offsets` of a region that are not in an `adrp` or a use with equivalent targets."""
    differing_indexes = sorted({offset // 4 for offset in offsets if offset < size & ~3})
    matched_indexes = _PageReferenceMatcher(pairing, address, ref_address, size).match_instructions(differing_indexes)
    return [offset for offset in offsets if offset // 4 not in matched_indexes]
