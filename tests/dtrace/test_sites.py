"""Compares the replacement code for probe sites with the output of LLVM's assembler and Apple's ld64."""

import pytest

from probelink.dtrace import sites
from probelink.errors import FormatError
from probelink.formats.binary import open_binary
from tests.dtrace.inputs import PROBE_SYMBOL, TARGETS, assemble_main, assemble_site_pair


def read_text_section(path):
    return bytes(open_binary(path).find_section("__text").data)


def assemble_code(directory, target_name, assembly):
    _, object_path = assemble_main(directory, target_name, assembly)
    return read_text_section(object_path)


@pytest.mark.parametrize("target_name", TARGETS)
def test_call_replacements_match_ld64(tmp_path, target_name):
    instruction_set = TARGETS[target_name].instruction_set
    project, object_path = assemble_site_pair(tmp_path, target_name)
    unlinked_code = read_text_section(object_path)
    linked_code = read_text_section(project.link(object_path, "-no_dtrace_dof", linker="ld64"))
    for offset, is_enabled in ((0, False), (instruction_set.size, True)):
        site_range = slice(offset, offset + instruction_set.size)
        assert instruction_set.rewrite_branch(unlinked_code[site_range], is_enabled) == (linked_code[site_range], False)
        assert instruction_set.is_rewritten(linked_code[site_range], is_enabled)
        assert not instruction_set.is_rewritten(linked_code[site_range], not is_enabled)
        assert not instruction_set.is_rewritten(unlinked_code[site_range], is_enabled)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target_name", "mnemonic", "probe_assembly", "is_enabled_assembly"),
    [
        ("x86_64", "jmp", "nop\nret\nnop\nnop\nnop", ".byte 0x33, 0xc0\nnop\nnop\nret"),
        ("arm64", "b", "nop\nret", "mov x0, #0\nret"),
        ("arm", "b", "mov r0, r0\nbx lr", "eor r0, r0, r0\nbx lr"),
        ("arm", "bne", "mov r0, r0\nbx lr", "eor r0, r0, r0\nbx lr"),
        ("arm", "blne", "mov r0, r0\nbx lr", "eor r0, r0, r0\nbx lr"),
        ("thumb", "b.w", "mov r8, r8\nmov r8, r8\nbx lr\nmov r8, r8", "eors r0, r0\nmov r8, r8\nbx lr\nmov r8, r8"),
    ],
)
def test_tail_call_replacements_return(tmp_path, target_name, mnemonic, probe_assembly, is_enabled_assembly):
    instruction_set = TARGETS[target_name].instruction_set
    needs_island = target_name != "x86_64"
    instruction = assemble_code(tmp_path, target_name, f"{mnemonic} {PROBE_SYMBOL}")
    for is_enabled, assembly in ((False, probe_assembly), (True, is_enabled_assembly)):
        expected = assemble_code(tmp_path, target_name, assembly)
        assert instruction_set.rewrite_branch(instruction, is_enabled) == (expected, needs_island)
        assert len(expected) == (sites.ISLAND_SIZE if needs_island else instruction_set.size)
        assert instruction_set.is_rewritten(expected[: instruction_set.size], is_enabled)


@pytest.mark.quick
@pytest.mark.parametrize("target_name", ["arm", "thumb"])
def test_blx_is_classified_as_a_call(tmp_path, target_name):
    instruction = assemble_code(tmp_path, target_name, f"blx {PROBE_SYMBOL}")
    assert TARGETS[target_name].instruction_set.classify_branch(instruction) == sites.CALL


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target_name", "assembly"), [("x86_64", f"jne {PROBE_SYMBOL}"), ("arm64", "b.ne ."), ("thumb", "bne.w .")]
)
def test_conditional_jumps_are_rejected(tmp_path, target_name, assembly):
    instruction_set = TARGETS[target_name].instruction_set
    instruction = assemble_code(tmp_path, target_name, assembly)[-instruction_set.size :]
    with pytest.raises(FormatError, match="not a call or an unconditional jump"):
        instruction_set.rewrite_branch(instruction, False)
