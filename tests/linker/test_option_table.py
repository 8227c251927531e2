"""Tests the option table against ld64 and the reference page, and the version queries of build systems."""

import json
import re

import pytest

from probelink.linker.options.actions import ignore_option
from probelink.linker.options.help import format_reference_page
from probelink.linker.options.table import OPTIONS
from testkit import tools
from testkit.project import Project

REFERENCE_PAGE_PATH = tools.REPOSITORY_ROOT / "docs/link-options.md"


@pytest.mark.quick
def test_reference_page_is_up_to_date():
    assert REFERENCE_PAGE_PATH.read_text() == format_reference_page(), (
        "the reference page is outdated; run python -m probelink.linker.options.help > docs/link-options.md"
    )


@pytest.mark.quick
def test_option_spellings_are_unique():
    spellings = [name for rows in OPTIONS.values() for row in rows for name in row[0].split(" | ")]
    names = [re.sub(r"<.*", "", spelling).rstrip() + " " * (" " in spelling) for spelling in spellings]
    assert sorted(names) == sorted(set(names))


def test_ignored_options_have_no_effect_in_ld64_either(tmp_path):
    project = Project(tmp_path, "x86_64")
    main_object = project.compile("main.c", 'int puts(char *); int n; int main(void) { return puts("hi") + n; }', "-g")
    operand_values = {"treatment": "suppress", "file": "main.c", "number": "2", "ignore_dylibs": "ignore_dylibs"}
    baseline_bytes = project.link(main_object, linker="ld64").output_path.read_bytes()
    accepted_arguments = []
    for spellings, action, _ in OPTIONS["Accepted and ignored"]:
        operands = [operand_values.get(name, "1") for name in re.findall(r" <(\w+)>", spellings.partition(" | ")[0])]
        for name in re.findall(r"(?:^|\| )(-\w+)(?= |$)", spellings) if action is ignore_option else []:
            result = project.link(main_object, name, *operands, linker="ld64", check=False)
            if result.returncode == 0:
                assert result.output_path.read_bytes() == baseline_bytes, name
                accepted_arguments += [name, *operands]
    assert len(accepted_arguments) > 40
    baseline_bytes = project.link(main_object).output_path.read_bytes()
    assert project.link(main_object, *accepted_arguments).output_path.read_bytes() == baseline_bytes


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("-merge-lz", "-merge-lz is not supported: mergeable libraries"),
        ("-dead_stip", "did you mean -dead_strip?"),
        ("-map", "a value is missing"),
    ],
)
def test_invalid_option_is_an_error(option, expected_message):
    result = tools.run_probelink("link", "main.o", option, check=False)
    assert result.returncode == 1 and expected_message in result.stderr


@pytest.mark.quick
def test_version_output_identifies_the_linker_to_build_systems():
    version_output = tools.run_probelink("link", "--version").stdout
    verbose_output = tools.run_probelink("link", "-v").stderr
    assert re.search(r"LLD ([0-9.]+)", verbose_output)[1] == "22.1"  # CMake parses this version.
    assert "LLD" in version_output.splitlines()[0] and "ld64.lld" in verbose_output  # Meson tests this.
    assert "GNU" not in verbose_output  # libtool would otherwise pass GNU ld options.
    details = json.loads(tools.run_probelink("link", "-version_details").stdout)  # Xcode runs this query.
    assert re.fullmatch(r"[\d.]+", details["version"]) and {"arm64", "x86_64"} <= set(details["architectures"])
