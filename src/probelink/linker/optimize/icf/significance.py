"""Finds the address-significant atoms, whose addresses a program may compare, for --icf=safe and safe_thunks."""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load32
from probelink.errors import ErrorContext, FormatError
from probelink.formats.macho.constants import S_ATTR_LIVE_SUPPORT
from probelink.formats.macho.records import SECTION_NRELOC, SECTION_RELOFF
from probelink.formats.macho.relocations import R_EXTERN_SHIFT, R_SECOND_WORD, R_SYMBOLNUM_MASK, RELOCATION_SIZE
from probelink.linker.arch.addends import get_addend_bias
from probelink.linker.model.accessors import (
    get_referent_atom,
    get_section_flags,
    is_code,
    is_global,
    read_section_field,
)
from probelink.linker.model.ids import AtomId, ObjectId, RelocId, SectionId
from probelink.linker.model.selection import select_sections
from probelink.linker.model.tables import DEAD_STRIP_ROOT, LIVE, NEEDS_BINDING, Tables
from probelink.linker.optimize.eh_frame import is_eh_frame
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.context import LinkContext

# The significance of an atom. It is 0 if the address is not significant.
THUNK_ALLOWED = 1  # the atom may be folded if a thunk keeps its address unique
KEEP_UNIQUE = 2  # the atom must not be folded


def compute_address_significance(ctx: LinkContext, *, uses_thunks: bool) -> U8s:
    """Return the significance of each atom. No atom is THUNK_ALLOWED unless `uses_thunks` is true."""
    tables = ctx.tables
    marker = SignificanceMarker(tables, THUNK_ALLOWED if uses_thunks else KEEP_UNIQUE)
    addrsig_sections = {
        tables.sections.object[section]: section
        for section in select_sections(tables, find_section_kinds(ctx, "__llvm_addrsig"))
    }
    for obj in ctx.loaded_objects:
        if obj in addrsig_sections:
            with ErrorContext(ctx.get_object_name(obj)):
                marker.read_addrsig_table(obj, addrsig_sections[obj])
        else:
            marker.mark_all_significant(obj)
    marker.mark_exports()
    if uses_thunks:
        marker.forbid_unsafe_thunks()
    return marker.significance


@cython.final
@cython.cclass
class SignificanceMarker(Tables):
    significance: U8s  # indexed by atom
    significance_level: i64  # the value that `mark_atom` stores

    def __init__(self, tables: Tables, significance_level: i64) -> None:
        self.share_tables(tables)
        self.significance, self.significance_level = allocate_u8s(self.atoms.count), significance_level

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def mark_atom(self, atom: AtomId) -> None:
        if atom and is_code(self, atom):
            self.significance[atom] = self.significance_level

    @cython.cfunc
    @cython.nogil
    def mark_section(self, section: SectionId) -> None:
        for atom in range(self.sections.first_atom[section], self.sections.atom_end[section]):
            self.mark_atom(atom)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def mark_symbol(self, obj: ObjectId, symbol_index: i64) -> None:
        """Mark the atom that defines the symbol at `symbol_index` in the symbol table of `obj`."""
        self.mark_atom(
            self.symbols.atom[self.input_symbols.symbol[self.objects.first_input_symbol[obj] + symbol_index]]
        )

    def read_addrsig_table(self, obj: ObjectId, section: SectionId) -> None:
        """Mark the referents of the relocations of `section`, which form the address-significance table of `obj`.

        An entry refers to a symbol, or to a section in the case of a temporary label.
        """
        header_offset: i64 = self.sections.header_offset[section]
        table_offset: i64 = self.objects.start[obj] + read_section_field(self, header_offset, SECTION_RELOFF)
        for index in range(read_section_field(self, header_offset, SECTION_NRELOC)):
            bit_fields: i64 = load32(self.data, table_offset + index * RELOCATION_SIZE + R_SECOND_WORD)
            r_symbolnum: i64 = bit_fields & R_SYMBOLNUM_MASK
            is_extern: bool = bit_fields >> R_EXTERN_SHIFT & 1 != 0
            if is_extern and r_symbolnum < self.objects.symbol_count[obj]:
                self.mark_symbol(obj, r_symbolnum)
            elif not is_extern and 0 < r_symbolnum <= self.objects.section_count[obj]:
                self.mark_section(self.objects.first_section[obj] + r_symbolnum - 1)
            else:
                index_description = "symbol index" if is_extern else "section number"
                raise FormatError(
                    f"__llvm_addrsig relocation {index}: r_symbolnum {r_symbolnum} is not a valid {index_description}"
                )

    def mark_all_significant(self, obj: ObjectId) -> None:
        """Mark all code that `obj` defines or refers to, for an object that has no address-significance table."""
        for section_index in range(self.objects.section_count[obj]):
            self.mark_section(self.objects.first_section[obj] + section_index)
        for symbol_index in range(self.objects.symbol_count[obj]):
            self.mark_symbol(obj, symbol_index)

    def mark_exports(self) -> None:
        """Mark the exports, because the tables do not cover uses by other images.

        An export of an executable is marked only if it is a root of dead stripping or dyld binds it.
        """
        for symbol in range(1, self.symbols.count):
            if is_global(self, symbol) and self.symbols.flags[symbol] & (DEAD_STRIP_ROOT | NEEDS_BINDING):
                self.mark_atom(self.symbols.atom[symbol])

    def forbid_unsafe_thunks(self) -> None:
        """Mark a significant atom KEEP_UNIQUE unless every reference to it uses a symbol and has offset 0."""
        with cython.nogil:
            for symbol in range(1, self.symbols.count):
                if self.symbols.offset[symbol]:
                    self.forbid_thunk(self.symbols.atom[symbol])
            for atom in range(1, self.atoms.count):
                if self.atoms.state[atom] == LIVE and not self.is_function_metadata(atom):
                    for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                        if not self.is_symbol_start_reference(reloc):
                            self.forbid_thunk(get_referent_atom(self, self.relocs.referent[reloc]))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_symbol_start_reference(self, reloc: RelocId) -> bool:
        bias: i64 = get_addend_bias(self.cputype, self.relocs.kind[reloc])
        return self.relocs.referent[reloc] >= 0 and self.relocs.addend[reloc] + bias == 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_function_metadata(self, atom: AtomId) -> bool:
        """Return whether `atom` is in an unwind or XRay table. The entries of a folded function are removed."""
        return is_eh_frame(self, self.atoms.section[atom]) or get_section_flags(self, atom) & S_ATTR_LIVE_SUPPORT != 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def forbid_thunk(self, atom: AtomId) -> None:
        if self.significance[atom]:
            self.significance[atom] = KEEP_UNIQUE
