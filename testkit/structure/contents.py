"""Compares paired functions and data: the targets of their sites, and all their other bytes."""

lazy import numpy as np

from testkit.structure import relative_offsets
from testkit.structure.image import S_CSTRING_LITERALS, S_INIT_FUNC_OFFSETS, S_MOD_INIT_FUNC_POINTERS

# properties.py and tables.py compare the sections of these types.
EXCLUDED_SECTION_TYPES = (S_CSTRING_LITERALS, S_MOD_INIT_FUNC_POINTERS, S_INIT_FUNC_OFFSETS)
MAX_LITERAL_SIZE = 16
MIN_DISTINCTIVE_SIZE = 8  # Fewer bytes could equal an unrelated constant by chance.
SITE_BATCH_SIZE = 1 << 18  # At most this many array elements are converted to Python integers at once.


class ContentComparator:
    """A *region* is a tuple (address, ref_address, size) that describes the bytes of a pair to compare."""

    def __init__(self, pairing, inputs):
        self.pairing, self.inputs = pairing, inputs
        self.actual, self.reference = pairing.actual, pairing.reference
        self.differences = {}  # a list of (kind, message) for each pair that differs
        self._permutation_cache = {}

    def compare_queued_pairs(self):
        """Compare the pairs in the worklist, including those that the comparisons add, until it is empty."""
        contents, ref_contents = self.actual.normalized_bytes, self.reference.normalized_bytes
        while pairs := self.pairing.worklist:
            self.pairing.worklist = []
            regions = [(*pair, size) for pair in pairs if (size := self._compute_region_size(*pair))]
            mismatched_regions = {
                (address, ref_address, size)
                for address, ref_address, size in regions
                if contents[address : address + size] != ref_contents[ref_address : ref_address + size]
                and not self._reconcile_bytes(address, ref_address, size)
            }
            matched_regions = [region for region in regions if region not in mismatched_regions]
            self._compare_sites(np.array(matched_regions, np.int64).reshape(-1, 3))

    def requeue_differing_pairs(self):
        """Queue the differing pairs again if new pairs have added atom boundaries, which may shorten their regions."""
        if not self.differences:
            return
        has_new_boundaries = False
        for view in (self.actual, self.reference):
            boundaries = sorted({*view.atom_boundaries, *self.pairing.paired_addresses[view]})
            has_new_boundaries |= len(boundaries) > len(view.atom_boundaries)
            view.atom_boundaries = boundaries
        if has_new_boundaries:
            self.pairing.worklist += self.differences
            self.differences = {}

    def _report_difference(self, address, ref_address, offset, message):
        site = self.pairing.referring_sites.get((address, ref_address))
        site_note = "" if site is None else f", reached from {self.actual.format_target(site)}"
        ref_vm_address = ref_address + offset + self.reference.image.base
        location = f"{self.actual.format_target(address + offset)} (reference {ref_vm_address:#x}{site_note})"
        kind = "code" if self.actual.image.find_section_at(address).is_code else "data"
        self.differences.setdefault((address, ref_address), []).append((kind, f"{location}: {message}"))

    def _compute_region_size(self, address, ref_address):
        """Return the number of bytes to compare for a pair, and report a size mismatch."""
        actual, reference = self.actual, self.reference
        section = actual.image.find_section_at(address)
        is_excluded = section.is_synthetic or section.has_mergeable_pointers or section.type in EXCLUDED_SECTION_TYPES
        if not section.name or is_excluded:
            return 0
        if section.is_zerofill:
            self._check_zerofill_sizes(address, ref_address, 1 << section.p2align)
            return 0
        size, ref_size = actual.get_distance_to_boundary(address), reference.get_distance_to_boundary(ref_address)
        if section.has_word_literals or reference.image.find_section_at(ref_address).has_word_literals:
            return self._compute_literal_size(address, ref_address, min(size, ref_size))
        if not section.is_code and (input_size := self._find_input_size(address, ref_address, size, ref_size)):
            return input_size
        if section.is_code:
            code = actual.normalized_bytes[address : address + size]
            ref_code = reference.normalized_bytes[ref_address : ref_address + ref_size]
            if code != ref_code:
                size, ref_size = self._compute_code_size(code), self._compute_code_size(ref_code)
        if size != ref_size:
            self._check_excess_bytes(address, ref_address, size, ref_size)
        return min(size, ref_size)

    def _find_input_size(self, address, ref_address, size, ref_size):
        """Return the distance to the end of a data symbol according to the inputs, or 0 if the whole region is equal.

        What follows that end is anonymous content, which is compared where a site refers to it.
        """
        contents = self.actual.normalized_bytes[address : address + size]
        if contents == self.reference.normalized_bytes[ref_address : ref_address + ref_size]:
            return 0
        label, _ = self.actual.get_label_range(address)
        distances = (input_size - (address - label) for input_size in self._list_input_sizes(label))
        return max((distance for distance in distances if 0 < distance <= min(size, ref_size)), default=0)

    def _list_input_sizes(self, address):
        """Return the sizes of the definitions of the symbols at `address`, or else those of their common symbols."""
        names = self.actual.names.get(address, ())
        definitions = [definition for name in names for definition in self.inputs.definitions.get(name, ())]
        regular_definitions = [definition for definition in definitions if definition.padded_section_name]
        return [definition.size for definition in regular_definitions or definitions]

    def _check_zerofill_sizes(self, address, ref_address, alignment):
        size = self.actual.get_label_range(address)[1] - address
        ref_size = self.reference.get_label_range(ref_address)[1] - ref_address
        if address not in self.actual.names or abs(size - ref_size) < alignment:
            return
        input_sizes = self._list_input_sizes(address)
        if not input_sizes or any(size < input_size <= ref_size for input_size in input_sizes):
            self._report_difference(address, ref_address, 0, f"{size} zero bytes, reference has {ref_size}")

    def _compute_code_size(self, code):
        """Return the size of `code` without trailing jump tables.

        A jump table has no symbol in the image, and ordering may place it after any function.
        """
        size = len(self.inputs.strip_jump_tables(code))
        if size == len(code.rstrip(b"\0")):
            return len(code)
        return size + -size % self.actual.decoder.INSTRUCTION_ALIGNMENT

    def _compute_literal_size(self, address, ref_address, available_size):
        """Return the size of the literal at a pair of addresses, which the images do not record.

        This is the largest size that `available_size` and the alignment allow, unless the bytes differ and the inputs
        contain shorter literals that match both images.
        """
        alignment_bits = address | ref_address | MAX_LITERAL_SIZE
        max_size = min(available_size, alignment_bits & -alignment_bits)
        value = self.actual.normalized_bytes[address : address + max_size]
        ref_value = self.reference.normalized_bytes[ref_address : ref_address + max_size]
        if value != ref_value:
            for size in (16, 8, 4):
                if size <= max_size and {value[:size], ref_value[:size]} <= self.inputs.literals:
                    return size
        return max_size

    def _check_excess_bytes(self, address, ref_address, size, ref_size):
        """Report a size mismatch, unless the excess bytes are padding or occur elsewhere in the other image."""
        sides = [(self.actual, address), (self.reference, ref_address)]
        (short_view, short_start), (long_view, long_start) = sides if size < ref_size else reversed(sides)
        common_size = min(size, ref_size)
        excess_range = long_start + common_size, long_start + max(size, ref_size)
        if _is_padding(long_view, *excess_range):
            return
        short_end = short_start + common_size
        ends_before_label = short_view.get_label_range(short_start)[1] > short_end
        if ends_before_label and short_end not in self.pairing.paired_addresses[short_view]:
            # The boundary comes only from an unpaired pointer into the atom, so compare the remainder as a new pair.
            self.pairing.add_pair(address + common_size, ref_address + common_size)
            return
        may_have_moved = self.pairing.is_reordered(address, ref_address) and (
            address not in self.actual.names or self._is_section_permutation(address, ref_address)
        )
        if not may_have_moved and not _has_copy(short_view, short_start, long_view, *excess_range):
            self._report_difference(address, ref_address, 0, f"{size} bytes, reference has {ref_size}")

    def _reconcile_bytes(self, address, ref_address, size):
        """Return whether the differing bytes of a region are equivalent operands, and otherwise report the first.

        These are the operands that cannot be recognized as sites from one image alone.
        """
        contents = np.frombuffer(self.actual.normalized_bytes, np.uint8, size, address)
        ref_contents = np.frombuffer(self.reference.normalized_bytes, np.uint8, size, ref_address)
        offsets = np.flatnonzero(contents != ref_contents).tolist()
        if self.actual.image.find_section_at(address).is_code:
            offsets = self.actual.decoder.filter_differences(self.pairing, address, ref_address, size, offsets)
        offsets = relative_offsets.filter_differences(self.pairing, address, ref_address, size, offsets)
        if not offsets or self._is_past_atom_end(address, ref_address, offsets[0], size):
            return True
        self._report_byte_difference(address, ref_address, offsets[0])
        return False

    def _is_past_atom_end(self, address, ref_address, offset, size):
        """Return whether the bytes of a region from `offset` on belong to padding or to another atom."""
        tail = self.actual, address + offset, address + size
        ref_tail = self.reference, ref_address + offset, ref_address + size
        if self.actual.image.find_section_at(address).is_code:
            return _is_padding(*tail) and _is_padding(*ref_tail)
        if address not in self.actual.names and self._is_whole_constant(address, offset):
            return True
        if not self.pairing.is_reordered(address, ref_address) or (offset == 0 and address in self.actual.names):
            return False
        has_referring_site = (address, ref_address) in self.pairing.referring_sites
        if has_referring_site and self.pairing.is_adjacent_to_pair(address, ref_address):
            return True
        if self._is_section_permutation(address, ref_address):
            return offset > 0 or not has_referring_site
        return (
            offset > 0
            and _has_copy(self.reference, ref_address + offset, *tail)
            and _has_copy(self.actual, address + offset, *ref_tail)
        )

    def _is_whole_constant(self, address, size):
        """Return whether the `size` bytes at `address` end an anonymous constant of the inputs, which starts nearby."""
        starts = range(max(address - MAX_LITERAL_SIZE, 0), address + size - MIN_DISTINCTIVE_SIZE + 1)
        candidates = (self.actual.image.memory[start : address + size] for start in starts if start <= address)
        return size > 0 and any(candidate in self.inputs.anonymous_constants for candidate in candidates)

    def _is_section_permutation(self, address, ref_address):
        """Return whether the sections that contain the two addresses can have the same content in different orders."""
        section = self.actual.image.find_section_at(address)
        ref_section = self.reference.image.find_section_at(ref_address)
        if (section, ref_section) not in self._permutation_cache:
            is_equal = _compute_histogram(self.actual, section) == _compute_histogram(self.reference, ref_section)
            self._permutation_cache[section, ref_section] = is_equal
        return self._permutation_cache[section, ref_section]

    def _report_byte_difference(self, address, ref_address, offset):
        offset -= offset % self.actual.decoder.INSTRUCTION_ALIGNMENT
        excerpt = self.actual.image.memory[address + offset : address + offset + 8].hex(" ")
        ref_excerpt = self.reference.image.memory[ref_address + offset : ref_address + offset + 8].hex(" ")
        self._report_difference(address, ref_address, offset, f"bytes {excerpt}, reference has {ref_excerpt}")

    def _compare_sites(self, regions):
        """Compare the sites of each row of the array `regions`. Regions with equal site offsets are vectorized."""
        actual, reference = self.actual, self.reference
        starts, ref_starts, sizes = regions.T
        first_sites, ref_first_sites = (
            np.searchsorted(actual.sites, starts),
            np.searchsorted(reference.sites, ref_starts),
        )
        site_counts = np.searchsorted(actual.sites, starts + sizes) - first_sites
        has_unmatched_sites = site_counts != np.searchsorted(reference.sites, ref_starts + sizes) - ref_first_sites
        site_counts[has_unmatched_sites] = 0

        # The following arrays have one element per site.
        region_indexes = np.repeat(np.arange(len(regions)), site_counts)
        indexes_in_region = np.arange(len(region_indexes)) - (np.cumsum(site_counts) - site_counts)[region_indexes]
        site_indexes = first_sites[region_indexes] + indexes_in_region
        ref_site_indexes = ref_first_sites[region_indexes] + indexes_in_region
        addresses, ref_addresses = starts[region_indexes], ref_starts[region_indexes]
        offsets = actual.sites[site_indexes] - addresses
        has_unmatched_sites[region_indexes[offsets != reference.sites[ref_site_indexes] - ref_addresses]] = True
        is_matched = ~has_unmatched_sites[region_indexes]
        columns = addresses, ref_addresses, offsets, actual.targets[site_indexes], reference.targets[ref_site_indexes]

        for batch_start in range(0, len(region_indexes), SITE_BATCH_SIZE):
            batch = slice(batch_start, batch_start + SITE_BATCH_SIZE)
            self._compare_targets(zip(*(column[batch][is_matched[batch]].tolist() for column in columns), strict=True))
        for region in regions[has_unmatched_sites].tolist():
            self._compare_unmatched_sites(*region)

    def _compare_targets(self, sites):
        pairs, unify_targets = self.pairing.pairs, self.pairing.unify_targets
        for address, ref_address, offset, target, ref_target in sites:
            if (target, ref_target) not in pairs and not unify_targets(target, ref_target, site=address + offset):
                self._report_target_difference(address, ref_address, offset, target, ref_target)

    def _compare_unmatched_sites(self, address, ref_address, size):
        """Compare the sites of a region in which the two images have different site offsets."""
        targets, ref_targets = _get_sites(self.actual, address, size), _get_sites(self.reference, ref_address, size)
        common_offsets = [offset for offset in targets if offset in ref_targets]
        self._compare_targets(
            (address, ref_address, offset, targets[offset], ref_targets[offset]) for offset in common_offsets
        )
        for offset in sorted(targets.keys() ^ ref_targets.keys()):
            self._report_target_difference(address, ref_address, offset, targets.get(offset), ref_targets.get(offset))

    def _report_target_difference(self, address, ref_address, offset, target, ref_target):
        text = "nothing" if target is None else self.actual.format_target(target)
        ref_text = "nothing" if ref_target is None else self.reference.format_target(ref_target)
        self._report_difference(address, ref_address, offset, f"refers to {text}, reference to {ref_text}")


def _get_sites(view, start, size):
    """Return a dictionary from offset to target for the sites in the `size` bytes at `start`."""
    indexes = slice(*np.searchsorted(view.sites, [start, start + size]))
    return dict(zip((view.sites[indexes] - start).tolist(), view.targets[indexes].tolist(), strict=True))


def _count_sites(view, section):
    start_index, end_index = np.searchsorted(view.sites, [section.start, section.end]).tolist()
    return end_index - start_index


def _is_padding(view, start, end):
    """Return whether the range from `start` to `end` has no sites, and contains only zero bytes or nops."""
    contents = view.normalized_bytes[start:end]
    is_filler = not contents.rstrip(b"\0") or (
        view.image.find_section_at(start).is_code and view.decoder.PADDING_PATTERN.fullmatch(contents)
    )
    return is_filler and not _get_sites(view, start, end - start)


def _compute_histogram(view, section):
    """Return the number of sites in `section`, followed by the number of occurrences of each nonzero byte value."""
    contents = np.frombuffer(view.normalized_bytes, np.uint8, section.end - section.start, section.start)
    return [_count_sites(view, section), *np.bincount(contents, minlength=256)[1:].tolist()]


def _has_copy(view, address, source_view, source_start, source_end):
    """Return whether the data section of `view` at `address` contains the bytes of a range of `source_view`.

    Pointers in the range are not compared. Instead, the two sections must have the same number of sites.
    """
    section, source_section = view.image.find_section_at(address), source_view.image.find_section_at(source_start)
    if section.is_code:
        return False
    has_pointers = bool(_get_sites(source_view, source_start, source_end - source_start))
    if has_pointers and _count_sites(view, section) != _count_sites(source_view, source_section):
        return False
    contents = source_view.normalized_bytes[source_start:source_end].strip(b"\0")
    return view.normalized_bytes.find(contents, section.start, section.end) >= 0
