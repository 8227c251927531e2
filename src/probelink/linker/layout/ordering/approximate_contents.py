"""Approximates the relocated contents of atoms before they have final addresses, for compression ordering."""

import cython

from probelink.columns.arrays import allocate_i64s, allocate_u8s, pack_i64s
from probelink.columns.types import MASK32, I64s, U8s, i64
from probelink.columns.unaligned import align_up, copy_bytes, load32, store32
from probelink.linker.arch.approximate_relocations import encode_approximate_field, get_instruction_stride
from probelink.linker.model.accessors import (
    get_direct_referent,
    get_referent_atom,
    get_referent_offset,
    is_code,
    resolve_replacement,
)
from probelink.linker.model.ids import AtomId, AtomIds, Referent, RelocId
from probelink.linker.model.tables import Tables
from probelink.order.ngrams import PADDING, Contents
lazy from probelink.linker.context import LinkContext

FIELD_SIZE = 4


@cython.cfunc
@cython.inline
@cython.nogil
def estimate_referent_address(tables: Tables, section_addresses: I64s, reloc: RelocId) -> i64:
    """Return the tentative address of the referent of `reloc`, plus the addend. An import uses its symbol index."""
    referent: Referent = get_direct_referent(tables, reloc)
    atom: AtomId = resolve_replacement(tables, get_referent_atom(tables, referent))
    addend: i64 = tables.relocs.addend[reloc] & MASK32
    if not atom:
        return referent + addend
    atom_address: i64 = section_addresses[tables.atoms.output_section[atom]] + tables.atoms.output_offset[atom]
    return atom_address + get_referent_offset(tables, referent) + addend


def build_approximate_contents(ctx: LinkContext, atoms: AtomIds) -> Contents:
    """Return the bytes of `atoms`, relocated with the latest tentative layout. Node `n` is `atoms[n]`."""
    tables: Tables = ctx.tables
    section_addresses: I64s = pack_i64s([section.address for section in ctx.output_sections])
    node_offsets: I64s = allocate_i64s(len(atoms) + 1)
    node_sizes: I64s = allocate_i64s(len(atoms))
    for node in range(len(atoms)):
        node_sizes[node] = tables.atoms.size[atoms[node]]
        node_offsets[node + 1] = node_offsets[node] + node_sizes[node]
    buffer: U8s = allocate_u8s(node_offsets[len(atoms)] + PADDING)
    with cython.nogil:
        for node in range(len(atoms)):
            atom: AtomId = atoms[node]
            if tables.atoms.data_offset[atom]:
                copy_bytes(buffer, node_offsets[node], tables.data, tables.atoms.data_offset[atom], node_sizes[node])
            for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
                if tables.relocs.offset[reloc] + FIELD_SIZE <= node_sizes[node]:
                    field_offset: i64 = node_offsets[node] + tables.relocs.offset[reloc]
                    field: i64 = load32(buffer, field_offset)
                    address: i64 = estimate_referent_address(tables, section_addresses, reloc)
                    store32(buffer, field_offset, encode_approximate_field(tables.relocs.kind[reloc], field, address))
    stride: i64 = get_instruction_stride(tables.cputype) if is_code(tables, atoms[0]) else 1
    return Contents(buffer, node_offsets, node_sizes, stride)


def list_reference_edges(tables: Tables, atoms: list[AtomId]) -> list[tuple[int, int]]:
    """Return the source and the referent of each relocation between two of `atoms`, as indexes into `atoms`."""
    node_by_atom = {atom: node for node, atom in enumerate(atoms)}
    edges = []
    for node, atom in enumerate(atoms):
        for reloc in range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom]):
            referent_atom = resolve_replacement(tables, get_referent_atom(tables, tables.relocs.referent[reloc]))
            referent_node = node_by_atom.get(referent_atom)
            if referent_node is not None:
                edges.append((node, referent_node))
    return edges


def compute_padded_sizes(tables: Tables, atoms: AtomIds) -> I64s:
    """Return the size of each of `atoms`, rounded up to a multiple of its alignment."""
    padded_sizes: I64s = allocate_i64s(len(atoms))
    for node in range(len(atoms)):
        alignment: i64 = 1  # a typed variable makes the shift a 64-bit operation
        alignment <<= tables.atoms.p2align[atoms[node]]
        padded_sizes[node] = align_up(tables.atoms.size[atoms[node]], alignment)
    return memoryview(padded_sizes)
