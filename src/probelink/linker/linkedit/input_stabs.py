"""Reads the debug map of an object produced by `-r`. Its DWARF remains in the objects that its N_OSO stabs name."""

import cython

from probelink.columns.interner import Interner, InternKeys, set_key
from probelink.columns.strings import get_string_length
from probelink.columns.types import i64
from probelink.columns.unaligned import load32
from probelink.errors import FormatError
from probelink.formats.macho.constants import N_AST, N_FUN, N_GSYM, N_OSO, N_SO, N_STSYM
from probelink.formats.macho.records import NLIST_TYPE
from probelink.linker.model.accessors import get_nlist_offset, read_nlist_value
from probelink.linker.model.ids import InputSymbolId, InputSymbolIds, ObjectId
from probelink.linker.model.tables import COMMON, DEFINED, EXTERNAL, PLACEHOLDER, PRIVATE_EXTERN, Tables
lazy from probelink.columns.threads import ThreadPool

# The source path, the object path, the object's modification time, and the start and end of the unit's stabs.
type InputUnit = tuple[bytes, bytes, int, InputSymbolId, InputSymbolId]

ADDRESS_SCOPE_COUNT = 0x7FFF_FFFF  # an interner key's scope has 31 bits, and scope 0 is for keys without an address


@cython.final
@cython.cclass
class InputStabs(Tables):
    """The stabs of one object. Like every nlist, each stab has a row in `InputSymbols`."""

    obj: ObjectId
    first_input_symbol: InputSymbolId
    symbol_count: i64
    units: list[InputUnit]
    swift_module_paths: list[bytes]

    def __init__(self, tables: Tables, obj: ObjectId) -> None:
        self.share_tables(tables)
        self.obj = obj
        self.first_input_symbol, self.symbol_count = (
            self.objects.first_input_symbol[obj],
            self.objects.symbol_count[obj],
        )
        self.units, self.swift_module_paths = [], []
        self.read_units()

    @cython.cfunc
    def get_stab_type(self, input_symbol: InputSymbolId) -> i64:
        """Return the n_type of `input_symbol` if it is a stab, or else 0."""
        nlist_offset: i64 = get_nlist_offset(self, self.obj, input_symbol - self.first_input_symbol)
        return self.data[nlist_offset + NLIST_TYPE] if self.input_symbols.kind[input_symbol] == PLACEHOLDER else 0

    @cython.cfunc
    def locate_name(self, stab: InputSymbolId) -> None:
        """Set the start and the length of the name of `stab` in `InputSymbols`."""
        nlist_index: i64 = stab - self.first_input_symbol
        n_strx: i64 = load32(self.data, get_nlist_offset(self, self.obj, nlist_index))
        name_start: i64 = self.objects.string_table_start[self.obj] + n_strx
        name_length: i64 = get_string_length(self.data, name_start, self.objects.string_table_end[self.obj])
        if name_length < 0:
            raise FormatError(f"symbol {nlist_index}: the stab name at n_strx {n_strx} extends past the string table")
        self.input_symbols.start[stab], self.input_symbols.length[stab] = name_start, name_length

    def read_name(self, stab: InputSymbolId) -> bytes:
        self.locate_name(stab)
        name_start: i64 = self.input_symbols.start[stab]
        return bytes(self.data[name_start : name_start + self.input_symbols.length[stab]])

    def read_units(self) -> None:
        """Collect the compile units and the Swift module paths.

        A unit consists of one N_SO for the source path (or two, for its directory and file name), an N_OSO, the stabs
        of its symbols, and an N_SO with an empty name.
        """
        source_path = b""
        oso_stab: InputSymbolId = 0
        for stab in range(self.first_input_symbol, self.first_input_symbol + self.symbol_count):
            stab_type: i64 = self.get_stab_type(stab)
            if stab_type == N_AST:
                self.swift_module_paths.append(self.read_name(stab))
            elif stab_type == N_OSO:
                oso_stab = stab
            elif stab_type == N_SO and oso_stab:
                object_path, mtime = self.read_name(oso_stab), read_nlist_value(self, oso_stab)
                self.units.append((source_path, object_path, mtime, oso_stab + 1, stab))
                source_path, oso_stab = self.read_name(stab).strip(), 0
            elif stab_type == N_SO:
                path = self.read_name(stab)
                source_path = source_path + path if source_path.endswith(b"/") and not path.startswith(b"/") else path

    def match_definitions(self, definition_by_stab: InputSymbolIds, threads: ThreadPool) -> None:
        """Set `definition_by_stab`, for each stab that describes a symbol, to the object's definition of that symbol.

        Local names can repeat, so a stab is matched by name and address. An N_GSYM has no address, and is matched by
        name alone.
        """
        first_input_symbol, symbol_count = self.first_input_symbol, self.symbol_count
        # The keys form three ranges: definitions by name and address, definitions by name, and stabs. The row of a key
        # is the base of its range plus the InputSymbolId.
        keys: InternKeys = InternKeys(3 * symbol_count)
        address_key_base: i64 = keys.extend(3 * symbol_count) - first_input_symbol
        name_key_base, stab_key_base = address_key_base + symbol_count, address_key_base + 2 * symbol_count
        for input_symbol in range(first_input_symbol, first_input_symbol + symbol_count):
            if self.input_symbols.kind[input_symbol] in (DEFINED, COMMON):
                self.add_key(keys, address_key_base + input_symbol, input_symbol, True)
                if self.input_symbols.flags[input_symbol] & (EXTERNAL | PRIVATE_EXTERN):
                    self.add_key(keys, name_key_base + input_symbol, input_symbol, False)
            elif self.get_stab_type(input_symbol) in (N_FUN, N_STSYM, N_GSYM):
                has_address: bool = self.get_stab_type(input_symbol) != N_GSYM
                self.locate_name(input_symbol)
                self.add_key(keys, stab_key_base + input_symbol, input_symbol, has_address)
        Interner(self.data, keys).intern(1, keys.count, threads)
        for stab in range(first_input_symbol, first_input_symbol + symbol_count):
            matching_row: i64 = keys.canonical_row[stab_key_base + stab]
            if 0 < matching_row <= 2 * symbol_count:
                definition_by_stab[stab] = first_input_symbol + (matching_row - 1) % symbol_count

    @cython.cfunc
    def add_key(self, keys: InternKeys, key_row: i64, input_symbol: InputSymbolId, has_address: bool) -> None:
        scope: i64 = read_nlist_value(self, input_symbol) % ADDRESS_SCOPE_COUNT + 1 if has_address else 0
        name_start: i64 = self.input_symbols.start[input_symbol]
        set_key(keys, key_row, self.data, name_start, self.input_symbols.length[input_symbol], scope)
