"""The passes of a relocatable link that follow parsing."""

from probelink.linker.context import LinkContext
from probelink.linker.layout.addresses import assign_addresses, assign_atoms_to_sections
from probelink.linker.layout.image_layout import ImageProperties, Layout
from probelink.linker.layout.ordering import order_atoms
from probelink.linker.layout.segments import measure_sections
from probelink.linker.load.cpu_subtypes import select_output_subtype
from probelink.linker.optimize.literals import merge_literals
from probelink.linker.relocatable.labels import assign_labels
from probelink.linker.relocatable.object_file import lay_out_object, write_object
from probelink.linker.relocatable.symbols import check_inputs, compute_symbol_visibility, resolve_aliases
from probelink.linker.relocatable.unwind import rebuild_unwind_info
from probelink.linker.sections import find_section_kinds
from probelink.linker.symbols.definitions import create_sections_from_files, define_commons
from probelink.linker.symbols.entry_point import EntryPoint
lazy from probelink.linker.load.inputs import LoadResult
lazy from probelink.linker.optimize.objc.image_info import merge_objc_image_info
lazy from probelink.linker.probes.pseudo_probes import add_pseudo_probe_sections
lazy from probelink.linker.probes.xray import prune_xray_tables, restore_xray_table_order
lazy from probelink.linker.reports.reference_graph import write_reference_graph
lazy from probelink.linker.reports.symbol_layout import report_symbol_layout
lazy from probelink.linker.symbols.poison import check_poisoned_symbols


def link_relocatable_object(ctx: LinkContext, load_result: LoadResult) -> Layout:
    """Write the parsed inputs as one object file. Relocations stay unbound, so it has no GOT slots or stubs."""
    check_inputs(ctx, load_result)
    if ctx.options.define_commons:
        define_commons(ctx)
    create_sections_from_files(ctx)
    import_aliases = resolve_aliases(ctx)
    compute_symbol_visibility(ctx)

    if find_section_kinds(ctx, "__objc_imageinfo"):
        merge_objc_image_info(ctx)
    merge_literals(ctx)
    if xray_kinds := find_section_kinds(ctx, "xray_instr_map"):
        prune_xray_tables(ctx)
    if ctx.options.reference_graph_path:
        write_reference_graph(ctx)
    if ctx.options.poisoned_symbols:
        check_poisoned_symbols(ctx)
    rebuild_unwind_info(ctx)

    image = ImageProperties(select_output_subtype(ctx), EntryPoint(), ctx.options.pie, [], {})
    assign_atoms_to_sections(ctx)
    order_atoms(ctx, image)
    if xray_kinds:
        restore_xray_table_order(ctx)
    measure_sections(ctx)
    atom_labels = assign_labels(ctx)  # an atom at offset 0 of its section needs no label
    if find_section_kinds(ctx, "__probes"):
        add_pseudo_probe_sections(ctx)
    layout = lay_out_object(ctx, image)
    assign_addresses(ctx, layout)
    if ctx.options.trace_symbol_layout or ctx.options.symbol_layout_path:
        report_symbol_layout(ctx, {})
    write_object(ctx, layout, atom_labels, import_aliases)
    return layout
