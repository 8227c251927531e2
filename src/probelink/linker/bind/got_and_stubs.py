"""Creates the GOT and the stubs, and for lazy binding the lazy pointers and the stub helper."""

import cython

from probelink.columns.arrays import allocate_i32s, allocate_u8s, pack_i32s
from probelink.columns.types import U8s, i64
from probelink.formats.macho import constants as macho
from probelink.linker.arch.relocations import CONSTANT32, NO_FIXUP, POINTER
from probelink.linker.arch.targets import Template
from probelink.linker.context import timed_pass
from probelink.linker.model.accessors import get_function_slot, request_function_slot
from probelink.linker.model.ids import AtomId, AtomIds, Referents, SymbolId, SymbolIds
from probelink.linker.model.selection import find_nonzero_rows
from probelink.linker.model.tables import (
    DIRECT,
    IMPORTED,
    NEEDS_BINDING,
    PLACEHOLDER,
    STRONG_REFERENCE,
    WEAK_DEFINITION,
    Tables,
)
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section, get_or_create_output_section
from probelink.linker.synthetic import add_atom_with_data, add_local_symbol, instantiate_template, make_atom_referents
lazy from probelink.linker.context import LinkContext

DYLD_PRIVATE_NAME = b"__dyld_private"


class LazyBindings:
    def __init__(self, pointers: range, offset_relocs: range) -> None:
        self.pointers = pointers  # the atoms of the lazy pointers
        # For each lazy pointer, the stub helper relocation that holds the offset of its bind opcodes.
        self.offset_relocs = offset_relocs


@timed_pass
def create_got_and_stubs(ctx: LinkContext, entry_symbol: SymbolId) -> LazyBindings:
    """Create the slots and the stubs that `needs_got`, `needs_auth_got` and `needs_stub` request."""
    tables, options = ctx.tables, ctx.options
    stub_binder = ctx.intern_symbol("dyld_stub_binder")
    may_be_undefined = options.undefined_policy != "error" or "dyld_stub_binder" in options.allowed_undefined_symbols
    if may_be_undefined and tables.symbols.kind[stub_binder] == PLACEHOLDER:
        tables.symbols.kind[stub_binder] = IMPORTED  # like any other undefined symbol, it is left to dynamic lookup
    has_stub_binder = tables.symbols.kind[stub_binder] == IMPORTED
    requests_lazy_binding = not (options.chained_fixups or options.bind_at_load or tables.signs_pointers)
    if tables.symbols.kind[entry_symbol] == IMPORTED:
        tables.symbols.needs_stub[entry_symbol] = True
    stub_symbols = find_nonzero_rows(tables.symbols.needs_stub, tables.symbols.count)
    if len(stub_symbols) and options.uses_dyld and requests_lazy_binding and not has_stub_binder:
        ctx.warn("functions are bound at launch, because no library exports dyld_stub_binder; link with -lSystem")
    lazy_symbols = select_lazy_symbols(tables, stub_symbols, requests_lazy_binding and has_stub_binder)
    if len(lazy_symbols):
        tables.symbols.flags[stub_binder] |= STRONG_REFERENCE | NEEDS_BINDING
        tables.symbols.needs_got[stub_binder] = tables.symbols.is_used[stub_binder] = True
    create_got(ctx)
    if ctx.target.has_pointer_authentication:
        create_auth_got(ctx)
    lazy_bindings = create_lazy_pointers(ctx, lazy_symbols, stub_binder)
    create_stubs(
        ctx, stub_symbols, list_stub_pointers(tables, stub_symbols, lazy_symbols, lazy_bindings.pointers.start)
    )
    return lazy_bindings


def select_lazy_symbols(tables: Tables, stub_symbols: SymbolIds, can_bind_lazily: bool) -> SymbolIds:
    """Return the `stub_symbols` that are bound lazily, and request GOT slots for the others, such as weak ones."""
    is_lazy: U8s = allocate_u8s(tables.symbols.count if can_bind_lazily else 0)
    with cython.nogil:
        for index in range(len(stub_symbols)):
            symbol: SymbolId = stub_symbols[index]
            if can_bind_lazily and not tables.symbols.flags[symbol] & WEAK_DEFINITION:
                is_lazy[symbol] = True
            else:
                request_function_slot(tables, symbol)
    return find_nonzero_rows(is_lazy, len(is_lazy))


def create_got(ctx: LinkContext) -> None:
    got_symbols = find_nonzero_rows(ctx.tables.symbols.needs_got, ctx.tables.symbols.count)
    if len(got_symbols):
        section = add_synthetic_section(ctx, "__DATA", ctx.target.got_section_name, macho.S_NON_LAZY_SYMBOL_POINTERS)
        got_atoms = instantiate_template(ctx, section, ctx.target.pointer_template, got_symbols)
        assign_consecutive_atoms(ctx.tables.symbols.got_atom, got_symbols, got_atoms.start)
        output_section = ctx.output_sections[ctx.tables.atoms.output_section[got_atoms.start]]
        if output_section.type != macho.S_NON_LAZY_SYMBOL_POINTERS:
            name = f"{output_section.segment_name},{output_section.name}"
            ctx.warn(f"an input section has the name of the GOT, {name}, so the GOT has no indirect symbols")


def create_auth_got(ctx: LinkContext) -> None:
    tables: Tables = ctx.tables
    is_requested: U8s = allocate_u8s(tables.symbols.count)
    for symbol in range(1, tables.symbols.count):
        is_requested[symbol] = tables.symbols.needs_auth_got[symbol]
    if len(symbols := find_nonzero_rows(is_requested, len(is_requested))):
        section = add_synthetic_section(ctx, "__DATA", "__auth_got", macho.S_NON_LAZY_SYMBOL_POINTERS)
        slots = instantiate_template(ctx, section, ctx.target.stub_pointer_template, symbols)
        assign_consecutive_atoms(tables.symbols.auth_got_atom, symbols, slots.start)


def create_stubs(ctx: LinkContext, stub_symbols: SymbolIds, pointers: Referents) -> None:
    """Create a stub for each of `stub_symbols`, which jumps through the corresponding element of `pointers`."""
    if len(stub_symbols):
        name, flags = ctx.target.stub_section_name, macho.S_SYMBOL_STUBS | CODE_FLAGS
        section = add_synthetic_section(ctx, "__TEXT", name, flags)
        stub_atoms = instantiate_template(ctx, section, ctx.target.stub_template, pointers)
        assign_consecutive_atoms(ctx.tables.symbols.stub_atom, stub_symbols, stub_atoms.start)
        get_or_create_output_section(ctx, "__TEXT", name, flags).stub_size = len(ctx.target.stub_template.code)


def assign_consecutive_atoms(atom_column: AtomIds, symbols: SymbolIds, first_atom: AtomId) -> None:
    for index in range(len(symbols)):
        atom_column[symbols[index]] = first_atom + index


def list_stub_pointers(
    tables: Tables, stub_symbols: SymbolIds, lazy_symbols: SymbolIds, first_lazy_pointer: AtomId
) -> Referents:
    """Return the lazy pointer or GOT slot of each of `stub_symbols`, of which `lazy_symbols` is a subsequence."""
    pointers: Referents = allocate_i32s(len(stub_symbols))
    lazy_index: i64 = 0
    for index in range(len(stub_symbols)):
        if lazy_index < len(lazy_symbols) and lazy_symbols[lazy_index] == stub_symbols[index]:
            pointers[index] = -(first_lazy_pointer + lazy_index)
            lazy_index += 1
        else:
            pointers[index] = -get_function_slot(tables, stub_symbols[index])
    return pointers


def create_lazy_pointers(ctx: LinkContext, lazy_symbols: SymbolIds, stub_binder: SymbolId) -> LazyBindings:
    """Create a pointer for each of `lazy_symbols`. Its initial value is a stub helper entry, which calls dyld."""
    target, symbol_count = ctx.target, len(lazy_symbols)
    if not symbol_count:
        return LazyBindings(range(0), range(0))
    entries = create_stub_helper(ctx, symbol_count, stub_binder)
    entry_kinds = [kind for _, kind, *_ in target.helper_entry_template.relocs]
    first_offset_reloc = ctx.tables.atoms.first_reloc[entries.start] + entry_kinds.index(CONSTANT32)
    offset_relocs = range(first_offset_reloc, first_offset_reloc + symbol_count * len(entry_kinds), len(entry_kinds))
    # The NO_FIXUP relocation records the symbol that the pointer is bound to.
    template = Template(
        bytes(target.word_size), target.word_p2align, (0, NO_FIXUP, DIRECT, 0, 0), (0, POINTER, DIRECT, 1, 0)
    )
    section = add_synthetic_section(ctx, "__DATA", "__la_symbol_ptr", macho.S_LAZY_SYMBOL_POINTERS)
    initial_values = make_atom_referents(entries.start, symbol_count)
    return LazyBindings(instantiate_template(ctx, section, template, lazy_symbols, initial_values), offset_relocs)


def create_stub_helper(ctx: LinkContext, entry_count: int, stub_binder: SymbolId) -> range:
    """Create `__dyld_private`, the stub helper's header and `entry_count` entries. Return the atoms of the entries."""
    target = ctx.target
    data_section = add_synthetic_section(ctx, "__DATA", "__data", macho.S_REGULAR)
    dyld_private = add_atom_with_data(ctx, data_section, bytes(target.word_size), target.word_p2align)
    add_local_symbol(ctx.tables, dyld_private, ctx.input_space.add_bytes(DYLD_PRIVATE_NAME), len(DYLD_PRIVATE_NAME), 0)
    section = add_synthetic_section(ctx, "__TEXT", "__stub_helper", CODE_FLAGS)
    header_operands = make_atom_referents(dyld_private, 1), pack_i32s([stub_binder])
    header = instantiate_template(ctx, section, target.helper_header_template, *header_operands).start
    return instantiate_template(ctx, section, target.helper_entry_template, make_atom_referents(header, entry_count, 0))
