"""Resolves the indirection of each live relocation, and rejects those that dyld could not fix up."""

import cython

from probelink.columns.types import U8s, i64
from probelink.errors import FormatError, ProbelinkError
from probelink.formats.macho.constants import (
    MH_EXECUTE,
    S_THREAD_LOCAL_REGULAR,
    S_THREAD_LOCAL_VARIABLES,
    S_THREAD_LOCAL_ZEROFILL,
    VM_PROT_WRITE,
)
from probelink.linker.arch.relocations import (
    NO_FIXUP,
    POINTER,
    TLV_OFFSET,
    get_branch_addend,
    is_absolute_kind,
)
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_referent_atom, get_section_type
from probelink.linker.model.ids import AtomId, Referent, RelocId, SymbolId
from probelink.linker.model.selection import create_mask
from probelink.linker.model.tables import (
    ABSOLUTE,
    DEFINED,
    DIRECT,
    GOT_IF_BOUND,
    IMPORTED,
    LIVE,
    NEEDS_BINDING,
    STUB_IF_BOUND,
    THREAD_LOCAL,
    TLV_GOT_IF_BOUND,
    TO_COALESCED,
    VIA_AUTH_GOT,
    VIA_GOT,
    VIA_STUB,
    Tables,
)
from probelink.linker.sections import get_segment_protections
lazy from probelink.linker.context import LinkContext

ATOMS_PER_TASK = 4096


@timed_pass
def scan_relocations(ctx: LinkContext) -> bool:
    """Make every live relocation's indirection final, and return whether the output is position independent.

    Also set `is_used`, `needs_got`, `needs_auth_got` and `needs_stub` for the referents of those relocations.
    """
    writable_sections = [
        section.index
        for section in ctx.output_sections
        if get_segment_protections(ctx, section.segment_name)[1] & VM_PROT_WRITE
    ]
    # Each task appends the first relocation in its range that disables PIE, if there is one.
    absolute_relocs: list[tuple[AtomId, RelocId]] = []

    def scan_range(first_atom: AtomId, end_atom: AtomId) -> None:
        scanner = RelocationScanner(ctx, create_mask(writable_sections, len(ctx.output_sections)))
        try:
            scanner.scan_atoms(first_atom, end_atom)
        except FormatError as error:
            subject = ctx.format_relocation(scanner.current_atom, scanner.current_reloc)
            raise ProbelinkError(f"{subject} {error}") from None
        if scanner.first_absolute_atom:
            absolute_relocs.append((scanner.first_absolute_atom, scanner.first_absolute_reloc))

    ctx.threads.run_ranges(scan_range, 1, ctx.tables.atoms.count, ATOMS_PER_TASK)
    if absolute_relocs:
        subject = ctx.format_relocation(*min(absolute_relocs))
        ctx.warn(f"linking with -no_pie: {subject} is an absolute address; compile with -fPIC")
    return ctx.options.pie and not absolute_relocs


def can_disable_pie(ctx: LinkContext) -> bool:
    """Return whether an absolute address disables position independence, as in ld64, instead of being an error."""
    options = ctx.options
    requires_pie = ctx.target.requires_pie or options.chained_fixups or options.requests_pie
    return options.filetype == MH_EXECUTE and not requires_pie


@cython.final
@cython.cclass
class RelocationScanner(Tables):
    """Scans a range of atoms. After a FormatError, `current_atom` and `current_reloc` identify the relocation."""

    is_writable: U8s  # indexed by output section
    is_pie: bool
    allows_text_relocations: bool
    can_disable_pie: bool
    first_absolute_atom: AtomId  # the atom of the first relocation that disables PIE, or 0 if there is none
    first_absolute_reloc: RelocId
    current_atom: AtomId
    current_reloc: RelocId

    def __init__(self, ctx: LinkContext, is_writable: U8s) -> None:
        self.share_tables(ctx.tables)
        self.is_writable = is_writable
        self.is_pie = ctx.options.pie
        self.allows_text_relocations = ctx.options.read_only_relocs != "error"
        self.can_disable_pie = can_disable_pie(ctx)
        self.first_absolute_atom = self.first_absolute_reloc = 0

    def scan_atoms(self, first_atom: AtomId, end_atom: AtomId) -> None:
        with cython.nogil:
            for atom in range(first_atom, end_atom):
                if self.atoms.state[atom] == LIVE:
                    self.current_atom = atom
                    for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                        self.current_reloc = reloc
                        self.scan_reloc(reloc, self.relocs.referent[reloc])

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def scan_reloc(self, reloc: RelocId, referent: Referent) -> None:
        symbol: SymbolId = max(referent, 0)
        needs_binding: bool = self.symbols.flags[symbol] & NEEDS_BINDING != 0
        indirection: i64 = self.relocs.indirection[reloc]
        # Each flag is tested before it is set, so that threads do not write to shared cache lines repeatedly.
        if needs_binding and not self.symbols.is_used[symbol]:
            self.symbols.is_used[symbol] = True
        if indirection == STUB_IF_BOUND:
            indirection = VIA_STUB if needs_binding and self.can_use_stub(reloc, symbol) else DIRECT
        elif indirection in (GOT_IF_BOUND, TLV_GOT_IF_BOUND):
            self.check_thread_local(symbol, indirection == TLV_GOT_IF_BOUND)
            indirection = VIA_GOT if needs_binding or self.symbols.kind[symbol] == ABSOLUTE else DIRECT
        elif indirection in (DIRECT, TO_COALESCED):
            indirection = DIRECT
            self.scan_direct_reloc(reloc, referent, needs_binding)
        self.relocs.indirection[reloc] = indirection
        if indirection == VIA_STUB and not self.symbols.needs_stub[symbol]:
            self.symbols.needs_stub[symbol] = True
        elif indirection == VIA_GOT and not self.symbols.needs_got[symbol]:
            self.symbols.needs_got[symbol] = True
        elif indirection == VIA_AUTH_GOT:
            self.symbols.needs_auth_got[symbol] = True

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def can_use_stub(self, reloc: RelocId, symbol: SymbolId) -> bool:
        """Return whether `reloc` branches to the start of `symbol`. Raise FormatError for an offset into an import."""
        symbol_offset: i64 = self.relocs.addend[reloc] - get_branch_addend(self.relocs.kind[reloc])
        if symbol_offset and self.symbols.kind[symbol] == IMPORTED:
            raise_branch_with_addend(symbol_offset)
        return symbol_offset == 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def check_thread_local(self, symbol: SymbolId, is_tlv_reloc: bool) -> None:
        """Raise FormatError if the definition of `symbol` is known and its TLV status differs from `is_tlv_reloc`."""
        if self.symbols.kind[symbol] == DEFINED:
            is_thread_local: bool = get_section_type(self, self.symbols.atom[symbol]) == S_THREAD_LOCAL_VARIABLES
        elif (
            self.symbols.kind[symbol] == IMPORTED and self.input_symbols.dylib_index[self.symbols.input_symbol[symbol]]
        ):
            is_thread_local = self.symbols.flags[symbol] & THREAD_LOCAL != 0
        else:
            return
        if is_thread_local != is_tlv_reloc:
            raise_thread_local_mismatch(is_tlv_reloc)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def scan_direct_reloc(self, reloc: RelocId, referent: Referent, needs_binding: bool) -> None:
        kind: i64 = self.relocs.kind[reloc]
        if kind == POINTER:
            self.scan_pointer(reloc, referent, needs_binding)
        elif needs_binding and kind != NO_FIXUP and self.symbols.kind[referent] == IMPORTED:
            raise FormatError(
                "requires a link-time address, but the symbol is imported; check whether it is declared hidden"
            )
        elif is_absolute_kind(kind) and self.needs_rebase(referent):
            self.disable_pie()

    @cython.cfunc
    @cython.nogil
    def disable_pie(self) -> None:
        if not self.can_disable_pie:
            raise FormatError("is an absolute address in a position-independent image; compile with -fPIC")
        if not self.first_absolute_atom:
            self.first_absolute_atom, self.first_absolute_reloc = self.current_atom, self.current_reloc

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def needs_rebase(self, referent: Referent) -> bool:
        """Return whether the address of `referent` depends on the image's slide."""
        return self.is_pie and get_referent_atom(self, referent) != 0

    @cython.cfunc
    @cython.nogil
    def scan_pointer(self, reloc: RelocId, referent: Referent, needs_binding: bool) -> None:
        """Convert a pointer to an offset if its section requires one. Otherwise check that dyld can write to it."""
        atom: AtomId = self.current_atom
        section_type: i64 = get_section_type(self, atom)
        if section_type == S_THREAD_LOCAL_VARIABLES:
            referent_section_type: i64 = get_section_type(self, get_referent_atom(self, referent))
            if referent_section_type in (S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_ZEROFILL):
                self.relocs.kind[reloc] = TLV_OFFSET
        elif (
            not self.is_writable[self.atoms.output_section[atom]]
            and (needs_binding or self.needs_rebase(referent))
            and not self.allows_text_relocations
        ):
            if needs_binding or not self.can_disable_pie:
                raise FormatError("requires a dyld fixup in a read-only segment")
            self.disable_pie()


@cython.cfunc
@cython.nogil
def raise_branch_with_addend(addend: i64) -> None:
    raise FormatError(f"is a branch with addend {addend} to an imported symbol, but a stub requires addend 0")


@cython.cfunc
@cython.nogil
def raise_thread_local_mismatch(is_tlv_reloc: bool) -> None:
    if is_tlv_reloc:
        raise FormatError("is a TLV access, but the symbol is not thread-local")
    raise FormatError("is a non-TLV access, but the symbol is thread-local")
