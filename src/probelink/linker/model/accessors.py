"""Accessors for the tables. The build inlines a copy into each kernel that imports one."""

import cython

from probelink.columns.types import i64
from probelink.columns.unaligned import load32, load_word
from probelink.formats.macho.constants import S_ATTR_INSTRUCTIONS, SECTION_TYPE
from probelink.formats.macho.records import NLIST_VALUE, SECTION_ADDR, SECTION_FIXED_SIZE
from probelink.linker.model.ids import (
    AtomId,
    InputSymbolId,
    ObjectId,
    Referent,
    RelocId,
    SymbolId,
)
from probelink.linker.model.tables import (
    ABSOLUTE,
    DEFINED,
    DIRECT,
    EXTERNAL,
    FOLDED,
    LIVE,
    PRIVATE_EXTERN,
    REFERENCE_FLAGS,
    VIA_AUTH_GOT,
    VIA_GOT,
    VIA_STUB,
    WEAK_REFERENCE,
    Tables,
)


@cython.cfunc
@cython.inline
@cython.nogil
def get_nlist_offset(tables: Tables, obj: ObjectId, symbol_index: i64) -> i64:
    return tables.objects.symbol_table_start[obj] + symbol_index * (NLIST_VALUE + tables.word_size)


@cython.cfunc
@cython.inline
@cython.nogil
def read_nlist_value(tables: Tables, input_symbol: InputSymbolId) -> i64:
    """Return the n_value of `input_symbol`, which must come from an nlist."""
    obj: ObjectId = tables.input_symbols.object[input_symbol]
    nlist_offset: i64 = get_nlist_offset(tables, obj, input_symbol - tables.objects.first_input_symbol[obj])
    return load_word(tables.data, nlist_offset + NLIST_VALUE, tables.word_size)


@cython.cfunc
@cython.inline
@cython.nogil
def get_section_header_offset(tables: Tables, obj: ObjectId, section_index: i64) -> i64:
    return tables.objects.section_table_start[obj] + section_index * (SECTION_FIXED_SIZE + 3 * tables.word_size)


@cython.cfunc
@cython.inline
@cython.nogil
def read_section_field(tables: Tables, header_offset: i64, field_offset: i64) -> i64:
    """Return a 32-bit field of a section header. `field_offset` counts from the end of the addr and size fields."""
    return load32(tables.data, header_offset + SECTION_ADDR + 2 * tables.word_size + field_offset)


@cython.cfunc
@cython.inline
@cython.nogil
def get_section_flags(tables: Tables, atom: AtomId) -> i64:
    """Return the type and attributes of the input section of `atom`."""
    return tables.section_kinds.flags[tables.sections.kind[tables.atoms.section[atom]]]


@cython.cfunc
@cython.inline
@cython.nogil
def get_section_type(tables: Tables, atom: AtomId) -> i64:
    return get_section_flags(tables, atom) & SECTION_TYPE


@cython.cfunc
@cython.inline
@cython.nogil
def is_code(tables: Tables, atom: AtomId) -> bool:
    return get_section_flags(tables, atom) & S_ATTR_INSTRUCTIONS != 0


@cython.cfunc
@cython.inline
@cython.nogil
def get_referent_atom(tables: Tables, referent: Referent) -> AtomId:
    """Return the atom that contains `referent`, or 0 if it is absolute or outside this image."""
    return -referent if referent < 0 else tables.symbols.atom[referent]


@cython.cfunc
@cython.inline
@cython.nogil
def get_referent_offset(tables: Tables, referent: Referent) -> i64:
    """Return the offset of `referent` in its atom."""
    return 0 if referent < 0 else tables.symbols.offset[referent]


@cython.cfunc
@cython.inline
@cython.nogil
def resolve_replacement(tables: Tables, atom: AtomId) -> AtomId:
    """Return the atom that holds the bytes of `atom` in the output, which is `atom` itself unless it is folded."""
    while tables.atoms.state[atom] == FOLDED:
        atom = tables.atoms.replacement[atom]
    return atom


@cython.cfunc
@cython.inline
@cython.nogil
def get_direct_referent(tables: Tables, reloc: RelocId) -> Referent:
    """Return the referent of `reloc`, or the stub or GOT slot of that referent if `reloc` is indirect."""
    referent: Referent = tables.relocs.referent[reloc]
    indirection: i64 = tables.relocs.indirection[reloc]
    if indirection == DIRECT:
        return referent
    if indirection == VIA_STUB:
        return -tables.symbols.stub_atom[referent]
    if indirection == VIA_GOT:
        return -tables.symbols.got_atom[referent]
    return -tables.symbols.auth_got_atom[referent] if indirection == VIA_AUTH_GOT else referent


@cython.cfunc
@cython.inline
@cython.nogil
def request_function_slot(tables: Tables, symbol: SymbolId) -> None:
    """Request the GOT slot through which a stub or the unwinder calls `symbol`. On arm64e, that slot is signed."""
    if tables.signs_pointers:
        tables.symbols.needs_auth_got[symbol] = True
    else:
        tables.symbols.needs_got[symbol] = True


@cython.cfunc
@cython.inline
@cython.nogil
def get_function_slot(tables: Tables, symbol: SymbolId) -> AtomId:
    """Return the slot that `request_function_slot` requested for `symbol`."""
    return tables.symbols.auth_got_atom[symbol] if tables.signs_pointers else tables.symbols.got_atom[symbol]


@cython.cfunc
@cython.inline
@cython.nogil
def get_signing(tables: Tables, reloc: RelocId) -> i64:
    """Return `Relocs.signing`, without touching the pages of that column unless the output signs pointers."""
    return tables.relocs.signing[reloc] if tables.signs_pointers else 0


@cython.cfunc
@cython.inline
@cython.nogil
def get_referent_address(tables: Tables, referent: Referent) -> i64:
    return tables.atoms.address[-referent] if referent < 0 else tables.symbols.address[referent]


@cython.cfunc
@cython.inline
@cython.nogil
def is_in_output(tables: Tables, symbol: SymbolId) -> bool:
    """Return whether the output contains the definition of `symbol`."""
    if tables.symbols.kind[symbol] != DEFINED:
        return tables.symbols.kind[symbol] == ABSOLUTE
    state: i64 = tables.atoms.state[tables.symbols.atom[symbol]]
    return state in (LIVE, FOLDED)


@cython.cfunc
@cython.inline
@cython.nogil
def is_global(tables: Tables, symbol: SymbolId) -> bool:
    return tables.symbols.flags[symbol] & (EXTERNAL | PRIVATE_EXTERN) == EXTERNAL


@cython.cfunc
@cython.inline
@cython.nogil
def is_weak_import(tables: Tables, symbol: SymbolId) -> bool:
    return tables.symbols.flags[symbol] & REFERENCE_FLAGS == WEAK_REFERENCE
