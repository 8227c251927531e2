"""Formats the probes of a file as text, with one line for each probe."""

from functools import cache
lazy from collections.abc import Callable, Iterator

from probelink.formats import pseudo_probes as codec
from probelink.pseudo.probed import KERNEL_SPACE_START, PROBE_TYPE_NAMES
lazy from probelink.pseudo.probed import ProbedFile

type NamesByGuid = dict[int, str | None]


def get_sort_key(address: int | None) -> int:
    """Return the key that sorts a probe by `address`, or last if its address is unknown."""
    return KERNEL_SPACE_START if address is None or address < 0 else address


def format_nodes(table: codec.ProbeTable, format_function: Callable[[int], str]) -> list[str]:
    """Return, for each node of `table`, its inline stack and its function, to which a probe index is appended."""
    labels: list[str] = []
    columns = memoryview(table.guid), memoryview(table.parent), memoryview(table.call_site_index)
    for guid, parent, call_site_index in zip(*(column[: table.node_count] for column in columns), strict=True):
        inline_stack = "" if parent == codec.NO_PARENT else f"{labels[parent]}{call_site_index} @ "
        labels.append(f"{inline_stack}{format_function(guid)}:")
    return labels


def format_probes(file: ProbedFile, names: NamesByGuid) -> Iterator[str]:
    """Return the lines of the probes in `file`, in address order. The columns are read without creating `Probe`s."""

    @cache
    def format_function(guid: int) -> str:
        name = names[guid] or f"{guid:#018x}"
        return name if guid in file.descriptors else f"{name}?"

    rows: list[tuple[int, int, str, int, int]] = []
    for _, table, addresses in file.sections:
        labels = map(format_nodes(table, format_function).__getitem__, memoryview(table.node))
        flags, indexes, discriminators = (
            memoryview(table.flags),
            memoryview(table.index),
            memoryview(table.discriminator),
        )
        # Only `addresses` has no unused capacity, so it determines the number of rows.
        rows += zip(memoryview(addresses), flags, labels, indexes, discriminators, strict=False)
    rows.sort(key=lambda row: get_sort_key(row[0]))
    type_fields = {probe_type: f"{name:<13}" for probe_type, name in PROBE_TYPE_NAMES.items()}
    return (
        f"{('-' if address < 0 else hex(address)).rjust(12)}  {type_fields[flags & codec.TYPE_MASK]}  "
        f"{label}{index}{f'.{discriminator}' if discriminator else ''}\n"
        for address, flags, label, index, discriminator in rows
        if not flags & codec.SENTINEL
    )
