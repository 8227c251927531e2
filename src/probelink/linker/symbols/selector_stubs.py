"""Defines the selector stubs, which load a selector and possibly a class, and jump to `_objc_msgSend`."""

import os

import cython

from probelink.columns.arrays import pack_i32s
from probelink.columns.types import i64
from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import S_CSTRING_LITERALS, S_LITERAL_POINTERS
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.load.selector_stubs import MESSAGE_FUNCTION, SELECTOR_STUB_PREFIX, parse_class_stub_name
from probelink.linker.model.ids import AtomId, Referents, SymbolId, SymbolIds
from probelink.linker.model.tables import PRIVATE_EXTERN, Tables
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section
from probelink.linker.synthetic import add_atoms, define_symbol_at_atom, instantiate_template, make_atom_referents
lazy from probelink.linker.arch.class_stubs import create_class_stub
lazy from probelink.linker.arch.targets import Template


@timed_pass
def create_selector_stubs(ctx: LinkContext, stub_symbols: list[SymbolId]) -> None:
    """Define each of `stub_symbols` whose name is that of a selector stub or a class stub."""
    selectors, class_messages = {}, {}
    for symbol in stub_symbols:
        name = ctx.get_symbol_name(symbol)
        if name.startswith(SELECTOR_STUB_PREFIX):
            selectors[symbol] = name.removeprefix(SELECTOR_STUB_PREFIX)
        elif operands := parse_class_stub_name(name):
            class_messages[symbol] = operands
    if not (template := ctx.target.objc_stub_templates.get(ctx.options.objc_stubs)):
        raise ProbelinkError(
            f"{ctx.get_symbol_name(stub_symbols[0])}: selector stubs are not supported on {ctx.target.name}"
        )
    if selectors:
        add_stubs(ctx, template, selectors, [])
    if class_messages:
        classes = pack_i32s(ctx.intern_symbols([class_name for _, class_name in class_messages.values()]))
        selectors = {symbol: selector for symbol, (selector, _) in class_messages.items()}
        add_stubs(ctx, create_class_stub(ctx.target, template), selectors, [classes])


def add_stubs(
    ctx: LinkContext, template: Template, selectors: dict[SymbolId, str], other_operands: list[Referents]
) -> None:
    """Add a stub, a selector reference and a selector string for each symbol. Later passes merge duplicates."""
    tables: Tables = ctx.tables
    symbols: SymbolIds = pack_i32s(list(selectors))
    stub_count = len(selectors)
    section = add_synthetic_section(ctx, "__TEXT", "__objc_methname", S_CSTRING_LITERALS)
    strings = add_atoms(tables, section, stub_count, 0, 0, 0)
    strings_offset = ctx.input_space.add_bytes(os.fsencode("\0".join([*selectors.values(), ""])))
    set_consecutive_strings(tables, strings.start, strings.stop, strings_offset)
    # Unlike the compiler's section, this one lacks S_ATTR_NO_DEAD_STRIP, so a reference is live only if its stub is.
    section = add_synthetic_section(ctx, "__DATA", "__objc_selrefs", S_LITERAL_POINTERS)
    references = instantiate_template(
        ctx, section, ctx.target.pointer_template, make_atom_referents(strings.start, stub_count)
    )
    callees = pack_i32s([ctx.intern_symbol(MESSAGE_FUNCTION)] * stub_count)
    operands = [make_atom_referents(references.start, stub_count), callees, *other_operands]
    section = add_synthetic_section(ctx, "__TEXT", "__objc_stubs", CODE_FLAGS)
    first_stub: AtomId = instantiate_template(ctx, section, template, *operands).start
    for index in range(len(symbols)):
        define_symbol_at_atom(tables, symbols[index], first_stub + index, PRIVATE_EXTERN)


@cython.cfunc
def set_consecutive_strings(tables: Tables, first_atom: AtomId, atom_end: AtomId, data_offset: i64) -> None:
    """Set the contents of the atoms from `first_atom` to the NUL-terminated strings that start at `data_offset`."""
    for atom in range(first_atom, atom_end):
        size: i64 = 1
        while tables.data[data_offset + size - 1]:
            size += 1
        tables.atoms.data_offset[atom], tables.atoms.size[atom] = data_offset, size
        data_offset += size
