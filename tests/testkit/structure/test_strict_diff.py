"""Only the strict diff reports the choices that dyld, the kernel or Apple's tools can notice."""

import re

import pytest

from testkit.project import Project
from testkit.structure import LD64_OPTIONS, LLD_OPTIONS, diff, dyld
from testkit.structure.image import Image

SOURCE = """
    int puts(const char *), optind_copy = 1;
    extern int optind;
    __attribute__((weak)) int overridable = 2;
    struct { int *first, gap[70], *last; } pointers = {&optind, {7}, &overridable};
    __attribute__((constructor)) static void initialize(void) { optind_copy = optind; }
    int main(void) { return puts("text") + overridable; }
"""
MODULUS_SOURCE = """
    .globl _main
    .p2align 2
    _main: adrp x0, _table@PAGE
    add x0, x0, _table@PAGEOFF
    ret
    .data
    .p2align 4
    _unused: .long 9
    _table: .long 1, 2, 3
    .subsections_via_symbols
"""
CLASSIC = "-no_fixup_chains"


def link_with_ld64(project, output_name, *arguments):
    return project.link(*arguments, *LD64_OPTIONS, linker="ld64", output_path=output_name).output_path


@pytest.fixture(scope="module")
def ios_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ios"), platform="ios")
    project.compile("main.c", SOURCE, "-O1")
    return project


@pytest.mark.parametrize(
    ("options", "reference_options", "expected_pattern"),
    [
        (CLASSIC, "", "commands: only the reference has LC_DYLD_CHAINED_FIXUPS"),
        ("-no_source_version", "", "commands: only the reference has LC_SOURCE_VERSION"),
        ("-no_encryption", "", "commands: only the reference has LC_ENCRYPTION_INFO_64"),
        (f"{CLASSIC} -init_offsets", CLASSIC, "segments: only the actual image has __TEXT,__init_offsets"),
        (f"{CLASSIC} -bind_at_load", CLASSIC, "binds: only the reference has a lazy bind of _puts"),
    ],
)
def test_only_the_strict_diff_reports_a_choice(ios_project, options, reference_options, expected_pattern):
    actual = link_with_ld64(ios_project, "actual", "main.o", *options.split())
    reference = link_with_ld64(ios_project, "reference", "main.o", *reference_options.split())
    assert re.search(expected_pattern, "\n".join(diff(actual, reference, is_strict=True)))
    assert diff(actual, reference, ignore=["header"]) == []


def test_lost_modulus_and_header_padding_are_reported(tmp_path):
    """ld64.lld 22 has both faults."""
    project = Project(tmp_path)
    main_object = project.compile("main.s", MODULUS_SOURCE)
    actual = project.link(main_object, "-dead_strip", *LLD_OPTIONS, linker="lld")
    reference = link_with_ld64(project, "reference", main_object, "-dead_strip")
    report = "\n".join(diff(actual, reference, inputs=[main_object], is_strict=True))
    assert re.search(r"alignment: _table \S+ is at 0 modulo 16, expected 4", report)
    assert re.search(r"padding: \d\d bytes of header padding", report)
    assert diff(reference, reference, inputs=[main_object], is_strict=True) == []


def test_32_bit_chains_are_equivalent_to_classic_fixups(tmp_path):
    project = Project(tmp_path, "arm64_32", version="9.0")
    main_object = project.compile("main.c", SOURCE, "-O1")
    chained_image, classic_image = (
        link_with_ld64(project, option[1:], main_object, option) for option in ("-fixup_chains", CLASSIC)
    )
    assert dyld.read_pointer_formats(Image(chained_image)) == {dyld.DYLD_CHAINED_PTR_32}
    assert diff(chained_image, classic_image) == []
