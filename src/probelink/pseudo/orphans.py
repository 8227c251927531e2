"""Finds the orphan GUIDs, which have no descriptor, and determines the owning function and the cause of each.

The compiler inserts probes early. A later pass that splits or outlines part of a function gives the part a suffixed
name, and a GUID derived from that name has no descriptor. The part's probe indexes are still the original function's.
"""

import os
import re
from collections import Counter

from probelink.formats.guid import compute_guid
from probelink.named_tuples import NamedTuple
lazy from probelink.pseudo.probed import ProbedFile

__all__ = ["Orphan", "find_orphans"]

CAUSES_BY_SUFFIX = {
    r"\.(resume|destroy|cleanup|noalloc)": "split from a coroutine; clang 21 hashes the suffixed name, 22 does not",
    r"\.cold\.\d+": "outlined by hot/cold splitting: -mllvm -hot-cold-split",
    r"\.\d+(\.[\w.]+)?": "outlined by partial inlining: -mllvm -enable-partial-inlining",
}
UNKNOWN_SUFFIX_CAUSE = "outlined or cloned by a compiler pass that ran after probe insertion"
NO_OWNER_CAUSE = "its descriptor was dropped, or its file was compiled without -fpseudo-probe-for-profiling"
# An outlined function that was inlined at every call site has no symbol, so its name must be guessed.
CANDIDATE_SUFFIXES = [".resume", ".destroy", ".cleanup", ".noalloc"] + [
    suffix for number in range(1, 5) for suffix in (f".cold.{number}", f".{number}", f".{number}.extracted")
]


class Orphan(NamedTuple):
    guid: int
    name: str | None  # the name that hashes to `guid`, if it is known
    owner: int | None  # the GUID of the original function, if it is known
    cause: str
    uses: int  # the number of inline tree nodes that have `guid`


def find_orphans(file: ProbedFile) -> list[Orphan]:
    """Return an Orphan for each GUID in the inline trees of `file` that has no descriptor."""
    guids = (guid for _, table, _ in file.sections for guid in memoryview(table.guid)[: table.node_count])
    use_counts = Counter(guid for guid in guids if guid not in file.descriptors)
    names = recover_names(file, set(use_counts)) if use_counts else {}
    return [classify_orphan(file, guid, names.get(guid), use_count) for guid, use_count in use_counts.items()]


def recover_names(file: ProbedFile, guids: set[int]) -> dict[int, str]:
    """Return the name that hashes to each of `guids`, where a symbol or a suffixed descriptor name matches."""

    def match_names(candidates: list[str]) -> dict[int, str]:
        return {guid: name for name in candidates if (guid := compute_guid(os.fsencode(name))) in guids}

    symbol_names = [file.get_linkage_name(function) for function in file.binary.functions]
    names = match_names(symbol_names + [name.partition(".llvm.")[0] for name in symbol_names if ".llvm." in name])
    for suffix in CANDIDATE_SUFFIXES:
        if len(names) < len(guids):
            names |= match_names([name + suffix for name, _ in file.descriptors.values()])
    return names


def classify_orphan(file: ProbedFile, guid: int, name: str | None, use_count: int) -> Orphan:
    if name is None or (owner := file.find_owner_guid(name)) is None:
        return Orphan(guid, name, None, NO_OWNER_CAUSE, use_count)
    suffix = name.removeprefix(file.descriptors[owner].name)
    causes = (cause for pattern, cause in CAUSES_BY_SUFFIX.items() if re.match(pattern, suffix))
    return Orphan(guid, name, owner, next(causes, UNKNOWN_SUFFIX_CAUSE), use_count)


def replace_orphan_guids(file: ProbedFile, orphans: list[Orphan]) -> None:
    """Replace the GUID of each of `orphans` that has an owner with the owner's GUID, in the tables of `file`."""
    if owners := {orphan.guid: orphan.owner for orphan in orphans if orphan.owner is not None}:
        for _, table, _ in file.sections:
            for node in range(table.node_count):
                table.guid[node] = owners.get(table.guid[node], table.guid[node])


def list_compiler_versions(file: ProbedFile) -> list[str]:
    """Return the clang versions that the `.comment` sections of an ELF `file` record."""
    comments = b"\0".join(section.data for section in file.binary.find_sections(".comment"))
    return sorted({version.decode() for version in re.findall(rb"clang version [0-9.]+", comments)})
