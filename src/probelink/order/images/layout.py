"""Computes the startup order of one linked image, and evaluates its current and predicted layouts."""

from dataclasses import dataclass
from itertools import pairwise

from probelink.columns.arrays import pack_i64s
from probelink.errors import ProbelinkError
from probelink.formats.order_file import is_listable_symbol, write_order_file
from probelink.order.coverage import Coverage
from probelink.order.names import match_names, strip_macho_prefix
from probelink.order.startup import assign_addresses, order_for_startup
from probelink.order.traces import Traces
lazy from probelink.columns.threads import ThreadPool
lazy from probelink.columns.types import I64s
lazy from probelink.files import StrPath
lazy from probelink.formats.binary import Binary, Function
lazy from probelink.formats.profdata import Profile

DEFAULT_PAGE_SIZE = 4096
APPLE_ARM_PAGE_SIZE = 16384
MAX_CODE_SPAN = 1 << 32
ASSUMED_FUNCTION_ALIGNMENT = 16


@dataclass
class Layout:
    """An assignment of addresses to nodes, with its page fault statistics."""

    node_address: I64s  # relative to the first page of code
    fault_curves: list[I64s]  # by trace: the number of pages touched after each step
    area: int  # the weighted sum of the areas under `fault_curves`
    mean_page_count: float  # the weighted mean of the number of pages that a trace touches


class ImageOrder:
    """The startup order of one image. A node is a function body, which may have several symbols.

    `symbols` is the contents of the order file. `before` is the current layout, and `after` is the predicted one.
    """

    def __init__(
        self,
        binary: Binary,
        profile: Profile,
        reference_counts: list[int],
        page_size: int | None,
        thread_pool: ThreadPool,
    ) -> None:
        self.path, self.is_macho = binary.path, binary.format == "macho"
        is_apple_arm = self.is_macho and binary.architecture.startswith("arm")
        self.page_size = page_size or (APPLE_ARM_PAGE_SIZE if is_apple_arm else DEFAULT_PAGE_SIZE)
        self.node_symbols = group_symbols_by_address(binary)
        self.node_size = estimate_padded_sizes(self.node_symbols)
        named_nodes = [(symbol.name, node) for node, symbols in enumerate(self.node_symbols) for symbol in symbols]
        self.nodes_by_name = match_names(profile.names, named_nodes, has_macho_prefix=self.is_macho)
        self.coverage = Coverage(reference_counts, self.nodes_by_name)
        self.traces = Traces(profile, self.nodes_by_name, len(self.node_symbols))

        # The next link may move the code, so the order is not optimized for the current start address.
        startup_order = order_for_startup(self.traces, self.node_size, self.page_size, None, thread_pool)
        nodes_by_symbol = self.group_nodes_by_symbol(startup_order)
        self.symbols = list(nodes_by_symbol)
        self.order = [node for nodes in nodes_by_symbol.values() for node in nodes]

        base_address = self.node_symbols[0][0].address & -self.page_size
        current_addresses = pack_i64s([symbols[0].address - base_address for symbols in self.node_symbols])
        self.before = self.evaluate_layout(current_addresses)
        self.after = self.evaluate_layout(self.predict_addresses(binary, base_address))

    def group_nodes_by_symbol(self, order: list[int]) -> dict[str, list[int]]:
        """Group the nodes of `order` by their first listable symbol, since one order file line places all of them."""
        nodes_by_symbol: dict[str, list[int]] = {}
        for node in order:
            names = (symbol.name for symbol in self.node_symbols[node])
            if name := next(filter(is_listable_symbol, names), None):
                nodes_by_symbol.setdefault(name, []).append(node)
        return nodes_by_symbol

    def predict_addresses(self, binary: Binary, base_address: int) -> I64s:
        """Return each node's address after relinking with the order file. Unlisted nodes follow the listed ones."""
        text_section = binary.find_section("__text") or binary.find_section(".text")
        text_offset = text_section.address - base_address if text_section else 0
        unlisted_nodes = sorted(set(range(len(self.node_symbols))) - set(self.order))
        return assign_addresses(self.order + unlisted_nodes, self.node_size, text_offset % self.page_size)

    def evaluate_layout(self, node_address: I64s) -> Layout:
        weights = self.traces.weights
        curves = self.traces.compute_fault_curves(node_address, self.node_size, self.page_size)
        area = self.traces.sum_areas(curves)
        page_count_sum = sum(weight * curve[-1] for weight, curve in zip(weights, curves, strict=True) if len(curve))
        return Layout(node_address, curves, area, page_count_sum / (sum(weights) or 1))

    @property
    def ordered_bytes(self) -> int:
        return sum(map(self.node_size.__getitem__, self.order))

    @property
    def is_stripped(self) -> bool:
        """Whether the image has no local function symbols."""
        return all(symbol.is_external for symbols in self.node_symbols for symbol in symbols)

    def get_ir_name(self, symbol: str) -> str:
        return strip_macho_prefix(symbol) if self.is_macho else symbol

    def write(self, path: StrPath) -> None:
        """Write the order file to `path`."""
        write_order_file(path, self.symbols)


def group_symbols_by_address(binary: Binary) -> list[list[Function]]:
    """Return the symbols of each function body of `binary`, in address order."""
    if binary.is_object:
        raise ProbelinkError(f"{binary.path}: expected a linked executable or library, found an object file")
    symbols_by_address: dict[int, list[Function]] = {}
    for symbol in binary.functions:
        symbols_by_address.setdefault(symbol.address, []).append(symbol)
    if not symbols_by_address:
        raise ProbelinkError(f"{binary.path}: the image has no function symbols; use the unstripped image")
    code_span = max(symbol.address + symbol.size for symbol in binary.functions) - min(symbols_by_address)
    if code_span > MAX_CODE_SPAN:
        raise ProbelinkError(
            f"{binary.path}: the functions span {code_span:#x} bytes; the limit is {MAX_CODE_SPAN >> 30} GiB"
        )
    return list(symbols_by_address.values())


def estimate_padded_sizes(node_symbols: list[list[Function]]) -> I64s:
    """Return each node's size, rounded up to `ASSUMED_FUNCTION_ALIGNMENT` but limited by the next node's address."""
    sizes = [max(symbol.size for symbol in symbols) for symbols in node_symbols]
    for node, (symbols, next_symbols) in enumerate(pairwise(node_symbols)):
        aligned_size = sizes[node] + -sizes[node] % ASSUMED_FUNCTION_ALIGNMENT
        sizes[node] = min(aligned_size, next_symbols[0].address - symbols[0].address)
    return pack_i64s(sizes)
