"""Symbol resolvers: functions marked `.symbol_resolver`, which return the implementation of their symbol.

The symbol is redefined at a stub that jumps through a pointer. That pointer initially refers to a helper, which calls
the resolver once and stores the result in it. Other images bind to the stub as to any other function.
"""

from probelink.columns.arrays import pack_i32s
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import N_SYMBOL_RESOLVER, S_REGULAR
from probelink.linker.arch.resolver_helpers import create_resolver_helper
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.tables import DEFINED
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section
from probelink.linker.symbols.definitions import read_prevailing_nlist, replace_in_symbol_lists
from probelink.linker.synthetic import define_symbol_at_atom, instantiate_template, make_atom_referents
lazy from probelink.linker.model.ids import (
    ObjectId,
    SymbolId,
)


@timed_pass
def create_resolver_stubs(ctx: LinkContext, objects: list[ObjectId]) -> None:
    tables, target = ctx.tables, ctx.target
    if not (symbols := [symbol for obj in objects for symbol in find_resolver_symbols(ctx, obj)]):
        return
    if not (helper_template := create_resolver_helper(target)):
        raise ProbelinkError(f"{ctx.get_object_name(objects[0])}: symbol resolvers are not supported on {target.name}")
    resolvers = pack_i32s([move_definition_to_local_symbol(ctx, symbol) for symbol in symbols])
    replace_in_symbol_lists(ctx, dict(zip(symbols, resolvers, strict=True)))
    data_section = add_synthetic_section(ctx, "__DATA", "__data", S_REGULAR)
    text_section = add_synthetic_section(ctx, "__TEXT", "__text", CODE_FLAGS)
    # The pointers and the helpers refer to each other, so their rows are computed before they are added.
    pointers = make_atom_referents(tables.atoms.count, len(symbols))
    helpers = make_atom_referents(tables.atoms.count + len(symbols), len(symbols))
    instantiate_template(ctx, data_section, target.stub_pointer_template, helpers)
    instantiate_template(ctx, text_section, helper_template, pointers, resolvers)
    stubs = instantiate_template(ctx, text_section, target.stub_template, pointers)
    for symbol, stub in zip(symbols, stubs, strict=True):
        define_symbol_at_atom(tables, symbol, stub, 0)


def find_resolver_symbols(ctx: LinkContext, obj: ObjectId) -> list[SymbolId]:
    """Return the symbols whose prevailing definition is a resolver in `obj`."""
    tables, resolver_symbols = ctx.tables, []
    first_row = tables.objects.first_input_symbol[obj]
    for input_symbol in range(first_row, first_row + tables.objects.symbol_count[obj]):
        symbol = tables.input_symbols.symbol[input_symbol]
        is_definition = tables.symbols.input_symbol[symbol] == input_symbol and tables.symbols.kind[symbol] == DEFINED
        if is_definition and read_prevailing_nlist(ctx, symbol)[1] & N_SYMBOL_RESOLVER:
            resolver_symbols.append(symbol)
    return resolver_symbols


def move_definition_to_local_symbol(ctx: LinkContext, symbol: SymbolId) -> SymbolId:
    """Transfer the definition of `symbol` to a new local symbol, and return the new symbol.

    `symbol` gets a new input symbol. Otherwise the debug map would apply the resolver's DWARF to the stub.
    """
    input_symbols, symbols = ctx.tables.input_symbols, ctx.tables.symbols
    old_row, new_row, local_symbol = symbols.input_symbol[symbol], input_symbols.extend(1), symbols.extend(1)
    for column in input_symbols.start, input_symbols.length, input_symbols.object, input_symbols.symbol:
        column[new_row] = column[old_row]
    for column in symbols.input_symbol, symbols.kind, symbols.atom, symbols.offset:
        column[local_symbol] = column[symbol]
    symbols.input_symbol[symbol] = new_row
    return local_symbol
