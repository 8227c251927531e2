"""Creates the flag and the activator of each deferred dylib, and the slots of each lazy dylib."""

import os

from probelink.columns.arrays import pack_i32s
from probelink.columns.types import MASK32
from probelink.errors import ProbelinkError
from probelink.formats.macho import fixup_constants as chains
from probelink.formats.macho.constants import S_CSTRING_LITERALS, S_REGULAR
from probelink.formats.macho.lazy_load import FLAG_SIZE, LazyLoadInfo, encode_bind_chain, encode_lazy_load_info
from probelink.linker.arch.relocations import AUTH_GOT_SIGNING, AUTHENTICATED_FLAG, SIGNING_FIELDS_MASK, SIGNING_SHIFT
from probelink.linker.load.deferred_dylibs import ACTIVATION_FUNCTIONS
from probelink.linker.model.files import DELAYED, LAZY_LOADED
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section
from probelink.linker.synthetic import add_atom_with_data, add_atoms, add_local_symbol, instantiate_template
lazy from probelink.linker.arch.deferred.interface import DeferredCode
lazy from probelink.linker.arch.targets import Target, Template
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.ids import AtomId, Referent, SectionId, SymbolId

FLAG_P2ALIGN = 2
SIGNED_BIND_FIELDS = AUTHENTICATED_FLAG | (AUTH_GOT_SIGNING & SIGNING_FIELDS_MASK) << SIGNING_SHIFT

type Slot = tuple[SymbolId, bool]  # an import, and whether its pointer is signed


def add_atom_name(ctx: LinkContext, atom: AtomId, name: str) -> AtomId:
    """Define a local symbol at `atom`, for debuggers and crash reports, and return `atom`."""
    encoded_name = os.fsencode(name)
    add_local_symbol(ctx.tables, atom, ctx.input_space.add_bytes(encoded_name + b"\0"), len(encoded_name), 0)
    return atom


def add_code(ctx: LinkContext, section: SectionId, name: str, template: Template, *operands: Referent) -> AtomId:
    atoms = instantiate_template(ctx, section, template, *(pack_i32s([operand]) for operand in operands))
    return add_atom_name(ctx, atoms.start, name)


def add_flag(ctx: LinkContext, name: str) -> AtomId:
    section = add_synthetic_section(ctx, "__DATA", "__data", S_REGULAR)
    return add_atom_name(ctx, add_atom_with_data(ctx, section, bytes(FLAG_SIZE), FLAG_P2ALIGN), name)


def select_pointer_format(target: Target) -> int:
    if target.has_pointer_authentication:
        return chains.DYLD_CHAINED_PTR_ARM64E_USERLAND24
    return chains.DYLD_CHAINED_PTR_64_OFFSET if target.word_size == 8 else chains.DYLD_CHAINED_PTR_32


class DelayedActivation:
    """The atoms that run the initializers of the dylib `install_name`."""

    stub_section_name, stub_suffix = "__delay_stubs", "$delayInitStub"

    def __init__(self, ctx: LinkContext, code: DeferredCode, install_name: str) -> None:
        base_name = os.path.basename(install_name)
        self.flag = add_flag(ctx, f"_dlopenHelperFlag${base_name}")
        section = add_synthetic_section(ctx, "__TEXT", "__cstring", S_CSTRING_LITERALS)
        path = add_atom_with_data(ctx, section, os.fsencode(install_name) + b"\0")
        section = add_synthetic_section(ctx, "__TEXT", "__delay_helper", CODE_FLAGS)
        operands = ctx.intern_symbol(ACTIVATION_FUNCTIONS[DELAYED]), -self.flag, -path
        template = code.create_activator(is_lazy=False)
        self.activator = add_code(ctx, section, f"_dlopenHelper${base_name}", template, *operands)


class LazyActivation:
    """The atoms that load the dylib `install_name` and bind `slots`."""

    stub_section_name, stub_suffix = "__lazy_helpers", "$lazyLoadStub"

    def __init__(
        self, ctx: LinkContext, code: DeferredCode, install_name: str, slots: list[Slot], *, is_weak: bool
    ) -> None:
        base_name = os.path.basename(install_name) + "$weak" * is_weak
        self.flag = add_flag(ctx, f"_lazyLoadFlag${base_name}")
        header = add_atoms(ctx.tables, ctx.tables.sections.extend(1), 1, 0, 0, 0).start  # it is in the null section
        section = add_synthetic_section(ctx, "__TEXT", self.stub_section_name, CODE_FLAGS)
        operands = ctx.intern_symbol(ACTIVATION_FUNCTIONS[LAZY_LOADED]), -self.flag, -header
        template = code.create_activator(is_lazy=True)
        self.activator = add_code(ctx, section, f"_lazyLoadHelper${base_name}", template, *operands)

        import_indexes = {symbol: index for index, symbol in enumerate(dict.fromkeys(symbol for symbol, _ in slots))}
        names = list(map(ctx.get_symbol_name, import_indexes))
        self.info = LazyLoadInfo(install_name, names, select_pointer_format(ctx.target), is_weak=is_weak)
        self.slot_offsets = {slot: index * ctx.target.word_size for index, slot in enumerate(slots)}
        binds = [import_indexes[symbol] | SIGNED_BIND_FIELDS * is_signed for symbol, is_signed in slots]
        section = add_synthetic_section(ctx, "__DATA", "__lazy_load_got", S_REGULAR)
        # The slots are one atom, so that no ordering option can break their chain.
        chain = encode_bind_chain(self.info.pointer_format, binds)
        self.slots = add_atom_with_data(ctx, section, chain, ctx.target.word_p2align)
        add_atom_name(ctx, self.slots, f"_lazyGOT${base_name}")

    def encode_record(self, ctx: LinkContext) -> bytes:
        """Return the data of the dylib's LC_LAZY_LOAD_DYLIB_INFO. The atoms must have their addresses."""
        addresses, image_base = ctx.tables.atoms.address, ctx.header_section.address
        offsets = [addresses[atom] - image_base for atom in (self.flag, self.slots)]
        if not all(0 <= offset <= MASK32 for offset in offsets):
            raise ProbelinkError(
                f"{self.info.install_name} cannot be loaded lazily: its flag and slots have the image offsets "
                f"{offsets[0]:#x} and {offsets[1]:#x}, but LC_LAZY_LOAD_DYLIB_INFO has unsigned 32-bit fields"
            )
        return encode_lazy_load_info(self.info, *offsets)
