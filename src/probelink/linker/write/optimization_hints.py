"""Indexes the linker optimization hints by atom, and applies them to atoms that have been written and relocated.

The data of LC_LINKER_OPTIMIZATION_HINT is a sequence of ULEB128 values. Each hint consists of a kind, an instruction
count, and that many instruction addresses.
"""

lazy from collections.abc import Callable

import cython

from probelink.columns.arrays import allocate_i32s, pack_i32s
from probelink.columns.leb128 import Cursor, read_uleb
from probelink.columns.types import I32s, U8s, i64
from probelink.errors import FormatError, ProbelinkError
from probelink.linker.arch.arm64_hints import INSTRUCTION_SIZE, LOH_ADRP_ADRP, apply_hint
from probelink.linker.model.ids import AtomId, AtomIds, ObjectId, ObjectIds
from probelink.linker.model.input_addresses import find_atom_at_input_address
from probelink.linker.model.tables import LIVE, Tables
lazy from probelink.linker.context import LinkContext

OBJECTS_PER_TASK = 128
NO_ADDRESS = -1


@cython.final
@cython.cclass
class HintRanges:
    """For each atom, the smallest range of its object's hint data that contains all of the atom's hints.

    Compilers emit hints function by function, so a range rarely contains hints for other atoms.
    """

    start: I32s
    end: I32s  # 0 if the atom has no hints

    def __init__(self, atom_count: int) -> None:
        self.start, self.end = allocate_i32s(atom_count), allocate_i32s(atom_count)


class OptimizationHints:
    """The hints of `objects`. The tasks from `list_index_tasks` must finish before `apply_to_atoms` is called."""

    def __init__(self, ctx: LinkContext, objects: list[ObjectId]) -> None:
        self.ctx, self.objects, self.ranges = ctx, pack_i32s(objects), HintRanges(ctx.tables.atoms.count)
        self.straddled_atoms: list[AtomId] = []  # for each task, an atom with a hint that extends past it, or 0

    def list_index_tasks(self) -> list[Callable[[], None]]:
        def create_task(start: int) -> Callable[[], None]:
            return lambda: self.index_objects(self.objects[start : start + OBJECTS_PER_TASK])

        return [create_task(start) for start in range(0, len(self.objects), OBJECTS_PER_TASK)]

    def index_objects(self, objects: ObjectIds) -> None:
        reader = HintReader(self.ctx.tables, self.ranges)
        try:
            reader.index_objects(objects)
        except FormatError, EOFError:
            offset = reader.cursor.offset - self.ctx.tables.objects.hints_start[reader.current_object]
            raise ProbelinkError(
                f"{self.ctx.get_object_name(reader.current_object)}: LC_LINKER_OPTIMIZATION_HINT data is truncated or "
                f"malformed at offset {offset}; link with -ignore_optimization_hints to skip it"
            ) from None
        self.straddled_atoms.append(reader.straddled_atom)

    def report_invalid_hints(self) -> None:
        """Warn about the first hint whose instructions are in different atoms, which the layout may separate."""
        if atom := min(filter(None, self.straddled_atoms), default=0):
            location = self.ctx.format_location(atom, 0)
            self.ctx.warn(f"{location}: ignoring an optimization hint whose instructions are not in one function")

    def apply_to_atoms(self, image: U8s, atoms: AtomIds, slide: int) -> None:
        HintReader(self.ctx.tables, self.ranges).apply_to_atoms(image, atoms, slide)


@cython.final
@cython.cclass
class HintReader(Tables):
    ranges: HintRanges
    cursor: Cursor
    current_object: ObjectId
    image: U8s
    straddled_atom: AtomId  # the first atom with a hint that has an instruction outside it

    # The most recently read hint. If it has only two instructions, `third_address` equals `second_address`.
    hint_kind: i64
    first_address: i64
    second_address: i64
    third_address: i64

    def __init__(self, tables: Tables, ranges: HintRanges) -> None:
        self.share_tables(tables)
        self.ranges, self.cursor, self.current_object = ranges, Cursor(self.data), 0
        self.straddled_atom = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def read_hint(self) -> bool:
        """Read the next hint. Return False at the end of the data, or at the zero padding that precedes it."""
        self.hint_kind = read_uleb(self.cursor) if self.cursor.offset < self.cursor.end else 0
        if not self.hint_kind:
            return False
        address_count: i64 = read_uleb(self.cursor)
        self.first_address = read_uleb(self.cursor) if address_count > 0 else NO_ADDRESS
        self.second_address = read_uleb(self.cursor) if address_count > 1 else NO_ADDRESS
        self.third_address = read_uleb(self.cursor) if address_count > 2 else self.second_address
        for _ in range(3, address_count):
            read_uleb(self.cursor)
        return True

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def contains_instruction(self, atom: AtomId, input_address: i64) -> bool:
        atom_start: i64 = self.atoms.input_address[atom]
        return atom_start <= input_address <= atom_start + self.atoms.size[atom] - INSTRUCTION_SIZE

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def contains_hint(self, atom: AtomId) -> bool:
        return (
            self.contains_instruction(atom, self.first_address)
            and self.contains_instruction(atom, self.second_address)
            and self.contains_instruction(atom, self.third_address)
        )

    def index_objects(self, objects: ObjectIds) -> None:
        """Fill `ranges` for the live atoms of `objects`."""
        with cython.nogil:
            for index in range(len(objects)):
                self.current_object = objects[index]
                data_start: i64 = self.objects.hints_start[self.current_object]
                self.cursor.offset, self.cursor.end = data_start, self.objects.hints_end[self.current_object]
                hint_offset: i64 = 0
                atom: AtomId = 0
                while self.read_hint():
                    if not self.contains_instruction(atom, self.first_address):
                        atom = find_atom_at_input_address(self, self.current_object, self.first_address)
                    if self.atoms.state[atom] == LIVE:
                        if not self.straddled_atom and not self.contains_hint(atom):
                            self.straddled_atom = atom
                        if not self.ranges.end[atom]:
                            self.ranges.start[atom] = hint_offset
                        self.ranges.end[atom] = self.cursor.offset - data_start
                    hint_offset = self.cursor.offset - data_start

    def apply_to_atoms(self, image: U8s, atoms: AtomIds, slide: i64) -> None:
        """Apply the hints of each of `atoms`, whose offset in `image` is its address plus `slide`."""
        self.image = image
        with cython.nogil:
            for index in range(len(atoms)):
                atom: AtomId = atoms[index]
                # LOH_ADRP_ADRP is applied last, because another hint may remove the adrp that it relies on.
                if atom < len(self.ranges.end) and self.ranges.end[atom] and self.apply_hints(atom, slide, False):
                    self.apply_hints(atom, slide, True)

    @cython.cfunc
    @cython.nogil
    def apply_hints(self, atom: AtomId, slide: i64, is_adrp_pass: bool) -> bool:
        """Apply the LOH_ADRP_ADRP hints of `atom` if `is_adrp_pass` is set, and otherwise its other hints.

        Return whether the atom's range contains an LOH_ADRP_ADRP hint.
        """
        data_start: i64 = self.objects.hints_start[self.sections.object[self.atoms.section[atom]]]
        self.cursor.offset, self.cursor.end = data_start + self.ranges.start[atom], data_start + self.ranges.end[atom]
        input_slide: i64 = self.atoms.address[atom] + slide - self.atoms.input_address[atom]
        has_adrp_hint: bool = False
        while self.read_hint():
            is_adrp_hint: bool = self.hint_kind == LOH_ADRP_ADRP
            has_adrp_hint |= is_adrp_hint
            if is_adrp_hint == is_adrp_pass and self.contains_hint(atom):
                first_offset: i64 = self.first_address + input_slide
                second_offset: i64 = self.second_address + input_slide
                third_offset: i64 = self.third_address + input_slide
                apply_hint(self.image, self.hint_kind, first_offset, second_offset, third_offset, slide)
        return has_adrp_hint
