"""Reports duplicate symbols."""

from probelink.linker.diagnostics.messages import MAX_LOCATIONS_SHOWN, format_distinct_names, format_message
from probelink.linker.model.selection import find_references, select_input_symbols
from probelink.linker.model.source_locator import prefix_source_location
from probelink.linker.model.tables import (
    ABSOLUTE,
    DEAD,
    DEAD_STRIP_ROOT,
    DEFINED,
    DUPLICATE,
    PRIVATE_EXTERN,
)
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import InputSymbolId, ObjectId, SymbolId
lazy from probelink.linker.model.tables import Tables


def report_duplicate_symbols(ctx: LinkContext) -> None:
    """Report the duplicate symbols that are not dead. With -dead_strip, one from a fetched member is only a warning.

    -duplicate_symbols reports those and the dead ones with the requested severity.
    """
    tables, options, errors, warnings = ctx.tables, ctx.options, [], []
    if options.dead_strip and options.allow_duplicates:
        return
    duplicate_rows = select_input_symbols(tables, DUPLICATE)
    dead_absolutes = find_dead_absolute_symbols(ctx, [tables.input_symbols.symbol[row] for row in duplicate_rows])
    for row in duplicate_rows:
        symbol = tables.input_symbols.symbol[row]
        objects = [tables.input_symbols.object[definition] for definition in (row, tables.symbols.input_symbol[symbol])]
        is_fetched = options.dead_strip and any(tables.objects.fetched_by[obj] for obj in objects)
        is_tolerated = is_fetched or is_dead(tables, symbol) or symbol in dead_absolutes
        if not is_tolerated or options.duplicate_policy == "error":
            errors.append(row)
        elif is_fetched or options.duplicate_policy == "warning":
            warnings.append(row)
    DuplicateReport(ctx, warnings).emit_warnings()
    DuplicateReport(ctx, errors).raise_errors()


def find_dead_absolute_symbols(ctx: LinkContext, symbols: list[SymbolId]) -> set[SymbolId]:
    """Return the absolute ones of `symbols` that nothing keeps live. They have no atom to record their liveness."""
    tables, options = ctx.tables, ctx.options
    candidates = {
        symbol
        for symbol in symbols
        if options.dead_strip
        and tables.symbols.kind[symbol] == ABSOLUTE
        and not tables.symbols.flags[symbol] & DEAD_STRIP_ROOT
        and (tables.symbols.flags[symbol] & PRIVATE_EXTERN or not options.exports_are_roots)
    }
    return candidates and candidates - {
        tables.relocs.referent[reloc] for _, reloc in find_references(tables, candidates)
    }


def is_dead(tables: Tables, symbol: SymbolId) -> bool:
    return tables.symbols.kind[symbol] == DEFINED and tables.atoms.state[tables.symbols.atom[symbol]] == DEAD


class DuplicateReport:
    """Formats one message for each symbol that the DUPLICATE input symbols `duplicate_rows` define."""

    def __init__(self, ctx: LinkContext, duplicate_rows: list[InputSymbolId]) -> None:
        self.ctx = ctx
        self.definitions: dict[SymbolId, list[InputSymbolId]] = {}  # the prevailing definition is first
        for row in duplicate_rows:
            symbol = ctx.tables.input_symbols.symbol[row]
            self.definitions.setdefault(symbol, [ctx.tables.symbols.input_symbol[symbol]]).append(row)
        self.symbols = list(self.definitions)
        self.comparisons: dict[tuple[ObjectId, ObjectId], bool] = {}  # the results of `are_objects_identical`

    def emit_warnings(self) -> None:
        if self.ctx.reports_warnings:
            for symbol, name in format_distinct_names(self.ctx, self.symbols).items():
                self.ctx.warn(self.format_symbol(symbol, name))

    def raise_errors(self) -> None:
        names = format_distinct_names(self.ctx, self.symbols[: self.ctx.options.error_limit or None])
        self.ctx.report_errors(self.symbols, lambda symbol: self.format_symbol(symbol, names[symbol]))

    def format_symbol(self, symbol: SymbolId, name: str) -> str:
        ctx, rows = self.ctx, self.definitions[symbol]
        objects = [ctx.tables.input_symbols.object[row] for row in rows[:MAX_LOCATIONS_SHOWN]]
        sources = [ctx.get_source_locator().locate_definition(row) for row in rows[:MAX_LOCATIONS_SHOWN]]
        origins = [*map(prefix_source_location, sources, map(ctx.get_object_name, objects), strict=True)]
        notes = [f"defined in {origin}" for origin in origins]
        if len(rows) > len(notes):
            notes.append(f"defined {len(rows) - len(notes)} more times")
        hint = ""
        if self.are_objects_identical(objects[0], objects[1]):
            hint = "two of these objects have identical contents; link only one of them"
        elif sources[0] == sources[1] and sources[0].rpartition(":")[2].isdigit():
            hint = "one line is compiled twice; in a header, make the definition inline or static, or only declare it"
        return format_message(f"duplicate symbol: {name}", notes, hint)

    def are_objects_identical(self, first: ObjectId, second: ObjectId) -> bool:
        if (first, second) not in self.comparisons:
            ctx = self.ctx
            first_data, second_data = (
                ctx.bitcode_files.get(obj) or ctx.get_object_data(obj) for obj in (first, second)
            )
            is_comparable = first != second and len(first_data) == len(second_data)
            self.comparisons[first, second] = is_comparable and bytes(first_data) == bytes(second_data)
        return self.comparisons[first, second]
