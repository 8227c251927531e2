"""Selects the deferred dylibs: those that dyld initializes (-delay-l) or loads (-lazy-l) only at their first use."""

from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import CPU_TYPE_ARM
from probelink.formats.macho.releases import FALL_2024, FALL_2026, get_epoch
from probelink.linker.model.files import DELAYED, LAZY_LOADED, Dylib
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.dylibs import DylibLoader
lazy from probelink.linker.load.libraries import Library

# The function that activates a deferred dylib, and the first OS releases whose dyld can defer one.
ACTIVATION_FUNCTIONS = {DELAYED: "_dlopen", LAZY_LOADED: "__dyld_lazy_load"}
FIRST_EPOCHS = {DELAYED: (FALL_2024, "macOS 15 or iOS 18"), LAZY_LOADED: (FALL_2026, "macOS 27 or iOS 27")}
DEFERRAL_DESCRIPTIONS = {DELAYED: "delayed", LAZY_LOADED: "loaded lazily"}


def select_deferred_dylibs(ctx: LinkContext, dylib_loader: DylibLoader) -> list[str]:
    """Set `Dylib.deferral` and `Dylib.activation_name`, and return the functions that will activate the dylibs."""
    requested_deferrals = read_requested_deferrals(ctx)
    root_names = {name: name for name in requested_deferrals}
    root_names |= find_deferred_reexports(ctx, dylib_loader, requested_deferrals)
    dylibs_by_name: dict[str, list[Dylib]] = {}  # the dylibs that share an install name share a load command
    for dylib in ctx.dylibs[1:]:
        dylibs_by_name.setdefault(dylib.install_name, []).append(dylib)
    for install_name, dylibs in dylibs_by_name.items():
        # A library that only `$ld$previous` directives name is deferred if the dylibs with those directives are.
        source_roots = {root_names.get((dylib.moved_from or dylib).install_name, "") for dylib in dylibs}
        if root_name := root_names.get(install_name) or min(source_roots):
            deferral = requested_deferrals[root_name]
            opens_root = deferral == DELAYED and install_name in root_names
            for dylib in dylibs:
                dylib.deferral, dylib.activation_name = deferral, root_name if opens_root else install_name
    return sorted({ACTIVATION_FUNCTIONS[deferral] for deferral in requested_deferrals.values()})


def read_requested_deferrals(ctx: LinkContext) -> dict[str, str]:
    """Return the deferral of each install name that an option defers, if the output supports that."""
    load_flags: dict[str, set[str]] = {}
    for dylib in ctx.dylibs[1:]:
        load_flags.setdefault(dylib.install_name, set()).update(dylib.load_flags)
    deferrals = {}
    for install_name, flags in load_flags.items():
        if {DELAYED, LAZY_LOADED} <= flags:
            raise ProbelinkError(f"{install_name} cannot be both delayed and loaded lazily")
        for deferral in flags & {DELAYED, LAZY_LOADED}:
            if reason := diagnose_deferral(ctx, deferral):
                ctx.warn(f"{install_name} is not {DEFERRAL_DESCRIPTIONS[deferral]}: {reason}")
            else:
                deferrals[install_name] = deferral
    return deferrals


def diagnose_deferral(ctx: LinkContext, deferral: str) -> str:
    """Return the reason why the output must link a dylib regularly despite `deferral`, or else ""."""
    first_epoch, first_releases = FIRST_EPOCHS[deferral]
    if get_epoch(ctx.options.platform, ctx.options.min_version) < first_epoch:
        return f"that requires a deployment target of {first_releases}, or a release of the same year"
    if ctx.target.cputype == CPU_TYPE_ARM:
        return f"no system for {ctx.target.name} supports that"
    if ctx.options.flat_namespace:
        return "with -flat_namespace, an import does not identify its dylib"
    return ""


def find_deferred_reexports(
    ctx: LinkContext, dylib_loader: DylibLoader, deferred_names: dict[str, str]
) -> dict[str, str]:
    """Map the install name of each implicit library that only deferred dylibs re-export to that of one of those."""
    dylibs = {library: ctx.dylibs[index] for library, index in dylib_loader.dylib_indexes.items()}

    def find_roots(roots: list[Library]) -> dict[Library, Library]:
        """Map each of `roots`, and each library that it re-exports and the command line lacks, to that root."""
        library_roots, worklist = {root: root for root in roots}, roots.copy()
        for library in worklist:
            for child in dylib_loader.list_public_reexports(library):
                if child not in library_roots and "explicit" not in dylibs[child].load_flags:
                    library_roots[child] = library_roots[library]
                    worklist.append(child)
        return library_roots

    deferred_roots = find_roots([library for library, dylib in dylibs.items() if dylib.install_name in deferred_names])
    regular_roots = find_roots([library for library in dylibs if library not in deferred_roots])
    return {
        dylibs[library].install_name: dylibs[root].install_name
        for library, root in deferred_roots.items()
        if library not in regular_roots
    }
