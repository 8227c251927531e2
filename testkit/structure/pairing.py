"""Establishes which address in the actual image corresponds to which address in the reference.

A symbol name that is unique in both images pairs its two addresses immediately. Local symbols with duplicate names and
anonymous content are paired when corresponding sites refer to them, and their contents must then compare equal.
"""

from bisect import bisect_left
from enum import IntEnum
from functools import cached_property

from testkit.structure.view import ATTRIBUTES_MASK, SYMBOLIC

PLAUSIBLE_SCORE, CERTAIN_SCORE = 4, 32  # thresholds for the result of `Pairing.score_targets`
SCORED_PREFIX_SIZE = 16


class Match(IntEnum):
    """The relation between a target in the actual image and a target in the reference."""

    DIFFERENT = 0
    ANONYMOUS = 1  # The targets are equivalent if their contents are equal
    SAME_NAME = 2  # The targets are equivalent if their contents are equal and both symbols are unpaired.
    ADJACENT = 3  # Both targets have the same offset outside a paired symbol, such as past the end of an array.
    EQUIVALENT = 4


class Pairing:
    def __init__(self, actual, reference, inputs):
        self.actual, self.reference, self.inputs = actual, reference, inputs
        self.pairs = {(0, 0)}
        self.worklist = []  # the pairs whose contents have not been compared
        # Maps each pair that was established by a reference, not by a unique name, to the site in the actual image.
        self.referring_sites = {}
        self.paired_addresses = {actual: set(), reference: set()}
        self._paired_symbols = {actual: set(), reference: set()}  # Each set holds (name, address) tuples.
        self._equal_contents_cache = {}
        for name, addresses in actual.addresses.items():
            if len(addresses) == 1 == len(ref_addresses := reference.addresses[name]):
                self._pair_symbols(name, addresses[0], ref_addresses[0])

    def add_pair(self, address, ref_address):
        if (pair := (address, ref_address)) not in self.pairs:
            self.pairs.add(pair)
            self.worklist.append(pair)
            self.paired_addresses[self.actual].add(address)
            self.paired_addresses[self.reference].add(ref_address)

    def _pair_symbols(self, name, address, ref_address):
        self._paired_symbols[self.actual].add((name, address))
        self._paired_symbols[self.reference].add((name, ref_address))
        self.add_pair(address, ref_address)

    def _is_unpaired(self, view, name, address):
        return (name, address) not in self._paired_symbols[view]

    def _find_unpaired_name(self, address, ref_address):
        """Return a symbol name that both addresses have and that is unpaired at both, or None."""
        for name in self.actual.names.get(address, ()):
            if (
                name in self.reference.names.get(ref_address, ())
                and self._is_unpaired(self.actual, name, address)
                and self._is_unpaired(self.reference, name, ref_address)
            ):
                return name
        return None

    def classify_targets(self, target, ref_target):
        """Return the Match between `target` and `ref_target`, without recording a pair."""
        if (target, ref_target) in self.pairs:
            return Match.EQUIVALENT
        if (target | ref_target) & SYMBOLIC or (target ^ ref_target) & ATTRIBUTES_MASK:
            return Match.EQUIVALENT if target == ref_target else Match.DIFFERENT
        return self._classify_addresses(target & ~ATTRIBUTES_MASK, ref_target & ~ATTRIBUTES_MASK)

    def _classify_addresses(self, address, ref_address):
        actual, reference = self.actual, self.reference
        label, ref_label = actual.get_label_range(address)[0], reference.get_label_range(ref_address)[0]
        section, ref_section = actual.image.find_section_at(address), reference.image.find_section_at(ref_address)
        has_same_offset = address - label == ref_address - ref_label
        are_labels_paired = (label, ref_label) in self.pairs
        is_label_named = label in actual.names
        if (address, ref_address) in self.pairs:
            return Match.EQUIVALENT
        if has_same_offset and are_labels_paired and (is_label_named or not label):
            return Match.EQUIVALENT
        if section.has_word_literals or ref_section.has_word_literals:
            # The start of a section can also be the end of an array in the preceding section.
            is_section_start = address == section.start or ref_address == ref_section.start
            is_array_end = is_section_start and self._is_end_of_paired_symbol(address, ref_address)
            return Match.ADJACENT if is_array_end else Match.ANONYMOUS

        address_mask = ~actual.decoder.MODE_BITS if section.is_code else ~0
        is_inside_function = section.is_code and address & address_mask not in actual.function_starts
        if is_inside_function and ref_section.is_code and self._is_same_jump_table(address, ref_address):
            return Match.EQUIVALENT
        has_symbol = address & address_mask in actual.names or ref_address & address_mask in reference.names
        belongs_to_symbol = has_symbol or section.is_zerofill or is_inside_function
        if has_same_offset and (belongs_to_symbol or section.is_code) and self._find_unpaired_name(label, ref_label):
            return Match.SAME_NAME

        has_wrong_offset = (
            are_labels_paired and not has_same_offset and is_label_named and self._has_equal_contents(label, ref_label)
        )
        has_wrong_section = section.name != ref_section.name or section.is_synthetic or not section.name
        has_wrong_symbol = belongs_to_symbol and (is_label_named or ref_label in reference.names)
        if has_wrong_offset or has_wrong_section or has_wrong_symbol:
            return Match.ADJACENT if self.is_adjacent_to_pair(address, ref_address) else Match.DIFFERENT
        return Match.ANONYMOUS

    def _is_same_jump_table(self, address, ref_address):
        """Return whether the same input jump table is at both addresses.

        The entries of a jump table are relative to its function, so its bytes do not depend on the layout.
        """
        contents, ref_contents = self.actual.normalized_bytes, self.reference.normalized_bytes
        return any(
            contents[address : address + len(table)] == table == ref_contents[ref_address : ref_address + len(table)]
            for table in self.inputs.jump_tables
        )

    def _is_paired_data_symbol(self, label, displacement):
        """Return whether `label` is a data symbol that is paired with the reference's `label + displacement`."""
        is_paired_symbol = (label, label + displacement) in self.pairs and label in self.actual.names
        return is_paired_symbol and not self.actual.image.find_section_at(label).is_code

    def _is_end_of_paired_symbol(self, address, ref_address):
        """Return whether a data symbol ends at `address`, and `ref_address` is at the same offset from its pair."""
        label, next_label = self.actual.get_label_range(address - 1)
        return next_label == address and self._is_paired_data_symbol(label, ref_address - address)

    def _has_equal_contents(self, label, ref_label):
        """Return whether the bytes up to the next label are equal, in which case only equal offsets can correspond."""
        if (label, ref_label) not in self._equal_contents_cache:
            is_equal = _get_label_contents(self.actual, label) == _get_label_contents(self.reference, ref_label)
            self._equal_contents_cache[label, ref_label] = is_equal
        return self._equal_contents_cache[label, ref_label]

    def is_adjacent_to_pair(self, address, ref_address):
        """Return whether both addresses have the same offset from a nearby pair of data symbols, as in `array - 8`."""
        actual, reference = self.actual, self.reference
        section = actual.image.find_section_at(address)
        if section.is_code or set(actual.names.get(address, ())) & set(reference.names.get(ref_address, ())):
            return False
        # Inside a pair of symbols, a wrong addend is much more likely than a large offset from another symbol.
        is_inside_pair = (actual.get_label_range(address)[0], reference.get_label_range(ref_address)[0]) in self.pairs
        max_label_count, max_distance = (1, 16) if is_inside_pair else (64, 1 << 16)
        search_end = min(address + max_distance, max(address + 256, section.end))
        index = bisect_left(actual.labels, address)
        following_labels = [label for label in actual.labels[index : index + max_label_count] if label <= search_end]
        candidates = [*actual.labels[index - 1 : index], *following_labels]
        return any(self._is_paired_data_symbol(label, ref_address - address) for label in candidates)

    @cached_property
    def _reordered_sections(self):
        """The data sections of the actual image whose sequence of symbols differs from the reference's."""
        actual, reference = self.actual, self.reference
        ref_names = {
            str(section): reference.list_symbol_names(section) for section in reference.image.nonempty_sections
        }
        sections = (section for section in actual.image.nonempty_sections if not section.is_code)
        return {section for section in sections if actual.list_symbol_names(section) != ref_names.get(str(section))}

    def is_reordered(self, address, ref_address):
        """Return whether the labels after the two addresses differ, so that anonymous content may have moved."""
        section = self.actual.image.find_section_at(address)
        if section not in self._reordered_sections:
            return False
        end, ref_end = self.actual.get_label_range(address)[1], self.reference.get_label_range(ref_address)[1]
        is_last_in_section = end == section.end and ref_end == self.reference.image.find_section_at(ref_address).end
        return end - address != ref_end - ref_address or not (is_last_in_section or (end, ref_end) in self.pairs)

    def score_targets(self, target, ref_target):
        """Return a score that ranks alternative interpretations of an operand.

        The score is 0 for different targets and CERTAIN_SCORE for equivalent targets. Otherwise it is 1 plus the length
        of the common prefix of their contents.
        """
        match self.classify_targets(target, ref_target):
            case Match.DIFFERENT:
                return 0
            case Match.EQUIVALENT:
                return CERTAIN_SCORE
        address, ref_address = target & ~ATTRIBUTES_MASK, ref_target & ~ATTRIBUTES_MASK
        for offset in range(SCORED_PREFIX_SIZE):
            if self.actual.normalized_bytes[address + offset] != self.reference.normalized_bytes[ref_address + offset]:
                return 1 + offset
        return 1 + SCORED_PREFIX_SIZE

    def unify_targets(self, target, ref_target, site=None):
        """Return whether two targets can be equivalent. If so, pair them, which queues their contents for comparison.

        `site` is the address in the actual image that refers to `target`.
        """
        relation = self.classify_targets(target, ref_target)
        if relation != Match.EQUIVALENT and self._is_same_swift_string(target, ref_target):
            return True
        if relation == Match.DIFFERENT:
            # Both targets may point past the end of an array that is not yet paired.
            are_section_ends = _is_section_end(self.actual, target) and _is_section_end(self.reference, ref_target)
            return are_section_ends and self.unify_targets(target - 1, ref_target - 1, site)
        if not target & SYMBOLIC and relation != Match.ADJACENT:
            self._record_match(target & ~ATTRIBUTES_MASK, ref_target & ~ATTRIBUTES_MASK, relation, site)
        return True

    def _is_same_swift_string(self, target, ref_target):
        """Return whether both images have Swift code, and both targets are the biased address of one string literal."""
        string = self._has_swift_code and self.actual.resolve_swift_string(target)
        return bool(string) and string == self.reference.resolve_swift_string(ref_target)

    @cached_property
    def _has_swift_code(self):
        return any(section.name.startswith("__swift") for section in self.reference.image.sections)

    def _record_match(self, address, ref_address, relation, site):
        if relation == Match.SAME_NAME:
            label, ref_label = self.actual.get_label_range(address)[0], self.reference.get_label_range(ref_address)[0]
            self._pair_symbols(self._find_unpaired_name(label, ref_label), label, ref_label)
        if relation != Match.EQUIVALENT and site is not None:
            self.referring_sites[address, ref_address] = site
        if not self.actual.image.find_section_at(address).is_code:
            self.add_pair(address, ref_address)
        elif relation == Match.ANONYMOUS or address in self.actual.function_starts:
            # Any other code address is inside a function, and is compared as part of that function.
            address_mask = ~self.actual.decoder.MODE_BITS
            self.add_pair(address & address_mask, ref_address & address_mask)

    def pair_remaining_duplicate_names(self, is_code):
        """Pair the unreferenced local symbols that share a name: first by equal contents, then in symbol table order.

        `is_code` selects whether the symbols in code or the symbols in data are paired.
        """
        for name, addresses in self.actual.addresses.items():
            if len(addresses) > 1 and self.actual.image.find_section_at(addresses[0]).is_code == is_code:
                self._pair_symbols_by_key(name, _get_label_contents)
                self._pair_symbols_by_key(name, lambda view, address: None)

    def _pair_symbols_by_key(self, name, get_key):
        """Pair the unpaired symbols named `name` for which `get_key(view, address)` is equal, in order."""
        candidates_by_key = {}
        for ref_address in reversed(self.reference.addresses[name]):
            if self._is_unpaired(self.reference, name, ref_address):
                candidates_by_key.setdefault(get_key(self.reference, ref_address), []).append(ref_address)
        for address in self.actual.addresses[name]:
            if self._is_unpaired(self.actual, name, address) and (
                candidates := candidates_by_key.get(get_key(self.actual, address))
            ):
                self._pair_symbols(name, address, candidates.pop())

    def pair_remaining_sections(self):
        """Pair the starts of same-named sections that are still unpaired, such as the Objective-C class lists."""
        ref_sections = {str(section): section for section in self.reference.image.nonempty_sections}
        for section in self.actual.image.nonempty_sections:
            if (
                (ref_section := ref_sections.get(str(section)))
                and section.start not in self.paired_addresses[self.actual]
                and ref_section.start not in self.paired_addresses[self.reference]
                and not _is_thunk(self.actual, section.start)
                and not _is_thunk(self.reference, ref_section.start)
            ):
                self.add_pair(section.start, ref_section.start)


def _is_thunk(view, address):
    return address in view.thunk_destinations or address | view.decoder.MODE_BITS in view.thunk_destinations


def _is_section_end(view, address):
    """Return whether `address` is the first byte of the padding after a section."""
    return not view.image.find_section_at(address).name and view.image.find_section_at(address - 1).end == address


def _get_label_contents(view, address):
    """Return the normalized bytes from `address` to the next label, without trailing zero bytes."""
    return view.normalized_bytes[address : view.get_label_range(address)[1]].rstrip(b"\0")
