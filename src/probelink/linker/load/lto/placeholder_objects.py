"""Builds placeholder objects, which represent bitcode modules during symbol resolution.

A placeholder object is a Mach-O object file without section contents. Its symbols are those for which LLVM expects a
resolution, in LLVM's order.
"""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.types import Bytes, U8s, i64
from probelink.columns.unaligned import copy_bytes, load32, store16, store32, store_word
from probelink.errors import FormatError
from probelink.formats.bitcode.symtab import (
    FLAG_COMMON,
    FLAG_EXECUTABLE,
    FLAG_FORMAT_SPECIFIC,
    FLAG_GLOBAL,
    FLAG_HAS_UNCOMMON,
    FLAG_HIDDEN,
    FLAG_MAY_OMIT,
    FLAG_PROTECTED,
    FLAG_UNDEFINED,
    FLAG_WEAK,
    SYMBOL_FLAGS,
    SYMBOL_NAME_OFFSET,
    SYMBOL_NAME_SIZE,
    SYMBOL_SIZE,
    UNCOMMON_COMMON_SIZE,
)
from probelink.formats.macho import records
from probelink.formats.macho.constants import (
    MH_OBJECT,
    N_EXT,
    N_PEXT,
    N_SECT,
    N_WEAK_DEF,
    N_WEAK_REF,
    S_ATTR_PURE_INSTRUCTIONS,
)
from probelink.formats.macho.records import NLIST_DESC, NLIST_SECT, NLIST_TYPE, NLIST_VALUE
lazy from probelink.formats.bitcode.container import BitcodeFile
lazy from probelink.formats.bitcode.symtab import SymbolTable
lazy from probelink.formats.macho.records import LoadCommand
lazy from probelink.linker.arch.targets import Target

CODE_SECTION_ORDINAL = 1
DATA_SECTION_ORDINAL = 2
OBJC_SECTION_PREFIXES = (b"__DATA,__objc_catlist", b"__DATA,__objc_nlcatlist", b"__TEXT,__swift")


@cython.ccall
@cython.inline
def has_resolution(flags: i64) -> bool:
    """Return whether LLVM expects a resolution for a symbol with the irsymtab flags `flags`."""
    return flags & (FLAG_GLOBAL | FLAG_FORMAT_SPECIFIC) == FLAG_GLOBAL


@cython.final
@cython.cclass
class SymbolConverter:
    """Converts the symbol table of a bitcode file to nlist entries and a string table."""

    symbols: Bytes
    uncommons: Bytes
    strtab: Bytes
    uncommon_size: i64
    word_size: i64
    nlists: U8s
    names: U8s

    def __init__(self, table: SymbolTable, word_size: i64) -> None:
        self.symbols, self.uncommons, self.strtab = table.symbols, table.uncommons, table.strtab
        self.uncommon_size, self.word_size = table.uncommon_record.size, word_size

    def allocate_tables(self) -> None:
        symbol_count: i64 = 0
        names_size: i64 = 0
        for offset in range(0, len(self.symbols), SYMBOL_SIZE):
            if has_resolution(load32(self.symbols, offset + SYMBOL_FLAGS)):
                start: i64 = load32(self.symbols, offset + SYMBOL_NAME_OFFSET)
                size: i64 = load32(self.symbols, offset + SYMBOL_NAME_SIZE)
                if start + size > len(self.strtab):
                    raise FormatError(f"a name at offset {start} with size {size} is outside the string table")
                symbol_count += 1
                names_size += size + 1
        self.nlists, self.names = allocate_u8s(symbol_count * (NLIST_VALUE + self.word_size)), allocate_u8s(names_size)

    def fill_tables(self) -> None:
        nlist: i64 = 0
        n_strx: i64 = 0
        uncommon: i64 = 0
        for offset in range(0, len(self.symbols), SYMBOL_SIZE):
            flags: i64 = load32(self.symbols, offset + SYMBOL_FLAGS)
            if has_resolution(flags):
                size: i64 = load32(self.symbols, offset + SYMBOL_NAME_SIZE)
                copy_bytes(self.names, n_strx, self.strtab, load32(self.symbols, offset + SYMBOL_NAME_OFFSET), size)
                store32(self.nlists, nlist, n_strx)
                self.store_attributes(nlist, flags, uncommon)
                nlist += NLIST_VALUE + self.word_size
                n_strx += size + 1
            if flags & FLAG_HAS_UNCOMMON:
                uncommon += self.uncommon_size

    @cython.cfunc
    def store_attributes(self, nlist: i64, flags: i64, uncommon: i64) -> None:
        """Fill in the entry at the offset `nlist`. `uncommon` is the offset of the symbol's uncommon record."""
        n_type: i64 = N_EXT | N_PEXT if flags & (FLAG_HIDDEN | FLAG_UNDEFINED) == FLAG_HIDDEN else N_EXT
        if flags & FLAG_UNDEFINED:
            store16(self.nlists, nlist + NLIST_DESC, N_WEAK_REF if flags & FLAG_WEAK else 0)
        elif flags & FLAG_COMMON:
            if uncommon >= len(self.uncommons):
                raise FormatError(f"a common symbol has no uncommon record at index {uncommon // self.uncommon_size}")
            common_size: i64 = load32(self.uncommons, uncommon + UNCOMMON_COMMON_SIZE)
            store_word(self.nlists, nlist + NLIST_VALUE, self.word_size, max(common_size, 1))
        else:
            n_type |= N_SECT
            self.nlists[nlist + NLIST_SECT] = CODE_SECTION_ORDINAL if flags & FLAG_EXECUTABLE else DATA_SECTION_ORDINAL
            if flags & FLAG_WEAK:
                store16(self.nlists, nlist + NLIST_DESC, N_WEAK_DEF | (N_WEAK_REF if flags & FLAG_MAY_OMIT else 0))
        self.nlists[nlist + NLIST_TYPE] = n_type


def find_protected_name(table: SymbolTable) -> bytes:
    """Return the name of the first symbol with protected visibility, which Mach-O cannot express, or b""."""
    symbols: Bytes = table.symbols
    for offset in range(0, len(symbols), SYMBOL_SIZE):
        if load32(symbols, offset + SYMBOL_FLAGS) & FLAG_PROTECTED:
            start: i64 = load32(symbols, offset + SYMBOL_NAME_OFFSET)
            return bytes(table.strtab[start : start + load32(symbols, offset + SYMBOL_NAME_SIZE)])
    return b""


def create_segment_command(word_size: int, section_names: list[bytes]) -> LoadCommand:
    """Return a segment with two empty sections. -ObjC loads the object if it would load one with `section_names`."""
    has_objc_content = any([name.replace(b" ", b"").startswith(OBJC_SECTION_PREFIXES) for name in section_names])  # noqa: C419
    section_headers = [
        records.encode_section_header(word_size, "", "__text", flags=S_ATTR_PURE_INSTRUCTIONS),
        records.encode_section_header(word_size, "", "__objc_catlist" if has_objc_content else "__data"),
    ]
    return records.create_segment_command(word_size, "", section_headers)


def build_placeholder_object(target: Target, file: BitcodeFile, table: SymbolTable) -> bytes:
    word_size = target.word_size
    converter = SymbolConverter(table, word_size)
    converter.allocate_tables()
    converter.fill_tables()
    nlists, names = memoryview(converter.nlists), memoryview(converter.names)
    commands = [create_segment_command(word_size, file.section_names)]
    commands += map(records.create_linker_option_command, file.linker_options)

    def encode_header(symoff: int) -> bytes:
        symbol_count = len(nlists) // (NLIST_VALUE + word_size)
        symtab = records.create_symtab_command((symoff, symbol_count), (symoff + len(nlists), len(names)))
        return records.encode_header(word_size, target.cputype, target.cpusubtype, MH_OBJECT, [*commands, symtab])

    header_size = len(encode_header(0))  # the size does not depend on symoff
    return b"".join([encode_header(header_size), nlists, names])
