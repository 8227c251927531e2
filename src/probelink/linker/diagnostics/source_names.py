"""Splits a symbol name into the parts of its declaration, so that hints can say how two names differ."""

from probelink.demangle import demangle_symbol

ANONYMOUS_NAMESPACE = "(anonymous namespace)::"
ABI_TAG_PREFIX = "[abi:"
QUALIFIERS = {"const", "volatile", "restrict", "&", "&&"}
RUST_HASH_PREFIX, RUST_HASH_DIGIT_COUNT = "::h", 16
OPERATORS_WITH_LESS_THAN = "operator<=>", "operator<<", "operator<"


class SourceName:
    """A name in the form `BASE(PARAMETERS) QUALIFIERS`. A C name, or that of a variable, has only `base`."""

    def __init__(self, symbol_name: str) -> None:
        self.symbol_name, self.text = symbol_name, demangle_symbol(symbol_name)
        self.is_mangled = self.text != symbol_name
        text = self.text.replace(ANONYMOUS_NAMESPACE, "") if self.is_mangled else symbol_name.removeprefix("_")
        self.base, self.parameters, self.qualifiers = split_signature(text) if self.is_mangled else (text, "", "")
        self.base, self.abi_tags = split_abi_tags(self.base)
        path, separator, digits = self.base.rpartition(RUST_HASH_PREFIX)
        self.is_rust = bool(separator) and len(digits) == RUST_HASH_DIGIT_COUNT and not digits.strip("0123456789abcdef")
        if self.is_rust:
            self.base = path

    @property
    def signature(self) -> tuple[str, str, str]:
        return self.base, self.parameters, self.qualifiers

    @property
    def is_template_instance(self) -> bool:
        base = self.base
        for operator in OPERATORS_WITH_LESS_THAN:
            base = base.replace(operator, "")
        return self.symbol_name.startswith("__Z") and self.is_mangled and not self.is_rust and "<" in base


def split_signature(text: str) -> tuple[str, str, str]:
    """Return what precedes the parameter list of the demangled name `text`, that list, and what follows it."""
    end = text.rfind(")") + 1
    if not end or not QUALIFIERS.issuperset(text[end:].split()):
        return text, "", ""
    start, depth = end - 1, 1
    while depth and (previous_start := text.rfind("(", 0, start)) >= 0:
        depth += text.count(")", previous_start, start) - 1
        start = previous_start
    return text[:start], text[start:end], text[end:].strip()


def split_abi_tags(base: str) -> tuple[str, list[str]]:
    """Return `base` without its ABI tags, and those tags."""
    head, *tails = base.split(ABI_TAG_PREFIX)
    pairs = [tail.partition("]") for tail in tails]
    return head + "".join(rest for _, _, rest in pairs), [tag for tag, _, _ in pairs]


def is_typing_error(first: str, second: str) -> bool:
    """Return whether the strings differ only in case, or by one inserted, replaced or transposed character."""
    if first.lower() == second.lower():
        return first != second
    if abs(len(first) - len(second)) > 1:
        return False
    index = next((index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)
    if index is None:
        return True
    first, second = first[index:], second[index:]
    is_transposed = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_transposed or first[1:] in (second, second[1:]) or first == second[1:]
