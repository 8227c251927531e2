"""Finds, among all inputs of a link, the definitions whose names are closest to that of each undefined symbol."""

import os
from bisect import bisect_left

from probelink.formats.macho.constants import N_EXT, N_PEXT
from probelink.linker.diagnostics.name_matcher import EQUAL_EXTERNALS, NO_EXTERNALS, SIMILAR_EXTERNALS, NameMatcher
from probelink.linker.diagnostics.source_names import SourceName
from probelink.linker.model.source_locator import prefix_source_location
from probelink.linker.model.tables import FROM_BITCODE, IMPORTED, LAZY, LOADED, NOT_IN_SYMTAB
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import ObjectId, SymbolId

NEIGHBOR_COUNT = 6  # how many names are examined on each side of a name, among those that have one identifier
MAX_SIMILAR_IDENTIFIERS = 8
ANONYMOUS_NAMESPACE = b"12_GLOBAL__N_1"
NAME_PREFIX_CHARACTERS = b"_ZNKVROL"

# Definition.scope
VISIBLE = "visible"  # a reference with this name would have been resolved
LOCAL = "local"
HIDDEN = "hidden"  # a private extern that an earlier link has made local
UNINDEXED = "unindexed"  # an external symbol of an archive member that was not loaded

type Origin = tuple[str, SymbolId, ObjectId, str, int]  # the arguments of Definition after its name


class Definition:
    """A definition, which is `symbol` if that is not 0, or else is at `address` in `obj` or in the dylib at `path`."""

    def __init__(self, name: bytes, scope: str, symbol: SymbolId, obj: ObjectId, path: str, address: int) -> None:
        self.name, self.scope = SourceName(os.fsdecode(name)), scope
        self.symbol, self.obj, self.path, self.address = symbol, obj, path, address

    def format_origin(self, ctx: LinkContext) -> str:
        """Return the file that has the definition, preceded by its source location if that is known."""
        symbols, locator = ctx.tables.symbols, ctx.get_source_locator()
        if self.obj:
            source_location = locator.locate_symbol(self.obj, os.fsencode(self.name.symbol_name), self.address)
            return prefix_source_location(source_location, ctx.get_object_name(self.obj))
        if not self.symbol:
            return self.path
        if symbols.kind[self.symbol] == LAZY:
            return ctx.get_object_name(symbols.lazy_member[self.symbol])
        row = symbols.input_symbol[self.symbol]
        if symbols.kind[self.symbol] == IMPORTED:
            return ctx.dylibs[ctx.tables.input_symbols.dylib_index[row]].path
        object_name = ctx.get_object_name(ctx.tables.input_symbols.object[row])
        return prefix_source_location(locator.locate_definition(row), object_name)


class DefinitionIndex:
    """The definitions that resemble `undefined_symbols`, by identifier, as `name_matcher.py` defines it."""

    def __init__(self, ctx: LinkContext, undefined_symbols: list[SymbolId]) -> None:
        self.ctx, self.matcher = ctx, NameMatcher(ctx.tables)
        self.identifiers = {symbol: self.matcher.add_undefined_symbol(symbol) for symbol in undefined_symbols}
        self.origins: dict[bytes, dict[bytes, Origin]] = {}  # by identifier and name; the first definition is kept
        self.sorted_names: dict[bytes, list[bytes]] = {}  # by identifier
        self.add_symbols(set(undefined_symbols))
        self.add_object_symbols()
        self.add_dylib_symbols()
        self.identifiers_by_deletion: dict[bytes, list[bytes]] = {}
        for identifier in self.origins:
            for deletion in list_deletions(identifier):
                if len(identifiers := self.identifiers_by_deletion.setdefault(deletion, [])) < MAX_SIMILAR_IDENTIFIERS:
                    identifiers.append(identifier)

    def add_definition(self, identifier: bytes, name: bytes, origin: Origin) -> None:
        self.origins.setdefault(identifier, {}).setdefault(name, origin)

    def add_symbols(self, undefined_symbols: set[SymbolId]) -> None:
        symbols, input_symbols = self.ctx.tables.symbols, self.ctx.tables.input_symbols
        kinds, flags, rows = memoryview(symbols.kind), memoryview(symbols.flags), memoryview(symbols.input_symbol)
        for identifier, name, symbol in self.matcher.search_symbols():
            is_dynamic_lookup = kinds[symbol] == IMPORTED and not input_symbols.dylib_index[rows[symbol]]
            if not (is_dynamic_lookup or flags[symbol] & NOT_IN_SYMTAB or symbol in undefined_symbols):
                self.add_definition(identifier, name, (VISIBLE, symbol, 0, "", 0))

    def add_object_symbols(self) -> None:
        """Add the local symbols of all objects, and the external ones that symbol resolution does not have.

        Those are in members that were not loaded, and in bitcode, of which LTO has removed or internalized some.
        """
        objects = self.ctx.tables.objects
        starts, sizes = memoryview(objects.start), memoryview(objects.size)
        states, flags = memoryview(objects.state), memoryview(objects.flags)
        for obj in range(1, objects.count):
            externals, external_scope = NO_EXTERNALS, VISIBLE
            if flags[obj] & FROM_BITCODE and states[obj] == LOADED:
                externals = SIMILAR_EXTERNALS
            elif states[obj] != LOADED:
                externals, external_scope = EQUAL_EXTERNALS, UNINDEXED
            for identifier, name, n_type, n_value in self.matcher.search_image(starts[obj], sizes[obj], externals):
                scope = external_scope if n_type & N_EXT else get_local_scope(n_type)
                self.add_definition(identifier, name, (scope, 0, obj, "", n_value))

    def add_dylib_symbols(self) -> None:
        for file in self.ctx.files:
            if file.is_dylib:
                for identifier, name, n_type, _ in self.matcher.search_image(file.start, file.size, NO_EXTERNALS):
                    self.add_definition(identifier, name, (get_local_scope(n_type), 0, 0, file.path, 0))

    def find_definitions(self, symbol: SymbolId) -> list[Definition]:
        """Return a bounded number of definitions that resemble the undefined `symbol`, the closest first."""
        name, identifier = os.fsencode(self.ctx.get_symbol_name(symbol)), self.identifiers[symbol]
        key, deletions = identifier.lower(), list_deletions(identifier.lower())
        similar_keys = [other for deletion in deletions for other in self.identifiers_by_deletion.get(deletion, ())]
        definitions = []
        for other_key in list(dict.fromkeys([key, *similar_keys]))[:MAX_SIMILAR_IDENTIFIERS]:
            # The last two probes find the C name and the global C++ names that have the identifier.
            probes = (name, b"%d%s" % (len(identifier), identifier), identifier) if other_key == key else (name,)
            names = [neighbor for probe in probes for neighbor in self.list_neighbors(other_key, probe)]
            definitions += [Definition(other, *self.origins[other_key][other]) for other in dict.fromkeys(names)]
        sort_key = get_sort_key(name)
        return sorted(definitions, key=lambda other: -count_common_prefix(sort_key, other.name.symbol_name))

    def list_neighbors(self, identifier: bytes, name: bytes) -> list[bytes]:
        """Return the names with `identifier` that have the longest prefixes in common with `name`."""
        if identifier not in self.sorted_names:
            self.sorted_names[identifier] = sorted(self.origins.get(identifier, ()), key=get_sort_key)
        names = self.sorted_names[identifier]
        index = bisect_left(names, get_sort_key(name), key=get_sort_key)
        exact_match = [name] if name in self.origins.get(identifier, ()) else []
        return exact_match + names[max(index - NEIGHBOR_COUNT, 0) : index + NEIGHBOR_COUNT]


def get_local_scope(n_type: int) -> str:
    return HIDDEN if n_type & N_PEXT else LOCAL


def list_deletions(identifier: bytes) -> list[bytes]:
    """Return `identifier`, and each string that results from deleting one of its characters."""
    return [identifier, *(identifier[:index] + identifier[index + 1 :] for index in range(len(identifier)))]


def get_sort_key(name: bytes) -> bytes:
    """Return `name` without the qualifiers and the linkage that precede its scope, so that overloads are adjacent."""
    return name.replace(ANONYMOUS_NAMESPACE, b"").lstrip(NAME_PREFIX_CHARACTERS)


def count_common_prefix(sort_key: bytes, name: str) -> int:
    other_key = get_sort_key(os.fsencode(name))
    length = min(len(sort_key), len(other_key))
    difference = int.from_bytes(sort_key[:length]) ^ int.from_bytes(other_key[:length])
    return length - (difference.bit_length() + 7) // 8
