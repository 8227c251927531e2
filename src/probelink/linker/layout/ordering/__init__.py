"""Orders the atoms of each output section: explicitly ordered atoms first, then the others, then cold functions."""

from probelink.errors import ProbelinkError
from probelink.linker.context import timed_pass
from probelink.linker.layout.ordering.atom_order import AtomOrder
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import ImageProperties
lazy from probelink.linker.layout.ordering.balanced_partitioning import apply_balanced_partitioning
lazy from probelink.linker.layout.ordering.call_graph import apply_call_graph_order
lazy from probelink.linker.layout.ordering.order_file import apply_order_files, write_symbol_order
lazy from probelink.linker.options.settings import Options


@timed_pass
def order_atoms(ctx: LinkContext, image: ImageProperties) -> None:
    """Apply the orderings that the options request. The first ordering that includes an atom takes precedence."""
    options, atom_order = ctx.options, AtomOrder(ctx, image)
    check_ordering_options(options)
    if options.order_files:
        apply_order_files(ctx, atom_order)
    if uses_balanced_partitioning(options):
        apply_balanced_partitioning(ctx, atom_order)
    elif options.call_graph_sort is not False and (profile_kinds := find_section_kinds(ctx, "__cg_profile")):
        apply_call_graph_order(ctx, atom_order, profile_kinds)
    atom_order.reorder_sections()
    if options.symbol_order_path is not None:
        write_symbol_order(ctx, atom_order, options.symbol_order_path)


def uses_balanced_partitioning(options: Options) -> bool:
    return options.startup_sort != "none" or options.compression_sort != "none" or bool(options.compression_groups)


def check_ordering_options(options: Options) -> None:
    if options.startup_sort != "none" and not options.irpgo_profile_path:
        raise ProbelinkError("--bp-startup-sort=function must be used with --irpgo-profile")
    if options.compress_startup and options.startup_sort == "none":
        raise ProbelinkError("--bp-compression-sort-startup-functions must be used with --bp-startup-sort=function")
    if options.call_graph_sort and uses_balanced_partitioning(options):
        raise ProbelinkError(
            "--bp-startup-sort and --bp-compression-sort are incompatible with --call-graph-profile-sort"
        )
