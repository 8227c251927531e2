"""The options that name the inputs and control the search for them."""

# Each row stays on one line, whatever its length.
# ruff: noqa: E501

from probelink.linker.options import actions
from probelink.linker.options.actions import add_input, append_value, set_values, store_value
from probelink.linker.options.values import make_choice_parser
lazy from probelink.linker.options.actions import Row

# fmt: off
ROWS: list[Row] = [
    ("-l<name>", add_input("library"), "Search for lib<name>.tbd, .dylib, .so or .a, and link it"),
    ("-weak-l<name>", add_input("library", "weak"), "Link the library lib<name> weakly, so that it may be missing at run time"),
    ("-assert-weak-l<name>", add_input("library", "assert_weak"), "Link the library lib<name> weakly, and fail unless the objects import only weak symbols from it"),
    ("-needed-l<name>", add_input("library", "needed"), "Link the library lib<name>, and keep its load command even if it is unused"),
    ("-reexport-l<name>", add_input("library", "reexport"), "Link the library lib<name>, and re-export its symbols"),
    ("-upward-l<name>", add_input("library", "upward"), "Link the library lib<name> as an upward dependency: a dylib that depends on the output"),
    ("-delay-l<name>", add_input("library", "delay"), "Link the library lib<name>, and run its initializers at its first use; requires macOS 15 or iOS 18"),
    ("-lazy-l<name>", add_input("library", "lazy_load"), "Link the library lib<name>, and load it at its first use; requires macOS 27 or iOS 27"),
    ("-hidden-l<name>", add_input("library", "hidden"), "Link the archive lib<name>, and export none of its symbols"),
    ("-force-l<name>", add_input("library", "force"), "Link the archive lib<name>, and load every member"),
    ("-framework <name>", add_input("framework"), "Search for a framework and link it; the form name,suffix prefers the variant with that suffix"),
    ("-weak_framework <name>", add_input("framework", "weak"), "Link a framework weakly, so that it may be missing at run time"),
    ("-assert_weak_framework <name>", add_input("framework", "assert_weak"), "Link a framework weakly, and fail unless the objects import only weak symbols from it"),
    ("-needed_framework <name>", add_input("framework", "needed"), "Link a framework, and keep its load command even if it is unused"),
    ("-reexport_framework <name>", add_input("framework", "reexport"), "Link a framework, and re-export its symbols"),
    ("-upward_framework <name>", add_input("framework", "upward"), "Link a framework as an upward dependency: a dylib that depends on the output"),
    ("-delay_framework <name>", add_input("framework", "delay"), "Link a framework, and run its initializers at its first use; requires macOS 15 or iOS 18"),
    ("-lazy_framework <name>", add_input("framework", "lazy_load"), "Link a framework, and load it at its first use; requires macOS 27 or iOS 27"),
    ("-hidden_framework <name>", add_input("framework", "hidden"), "Link a static framework, and export none of its symbols"),
    ("-weak_library <path>", add_input("file", "weak"), "Link the dylib at this path weakly, so that it may be missing at run time"),
    ("-assert_weak_library <path>", add_input("file", "assert_weak"), "Link the dylib at this path weakly, and fail unless the objects import only weak symbols from it"),
    ("-needed_library <path>", add_input("file", "needed"), "Link the dylib at this path, and keep its load command even if it is unused"),
    ("-reexport_library <path>", add_input("file", "reexport"), "Link the dylib at this path, and re-export its symbols"),
    ("-upward_library <path>", add_input("file", "upward"), "Link the dylib at this path as an upward dependency: a dylib that depends on the output"),
    ("-delay_library <path>", add_input("file", "delay"), "Link the dylib at this path, and run its initializers at its first use; requires macOS 15 or iOS 18"),
    ("-lazy_library <path>", add_input("file", "lazy_load"), "Link the dylib at this path, and load it at its first use; requires macOS 27 or iOS 27"),
    ("-load_hidden <path>", add_input("file", "hidden"), "Link the archive at this path, and export none of its symbols"),
    ("-force_load <path>", add_input("file", "force"), "Load every member of this archive"),
    ("-bundle_loader <executable>", add_input("file", "loader"), "Resolve the undefined symbols of a bundle against the executable that loads it"),
    ("-filelist <file[,directory]>", actions.add_file_list, "Read input paths from a file, one per line, relative to the optional directory"),
    ("-all_load", set_values(all_load=True), "Load every member of every archive"),
    ("-noall_load", set_values(all_load=False), "Load an archive member only if it defines an undefined symbol (the default)"),
    ("-ObjC", set_values(load_objc=True), "Load the archive members that contain Objective-C classes or categories, or Swift metadata"),
    ("-force_load_swift_libs", set_values(force_load_swift=True), "Load every member of auto-linked Swift archives"),
    ("--start-lib", actions.begin_library, "Treat the objects up to --end-lib, or to the end of the command line, as archive members"),
    ("--end-lib", actions.end_library, "End the group of objects that --start-lib began"),
    ("-L<directory> | -L <directory>", append_value("library_paths"), "Add a directory to the library search path"),
    ("-F<directory> | -F <directory>", append_value("framework_paths"), "Add a directory to the framework search path"),
    ("-syslibroot <directory>", append_value("syslibroots"), "Search for absolute paths under this directory, which is usually the SDK"),
    ("-Z", set_values(search_standard_paths=False), "Do not search the standard library and framework directories"),
    ("-search_paths_first", set_values(search_dylibs_first=False), "Search each directory for a dylib and then an archive, before the next directory (the default)"),
    ("-search_dylibs_first", set_values(search_dylibs_first=True), "Search all directories for a dylib before searching any for an archive"),
    ("-search_in_sparse_frameworks", set_values(search_sparse_frameworks=True), "Also search the Versions/Current directory of a framework that lacks the top-level symbolic link"),
    ("-image_suffix <suffix>", append_value("image_suffixes"), "Prefer the variant of each library or framework that has this suffix, such as _debug"),
    ("-sub_library <name>", append_value("sub_libraries"), "Re-export the dylib with this name, such as libfoo"),
    ("-sub_umbrella <name>", append_value("sub_umbrellas"), "Re-export the framework with this name"),
    ("-no_implicit_dylibs", set_values(implicit_dylibs=False), "Bind the symbols of public re-exported dylibs through their umbrella, instead of directly"),
    ("-dylib_file <install_name:path>", actions.add_dylib_file, "Read the indirect dylib with this install name from this path"),
    ("-executable_path <path>", store_value("executable_path"), "Resolve @executable_path in the install names of indirect dylibs against this executable"),
    ("-dead_strip_dylibs", set_values(dead_strip_dylibs=True), "Omit the load commands of dylibs from which no symbol is used"),
    ("-add_linker_option <option>", append_value("linker_options"), "Add an auto-link option such as -lz or '-framework Foundation'; with -r, write it to the output"),
    ("-ignore_auto_link", set_values(auto_link=False), "Ignore the auto-link options (LC_LINKER_OPTION) in objects"),
    ("--ignore-auto-link-option=<name>", append_value("ignored_auto_links"), "Ignore the auto-link option for this library or framework"),
    ("--strict-auto-link", set_values(strict_auto_link=True), "Warn about a missing auto-linked library or framework even if no symbol is undefined"),
    ("-deployment_target_mismatches <treatment>", store_value("deployment_mismatch_policy", make_choice_parser("warning", "error", "suppress")), "Set the treatment of an object for a later OS version than the output: warning (the default), error or suppress"),
    ("-sectcreate <segment> <section> <file> | -segcreate", actions.create_section, "Add a section with the contents of a file"),
    ("-add_empty_section <segment> <section>", actions.create_section, "Add an empty section"),
]
# fmt: on
