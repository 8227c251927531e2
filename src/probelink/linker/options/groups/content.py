"""The options that control optimizations and synthetic content."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options import actions
from probelink.linker.options.actions import append_value, set_values, store_value
from probelink.linker.options.values import (
    make_choice_parser,
    read_symbol_list,
)
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("-dead_strip", set_values(dead_strip=True), "Remove unreachable code and data"),
    ("--icf=<level>", store_value("icf", make_choice_parser("none", "safe", "safe_thunks", "all")), "Set the level of identical code folding: none (the default), safe, safe_thunks or all"),
    ("-deduplicate", actions.enable_folding, "Enable identical code folding, as --icf=safe does, unless --icf has selected a level"),
    ("-no_deduplicate", set_values(icf="none"), "Disable identical code folding, as --icf=none does"),
    ("-keep_duplicate <glob>", append_value("unfolded_symbols"), "Exclude the matching functions from identical code folding"),
    ("-keep_duplicates_list <file>", append_value("unfolded_symbols", read_symbol_list), "Exclude the functions listed in a file from identical code folding"),
    ("--keep-icf-stabs", set_values(keep_icf_stabs=True), "Keep folded functions in the debug map"),
    ("--deduplicate-strings", set_values(merge_strings=True), "Merge identical C strings and CFStrings (the default)"),
    ("--no-deduplicate-strings", set_values(merge_strings=False), "Do not merge identical C strings and CFStrings"),
    ("--tail-merge-strings", set_values(tail_merge_strings=True), "Merge a C string into another of which it is a suffix"),
    ("--no-tail-merge-strings", set_values(tail_merge_strings=False), "Do not merge a C string into another of which it is a suffix (the default)"),
    ("-ignore_optimization_hints", set_values(optimization_hints=False), "Do not apply the linker optimization hints that shorten arm64 address computations"),
    ("--separate-cstring-literal-sections", set_values(separate_cstring_sections=True), "Keep the C string sections separate, as Apple's linker does (the default)"),
    ("--no-separate-cstring-literal-sections", set_values(separate_cstring_sections=False), "Combine the C string sections of __TEXT into __cstring, except for selector names"),
    ("-objc_stubs_fast", set_values(objc_stubs="fast"), "Generate selector stubs that jump directly to objc_msgSend (the default)"),
    ("-objc_stubs_small", set_values(objc_stubs="small"), "Generate smaller selector stubs that share one stub for objc_msgSend; arm64 only"),
    ("-objc_relative_method_lists", set_values(relative_method_lists=True), "Write Objective-C method lists with 32-bit relative offsets (the default from macOS 11 and iOS 14, except in x86_64 executables)"),
    ("-no_objc_relative_method_lists", set_values(relative_method_lists=False), "Write Objective-C method lists with pointers"),
    ("-objc_category_merging", set_values(merge_categories=True), "Merge the Objective-C categories of each class into one"),
    ("-no_objc_category_merging", set_values(merge_categories=False), "Do not merge Objective-C categories (the default)"),
    ("--check-category-conflicts", set_values(check_category_conflicts=True), "Warn if an Objective-C class and its categories define a method more than once"),
    ("-no_dtrace_dof", set_values(dtrace_dof=False), "Rewrite DTrace probe sites as disabled, but omit the DOF sections"),
    ("-fixup_chains", set_values(chained_fixups=True), "Write chained fixups (the default from macOS 12 and iOS 13.4)"),
    ("-no_fixup_chains", set_values(chained_fixups=False), "Write rebase and bind opcodes instead of chained fixups"),
    ("-bind_at_load", set_values(bind_at_load=True), "Bind every symbol at load time instead of lazily"),
    ("-init_offsets", set_values(init_offsets=True), "Write initializers as offsets instead of pointers (the default with chained fixups)"),
    ("-pie", set_values(pie=True), "Write a position-independent executable (the default)"),
    ("-no_pie", set_values(pie=False), "Write an executable that loads at a fixed address; ignored on arm64"),
    ("-read_only_relocs <treatment>", store_value("read_only_relocs", make_choice_parser("error", "warning", "suppress")), "Set the treatment of fixups in read-only segments: error (the default), warning or suppress; 32-bit ARM only"),
    ("-unaligned_pointers <treatment>", store_value("unaligned_pointer_policy", make_choice_parser("error", "warning", "suppress")), "Set the treatment of a fixup that is not aligned to the pointer size: suppress (the default), warning or error"),
    ("-no_compact_unwind", set_values(compact_unwind=False), "Omit __unwind_info, and keep all of __eh_frame"),
    ("-keep_dwarf_unwind", set_values(keep_dwarf_unwind=True), "Keep all of __eh_frame in addition to __unwind_info (the default before macOS 10.9 and iOS 7)"),
    ("-no_keep_dwarf_unwind", set_values(keep_dwarf_unwind=False), "Keep only the __eh_frame entries that __unwind_info cannot encode"),
    ("-no_branch_islands", set_values(branch_islands=False), "Do not insert thunks; an out-of-range branch is then an error"),
    ("-function_starts", set_values(function_starts=True), "Write LC_FUNCTION_STARTS (the default)"),
    ("-no_function_starts", set_values(function_starts=False), "Omit LC_FUNCTION_STARTS"),
    ("-data_in_code_info", set_values(data_in_code=True), "Write LC_DATA_IN_CODE (the default)"),
    ("-no_data_in_code_info", set_values(data_in_code=False), "Omit LC_DATA_IN_CODE"),
]
# fmt: on
