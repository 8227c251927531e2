"""Decodes the pseudo probes of a binary, and resolves their addresses."""

import os
from collections import Counter, defaultdict
lazy from collections.abc import Iterator

from probelink.errors import ErrorContext, FormatError
from probelink.formats import pseudo_probes as codec
from probelink.formats.binary import Binary, Function, Section, open_binary
from probelink.formats.guid import compute_guid
from probelink.named_tuples import NamedTuple
lazy from probelink.columns.types import I64s
lazy from probelink.files import StrPath

__all__ = ["Descriptor", "Probe", "ProbedFile"]

PROBE_TYPE_NAMES = {codec.BLOCK: "block", codec.INDIRECT_CALL: "indirect call", codec.DIRECT_CALL: "direct call"}
BUILD_HINTS = {
    "elf": "build it with clang -fpseudo-probe-for-profiling",
    "macho": "build it with -fpseudo-probe-for-profiling, with clang 23 or later, and link it with ld64.probelink",
}
KERNEL_SPACE_START = 1 << 63

type InlineStack = tuple[tuple[int, int], ...]  # the GUID and call probe index of each caller, outermost first
type TreeKey = tuple[int, int]  # the GUIDs of an inline tree's symbol and of its root


class Descriptor(NamedTuple):
    name: str
    checksum: int  # the checksum of the function's control flow graph


class Probe(NamedTuple):
    address: int | None  # None if the symbol of its function is not in the file
    guid: int
    number: int  # the probe index within its function; `index` would shadow the tuple method
    discriminator: int
    type: str
    inline_stack: InlineStack


class ProbeSection(NamedTuple):
    section: Section
    table: codec.ProbeTable
    addresses: I64s  # by probe


class ProbedFile:
    """An ELF or Mach-O executable, library or object file. `architecture` selects a slice of a universal file."""

    def __init__(self, path: StrPath, architecture: str | None = None) -> None:
        self.binary: Binary = open_binary(path, architecture)
        self.symbols_by_guid: dict[int, list[Function]] = {}
        for function in self.binary.functions:
            self.symbols_by_guid.setdefault(compute_guid(os.fsencode(function.name)), []).append(function)
        with ErrorContext(path):
            sections = self.binary.find_sections(codec.PROBE_SECTION_NAMES[self.binary.format])
            if not any(section.data for section in sections):
                raise FormatError(f"the file has no pseudo probes: {BUILD_HINTS[self.binary.format]}")
            self.descriptors = read_descriptors(self.binary)
            self.sections = self.decode_sections(sections)

    def decode_sections(self, sections: list[Section]) -> list[ProbeSection]:
        """Decode the probe `sections`, and compute the address of each probe."""
        tables = [codec.decode_probes(section.data) for section in sections]
        if self.binary.functions and (address := self.binary.functions[-1].address) >= KERNEL_SPACE_START:
            raise FormatError(f"function address {address:#x} is in kernel space: kernel images are not supported")
        symbol_addresses = {guid: symbols[0].address for guid, symbols in self.symbols_by_guid.items()}
        return [
            ProbeSection(section, table, codec.compute_probe_addresses(table, tree_addresses, symbol_addresses))
            for section, table, tree_addresses in zip(
                sections, tables, self.resolve_tree_addresses(tables), strict=True
            )
        ]

    def resolve_tree_addresses(self, tables: list[codec.ProbeTable]) -> list[list[int]]:
        """Return, for each of `tables`, the address of each inline tree's symbol, or NO_ADDRESS."""
        keys_by_table = [
            [(codec.get_symbol_guid(table, tree.start), table.guid[tree.start]) for tree in table.list_trees()]
            for table in tables
        ]
        tree_counts = Counter(key for keys in keys_by_table for key in keys)
        resolved_counts: dict[TreeKey, int] = defaultdict(int)

        def resolve_address(key: TreeKey) -> int:
            symbols = self.symbols_by_guid.get(key[0], [])
            if len(symbols) == 1:
                return symbols[0].address
            # Static functions with the same name can be matched to their trees only by order.
            resolved_counts[key] += 1
            return symbols[resolved_counts[key] - 1].address if len(symbols) == tree_counts[key] else codec.NO_ADDRESS

        return [[resolve_address(key) for key in keys] for keys in keys_by_table]

    def get_linkage_name(self, function: Function) -> str:
        """Return the name of `function` as descriptors store it, which is without Mach-O's underscore prefix."""
        return function.name.removeprefix("_") if self.binary.format == "macho" else function.name

    def find_owner_guid(self, name: str) -> int | None:
        """Return the GUID of the descriptor that matches `name` after removing the fewest `.suffix` components."""
        while name:
            if (guid := compute_guid(os.fsencode(name))) in self.descriptors:
                return guid
            name = name.rpartition(".")[0]
        return None

    def probes(self) -> Iterator[Probe]:
        """Yield every probe except the sentinels, in encoding order."""
        for _, table, addresses in self.sections:
            inline_stacks: list[InlineStack] = []  # by node
            for node in range(table.node_count):
                parent, guid = table.parent[node], table.guid[node]
                stack: InlineStack = ()
                if parent != codec.NO_PARENT:
                    stack = (*inline_stacks[parent], (table.guid[parent], table.call_site_index[node]))
                inline_stacks.append(stack)
                for probe in range(table.first_probe[node], table.first_probe[node + 1]):
                    if not (flags := table.flags[probe]) & codec.SENTINEL:
                        address = addresses[probe] if addresses[probe] >= 0 else None
                        type_name = PROBE_TYPE_NAMES[flags & codec.TYPE_MASK]
                        yield Probe(address, guid, table.index[probe], table.discriminator[probe], type_name, stack)


def read_descriptors(binary: Binary) -> dict[int, Descriptor]:
    """Return the first descriptor of each GUID in `binary`."""
    section_name = codec.DESCRIPTOR_SECTION_NAMES[binary.format]
    descriptors: dict[int, Descriptor] = {}
    for section in binary.find_sections(section_name):
        for guid, checksum, function_name in codec.decode_descriptors(section.data):
            if guid not in descriptors:
                descriptors[guid] = Descriptor(os.fsdecode(function_name), checksum)
    if not descriptors:
        raise FormatError(f"the file has probes but no descriptors: its {section_name} section was removed")
    return descriptors
