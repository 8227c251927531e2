"""Reads an embedded code signature, whose big-endian format is defined in xnu's <kern/cs_blobs.h>."""

from struct import Struct

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record
from probelink.formats.macho import constants as macho

# The algorithm's name in `hashlib`, and the number of bytes of the digest that a slot holds.
HASH_TYPES = {
    macho.CS_HASHTYPE_SHA1: ("sha1", 20),
    macho.CS_HASHTYPE_SHA256: ("sha256", 32),
    macho.CS_HASHTYPE_SHA256_TRUNCATED: ("sha256", 20),
    macho.CS_HASHTYPE_SHA384: ("sha384", 48),
}

BLOB_HEADER = Struct(">2I")  # magic, length
SUPER_BLOB_HEADER = Struct(">3I")  # magic, length, count
BLOB_INDEX = Struct(">2I")  # type, offset
# magic, length, version, flags, hashOffset, identOffset, nSpecialSlots, nCodeSlots, codeLimit; hashSize, hashType,
# platform, pageSize
CODE_DIRECTORY_HEADER = Struct(">9I4B")
CODE_LIMIT_64 = Struct(">56xQ")


class CodeDirectory:
    def __init__(self, blob: memoryview) -> None:
        fields: tuple[int, ...] = unpack_record(CODE_DIRECTORY_HEADER, blob, "the code directory")
        magic, _, version, self.flags, hash_offset, identifier_offset, special_count, page_count = fields[:8]
        self.code_limit, self.hash_size, self.hash_type, _, self.page_shift = fields[8:]
        if magic != macho.CSMAGIC_CODEDIRECTORY:
            raise FormatError(f"the code directory has magic {magic:#x}, not {macho.CSMAGIC_CODEDIRECTORY:#x}")
        self.algorithm, expected_hash_size = HASH_TYPES.get(self.hash_type, ("", -1))
        if self.hash_size != expected_hash_size:
            raise FormatError(f"the code directory has unknown hashType {self.hash_type} of size {self.hash_size}")
        if special_count * self.hash_size > hash_offset:
            raise FormatError(f"{special_count} special slots do not fit before hashOffset {hash_offset}")
        if 0 not in blob[identifier_offset:]:
            raise FormatError(f"there is no NUL-terminated identifier at identOffset {identifier_offset}")
        if version >= macho.CS_SUPPORTSCODELIMIT64:
            self.code_limit = unpack_record(CODE_LIMIT_64, blob, "the code directory")[0] or self.code_limit
        self.page_hashes = slice_checked(blob, hash_offset, page_count * self.hash_size, "the table of page hashes")
        self.special_hashes = blob[hash_offset - special_count * self.hash_size : hash_offset]

    def get_special_hash(self, slot: int) -> bytes:
        """Return the hash of the blob of type `slot`. It is all zeros if the directory records none."""
        start = len(self.special_hashes) - slot * self.hash_size
        return bytes(self.special_hashes[start : start + self.hash_size] if start >= 0 else self.hash_size)


class Signature:
    """The blobs of a signature by their types, and its code directories."""

    def __init__(self, data: memoryview) -> None:
        magic, length, blob_count = unpack_record(SUPER_BLOB_HEADER, data, "the signature")
        data = slice_checked(data, 0, length, "the signature")
        self.blobs = {macho.CSSLOT_CODEDIRECTORY: data} if magic == macho.CSMAGIC_CODEDIRECTORY else {}
        if magic == macho.CSMAGIC_EMBEDDED_SIGNATURE:
            index = slice_checked(data, SUPER_BLOB_HEADER.size, blob_count * BLOB_INDEX.size, "the blob index")
            for slot, offset in BLOB_INDEX.iter_unpack(index):
                _, blob_length = unpack_record(BLOB_HEADER, data, f"the blob of type {slot:#x}", offset)
                self.blobs[slot] = slice_checked(data, offset, blob_length, f"the blob of type {slot:#x}")
        slots = (
            macho.CSSLOT_CODEDIRECTORY,
            *range(macho.CSSLOT_ALTERNATE_CODEDIRECTORIES, macho.CSSLOT_ALTERNATE_CODEDIRECTORY_LIMIT),
        )
        self.directories = [CodeDirectory(self.blobs[slot]) for slot in slots if slot in self.blobs]
        if not self.directories:
            raise FormatError(f"the signature, whose magic is {magic:#x}, has no code directory")
