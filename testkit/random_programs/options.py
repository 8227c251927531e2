"""Chooses the options of a generated link."""

from testkit.random_programs.sdk import CLIENT_NAME

# Maps each option to the fraction of links that have it. Of the alternatives that `|` separates, a link has one.
COMMON_OPTIONS = {
    "-dead_strip": 0.35,
    "-dead_strip_dylibs": 0.15,
    "-fixup_chains | -no_fixup_chains | -no_fixup_chains": 0.15,
    "-data_const | -no_data_const": 0.06,
    "-order_file order.txt": 0.2,
    "-no_implicit_dylibs": 0.06,
    "-flat_namespace": 0.04,
    "-bind_at_load": 0.04,
    "-init_offsets": 0.05,
    "-application_extension": 0.04,
    "-headerpad 0x1000 | -headerpad_max_install_names": 0.1,
    "-rpath @loader_path/../Frameworks": 0.1,
    "-keep_dwarf_unwind | -no_keep_dwarf_unwind": 0.04,
    "-weak_reference_mismatches weak | -weak_reference_mismatches non-weak": 0.05,
    # No list hides a weak definition, because in ld64 that changes which copy prevails.
    "-exported_symbol _*1 -exported_symbol _weak_* | -unexported_symbol _[cdf]*[2-5]": 0.1,
}
OPTIONS_BY_OUTPUT_TYPE = {
    "-execute": {"-export_dynamic": 0.15, "-stack_size 0x100000": 0.05, f"-client_name {CLIENT_NAME}": 0.1},
    "-dylib": {
        "-install_name @rpath/libOutput.dylib | -install_name /opt/Client.framework/Client": 1.0,
        "-current_version 4.5.6 -compatibility_version 4": 0.3,
        "-interposable": 0.06,
        "-umbrella Umbrella | -allowable_client Friend | -mark_dead_strippable_dylib": 0.1,
    },
    "-bundle": {f"-client_name {CLIENT_NAME}": 0.3},
}
CATALYST_VERSION_OPTIONS = ["-platform_version", "mac-catalyst", "26.0", "26.0"]


def choose_options(program):
    """Return the options for the AssemblyProgram `program`, other than its target and its inputs."""
    choices, options = program.choices, [program.output_type, *program.undefined_options]
    for alternatives, fraction in (COMMON_OPTIONS | OPTIONS_BY_OUTPUT_TYPE[program.output_type]).items():
        if choices.flip_coin(fraction):
            options += choices.choice(alternatives.split("|")).split()
    if "imported initializers" in choices.used_features:  # ld64 writes no valid offset for such an initializer.
        options = [option for option in options if option not in ("-fixup_chains", "-init_offsets")]
        options.append("-no_fixup_chains")
    keeps_globals = program.output_type != "-execute" or {"-export_dynamic", "-exported_symbol"} & set(options)
    if keeps_globals and program.has_auto_hidden_symbol:  # ld64 hides such a symbol only after making it a root.
        options = [option for option in options if option != "-dead_strip"]
    # In a flat namespace, ld64 writes a re-export with an invalid ordinal, and loads no auto-linked library.
    if "-exported_symbol" in options or "auto-linking" in choices.used_features:
        options = [option for option in options if option != "-flat_namespace"]
    if choices.flip_coin(0.1):
        options += ["-u", choices.choice(program.symbols).name]
    return options + CATALYST_VERSION_OPTIONS * program.is_zippered


def format_library_options(program, library):
    """Return the options that link the SDK's `library` in a random mode."""
    choices, mode = program.choices, ""
    if choices.use_feature("weak libraries", 0.5):
        mode = "weak"
    elif choices.use_feature("other library modes", 0.4):
        mode = choices.choice(["needed", "reexport", "upward"] if program.output_type == "-dylib" else ["needed"])
    if library.is_framework:
        return [f"-{mode}_framework" if mode else "-framework", library.name]
    return [f"-{mode}-l{library.name}" if mode else f"-l{library.name}"]
