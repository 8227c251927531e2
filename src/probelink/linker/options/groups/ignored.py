"""The options that cannot change the output."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options import actions
from probelink.linker.options.actions import ignore_option
from probelink.linker.options.values import (
    parse_integer,
)
lazy from probelink.linker.options.actions import Row

NO_BITCODE_REASON = "Apple no longer accepts embedded bitcode, and the output has none"

# fmt: off
ROWS: list[Row] = [
    ("-dynamic", ignore_option, "Ignored: dynamic linking is the default"),
    ("-ld_classic | -ld_new | -ld64 | -ld_prime | -classic_linker | -new_linker", ignore_option, "Ignored: selects one of Apple's linkers"),
    ("-flavor <darwin>", ignore_option, "Ignored: selects one of LLVM's linkers"),
    ("-O<level>", ignore_option, "Ignored: each optimization has its own option, such as --icf or -objc_category_merging, and fixup opcodes are always compact"),
    ("-arch_multiple", ignore_option, "Ignored: messages about architectures always name the architecture"),
    ("-allow_simulator_linking_to_macosx_dylibs", ignore_option, "Ignored: as in Apple's linker, a simulator image can link only the libsystem libraries of macOS"),
    ("-dtrace <file>", ignore_option, "Ignored: the symbols in the objects describe the DTrace providers"),
    ("-no-deduplicate-symbol-strings", ignore_option, "Ignored: by default, symbol names are not deduplicated in the string table"),
    ("-objc_abi_version <number>", actions.check_objc_abi_version, "Ignored: every supported target uses version 2 of the Objective-C ABI, and another number gets a warning"),
    ("-no_auth_data", ignore_option, "Ignored: signed pointers are never moved to __AUTH segments"),
    ("-not_for_dyld_shared_cache | -debug_variant", ignore_option, "Ignored: no output is marked as eligible for the dyld shared cache, or is checked for it"),
    ("-no_merged_libraries_hook", ignore_option, "Ignored: no output has the hook for mergeable libraries"),
    ("-kexts_use_stubs", ignore_option, "Ignored: applies only to kernel extensions"),
    ("-keep_relocs", ignore_option, "Ignored: the linked images of ld64 have no section relocations either"),
    ("-no_warn_inits | -no_warn_eh_frame_too_large", ignore_option, "Ignored: probelink does not have the warnings that these options disable"),
    ("-warn_stabs | -no_warn_reduced_section_align", ignore_option, "Ignored: probelink does not have the warnings that these options control"),
    ("--dead-strip-duplicates", ignore_option, "Ignored: duplicate symbols that -dead_strip removes are always allowed"),
    ("-no_order_inits | -no_order_data", ignore_option, "Ignored: only the ordering options reorder atoms"),
    ("-no_eh_labels", ignore_option, "Ignored: FDEs never have labels"),
    ("-allow_heap_execute | -read_only_stubs", ignore_option, "Ignored: applies only to i386"),
    ("-exported_symbols_order <file> | -seg_addr_table | -seg_addr_table_filename | -kext_objects_dir", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("--warn-thin-archive-missing-members | --no-warn-thin-archive-missing-members", ignore_option, "Ignored: a missing member of a thin archive is an error when the link needs it"),
    ("-single_module", actions.append_formatted("warnings", "-single_module is obsolete"), "Ignored with a warning, as in Apple's linker: every dylib is a single module"),
    ("-multi_module | -prebind | -noprebind | -nofixprebinding | -prebind_all_twolevel_modules", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-multiply_defined <treatment> | -multiply_defined_unused | -sect_diff_relocs", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-segs_read_only_addr <hex> | -segs_read_write_addr", ignore_option, "Ignored: obsolete in Apple's linker; -segaddr sets the address of a segment"),
    ("-sectobjectsymbols <segment> <section>", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-A <file>", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-y<symbol> | -Y <count>", ignore_option, "Ignored: obsolete in Apple's linker; -why_live shows the references to a symbol"),
    ("-X | -Si | -Sn | -Sp | -M | -b | -m | -no_dead_strip_inits_and_terms | -private_bundle | -run_init_lazily | -slow_stubs", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-noprebind_all_twolevel_modules | -prebind_allow_overlap | -nomultidefs | -twolevel_namespace_hints | -sectorder_detail", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-seglinkedit | -noseglinkedit | -dependent_dr_info | -no_dependent_dr_info | -no_compact_linkedit | -no_kext_objects", ignore_option, "Ignored: obsolete in Apple's linker"),
    ("-objc_gc | -objc_gc_only | -objc_gc_compaction", ignore_option, "Ignored: the Objective-C runtime no longer has garbage collection"),
    actions.make_obsolete_row("-bitcode_bundle", NO_BITCODE_REASON),
    actions.make_obsolete_row("-bitcode_verify", NO_BITCODE_REASON),
    actions.make_obsolete_row("-bitcode_hide_symbols", NO_BITCODE_REASON),
    actions.make_obsolete_row("-bitcode_symbol_map <map>", NO_BITCODE_REASON),
    actions.make_obsolete_row("-bitcode_process_mode <mode>", NO_BITCODE_REASON),
    ("--read-workers=<count> | --slop_scale=<count>", actions.check_value(parse_integer), "Ignored: tunes the implementation of LLVM's linker"),
]
# fmt: on
