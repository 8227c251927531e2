"""Runs a slice of the option matrix, and checks that the matrix has a case for each option that it can test."""

import pytest

from probelink.linker.options.table import OPTIONS
from testkit.option_matrix import CASES, OptionMatrix

COVERED_GROUPS = ["Symbols", "Content", "Layout"]
# These select a default, or need operands that depend on the inputs. Other tests cover them.
OMITTED_OPTIONS = {
    "-twolevel_namespace",
    "-no_const_selrefs",
    "--deduplicate-strings",
    "--no-tail-merge-strings",
    "--no-separate-cstring-literal-sections",
    "-no_objc_category_merging",
    "-function_starts",
    "-data_in_code_info",
    "-reexported_symbols_list",
    "-stack_addr",
}


@pytest.mark.quick
def test_matrix_has_a_case_for_each_option_that_changes_symbols_content_or_layout():
    def get_name(option):
        return "-i" if option.startswith("-i") and ":" in option else option.partition("=")[0]

    tested_names = {get_name(option) for case in CASES for option in case.split()}
    names = {get_name(row[0].split()[0]) for group in COVERED_GROUPS for row in OPTIONS[group]}
    assert names - tested_names == OMITTED_OPTIONS


def test_every_option_links_lua(tmp_path):
    matrix = OptionMatrix("lua-x86_64", tmp_path)
    failures = {case: matrix.list_failures(case, run_program=index % 8 == 0) for index, case in enumerate(CASES)}
    assert failures == {case: [] for case in CASES}


def test_merging_and_folding_options_link_an_objective_c_library(tmp_path):
    matrix, cases = OptionMatrix("epos-objc-ios", tmp_path), [case for case in CASES if "merg" in case]
    assert {case: matrix.list_failures(case) for case in cases} == {case: [] for case in cases}
