"""Computes reaching definitions of a register in an arm64 function, to match each `adrp` with its uses."""

from collections import defaultdict

from testkit.structure.image import sign_extend

UNKNOWN_NODE = -1  # This node represents the unknown successors of indirect jumps and of calls that throw


# The register fields of an instruction. These functions accept an instruction or an array of instructions.


def get_destination_register(instruction):
    return instruction & 31


def get_base_register(instruction):
    return instruction >> 5 & 31


def get_second_pair_register(instruction):
    return instruction >> 10 & 31


def _is_direct_jump(instruction):
    return instruction & 0xFC000000 == 0x14000000  # b


def _is_indirect_jump(instruction):
    return instruction & 0xFEFFF000 == 0xD61F0000  # br, and its authenticating forms


def _is_call(instruction):
    return instruction & 0xFC000000 == 0x94000000 or instruction & 0xFEFFF000 == 0xD63F0000  # bl, blr, blraa


def _can_fall_through(instruction):
    is_return, is_trap = instruction & 0xFFFFF000 == 0xD65F0000, instruction & 0xFFE00000 == 0xD4200000
    return not (_is_direct_jump(instruction) or _is_indirect_jump(instruction) or is_return or is_trap)


def _decode_jump_distance(instruction):
    """Return the displacement, in instructions, of a direct branch other than a call. Otherwise return None."""
    if _is_direct_jump(instruction):
        return sign_extend(instruction, 26)
    if instruction & 0xFF000000 == 0x54000000 or instruction & 0x7E000000 == 0x34000000:  # b.cond, cbz, cbnz
        return sign_extend(instruction >> 5, 19)
    if instruction & 0x7E000000 == 0x36000000:  # tbz, tbnz
        return sign_extend(instruction >> 5, 14)
    return None


def _get_defined_registers(instruction):
    """Return the general-purpose registers that `instruction` writes.

    A call is treated as writing none, because outlined functions preserve every register.
    """
    destination = get_destination_register(instruction)
    if instruction & 0x0A000000 == 0x08000000:  # a load or a store
        is_pair, is_vector = instruction & 0x38000000 == 0x28000000, instruction >> 26 & 1
        is_load = instruction >> 22 & (1 if is_pair else 3)
        if is_vector or not is_load:
            return ()
        return (destination, get_second_pair_register(instruction)) if is_pair else (destination,)
    is_branch, is_vector = instruction & 0x1C000000 == 0x14000000, instruction & 0x0E000000 == 0x0E000000
    is_conditional_compare = instruction & 0x3FE00000 == 0x3A400000
    return () if is_branch or is_vector or is_conditional_compare else (destination,)


class ControlFlowGraph:
    """The control flow graph of a function. Each node is an index into `instructions`, or UNKNOWN_NODE."""

    def __init__(self, instructions):
        self.instructions = instructions
        self.predecessors, self.successors = defaultdict(list), defaultdict(list)
        for index, instruction in enumerate(instructions):
            if _can_fall_through(instruction) and index + 1 < len(instructions):
                self._add_edge(index, index + 1)
            if (distance := _decode_jump_distance(instruction)) and 0 <= index + distance < len(instructions):
                self._add_edge(index, index + distance)
            if _is_indirect_jump(instruction) or _is_call(instruction):
                self._add_edge(index, UNKNOWN_NODE)
        # An instruction without predecessors is a jump table case or a landing pad.
        for index in range(1, len(instructions)):
            if not self.predecessors[index]:
                self._add_edge(UNKNOWN_NODE, index)

    def _add_edge(self, source, destination):
        self.successors[source].append(destination)
        self.predecessors[destination].append(source)

    def _defines_register(self, index, register):
        return register in _get_defined_registers(self.instructions[index])

    def _find_reachable(self, start_index, register, edges):
        """Return the nodes that `edges` reach from `start_index`. Each path ends at a definition of `register`."""
        visited, worklist = set(), list(edges[start_index])
        while worklist:
            if (index := worklist.pop()) not in visited:
                visited.add(index)
                if index == UNKNOWN_NODE or not self._defines_register(index, register):
                    worklist += edges[index]
        return visited - {UNKNOWN_NODE}

    def find_definitions(self, use_index):
        """Return the indexes of the instructions that may define the base register of instruction `use_index`."""
        register = get_base_register(self.instructions[use_index])
        reachable_indexes = self._find_reachable(use_index, register, self.predecessors)
        return {index for index in reachable_indexes if self._defines_register(index, register)}

    def find_uses(self, definition_index):
        """Return the indexes of the instructions whose base register may be defined by `definition_index`."""
        register = get_destination_register(self.instructions[definition_index])
        reachable_indexes = self._find_reachable(definition_index, register, self.successors)
        return {index for index in reachable_indexes if get_base_register(self.instructions[index]) == register}
