"""Tests the rules for Swift with assembly in the compiler's format. tests/swift has the tests that need a compiler."""

import re

import pytest

from testkit import structure
from testkit.apple_ld64.links import LinkedImage
from testkit.project import Project
from testkit.structure.properties import N_SO

ARCHITECTURES = ("arm64", "x86_64")
DYLIB_OPTIONS = "-dylib", "-install_name", "lib.dylib"
IMAGE_INFO = ".section __DATA,__objc_imageinfo,regular,no_dead_strip\n.long 0, 0x6000740\n"


def assemble(project, filename, source):
    """Assemble `source`, in which `got(SYMBOL)` is the offset from the field to the GOT slot of the symbol."""
    got_offset = r"\1@GOT - ." if project.arch == "arm64" else r"\1@GOTPCREL + 4"
    return project.compile(filename, re.sub(r"got\((\S+)\)", got_offset, source) + "\n.subsections_via_symbols")


def define_functions(names):
    return ".text\n" + "".join(f'.p2align 2\n"{name}": nop\nnop\nnop\nret\n' for name in names)


def find_unique_functions(image_path, names):
    """Return those of `names` whose address in the image no other of `names` has."""
    definitions = LinkedImage(image_path).definitions
    addresses = [definitions[name][0].value for name in names]
    return {name for name, address in zip(names, addresses, strict=True) if addresses.count(address) == 1}


KEY_PATH_ASSEMBLY = """
    .private_extern _got_identifier
    .section __TEXT,__swift5_typeref
    l_root_type: .asciz "Si"
    .section __TEXT,__const
    .p2align 2
    l_direct_pattern: .long l_root_type - ., 0x02000000, _direct_identifier - ., _getter_thunk - .
    l_settable_pattern: .long 0x02c80000, _settable_identifier - ., _getter_thunk - ., _setter_thunk - .
    l_got_pattern: .long 0x02000002
    .long got(_got_identifier)
    l_pointer_pattern: .long 0x02000002, l_pointer - .
    l_stored_component: .long 0x01000000, _other_function - .
    .section __DATA,__const
    .p2align 3
    l_pointer: .quad _pointer_identifier
"""


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_icf_keeps_the_identifiers_of_key_paths_distinct(tmp_path, arch):
    project = Project(tmp_path, arch)
    identifiers = [f"_{kind}_identifier" for kind in ("direct", "settable", "got", "pointer")]
    names = [*identifiers, "_getter_thunk", "_setter_thunk", "_other_function"]
    swift_object = assemble(
        project, "patterns.s", ".globl _got_identifier\n" + define_functions(names) + KEY_PATH_ASSEMBLY
    )
    merged_object = project.link("-r", swift_object, output_path="merged.o")
    for input_object in (swift_object, merged_object):
        image = project.link(*DYLIB_OPTIONS, "--icf=all", input_object)
        assert find_unique_functions(image.output_path, names) == set(identifiers)


def test_icf_keeps_exported_accessors_distinct(tmp_path):
    project = Project(tmp_path)
    accessors = ["_$s1M1SV1aSivg", "_$s1M1SV1bSivgZ", "_$s1M1SVyS2icig", "_$s1M1SV1cSivr"]
    exports = [*accessors, "_$s1M1SV1aSivs", "_$s1M1SV1fSiyF", "_avg"]
    names = [*exports, "_$s1M1SV6hiddenSivg"]
    source = "".join(f'.globl "{name}"\n' for name in exports) + define_functions(names)
    image = project.link(*DYLIB_OPTIONS, "--icf=all", assemble(project, "accessors.s", source))
    assert find_unique_functions(image.output_path, names) == set(accessors)


FORCE_LOAD_ASSEMBLY = """
    .section __DATA,__const
    .p2align 3
    .weak_reference "__swift_FORCE_LOAD_$_swiftWeak"
    .irp overlay, swiftWeak, swiftStrong, Library
    .private_extern __swift_FORCE_LOAD_$_\\overlay\\()_$_App
    .weak_definition __swift_FORCE_LOAD_$_\\overlay\\()_$_App
    .no_dead_strip __swift_FORCE_LOAD_$_\\overlay\\()_$_App
    __swift_FORCE_LOAD_$_\\overlay\\()_$_App: .quad __swift_FORCE_LOAD_$_\\overlay
    .endr
    .globl _marker_address
    _marker_address: .quad __swift_FORCE_LOAD_$_swiftObserved
"""


@pytest.mark.parametrize("options", [(), ("-no_fixup_chains",), ("-dead_strip",)], ids=" ".join)
def test_overlays_are_loaded_without_binding_their_markers(tmp_path, options):
    project, source = Project(tmp_path), IMAGE_INFO + FORCE_LOAD_ASSEMBLY
    overlays = ["swiftWeak", "swiftStrong", "Library", "swiftObserved"]
    for overlay in overlays:
        project.write_file(
            f"lib{overlay}.tbd",
            f"--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: /usr/lib/lib{overlay}.dylib\n"
            f"exports:\n  - targets: [ arm64-macos ]\n    symbols: [ '__swift_FORCE_LOAD_$_{overlay}' ]\n...",
        )
        source += f'.linker_option "-l{overlay}"\n'
    arguments = *DYLIB_OPTIONS, "-L.", *options, assemble(project, "app.s", source)
    actual_path = project.link(*arguments).output_path
    reference_path = project.link(*arguments, linker="ld64", output_path="reference").output_path
    image = LinkedImage(actual_path)
    assert image.bound_names == {"__swift_FORCE_LOAD_$_Library", "__swift_FORCE_LOAD_$_swiftObserved"}
    assert all(f"/usr/lib/lib{overlay}.dylib".encode() in actual_path.read_bytes() for overlay in overlays)
    assert structure.diff(actual_path, reference_path, is_strict=True) == []


RELATIVE_POINTER_ASSEMBLY = """
    .section __TEXT,__constg_swiftt
    .p2align 2
    _first_type: .long 0x51, 1
    _second_type: .long 0x51, 2
    .section __TEXT,__const
    .p2align 2
    _conformance: .long got({protocol}){indirect_bit}
    .long _first_type - .
    .section __TEXT,__swift5_typeref
    _mangled_name: .byte 1
    .long {type} - .
    .ascii "Sg"
    .byte 2
    .long got({named_protocol})
    .byte 0
    .section __DATA,__const
    .p2align 3
    _all_imports: .quad _puts, _free
    .section __TEXT,__swift5_proto
    .p2align 2
    .long got(_puts)
    .long got(_free)
"""


@pytest.mark.parametrize(
    "fault",
    [{}, {"protocol": "_free"}, {"indirect_bit": ""}, {"type": "_second_type"}, {"named_protocol": "_puts"}],
    ids=str,
)
def test_diff_follows_indirect_and_unaligned_relative_pointers(tmp_path, fault):
    project = Project(tmp_path, "x86_64")
    fields = {"protocol": "_puts", "indirect_bit": " + 1", "type": "_first_type", "named_protocol": "_free"}
    actual_object = assemble(project, "actual.s", RELATIVE_POINTER_ASSEMBLY.format_map(fields | fault))
    reference_object = assemble(project, "reference.s", RELATIVE_POINTER_ASSEMBLY.format_map(fields))
    # The alignment gives every relative pointer another value in the reference.
    alignment_options = "-sectalign", "__TEXT", "__swift5_typeref", "100", "-headerpad", "8000"
    actual = project.link(*DYLIB_OPTIONS, actual_object)
    reference = project.link(*DYLIB_OPTIONS, reference_object, *alignment_options, linker="ld64", output_path="ld64")
    differences = structure.diff(actual.output_path, reference.output_path)
    assert [line.partition(":")[0] for line in differences] == ["data"] * len(fault)


COMPILE_UNIT_ASSEMBLY = """
    .section __DWARF,__debug_abbrev,regular,debug
    .byte 1, 0x11, 0, 0x03, 0x08, 0x1b, 0x08, 0, 0, 0
    .section __DWARF,__debug_info,regular,debug
    .macro add_unit name
    .long 2f - 1f
    1: .short 4
    .long 0
    .byte 8, 1
    .asciz "\\name", "/sources"
    2:
    .endm
    add_unit "<swift-imported-modules>"
    add_unit "main.swift"
"""


def test_debug_map_names_the_swift_source_instead_of_the_importer_unit(tmp_path):
    project = Project(tmp_path)
    swift_object = assemble(project, "units.s", define_functions(["_function"]) + COMPILE_UNIT_ASSEMBLY)
    for linker in ("probelink", "ld64"):
        symbols = LinkedImage(project.link(*DYLIB_OPTIONS, swift_object, linker=linker).output_path).symbols
        assert "".join(symbol.name for symbol in symbols if symbol.type == N_SO) == "/sources/main.swift", linker


@pytest.mark.parametrize(
    ("script", "options", "expected_name"),
    [
        ('echo "demangled $*"', (), "demangled --compact _$s1M1fyyF"),
        ('echo "demangled $*"', ("-no_demangle",), "_$s1M1fyyF"),
        ("echo partial; echo crash >&2; exit 1", (), "_$s1M1fyyF"),
        (None, (), "_$s1M1fyyF"),
    ],
)
def test_swift_names_are_demangled_by_the_tool_on_the_path(tmp_path, script, options, expected_name):
    project = Project(tmp_path)
    if script:
        project.write_file("swift-demangle", f"#!/bin/sh\n{script}").chmod(0o755)
    caller_object = assemble(project, "caller.s", '_caller: b "_$s1M1fyyF"')
    result = project.link(*DYLIB_OPTIONS, *options, caller_object, check=False, env={"PATH": str(tmp_path)})
    assert result.stderr.splitlines()[0] == f"probelink: error: undefined symbol: {expected_name}"
