"""Encodes and decodes the undefined `___dtrace_` symbols that describe an object file's probes to the linker.

___dtrace_probe$PROVIDER$NAME$v1[$TYPE]...    the target of a probe site; each TYPE is hex-encoded
___dtrace_isenabled$PROVIDER$NAME$v1          the target of an is-enabled site
___dtrace_stability$PROVIDER$v1$1_1_0_...     five triples of name stability, data stability and dependency class
___dtrace_typedefs$PROVIDER$v2[$NAME]...      the hex-encoded typedef names that the argument types use

The first two are site symbols. The last two are metadata symbols, which apply to the whole provider.
"""

import os
lazy from collections.abc import Iterable

from probelink.errors import FormatError
lazy from probelink.formats.dof import Attribute

SYMBOL_PREFIX = "___dtrace_"
PROBE_PREFIX = SYMBOL_PREFIX + "probe$"
IS_ENABLED_PREFIX = SYMBOL_PREFIX + "isenabled$"
STABILITY_PREFIX = SYMBOL_PREFIX + "stability$"
TYPEDEFS_PREFIX = SYMBOL_PREFIX + "typedefs$"
SITE_PREFIXES = (PROBE_PREFIX, IS_ENABLED_PREFIX)
METADATA_PREFIXES = (STABILITY_PREFIX, TYPEDEFS_PREFIX)

# The index of each name is its numeric value.
STABILITY_LEVELS = ("Internal", "Private", "Obsolete", "External", "Unstable", "Evolving", "Stable", "Standard")
DEPENDENCY_CLASSES = ("Unknown", "CPU", "Platform", "Group", "ISA", "Common")
# A provider has one attribute for each component, and each attribute has three fields with these value names.
PROVIDER_COMPONENTS = ("provider", "module", "function", "name", "args")
ATTRIBUTE_FIELDS = (STABILITY_LEVELS, STABILITY_LEVELS, DEPENDENCY_CLASSES)

QUALIFIERS = ("const", "volatile", "restrict")
TAG_KEYWORDS = ("struct", "union", "enum")


class SiteSymbol:
    """The decoded name of a probe or is-enabled symbol. `probe_name` is the display name, which has dashes."""

    def __init__(self, symbol: str) -> None:
        if not symbol.startswith(SITE_PREFIXES):
            raise FormatError(f"branch to {symbol}, which is neither a DTrace probe nor an is-enabled test")
        self.is_enabled = symbol.startswith(IS_ENABLED_PREFIX)
        fields = symbol.split("$")[1:]
        if fields[2:3] != ["v1"] or not all(fields):
            raise make_symbol_error(symbol, "expected a provider name, a probe name and version v1, and no empty field")
        self.provider_name, probe_identifier, _, *encoded_types = fields
        if self.is_enabled and encoded_types:
            raise make_symbol_error(symbol, "an is-enabled symbol cannot have argument types")
        self.probe_name = hyphenate_probe_name(probe_identifier)
        self.argument_types = decode_names(encoded_types, symbol)


def hyphenate_probe_name(identifier: str) -> str:
    """Return the name that DTrace displays for the probe declared as `identifier`."""
    return identifier.replace("__", "-")


def get_provider_name(symbol: str) -> str:
    return symbol.split("$")[1]


def parse_stability_symbol(symbol: str) -> list[Attribute]:
    """Return the attribute that `symbol` encodes for each of PROVIDER_COMPONENTS."""
    fields = symbol.split("$")[2:]
    digits = fields[1].split("_") if len(fields) == 2 and fields[0] == "v1" else []
    field_values = ATTRIBUTE_FIELDS * len(PROVIDER_COMPONENTS)
    if len(digits) != len(field_values):
        raise make_symbol_error(symbol, f"expected version v1 and {len(field_values)} attribute values")
    for digit, value_names in zip(digits, field_values, strict=True):
        if digit not in map(str, range(len(value_names))):
            raise make_symbol_error(symbol, f"attribute value {digit!r} is not in the range 0-{len(value_names) - 1}")
    field_count = len(ATTRIBUTE_FIELDS)
    return [tuple(map(int, digits[index : index + field_count])) for index in range(0, len(digits), field_count)]


def parse_typedefs_symbol(symbol: str) -> set[str]:
    fields = symbol.split("$")[2:]
    if fields[:1] not in (["v1"], ["v2"]):
        raise make_symbol_error(symbol, "expected version v1 or v2")
    return set(decode_names(fields[1:], symbol))


def decode_names(fields: list[str], symbol: str) -> list[str]:
    """Decode the hex-encoded `fields` of `symbol`."""
    names = []
    for field in fields:
        try:
            name = bytes.fromhex(field)
        except ValueError:
            raise make_symbol_error(symbol, f"field {field!r} is not a hex-encoded string") from None
        if not name or 0 in name:
            raise make_symbol_error(symbol, f"field {field!r} is empty or encodes a NUL byte")
        names.append(os.fsdecode(name))
    return names


def make_symbol_error(symbol: str, reason: str) -> FormatError:
    return FormatError(f"malformed DTrace symbol {symbol}: {reason}")


def encode_names(names: Iterable[str]) -> str:
    return "".join("$" + os.fsencode(name).hex() for name in names)


def format_probe_symbol(provider_name: str, probe_name: str, argument_types: Iterable[str]) -> str:
    return f"{PROBE_PREFIX}{provider_name}${probe_name}$v1{encode_names(argument_types)}"


def format_is_enabled_symbol(provider_name: str, probe_name: str) -> str:
    return f"{IS_ENABLED_PREFIX}{provider_name}${probe_name}$v1"


def format_stability_symbol(provider_name: str, attributes: Iterable[Attribute]) -> str:
    digits = "_".join(str(value) for attribute in attributes for value in attribute)
    return f"{STABILITY_PREFIX}{provider_name}$v1${digits}"


def format_typedefs_symbol(provider_name: str, typedef_names: Iterable[str]) -> str:
    return f"{TYPEDEFS_PREFIX}{provider_name}$v2{encode_names(typedef_names)}"
