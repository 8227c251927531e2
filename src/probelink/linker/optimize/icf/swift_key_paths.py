"""Finds the accessors by whose addresses the Swift runtime tells key paths apart, which --icf=all must not fold.

A key path to a computed property holds an identifier, which is the address of the property's getter unless the property
is dispatched dynamically. Two key paths are equal if their identifiers are.
"""

import cython

from probelink.columns.strings import starts_with
from probelink.columns.types import Bytes, U8s, i64
from probelink.columns.unaligned import load32
from probelink.linker.arch.relocations import DIFFERENCE32, PC_RELATIVE32, POINTER
from probelink.linker.model.accessors import get_referent_atom, is_code, is_global
from probelink.linker.model.ids import AtomId, InputSymbolId, RelocId, SymbolId
from probelink.linker.model.tables import DEAD_STRIP_ROOT, LIVE, NEEDS_BINDING, Tables
from probelink.linker.optimize.icf.significance import KEEP_UNIQUE
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.context import LinkContext

# In a key path pattern or a property descriptor, the header of a computed component precedes a relative pointer to its
# identifier. The mask covers the kind of the component, and the payload bits that are 0 if the identifier is a pointer.
COMPONENT_HEADER_SIZE = 4
COMPUTED_COMPONENT = 0x0200_0000
COMPUTED_COMPONENT_MASK = 0x7F37_FFF0

# An accessor's mangled name ends with its storage, its kind and, if it is static, one more letter.
VARIABLE, SUBSCRIPT = 0x76, 0x69  # "v" and "i"
GETTER, READ_COROUTINE, YIELDING_BORROW = 0x67, 0x72, 0x79  # "g", "r" and "y"
STATIC_MEMBER = 0x5A  # "Z"


def mark_key_path_identifiers(ctx: LinkContext, significance: U8s) -> None:
    """Set `significance` to KEEP_UNIQUE for each function that may identify a key path in this image or in a client."""
    marker = IdentifierMarker(ctx.tables, significance)
    marker.mark_exported_accessors(memoryview(b"_$s"))
    if find_section_kinds(ctx, "__swift5_typeref"):  # every pattern names its root type in this section
        marker.mark_component_identifiers()


@cython.final
@cython.cclass
class IdentifierMarker(Tables):
    significance: U8s  # indexed by atom

    def __init__(self, tables: Tables, significance: U8s) -> None:
        self.share_tables(tables)
        self.significance = significance

    def mark_exported_accessors(self, swift_prefix: Bytes) -> None:
        """Mark the exported accessors, because a client of a module that is not resilient builds its own components."""
        with cython.nogil:
            for symbol in range(1, self.symbols.count):
                if (
                    is_global(self, symbol)
                    and self.symbols.flags[symbol] & (DEAD_STRIP_ROOT | NEEDS_BINDING)
                    and self.is_accessor(symbol, swift_prefix)
                ):
                    self.mark_function(self.symbols.atom[symbol])

    @cython.cfunc
    @cython.nogil
    def is_accessor(self, symbol: SymbolId, swift_prefix: Bytes) -> bool:
        name: InputSymbolId = self.symbols.input_symbol[symbol]
        if not starts_with(self.data, self.input_symbols.start[name], swift_prefix):
            return False
        name_end: i64 = self.input_symbols.start[name] + self.input_symbols.length[name]
        name_end -= self.data[name_end - 1] == STATIC_MEMBER
        storage_kind: i64 = self.data[name_end - 2]
        accessor_kind: i64 = self.data[name_end - 1]
        return storage_kind in (VARIABLE, SUBSCRIPT) and accessor_kind in (GETTER, READ_COROUTINE, YIELDING_BORROW)

    def mark_component_identifiers(self) -> None:
        """Mark the identifier of each component. Components are recognized by content, since their labels are local."""
        with cython.nogil:
            for atom in range(1, self.atoms.count):
                if self.atoms.state[atom] == LIVE and self.atoms.data_offset[atom] and not is_code(self, atom):
                    for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                        if self.is_identifier(atom, reloc):
                            self.mark_identifier(get_referent_atom(self, self.relocs.referent[reloc]))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def is_identifier(self, atom: AtomId, reloc: RelocId) -> bool:
        kind: i64 = self.relocs.kind[reloc]
        header_offset: i64 = self.relocs.offset[reloc] - COMPONENT_HEADER_SIZE
        if kind not in (DIFFERENCE32, PC_RELATIVE32) or header_offset < 0:
            return False
        header: i64 = load32(self.data, self.atoms.data_offset[atom] + header_offset)
        return header & COMPUTED_COMPONENT_MASK == COMPUTED_COMPONENT

    @cython.cfunc
    @cython.nogil
    def mark_identifier(self, atom: AtomId) -> None:
        """Mark `atom`, or the function that it points to if the compiler emitted it in place of a GOT slot."""
        self.mark_function(atom)
        reloc: RelocId = self.atoms.first_reloc[atom]
        if self.atoms.reloc_end[atom] == reloc + 1 and self.relocs.kind[reloc] == POINTER:
            self.mark_function(get_referent_atom(self, self.relocs.referent[reloc]))

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def mark_function(self, atom: AtomId) -> None:
        if atom and is_code(self, atom):
            self.significance[atom] = KEEP_UNIQUE
