"""Reads a binary's XRay tables: `xray_instr_map` has an entry per sled, and `xray_fn_idx` an entry per function."""

lazy from collections.abc import Iterator

from probelink.columns.types import MASK64
from probelink.errors import ErrorContext, FormatError
from probelink.formats.xray_tables import (
    INDEX_SECTION,
    MAP_SECTION,
    WORDS_PER_INDEX_ENTRY,
    WORDS_PER_MAP_ENTRY,
    SledTable,
)
from probelink.named_tuples import NamedTuple, create_named_tuples
lazy from probelink.formats.binary.model import Binary

SLED_ENTRY, SLED_EXIT, SLED_TAIL, SLED_ENTRY_WITH_ARGUMENT, SLED_CUSTOM_EVENT, SLED_TYPED_EVENT = range(6)
SLED_KIND_NAMES = ("function-enter", "function-exit", "tail-exit", "log-args-enter", "custom-event", "typed-event")


class Sled(NamedTuple):
    function_id: int  # starts at 1
    address: int
    function: int  # the function's address
    kind: int  # one of the SLED_* constants
    always_instrument: bool
    version: int


def read_sleds(binary: Binary, *, use_index: bool = True) -> list[Sled]:
    """Return the sleds of `binary` in order of function id. The list is empty if `binary` is not instrumented.

    As in LLVM's runtime, a function id is a position in `xray_fn_idx`. Without `use_index`, or unless that section
    covers each sled exactly once, it is a position among the functions of `xray_instr_map`. The two differ only if a
    linker has folded adjacent functions and retained the entries of both.
    """
    with ErrorContext(binary.path):
        map_size = sum(len(section.data) for section in binary.find_sections(MAP_SECTION))
        table = SledTable(binary.word_size, map_size // (WORDS_PER_MAP_ENTRY * binary.word_size))
        for contents, address in read_sections(binary, MAP_SECTION, WORDS_PER_MAP_ENTRY):
            table.add_entries(contents, address, binary.is_object)
        index_sections = read_sections(binary, INDEX_SECTION, WORDS_PER_INDEX_ENTRY)
        if not (use_index and all(table.group_by_index(*section) for section in index_sections) and table.is_grouped()):
            table.group_by_function()
    return create_named_tuples(Sled, table.list_sleds())


def get_function_addresses(sleds: list[Sled]) -> dict[int, int]:
    """Return the address of each function, by function id."""
    return {sled.function_id: sled.function for sled in sleds}


def read_sections(binary: Binary, section_name: str, words_per_entry: int) -> Iterator[tuple[memoryview, int]]:
    """Yield the relocated contents and the address of each section named `section_name`."""
    entry_size = words_per_entry * binary.word_size
    for section in binary.find_sections(section_name):
        if (size := len(section.data)) % entry_size:
            raise FormatError(f"{section_name}: the section size {size} is not a multiple of {entry_size}")
        yield memoryview(binary.read_relocated(section)), section.address & MASK64
