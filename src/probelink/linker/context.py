"""The context of one link: its options, its target and its model."""

import os
lazy from collections.abc import Callable, Iterable, Sequence
lazy from typing import Concatenate

from probelink.columns.threads import ThreadPool, count_available_cores
from probelink.errors import ProbelinkError
from probelink.linker.model.files import Dylib, InputFile
from probelink.linker.model.input_space import InputSpace
from probelink.linker.model.mapped_files import MappedFiles
from probelink.linker.model.segments import OutputSection
from probelink.linker.model.selection import filter_undefined_by_prefix
from probelink.linker.model.symbol_interner import SymbolInterner, count_names
from probelink.linker.model.tables import EXTERNAL, PLACEHOLDER, Tables
lazy from probelink.columns.traced_threads import TracedThreadPool
lazy from probelink.demangle import SWIFT_PREFIXES, demangle_swift_symbol, demangle_symbol
lazy from probelink.linker.arch.targets import Target
lazy from probelink.linker.model.ids import (
    AtomId,
    InputSymbolId,
    ObjectId,
    Referent,
    RelocId,
    SymbolId,
    SymbolIds,
)
lazy from probelink.linker.model.source_locator import SourceLocator, prefix_source_location
lazy from probelink.linker.model.symbol_locator import SymbolLocator
lazy from probelink.linker.options.settings import Options
lazy from probelink.linker.timing import Timer


class LinkContext:
    """The state that every pass shares.

    Passes modify the model (the tables, files, dylibs and output sections), and return everything else.
    """

    def __init__(
        self,
        options: Options,
        target: Target,
        timer: Timer,
        on_warning: Callable[[str], object],
        *,
        can_map_files: bool,
    ) -> None:
        self.options, self.target, self.timer, self.on_warning = options, target, timer, on_warning
        self.input_space, self.mapped_files = InputSpace(can_map_files), MappedFiles()
        # LTO and ordering always use all threads, because they are slow even on small inputs.
        thread_count = min(options.thread_count or count_available_cores(), self.input_space.get_max_thread_count())
        self.threads = self.full_thread_pool = self.create_thread_pool(thread_count)
        self.tables = Tables()
        signs_pointers = target.has_pointer_authentication and (options.uses_dyld or bool(options.chain_starts))
        self.tables.create_tables(self.input_space.view, target.cputype, target.word_size, signs_pointers)
        self.symbol_interner = SymbolInterner(self.tables)
        self.symbol_locator: SymbolLocator | None = None  # created on first use, since most links do not need it
        self.source_locator: SourceLocator | None = None  # also created on first use

        self.files: list[InputFile] = []
        self.bitcode_files: dict[ObjectId, memoryview] = {}  # the bitcode that each placeholder object replaces
        self.loaded_objects: list[ObjectId] = []  # in the order in which their contents are laid out
        self.dylibs = [Dylib("", None)]
        self.section_names: list[tuple[str, str]] = [("", "")]  # the segment and section name of each SectionKindId
        self.output_sections = [OutputSection(0, "", "", 0)]
        self.output_sections_by_name: dict[tuple[str, str], OutputSection] = {}

    @property
    def header_section(self) -> OutputSection:
        """The null output section. It represents the Mach-O header, so after layout its address is the image base."""
        return self.output_sections[0]

    @property
    def reports_warnings(self) -> bool:
        return self.options.fatal_warnings or not self.options.suppress_warnings

    def create_thread_pool(self, thread_count: int) -> ThreadPool:
        is_traced = self.options.time_trace is not None
        return TracedThreadPool(thread_count, self.timer.regions) if is_traced else ThreadPool(thread_count)

    def update_thread_count(self) -> None:
        """Use one thread if the inputs are so small that a pass takes less time than starting a thread."""
        is_serial = self.input_space.is_small() and not self.options.thread_count
        self.threads = self.create_thread_pool(1) if is_serial else self.full_thread_pool

    def release(self) -> None:
        """Break the reference cycles that passes create, so that the link's memory is freed immediately."""
        for instance in (*self.output_sections, self):
            vars(instance).clear()

    def warn(self, message: str) -> None:
        if self.options.fatal_warnings:
            raise ProbelinkError(message)
        if not self.options.suppress_warnings:
            self.on_warning(message)

    def format_errors(self, items: Sequence[int], format_message: Callable[[int], str]) -> list[str]:
        """Return a message for each of `items`, up to the error limit."""
        messages = list(map(format_message, items[: self.options.error_limit or None]))
        if len(messages) < len(items):
            messages.append(f"and {len(items) - len(messages)} more errors; --error-limit=0 shows all")
        return messages

    def report_errors(self, items: Sequence[int], format_message: Callable[[int], str]) -> None:
        """Raise ProbelinkError with a message for each of `items`, up to the error limit. Do nothing if it is empty."""
        if messages := self.format_errors(items, format_message):
            raise ProbelinkError(*messages)

    def add_input_symbols(self, names: bytes, kind: int = PLACEHOLDER, flags: int = 0, dylib_index: int = 0) -> range:
        """Add an external input symbol for each NUL-terminated name in `names`, without interning it."""
        name_count, start = count_names(memoryview(names)), self.input_space.add_bytes(names)
        first_row = self.symbol_interner.add_names(start, len(names), name_count, kind, flags | EXTERNAL, dylib_index)
        return range(first_row, first_row + name_count)

    def intern_symbols(self, names: Iterable[str]) -> list[SymbolId]:
        """Return the external symbol for each of `names`. A name that is new gets a PLACEHOLDER symbol."""
        rows = self.add_input_symbols(os.fsencode("\0".join([*names, ""])))
        self.symbol_interner.intern_pending_symbols(self.threads)
        return memoryview(self.tables.input_symbols.symbol)[rows.start : rows.stop].tolist()

    def intern_symbol(self, name: str) -> SymbolId:
        return self.intern_symbols([name])[0]

    def find_undefined_by_prefix(self, symbols: SymbolIds, *prefixes: str) -> list[SymbolId]:
        """Return those of `symbols` that are still undefined and start with one of `prefixes`, sorted by name."""
        encoded_prefixes = [memoryview(prefix.encode()) for prefix in prefixes]
        matches = [
            symbol for prefix in encoded_prefixes for symbol in filter_undefined_by_prefix(self.tables, symbols, prefix)
        ]
        return sorted(matches, key=self.get_symbol_name)

    def find_objects_with_flag(self, flag: int) -> list[ObjectId]:
        flags = memoryview(self.tables.objects.flags)
        return [obj for obj in self.loaded_objects if flags[obj] & flag]

    def find_symbol_at(self, atom: AtomId, offset: int) -> SymbolId:
        self.symbol_locator = self.symbol_locator or SymbolLocator(self.tables, self.get_symbol_name)
        return self.symbol_locator.find_symbol_at(atom, offset)

    def get_source_locator(self) -> SourceLocator:
        self.source_locator = self.source_locator or SourceLocator(self.tables, self.bitcode_files)
        return self.source_locator

    def read_string(self, start: int, size: int) -> str:
        return os.fsdecode(self.input_space.pages[start : start + size])

    def get_input_symbol_name(self, input_symbol: InputSymbolId) -> str:
        input_symbols = self.tables.input_symbols
        return self.read_string(input_symbols.start[input_symbol], input_symbols.length[input_symbol])

    def get_symbol_name(self, symbol: SymbolId) -> str:
        return self.get_input_symbol_name(self.tables.symbols.input_symbol[symbol])

    def get_object_name(self, obj: ObjectId) -> str:
        if not obj:
            return "the linker"
        file = self.files[self.tables.objects.file_index[obj]]
        if file.archive is None:
            return file.path
        return f"{file.path}({os.fsdecode(file.archive.get_member_name(self.tables.objects.member_index[obj]))})"

    def find_source_object(self, obj: ObjectId, symbol_name: str) -> ObjectId:
        """Return the bitcode from which LTO compiled the symbol `symbol_name` of `obj`, or otherwise `obj`."""
        find_source = self.files[self.tables.objects.file_index[obj]].find_source_object if obj else None
        return (find_source and find_source(symbol_name)) or obj

    def get_object_data(self, obj: ObjectId) -> memoryview:
        start = self.tables.objects.start[obj]
        return self.input_space.view[start : start + self.tables.objects.size[obj]]

    def get_atom_data(self, atom: AtomId) -> memoryview:
        start = self.tables.atoms.data_offset[atom]
        return self.input_space.view[start : start + self.tables.atoms.size[atom]]

    def get_atom_object(self, atom: AtomId) -> ObjectId:
        return self.tables.sections.object[self.tables.atoms.section[atom]]

    def maybe_demangle(self, name: str) -> str:
        """Return the symbol name `name` for a message, demangled unless -no_demangle is set."""
        if not self.options.demangle:
            return name
        return demangle_swift_symbol(name) if name.startswith(SWIFT_PREFIXES) else demangle_symbol(name)

    def format_reported_symbol(self, symbol: SymbolId) -> str:
        """Return the name of `symbol` for a report that scripts read, demangled only if -demangle is given."""
        return self.format_referent(symbol) if self.options.demangle_reports else self.get_symbol_name(symbol)

    def format_location(self, atom: AtomId, offset: int) -> str:
        """Return `offset` in `atom` as `FILE:LINE (OBJECT: SYMBOL+OFFSET)`, or without DWARF as the inner part."""
        obj, atom_address = self.get_atom_object(atom), self.tables.atoms.input_address[atom]
        symbol_address = atom_address + self.tables.symbols.offset[self.find_symbol_at(atom, offset)]
        source_location = self.get_source_locator().locate_address(obj, atom_address + offset, symbol_address)
        return prefix_source_location(source_location, self.format_atom_offset(atom, offset))

    def format_atom_offset(self, atom: AtomId, offset: int) -> str:
        """Return `offset` in `atom` as `OBJECT: SYMBOL+OFFSET`, or as `OBJECT: SEGMENT,SECTION+OFFSET`."""
        tables = self.tables
        if symbol := self.find_symbol_at(atom, offset):
            location = f"{self.format_referent(symbol)}+{offset - tables.symbols.offset[symbol]:#x}"
        else:
            section = tables.atoms.section[atom]
            offset += tables.atoms.input_address[atom] - tables.sections.input_address[section]
            location = f"{','.join(self.section_names[tables.sections.kind[section]])}+{offset:#x}"
        obj = self.find_source_object(self.get_atom_object(atom), self.get_symbol_name(symbol) if symbol else "")
        return f"{self.get_object_name(obj)}: {location}"

    def format_referent(self, referent: Referent) -> str:
        if referent > 0:
            return self.maybe_demangle(self.get_symbol_name(referent))
        return f"({self.format_atom_offset(-referent, 0)})"

    def format_relocation(self, atom: AtomId, reloc: RelocId) -> str:
        """Return the subject of a message about `reloc`, which names its location and its referent."""
        location = self.format_location(atom, self.tables.relocs.offset[reloc])
        return f"{location}: the reference to {self.format_referent(self.tables.relocs.referent[reloc])}"


def timed_pass[**Parameters, Result](
    function: Callable[Concatenate[LinkContext, Parameters], Result],
) -> Callable[Concatenate[LinkContext, Parameters], Result]:
    """Decorate a pass, so that --time-trace and -print_statistics report its time."""
    return lambda ctx, /, *args, **kwargs: ctx.timer.measure_pass(function, ctx, *args, **kwargs)
