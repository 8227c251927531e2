"""Recognizes 32-bit relative offsets, which have no fixups: relative tables, LSDA type tables and Swift metadata."""

import re

from testkit.structure.image import sign_extend
from testkit.structure.pairing import Match

FIELD_SIZE = 4
# Swift marks an offset to a pointer by setting its low bit. The pointer may be a GOT slot.
SWIFT_INDIRECT_BIT = 1
# In a mangled Swift name, each of these control characters is followed by an unaligned offset.
SWIFT_NAME_SECTION = "__swift5_typeref"
SWIFT_SYMBOLIC_REFERENCE = re.compile(rb"[\x01-\x17](....)", re.DOTALL)


def filter_differences(pairing, address, ref_address, size, offsets):
    """Return the differing byte `offsets` of a region that are not in relative offsets to equivalent targets."""
    if not offsets:
        return offsets
    for find_field_offset in _list_field_layouts(pairing.actual, address, offsets):
        candidate_offsets = sorted({find_field_offset(offset) for offset in offsets})
        field_offsets = [offset for offset in candidate_offsets if 0 <= offset <= size - FIELD_SIZE]
        matched_offsets = set()
        scored_targets = _choose_interpretation(pairing, address, ref_address, field_offsets)
        for field_offset, (score, targets) in zip(field_offsets, scored_targets, strict=True):
            if not score or not pairing.unify_targets(*targets, site=address + field_offset):
                break
            matched_offsets.update(range(field_offset, field_offset + FIELD_SIZE))
        offsets = [offset for offset in offsets if offset not in matched_offsets]
    return offsets


def _list_field_layouts(view, address, offsets):
    """Yield the possible layouts of the region at `address`, as functions from one of `offsets` to its field's."""
    if view.image.find_section_at(address).name == SWIFT_NAME_SECTION:
        label, _ = view.get_label_range(address)
        matches = SWIFT_SYMBOLIC_REFERENCE.finditer(view.image.memory, label, address + max(offsets) + FIELD_SIZE)
        field_by_byte = {index: match.start(1) for match in matches for index in range(*match.span(1))}
        yield lambda offset: field_by_byte.get(address + offset, 0) - address
    # The fields are aligned either in memory or relative to the start of their table.
    for misalignment in dict.fromkeys([address % FIELD_SIZE, 0]):
        yield lambda offset, misalignment=misalignment: offset - (offset + misalignment) % FIELD_SIZE


def _choose_interpretation(pairing, address, ref_address, field_offsets):
    """Return (score, targets) for each of `field_offsets`, using the kind of base address with the best total score.

    Either every field is relative to its own address, or every field is relative to the start of the table. In an image
    that is not position-independent, pointers also have no fixups, and are treated as relative to VM address 0.
    """
    base_choices = [
        [(address + offset, ref_address + offset) for offset in field_offsets],
        [(address, ref_address)] * len(field_offsets),
    ]
    if not pairing.actual.image.is_position_independent:
        base_choices.append([(-pairing.actual.image.base, -pairing.reference.image.base)] * len(field_offsets))
    interpretations = [
        [
            _score_field(pairing, address, ref_address, offset, *base_pair)
            for offset, base_pair in zip(field_offsets, base_pairs, strict=True)
        ]
        for base_pairs in base_choices
    ]
    return max(interpretations, key=lambda interpretation: sum(score for score, _ in interpretation))


def _score_field(pairing, address, ref_address, field_offset, base, ref_base):
    """Return the score and the two targets of the field at `field_offset`, as an offset from `base` and `ref_base`."""
    actual, reference = pairing.actual, pairing.reference
    referent = sign_extend(base + actual.image.read_integer(address + field_offset), 32)
    ref_referent = sign_extend(ref_base + reference.image.read_integer(ref_address + field_offset), 32)
    # Two different small integers must not be accepted as offsets into the table itself.
    if (
        0 <= referent - address < actual.get_distance_to_boundary(address)
        and 0 <= ref_referent - ref_address < reference.get_distance_to_boundary(ref_address)
        and referent - address < field_offset + FIELD_SIZE
    ):
        return 0, None
    if referent & ref_referent & SWIFT_INDIRECT_BIT and actual.image.find_section_at(referent).is_got:
        referent, ref_referent = referent - SWIFT_INDIRECT_BIT, ref_referent - SWIFT_INDIRECT_BIT
    targets = actual.resolve_address(referent), reference.resolve_address(ref_referent)
    score = pairing.score_targets(*targets)
    return score if score > 1 and pairing.classify_targets(*targets) != Match.ADJACENT else 0, targets
