"""The symbol table that LLVM stores in a bitcode file for linkers (irsymtab), and its text form.

The table is a header and arrays of 32-bit fields. A string is an offset and a size in the file's string table.
"""

from struct import Struct
lazy from collections.abc import Iterator

from probelink.errors import FormatError
from probelink.formats.bounds import slice_checked
lazy from probelink.formats.bitcode.container import BitcodeFile

# The version, the producer string, the module count, the ranges of the symbols and uncommon records, and the triple.
HEADER = Struct("<3I4xI8x6I")
SYMBOL = Struct("<6I")  # the mangled name, the IR name, the COMDAT index and the flags
SYMBOL_SIZE = 24
SYMBOL_NAME_OFFSET = 0
SYMBOL_NAME_SIZE = 4
SYMBOL_FLAGS = 20
# For each supported version: the size and the alignment of a common symbol, and the name of an explicit section.
UNCOMMON_BY_VERSION = {3: Struct("<2I8x2I"), 4: Struct("<QI8x2I")}  # LLVM 23 writes version 4
LISTING_UNCOMMON = UNCOMMON_BY_VERSION[3]
UNCOMMON_COMMON_SIZE = 0

FLAG_HIDDEN = 0x1
FLAG_PROTECTED = 0x2
FLAG_HAS_UNCOMMON = 0x4  # the symbol owns the next uncommon record
FLAG_UNDEFINED = 0x8
FLAG_WEAK = 0x10
FLAG_COMMON = 0x20
FLAG_MAY_OMIT = 0x200  # every module that uses the symbol defines it, and its address is not significant
FLAG_GLOBAL = 0x400
FLAG_FORMAT_SPECIFIC = 0x800  # an intrinsic or a private symbol
FLAG_EXECUTABLE = 0x2000

# In the output of `llvm-lto2 dump-symtab`, a symbol's line has a letter for each flag, a space and the name.
FLAG_BY_LETTER = {
    ord("H"): FLAG_HIDDEN,
    ord("P"): FLAG_PROTECTED,
    ord("U"): FLAG_UNDEFINED,
    ord("C"): FLAG_COMMON | FLAG_HAS_UNCOMMON,
    ord("W"): FLAG_WEAK,
    ord("O"): FLAG_MAY_OMIT,
    ord("X"): FLAG_EXECUTABLE,
}
LISTING_START = b"target triple: "
VISIBILITY_LETTERS = (b"D", b"H", b"P")
ASSEMBLY_LETTER = b"A"  # an extension of the format: the symbol has no IR name, because it is in inline assembly


class SymbolTable:
    producer = triple = b""  # a table that was parsed from text has neither

    def __init__(self, symbols: memoryview, uncommons: memoryview, strtab: memoryview, uncommon_record: Struct) -> None:
        self.symbols, self.uncommons, self.strtab = symbols, uncommons, strtab
        self.uncommon_record = uncommon_record

    def list_section_names(self) -> list[bytes]:
        name_ranges = {(start, start + size) for _, _, start, size in self.uncommon_record.iter_unpack(self.uncommons)}
        return [bytes(self.strtab[start:end]) for start, end in name_ranges]

    def iterate_symbols(self) -> Iterator[tuple[bytes, bytes, int]]:
        """Yield the mangled name, the IR name and the flags of each symbol, including the local ones."""
        strtab = bytes(self.strtab)
        for start, size, ir_start, ir_size, _, flags in SYMBOL.iter_unpack(self.symbols):
            yield strtab[start : start + size], strtab[ir_start : ir_start + ir_size], flags


def read_symbol_table(file: BitcodeFile) -> SymbolTable | None:
    """Return the symbol table of `file`, or None if it has none that this module can read."""
    if len(file.symtab) < HEADER.size or not file.strtab:
        return None
    version, producer_start, producer_size, module_count, *ranges = HEADER.unpack_from(file.symtab)
    uncommon_record = UNCOMMON_BY_VERSION.get(version)
    if not uncommon_record or module_count != file.module_count:
        return None
    symbols_start, symbol_count, uncommons_start, uncommon_count, triple_start, triple_size = ranges
    table = SymbolTable(
        slice_checked(file.symtab, symbols_start, symbol_count * SYMBOL_SIZE, "the symbol array"),
        slice_checked(file.symtab, uncommons_start, uncommon_count * uncommon_record.size, "the uncommon array"),
        file.strtab,
        uncommon_record,
    )
    table.producer = bytes(slice_checked(file.strtab, producer_start, producer_size, "the producer string"))
    table.triple = bytes(slice_checked(file.strtab, triple_start, triple_size, "the target triple"))
    return table


def parse_symbol_listings(text: bytes) -> list[SymbolTable]:
    """Return a table for each file in `text`, which is the output of `llvm-lto2 dump-symtab`."""
    return [parse_symbol_listing(listing) for listing in (b"\n" + text).split(b"\n" + LISTING_START)[1:]]


def parse_symbol_listing(listing: bytes) -> SymbolTable:
    symbols, uncommons, strtab = bytearray(), bytearray(), bytearray()
    for line in listing.split(b"\n")[1:]:
        letters, _, name = line.partition(b" ")
        if letters.startswith(VISIBILITY_LETTERS):
            flags = FLAG_GLOBAL | sum(FLAG_BY_LETTER.get(letter, 0) for letter in letters)
            ir_name_size = 0 if ASSEMBLY_LETTER in letters else len(name)
            symbols += SYMBOL.pack(len(strtab), len(name), len(strtab), ir_name_size, 0, flags)
            strtab += name
        elif not letters and (words := name.split())[:1] == [b"size"]:
            if len(words) != 4 or not (words[1] + words[3]).isdigit():
                raise FormatError(f"expected `size NUMBER align NUMBER` in the symbol listing, but found {line!r}")
            uncommons += LISTING_UNCOMMON.pack(int(words[1]), int(words[3]), 0, 0)
    return SymbolTable(
        memoryview(bytes(symbols)), memoryview(bytes(uncommons)), memoryview(bytes(strtab)), LISTING_UNCOMMON
    )
