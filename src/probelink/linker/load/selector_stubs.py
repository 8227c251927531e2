"""The names of selector stubs, and the symbols that the stubs will refer to.

The compiler calls `_objc_msgSend$SELECTOR` or `_objc_msgSendClass$SELECTOR$_OBJC_CLASS_$_CLASS`, and leaves it to the
linker to define them. `symbols/selector_stubs.py` does that after loading, so their referents are resolved here.
"""

from probelink.linker.model.selection import filter_undefined_by_prefix, select_symbols
from probelink.linker.model.tables import REFERENCE_FLAGS, STRONG_REFERENCE, UNDEFINED, WEAK_REFERENCE
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.loader import InputLoader

MESSAGE_FUNCTION = "_objc_msgSend"
SELECTOR_STUB_PREFIX = "_objc_msgSend$"
CLASS_STUB_PREFIX = "_objc_msgSendClass$"
CLASS_SYMBOL_PREFIX = "_OBJC_CLASS_$_"


def parse_class_stub_name(name: str) -> tuple[str, str] | None:
    """Return the selector and the class symbol in the class stub's `name`, or None if it lacks either."""
    selector, _, class_name = name.removeprefix(CLASS_STUB_PREFIX).partition(f"${CLASS_SYMBOL_PREFIX}")
    return (selector, CLASS_SYMBOL_PREFIX + class_name) if selector and class_name else None


def list_stub_referents(ctx: LinkContext) -> list[str]:
    """Return the names of the symbols that the stubs of the loaded objects refer to."""
    undefined_symbols = select_symbols(ctx.tables, UNDEFINED)
    stub_names = map(ctx.get_symbol_name, ctx.find_undefined_by_prefix(undefined_symbols, CLASS_STUB_PREFIX))
    class_names = dict.fromkeys(operands[1] for name in stub_names if (operands := parse_class_stub_name(name)))
    prefix = memoryview(SELECTOR_STUB_PREFIX.encode())
    has_stubs = class_names or filter_undefined_by_prefix(ctx.tables, undefined_symbols, prefix)
    return [MESSAGE_FUNCTION, *class_names] if has_stubs else []


def load_stub_referents(ctx: LinkContext, loader: InputLoader) -> None:
    """Add a reference to each referent of a stub, which fetches its archive member and preserves it through LTO.

    The name of a stub does not say whether its class is a weak import, so the class keeps its objects' reference flags.
    """
    required_names: set[str] = set()
    while names := [name for name in list_stub_referents(ctx) if name not in required_names]:
        required_names.update(names)
        names_by_flag: dict[int, list[str]] = {}
        for name, symbol in zip(names, ctx.intern_symbols(names), strict=True):
            is_weak = ctx.tables.symbols.flags[symbol] & REFERENCE_FLAGS == WEAK_REFERENCE
            names_by_flag.setdefault(WEAK_REFERENCE if is_weak else STRONG_REFERENCE, []).append(name)
        for reference_flag, flag_names in names_by_flag.items():
            loader.require_symbols(flag_names, reference_flag)
        loader.load_pending_inputs()
