"""Defines common symbols, linker-synthesized symbols, and the sections of -sectcreate."""

import os

from probelink.errors import ProbelinkError
from probelink.files import read_bytes
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import (
    COMMON,
    NOT_IN_SYMTAB,
    OVERRIDES_WEAK,
    PRIVATE_EXTERN,
    REFERENCED_DYNAMICALLY,
    WEAK_DEFINITION,
)
from probelink.linker.sections import add_synthetic_section, get_or_create_output_section
from probelink.linker.synthetic import add_atom_with_data, add_atoms, define_symbol_at_atom
lazy from probelink.linker.model.ids import (
    AtomId,
    InputSymbolId,
    ObjectId,
    SymbolId,
    SymbolIds,
)
lazy from probelink.linker.model.segments import OutputSection

HEADER_SYMBOLS = {
    macho.MH_EXECUTE: "__mh_execute_header",
    macho.MH_DYLIB: "__mh_dylib_header",
    macho.MH_BUNDLE: "__mh_bundle_header",
    macho.MH_PRELOAD: "__mh_preload_header",
}
BOUNDARY_PREFIXES = ("section$start$", "section$end$", "segment$start$", "segment$end$")
HIDDEN_FLAGS = PRIVATE_EXTERN | NOT_IN_SYMTAB
MAX_COMMON_SIZE = 1 << 40
# The n_desc of a common symbol has its alignment in four bits.
COMMON_P2ALIGN_SHIFT = 8
COMMON_P2ALIGN_MASK = 0xF

type Boundary = tuple[str, OutputSection | str]  # "start" or "end", and a section or the name of a segment


def read_prevailing_nlist(ctx: LinkContext, symbol: SymbolId) -> tuple[ObjectId, int, int]:
    """Return the object, the n_desc and the n_value of the prevailing definition of `symbol`."""
    obj, _, n_desc, n_value = read_nlist(ctx, ctx.tables.symbols.input_symbol[symbol])
    return obj, n_desc, n_value


def read_nlist(ctx: LinkContext, input_symbol: InputSymbolId) -> tuple[ObjectId, int, int, int]:
    """Return the object, the n_type, the n_desc and the n_value of `input_symbol`."""
    tables, nlist = ctx.tables, records.NLIST[ctx.target.word_size]
    obj = tables.input_symbols.object[input_symbol]
    offset = (
        tables.objects.symbol_table_start[obj] + (input_symbol - tables.objects.first_input_symbol[obj]) * nlist.size
    )
    _, n_type, _, n_desc, n_value = nlist.unpack_from(ctx.input_space.view, offset)
    return obj, n_type, n_desc, n_value


@timed_pass
def define_commons(ctx: LinkContext) -> None:
    """Give each common symbol a zero-filled atom in __DATA,__common."""
    tables = ctx.tables
    common_symbols = sorted(select_symbols(tables, COMMON), key=memoryview(tables.symbols.input_symbol).__getitem__)
    section = add_synthetic_section(ctx, "__DATA", "__common", macho.S_ZEROFILL) if common_symbols else 0
    max_default_p2align = min(ctx.options.max_common_alignment.bit_length() - 1, COMMON_P2ALIGN_MASK)
    for symbol in common_symbols:
        obj, n_desc, size = read_prevailing_nlist(ctx, symbol)
        if size > MAX_COMMON_SIZE:
            raise ProbelinkError(
                f"{ctx.get_object_name(obj)}: common symbol {ctx.get_symbol_name(symbol)}: "
                f"size {size:#x} exceeds the limit of {MAX_COMMON_SIZE:#x}"
            )
        p2align = n_desc >> COMMON_P2ALIGN_SHIFT & COMMON_P2ALIGN_MASK or min(
            (size - 1).bit_length(), max_default_p2align
        )
        define_symbol_at_atom(tables, symbol, add_atoms(tables, section, 1, 0, size, p2align).start, 0)
        tables.symbols.flags[symbol] &= ~OVERRIDES_WEAK  # only a regular definition overrides a dylib's weak one


@timed_pass
def create_sections_from_files(ctx: LinkContext) -> None:
    for segment, name, *paths in ctx.options.created_sections:
        section = add_synthetic_section(ctx, segment, name, macho.S_ATTR_NO_DEAD_STRIP)
        add_atom_with_data(ctx, section, read_bytes(paths[0]) if paths else b"")


@timed_pass
def define_synthetic_symbols(ctx: LinkContext, undefined_symbols: SymbolIds) -> dict[AtomId, Boundary]:
    """Define the header symbols, and the boundary symbols in `undefined_symbols`. Return the boundaries by atom."""
    filetype = macho.MH_PRELOAD if ctx.options.preload else ctx.options.filetype
    header_symbol, dso_handle = ctx.intern_symbols([HEADER_SYMBOLS[filetype], "___dso_handle"])
    header_flags = REFERENCED_DYNAMICALLY if filetype == macho.MH_EXECUTE else HIDDEN_FLAGS
    for symbol, flags in (header_symbol, header_flags), (dso_handle, HIDDEN_FLAGS):
        if ctx.tables.symbols.kind[symbol] < COMMON:
            define_symbol_at_empty_atom(ctx, symbol, flags)
        elif symbol == dso_handle and ctx.options.uses_dyld:
            obj = ctx.tables.input_symbols.object[ctx.tables.symbols.input_symbol[symbol]]
            ctx.warn(
                f"{ctx.get_object_name(obj)}: defines ___dso_handle, which os_log and the C++ runtime expect to be "
                "the address of the image's header"
            )
    boundaries = {}
    for symbol in ctx.find_undefined_by_prefix(undefined_symbols, *BOUNDARY_PREFIXES):
        boundaries[define_symbol_at_empty_atom(ctx, symbol, HIDDEN_FLAGS)] = parse_boundary(
            ctx, ctx.get_symbol_name(symbol)
        )
    return boundaries


def define_symbol_at_empty_atom(ctx: LinkContext, symbol: SymbolId, flags: int) -> AtomId:
    """Define `symbol` at a new empty atom, which has the address of the header unless it is a boundary."""
    section = ctx.tables.sections.extend(1)
    atom = add_atoms(ctx.tables, section, 1, 0, 0, 0).start
    ctx.tables.symbols.flags[symbol] &= ~WEAK_DEFINITION
    define_symbol_at_atom(ctx.tables, symbol, atom, flags)
    return atom


def parse_boundary(ctx: LinkContext, symbol_name: str) -> Boundary:
    """Parse a name such as `section$start$__DATA$__data`, and create its section if there is none."""
    kind, side, operand = symbol_name.split("$", 2)
    segment, _, section = operand.partition("$") if kind == "section" else (operand, "", "")
    if not all(0 < len(os.fsencode(name)) <= records.SECTION_NAME_SIZE for name in (segment, section or segment)):
        raise ProbelinkError(
            f"{symbol_name} does not name a {kind}: each name must have 1 to {records.SECTION_NAME_SIZE} bytes"
        )
    if section:
        return side, get_or_create_output_section(ctx, segment, section, None)
    return side, ctx.options.segment_renames.get(segment, segment)


def replace_in_symbol_lists(ctx: LinkContext, replacements: dict[SymbolId, SymbolId]) -> None:
    """In the symbol list of its atom, replace each key of `replacements` with its value, or remove it if that is 0."""
    symbols = ctx.tables.symbols
    first_symbols, next_symbols = memoryview(ctx.tables.atoms.first_symbol), memoryview(symbols.next_in_atom)
    for atom in {symbols.atom[symbol] for symbol in replacements} - {0}:
        column, row, symbol = first_symbols, atom, first_symbols[atom]  # `column[row]` is the end of the new list
        while symbol:
            if replacement := replacements.get(symbol, symbol):
                column[row] = replacement
                column, row = next_symbols, replacement
            symbol = next_symbols[symbol]
        column[row] = 0
