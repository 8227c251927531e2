"""Compares the format-independent `Binary` interface with the output of LLVM's tools."""

import re
import struct
from itertools import pairwise

import pytest

from probelink.errors import ProbelinkError
from probelink.formats.binary import open_binaries, open_binary
from probelink.formats.xray_map import read_sleds
from testkit.fuzzing import FUZZ_RUNS, corrupt_bytes
from testkit.tools import get_llvm_tool, run

PROGRAM_SOURCE = """
int counter = 5;
__attribute__((noinline)) static int hidden(int x) { return x * counter; }
int _start(int x) { return hidden(x) + hidden(x + 1); }
int alias(int) __attribute__((weak));
int alias(int x) { return x - 1; }
"""
# The expected format, architecture and word size for each target triple.
TARGETS = {
    "x86_64-linux-gnu": ("elf", "x86_64", 8),
    "i386-linux-gnu": ("elf", "i386", 4),
    "aarch64-linux-gnu": ("elf", "arm64", 8),
    "thumbv7-linux-gnueabihf": ("elf", "arm", 4),
    "hexagon-unknown-linux-musl": ("elf", "hexagon", 4),
    "arm64-apple-macos13": ("macho", "arm64", 8),
    "x86_64-apple-macos13": ("macho", "x86_64", 8),
    "arm64_32-apple-watchos9": ("macho", "arm64_32", 4),
}


def compile_program(directory, triple, *flags):
    output_path = directory / triple
    run(
        get_llvm_tool("clang"),
        "-target",
        triple,
        "-O1",
        "-nostdlib",
        "-xc",
        "-",
        *flags,
        "-o",
        output_path,
        input=PROGRAM_SOURCE,
    )
    return output_path


def link_program(directory, triple, *flags):
    format_flags = ["-dynamiclib"] if "apple" in triple else ["-static", "-Wl,--build-id=sha1"]
    return compile_program(directory, triple, "-fuse-ld=lld", *format_flags, *flags)


def list_functions(binary):
    return {(function.address, function.name, function.is_external) for function in binary.functions}


def read_nm_functions(path):
    symbols = re.findall(r"^(\w+) ([tTW]) ([^l$].*)", run(get_llvm_tool("llvm-nm"), path).stdout, re.MULTILINE)
    return {(int(address, 16) & ~1, name, type_letter != "t") for address, type_letter, name in symbols}


def read_expected_build_id(path, triple):
    tool, option = ("llvm-objdump", "-p") if "apple" in triple else ("llvm-readelf", "-n")
    listing = run(get_llvm_tool(tool), option, path).stdout
    return re.search(r"(?:uuid|Build ID:) (\S+)", listing)[1].replace("-", "").lower()


@pytest.mark.parametrize("triple", TARGETS)
def test_linked_file_matches_llvm_tools(tmp_path, triple):
    binary = open_binary(path := link_program(tmp_path, triple))
    assert (binary.format, binary.architecture, binary.word_size, binary.is_object) == (*TARGETS[triple], False)
    assert list_functions(binary) == read_nm_functions(path)
    headers = run(get_llvm_tool("llvm-objdump"), "-h", path).stdout
    expected_sections = {
        (name, int(size, 16), int(address, 16))
        for name, size, address in re.findall(r"\d+ (\S+) +(\w{8}) (\w+)", headers)
    }
    actual_sections = {(section.name, section.size, section.address) for section in binary.sections if section.name}
    assert actual_sections == expected_sections

    text_section = binary.find_section(".text") or binary.find_section("__text")
    assert (
        text_section.is_executable
        and text_section.data == path.read_bytes()[text_section.offset :][: text_section.size]
    )
    assert all(
        0 < size <= text_section.address + text_section.size - address for address, size, _, _ in binary.functions
    )
    assert binary.read(text_section.address + 2, 4) == text_section.data[2:6]
    (segment,) = [segment for segment in binary.segments if segment.is_executable]
    assert text_section.address - segment.address == text_section.offset - segment.offset

    assert binary.build_id.hex() == read_expected_build_id(path, triple)


@pytest.mark.parametrize("triple", TARGETS)
def test_object_functions_match_llvm_nm(tmp_path, triple):
    binary = open_binary(path := compile_program(tmp_path, triple, "-c"))
    assert binary.is_object
    assert list_functions(binary) == read_nm_functions(path)


def test_elf_object_sections_do_not_overlap(tmp_path):
    functions = open_binary(compile_program(tmp_path, "x86_64-linux-gnu", "-c", "-ffunction-sections")).functions
    assert len(functions) == 3
    assert all(previous.address + previous.size <= following.address for previous, following in pairwise(functions))


def test_stripped_library_falls_back_to_dynamic_symbols(tmp_path):
    path = compile_program(tmp_path, "x86_64-linux-gnu", "-shared", "-fPIC", "-fuse-ld=lld", "-s")
    assert {function.name for function in open_binary(path).functions} == {"_start", "alias"}


def test_universal_file_requires_a_matching_architecture(tmp_path):
    slices = [link_program(tmp_path, triple) for triple in ("x86_64-apple-macos13", "arm64-apple-macos13")]
    run(get_llvm_tool("llvm-lipo"), "-create", *slices, "-output", path := tmp_path / "universal")
    assert [binary.architecture for binary in open_binaries(path)] == ["x86_64", "arm64"]
    assert open_binary(path, "arm64").functions == open_binary(slices[1]).functions
    with pytest.raises(ProbelinkError, match="universal: the file contains the architectures x86_64, arm64: select"):
        open_binary(path)
    with pytest.raises(ProbelinkError, match="not the requested architecture armv7"):
        open_binary(path, "armv7")


@pytest.mark.parametrize(("e_machine", "expected_name"), [(21, "ppc64"), (243, "riscv"), (60000, "60000")])
def test_uncommon_elf_machine_has_a_name(tmp_path, e_machine, expected_name):
    (tmp_path / "program").write_bytes(struct.pack("<16sHH44x", b"\x7fELF\2\1\1", 2, e_machine))
    assert open_binary(tmp_path / "program").architecture == expected_name


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [(b"", "not an ELF or Mach-O"), (b"\x7fELF\2\1", "truncated"), (b"\x7fELF\2\2" + bytes(99), "little-endian")],
)
def test_invalid_file_error_includes_path(tmp_path, contents, expected_message):
    (tmp_path / "invalid").write_bytes(contents)
    with pytest.raises(ProbelinkError, match=f"invalid: .*{expected_message}"):
        open_binary(tmp_path / "invalid")


@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "hexagon-unknown-linux-musl", "arm64-apple-macos13"])
def test_corrupt_files_parse_or_raise_probelink_error(tmp_path, triple):
    object_bytes = compile_program(
        tmp_path, triple, "-c", "-fxray-instrument", "-fxray-instruction-threshold=1"
    ).read_bytes()
    outcomes = set()
    for seed in range(FUZZ_RUNS):
        (path := tmp_path / f"corrupt{seed}").write_bytes(corrupt_bytes(object_bytes, seed))
        try:
            binary = open_binary(path)
            outcomes.add(bool(binary.functions) & bool(read_sleds(binary)))
        except ProbelinkError as error:
            assert str(error).startswith(str(path))
            outcomes.add("rejected")
        path.unlink()
    assert outcomes >= {True, "rejected"}


def test_dynamic_relocations_are_not_applied_to_unallocated_sections(tmp_path):
    source = 'void *self = &self; asm(".section .notes,\\"\\",@progbits\\n.fill 65536, 1, 7"); int main() {}'
    run(get_llvm_tool("clang"), "-pie", "-fPIE", "-xc", "-", "-o", tmp_path / "pie", input=source)
    binary = open_binary(tmp_path / "pie")
    assert binary.read_relocated(binary.find_section(".notes")) == bytes([7]) * 65536
