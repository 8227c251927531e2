"""The state of a relocation encoder, and the functions that append plain and scattered relocation entries."""

import cython

from probelink.columns.types import I32s, I64s, U8s, U32s, i64
from probelink.columns.unaligned import store_word
from probelink.errors import FormatError
from probelink.formats.macho.constants import CPU_TYPE_ARM
from probelink.formats.macho.relocations import (
    R_EXTERN_SHIFT,
    R_LENGTH_MASK,
    R_LENGTH_SHIFT,
    R_PCREL_SHIFT,
    R_SCATTERED,
    R_SCATTERED_ADDRESS_MASK,
    R_SCATTERED_LENGTH_SHIFT,
    R_SCATTERED_PCREL_SHIFT,
    R_SCATTERED_TYPE_SHIFT,
    R_SYMBOLNUM_MASK,
    R_TYPE_SHIFT,
)
from probelink.linker.arch.relocations import ABSOLUTE32, DIFFERENCE32, DIFFERENCE64, POINTER
from probelink.linker.model.accessors import get_signing, resolve_replacement
from probelink.linker.model.ids import AtomId, Referent, RelocId, SymbolId, SymbolIds
from probelink.linker.model.tables import Tables

# The values of r_length: the base-2 logarithm of the field size in bytes.
R_LENGTH_8_BITS = 0
R_LENGTH_32_BITS = 2
R_LENGTH_64_BITS = 3


@cython.cclass
class RelocationEncoder(Tables):
    """The state of one thread that writes relocation entries and implicit addends."""

    atom_label: SymbolIds  # indexed by atom: the symbol at its start
    symtab_index: I32s  # indexed by symbol
    section_number: I64s  # indexed by output section

    contents: U8s  # the contents of all sections, indexed by address
    entry_words: U32s  # the encoded entries, two words each
    word_count: i64

    # The relocation that is being encoded.
    atom: AtomId
    reloc: RelocId
    field_address: i64
    section_address: i64


@cython.cfunc
@cython.inline
@cython.nogil
def is_section_relative(tables: Tables, reloc: RelocId) -> bool:
    """Return whether `reloc` is encoded with the address of its referent instead of a symbol index."""
    atom: AtomId = -tables.relocs.referent[reloc]
    if atom <= 0 or get_signing(tables, reloc):
        return False
    if tables.cputype == CPU_TYPE_ARM:
        return True
    is_absolute: bool = tables.relocs.kind[reloc] in (POINTER, ABSOLUTE32)
    return is_absolute and 0 <= tables.relocs.addend[reloc] < tables.atoms.size[atom]


@cython.cfunc
@cython.inline
@cython.nogil
def is_data_relocation(kind: i64) -> bool:
    return kind in (POINTER, ABSOLUTE32, DIFFERENCE32, DIFFERENCE64)


@cython.cfunc
@cython.inline
@cython.nogil
def get_r_address(encoder: RelocationEncoder) -> i64:
    """Return the offset of the current field in its section."""
    return encoder.field_address - encoder.section_address


@cython.cfunc
@cython.inline
@cython.nogil
def pack_bit_fields(r_type: i64, r_length: i64, is_pcrel: bool) -> i64:
    """Return the second word of a relocation_info, without r_symbolnum and r_extern."""
    r_pcrel: i64 = is_pcrel
    return r_type << R_TYPE_SHIFT | r_length << R_LENGTH_SHIFT | r_pcrel << R_PCREL_SHIFT


@cython.cfunc
@cython.inline
@cython.nogil
def append_entry(encoder: RelocationEncoder, first_word: i64, second_word: i64) -> None:
    encoder.entry_words[encoder.word_count] = first_word
    encoder.entry_words[encoder.word_count + 1] = second_word
    encoder.word_count += 2


@cython.cfunc
@cython.inline
@cython.nogil
def append_plain_entry(encoder: RelocationEncoder, bit_fields: i64, r_symbolnum: i64) -> None:
    append_entry(encoder, get_r_address(encoder), bit_fields | r_symbolnum)


@cython.cfunc
@cython.inline
@cython.nogil
def append_scattered_entry(encoder: RelocationEncoder, bit_fields: i64, r_address: i64, r_value: i64) -> None:
    """Append a scattered_relocation_info. `bit_fields` is a result of `pack_bit_fields`."""
    if r_address > R_SCATTERED_ADDRESS_MASK:
        raise_scattered_address_error(r_address)
    scattered_fields: i64 = (bit_fields >> R_TYPE_SHIFT) << R_SCATTERED_TYPE_SHIFT
    scattered_fields |= (bit_fields >> R_LENGTH_SHIFT & R_LENGTH_MASK) << R_SCATTERED_LENGTH_SHIFT
    scattered_fields |= (bit_fields >> R_PCREL_SHIFT & 1) << R_SCATTERED_PCREL_SHIFT
    append_entry(encoder, R_SCATTERED | scattered_fields | r_address, r_value)


@cython.cfunc
@cython.inline
@cython.nogil
def append_extern_entry(encoder: RelocationEncoder, bit_fields: i64, referent: Referent) -> None:
    """Append an entry that refers to the symbol `referent`, or to its label if `referent` is an atom."""
    symbol: SymbolId = referent if referent > 0 else encoder.atom_label[resolve_replacement(encoder, -referent)]
    symtab_index: i64 = encoder.symtab_index[symbol]
    if symtab_index > R_SYMBOLNUM_MASK:
        raise_symbol_index_error(symtab_index)
    append_plain_entry(encoder, bit_fields | 1 << R_EXTERN_SHIFT, symtab_index)


@cython.cfunc
@cython.inline
@cython.nogil
def append_referent_entry(encoder: RelocationEncoder, bit_fields: i64) -> i64:
    """Append an extern or section-relative entry for the current relocation. Return the value of its field."""
    referent: Referent = encoder.relocs.referent[encoder.reloc]
    if not is_section_relative(encoder, encoder.reloc):
        append_extern_entry(encoder, bit_fields, referent)
        return encoder.relocs.addend[encoder.reloc]
    append_plain_entry(encoder, bit_fields, encoder.section_number[encoder.atoms.output_section[-referent]])
    return encoder.atoms.address[-referent] + encoder.relocs.addend[encoder.reloc]


@cython.cfunc
@cython.nogil
def encode_data_relocation(encoder: RelocationEncoder, kind: i64, r_type: i64, subtractor_type: i64) -> None:
    """Encode a pointer or a difference as an entry of `r_type`. A `subtractor_type` entry precedes a difference."""
    is_64_bit: bool = kind == DIFFERENCE64 or (kind == POINTER and encoder.word_size == 8)
    r_length: i64 = R_LENGTH_64_BITS if is_64_bit else R_LENGTH_32_BITS
    value: i64 = 0
    if kind in (DIFFERENCE32, DIFFERENCE64):
        subtrahend_reloc: RelocId = encoder.reloc + 1
        subtractor_fields: i64 = pack_bit_fields(subtractor_type, r_length, False)
        append_extern_entry(encoder, subtractor_fields, encoder.relocs.referent[subtrahend_reloc])
        value = -encoder.relocs.addend[subtrahend_reloc]
    value += append_referent_entry(encoder, pack_bit_fields(r_type, r_length, False))
    store_word(encoder.contents, encoder.field_address, 1 << r_length, value)


# The caller of the encoder prefixes these messages with a description of the relocation.


@cython.cfunc
@cython.nogil
def raise_scattered_address_error(r_address: i64) -> None:
    raise FormatError(f"needs a scattered relocation, but its section offset {r_address} exceeds the limit of 16 MiB")


@cython.cfunc
@cython.nogil
def raise_symbol_index_error(symtab_index: i64) -> None:
    raise FormatError(f"cannot be encoded: symbol index {symtab_index} does not fit in the 24 bits of r_symbolnum")
