"""Compares the decoded instruction boundaries, kinds and branch targets with llvm-objdump's."""

import re

import pytest

from probelink.formats.binary import open_binary
from probelink.isa.instructions import (
    CALL,
    CONDITIONAL_JUMP,
    FIRST_INSTRUCTION,
    INDIRECT_JUMP,
    JUMP,
    NO_TARGET,
    NON_BRANCH,
    RETURN,
    InstructionTable,
)
from probelink.pseudo.profgen.profiled_binary import DECODERS
from testkit.tools import get_llvm_tool, run

KINDS_BY_MNEMONIC = {
    r"callq?|bl|blr\w*": CALL,
    r"retq?|reta[ab]": RETURN,
    r"jmpq|br|bra[ab]z?": INDIRECT_JUMP,
    r"jmp|b": JUMP,
    r"j\w+|loop\w*|b\.\w+|[ct]bn?z": CONDITIONAL_JUMP,
    r".*": NON_BRANCH,
}
UNCOMMON_X86_INSTRUCTIONS = """
    movabs 0x1122334455667788, %al; movabs $0x1122334455667788, %r9; movw $1, 2(%rax,%rbx,4); enter $8, $0; ret $8
    testb $1, (%rax); testw $1, (%rax); notl 4(%rip); vpermq $1, %ymm0, %ymm1; vzeroupper; vpshufd $1, %xmm0, %xmm1
    vaddps 64(%rax){1to16}, %zmm1, %zmm2{%k1}; vaddph %zmm1, %zmm2, %zmm3; pextrb $1, %xmm0, (%rax); crc32b %al, %eax
    addq $1000, %r16; imulq %r20, %r21; addl $1000, %r17d, %r18d; movabs $0x1122334455667788, %r25; endbr64
    1: loop 1b; jrcxz 1b; call *8(%r12); jmp *(%rax,%rbx,8); ud2; fldt 8(%rsp); shldl $3, %eax, %ebx; ret
"""


def disassemble_text_section(path):
    """Return the address, mnemonic and branch target, as strings, of each instruction that llvm-objdump prints."""
    listing = run(get_llvm_tool("llvm-objdump"), "-dz", "--no-show-raw-insn", "-j.text", path).stdout
    listing = re.sub(r"\tlock\n *\w+:", "", listing)  # LLVM prints a lock prefix as a separate instruction
    return re.findall(r"^ *(\w+):\s+(?:(?:notrack|rep|repne)\s+)?(\S+)(?:.*0x(\w+) <)?", listing, re.MULTILINE)


def classify_mnemonic(mnemonic):
    return next(kind for pattern, kind in KINDS_BY_MNEMONIC.items() if re.fullmatch(pattern, mnemonic))


def assert_decoding_matches_llvm(path):
    binary = open_binary(path)
    section = binary.find_section(".text")
    table = InstructionTable(section.address, section.size)
    DECODERS[binary.architecture](table, section.data, 0)
    expected_instructions = disassemble_text_section(path)
    addresses = [section.address + table.offset[index] for index in range(FIRST_INSTRUCTION, table.end_index)]
    assert addresses == [int(address, 16) for address, _, _ in expected_instructions]
    mnemonics = {mnemonic for _, mnemonic, _ in expected_instructions}
    expected_kinds = {mnemonic: classify_mnemonic(mnemonic) for mnemonic in mnemonics}
    for index, (address, mnemonic, target) in enumerate(expected_instructions, FIRST_INSTRUCTION):
        assert table.kind[index] == expected_kinds[mnemonic] or mnemonic == "xbegin", (address, mnemonic)
        target_offset = table.target_offset[index]
        assert target_offset == NO_TARGET or section.address + target_offset == int(target, 16)


@pytest.mark.parametrize("library", ["/usr/lib/x86_64-linux-gnu/libm.so.6", "/usr/aarch64-linux-gnu/lib/libm.so.6"])
def test_libm_decoding_matches_llvm(tmp_path, library):
    # Removing these sections keeps llvm-objdump from loading separate debug symbols, which would make it skip code.
    run(get_llvm_tool("llvm-objcopy"), "-R.note.gnu.build-id", "-R.gnu_debuglink", library, tmp_path / "library")
    assert_decoding_matches_llvm(tmp_path / "library")


@pytest.mark.quick
def test_uncommon_x86_encodings_match_llvm(tmp_path):
    run(get_llvm_tool("clang"), "-c", "-x", "assembler", "-", "-o", tmp_path / "a.o", input=UNCOMMON_X86_INSTRUCTIONS)
    assert_decoding_matches_llvm(tmp_path / "a.o")
