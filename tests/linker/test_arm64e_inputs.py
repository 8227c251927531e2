"""Tests which inputs an arm64e or arm64 link accepts, and the CPU subtype of its output."""

import struct

import pytest

from probelink.check import check_paths
from testkit.image_checks import expect_violations
from tests.arm64e_programs import C_PROGRAM
from tests.linker.arm64e_support import (
    CPU_SUBTYPE_OFFSET,
    assemble_data,
    create_project,
    read_cpu_subtype,
    read_section_pointers,
)
from tests.linker.dylib_inputs import write_stub
from tests.linker.llvm_tools import run_llvm_tool
from tests.linker.support import CheckedProject

USER_ABI_0, KERNEL_ABI_3, UNVERSIONED = 0x8000_0002, 0xC300_0002, 2


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


def assemble_with_subtype(project, name, cpusubtype):
    path = assemble_data(project, name, f".globl _{name}\n_{name}: .quad 0")
    contents = bytearray(path.read_bytes())
    struct.pack_into("<I", contents, CPU_SUBTYPE_OFFSET, cpusubtype)
    path.write_bytes(contents)
    return path.name


@expect_violations("arm64e-abi")
def test_output_has_the_abi_version_of_the_first_versioned_object(project):
    subtypes = {"old": UNVERSIONED, "kernel": KERNEL_ABI_3, "user": USER_ABI_0}
    objects = [assemble_with_subtype(project, name, cpusubtype) for name, cpusubtype in subtypes.items()]
    for filetype in ("-dylib", "-r"):
        assert read_cpu_subtype(project.link(filetype, *objects, linker="ld64")) == KERNEL_ABI_3
        result = project.link(filetype, *objects)
        assert read_cpu_subtype(result) == KERNEL_ABI_3
        assert "old.o: cpusubtype 0x2 has no arm64e ABI version" in result.stderr
        assert "user.o: the arm64e ABI is user version 0, but that of kernel.o is kernel version 3" in result.stderr


@pytest.mark.parametrize(("arch", "other_arch"), [("arm64e", "arm64"), ("arm64", "arm64e")])
def test_objects_of_the_other_abi_are_refused(tmp_path, arch, other_arch):
    project, other_project = CheckedProject(tmp_path, arch), CheckedProject(tmp_path, other_arch)
    client, first_member = assemble_data(project, "client", ".quad _value"), assemble_data(project, "first")
    other = assemble_data(other_project, "other", ".globl _value\n_value: .quad 0")
    expected_message = f"architecture {other_arch} is incompatible with the target architecture {arch}"
    assert project.link("-dylib", client, other, linker="ld64", check=False).returncode == 1
    assert f"other.o: {expected_message}" in project.get_link_error("-dylib", client, other)
    archive = project.create_archive("mixed.a", first_member, other)
    assert f"mixed.a(other.o): {expected_message}" in project.get_link_error("-dylib", client, archive)
    assert read_cpu_subtype(project.link("-dylib", client, other, "-allow_sub_type_mismatches")) == read_cpu_subtype(
        client
    )
    bitcode = other_project.compile("bitcode.c", "int value;", "-flto")
    assert f"bitcode.o: bitcode triple '{other_arch}-apple" in project.get_link_error("-dylib", client, bitcode)


def test_arm64_links_an_arm64e_dylib_but_not_the_reverse(tmp_path):
    projects = {arch: CheckedProject(tmp_path, arch) for arch in ("arm64", "arm64e")}
    for arch, project in projects.items():
        definition = assemble_data(project, "value", f".globl _value, _only_{arch}\n_value:\n_only_{arch}: .quad 0")
        project.link("-dylib", definition, "-install_name", "/lib.dylib", output_path=f"{arch}.dylib")
        assemble_data(project, arch, ".quad _value")
    for linker in ("ld64", "probelink"):
        projects["arm64"].link("-dylib", "arm64.o", "arm64e.dylib", linker=linker)
    assert projects["arm64e"].link("-dylib", "arm64e.o", "arm64.dylib", linker="ld64", check=False).returncode == 1
    message = projects["arm64e"].get_link_error("-dylib", "arm64e.o", "arm64.dylib")
    assert "arm64.dylib: architecture arm64 is incompatible with the target architecture arm64e" in message

    run_llvm_tool("llvm-lipo", "-create", "arm64.dylib", "arm64e.dylib", "-output", "universal.dylib", cwd=tmp_path)
    report = check_paths(tmp_path / "universal.dylib")
    assert ({image.architecture for image in report.images}, report.findings) == (set(projects), [])
    for arch, project in projects.items():
        image = project.link("-dylib", assemble_data(project, "client", f".quad _only_{arch}"), "universal.dylib")
        assert read_section_pointers(image, "__data") == [((f"_only_{arch}", 0), None)]


def test_stub_without_an_arm64e_target_is_accepted_as_by_ld64(project):
    arguments = "-dylib", assemble_data(project, "client", ".quad _value"), write_stub(project, "value", ["_value"])
    image = project.link_and_compare(*arguments, reference_linker="ld64")
    assert read_section_pointers(image, "__data") == [(("_value", 0), None)]


def test_malformed_signed_pointers_are_errors(project):
    path = assemble_data(project, "bad", ".quad _puts@AUTH(ia,0x1234)")
    contents = path.read_bytes()
    # The last byte of the relocation entry, which follows the field, has r_length, r_extern and r_type.
    field = struct.pack("<Q", 0x8000_1234_0000_0000)
    prefix, _, suffix = contents.partition(field)
    expected_by_contents = {
        prefix + struct.pack("<Q", 0x1234) + suffix: "requires bit 63 of its field to be set, but the field is 0x1234",
        prefix + field + suffix.replace(b"\xbe", b"\xbc", 1): "r_length 2 and r_extern 1 is invalid for r_type 11",
        prefix + field + suffix.replace(b"\xbe", b"\xb6", 1): "r_length 3 and r_extern 0 is invalid for r_type 11",
    }
    for corrupt_contents, expected_message in expected_by_contents.items():
        path.write_bytes(corrupt_contents)
        message = project.get_link_error("-dylib", path)
        assert "bad.o: " in message and expected_message in message


@pytest.mark.parametrize("lto_flag", ["-flto", "-flto=thin"])
def test_bitcode_is_compiled_with_pointer_authentication(project, lto_flag):
    result = project.link(*C_PROGRAM.compile_objects(project, lto_flag, "-O1"))
    assert (read_cpu_subtype(result), result.stderr) == (USER_ABI_0, "")
    assert project.run(result).stdout == C_PROGRAM.expected_output
