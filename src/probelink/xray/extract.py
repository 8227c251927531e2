"""Extracts the instrumentation map of a binary, and formats it as YAML."""

import os
from collections.abc import Iterator
lazy from bisect import bisect_right

from probelink.files import map_file
from probelink.formats.binary import Binary, is_binary, open_binaries
from probelink.formats.xray_log.yaml_text import format_boolean, quote_scalar
from probelink.formats.xray_map import SLED_KIND_NAMES, Sled
from probelink.named_tuples import NamedTuple, create_named_tuples
from probelink.xray.reading.instrumentation_map import InstrumentationMap

__all__ = ["NamedSled", "extract"]

# One `%` operation is faster than an f-string with format specifications.
YAML_ENTRY_FORMAT = (
    "- { id: %d, address: 0x%X, function: 0x%X, kind: %s, always-instrument: %s, function-name: %s, version: %d }\n"
)


class NamedSled(NamedTuple):
    sled: Sled
    name: str  # the name of the sled's function, or "" if `symbolize` is false


def extract(
    path: str | os.PathLike[str], architecture: str | None = None, *, symbolize: bool = True, demangle: bool = True
) -> dict[str | None, list[NamedSled]]:
    """Return the sleds of the file at `path` by architecture: those of `architecture`, or of every slice if it is None.

    For a file with one architecture, the key is the `architecture` argument. In an ELF object, addresses are offsets in
    the function's section, as `nm` and `objdump` print them.
    """
    architectures = [architecture]
    if architecture is None and is_binary(map_file(path)) and len(slices := open_binaries(path)) > 1:
        architectures = [binary.architecture for binary in slices]
    return {name: list_named_sleds(InstrumentationMap(path, name), symbolize, demangle) for name in architectures}


def rebase_sleds(sleds: list[Sled], binary: Binary | None) -> list[Sled]:
    """Return `sleds` with addresses that are relative to their code section if `binary` is an ELF object."""
    if not (binary and binary.is_object and binary.format == "elf"):
        return sleds
    base_addresses = [0, *sorted(section.address for section in binary.sections if section.is_executable)]
    rebased_sleds = []
    for sled in sleds:
        base_address = base_addresses[max(0, bisect_right(base_addresses, sled.function) - 1)]
        rebased_sleds.append(sled._replace(address=sled.address - base_address, function=sled.function - base_address))
    return rebased_sleds


def list_named_sleds(instrumentation_map: InstrumentationMap, symbolize: bool, demangle: bool) -> list[NamedSled]:
    named_addresses = instrumentation_map.function_addresses.values() if symbolize else ()
    names = {address: instrumentation_map.format_name(address, demangle) for address in named_addresses}
    sled_names = [names.get(sled.function, "") for sled in instrumentation_map.sleds]
    sleds = rebase_sleds(instrumentation_map.sleds, instrumentation_map.binary)
    return create_named_tuples(NamedSled, zip(sleds, sled_names, strict=True))


def format_yaml_maps(sleds_by_architecture: dict[str | None, list[NamedSled]]) -> Iterator[str]:
    """Yield the lines of one YAML document for each architecture."""
    for architecture, named_sleds in sleds_by_architecture.items():
        yield f"--- # {architecture}\n" if len(sleds_by_architecture) > 1 else "---\n"
        quoted_names = {name: quote_scalar(name) for name in {name for _, name in named_sleds}}
        for (function_id, address, function, kind, always_instrument, version), name in named_sleds:
            fields = SLED_KIND_NAMES[kind], format_boolean(always_instrument), quoted_names[name], version
            yield YAML_ENTRY_FORMAT % (function_id, address, function, *fields)
        yield "...\n"
