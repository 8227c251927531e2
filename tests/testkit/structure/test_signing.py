"""The diff decodes arm64e images from Apple's ld64, and reports each change to a signing field."""

import re

import pytest

from testkit.project import Project
from testkit.structure import LD64_OPTIONS, diff, dyld
from testkit.structure.image import Image
from testkit.structure.signing import SigningSchema
from tests.arm64e_programs import (
    C_PROGRAM,
    CXX_PROGRAM,
    OBJC_PROGRAM,
    SIGNING_FIELD_MASKS,
    find_symbol_offset,
    flip_bits,
)

BRAA_X16_X17, BR_X16 = 0xD71F0A11, 0xD61F0200


def link_dylib(project, *arguments, output_path="a.out"):
    options = "-dylib", "-install_name", "lib.dylib", "-undefined", "dynamic_lookup", *LD64_OPTIONS
    return project.link(*arguments, *options, linker="ld64", output_path=output_path).output_path


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A dictionary from each language to the path of a dylib. Its objects are in the same directory."""
    paths = {}
    for language, program in {"c": C_PROGRAM, "c++": CXX_PROGRAM, "objc": OBJC_PROGRAM}.items():
        project = Project(tmp_path_factory.mktemp("images"), "arm64e")
        paths[language] = link_dylib(project, *sorted(program.compile_objects(project)), "-fixup_chains")
    return paths


def test_signing_schemas_equal_those_in_the_source(images):
    image = Image(images["c"])
    fixups = dyld.read_fixups(image)
    schemas = dyld.read_signing_schemas(image, fixups)
    names = "_local_function", "_key_ib", "_key_da", "_key_db", "_plain_pointer", "_numbers"
    *offsets, numbers_offset = (find_symbol_offset(images["c"], name) for name in names)
    assert [schemas.get(offset) for offset in offsets] == [
        SigningSchema(0, False, 0),
        SigningSchema(1, True, 0x1234),
        SigningSchema(2, True, 0xFFFF),
        SigningSchema(3, False, 77),
        None,
    ]
    assert (fixups[offsets[2]], fixups[offsets[3]].addend) == (numbers_offset + 8, 8)


@pytest.mark.parametrize("language", ["c", "c++", "objc"])
def test_layout_and_pointer_format_are_not_differences(images, language):
    directory = images[language].parent
    project, objects = Project(directory, "arm64e", version="11.0"), sorted(directory.glob("*.o"))
    names = [symbol.name for symbol in Image(images[language]).symbols if symbol.section_number == 1]
    order_options = "-order_file", project.write_file("order.txt", "\n".join(reversed(names)))
    other_image = link_dylib(project, *objects, "-fixup_chains", *order_options, output_path="other")
    differences = diff(other_image, images[language], inputs=objects)
    assert [line for line in differences if " has platform 1 " not in line] == []


@pytest.mark.parametrize("language", ["c", "c++", "objc"])
def test_changed_signing_field_of_any_pointer_is_reported(images, language, tmp_path):
    path, masks = images[language], list(SIGNING_FIELD_MASKS.values())
    image = Image(path)
    offsets = list(dyld.read_signing_schemas(image, dyld.read_fixups(image)))
    assert len(offsets) > 20
    missed_sections = [
        image.find_section_at(offset).name
        for index, offset in enumerate(offsets)
        if not any(
            "signed with key" in line
            for line in diff(flip_bits(path, tmp_path / "bad", offset, masks[index % len(masks)]), path)
        )
    ]
    assert missed_sections == []


def test_difference_names_both_schemas(images, tmp_path):
    path = images["c"]
    bad_path = flip_bits(path, tmp_path / "bad", find_symbol_offset(path, "_key_ib"), SIGNING_FIELD_MASKS["key"])
    schema_pattern = r"_twice \S+ signed with key {}, address diversity and discriminator 0x1234".format
    (line,) = diff(bad_path, path)
    assert re.fullmatch(
        f"data: _key_ib .*: refers to {schema_pattern('IA')}, reference to {schema_pattern('IB')}", line
    )


@pytest.mark.parametrize(("section_name", "branch_offset"), [("__auth_stubs", 12), ("__objc_stubs", 20)])
def test_stub_without_authentication_is_reported(images, tmp_path, section_name, branch_offset):
    path = images["objc"]
    offset = Image(path).find_section_by_name(section_name).start + branch_offset
    differences = diff(flip_bits(path, tmp_path / "bad", offset, BRAA_X16_X17 ^ BR_X16), path)
    assert differences and all(line.startswith("code: ") for line in differences)


@pytest.mark.parametrize("abi_byte", [0x00, 0x81, 0xC0])
def test_changed_abi_byte_is_reported(images, tmp_path, abi_byte):
    contents = bytearray(images["c"].read_bytes())
    contents[11] = abi_byte
    (tmp_path / "bad").write_bytes(contents)
    assert set(diff(tmp_path / "bad", images["c"], ignore=["signature"])) == {
        f"header: only the actual image has file type 6, CPU subtype {abi_byte << 24 | 2:#x}",
        "header: only the reference has file type 6, CPU subtype 0x80000002",
    }
