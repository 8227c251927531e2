"""The signing fields of arm64e are decoded, and a process loads only the libraries that suit its architecture."""

import pytest

from probelink.check import check_paths
from probelink.formats.macho.fixups import read_fixups
from probelink.formats.macho.image import Image
from testkit.project import Project
from tests.arm64e_programs import C_PROGRAM, OBJC_PROGRAM, SELECTOR_STUB_CALL
from tests.check.editor import Editor, create_universal_file
from tests.check.faults import get_chain_starts


def test_signing_fields_are_decoded_in_every_format(tmp_path):
    objects = C_PROGRAM.compile_objects(Project(tmp_path, "arm64e"))
    for version, options in [("11.0", []), ("11.0", ["-fixup_chains"]), ("12.0", [])]:
        path = Project(tmp_path, "arm64e", version=version).link(*objects, *options, linker="ld64").output_path
        assert check_paths(path).findings == []
        image = Image(memoryview(path.read_bytes()))
        fixups = read_fixups(image, 1 << 32)
        schemas = {offset: fixups.get_signing_schema(row) for row, offset in enumerate(fixups.signed_offsets)}
        offsets = {symbol.name: symbol.value - (1 << 32) for symbol in image.read_symbols()}
        names = "_local_function", "_key_ib", "_key_da", "_key_db", "_plain_pointer", "_near_import"
        expected_schemas = [("IA", False, 0), ("IB", True, 0x1234), ("DA", True, 0xFFFF), ("DB", False, 77), None, None]
        assert [schemas.get(offsets[name]) for name in names] == expected_schemas
        assert fixups.values[fixups.offsets.tolist().index(offsets["_key_da"])] == offsets["_numbers"] + 8


def test_format_with_16_bit_ordinals_and_offsets_is_decoded(get_sample, check_contents):
    """ld64 does not write DYLD_CHAINED_PTR_ARM64E_USERLAND, which equals format 12 if there are few imports."""
    image = Editor(get_sample("arm64e"))
    for segment_index in (1, 2):
        get_chain_starts(image, segment_index).set_fields(pointer_format=9)
    assert check_contents(image.build_contents()) == []
    fixups, expected_fixups = (read_fixups(Image(memoryview(data)), 0) for data in (image.data, get_sample("arm64e")))
    assert {starts.pointer_format for starts in fixups.segment_starts} == {9}
    assert fixups[:-1] == expected_fixups[:-1]


def test_unversioned_slice_of_a_universal_library_is_accepted(get_sample, check_contents):
    image = Editor(get_sample("arm64e"))
    image.header.set_fields(cpusubtype=2)
    assert check_contents(create_universal_file(image.build_contents())) == []


def test_slot_of_a_selector_stub_is_checked(tmp_path, check_contents):
    project = Project(tmp_path, "arm64e")
    stub_object = project.compile("send.s", SELECTOR_STUB_CALL)
    path = project.link(stub_object, "-dylib", "-undefined", "dynamic_lookup", linker="ld64").output_path
    assert check_paths(path).findings == []
    image = Editor(path.read_bytes())
    image.data[image.get_section("__auth_got").offset + 4] = 1
    (finding,) = check_contents(image.build_contents())
    assert finding.rule == "stub-signing" and "__objc_stubs" in finding.message


def test_class_behind_signed_pointers_is_found(tmp_path):
    project = Project(tmp_path, "arm64e")
    objects = OBJC_PROGRAM.compile_objects(project)
    for name in ("first.dylib", "second.dylib"):
        project.link(*objects, "-dylib", "-undefined", "dynamic_lookup", linker="ld64", output_path=name)
    (finding,) = check_paths(tmp_path).findings
    assert finding.rule == "duplicate-class" and "Shape" in finding.message


@pytest.mark.parametrize(
    ("arch", "library_arch", "expected_rules"),
    [("arm64e", "arm64e", []), ("arm64", "arm64e", []), ("arm64e", "arm64", ["library-incompatible"])],
)
def test_only_an_arm64e_process_requires_arm64e_libraries(tmp_path, arch, library_arch, expected_rules):
    def link_library(project):
        options = "-dylib", "-install_name", "@executable_path/lib.dylib"
        library_object = project.compile("library.c", "int get_value(void) { return 0; }")
        return project.link(library_object, *options, linker="ld64", output_path="lib.dylib")

    project = Project(tmp_path, arch)
    main_object = project.compile("main.c", "int get_value(void); int main(void) { return get_value(); }")
    project.link(main_object, link_library(project), linker="ld64")
    link_library(Project(tmp_path, library_arch))
    assert [finding.rule for finding in check_paths(tmp_path).findings] == expected_rules
