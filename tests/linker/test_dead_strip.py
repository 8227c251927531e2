"""Tests the roots of -dead_strip and S_ATTR_LIVE_SUPPORT against Apple's ld64."""

import pytest

from testkit.project import Project
from tests.linker.assembly import assemble, link_with_both, read_named_symbols, read_section_bytes

SUPPORT_SECTION = ".section __DATA,__support,regular,live_support\n.p2align 3"


def test_a_support_record_is_live_exactly_if_one_of_its_referents_is(project):
    source = f"""
        .data
        .p2align 3
        .globl _root
        _root: .quad _puts, _live, _live_constant
        _live: .quad 0
        _dead: .quad _printf
        _metadata: .quad 0
        {SUPPORT_SECTION}
        _about_live_import: .quad _puts, _metadata
        _about_dead_import: .quad _printf
        _about_required_import: .quad _malloc
        _about_live_constant: .quad _live_constant
        _about_dead_constant: .quad _dead_constant
        .no_dead_strip _about_live
        .no_dead_strip _about_dead
        _about_live: .quad _live
        _about_dead: .quad _dead
        .globl _exported
        _exported: .quad 0
    """
    constants = "".join(
        f".globl {name}\n.private_extern {name}\n{name} = 5\n" for name in ("_live_constant", "_dead_constant")
    )
    objects = assemble(project, "records", source), assemble(project, "constants", constants)
    merged = project.link("-r", objects[0], output_path="merged.o")
    expected = {"_root", "_live", "_metadata", "_exported"}
    expected |= {"_about_live", "_about_live_import", "_about_required_import", "_about_live_constant"}
    for inputs in objects, (merged, objects[1]):
        for image in link_with_both(project, "-dylib", *inputs, "-dead_strip", "-u", "_malloc"):
            assert read_named_symbols(image).keys() - {"_live_constant", "_dead_constant"} == expected


@pytest.mark.quick
def test_a_chain_of_support_records_is_followed_against_the_input_order(tmp_path):
    """One pass over all records for each link of the chain would take more than 10 ** 9 steps."""
    project, record_count = Project(tmp_path, "x86_64"), 50_000
    records = "".join(f"l{index}: .quad l{index + 1}\n" for index in range(record_count))
    source = f"{SUPPORT_SECTION}\n{records}_dead: .quad _dead\n.data\n.globl _root\nl{record_count}:\n_root: .quad 0"
    image = project.link("-dylib", assemble(project, "chain", source), "-dead_strip")
    assert len(read_section_bytes(image, "__support")) == 8 * record_count


def test_only_the_literals_of_an_object_without_subsections_are_stripped(project):
    source = """
        .section __DATA,__registry
        .p2align 3
        _entry: .quad _registered
        .cstring
        .asciz "unreferenced"
    """
    main = project.compile("main.c", "int registered = 1, dead = 2; int main(void) { return 0; }")
    for image in link_with_both(project, main, project.compile("registry.s", source), "-dead_strip"):
        assert read_named_symbols(image).keys() == {"_main", "_entry", "_registered"}
        assert b"unreferenced" not in image.output_path.read_bytes()
