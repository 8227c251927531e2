"""Disables the DTrace probe sites, and creates the DOF sections that describe them to the kernel."""

from probelink.dtrace.sections import DofSection, plan_sections
from probelink.dtrace.symbols import METADATA_PREFIXES, SiteSymbol
from probelink.errors import ErrorContext, FormatError
from probelink.formats.macho import constants as macho
from probelink.linker.arch.dtrace_sites import SITE_ENCODINGS, SiteEncoding
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import find_references
from probelink.linker.model.tables import DIRECT, DTRACE_PROBE
from probelink.linker.sections import CODE_FLAGS, add_synthetic_section, get_or_create_output_section
from probelink.linker.synthetic import add_atom_with_data
lazy from probelink.linker.model.ids import AtomId, ObjectId, RelocId, SymbolId

ISLAND_P2ALIGN = 2


class DtraceSite:
    """A branch to a probe symbol or an is-enabled symbol."""

    def __init__(self, ctx: LinkContext, atom: AtomId, reloc: RelocId) -> None:
        self.atom, self.reloc, self.object = atom, reloc, ctx.get_atom_object(atom)
        self.offset = ctx.tables.relocs.offset[reloc]  # the offset of the branch relocation in `atom`
        self.symbol_name = ctx.get_symbol_name(ctx.tables.relocs.referent[reloc])
        self.function_name = ctx.get_symbol_name(ctx.find_symbol_at(atom, self.offset))
        # The location at which the kernel traps: the branch, or the start of its island if it has one.
        self.trap_atom, self.trap_offset = atom, self.offset


@timed_pass
def claim_dtrace_symbols(ctx: LinkContext, symbols: list[SymbolId]) -> None:
    """Mark `symbols` as DTRACE_PROBE, so that they are neither reported as undefined nor imported."""
    for symbol in symbols:
        ctx.tables.symbols.kind[symbol] = DTRACE_PROBE


@timed_pass
def rewrite_dtrace_sites(ctx: LinkContext, symbols: list[SymbolId]) -> list[DtraceSite]:
    """Disable each live branch to one of `symbols`, and return the sites.

    The replacement code overwrites the branch if it has the same size. Otherwise the branch, which is a tail call, is
    redirected to an island that holds the code.
    """
    relocs = ctx.tables.relocs
    sites = [DtraceSite(ctx, atom, reloc) for atom, reloc in find_references(ctx.tables, symbols)]
    island_section = 0
    for site in sites:
        try:
            encoding = get_site_encoding(ctx, site)
            code, needs_island = encode_replacement(ctx, site, encoding)
        except FormatError, EOFError:
            with ErrorContext(ctx.format_location(site.atom, site.offset)):
                raise
        relocs.indirection[site.reloc] = DIRECT
        if needs_island:
            island_section = island_section or add_synthetic_section(ctx, "__TEXT", "__text", CODE_FLAGS)
            site.trap_atom, site.trap_offset = add_atom_with_data(ctx, island_section, code, ISLAND_P2ALIGN), 0
            relocs.referent[site.reloc], relocs.addend[site.reloc] = -site.trap_atom, encoding.island_addend
        else:
            relocs.kind[site.reloc] = encoding.patch_kind
            relocs.referent[site.reloc], relocs.addend[site.reloc] = 0, int.from_bytes(code, "little")
    return sites


def get_site_encoding(ctx: LinkContext, site: DtraceSite) -> SiteEncoding:
    """Return the encoding of `site`, or raise FormatError if it is not a branch to the start of its symbol."""
    encoding = SITE_ENCODINGS.get(ctx.tables.relocs.kind[site.reloc])
    if (
        encoding is None
        or ctx.tables.relocs.addend[site.reloc] != encoding.branch_addend
        or site.offset < encoding.instruction_set.relocation_offset
    ):
        raise FormatError(f"invalid DTrace site: the reference to {site.symbol_name} is not a branch with addend 0")
    return encoding


def encode_replacement(ctx: LinkContext, site: DtraceSite, encoding: SiteEncoding) -> tuple[bytes, bool]:
    """Return the code that replaces the branch at `site`, and whether that code needs an island."""
    instruction_set = encoding.instruction_set
    instruction_offset = site.offset - instruction_set.relocation_offset
    instruction = ctx.get_atom_data(site.atom)[instruction_offset : instruction_offset + instruction_set.size]
    return instruction_set.rewrite_branch(instruction, SiteSymbol(site.symbol_name).is_enabled)


@timed_pass
def add_dof_sections(ctx: LinkContext, sites: list[DtraceSite]) -> None:
    """Add a DOF section for each provider. A DOF lists `sites` in layout order, so `output_offset` must be final."""
    atoms = ctx.tables.atoms
    sites = sorted(sites, key=lambda site: (atoms.output_section[site.atom], atoms.output_offset[site.atom]))
    site_names = [(site.symbol_name, site.function_name, ctx.get_object_name(site.object)) for site in sites]
    objects = dict.fromkeys(site.object for site in sites)
    metadata_symbols = [(name, ctx.get_object_name(obj)) for obj in objects for name in list_metadata_names(ctx, obj)]
    for dof in plan_sections(site_names, metadata_symbols, ctx.target.word_size, ctx.warn):
        add_dof_section(ctx, dof, sites)


def add_dof_section(ctx: LinkContext, dof: DofSection, sites: list[DtraceSite]) -> None:
    def render_dof() -> bytes:
        addresses = memoryview(ctx.tables.atoms.address)
        return dof.render([addresses[site.trap_atom] + site.trap_offset for site in sites], section.address)

    section = get_or_create_output_section(ctx, "__TEXT", dof.name, macho.S_DTRACE_DOF)
    section.size, section.render_contents = dof.size, render_dof


def list_metadata_names(ctx: LinkContext, obj: ObjectId) -> list[str]:
    """Return the names of the symbols in `obj` that encode a provider's stability attributes and typedefs."""
    tables = ctx.tables
    symbols, kinds = memoryview(tables.input_symbols.symbol), memoryview(tables.symbols.kind)
    first_input_symbol = tables.objects.first_input_symbol[obj]
    names = [
        ctx.get_input_symbol_name(input_symbol)
        for input_symbol in range(first_input_symbol, first_input_symbol + tables.objects.symbol_count[obj])
        if kinds[symbols[input_symbol]] == DTRACE_PROBE
    ]
    return [name for name in names if name.startswith(METADATA_PREFIXES)]
