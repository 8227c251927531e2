"""Selects the dylibs that the output loads, and assigns a dylib ordinal to each import."""

import os

from probelink.errors import ProbelinkError
from probelink.files import get_stem
from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.files import DYNAMIC_LOOKUP_DYLIB, LAZY_LOADED, Dylib
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import ALIAS, IMPORTED, REEXPORTED, REFERENCE_FLAGS, STRONG_REFERENCE, WEAK_REFERENCE
from probelink.linker.options.platforms import has_feature
lazy from probelink.formats.macho.releases import requires_linked_dylib
lazy from probelink.linker.bind.weak_imports import (
    check_asserted_weak_imports,
    check_no_weak_imports,
    resolve_weak_mismatches,
)
lazy from probelink.linker.model.ids import SymbolId

MAX_DYLIB_ORDINAL = 253  # n_desc has 8 bits for the ordinal, and the values 0, 254 and 255 are reserved
LIBSYSTEM_INSTALL_NAME = "/usr/lib/libSystem.B.dylib"

type Imports = list[tuple[SymbolId, Dylib]]  # each imported symbol, and the dylib that defines it


@timed_pass
def assign_dylib_ordinals(ctx: LinkContext) -> list[Dylib]:
    """Set `Symbols.dylib_ordinal` for each referenced import, and return the dylibs to load, in ordinal order."""
    options, imports = ctx.options, list_imports(ctx)
    flags = memoryview(ctx.tables.symbols.flags)
    if mismatches := [symbol for symbol, _ in imports if flags[symbol] & REFERENCE_FLAGS == REFERENCE_FLAGS]:
        resolve_weak_mismatches(ctx, mismatches)
    is_live = bytes(memoryview(ctx.tables.symbols.is_used))  # `mark_imports` adds imports that no live atom uses
    mark_imports(ctx, imports)
    if any("assert_weak" in dylib.load_flags for dylib in ctx.dylibs):
        check_asserted_weak_imports(ctx, {symbol: dylib for symbol, dylib in imports if is_live[symbol]})
    loaded_dylibs = assign_load_commands(ctx, DylibUsage(ctx, imports, is_live))
    if not options.flat_namespace:  # in a flat namespace, the symbol table has the ordinal 0
        ordinals = memoryview(ctx.tables.symbols.dylib_ordinal)
        for symbol, dylib in imports:
            ordinals[symbol] = dylib.ordinal
        bind_private_reexports_to_self(ctx, imports, loaded_dylibs)
    if options.no_weak_imports:
        check_no_weak_imports(ctx, [symbol for symbol, _ in imports])
    for symbol, dylib in imports:
        if dylib.deferral == LAZY_LOADED:  # it has no ordinal, so the symbol table cannot list its imports
            ctx.tables.symbols.is_used[symbol] = False
    return loaded_dylibs


def list_imports(ctx: LinkContext) -> Imports:
    input_symbols = memoryview(ctx.tables.symbols.input_symbol)
    dylib_indexes = memoryview(ctx.tables.input_symbols.dylib_index)
    symbols = select_symbols(ctx.tables, IMPORTED, REFERENCE_FLAGS)
    return [(symbol, ctx.dylibs[dylib_indexes[input_symbols[symbol]]]) for symbol in symbols]


def mark_imports(ctx: LinkContext, imports: Imports) -> None:
    """Make the imports from weak dylibs weak references, and set `is_used` for those that the symbol table lists.

    Without -dead_strip, that includes every import from a dylib, even if no relocation refers to it.
    """
    flags, is_used = memoryview(ctx.tables.symbols.flags), memoryview(ctx.tables.symbols.is_used)
    for symbol, dylib in imports:
        if "weak" in dylib.load_flags:
            flags[symbol] = flags[symbol] & ~STRONG_REFERENCE | WEAK_REFERENCE
        if not ctx.options.dead_strip and dylib is not ctx.dylibs[DYNAMIC_LOOKUP_DYLIB]:
            is_used[symbol] = True


class DylibUsage:
    """Summarizes the imports by dylib."""

    def __init__(self, ctx: LinkContext, imports: Imports, is_live: bytes) -> None:
        flags, is_used = memoryview(ctx.tables.symbols.flags), memoryview(ctx.tables.symbols.is_used)
        # The union of the REFERENCE_FLAGS of each dylib's live imports, or else of its other imports. As in ld64,
        # those keep a dylib loaded, except for a library that only a `$ld$previous` directive names.
        self.reference_flags: dict[Dylib, int] = {}
        live_flags: dict[Dylib, int] = {}
        used_dylibs = {dylib for symbol, dylib in imports if is_used[symbol]}
        previous_dylibs: dict[str, Dylib] = {}  # the one that gets the load command, by install name
        for symbol, dylib in imports:
            provider, flag_mask = dylib, REFERENCE_FLAGS
            if dylib.moved_from and is_used[symbol]:
                provider = previous_dylibs.setdefault(dylib.install_name, dylib)
            elif dylib.moved_from:  # A symbol that moved does not make its newer library a strong dependency.
                provider, flag_mask = dylib.moved_from, WEAK_REFERENCE
            merged_flags = live_flags if is_live[symbol] else self.reference_flags
            merged_flags[provider] = merged_flags.get(provider, 0) | flags[symbol] & flag_mask
        self.reference_flags |= live_flags
        # The dylibs whose used symbols were all in other libraries on the deployment target, where they may not exist.
        self.superseded_dylibs = {dylib.moved_from for dylib in used_dylibs} - used_dylibs


def find_reexported_dylibs(ctx: LinkContext) -> set[Dylib]:
    """Return the dylibs that the options re-export, and those on the command line whose umbrella is the output."""
    options = ctx.options
    explicit_dylibs = [dylib for dylib in ctx.dylibs if "explicit" in dylib.load_flags]
    reexported_dylibs = {dylib for dylib in explicit_dylibs if "reexport" in dylib.load_flags}
    if options.filetype == macho.MH_DYLIB and "/" in options.install_name:
        output_name = os.path.basename(options.install_name)
        reexported_dylibs |= {
            dylib for dylib in explicit_dylibs if dylib.interface and dylib.interface.umbrella == output_name
        }
    for option, names, get_key in (
        ("-sub_library", options.sub_libraries, get_stem),
        ("-sub_umbrella", options.sub_umbrellas, get_framework_name),
    ):
        dylibs_by_key = {get_key(dylib.path): dylib for dylib in reversed(explicit_dylibs) if names}
        for name in names:
            if match := dylibs_by_key.get(get_key(name)):
                reexported_dylibs.add(match)
            else:
                ctx.warn(f"{option} {name} matches no dylib on the command line")
    return reexported_dylibs


def get_framework_name(path: str) -> str:
    return os.path.basename(path).removesuffix(".tbd")


def get_load_order(dylib: Dylib) -> tuple[int, str]:
    """Return the sort key of a load command. The order determines that of the initializers and of flat lookups."""
    if "explicit" in dylib.load_flags:
        return 0, ""
    return (2 if dylib.moved_from else 1), dylib.install_name


def assign_load_commands(ctx: LinkContext, usage: DylibUsage) -> list[Dylib]:
    """Set `Dylib.ordinal` and `Dylib.load_command_type`. Return the dylibs to load, one for each install name."""
    reexported_dylibs = find_reexported_dylibs(ctx)
    if deferred_names := [dylib.install_name for dylib in reexported_dylibs if dylib.deferral]:
        raise ProbelinkError(f"{min(deferred_names)} is re-exported, so it can be neither delayed nor loaded lazily")
    # A dylib has no install name if it is the bundle loader.
    candidates = [dylib for dylib in ctx.dylibs if dylib.install_name and dylib.deferral != LAZY_LOADED]
    candidates.sort(key=get_load_order)
    required_dylibs = [dylib for dylib in candidates if dylib in reexported_dylibs or is_required(ctx, dylib, usage)]
    reexported_names = {dylib.install_name for dylib in reexported_dylibs}
    loaded_dylibs: list[Dylib] = []
    ordinals = {"": macho.BIND_SPECIAL_DYLIB_MAIN_EXECUTABLE}
    for dylib in required_dylibs or select_mandatory_dylib(ctx, candidates):
        if dylib.install_name not in ordinals:
            loaded_dylibs.append(dylib)
            ordinals[dylib.install_name] = len(loaded_dylibs)
            dylib.load_command_type = select_load_command_type(
                ctx, dylib, usage.reference_flags.get(dylib, 0), is_reexported=dylib.install_name in reexported_names
            )
    for dylib in ctx.dylibs[1:]:
        dylib.ordinal = ordinals.get(dylib.install_name, dylib.ordinal)
    if ctx.options.filetype == macho.MH_DYLIB and ctx.options.install_name in ordinals:
        ctx.warn(f"the output loads a dylib with its own install name, {ctx.options.install_name}")
    if len(loaded_dylibs) > MAX_DYLIB_ORDINAL and not ctx.options.flat_namespace:
        ctx.warn(
            f"the output loads {len(loaded_dylibs)} dylibs, "
            f"but the symbol table cannot encode a dylib ordinal above {MAX_DYLIB_ORDINAL}"
        )
    return loaded_dylibs


def is_required(ctx: LinkContext, dylib: Dylib, usage: DylibUsage) -> bool:
    """Return whether `dylib` gets a load command. Warn if it is unused and -warn_unused_dylibs is set."""
    assert dylib.interface
    is_explicit = "explicit" in dylib.load_flags
    if "needed" in dylib.load_flags or (is_explicit and dylib.install_name == LIBSYSTEM_INSTALL_NAME):
        return True
    if dylib in usage.superseded_dylibs:
        return False
    if dylib in usage.reference_flags:
        return True
    if not is_explicit or ctx.options.dead_strip_dylibs or dylib.interface.dead_strippable:
        return False
    if ctx.options.warn_unused_dylibs:
        ctx.warn(f"unused dylib: the output imports no symbol from {dylib.path}")
    return True


def select_mandatory_dylib(ctx: LinkContext, candidates: list[Dylib]) -> list[Dylib]:
    """Return the dylibs to load if none is required: one of `candidates` if dyld demands that, and otherwise none."""
    options = ctx.options
    install_name = options.install_name if options.filetype == macho.MH_DYLIB else ""
    if not options.uses_dyld or not requires_linked_dylib(options.platform, options.sdk_version, install_name):
        return []
    if not candidates:
        raise ProbelinkError("the output links no dylib, but dyld requires an LC_LOAD_DYLIB; link with -lSystem")
    return [min(candidates, key=lambda dylib: get_stem(dylib.install_name) != get_stem(LIBSYSTEM_INSTALL_NAME))]


def select_load_command_type(ctx: LinkContext, dylib: Dylib, reference_flags: int, *, is_reexported: bool) -> int:
    """Return the type of the command that loads `dylib`. `reference_flags` is the union of its imports' flags."""
    is_upward = "upward" in dylib.load_flags
    if is_upward and ctx.options.filetype != macho.MH_DYLIB:
        ctx.warn(f"{dylib.path} is not linked as an upward dependency: the output is not a dylib")
        is_upward = False
    if is_upward and not has_feature(ctx.options, "LC_LOAD_UPWARD_DYLIB"):
        ctx.warn(f"{dylib.path} is not linked as an upward dependency: the deployment target does not support that")
        is_upward = False
    is_requested_weak = not dylib.load_flags.isdisjoint(("weak", "assert_weak"))
    is_weak = is_requested_weak or reference_flags == WEAK_REFERENCE
    if not is_reexported and not is_upward:
        return macho.LC_LOAD_WEAK_DYLIB if is_weak else macho.LC_LOAD_DYLIB
    if is_requested_weak:
        ctx.warn(f"{dylib.path} is not linked weakly: it is {'re-exported' if is_reexported else 'upward'}")
    return macho.LC_REEXPORT_DYLIB if is_reexported else macho.LC_LOAD_UPWARD_DYLIB


def bind_private_reexports_to_self(ctx: LinkContext, imports: Imports, loaded_dylibs: list[Dylib]) -> None:
    """If the output re-exports several private dylibs, look up their symbols in the output, so that they can move."""
    private_ordinals = {
        dylib.ordinal
        for dylib in loaded_dylibs
        if dylib.load_command_type == macho.LC_REEXPORT_DYLIB and not dylib.is_public
    }
    if len(private_ordinals) < 2:
        return
    # An entry in the export trie must name the dylib that it re-exports from.
    symbols = ctx.tables.symbols
    alias_targets = {symbols.alias_target[alias] for alias in select_symbols(ctx.tables, ALIAS, REEXPORTED)}
    for symbol, dylib in imports:
        if dylib.ordinal in private_ordinals and not symbols.flags[symbol] & REEXPORTED and symbol not in alias_targets:
            symbols.dylib_ordinal[symbol] = macho.BIND_SPECIAL_DYLIB_SELF
