"""A layout-independent view of an image: its symbols, its relocation sites and their targets, and the remaining bytes.

A *site* is the address of a relocated field. A *target* is an integer that identifies the site's final referent:

- an address in the image; or
- `SYMBOLIC` plus an index into SymbolicTargets, for a referent that is compared by description, such as an import or
  a C string.

The `INDIRECT` bit is set in a target if the site refers to a linker-generated pointer to the referent. If the
pointer to the referent is signed, the target also has the `SIGNED` bit and the signing schema.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property

lazy import numpy as np

from testkit.structure import dyld
from testkit.structure.image import (
    N_SECT,
    N_STAB,
    N_TYPE,
    S_CSTRING_LITERALS,
    S_SYMBOL_STUBS,
    S_THREAD_LOCAL_REGULAR,
    S_THREAD_LOCAL_VARIABLES,
    S_THREAD_LOCAL_ZEROFILL,
    SPECIAL_ORDINAL_NAMES,
    WEAK_LOOKUP_ORDINAL,
)
from testkit.structure.signing import AUTH_GOT_SCHEMA, SCHEMA_WIDTH, decode_schema

SYMBOLIC, INDIRECT = 1 << 59, 1 << 60
# A decoder sets this bit in the address of a GOT slot if the site loads the slot, and so refers to the slot's target.
GOT_LOAD = 1 << 58
SIGNED = 1 << 57
TARGET_SCHEMA_SHIFT = 57 - SCHEMA_WIDTH
SIGNING_MASK = 2 * SIGNED - (1 << TARGET_SCHEMA_SHIFT)
ATTRIBUTES_MASK = INDIRECT | SIGNING_MASK  # the bits that describe how a site reaches its referent
POINTER_TAG_SHIFT = 56
# A Swift string literal is a tagged pointer to 32 bytes before its characters.
SWIFT_STRING_TAG, SWIFT_STRING_BIAS = 0x80, 32
# The symbols that a linker may keep, omit or synthesize.
OPTIONAL_SYMBOL_PATTERN = re.compile(
    r"[lL]|__dyld_private$|dyld_stub_binder$|_objc_msgSend\$|__mh_(dylib|bundle)_header$|___dso_"
    r"|_OBJC_(CLASSLIST|SELECTOR)_REFERENCES_| stub helpers$"
)
THUNK_SUFFIX_PATTERN = re.compile(r"\.(thunk|island)(\.\d+)*$|\$shim$")
MAX_THUNK_SUFFIX_LENGTH = 24


def is_thunk_symbol(name):
    return THUNK_SUFFIX_PATTERN.search(name[-MAX_THUNK_SUFFIX_LENGTH:])


def is_optional_symbol(name):
    return OPTIONAL_SYMBOL_PATTERN.match(name) or is_thunk_symbol(name)


def encode_signing_bits(schema):
    """Return the bits of a target that represent `schema`, which is None for a pointer that is not signed."""
    return SIGNED | schema.encode_bits() << TARGET_SCHEMA_SHIFT if schema else 0


class SymbolicTargets:
    """Interns the descriptions of symbolic targets. Both views share one instance, so their targets are comparable."""

    def __init__(self):
        self.targets_by_description = {}
        self.descriptions = []

    def intern_description(self, description):
        if description not in self.targets_by_description:
            self.targets_by_description[description] = SYMBOLIC + len(self.descriptions)
            self.descriptions.append(description)
        return self.targets_by_description[description]


def collect_defined_symbols(image):
    """Return a dictionary from each symbol name that labels content to its addresses, in symbol table order."""
    addresses_by_name = defaultdict(list)
    for name, symbol_type, section_number, _, value in image.symbols:
        if symbol_type & (N_STAB | N_TYPE) == N_SECT and value != image.base and not is_optional_symbol(name):
            section = image.sections[section_number - 1]
            # A symbol at the end of a section, or in an empty section, labels no content.
            if section.start <= value - image.base < section.end:
                addresses_by_name[name].append(value - image.base)
    return dict(addresses_by_name)


class View:
    """The view of `image`. `decoder` is the module of this package that decodes the image's instruction set.

    `symbols` is the result of `collect_defined_symbols`. Only the symbols in `shared_names`, which both images define,
    are used for pairing.
    """

    def __init__(self, image, decoder, symbols, shared_names, symbolic_targets, is_reference):
        self.image, self.decoder, self.is_reference = image, decoder, is_reference
        self._symbolic_targets = symbolic_targets
        self.fixups = dyld.read_fixups(image)
        self.signing_schemas = dyld.read_signing_schemas(image, self.fixups)
        self.addresses = {name: addresses for name, addresses in symbols.items() if name in shared_names}
        self.names = {}  # the inverse of `addresses`
        for name, addresses in self.addresses.items():
            for address in addresses:
                self.names.setdefault(address, []).append(name)
        section_boundaries = [bound for section in image.nonempty_sections for bound in (section.start, section.end)]
        # A label is the address of a shared symbol or of a section boundary.
        self.labels = sorted({0, image.size + 1, *section_boundaries, *self.names})
        self.label_array = np.array(self.labels)
        self.function_starts = {address & ~decoder.MODE_BITS for address in image.function_starts}
        self.thunk_destinations = {}  # The decoder maps each thunk address to its destination.
        self._resolved_targets = {}
        # The image's memory, with the operand of each site zeroed and each GOT load relaxed.
        self.normalized_bytes = image.copy_memory()
        self.sites, self.targets = self._collect_sites()
        self.atom_boundaries = self._compute_atom_boundaries(symbols)

    def get_label_range(self, address):
        """Return the last label at or before `address`, and the first label after it."""
        index = bisect_right(self.labels, address)
        return self.labels[index - 1], self.labels[index]

    def get_distance_to_boundary(self, address):
        """Return the number of bytes from `address` to the next address at which an atom may start."""
        return self.atom_boundaries[bisect_right(self.atom_boundaries, address)] - address

    def list_symbol_names(self, section):
        """Return one name for each address in `section` that has a shared symbol, in address order."""
        labels = self.labels[bisect_left(self.labels, section.start) : bisect_left(self.labels, section.end)]
        return [min(self.names[label]) for label in labels if label in self.names]

    def resolve_address(self, address):
        """Return the target of a reference to `address`, following stubs, thunks and GOT slots."""
        if address not in self._resolved_targets:
            # The placeholder terminates the recursion if stubs or thunks form a cycle.
            self._resolved_targets[address] = self._symbolic_targets.intern_description("a cycle of stubs")
            self._resolved_targets[address] = self._compute_target(address)
        return self._resolved_targets[address]

    def _compute_target(self, address):
        image, intern_description = self.image, self._symbolic_targets.intern_description
        if address > 0 and address & GOT_LOAD:
            return self.resolve_pointer(address - GOT_LOAD)
        if not 0 <= address <= image.size:
            return intern_description(f"{address + image.base:#x}, outside the image")
        section = image.find_section_at(address)
        if section.type == S_CSTRING_LITERALS:
            return intern_description(repr(image.memory[address : image.memory.find(b"\0", address)])[1:])
        if (section.is_got or section.has_mergeable_pointers) and (address - section.start) % image.pointer_size == 0:
            return INDIRECT | self.resolve_pointer(address)
        if section.type == S_SYMBOL_STUBS and (slot := self.decoder.decode_stub(image, address)) is not None:
            return self.resolve_stub(address, slot)
        if section.name == "__objc_stubs" and (stub_targets := self.decoder.decode_objc_stub(self, address)):
            selector, callee = map(self.format_target, stub_targets)
            return intern_description(f"a call of {callee} with the selector {selector}")
        if address in self.thunk_destinations:
            return self._resolve_thunk_destination(self.thunk_destinations[address])
        return address

    def resolve_stub(self, address, slot):
        """Return the target of the stub at `address`, which jumps through the pointer at `slot`.

        In arm64e, a stub is transparent only if it authenticates that pointer with the schema that signed it.
        """
        target = self.resolve_pointer(slot)
        if not self.image.is_arm64e:
            return target
        is_authenticating = self.decoder.is_authenticating_stub(self.image, address)
        if is_authenticating and self.signing_schemas.get(slot) == AUTH_GOT_SCHEMA:
            return target & ~SIGNING_MASK
        kind = "an authenticating" if is_authenticating else "a plain"
        return self._symbolic_targets.intern_description(f"{kind} stub for {self.format_target(target)}")

    def _resolve_thunk_destination(self, destination):
        """Return the target of a thunk that jumps to `destination`.

        ld64.lld's thunks jump directly to a weak definition that in-range callers reach through a weak lookup. Such a
        destination resolves to the import, so that both forms compare equal.
        """
        for name in self.names.get(destination, ()):
            if name in self._weak_lookup_imports:
                return self._symbolic_targets.intern_description(str(self._weak_lookup_imports[name]))
        return self.resolve_address(destination)

    @cached_property
    def _weak_lookup_imports(self):
        imports = {value for value in self.fixups.values() if isinstance(value, dyld.Import)}
        library = SPECIAL_ORDINAL_NAMES[WEAK_LOOKUP_ORDINAL]
        return {imported.name: imported for imported in imports if imported.library == library and not imported.addend}

    def resolve_pointer(self, pointer_address):
        """Return the target of the pointer that is stored at `pointer_address`."""
        signing_bits = encode_signing_bits(self.signing_schemas.get(pointer_address))
        return self._resolve_pointer_value(pointer_address) | signing_bits

    def _resolve_pointer_value(self, pointer_address):
        value = self.fixups.get(pointer_address)
        if value is None:
            value = self.image.read_address(pointer_address)
            if self.image.is_position_independent or not 0 <= value <= self.image.size:
                return self._symbolic_targets.intern_description(f"absolute {value + self.image.base:#x}")
        if isinstance(value, dyld.Import):
            return self._symbolic_targets.intern_description(str(value))
        address = value if value < 0 else value & (1 << POINTER_TAG_SHIFT) - 1
        is_tagged_string = value >> POINTER_TAG_SHIFT == SWIFT_STRING_TAG
        return (is_tagged_string and self.resolve_swift_string(address)) or self.resolve_address(address)

    def resolve_swift_string(self, address):
        """Return the target of a Swift string literal that points to `address`, or None if no C string starts there."""
        string_address = address + SWIFT_STRING_BIAS
        if not 0 < string_address < self.image.size:
            return None
        section = self.image.find_section_at(string_address)
        is_string_start = string_address == section.start or not self.image.memory[string_address - 1]
        return self.resolve_address(string_address) if section.type == S_CSTRING_LITERALS and is_string_start else None

    def _resolve_addresses(self, addresses):
        unique_addresses, inverse_indexes = np.unique(addresses, return_inverse=True)
        targets = [self.resolve_address(address) for address in unique_addresses.tolist()]
        return np.array(targets, np.int64)[inverse_indexes]

    def _collect_sites(self):
        """Return the sorted array of sites and the array of their targets, and normalize the bytes of each site."""
        code_sections = (section for section in self.image.nonempty_sections if section.is_code)
        code_sites = [self.decoder.extract_sites(self, section) for section in code_sections]
        data_sites = np.array([*self._extract_pointer_sites(), *self._extract_tlv_sites()], np.int64).reshape(-1, 2)
        sites = np.concatenate([data_sites[:, 0], *(sites for sites, _ in code_sites)])
        targets = np.concatenate(
            [data_sites[:, 1], *(self._resolve_addresses(referents) for _, referents in code_sites)]
        )
        sort_order = np.argsort(sites)
        return sites[sort_order], targets[sort_order]

    def _extract_pointer_sites(self):
        """Yield (site, target) for each fixup, and clear each pointer except for its tag byte."""
        size = self.image.pointer_size
        for address, value in self.fixups.items():
            tag = 0 if isinstance(value, dyld.Import) else max(value, 0) >> POINTER_TAG_SHIFT
            self.normalized_bytes[address : address + size] = (tag << POINTER_TAG_SHIFT).to_bytes(size, "little")
            yield address, self.resolve_pointer(address)

    def _extract_tlv_sites(self):
        """Yield (site, target) for the last field of each thread-local descriptor, an offset into the template."""
        sections, size = self.image.nonempty_sections, self.image.pointer_size
        template_types = S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_ZEROFILL
        template_start = min((section.start for section in sections if section.type in template_types), default=0)
        for section in sections:
            if section.type == S_THREAD_LOCAL_VARIABLES:
                for address in range(section.start + 2 * size, section.end, 3 * size):
                    self.normalized_bytes[address : address + size] = bytes(size)
                    yield address, self.resolve_address(template_start + self.image.read_integer(address, size))

    def _compute_atom_boundaries(self, symbols):
        """Return the sorted addresses at which an atom may start. Anonymous data starts at each referenced address."""
        referenced_addresses = np.unique(self.targets[self.targets & SYMBOLIC == 0] & ~ATTRIBUTES_MASK)
        referenced_data = referenced_addresses[
            self.image.create_section_mask(referenced_addresses, lambda section: not section.is_code)
        ]
        thunk_starts = [address & ~self.decoder.MODE_BITS for address in self.thunk_destinations]
        unshared_symbols = [address for name in symbols.keys() - self.addresses.keys() for address in symbols[name]]
        other_starts = np.array([*self.function_starts, *thunk_starts, *unshared_symbols], np.int64)
        return np.unique(np.concatenate([self.label_array, referenced_data, other_starts])).tolist()

    def format_target(self, target):
        if target & INDIRECT:
            return f"a pointer to {self.format_target(target & ~INDIRECT)}"
        if target & SIGNED:
            schema = decode_schema(target >> TARGET_SCHEMA_SHIFT)
            return f"{self.format_target(target & ~SIGNING_MASK)} signed with {schema}"
        if target & SYMBOLIC:
            return self._symbolic_targets.descriptions[target - SYMBOLIC]
        label, _ = self.get_label_range(target)
        name = self.names[label][0] if label in self.names else str(self.image.find_section_at(target))
        offset_suffix = f"+{target - label:#x}" if target > label else ""
        return f"{name}{offset_suffix} [{target + self.image.base:#x}]"
