"""Finds the Thumb function that contains an address of the current object, which determines the address's Thumb bit."""

import cython

from probelink.columns.sorting import find_floor_index
from probelink.columns.types import i64
from probelink.linker.arch.relocation_decoding import has_thumb_mode
from probelink.linker.arch.relocations import ARM_BRANCH24, SUBTRAHEND, THUMB_BRANCH22
from probelink.linker.model.ids import AtomId, SectionId
from probelink.linker.model.tables import THUMB
from probelink.linker.parse.atoms import OFFSET_BITS
from probelink.linker.parse.parser_state import ParserState


@cython.cfunc
@cython.nogil
def find_thumb_function_start(state: ParserState, atom: AtomId, offset: i64) -> i64:
    """Return the start of the Thumb function that contains `offset` in `atom`, or -1 if that code is not Thumb.

    An atom can be a whole section with many symbols, so this is a binary search of the object's definitions.
    """
    section: SectionId = state.atoms.section[atom]
    atom_begin: i64 = state.atoms.input_address[atom] - state.sections.input_address[section]
    atom_key: i64 = (section - state.first_section + 1) << OFFSET_BITS | atom_begin
    # A symbol at the end of an atom belongs to the next atom, if the section has one.
    max_offset: i64 = state.atoms.size[atom] - (atom + 1 < state.sections.atom_end[section])
    index: i64 = find_floor_index(state.definitions.keys, 0, state.definition_end, atom_key + min(offset, max_offset))
    function_key: i64 = state.definitions.keys[index] if index >= 0 else 0
    while function_key >= atom_key and index >= 0 and state.definitions.keys[index] == function_key:
        if state.input_symbols.flags[state.definitions.items[index]] & THUMB:
            return function_key - atom_key
        index -= 1
    return -1


@cython.cfunc
@cython.inline
@cython.nogil
def get_thumb_bit(state: ParserState, atom: AtomId, offset: i64) -> i64:
    return has_thumb_mode(state.cputype) and find_thumb_function_start(state, atom, offset) >= 0


@cython.cfunc
@cython.nogil
def needs_thumb_bit(state: ParserState, kind: i64, atom: AtomId, offset: i64) -> bool:
    """Return whether `state.relocation`, which has `kind`, enters Thumb code at `atom`+`offset`.

    An assembler may omit the Thumb bit and rely on the linker to set it. A reference from a function to its own jump
    table or literal pool is a data address, and must not have the bit.
    """
    function_start: i64 = -1 if kind == SUBTRAHEND else find_thumb_function_start(state, atom, offset)
    if function_start < 0 or function_start == offset or kind in (ARM_BRANCH24, THUMB_BRANCH22):
        return function_start >= 0
    field_offset: i64 = state.relocation.input_address - state.atoms.input_address[atom]
    if not 0 <= field_offset < state.atoms.size[atom]:
        return True
    return find_thumb_function_start(state, atom, field_offset) != function_start
