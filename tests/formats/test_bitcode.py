"""Tests the reader of LLVM bitcode against llvm-lto2."""

import random

import pytest

from probelink.errors import FormatError
from probelink.formats.bitcode import symtab
from probelink.formats.bitcode.container import BitcodeFile
from testkit.packages import create_conda_environment
from testkit.project import Project
from testkit.tools import get_llvm_tool, run

SOURCE = """
    int common[100];
    extern int undefined, weak_undefined __attribute__((weak));
    __attribute__((weak)) int weak_function(void) { return undefined + weak_undefined; }
    __attribute__((visibility("hidden"), section("__DATA,__custom"))) int hidden = 1;
"""
LINKER_OPTION_FLAGS = ["-Xclang", "--linker-option=-lfirst", "-Xclang", "--linker-option=-lsecond"]


@pytest.fixture(scope="module", params=["-g0", "-g"])
def bitcode_path(request, tmp_path_factory):
    """With -g, the module has enough metadata for LLVM to write an index of it."""
    project = Project(tmp_path_factory.mktemp("bitcode"))
    return project.compile("a.c", SOURCE, "-flto=thin", "-fcommon", request.param, *LINKER_OPTION_FLAGS)


def test_properties_and_symbols_match_llvm(bitcode_path):
    file = BitcodeFile(memoryview(bitcode_path.read_bytes()))
    assert (file.module_count, file.is_thin, file.triple) == (1, True, b"arm64-apple-macosx13.0.0")
    assert (file.section_names, file.linker_options) == ([b"__DATA,__custom"], [[b"-lfirst"], [b"-lsecond"]])
    (expected,) = symtab.parse_symbol_listings(
        run(get_llvm_tool("llvm-lto2"), "dump-symtab", bitcode_path).stdout.encode()
    )
    mask = sum(symtab.FLAG_BY_LETTER.values()) & ~symtab.FLAG_HAS_UNCOMMON
    actual_symbols, expected_symbols = (
        [(name, flags & mask) for name, _, flags in table.iterate_symbols()]
        for table in (symtab.read_symbol_table(file), expected)
    )
    assert len(actual_symbols) == 5
    assert actual_symbols == expected_symbols


def test_symbol_table_of_llvm_23_has_wider_uncommon_records(tmp_path):
    clang = create_conda_environment("clang-23") / "bin/clang-23"
    source_path = Project(tmp_path).write_file("a.c", SOURCE)
    run(clang, "--target=arm64-apple-macos13", "-flto=thin", "-fcommon", "-c", source_path, cwd=tmp_path)
    table = symtab.read_symbol_table(BitcodeFile(memoryview((tmp_path / "a.o").read_bytes())))
    assert table.producer.startswith(b"23.")
    assert sorted(table.list_section_names()) == [b"", b"__DATA,__custom"]
    assert [record[:2] for record in table.uncommon_record.iter_unpack(table.uncommons)] == [(0, 0), (400, 4)]


def test_corrupt_bitcode_is_read_or_raises_a_format_error(bitcode_path):
    original_bytes, error_count = bitcode_path.read_bytes(), 0
    for seed in range(300):
        rng, contents = random.Random(seed), bytearray(original_bytes)
        for _ in range(rng.randint(1, 8)):
            contents[rng.randrange(len(contents))] = rng.randrange(256)
        try:
            symtab.read_symbol_table(BitcodeFile(memoryview(bytes(contents))))
        except FormatError:
            error_count += 1
    assert 30 < error_count < 270
