"""Resolves the entry point of an executable."""

from probelink.errors import ProbelinkError
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.tables import DEFINED, IMPORTED
from probelink.linker.options.platforms import has_feature
lazy from probelink.linker.model.ids import SymbolId

CRT1_ENTRY = "start"  # crt1.o defines this function, which calls main
MAIN_ENTRY = "_main"


class EntryPoint:
    def __init__(self, symbol: SymbolId = 0, *, uses_unix_thread: bool = False) -> None:
        self.symbol = symbol  # 0 if the output has no entry point
        self.uses_unix_thread = uses_unix_thread  # LC_UNIXTHREAD instead of LC_MAIN


@timed_pass
def resolve_entry_point(ctx: LinkContext, import_aliases: dict[SymbolId, SymbolId]) -> EntryPoint:
    """Return the entry point.

    A target that predates LC_MAIN starts in crt1.o, with LC_UNIXTHREAD. If crt1.o is not linked, the output uses
    LC_MAIN regardless, as it does with ld64.lld.
    """
    options = ctx.options
    if not options.entry_name:
        return EntryPoint()
    entry_name, uses_unix_thread = options.entry_name, options.unix_thread
    if uses_unix_thread or not (ctx.target.requires_lc_main or has_feature(options, "LC_MAIN")):
        thread_entry_name = entry_name if "-e" in options.arguments else CRT1_ENTRY
        symbol = ctx.intern_symbol(thread_entry_name)
        kind = ctx.tables.symbols.kind[symbol]
        if uses_unix_thread and kind == IMPORTED:
            raise ProbelinkError(
                f"the entry point {ctx.maybe_demangle(thread_entry_name)} is in a dylib, which requires LC_MAIN"
            )
        if kind == DEFINED:
            entry_name, uses_unix_thread = thread_entry_name, True
        elif not uses_unix_thread:
            ctx.warn("`start` from crt1.o is undefined, so the output uses LC_MAIN, which needs macOS 10.8 or iOS 6")
    elif entry_name == CRT1_ENTRY and ctx.tables.symbols.kind[ctx.intern_symbol(MAIN_ENTRY)] == DEFINED:
        # crt1.o reads its arguments from the initial stack, but dyld calls the LC_MAIN entry point as a C function.
        ctx.warn(f"-e {CRT1_ENTRY} has no effect: with LC_MAIN, the entry point is {MAIN_ENTRY}")
        entry_name = MAIN_ENTRY
    symbol = ctx.intern_symbol(entry_name)
    return EntryPoint(import_aliases.get(symbol, symbol), uses_unix_thread=uses_unix_thread)
