"""Answers questions about the objects that LTO compiled."""

import os

from probelink.formats.bitcode.symtab import FLAG_UNDEFINED
from probelink.formats.macho.records import SECTION_NAME_SIZE, encode_section_header
from probelink.linker.load.lto.placeholder_objects import has_resolution
from probelink.linker.load.lto.resolutions import PREVAILING
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.load.lto.backend import Resolutions
lazy from probelink.linker.model.ids import ObjectId


class SourceIndex:
    """Finds the module that defined a symbol of the full LTO object. The index is built on first use."""

    def __init__(self, resolutions: Resolutions) -> None:
        self.resolutions = resolutions
        self.object_by_name: dict[bytes, ObjectId] = {}

    def find_object(self, symbol_name: str) -> ObjectId:
        """Return the placeholder object of the module, or 0 if it is unknown.

        The optimizer names a clone or a part of a function by appending a dot and a suffix.
        """
        if not self.object_by_name:
            self.index_definitions()
        name = os.fsencode(symbol_name)
        while name and name not in self.object_by_name:
            name = name.rpartition(b".")[0]
        return self.object_by_name.get(name, 0)

    def index_definitions(self) -> None:
        """Index the prevailing and the local definitions. A name that several modules define has no known source."""
        for module, module_resolutions in self.resolutions.items():
            assert module.symbol_table
            resolutions = iter(module_resolutions)
            for name, _, flags in module.symbol_table.iterate_symbols():
                if next(resolutions) & PREVAILING if has_resolution(flags) else not flags & FLAG_UNDEFINED:
                    is_unique = self.object_by_name.get(name, module.obj) == module.obj
                    self.object_by_name[name] = module.obj if is_unique else 0


def has_section(ctx: LinkContext, obj: ObjectId, section_name: bytes) -> bool:
    """Return whether the scanned object `obj` has a section named `section_name`, in any segment."""
    objects, header_size = ctx.tables.objects, len(encode_section_header(ctx.target.word_size, "", ""))
    table_start, padded_name = objects.section_table_start[obj], section_name.ljust(SECTION_NAME_SIZE, b"\0")
    header_offsets = range(table_start, table_start + objects.section_count[obj] * header_size, header_size)
    return any(ctx.input_space.view[offset : offset + SECTION_NAME_SIZE] == padded_name for offset in header_offsets)
