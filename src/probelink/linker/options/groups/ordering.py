"""The options that order the atoms of a section."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options import actions
from probelink.linker.options.actions import append_value, set_values, store_value
from probelink.linker.options.values import (
    make_choice_parser,
)
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("-order_file <path>", append_value("order_files"), "Put the functions, data and C strings listed in a file first in their sections"),
    ("-sectorder <segment> <section> <path>", actions.add_section_order_file, "Read an order file; a legacy form of -order_file whose segment and section are ignored"),
    ("-order_file_statistics", set_values(order_file_statistics=True), "Warn about each line of an order file that matches nothing"),
    ("--irpgo-profile=<path>", store_value("irpgo_profile_path"), "Read the temporal profile for --bp-startup-sort from this path"),
    ("--bp-startup-sort=<none,function>", store_value("startup_sort", make_choice_parser("none", "function")), "Order the functions in the temporal profile to reduce page faults at startup"),
    ("--irpgo-profile-sort=<path>", store_value("irpgo_profile_path", startup_sort="function"), "Order functions for startup by this profile; a legacy form of --irpgo-profile with --bp-startup-sort=function"),
    ("--bp-compression-sort=<none,function,data,both> | --compression-sort=<none,function,data,both>", store_value("compression_sort", make_choice_parser("none", "function", "data", "both")), "Order functions, data or both to reduce the compressed size of the output"),
    ("--bp-compression-sort-section=<glob[=layout_priority[=match_priority]]>", actions.add_compression_group, "Order the input sections whose joined names, such as __TEXT__text, match the glob as one group, to reduce the compressed size; for both priorities, the lowest comes first"),
    ("--bp-compression-sort-startup-functions | --compression-sort-startup-functions", set_values(compress_startup=True), "Also order startup functions for compression, within each page"),
    ("--no-bp-compression-sort-startup-functions | --no-compression-sort-startup-functions", set_values(compress_startup=False), "Do not order startup functions for compression (the default)"),
    ("--verbose-bp-section-orderer", set_values(verbose_ordering=True), "Print what balanced partitioning ordered, and how much of the profile it resolved"),
    ("--call-graph-profile-sort", set_values(call_graph_sort=True), "Order functions by the call graph profile in the objects (the default without a --bp- sort)"),
    ("--no-call-graph-profile-sort", set_values(call_graph_sort=False), "Do not order functions by the call graph profile"),
    ("--print-symbol-order=<path>", store_value("symbol_order_path"), "Write the ordered symbols to this path, as an order file"),
]
# fmt: on
