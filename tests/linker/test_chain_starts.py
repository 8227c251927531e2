"""Tests -fixup_chains_section, -fixup_chains_section_vm and the firmware platform against Apple's ld64."""

import struct

import pytest

from testkit import tools
from testkit.project import Project, find_reference_linker
from tests.linker.llvm_tools import read_symbol_addresses
from tests.linker.load_commands import find_commands, read_sections, read_segments

SOURCE = """
    void start(void) __asm__("start");
    void start(void) {}
    int value = 1;
    char zeros[0x10000];
    struct { void *near[3]; char gap[20000]; void (*function)(void); } table = {{&value, 0, zeros + 5}, {1}, start};
    __attribute__((section("__RAM,__pointers"))) int *other_segment = &value;
"""
# By pointer format: the size of a pointer, and the position and the width of its `next` field.
CHAIN_FIELDS = {5: (4, 26, 6), 6: (8, 51, 12), 7: (8, 51, 11)}
SIGNED_FLAG = 1 << 63


def link_firmware(project, linker, *options, check=True):
    arguments = ["-arch", project.arch, "main.o", *options, "-o", linker]
    if linker == "probelink":
        return tools.run_probelink("link", *arguments, cwd=project.directory, check=check)
    return tools.run(find_reference_linker(linker), *arguments, cwd=project.directory, check=check)


def read_chains(path, uses_addresses):
    """Return the pointer format, and the target and the signing fields of each chained pointer, by symbol."""
    contents, symbols = path.read_bytes(), read_symbol_addresses(path)
    segments = [
        (int(segment["vmaddr"], 16), int(segment["fileoff"]), int(segment["filesize"]))
        for segment in read_segments(path).values()
    ]
    text_address, text_offset = (int(read_segments(path)["__TEXT"][key], 0) for key in ("vmaddr", "fileoff"))
    section_offset = int(read_sections(path)["__TEXT", "__chain_starts"]["offset"])
    pointer_format, start_count = struct.unpack_from("<2I", contents, section_offset)
    pointer_size, next_shift, next_width = CHAIN_FIELDS[pointer_format]

    def get_file_offset(address):
        return next(start + address - base for base, start, size in segments if 0 <= address - base < size)

    def get_address(offset):
        return next(base + offset - start for base, start, size in segments if 0 <= offset - start < size)

    def symbolize(address):
        name = max((name for name in symbols if symbols[name] <= address), key=symbols.get)
        return f"{name}+{address - symbols[name]}"

    pointers = {}
    for start in struct.unpack_from(f"<{start_count}I", contents, section_offset + 8):
        offset, step = get_file_offset(text_address + start) if uses_addresses else text_offset + start, None
        while step != 0:
            word = int.from_bytes(contents[offset : offset + pointer_size], "little")
            step, fields = 4 * (word >> next_shift & (1 << next_width) - 1), word & (1 << next_shift) - 1
            signing, target = divmod(fields, 1 << 32) if word & SIGNED_FLAG else (None, fields)
            target += text_address if pointer_size == 8 else 0
            pointers[symbolize(get_address(offset))] = symbolize(target), signing
            offset += step
    return pointer_format, pointers


@pytest.mark.parametrize("option", ["-fixup_chains_section", "-fixup_chains_section_vm"])
@pytest.mark.parametrize(
    ("arch", "output_kind"), [("x86_64", "-static"), ("arm64e", "-preload"), ("armv7", "-preload")]
)
def test_chains_have_the_same_pointers_as_in_ld64(tmp_path, arch, output_kind, option):
    project, uses_addresses = Project(tmp_path, arch), option.endswith("_vm")
    project.compile("main.c", SOURCE)
    address_options = ["-segaddr", "__TEXT", "0x8000"] if output_kind == "-preload" else []
    for linker in "probelink", "ld64":
        link_firmware(project, linker, output_kind, "-pie", option, *address_options)
    pointer_format, pointers = read_chains(tmp_path / "probelink", uses_addresses)
    assert (pointer_format, pointers) == read_chains(tmp_path / "ld64", uses_addresses)
    assert len(pointers) == 4 and pointers["_other_segment+0"] == ("_value+0", None)
    assert [signing is not None for _, signing in pointers.values()].count(True) == (arch == "arm64e")
    assert find_commands(tmp_path / "probelink", "LC_DYSYMTAB")[0]["nlocrel"] == "0"
    # dyld's tools read the kind of offset from this field.
    section = read_sections(tmp_path / "probelink")["__TEXT", "__chain_starts"]
    assert section["reserved1"] == ("2" if uses_addresses else "1")


def test_unencodable_chain_and_missing_output_kind_are_errors(tmp_path):
    project = Project(tmp_path, "armv7")
    project.compile("main.c", SOURCE)
    for options, expected_message in [
        (["-preload", "-segaddr", "__TEXT", "0x4000000"], "table+0x0: the pointer at 0x400"),
        (["-dylib"], "-fixup_chains_section requires -static or -preload"),
    ]:
        result = link_firmware(project, "probelink", "-fixup_chains_section", *options, check=False)
        assert result.returncode == 1 and expected_message in result.stderr


def test_firmware_platform_accepts_objects_of_any_platform(tmp_path):
    project = Project(tmp_path, "arm64")
    project.compile("main.c", SOURCE)
    platform_options = ["-platform_version", "firmware", "1.0", "1.0"]
    assert link_firmware(project, "probelink", "-preload", *platform_options).stderr == ""
    assert "start" in read_symbol_addresses(tmp_path / "probelink")
    for options, expected_message in [
        (platform_options, "the platform firmware requires -static, -preload or -r"),
        (["-static", "-platform_version", "sepOS", "1.0", "1.0"], "only Apple can run code on the Secure Enclave"),
    ]:
        result = link_firmware(project, "probelink", *options, check=False)
        assert result.returncode == 1 and expected_message in result.stderr
