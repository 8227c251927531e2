"""The sections and segments of the output."""

lazy from collections.abc import Callable

from probelink.formats.macho import constants as macho
lazy from probelink.linker.model.ids import AtomIds

NO_ATOMS = memoryview(bytearray()).cast("i")


class OutputSection:
    """Contains either `atoms`, or `size` bytes that `render_contents` returns once addresses are assigned."""

    def __init__(self, index: int, segment_name: str, name: str, flags: int) -> None:
        self.index, self.segment_name, self.name, self.flags = index, segment_name, name, flags
        self.has_type = False  # false while only a boundary symbol refers to it
        self.atoms: AtomIds = NO_ATOMS
        self.render_contents: Callable[[], bytes] | None = None
        self.p2align = self.size = self.address = self.file_offset = 0
        self.first_indirect_symbol = self.stub_size = 0
        self.chain_starts_kind = 0  # only for __chain_starts: a DYLD_CHAINED_STARTS_USE_* constant

    @property
    def type(self) -> int:
        return self.flags & macho.SECTION_TYPE

    @property
    def is_code(self) -> bool:
        return bool(self.flags & macho.S_ATTR_INSTRUCTIONS)

    @property
    def is_zerofill(self) -> bool:
        return self.type in macho.ZEROFILL_TYPES


class Segment:
    def __init__(self, name: str) -> None:
        self.name = name
        self.sections: list[OutputSection] = []
        self.address = self.size = self.file_offset = self.file_size = 0
        self.max_protection = self.initial_protection = self.flags = 0
