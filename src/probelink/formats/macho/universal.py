"""Reads universal ("fat") files, which contain one slice for each architecture."""

from struct import Struct

from probelink.errors import FormatError
from probelink.formats.macho.constants import ARCHITECTURES, CPU_SUBTYPE_MASK

FAT_HEADER = Struct(">4sI")  # magic, nfat_arch
# fat_arch and fat_arch_64, keyed by magic: cputype, cpusubtype, offset, size
FAT_ARCH = {b"\xca\xfe\xba\xbe": Struct(">4I4x"), b"\xca\xfe\xba\xbf": Struct(">2I2Q8x")}


def get_architecture_name(cputype: int, cpusubtype: int) -> str:
    """Return the `-arch` name for `cputype` and `cpusubtype`, or the first name for `cputype` if none matches both."""
    exact_matches = (name for name, cpu in ARCHITECTURES.items() if cpu == (cputype, cpusubtype & CPU_SUBTYPE_MASK))
    cputype_matches = (name for name, cpu in ARCHITECTURES.items() if cpu[0] == cputype)
    return next(exact_matches, None) or next(cputype_matches, f"cputype {cputype:#x}")


def is_universal(data: memoryview) -> bool:
    return bytes(data[:4]) in FAT_ARCH


def read_slice_table(data: memoryview) -> list[tuple[int, int, int, int]]:
    """Return the cputype, cpusubtype, offset and size of each slice of the universal file `data`."""
    record = FAT_ARCH[bytes(data[:4])]
    slice_count = int.from_bytes(data[4 : FAT_HEADER.size], "big")
    table_end = FAT_HEADER.size + slice_count * record.size
    if table_end > len(data):
        raise FormatError(f"truncated: the universal header (nfat_arch {slice_count}) extends past the end of the file")
    slices = list(record.iter_unpack(data[FAT_HEADER.size : table_end]))
    for cputype, cpusubtype, offset, size in slices:
        if offset + size > len(data):
            name = get_architecture_name(cputype, cpusubtype)
            raise FormatError(
                f"truncated: the {name} slice (offset {offset}, size {size}) extends past the end of the file"
            )
    return slices


def read_slices(data: memoryview) -> dict[str, tuple[int, int]]:
    """Return the offset and size of each slice of the universal file `data`, by architecture name."""
    return {
        get_architecture_name(cputype, cpusubtype): (offset, size)
        for cputype, cpusubtype, offset, size in read_slice_table(data)
    }
