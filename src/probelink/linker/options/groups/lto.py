"""The options that control link-time optimization."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.errors import FormatError, ProbelinkError
from probelink.linker.options.actions import append_formatted, append_value, check_value, set_values, store_value
from probelink.linker.options.settings import INFINITE_PRUNE_INTERVAL
from probelink.linker.options.values import make_choice_parser, parse_integer, parse_job_count, split_at_colons
lazy from probelink.linker.options.actions import Row
lazy from probelink.linker.options.settings import Options

parse_level = make_choice_parser("0", "1", "2", "3")


def parse_prune_interval(seconds: str) -> list[str]:
    return [f"prune_interval={INFINITE_PRUNE_INTERVAL if seconds == '-1' else parse_integer(seconds)}s"]


def parse_suffix_replacement(text: str) -> tuple[str, str]:
    old, _, new = text.partition(";")
    if not new:
        raise FormatError(f"{text!r} does not have the form OLD;NEW")
    return old, new


def parse_prefix_replacement(text: str) -> tuple[str, str, str]:
    old, replacements = parse_suffix_replacement(text)
    index_prefix, _, object_prefix = replacements.partition(";")
    return old, index_prefix, object_prefix


def check_thinlto_options(options: Options) -> None:
    if options.thinlto_prefixes[2] and not options.thinlto_object_list_path:
        raise ProbelinkError("--thinlto-prefix-replace=OLD;NEW;OBJECT requires --thinlto-index-only=FILE")
    if options.emit_thinlto_indexes and not options.thinlto_index_only:
        for name, values in (("prefix", options.thinlto_prefixes), ("object-suffix", options.thinlto_suffixes)):
            if any(values):
                raise ProbelinkError(f"--thinlto-{name}-replace is not supported with --thinlto-emit-index-files")


# fmt: off
ROWS: list[Row] = [
    ("-lto_library <path>", store_value("lto_library_path"), "Compile bitcode with this libLTO or llvm-lto2 (default: the newest one installed with a clang on PATH)"),
    ("--lto-O<level>", store_value("lto_level", parse_level), "Set the level of IR optimization, from 0 to 3 (default 2)"),
    ("--lto-CGO<level>", store_value("lto_codegen_level", parse_level), "Set the level of code generation, from 0 to 3 (default 2)"),
    ("-flto-codegen-only", set_values(lto_level="0"), "Generate code without optimizing the IR, like --lto-O0"),
    ("-mcpu <name>", store_value("cpu"), "Set the target CPU for bitcode functions that specify none"),
    ("-mllvm <option>", append_value("llvm_options"), "Pass an option to LLVM"),
    ("-object_path_lto <path>", store_value("lto_object_path"), "Keep the LTO objects in this file or directory, for dsymutil and debuggers"),
    ("-save-temps", set_values(save_temps=True), "Keep the bitcode of each LTO stage and the LTO objects in the directory of the output"),
    ("--thinlto-jobs=<count>", store_value("lto_job_count", parse_job_count), "Set the number of ThinLTO threads (default: the value of --threads)"),
    ("-cache_path_lto <directory>", store_value("lto_cache_directory"), "Cache ThinLTO objects in this directory, for reuse by later links"),
    ("-prune_interval_lto <seconds>", append_value("lto_cache_policy", parse_prune_interval), "Set the minimum interval between prunings of the ThinLTO cache; -1 disables pruning"),
    ("-prune_after_lto <seconds>", append_formatted("lto_cache_policy", "prune_after={}s"), "Remove ThinLTO cache entries that have been unused for this many seconds"),
    ("-max_relative_cache_size_lto <percent>", append_formatted("lto_cache_policy", "cache_size={}%"), "Limit the ThinLTO cache to this percentage of the free disk space"),
    ("--thinlto-cache-policy=<policy>", append_value("lto_cache_policy", split_at_colons), "Set the pruning policy of the ThinLTO cache, such as prune_after=24h:cache_size_bytes=2g"),
    ("--thinlto-index-only", set_values(thinlto_index_only=True), "Write MODULE.thinlto.bc for each module instead of an image, for distributed ThinLTO"),
    ("--thinlto-index-only=<file>", store_value("thinlto_object_list_path", thinlto_index_only=True), "Like --thinlto-index-only, and also list the objects of the final link in this file"),
    ("--thinlto-emit-index-files", set_values(emit_thinlto_indexes=True), "Write MODULE.thinlto.bc for each module in addition to the image"),
    ("--thinlto-emit-imports-files", set_values(emit_thinlto_imports=True), "With each index, write MODULE.imports, which lists the modules that it imports from"),
    ("--thinlto-prefix-replace=<old;new[;object]>", store_value("thinlto_prefixes", parse_prefix_replacement), "Replace a prefix of the module paths to form the paths of the indexes, and of the listed objects"),
    ("--thinlto-object-suffix-replace=<old;new>", store_value("thinlto_suffixes", parse_suffix_replacement), "Replace a suffix of the input paths to form the module paths, if the inputs are summaries"),
    ("--cs-profile-generate", set_values(generate_cs_profile=True), "Instrument bitcode to generate a context-sensitive profile"),
    ("--cs-profile-path=<file>", store_value("cs_profile_path"), "Set the context-sensitive profile to write with --cs-profile-generate, or otherwise to use"),
    ("--pgo-warn-mismatch", set_values(warn_profile_mismatch=True), "Warn if a function does not match its profile (the default)"),
    ("--no-pgo-warn-mismatch", set_values(warn_profile_mismatch=False), "Do not warn if a function does not match its profile"),
    ("--disable_verify", set_values(verify_bitcode=False), "Do not run the LLVM verifier after optimizing a module with libLTO; llvm-lto2 always runs it"),
    ("--lto-newpm-passes=<passes>", store_value("lto_passes"), "Optimize bitcode with this pass pipeline, in the syntax of `opt -passes`"),
    ("--load-pass-plugin=<path>", append_value("pass_plugins"), "Load an LLVM pass plugin"),
    ("--lto-debug-pass-manager", set_values(debug_pass_manager=True), "Print each LLVM pass as it runs"),
    ("--lto-emit-llvm", set_values(emit_llvm=True), "Write the optimized bitcode instead of an image, if an input is bitcode"),
    ("--codegen-data-generate-path=<file>", store_value("codegen_data_path"), "Merge the outlining and function merging data of the objects into this file, with llvm-cgdata"),
    ("-use_lto_filenames_in_order_file_matching", set_values(order_by_bitcode_names=True), "Match an object name in an order file with the bitcode file that defined a symbol (the default)"),
    ("-no_use_lto_filenames_in_order_file_matching", set_values(order_by_bitcode_names=False), "Match an object name in an order file only with the objects that LTO compiled"),
    ("-lto_softload_runtime_symbols | -no_lto_softload_runtime_symbols", set_values(), "No effect: the archive members that generated code calls are always loaded"),
    ("-arch_variant_lto_cache_mismatch <treatment>", check_value(make_choice_parser("error", "warning", "suppress")), "No effect: it applies only to -arch_variant"),
]
# fmt: on
