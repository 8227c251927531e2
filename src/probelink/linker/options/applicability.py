"""Warns about options that cannot apply to the output, or that another option contradicts.

They are not errors, because build systems pass the same options to links of every kind.
"""

from probelink.formats.macho import constants as macho
from probelink.linker.arch.targets import Target
from probelink.linker.options.settings import Options


def list_ineffective_options(options: Options, target: Target) -> list[str]:
    """Return a warning for each option that has no effect. The defaults must not be resolved yet."""
    is_dylib, is_executable = options.filetype == macho.MH_DYLIB, options.filetype == macho.MH_EXECUTE
    is_object = options.filetype == macho.MH_OBJECT
    # For each reason: whether it holds, and the value of each option that it makes ineffective.
    reasons: dict[str, tuple[object, dict[str, object]]] = {
        "without -dylib": (
            not is_dylib,
            {
                "-current_version": options.current_version,
                "-compatibility_version": options.compatibility_version,
                "-umbrella": options.umbrella,
                "-mark_dead_strippable_dylib": options.dead_strippable,
            },
        ),
        "unless the output is an executable": (not is_executable, {"-pagezero_size": options.pagezero_size}),
        "unless the output is a dylib or an executable for dyld": (
            not supports_no_dynamic_access(options),
            {"-no_dynamic_access": not options.dynamic_access},
        ),
        "without -r": (not is_object, {"-d": options.define_commons}),
        "with -r": (
            is_object,
            {
                "-rpath": options.rpaths,
                "-page_align_data_atoms": options.page_align_data,
                "-sdk_imports": options.sdk_imports_path,
            },
        ),
        "without -sdk_imports": (
            not options.sdk_imports_path,
            {"-sdk_imports_each_object": options.sdk_imports_each_object},
        ),
        "without --icf or -deduplicate": (options.icf == "none", {"-verbose_deduplicate": options.verbose_icf}),
        "with -exported_symbol or -exported_symbols_list": (
            options.exported_symbols,
            {"-no_exported_symbols": options.no_exported_symbols},
        ),
        "because the count must be positive": (True, {"--threads=0": "--threads=0" in options.arguments}),
        "without -flat_namespace, other than that of -undefined dynamic_lookup": (
            not options.flat_namespace and not is_object,
            {"-undefined suppress": options.undefined_policy == "suppress"},
        ),
        f"on {target.name}": (
            not target.allows_text_relocations,
            {"-read_only_relocs": options.read_only_relocs != "error"},
        ),
    }
    return [
        f"{option} has no effect {reason}"
        for reason, (holds, values_by_option) in reasons.items()
        for option, value in values_by_option.items()
        if holds and value
    ]


def supports_no_dynamic_access(options: Options) -> bool:
    """Return whether dyld obeys MH_NO_DYNAMIC_ACCESS in the output. Only `dlopen` can load a bundle."""
    return options.uses_dyld and options.filetype in (macho.MH_DYLIB, macho.MH_EXECUTE)
