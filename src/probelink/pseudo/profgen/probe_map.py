"""Indexes the probes of the sampled functions by instruction."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s
from probelink.columns.types import I32s, I64s, i64
from probelink.formats.pseudo_probes import BLOCK, NO_PARENT, SENTINEL, TYPE_MASK, ProbeTable
from probelink.formats.sample_profile.function_profile import PROBE_INDEX_SHIFT, Frame, FunctionProfile
from probelink.isa.instructions import FIRST_INSTRUCTION, NO_INSTRUCTION, InstructionTable, find_instruction
from probelink.pseudo.profgen.profiled_binary import ProfiledBinary

NO_PROBE = -1
UNKNOWN_CALL_SITE = 0  # the call site index of a compiler-generated call, such as `co_await`, which has no probe
PROBE_INDEX_MASK = 0x7FFF_FFFF  # keeps a location non-negative even if the probe index is corrupt


@cython.final
@cython.cclass
class ProbeMap:
    binary: ProfiledBinary
    table: ProbeTable
    # By inline tree node. None if the node or an ancestor has no descriptor, or if its tree is not selected.
    function_names: list[str | None]
    instruction: I32s  # by probe; NO_INSTRUCTION if the probe is excluded
    location: I64s  # by probe
    sorted_probes: I32s  # sorted by instruction
    first_sorted_index: I32s  # by instruction: the index of its first probe in `sorted_probes`

    def __init__(self, binary: ProfiledBinary, guids: set[int]) -> None:
        """Select the inline trees whose root has one of `guids`.

        Any other tree in a sampled function belongs to an inlinee whose inline stack the compiler dropped.
        """
        self.binary, self.table, self.function_names = binary, binary.probe_table, []
        descriptors = binary.probed_file.descriptors
        for node in range(self.table.node_count):
            guid, parent = self.table.guid[node], self.table.parent[node]
            is_selected = guid in guids if parent == NO_PARENT else self.function_names[parent] is not None
            self.function_names.append(descriptors[guid].name if is_selected and guid in descriptors else None)
        self.resolve_probes(binary.instructions, binary.probe_addresses)
        self.sort_probes(binary.instructions)

    def resolve_probes(self, instructions: InstructionTable, addresses: I64s) -> None:
        """Compute the instruction and the location of each probe from its entry in `addresses`."""
        self.instruction = allocate_i32s(self.table.probe_count)
        self.location = allocate_i64s(self.table.probe_count)
        for probe in range(self.table.probe_count):
            probe_index: i64 = self.table.index[probe] & PROBE_INDEX_MASK
            self.location[probe] = probe_index << PROBE_INDEX_SHIFT | self.table.discriminator[probe]
            if addresses[probe] >= 0 and self.function_names[self.table.node[probe]] is not None:
                offset: i64 = addresses[probe] - instructions.base_address
                self.instruction[probe] = max(NO_INSTRUCTION, find_instruction(instructions, offset))

    def sort_probes(self, instructions: InstructionTable) -> None:
        """Fill `sorted_probes` and `first_sorted_index` with a stable counting sort."""
        self.first_sorted_index = allocate_i32s(instructions.end_index + 1)
        self.sorted_probes = allocate_i32s(self.table.probe_count)
        for probe in range(self.table.probe_count):
            if self.instruction[probe] >= FIRST_INSTRUCTION:
                self.first_sorted_index[self.instruction[probe]] += 1
        for instruction in range(instructions.end_index):
            self.first_sorted_index[instruction + 1] += self.first_sorted_index[instruction]
        for probe in range(self.table.probe_count - 1, -1, -1):
            if self.instruction[probe] >= FIRST_INSTRUCTION:
                self.first_sorted_index[self.instruction[probe]] -= 1
                self.sorted_probes[self.first_sorted_index[self.instruction[probe]]] = probe

    def create_profile(self, node: i64) -> FunctionProfile:
        """Return an empty profile for the function of the inline tree `node`."""
        return FunctionProfile(*self.binary.probed_file.descriptors[self.table.guid[node]])

    def get_inline_stack(self, node: i64) -> list[Frame]:
        """Return the callers into which `node` was inlined, outermost first."""
        frames = []
        while self.table.parent[node] != NO_PARENT:
            frames.append((self.function_names[self.table.parent[node]] or "", get_inline_site(self, node)))
            node = self.table.parent[node]
        return frames[::-1]

    def create_zero_counts(self, node: i64) -> dict[int, int]:
        """Return a count of zero for each probe of `node`. The compiler treats a missing count as unknown, not cold."""
        probes = range(self.table.first_probe[node], self.table.first_probe[node + 1])
        return {self.location[probe]: 0 for probe in probes if not self.table.flags[probe] & SENTINEL}


@cython.cfunc
@cython.inline
@cython.nogil
def get_inline_site(probe_map: ProbeMap, node: i64) -> i64:
    """Return the location in the parent function at which `node` was inlined."""
    probe_index: i64 = probe_map.table.call_site_index[node] & PROBE_INDEX_MASK
    return probe_index << PROBE_INDEX_SHIFT


@cython.cfunc
@cython.inline
@cython.nogil
def get_call_site(probe_map: ProbeMap, probe: i64) -> i64:
    """Return the location of `probe` without its discriminator."""
    return probe_map.location[probe] >> PROBE_INDEX_SHIFT << PROBE_INDEX_SHIFT


@cython.ccall
@cython.nogil
def find_call_probe(probe_map: ProbeMap, instruction: i64) -> i64:
    """Return the first call probe at `instruction`, or NO_PROBE."""
    for index in range(probe_map.first_sorted_index[instruction], probe_map.first_sorted_index[instruction + 1]):
        if probe_map.table.flags[probe_map.sorted_probes[index]] & TYPE_MASK != BLOCK:
            return probe_map.sorted_probes[index]
    return NO_PROBE
