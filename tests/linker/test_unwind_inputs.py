"""Tests unwind information in the forms that Apple's `ld -r` and hand-written assembly produce."""

import pytest

from testkit.project import Project
from tests.linker.assembly import SECTION_OFFSET, assemble, link_with_both, patch_file, read_section_field
from tests.linker.llvm_tools import read_symbol_addresses
from tests.linker.test_unwind_info import CATCHER_SOURCE, FRAME_PROLOGUES, MAIN_SOURCE, look_up_unwind_entries

COMPACT_LENGTH_OFFSET = 8
DW_CFA_GNU_ARGS_SIZE = 0x2E  # has no compact encoding


@pytest.mark.parametrize("compact_length", [12, 4])
def test_an_fde_is_kept_if_its_compact_entry_has_another_length(project, compact_length):
    source = f"""
        .globl _main
        .p2align 2
        _main: .cfi_startproc
        .cfi_escape {DW_CFA_GNU_ARGS_SIZE}, 8
        mov w0, #0
        ret
        .cfi_endproc
        udf #0
    """
    main = assemble(project, "main", source)
    expected = look_up_unwind_entries(project.link(main))[1]["_main"]
    assert expected.rule != "none"
    length_offset = read_section_field(main, "__compact_unwind", SECTION_OFFSET) + COMPACT_LENGTH_OFFSET
    patch_file(main, length_offset, "<I", compact_length)
    merged = project.link("-r", main, output_path="merged.o")
    for image in *link_with_both(project, main), project.link(merged):
        assert look_up_unwind_entries(image)[1]["_main"] == expected


def test_a_personality_routine_may_be_at_an_odd_address(tmp_path):
    project = Project(tmp_path, "x86_64")
    source = f"""
        .globl _even, ___gxx_personality_v0, _main
        _even: int3
        ___gxx_personality_v0: ret
        _main: .cfi_startproc
        .cfi_personality 155, ___gxx_personality_v0
        .cfi_lsda 16, _lsda
        {FRAME_PROLOGUES["x86_64"]}
        ud2
        .cfi_endproc
        .section __TEXT,__gcc_except_tab
        _lsda: .long 0
    """
    main = assemble(project, "main", source)
    merged = project.link("-r", main, output_path="merged.o")
    for image in *link_with_both(project, main, "-no_fixup_chains"), project.link(merged, "-no_fixup_chains"):
        view, entries = look_up_unwind_entries(image)
        routine_address = view.image.base + entries["_main"].personality
        assert routine_address == read_symbol_addresses(image)["___gxx_personality_v0"]


def test_exceptions_are_caught_in_a_section_without_code_attributes(tmp_path):
    project = Project(tmp_path, "x86_64")
    declaration = '__attribute__((section("__TEXT,__custom"))) int catches();'
    catcher = project.compile("catcher.cpp", declaration + CATCHER_SOURCE, "-O1")
    merged = project.link("-r", catcher, linker="ld64", output_path="merged.o")
    image = project.link(project.compile("main.cpp", MAIN_SOURCE), merged, project.get_libcxx())
    assert not look_up_unwind_entries(image)[0].image.find_section_by_name("__custom").is_code
    assert project.run(image).stdout == "7"
