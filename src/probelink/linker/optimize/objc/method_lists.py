"""Converts method lists from pointers to 32-bit relative offsets, which are smaller, read-only and need no fixups."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import store32
from probelink.formats.macho.constants import S_ATTR_NO_DEAD_STRIP, S_LITERAL_POINTERS
from probelink.linker.arch.relocations import ADDRESS_DIVERSITY, IS_SIGNED, KEY_DA, PC_RELATIVE32
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom, get_signing
from probelink.linker.model.ids import AtomId, AtomIds, Referent, Referents, RelocId, SymbolId
from probelink.linker.model.selection import find_nonzero_rows, select_live_atoms
from probelink.linker.model.tables import NEEDS_BINDING, Tables
from probelink.linker.optimize.objc.metadata import (
    CATEGORY_CLASS_METHODS,
    CATEGORY_INSTANCE_METHODS,
    CLASS_ISA,
    CLASS_RO_METHODS,
    LIST_COUNT_OFFSET,
    LIST_HEADER_SIZE,
    METHOD_FIELD_COUNT,
    dereference_field,
    find_pointer_reloc,
    get_location_atom,
    get_location_offset,
    get_pointee,
    locate_class_ro_fields,
    make_location,
    read_entry_count,
)
from probelink.linker.sections import add_synthetic_section, find_section_kinds
from probelink.linker.synthetic import instantiate_template
lazy from probelink.linker.context import LinkContext

RELATIVE_METHOD_LIST_FLAG = 0x8000_0000  # a flag in the entry size field of the list header
RELATIVE_OFFSET_SIZE = 4
RELATIVE_METHOD_SIZE = METHOD_FIELD_COUNT * RELATIVE_OFFSET_SIZE
RELATIVE_LIST_P2ALIGN = 2
METHOD_LIST_DISCRIMINATOR = 0xC310
METHOD_LIST_SIGNING = IS_SIGNED | KEY_DA | ADDRESS_DIVERSITY | METHOD_LIST_DISCRIMINATOR


@timed_pass
def make_method_lists_relative(ctx: LinkContext) -> None:
    """Convert the method lists of classes and categories, and move them to __objc_methlist.

    The name field of a relative method points to a selector reference. Each method gets a new one, and
    `merge_objc_references` later merges the duplicates.
    """
    tables = ctx.tables
    converter = MethodListConverter(tables)
    class_kinds = find_section_kinds(ctx, "__objc_classlist", "__objc_nlclslist")
    category_kinds = find_section_kinds(ctx, "__objc_catlist", "__objc_catlist2", "__objc_nlcatlist")
    converter.select_class_lists(select_live_atoms(tables, class_kinds))
    converter.select_category_lists(select_live_atoms(tables, category_kinds))
    if not converter.method_count:
        return
    list_atoms = find_nonzero_rows(converter.is_selected, tables.atoms.count)
    selref_section = add_synthetic_section(ctx, "__DATA", "__objc_selrefs", S_LITERAL_POINTERS | S_ATTR_NO_DEAD_STRIP)
    method_names = converter.collect_method_names(list_atoms)
    selrefs = instantiate_template(ctx, selref_section, ctx.target.pointer_template, method_names)
    list_section = add_synthetic_section(ctx, "__TEXT", "__objc_methlist", S_ATTR_NO_DEAD_STRIP)
    output_section = tables.section_kinds.output_section[tables.sections.kind[list_section]]
    total_size = len(list_atoms) * LIST_HEADER_SIZE + converter.method_count * RELATIVE_METHOD_SIZE
    data_offset = ctx.input_space.allocate_bytes(total_size)
    converter.convert_lists(list_atoms, selrefs.start, output_section, ctx.input_space.view, data_offset)


@cython.final
@cython.cclass
class MethodListConverter(Tables):
    is_selected: U8s  # indexed by atom: whether it is a method list to convert
    method_count: i64  # the total number of methods in the selected lists

    def __init__(self, tables: Tables) -> None:
        self.share_tables(tables)
        self.is_selected, self.method_count = allocate_u8s(self.atoms.count), 0

    def select_class_lists(self, classlist_atoms: AtomIds) -> None:
        """Select the method lists of the classes that `classlist_atoms` point to, and of their metaclasses."""
        for index in range(len(classlist_atoms)):
            atom: AtomId = classlist_atoms[index]
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                class_location: i64 = get_pointee(self, reloc)
                metaclass_location: i64 = dereference_field(self, class_location, CLASS_ISA)
                self.select_field(locate_class_ro_fields(self, class_location), CLASS_RO_METHODS)
                self.select_field(locate_class_ro_fields(self, metaclass_location), CLASS_RO_METHODS)

    def select_category_lists(self, catlist_atoms: AtomIds) -> None:
        """Select the method lists of the categories that `catlist_atoms` point to."""
        for index in range(len(catlist_atoms)):
            atom: AtomId = catlist_atoms[index]
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                category_location: i64 = get_pointee(self, reloc)
                self.select_field(category_location, CATEGORY_INSTANCE_METHODS)
                self.select_field(category_location, CATEGORY_CLASS_METHODS)

    @cython.cfunc
    def select_field(self, location: i64, field_index: i64) -> None:
        """Select the list that word `field_index` of the structure at `location` points to.

        The offsets in a relative list have no signatures, so on arm64e the pointer to the list must have one.
        """
        reloc: RelocId = find_pointer_reloc(self, location + field_index * self.word_size)
        list_location: i64 = get_pointee(self, reloc)
        self.select_list(list_location)
        if self.signs_pointers and self.is_selected[get_location_atom(list_location)]:
            self.relocs.signing[reloc] = self.relocs.signing[reloc] or METHOD_LIST_SIGNING

    @cython.cfunc
    def select_list(self, location: i64) -> None:
        """Select the list at `location` if it is convertible. The runtime also accepts an unconverted list."""
        atom: AtomId = get_location_atom(location)
        method_count: i64 = read_entry_count(self, location, METHOD_FIELD_COUNT)
        if method_count <= 0 or get_location_offset(location) or self.is_selected[atom]:
            return
        if not self.has_only_method_list(atom, method_count):
            return
        first_reloc: RelocId = self.atoms.first_reloc[atom]
        for reloc in range(first_reloc, self.atoms.reloc_end[atom]):
            if not self.is_convertible_pointer(reloc, (reloc - first_reloc) % METHOD_FIELD_COUNT == 0):
                return
        self.is_selected[atom] = True
        self.method_count += method_count

    @cython.cfunc
    def has_only_method_list(self, atom: AtomId, method_count: i64) -> bool:
        """Return whether `atom` contains nothing but a list of `method_count` methods and padding."""
        symbol: SymbolId = self.atoms.first_symbol[atom]
        while symbol and not self.symbols.offset[symbol]:
            symbol = self.symbols.next_in_atom[symbol]
        pointer_count: i64 = method_count * METHOD_FIELD_COUNT
        padding_size: i64 = self.atoms.size[atom] - LIST_HEADER_SIZE - pointer_count * self.word_size
        reloc_count: i64 = self.atoms.reloc_end[atom] - self.atoms.first_reloc[atom]
        return not symbol and padding_size < self.word_size and reloc_count == pointer_count

    @cython.cfunc
    def is_convertible_pointer(self, reloc: RelocId, is_name_field: bool) -> bool:
        """Return whether `reloc` is resolved at link time. A name field must also point to the start of an atom."""
        referent: Referent = self.relocs.referent[reloc]
        referent_atom: AtomId = get_referent_atom(self, referent)
        if not referent_atom or self.symbols.flags[max(referent, 0)] & NEEDS_BINDING:
            return False
        return not is_name_field or get_pointee(self, reloc) == make_location(referent_atom, 0)

    def collect_method_names(self, list_atoms: AtomIds) -> Referents:
        """Return the name string of each method in `list_atoms`, in order."""
        names: Referents = allocate_i32s(self.method_count)
        name_count: i64 = 0
        for index in range(len(list_atoms)):
            atom: AtomId = list_atoms[index]
            for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom], METHOD_FIELD_COUNT):
                names[name_count] = -get_referent_atom(self, self.relocs.referent[reloc])
                name_count += 1
        return names

    def convert_lists(
        self, list_atoms: AtomIds, first_selref: AtomId, output_section: i64, buffer: U8s, data_offset: i64
    ) -> None:
        """Rewrite `list_atoms` in relative form, with their new contents at `data_offset` in `buffer`.

        Each list keeps its atom, so its symbols and the pointers to it stay valid.
        """
        selref: AtomId = first_selref
        for index in range(len(list_atoms)):
            atom: AtomId = list_atoms[index]
            first_reloc: RelocId = self.atoms.first_reloc[atom]
            field_count: i64 = self.atoms.reloc_end[atom] - first_reloc
            store32(buffer, data_offset, RELATIVE_METHOD_LIST_FLAG | RELATIVE_METHOD_SIZE)
            store32(buffer, data_offset + LIST_COUNT_OFFSET, field_count // METHOD_FIELD_COUNT)
            self.atoms.data_offset[atom] = data_offset
            self.atoms.size[atom] = LIST_HEADER_SIZE + field_count * RELATIVE_OFFSET_SIZE
            self.atoms.output_section[atom], self.atoms.p2align[atom] = output_section, RELATIVE_LIST_P2ALIGN
            self.atoms.alignment_modulus[atom] = 0
            data_offset += self.atoms.size[atom]
            for field_index in range(field_count):
                reloc: RelocId = first_reloc + field_index
                self.relocs.offset[reloc] = LIST_HEADER_SIZE + field_index * RELATIVE_OFFSET_SIZE
                self.relocs.kind[reloc] = PC_RELATIVE32
                if get_signing(self, reloc):
                    self.relocs.signing[reloc] = 0
                if field_index % METHOD_FIELD_COUNT == 0:
                    self.relocs.referent[reloc], self.relocs.addend[reloc] = -selref, 0
                    selref += 1
