"""Encodes the ad-hoc code signature, whose big-endian format is defined in xnu's <kern/cs_blobs.h>."""

import os
from struct import Struct

from probelink.formats.macho.constants import (
    CS_ADHOC,
    CS_EXECSEG_MAIN_BINARY,
    CS_HASHTYPE_SHA256,
    CS_LINKER_SIGNED,
    CS_SUPPORTSEXECSEG,
    CSMAGIC_CODEDIRECTORY,
    CSMAGIC_EMBEDDED_SIGNATURE,
    CSSLOT_CODEDIRECTORY,
    MH_EXECUTE,
)
from probelink.linker.context import LinkContext
lazy from probelink.linker.layout.image_layout import Layout

PAGE_BITS = 12
PAGE_SIZE = 1 << PAGE_BITS
HASH_SIZE = 32
HASH_TABLE_ALIGNMENT = 16

SUPER_BLOB = Struct(">5I4x")  # magic, length, count, and the type and offset of the only blob
# magic, length, version, flags, hashOffset, identOffset, nSpecialSlots, nCodeSlots, codeLimit; hashSize, hashType,
# platform, pageSize; unused fields; execSegBase, execSegLimit, execSegFlags
CODE_DIRECTORY = Struct(">9I4B24x3Q")


def encode_identifier(ctx: LinkContext) -> bytes:
    """Return the base name of the install name, NUL-terminated and padded so that the page hashes are aligned."""
    identifier = os.fsencode(os.path.basename(ctx.options.install_name)) + b"\0"
    return identifier + bytes(-(SUPER_BLOB.size + CODE_DIRECTORY.size + len(identifier)) % HASH_TABLE_ALIGNMENT)


def count_pages(code_size: int) -> int:
    return (code_size + PAGE_SIZE - 1) // PAGE_SIZE


def get_signature_size(ctx: LinkContext, code_size: int) -> int:
    return SUPER_BLOB.size + CODE_DIRECTORY.size + len(encode_identifier(ctx)) + count_pages(code_size) * HASH_SIZE


def encode_signature(ctx: LinkContext, layout: Layout, code_size: int, page_hashes: bytes) -> bytes:
    """Return the signature of the file's first `code_size` bytes. `page_hashes` has the SHA-256 of each page."""
    signature_size, identifier = get_signature_size(ctx, code_size), encode_identifier(ctx)
    exec_segment_flags = CS_EXECSEG_MAIN_BINARY if ctx.options.filetype == MH_EXECUTE else 0
    code_directory = CODE_DIRECTORY.pack(
        *(CSMAGIC_CODEDIRECTORY, signature_size - SUPER_BLOB.size, CS_SUPPORTSEXECSEG, CS_ADHOC | CS_LINKER_SIGNED),
        *(CODE_DIRECTORY.size + len(identifier), CODE_DIRECTORY.size, 0, count_pages(code_size), code_size),
        *(HASH_SIZE, CS_HASHTYPE_SHA256, 0, PAGE_BITS),
        *(layout.text_segment.file_offset, layout.text_segment.file_size, exec_segment_flags),
    )
    super_blob = SUPER_BLOB.pack(CSMAGIC_EMBEDDED_SIGNATURE, signature_size, 1, CSSLOT_CODEDIRECTORY, SUPER_BLOB.size)
    return super_blob + code_directory + identifier + page_hashes
