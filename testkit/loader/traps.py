"""Installs trap instructions at probe sites, as DTrace's kernel provider does, and records each hit."""

from typing import NamedTuple

from testkit.loader.memory import read_string

_X86_64_INT3, _X86_64_NOP = b"\xcc", b"\x90"
_ARM64_BRK = bytes.fromhex("000020d4")
_ARM64_NOP = bytes.fromhex("1f2003d5")
_ARM64_MOV_X0_ZERO = bytes.fromhex("000080d2")
_TRAP_INSTRUCTIONS = {"x86_64": _X86_64_INT3, "arm64": _ARM64_BRK, "arm64e": _ARM64_BRK}
# A trap can replace only the instructions that `Tracer.handle_trap` emulates.
_REPLACEABLE_INSTRUCTIONS = {"x86_64": [_X86_64_NOP], "arm64": [_ARM64_NOP, _ARM64_MOV_X0_ZERO]}
_REPLACEABLE_INSTRUCTIONS["arm64e"] = _REPLACEABLE_INSTRUCTIONS["arm64"]


class Trap(NamedTuple):
    address: int  # The address excludes the slide.
    result: int | None = None  # the value for the result register; 1 enables an is-enabled site
    strings: tuple[int, ...] = ()  # the indexes of the arguments to read as C strings
    image: str | None = None  # the file name of a dylib or bundle, or None for the executable


class Hit(NamedTuple):
    trap: Trap
    arguments: tuple[int | str, ...]  # ten values: the argument registers, followed by stack slots


class Tracer:
    def __init__(self, traps):
        self.hits = []
        self._traps = list(traps)
        self._installed_traps = {}  # Maps each slid address to (trap, original instruction).

    def install_traps(self, mapping):
        """Patch `mapping` with the traps that belong to its image."""
        image_name = mapping.image.path.name if mapping.loaded_by else None
        for trap in self._traps:
            if trap.image == image_name:
                self._install_trap(mapping, trap)

    def _install_trap(self, mapping, trap):
        image = mapping.image
        if image.arch not in _TRAP_INSTRUCTIONS:
            raise image.create_error(f"the loader does not support traps on architecture {image.arch}")
        trap_instruction = _TRAP_INSTRUCTIONS[image.arch]
        site = mapping.get_buffer(trap.address, len(trap_instruction))
        if site not in _REPLACEABLE_INSTRUCTIONS[image.arch]:
            raise image.create_error(f"no probe site at {trap.address:#x}: the instruction bytes are {site.hex()}")
        self._installed_traps[trap.address + mapping.slide] = trap, bytes(site)
        site[:] = trap_instruction

    def handle_trap(self, machine, thread):
        """Return whether `thread` stopped at an installed trap. If so, record the hit and emulate the instruction."""
        if thread.trap_address not in self._installed_traps:
            return False
        trap, original_instruction = self._installed_traps[thread.trap_address]
        arguments = [
            read_string(machine, value) if index in trap.strings else value
            for index, value in enumerate(thread.read_arguments())
        ]
        self.hits.append(Hit(trap, tuple(arguments)))
        if trap.result is not None or original_instruction == _ARM64_MOV_X0_ZERO:
            thread.set_result(trap.result or 0)
        thread.set_program_counter(thread.trap_address + len(original_instruction))
        return True
