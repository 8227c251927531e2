"""arm64e programs from Apple's ld64 run with pointer authentication, and a wrong signing field makes them fault."""

import signal

import pytest

from testkit.project import Project
from testkit.structure import dyld
from testkit.structure.image import Image
from tests.arm64e_programs import C_PROGRAM, CXX_PROGRAM, SIGNING_FIELD_MASKS, find_symbol_offset, flip_bits


@pytest.fixture(scope="module")
def c_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("c"), "arm64e")
    project.link(*C_PROGRAM.compile_objects(project), linker="ld64")
    return project


@pytest.mark.parametrize(
    ("version", "options", "expected_formats"), [("11.0", [], ()), ("11.0", ["-fixup_chains"], {1}), ("12.0", [], {12})]
)
def test_c_program_runs_in_each_fixup_format(c_project, version, options, expected_formats):
    project = Project(c_project.directory, "arm64e", version=version)
    image = project.link("main.o", "library.o", *options, linker="ld64", output_path="formats")
    assert dyld.read_pointer_formats(Image(image)) == expected_formats
    assert project.run(image).stdout == C_PROGRAM.expected_output


def run_with_changed_field(project, offset, field_name):
    image = flip_bits(project.directory / "a.out", project.directory / "bad", offset, SIGNING_FIELD_MASKS[field_name])
    return project.run(image, check=False)


def assert_authentication_fails(project, offset, field_name):
    result = run_with_changed_field(project, offset, field_name)
    assert result.returncode == -signal.SIGSEGV and "an unauthenticated pointer to" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("symbol_name", "field_name"),
    [*(("_key_ib", field_name) for field_name in SIGNING_FIELD_MASKS), ("_imported_function", "discriminator")],
)
def test_wrong_signing_field_of_a_function_pointer_faults(c_project, symbol_name, field_name):
    assert_authentication_fails(c_project, find_symbol_offset(c_project.directory / "a.out", symbol_name), field_name)


def test_wrong_signing_field_of_a_stub_slot_faults(c_project):
    section = Image(c_project.directory / "a.out").find_section_by_name("__auth_got")
    assert_authentication_fails(c_project, section.start, "address diversity")


def test_cxx_program_runs_and_authenticates_its_vtables_and_personality(tmp_path):
    project = Project(tmp_path, "arm64e")
    path = project.link(*CXX_PROGRAM.compile_objects(project), project.get_libcxx(), linker="ld64")
    assert project.run(path).stdout == CXX_PROGRAM.expected_output
    first_virtual_function = find_symbol_offset(path, "__ZTV7PolygonILi3EE") + 4 * 8  # after both destructors
    assert_authentication_fails(project, first_virtual_function, "discriminator")
    fixups = dyld.read_fixups(Image(path))
    slot = next(offset for offset, value in fixups.items() if str(value).startswith("___gxx_personality_v0"))
    result = run_with_changed_field(project, slot, "address diversity")
    assert result.returncode == -signal.SIGTRAP and "__Unwind_RaiseException" in result.stderr


@pytest.mark.parametrize(("arch", "linker"), [("x86_64", "lld"), ("arm64e", "ld64")])
def test_imports_with_64_bit_addends_are_bound(tmp_path, arch, linker):
    project = Project(tmp_path, arch)
    source = r"""
        #include <stdio.h>
        char *volatile far_pointer = (char *)&__stdoutp + (1L << 40);
        int main(void) { puts("first"); fputs("second", *(FILE **)(far_pointer - (1L << 40))); }
    """
    image = project.link(project.compile("main.c", source), "-fixup_chains", linker=linker)
    assert dyld.read_imports_format(Image(image)) == dyld.DYLD_CHAINED_IMPORT_ADDEND64
    assert project.run(image).stdout == "first\nsecond"
