"""arm64e programs in C, C++ and Objective-C link as with Apple's ld64, signing fields included, and run."""

from functools import cache

import pytest

from testkit import structure
from testkit.apple_ld64 import compare_links
from testkit.image_checks import check_linked_image
from testkit.project import Project, create_sdk
from testkit.random_programs import check_assembly_program, check_c_program
from testkit.structure import dyld
from testkit.structure.image import Image
from tests.arm64e_programs import C_PROGRAM, CXX_PROGRAM, OBJC_PROGRAM

OBJC_SYMBOLS = """_objc_msgSend _objc_msgSendSuper2 __objc_empty_cache _objc_begin_catch _objc_end_catch
    ___objc_personality_v0 _objc_ehtype_vtable ___CFConstantStringClassReference _OBJC_CLASS_$_Root
    _OBJC_METACLASS_$_Root"""
OBJC_STUB = f"""\
--- !tapi-tbd
tbd-version: 4
targets: [ arm64e-macos ]
install-name: /usr/lib/libobjc.A.dylib
exports:
  - targets: [ arm64e-macos ]
    symbols: [ {", ".join(map(repr, OBJC_SYMBOLS.split()))} ]
..."""
UNSIGNED_OBJC_FLAGS = "-fno-ptrauth-objc-isa", "-fno-ptrauth-objc-class-ro", "-fno-ptrauth-objc-interface-sel"
# With relative method lists, ld64 converts no category of a class that the image defines unless it also merges them.
RELATIVE_OBJC_PROGRAM = OBJC_PROGRAM._replace(
    sources={name: source for name, source in OBJC_PROGRAM.sources.items() if name != "extra.m"}
)
# Each entry is a program, its additional compiler flags, and its link options.
PROGRAMS = {
    "c": (C_PROGRAM, ["-O1"], []),
    "c++": (CXX_PROGRAM, ["-O1", "-g"], []),
    "objc": (OBJC_PROGRAM, ["-Xclang", "-fptrauth-block-descriptor-pointers"], ["-no_objc_relative_method_lists"]),
    "objc-relative-lists": (RELATIVE_OBJC_PROGRAM, ["-O1"], []),
    "objc-unsigned-isa": (RELATIVE_OBJC_PROGRAM, UNSIGNED_OBJC_FLAGS, []),
}
# For each encoding of the fixups, the macOS version and the options that select it, and the pointer formats.
ENCODINGS = {
    "threaded": ("11.0", [], ()),
    "format-1": ("11.0", ["-fixup_chains"], {1}),
    "format-12": ("14.0", [], {12}),
}


@pytest.fixture(scope="module")
def get_inputs(tmp_path_factory):
    """A function that compiles an entry of PROGRAMS once, and returns its objects and its other link arguments."""

    @cache
    def compile_program(name):
        program, flags, options = PROGRAMS[name]
        project = Project(tmp_path_factory.mktemp("inputs"), "arm64e", version="11.0")
        if name.startswith("objc"):
            options = [*options, project.write_file("libobjc.tbd", OBJC_STUB)]
        elif name == "c++":
            options = [*options, project.get_libcxx()]
        return program.compile_objects(project, *flags), options

    return compile_program


def link_like_ld64(directory, version, objects, *options):
    """Assert that only the rules of docs/apple-ld64.md separate the two outputs, and return probelink's."""
    target_options = ["-arch", "arm64e", "-platform_version", "macos", version, version, "-syslibroot", create_sdk()]
    comparison = compare_links([*target_options, *objects, *options, "-lSystem"], directory, directory, objects)
    assert comparison.differences == [], "\n".join([f"with {options}:", *comparison.differences])
    assert comparison.has_images
    check_linked_image(directory / "actual/image")
    return directory / "actual/image"


@pytest.mark.parametrize("encoding_name", ENCODINGS)
@pytest.mark.parametrize("program_name", PROGRAMS)
def test_executable_and_dylib_link_as_with_ld64(tmp_path, get_inputs, program_name, encoding_name):
    (objects, arguments), (version, options, formats) = get_inputs(program_name), ENCODINGS[encoding_name]
    dylib_options = "-dylib", "-install_name", "@rpath/lib.dylib"
    for output_options in [dylib_options, (*dylib_options, "-dead_strip"), (), ("-dead_strip",)]:
        image_path = link_like_ld64(tmp_path, version, objects, *arguments, *options, *output_options)
        assert dyld.read_pointer_formats(Image(image_path)) == formats
    if expected_output := PROGRAMS[program_name][0].expected_output:
        assert Project(tmp_path).run(image_path).stdout == expected_output


@pytest.mark.parametrize("program_name", PROGRAMS)
def test_relocatable_output_links_as_that_of_ld64(tmp_path, get_inputs, program_name):
    (objects, arguments), project = get_inputs(program_name), Project(tmp_path, "arm64e", version="14.0")
    merged_objects, images = [], []
    merged_path = project.link("-r", *objects, output_path="merged.o").output_path
    link_like_ld64(tmp_path, project.version, [merged_path], *arguments, "-dead_strip")
    for linker in ("probelink", "ld64"):
        merged_path = project.link(
            "-r", "-keep_private_externs", *objects, linker=linker, output_path="merged.o"
        ).output_path
        link_like_ld64(tmp_path, project.version, [merged_path], *arguments)
        images.append(
            project.link(merged_path, *arguments, *structure.LD64_OPTIONS, linker="ld64").output_path.rename(
                tmp_path / f"{linker}.out"
            )
        )
        merged_objects.append(merged_path.read_bytes())
    assert merged_objects[0][:16] == merged_objects[1][:16]  # up to the file type, including the ABI byte
    assert structure.diff(*images, inputs=objects, is_strict=True) == []


def test_random_assembly_programs_link_as_with_ld64(tmp_path):
    comparisons = {seed: check_assembly_program(tmp_path / str(seed), seed, is_arm64e=True) for seed in range(25)}
    assert {seed: comparison.differences for seed, comparison in comparisons.items() if comparison.differences} == {}
    assert sum(comparison.has_images for comparison in comparisons.values()) >= 18


def test_random_c_program_links_as_with_ld64_and_prints_its_checksum(tmp_path):
    assert check_c_program(tmp_path, 0, is_arm64e=True).differences == []
