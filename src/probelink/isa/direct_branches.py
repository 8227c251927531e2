"""Decodes the targets of direct calls and jumps in x86-64 and AArch64 code, without a full disassembly."""

import re
from struct import iter_unpack
lazy from collections.abc import Iterator

MAX_JUMP_SIZE = 5  # the maximum size in bytes of a direct jump on either architecture

# E8 is CALL rel32. The pattern requires a displacement within 16 MiB, and uses a lookahead so that matches may overlap.
X86_CALL_PATTERN = re.compile(rb"\xe8(?=(...[\x00\xff]))", re.DOTALL)
X86_JUMP_DISPLACEMENT_SIZES = {b"\xe9": 4, b"\xeb": 1}  # by opcode: JMP rel32 and JMP rel8

ARM64_INSTRUCTION_SIZE = 4
ARM64_OPCODE_SHIFT = 26
ARM64_IMM26_MASK = (1 << 26) - 1
ARM64_IMM26_SIGN_BIT = 1 << 25
ARM64_B = 0b000101
ARM64_BL = 0b100101


def decode_displacement(field: bytes | memoryview) -> int:
    return int.from_bytes(field, "little", signed=True)


def find_x86_call_targets(code: memoryview, address: int) -> set[int]:
    """Return the targets of the direct calls in `code`, which starts at `address`.

    Instruction boundaries are not decoded, so the result may include false positives. Those are unlikely to be the
    address of a function.
    """
    return {address + match.end(1) + decode_displacement(match[1]) for match in X86_CALL_PATTERN.finditer(code)}


def decode_x86_jump_target(code: memoryview, address: int) -> int | None:
    """Return the target of the instruction at the start of `code`, or None if it is not a direct unconditional jump."""
    displacement_size = X86_JUMP_DISPLACEMENT_SIZES.get(bytes(code[:1]))
    if displacement_size is None:
        return None
    instruction_size = 1 + displacement_size
    return address + instruction_size + decode_displacement(code[1:instruction_size])


def find_arm64_branch_targets(code: memoryview, address: int, opcode: int) -> Iterator[int]:
    """Yield the target of each instruction in `code` that has `opcode`, which is ARM64_B or ARM64_BL."""
    aligned_size = len(code) - len(code) % ARM64_INSTRUCTION_SIZE
    for index, (instruction,) in enumerate(iter_unpack("<I", code[:aligned_size])):
        if instruction >> ARM64_OPCODE_SHIFT == opcode:
            immediate = (instruction & ARM64_IMM26_MASK ^ ARM64_IMM26_SIGN_BIT) - ARM64_IMM26_SIGN_BIT
            yield address + ARM64_INSTRUCTION_SIZE * (index + immediate)


def find_arm64_call_targets(code: memoryview, address: int) -> set[int]:
    """Return the targets of the BL instructions in `code`, which starts at `address`."""
    return set(find_arm64_branch_targets(code, address, ARM64_BL))


def decode_arm64_jump_target(code: memoryview, address: int) -> int | None:
    """Return the target of the instruction at the start of `code`, or None if it is not a B instruction."""
    return next(find_arm64_branch_targets(code[:ARM64_INSTRUCTION_SIZE], address, ARM64_B), None)
