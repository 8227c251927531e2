"""The settings of one link. The parser assigns them, and `defaults.py` resolves those that are still unspecified."""

from probelink.formats.macho.constants import MH_EXECUTE

INFINITE_PRUNE_INTERVAL = 1 << 54  # in seconds


class InputArgument:
    """One input on the command line.

    `lookup` says how to interpret `name`: as a "file", a "library" or a "framework". `load_flags` holds any of "weak",
    "assert_weak", "reexport", "needed", "upward", "delay", "lazy_load" (-lazy-l), "hidden", "force" (-force_load),
    "lazy" (--start-lib), "loader" (-bundle_loader) and "auto" (LC_LINKER_OPTION). `group` counts the --start-lib
    options from 1, and is 0 outside of them.
    """

    __slots__ = ("group", "load_flags", "lookup", "name")

    def __init__(self, lookup: str, name: str, *load_flags: str, group: int = 0) -> None:
        self.lookup, self.name, self.load_flags, self.group = lookup, name, load_flags, group


class SymbolMove:
    """A list of symbol `patterns` that `option` moves to `segment`."""

    __slots__ = ("is_read_only", "option", "patterns", "segment")

    def __init__(self, option: str, segment: str, patterns: list[str], *, is_read_only: bool) -> None:
        self.option, self.segment, self.patterns, self.is_read_only = option, segment, patterns, is_read_only


class CompressionGroup:
    """The value of one --bp-compression-sort-section. For both priorities, a lower number comes first."""

    __slots__ = ("glob", "layout_priority", "match_priority")

    def __init__(self, glob: str, layout_priority: int, match_priority: int | None) -> None:
        self.glob, self.layout_priority, self.match_priority = glob, layout_priority, match_priority


class Options:
    """Every setting, with its initial value. `table.py` shows which options assign each one.

    A setting of type `bool | None` is None until an option or `apply_defaults` assigns it. A list of patterns holds
    symbol names and globs.
    """

    def __init__(self) -> None:
        # The command line
        self.arguments: list[str] = []  # all arguments, with response files expanded
        self.warnings: list[str] = []  # warnings about the options, reported when the link starts
        self.in_start_lib = False  # the parser is between --start-lib and --end-lib
        self.start_lib_count = 0  # the number of --start-lib options
        self.show_help = False  # print the option list instead of linking
        self.show_version = False  # print the version instead of linking
        self.show_version_details = False  # print the version and the architectures as JSON instead of linking

        # The output file and its target
        self.output_path = "a.out"
        self.final_output = ""  # the output's path after any later step, such as lipo; defaults to `output_path`
        self.filetype = MH_EXECUTE  # the Mach-O file type
        self.uses_dyld = True  # dyld loads the image; false for -static and -preload
        self.preload = False  # write MH_PRELOAD, whose header is outside the segments
        self.architecture = ""  # the -arch name; if empty, it is inferred from the first object
        self.platform_versions: dict[int, tuple[int, int]] = {}  # -platform_version: (minimum, SDK), by platform
        self.legacy_min_versions: dict[int, int] = {}  # the value of each -*_version_min option, by platform
        self.platform = 0  # a PLATFORM_* constant; if 0, it is inferred from the first object
        self.min_version = 0  # the minimum deployment version, packed as xxxx.yy.zz like the other versions
        self.sdk_version = 0  # the version of the SDK
        self.sdk_settings_path = ""  # the file from which `sdk_version` is read, if it exists
        self.zippered_platform: tuple[int, int, int] | None = None  # Mac Catalyst: (platform, minimum, SDK version)

        # The header and the load commands
        self.header_flags = 0  # additional MH_* flags
        self.version_command: bool | None = None  # write LC_BUILD_VERSION or LC_VERSION_MIN_*
        self.source_version_command: bool | None = None  # write LC_SOURCE_VERSION
        self.source_version = 0  # the value of LC_SOURCE_VERSION
        self.entry_name = "_main"  # the symbol of the entry point; empty if the output has none
        self.init_function_name = ""  # the symbol of the initializer that runs first
        self.unix_thread = False  # write LC_UNIXTHREAD instead of LC_MAIN
        self.install_name = ""  # the path in LC_ID_DYLIB; defaults to `final_output`
        self.current_version = 0  # the current version in LC_ID_DYLIB
        self.compatibility_version = 0  # the compatibility version in LC_ID_DYLIB
        self.rpaths: list[str] = []  # the paths of the LC_RPATH commands
        self.umbrella = ""  # the name of the umbrella framework that re-exports this dylib
        self.allowable_clients: list[str] = []  # the names of the LC_SUB_CLIENT commands
        self.client_name = ""  # the name to match against the allowable clients of an input dylib
        self.dyld_environment: list[str] = []  # the strings of the LC_DYLD_ENVIRONMENT commands
        self.dead_strippable = False  # set MH_DEAD_STRIPPABLE_DYLIB
        self.application_extension = False  # set MH_APP_EXTENSION_SAFE, and check the input dylibs for it
        self.dynamic_access = True  # `dlopen` and `dlsym` may access the output
        self.shared_cache_marker = False  # write an empty LC_SEGMENT_SPLIT_INFO, which excludes it from the cache
        self.emit_uuid = True  # write LC_UUID
        self.random_uuid = False  # use a random UUID instead of a hash of the output
        self.encryptable: bool | None = None  # write LC_ENCRYPTION_INFO
        self.adhoc_codesign: bool | None = None  # write an ad hoc code signature

        # Inputs and search paths
        self.inputs: list[InputArgument] = []  # in command-line order
        self.library_paths: list[str] = []  # the -L directories
        self.framework_paths: list[str] = []  # the -F directories
        self.syslibroots: list[str] = []  # the directories to prepend to absolute paths
        self.search_standard_paths = True  # also search /usr/lib and the other standard directories
        self.search_dylibs_first = False  # search every directory for a dylib before any for an archive
        self.search_sparse_frameworks = False  # also search the Versions/Current directory of each framework
        self.image_suffixes: list[str] = []  # the suffixes of the library variants to prefer, such as _debug
        self.all_load = False  # load every archive member
        self.load_objc = False  # load the archive members that have Objective-C or Swift metadata
        self.force_load_swift = False  # load every member of auto-linked Swift archives
        self.auto_link = True  # link the libraries and frameworks in LC_LINKER_OPTION commands
        self.linker_options: list[str] = []  # additional auto-link options, such as "-framework Foundation"
        self.ignored_auto_links: list[str] = []  # the library and framework names to exclude from auto-linking
        self.strict_auto_link = False  # warn about a missing auto-linked library even if the link succeeds
        # The treatment of an input for another architecture: "warning", "error" or "suppress".
        self.architecture_mismatch_policy = "warning"
        # The treatment of an object for a later OS version than the output: "warning", "error" or "suppress".
        self.deployment_mismatch_policy = "warning"
        self.warn_duplicate_libraries = False  # warn about a library that several identical options name
        self.traced_libraries: list[str] = []  # print the implicit libraries whose names contain one of these strings
        self.allow_subtype_mismatches = False  # accept ARM, arm64 and arm64e objects of any CPU subtype
        self.class_ro_mismatch_policy = "warn"  # for objects that disagree on the signing of class_ro_t pointers
        self.dylib_subtypes_must_match = False  # refuse a dylib that has only a compatible CPU subtype

        # Input dylibs
        self.sub_libraries: list[str] = []  # the dylibs to re-export, by the part of the file name before its first dot
        self.sub_umbrellas: list[str] = []  # the frameworks to re-export, by name
        self.implicit_dylibs = True  # bind directly to public re-exported dylibs, instead of to their umbrella
        self.dylib_files: dict[str, str] = {}  # the path of an indirect dylib, by install name
        self.executable_path = ""  # the executable that @executable_path refers to; defaults to `output_path`
        self.dead_strip_dylibs = False  # omit the load commands of unused dylibs
        self.warn_unused_dylibs = False  # warn about unused dylibs

        # Symbol resolution
        self.required_symbols: list[str] = []  # -u: the symbols that must be defined
        self.allowed_undefined_symbols: list[str] = []  # -U: the symbols that may stay undefined
        # The treatment of other undefined symbols: "error", "warning", "suppress" or "dynamic_lookup".
        self.undefined_policy = "error"
        # The treatment of an import with weak and strong references: "non-weak", "weak" or "error".
        self.weak_mismatch_policy = "non-weak"
        self.allow_duplicates = False  # with -dead_strip, the last of several strong definitions prevails
        self.commons_policy = "ignore_dylibs"  # what happens if a dylib defines a common symbol
        self.warn_commons = False
        # The treatment of a duplicate symbol that -dead_strip tolerates: "error", "warning", or "" if unspecified.
        self.duplicate_policy = ""
        self.poisoned_symbols: list[str] = []  # patterns of the symbols that live atoms must not refer to
        self.aliases: list[tuple[str, str]] = []  # (symbol name, alias name)
        self.define_commons = False  # with -r, allocate storage for common symbols
        self.keep_private_externs = False  # with -r, do not make private externs local
        self.no_weak_imports = False  # a weak import is an error
        self.no_inits = False  # a static initializer is an error

        # Exports and binding
        self.has_export_list = False  # export only `exported_symbols`, even if that list is empty
        self.no_exported_symbols = False  # -no_exported_symbols is given
        self.exported_symbols: list[str] = []  # patterns of the symbols to export
        self.symbol_lists: list[tuple[str, list[str]]] = []  # each list of exports, as "OPTION PATH" and its patterns
        self.unexported_symbols: list[str] = []  # patterns of the symbols to hide
        self.reexported_symbols: list[str] = []  # the imports to re-export
        self.export_dynamic = False  # an executable's exports are roots for dead stripping and LTO
        self.flat_namespace = False  # use flat lookup instead of the two-level namespace
        self.interposable = False  # dyld binds the image's references to all its exports
        self.interposable_symbols: list[str] = []  # patterns of the exports that are interposable
        self.force_weak_symbols: list[str] = []  # patterns of the exports to make weak definitions
        self.force_not_weak_symbols: list[str] = []  # patterns of the exports to make strong definitions
        self.no_weak_exports = False  # an exported weak definition is an error
        self.warn_weak_exports = False  # warn about exported weak definitions

        # The symbol table and the debug map
        self.strip_debug = False  # omit the debug map (stabs)
        self.strip_locals = False  # omit all local symbols
        self.strip_local_patterns: list[str] = []  # patterns of the local symbols to omit
        self.keep_listed_locals = False  # write only the locals in `keep_local_patterns`, even if that list is empty
        self.keep_local_patterns: list[str] = []  # patterns of the local symbols to write
        self.oso_prefix = ""  # the prefix to remove from N_OSO paths
        self.ast_paths: list[str] = []  # the Swift module paths of the N_AST stabs
        self.file_modification_times = False  # the debug map has the times of object files, not only of members
        self.zero_modification_times = False  # write 0 as the modification time in N_OSO stabs
        self.keep_icf_stabs = False  # write stabs for the functions that ICF folds

        # Optimizations
        self.dead_strip = False  # remove unreachable atoms
        self.icf = "none"  # the level of identical code folding: "none", "safe", "safe_thunks" or "all"
        self.unfolded_symbols: list[str] = []  # patterns of the functions that ICF must not fold
        self.merge_strings = True  # deduplicate C strings and CFStrings
        self.tail_merge_strings = False  # merge a string into another of which it is a suffix
        self.separate_cstring_sections = True  # do not combine the C string sections of __TEXT into __cstring
        self.optimization_hints = True  # apply the arm64 hints in LC_LINKER_OPTIMIZATION_HINT
        self.objc_stubs = "fast"  # the code sequence of objc_msgSend selector stubs: "fast" or "small"
        self.relative_method_lists: bool | None = None  # convert Objective-C method lists to 32-bit offsets
        self.merge_categories = False  # merge the Objective-C categories of each class
        self.check_category_conflicts = False  # warn about methods that a class and its categories define twice

        # Fixups and synthetic content
        self.pie = True  # the image is position-independent
        self.chained_fixups: bool | None = None  # write chained fixups instead of rebase and bind opcodes
        self.chain_starts = 0  # the DYLD_CHAINED_STARTS_USE_* kind of the offsets in __chain_starts, or 0 to omit it
        self.bind_at_load = False  # disable lazy binding
        self.read_only_relocs = "error"  # the treatment of read-only fixups: "error", "warning" or "suppress"
        self.unaligned_pointer_policy = "suppress"  # the treatment of unaligned fixups: also "error" or "warning"
        self.init_offsets = False  # convert initializer pointers to __init_offsets
        self.compact_unwind = True  # write __unwind_info
        self.keep_dwarf_unwind: bool | None = None  # keep the FDEs of functions that have a compact unwind encoding
        self.branch_islands = True  # insert thunks for out-of-range branches
        self.function_starts = True  # write LC_FUNCTION_STARTS
        self.data_in_code = True  # write LC_DATA_IN_CODE
        self.dtrace_dof = True  # write a DOF section for each DTrace provider

        # Link-time optimization
        self.lto_library_path = ""  # the path of libLTO or llvm-lto2; if empty, the linker searches for it
        self.lto_level = "2"  # the optimization level, from "0" to "3"
        self.lto_codegen_level = ""  # the code generation level, from "0" to "3", or "" for the default
        self.cpu = ""  # the default target CPU
        self.lto_job_count = 0  # the number of ThinLTO threads, or 0 to use the link's thread count
        self.lto_object_path = ""  # the file or directory in which to keep the compiled objects
        self.save_temps = False  # keep the intermediate bitcode and objects
        self.lto_cache_directory = ""  # the directory of the ThinLTO cache
        self.lto_cache_policy: list[str] = []  # the key=value terms of the cache pruning policy
        self.llvm_options: list[str] = []  # command-line options for LLVM
        self.generate_cs_profile = False  # instrument the code to write a context-sensitive profile
        self.cs_profile_path = ""  # the context-sensitive profile to write, or otherwise to use
        self.warn_profile_mismatch = True  # warn about a function that does not match its profile
        self.verify_bitcode = True  # libLTO runs the LLVM verifier after optimizing a module
        self.lto_passes = ""  # the pass pipeline that replaces the one of `lto_level`
        self.pass_plugins: list[str] = []  # the paths of LLVM pass plugins
        self.debug_pass_manager = False  # LLVM prints each pass that it runs
        self.emit_llvm = False  # the output is the optimized bitcode
        self.codegen_data_path = ""  # the file for the merged code generation data of the objects
        self.order_by_bitcode_names = True  # an order file names compiled code by its bitcode file
        self.thinlto_index_only = False  # write the ThinLTO indexes instead of an image
        self.thinlto_object_list_path = ""  # the file that lists the objects of the final link
        self.emit_thinlto_indexes = False  # write the ThinLTO indexes in addition to the image
        self.emit_thinlto_imports = False  # with each index, list the modules from which it imports
        self.thinlto_prefixes = "", "", ""  # a prefix of the module paths, and its replacements for indexes and objects
        self.thinlto_suffixes = "", ""  # a suffix of the input paths, and its replacement in the module paths

        # Sections
        # -sectcreate adds (segment, section, path), and -add_empty_section adds (segment, section).
        self.created_sections: list[tuple[str, ...]] = []
        self.section_renames: dict[tuple[str, str], tuple[str, str]] = {}  # keys and values are (segment, section)
        self.section_alignments: dict[tuple[str, str], int] = {}  # p2align, by (segment, section)
        self.section_orders: dict[str, list[str]] = {}  # the sections to put first, by segment
        self.data_const: bool | None = None  # move the sections that only dyld writes to __DATA_CONST
        self.const_selrefs = False  # with `data_const`, also move __objc_selrefs
        self.symbol_moves: list[SymbolMove] = []  # the lists of symbols to move to other segments
        self.page_align_data = False  # start each variable on its own page
        self.zero_fill = True  # zero-fill sections occupy no file space
        self.move_huge_zero_fill = True  # in a very large image, move the large zero-fill atoms to __DATA,__huge
        self.merge_zero_fill = False  # merge the zero-fill sections of each segment into __zerofill
        self.max_common_alignment = (
            0x8000  # the maximum alignment, in bytes, that is derived from a common symbol's size
        )

        # Segments and addresses
        self.segment_renames: dict[str, str] = {}  # the new name, by segment
        self.segment_protections: dict[str, tuple[int, int]] = {}  # (maxprot, initprot), by segment
        self.segment_addresses: dict[str, int] = {}  # the fixed address, by segment
        self.segment_page_sizes: dict[str, int] = {}  # the unit to which the size is rounded up, by segment
        self.segment_order: list[str] = []  # the segments to put first, after __TEXT
        self.segment_alignment = 0  # in bytes; defaults to the page size
        self.image_base: int | None = None  # the address of the Mach-O header, if it is specified
        self.pagezero_size: int | None = None  # the size of __PAGEZERO; the default depends on the target
        self.stack_size = 0  # the size of the main thread's stack, or 0 for the system's default
        self.stack_address = 0  # the top of the stack with LC_UNIXTHREAD, or 0 for the target's default
        self.header_padding = 32  # the minimum number of free bytes after the load commands
        self.pad_for_install_names = False  # reserve MAXPATHLEN bytes of header padding for each install name

        # Atom ordering
        self.order_files: list[str] = []  # the paths of the order files
        self.order_file_statistics = False  # warn about order file lines that match nothing
        self.irpgo_profile_path = ""  # the path of the temporal profile
        self.startup_sort = "none"  # the atoms to order for startup: "none" or "function"
        self.compression_sort = "none"  # the atoms to order for compression: "none", "function", "data" or "both"
        self.compression_groups: list[CompressionGroup] = []  # the input sections to order for compression
        self.compress_startup = False  # also order the startup functions for compression
        self.call_graph_sort: bool | None = None  # order by __cg_profile; None means that no option specified it
        self.verbose_ordering = False  # print the statistics of balanced partitioning
        self.symbol_order_path: str | None = None  # the path to which the ordered symbols are written

        # Diagnostics
        self.demangle = True  # demangle symbol names in messages
        self.demangle_reports = False  # also demangle them in -why_load and -why_live, which scripts read
        self.color_mode = "auto"  # when messages have color: "auto", "always" or "never"
        self.fatal_warnings = False  # treat warnings as errors
        self.suppress_warnings = False  # report no warnings
        self.warn_compact_unwind = False  # warn about the functions that unwind by DWARF
        self.warn_duplicate_rpath = True  # warn about a repeated -rpath
        self.warn_install_name = False  # warn about -install_name without -dylib
        self.error_limit = 20  # the maximum number of errors to report, or 0 for no limit

        # Reports
        self.verbose = False  # print the version and the search paths
        self.trace_files = False  # print each loaded object
        self.trace_dylibs = False  # with `trace_files`, also print each loaded dylib
        self.why_load = False  # print why each archive member is loaded
        self.why_live_patterns: list[str] = []  # patterns of the symbols whose reference chains are printed
        self.print_dylib_search = False  # print each path that a library search tries
        self.print_statistics = False  # print pass times, sizes and peak memory
        self.map_path = ""  # the path of the map file
        self.verbose_icf = False  # print the functions that ICF folds
        self.verbose_thunks = False  # print the number and the size of the thunks
        self.trace_symbol_layout = False  # print the section of each symbol, and the options that selected it
        self.symbol_layout_path = ""  # the path to which that trace is written
        self.reference_graph_path = ""  # the path of the Graphviz graph of references
        self.sdk_imports_path = ""  # the path of Xcode's list of imports
        self.sdk_imports_each_object = False  # that list has an entry for each object
        self.dependency_info_path = ""  # the path of Xcode's dependency file
        self.reproducer_path = ""  # the path of the reproducer archive
        self.time_trace: str | None = None  # the path of the time trace; "" selects OUTPUT.time-trace, None disables it
        self.time_trace_granularity = 0  # the minimum duration of a traced pass, in microseconds

        # Execution
        self.thread_count = 0  # the number of threads, or 0 to choose it automatically

    def update_settings(self, **values: object) -> None:
        """Assign `values` by setting name. Raise AttributeError for a name that `__init__` does not declare."""
        for name, value in values.items():
            if name not in vars(self):
                raise AttributeError(f"Options has no setting {name!r}")
            setattr(self, name, value)

    def fill_unspecified(self, **defaults: object) -> None:
        """Assign each of `defaults` whose setting is None. Raise AttributeError for an undeclared name."""
        self.update_settings(**{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def freeze(self) -> None:
        """Make every later assignment to a setting raise AttributeError."""
        self.__class__ = FrozenOptions

    @property
    def overrides_binding(self) -> bool:
        """Whether any option changes the weakness or the run-time binding of individual symbols."""
        has_symbol_lists = bool(self.force_weak_symbols or self.force_not_weak_symbols or self.interposable_symbols)
        return has_symbol_lists or not self.uses_dyld

    @property
    def requests_pie(self) -> bool:
        """Whether an option requests position independence, as opposed to the default."""
        return "-pie" in self.arguments or bool(self.chain_starts)

    @property
    def exports_are_roots(self) -> bool:
        """Whether dead stripping keeps every exported symbol."""
        return self.filetype != MH_EXECUTE or self.export_dynamic or self.has_export_list

    @property
    def exports_are_interposable(self) -> bool:
        return self.interposable or (self.flat_namespace and self.filetype != MH_EXECUTE)


class FrozenOptions(Options):
    """The read-only options of a running link. A pass returns its result instead of storing it in a setting."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot assign the setting {name!r}: the options are frozen")
