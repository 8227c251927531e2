"""Compares links of the Swift compiler's output with those of Apple's ld64. `pytest -m swift` selects these tests."""

import pytest

from testkit import structure
from testkit.apple_ld64.links import LinkedImage
from testkit.objc_metadata import ObjcMetadata
from testkit.tools import get_llvm_tool, run

pytestmark = pytest.mark.swift

ARCHITECTURES = ("arm64", "arm64e", "x86_64")
DYLIB_OPTIONS = "-dylib", "-install_name", "lib.dylib"
# No stub exports the Objective-C runtime. ld64 merges categories whenever it makes their method lists relative.
OBJC_OPTIONS = "-undefined", "dynamic_lookup", "-no_objc_relative_method_lists"
PROGRAM_OPTIONS = {"Warehouse": (), "Drawing": (), "Widgets": OBJC_OPTIONS}
RECORD_SECTION_NAMES = {"__swift5_types", "__swift5_protos", "__swift5_proto", "__swift5_replace", "__swift5_entry"}
# Debian has no Embedded Swift library for arm64e.
PROGRAMS = [
    (name, arch) for name in PROGRAM_OPTIONS for arch in ARCHITECTURES if (name, arch) != ("Warehouse", "arm64e")
]


@pytest.mark.parametrize("optimization", ["-O", "-Onone"])
@pytest.mark.parametrize(("name", "arch"), PROGRAMS)
def test_images_match_ld64(compile_program, name, arch, optimization):
    project, objects = compile_program(name, arch, optimization)
    for options in ((), ("-dead_strip",), DYLIB_OPTIONS, (*DYLIB_OPTIONS, "-dead_strip", "-exported_symbol", "_main")):
        assert project.compare_with_ld64(*objects, *PROGRAM_OPTIONS[name], *options) == [], options


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_client_of_a_resilient_dylib_matches_ld64(compile_program, arch):
    project, (library_object, *objects) = compile_program("Drawing", arch, "-Osize", "-enable-library-evolution")
    assert project.compare_with_ld64(*DYLIB_OPTIONS, library_object, "-dead_strip") == []
    library = project.link(*DYLIB_OPTIONS, library_object, output_path="lib.dylib")
    assert project.compare_with_ld64(*objects, library.output_path, "-dead_strip") == []


@pytest.mark.parametrize("linker", ["probelink", "ld64"])
@pytest.mark.parametrize(("name", "arch"), PROGRAMS)
def test_merged_object_links_to_the_same_image_as_its_objects(compile_program, name, arch, linker):
    project, objects = compile_program(name, arch, "-O")
    options = "-dead_strip", "-S", *PROGRAM_OPTIONS[name], *structure.LD64_OPTIONS
    merged_object = project.link("-r", "-keep_private_externs", *objects, output_path="merged.o")
    direct_image = project.link(*objects, *options, linker=linker, output_path="direct")
    merged_image = project.link(merged_object, *options, linker=linker)
    assert structure.diff(merged_image.output_path, direct_image.output_path, inputs=objects) == []


def test_object_that_ld64_merged_links_as_with_ld64(compile_program):
    project, objects = compile_program("Drawing", "arm64", "-O")
    merged_object = project.link("-r", *objects, linker="ld64", output_path="merged.o")
    assert project.compare_with_ld64(merged_object.output_path, "-dead_strip") == []


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_conditional_runtime_records_are_stripped_as_by_ld64(compile_program, arch):
    flags = "-O", "-conditional-runtime-records", "-internalize-at-link"
    project, objects = compile_program("Drawing", arch, *flags)
    assert project.compare_with_ld64(*objects, "-dead_strip") == []
    unused_setter = "_$s8Geometry6MetersV5valueSivs"
    assert unused_setter in LinkedImage(project.link(*objects).output_path).definitions
    assert unused_setter not in LinkedImage(project.link(*objects, "-dead_strip").output_path).definitions


@pytest.mark.parametrize("options", [(), ("-objc_category_merging", "-dead_strip")], ids=" ".join)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_objc_metadata_survives_relative_method_lists_and_category_merging(compile_program, arch, options):
    project, objects = compile_program("Widgets", arch, "-O")
    actual = ObjcMetadata(project.link(*objects, *DYLIB_OPTIONS, "-undefined", "dynamic_lookup", *options))
    reference_arguments = *objects, *DYLIB_OPTIONS, *OBJC_OPTIONS, *structure.LD64_OPTIONS
    reference = ObjcMetadata(project.link(*reference_arguments, linker="ld64", output_path="reference"))
    assert actual.read_classes() == reference.read_classes()
    assert actual.read_image_info_flags() == reference.read_image_info_flags()
    assert len(actual.read_category_names()) == (2 if options else 3)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_icf_folds_accessors_except_those_that_identify_key_paths(compile_program, arch):
    project, objects = compile_program("Drawing", arch, "-Onone")
    definitions = LinkedImage(project.link(*objects, "--icf=all").output_path).definitions
    getters, setters = (
        {definitions[f"_$s7Drawing7MarginsV{name}Si{suffix}"][0].value for name in ("4left", "5right")}
        for suffix in ("vg", "vs")
    )
    assert (len(getters), len(setters)) == (2, 1)


def test_thin_lto_keeps_the_same_records_as_full_lto(compile_program):
    section_sizes = []
    for mode in ("llvm-thin", "llvm-full"):
        project, objects = compile_program("Drawing", "arm64", "-O", f"-lto={mode}")
        sections = LinkedImage(project.link(*objects, "-dead_strip").output_path).sections
        section_sizes.append({s.name: s.end - s.start for s in sections if s.name in RECORD_SECTION_NAMES})
    assert section_sizes[0] == section_sizes[1]
    assert section_sizes[0].keys() == RECORD_SECTION_NAMES


def test_dsymutil_finds_the_sources_and_the_module(compile_program):
    project, objects = compile_program("Drawing", "arm64", "-Onone")
    module_path = project.directory / "Geometry.swiftmodule"
    image = project.link(*objects, "-dead_strip", "-add_ast_path", module_path)
    dwarf_path = project.directory / "a.dwarf"
    run(get_llvm_tool("dsymutil"), "--flat", image, "-o", dwarf_path)
    assert module_path.read_bytes() in dwarf_path.read_bytes()
    address = LinkedImage(image.output_path).definitions["_$s7Drawing10makeValuesSayypGyF"][0].value
    assert "Figures.swift:" in run(get_llvm_tool("llvm-symbolizer"), "--obj", dwarf_path, hex(address)).stdout
