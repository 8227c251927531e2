"""The table of the atoms that ICF may fold."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.interner import InternKeys
from probelink.columns.strings import combine_hash
from probelink.columns.types import MASK32, I32s, I64s, U8s, U32s, i64
from probelink.columns.unaligned import load32
from probelink.formats.macho.constants import S_ATTR_PURE_INSTRUCTIONS, VM_PROT_WRITE
from probelink.formats.macho.records import DATA_IN_CODE_LENGTH, DATA_IN_CODE_SIZE
from probelink.linker.model.ids import AtomId, AtomIds, ObjectId, SectionKindId
from probelink.linker.model.input_addresses import find_atom_at_input_address
from probelink.linker.model.selection import select_live_atoms
from probelink.linker.model.tables import Tables
from probelink.linker.optimize.icf.significance import KEEP_UNIQUE
from probelink.linker.sections import get_segment_protections
lazy from probelink.linker.context import LinkContext

DIGEST_SIZE = 8
EXCEPTION_TABLE_SECTION = "__gcc_except_tab"


@cython.final
@cython.cclass
class Candidates(InternKeys):
    """One row for each foldable atom. The key of a row is the hash of its fingerprint, stored in `digests`.

    Rows with the same `canonical_row` form an initial equivalence class, and that row is its representative.
    """

    atom: AtomIds
    data_in_code_hash: U32s
    fingerprint_size: I64s
    has_duplicates: U8s  # the row is the representative of a class with several members
    fingerprint_offset: I64s  # the offset of a representative's fingerprint in the buffer that all threads share
    edge_count: I32s
    first_edge: I32s  # an index into `edges`, set only in classes with several members

    # These fields are not indexed by row.
    digests: U8s
    edges: I32s  # the row that each edge leads to
    atom_row: I32s  # indexed by atom; 0 if the atom is not a candidate
    significance: U8s  # indexed by atom; a significant atom keeps a unique address, so only calls to it are edges


def is_read_only_code(ctx: LinkContext, kind: SectionKindId) -> bool:
    section_kinds = ctx.tables.section_kinds
    segment_name = ctx.output_sections[section_kinds.output_section[kind]].segment_name
    _, initial_protection = get_segment_protections(ctx, segment_name)
    return bool(section_kinds.flags[kind] & S_ATTR_PURE_INSTRUCTIONS and not initial_protection & VM_PROT_WRITE)


def find_foldable_section_kinds(ctx: LinkContext) -> list[SectionKindId]:
    return [
        kind
        for kind, (_, section_name) in enumerate(ctx.section_names)
        if section_name == EXCEPTION_TABLE_SECTION or is_read_only_code(ctx, kind)
    ]


def collect_candidates(ctx: LinkContext, significance: U8s) -> Candidates:
    """Return a table of the live, non-empty atoms in foldable sections whose `significance` is not KEEP_UNIQUE."""
    tables: Tables = ctx.tables
    atoms: AtomIds = select_live_atoms(tables, find_foldable_section_kinds(ctx))
    candidates: Candidates = Candidates(len(atoms))
    candidates.digests = allocate_u8s(DIGEST_SIZE * candidates.capacity)
    candidates.atom_row = allocate_i32s(tables.atoms.count)
    candidates.significance = significance
    with cython.nogil:
        for index in range(len(atoms)):
            atom: AtomId = atoms[index]
            if tables.atoms.data_offset[atom] and tables.atoms.size[atom] and significance[atom] != KEEP_UNIQUE:
                candidates.atom[candidates.count], candidates.atom_row[atom] = atom, candidates.count
                candidates.count += 1
    for obj in ctx.loaded_objects:
        hash_data_in_code(tables, candidates, obj)
    return candidates


@cython.cfunc
@cython.nogil
def hash_data_in_code(tables: Tables, candidates: Candidates, obj: ObjectId) -> None:
    """Add each LC_DATA_IN_CODE entry of `obj` to the `data_in_code_hash` of the candidate that contains it."""
    entry_offset: i64 = tables.objects.data_in_code_start[obj]
    while entry_offset + DATA_IN_CODE_SIZE <= tables.objects.data_in_code_end[obj]:
        input_address: i64 = load32(tables.data, entry_offset)
        atom: AtomId = find_atom_at_input_address(tables, obj, input_address)
        row: i64 = candidates.atom_row[atom]
        if row:
            offset_in_atom: i64 = input_address - tables.atoms.input_address[atom]
            length_and_kind: i64 = load32(tables.data, entry_offset + DATA_IN_CODE_LENGTH)
            offset_hash: i64 = combine_hash(candidates.data_in_code_hash[row], offset_in_atom) & MASK32
            candidates.data_in_code_hash[row] = combine_hash(offset_hash, length_and_kind) & MASK32
        entry_offset += DATA_IN_CODE_SIZE


def allocate_class_storage(candidates: Candidates) -> tuple[int, int]:
    """Allocate edges and fingerprint offsets for the classes with several members. The keys must be interned.

    Return the total size of their representatives' fingerprints, and the largest fingerprint size of any member.
    """
    edge_count: i64 = 0
    total_size: i64 = 0
    max_size: i64 = 0
    with cython.nogil:
        # A representative precedes the other members, so in reverse order its `has_duplicates` is already set.
        for row in range(candidates.count - 1, 0, -1):
            if candidates.canonical_row[row] != row:
                candidates.has_duplicates[candidates.canonical_row[row]] = True
            elif candidates.has_duplicates[row]:
                candidates.fingerprint_offset[row] = total_size
                total_size += candidates.fingerprint_size[row]
            else:
                continue
            max_size = max(max_size, candidates.fingerprint_size[row])
            candidates.first_edge[row] = edge_count
            edge_count += candidates.edge_count[row]
    candidates.edges = allocate_i32s(edge_count)
    return total_size, max_size
