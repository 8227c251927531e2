"""Templates of the helper for a symbol resolver.

A helper saves the argument registers, calls the resolver, stores its result in a pointer, restores the registers, and
jumps to that result.
"""

from probelink.formats.macho.constants import CPU_TYPE_ARM, CPU_TYPE_X86_64
from probelink.linker.arch.relocations import ARM64_BRANCH26, ARM64_PAGE21, ARM64_PAGE_OFFSET12
from probelink.linker.arch.targets import (
    ARM64_ADD_X17,
    ARM64_BR_X16,
    ARM64_BRAA_X16_X17,
    X86_64_INDIRECT_JUMP,
    Target,
    Template,
    create_rip_reloc,
    encode_instructions,
)
from probelink.linker.model.tables import DIRECT

POINTER_OPERAND, RESOLVER_OPERAND = 0, 1
VECTOR_ARGUMENT_COUNT = 8

# x86-64
MOVAPS_LOAD, MOVAPS_STORE = 0x28, 0x29  # the opcode byte after 0x0F
PUSH_ARGUMENTS = bytes.fromhex("50 57 56 52 51 4150 4151 4883c480")  # rax rdi rsi rdx rcx r8 r9; add $-128, %rsp
POP_ARGUMENTS = bytes.fromhex("4883ec80 4159 4158 59 5a 5e 5f 58")
CALL_AND_STORE = bytes.fromhex("e8 00000000 488905 00000000")  # call; mov %rax, 0(%rip)

# arm64
PUSH_X_PAIR, PUSH_Q_PAIR = 0xA9BF_03E0, 0xADBF_03E0  # stp Rt, Rt2, [sp, -size]!
POP_X_PAIR, POP_Q_PAIR = 0xA8C1_03E0, 0xACC1_03E0  # ldp Rt, Rt2, [sp], size
RT2_SHIFT = 10
SAVED_REGISTER_PAIRS = ((0, 1), (2, 3), (4, 5), (6, 7), (8, 30))  # arguments, the indirect result, the link register
BL, ADRP_X17, MOV_X16_X0 = 0x9400_0000, 0x9000_0011, 0xAA00_03F0
STORE_RESULT = {8: 0xF900_0220, 4: 0xB900_0220}  # str x0, [x17] or str w0, [x17], keyed by pointer size
AUTIZA_X0, PACIA_X0_X17 = 0xDAC1_33E0, 0xDAC1_0220


def create_resolver_helper(target: Target) -> Template | None:
    """Return the helper for `target`, or None if it does not support symbol resolvers."""
    if target.cputype == CPU_TYPE_ARM:
        return None
    return create_x86_64_helper() if target.cputype == CPU_TYPE_X86_64 else create_arm64_helper(target)


def encode_vector_moves(opcode: int) -> bytes:
    """Return a movaps with `opcode` between %xmmN and 16 * N(%rsp), for each vector argument register N."""
    return b"".join(
        bytes([0x0F, opcode, 0x44 | register << 3, 0x24, 16 * register]) for register in range(VECTOR_ARGUMENT_COUNT)
    )


def create_x86_64_helper() -> Template:
    prologue = PUSH_ARGUMENTS + encode_vector_moves(MOVAPS_STORE)
    code = prologue + CALL_AND_STORE + encode_vector_moves(MOVAPS_LOAD) + POP_ARGUMENTS + X86_64_INDIRECT_JUMP
    return Template(
        code,
        0,
        create_rip_reloc(len(prologue) + 1, RESOLVER_OPERAND),
        create_rip_reloc(len(prologue + CALL_AND_STORE) - 4, POINTER_OPERAND),
        create_rip_reloc(len(code) - 4, POINTER_OPERAND),
    )


def create_arm64_helper(target: Target) -> Template:
    """Return the helper. On arm64e, the resolver returns a C function pointer, which is signed again for its slot."""
    is_arm64e = target.has_pointer_authentication
    general_pairs = [rt2 << RT2_SHIFT | rt for rt, rt2 in SAVED_REGISTER_PAIRS]
    vector_pairs = general_pairs[: VECTOR_ARGUMENT_COUNT // 2]
    prologue = encode_instructions(
        *(PUSH_X_PAIR | pair for pair in general_pairs), *(PUSH_Q_PAIR | pair for pair in vector_pairs)
    )
    sign_result = (ARM64_ADD_X17, AUTIZA_X0, PACIA_X0_X17) if is_arm64e else ()
    call_and_store = encode_instructions(BL, ADRP_X17, *sign_result, STORE_RESULT[target.word_size], MOV_X16_X0)
    epilogue = encode_instructions(
        *(POP_Q_PAIR | pair for pair in reversed(vector_pairs)),
        *(POP_X_PAIR | pair for pair in reversed(general_pairs)),
        ARM64_BRAA_X16_X17 if is_arm64e else ARM64_BR_X16,
    )
    return Template(
        prologue + call_and_store + epilogue,
        2,
        (len(prologue), ARM64_BRANCH26, DIRECT, RESOLVER_OPERAND, 0),
        (len(prologue) + 4, ARM64_PAGE21, DIRECT, POINTER_OPERAND, 0),
        (len(prologue) + 8, ARM64_PAGE_OFFSET12, DIRECT, POINTER_OPERAND, 0),
    )
