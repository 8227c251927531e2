"""Tests of the rules for delayed and lazy dylibs. Apple's ld64 has neither, so probelink links the images."""

import struct

import pytest

from probelink.check import check_paths
from testkit.loader.deferred import read_lazy_dylibs
from testkit.loader.image import Image
from testkit.project import Project

MAIN_SOURCE = "int first(void), second(void); int main(void) { return first() + second(); }"
RECORD_FIELDS = {"path": 0, "flag": 4, "flags_and_format": 8, "chain": 12, "symbol_count": 16}


def link_library(project, *names):
    source = "".join(f"int {name}(void) {{ return 1; }}" for name in names)
    options = ["-dylib", "-install_name", "@executable_path/libkit.dylib"]
    return project.link(*options, project.compile("kit.c", source), output_path="app/libkit.dylib")


def link_app(directory, deferral):
    project = Project(directory, "x86_64", version="27.0")
    (directory / "app").mkdir()
    library = link_library(project, "first", "second")
    project.link(project.compile("main.c", MAIN_SOURCE), f"-{deferral}_library", library, output_path="app/main")
    return project


@pytest.mark.parametrize("deferral", ["delay", "lazy"])
def test_missing_deferred_library_or_symbol_is_found_in_a_directory(tmp_path, deferral):
    project = link_app(tmp_path, deferral)
    assert check_paths(tmp_path / "app").findings == []
    library = link_library(project, "first")
    [finding] = check_paths(tmp_path / "app").findings
    assert (finding.rule, finding.message.split()[0]) == ("symbol-missing", "_second")
    library.output_path.unlink()
    assert [finding.rule for finding in check_paths(tmp_path / "app").findings] == ["library-missing"]


def test_each_invalid_field_of_a_lazy_load_record_is_reported(tmp_path):
    path = link_app(tmp_path, "lazy").directory / "app/main"
    contents = path.read_bytes()
    [dylib] = read_lazy_dylibs(Image(path))
    [record_offset] = struct.unpack_from("<I", contents, contents.index(struct.pack("<2I", 0x3A, 16)) + 8)
    for field_name, value, expected_message in (
        ("path", 0x1000, "no NUL-terminated string is at offset 4096"),
        ("flag", 0, "flag of @executable_path/libkit.dylib at 0x100000000 is not in a segment that stays writable"),
        ("flag", dylib.slots[1].offset, "is initially set"),
        ("flags_and_format", 12 << 16, "pointerFormat 12 is invalid for x86_64"),
        ("chain", 0x7000_0000, "the lazy load chain is out of bounds"),
        ("symbol_count", 1, "binds import 1, but symbolsCount is 1"),
        ("symbol_count", 1 << 20, "the lazy load symbol array is out of bounds"),
    ):
        edited_contents = bytearray(contents)
        struct.pack_into("<I", edited_contents, record_offset + RECORD_FIELDS[field_name], value)
        path.write_bytes(edited_contents)
        [finding] = check_paths(path).findings
        assert finding.rule == "lazy-load" and expected_message in finding.message
