"""Tests that the option table has every option of Xcode 27's linker and of ld64.lld 23, with its argument count."""

import re
from pathlib import Path

import pytest

from probelink.errors import ProbelinkError
from probelink.linker.options.actions import reject_option
from probelink.linker.options.parser import consume_option
from testkit import tools
from testkit.project import find_reference_linker

pytestmark = pytest.mark.quick

OPTION_LIST_PATH = Path(__file__).parent / "data/peer_options.txt"
# The help of ld64.lld is wrong for these options, most of which it does not implement. The counts are those of ld64.
LLD_CORRECTIONS = {
    "--keep-icf-stabs<>": ("--keep-icf-stabs", 0),
    "-i": ("-i<>", 0),
    "-source_version": ("-source_version", 1),
    **{name: (name, 1) for name in ("-add_linker_option", "-executable_path", "-kext_objects_dir", "-snapshot_dir")},
    **{name: (name, 1) for name in ("-force_symbol_weak", "-force_symbol_not_weak", "-force_symbols_coalesce_list")},
}
# Refusing any other option is a regression.
REFUSED_OPTIONS = {
    *("-make_mergeable", "-add_mergeable_debug_hook", "-merge-l<>", "-merge_framework", "-merge_library"),
    *("-no_merge-l<>", "-no_merge_framework", "-no_merge_library", "-memory_layout_file", "-arch_variant"),
    *("-kext", "-dylinker", "-text_exec", "-fvmlib", "-add_split_seg_info", "-force_symbols_coalesce_list"),
    *("-snapshot_dir", "-debug_snapshot", "-pause", "-verbose_optimization_hints", "-threaded_starts_section"),
}


def read_listed_options():
    lines = [line for line in OPTION_LIST_PATH.read_text().splitlines() if line and not line.startswith("#")]
    return [(name, int(count)) for name, count in map(str.split, lines)]


def read_lld_options():
    help_text = tools.run(find_reference_linker("lld"), "--help-hidden").stdout
    entries = re.findall(r"^  (-\S+)((?: <[^>]*>)*)", help_text, re.MULTILINE)
    options = [(re.sub(r"[<[].*", "<>", name), operands.count("<")) for name, operands in entries]
    return [LLD_CORRECTIONS.get(name, (name, count)) for name, count in options]


def test_every_option_of_xcode_and_lld_is_known_with_its_argument_count():
    listed_options, lld_options = read_listed_options(), read_lld_options()
    assert len(listed_options) > 250 and len(lld_options) > 300
    failures, refused_names = [], set()
    for name, expected_count in sorted({*listed_options, *lld_options}):
        remaining_arguments = iter("abcde")
        try:
            (spellings, action, _), _ = consume_option(name.replace("<>", "a:b"), remaining_arguments)
        except ProbelinkError as error:
            failures.append(str(error))
            continue
        if name.partition("<")[0].rstrip("=") not in re.findall(r"(?:^|\| )(-[^ <=]+)", spellings):
            failures.append(f"{name} is parsed as {spellings}")
        elif (argument_count := 5 - len(list(remaining_arguments))) != expected_count:
            failures.append(f"{name} consumes {argument_count} arguments; expected {expected_count}")
        if action is reject_option:
            refused_names.add(name)
    assert not failures, "\n".join(failures)
    assert refused_names == REFUSED_OPTIONS
