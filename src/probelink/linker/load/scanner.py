"""Reads the parts of an object file that symbol resolution needs: its load commands and its symbol table.

Offsets are relative to `Tables.data`, except for those that a parameter or a message calls file offsets.
"""

import cython

from probelink.columns.arrays import allocate_u8s
from probelink.columns.interner import set_key
from probelink.columns.strings import get_string_length, prefetch_range
from probelink.columns.types import U8s, i64
from probelink.columns.unaligned import load16, load32, load_word
from probelink.errors import FormatError
from probelink.formats.macho.constants import (
    LC_BUILD_VERSION,
    LC_DATA_IN_CODE,
    LC_DYSYMTAB,
    LC_LINKER_OPTIMIZATION_HINT,
    LC_LINKER_OPTION,
    LC_SYMTAB,
    LC_VERSION_MIN_IPHONEOS,
    LC_VERSION_MIN_MACOSX,
    LC_VERSION_MIN_TVOS,
    LC_VERSION_MIN_WATCHOS,
    MH_OBJECT,
    MH_SUBSECTIONS_VIA_SYMBOLS,
    N_ABS,
    N_ALT_ENTRY,
    N_ARM_THUMB_DEF,
    N_COLD_FUNC,
    N_EXT,
    N_INDR,
    N_NO_DEAD_STRIP,
    N_PEXT,
    N_SECT,
    N_STAB,
    N_SYMBOL_RESOLVER,
    N_TYPE,
    N_UNDF,
    N_WEAK_DEF,
    N_WEAK_REF,
)
from probelink.formats.macho.constants import REFERENCED_DYNAMICALLY as N_REFERENCED_DYNAMICALLY
from probelink.formats.macho.records import (
    BUILD_VERSION_MINOS,
    BUILD_VERSION_PLATFORM,
    COMMAND_CMDSIZE,
    COMMAND_HEADER_SIZE,
    DYSYMTAB_INDIRECTSYMOFF,
    DYSYMTAB_NINDIRECTSYMS,
    HEADER_BASE_SIZE,
    HEADER_CPUSUBTYPE,
    HEADER_CPUTYPE,
    HEADER_FILETYPE,
    HEADER_FLAGS,
    HEADER_NCMDS,
    HEADER_SIZEOFCMDS,
    LINKEDIT_DATAOFF,
    LINKEDIT_DATASIZE,
    MAGIC_BY_WORD_SIZE,
    NLIST_DESC,
    NLIST_SECT,
    NLIST_TYPE,
    NLIST_VALUE,
    SECTION_ALIGN,
    SEGMENT_COMMAND_BY_WORD_SIZE,
    SEGMENT_FIXED_SIZE,
    SEGMENT_NSECTS_FROM_END,
    SYMTAB_NSYMS,
    SYMTAB_STROFF,
    SYMTAB_STRSIZE,
    SYMTAB_SYMOFF,
    VERSION_MIN_VERSION,
)
from probelink.linker.load.section_names import SectionNames, has_anonymous_atoms, is_discarded, is_objc_content
from probelink.linker.model.accessors import get_nlist_offset, get_section_header_offset, read_section_field
from probelink.linker.model.ids import InputSymbolId, ObjectId, ObjectIds
from probelink.linker.model.tables import (
    ABSOLUTE,
    ALIAS,
    ALT_ENTRY,
    AUTO_HIDE,
    COLD,
    COMMON,
    DEFINED,
    EXTERNAL,
    HAS_LINKER_OPTIONS,
    HAS_OBJC_CONTENT,
    HAS_OPTIMIZATION_HINTS,
    HAS_RESOLVERS,
    LOAD_HIDDEN,
    NO_DEAD_STRIP,
    NOT_IN_SYMTAB,
    PRIVATE_EXTERN,
    REFERENCED_DYNAMICALLY,
    SCANNED,
    STRONG_REFERENCE,
    SUBSECTIONS_VIA_SYMBOLS,
    THUMB,
    UNDEFINED,
    WEAK_DEFINITION,
    WEAK_REFERENCE,
    Tables,
)

ASCII_LOWERCASE_BIT = 0x20
LABEL_PREFIX = ord("l")  # names that start with `l` or `L` are assembler-private labels
SEGMENT_WORD_COUNT = 4  # vmaddr, vmsize, fileoff and filesize
INDIRECT_SYMBOL_SIZE = 4
MAX_SECTION_ORDINAL = 255  # n_sect has 8 bits
MAX_P2ALIGN = 62  # larger values are invalid, and the parser reports them


class ObjectHeaderError(FormatError):
    """The input does not start with the header of an object file for the target architecture."""


@cython.final
@cython.cclass
class ObjectScanner(Tables):
    """Scans a list of objects. After an error, `obj` is the object that failed, and the next call resumes after it."""

    pending_objects: ObjectIds
    next_index: i64  # the index in `pending_objects` of the next object to scan
    obj: ObjectId
    command_index: i64  # the index of the current load command, for error messages
    prefetch_checksum: i64  # stored so that the C compiler does not eliminate the prefetching loads
    expected_magic: i64
    segment_command_type: i64
    section_names: SectionNames
    is_section_discarded: U8s  # indexed by n_sect, for the current object

    def __init__(self, tables: Tables, pending_objects: ObjectIds) -> None:
        self.share_tables(tables)
        self.pending_objects, self.next_index = pending_objects, 0
        self.expected_magic = MAGIC_BY_WORD_SIZE[self.word_size]
        self.segment_command_type = SEGMENT_COMMAND_BY_WORD_SIZE[self.word_size]
        self.section_names, self.is_section_discarded = SectionNames(), allocate_u8s(MAX_SECTION_ORDINAL + 1)

    def read_headers(self) -> None:
        """Fill in the row of `Objects` for each pending object from its Mach-O header and load commands."""
        with cython.nogil:
            while self.select_next_object():
                self.objects.state[self.obj] = SCANNED
                self.read_mach_header()
                self.read_load_commands()

    def allocate_input_symbols(self) -> None:
        """Give each pending object one row of `InputSymbols` for each of its nlist entries."""
        row_count: i64 = 0
        for index in range(len(self.pending_objects)):
            obj: ObjectId = self.pending_objects[index]
            self.objects.first_input_symbol[obj] = self.input_symbols.count + row_count
            row_count += self.objects.symbol_count[obj]
        self.input_symbols.extend(row_count)

    def read_symbol_tables(self) -> None:
        """Fill in the rows that `allocate_input_symbols` added."""
        with cython.nogil:
            while self.select_next_object():
                obj: ObjectId = self.obj
                self.prefetch_checksum = prefetch_range(
                    self.data, self.objects.string_table_start[obj], self.objects.string_table_end[obj]
                )
                for index in range(min(self.objects.section_count[obj], MAX_SECTION_ORDINAL)):
                    header_offset: i64 = get_section_header_offset(self, obj, index)
                    self.is_section_discarded[index + 1] = is_discarded(self, self.section_names, header_offset)
                for index in range(self.objects.symbol_count[obj]):
                    self.read_nlist(self.objects.first_input_symbol[obj] + index, get_nlist_offset(self, obj, index))

    @cython.cfunc
    @cython.nogil
    def select_next_object(self) -> bool:
        """Set `obj` to the next pending object, or return False if none remains."""
        if self.next_index == len(self.pending_objects):
            return False
        self.obj = self.pending_objects[self.next_index]
        self.next_index += 1
        return True

    @cython.cfunc
    @cython.nogil
    def read_mach_header(self) -> None:
        header_offset: i64 = self.objects.start[self.obj]
        if (
            self.objects.size[self.obj] < HEADER_BASE_SIZE + self.word_size
            or load32(self.data, header_offset) != self.expected_magic
            or load32(self.data, header_offset + HEADER_CPUTYPE) != self.cputype
            or load32(self.data, header_offset + HEADER_FILETYPE) != MH_OBJECT
        ):
            raise ObjectHeaderError
        self.objects.cpusubtype[self.obj] = load32(self.data, header_offset + HEADER_CPUSUBTYPE)
        if load32(self.data, header_offset + HEADER_FLAGS) & MH_SUBSECTIONS_VIA_SYMBOLS:
            self.objects.flags[self.obj] |= SUBSECTIONS_VIA_SYMBOLS

    @cython.cfunc
    @cython.nogil
    def read_load_commands(self) -> None:
        header_offset, file_size = self.objects.start[self.obj], self.objects.size[self.obj]
        sizeofcmds: i64 = load32(self.data, header_offset + HEADER_SIZEOFCMDS)
        offset: i64 = header_offset + HEADER_BASE_SIZE + self.word_size
        end: i64 = offset + sizeofcmds
        if end > header_offset + file_size:
            raise FormatError(f"truncated: sizeofcmds {sizeofcmds} extends past the file size {file_size}")
        for index in range(load32(self.data, header_offset + HEADER_NCMDS)):
            if offset + COMMAND_HEADER_SIZE > end:
                raise FormatError(f"load command {index}: the command header extends past sizeofcmds {sizeofcmds}")
            cmdsize: i64 = load32(self.data, offset + COMMAND_CMDSIZE)
            if cmdsize < COMMAND_HEADER_SIZE or offset + cmdsize > end:
                raise FormatError(
                    f"load command {index}: cmdsize {cmdsize} is below {COMMAND_HEADER_SIZE} or extends past sizeofcmds"
                )
            self.command_index = index
            self.read_load_command(load32(self.data, offset), offset, cmdsize)
            offset += cmdsize

    @cython.cfunc
    @cython.nogil
    def read_load_command(self, command: i64, offset: i64, cmdsize: i64) -> None:
        obj: ObjectId = self.obj
        if command == self.segment_command_type:
            self.read_segment_command(offset, cmdsize)
        elif command == LC_SYMTAB:
            self.read_symtab_command(offset)
        elif command == LC_DYSYMTAB:
            entry_count: i64 = load32(self.data, offset + DYSYMTAB_NINDIRECTSYMS)
            self.objects.indirect_table_start[obj] = self.locate_table(
                offset + DYSYMTAB_INDIRECTSYMOFF, INDIRECT_SYMBOL_SIZE * entry_count, "indirectsymoff"
            )
            self.objects.indirect_count[obj] = entry_count
        elif command in (LC_DATA_IN_CODE, LC_LINKER_OPTIMIZATION_HINT):
            self.read_linkedit_data_command(command, offset)
        elif command == LC_LINKER_OPTION:
            self.objects.flags[obj] |= HAS_LINKER_OPTIONS
        elif not (self.objects.platform[obj] or self.objects.version_min_command[obj]):
            self.read_version_command(command, offset)

    @cython.cfunc
    @cython.nogil
    def read_segment_command(self, offset: i64, cmdsize: i64) -> None:
        section_table_start: i64 = offset + SEGMENT_FIXED_SIZE + SEGMENT_WORD_COUNT * self.word_size
        section_count: i64 = load32(self.data, section_table_start - SEGMENT_NSECTS_FROM_END)
        if self.objects.section_count[self.obj]:
            raise FormatError(f"load command {self.command_index}: an object file can have only one segment command")
        self.objects.section_table_start[self.obj] = section_table_start
        if get_section_header_offset(self, self.obj, section_count) > offset + cmdsize:
            raise FormatError(f"load command {self.command_index}: nsects {section_count} overflows cmdsize {cmdsize}")
        self.objects.section_count[self.obj] = section_count
        for index in range(section_count):
            if is_objc_content(self, self.section_names, get_section_header_offset(self, self.obj, index)):
                self.objects.flags[self.obj] |= HAS_OBJC_CONTENT

    @cython.cfunc
    @cython.nogil
    def read_symtab_command(self, offset: i64) -> None:
        obj: ObjectId = self.obj
        symbol_count: i64 = load32(self.data, offset + SYMTAB_NSYMS)
        symbol_table_size: i64 = symbol_count * (NLIST_VALUE + self.word_size)
        string_table_size: i64 = load32(self.data, offset + SYMTAB_STRSIZE)
        self.objects.symbol_table_start[obj] = self.locate_table(offset + SYMTAB_SYMOFF, symbol_table_size, "symoff")
        self.objects.string_table_start[obj] = self.locate_table(offset + SYMTAB_STROFF, string_table_size, "stroff")
        self.objects.string_table_end[obj] = self.objects.string_table_start[obj] + string_table_size
        self.objects.symbol_count[obj] = symbol_count

    @cython.cfunc
    @cython.nogil
    def read_linkedit_data_command(self, command: i64, offset: i64) -> None:
        obj: ObjectId = self.obj
        size: i64 = load32(self.data, offset + LINKEDIT_DATASIZE)
        start: i64 = self.locate_table(offset + LINKEDIT_DATAOFF, size, "dataoff")
        if command == LC_DATA_IN_CODE:
            self.objects.data_in_code_start[obj], self.objects.data_in_code_end[obj] = start, start + size
        else:
            self.objects.hints_start[obj], self.objects.hints_end[obj] = start, start + size
            self.objects.flags[obj] |= HAS_OPTIMIZATION_HINTS if size else 0

    @cython.cfunc
    @cython.nogil
    def read_version_command(self, command: i64, offset: i64) -> None:
        """Read the platform and the minimum OS version, if `command` is a type that specifies them."""
        if command == LC_BUILD_VERSION:
            self.objects.platform[self.obj] = load16(self.data, offset + BUILD_VERSION_PLATFORM)
            self.objects.min_version[self.obj] = load32(self.data, offset + BUILD_VERSION_MINOS)
        elif command in (LC_VERSION_MIN_MACOSX, LC_VERSION_MIN_IPHONEOS, LC_VERSION_MIN_TVOS, LC_VERSION_MIN_WATCHOS):
            self.objects.version_min_command[self.obj] = command
            self.objects.min_version[self.obj] = load32(self.data, offset + VERSION_MIN_VERSION)

    @cython.cfunc
    @cython.nogil
    def locate_table(self, field_offset: i64, table_size: i64, field_name: str) -> i64:
        """Return the offset of the table whose file offset is stored at `field_offset`, after checking its bounds."""
        file_offset: i64 = load32(self.data, field_offset) if table_size else 0
        if file_offset + table_size > self.objects.size[self.obj]:
            raise FormatError(
                f"truncated: load command {self.command_index}: {field_name} {file_offset} plus table size "
                f"{table_size} extends past the file size {self.objects.size[self.obj]}"
            )
        return self.objects.start[self.obj] + file_offset

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def read_nlist(self, input_symbol: InputSymbolId, nlist_offset: i64) -> None:
        """Fill in `input_symbol` from the entry at `nlist_offset`. The row of a stab stays a PLACEHOLDER."""
        n_type: i64 = self.data[nlist_offset + NLIST_TYPE]
        self.input_symbols.object[input_symbol] = self.obj
        if n_type & N_STAB:
            return
        name_start: i64 = self.objects.string_table_start[self.obj] + load32(self.data, nlist_offset)
        name_length: i64 = get_string_length(self.data, name_start, self.objects.string_table_end[self.obj])
        if name_length < 0:
            name_length = self.measure_last_name(name_start, nlist_offset)
        kind: i64 = self.decode_symbol_kind(n_type, nlist_offset)
        flags: i64 = self.decode_symbol_flags(kind, n_type, load16(self.data, nlist_offset + NLIST_DESC))
        if self.data[name_start] | ASCII_LOWERCASE_BIT == LABEL_PREFIX or not name_length:
            flags = self.adjust_label_flags(kind, flags, self.data[name_start], nlist_offset)
        if kind == DEFINED and self.is_section_discarded[self.data[nlist_offset + NLIST_SECT]]:
            flags &= ~EXTERNAL
        elif kind == DEFINED and flags & WEAK_DEFINITION:
            self.input_symbols.p2align[input_symbol] = self.compute_symbol_p2align(nlist_offset)
        self.input_symbols.kind[input_symbol], self.input_symbols.flags[input_symbol] = kind, flags
        if flags & EXTERNAL:
            set_key(self.input_symbols, input_symbol, self.data, name_start, name_length, 0)
        else:
            self.input_symbols.start[input_symbol], self.input_symbols.length[input_symbol] = name_start, name_length

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def decode_symbol_kind(self, n_type: i64, nlist_offset: i64) -> i64:
        if n_type & N_TYPE == N_SECT:
            if not 0 < self.data[nlist_offset + NLIST_SECT] <= self.objects.section_count[self.obj]:
                self.raise_invalid_section_ordinal(nlist_offset)
            return DEFINED
        if n_type & N_TYPE == N_UNDF:
            return COMMON if load_word(self.data, nlist_offset + NLIST_VALUE, self.word_size) else UNDEFINED
        if n_type & N_TYPE not in (N_ABS, N_INDR):
            self.raise_invalid_symbol_type(nlist_offset)
        return ABSOLUTE if n_type & N_TYPE == N_ABS else ALIAS

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def decode_symbol_flags(self, kind: i64, n_type: i64, n_desc: i64) -> i64:
        """Return the `InputSymbols.flags` of a symbol. For a symbol resolver, also set HAS_RESOLVERS on the object."""
        if kind == UNDEFINED:
            return EXTERNAL | (WEAK_REFERENCE if n_desc & N_WEAK_REF else STRONG_REFERENCE)
        flags: i64 = EXTERNAL if n_type & N_EXT or kind == COMMON else 0
        if n_type & N_PEXT or (flags and self.objects.flags[self.obj] & LOAD_HIDDEN):
            flags |= PRIVATE_EXTERN
        flags |= NO_DEAD_STRIP if n_desc & N_NO_DEAD_STRIP else 0
        if kind == COMMON:  # the other bits of n_desc encode the alignment
            return flags
        if n_desc & N_SYMBOL_RESOLVER:
            self.objects.flags[self.obj] |= HAS_RESOLVERS
        if n_desc & N_WEAK_DEF and flags & EXTERNAL and kind != ABSOLUTE:  # dyld cannot coalesce absolute symbols
            can_auto_hide: bool = n_desc & N_WEAK_REF != 0 and not flags & PRIVATE_EXTERN
            flags |= WEAK_DEFINITION | (AUTO_HIDE | PRIVATE_EXTERN if can_auto_hide else 0)
        flags |= THUMB if n_desc & N_ARM_THUMB_DEF else 0
        flags |= REFERENCED_DYNAMICALLY if n_desc & N_REFERENCED_DYNAMICALLY else 0
        return flags | (ALT_ENTRY if n_desc & N_ALT_ENTRY else 0) | (COLD if n_desc & N_COLD_FUNC else 0)

    @cython.cfunc
    @cython.nogil
    def adjust_label_flags(self, kind: i64, flags: i64, first_byte: i64, nlist_offset: i64) -> i64:
        """Return the `flags` of an assembler label whose name starts with `first_byte`.

        A label that starts with `l` is never exported. Old versions of `ld -r` gave private-extern labels such as
        `l001` to anonymous atoms, and ld64 treats those as local symbols.
        """
        if flags & EXTERNAL and first_byte == LABEL_PREFIX and kind != UNDEFINED:
            flags = flags & ~AUTO_HIDE | PRIVATE_EXTERN
        is_local: bool = not flags & EXTERNAL
        if kind == DEFINED and flags & (EXTERNAL | PRIVATE_EXTERN | WEAK_DEFINITION) == EXTERNAL | PRIVATE_EXTERN:
            is_local = has_anonymous_atoms(self, self.section_names, self.get_symbol_section_header(nlist_offset))
        return flags & ~EXTERNAL | NOT_IN_SYMTAB if is_local else flags

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def compute_symbol_p2align(self, nlist_offset: i64) -> i64:
        """Return the alignment of the section of a symbol, or that of the symbol's address if it is lower."""
        p2align: i64 = read_section_field(self, self.get_symbol_section_header(nlist_offset), SECTION_ALIGN)
        n_value: i64 = load_word(self.data, nlist_offset + NLIST_VALUE, self.word_size)
        zero_bit_count: i64 = 0
        while zero_bit_count < min(p2align, MAX_P2ALIGN) and not n_value >> zero_bit_count & 1:
            zero_bit_count += 1
        return zero_bit_count

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def get_symbol_section_header(self, nlist_offset: i64) -> i64:
        return get_section_header_offset(self, self.obj, self.data[nlist_offset + NLIST_SECT] - 1)

    # These errors are formatted out of line, which keeps the inlined loop over the symbol table small.

    @cython.cfunc
    def format_symbol(self, nlist_offset: i64) -> str:
        return f"symbol {(nlist_offset - self.objects.symbol_table_start[self.obj]) // (NLIST_VALUE + self.word_size)}"

    @cython.cfunc
    @cython.nogil
    def measure_last_name(self, name_start: i64, nlist_offset: i64) -> i64:
        """Return the length of a name that starts in the string table and ends after it, as ld64 allows."""
        object_end: i64 = self.objects.start[self.obj] + self.objects.size[self.obj]
        name_length: i64 = get_string_length(self.data, name_start, object_end)
        if name_length < 0 or name_start >= self.objects.string_table_end[self.obj]:
            self.raise_invalid_string_index(nlist_offset)
        return name_length

    @cython.cfunc
    @cython.nogil
    def raise_invalid_string_index(self, nlist_offset: i64) -> None:
        strsize: i64 = self.objects.string_table_end[self.obj] - self.objects.string_table_start[self.obj]
        n_strx: i64 = load32(self.data, nlist_offset)
        raise FormatError(
            f"{self.format_symbol(nlist_offset)}: the name at n_strx {n_strx} extends past strsize {strsize}"
        )

    @cython.cfunc
    @cython.nogil
    def raise_invalid_section_ordinal(self, nlist_offset: i64) -> None:
        n_sect: i64 = self.data[nlist_offset + NLIST_SECT]
        nsects: i64 = self.objects.section_count[self.obj]
        raise FormatError(f"{self.format_symbol(nlist_offset)}: n_sect {n_sect} is 0 or exceeds nsects {nsects}")

    @cython.cfunc
    @cython.nogil
    def raise_invalid_symbol_type(self, nlist_offset: i64) -> None:
        n_type: i64 = self.data[nlist_offset + NLIST_TYPE]
        raise FormatError(
            f"{self.format_symbol(nlist_offset)}: n_type {n_type:#x} is not N_UNDF, N_ABS, N_SECT or N_INDR"
        )
