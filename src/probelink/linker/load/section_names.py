"""Classifies an input section by its header, for the rules that symbol resolution needs before sections are parsed."""

import cython

from probelink.columns.strings import starts_with
from probelink.columns.types import Bytes, i64
from probelink.formats.macho.constants import (
    S_16BYTE_LITERALS,
    S_CSTRING_LITERALS,
    S_NON_LAZY_SYMBOL_POINTERS,
    S_THREAD_LOCAL_VARIABLE_POINTERS,
    SECTION_TYPE,
)
from probelink.formats.macho.records import SECTION_FLAGS, SECTION_NAME_SIZE
from probelink.linker.model.accessors import read_section_field
from probelink.linker.model.tables import Tables

RECORD_SECTION_NAMES = (
    *(b"__cfstring", b"__objc_classrefs"),
    *(b"__objc_classlist", b"__objc_nlclslist", b"__objc_catlist", b"__objc_nlcatlist"),
)
PACKED_RECORD_SECTION_NAMES = b"".join([name.ljust(SECTION_NAME_SIZE, b"\0") for name in RECORD_SECTION_NAMES])


@cython.final
@cython.cclass
class SectionNames:
    """The names that the functions of this module look for, as buffers that can be read without the GIL."""

    category_section: Bytes
    swift_section_prefix: Bytes
    record_sections: Bytes  # one name in each SECTION_NAME_SIZE bytes
    text_segment: Bytes
    llvm_segment: Bytes

    def __init__(self) -> None:
        self.category_section, self.swift_section_prefix = memoryview(b"__objc_catlist\0"), memoryview(b"__swift")
        self.record_sections = memoryview(PACKED_RECORD_SECTION_NAMES)
        self.text_segment, self.llvm_segment = memoryview(b"__TEXT\0"), memoryview(b"__LLVM\0")


@cython.cfunc
@cython.inline
@cython.nogil
def is_objc_content(tables: Tables, names: SectionNames, header_offset: i64) -> bool:
    """Return whether the section holds Objective-C categories or Swift metadata, for which -ObjC loads a member."""
    if starts_with(tables.data, header_offset, names.swift_section_prefix):
        return starts_with(tables.data, header_offset + SECTION_NAME_SIZE, names.text_segment)
    return starts_with(tables.data, header_offset, names.category_section)


@cython.cfunc
@cython.inline
@cython.nogil
def is_discarded(tables: Tables, names: SectionNames, header_offset: i64) -> bool:
    """Return whether the section is in __LLVM, which is omitted from the output together with its symbols."""
    return starts_with(tables.data, header_offset + SECTION_NAME_SIZE, names.llvm_segment)


@cython.cfunc
@cython.nogil
def has_anonymous_atoms(tables: Tables, names: SectionNames, header_offset: i64) -> bool:
    """Return whether the section holds literals, pointers or Objective-C records, whose labels ld64 ignores."""
    section_type: i64 = read_section_field(tables, header_offset, SECTION_FLAGS) & SECTION_TYPE
    if S_CSTRING_LITERALS <= section_type <= S_NON_LAZY_SYMBOL_POINTERS:
        return True
    for name_offset in range(0, len(names.record_sections), SECTION_NAME_SIZE):
        mismatch_count: i64 = 0
        for index in range(SECTION_NAME_SIZE):
            mismatch_count += tables.data[header_offset + index] != names.record_sections[name_offset + index]
        if not mismatch_count:
            return True
    return section_type in (S_16BYTE_LITERALS, S_THREAD_LOCAL_VARIABLE_POINTERS)
