"""The options that control messages and reports."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options.actions import append_formatted, append_value, set_values, store_value
from probelink.linker.options.values import make_choice_parser, parse_integer
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("--help | -help | --help-hidden", set_values(show_help=True), "Print the list of options"),
    ("--version", set_values(show_version=True), "Print the version"),
    ("-version_details", set_values(show_version_details=True), "Print the version and the supported architectures as JSON"),
    ("-v", set_values(verbose=True), "Print the version and the search paths"),
    ("-t", set_values(trace_files=True, trace_dylibs=True), "Print each object and dylib that is loaded"),
    ("-whatsloaded", set_values(trace_files=True), "Print each object that is loaded"),
    ("-trace_implicit_libraries", append_formatted("traced_libraries", ""), "Print each auto-linked or re-exported library, with the object or the dylib that names it"),
    ("-trace_implicit_library <substring>", append_value("traced_libraries"), "Print each auto-linked or re-exported library whose name contains this string, with the object or the dylib that names it"),
    ("-why_load | -whyload", set_values(why_load=True), "Print why each archive member is loaded"),
    ("-why_live <glob>", append_value("why_live_patterns"), "With -dead_strip, print a chain of references that keeps each matching symbol live"),
    ("-map <file>", store_value("map_path"), "Write a map file with the address, size and object file of each symbol"),
    ("-dependency_info <file>", store_value("dependency_info_path"), "Write a dependency file for Xcode that lists the inputs, the paths not found and the outputs"),
    ("-sdk_imports <file>", store_value("sdk_imports_path"), "Write the imports from each dylib as JSON, for Xcode"),
    ("-sdk_imports_each_object", set_values(sdk_imports_each_object=True), "With -sdk_imports, list the imports of each object separately"),
    ("-dot <file>", store_value("reference_graph_path"), "Write the references between the live functions and data as a Graphviz graph"),
    ("-trace_symbol_layout", set_values(trace_symbol_layout=True), "Print the section of each symbol, and each option that moved or renamed it"),
    ("-trace_symbol_layout_file <file>", store_value("symbol_layout_path"), "Write the section of each symbol, and each option that moved or renamed it, to a file"),
    ("-verbose_deduplicate", set_values(verbose_icf=True), "Print the functions that identical code folding removes, and the bytes saved"),
    ("-verbose_branch_islands", set_values(verbose_thunks=True), "Print the number and the size of the thunks for out-of-range branches"),
    ("--reproduce=<file>", store_value("reproducer_path"), "Write a tar archive with the inputs and the command line, even if the link fails (default: the environment variable LLD_REPRODUCE)"),
    ("-print_statistics", set_values(print_statistics=True), "Print the time of each pass, the input and output sizes, and the peak memory use"),
    ("--print-dylib-search", set_values(print_dylib_search=True), "Print each path that a library search tries"),
    ("-demangle", set_values(demangle=True, demangle_reports=True), "Demangle symbol names in messages (the default), and also in the output of -why_load and -why_live"),
    ("-no_demangle", set_values(demangle=False, demangle_reports=False), "Print every symbol name as it is in the symbol table"),
    ("--color-diagnostics=<when>", store_value("color_mode", make_choice_parser("auto", "always", "never")), "Color messages always, never, or with auto (the default) if standard error is a terminal, NO_COLOR is not set and TERM is not dumb"),
    ("--color-diagnostics", set_values(color_mode="always"), "Color messages always"),
    ("--no-color-diagnostics", set_values(color_mode="never"), "Color messages never"),
    ("-w", set_values(suppress_warnings=True), "Suppress all warnings"),
    ("-fatal_warnings", set_values(fatal_warnings=True), "Treat warnings as errors"),
    ("-arch_errors_fatal", set_values(architecture_mismatch_policy="error"), "Fail if a library has another architecture, even if skipping it leaves no symbol undefined"),
    ("-no_arch_warnings", set_values(architecture_mismatch_policy="suppress"), "Skip every input of another architecture without a warning"),
    ("-allow_sub_type_mismatches | -force_cpusubtype_ALL", set_values(allow_subtype_mismatches=True), "Accept 32-bit ARM objects of any CPU subtype, and mix arm64 and arm64e objects"),
    ("-objc_class_ro_signing_mismatch <treatment>", store_value("class_ro_mismatch_policy", make_choice_parser("warn", "error")), "Set the treatment of objects of which only some sign their class_ro_t pointers: warn (the default) or error"),
    ("-warn_compact_unwind", set_values(warn_compact_unwind=True), "Warn about each function that has no compact unwind encoding and unwinds by DWARF"),
    ("-warn_duplicate_libraries", set_values(warn_duplicate_libraries=True), "Warn about a library that several identical options name"),
    ("-no_warn_duplicate_libraries", set_values(warn_duplicate_libraries=False), "Do not warn about duplicate library options (the default)"),
    ("-warn_unused_dylibs", set_values(warn_unused_dylibs=True), "Warn about dylibs from which no symbol is used"),
    ("-no_warn_unused_dylibs", set_values(warn_unused_dylibs=False), "Do not warn about unused dylibs (the default)"),
    ("--warn-dylib-install-name", set_values(warn_install_name=True), "Warn if -install_name is used without -dylib"),
    ("--no-warn-dylib-install-name", set_values(warn_install_name=False), "Do not warn if -install_name is used without -dylib (the default)"),
    ("--warn-duplicate-rpath", set_values(warn_duplicate_rpath=True), "Warn about a duplicate -rpath, which is written only once (the default)"),
    ("--no-warn-duplicate-rpath", set_values(warn_duplicate_rpath=False), "Do not warn about a duplicate -rpath"),
    ("--error-limit=<count>", store_value("error_limit", parse_integer), "Report at most this many errors (default 20; 0 means no limit)"),
    ("--threads=<count>", store_value("thread_count", parse_integer), "Set the number of threads (default: one per core); the output does not depend on it"),
    ("--time-trace", set_values(time_trace=""), "Write the passes and the tasks of each thread to OUTPUT.time-trace, for Perfetto or Chrome"),
    ("--time-trace=<file>", store_value("time_trace"), "Write the passes and the tasks of each thread to this file, for Perfetto or Chrome"),
    ("--time-trace-granularity=<microseconds>", store_value("time_trace_granularity", parse_integer), "Omit events shorter than this duration from the time trace"),
]
# fmt: on
