"""Finds the references to the imports from deferred dylibs, and reports those that cannot activate their dylib."""

from probelink.columns.arrays import pack_i32s
from probelink.formats.macho.constants import S_ATTR_INSTRUCTIONS
from probelink.linker.arch.relocations import NO_FIXUP, POINTER, X86_64_BRANCH, X86_64_BRANCH_ADDEND
from probelink.linker.bind.initializer_slots import find_slot_references
from probelink.linker.load.deferred_dylibs import DEFERRAL_DESCRIPTIONS
from probelink.linker.model.selection import find_references, select_sections, select_symbols
from probelink.linker.model.tables import (
    ALIAS,
    DEAD,
    DIRECT,
    FOLDED,
    GOT_IF_BOUND,
    IMPORTED,
    LIVE,
    REEXPORTED,
    STUB_IF_BOUND,
    THREAD_LOCAL,
    TLV_GOT_IF_BOUND,
    VIA_AUTH_GOT,
    VIA_GOT,
)
from probelink.linker.sections import find_section_kinds
lazy from probelink.linker.arch.deferred.interface import DeferredCode
lazy from probelink.linker.context import LinkContext
lazy from probelink.linker.model.files import Dylib
lazy from probelink.linker.model.ids import AtomId, RelocId, SymbolId

type Reference = tuple[AtomId, RelocId]


def find_deferred_references(
    ctx: LinkContext, code: DeferredCode, imports: dict[SymbolId, Dylib]
) -> tuple[list[Reference], list[Reference]]:
    """Return the calls of `imports` and the references to their GOT slots. Any other reference is an error."""
    convert_class_references(ctx, code, imports)
    calls, slot_references, unsupported_references = [], [], []
    for reference in find_references(ctx.tables, imports):
        if is_call(ctx, code, reference[1]):
            calls.append(reference)
        elif is_slot_reference(ctx, code, *reference):
            slot_references.append(reference)
        elif ctx.tables.relocs.kind[reference[1]] != NO_FIXUP:
            unsupported_references.append(reference)

    def format_message(index: int) -> str:
        atom, reloc = unsupported_references[index]
        consequence = format_consequence(imports[ctx.tables.relocs.referent[reloc]])
        return f"{ctx.format_relocation(atom, reloc)} is neither a call nor a GOT load, {consequence}"

    ctx.report_errors(range(len(unsupported_references)), format_message)
    return calls, slot_references


def format_consequence(dylib: Dylib) -> str:
    return f"so {dylib.install_name} cannot be {DEFERRAL_DESCRIPTIONS[dylib.deferral]}"


def is_call(ctx: LinkContext, code: DeferredCode, reloc: RelocId) -> bool:
    relocs = ctx.tables.relocs
    addend = X86_64_BRANCH_ADDEND if code.branch_kind == X86_64_BRANCH else 0
    return (relocs.kind[reloc], relocs.indirection[reloc], relocs.addend[reloc]) == (
        code.branch_kind,
        STUB_IF_BOUND,
        addend,
    )


def is_address_instruction(ctx: LinkContext, code: DeferredCode, atom: AtomId, reloc: RelocId) -> bool:
    tables = ctx.tables
    section_flags = tables.section_kinds.flags[tables.sections.kind[tables.atoms.section[atom]]]
    return bool(section_flags & S_ATTR_INSTRUCTIONS) and tables.relocs.kind[reloc] in code.slot_kinds


def is_slot_reference(ctx: LinkContext, code: DeferredCode, atom: AtomId, reloc: RelocId) -> bool:
    relocs = ctx.tables.relocs
    is_thread_local = ctx.tables.symbols.flags[relocs.referent[reloc]] & THREAD_LOCAL
    indirections = (TLV_GOT_IF_BOUND,) if is_thread_local else (GOT_IF_BOUND, VIA_GOT, VIA_AUTH_GOT)
    return relocs.indirection[reloc] in indirections and is_address_instruction(ctx, code, atom, reloc)


def convert_class_references(ctx: LinkContext, code: DeferredCode, imports: dict[SymbolId, Dylib]) -> None:
    """Replace the __objc_classrefs slots of the classes in `imports` with GOT slots, which the runtime does not read.

    A slot that data refers to stays live, and is then reported.
    """
    tables, relocs = ctx.tables, ctx.tables.relocs
    classes = find_class_slots(ctx, imports)
    retained_slots = set()
    for atom, reloc in find_slot_references(ctx, pack_i32s(list(classes))) if classes else ():
        referent = relocs.referent[reloc]
        slot = -referent if referent < 0 else tables.symbols.atom[referent]
        if relocs.indirection[reloc] == DIRECT and is_address_instruction(ctx, code, atom, reloc):
            relocs.addend[reloc] += tables.symbols.offset[max(referent, 0)]
            relocs.referent[reloc], relocs.indirection[reloc] = classes[slot], VIA_GOT
        else:
            retained_slots.add(slot)
    for slot in classes:
        tables.atoms.state[slot] = LIVE if slot in retained_slots else DEAD


def find_class_slots(ctx: LinkContext, imports: dict[SymbolId, Dylib]) -> dict[AtomId, SymbolId]:
    """Return the class of each live or folded __objc_classrefs slot that points to one of `imports`."""
    tables, relocs = ctx.tables, ctx.tables.relocs
    classes = {}
    for section in select_sections(tables, find_section_kinds(ctx, "__objc_classrefs")):
        for slot in range(tables.sections.first_atom[section], tables.sections.atom_end[section]):
            reloc = tables.atoms.first_reloc[slot]
            is_pointer = reloc + 1 == tables.atoms.reloc_end[slot] and relocs.kind[reloc] == POINTER
            is_kept = tables.atoms.state[slot] in (LIVE, FOLDED)
            if is_pointer and is_kept and relocs.referent[reloc] in imports and not relocs.addend[reloc]:
                classes[slot] = relocs.referent[reloc]
    return classes


def check_launch_symbols(ctx: LinkContext, imports: dict[SymbolId, Dylib], roles: dict[SymbolId, str]) -> None:
    """Report each of `imports` that is re-exported or in `roles`, since such a use cannot activate its dylib."""
    symbols = ctx.tables.symbols
    alias_targets = [symbols.alias_target[alias] for alias in select_symbols(ctx.tables, ALIAS, REEXPORTED)]
    roles = dict.fromkeys([*select_symbols(ctx.tables, IMPORTED, REEXPORTED), *alias_targets], "re-exported") | roles
    ctx.report_errors(
        [symbol for symbol in roles if symbol in imports],
        lambda symbol: f"{ctx.format_referent(symbol)} is {roles[symbol]}, {format_consequence(imports[symbol])}",
    )
