"""The loader rejects malformed images. Otherwise, running a program would not validate the linker's output."""

import re
import signal
import struct

import pytest

from testkit.loader import LoadError
from testkit.loader.image import Image
from tests.testkit.loader.support import create_reference_project

SOURCE = """
    int puts(const char *);
    const char *text = "hello";
    __attribute__((constructor)) static void initialize(void) { puts(text); }
    int main(void) { return 0; }"""
LC_MAIN_HEADER = struct.pack("<II", 0x80000028, 24)  # cmd and cmdsize
VMADDR_OFFSET, MAXPROT_OFFSET = 16, 48  # relative to segname in segment_command_64
VM_PROT_READ = 1


class PatchableProgram:
    """A valid program for tests to corrupt. The default is x86_64, where no signature check masks the error."""

    def __init__(self, directory, arch="x86_64", *link_options):
        self.project = create_reference_project(directory, arch, "-no_fixup_chains", *link_options)
        self.path = self.project.link(self.project.compile("main.c", SOURCE)).output_path
        self.image = Image(self.path)

    def run_patched(self, file_offset, replacement):
        contents = bytearray(self.image.data)
        contents[file_offset : file_offset + len(replacement)] = replacement
        assert contents != self.image.data
        self.path.write_bytes(contents)
        return self.project.run(self.path, check=False)

    def get_opcodes_offset(self, table_name):
        return int(self.image.get_commands("LC_DYLD_INFO_ONLY")[0][f"{table_name}_off"])

    def get_section_offset(self, section_name):
        address = next(section.address for section in self.image.sections if section.name == section_name)
        return address - self.image.base_address

    def get_segname_offset(self, segment_name):
        """Return the file offset of the segname field in the load command of `segment_name`."""
        return self.image.data.index(segment_name.ljust(16, b"\0"))


@pytest.fixture
def program(tmp_path):
    return PatchableProgram(tmp_path)


@pytest.mark.quick
def test_unmodified_program_runs(program):
    assert program.project.run(program.path).stdout == "hello\n"


@pytest.mark.parametrize("size", [0, 20, 5000])
def test_truncated_file_is_rejected(program, size):
    program.path.write_bytes(program.image.data[:size])
    with pytest.raises(LoadError, match="malformed image"):
        program.project.run(program.path)


@pytest.mark.parametrize("table_name", ["rebase", "bind", "lazy_bind"])
def test_unknown_opcode_is_rejected(program, table_name):
    with pytest.raises(LoadError, match="malformed image"):
        program.run_patched(program.get_opcodes_offset(table_name), b"\xf0")


def test_initializer_pointer_without_a_rebase_is_rejected(program):
    with pytest.raises(LoadError, match=r"an initializer at .* is not in an executable segment"):
        program.run_patched(program.get_opcodes_offset("rebase"), b"\0")


def test_missing_binds_cause_a_segmentation_fault(program):
    assert program.run_patched(program.get_opcodes_offset("bind"), b"\0").returncode == -signal.SIGSEGV


def test_symbol_that_libsystem_does_not_export_is_rejected(program):
    name_offset = program.image.data.index(b"_puts", program.get_opcodes_offset("lazy_bind"))
    with pytest.raises(LoadError, match="symbol not found: _putz, expected in libSystem"):
        program.run_patched(name_offset, b"_putz")


def test_invalid_lazy_bind_offset_in_a_stub_helper_is_rejected(program):
    push_zero_offset = program.image.data.index(b"\x68\0\0\0\0", program.get_section_offset("__stub_helper"))
    with pytest.raises(LoadError, match="passed the offset 0x1, which is not the start of a lazy bind entry"):
        program.run_patched(push_zero_offset, b"\x68\1")


def test_fixup_in_a_read_only_segment_is_rejected(program):
    protections = struct.pack("<II", VM_PROT_READ, VM_PROT_READ)
    with pytest.raises(LoadError, match="read-only segment __DATA"):
        program.run_patched(program.get_segname_offset(b"__DATA") + MAXPROT_OFFSET, protections)


@pytest.mark.parametrize(("displacement", "expected_message"), [(8, "not page-aligned"), (-0x1000, "overlap")])
def test_invalid_segment_address_is_rejected(program, displacement, expected_message):
    address = program.image.segments[-1].address + displacement
    with pytest.raises(LoadError, match=expected_message):
        program.run_patched(program.get_segname_offset(b"__LINKEDIT") + VMADDR_OFFSET, struct.pack("<Q", address))


def test_entry_point_in_a_data_segment_is_rejected(program):
    entryoff_offset = re.search(re.escape(LC_MAIN_HEADER), program.image.data).end()
    with pytest.raises(LoadError, match="the entry point"):
        program.run_patched(entryoff_offset, struct.pack("<Q", program.get_section_offset("__data")))


def test_modification_after_signing_is_rejected(tmp_path):
    program = PatchableProgram(tmp_path, "arm64")
    with pytest.raises(LoadError, match="invalid code signature"):
        program.run_patched(program.get_section_offset("__cstring"), b"j")


def test_unsigned_arm64_image_is_rejected(tmp_path):
    program = PatchableProgram(tmp_path, "arm64", "-no_adhoc_codesign")
    with pytest.raises(LoadError, match="missing code signature"):
        program.project.run(program.path)


def test_wrong_file_type_and_wrong_architecture_are_rejected(tmp_path):
    def build_library(project):
        return project.link(project.compile("library.c", "int value;"), "-dylib", output_path="libvalue.dylib")

    x86_64_project = create_reference_project(tmp_path, "x86_64")
    main_object = x86_64_project.compile("main.c", "int main(void) {}")
    executable = x86_64_project.link(main_object, build_library(x86_64_project))
    with pytest.raises(LoadError, match="not an executable"):
        x86_64_project.run("libvalue.dylib")
    build_library(create_reference_project(tmp_path, "arm64"))
    with pytest.raises(LoadError, match="architecture arm64 is incompatible with the executable's architecture x86_64"):
        x86_64_project.run(executable)
