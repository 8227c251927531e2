"""Resolves binds to symbol definitions, following dyld's lookup rules."""

from typing import NamedTuple

from testkit.loader.sdk import load_system_symbols

_UNIMPLEMENTED_SYMBOL_STRIDE = 16


class Definition(NamedTuple):
    address: int
    is_weak: bool = False


class LibSystem:
    """The exports of libSystem. A symbol that `machine` does not implement resolves to a unique unmapped address."""

    def __init__(self, machine):
        self._machine = machine
        self.unimplemented_symbols = {}  # Maps each placeholder address to its symbol name.

    def find_symbol(self, symbol):
        # A variant such as stat$INODE64 has the behavior that the unsuffixed symbol has on arm64.
        if address := self._machine.symbol_addresses.get(symbol.partition("$")[0]):
            return Definition(address)
        if symbol not in load_system_symbols(self._machine.arch):
            return None
        address = self._machine.unmapped_region_start + _UNIMPLEMENTED_SYMBOL_STRIDE * len(self.unimplemented_symbols)
        self.unimplemented_symbols[address] = symbol
        return Definition(address)


class SymbolResolver:
    """Looks up symbols in libSystem and in `mappings`, which is in load order and starts with the executable."""

    def __init__(self, machine, mappings):
        self.libsystem = LibSystem(machine)
        self._mappings = mappings

    def resolve_bind(self, mapping, bind):
        """Return the pointer value for `bind`, which belongs to the image of `mapping`."""
        if definition := self._find_definition(mapping, bind.library, bind.symbol):
            return definition.address + bind.addend
        if bind.is_weak_import:
            return bind.addend
        raise mapping.image.create_error(f"symbol not found: {bind.symbol}, expected in {bind.library}")

    def _find_definition(self, mapping, library_name, symbol):
        match library_name:
            case "flat-namespace":
                return self.find_in_flat_namespace(symbol)
            case "weak":
                return self.find_coalesced_definition(symbol) or self.find_export(mapping, symbol)
            case "this-image":
                return self.find_export(mapping, symbol)
            case "main-executable":
                return self.find_export(self._mappings[0], symbol)
        return self.find_export(_find_dependency(mapping, library_name), symbol)

    def find_in_flat_namespace(self, symbol):
        return self._find_first_export([*self._mappings, self.libsystem], symbol)

    def find_coalesced_definition(self, symbol):
        """Return the first strong definition of `symbol` in the MH_WEAK_DEFINES images, or else the first weak one."""
        definitions = (
            self.find_export(mapping, symbol)
            for mapping in self._mappings
            if "WEAK_DEFINES" in mapping.image.flags and symbol in mapping.image.exports
        )
        return min(filter(None, definitions), key=lambda definition: definition.is_weak, default=None)

    def find_export(self, library, symbol, visited=()):
        """Return the Definition of `symbol` that `library` exports or re-exports, or None.

        `library` is None for a missing weak dylib. `visited` holds the enclosing lookups, to stop re-export cycles.
        """
        if library is None or (library, symbol) in visited:
            return None
        if library is self.libsystem:
            return self._find_unwinder_symbol(symbol) or self.libsystem.find_symbol(symbol)
        visited = (*visited, (library, symbol))
        if not (export := library.image.exports.get(symbol)):
            return self._find_first_export(_list_reexported_libraries(library), symbol, visited)
        if export.source_library:
            return self.find_export(_find_dependency(library, export.source_library), export.source_name, visited)
        if "resolver" in export.flags:
            raise library.image.create_error(f"{symbol} has a resolver function, which the loader does not support")
        slide = 0 if "absolute" in export.flags else library.slide
        return Definition(export.address + slide, "weak" in export.flags)

    def _find_first_export(self, libraries, symbol, visited=()):
        return next(filter(None, (self.find_export(library, symbol, visited) for library in libraries)), None)

    def _find_unwinder_symbol(self, symbol):
        """Look up an unwinder symbol in the loaded images: the C++ runtime defines it instead of libSystem."""
        if symbol.startswith(("__Unwind_", "_unw_")):
            for mapping in self._mappings:
                if symbol in mapping.image.exports:
                    return self.find_export(mapping, symbol)
        return None


def _find_dependency(mapping, short_name):
    """Return the library that llvm-objdump's tables for `mapping` name `short_name`."""
    pairs = zip(mapping.image.dependencies, mapping.libraries, strict=True)
    libraries = {library for dependency, library in pairs if dependency.short_name == short_name}
    if len(libraries) != 1:
        raise mapping.image.create_error(f"expected one dylib with the short name {short_name}, found {len(libraries)}")
    return libraries.pop()


def _list_reexported_libraries(mapping):
    pairs = zip(mapping.image.dependencies, mapping.libraries, strict=True)
    return [library for dependency, library in pairs if dependency.command == "LC_REEXPORT_DYLIB"]
