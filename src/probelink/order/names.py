"""Matches a profile's function names to symbols by their root: the part of a name that is stable across builds."""

lazy from collections.abc import Iterable

MERGED_SUFFIX = ".Tgm"  # appended by LLVM's global function merging to the merged function
HASH_SUFFIXES = (".llvm.", ".__uniq.")  # each is followed by a build-specific hash


def get_symbol_root(symbol: str) -> str:
    """Return `symbol` without its build-specific suffixes."""
    if "." not in symbol:  # each suffix starts with a period
        return symbol
    symbol = symbol.removesuffix(MERGED_SUFFIX)
    for suffix in HASH_SUFFIXES:
        symbol = symbol.rsplit(suffix, 1)[0]
    return symbol


def get_profile_name_root(name: str) -> str:
    """Return the root of `name`, without the `file.c;` prefix of a local function (`file.c:` in LLVM 17)."""
    if ";" in name:
        name = name.rpartition(";")[2]
    elif ":" in (prefix := name.partition("[")[0]):  # a colon in brackets is part of an Objective-C selector
        name = name[prefix.rindex(":") + 1 :]
    return get_symbol_root(name)


def strip_macho_prefix(symbol: str) -> str:
    """Return the IR name of the Mach-O `symbol`, which lacks the `_` or linker-private `l_` prefix."""
    return symbol[2:] if symbol.startswith("l_") else symbol.removeprefix("_")


def match_names(names: Iterable[str], symbols: Iterable[tuple[str, int]], *, has_macho_prefix: bool) -> list[list[int]]:
    """Return, for each of a profile's `names`, the sorted nodes that have a symbol with the same root.

    `symbols` contains (symbol name, node) pairs. `has_macho_prefix` is true if the symbol names have Mach-O's prefix.
    """
    nodes_by_ir_name: dict[str, list[int]] = {}
    nodes_by_symbol: dict[str, list[int]] = {}  # also matches a profile whose names include the Mach-O prefix
    for symbol, node in symbols:
        root = get_symbol_root(symbol)
        nodes_by_symbol.setdefault(root, []).append(node)
        if has_macho_prefix:
            nodes_by_ir_name.setdefault(strip_macho_prefix(root), []).append(node)
    roots = map(get_profile_name_root, names)
    return [sorted(set(nodes_by_ir_name.get(root) or nodes_by_symbol.get(root, []))) for root in roots]
