"""Determines from machine code whether one function calls or tail-calls another, which LLVM's logs do not record."""

from collections.abc import Callable
from functools import cached_property

from probelink.formats.binary import Binary
from probelink.formats.xray_map import SLED_TAIL
from probelink.isa.direct_branches import (
    MAX_JUMP_SIZE,
    decode_arm64_jump_target,
    decode_x86_jump_target,
    find_arm64_call_targets,
    find_x86_call_targets,
)
from probelink.named_tuples import NamedTuple
from probelink.xray.reading.instrumentation_map import InstrumentationMap
from probelink.xray.reading.symbolizer import Symbolizer

# The branch flags of a (caller, callee) pair
DIRECT_CALL = 1
DIRECT_TAIL_CALL = 2
POSSIBLE_TAIL_CALL = 4  # the caller has a tail call through a pointer or a stub, or its code is unavailable

STUB_SECTIONS = (".plt", ".plt.sec", ".plt.got", "__stubs", "__auth_stubs")


class Architecture(NamedTuple):
    tail_sled_size: int
    find_call_targets: Callable[[memoryview, int], set[int]]
    decode_jump_target: Callable[[memoryview, int], int | None]


X86_64 = Architecture(11, find_x86_call_targets, decode_x86_jump_target)
ARM64 = Architecture(32, find_arm64_call_targets, decode_arm64_jump_target)
ARCHITECTURES = {"x86_64": X86_64, "x86_64h": X86_64, "arm64": ARM64, "arm64e": ARM64}


class BinaryBranches:
    """The direct branches in the functions of one binary. Functions are identified by address."""

    def __init__(self, instrumentation_map: InstrumentationMap, binary: Binary) -> None:
        self.instrumentation_map = instrumentation_map
        self.binary = binary
        self.architecture = ARCHITECTURES[binary.architecture]
        self.call_target_cache: dict[int, set[int]] = {}
        self.stub_ranges = [
            range(section.address, section.address + section.size)
            for section in binary.sections
            if section.name in STUB_SECTIONS
        ]

    @cached_property
    def tail_sleds(self) -> dict[int, list[int]]:
        """The addresses of each function's tail call sleds."""
        sled_addresses: dict[int, list[int]] = {}
        for sled in self.instrumentation_map.sleds:
            if sled.kind == SLED_TAIL:
                sled_addresses.setdefault(sled.function, []).append(sled.address)
        return sled_addresses

    def decode_tail_call_target(self, sled_address: int) -> int | None:
        """Return the target of the jump that follows the sled at `sled_address`, or None if the jump is indirect."""
        jump_address = sled_address + self.architecture.tail_sled_size
        return self.architecture.decode_jump_target(self.binary.read(jump_address, MAX_JUMP_SIZE), jump_address)

    def find_call_targets(self, function_address: int) -> set[int]:
        if function_address not in self.call_target_cache:
            symbol = self.instrumentation_map.symbols.get(function_address)
            code = self.binary.read(function_address, symbol.size if symbol else 0)
            self.call_target_cache[function_address] = self.architecture.find_call_targets(code, function_address)
        return self.call_target_cache[function_address]

    def is_stub(self, address: int) -> bool:
        return any(address in stub_range for stub_range in self.stub_ranges)

    def compute_branch_flags(self, caller_address: int, callee_address: int | None, may_use_stub: bool) -> int:
        """Return the branch flags of a pair of functions. `callee_address` is None for a callee in another binary."""
        tail_targets = [self.decode_tail_call_target(sled) for sled in self.tail_sleds.get(caller_address, ())]
        flags = 0
        if any(target is None or (may_use_stub and self.is_stub(target)) for target in tail_targets):
            flags |= POSSIBLE_TAIL_CALL
        if callee_address is not None:
            if callee_address in self.find_call_targets(caller_address):
                flags |= DIRECT_CALL
            if callee_address in tail_targets:
                flags |= DIRECT_TAIL_CALL
        return flags


class BranchAnalyzer:
    """Computes branch flags for the functions of a log, from each linked binary of a supported architecture."""

    def __init__(self, symbolizer: Symbolizer) -> None:
        self.symbolizer = symbolizer
        self.branches_by_map: dict[InstrumentationMap, BinaryBranches] = {}
        for instrumentation_map in symbolizer.maps_by_base_id.values():
            binary = instrumentation_map.binary
            if binary and binary.architecture in ARCHITECTURES and not binary.is_object:
                self.branches_by_map[instrumentation_map] = BinaryBranches(instrumentation_map, binary)

    def has_machine_code(self) -> bool:
        return bool(self.branches_by_map)

    def compute_branch_flags(self, caller: int, callee: int) -> int:
        """Return the branch flags from `caller` to `callee`, which are function indexes in the log."""
        source, target = self.symbolizer.find_address(caller), self.symbolizer.find_address(callee)
        if source is None or source.instrumentation_map not in self.branches_by_map:
            return POSSIBLE_TAIL_CALL
        caller_map = source.instrumentation_map
        callee_address = target.address if target and target.instrumentation_map is caller_map else None
        # Unlike a shared library, the executable (base id 0) never calls the functions that it defines through stubs.
        may_use_stub = callee_address is None or caller_map is not self.symbolizer.maps_by_base_id[0]
        return self.branches_by_map[caller_map].compute_branch_flags(source.address, callee_address, may_use_stub)
