"""Represents an image together with its slide in the program's address space."""

from bisect import bisect_right

from testkit.loader.memory import ADDRESS_MASK
from testkit.structure.signing import FUNCTION_POINTER_SCHEMA

_TLV_TEMPLATE_SECTION_TYPES = ("S_THREAD_LOCAL_REGULAR", "S_THREAD_LOCAL_ZEROFILL")
_TLV_DESCRIPTOR_FIELD_COUNT = 3  # thunk, key and offset, each of pointer size
_INIT_OFFSET_SIZE = 4


class Mapping:
    """Holds a copy of the segments of `image`, which is patched and then mapped into a machine.

    A parameter named `address` is unslid. Returned addresses include the slide.
    """

    def __init__(self, image, slide, loaded_by):
        self.image = image
        self.slide = slide
        self.loaded_by = loaded_by
        self.header_address = image.base_address + slide
        self.end_address = max(segment.address + segment.size for segment in image.segments) + slide
        self.libraries = []  # the loaded library for each entry of `image.dependencies`
        self._segment_contents = {
            segment: bytearray(image.data[segment.file_offset : segment.file_offset + segment.file_size])
            for segment in image.segments
        }

    def _find_segment(self, address):
        return next((segment for segment in self.image.segments if 0 <= address - segment.address < segment.size), None)

    def contains_address(self, slid_address):
        return self._find_segment(slid_address - self.slide) is not None

    def get_buffer(self, address, size):
        """Return a writable view of `size` bytes at `address`."""
        segment = self._find_segment(address)
        if not segment or address + size > segment.address + segment.file_size:
            raise self.image.create_error(f"{size} bytes at {address:#x} are outside the file-backed segment contents")
        return memoryview(self._segment_contents[segment])[address - segment.address :][:size]

    def _read_integer(self, address, size):
        return int.from_bytes(self.get_buffer(address, size), "little")

    def _read_pointer(self, address):
        return self._read_integer(address, self.image.pointer_size)

    def write_fixup(self, address, value):
        """Store `value` in the pointer at `address`, which must be in a writable segment."""
        pointer_size = self.image.pointer_size
        buffer = self.get_buffer(address, pointer_size)
        if "w" not in (segment := self._find_segment(address)).protection:
            raise self.image.create_error(f"fixup at {address:#x} is in the read-only segment {segment.name}")
        buffer[:] = (value % (1 << 8 * pointer_size)).to_bytes(pointer_size, "little")

    def apply_rebases(self):
        for address, target in self.image.rebases:
            self.write_fixup(address, (self._read_pointer(address) if target is None else target) + self.slide)

    def sign_pointers(self, machine):
        """Sign the pointers of an arm64e image, after its fixups are applied, with the keys of `machine`."""
        descriptors = self._iterate_tlv_descriptors()  # dyld replaces each accessor with a pointer that it signs.
        schemas = self.image.signing_schemas | dict.fromkeys(descriptors, FUNCTION_POINTER_SCHEMA)
        for address, schema in schemas.items():
            self.write_fixup(address, machine.sign_pointer(self._read_pointer(address), schema, address + self.slide))

    def map_segments(self, machine):
        """Map each segment into `machine` with its final protection."""
        for segment, content in self._segment_contents.items():
            protection = "r--" if segment.is_read_only_after_fixups else segment.protection
            machine.map(segment.address + self.slide, segment.size, protection, bytes(content))

    def _iterate_entries(self, section_type, entry_size):
        """Yield the unslid address of each entry in the sections of type `section_type`."""
        for section in self.image.sections:
            if section.type == section_type:
                yield from range(section.address, section.address + section.size, entry_size)

    def _read_function_pointers(self, section_type):
        """Return the pointers in the sections of type `section_type`, without their signatures."""
        mask = ADDRESS_MASK if self.image.arch == "arm64e" else ~0
        addresses = self._iterate_entries(section_type, self.image.pointer_size)
        return [self._read_pointer(address) & mask for address in addresses]

    def is_code_address(self, slid_address):
        segment = self._find_segment(slid_address - self.slide)
        return bool(segment) and "x" in segment.protection

    def validate_code_address(self, slid_address, description):
        """Raise a LoadError that names `description` unless `slid_address` is in an executable segment."""
        if not self.is_code_address(slid_address):
            address = slid_address - self.slide
            raise self.image.create_error(f"{description} at {address:#x} is not in an executable segment")

    def list_initializers(self):
        initializers = self._read_function_pointers("S_MOD_INIT_FUNC_POINTERS")
        for address in self._iterate_entries("S_INIT_FUNC_OFFSETS", _INIT_OFFSET_SIZE):
            initializers.append(self.header_address + self._read_integer(address, _INIT_OFFSET_SIZE))
        for initializer in initializers:
            self.validate_code_address(initializer, "an initializer")
        return initializers

    def list_terminators(self):
        if self.image.arch == "arm64e":  # dyld does not run them.
            return []
        terminators = self._read_function_pointers("S_MOD_TERM_FUNC_POINTERS")
        for terminator in terminators:
            self.validate_code_address(terminator, "a terminator")
        return terminators

    def get_tlv_template(self):
        """Return the address and size of the initial contents of the thread-local variables."""
        sections = [section for section in self.image.sections if section.type in _TLV_TEMPLATE_SECTION_TYPES]
        start_address = min((section.address for section in sections), default=0)
        end_address = max((section.address + section.size for section in sections), default=0)
        return start_address + self.slide, end_address - start_address

    def _iterate_tlv_descriptors(self):
        return self._iterate_entries("S_THREAD_LOCAL_VARIABLES", _TLV_DESCRIPTOR_FIELD_COUNT * self.image.pointer_size)

    def initialize_tlv_descriptors(self, key):
        """Validate the offset in each thread-local variable descriptor, and store `key` in it."""
        pointer_size = self.image.pointer_size
        _, template_size = self.get_tlv_template()
        for address in self._iterate_tlv_descriptors():
            if (offset := self._read_pointer(address + 2 * pointer_size)) > template_size:
                raise self.image.create_error(
                    f"thread-local descriptor at {address:#x}: "
                    f"offset {offset:#x} exceeds the template size {template_size:#x}"
                )
            self.write_fixup(address + pointer_size, key)

    def get_section_range(self, section_name):
        """Return the address and size of the section named `section_name`, or (0, 0) if there is none."""
        for section in self.image.sections:
            if section.name == section_name:
                return section.address + self.slide, section.size
        return 0, 0

    def symbolize_address(self, slid_address):
        """Format `slid_address` as the image's file name, the unslid address, and the preceding symbol with offset."""
        address = slid_address - self.slide
        location = f"{self.image.path.name} {address:#x}"
        index = bisect_right(self.image.symbols, address, key=lambda symbol: symbol[0]) - 1
        if index < 0:
            return location
        symbol_address, symbol_name = self.image.symbols[index]
        return f"{location} {symbol_name}+{address - symbol_address:#x}"
