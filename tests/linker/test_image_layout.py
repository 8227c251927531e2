"""Tests the properties of segments and sections that the kernel, dyld and Apple's tools depend on."""

import struct

import pytest

from testkit.project import Project
from tests.linker.llvm_tools import read_symbol_addresses, run_llvm_tool, run_objdump
from tests.linker.load_commands import find_commands, read_sections, read_segments
from tests.linker.support import CheckedProject

MAIN_SOURCE = ".globl _main\n.p2align 2\n_main: ret"
ARM64_PAGE_SIZE, GIB = 0x4000, 1 << 30


def link_with_both_linkers(project, *arguments):
    """Return the outputs of probelink and ld64."""
    return [project.link(*arguments, linker=name, output_path=name).output_path for name in ("probelink", "ld64")]


def get_address_range(section):
    address, size = (int(section[field].split()[0], 16) for field in ("addr", "size"))
    return range(address, address + size)


def test_slack_of_text_segment_follows_the_load_commands(project):
    main_object = project.compile("main.s", f"{MAIN_SOURCE}\n.const\n.p2align 6\n.byte 1")
    actual, expected = link_with_both_linkers(project, main_object, "-no_compact_unwind")
    assert read_symbol_addresses(actual)["_main"] == read_symbol_addresses(expected)["_main"]
    assert int(read_segments(actual)["__TEXT"]["filesize"]) == ARM64_PAGE_SIZE
    rpath = "@executable_path/" + "directory/" * 100
    run_llvm_tool("llvm-install-name-tool", "-add_rpath", rpath, actual)
    assert find_commands(actual, "LC_RPATH")[0]["path"] == rpath
    assert read_symbol_addresses(actual)["_main"] == read_symbol_addresses(expected)["_main"]


def test_segments_and_section_flags_match_ld64(tmp_path):
    project = Project(tmp_path, "x86_64", version="10.14")
    source = f"""
        {MAIN_SOURCE}
        .section __DATA,__table,coalesced,no_dead_strip
        .long 1
        .section __DATA_CONST,__own
        .long 2
        .section __TEXT_EXEC,__text,regular,pure_instructions
        _callee: ret
    """
    actual, expected = (
        (
            [(name, segment["initprot"], segment["flags"]) for name, segment in read_segments(image).items()],
            [read_sections(image)["__DATA", "__table"][field] for field in ("type", "attributes")],
        )
        for image in link_with_both_linkers(project, project.compile("main.s", source))
    )
    assert actual == expected and ("__TEXT_EXEC", "r-x", "(none)") in actual[0]


def test_log_strings_are_outside_the_encrypted_range(tmp_path):
    project = Project(tmp_path, platform="ios")
    source = f"""
        {MAIN_SOURCE}
        .section __TEXT,__oslogstring,cstring_literals
        .asciz "value %d"
        .cstring
        .asciz "text"
    """
    for image in link_with_both_linkers(project, project.compile("main.s", source)):
        [command] = find_commands(image, "LC_ENCRYPTION_INFO_64")
        start_offset, end_offset = int(command["cryptoff"]), int(command["cryptoff"]) + int(command["cryptsize"])
        offsets = {name: int(section["offset"]) for (_, name), section in read_sections(image).items()}
        assert offsets.pop("__oslogstring") == end_offset and end_offset % ARM64_PAGE_SIZE == 0
        assert "__cstring" in offsets and all(start_offset <= offset < end_offset for offset in offsets.values())


def test_thread_local_descriptors_are_contiguous(tmp_path):
    project = Project(tmp_path, "x86_64")
    template = """
        .section __DATA,__thread_data,thread_local_regular
        {0}_data: .long {1}
        .section __DATA,__thread_vars,thread_local_variables
        .globl {0}
        .p2align 4
        {0}: .quad __tlv_bootstrap, 0, {0}_data
    """
    objects = [
        project.compile("first.s", template.format("_first", 1)),
        project.compile("others.s", template.format("_second", 20) + template.format("_third", 100)),
        project.compile(
            "main.c", "extern __thread int first, second, third; int main() { return first+second+third; }"
        ),
    ]
    result = project.link(*objects)
    descriptors, addresses = read_sections(result)["__DATA", "__thread_vars"], read_symbol_addresses(result)
    assert [addresses[name] for name in ("_first", "_second", "_third")] == list(get_address_range(descriptors)[::24])
    assert len(get_address_range(descriptors)) == 3 * 24
    assert project.run(result, check=False).returncode == 121


def test_large_zero_fill_atoms_move_behind_the_small_ones(tmp_path):
    project = CheckedProject(tmp_path, "x86_64")
    arrays = [
        project.compile("first.s", f".globl _first\n.zerofill __DATA,__bss,_first,{3 * GIB},4"),
        project.compile("second.s", f".comm _second,{GIB},4"),
    ]
    source = """
        extern char first[], second[];
        static volatile int small;
        int main(void) { small = 2; first[5] = 3; second[7] = 4; return small + first[5] + second[7]; }
    """
    main_object = project.compile("main.c", source)
    actual, expected = link_with_both_linkers(project, *arrays, main_object)
    for image in actual, expected:
        *_, last_section = read_sections(image).values()
        addresses = read_symbol_addresses(image)
        assert last_section["sectname"] == "__huge"
        assert {addresses["_first"], addresses["_second"]} <= {*get_address_range(last_section)[::GIB]}
    assert project.run(actual, check=False).returncode == 9
    assert "is out of range" in project.get_link_error(*arrays, main_object, "-no_huge")


def test_got_load_of_a_distant_segment_is_not_relaxed(project):
    source = '__attribute__((section("__FAR,__far"))) int far = 6;'
    objects = project.compile("far.c", source), project.compile("main.c", "extern int far; int main() { return far; }")
    for image in link_with_both_linkers(project, *objects, "-segaddr", "__FAR", "0x300000000"):
        assert "__got" in run_objdump(image, "--dyld-info").partition("0x300000000")[0]


def test_signature_identifier_is_the_base_name_of_the_install_name(project):
    options = ["-dylib", "-install_name", "@rpath/libnamed.dylib"]
    for image in link_with_both_linkers(project, project.compile("main.s", MAIN_SOURCE), *options):
        signature = image.read_bytes()[int(find_commands(image, "LC_CODE_SIGNATURE")[0]["dataoff"]) :]
        (directory_offset,) = struct.unpack_from(">I", signature, 16)
        (identifier_offset,) = struct.unpack_from(">I", signature, directory_offset + 20)
        assert signature[directory_offset + identifier_offset :].startswith(b"libnamed.dylib\0")


@pytest.mark.parametrize(("version", "expected_format"), [("11.0", "2 "), ("12.0", "6 ")])
def test_chained_pointer_format_follows_the_deployment_target(tmp_path, version, expected_format):
    project = Project(tmp_path, "x86_64", version=version)
    main_object = project.compile("main.c", "int value = 5, *pointer = &value; int main() { return *pointer; }")
    for image in link_with_both_linkers(project, main_object, "-fixup_chains"):
        assert f"pointer_format = {expected_format}" in run_objdump(image, "--chained-fixups")
        assert project.run(image, check=False).returncode == 5


@pytest.fixture(scope="module")
def watch_project(tmp_path_factory):
    project = CheckedProject(tmp_path_factory.mktemp("overflow"), "arm64_32")
    project.compile("main.s", MAIN_SOURCE)
    project.compile("bss.s", f".zerofill __DATA,__bss,_array,{3 * GIB},2")
    project.compile("more_bss.s", f".zerofill __DATA,__bss,_array,{3 * GIB},2")
    project.compile("other.s", f".zerofill __DATA,__other,_array,{3 * GIB},2")
    project.compile("thread.s", f".tbss _array,{2 * GIB},2")
    project.compile("segments.s", ".data\n" + "\n".join(f".long segment$start$S{index}" for index in range(300)))
    return project


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("bss.o more_bss.o", "section __DATA,__bss: size 0x180000000 does not fit in 32 bits"),
        ("bss.o more_bss.o -r", "section __DATA,__bss: size 0x180000000 does not fit in 32 bits"),
        ("bss.o other.o", "segment __DATA: end address 0x18000c000 does not fit in 32 bits"),
        ("-pagezero_size 0x100000000", "segment __PAGEZERO: end address 0x100000000 does not fit"),
        ("-segaddr __TEXT 0x100000000", "segment __TEXT: end address 0x100008000 does not fit"),
        ("-segaddr __LINKEDIT 0xffffc000", "segment __LINKEDIT: end address 0x100000000 does not fit"),
        ("-headerpad 0x100000000", "file offset 0x100008000 does not fit in 32 bits"),
        ("thread.o", "thread-local data size 0x80000000 does not fit in 31 bits"),
        ("segments.o", "304 segments; the limit is 255"),
    ],
)
def test_value_that_overflows_its_field_is_an_error(watch_project, options, expected_message):
    assert expected_message in watch_project.get_link_error("main.o", *options.split())


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (".section __FAR,__code,regular,pure_instructions\n.data_region\n.long 1\n.end_data_region", "data-in-code"),
        (
            "_f: .cfi_startproc\n.cfi_personality 155, _main\n.cfi_lsda 16, table\nret\n.cfi_endproc\n"
            ".section __FAR,__gcc_except_tab\ntable: .long 0",
            "__unwind_info: offset 0x200000000 does not fit in 32 bits",
        ),
    ],
    ids=["data in code", "exception table"],
)
def test_offset_from_the_header_that_overflows_is_an_error(project, source, expected_message):
    main_object = project.compile("main.s", f"{MAIN_SOURCE}\n{source}")
    assert expected_message in project.get_link_error(main_object, "-segaddr", "__FAR", "0x300000000")
