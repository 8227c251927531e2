"""Validates an image as the kernel and dyld do before they execute it."""

import hashlib
import struct
from itertools import pairwise

_CSMAGIC_EMBEDDED_SIGNATURE = 0xFADE0CC0
_CSSLOT_CODEDIRECTORY = 0
_HASH_FUNCTIONS = {1: hashlib.sha1, 2: hashlib.sha256}  # The key is the hashType field.
_SUPER_BLOB = struct.Struct(">III")  # magic, length, count
_BLOB_INDEX = struct.Struct(">II")  # type, offset
_CODE_DIRECTORY = struct.Struct(">16xI8xIIBBxB")  # hashOffset, nCodeSlots, codeLimit, hashSize, hashType, pageSize


def validate_image(image):
    """Raise LoadError if the segments or the code signature of `image` are invalid."""
    _validate_segments(image)
    signature_commands = image.get_commands("LC_CODE_SIGNATURE")
    for command in signature_commands:
        _validate_signature(image, int(command["dataoff"]))
    is_macos = any(command["platform"] == "macos" for command in image.get_commands("LC_BUILD_VERSION"))
    if image.arch in ("arm64", "arm64e") and is_macos and not signature_commands:
        raise image.create_error("missing code signature: arm64 macOS requires LC_CODE_SIGNATURE")


def _validate_segments(image):
    page_size = 0x4000 if image.arch.startswith("arm64") else 0x1000
    for segment in image.segments:
        if segment.address % page_size or segment.file_offset % page_size:
            raise image.create_error(
                f"segment {segment.name} is not page-aligned: vmaddr {segment.address:#x}, "
                f"fileoff {segment.file_offset:#x}, page size {page_size:#x}"
            )
    for previous, segment in pairwise(sorted(image.segments, key=lambda segment: segment.address)):
        if previous.address + previous.size > segment.address:
            raise image.create_error(f"segments {previous.name} and {segment.name} overlap at {segment.address:#x}")


def _find_code_directory(image, signature_offset):
    """Return the file offset of the code directory in the signature at `signature_offset`."""
    magic, _, blob_count = _SUPER_BLOB.unpack_from(image.data, signature_offset)
    if magic != _CSMAGIC_EMBEDDED_SIGNATURE:
        raise image.create_error(f"malformed code signature: magic {magic:#x} is not CSMAGIC_EMBEDDED_SIGNATURE")
    blob_index = image.data[signature_offset + _SUPER_BLOB.size :][: blob_count * _BLOB_INDEX.size]
    return signature_offset + dict(_BLOB_INDEX.iter_unpack(blob_index))[_CSSLOT_CODEDIRECTORY]


def _validate_signature(image, signature_offset):
    directory_offset = _find_code_directory(image, signature_offset)
    fields = _CODE_DIRECTORY.unpack_from(image.data, directory_offset)
    hash_offset, slot_count, code_limit, hash_size, hash_type, page_shift = fields
    page_size = 1 << page_shift
    page_offsets = range(0, code_limit, page_size)
    if code_limit != signature_offset or slot_count != len(page_offsets):
        raise image.create_error(
            f"the code signature at {signature_offset:#x} does not cover the file: "
            f"codeLimit {code_limit:#x}, nCodeSlots {slot_count}"
        )
    signed_bytes = memoryview(image.data)[:code_limit]
    for slot_index, page_offset in enumerate(page_offsets):
        digest = _HASH_FUNCTIONS[hash_type](signed_bytes[page_offset : page_offset + page_size]).digest()[:hash_size]
        if not image.data.startswith(digest, directory_offset + hash_offset + slot_index * hash_size):
            raise image.create_error(f"invalid code signature: hash mismatch for the page at offset {page_offset:#x}")
