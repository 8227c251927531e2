"""Tests --bp-compression-sort-section."""

import random
from itertools import pairwise

from tests.linker.llvm_tools import read_symbol_addresses

PATTERN_COUNT, ATOM_COUNT = 40, 80  # in input order, similar atoms are too far apart for deflate's window
SECTIONS = ("first", "second", "third")


def test_matching_sections_are_ordered_as_groups_by_priority(project):
    lines = []
    for section in SECTIONS:
        lines.append(f".section __DATA,__{section}")
        for index in range(ATOM_COUNT):
            contents = random.Random(f"{section}{index % PATTERN_COUNT}").randbytes(1020)
            lines += [f"_{section}_{index}:", f".byte {','.join(map(str, contents))}", f".long {index}"]
    tables = project.compile("tables.s", "\n".join([*lines, ".subsections_via_symbols"]))
    renames = [
        name for section in SECTIONS for name in ("-rename_section", "__DATA", f"__{section}", "__DATA", "__all")
    ]

    def link_and_describe(*values):
        """Return the input sections in output order, with a + after each one whose similar atoms are adjacent."""
        result = project.link("-dylib", tables, *renames, *(f"--bp-compression-sort-section={text}" for text in values))
        addresses = read_symbol_addresses(result)
        atoms = [name.split("_")[1:] for name in sorted(addresses, key=addresses.get) if name[-1].isdigit()]
        descriptions = []
        for start in range(0, len(atoms), ATOM_COUNT):
            [section] = {section for section, _ in atoms[start : start + ATOM_COUNT]}
            indexes = [int(index) for _, index in atoms[start : start + ATOM_COUNT]]
            similar_count = sum((left - right) % PATTERN_COUNT == 0 for left, right in pairwise(indexes))
            assert similar_count > PATTERN_COUNT // 2 or indexes == sorted(indexes)
            descriptions.append(section + "+" * bool(similar_count))
        return " ".join(descriptions)

    assert link_and_describe("__TEXT*") == "first second third"
    assert link_and_describe("__DATA__s*") == "second+ first third"
    assert link_and_describe("*first=2", "*second=1", "*third") == "third+ second+ first+"
    assert link_and_describe("*third", "*second") == "second+ third+ first"  # equal priorities are ordered by glob
    # The last match prevails, unless an earlier one has a match priority, and the lowest match priority prevails.
    assert link_and_describe("*third=0", "*second=1", "*ird=2") == "second+ third+ first"
    assert link_and_describe("*third=0=5", "*second=1", "*ird=2") == "third+ second+ first"
    assert link_and_describe("*third=0=5", "*second=1", "*ird=2=4") == "second+ third+ first"
