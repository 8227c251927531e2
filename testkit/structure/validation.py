"""Checks the invariants of a single image. Each public function yields one message for each violation."""

import hashlib
import struct
from itertools import pairwise

from testkit.structure import dyld
from testkit.structure.image import (
    LC_CODE_SIGNATURE,
    LC_DYLD_CHAINED_FIXUPS,
    LC_DYSYMTAB,
    N_EXT,
    N_SECT,
    N_STAB,
    N_TYPE,
    N_UNDF,
    S_LAZY_SYMBOL_POINTERS,
    S_SYMBOL_STUBS,
)

CSMAGIC_EMBEDDED_SIGNATURE, CSMAGIC_CODEDIRECTORY = 0xFADE0CC0, 0xFADE0C02
CS_ADHOC, CS_HASHTYPE_SHA256, SHA256_SIZE, SIGNATURE_ALIGNMENT = 0x2, 2, 32, 16
SUPER_BLOB = struct.Struct(">I12xI")  # magic, the offset of the first blob
# magic, flags, hashOffset, nCodeSlots, codeLimit, hashSize, hashType, pageSize
CODE_DIRECTORY = struct.Struct(">I8xII8xIIBBxB")
INDIRECT_SYMBOL_LOCAL_OR_ABS = 0xC0000000
VM_PROT_WRITE = 2
LOCAL_GROUP, EXTERNAL_GROUP, UNDEFINED_GROUP = range(3)  # The groups are in symbol table order.


def validate_signature(image):
    if not (blob := image.read_linkedit_data(LC_CODE_SIGNATURE)):
        return
    offset, size = image.read_command(LC_CODE_SIGNATURE, "<II")
    magic, directory_offset = SUPER_BLOB.unpack_from(blob)
    fields = CODE_DIRECTORY.unpack_from(blob, directory_offset)
    directory_magic, flags, hash_offset, page_count, code_limit, hash_size, hash_type, page_shift = fields
    expected_format = CSMAGIC_EMBEDDED_SIGNATURE, CSMAGIC_CODEDIRECTORY, CS_HASHTYPE_SHA256, SHA256_SIZE
    if (magic, directory_magic, hash_type, hash_size) != expected_format or not flags & CS_ADHOC:
        yield (
            f"not an ad-hoc SHA-256 code directory: magics {magic:#x} and {directory_magic:#x}, "
            f"flags {flags:#x}, hashType {hash_type}, hashSize {hash_size}"
        )
        return
    file_size = len(image.file_contents)
    covers_file = code_limit == offset and offset + size == file_size and page_count == -(-code_limit >> page_shift)
    if not covers_file or offset % SIGNATURE_ALIGNMENT:
        yield (
            f"invalid signature extent: dataoff {offset:#x}, datasize {size:#x}, file size {file_size:#x}, "
            f"codeLimit {code_limit:#x}, nCodeSlots {page_count}"
        )
    signed_bytes = memoryview(image.file_contents)[:code_limit]
    for page_index in range(page_count):
        digest = hashlib.sha256(signed_bytes[page_index << page_shift : page_index + 1 << page_shift]).digest()
        if not blob.startswith(digest, directory_offset + hash_offset + page_index * hash_size):
            yield f"page {page_index} has the wrong hash"


def validate_layout(view):
    page_size = 0x4000 if view.image.arch.startswith("arm64") else 0x1000
    yield from _validate_segments(view.image, page_size)
    yield from _validate_sections(view.image, page_size)
    if payload := view.image.read_linkedit_data(LC_DYLD_CHAINED_FIXUPS):
        segment_count = len(dyld.read_starts_offsets(payload))
        if segment_count != len(view.image.segments):
            yield f"chained fixups: seg_count is {segment_count}, expected {len(view.image.segments)}"
    for segment in view.image.segments:
        if not segment.protection & VM_PROT_WRITE:
            start, end = segment.start, segment.start + segment.size
            for address in view.fixups:
                if start <= address < end:
                    yield f"the fixup at {view.format_target(address)} is in the read-only segment {segment.name}"


def _validate_segments(image, page_size):
    for segment in image.segments:
        if (image.base + segment.start) % page_size or segment.file_offset % page_size:
            yield f"the vmaddr or fileoff of {segment.name} is not a multiple of the page size {page_size:#x}"
        if segment.file_size > segment.size or segment.file_offset + segment.file_size > len(image.file_contents):
            yield f"the filesize {segment.file_size:#x} of {segment.name} exceeds its vmsize or the end of the file"
    for previous, segment in pairwise(segment for segment in image.segments if segment.name != "__UNIXSTACK"):
        if previous.start + previous.size > segment.start:
            yield f"{previous.name} overlaps {segment.name}"


def _validate_sections(image, page_size):
    for previous, section in pairwise(image.nonempty_sections):
        if previous.end > section.start:
            yield f"{previous} overlaps {section}"
    segments_by_name = {segment.name: segment for segment in image.segments}
    for section in image.nonempty_sections:
        segment = segments_by_name[section.segment_name]
        segment_end = segment.start + (segment.size if section.is_zerofill else segment.file_size)
        if not max(segment.start, image.header_size) <= section.start <= section.end <= segment_end:
            yield f"{section} is outside its segment or overlaps the load commands"
        if not section.is_zerofill and section.file_offset - segment.file_offset != section.start - segment.start:
            yield f"the file offset {section.file_offset:#x} of {section} is inconsistent with its address"
        if (image.base + section.start) % min(1 << section.p2align, page_size):
            yield f"the address {image.base + section.start:#x} of {section} is not aligned to {1 << section.p2align}"


def _get_symbol_group(symbol):
    if symbol.type & N_STAB or not symbol.type & N_EXT:
        return LOCAL_GROUP
    return UNDEFINED_GROUP if symbol.type & N_TYPE == N_UNDF else EXTERNAL_GROUP


def validate_symbol_table(view):
    image = view.image
    *declared_counts, indirect_offset, indirect_count = image.read_command(LC_DYSYMTAB, "<4xI4xI4xI24xII16x")
    groups = list(map(_get_symbol_group, image.symbols))
    group_counts = [groups.count(group) for group in (LOCAL_GROUP, EXTERNAL_GROUP, UNDEFINED_GROUP)]
    if groups != sorted(groups) or declared_counts != group_counts:
        yield (
            "LC_DYSYMTAB does not partition the symbols into local, external and undefined ranges: "
            f"it declares the counts {declared_counts}, and the symbol table has {group_counts}"
        )
    for symbol in image.symbols:
        if symbol.type & (N_STAB | N_TYPE) == N_SECT and symbol.value != image.base:
            section = image.sections[symbol.section_number - 1]
            if not section.start <= symbol.value - image.base <= section.end:
                yield f"{symbol.name} at {symbol.value:#x} is outside its section {section}"
    indirect_table = struct.unpack_from(f"<{indirect_count}I", image.file_contents, indirect_offset)
    for section in image.nonempty_sections:
        if section.type == S_SYMBOL_STUBS or section.is_got:
            yield from _validate_indirect_symbols(view, section, indirect_table)


def _validate_indirect_symbols(view, section, indirect_table):
    """Check that `indirect_table` names the symbol to which each stub or pointer in `section` binds."""
    image, is_stubs = view.image, section.type == S_SYMBOL_STUBS
    entry_addresses = range(section.start, section.end, section.stub_size if is_stubs else image.pointer_size)
    for index, address in enumerate(entry_addresses, section.first_indirect_index):
        value = view.fixups.get(view.decoder.decode_stub(image, address) if is_stubs else address)
        if isinstance(value, dyld.Import) and not indirect_table[index] & INDIRECT_SYMBOL_LOCAL_OR_ABS:
            name = image.symbols[indirect_table[index]].name
            if name != value.name:
                yield f"the indirect symbol of {view.format_target(address)} is {name}, but it binds {value.name}"


def validate_lazy_binding(view):
    """Check that each lazy pointer initially points to a stub helper that passes the offset of its bind entry."""
    image = view.image
    reader = dyld.open_dyld_info_table(image, dyld.LAZY_BIND)
    helper_section = image.find_section_by_name("__stub_helper")
    helper_range = range(helper_section.start, helper_section.end)
    rebased_addresses = set(dyld.decode_rebases(image))
    header_address = None  # every stub helper must branch to the same stub helper header
    for slot, imported in list(dyld.decode_binds(image, dyld.LAZY_BIND)):
        helper_address = image.read_address(slot)
        is_rebase_missing = image.is_position_independent and slot not in rebased_addresses
        if image.find_section_at(slot).type != S_LAZY_SYMBOL_POINTERS or is_rebase_missing:
            yield f"the lazy pointer of {imported} is not a rebased lazy symbol pointer"
        elif helper_address not in helper_range:
            yield f"the lazy pointer of {imported} does not point into __stub_helper"
        else:
            reader.offset, destination = view.decoder.decode_stub_helper(image, helper_address)
            if header_address is None:
                header_address = destination
            if (
                destination != header_address
                or destination not in helper_range
                or next(dyld.decode_binds(image, dyld.LAZY_BIND, reader), None) != (slot, imported)
            ):
                yield f"the stub helper of {imported} has the wrong lazy bind offset or branch target"
