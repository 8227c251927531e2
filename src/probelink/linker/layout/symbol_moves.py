"""Moves listed symbols to other segments, for -move_to_rw_segment, -move_to_ro_segment and -dirty_data_list."""

from fnmatch import fnmatchcase
lazy from collections.abc import Iterator

from probelink.formats.macho import constants as macho
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.layout.ordering.order_file import list_object_names
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import COMMON, DEFINED, NOT_IN_SYMTAB, SPLIT_AT_SYMBOLS
from probelink.linker.patterns import match_symbols
from probelink.linker.sections import ARRAY_SECTION_NAMES, select_output_section
lazy from probelink.linker.model.ids import AtomId, ObjectId, SymbolId
lazy from probelink.linker.options.settings import SymbolMove

PLAIN_SECTION_TYPES = (macho.S_REGULAR, macho.S_COALESCED)
WRITABLE_SECTION_TYPES = (*PLAIN_SECTION_TYPES, macho.S_ZEROFILL, macho.S_THREAD_LOCAL_VARIABLES)
# The unwinder finds these tables by their offset from the Mach-O header, and the runtime reads the others as arrays.
FIXED_SECTION_NAMES = {"__gcc_except_tab", *ARRAY_SECTION_NAMES}
GLOB_CHARACTERS = frozenset("*?[")

type MovedAtoms = dict[AtomId, SymbolMove]


@timed_pass
def move_listed_symbols(ctx: LinkContext) -> MovedAtoms:
    """Assign the atom of each listed symbol to the section of the same name in the requested segment.

    As in ld64, the first list that names an atom prevails, and the lists for writable segments come first.
    """
    tables = ctx.tables
    moved_atoms: MovedAtoms = {}
    for move in sorted(ctx.options.symbol_moves, key=lambda move: move.is_read_only):
        for symbol, is_named in find_listed_symbols(ctx, move.patterns):
            atom = tables.symbols.atom[symbol]
            if atom in moved_atoms:
                continue
            kind = tables.sections.kind[tables.atoms.section[atom]]
            segment_name, section_name = ctx.section_names[kind]
            flags = tables.section_kinds.flags[kind]
            is_plain = tables.section_kinds.split_mode[kind] == SPLIT_AT_SYMBOLS
            if is_plain and section_name not in FIXED_SECTION_NAMES and is_movable(flags, move):
                tables.atoms.output_section[atom] = select_output_section(ctx, move.segment, section_name, flags).index
                moved_atoms[atom] = move
            elif is_named:
                ctx.warn(
                    f"{ctx.get_object_name(get_defining_object(ctx, symbol))}: {move.option} cannot move "
                    f"{ctx.format_referent(symbol)} from {segment_name},{section_name} to {move.segment}"
                )
    return moved_atoms


def is_movable(section_flags: int, move: SymbolMove) -> bool:
    section_type = section_flags & macho.SECTION_TYPE
    if move.is_read_only:
        return section_type in PLAIN_SECTION_TYPES
    return section_type in WRITABLE_SECTION_TYPES and not section_flags & macho.S_ATTR_INSTRUCTIONS


def get_defining_object(ctx: LinkContext, symbol: SymbolId) -> ObjectId:
    """Return the object that defines `symbol`, even if it is a common symbol, whose atom the linker created."""
    tables = ctx.tables
    if obj := ctx.get_atom_object(tables.symbols.atom[symbol]):
        return obj
    input_symbol = tables.symbols.input_symbol[symbol]
    return tables.input_symbols.object[input_symbol] if tables.input_symbols.kind[input_symbol] == COMMON else 0


def find_listed_symbols(ctx: LinkContext, patterns: list[str]) -> Iterator[tuple[SymbolId, bool]]:
    """Yield each symbol from an object that matches `patterns`, and whether an entry names it without a glob.

    An entry is a pattern for SYMBOL or for OBJECT:SYMBOL. A symbol name may itself contain a colon.
    """
    symbols, entries = ctx.tables.symbols, set(patterns)
    qualified_entries = [entry for entry in patterns if ":" in entry]
    qualified_globs = [entry for entry in qualified_entries if GLOB_CHARACTERS.intersection(entry)]
    is_matched = match_symbols(ctx, patterns, externals_only=False)
    is_candidate = match_symbols(
        ctx, patterns + [entry.partition(":")[2] for entry in qualified_entries], externals_only=False
    )
    # Firmware also places data by its assembler-local labels.
    excluded_flags = 0 if ctx.options.preload else NOT_IN_SYMTAB
    for symbol in find_nonzero_rows(is_candidate, symbols.count):
        if symbols.kind[symbol] != DEFINED or symbols.flags[symbol] & excluded_flags:
            continue
        if obj := get_defining_object(ctx, symbol):
            name = ctx.get_symbol_name(symbol)
            object_names = list_object_names(ctx, obj) - {""} if qualified_entries else ()
            qualified_names = [f"{object_name}:{name}" for object_name in object_names]
            is_named = not entries.isdisjoint([name, *qualified_names])
            matches_glob = any(fnmatchcase(text, glob) for text in qualified_names for glob in qualified_globs)
            if is_named or matches_glob or is_matched[symbol]:
                yield symbol, is_named
