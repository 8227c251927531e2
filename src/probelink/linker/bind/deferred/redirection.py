"""Creates the call stubs and the load helpers, and redirects the references to them."""

from probelink.errors import ProbelinkError
from probelink.formats.macho.constants import CPU_TYPE_X86_64
from probelink.linker.arch.relocations import X86_64_BRANCH, X86_64_BRANCH_ADDEND
from probelink.linker.arch.targets import Template
from probelink.linker.bind.deferred.activation import DelayedActivation, LazyActivation, Slot, add_code
from probelink.linker.bind.deferred.references import (
    Reference,
    check_launch_symbols,
    find_deferred_references,
    format_consequence,
)
from probelink.linker.bind.dylib_ordinals import list_imports
from probelink.linker.bind.weak_imports import resolve_weak_mismatches
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.load.deferred_dylibs import ACTIVATION_FUNCTIONS
from probelink.linker.model.files import DELAYED
from probelink.linker.model.tables import (
    DIRECT,
    REFERENCE_FLAGS,
    STRONG_REFERENCE,
    STUB_IF_BOUND,
    VIA_AUTH_GOT,
    VIA_GOT,
    WEAK_DEFINITION,
    WEAK_REFERENCE,
)
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section
lazy from probelink.linker.arch.deferred.arm64 import Arm64DeferredCode
lazy from probelink.linker.arch.deferred.interface import DeferredCode
lazy from probelink.linker.arch.deferred.x86_64 import X86DeferredCode
lazy from probelink.linker.model.files import Dylib
lazy from probelink.linker.model.ids import AtomId, Referent, RelocId, SectionId, SymbolId

type Activation = DelayedActivation | LazyActivation
type LoadHelpers = dict[AtomId, list[AtomId]]  # by the atom whose instructions they hold


@timed_pass
def redirect_deferred_imports(
    ctx: LinkContext, entry_symbol: SymbolId, personalities: list[SymbolId]
) -> tuple[list[LazyActivation], LoadHelpers]:
    """Return the activations that need an LC_LAZY_LOAD_DYLIB_INFO command, and the load helpers."""
    code = (X86DeferredCode if ctx.target.cputype == CPU_TYPE_X86_64 else Arm64DeferredCode)(ctx.target)
    imports = {symbol: dylib for symbol, dylib in list_imports(ctx) if dylib.deferral}
    functions = ctx.intern_symbols(ACTIVATION_FUNCTIONS[dylib.deferral] for dylib in dict.fromkeys(imports.values()))
    roles = {entry_symbol: "the entry point"} | dict.fromkeys(personalities, "a personality routine")
    check_launch_symbols(ctx, imports, roles | dict.fromkeys(functions, "the function that activates deferred dylibs"))
    calls, slot_references = find_deferred_references(ctx, code, imports)
    used_imports = {
        symbol: imports[symbol] for _, reloc in calls + slot_references if (symbol := ctx.tables.relocs.referent[reloc])
    }
    mark_used_imports(ctx, used_imports)
    redirector = Redirector(ctx, code, used_imports)
    redirector.create_activations(calls, slot_references)
    for _, reloc in calls:
        redirector.redirect_branch(reloc, redirector.get_call_stub(ctx.tables.relocs.referent[reloc]))
    relocs_by_atom: dict[AtomId, list[RelocId]] = {}
    for atom, reloc in slot_references:
        relocs_by_atom.setdefault(atom, []).append(reloc)
    load_helpers = {atom: redirector.redirect_slot_references(atom, relocs) for atom, relocs in relocs_by_atom.items()}
    activations = dict.fromkeys(redirector.activations.values())
    return [item for item in activations if isinstance(item, LazyActivation)], load_helpers


def mark_used_imports(ctx: LinkContext, imports: dict[SymbolId, Dylib]) -> None:
    """Set `is_used` and decide whether each import is weak, which depends on the references that will be redirected."""
    flags = memoryview(ctx.tables.symbols.flags)
    for symbol in imports:
        ctx.tables.symbols.is_used[symbol] = True
    if mismatches := [symbol for symbol in imports if flags[symbol] & REFERENCE_FLAGS == REFERENCE_FLAGS]:
        resolve_weak_mismatches(ctx, mismatches)
    for symbol in mismatches:
        if flags[symbol] & STRONG_REFERENCE:
            flags[symbol] &= ~WEAK_REFERENCE
    weak_definitions = {dylib: symbol for symbol, dylib in imports.items() if flags[symbol] & WEAK_DEFINITION}
    for dylib, symbol in weak_definitions.items():
        if dylib.deferral == DELAYED:
            ctx.warn(
                f"dyld may initialize {dylib.install_name} at launch: the output imports its weak definition "
                f"{ctx.format_referent(symbol)}"
            )


class Redirector:
    def __init__(self, ctx: LinkContext, code: DeferredCode, imports: dict[SymbolId, Dylib]) -> None:
        self.ctx, self.code, self.imports, self.relocs = ctx, code, imports, ctx.tables.relocs
        self.activations: dict[SymbolId, Activation] = {}
        self.call_stubs: dict[SymbolId, AtomId] = {}
        self.section_kinds: dict[str, int] = {}  # by section name

    def create_activations(self, calls: list[Reference], slot_references: list[Reference]) -> None:
        """Create one activation for each dylib, or two if it is lazy and has both strong and weak imports.

        dyld tolerates a missing symbol only in a record that also tolerates a missing dylib.
        """
        ctx, referents = self.ctx, self.relocs.referent
        slots = [self.get_call_slot(referents[reloc]) for _, reloc in calls]
        slots += [self.get_slot(reloc) for _, reloc in slot_references]
        groups: dict[tuple[str, str, bool], list[Slot]] = {}
        for slot in dict.fromkeys(slots):
            dylib = self.imports[slot[0]]
            is_weak = "weak" in dylib.load_flags or not ctx.tables.symbols.flags[slot[0]] & STRONG_REFERENCE
            key = dylib.deferral, dylib.activation_name, is_weak and dylib.deferral != DELAYED
            groups.setdefault(key, []).append(slot)
        for (deferral, install_name, is_weak), group in groups.items():
            activation: Activation = (
                DelayedActivation(ctx, self.code, install_name)
                if deferral == DELAYED
                else LazyActivation(ctx, self.code, install_name, group, is_weak=is_weak)
            )
            self.activations |= {symbol: activation for symbol, _ in group}

    def get_call_slot(self, symbol: SymbolId) -> Slot:
        return symbol, self.ctx.target.has_pointer_authentication

    def get_slot(self, reloc: RelocId) -> Slot:
        return self.relocs.referent[reloc], self.relocs.indirection[reloc] == VIA_AUTH_GOT

    def add_section(self, name: str) -> SectionId:
        """Return a new section for one atom, since stubs and helpers are not created in consecutive rows."""
        sections = self.ctx.tables.sections
        if name not in self.section_kinds:
            self.section_kinds[name] = sections.kind[add_synthetic_section(self.ctx, "__TEXT", name, CODE_FLAGS)]
        section = sections.extend(1)
        sections.kind[section] = self.section_kinds[name]
        return section

    def get_call_stub(self, symbol: SymbolId) -> AtomId:
        if symbol not in self.call_stubs:
            activation = self.activations[symbol]
            template = self.code.create_call_stub(self.create_jump(symbol))
            referent = -activation.slots if isinstance(activation, LazyActivation) else symbol
            section = self.add_section(activation.stub_section_name)
            name = self.ctx.get_symbol_name(symbol) + activation.stub_suffix
            operands = referent, -activation.flag, -activation.activator
            self.call_stubs[symbol] = add_code(self.ctx, section, name, template, *operands)
        return self.call_stubs[symbol]

    def create_jump(self, symbol: SymbolId) -> Template:
        """Return a jump through the lazy slot of `symbol`, or else to its regular stub."""
        activation, target = self.activations[symbol], self.ctx.target
        if isinstance(activation, LazyActivation):
            template, indirection = target.stub_template, DIRECT
            slot_offset = activation.slot_offsets[self.get_call_slot(symbol)]
        else:
            assert target.jump_template
            template, indirection, slot_offset = target.jump_template, STUB_IF_BOUND, 0
        relocs = [
            (offset, kind, indirection, operand, addend + slot_offset)
            for offset, kind, _, operand, addend in template.relocs
        ]
        return Template(template.code, template.p2align, *relocs)

    def redirect_branch(self, reloc: RelocId, destination: AtomId) -> None:
        relocs, kind = self.relocs, self.code.branch_kind
        relocs.kind[reloc], relocs.indirection[reloc], relocs.referent[reloc] = kind, DIRECT, -destination
        relocs.addend[reloc] = X86_64_BRANCH_ADDEND if kind == X86_64_BRANCH else 0

    def redirect_slot_references(self, atom: AtomId, atom_relocs: list[RelocId]) -> list[AtomId]:
        """Patch a copy of the code of `atom`, and return the load helpers for it."""
        ctx, relocs = self.ctx, self.relocs
        symbols = {reloc: relocs.referent[reloc] for reloc in atom_relocs}
        for reloc in atom_relocs:
            self.resolve_slot(reloc)
        moved_relocs = [reloc for reloc in atom_relocs if relocs.kind[reloc] not in self.code.page_offset_kinds]
        fields = [(relocs.offset[reloc], relocs.indirection[reloc], relocs.addend[reloc]) for reloc in moved_relocs]
        contents, helpers = bytearray(ctx.get_atom_data(atom)), []
        displacements = self.code.displace_instructions(bytes(contents), list_symbol_offsets(ctx, atom), fields)
        for reloc, displacement in zip(moved_relocs, displacements, strict=True):
            symbol = symbols[reloc]
            if not displacement:
                location = ctx.format_location(atom, relocs.offset[reloc])
                raise ProbelinkError(
                    f"{location}: the GOT reference to {ctx.format_referent(symbol)} is in an unrecognized "
                    f"instruction, {format_consequence(self.imports[symbol])}"
                )
            contents[displacement.start : displacement.start + len(displacement.patch)] = displacement.patch
            if displacement.helper:
                helpers.append(self.add_load_helper(atom, symbol, relocs.referent[reloc], displacement.helper))
            self.redirect_branch(reloc, helpers[-1] if displacement.helper else self.get_call_stub(symbol))
        ctx.tables.atoms.data_offset[atom] = ctx.input_space.add_bytes(bytes(contents))
        return helpers

    def resolve_slot(self, reloc: RelocId) -> None:
        """Make `reloc` refer to the lazy slot or the GOT slot of its referent."""
        relocs, slot = self.relocs, self.get_slot(reloc)
        activation = self.activations[relocs.referent[reloc]]
        relocs.kind[reloc] = self.code.slot_kinds[relocs.kind[reloc]]
        if isinstance(activation, LazyActivation):
            relocs.referent[reloc], relocs.indirection[reloc] = -activation.slots, DIRECT
            relocs.addend[reloc] += activation.slot_offsets[slot]
        elif relocs.indirection[reloc] != VIA_AUTH_GOT:
            relocs.indirection[reloc] = VIA_GOT

    def add_load_helper(self, caller: AtomId, symbol: SymbolId, slot: Referent, template: Template) -> AtomId:
        ctx, activation = self.ctx, self.activations[symbol]
        operands = slot, -activation.flag, -activation.activator, -caller
        name = f"{ctx.get_symbol_name(symbol)}$loadHelper"
        helper = add_code(ctx, self.add_section("__text"), name, template, *operands)
        ctx.tables.atoms.output_section[helper] = ctx.tables.atoms.output_section[caller]
        return helper


def list_symbol_offsets(ctx: LinkContext, atom: AtomId) -> list[int]:
    symbols, offsets = ctx.tables.symbols, []
    symbol = ctx.tables.atoms.first_symbol[atom]
    while symbol:
        offsets.append(min(symbols.offset[symbol], ctx.tables.atoms.size[atom]))
        symbol = symbols.next_in_atom[symbol]
    return offsets
