"""Order files: -order_file reads one, and --print-symbol-order writes one."""

import os
lazy from collections.abc import Iterable, Iterator

from probelink.formats.order_file import (
    CSTRING_PREFIX,
    OrderFileEntry,
    hash_cstring,
    is_listable_symbol,
    read_order_file,
    write_order_file,
)
from probelink.linker.context import LinkContext
from probelink.linker.layout.ordering.queries import find_candidate_symbols, get_canonical_atom
from probelink.linker.model.tables import COMMON, DEAD, SPLIT_CSTRINGS
from probelink.order.names import get_symbol_root
lazy from probelink.linker.layout.ordering.atom_order import AtomOrder
lazy from probelink.linker.model.ids import AtomId, ObjectId
lazy from probelink.linker.model.symbol_locator import LABEL_PREFIXES

type EntryKey = str | int  # the root of a symbol name, or the hash of a C string
type Definition = tuple[AtomId, ObjectId]


def apply_order_files(ctx: LinkContext, atom_order: AtomOrder) -> None:
    entries = [entry for path in ctx.options.order_files for entry in read_order_file(path, ctx.target.name)]
    keys = [get_symbol_root(entry.symbol) if entry.string_hash is None else entry.string_hash for entry in entries]
    definitions_by_key = find_definitions_by_key(ctx, keys)
    object_names = [os.path.basename(entry.object_name) for entry in entries]
    atoms_by_entry = find_atoms_by_entry(ctx, definitions_by_key, zip(keys, object_names, strict=True))
    for atoms in atoms_by_entry.values():
        canonical_atoms = [get_canonical_atom(ctx.tables, atom) for atom in sorted(atoms)]
        atom_order.add_leading_atoms(
            atom for atom in canonical_atoms if atom_order.is_movable(atom) or is_common_atom(ctx, atom)
        )
    unmatched_entries = [
        entry for entry, key, name in zip(entries, keys, object_names, strict=True) if not atoms_by_entry[key, name]
    ]
    if ctx.options.order_file_statistics and unmatched_entries:
        report_unmatched_entries(ctx, unmatched_entries, len(entries))


def find_definitions_by_key(ctx: LinkContext, keys: list[EntryKey]) -> dict[EntryKey, list[Definition]]:
    symbols, input_symbols = ctx.tables.symbols, ctx.tables.input_symbols
    definitions: dict[EntryKey, list[Definition]] = {key: [] for key in keys}
    name_roots = [os.fsencode(key) for key in definitions if isinstance(key, str)]
    for symbol in find_candidate_symbols(ctx.tables, name_roots):
        atom = symbols.atom[symbol]
        obj = input_symbols.object[symbols.input_symbol[symbol]] if is_common_atom(ctx, atom) else 0
        obj, name = obj or ctx.get_atom_object(atom), ctx.get_symbol_name(symbol)
        source_object = ctx.find_source_object(obj, name) if ctx.options.order_by_bitcode_names else obj
        definitions.get(get_symbol_root(name), []).extend((atom, owner) for owner in {obj, source_object})
    if any(isinstance(key, int) for key in keys):
        for atom in iterate_cstring_atoms(ctx):
            definitions.get(hash_cstring(ctx.get_atom_data(atom)[:-1]), []).append((atom, ctx.get_atom_object(atom)))
    return definitions


def find_atoms_by_entry(
    ctx: LinkContext, definitions_by_key: dict[EntryKey, list[Definition]], entries: Iterable[tuple[EntryKey, str]]
) -> dict[tuple[EntryKey, str], list[AtomId]]:
    """Return the atoms that match each distinct one of `entries`, which are pairs of a key and an object name."""
    atoms_by_entry: dict[tuple[EntryKey, str], list[AtomId]] = {entry: [] for entry in entries}
    names_by_object: dict[ObjectId, set[str]] = {}
    for key, definitions in definitions_by_key.items():
        for atom, obj in definitions:
            if obj not in names_by_object:
                names_by_object[obj] = list_object_names(ctx, obj)
            for object_name in names_by_object[obj]:
                atoms_by_entry.get((key, object_name), []).append(atom)
    return atoms_by_entry


def is_common_atom(ctx: LinkContext, atom: AtomId) -> bool:
    """Return whether the linker created `atom` for a common symbol."""
    tables = ctx.tables
    if ctx.get_atom_object(atom):
        return False
    return tables.input_symbols.kind[tables.symbols.input_symbol[tables.atoms.first_symbol[atom]]] == COMMON


def iterate_cstring_atoms(ctx: LinkContext) -> Iterator[AtomId]:
    tables = ctx.tables
    for section in range(1, tables.sections.count):
        if tables.section_kinds.split_mode[tables.sections.kind[section]] == SPLIT_CSTRINGS:
            atoms = range(tables.sections.first_atom[section], tables.sections.atom_end[section])
            yield from (atom for atom in atoms if tables.atoms.state[atom] != DEAD and tables.atoms.size[atom])


def list_object_names(ctx: LinkContext, obj: ObjectId) -> set[str]:
    """Return the object names in an entry that match `obj`: the empty name, `a.o`, and for a member `lib.a(a.o)`."""
    if not obj:
        return {""}
    path = ctx.files[ctx.tables.objects.file_index[obj]].path
    member_suffix = ctx.get_object_name(obj).removeprefix(path)  # "(a.o)", or empty
    return {"", os.path.basename(path) + member_suffix, member_suffix[1:-1]}


def report_unmatched_entries(ctx: LinkContext, unmatched_entries: list[OrderFileEntry], entry_count: int) -> None:
    """Warn about `unmatched_entries` in the format of ld64's -order_file_statistics."""
    for entry in unmatched_entries:
        name = entry.symbol if entry.string_hash is None else f"{CSTRING_PREFIX}{entry.string_hash:#x}"
        qualified_name = f"{entry.object_name}:{name}" if entry.object_name else name
        ctx.warn(f"can't find match for order_file entry: {qualified_name}")
    ctx.warn(f"only {entry_count - len(unmatched_entries)} out of {entry_count} order_file symbols were applicable")


def iterate_symbol_names(ctx: LinkContext, atom: AtomId) -> Iterator[str]:
    symbol = ctx.tables.atoms.first_symbol[atom]
    while symbol:
        yield ctx.get_symbol_name(symbol)
        symbol = ctx.tables.symbols.next_in_atom[symbol]


def write_symbol_order(ctx: LinkContext, atom_order: AtomOrder, path: str) -> None:
    """Write the symbol names of the explicitly ordered atoms to the order file `path`."""
    names = (name for atom in atom_order.leading_atoms for name in iterate_symbol_names(ctx, atom))
    # Assembler labels repeat in every object, so an entry for one would also match unrelated atoms.
    write_order_file(path, (name for name in names if is_listable_symbol(name) and not name.startswith(LABEL_PREFIXES)))
