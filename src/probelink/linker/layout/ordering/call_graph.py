"""--call-graph-profile-sort: orders functions by the call counts in each object's __cg_profile section."""

from struct import Struct
lazy from collections.abc import Iterator

from probelink.errors import ErrorContext, FormatError
from probelink.linker.layout.ordering.queries import get_canonical_atom
from probelink.linker.model.tables import DEFINED
from probelink.order.call_graph import order_by_calls
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.ordering.atom_order import AtomOrder
lazy from probelink.linker.model.ids import AtomId, SectionId, SectionKindId

CG_PROFILE_ENTRY = Struct("<IIQ")  # the symbol table indexes of the caller and the callee, and the call count


def apply_call_graph_order(ctx: LinkContext, atom_order: AtomOrder, profile_kinds: list[SectionKindId]) -> None:
    """Order the remaining functions by the call counts in the input sections whose kind is in `profile_kinds`."""
    tables = ctx.tables

    def can_reorder(atom: AtomId) -> bool:
        is_ordered = atom in atom_order.leading_atoms or atom in atom_order.trailing_atoms
        return not is_ordered and atom_order.is_movable(atom)

    call_counts: dict[tuple[AtomId, AtomId], int] = {}
    for section in range(1, tables.sections.count):
        if tables.sections.kind[section] not in profile_kinds:
            continue
        for caller, callee, call_count in read_call_graph_edges(ctx, section):
            is_same_section = tables.atoms.output_section[caller] == tables.atoms.output_section[callee]
            if is_same_section and can_reorder(caller) and can_reorder(callee):
                call_counts[caller, callee] = call_counts.get((caller, callee), 0) + call_count
    get_atom_size = memoryview(tables.atoms.size).__getitem__
    atom_order.add_leading_atoms(order_by_calls(call_counts, get_atom_size, ctx.target.page_size))


def read_call_graph_edges(ctx: LinkContext, section: SectionId) -> Iterator[tuple[AtomId, AtomId, int]]:
    """Yield the caller, the callee and the call count of each entry in `section`. An import has the null atom."""
    tables = ctx.tables
    obj, start, size = (
        tables.sections.object[section],
        tables.sections.data_offset[section],
        tables.sections.size[section],
    )
    symbol_count = tables.objects.symbol_count[obj]

    def resolve_atom(symbol_index: int) -> AtomId:
        if symbol_index >= symbol_count:
            raise FormatError(f"__cg_profile: symbol index {symbol_index} is out of range (nsyms is {symbol_count})")
        symbol = tables.input_symbols.symbol[tables.objects.first_input_symbol[obj] + symbol_index]
        return get_canonical_atom(tables, tables.symbols.atom[symbol]) if tables.symbols.kind[symbol] == DEFINED else 0

    with ErrorContext(ctx.get_object_name(obj)):
        if size % CG_PROFILE_ENTRY.size:
            raise FormatError(f"__cg_profile: size {size} is not a multiple of the entry size {CG_PROFILE_ENTRY.size}")
        if size and not start:
            raise FormatError(f"__cg_profile: the section has size {size} but no contents in the file")
        entries = CG_PROFILE_ENTRY.iter_unpack(ctx.input_space.view[start : start + size])
        for caller_index, callee_index, call_count in entries:
            yield resolve_atom(caller_index), resolve_atom(callee_index), call_count
