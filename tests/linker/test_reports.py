"""Tests -map, -why_live, -t, -why_load, -dependency_info, --reproduce and -print_statistics."""

import re
from collections import Counter
from typing import NamedTuple

import pytest

from testkit import tools
from testkit.project import Project, create_sdk, find_reference_linker
from tests.linker.llvm_tools import read_symbol_addresses
from tests.linker.load_commands import read_sections

MAIN_SOURCE = r"""
    int puts(const char *), used(void), tentative;
    static volatile int unset[10];
    double scale(double x) { return x * 1.2345678; }
    void unused(void) { puts("never said\n"); }
    int main(void) { puts("a \"b\"\t\\ \xc3\xa9\n"); return used() + tentative + unset[1] + scale(unset[2]); }
"""
DEPENDENCY_NOT_FOUND = 0x11  # The -dependency_info opcode of a path that was searched for and does not exist.
MAP_ENTRY_PATTERN = re.compile(r"^(0x\w+|<<dead>>)\t0x(\w+)\t\[ *(\d+)\] (.*)$", re.MULTILINE)


class MapEntry(NamedTuple):
    address: int | None  # The address is None for a dead-stripped symbol.
    size: int
    file_name: str
    name: str


def create_project(directory, arch="arm64"):
    project = Project(directory, arch)
    project.compile("main.c", MAIN_SOURCE, "-fcommon")
    used_object = project.compile("used.c", "int deep(void) { return 1; } int used(void) { return deep(); }")
    project.create_archive("libparts.a", used_object, project.compile("spare.c", "int spare(void) { return 1; }"))
    return project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return create_project(tmp_path_factory.mktemp("reports"))


def link_program(project, *options, **link_options):
    return project.link("main.o", "-L.", "-lparts", *options, **link_options)


def read_map(path):
    """Return a MapEntry for each symbol line of the link map at `path`."""
    text = path.read_text()
    file_names = dict(re.findall(r"^\[ *(\d+)\] (.*)$", text, re.MULTILINE))
    return [
        MapEntry(None if address == "<<dead>>" else int(address, 16), int(size, 16), file_names[file_index], name)
        for address, size, file_index, name in MAP_ENTRY_PATTERN.findall(text)
    ]


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
@pytest.mark.quick
def test_map_matches_lld(tmp_path, arch):
    project, maps = create_project(tmp_path, arch), {}
    for linker in ("lld", "probelink"):
        link_program(project, "-dead_strip", "-map", "map", linker=linker)
        entries = [
            entry
            for entry in read_map(tmp_path / "map")
            if not re.match("ltmp|compact|non-lazy|_unset|.-byte", entry.name)
        ]
        maps[linker] = sorted((entry.address is None, entry.size, entry.file_name, entry.name) for entry in entries)
        maps[linker] += [line for line in (tmp_path / "map").read_text().splitlines() if line.startswith("#")]
    assert maps["probelink"] == maps["lld"]
    assert (True, 12, "main.o", r"literal string: never said\n") in maps["probelink"]


@pytest.mark.parametrize("options", [[], ["-no_fixup_chains", "-alias", "_deep", "_other"], ["-all_load", "--icf=all"]])
def test_map_lists_every_symbol_and_covers_every_byte_once(project, options):
    image = link_program(project, "-map", "map", *options).output_path
    entries = read_map(project.directory / "map")
    defined_symbols = {item for item in read_symbol_addresses(image).items() if item[0] != "__mh_execute_header"}
    assert defined_symbols <= {(name, address) for address, _, _, name in entries}
    byte_counts = Counter(
        byte_address for address, size, _, _ in entries for byte_address in range(address, address + size)
    )
    extents = [(int(section["addr"], 16), int(section["size"], 16)) for section in read_sections(image).values()]
    assert byte_counts == Counter(
        byte_address for start, size in extents for byte_address in range(start, start + size)
    )


def test_uncompiled_kernels_write_the_same_map(project, uncompiled):
    link_program(project, "-dead_strip", "-map", "compiled")
    link_program(project, "-dead_strip", "-map", "plain", source=uncompiled)
    assert (project.directory / "plain").read_bytes() == (project.directory / "compiled").read_bytes()


def test_map_numbers_more_than_a_thousand_objects(project):
    local_object = project.compile("local.c", "__attribute__((used)) static int local = 1;")
    link_program(project, *[local_object] * 1100, "-map", "map")
    file_indices = [
        int(file_index)
        for _, _, file_index, name in MAP_ENTRY_PATTERN.findall((project.directory / "map").read_text())
        if name == "_local"
    ]
    assert file_indices == list(range(file_indices[0], file_indices[0] + 1100))


def test_unwritable_map_preserves_the_previous_output(project):
    previous_contents = link_program(project).output_path.read_bytes()
    result = link_program(project, "-dead_strip", "-map", "nowhere/map", check=False)
    assert "cannot write nowhere/map" in result.stderr and result.output_path.read_bytes() == previous_contents


@pytest.mark.quick
def test_why_live_chain_matches_lld(project):
    actual, expected = (
        link_program(project, "-dead_strip", "-why_live", "_de*", linker=linker).stdout
        for linker in ("probelink", "lld")
    )
    assert (
        actual
        == expected
        == "_deep from ./libparts.a(used.o)\n  _used from ./libparts.a(used.o)\n    _main from main.o\n"
    )
    assert link_program(project, "-dead_strip", "-why_live", "_unused").stdout == ""


@pytest.mark.parametrize("options", [[], ["-all_load"], ["-ObjC", "-force_load", "./libparts.a"], ["-u", "_spare"]])
def test_why_load_output_matches_lld(project, options):
    actual, expected = (
        project.link(*options, "main.o", "./libparts.a", "-why_load", linker=linker) for linker in ("probelink", "lld")
    )
    assert sorted(actual.stdout.splitlines()) == sorted(expected.stdout.splitlines()) != []


def test_whatsloaded_and_trace_list_the_loaded_files(project):
    objects = ["main.o", "./libparts.a(used.o)"]
    assert link_program(project, "-whatsloaded").stdout.splitlines() == objects
    assert link_program(project, "-t").stdout.splitlines() == [*objects, str(create_sdk() / "usr/lib/libSystem.tbd")]


def test_dependency_info_matches_ld64(project):
    project.write_file("exports", "_main")
    project.write_file("blob", "bytes")
    records = {}
    for linker in ("ld64", "probelink"):
        options = ["-exported_symbols_list", "exports", "-sectcreate", "__X", "__x", "blob"]
        link_program(project, *options, "-dependency_info", "deps", linker=linker)
        version, *raw_records = (project.directory / "deps").read_bytes()[1:-1].split(b"\0")
        records[linker] = {
            (record[0], project.directory / record[1:].decode())
            for record in raw_records
            if record[0] != DEPENDENCY_NOT_FOUND and b"/system/" not in record
        }
    assert records["probelink"] == records["ld64"]
    assert version.startswith(b"probelink")
    assert bytes([DEPENDENCY_NOT_FOUND]) + bytes(project.directory / "libparts.dylib") in raw_records


@pytest.mark.parametrize("linker", ["probelink", "lld"])
def test_reproducer_repeats_the_link_in_another_directory(tmp_path, linker):
    project = create_project(tmp_path / 'it\'s é "here"')
    project.write_file("sub/objects", "main.o")
    project.write_file("exports", "_used")
    options = ["-dylib", "-filelist", "sub/objects", "-L", project.directory, "-L/usr/lib", "-lparts"]
    options += ["-exported_symbols_list", "exports", "-rpath", "/tmp", "-map", tmp_path / "map"]
    expected = project.link(*options, linker=linker, output_path="sub/out").output_path.read_bytes()
    project.link(*options, "--reproduce", tmp_path / "case.tar", output_path="sub/out")
    project.directory.rename(tmp_path / "moved")
    tools.run("tar", "-xf", "case.tar", cwd=tmp_path)
    if linker == "lld":
        tools.run(find_reference_linker("lld"), "@response.txt", cwd=tmp_path / "case")
    else:
        tools.run_probelink("link", "@response.txt", cwd=tmp_path / "case")
    assert (tmp_path / "case/out").read_bytes() == expected
    assert "] /" not in (tmp_path / "case/map").read_text()  # Every input is inside the reproducer.


def test_failed_link_writes_a_reproducer(project, tmp_path):
    original_result = project.link("main.o", f"--reproduce={tmp_path}/bug.tar", check=False)
    tools.run("tar", "-xf", "bug.tar", cwd=tmp_path)
    reproduced_result = tools.run_probelink("link", "@response.txt", cwd=tmp_path / "bug", check=False)
    assert "undefined symbol: _used" in original_result.stderr and "undefined symbol: _used" in reproduced_result.stderr


def test_print_statistics_reports_counts_and_times(project):
    result = link_program(project, "-print_statistics")
    statistics = dict(re.findall(r"^ *(.*): +([\d,.]+)", result.stderr.replace(",", ""), re.MULTILINE))
    assert (statistics["objects"], statistics["bytes written"]) == ("2", str(result.output_path.stat().st_size))
    assert 0 < float(statistics["load inputs"]) < float(statistics["total"])
