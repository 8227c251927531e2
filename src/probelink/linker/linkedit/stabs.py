"""Builds the debug map: the stabs from which dsymutil and debuggers find the object that has each symbol's DWARF."""

import os

import cython

from probelink.columns.arrays import allocate_i32s, allocate_i64s, allocate_u8s, pack_i64s
from probelink.columns.table import Table
from probelink.columns.types import I64s, U8s, U32s, i64
from probelink.errors import FormatError
from probelink.files import get_working_directory
from probelink.formats.dwarf.compile_unit import DEBUG_INFO, DWARF_SECTION_NAMES, CompileUnitReader
from probelink.formats.macho.constants import N_AST, N_FUN, N_GSYM, N_OSO, N_SO, N_STSYM
from probelink.linker.linkedit.symbol_table import STRING_TABLE_PREFIX, get_nlist_address, write_nlist
from probelink.linker.model.accessors import is_code, is_in_output
from probelink.linker.model.ids import AtomId, InputSymbolId, InputSymbolIds, ObjectId, SectionId, SymbolId
from probelink.linker.model.tables import (
    COMMON,
    DEFINED,
    EXTERNAL,
    FOLDED,
    NOT_IN_SYMTAB,
    PLACEHOLDER,
    UNDEFINED,
    Tables,
)
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.linkedit.input_stabs import InputStabs
lazy from probelink.linker.linkedit.symbol_table import SymbolTable

EMPTY_NAME_OFFSET = 1
OSO_VERSION = 1  # the n_desc of an N_OSO
STABS_PER_UNIT = 3  # the opening N_SO, the N_OSO and the closing N_SO
STABS_PER_FUNCTION = 2  # an N_FUN with the address, and one with the size
STABS_PER_VARIABLE = 1
NOT_DWARF = -1


@cython.final
@cython.cclass
class CompileUnits(Table):
    """The compile units that have debug information and live symbols."""

    # The range covers a whole object, or the stabs of one unit in an object produced by -r.
    first_input_symbol: InputSymbolIds
    input_symbol_end: InputSymbolIds
    source_path_offset: I64s  # the offset of the path in the string table
    object_path_offset: I64s  # the offset of the path in the string table
    mtime: I64s


@cython.final
@cython.cclass
class DebugMap(Tables):
    units: CompileUnits
    has_stabs: U8s  # indexed by object
    definition_by_stab: InputSymbolIds  # for each input stab, the definition that it describes
    alias_sizes: I64s  # indexed by symbol; the size plus 1 if it is recorded, and otherwise 0
    stab_count: i64  # the number of stabs in the output
    strings: bytearray  # the start of the string table, which holds the paths
    swift_module_offsets: list[int]  # the offsets of the Swift module paths in the string table
    cpusubtype: i64
    keeps_folded_functions: bool
    # Taken from the symbol table after it is written.
    nlists: U8s
    name_offsets: U32s
    section_numbers: I64s

    def __init__(self, ctx: LinkContext) -> None:
        self.share_tables(ctx.tables)
        self.units, self.has_stabs = CompileUnits(len(ctx.loaded_objects)), allocate_u8s(self.objects.count)
        self.definition_by_stab = allocate_i32s(self.input_symbols.count)
        self.alias_sizes = allocate_i64s(self.symbols.count)
        self.cpusubtype, self.keeps_folded_functions = ctx.target.cpusubtype, ctx.options.keep_icf_stabs
        self.strings = bytearray(STRING_TABLE_PREFIX)
        self.swift_module_offsets = [self.add_string(os.fsencode(path)) for path in ctx.options.ast_paths]
        self.stab_count = len(self.swift_module_offsets)

    def add_string(self, string: bytes) -> int:
        """Append `string` to the string table, and return its offset."""
        offset = len(self.strings)
        self.strings += string + b"\0"
        return offset

    def collect_units(self, ctx: LinkContext) -> None:
        """Collect the compile units of the loaded objects, and count their stabs."""
        dwarf_index_by_kind: I64s = pack_i64s(
            [
                DWARF_SECTION_NAMES.index(section_name)
                if segment_name == "__DWARF" and section_name in DWARF_SECTION_NAMES
                else NOT_DWARF
                for segment_name, section_name in ctx.section_names
            ]
        )
        reader, oso_resolver = CompileUnitReader(self.data), OsoResolver(ctx)
        for obj in ctx.loaded_objects:
            start: InputSymbolId = self.objects.first_input_symbol[obj]
            end: InputSymbolId = start + self.objects.symbol_count[obj]
            try:
                if not self.locate_dwarf_sections(obj, dwarf_index_by_kind, reader.section_starts, reader.section_ends):
                    if self.has_input_stabs(start, end):
                        self.add_input_units(ctx, obj, oso_resolver.prefix)
                elif stab_count := self.count_stabs(start, end):
                    directory, name = reader.read_directory_and_name()
                    source_path = name if name.startswith(b"/") else directory.removesuffix(b"/") + b"/" + name
                    object_path, mtime = oso_resolver.get_path_and_mtime(obj)
                    self.add_unit(obj, source_path, object_path, mtime, start, end, stab_count)
            except (FormatError, EOFError) as error:
                reason = str(error) or "an offset in its DWARF is out of range"
                ctx.warn(f"{ctx.get_object_name(obj)} is omitted from the debug map: {reason}")

    def add_unit(
        self,
        obj: ObjectId,
        source_path: bytes,
        object_path: bytes,
        mtime: i64,
        start: InputSymbolId,
        end: InputSymbolId,
        stab_count: i64,
    ) -> None:
        """Add a unit for the input symbols from `start` to `end`, which need `stab_count` stabs."""
        unit: i64 = self.units.extend(1)
        self.units.source_path_offset[unit] = self.add_string(source_path)
        self.units.object_path_offset[unit] = self.add_string(object_path)
        self.units.mtime[unit] = mtime
        self.units.first_input_symbol[unit], self.units.input_symbol_end[unit] = start, end
        self.has_stabs[obj] = True
        self.stab_count += stab_count + STABS_PER_UNIT

    @cython.cfunc
    def has_input_stabs(self, start: InputSymbolId, end: InputSymbolId) -> bool:
        stab_count: i64 = 0
        for input_symbol in range(start, end):
            stab_count += self.input_symbols.kind[input_symbol] == PLACEHOLDER
        return stab_count != 0

    def add_input_units(self, ctx: LinkContext, obj: ObjectId, oso_prefix: bytes) -> None:
        """Add the units in the debug map of `obj`, an object produced by -r."""
        input_stabs = InputStabs(ctx.tables, obj)
        input_stabs.match_definitions(self.definition_by_stab, ctx.threads)
        self.swift_module_offsets += map(self.add_string, input_stabs.swift_module_paths)
        self.stab_count += len(input_stabs.swift_module_paths)
        for source_path, object_path, input_mtime, start, end in input_stabs.units:
            if stab_count := self.count_stabs(start, end):
                mtime = input_mtime if writes_mtime(ctx, object_path.endswith(b")")) else 0
                self.add_unit(obj, source_path, object_path.removeprefix(oso_prefix), mtime, start, end, stab_count)

    @cython.cfunc
    def locate_dwarf_sections(self, obj: ObjectId, dwarf_index_by_kind: I64s, starts: I64s, ends: I64s) -> bool:
        """Store the range of each DWARF section of `obj` in `starts` and `ends`. Return whether it has __debug_info."""
        for dwarf_index in range(len(starts)):
            starts[dwarf_index] = ends[dwarf_index] = 0
        first_section: SectionId = self.objects.first_section[obj]
        for section in range(first_section, first_section + self.objects.section_count[obj]):
            dwarf_index = dwarf_index_by_kind[self.sections.kind[section]]
            if dwarf_index != NOT_DWARF:
                starts[dwarf_index] = self.sections.data_offset[section]
                ends[dwarf_index] = self.sections.data_offset[section] + self.sections.size[section]
        return ends[DEBUG_INFO] > starts[DEBUG_INFO]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def resolve_stab(self, input_symbol: InputSymbolId) -> InputSymbolId:
        """Return the definition that `input_symbol` describes if it is a stab, or else `input_symbol` itself."""
        is_stab: bool = self.input_symbols.kind[input_symbol] == PLACEHOLDER
        return self.definition_by_stab[input_symbol] if is_stab else input_symbol

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def count_symbol_stabs(self, input_symbol: InputSymbolId) -> i64:
        """Return the number of output stabs for `input_symbol`, which is 0 unless it is a live definition."""
        definition: InputSymbolId = self.resolve_stab(input_symbol)
        symbol: SymbolId = self.input_symbols.symbol[definition]
        if self.symbols.input_symbol[symbol] != definition or self.input_symbols.kind[definition] == UNDEFINED:
            return 0
        if self.symbols.kind[symbol] != DEFINED:
            # With -r, a common symbol has no atom but still needs a stab.
            return STABS_PER_VARIABLE if self.input_symbols.kind[definition] == COMMON else 0
        atom: AtomId = self.symbols.atom[symbol]
        if (
            self.symbols.flags[symbol] & NOT_IN_SYMTAB
            or not is_in_output(self, symbol)
            or not self.atoms.output_section[atom]
        ):
            return 0
        if not is_code(self, atom):
            return STABS_PER_VARIABLE
        is_folded: bool = self.atoms.state[atom] == FOLDED or self.atoms.thunk_target[atom] != 0
        return STABS_PER_FUNCTION if not is_folded or self.keeps_folded_functions else 0

    @cython.cfunc
    def count_stabs(self, start: InputSymbolId, end: InputSymbolId) -> i64:
        stab_count: i64 = 0
        for input_symbol in range(start, end):
            stab_count += self.count_symbol_stabs(input_symbol)
        return stab_count

    def write_stabs(self, symbol_table: SymbolTable) -> None:
        """Write the stabs at the start of `symbol_table`, whose blocks must be written already."""
        self.nlists, self.name_offsets = symbol_table.nlists, symbol_table.name_offsets
        self.section_numbers = symbol_table.section_numbers
        nlist_index: i64 = 0
        for path_offset in self.swift_module_offsets:
            nlist_index = self.write_stab(nlist_index, path_offset, N_AST, 0, 0)
        with cython.nogil:
            for unit in range(1, self.units.count):
                nlist_index = self.write_unit(nlist_index, unit)

    @cython.cfunc
    @cython.nogil
    def write_unit(self, nlist_index: i64, unit: i64) -> i64:
        """Write the stabs of `unit` from `nlist_index`, and return the next index."""
        nlist_index = self.write_stab(nlist_index, self.units.source_path_offset[unit], N_SO, 0, 0)
        path_offset, mtime = self.units.object_path_offset[unit], self.units.mtime[unit]
        write_nlist(self.nlists, self.word_size, nlist_index, path_offset, N_OSO, self.cpusubtype, OSO_VERSION, mtime)
        nlist_index += 1
        for input_symbol in range(self.units.first_input_symbol[unit], self.units.input_symbol_end[unit]):
            symbol: SymbolId = self.input_symbols.symbol[self.resolve_stab(input_symbol)]
            nlist_index = self.write_symbol_stabs(nlist_index, symbol, self.count_symbol_stabs(input_symbol))
        return self.write_stab(nlist_index, EMPTY_NAME_OFFSET, N_SO, 1, 0)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_symbol_stabs(self, nlist_index: i64, symbol: SymbolId, stab_count: i64) -> i64:
        """Write the `stab_count` stabs of `symbol` from `nlist_index`, and return the next index."""
        if not stab_count:
            return nlist_index
        atom: AtomId = self.symbols.atom[symbol]
        n_strx: i64 = self.name_offsets[symbol]
        n_sect: i64 = self.section_numbers[self.atoms.output_section[atom]]
        if stab_count == STABS_PER_VARIABLE:
            n_type: i64 = N_GSYM if self.symbols.flags[symbol] & EXTERNAL else N_STSYM
            return self.write_stab(nlist_index, n_strx, n_type, n_sect, get_nlist_address(self, symbol))
        # The stabs of a thunk from --icf=safe_thunks describe the function that it jumps to.
        thunk_target: AtomId = self.atoms.thunk_target[atom]
        address: i64 = self.atoms.address[thunk_target] if thunk_target else get_nlist_address(self, symbol)
        function_size: i64 = self.atoms.size[thunk_target] if thunk_target else self.get_symbol_size(symbol)
        nlist_index = self.write_stab(nlist_index, n_strx, N_FUN, n_sect, address)
        return self.write_stab(nlist_index, EMPTY_NAME_OFFSET, N_FUN, 0, function_size)

    @cython.cfunc
    @cython.nogil
    def get_symbol_size(self, symbol: SymbolId) -> i64:
        """Return the distance from `symbol` to the next symbol at a higher offset, or to the end of its atom.

        The result is recorded for the aliases that the search passes, so that many aliases take linear time.
        """
        offset: i64 = self.symbols.offset[symbol]
        last_alias: SymbolId = symbol
        next_symbol: SymbolId = self.symbols.next_in_atom[symbol]
        while next_symbol and self.symbols.offset[next_symbol] == offset and not self.alias_sizes[last_alias]:
            last_alias, next_symbol = next_symbol, self.symbols.next_in_atom[next_symbol]
        end_offset: i64 = (
            self.symbols.offset[next_symbol] if next_symbol else self.atoms.size[self.symbols.atom[symbol]]
        )
        size: i64 = end_offset - offset
        if next_symbol and not size:
            size = self.alias_sizes[last_alias] - 1
        while symbol != last_alias:
            self.alias_sizes[symbol], symbol = size + 1, self.symbols.next_in_atom[symbol]
        return size

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def write_stab(self, nlist_index: i64, n_strx: i64, n_type: i64, n_sect: i64, n_value: i64) -> i64:
        """Write a stab whose n_desc is 0 at `nlist_index`, and return the next index."""
        write_nlist(self.nlists, self.word_size, nlist_index, n_strx, n_type, n_sect, 0, n_value)
        return nlist_index + 1


def writes_mtime(ctx: LinkContext, is_member: bool) -> bool:
    """Return whether an N_OSO stab has the modification time of its object, instead of 0.

    By default only a member's time is written. It is part of the archive's contents, so the output stays a function of
    the input bytes, and dsymutil needs it to distinguish members that have the same name.
    """
    return not ctx.options.zero_modification_times and (is_member or ctx.options.file_modification_times)


class OsoResolver:
    """Computes the fields of each object's N_OSO stab: its absolute path without -oso_prefix, and its mtime."""

    def __init__(self, ctx: LinkContext) -> None:
        self.ctx = ctx
        prefix = ctx.options.oso_prefix
        self.prefix = os.fsencode(get_working_directory() + "/" if prefix in (".", "./") else prefix)
        self.working_directory = ""  # read on first use, so that a link of absolute paths does not need one
        self.path_cache: dict[str, bytes] = {}

    def make_absolute(self, relative_path: str) -> str:
        self.working_directory = self.working_directory or get_working_directory()
        return os.path.join(self.working_directory, relative_path.removeprefix("./"))

    def get_path_and_mtime(self, obj: ObjectId) -> tuple[bytes, int]:
        objects = self.ctx.tables.objects
        file = self.ctx.files[objects.file_index[obj]]
        if file.path not in self.path_cache:
            absolute_path = file.path if os.path.isabs(file.path) else self.make_absolute(file.path)
            self.path_cache[file.path] = os.fsencode(absolute_path).removeprefix(self.prefix)
        path, mtime = self.path_cache[file.path], file.mtime
        if file.archive is not None:
            member = objects.member_index[obj]
            path = b"%s(%s)" % (path, file.archive.get_member_name(member))
            mtime = file.archive.get_member_mtime(member)
        return path, mtime if writes_mtime(self.ctx, file.archive is not None) else 0
