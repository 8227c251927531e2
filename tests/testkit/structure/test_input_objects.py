"""The input objects suppress only the differences that they prove to be harmless."""

import struct

from testkit.project import Project
from testkit.structure import diff
from testkit.structure.image import Image


def write_patched_copy(image, old_bytes, new_bytes):
    contents = image.read_bytes()
    assert contents.count(old_bytes) == 1
    image.with_name("patched").write_bytes(contents.replace(old_bytes, new_bytes))
    return image.with_name("patched")


def test_missing_reference_unwind_entry_is_ignored_only_if_the_inputs_confirm_the_actual_entry(tmp_path):
    project = Project(tmp_path)
    objects = [project.compile("data.c", "int d = 1;"), project.compile("f.c", "int f(void) { return f(); }")]
    correct_image = project.link(
        "-dylib", objects[1], objects[0], "-no_adhoc_codesign", linker="ld64"
    ).output_path.rename(tmp_path / "correct")
    lld_image = project.link("-dylib", *objects, "-no_adhoc_codesign", linker="lld").output_path

    def list_unwind_differences(image, inputs):
        return [line for line in diff(image, lld_image, inputs=inputs) if "unwind: _f " in line]

    assert list_unwind_differences(correct_image, []) and not list_unwind_differences(correct_image, objects)
    section = Image(correct_image).find_section_by_name("__unwind_info")
    table = correct_image.read_bytes()[section.start : section.end]
    incorrect_image = write_patched_copy(
        correct_image, table, table.replace(struct.pack("<I", 0x04000000), struct.pack("<I", 0x04000001))
    )
    assert list_unwind_differences(incorrect_image, objects)


def test_literal_comparison_covers_exactly_the_size_of_the_literal(tmp_path):
    project = Project(tmp_path)
    source = """
        .globl _f
        .p2align 2
        _f: adrp x0, lsmall@PAGE
          add x0, x0, lsmall@PAGEOFF
          adrp x1, llarge@PAGE
          add x1, x1, llarge@PAGEOFF
        .literal16
        llarge: .long 0x11111111, 0x22222222, 0x33333333, 0x44444444
        lother: .long 0x11111111, 0x22222222, 0x33333333, 0x55555555
        .literal4
        lsmall: .long 0x11111111
        lnext: .long 0x66666666
        .subsections_via_symbols"""
    object_path = project.compile("literals.s", source)
    image = project.link("-dylib", object_path, "-no_adhoc_codesign", linker="lld").output_path
    assert diff(write_patched_copy(image, b"\x66" * 4, b"\x77" * 4), image, inputs=[object_path]) == []
    assert diff(write_patched_copy(image, b"\x44" * 4, b"\x55" * 4), image, inputs=[object_path])
