"""Reports the section of each symbol and the options that selected it, for -trace_symbol_layout."""

import os
lazy from collections.abc import Iterator

from probelink.files import AtomicFile, print_report
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.selection import select_symbols
from probelink.linker.model.tables import DEFINED, FOLDED, LIVE, NOT_IN_SYMTAB
lazy from probelink.linker.layout.symbol_moves import MovedAtoms
lazy from probelink.linker.model.ids import AtomId


@timed_pass
def report_symbol_layout(ctx: LinkContext, moved_atoms: MovedAtoms) -> None:
    """Print or write one line, in ld64's format, for each step that assigned a symbol to its section."""
    tables, lines = ctx.tables, []
    for symbol in select_symbols(tables, DEFINED):
        atom = tables.symbols.atom[symbol]
        is_in_section = tables.atoms.state[atom] in (LIVE, FOLDED) and tables.atoms.output_section[atom]
        if is_in_section and not tables.symbols.flags[symbol] & NOT_IN_SYMTAB:
            name = ctx.get_symbol_name(symbol)
            lines += [f"symbol '{name}', {step}" for step in format_mapping_steps(ctx, atom, moved_atoms)]
    if ctx.options.trace_symbol_layout:
        print_report(lines)
    if ctx.options.symbol_layout_path:
        with AtomicFile(ctx.options.symbol_layout_path) as file:
            file.writelines(os.fsencode(f"{line}\n") for line in lines)


def format_mapping_steps(ctx: LinkContext, atom: AtomId, moved_atoms: MovedAtoms) -> list[str]:
    output_section = ctx.output_sections[ctx.tables.atoms.output_section[atom]]
    steps = [
        f"{option} mapped it to {segment_name}/{section_name}"
        for option, segment_name, section_name in iterate_mapping_steps(ctx, atom, moved_atoms)
    ]
    return steps or [f"use default mapping to {output_section.segment_name}/{output_section.name}"]


def iterate_mapping_steps(ctx: LinkContext, atom: AtomId, moved_atoms: MovedAtoms) -> Iterator[tuple[str, str, str]]:
    """Yield each option that applies to `atom`, with the segment and the section that result from it."""
    tables, options = ctx.tables, ctx.options
    segment_name, section_name = ctx.section_names[tables.sections.kind[tables.atoms.section[atom]]]
    if move := moved_atoms.get(atom):
        segment_name = move.segment
        yield move.option, segment_name, section_name
    if new_names := options.section_renames.get((segment_name, section_name)):
        segment_name, section_name = new_names
        yield "-rename_section", segment_name, section_name
    output_section = ctx.output_sections[tables.atoms.output_section[atom]]
    if output_section.segment_name != segment_name and output_section.segment_name in options.segment_renames.values():
        yield "-rename_segment", output_section.segment_name, output_section.name
