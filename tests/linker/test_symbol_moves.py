"""Tests the options that move or space out individual symbols, and the trace of their effect, against Apple's ld64."""

import pytest

from tests.linker.llvm_tools import read_symbol_addresses, run_llvm_tool
from tests.linker.load_commands import find_commands, read_sections, read_segments
from tests.linker.support import CheckedProject

MAIN_SOURCE = r"""
    #include <stdio.h>
    int counter = 2, other_counter = 3, *counter_pointer = &counter, common_array[4], zeros[4] = {0};
    const int constant = 5;
    static volatile int shared_name = 7;
    int read_other(void);
    __attribute__((noinline)) int moved_function(void) { return *counter_pointer + shared_name + constant; }
    int main(void) { printf("%d\n", moved_function() + read_other() + common_array[1]++ + zeros[1]++); }
"""
OTHER_SOURCE = "static volatile int shared_name = 11; int read_other(void) { return shared_name; }"


@pytest.fixture
def project(tmp_path):
    return CheckedProject(tmp_path, "x86_64")


@pytest.fixture
def objects(project):
    return [project.compile("main.c", MAIN_SOURCE, "-fcommon"), project.compile("other.c", OTHER_SOURCE)]


def read_symbol_sections(image):
    """Return the sorted pairs of a symbol name and its `SEGMENT,SECTION`, without the linker's own symbols."""
    lines = [line.split() for line in run_llvm_tool("llvm-nm", "-m", "--defined-only", image).stdout.splitlines()]
    return sorted((fields[-1], fields[1].strip("()")) for fields in lines if not fields[-1].startswith("__"))


def test_listed_symbols_move_to_the_same_sections_as_in_ld64(project, objects):
    options = [
        *("-move_to_rw_segment", "__HOT", project.write_file("hot", "# comment\n_counter*\nother.o:_shared_name")),
        *("-move_to_ro_segment", "__ROM", project.write_file("rom", "_moved_function\n_constant\n_counter")),
        *("-dirty_data_list", project.write_file("dirty", "_counter\n_common_array\nma*.o:_zeros")),
        *("-rename_section", "__ROM", "__const", "__ROM", "__table", "-rename_segment", "__HOT", "__WARM"),
        *("-segprot", "__ROM", "rx", "rx", "-trace_symbol_layout"),
    ]
    reference = project.link(*objects, *options, linker="ld64", output_path="reference")
    result = project.link(*objects, *options, "-trace_symbol_layout_file", "trace")
    sections = read_symbol_sections(result)
    assert sections == read_symbol_sections(reference)
    assert {
        *(("_counter", "__WARM,__data"), ("_shared_name", "__WARM,__data"), ("_shared_name", "__DATA,__data")),
        *(("_constant", "__ROM,__table"), ("_moved_function", "__ROM,__text")),
        *(("_common_array", "__DATA_DIRTY,__common"), ("_zeros", "__DATA_DIRTY,__common")),
    } <= set(sections)
    assert project.run(result).stdout == "25\n"

    def select_steps(trace):
        names = ("'_counter'", "'_constant'", "'_other_counter'", "'_moved_function'")
        return sorted(line for line in trace.splitlines() if line.split()[1].rstrip(",") in names)

    assert select_steps(result.stdout) == select_steps(reference.stdout)
    assert len(select_steps(result.stdout)) == 6
    assert (project.directory / "trace").read_text() == result.stdout


def test_moved_code_is_executable_by_default(project, objects):
    result = project.link(*objects, "-move_to_ro_segment", "__ROM", project.write_file("rom", "_moved_function"))
    assert read_segments(result)["__ROM"]["initprot"] == "r-x"
    assert project.run(result).stdout == "25\n"


def test_exception_unwinds_through_moved_and_folded_arm64_code(tmp_path):
    project = CheckedProject(tmp_path, "arm64")
    source = """
        extern "C" __attribute__((noinline)) int moved_throw(int value) { throw value; }
        #define DEFINE(name) extern "C" __attribute__((noinline)) int name(int value) { \\
            try { return moved_throw(value); } catch (int caught) { return caught + 1; } }
        DEFINE(moved_catch) DEFINE(moved_copy) DEFINE(unmoved_copy)
        int main() { return moved_catch(1) + moved_copy(2) + unmoved_copy(3) - 9; }
    """
    options = ["--icf=all", "-move_to_ro_segment", "__ROM", project.write_file("rom", "_moved_*")]
    result = project.link(project.compile("main.cpp", source, "-O1"), project.get_libcxx(static=True), *options)
    addresses, sections = read_symbol_addresses(result), dict(read_symbol_sections(result))
    assert addresses["_moved_catch"] == addresses["_moved_copy"]
    assert (sections["_moved_copy"], sections["_unmoved_copy"]) == ("__ROM,__text", "__TEXT,__text")
    assert project.run(result).returncode == 0


def test_only_a_named_symbol_of_the_wrong_kind_gets_a_warning(project, objects):
    result = project.link(*objects, "-move_to_rw_segment", "__HOT", project.write_file("hot", "_main\n*"))
    assert result.stderr.endswith("main.o: -move_to_rw_segment cannot move _main from __TEXT,__text to __HOT\n")
    assert result.stderr.count("warning") == 1
    sections = dict(read_symbol_sections(result))
    assert (sections["_main"], sections["_counter"]) == ("__TEXT,__text", "__HOT,__data")
    assert project.run(result).stdout == "25\n"
    assert "-r cannot be used with -move_to_rw_segment" in project.get_link_error(
        "-r", *objects, "-dirty_data_list", "hot"
    )


@pytest.mark.parametrize(("arch", "page_size"), [("x86_64", 0x1000), ("arm64", 0x4000)])
def test_page_align_data_atoms_gives_each_variable_its_own_page(tmp_path, arch, page_size):
    project = CheckedProject(tmp_path, arch)
    objects = [project.compile("main.c", MAIN_SOURCE, "-fcommon"), project.compile("other.c", OTHER_SOURCE)]
    result = project.link(*objects, "-page_align_data_atoms")
    addresses = read_symbol_addresses(result)
    names = ["_counter", "_other_counter", "_counter_pointer", "_common_array", "_zeros", "_shared_name"]
    assert [addresses[name] % page_size for name in names] == [0] * len(names)
    assert addresses["_read_other"] - addresses["_main"] < 0x100
    assert project.run(result).stdout == "25\n"


def test_seg_page_size_rounds_the_segment_size_as_in_ld64(project, objects):
    for linker in "probelink", "ld64":
        segments = read_segments(project.link(*objects, "-seg_page_size", "__TEXT", "0x20000", linker=linker))
        assert int(segments["__DATA_CONST"]["vmaddr"], 16) == 0x1_0002_0000, linker
        assert int(segments["__DATA_CONST"]["fileoff"]) == 0x20000, linker


@pytest.mark.parametrize(
    ("options", "expected_segment"),
    [
        ("-const_selrefs", "__DATA_CONST"),
        ("-const_selrefs -no_data_const", "__DATA"),
        ("-const_selrefs -no_const_selrefs", "__DATA"),
    ],
)
def test_const_selrefs_selects_the_segment_as_in_ld64(project, options, expected_segment):
    main_object = project.compile("main.m", "SEL selector; int main(void) { selector = @selector(count); }")
    for linker in "probelink", "ld64":
        assert (expected_segment, "__objc_selrefs") in read_sections(
            project.link(main_object, *options.split(), linker=linker)
        )


def test_no_shared_cache_eligible_writes_an_empty_marker_as_in_ld64(project, objects):
    arguments = ["-dylib", *objects, "-install_name", "/usr/lib/libmarker.dylib", "-no_shared_cache_eligible"]
    for linker in "probelink", "ld64":
        result = project.link(*arguments, linker=linker)
        [marker] = find_commands(result, "LC_SEGMENT_SPLIT_INFO")
        [function_starts] = find_commands(result, "LC_FUNCTION_STARTS")
        assert (marker["dataoff"], marker["datasize"]) == (function_starts["dataoff"], "0"), linker
