"""Copies atoms into the output image and applies their relocations."""

import cython

from probelink.columns.types import MASK32, U8s, i64
from probelink.columns.unaligned import copy_bytes, store32, store64, store_word
from probelink.errors import FormatError
from probelink.linker.arch.instruction_relocations import (
    apply_instruction_relocation,
    is_instruction_difference,
    is_instruction_kind,
)
from probelink.linker.arch.relocations import (
    ABSOLUTE32,
    CIE_POINTER,
    CONSTANT32,
    DIFFERENCE32,
    DIFFERENCE64,
    IMAGE_OFFSET32,
    PC_RELATIVE32,
    PC_RELATIVE64,
    POINTER,
    TLV_OFFSET,
    check_signed_range,
)
from probelink.linker.model.accessors import get_direct_referent, get_referent_address
from probelink.linker.model.ids import AtomId, AtomIds, RelocId
from probelink.linker.model.tables import Tables

INT32_MIN = -0x8000_0000


@cython.final
@cython.cclass
class AtomWriter(Tables):
    """Writes atoms to `image`. After a FormatError, `current_atom` and `current_reloc` identify the relocation."""

    image: U8s
    image_base: i64  # the address of the Mach-O header
    thread_local_base: i64  # the address of the thread-local data
    current_atom: AtomId
    current_reloc: RelocId

    def __init__(self, tables: Tables, image: U8s, image_base: i64, thread_local_base: i64) -> None:
        self.share_tables(tables)
        self.image, self.image_base, self.thread_local_base = image, image_base, thread_local_base

    def write_atoms(self, atoms: AtomIds, slide: i64) -> None:
        """Write and relocate each of `atoms`. Its offset in the image is its address plus `slide`."""
        with cython.nogil:
            for index in range(len(atoms)):
                atom: AtomId = atoms[index]
                address: i64 = self.atoms.address[atom]
                if self.atoms.data_offset[atom]:
                    copy_bytes(
                        self.image, address + slide, self.data, self.atoms.data_offset[atom], self.atoms.size[atom]
                    )
                self.current_atom = atom
                for reloc in range(self.atoms.first_reloc[atom], self.atoms.reloc_end[atom]):
                    self.current_reloc = reloc
                    self.apply_reloc(reloc, address + self.relocs.offset[reloc], slide)

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def compute_value(self, reloc: RelocId) -> i64:
        """Return the address of the referent, stub or GOT slot of `reloc`, plus its addend."""
        return get_referent_address(self, get_direct_referent(self, reloc)) + self.relocs.addend[reloc]

    @cython.cfunc
    @cython.inline
    @cython.nogil
    def apply_reloc(self, reloc: RelocId, address: i64, slide: i64) -> None:
        """Apply `reloc`, whose field is at the virtual `address`."""
        kind: i64 = self.relocs.kind[reloc]
        value: i64 = self.compute_value(reloc)
        offset: i64 = address + slide
        if is_instruction_kind(kind):
            if is_instruction_difference(kind):
                value -= self.compute_value(reloc + 1)
            apply_instruction_relocation(self.image, offset, kind, self.relocs.indirection[reloc], value, address)
        elif kind == POINTER:
            store_word(self.image, offset, self.word_size, value)
        else:
            self.apply_data_reloc(reloc, offset, value, address)

    @cython.cfunc
    @cython.nogil
    def apply_data_reloc(self, reloc: RelocId, offset: i64, value: i64, address: i64) -> None:
        """Apply an architecture-independent `reloc` to the field at `offset`. NO_FIXUP and SUBTRAHEND write nothing."""
        kind: i64 = self.relocs.kind[reloc]
        if kind in (PC_RELATIVE32, DIFFERENCE32):
            value -= address if kind == PC_RELATIVE32 else self.compute_value(reloc + 1)
            store32(self.image, offset, check_signed_range(value, 32) if self.word_size == 8 else value)
        elif kind in (PC_RELATIVE64, DIFFERENCE64):
            value -= address if kind == PC_RELATIVE64 else self.compute_value(reloc + 1)
            store64(self.image, offset, value)
        elif kind in (ABSOLUTE32, IMAGE_OFFSET32):
            if kind == IMAGE_OFFSET32:
                value -= self.image_base
            if not INT32_MIN <= value <= MASK32:
                raise_overflow32(value)
            store32(self.image, offset, value)
        elif kind == TLV_OFFSET:
            store_word(self.image, offset, self.word_size, value - self.thread_local_base)
        elif kind in (CIE_POINTER, CONSTANT32):
            store32(self.image, offset, address - value if kind == CIE_POINTER else self.relocs.addend[reloc])


@cython.cfunc
@cython.nogil
def raise_overflow32(value: i64) -> None:
    raise FormatError(f"is out of range: the value {value:#x} does not fit in a 32-bit field")
