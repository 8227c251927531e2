"""The record that LC_LAZY_LOAD_DYLIB_INFO refers to, from which dyld loads a dylib at its first use.

A record names the dylib and its imports, and locates a flag and a chain of bind fixups. `_dyld_lazy_load` finds the
record by the address of the flag, loads the dylib, binds the chain and sets the flag.
"""

import os
from struct import Struct
lazy from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked, unpack_record
from probelink.formats.macho import fixup_constants as chains

# loadPathOffset, flagImageOffset, flags, pointerFormat, chainStartImageOffset, symbolsCount, symbolStringArrayOffset
LAZY_LOAD_HEADER = Struct("<2I2H3I")
NAME_OFFSET = Struct("<I")
RECORD_ALIGNMENT = 8
FLAG_SIZE = 4
MAY_BE_MISSING = 0x1  # dyld binds an import to null if the dylib or the symbol does not exist


class BindFormat:
    """The bit fields of a bind fixup in one pointer format. The index of its import starts at bit 0."""

    def __init__(self, *, size: int, stride: int, index_bits: int, next_bits: range, bind_bit: int) -> None:
        self.size, self.stride, self.index_bits = size, stride, index_bits
        self.next_bits, self.bind_bit = next_bits, bind_bit


BIND_FORMATS = {
    chains.DYLD_CHAINED_PTR_32: BindFormat(size=4, stride=4, index_bits=20, next_bits=range(26, 31), bind_bit=31),
    **dict.fromkeys(
        (chains.DYLD_CHAINED_PTR_64, chains.DYLD_CHAINED_PTR_64_OFFSET),
        BindFormat(size=8, stride=4, index_bits=24, next_bits=range(51, 63), bind_bit=63),
    ),
    **dict.fromkeys(
        (chains.DYLD_CHAINED_PTR_ARM64E, chains.DYLD_CHAINED_PTR_ARM64E_USERLAND),
        BindFormat(size=8, stride=8, index_bits=16, next_bits=range(51, 62), bind_bit=62),
    ),
    chains.DYLD_CHAINED_PTR_ARM64E_USERLAND24: BindFormat(
        size=8, stride=8, index_bits=24, next_bits=range(51, 62), bind_bit=62
    ),
}


class LazyLoadInfo:
    flag_offset = chain_offset = 0  # relative to the Mach-O header

    def __init__(self, install_name: str, symbol_names: list[str], pointer_format: int, *, is_weak: bool) -> None:
        self.install_name, self.symbol_names = install_name, symbol_names
        self.pointer_format, self.is_weak = pointer_format, is_weak


def encode_lazy_load_info(info: LazyLoadInfo, flag_offset: int, chain_offset: int) -> bytes:
    strings = [os.fsencode(name) + b"\0" for name in (info.install_name, *info.symbol_names)]
    string_offsets = [LAZY_LOAD_HEADER.size + NAME_OFFSET.size * len(info.symbol_names)]
    for string in strings[:-1]:
        string_offsets.append(string_offsets[-1] + len(string))
    header = LAZY_LOAD_HEADER.pack(
        *(string_offsets[0], flag_offset, MAY_BE_MISSING if info.is_weak else 0, info.pointer_format),
        *(chain_offset, len(info.symbol_names), LAZY_LOAD_HEADER.size),
    )
    record = b"".join([header, *map(NAME_OFFSET.pack, string_offsets[1:]), *strings])
    return record + bytes(-len(record) % RECORD_ALIGNMENT)


def decode_lazy_load_info(record: memoryview) -> LazyLoadInfo:
    fields = unpack_record(LAZY_LOAD_HEADER, record, "the lazy load record")
    path_offset, flag_offset, flags, pointer_format, chain_offset, symbol_count, array_offset = fields
    name_offsets = slice_checked(record, array_offset, symbol_count * NAME_OFFSET.size, "the lazy load symbol array")
    contents = bytes(record)
    symbol_names = [read_string(contents, offset) for (offset,) in NAME_OFFSET.iter_unpack(name_offsets)]
    info = LazyLoadInfo(
        read_string(contents, path_offset), symbol_names, pointer_format, is_weak=bool(flags & MAY_BE_MISSING)
    )
    info.flag_offset, info.chain_offset = flag_offset, chain_offset
    return info


def read_string(record: bytes, offset: int) -> str:
    if (end := record.find(0, offset)) < 0:
        raise FormatError(f"no NUL-terminated string is at offset {offset} of the {len(record)}-byte lazy load record")
    return os.fsdecode(record[offset:end])


def encode_bind_chain(pointer_format: int, binds: list[int]) -> bytes:
    """Return a chain of adjacent pointers. Each of `binds` is the index of an import, with any signing fields."""
    layout = BIND_FORMATS[pointer_format]
    next_field = layout.size // layout.stride << layout.next_bits.start
    return b"".join(
        (bind | 1 << layout.bind_bit | (next_field if position < len(binds) else 0)).to_bytes(layout.size, "little")
        for position, bind in enumerate(binds, 1)
    )


def iterate_bind_chain(layout: BindFormat, contents: memoryview) -> Iterator[tuple[int, int]]:
    """Yield the offset and the import index of each bind in the chain that starts `contents`."""
    offset = 0
    while True:
        pointer = int.from_bytes(slice_checked(contents, offset, layout.size, "the lazy load chain"), "little")
        if pointer >> layout.bind_bit & 1:
            yield offset, pointer % (1 << layout.index_bits)
        if not (stride_count := (pointer >> layout.next_bits.start) % (1 << len(layout.next_bits))):
            return
        offset += stride_count * layout.stride
