"""Creates synthetic atoms and symbols. Later passes relocate and lay them out like those of the inputs."""

import cython

from probelink.columns.arrays import allocate_i32s
from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import copy_bytes
from probelink.linker.model.ids import (
    AtomId,
    InputSymbolId,
    Referents,
    RelocId,
    SectionId,
    SymbolId,
)
from probelink.linker.model.tables import DEFINED, LIVE, Tables
lazy from probelink.linker.arch.targets import Template
lazy from probelink.linker.context import LinkContext


def add_atoms(
    tables: Tables,
    section: SectionId,
    atom_count: i64,
    data_offset: i64,
    size: i64,
    p2align: i64,
    relocs_per_atom: i64 = 0,
) -> range:
    """Add `atom_count` live atoms that share the `size` bytes at `data_offset`, or are zero-filled if that is 0.

    The atoms of one section must be consecutive rows.
    """
    first_atom: AtomId = tables.atoms.extend(atom_count)
    reloc: RelocId = tables.relocs.extend(atom_count * relocs_per_atom)
    tables.sections.first_atom[section] = tables.sections.first_atom[section] or first_atom
    tables.sections.atom_end[section] = first_atom + atom_count
    for atom in range(first_atom, first_atom + atom_count):
        tables.atoms.section[atom], tables.atoms.state[atom] = section, LIVE
        tables.atoms.output_section[atom] = tables.section_kinds.output_section[tables.sections.kind[section]]
        tables.atoms.data_offset[atom], tables.atoms.size[atom], tables.atoms.p2align[atom] = data_offset, size, p2align
        tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom] = reloc, reloc + relocs_per_atom
        reloc += relocs_per_atom
    return range(first_atom, first_atom + atom_count)


def add_atom_with_data(ctx: LinkContext, section: SectionId, contents: bytes, p2align: int = 0) -> AtomId:
    return add_atoms(ctx.tables, section, 1, ctx.input_space.add_bytes(contents), len(contents), p2align).start


def instantiate_template(ctx: LinkContext, section: SectionId, template: Template, *operands: Referents) -> range:
    """Add one copy of `template` for each row of `operands`, which has a column of referents for each operand."""
    code, relocs = template.code, template.relocs
    data_offset = ctx.input_space.add_bytes(code)
    atoms = add_atoms(ctx.tables, section, len(operands[0]), data_offset, len(code), template.p2align, len(relocs))
    for reloc_index, (offset, kind, indirection, operand, addend) in enumerate(relocs):
        set_relocs(ctx.tables, atoms.start, reloc_index, offset, kind, indirection, addend, operands[operand])
    if template.signing and ctx.tables.signs_pointers:
        sign_first_relocs(ctx.tables, atoms.start, atoms.stop, template.signing)
    return atoms


def sign_first_relocs(tables: Tables, first_atom: AtomId, end_atom: AtomId, signing: i64) -> None:
    for atom in range(first_atom, end_atom):
        tables.relocs.signing[tables.atoms.first_reloc[atom]] = signing


def set_relocs(
    tables: Tables,
    first_atom: AtomId,
    reloc_index: i64,
    offset: i64,
    kind: i64,
    indirection: i64,
    addend: i64,
    referents: Referents,
) -> None:
    """Fill in the relocation at `reloc_index` of consecutive atoms, one for each of `referents`."""
    for index in range(len(referents)):
        reloc: RelocId = tables.atoms.first_reloc[first_atom + index] + reloc_index
        tables.relocs.offset[reloc], tables.relocs.kind[reloc] = offset, kind
        tables.relocs.indirection[reloc] = indirection
        tables.relocs.referent[reloc], tables.relocs.addend[reloc] = referents[index], addend


def make_atom_referents(first_atom: AtomId, atom_count: i64, step: i64 = 1) -> Referents:
    """Return referents for `atom_count` atoms from `first_atom`. A `step` of 0 repeats the same atom."""
    referents: Referents = allocate_i32s(atom_count)
    for index in range(atom_count):
        referents[index] = -(first_atom + index * step)
    return referents


@cython.ccall
def define_symbol_at_atom(tables: Tables, symbol: SymbolId, atom: AtomId, flags: i64) -> None:
    """Define `symbol` at the start of `atom`, and add `flags` to its flags."""
    tables.symbols.kind[symbol], tables.symbols.flags[symbol] = DEFINED, tables.symbols.flags[symbol] | flags
    tables.symbols.atom[symbol], tables.symbols.offset[symbol] = atom, 0
    tables.symbols.next_in_atom[symbol] = tables.atoms.first_symbol[atom]
    tables.atoms.first_symbol[atom] = symbol


@cython.ccall
def add_local_symbol(tables: Tables, atom: AtomId, name_start: i64, name_length: i64, flags: i64) -> SymbolId:
    """Define a new local symbol at the start of `atom`. Its name is at `name_start` in the input space."""
    input_symbol: InputSymbolId = tables.input_symbols.extend(1)
    symbol: SymbolId = tables.symbols.extend(1)
    tables.input_symbols.start[input_symbol], tables.input_symbols.length[input_symbol] = name_start, name_length
    tables.input_symbols.symbol[input_symbol], tables.symbols.input_symbol[symbol] = symbol, input_symbol
    define_symbol_at_atom(tables, symbol, atom, flags)
    return symbol


def add_suffixed_symbols(ctx: LinkContext, first_atom: AtomId, referents: Referents, suffix: bytes, flags: i64) -> None:
    """Add a local symbol to each atom from `first_atom`, named after its element of `referents` plus `suffix`."""
    tables: Tables = ctx.tables
    input_space: U8s = ctx.input_space.view
    suffix_length: i64 = len(suffix)
    suffix_start: i64 = ctx.input_space.add_bytes(suffix)
    total_length: i64 = 0
    for index in range(len(referents)):
        total_length += (
            tables.input_symbols.length[tables.symbols.input_symbol[max(referents[index], 0)]] + suffix_length
        )
    offset: i64 = ctx.input_space.allocate_bytes(total_length)
    for index in range(len(referents)):
        input_symbol: InputSymbolId = tables.symbols.input_symbol[max(referents[index], 0)]
        length: i64 = tables.input_symbols.length[input_symbol]
        copy_bytes(input_space, offset, tables.data, tables.input_symbols.start[input_symbol], length)
        copy_bytes(input_space, offset + length, tables.data, suffix_start, suffix_length)
        add_local_symbol(tables, first_atom + index, offset, length + suffix_length, flags)
        offset += length + suffix_length
