"""Reports the libraries that the command line does not name, and those that it names more than once."""

from collections import Counter
lazy from collections.abc import Iterator

from probelink.files import print_report
from probelink.linker.load.auto_link import collect_auto_link_requests
from probelink.linker.model.tables import HAS_LINKER_OPTIONS
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.libraries import LibraryFinder


def trace_implicit_libraries(ctx: LinkContext, finder: LibraryFinder) -> None:
    """Print why each auto-linked or re-exported library is linked, if its name contains one of the traced strings."""
    substrings = ctx.options.traced_libraries
    entries = [*list_auto_linked_libraries(ctx), *list_reexported_libraries(finder)]
    print_report(dict.fromkeys(line for name, line in entries if any(substring in name for substring in substrings)))


def list_auto_linked_libraries(ctx: LinkContext) -> Iterator[tuple[str, str]]:
    for obj in [0, *ctx.find_objects_with_flag(HAS_LINKER_OPTIONS)] if ctx.options.auto_link else []:
        for argument, _ in collect_auto_link_requests(ctx, [obj], set()):
            yield argument.name, f"{argument.lookup} {argument.name} is auto-linked by {ctx.get_object_name(obj)}"


def list_reexported_libraries(finder: LibraryFinder) -> Iterator[tuple[str, str]]:
    for parent in finder.libraries.values():
        for child in parent.reexports or ():
            name = child.interface.install_name
            yield name, f"library {name} is re-exported by {parent.interface.install_name} in {parent.path}"


def warn_about_duplicate_libraries(ctx: LinkContext) -> None:
    """Warn once about all the libraries that several identical options name."""
    counts = Counter(
        (f"-l{argument.name}" if argument.lookup == "library" else argument.name, argument.load_flags)
        for argument in ctx.options.inputs
        if argument.lookup == "library" or (argument.lookup == "file" and argument.name.endswith(".a"))
    )
    if names := [name for (name, _), option_count in counts.items() if option_count > 1]:
        ctx.warn(f"ignoring duplicate libraries: {', '.join(names)}")
