"""The whole link, as a sequence of passes. A pass that few links need is imported only when it runs.

Passes modify the model in the context (the tables, files, dylibs and output sections), and return everything else.
A comment states each ordering constraint that the arguments do not show.
"""

from probelink.files import AtomicFile
from probelink.formats.macho.constants import MH_OBJECT, S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS
from probelink.linker.bind.dylib_ordinals import assign_dylib_ordinals
from probelink.linker.bind.got_and_stubs import LazyBindings, create_got_and_stubs
from probelink.linker.bind.relocation_scan import scan_relocations
from probelink.linker.context import LinkContext
from probelink.linker.layout.addresses import assign_addresses, assign_atoms_to_sections
from probelink.linker.layout.image_layout import ImageProperties, Layout
from probelink.linker.layout.ordering import order_atoms
from probelink.linker.layout.segments import has_huge_data, lay_out_segments, may_need_thunks, measure_sections
from probelink.linker.layout.unwind_info import add_unwind_info_section
from probelink.linker.linkedit.builder import build_linkedit
from probelink.linker.load.cpu_subtypes import select_output_subtype
from probelink.linker.load.inputs import LoadResult, load_inputs
from probelink.linker.load.selector_stubs import CLASS_STUB_PREFIX, SELECTOR_STUB_PREFIX
from probelink.linker.model.tables import HAS_OPTIMIZATION_HINTS, HAS_RESOLVERS
from probelink.linker.optimize.literals import merge_literals
from probelink.linker.optimize.unwind_encodings import select_unwind_encodings
from probelink.linker.parse.objects import check_platforms, parse_objects
from probelink.linker.sections import find_section_kinds, find_section_kinds_by_type
from probelink.linker.symbols.aliases import define_aliases
from probelink.linker.symbols.definitions import (
    create_sections_from_files,
    define_commons,
    define_synthetic_symbols,
)
from probelink.linker.symbols.entry_point import resolve_entry_point
from probelink.linker.symbols.exports import compute_exports
from probelink.linker.symbols.undefined import check_symbols, claim_unresolved_symbols
from probelink.linker.write.image import write_image
lazy from probelink.linker.bind.deferred.redirection import redirect_deferred_imports
lazy from probelink.linker.bind.distant_data import keep_got_loads_of_distant_segments, move_huge_zero_fill
lazy from probelink.linker.bind.initializer_slots import prepare_initializer_slots
lazy from probelink.linker.bind.pointer_signing import complete_pointer_signing
lazy from probelink.linker.bind.swift_overlays import remove_force_load_binds
lazy from probelink.linker.layout.load_helpers import move_load_helpers
lazy from probelink.linker.layout.page_alignment import page_align_variables
lazy from probelink.linker.layout.symbol_moves import MovedAtoms, move_listed_symbols
lazy from probelink.linker.layout.thunks import add_thunks
lazy from probelink.linker.linkedit.pointer_alignment import check_pointer_alignment
lazy from probelink.linker.linkedit.section_chains import add_chain_starts_section
lazy from probelink.linker.load.lto.codegen_data import write_codegen_data
lazy from probelink.linker.model.ids import AtomId, SymbolId, SymbolIds
lazy from probelink.linker.optimize.dead_strip import mark_live_atoms
lazy from probelink.linker.optimize.icf.fold import fold_identical_code
lazy from probelink.linker.optimize.objc.categories import check_category_conflicts
lazy from probelink.linker.optimize.objc.category_merging import merge_categories
lazy from probelink.linker.optimize.objc.image_info import merge_objc_image_info
lazy from probelink.linker.optimize.objc.method_lists import make_method_lists_relative
lazy from probelink.linker.optimize.objc.references import merge_objc_references
lazy from probelink.linker.optimize.tail_merge import merge_string_tails
lazy from probelink.linker.probes.dtrace import DtraceSite, add_dof_sections, claim_dtrace_symbols, rewrite_dtrace_sites
lazy from probelink.linker.probes.pseudo_probes import add_pseudo_probe_sections
lazy from probelink.linker.probes.xray import prune_xray_tables, restore_xray_table_order
lazy from probelink.linker.relocatable.pipeline import link_relocatable_object
lazy from probelink.linker.reports.dwarf_unwind import warn_about_dwarf_unwind
lazy from probelink.linker.reports.loading import report_loading
lazy from probelink.linker.reports.map_file import write_map
lazy from probelink.linker.reports.reference_graph import write_reference_graph
lazy from probelink.linker.reports.sdk_imports import write_sdk_imports
lazy from probelink.linker.reports.symbol_layout import report_symbol_layout
lazy from probelink.linker.reports.thunks import report_thunks
lazy from probelink.linker.reports.why_live import report_why_live
lazy from probelink.linker.symbols.binding_options import apply_binding_options, reexport_import_aliases
lazy from probelink.linker.symbols.initializers import (
    add_init_function,
    check_no_initializers,
    move_initializer_first,
    order_initializer_offsets,
)
lazy from probelink.linker.symbols.interposable_references import name_interposable_referents
lazy from probelink.linker.symbols.poison import check_poisoned_symbols
lazy from probelink.linker.symbols.resolvers import create_resolver_stubs
lazy from probelink.linker.symbols.selector_stubs import create_selector_stubs
lazy from probelink.linker.write.optimization_hints import OptimizationHints

DTRACE_PREFIX = "___dtrace_"


def run_pipeline(ctx: LinkContext) -> tuple[LoadResult, Layout | None]:
    """Link, and return the result of loading and the layout. There is no layout if the link ends with LTO."""
    load_result = load_inputs(ctx)
    check_platforms(ctx)
    if ctx.options.trace_files or ctx.options.why_load:
        report_loading(ctx)
    if not load_result.needs_output:
        return load_result, None
    if ctx.options.codegen_data_path:
        write_codegen_data(ctx)
    undefined_symbols = parse_objects(ctx)
    if ctx.options.filetype == MH_OBJECT:
        return load_result, link_relocatable_object(ctx, load_result)
    return load_result, link_image(ctx, load_result, undefined_symbols)


def link_image(ctx: LinkContext, load_result: LoadResult, undefined_symbols: SymbolIds) -> Layout:
    options = ctx.options

    # Symbols. Aliases are defined after the symbols that they may refer to, and exports are computed last.
    define_commons(ctx)
    create_sections_from_files(ctx)
    boundaries = define_synthetic_symbols(ctx, undefined_symbols)
    if objects := ctx.find_objects_with_flag(HAS_RESOLVERS):
        create_resolver_stubs(ctx, objects)
    import_aliases = define_aliases(ctx)
    if selector_symbols := ctx.find_undefined_by_prefix(undefined_symbols, SELECTOR_STUB_PREFIX, CLASS_STUB_PREFIX):
        create_selector_stubs(ctx, selector_symbols)
    if dtrace_symbols := ctx.find_undefined_by_prefix(undefined_symbols, DTRACE_PREFIX):
        claim_dtrace_symbols(ctx, dtrace_symbols)
    entry_point = resolve_entry_point(ctx, import_aliases)
    init_atom = add_init_function(ctx) if options.init_function_name else 0
    compute_exports(ctx, entry_point.symbol)
    if options.overrides_binding:
        apply_binding_options(ctx)
    if ctx.target.has_thumb and (options.exports_are_interposable or options.interposable_symbols):
        name_interposable_referents(ctx)
    if import_aliases:
        reexport_import_aliases(ctx, import_aliases)
    claim_unresolved_symbols(ctx, undefined_symbols, entry_point.symbol)

    # Atoms are moved before they are merged, which happens only within an output section.
    moved_atoms = move_listed_symbols(ctx) if options.symbol_moves else {}
    # The exports are the roots of dead stripping, and determine which functions ICF may fold.
    personalities = optimize_atoms(ctx, dtrace_symbols)

    inspect_live_atoms(ctx)  # before binding adds stubs and GOT slots

    # Binding considers only live atoms. DTrace sites are rewritten first, so that they get no stubs.
    dtrace_sites = rewrite_dtrace_sites(ctx, dtrace_symbols) if dtrace_symbols else []
    if find_section_kinds_by_type(ctx, S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS):
        prepare_initializer_slots(ctx)  # may request stubs from the scan
    if ctx.tables.signs_pointers:
        complete_pointer_signing(ctx)  # may request slots in __auth_got from the scan
    if find_section_kinds(ctx, "__objc_imageinfo"):  # every Swift object that imports an overlay has this section
        remove_force_load_binds(ctx)
    # This pass follows the previous one, whose pointers would prevent deferring a dylib.
    lazy_dylibs, load_helpers = (
        redirect_deferred_imports(ctx, entry_point.symbol, personalities)
        if any(dylib.deferral for dylib in ctx.dylibs)
        else ([], {})
    )
    # The next two passes prevent the scan from relaxing the GOT loads of atoms that will be out of range.
    if options.move_huge_zero_fill and has_huge_data(ctx):
        move_huge_zero_fill(ctx)
    if options.segment_addresses and ctx.target.data_reference_range:
        keep_got_loads_of_distant_segments(ctx)
    is_pie = scan_relocations(ctx)  # marks the symbols that live atoms use, which are the ones to check
    check_symbols(ctx, load_result, undefined_symbols, entry_point.symbol)
    lazy_bindings = create_got_and_stubs(ctx, entry_point.symbol)
    dylibs = assign_dylib_ordinals(ctx)  # lazy binding may have added an import of dyld_stub_binder

    image = ImageProperties(select_output_subtype(ctx), entry_point, is_pie, dylibs, boundaries, lazy_dylibs)
    order_sections(ctx, image, load_result, init_atom)
    if load_helpers:
        move_load_helpers(ctx, load_helpers)
    layout = lay_out_image(ctx, image, dtrace_sites, personalities)
    inspect_layout(ctx, layout, moved_atoms)
    write_output(ctx, layout, lazy_bindings, import_aliases)
    return layout


def optimize_atoms(ctx: LinkContext, dtrace_symbols: list[SymbolId]) -> list[SymbolId]:
    """Mark each input atom as live, dead or folded. Return the personality routines of compact unwind."""
    options = ctx.options
    if options.dead_strip:
        why_live_parents = mark_live_atoms(ctx)
        if options.why_live_patterns:
            report_why_live(ctx, why_live_parents)
    # These passes create selector strings and references, which the two merges that follow then deduplicate.
    if find_section_kinds(ctx, "__objc_imageinfo", "__objc_classlist", "__objc_catlist"):
        merge_objc_image_info(ctx)
        if options.check_category_conflicts:
            check_category_conflicts(ctx)
        if options.merge_categories:
            merge_categories(ctx)
        if options.relative_method_lists:
            make_method_lists_relative(ctx)
    # Merging references requires merged strings, and folding functions requires merged references.
    merge_literals(ctx)
    if find_section_kinds(ctx, "__objc_selrefs", "__objc_classrefs", "__cfstring"):
        merge_objc_references(ctx)
    if options.icf != "none":
        fold_identical_code(ctx, dtrace_symbols)
    if options.tail_merge_strings:  # after ICF, which assumes that a folded atom is at offset 0 of its replacement
        merge_string_tails(ctx)
    # XRay and unwind entries are kept only for the functions that are still live.
    if find_section_kinds(ctx, "xray_instr_map"):
        prune_xray_tables(ctx)
    return select_unwind_encodings(ctx)


def inspect_live_atoms(ctx: LinkContext) -> None:
    """Run the optional checks and reports on the atoms that optimization has kept."""
    if ctx.options.reference_graph_path:
        write_reference_graph(ctx)
    if ctx.options.poisoned_symbols:
        check_poisoned_symbols(ctx)
    if ctx.options.warn_compact_unwind and ctx.options.compact_unwind:
        warn_about_dwarf_unwind(ctx)


def inspect_layout(ctx: LinkContext, layout: Layout, moved_atoms: MovedAtoms) -> None:
    """Run the optional checks and reports on the final layout. A failure here keeps the previous output."""
    options = ctx.options
    if options.unaligned_pointer_policy != "suppress":
        check_pointer_alignment(ctx, layout)
    if options.trace_symbol_layout or options.symbol_layout_path:
        report_symbol_layout(ctx, moved_atoms)
    if options.sdk_imports_path:
        write_sdk_imports(ctx, layout.image)


def order_sections(ctx: LinkContext, image: ImageProperties, load_result: LoadResult, init_atom: AtomId) -> None:
    """Assign the live atoms to their output sections, in their final order."""
    if ctx.options.page_align_data:
        page_align_variables(ctx)
    assign_atoms_to_sections(ctx)
    order_atoms(ctx, image)
    # The order of the XRay tables and of the initializers is mandatory, so it overrides the ordering options.
    if find_section_kinds(ctx, "xray_instr_map"):
        restore_xray_table_order(ctx)
    if ctx.options.init_offsets and load_result.load_order != ctx.loaded_objects:
        order_initializer_offsets(ctx, load_result.load_order)
    if init_atom:
        move_initializer_first(ctx, init_atom)
    if ctx.options.no_inits:
        check_no_initializers(ctx)


def lay_out_image(
    ctx: LinkContext, image: ImageProperties, dtrace_sites: list[DtraceSite], personalities: list[SymbolId]
) -> Layout:
    measure_sections(ctx)
    tentative_layout = lay_out_segments(ctx, image)
    first_thunk = ctx.tables.atoms.count
    if ctx.options.branch_islands and may_need_thunks(ctx, tentative_layout):
        add_thunks(ctx, tentative_layout)
        measure_sections(ctx)
    if ctx.options.verbose_thunks:
        report_thunks(ctx, range(first_thunk, ctx.tables.atoms.count))
    # These sections list functions in output order, so they need the final offset of each atom in its section.
    if dtrace_sites and ctx.options.dtrace_dof:
        add_dof_sections(ctx, dtrace_sites)
    if find_section_kinds(ctx, "__probes"):
        add_pseudo_probe_sections(ctx)
    if ctx.options.chain_starts:
        add_chain_starts_section(ctx)
    add_unwind_info_section(ctx, tentative_layout, personalities)
    layout = lay_out_segments(ctx, image)
    assign_addresses(ctx, layout)
    return layout


def write_output(
    ctx: LinkContext, layout: Layout, lazy_bindings: LazyBindings, import_aliases: dict[SymbolId, SymbolId]
) -> None:
    hints = None
    if (
        ctx.options.optimization_hints
        and ctx.target.has_optimization_hints
        and (objects := ctx.find_objects_with_flag(HAS_OPTIMIZATION_HINTS))
    ):
        hints = OptimizationHints(ctx, objects)
    # __LINKEDIT is built first: it determines the file size, and the lazy binding offsets in the stub helper.
    linkedit = build_linkedit(ctx, layout, lazy_bindings, import_aliases, hints.list_index_tasks() if hints else [])
    output_file = AtomicFile(ctx.options.output_path, executable=True, follow_symlink=False)
    with output_file as file:
        write_image(ctx, linkedit, hints, file, is_seekable=not output_file.in_place)
        if ctx.options.map_path:  # before the output is renamed, so that a failure here keeps the previous output
            write_map(ctx, layout)
