"""The parts that messages about symbols share."""

from collections import Counter

from probelink.errors import HINT_LABEL, NOTE_PREFIX, escape_unprintable
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import SymbolId

MAX_LOCATIONS_SHOWN = 3


def format_message(title: str, notes: list[str], hint: str = "") -> str:
    """Return a message with one line for each of `notes`, and one for `hint` unless it is empty."""
    lines = [title, *notes, *([f"{HINT_LABEL} {hint}"] if hint else [])]
    return f"\n{NOTE_PREFIX}".join(map(escape_unprintable, lines))


def format_distinct_names(ctx: LinkContext, symbols: list[SymbolId]) -> dict[SymbolId, str]:
    """Return the name to show for each of `symbols`. Names that demangle alike are followed by the mangled name."""
    names = {symbol: ctx.format_referent(symbol) for symbol in symbols}
    name_counts = Counter(names.values())
    return {
        symbol: f"{name} [{ctx.get_symbol_name(symbol)}]" if name_counts[name] > 1 else name
        for symbol, name in names.items()
    }


def format_reference_notes(referrers: list[str], reference_count: int) -> list[str]:
    """Return a note for each of `referrers`, and one for the rest of the `reference_count` references."""
    notes = [f"referenced by {referrer}" for referrer in referrers]
    if reference_count > len(notes):
        notes.append(f"referenced {reference_count - len(notes)} more times")
    return notes
