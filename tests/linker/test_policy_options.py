"""Tests the options that make a link stricter, and the diagnostics for malformed, ineffective and obsolete options."""

import re
import struct

import pytest

from probelink.errors import ProbelinkError
from probelink.linker.options.defaults import apply_defaults, select_target
from probelink.linker.options.parser import parse_options
from tests.linker.llvm_tools import read_symbol_addresses
from tests.linker.support import CheckedProject

HEADER_FLAGS = struct.Struct("<24xI")


def list_option_warnings(command_line):
    options = parse_options(
        ["main.o", "-arch", "arm64", "-platform_version", "macos", "14", "14", *command_line.split()]
    )
    apply_defaults(options, select_target(options))
    return options.warnings


@pytest.mark.quick
@pytest.mark.parametrize(
    ("option", "ineffective_context", "effective_context"),
    [
        ("-current_version 1.2", "-execute", "-dylib"),
        ("-compatibility_version 1.2", "-bundle", "-dylib"),
        ("-umbrella Kit", "-bundle", "-dylib"),
        ("-mark_dead_strippable_dylib", "-execute", "-dylib"),
        ("-pagezero_size 0x100000000", "-dylib", "-execute"),
        ("-no_dynamic_access", "-bundle", "-execute"),
        ("-d", "-execute", "-r"),
        ("-rpath lib", "-r", "-bundle"),
        ("-sdk_imports imports.json", "-r", "-dylib"),
        ("-sdk_imports_each_object", "", "-sdk_imports imports.json"),
        ("-verbose_deduplicate", "", "--icf=all"),
        ("-no_exported_symbols", "-exported_symbol _main", ""),
        ("-read_only_relocs suppress", "", "-arch armv7 -dylib"),
    ],
)
def test_option_gets_a_warning_only_where_it_has_no_effect(option, ineffective_context, effective_context):
    [warning] = list_option_warnings(f"{ineffective_context} {option}")
    assert warning.startswith(f"{option.split()[0]} has no effect ")
    assert list_option_warnings(f"{effective_context} {option}") == []


@pytest.mark.quick
def test_obsolete_values_get_a_warning():
    command_line = "-bitcode_bundle -bitcode_verify -bitcode_symbol_map map -objc_abi_version 2 -objc_abi_version 1"
    assert [warning.partition(" has no effect")[0] for warning in list_option_warnings(command_line)] == [
        *("-bitcode_bundle", "-bitcode_verify", "-bitcode_symbol_map", "-objc_abi_version 1")
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("-dyld_env DYLD_LIBRARY_PATH", "-dyld_env: 'DYLD_LIBRARY_PATH' does not have the form NAME=value"),
        ("--end-lib", "--end-lib: there is no matching --start-lib"),
        ("-duplicate_symbols suppress", "-duplicate_symbols: 'suppress' is not one of error, warning"),
        ("-unaligned_pointers ignore", "-unaligned_pointers: 'ignore' is not one of"),
        ("-seg_page_size __TEXT 0x3000", "-seg_page_size: alignment 0x3000 (hexadecimal) is not a power of two"),
        ("-move_to_rw_segment __A_VERY_LONG_SEGMENT list", "'__A_VERY_LONG_SEGMENT' is not a segment or section name"),
        ("-i_alias:", "'_alias:' does not have the form alias:symbol"),
        ("-init_offset", "unknown or unsupported option -init_offset; did you mean -init_offsets?"),
        ("--bp-compression-sort-section=*=x", "'x' is not a decimal integer"),
        ("--bp-compression-sort-section=*=0=0=0", "does not have the form glob[=layout_priority[=match_priority]]"),
        ("--bp-compression-sort-section=[", "the glob '[' has an unterminated or empty character class"),
    ],
)
def test_malformed_option_is_an_error(command_line, expected_message):
    with pytest.raises(ProbelinkError, match=re.escape(expected_message)):
        list_option_warnings(command_line)


def test_header_flag_options_set_only_their_bit(project):
    main_object = project.compile("main.c", "int main(void) {}")

    def link_and_read_flags(*options):
        return HEADER_FLAGS.unpack_from(project.link(main_object, *options).output_path.read_bytes())[0]

    flags = link_and_read_flags("-dylib")
    for option, expected_bit in ("-no_dynamic_access", 0x400), ("-root_safe", 0x40000), ("-setuid_safe", 0x80000):
        assert link_and_read_flags("-dylib", option) ^ flags == expected_bit
    assert not link_and_read_flags("-bundle", "-no_dynamic_access") & 0x400


def test_joined_alias_option_matches_ld64(project):
    main_object = project.compile("main.c", "int main(void) {}")
    for linker in "probelink", "ld64":
        addresses = read_symbol_addresses(project.link(main_object, "-i_alias:_main", linker=linker))
        assert addresses["_alias"] == addresses["_main"]


def test_live_reference_to_a_poisoned_symbol_is_an_error(project):
    source = """
        int getpid(void), getuid(void);
        __attribute__((noinline)) int defined(void) { return 1; }
        int unused(void) { return getuid(); }
        int main(void) { return getpid() + defined(); }
    """
    project.compile("main.c", source)
    project.link("main.o", "-dead_strip", "-poison_symbol", "_getuid", "-poison_symbol", "_main")
    options = ["-poison_symbol", "_defined", "-poison_symbols_list", project.write_file("poison", "# APIs\n_get?id")]
    for output_option, expected_pairs in [
        ("-dead_strip", [("_defined", "_main"), ("_getpid", "_main")]),
        ("-r", [("_defined", "_main"), ("_getpid", "_main"), ("_getuid", "_unused")]),
    ]:
        errors = project.get_link_error("main.o", output_option, *options)
        assert re.findall(r"poisoned symbol: (\w+)\n>>> referenced by main.o: (\w+)\+", errors) == expected_pairs


def test_duplicate_symbols_sets_the_severity_of_tolerated_duplicates(project):
    main_object = project.compile("main.c", "int main(void) {}")
    duplicates = [project.compile(name, "int repeated(void) { return 1; }") for name in ("a.c", "b.c")]
    arguments = [main_object, *duplicates, "-dead_strip"]
    assert project.link(*arguments).stderr == ""
    assert "warning: duplicate symbol: _repeated" in project.link(*arguments, "-duplicate_symbols", "warning").stderr
    assert "error: duplicate symbol: _repeated" in project.get_link_error(*arguments, "-duplicate_symbols", "error")
    live_arguments = [*arguments, "-u", "_repeated", "-duplicate_symbols", "warning"]
    assert "error: duplicate symbol: _repeated" in project.get_link_error(*live_arguments)


def test_unaligned_pointers_reports_the_same_fixups_as_ld64(tmp_path):
    project = CheckedProject(tmp_path, "x86_64", "classic")
    source = """
        .globl _main
        _main: ret
        .data
        .p2align 3
        _table: .quad _main
        .long 0
        .quad _main, _puts, 1
    """
    main_object = project.compile("main.s", source)
    assert project.link(main_object).stderr == ""
    reference = project.link(main_object, "-unaligned_pointers", "warning", linker="ld64")
    assert sorted(re.findall(r"_table \+ (\d+)", reference.stderr)) == ["12", "20"]
    result = project.link(main_object, "-unaligned_pointers", "warning")
    assert re.findall(r"warning: .*table\+(\w+): .* is not aligned to 8 bytes", result.stderr) == ["0xc", "0x14"]
    assert project.get_link_error(main_object, "-unaligned_pointers", "error").count("is not aligned") == 2
