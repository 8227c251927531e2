"""Defines the aliases that N_INDR symbols and -alias options declare."""

from probelink.errors import ProbelinkError
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_input_symbols, select_symbols
from probelink.linker.model.tables import (
    ABSOLUTE,
    ALIAS,
    COMMON,
    DEAD_STRIP_ROOT,
    DEFINED,
    DUPLICATE,
    IMPORTED,
    PRIVATE_EXTERN,
    THUMB,
    WEAK_DEFINITION,
)
from probelink.linker.symbols.definitions import read_nlist, replace_in_symbol_lists
lazy from probelink.linker.model.ids import InputSymbolId, SymbolId


@timed_pass
def define_aliases(ctx: LinkContext) -> dict[SymbolId, SymbolId]:
    """Resolve each alias to the definition at the end of its chain. Return a map from aliases to imported symbols."""
    indirect_symbols = select_symbols(ctx.tables, ALIAS)
    target_symbols = ctx.intern_symbols([read_alias_target_name(ctx, alias) for alias in indirect_symbols])
    targets = dict(zip(indirect_symbols, target_symbols, strict=True))
    if targets:
        coalesce_weak_aliases(ctx, targets)
    targets |= declare_command_line_aliases(ctx, targets)
    symbols = ctx.tables.symbols
    import_aliases: dict[SymbolId, SymbolId] = {}
    for alias, target in resolve_chains(targets).items():
        if symbols.kind[target] == IMPORTED:  # the alias is treated as a definition until the exports are computed
            symbols.kind[alias], import_aliases[alias] = ABSOLUTE, target
        else:
            copy_definition(ctx, alias, target)
    return import_aliases


def is_weak_definition(ctx: LinkContext, symbol: SymbolId) -> bool:
    return ctx.tables.symbols.kind[symbol] == DEFINED and ctx.tables.symbols.flags[symbol] & WEAK_DEFINITION != 0


def coalesce_weak_aliases(ctx: LinkContext, targets: dict[SymbolId, SymbolId]) -> None:
    """Allow several aliases of one name if their targets are weak definitions, which makes the aliases weak too."""
    input_symbols = ctx.tables.input_symbols
    rows = [row for row in select_input_symbols(ctx.tables, DUPLICATE) if input_symbols.kind[row] == ALIAS]
    for row, target in zip(rows, ctx.intern_symbols([read_target_name(ctx, row) for row in rows]), strict=True):
        if is_weak_definition(ctx, target) and is_weak_definition(ctx, targets.get(input_symbols.symbol[row], 0)):
            input_symbols.flags[row] &= ~DUPLICATE


def resolve_chains(targets: dict[SymbolId, SymbolId]) -> dict[SymbolId, SymbolId]:
    """Map each alias in `targets` to the end of its chain. If the chain has a cycle, that is an alias in the cycle."""
    chain_ends: dict[SymbolId, SymbolId] = {}
    for symbol in targets:
        chain: dict[SymbolId, None] = {}
        while symbol in targets and symbol not in chain_ends and symbol not in chain:
            chain[symbol] = None
            symbol = targets[symbol]
        chain_ends |= dict.fromkeys(chain, chain_ends.get(symbol, symbol))
    return chain_ends


def read_alias_target_name(ctx: LinkContext, alias: SymbolId) -> str:
    return read_target_name(ctx, ctx.tables.symbols.input_symbol[alias])


def read_target_name(ctx: LinkContext, input_symbol: InputSymbolId) -> str:
    """Return the name that the N_INDR `input_symbol` refers to. Its n_value is an offset into the string table."""
    obj, _, _, n_value = read_nlist(ctx, input_symbol)
    start, end = ctx.tables.objects.string_table_start[obj] + n_value, ctx.tables.objects.string_table_end[obj]
    if start >= end or (end := ctx.input_space.pages.find(b"\0", start, end)) < 0:
        raise ProbelinkError(
            f"{ctx.get_object_name(obj)}: N_INDR symbol {ctx.get_input_symbol_name(input_symbol)}: "
            f"n_value {n_value} is not the offset of a string in the string table"
        )
    return ctx.read_string(start, end - start)


def declare_command_line_aliases(
    ctx: LinkContext, indirect_targets: dict[SymbolId, SymbolId]
) -> dict[SymbolId, SymbolId]:
    """Mark the new name in each -alias option as an ALIAS, and return a map from each alias to its target.

    An option overrides a weak definition, or an N_INDR symbol whose entry in `indirect_targets` is one.
    """
    symbols, targets = ctx.tables.symbols, {}
    alias_names = {alias_name for _, alias_name in ctx.options.aliases}
    target_symbols = ctx.intern_symbols([target_name for target_name, _ in ctx.options.aliases])
    alias_symbols = ctx.intern_symbols([alias_name for _, alias_name in ctx.options.aliases])
    for (target_name, alias_name), target, alias in zip(
        ctx.options.aliases, target_symbols, alias_symbols, strict=True
    ):
        option = f"-alias {target_name} {alias_name}"
        if target == alias:
            ctx.warn(f"{option} has no effect: the two names are the same")
        elif symbols.kind[target] < IMPORTED and target_name not in alias_names:
            ctx.warn(f"{option} has no effect: {target_name} is undefined")
        elif symbols.kind[alias] >= COMMON and not symbols.flags[indirect_targets.get(alias, alias)] & WEAK_DEFINITION:
            raise ProbelinkError(f"{option}: {alias_name} is already defined")
        else:
            symbols.flags[alias] = symbols.flags[alias] & ~(WEAK_DEFINITION | PRIVATE_EXTERN | THUMB) | DEAD_STRIP_ROOT
            symbols.kind[alias], targets[alias] = ALIAS, target
    replace_in_symbol_lists(ctx, dict.fromkeys(targets, 0))  # removes the weak definitions that the aliases override
    return targets


def copy_definition(ctx: LinkContext, alias: SymbolId, target: SymbolId) -> None:
    symbols = ctx.tables.symbols
    if symbols.kind[target] not in (DEFINED, ABSOLUTE):
        raise ProbelinkError(format_unresolved_alias(ctx, alias, target))
    symbols.kind[alias], symbols.atom[alias] = symbols.kind[target], symbols.atom[target]
    symbols.offset[alias] = symbols.offset[target]
    symbols.flags[alias] |= symbols.flags[target] & (THUMB | WEAK_DEFINITION)
    symbols.next_in_atom[alias], symbols.next_in_atom[target] = symbols.next_in_atom[target], alias


def format_unresolved_alias(ctx: LinkContext, alias: SymbolId, target: SymbolId) -> str:
    symbols, input_symbols = ctx.tables.symbols, ctx.tables.input_symbols
    input_symbol = symbols.input_symbol[alias]
    source = (
        ctx.get_object_name(input_symbols.object[input_symbol])
        if input_symbols.kind[input_symbol] == ALIAS
        else "-alias"
    )
    cause = "part of a cycle of aliases" if symbols.kind[target] == ALIAS else "undefined"
    alias_name, target_name = ctx.get_symbol_name(alias), ctx.get_symbol_name(target)
    return f"{source}: cannot make {alias_name} an alias of {target_name}, which is {cause}"
