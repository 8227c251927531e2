"""Maps the function ids of a log to the functions of its binaries."""

import os

from probelink.errors import ProbelinkError
from probelink.formats import xray_log
from probelink.formats.xray_log.base import LogReader
from probelink.named_tuples import NamedTuple
from probelink.xray.reading.instrumentation_map import InstrumentationMap

# LLVM's runtime puts an object id above each function id: 0 for the executable, then the libraries in load order.
OBJECT_ID_SHIFT = 24
# llvm-xray's placeholders for a source location
LOCATION_WITHOUT_MAP = "(unknown)"
LOCATION_WITHOUT_DEBUG_INFO = "<invalid>:0:0"


class FunctionAddress(NamedTuple):
    instrumentation_map: InstrumentationMap
    address: int


class Symbolizer:
    """Finds the names and source locations of a log's functions. `function_index` refers to `log.functions`."""

    def __init__(self, log: LogReader, map_paths: list[str], architecture: str | None) -> None:
        self.log = log
        self.maps_by_base_id: dict[int, InstrumentationMap] = {}  # an id in the log is the base plus an id in the map
        self.name_cache: dict[tuple[int, bool], str] = {}
        explicit_maps = [InstrumentationMap(path, architecture, use_index=not log.is_native) for path in map_paths]
        if not log.is_native:
            for object_id, instrumentation_map in enumerate(explicit_maps):
                self.maps_by_base_id[object_id << OBJECT_ID_SHIFT] = instrumentation_map
            return
        for binary in log.binaries:
            explicit_map = next((candidate for candidate in explicit_maps if is_same_build(candidate, binary)), None)
            if matching_map := explicit_map or self.open_recorded_binary(binary):
                self.maps_by_base_id[binary.first_function - 1] = matching_map
        for path, instrumentation_map in zip(map_paths, explicit_maps, strict=True):
            if instrumentation_map not in self.maps_by_base_id.values():
                raise ProbelinkError(f"{path}: the file does not match any binary that the log was recorded from")

    def open_recorded_binary(self, binary: xray_log.Binary) -> InstrumentationMap | None:
        """Return the map of the file at `binary.path`. If that is not the traced build, warn and return None."""
        try:
            if not os.path.isfile(binary.path):
                raise ProbelinkError(f"{binary.path}: no such file")
            instrumentation_map = InstrumentationMap(binary.path, use_index=False)
            if is_same_build(instrumentation_map, binary):
                return instrumentation_map
            cause = f"{binary.path}: has changed since it was traced"
        except ProbelinkError as error:
            cause = str(error)
        self.log.add_warning(f"{cause}; to symbolize its functions, pass a copy of the traced binary with --instr_map")
        return None

    def find_address(self, function_index: int) -> FunctionAddress | None:
        """Return the map that contains `function_index` and its address there, or None if no map contains it."""
        function_id = self.log.get_function_id(function_index)
        for base_id, instrumentation_map in self.maps_by_base_id.items():
            address = instrumentation_map.function_addresses.get(function_id - base_id)
            if address is not None:
                return FunctionAddress(instrumentation_map, address)
        return None

    def get_symbol_name(self, function_index: int) -> str | None:
        function_address = self.find_address(function_index)
        return (
            function_address.instrumentation_map.get_symbol_name(function_address.address) if function_address else None
        )

    def get_name(self, function_index: int, should_demangle: bool = True) -> str:
        """Return the display name of `function_index`, which is `#` and its id if no map contains it."""
        key = function_index, should_demangle
        if key not in self.name_cache:
            if function_address := self.find_address(function_index):
                self.name_cache[key] = function_address.instrumentation_map.format_name(
                    function_address.address, should_demangle
                )
            else:
                self.name_cache[key] = f"#{self.log.get_function_id(function_index)}"
        return self.name_cache[key]

    def find_source_locations(self, function_indexes: list[int]) -> dict[int, str]:
        """Return the `file:line:column` of each of `function_indexes`, or llvm-xray's placeholder if it is unknown."""
        addresses_by_map: dict[InstrumentationMap, dict[int, int]] = {
            instrumentation_map: {} for instrumentation_map in self.maps_by_base_id.values()
        }
        for function_index in function_indexes:
            if function_address := self.find_address(function_index):
                addresses_by_map[function_address.instrumentation_map][function_index] = function_address.address
        locations = dict.fromkeys(function_indexes, LOCATION_WITHOUT_MAP)
        for instrumentation_map, addresses in addresses_by_map.items():
            locations_by_address = instrumentation_map.find_source_locations(set(addresses.values()))
            for function_index, address in addresses.items():
                locations[function_index] = locations_by_address.get(address, LOCATION_WITHOUT_DEBUG_INFO)
        return locations


def is_same_build(instrumentation_map: InstrumentationMap, binary: xray_log.Binary) -> bool:
    """Return whether the map has the function count, sled count and, unless it is YAML, the build id of `binary`."""
    if instrumentation_map.binary and not instrumentation_map.binary.build_id.startswith(binary.build_id):
        return False
    function_count, sled_count = len(instrumentation_map.function_addresses), len(instrumentation_map.sleds)
    return function_count == binary.function_count and sled_count == binary.sled_count
