"""The sleds and symbols of one instrumented binary."""

import os
import re
from functools import cached_property

from probelink.demangle import demangle
from probelink.errors import ErrorContext, FormatError, ProbelinkError
from probelink.files import map_file
from probelink.formats.binary import Binary, Function, is_binary, open_binary
from probelink.formats.xray_map import SLED_KIND_NAMES, Sled, get_function_addresses, read_sleds
lazy from probelink.formats.dwarf.line_table import find_first_lines
lazy from probelink.formats.xray_log.yaml_text import parse_fields, parse_integer_field

YAML_ENTRY_START_REGEX = rb"(?m)^[ \t]*- "


class InstrumentationMap:
    """The sleds and symbols that are read from a binary, or from the YAML that `extract` wrote for it."""

    def __init__(self, path: str | os.PathLike[str], architecture: str | None = None, use_index: bool = True) -> None:
        self.binary: Binary | None = None  # None for a YAML map
        self.yaml_names: dict[int, str] = {}  # by function address
        contents = map_file(path)
        if is_binary(contents):
            self.binary = open_binary(path, architecture)
            self.sleds = read_sleds(self.binary, use_index=use_index)
        else:
            with ErrorContext(path):
                entries = re.split(YAML_ENTRY_START_REGEX, bytes(contents))[1:]
                if not entries:
                    raise FormatError("not an ELF file, a Mach-O file or a YAML instrumentation map")
                self.sleds = [self.parse_yaml_entry(entry) for entry in entries]
        if not self.sleds:
            raise ProbelinkError(f"{path}: the file has no XRay sleds; compile with -fxray-instrument")
        self.function_addresses = get_function_addresses(self.sleds)  # by function id

    def parse_yaml_entry(self, text: bytes) -> Sled:
        """Return the sled that `text` describes, and add its function's name to `yaml_names`."""
        fields = {"version": b"0", **parse_fields(text)}
        function_id, sled_address, function_address, version = (
            parse_integer_field(fields, key) for key in ("id", "address", "function", "version")
        )
        kind_name = os.fsdecode(fields.get("kind", b""))
        if kind_name not in SLED_KIND_NAMES:
            raise FormatError(f"unknown sled kind {kind_name!r}")
        if name := fields.get("function-name"):
            self.yaml_names[function_address] = os.fsdecode(name)
        kind = SLED_KIND_NAMES.index(kind_name)
        always_instrument = fields.get("always-instrument") == b"true"
        return Sled(function_id, sled_address, function_address, kind, always_instrument, version)

    @cached_property
    def symbols(self) -> dict[int, Function]:
        """The function symbols by address. If several share an address, the last one is used."""
        return {function.address: function for function in self.binary.functions} if self.binary else {}

    def get_symbol_name(self, address: int) -> str | None:
        """Return the symbol table's name for the function at `address`, or None if it has no symbol."""
        return self.symbols[address].name if address in self.symbols else self.yaml_names.get(address)

    def format_name(self, address: int, should_demangle: bool = True) -> str:
        """Return the display name of the function at `address`, without the underscore prefix of Mach-O symbols."""
        symbol_name = self.get_symbol_name(address)
        if symbol_name is None:
            return f"@({address:x})"
        name = demangle(symbol_name) if should_demangle else symbol_name
        if name == symbol_name and self.binary and self.binary.format == "macho":
            return name.removeprefix("_")
        return name

    def find_source_locations(self, addresses: set[int]) -> dict[int, str]:
        """Return the `file:line:column` of the functions at `addresses`, from DWARF or else from the symbol table."""
        if not self.binary:
            return {}
        with ErrorContext(self.binary.path):
            locations = {address: (file, 0, 0) for address, file in self.binary.read_source_files().items()}
            if not self.binary.is_object and (debug_line := self.binary.get_debug_section("line")):
                ranges = [(address, self.symbols[address].size) for address in sorted(addresses & self.symbols.keys())]
                debug_line_str = self.binary.get_debug_section("line_str")
                debug_str = self.binary.get_debug_section("str")
                locations |= find_first_lines(debug_line, debug_line_str, debug_str, ranges)
        return {
            address: f"{os.path.basename(file)}:{line}:{column}"
            for address, (file, line, column) in locations.items()
            if address in addresses
        }
