"""Emits one copy of the pseudo probe records of each function in the output.

Mach-O has no COMDAT, so one section holds all of an object's records, including those of dead functions and coalesced
weak definitions. An inline tree identifies its symbol by GUID, and its addresses are relative to that symbol, so it
needs no relocations.
"""

lazy from collections.abc import Callable

import cython

from probelink.columns.types import i64
from probelink.errors import ErrorContext
from probelink.formats.guid import compute_guid
from probelink.formats.macho import constants as macho
from probelink.formats.pseudo_probes import (
    DESCRIPTOR_SECTION_NAMES,
    PROBE_SECTION_NAMES,
    ProbeTable,
    decode_descriptors,
    decode_probes,
    encode_descriptors,
    get_symbol_guid,
)
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.accessors import is_code, is_in_output
from probelink.linker.model.ids import AtomId, InputSymbolId, ObjectId, SymbolId
from probelink.linker.model.selection import select_sections
from probelink.linker.model.tables import DEFINED, Tables
from probelink.linker.sections import PSEUDO_PROBE_SEGMENT, find_section_kinds, get_or_create_output_section


@timed_pass
def add_pseudo_probe_sections(ctx: LinkContext) -> None:
    """Add the probe and descriptor sections to the output. `Atoms.state` must be final."""
    merger = ProbeMerger(ctx)
    for obj, contents in list_debug_sections(ctx, PROBE_SECTION_NAMES["macho"]):
        with ErrorContext(ctx.get_object_name(obj)):
            merger.add_trees(obj, contents)
    if merger.trees:
        descriptors = merger.merge_descriptors()
        probes_size = sum([len(encoded_tree) for _, encoded_tree in merger.trees])
        add_output_section(ctx, PROBE_SECTION_NAMES["macho"], probes_size, merger.render_trees)
        add_output_section(ctx, DESCRIPTOR_SECTION_NAMES["macho"], len(descriptors), lambda: descriptors)


@cython.final
@cython.cclass
class ProbeMerger:
    """Collects the inline trees and the descriptors of the functions in the output."""

    ctx: LinkContext
    trees: list[tuple[SymbolId, memoryview]]  # each function's symbol and encoded inline tree
    # By GUID: the object with the function's out-of-line copy, or else the first object that inlines the function.
    defining_objects: dict[int, ObjectId]

    def __init__(self, ctx: LinkContext) -> None:
        self.ctx, self.trees, self.defining_objects = ctx, [], {}

    def add_trees(self, obj: ObjectId, contents: memoryview) -> None:
        """Add the trees in `contents`, a probe section of `obj`, whose functions are in the output."""
        table: ProbeTable = decode_probes(contents)
        symbols_by_guid = find_output_functions(self.ctx.tables, obj)
        node: i64
        for tree in table.list_trees():
            if symbol := symbols_by_guid.get(get_symbol_guid(table, tree.start)):
                self.trees.append((symbol, contents[table.offset[tree.start] : table.offset[tree.stop]]))
                self.defining_objects[table.guid[tree.start]] = obj
                for node in range(tree.start + 1, tree.stop):
                    self.defining_objects.setdefault(table.guid[node], obj)

    def render_trees(self) -> bytes:
        """Return the trees in address order, by which a reader distinguishes static functions with the same name."""
        addresses = memoryview(self.ctx.tables.symbols.address)
        sort_keys = sorted([(addresses[symbol], index) for index, (symbol, _) in enumerate(self.trees)])
        return b"".join([self.trees[index][1] for _, index in sort_keys])

    def merge_descriptors(self) -> bytes:
        """Return the encoded descriptors of the functions in `defining_objects`.

        Copies of a weak definition can have different checksums, so the defining object's descriptor takes precedence.
        """
        descriptors_by_guid: dict[int, tuple[int, int, bytes]] = {}
        for obj, contents in list_debug_sections(self.ctx, DESCRIPTOR_SECTION_NAMES["macho"]):
            with ErrorContext(self.ctx.get_object_name(obj)):
                for descriptor in decode_descriptors(contents):
                    guid = descriptor[0]
                    defining_object = self.defining_objects.get(guid)
                    if defining_object == obj or (defining_object and guid not in descriptors_by_guid):
                        descriptors_by_guid[guid] = descriptor
        return encode_descriptors(list(descriptors_by_guid.values()))


def list_debug_sections(ctx: LinkContext, name: str) -> list[tuple[ObjectId, memoryview]]:
    """Return the object and the contents of each S_ATTR_DEBUG input section called `name`, in any segment."""
    tables: Tables = ctx.tables
    return [
        (
            tables.sections.object[section],
            ctx.input_space.view[tables.sections.data_offset[section] :][: tables.sections.size[section]],
        )
        for section in select_sections(tables, find_section_kinds(ctx, name))
        if tables.sections.data_offset[section]
        and tables.section_kinds.flags[tables.sections.kind[section]] & macho.S_ATTR_DEBUG
    ]


def find_output_functions(tables: Tables, obj: ObjectId) -> dict[int, SymbolId]:
    """Return, by GUID, the symbols of the live or folded functions that `obj` defines.

    A symbol that ICF has moved to a thunk is excluded, because its atom no longer belongs to `obj`.
    """
    symbols_by_guid, input_bytes = {}, memoryview(tables.data)
    first_input_symbol: InputSymbolId = tables.objects.first_input_symbol[obj]
    for input_symbol in range(first_input_symbol, first_input_symbol + tables.objects.symbol_count[obj]):
        symbol: SymbolId = tables.input_symbols.symbol[input_symbol]
        if symbol and tables.symbols.kind[symbol] == DEFINED and is_in_output(tables, symbol):
            atom: AtomId = tables.symbols.atom[symbol]
            if tables.sections.object[tables.atoms.section[atom]] == obj and is_code(tables, atom):
                name_start: i64 = tables.input_symbols.start[input_symbol]
                name = bytes(input_bytes[name_start : name_start + tables.input_symbols.length[input_symbol]])
                symbols_by_guid[compute_guid(name)] = symbol
    return symbols_by_guid


def add_output_section(ctx: LinkContext, name: str, size: int, render: Callable[[], bytes]) -> None:
    flags = macho.S_ATTR_DEBUG | macho.S_ATTR_NO_DEAD_STRIP
    section = get_or_create_output_section(ctx, PSEUDO_PROBE_SEGMENT, name, flags)
    section.size, section.render_contents = size, render
