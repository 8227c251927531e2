"""The options that control the layout of sections and segments."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options import actions
from probelink.linker.options.actions import append_value, set_values, store_value
from probelink.linker.options.values import (
    parse_alignment,
    parse_hexadecimal,
    split_at_colons,
)
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("-data_const", set_values(data_const=True), "Move the sections that only dyld writes to __DATA_CONST (the default from macOS 10.15 and iOS 13)"),
    ("-no_data_const", set_values(data_const=False), "Keep the sections that only dyld writes in __DATA"),
    ("-const_selrefs", set_values(const_selrefs=True), "Move the selector references to __DATA_CONST, if the output has that segment"),
    ("-no_const_selrefs", set_values(const_selrefs=False), "Keep the selector references in __DATA (the default)"),
    ("-move_to_rw_segment <segment> <file>", actions.add_symbol_move("-move_to_rw_segment"), "Move the variables listed in a file, as SYMBOL or OBJECT:SYMBOL, to this segment"),
    ("-move_to_ro_segment <segment> <file>", actions.add_symbol_move("-move_to_ro_segment", is_read_only=True), "Move the functions and constants listed in a file, as SYMBOL or OBJECT:SYMBOL, to this segment"),
    ("-dirty_data_list <file>", actions.add_symbol_move("-dirty_data_list", "__DATA_DIRTY"), "Move the variables listed in a file, as SYMBOL or OBJECT:SYMBOL, to __DATA_DIRTY"),
    ("-page_align_data_atoms", set_values(page_align_data=True), "Start each variable on its own page, to find the variables that a program writes"),
    ("-rename_section <segment> <section> <new_segment> <new_section>", actions.rename_section, "Rename a section"),
    ("-rename_segment <segment> <new_segment>", actions.rename_segment, "Rename a segment"),
    ("-sectalign <segment> <section> <hex>", actions.set_section_alignment, "Set the alignment of a section, in bytes"),
    ("-segprot <segment> <maximum> <initial>", actions.set_segment_protections, "Set the maximum and initial protections of a segment, such as rw-; they can differ only on x86_64"),
    ("-segaddr <segment> <hex>", actions.set_segment_address, "Set the address of a segment"),
    ("-segalign <hex>", store_value("segment_alignment", parse_alignment), "Set the alignment of all segments (default: the page size)"),
    ("-seg_page_size <segment> <hex>", actions.set_segment_page_size, "Round the size of a segment up to a multiple of this size"),
    ("-section_order <segment> <a:b:c>", actions.set_section_order, "Put these sections first in their segment, in this order"),
    ("-segment_order <a:b:c>", append_value("segment_order", split_at_colons), "Put these segments first after __TEXT, in this order"),
    ("-image_base <hex> | -seg1addr", store_value("image_base", parse_hexadecimal), "Set the address of the Mach-O header, unless the output has chained fixups or is a position-independent executable for dyld"),
    ("-pagezero_size <hex>", store_value("pagezero_size", parse_hexadecimal), "Set the size of the __PAGEZERO segment of an executable"),
    ("-stack_size <hex>", store_value("stack_size", parse_hexadecimal), "Set the size of the main thread's stack"),
    ("-stack_addr <hex>", store_value("stack_address", parse_hexadecimal), "Set the top address of the main thread's stack, in an executable with LC_UNIXTHREAD"),
    ("-no_zero_fill_sections", set_values(zero_fill=False), "Allocate file space for zero-fill sections"),
    ("-merge_zero_fill_sections", set_values(merge_zero_fill=True), "Merge the zero-fill sections of each segment into __zerofill"),
    ("-no_huge", set_values(move_huge_zero_fill=False), "Do not move zero-fill variables above 1 MiB to __DATA,__huge when the image exceeds 2 GiB on x86_64 or 4 GiB on arm64"),
    ("-max_default_common_align <hex>", store_value("max_common_alignment", parse_alignment), "Set the maximum alignment that is derived from the size of a common symbol (default 0x8000, or 0x100 with -preload)"),
    ("-headerpad <hex>", store_value("header_padding", parse_hexadecimal), "Reserve this many bytes for additional load commands (default 0x20), in addition to any slack in the last page of __TEXT"),
    ("-headerpad_max_install_names", set_values(pad_for_install_names=True), "Reserve enough header padding for every install name to grow to 1,024 bytes"),
]
# fmt: on
