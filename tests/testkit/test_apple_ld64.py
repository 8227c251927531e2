"""The comparison with Apple's ld64 finds faults, and its rules justify only what the documentation says."""

import re
import shutil
import sys

import pytest

from testkit.apple_ld64 import compare_links
from testkit.apple_ld64.links import Link
from testkit.apple_ld64.rules import RULES, find_rule_name
from testkit.project import Project
from testkit.random_programs import check_assembly_program
from testkit.tools import REPOSITORY_ROOT, get_llvm_tool, run

SOURCE = """
    int puts(const char *), counter;
    extern int optind __attribute__((weak_import));
    int main(void) { return puts("text") + optind + counter; }
"""


def test_documentation_justifies_each_rule():
    text = (REPOSITORY_ROOT / "docs/apple-ld64.md").read_text()
    assert set(re.findall(r"(?m)^\| `([a-z\d]+(?:-[a-z\d]+)+)` \|", text)) == {name for name, _, _ in RULES}


def test_faults_of_lld_are_found(tmp_path):
    comparisons = (check_assembly_program(tmp_path / str(seed), seed, get_llvm_tool("ld64.lld")) for seed in range(12))
    kinds = {difference.partition(":")[0] for comparison in comparisons for difference in comparison.differences}
    assert kinds >= {"outcome", "commands", "dylibs", "binds", "sections", "padding", "alignment"}


def test_outcomes_must_agree(tmp_path):
    def compare_failing_link(linker_path):
        arguments = ["-arch", "arm64", "-platform_version", "macos", "13.0", "13.0", "missing.o"]
        return compare_links(arguments, tmp_path, tmp_path, [], linker_path).differences

    assert compare_failing_link(None) == []
    (difference,) = compare_failing_link(shutil.which("true"))
    assert re.match("outcome: only ld64 fails.*missing.o", difference)


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("link"))
    main_object = project.compile("main.c", SOURCE)
    image_path = project.link(main_object, "-no_fixup_chains", linker="ld64").output_path
    return Link(["-dead_strip", "-order_file", "order.txt"], image_path, image_path, [main_object])


@pytest.mark.parametrize(
    "difference",
    [
        "symbols: only the reference has _puts: undefined, from /usr/lib/libSystem.B.dylib",
        "symbols: only the actual image has _optind: undefined, weak, from /usr/lib/libSystem.B.dylib",
        "imports: only the reference has _optind (weak, /usr/lib/libSystem.B.dylib)",
        "binds: only the actual image has a lazy bind of _puts (/usr/lib/libSystem.B.dylib)",
        "dylibs: only the actual image has ordinal 1: weak /usr/lib/libSystem.B.dylib, versions 0x1 0x1",
        "symbols: only the reference has _counter: external in __DATA,__data",
        "exports: only the actual image has _main",
        "exports: _main has flags 0x2, reference has 0x0",
        "stabs: only the actual image has global _counter in main.o",
        "symbols: only the actual image has GCC_except_table1: local in __TEXT,__gcc_except_tab",
    ],
)
def test_matching_a_pattern_does_not_justify_a_difference(link, difference):
    assert any(pattern.fullmatch(difference) for _, pattern, _ in RULES)
    assert find_rule_name(difference, link) is None


def test_command_groups_disagreements_and_keeps_the_files(tmp_path):
    options = "--seeds", "0:2", "--keep", tmp_path, "--linker", shutil.which("false")
    process = run(sys.executable, "-m", "testkit.random_programs", *options, cwd=REPOSITORY_ROOT, check=False)
    assert process.returncode == 1
    assert "2 programs (0,1): outcome: the link fails" in process.stdout
    assert "0 of 2 programs agree" in process.stdout
    assert (tmp_path / "1/link.rsp").exists() and (tmp_path / "1/ld64/image").exists()
