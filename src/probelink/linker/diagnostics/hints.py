"""Explains why a symbol is undefined. A hint states only what the inputs show, and the most specific one is chosen."""

import os
lazy from collections.abc import Iterator

from probelink.files import get_stem
from probelink.formats.binary import ELF_MAGIC
from probelink.formats.macho.records import MACH_HEADER
from probelink.formats.macho.universal import get_architecture_name
from probelink.linker.diagnostics.conventions import explain_compiler_symbol, explain_missing_runtime
from probelink.linker.diagnostics.definitions import HIDDEN, LOCAL, UNINDEXED, VISIBLE, Definition, DefinitionIndex
from probelink.linker.diagnostics.source_names import SourceName, is_typing_error
from probelink.linker.diagnostics.unused_libraries import UnusedLibraries, list_exports
from probelink.linker.model.tables import FROM_BITCODE
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import SymbolId

MIN_MISSPELLED_LENGTH = 4  # shorter names resemble each other by chance
HIDE_DIRECTIVE_PREFIX = b"$ld$hide$"


class HintFinder:
    def __init__(self, ctx: LinkContext, symbols: list[SymbolId], skipped_paths: list[str]) -> None:
        """`skipped_paths` are the inputs that the link has skipped because they are for another architecture."""
        self.ctx, self.index = ctx, DefinitionIndex(ctx, symbols)
        libraries = UnusedLibraries(ctx, [*map(ctx.get_symbol_name, symbols)])
        self.other_architectures = libraries.search_other_architectures(skipped_paths, ctx.files)
        self.unused_libraries = libraries.search_library_directories()
        self.hiding_dylibs, self.elf_archives = find_hiding_dylibs(ctx), find_elf_archives(ctx)
        self.library_names = {os.path.basename(file.path) for file in ctx.files if file.archive or file.is_dylib}
        self.library_names |= {os.path.basename(dylib.install_name) for dylib in ctx.dylibs[1:]}

    def find_hint(self, symbol: SymbolId) -> str:
        """Return the hint for the undefined `symbol`, or "" if the inputs show no cause."""
        return next(filter(None, self.iterate_hints(symbol)), "")

    def iterate_hints(self, symbol: SymbolId) -> Iterator[str]:
        """Yield the hint of each kind, or "" if it does not apply, from the most certain to the least."""
        name, definitions = SourceName(self.ctx.get_symbol_name(symbol)), self.index.find_definitions(symbol)
        namesakes = [other for other in definitions if other.name.symbol_name == name.symbol_name]
        visible = [other for other in definitions if other.scope == VISIBLE and other not in namesakes]
        hidden = [other for other in definitions if other.scope in (LOCAL, HIDDEN)]
        # A reference could have used a local symbol of its own object, if their names had matched.
        referring_object = self.ctx.tables.input_symbols.object[self.ctx.tables.symbols.input_symbol[symbol]]
        visible += [other for other in hidden if other.obj and other.obj == referring_object]
        yield from (self.explain_unloaded_member(other) for other in namesakes if other.scope == UNINDEXED)
        yield self.explain_unused_definition(name.symbol_name)
        yield from (self.explain_local(name, other) for other in hidden if is_same_declaration(name, other.name))
        yield self.explain_stale_index(symbol)
        yield explain_missing_runtime(name, self.library_names)
        yield from (self.explain_signature(name, other) for other in visible if other.name.base == name.base)
        yield from (self.explain_linkage(name, other) for other in visible if other.name.base == name.base)
        yield from (self.explain_scope(name, other) for other in visible)
        yield explain_compiler_symbol(name, [other.name for other in visible])
        yield from (self.explain_spelling(name, other) for other in visible)
        if name.symbol_name == "_main" == self.ctx.options.entry_name:
            yield "an executable needs a main function; to link a library or a plug-in, pass -dylib or -bundle"
        if name.is_template_instance:
            yield "a template must be defined where it is used, unless a linked file instantiates or specializes it"

    def format_definition(self, definition: Definition) -> str:
        return f"{definition.format_origin(self.ctx)} defines {self.ctx.maybe_demangle(definition.name.symbol_name)}"

    # Definitions of the symbol that the link cannot use.

    def explain_unloaded_member(self, definition: Definition) -> str:
        _, cputype, cpusubtype = MACH_HEADER.unpack_from(self.ctx.get_object_data(definition.obj))[:3]
        origin = definition.format_origin(self.ctx)
        if cputype != self.ctx.target.cputype:
            return f"{origin} defines it, but for {get_architecture_name(cputype, cpusubtype)}"
        if not self.ctx.files[self.ctx.tables.objects.file_index[definition.obj]].archive:
            return ""
        return f"{origin} defines it, but the archive's symbol index lacks that entry; run ranlib, or use -force_load"

    def explain_unused_definition(self, symbol_name: str) -> str:
        if path := self.hiding_dylibs.get(os.fsencode(symbol_name)):
            return f"{path} exports it, but a $ld$hide directive hides it for this deployment target"
        if path := self.elf_archives.get(os.fsencode(symbol_name.removeprefix("_"))):
            return f"{path} defines it, but has ELF objects; build that library for the target"
        if symbol_name in self.other_architectures:
            path, architecture = self.other_architectures[symbol_name]
            return f"{path} defines it for {architecture}, but not for {self.ctx.target.name}"
        if path := self.unused_libraries.get(symbol_name):
            return f"{path} defines it, but {self.explain_unused_library(path)}"
        return ""

    def explain_unused_library(self, path: str) -> str:
        for file in self.ctx.files:
            if (file.archive or file.is_dylib) and get_stem(file.path) == get_stem(path):
                return f"the link uses {file.path} instead"
        base_path, suffix = os.path.splitext(path)
        if suffix == ".a" and (os.path.exists(f"{base_path}.dylib") or os.path.exists(f"{base_path}.tbd")):
            return "is not an input of the link; add its path, because -l selects the dylib beside it"
        return f"is not an input of the link; add -l{os.path.basename(base_path).removeprefix('lib')}"

    def explain_local(self, name: SourceName, definition: Definition) -> str:
        origin = definition.format_origin(self.ctx)
        is_same_text = name.text == definition.name.text or name.signature == definition.name.signature
        subject = f"{origin} defines it" if is_same_text else self.format_definition(definition)
        if definition.scope == HIDDEN and definition.obj:
            return f"{subject}, but it is hidden, so a link with -r has made it local"
        if definition.scope == HIDDEN:
            return f"{subject}, but does not export it: it has hidden visibility, or an export list omits it"
        if "(anonymous namespace)" in definition.name.text:
            return f"{subject}, but in an anonymous namespace"
        return f"{subject}, but as a local (static) symbol, which other files cannot refer to"

    def explain_stale_index(self, symbol: SymbolId) -> str:
        member = self.ctx.tables.symbols.lazy_member[symbol]
        objects = self.ctx.tables.objects
        if not member or objects.fetched_by[member] != symbol or objects.flags[member] & FROM_BITCODE:
            return ""
        return f"the archive's symbol index lists it for {self.ctx.get_object_name(member)}, which lacks it; run ranlib"

    # Definitions of another symbol that may be meant.

    def explain_signature(self, name: SourceName, definition: Definition) -> str:
        other = definition.name
        if not name.is_mangled and not other.is_mangled:
            return f"{self.format_definition(definition)}, which differs in the leading underscore"
        if not name.is_mangled or not other.is_mangled:
            return ""
        if name.text == other.text:
            origin = definition.format_origin(self.ctx)
            return f"{origin} defines {other.symbol_name}, which demangles alike, but not {name.symbol_name}"
        differences = {
            "is from another build of the crate": name.is_rust and other.is_rust,
            "is a function": other.parameters and not name.parameters,
            "is not a function": name.parameters and not other.parameters,
            "has other parameters": name.parameters != other.parameters,
            "has other qualifiers": name.qualifiers != other.qualifiers,
            "has another ABI tag": name.abi_tags != other.abi_tags,
        }
        difference = next((text for text, applies in differences.items() if applies), "")
        return difference and f"{self.format_definition(definition)}, which {difference}"

    def explain_linkage(self, name: SourceName, definition: Definition) -> str:
        subject = self.format_definition(definition)
        if name.parameters and not definition.name.is_mangled:
            return f'{subject} with C linkage; to call that from C++, declare it extern "C"'
        if definition.name.parameters and not name.is_mangled:
            return f'{subject} with C++ linkage; to call that from C, declare it extern "C"'
        return ""

    def explain_scope(self, name: SourceName, definition: Definition) -> str:
        """Explain a definition whose name lacks outer scopes that `name` has, or has more."""
        other = definition.name
        is_nested = name.base.endswith(f"::{other.base}") or other.base.endswith(f"::{name.base}")
        is_comparable = name.parameters == other.parameters and (name.parameters or name.is_mangled == other.is_mangled)
        if not is_nested or not is_comparable:
            return ""
        return f"{self.format_definition(definition)}, which is in another namespace or class"

    def explain_spelling(self, name: SourceName, definition: Definition) -> str:
        other = definition.name
        is_comparable = name.signature[1:] == other.signature[1:] and name.is_mangled == other.is_mangled
        is_long = max(len(base.rpartition("::")[2]) for base in (name.base, other.base)) >= MIN_MISSPELLED_LENGTH
        if not is_comparable or not is_typing_error(name.base, other.base):
            return ""
        if not is_long and name.base.lower() != other.base.lower():
            return ""
        return f"{self.format_definition(definition)}, which has a similar name"


def is_same_declaration(name: SourceName, local_name: SourceName) -> bool:
    """Return whether `local_name` would be `name` if it had external linkage, in C or in C++."""
    return (
        name.symbol_name == local_name.symbol_name
        or (local_name.is_mangled and name.signature == local_name.signature)
        or (name.is_mangled and not local_name.is_mangled and name.base == local_name.base)
    )


def find_elf_archives(ctx: LinkContext) -> dict[bytes, str]:
    """Return the path of the archive for each name in the index of an archive whose first member is an ELF object."""
    paths: dict[bytes, str] = {}
    view = ctx.input_space.view
    for file in ctx.files:
        has_member = (archive := file.archive) and archive.index_word_size and archive.members.count > 1
        if archive and has_member and view[archive.members.data_offset[1] :][: len(ELF_MAGIC)] == ELF_MAGIC:
            paths |= dict.fromkeys(bytes(view[archive.strings_start : archive.strings_end]).split(b"\0"), file.path)
    return paths


def find_hiding_dylibs(ctx: LinkContext) -> dict[bytes, str]:
    """Return the path of the dylib for each name that a dylib both exports and mentions in a `$ld$hide` directive."""
    paths: dict[bytes, str] = {}
    for dylib in ctx.dylibs[1:]:
        if dylib.interface and HIDE_DIRECTIVE_PREFIX in dylib.interface.exports:
            names = set(list_exports(dylib.interface).split(b"\0"))
            directives = [name for name in names if name.startswith(HIDE_DIRECTIVE_PREFIX)]
            hidden_names = {name.removeprefix(HIDE_DIRECTIVE_PREFIX).partition(b"$")[2] for name in directives}
            paths |= dict.fromkeys(hidden_names & names, dylib.path)
    return paths
