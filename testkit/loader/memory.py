"""Address space constants and memory access functions that both machine implementations share."""

import mmap
import os

PAGE_SIZE = 0x1000
ADDRESS_MASK = (1 << 48) - 1  # In arm64e, the signature of a pointer is above these bits.
# The minimum distance between images. It is not a multiple of a large power of two, so a slide changes many bits.
IMAGE_GAP = 0x12_C000
_PROTECTION_BITS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC, "-": 0}


def align_up(value, alignment):
    return -(-value // alignment) * alignment


def parse_protection(protection):
    """Convert a `protection` string such as "r-x" to PROT_ flags. Unicorn's UC_PROT_ flags have the same values."""
    return sum(_PROTECTION_BITS[character] for character in protection)


def read_c_string(machine, address):
    """Return the bytes of the NUL-terminated string at `address`, without accessing any page after the terminator."""
    content = b""
    while b"\0" not in content and (chunk := machine.read(address, PAGE_SIZE - address % PAGE_SIZE)):
        content += chunk
        address += len(chunk)
    return content.partition(b"\0")[0]


def read_string(machine, address):
    """Return the NUL-terminated string at `address`, decoded with the file system encoding."""
    return os.fsdecode(read_c_string(machine, address))
