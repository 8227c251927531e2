"""Prints the loaded files for -t and -whatsloaded, and the reason for loading each archive member for -why_load."""

from probelink.files import print_report
from probelink.linker.context import LinkContext, timed_pass
lazy from probelink.linker.model.ids import ObjectId


@timed_pass
def report_loading(ctx: LinkContext) -> None:
    loaded_objects = sorted(ctx.loaded_objects)
    if ctx.options.trace_files:
        print_loaded_files(ctx, loaded_objects)
    if ctx.options.why_load:
        print_load_reasons(ctx, loaded_objects)


def print_loaded_files(ctx: LinkContext, loaded_objects: list[ObjectId]) -> None:
    file_names = [ctx.get_object_name(obj) for obj in loaded_objects]
    if ctx.options.trace_dylibs:
        file_names += [dylib.path for dylib in ctx.dylibs[1:]]
    print_report(dict.fromkeys(file_names))


def print_load_reasons(ctx: LinkContext, loaded_objects: list[ObjectId]) -> None:
    """Print the symbol or the option that loaded each archive member in `loaded_objects`."""
    objects = ctx.tables.objects
    for obj in loaded_objects:
        file, symbol = ctx.files[objects.file_index[obj]], objects.fetched_by[obj]
        if file.archive or symbol:  # an object between --start-lib and --end-lib is also loaded by a symbol
            reason = ctx.format_reported_symbol(symbol) if symbol else file.force_load_option or "-ObjC"
            print_report([f"{reason} forced load of {ctx.get_object_name(obj)}"])
