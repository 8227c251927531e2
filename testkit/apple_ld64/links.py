"""The facts about a link and its two outputs that the rules consult."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from testkit.structure import dyld
from testkit.structure.image import N_SECT, N_STAB, N_TYPE, N_UNDF, Image
from testkit.structure.inputs import InputObjects
from testkit.structure.view import is_optional_symbol

# The words with which a line of the structural diff names the image that has a property.
ONLY_ACTUAL, ONLY_REFERENCE = "only the actual image has", "only the reference has"


class LinkedImage(Image):
    @cached_property
    def definitions(self):
        """A dictionary from each name to its symbols that are defined in a section."""
        definitions = {}
        for symbol in self.symbols:
            if symbol.type & (N_STAB | N_TYPE) == N_SECT:
                definitions.setdefault(symbol.name, []).append(symbol)
        return definitions

    @cached_property
    def undefined_symbols(self):
        return {symbol.name: symbol for symbol in self.symbols if symbol.type & (N_STAB | N_TYPE) == N_UNDF}

    @cached_property
    def imports(self):
        """A dictionary from the address of each pointer that dyld binds to its Import."""
        return {address: value for address, value in dyld.read_fixups(self).items() if isinstance(value, dyld.Import)}

    @cached_property
    def bound_names(self):
        return {imported.name for imported in self.imports.values()}

    def list_imports_of(self, name):
        return [imported for imported in self.imports.values() if imported.name == name]

    def list_binds_of(self, name):
        """Return the imports of `name`, including the classic binds that a weak bind of the same pointer hides."""
        hidden_imports = (imported for _, imported in dyld.decode_binds(self, dyld.BIND) if imported.name == name)
        return [*self.list_imports_of(name), *hidden_imports]

    def list_imports_from(self, install_name):
        return [imported for imported in self.imports.values() if imported.library == install_name]

    def list_sections_that_bind(self, name):
        return [self.find_section_at(address) for address, imported in self.imports.items() if imported.name == name]

    def list_sections_of(self, name):
        return [self.sections[symbol.section_number - 1] for symbol in self.definitions.get(name, ())]

    def list_names_in(self, location):
        """Return the names that are not optional and are defined in `location`, which is SEGMENT or SEGMENT,SECTION."""
        return [
            name
            for name in self.definitions
            if not is_optional_symbol(name)
            and any(location in (section.segment_name, str(section)) for section in self.list_sections_of(name))
        ]


@dataclass
class Link:
    arguments: list
    actual_path: Path
    reference_path: Path
    input_paths: list

    @cached_property
    def inputs(self):
        return InputObjects(self.input_paths, self.actual.arch)

    @cached_property
    def actual(self):
        return LinkedImage(self.actual_path)

    @cached_property
    def reference(self):
        return LinkedImage(self.reference_path)

    def get_image(self, owner):
        """Return the image that `owner`, which is ONLY_ACTUAL or ONLY_REFERENCE, refers to."""
        return self.actual if owner == ONLY_ACTUAL else self.reference
