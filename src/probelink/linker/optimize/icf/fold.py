"""Implements --icf: folds each class of identical functions, or of identical exception tables, into one member."""

lazy from collections.abc import Callable

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s
from probelink.columns.interner import Interner
from probelink.columns.types import I32s, U8s, i64
from probelink.errors import ProbelinkError
from probelink.linker.arch.targets import Template
from probelink.linker.context import timed_pass
from probelink.linker.model.alignment import get_start_p2align, merge_alignment
from probelink.linker.model.ids import AtomId, AtomIds, Referents, SymbolId
from probelink.linker.model.selection import find_nonzero_rows, find_references
from probelink.linker.model.tables import FOLDED, Tables
from probelink.linker.optimize.icf.candidates import Candidates, allocate_class_storage, collect_candidates
from probelink.linker.optimize.icf.fingerprints import Fingerprinter
from probelink.linker.optimize.icf.refinement import refine_partition
from probelink.linker.optimize.icf.significance import KEEP_UNIQUE, compute_address_significance
from probelink.linker.optimize.icf.swift_key_paths import mark_key_path_identifiers
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section
from probelink.linker.synthetic import instantiate_template
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.optimize.icf.report import report_folded_functions
lazy from probelink.linker.patterns import match_symbols

ROWS_PER_TASK = 2048


@timed_pass
def fold_identical_code(ctx: LinkContext, dtrace_symbols: list[SymbolId]) -> None:
    """Mark each duplicate atom FOLDED. With --icf=safe_thunks, add a thunk for each one with a significant address."""
    tables, icf_level = ctx.tables, ctx.options.icf
    jump_template = ctx.target.jump_template
    uses_thunks = icf_level == "safe_thunks"
    if uses_thunks and not jump_template:
        raise ProbelinkError(f"--icf=safe_thunks is not available for {ctx.target.name}; use --icf=safe")
    if icf_level == "all":
        significance = allocate_u8s(tables.atoms.count)
        mark_key_path_identifiers(ctx, significance)
    else:
        significance = compute_address_significance(ctx, uses_thunks=uses_thunks)
    if dtrace_symbols:
        for atom, _ in find_references(tables, dtrace_symbols):
            significance[atom] = KEEP_UNIQUE  # the name of a DTrace probe includes the name of its function
    if ctx.options.unfolded_symbols:
        is_listed = match_symbols(ctx, ctx.options.unfolded_symbols, externals_only=False)
        for symbol in find_nonzero_rows(is_listed, tables.symbols.count):
            if atom := tables.symbols.atom[symbol]:
                significance[atom] = KEEP_UNIQUE
    candidates = collect_candidates(ctx, significance)
    group_by_fingerprint(ctx, candidates)
    row_count = candidates.count
    class_ids = refine_partition(
        candidates.canonical_row[:row_count], candidates.first_edge, candidates.edge_count, candidates.edges
    )
    thunk_size = len(jump_template.code) if jump_template else 0
    atoms_needing_thunks = fold_classes(tables, candidates.atom[:row_count], class_ids, significance, thunk_size)
    if ctx.options.verbose_icf:  # before the thunks take the symbols of their atoms
        report_folded_functions(ctx, candidates.atom[:row_count], thunk_size * len(atoms_needing_thunks))
    if jump_template and atoms_needing_thunks:
        add_icf_thunks(ctx, jump_template, atoms_needing_thunks)


def group_by_fingerprint(ctx: LinkContext, candidates: Candidates) -> None:
    """Set `candidates.canonical_row`, so that two rows share it only if their fingerprints are equal byte for byte."""
    task_starts = range(1, candidates.count, ROWS_PER_TASK)
    thread_count = min(ctx.threads.thread_count, len(task_starts))
    fingerprinters = [
        Fingerprinter(ctx.tables, candidates, ctx.target.unwind_dwarf_mode, ctx.options.compact_unwind)
        for _ in range(thread_count)
    ]

    def run_phase(method: Callable[[Fingerprinter, int, int], None]) -> None:
        task_queue = iter(task_starts)

        def run_worker(thread_index: int) -> None:
            for first_row in task_queue:
                method(fingerprinters[thread_index], first_row, min(first_row + ROWS_PER_TASK, candidates.count))

        ctx.threads.run_indexed(run_worker, thread_count)

    run_phase(Fingerprinter.hash_fingerprints)
    Interner(candidates.digests, candidates).intern(1, candidates.count, ctx.threads)
    # The shared buffer holds the representatives' fingerprints, followed by a scratch area for each thread.
    total_size, max_size = allocate_class_storage(candidates)
    shared_buffer = allocate_u8s(total_size + thread_count * max_size)
    for thread_index, fingerprinter in enumerate(fingerprinters):
        fingerprinter.set_buffer(shared_buffer, total_size + thread_index * max_size, max_size)
    run_phase(Fingerprinter.write_representatives)
    run_phase(Fingerprinter.verify_duplicates)


def fold_classes(tables: Tables, atoms: AtomIds, class_ids: I32s, significance: U8s, thunk_size: i64) -> AtomIds:
    """Fold each class into one member, and return the folded atoms that need a thunk.

    `atoms` and `class_ids` are indexed by candidate row. The replacement is the first member with a significant
    address, or else the first member. A significant atom is folded only if it is larger than `thunk_size`.
    """
    class_replacement: AtomIds = allocate_i32s(len(atoms))
    atoms_needing_thunks: AtomIds = allocate_i32s(len(atoms))
    thunk_count: i64 = 0
    with cython.nogil:
        for row in range(1, len(atoms)):
            replacement: AtomId = class_replacement[class_ids[row]]
            if not replacement or significance[atoms[row]] > significance[replacement]:
                class_replacement[class_ids[row]] = atoms[row]
        for row in range(1, len(atoms)):
            atom: AtomId = atoms[row]
            replacement = class_replacement[class_ids[row]]
            if atom == replacement or (significance[atom] and tables.atoms.size[atom] <= thunk_size):
                continue
            tables.atoms.state[atom], tables.atoms.replacement[atom] = FOLDED, replacement
            merge_alignment(tables, replacement, atom)
            if significance[atom]:
                atoms_needing_thunks[thunk_count] = atom
                thunk_count += 1
    return memoryview(atoms_needing_thunks)[:thunk_count]


def add_icf_thunks(ctx: LinkContext, jump_template: Template, folded_atoms: AtomIds) -> None:
    """For each of `folded_atoms`, add a thunk that jumps to its replacement, and move its symbols to the thunk."""
    tables: Tables = ctx.tables
    destinations: Referents = allocate_i32s(len(folded_atoms))
    for index in range(len(folded_atoms)):
        destinations[index] = -tables.atoms.replacement[folded_atoms[index]]
    section = add_synthetic_section(ctx, "__TEXT", "__text", CODE_FLAGS)
    first_thunk: AtomId = instantiate_template(ctx, section, jump_template, destinations).start
    for index in range(len(folded_atoms)):
        atom: AtomId = folded_atoms[index]
        thunk: AtomId = first_thunk + index
        tables.atoms.output_section[thunk] = tables.atoms.output_section[atom]
        tables.atoms.thunk_target[thunk] = tables.atoms.replacement[atom]
        tables.atoms.p2align[thunk] = max(tables.atoms.p2align[thunk], get_start_p2align(tables, atom))
        symbol: SymbolId = tables.atoms.first_symbol[atom]
        tables.atoms.first_symbol[thunk], tables.atoms.first_symbol[atom] = symbol, 0
        while symbol:
            tables.symbols.atom[symbol] = thunk
            symbol = tables.symbols.next_in_atom[symbol]
