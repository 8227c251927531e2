"""Implements -objc_category_merging: merges the categories that extend the same class into one category."""

import os
from itertools import groupby
from struct import Struct

from probelink.formats.macho.constants import S_CSTRING_LITERALS, S_REGULAR
from probelink.linker.arch.relocations import POINTER
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import create_mask, select_live_atoms
from probelink.linker.optimize.objc import metadata
from probelink.linker.optimize.objc.categories import Category, group_categories_by_class
from probelink.linker.optimize.objc.category_lists import (
    copy_pointer_relocs,
    copy_signing,
    read_protocol_count,
    remove_unreferenced_atoms,
)
from probelink.linker.optimize.objc.metadata import (
    dereference_field,
    find_pointer_reloc,
    get_location_atom,
    get_location_offset,
    get_pointee,
    read_entry_count,
)
from probelink.linker.sections import add_synthetic_section, find_section_kinds
from probelink.linker.synthetic import add_atom_with_data, add_atoms, add_local_symbol
lazy from probelink.linker.model.ids import AtomId, Referent

LIST_HEADER = Struct("<2I")  # entry size, entry count
# For each list field of category_t: the number of pointers in an entry, and the symbol prefix that compilers use.
LIST_FIELDS = {
    metadata.CATEGORY_INSTANCE_METHODS: (metadata.METHOD_FIELD_COUNT, "__OBJC_$_CATEGORY_INSTANCE_METHODS_"),
    metadata.CATEGORY_CLASS_METHODS: (metadata.METHOD_FIELD_COUNT, "__OBJC_$_CATEGORY_CLASS_METHODS_"),
    metadata.CATEGORY_PROTOCOLS: (1, "__OBJC_CATEGORY_PROTOCOLS_$_"),
    metadata.CATEGORY_INSTANCE_PROPERTIES: (metadata.PROPERTY_FIELD_COUNT, "__OBJC_$_PROP_LIST_"),
    metadata.CATEGORY_CLASS_PROPERTIES: (metadata.PROPERTY_FIELD_COUNT, "__OBJC_$_CLASS_PROP_LIST_"),
}


@timed_pass
def merge_categories(ctx: LinkContext) -> None:
    """Merge each run of consecutive mergeable categories of a class.

    An unmergeable category ends a run, which preserves the order in which methods override each other.
    """
    merger = CategoryMerger(ctx)
    runs = [
        run
        for categories in group_categories_by_class(ctx)
        for is_mergeable, group in groupby(categories, merger.is_mergeable)
        if is_mergeable and len(run := list(group)) > 1
    ]
    names = ["|".join(category.name for category in run) for run in runs]
    name_section = add_synthetic_section(ctx, "__TEXT", "__objc_classname", S_CSTRING_LITERALS)
    name_atoms = [add_atom_with_data(ctx, name_section, os.fsencode(name) + b"\0") for name in names]
    for run, name, name_atom in zip(runs, names, name_atoms, strict=True):
        merger.merge_run(run, name, name_atom)
    remove_unreferenced_atoms(ctx.tables, create_mask(merger.replaced_atoms, ctx.tables.atoms.count))


class CategoryMerger:
    def __init__(self, ctx: LinkContext) -> None:
        self.ctx, self.tables, self.word_size = ctx, ctx.tables, ctx.target.word_size
        tables = ctx.tables
        self.category_size = metadata.CATEGORY_FIELD_COUNT * self.word_size
        self.non_lazy_locations = {  # the locations of the categories that have a +load method
            get_pointee(tables, reloc)
            for atom in select_live_atoms(tables, find_section_kinds(ctx, "__objc_nlcatlist"))
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom])
        }
        self.replaced_atoms: list[AtomId] = []
        self.const_section = add_synthetic_section(ctx, "__DATA", "__objc_const", S_REGULAR)

    def read_list_length(self, category: Category, field_index: int) -> int:
        """Return the entry count of the list in `field_index` of `category`, or -1 if its format is not recognized."""
        tables = self.tables
        if not (reloc := find_pointer_reloc(tables, category.location + field_index * self.word_size)):
            return 0
        list_location = get_pointee(tables, reloc)
        if field_index == metadata.CATEGORY_PROTOCOLS:
            return read_protocol_count(tables, list_location)
        field_count, _ = LIST_FIELDS[field_index]
        return read_entry_count(tables, list_location, field_count)

    def is_mergeable(self, category: Category) -> bool:
        # An older category_t has no class properties field, which only the size of its atom indicates. The category
        # must therefore be the only content of its atom.
        return (
            get_location_offset(category.location) == 0
            and self.tables.atoms.size[get_location_atom(category.location)] <= self.category_size
            and category.location not in self.non_lazy_locations
            and all(self.read_list_length(category, field_index) >= 0 for field_index in LIST_FIELDS)
        )

    def merge_run(self, categories: list[Category], name: str, name_atom: AtomId) -> None:
        """Replace `categories` with one category called `name`. `name_atom` holds that name as a C string."""
        relocs, first_category = self.tables.relocs, categories[0]
        class_referent = relocs.referent[first_category.class_reloc]
        class_symbol_name = self.ctx.get_symbol_name(class_referent) if class_referent > 0 else ""
        symbol_suffix = f"{class_symbol_name.removeprefix('_OBJC_CLASS_$_')}({name})"
        pointers = {
            metadata.CATEGORY_NAME: (-name_atom, 0),
            metadata.CATEGORY_CLASS: (class_referent, relocs.addend[first_category.class_reloc]),
        }
        for field_index in LIST_FIELDS:
            if list_atom := self.concatenate_lists(categories, field_index, symbol_suffix):
                pointers[field_index] = -list_atom, 0
        merged_atom = self.add_category(f"__OBJC_$_CATEGORY_{symbol_suffix}", pointers)
        if self.tables.signs_pointers:
            self.sign_fields(merged_atom, categories)
        # The first __objc_catlist entry is redirected to the merged category, and the others are removed.
        catlist_reloc = self.tables.atoms.first_reloc[first_category.catlist_atom]
        relocs.referent[catlist_reloc], relocs.addend[catlist_reloc] = -merged_atom, 0
        self.replaced_atoms += [category.catlist_atom for category in categories[1:]]
        for category in categories:
            self.replaced_atoms += self.list_category_atoms(category)

    def sign_fields(self, merged_atom: AtomId, categories: list[Category]) -> None:
        """Sign each pointer of the category `merged_atom` like the same field of `categories`."""
        tables = self.tables
        for reloc in range(tables.atoms.first_reloc[merged_atom], tables.atoms.reloc_end[merged_atom]):
            for category in categories:
                copy_signing(tables, reloc, find_pointer_reloc(tables, category.location + tables.relocs.offset[reloc]))

    def list_category_atoms(self, category: Category) -> list[AtomId]:
        """Return the atoms that hold the category_t, the name and the lists of `category`."""
        field_indexes = metadata.CATEGORY_NAME, *LIST_FIELDS
        pointees = [dereference_field(self.tables, category.location, field_index) for field_index in field_indexes]
        return [get_location_atom(location) for location in (category.location, *pointees) if location]

    def add_category(self, symbol_name: str, pointers: dict[int, tuple[Referent, int]]) -> AtomId:
        """Add a category_t. `pointers` maps each non-null field index, in ascending order, to a referent and addend."""
        size_field = self.category_size.to_bytes(self.word_size, "little")
        contents = bytes(metadata.CATEGORY_SIZE_FIELD * self.word_size) + size_field
        atom = self.add_named_atom(symbol_name, contents, len(pointers))
        relocs = self.tables.relocs
        for reloc, (field_index, (referent, addend)) in enumerate(
            pointers.items(), self.tables.atoms.first_reloc[atom]
        ):
            relocs.offset[reloc], relocs.kind[reloc] = field_index * self.word_size, POINTER
            relocs.referent[reloc], relocs.addend[reloc] = referent, addend
        return atom

    def concatenate_lists(self, categories: list[Category], field_index: int, symbol_suffix: str) -> AtomId:
        """Return a new list with the entries in `field_index` of all `categories`, or 0 if there are no entries.

        The runtime uses the first match in a list, so the entries of the last category come first.
        """
        tables, word_size = self.tables, self.word_size
        field_count, symbol_prefix = LIST_FIELDS[field_index]
        lengths = [self.read_list_length(category, field_index) for category in categories]
        if not (entry_count := sum(lengths)):
            return 0
        if field_index == metadata.CATEGORY_PROTOCOLS:
            header, terminator = entry_count.to_bytes(word_size, "little"), bytes(word_size)
        else:
            header, terminator = LIST_HEADER.pack(field_count * word_size, entry_count), b""
        pointer_count = entry_count * field_count
        contents = header + bytes(pointer_count * word_size) + terminator
        atom = self.add_named_atom(symbol_prefix + symbol_suffix, contents, pointer_count)
        reloc, offset = tables.atoms.first_reloc[atom], len(header)
        for category, length in zip(reversed(categories), reversed(lengths), strict=True):
            entries_location = dereference_field(tables, category.location, field_index) + len(header)
            copy_count = length * field_count
            copy_pointer_relocs(tables, reloc, offset, find_pointer_reloc(tables, entries_location), copy_count)
            reloc += copy_count
            offset += copy_count * word_size
        return atom

    def add_named_atom(self, symbol_name: str, contents: bytes, reloc_count: int) -> AtomId:
        """Add an atom to __objc_const, with a local symbol and `reloc_count` uninitialized relocations."""
        input_space, p2align = self.ctx.input_space, self.ctx.target.word_p2align
        data_offset = input_space.add_bytes(contents)
        atom = add_atoms(self.tables, self.const_section, 1, data_offset, len(contents), p2align, reloc_count).start
        encoded_name = os.fsencode(symbol_name)
        add_local_symbol(self.tables, atom, input_space.add_bytes(encoded_name), len(encoded_name), 0)
        return atom
