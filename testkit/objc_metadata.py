"""Decodes an image's Objective-C metadata as the runtime does. It shares no code with probelink.

Addresses are relative to the image base.
"""

from typing import NamedTuple

from testkit.structure import dyld
from testkit.structure.image import N_SECT, N_STAB, N_TYPE, Image, sign_extend

# A method or property list starts with a 32-bit entsizeAndFlags and a 32-bit count.
LIST_HEADER_SIZE = 8
ENTRY_SIZE_MASK = 0xFFFF
RELATIVE_METHOD_LIST_FLAG = 0x8000_0000
RELATIVE_METHOD_SIZE = 12

# Each *_FIELD is the index of a pointer-sized field.
CLASS_DATA_FIELD = 4
CLASS_DATA_FLAGS_MASK = 3
# The fields of class_ro_t are counted from ivarLayout.
CLASS_METHODS_FIELD, CLASS_PROTOCOLS_FIELD, CLASS_PROPERTIES_FIELD = 2, 3, 6
CATEGORY_CLASS_FIELD, CATEGORY_INSTANCE_METHODS_FIELD, CATEGORY_CLASS_METHODS_FIELD = 1, 2, 3
CATEGORY_PROTOCOLS_FIELD, CATEGORY_INSTANCE_PROPERTIES_FIELD, CATEGORY_CLASS_PROPERTIES_FIELD = 4, 5, 6
PROTOCOL_NAME_FIELD = 1
PROPERTY_ATTRIBUTES_FIELD = 1
CFSTRING_FLAGS_FIELD, CFSTRING_CHARACTERS_FIELD, CFSTRING_LENGTH_FIELD, CFSTRING_FIELD_COUNT = 1, 2, 3, 4
CFSTRING_UTF16_FLAG = 0x10


class Method(NamedTuple):
    types: str
    implementation: str


class ClassMembers(NamedTuple):
    """The methods by selector, protocol names, and property attributes by name of a class or metaclass."""

    methods: dict[str, Method]
    protocols: set[str]
    properties: dict[str, str]


class ObjcMetadata:
    def __init__(self, path):
        self.image = Image(path)
        self.pointer_size = self.image.pointer_size
        self.fixups = dyld.read_fixups(self.image)
        self.symbol_names = {
            symbol.value - self.image.base: symbol.name
            for symbol in self.image.symbols
            if symbol.type & (N_STAB | N_TYPE) == N_SECT and not symbol.name.startswith(("l", "L"))
        }
        self.method_list_formats = set()
        """The (section name, entsizeAndFlags) of each method list that `read_classes` has read."""

    def get_section_range(self, name):
        """Return the address range of the section `name`, which is empty if the image has no such section."""
        return next((range(s.start, s.end) for s in self.image.sections if s.name == name), range(0))

    def read_section_pointers(self, section_name):
        return [self._read_pointer(address) for address in self.get_section_range(section_name)[:: self.pointer_size]]

    def read_category_names(self):
        return [self._read_string_field(category) for category in self.read_section_pointers("__objc_catlist")]

    def read_classes(self):
        """Return the ClassMembers of each class after its categories are attached.

        The key is the class's symbol name, with the prefix "-" for the class and "+" for its metaclass. A later
        category overrides an earlier one, and within one list the first entry of a name takes precedence.
        """
        classes = {}

        def attach_lists(prefix, class_target, method_list, protocol_list, property_list):
            members = classes.setdefault(prefix + self._get_symbol_name(class_target), ClassMembers({}, set(), {}))
            members.methods.update(reversed(self._read_methods(method_list)))
            if prefix == "-":
                members.protocols.update(self._read_protocol_names(protocol_list))
            members.properties.update(reversed(self._read_properties(property_list)))

        for class_address in self.read_section_pointers("__objc_classlist"):
            metaclass_address = self._read_pointer(class_address)
            attach_lists("-", class_address, *self._find_class_lists(class_address))
            attach_lists("+", class_address, *self._find_class_lists(metaclass_address))
        for category in self.read_section_pointers("__objc_catlist"):
            class_target = self._read_pointer(category, CATEGORY_CLASS_FIELD)
            for prefix, methods_field, properties_field in (
                ("-", CATEGORY_INSTANCE_METHODS_FIELD, CATEGORY_INSTANCE_PROPERTIES_FIELD),
                ("+", CATEGORY_CLASS_METHODS_FIELD, CATEGORY_CLASS_PROPERTIES_FIELD),
            ):
                fields = methods_field, CATEGORY_PROTOCOLS_FIELD, properties_field
                attach_lists(prefix, class_target, *(self._read_pointer(category, field) for field in fields))
        return classes

    def read_selector_references(self):
        return sorted(map(self._read_string, self.read_section_pointers("__objc_selrefs")))

    def read_class_references(self):
        return sorted(map(self._get_symbol_name, self.read_section_pointers("__objc_classrefs")))

    def read_cfstrings(self):
        """Return the isa pointer, flags and bytes of each CFString, sorted."""
        cfstrings = []
        for address in self.get_section_range("__cfstring")[:: CFSTRING_FIELD_COUNT * self.pointer_size]:
            flags = self._read_integer_field(address, CFSTRING_FLAGS_FIELD)
            character_size = 2 if flags & CFSTRING_UTF16_FLAG else 1
            start = self._read_pointer(address, CFSTRING_CHARACTERS_FIELD)
            end = start + character_size * self._read_integer_field(address, CFSTRING_LENGTH_FIELD)
            cfstrings.append((self._read_pointer(address), flags, self.image.memory[start:end]))
        return sorted(cfstrings)

    def read_image_info_flags(self):
        return self.image.read_integer(self.get_section_range("__objc_imageinfo").start + 4, 4)

    def _read_pointer(self, address, field_index=0):
        """Return a pointer field's target: an address, the name of an imported symbol, or None for a null pointer."""
        target = self.fixups.get(address + field_index * self.pointer_size)
        return target.name if isinstance(target, dyld.Import) else target

    def _read_integer_field(self, address, field_index=0):
        return self.image.read_integer(address + field_index * self.pointer_size, self.pointer_size)

    def _read_string(self, address):
        return self.image.memory[address : self.image.memory.find(b"\0", address)].decode()

    def _read_string_field(self, address, field_index=0):
        return self._read_string(self._read_pointer(address, field_index))

    def _get_symbol_name(self, target):
        if isinstance(target, str):
            return target
        thumb_bit = 1 if self.image.arch == "arm" else 0
        return self.symbol_names[target & ~thumb_bit]

    def _find_class_lists(self, class_address):
        """Return the addresses of the method, protocol and property lists in a class's class_ro_t."""
        class_ro = self._read_pointer(class_address, CLASS_DATA_FIELD) & ~CLASS_DATA_FLAGS_MASK
        # flags and instanceStart take 8 bytes, and instanceSize is padded to the size of a pointer.
        ivar_layout_address = class_ro + 8 + self.pointer_size
        fields = CLASS_METHODS_FIELD, CLASS_PROTOCOLS_FIELD, CLASS_PROPERTIES_FIELD
        return [self._read_pointer(ivar_layout_address, field) for field in fields]

    def _find_list_entries(self, list_address):
        """Return the address of each entry in a method or property list. `list_address` may be None."""
        if not list_address:
            return ()
        entry_size = self.image.read_integer(list_address, 4) & ENTRY_SIZE_MASK
        entry_count = self.image.read_integer(list_address + 4, 4)
        start = list_address + LIST_HEADER_SIZE
        return range(start, start + entry_count * entry_size, entry_size)

    def _read_methods(self, list_address):
        """Return a (selector, Method) pair for each entry in the method list at `list_address`."""
        methods = []
        for entry in self._find_list_entries(list_address):
            entry_size_and_flags = self.image.read_integer(list_address, 4)
            self.method_list_formats.add((self.image.find_section_at(list_address).name, entry_size_and_flags))
            if entry_size_and_flags & RELATIVE_METHOD_LIST_FLAG:
                selector_reference, types, implementation = (
                    field_address + sign_extend(self.image.read_integer(field_address, 4), 32)
                    for field_address in range(entry, entry + RELATIVE_METHOD_SIZE, 4)
                )
                assert selector_reference in self.get_section_range("__objc_selrefs")
                selector = self._read_pointer(selector_reference)
            else:
                selector, types, implementation = (self._read_pointer(entry, field) for field in range(3))
            method = Method(self._read_string(types), self._get_symbol_name(implementation))
            methods.append((self._read_string(selector), method))
        return methods

    def _read_properties(self, list_address):
        """Return the name and the attribute string of each entry in the property list at `list_address`."""
        return [
            (self._read_string_field(entry), self._read_string_field(entry, PROPERTY_ATTRIBUTES_FIELD))
            for entry in self._find_list_entries(list_address)
        ]

    def _read_protocol_names(self, list_address):
        protocol_count = self._read_integer_field(list_address) if list_address else 0
        protocols = [self._read_pointer(list_address, 1 + index) for index in range(protocol_count)]
        return [self._read_string_field(protocol, PROTOCOL_NAME_FIELD) for protocol in protocols]
