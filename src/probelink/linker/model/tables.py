"""The tables that the passes read and write. Every entity in a link is a row index in one of them: see `ids.py`."""

import cython

from probelink.columns.interner import InternKeys
from probelink.columns.table import Table, get_fields
from probelink.columns.types import Bytes, I32s, I64s, U8s, U16s, U32s, i64
from probelink.linker.model.ids import (
    AtomIds,
    InputSymbolIds,
    ObjectId,
    ObjectIds,
    Referents,
    RelocIds,
    SectionIds,
    SectionKindIds,
    SymbolIds,
    UnwindIds,
)

# Objects.state
UNSCANNED = 0
SCANNED = 1  # the object's load commands and input symbols have been read
LOADED = 2  # the object is part of the link

# Objects.flags
SUBSECTIONS_VIA_SYMBOLS = 0x1  # the object's sections may be split at symbols
LOAD_HIDDEN = 0x2  # the object's external symbols become private externs, as -load_hidden requests
HAS_OBJC_CONTENT = 0x4  # the object has categories or Swift metadata, so -ObjC loads it
HAS_LINKER_OPTIONS = 0x8
HAS_RESOLVERS = 0x10  # the object defines a symbol resolver: see `symbols.resolvers`
HAS_OPTIMIZATION_HINTS = 0x20
FROM_BITCODE = 0x40  # the object is the placeholder of a bitcode module, or LTO compiled it
LOST_POINTER_SIGNING = 0x80  # the object has signed pointers, which the output cannot express


@cython.final
@cython.cclass
class Objects(Table):
    """Object files and archive members, whether or not they are loaded. All offsets are into `Tables.data`."""

    file_index: I32s  # an index into `LinkContext.files`
    member_index: I32s  # the object's row in the member table, if its file is an archive
    start: I64s
    size: I64s
    state: U8s
    flags: U8s
    fetched_by: SymbolIds  # the undefined symbol that caused this archive member to be loaded

    # These columns come from the header and the load commands.
    cpusubtype: U32s
    section_table_start: I64s
    section_count: I32s
    symbol_table_start: I64s
    symbol_count: I32s
    string_table_start: I64s
    string_table_end: I64s
    indirect_table_start: I64s
    indirect_count: I32s
    data_in_code_start: I64s
    data_in_code_end: I64s
    hints_start: I64s
    hints_end: I64s
    platform: I32s  # the platform field of LC_BUILD_VERSION, or 0
    version_min_command: U8s  # the type of its LC_VERSION_MIN command, or 0
    min_version: I64s

    # An object owns a range of rows in each other table. A range that is sized by an upper bound ends in unused rows.
    first_input_symbol: InputSymbolIds
    first_section: SectionIds
    first_local_symbol: SymbolIds
    first_atom: AtomIds
    first_reloc: RelocIds
    first_unwind: UnwindIds
    unwind_count: I32s

    def add_file(self, file_index: i64, start: i64, size: i64, flags: i64) -> ObjectId:
        """Add the row of an object that is not an archive member."""
        obj: ObjectId = self.extend(1)
        self.file_index[obj], self.start[obj], self.size[obj], self.flags[obj] = file_index, start, size, flags
        return obj

    def assign_members(self, first_object: ObjectId, member_count: i64, file_index: i64, flags: i64) -> None:
        """Make `member_count` consecutive rows the members of the archive at `file_index`."""
        for index in range(member_count):
            obj: ObjectId = first_object + index
            self.file_index[obj], self.member_index[obj], self.flags[obj] = file_index, index + 1, flags


# InputSymbols.kind and Symbols.kind. Resolution compares these values, so their order matters.
PLACEHOLDER = 0  # the name is interned, but nothing defines it or refers to it
UNDEFINED = 1
LAZY = 2  # an archive member that is not loaded defines the symbol
IMPORTED = 3  # a dylib defines the symbol, or dyld looks it up at run time
COMMON = 4
DEFINED = 5  # an atom defines the symbol
ABSOLUTE = 6
ALIAS = 7  # an alias of another symbol; after `define_aliases`, that symbol is always an import
DTRACE_PROBE = 8  # only in `Symbols`: a `___dtrace_` symbol, which is never bound

# InputSymbols.flags and Symbols.flags
EXTERNAL = 0x1
PRIVATE_EXTERN = 0x2
WEAK_DEFINITION = 0x4
AUTO_HIDE = 0x8  # the symbol is a private extern only because every definition is .weak_def_can_be_hidden
NO_DEAD_STRIP = 0x10
REFERENCED_DYNAMICALLY = 0x20  # `strip` must not remove the symbol
THUMB = 0x40
ALT_ENTRY = 0x80
COLD = 0x100
THREAD_LOCAL = 0x200  # this flag is set only for imports
NOT_IN_SYMTAB = 0x400
STRONG_REFERENCE = 0x800
WEAK_REFERENCE = 0x1000
REFERENCE_FLAGS = STRONG_REFERENCE | WEAK_REFERENCE
DUPLICATE = 0x2000  # an input symbol that is a second strong definition
# These flags are only in `Symbols`.
DEAD_STRIP_ROOT = 0x4000
NEEDS_BINDING = 0x8000  # dyld selects the definition, so references to it are indirect
REEXPORTED = 0x10000  # an import that the export trie lists
OVERRIDES_WEAK = 0x20000  # a dylib defines the symbol weakly, so a strong definition overrides that at run time
# With -r, this flag marks a private extern that stays external. It replaces PRIVATE_EXTERN, for which the symbol table
# writer would emit a local symbol.
KEEP_PRIVATE_EXTERN = 0x40000


@cython.final
@cython.cclass
class InputSymbols(InternKeys):
    """Each occurrence of a symbol: an nlist, an entry of an archive's index, a dylib's export or a linker request.

    The inherited columns locate its name in `Tables.data`.
    """

    kind: U8s
    flags: U16s
    object: ObjectIds  # the object that has the nlist, or for LAZY the member that defines the symbol
    dylib_index: I32s  # for IMPORTED, an index into `LinkContext.dylibs`
    p2align: U8s  # for a weak definition in a section, the alignment that its section and its address guarantee
    symbol: SymbolIds

    def list_sparse_columns(self) -> tuple[str, ...]:
        return ("dylib_index",)


@cython.final
@cython.cclass
class Symbols(Table):
    """One row for each distinct external name, and one for each local symbol of a loaded object."""

    input_symbol: InputSymbolIds  # the prevailing definition, or a reference if there is no definition
    kind: U8s
    flags: U32s
    atom: AtomIds
    offset: I64s  # the offset in `atom`; an ABSOLUTE symbol has the null atom, whose address is 0
    next_in_atom: SymbolIds  # the symbols of an atom form a list in order of offset
    address: I64s  # assigned by layout; odd for a Thumb function
    lazy_member: ObjectIds  # the first archive member that defines the symbol
    is_referenced: U8s  # a scanned object refers to the symbol, whether or not that object is loaded

    # Several threads set these flags concurrently, so each is a separate byte.
    needs_got: U8s
    needs_stub: U8s
    # If `is_used` is set, an import gets a symbol table entry, and an UNDEFINED symbol is an error. Other kinds ignore
    # it. A reference from a live atom, an option or the linker sets it. Without -dead_strip, it is also set for each
    # dylib import that a loaded object lists, even if no relocation uses it. With -r, it is set for common symbols too.
    is_used: U8s

    got_atom: AtomIds
    stub_atom: AtomIds
    needs_auth_got: I32s  # like `needs_got`, for the signed slot in __auth_got through which arm64e code branches
    auth_got_atom: AtomIds
    dylib_ordinal: I32s  # the ordinal of the dylib that defines an import
    alias_target: SymbolIds  # the import that an ALIAS symbol resolves to

    def list_sparse_columns(self) -> tuple[str, ...]:
        return "needs_auth_got", "auth_got_atom", "dylib_ordinal", "alias_target"

    def get_growth_quarters(self) -> int:
        return 20  # parsing adds the local symbols later, and unused address space costs less than a copy


# SectionKinds.split_mode: how a section is split into atoms
SPLIT_IGNORED = 0  # the section has no atoms
SPLIT_AT_SYMBOLS = 1
SPLIT_CSTRINGS = 2
SPLIT_RECORDS = 3  # each record of `record_size` bytes is an atom
SPLIT_EH_FRAME = 4  # each CIE and FDE is an atom
SPLIT_COMPACT_UNWIND = 5  # each entry becomes a row of `UnwindEntries` instead of an atom


@cython.final
@cython.cclass
class SectionKinds(Table):
    """One row for each distinct segment name, section name and flags. `LinkContext.section_names` has the names."""

    flags: U32s
    split_mode: U8s
    record_size: I32s
    min_p2align: U8s  # the alignment of each atom is clamped to this range
    max_p2align: U8s
    is_literal: U8s  # atoms with equal bytes are merged
    output_section: I32s  # an index into `LinkContext.output_sections`


@cython.final
@cython.cclass
class Sections(Table):
    """The sections of the loaded objects, followed by the synthetic sections."""

    object: ObjectIds  # 0 for a synthetic section
    kind: SectionKindIds
    header_offset: I64s  # the offset of its section header in `Tables.data`
    input_address: I64s
    size: I64s
    data_offset: I64s  # the offset of its contents in `Tables.data`, or 0 for zero fill
    p2align: U8s
    has_literal_differences: U8s  # it has relocations that `parse.literal_differences` must examine
    first_atom: AtomIds
    atom_end: AtomIds


# Atoms.state
DEAD = 0
LIVE = 1
FOLDED = 2  # the atom's bytes are in `replacement`
COALESCED = 3  # a weak definition that `prevailing_symbol` overrides


@cython.final
@cython.cclass
class Atoms(Table):
    """The indivisible units of dead stripping and layout. An object's atoms are ordered by section and address."""

    section: SectionIds
    input_address: I64s
    data_offset: I64s  # the offset of its contents in `Tables.data`, or 0 for zero fill
    size: I64s
    p2align: U8s
    alignment_modulus: I32s  # the required remainder of the atom's address modulo 2 ** `p2align`
    state: U8s
    replacement: AtomIds  # the atom that holds the bytes of a FOLDED atom
    replacement_offset: I32s  # the offset of those bytes in `replacement`
    prevailing_symbol: SymbolIds  # the definition that overrides a COALESCED atom
    thunk_target: AtomIds  # the function that a thunk from --icf=safe_thunks jumps to
    first_symbol: SymbolIds
    first_reloc: RelocIds
    reloc_end: RelocIds
    first_unwind: UnwindIds
    output_section: I32s  # an index into `LinkContext.output_sections`
    output_offset: I64s  # the offset from the start of the atom's output section
    address: I64s

    def list_sparse_columns(self) -> tuple[str, ...]:
        return "alignment_modulus", "replacement_offset", "thunk_target"


# Relocs.indirection: whether a relocation refers to its referent directly, or through a stub or a GOT slot
DIRECT = 0
VIA_GOT = 1
VIA_STUB = 2
VIA_AUTH_GOT = 3  # only on arm64e
# The relocation scan replaces each of the following values with one of the first three.
STUB_IF_BOUND = 4  # VIA_STUB if dyld binds the referent, and otherwise DIRECT
GOT_IF_BOUND = 5  # VIA_GOT if dyld binds the referent or it is absolute, and otherwise DIRECT
TLV_GOT_IF_BOUND = 6  # like GOT_IF_BOUND, but the referent must be a thread-local variable
TO_COALESCED = 7  # direct, but the object referred to its own copy of a weak definition, which was coalesced


@cython.final
@cython.cclass
class Relocs(Table):
    """Relocations in the architecture-independent form of `arch.relocations`, sorted by offset within each atom."""

    offset: I32s  # the offset of the relocated field in its atom
    kind: U8s
    indirection: U8s
    referent: Referents
    addend: I64s  # added to the referent's address; for CONSTANT32 and X86_64_PATCH, the whole value of the field
    # How dyld signs a POINTER, as `arch.relocations` defines, or 0. It is always 0 without `Tables.signs_pointers`.
    signing: I32s

    def list_sparse_columns(self) -> tuple[str, ...]:
        return ("signing",)


@cython.final
@cython.cclass
class UnwindEntries(Table):
    """The unwind information of each function, merged from __compact_unwind and __eh_frame."""

    offset: I64s  # the offset of the function in its atom
    length: I64s
    encoding: U32s
    personality: SymbolIds
    lsda: AtomIds
    lsda_offset: I32s
    fde: AtomIds
    next_in_atom: UnwindIds  # the entries of an atom form a list in order of offset


@cython.cclass
class Tables:
    """All the tables of a link. A kernel class that derives from this one calls `share_tables` first."""

    data: Bytes  # the bytes of all inputs: see `input_space.py`
    cputype: i64
    word_size: i64  # the size of a pointer in bytes
    signs_pointers: bool  # the output is arm64e, and is for dyld or for another link
    objects: Objects
    input_symbols: InputSymbols
    symbols: Symbols
    section_kinds: SectionKinds
    sections: Sections
    atoms: Atoms
    relocs: Relocs
    unwind_entries: UnwindEntries

    def create_tables(self, data: Bytes, cputype: int, word_size: int, signs_pointers: bool) -> None:
        self.data, self.cputype, self.word_size, self.signs_pointers = data, cputype, word_size, signs_pointers
        self.objects, self.input_symbols, self.symbols = Objects(), InputSymbols(), Symbols()
        self.section_kinds, self.sections = SectionKinds(), Sections()
        self.atoms, self.relocs, self.unwind_entries = Atoms(), Relocs(), UnwindEntries()

    def share_tables(self, tables: Tables) -> None:
        for name in SHARED_FIELDS:
            setattr(self, name, getattr(tables, name))


SHARED_FIELDS = list(get_fields(Tables))
