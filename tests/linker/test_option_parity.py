"""Tests that each option changes the image, and that the result matches ld64.lld's or ld64's."""

import shlex

import pytest

from testkit import structure
from testkit.image_checks import expect_violations
from testkit.project import Project
from tests.linker.load_commands import (
    find_commands,
    read_dylib_commands,
    read_header,
    read_records,
    read_sections,
    read_segments,
)

MAIN_SOURCE = r"""
    #include <stdio.h>
    extern int from_base(void), from_archive(void), optional(void) __attribute__((weak_import));
    int zeros[3000] = {0}, counter = 3;
    static volatile int unset;
    const char *const greeting = "hello";
    __attribute__((section("__EXTRA,__notes"), used)) int note = 5;
    __attribute__((section("__DATA,__custom"), used)) int custom = 6;
    __attribute__((weak, noinline)) int weak_function(void) { return counter; }
    __attribute__((noinline)) int strong_function(void) { return unset + zeros[2]; }
    __attribute__((noinline)) static int local_function(void) { return counter++; }
    __attribute__((constructor)) static void initialize(void) { unset = local_function(); }
    int other_main(void) { return 0; }
    int main(void) {
        int sum = weak_function() + strong_function() + from_base() + from_archive() + (optional != 0);
        printf("%s %d\n", greeting, sum);
    }
"""
CLASSIC_FIXUPS = "-no_fixup_chains"
DYLIB_OPTIONS = "-dylib -install_name /lib/libout.dylib"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("options"), "x86_64")
    project.compile("main.c", MAIN_SOURCE, "-O1", "-g", "-femit-dwarf-unwind=always")
    project.compile("common.s", ".comm _tentative, 4096")
    project.compile("strong.c", "int optional(void); int call_optional(void) { return optional(); }")
    member_object = project.compile("member.c", "int from_archive(void) { return 1; }")
    project.create_archive(
        "libstatic.a", member_object, project.compile("unreferenced.c", "int unreferenced(void) { return 1; }")
    )
    base_object = project.compile("base.c", "int from_base(void) { return 2; } int optional(void) { return 0; }")
    project.link(
        "-dylib", base_object, "-install_name", "@rpath/libbase.dylib", linker="lld", output_path="libbase.dylib"
    )
    unused_object = project.compile("unused.c", "int unused(void) { return 0; }")
    project.link(
        "-dylib", unused_object, "-install_name", "@rpath/libunused.dylib", linker="lld", output_path="libunused.dylib"
    )
    project.link("-dylib", unused_object, "-mark_dead_strippable_dylib", linker="lld", output_path="libdrop.dylib")
    (project.directory / "Kit.framework").mkdir()
    project.link(
        "-dylib", unused_object, "-install_name", "/Kit.framework/Kit", linker="lld", output_path="Kit.framework/Kit"
    )
    project.link(unused_object, base_object, "-e", "_unused", linker="lld", output_path="host")
    project.write_file("names", "# some\n_strong_function\n_weak_functio?")
    project.write_file("locals", "_local_function")
    project.write_file("imports", "_from_base")
    project.write_file("aliases", "_strong_function _function_alias\n_counter _counter_alias")
    return project


def link_with_options(project, options, linker, output_path):
    inputs = ["main.o", "-L.", "-F.", *shlex.split(options), "-lbase", "-lstatic", "-rpath", "@loader_path"]
    reference_options = {"lld": structure.LLD_OPTIONS, "ld64": structure.LD64_OPTIONS}.get(linker, ())
    return project.link(
        *inputs, *reference_options, "-final_output", "out", linker=linker, output_path=output_path
    ).output_path


def select_fields(field_names, read_table=read_records):
    """Return a function that extracts `field_names` from each of an image's records that has all of them."""
    names = field_names.split()

    def extract_fields(image):
        table = read_table(image)
        all_records = table.values() if isinstance(table, dict) else table
        values = sorted([record[name] for name in names] for record in all_records if set(names) <= set(record))
        assert values, f"no record of {image} has the fields {names}"
        return values

    return extract_fields


def select_record_fields(read_table, key, *field_names):
    return lambda image: [read_table(image)[key][name] for name in field_names]


def count_commands(command_type):
    return lambda image: len(find_commands(image, command_type))


def read_segment_names(image):
    return list(read_segments(image))


def read_section_names(image):
    return sorted(set(read_sections(image)) - {("__TEXT", "__eh_frame")})  # ld64.lld keeps unreferenced CIEs.


def read_data_section_types(image):
    return [section["type"] for (segment, _), section in sorted(read_sections(image).items()) if segment == "__DATA"]


# Each case has a reference linker, the options, and a function that extracts a property that the structural diff does
# not compare. The options after "+" are under test.
CASES = [
    ("lld", "+ -bundle", read_header),
    ("lld", "+ -dylib", read_dylib_commands),
    (
        "lld",
        f"{DYLIB_OPTIONS} + -current_version 3.4.5 -compatibility_version 2",
        select_fields("current compatibility"),
    ),
    ("lld", f"{DYLIB_OPTIONS} + -umbrella Kit -allowable_client one -allowable_client two", None),
    ("lld", f"{DYLIB_OPTIONS} + -mark_dead_strippable_dylib -application_extension", read_header),
    ("lld", "+ -e _other_main", None),
    ("lld", "+ -dyld_env DYLD_LIBRARY_PATH=/lib -rpath /another", None),
    ("lld", "+ -adhoc_codesign -no_uuid -no_function_starts -no_data_in_code_info", None),
    ("lld", "+ -encryptable", select_fields("cryptoff cryptid")),
    ("lld", "+ -weak-lbase", read_dylib_commands),
    ("lld", "+ -weak_library libunused.dylib -weak_framework Kit", read_dylib_commands),
    ("lld", "-lunused -framework Kit + -dead_strip_dylibs", read_dylib_commands),
    ("lld", "-dead_strip_dylibs + -needed-lunused -needed_framework Kit", read_dylib_commands),
    ("lld", "-ldrop + -needed_library libdrop.dylib", read_dylib_commands),
    ("ld64", f"{DYLIB_OPTIONS} + -reexport-lunused -reexport_framework Kit", read_dylib_commands),
    (
        "ld64",
        f"{DYLIB_OPTIONS} -lunused -framework Kit + -sub_library libunused -sub_umbrella Kit",
        read_dylib_commands,
    ),
    (
        "ld64",
        f"{DYLIB_OPTIONS} + -upward-lbase -upward_framework Kit -upward_library libunused.dylib",
        read_dylib_commands,
    ),
    ("ld64", f"{DYLIB_OPTIONS} + -reexported_symbols_list imports", None),
    ("lld", f"{DYLIB_OPTIONS} + -hidden-lstatic", None),
    ("lld", f"{DYLIB_OPTIONS} + -load_hidden libstatic.a", None),
    ("lld", "+ -force_load libstatic.a", None),
    ("lld", "+ -all_load", None),
    ("lld", "unreferenced.o unused.o + --start-lib strong.o --end-lib -u _call_optional", None),
    ("lld", "-bundle + -bundle_loader host", None),
    ("lld", "+ -sectcreate __TEXT __info_plist names -segcreate __NEW __blob aliases", read_section_names),
    ("lld", "+ -add_empty_section __NEW __empty", select_record_fields(read_sections, ("__NEW", "__empty"), "size")),
    ("lld", "+ -u _unreferenced", None),
    ("ld64", "+ -flat_namespace", read_header),
    ("ld64", f"{DYLIB_OPTIONS} {CLASSIC_FIXUPS} + -flat_namespace", read_header),
    ("ld64", f"{DYLIB_OPTIONS} {CLASSIC_FIXUPS} + -flat_namespace -bind_at_load", read_header),
    ("ld64", f"{CLASSIC_FIXUPS} + -bind_at_load", read_header),
    ("ld64", f"{DYLIB_OPTIONS} + -interposable", None),
    ("lld", f"{DYLIB_OPTIONS} + -exported_symbols_list names -exported_symbol _counter", None),
    ("lld", f"{DYLIB_OPTIONS} + -unexported_symbols_list names -unexported_symbol _counter", None),
    ("lld", "+ -no_exported_symbols", None),
    ("lld", "-dead_strip + -export_dynamic", None),
    ("lld", "-S + -alias _strong_function _function_alias", None),
    ("ld64", "+ -alias_list aliases", None),
    ("ld64", f"{DYLIB_OPTIONS} + -alias _from_base _renamed", None),
    ("ld64", f"{DYLIB_OPTIONS} + -force_symbol_weak _strong_function -force_symbol_not_weak _weak_function", None),
    ("lld", "+ -S", None),
    ("lld", "-S + -x", None),
    ("ld64", "+ -s", None),
    ("lld", "-S + -non_global_symbols_strip_list locals", None),
    ("lld", "+ -oso_prefix .", None),
    ("lld", "+ -add_ast_path module.swiftmodule", None),
    ("lld", f"+ {CLASSIC_FIXUPS}", count_commands("LC_DYLD_INFO_ONLY")),
    ("lld", f"{CLASSIC_FIXUPS} + -init_offsets", read_section_names),
    ("lld", f"{CLASSIC_FIXUPS} + -no_pie", read_header),
    ("ld64", "-keep_dwarf_unwind + -no_compact_unwind", select_fields("sectname", read_sections)),
    ("ld64", "+ -keep_dwarf_unwind", select_fields("sectname", read_sections)),
    ("lld", "+ -no_data_const", read_segment_names),
    ("lld", "+ -rename_section __DATA __custom __OTHER __renamed", read_section_names),
    ("lld", "+ -rename_segment __EXTRA __MORE", select_fields("segname initprot", read_segments)),
    ("lld", "+ -sectalign __DATA __custom 0x400", select_record_fields(read_sections, ("__DATA", "__custom"), "align")),
    ("lld", "+ -segprot __EXTRA rwx rwx", select_fields("segname maxprot initprot", read_segments)),
    ("ld64", "+ -segaddr __EXTRA 0x180000000", select_record_fields(read_segments, "__EXTRA", "vmaddr")),
    (
        "ld64",
        "+ -segalign 0x4000",
        select_fields("segname vmaddr filesize", lambda image: [read_segments(image)["__DATA"]]),
    ),
    (
        "ld64",
        f"{DYLIB_OPTIONS} {CLASSIC_FIXUPS} + -image_base 0x40000000",
        select_record_fields(read_segments, "__TEXT", "vmaddr"),
    ),
    (
        "ld64",
        f"{CLASSIC_FIXUPS} -no_pie + -image_base 0x200000000",
        select_record_fields(read_segments, "__TEXT", "vmaddr"),
    ),
    ("lld", "+ -pagezero_size 0x10000", select_record_fields(read_segments, "__TEXT", "vmaddr")),
    ("lld", "+ -pagezero_size 0", read_segment_names),
    ("ld64", "+ -stack_size 0x1000000", select_fields("stacksize")),
    ("ld64", "+ -allow_stack_execute", read_header),
    ("ld64", "+ -source_version 1.2.3.4.5", lambda image: find_commands(image, "LC_SOURCE_VERSION")),
    ("ld64", "+ -no_zero_fill_sections", read_data_section_types),
    ("ld64", "+ -merge_zero_fill_sections", select_fields("sectname", read_sections)),
    (
        "ld64",
        "common.o + -max_default_common_align 0x8",
        select_record_fields(read_sections, ("__DATA", "__common"), "align"),
    ),
    (
        "ld64",
        f"{DYLIB_OPTIONS} + -init _strong_function",
        select_record_fields(read_sections, ("__TEXT", "__init_offsets"), "size"),
    ),
]

# With these options, the symbol tables differ in unused fields. ld64 lists a re-export twice. Both ld64 and
# ld64.lld make the header symbol of a non-PIE image absolute.
IGNORED_DIFFERENCES = {
    "-reexported_symbols_list": ["symbols"],
    "-no_pie": ["symbols", "exports"],
}


@pytest.mark.parametrize(
    ("reference_linker", "options", "extract_property"), CASES, ids=[case[1].rpartition("+ ")[2] for case in CASES]
)
def test_option_changes_the_image_as_in_the_reference_linker(project, reference_linker, options, extract_property):
    with expect_violations(*["page-zero"] if options.endswith("-pagezero_size 0") else []):
        actual = link_with_options(project, options.replace("+", ""), "probelink", "actual")
    expected = link_with_options(project, options.replace("+", ""), reference_linker, "expected")
    ignored_kinds = next((categories for option, categories in IGNORED_DIFFERENCES.items() if option in options), ())
    differences = structure.diff(actual, expected, ignored_kinds)
    assert not differences, "\n".join(differences)
    assert not extract_property or extract_property(actual) == extract_property(expected)
    output_with_option = actual.read_bytes()
    output_without_option = link_with_options(project, options.partition("+")[0], "probelink", "actual").read_bytes()
    assert output_without_option != output_with_option
