"""Adds the signing that arm64e requires but objects do not state, and rejects pointers that dyld cannot sign."""

import cython

from probelink.columns.types import i64
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import S_THREAD_LOCAL_VARIABLES
from probelink.linker.arch.relocations import FUNCTION_POINTER_SIGNING, POINTER
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_section_type
from probelink.linker.model.ids import AtomId, RelocId, SymbolId
from probelink.linker.model.tables import ABSOLUTE, LIVE, NEEDS_BINDING, VIA_AUTH_GOT, VIA_GOT, Tables
from probelink.linker.optimize.eh_frame import is_eh_frame
lazy from probelink.linker.context import LinkContext

ATOMS_PER_TASK = 4096
TLV_DESCRIPTOR_SIZE = 24  # the accessor function, the key and the offset


@timed_pass
def complete_pointer_signing(ctx: LinkContext) -> None:
    """Sign the accessor of each thread-local descriptor, and make each CIE load its personality from __auth_got.

    As with ld64, an accessor is not signed in threaded binds. dyld replaces it before any call.
    """

    def process_range(first_atom: AtomId, end_atom: AtomId) -> None:
        signer = PointerSigner(ctx.tables, bool(ctx.options.chained_fixups))
        if signer.process_atoms(first_atom, end_atom):
            raise ProbelinkError(
                f"{ctx.format_relocation(signer.current_atom, signer.current_reloc)} is a signed pointer, "
                "but dyld cannot sign the address of an absolute symbol"
            )

    ctx.threads.run_ranges(process_range, 1, ctx.tables.atoms.count, ATOMS_PER_TASK)


@cython.final
@cython.cclass
class PointerSigner(Tables):
    signs_accessors: bool
    current_atom: AtomId
    current_reloc: RelocId

    def __init__(self, tables: Tables, signs_accessors: bool) -> None:
        self.share_tables(tables)
        self.signs_accessors = signs_accessors
        self.current_atom = self.current_reloc = 0

    def process_atoms(self, first_atom: AtomId, end_atom: AtomId) -> bool:
        """Return whether a pointer cannot be signed. `current_atom` and `current_reloc` then identify the first."""
        with cython.nogil:
            for atom in range(first_atom, end_atom):
                if self.atoms.state[atom] == LIVE:
                    for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                        self.process_reloc(atom, reloc)
        return self.current_reloc != 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def process_reloc(self, atom: AtomId, reloc: RelocId) -> None:
        if self.relocs.kind[reloc] != POINTER:
            if self.relocs.indirection[reloc] == VIA_GOT and is_eh_frame(self, self.atoms.section[atom]):
                self.relocs.indirection[reloc] = VIA_AUTH_GOT
        elif self.relocs.signing[reloc]:
            if not self.current_reloc and self.is_nonnull_constant(reloc):
                self.current_atom, self.current_reloc = atom, reloc
        elif self.signs_accessors and get_section_type(self, atom) == S_THREAD_LOCAL_VARIABLES:
            section_address: i64 = self.sections.input_address[self.atoms.section[atom]]
            offset: i64 = self.atoms.input_address[atom] - section_address + self.relocs.offset[reloc]
            if offset % TLV_DESCRIPTOR_SIZE == 0:
                self.relocs.signing[reloc] = FUNCTION_POINTER_SIGNING

    @cython.cfunc
    @cython.nogil
    def is_nonnull_constant(self, reloc: RelocId) -> bool:
        """Return whether `reloc` gets no fixup, although its value needs a signature. A null pointer has none."""
        symbol: SymbolId = max(self.relocs.referent[reloc], 0)
        if self.symbols.kind[symbol] != ABSOLUTE or self.symbols.flags[symbol] & NEEDS_BINDING:
            return False
        return self.symbols.offset[symbol] + self.relocs.addend[reloc] != 0
