"""The options that control symbol resolution, the exports and the symbol table."""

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
    ("-undefined <treatment>", store_value("undefined_policy", make_choice_parser("error", "warning", "suppress", "dynamic_lookup")), "Set the treatment of undefined symbols: error (the default), warning, suppress or dynamic_lookup"),
    ("-U <symbol>", append_value("allowed_undefined_symbols"), "Allow this symbol to be undefined, so that dyld looks it up at run time"),
    ("-u <symbol>", append_value("required_symbols"), "Require a definition of this symbol, and do not dead-strip it"),
    ("-twolevel_namespace", set_values(flat_namespace=False), "Record which dylib defines each import (the default)"),
    ("-flat_namespace | -force_flat_namespace", set_values(flat_namespace=True), "Make dyld search every image for each import; the link also searches the dependencies of input dylibs"),
    ("-interposable", set_values(interposable=True), "Make all exports interposable: the image refers to them through pointers that dyld binds"),
    ("-interposable_list <file>", append_value("interposable_symbols", read_symbol_list), "Make the exports listed in a file interposable"),
    ("-force_symbol_weak <glob>", append_value("force_weak_symbols"), "Make the matching exports weak definitions"),
    ("-force_symbols_weak_list <file>", append_value("force_weak_symbols", read_symbol_list), "Make the exports listed in a file weak definitions"),
    ("-force_symbol_not_weak <glob>", append_value("force_not_weak_symbols"), "Make the matching exports strong definitions"),
    ("-force_symbols_not_weak_list <file>", append_value("force_not_weak_symbols", read_symbol_list), "Make the exports listed in a file strong definitions"),
    ("-weak_reference_mismatches <treatment>", store_value("weak_mismatch_policy", make_choice_parser("non-weak", "weak", "error")), "Set the treatment of an import with both weak and non-weak references: non-weak (the default), weak or error"),
    ("-exported_symbol <glob>", append_value("exported_symbols", has_export_list=True), "Export the matching symbols, and hide all that are not listed"),
    ("-exported_symbols_list <file>", actions.append_export_list("-exported_symbols_list", "exported_symbols", has_export_list=True), "Export the symbols that match a file of names and globs, and hide all that are not listed"),
    ("-no_exported_symbols", set_values(has_export_list=True, no_exported_symbols=True), "Export no symbols"),
    ("-unexported_symbol <glob>", append_value("unexported_symbols"), "Do not export the matching symbols"),
    ("-unexported_symbols_list <file>", append_value("unexported_symbols", read_symbol_list), "Do not export the symbols that match a file of names and globs"),
    ("-reexported_symbols_list <file>", actions.append_export_list("-reexported_symbols_list", "reexported_symbols"), "Re-export the symbols of other dylibs that are listed in a file"),
    ("-export_dynamic", set_values(export_dynamic=True), "Preserve the exports of an executable during -dead_strip and LTO"),
    ("-alias <symbol> <alias>", actions.add_alias, "Define an alias for a symbol; an imported symbol is re-exported under the alias"),
    ("-alias_list <file>", actions.add_alias_list, "Define aliases from a file that has a symbol and its alias on each line"),
    ("-i<alias:symbol>", actions.add_joined_alias, "Define an alias for a symbol; a legacy form of -alias"),
    ("-poison_symbol <glob>", append_value("poisoned_symbols"), "Fail if live code or data refers to a matching external symbol"),
    ("-poison_symbols_list <file>", append_value("poisoned_symbols", read_symbol_list), "Fail if live code or data refers to an external symbol that is listed in a file"),
    ("-no_weak_imports", set_values(no_weak_imports=True), "Fail if a symbol is imported weakly"),
    ("-no_weak_exports", set_values(no_weak_exports=True), "Fail if a weak definition is exported"),
    ("-warn_weak_exports", set_values(warn_weak_exports=True), "Warn if a weak definition is exported"),
    ("-no_inits", set_values(no_inits=True), "Fail if the output has a static initializer"),
    ("-allow_dead_duplicates", set_values(allow_duplicates=True), "With -dead_strip, allow duplicate symbols; the last definition on the command line prevails"),
    ("-duplicate_symbols <treatment>", store_value("duplicate_policy", make_choice_parser("error", "warning")), "Report every duplicate symbol that -dead_strip tolerates, even a dead one, as an error or a warning"),
    ("-commons <treatment>", store_value("commons_policy", make_choice_parser("ignore_dylibs", "use_dylibs", "error")), "If a dylib defines a common symbol: ignore_dylibs (the default), use_dylibs or error"),
    ("-warn_commons", set_values(warn_commons=True), "Warn if a dylib defines a common symbol"),
    ("-S", set_values(strip_debug=True), "Omit the debug map (stabs)"),
    ("-x", actions.strip_all_locals, "Omit local symbols"),
    ("-s", actions.strip_all_symbols, "Omit the debug map and local symbols, as Apple's linker does although it reports -s as obsolete"),
    ("-non_global_symbols_strip_list <file>", append_value("strip_local_patterns", read_symbol_list, strip_locals=False), "Omit the local symbols listed in a file"),
    ("-non_global_symbols_no_strip_list <file>", append_value("keep_local_patterns", read_symbol_list, keep_listed_locals=True, strip_locals=False), "Omit all local symbols except those listed in a file"),
    ("-oso_prefix <path>", store_value("oso_prefix"), "Remove this prefix from the paths in the debug map; . means the current directory"),
    ("-add_ast_path <path>", append_value("ast_paths"), "Add the path of a Swift module to the debug map"),
    ("-reproducible", set_values(zero_modification_times=True), "Write 0 for all modification times in the debug map, including those of archive members"),
]
# fmt: on
