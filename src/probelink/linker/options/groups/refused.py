"""The options that are refused, each with the reason."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options.actions import reject_option
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("-make_mergeable | -add_mergeable_debug_hook", reject_option, "mergeable libraries are not implemented, because Apple does not document their LC_ATOM_INFO metadata; link a static library or a regular dylib"),
    ("-merge-l<name> | -merge_framework | -merge_library | -no_merge-l<name> | -no_merge_framework | -no_merge_library", reject_option, "mergeable libraries are not implemented, because Apple does not document their LC_ATOM_INFO metadata; link a static library or a regular dylib"),
    ("-kext | -kernel | -dylinker", reject_option, "probelink does not link kernel extensions, the kernel or dyld"),
    ("-arch_variant <name>", reject_option, "Apple does not document how its newer linker derives a second slice; link each architecture separately and combine them with lipo"),
    ("-text_exec", reject_option, "dyld requires an executable __TEXT; for firmware, move the code with -rename_section __TEXT __text __TEXT_EXEC __text"),
    ("-fvmlib", reject_option, "no supported system loads fixed virtual memory libraries"),
    ("-threaded_starts_section | -rebase_section | -fixup_chains_steal_pointers", reject_option, "this fixup format is specific to Apple's own firmware, and ld(1) omits it; use -fixup_chains_section"),
    ("-add_split_seg_info", reject_option, "only Apple's builder of the dyld shared cache reads split segment information"),
    ("-memory_layout_file <file>", reject_option, "probelink does not read the region descriptions of Apple's newer linker; use -move_to_ro_segment, -move_to_rw_segment, -segaddr and -segment_order"),
    ("-force_symbols_coalesce_list <file>", reject_option, "this undocumented option coalesces symbols without marking them as weak definitions; use -force_symbols_weak_list"),
    ("-remove_swift_reflection_metadata_sections", reject_option, "type descriptors would keep pointing to the removed sections; compile with -Xfrontend -disable-reflection-metadata"),
    ("-snapshot_dir <directory>", reject_option, "link snapshots are specific to Apple's linker; use --reproduce"),
    ("-debug_snapshot | -pause | -verbose_optimization_hints", reject_option, "this undocumented option debugs Apple's linker itself; see --reproduce and -print_statistics"),
]
# fmt: on
