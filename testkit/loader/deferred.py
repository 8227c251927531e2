"""Reads the load commands of delayed and lazy dylibs, which llvm-objdump does not decode."""

import struct
from typing import NamedTuple

from testkit.structure.signing import SigningSchema

DYLIB_USE_WEAK_LINK, DYLIB_USE_REEXPORT, DYLIB_USE_UPWARD, DYLIB_USE_DELAYED_INIT = 1, 2, 4, 8
_LC_LOAD_DYLIB, _LC_LOAD_WEAK_DYLIB, _LC_LAZY_LOAD_DYLIB_INFO = 0xC, 0x8000_0018, 0x3A
_DYLIB_USE_HEADER = struct.pack("<2I", 28, 0x1A74_1800)  # nameoff and marker
_PTR_32, _PTR_64_OFFSET, _PTR_ARM64E_USERLAND24 = 3, 6, 12


class LazySlot(NamedTuple):
    offset: int  # from the Mach header
    symbol: str
    schema: SigningSchema | None


class LazyDylib(NamedTuple):
    install_name: str
    flag_offset: int  # from the Mach header
    may_be_missing: bool
    slots: list[LazySlot]


def _iterate_commands(image):
    """Yield the cmd field and the rest of each load command."""
    offset = 24 + image.pointer_size
    for _ in range(struct.unpack_from("<I", image.data, 16)[0]):
        command, size = struct.unpack_from("<2I", image.data, offset)
        yield command, image.data[offset + 8 : offset + size]
        offset += size


def _read_string(data, offset):
    return data[offset : data.index(0, offset)].decode(errors="surrogateescape")


def read_dylib_use_flags(image):
    """Return the flags of each dylib_use_command of `image`, keyed by install name."""
    return {
        _read_string(body, 20): struct.unpack_from("<I", body, 16)[0]
        for command, body in _iterate_commands(image)
        if command in (_LC_LOAD_DYLIB, _LC_LOAD_WEAK_DYLIB) and body.startswith(_DYLIB_USE_HEADER)
    }


def read_lazy_dylibs(image):
    lazy_dylibs = []
    for command, body in _iterate_commands(image):
        if command == _LC_LAZY_LOAD_DYLIB_INFO:
            start, size = struct.unpack("<2I", body)
            record = image.data[start : start + size]
            path, flag_offset, flags, pointer_format, chain, count, names = struct.unpack_from("<2I2H3I", record)
            symbols = [_read_string(record, offset) for offset in struct.unpack_from(f"<{count}I", record, names)]
            slots = list(_walk_chain(image, pointer_format, chain, symbols))
            lazy_dylibs.append(LazyDylib(_read_string(record, path), flag_offset, bool(flags & 1), slots))
    return lazy_dylibs


def _walk_chain(image, pointer_format, offset, symbols):
    address = image.base_address + offset
    segment = next(segment for segment in image.segments if 0 <= address - segment.address < segment.file_size)
    file_offset_bias = segment.file_offset - segment.address + image.base_address
    while True:
        pointer = int.from_bytes(image.data[offset + file_offset_bias :][: image.pointer_size], "little")
        is_bind, index, distance = {
            _PTR_32: (pointer >> 31, pointer & 0xF_FFFF, 4 * (pointer >> 26 & 0x1F)),
            _PTR_64_OFFSET: (pointer >> 63, pointer & 0xFF_FFFF, 4 * (pointer >> 51 & 0xFFF)),
            _PTR_ARM64E_USERLAND24: (pointer >> 62 & 1, pointer & 0xFF_FFFF, 8 * (pointer >> 51 & 0x7FF)),
        }[pointer_format]
        schema = None
        if pointer_format == _PTR_ARM64E_USERLAND24 and pointer >> 63:
            schema = SigningSchema(
                key=pointer >> 49 & 3, discriminator=pointer >> 32 & 0xFFFF, has_address_diversity=pointer >> 48 & 1
            )
        if is_bind:
            yield LazySlot(offset, symbols[index], schema)
        if not distance:
            return
        offset += distance
