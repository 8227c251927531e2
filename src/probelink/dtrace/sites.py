"""Defines the instructions at a probe site for each instruction set.

A site is a branch relocation against a probe or is-enabled symbol. Here and in the DOF, the address of a site is the
address of its relocation. A call is replaced by a no-op, or by an instruction that clears the result register.

The replacement for a tail call must also return. On x86 it fits in the original instruction. On other architectures
the branch is redirected to an *island*, and the island's address becomes the site's address. Sites cannot share an
island, because the kernel discards a probe that lists the same address twice.
"""

from probelink.errors import FormatError
from probelink.formats.macho import constants as macho

ISLAND_SIZE = 8
ISLAND_ALIGNMENT = 4

CALL = "call"
TAIL_CALL = "tail call"


class InstructionSet:
    """The branch encodings of one instruction set, and their replacements.

    A site's instruction is `size` bytes long, and starts `relocation_offset` bytes before the site's address.
    `branch_patterns` has (mask, value, branch kind) tuples that are matched in order against the instruction as a
    little-endian integer. `call_code` and `tail_call_code` each have the hexadecimal code for a probe site, then for
    an is-enabled site. Code that is longer than `size` is the contents of an island.
    """

    def __init__(
        self,
        relocation_offset: int,
        branch_patterns: list[tuple[int, int, str]],
        call_code: tuple[str, str],
        tail_call_code: tuple[str, str],
    ) -> None:
        self.relocation_offset = relocation_offset
        self.branch_patterns = branch_patterns
        # Indexed by branch kind, then by whether the site is an is-enabled site.
        self.replacements = {CALL: [*map(bytes.fromhex, call_code)], TAIL_CALL: [*map(bytes.fromhex, tail_call_code)]}
        self.size = len(self.replacements[CALL][0])

    def classify_branch(self, instruction: bytes | memoryview) -> str | None:
        """Return CALL or TAIL_CALL for the unlinked `instruction`, or None if it cannot be rewritten safely."""
        if len(instruction) != self.size:
            return None
        encoding = int.from_bytes(instruction, "little")
        return next((kind for mask, value, kind in self.branch_patterns if encoding & mask == value), None)

    def rewrite_branch(self, instruction: bytes | memoryview, is_enabled: bool) -> tuple[bytes, bool]:
        """Return the code that replaces the unlinked `instruction`, and whether that code belongs in an island."""
        branch_kind = self.classify_branch(instruction)
        if branch_kind is None:
            raise FormatError(
                f"cannot rewrite a DTrace site: instruction {instruction.hex()} "
                "is not a call or an unconditional jump; "
                "use the macros from `probelink dtrace header`, or compile with -fno-optimize-sibling-calls"
            )
        code = self.replacements[branch_kind][is_enabled]
        return code, len(code) != self.size

    def is_rewritten(self, instruction: bytes | memoryview, is_enabled: bool) -> bool:
        """Return whether the linked `instruction` is one that the kernel expects at a site."""
        return any(instruction == code[is_enabled][: self.size] for code in self.replacements.values())


X86 = InstructionSet(
    relocation_offset=1,
    branch_patterns=[(0xFF, 0xE8, CALL), (0xFF, 0xE9, TAIL_CALL)],  # call, jmp
    # The kernel sets its trap on the first byte of a probe site, and on the fourth byte of an is-enabled site.
    call_code=("90 0f1f4000", "33c0 90 90 90"),  # nop; nopl 0(%rax) | xor %eax, %eax; nop; nop; nop
    tail_call_code=("90 c3 90 90 90", "33c0 90 90 c3"),  # nop; ret | xor %eax, %eax; nop; nop; ret
)
ARM64 = InstructionSet(
    relocation_offset=0,
    branch_patterns=[(0xFC000000, 0x94000000, CALL), (0xFC000000, 0x14000000, TAIL_CALL)],  # bl, b
    call_code=("1f2003d5", "000080d2"),  # nop | mov x0, #0
    tail_call_code=("1f2003d5 c0035fd6", "000080d2 c0035fd6"),  # call_code followed by ret
)
ARM = InstructionSet(
    relocation_offset=0,
    branch_patterns=[
        (0xFF000000, 0xEB000000, CALL),  # bl
        (0xFE000000, 0xFA000000, CALL),  # blx
        (0x0E000000, 0x0A000000, TAIL_CALL),  # b, or a conditional b or bl: an island preserves the condition
    ],
    call_code=("0000a0e1", "000020e0"),  # mov r0, r0 | eor r0, r0, r0
    tail_call_code=("0000a0e1 1eff2fe1", "000020e0 1eff2fe1"),  # call_code followed by bx lr
)
THUMB = InstructionSet(
    relocation_offset=0,
    branch_patterns=[(0xC000F800, 0xC000F000, CALL), (0xD000F800, 0x9000F000, TAIL_CALL)],  # bl or blx, b.w
    call_code=("c046 c046", "4040 c046"),  # nop; nop | eors r0, r0; nop
    # call_code followed by bx lr. An in-place replacement would fit, but it would return unconditionally if the b.w
    # is the last instruction of an IT block.
    tail_call_code=("c046 c046 7047 c046", "4040 c046 7047 c046"),
)

# On 32-bit ARM, the relocation type selects the instruction set.
INSTRUCTION_SETS_BY_CPU_TYPE = {
    macho.CPU_TYPE_I386: (X86,),
    macho.CPU_TYPE_X86_64: (X86,),
    macho.CPU_TYPE_ARM64: (ARM64,),
    macho.CPU_TYPE_ARM64_32: (ARM64,),
    macho.CPU_TYPE_ARM: (ARM, THUMB),
}
