"""Writes the references between the live atoms as a Graphviz graph, for -dot."""

import os
lazy from collections.abc import Iterator

from probelink.files import AtomicFile
from probelink.linker.context import LinkContext, timed_pass
from probelink.linker.model.tables import DEFINED, FOLDED, LIVE, NOT_IN_SYMTAB, SPLIT_CSTRINGS, SPLIT_EH_FRAME
lazy from probelink.linker.model.ids import AtomId, Referent

GRAPH_HEADER = "digraph references {\n  concentrate = true;\n  rankdir = LR;\n"
# Graphviz interprets backslash sequences and HTML entities in a quoted label.
LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
MAX_STRING_LABEL_SIZE = 200  # in bytes


@timed_pass
def write_reference_graph(ctx: LinkContext) -> None:
    with AtomicFile(ctx.options.reference_graph_path) as file:
        file.writelines(line.encode() for line in iterate_graph_lines(ctx))


def iterate_graph_lines(ctx: LinkContext) -> Iterator[str]:
    """Yield a node for each live atom and for each symbol without an atom that they refer to, and the edges."""
    tables = ctx.tables
    symbol_nodes: dict[Referent, None] = {}
    yield GRAPH_HEADER
    for atom in range(1, tables.atoms.count):
        split_mode = tables.section_kinds.split_mode[tables.sections.kind[tables.atoms.section[atom]]]
        if tables.atoms.state[atom] != LIVE or split_mode == SPLIT_EH_FRAME:
            continue
        yield f"  {format_node(-atom)} [label = {quote_label(get_atom_label(ctx, atom, split_mode))}];\n"
        relocs = range(tables.atoms.first_reloc[atom], tables.atoms.reloc_end[atom])
        for node in dict.fromkeys(resolve_node(ctx, tables.relocs.referent[reloc]) for reloc in relocs):
            if node > 0:
                symbol_nodes[node] = None
            if node:
                yield f"  {format_node(-atom)} -> {format_node(node)};\n"
    for symbol in symbol_nodes:
        yield f"  {format_node(symbol)} [shape = plaintext, label = {quote_label(ctx.get_symbol_name(symbol))}];\n"
    yield "}\n"


def resolve_node(ctx: LinkContext, referent: Referent) -> Referent:
    """Return the atom that holds the bytes of `referent`, negated, or `referent` if it is a symbol without an atom."""
    tables = ctx.tables
    if referent >= 0 and tables.symbols.kind[referent] != DEFINED:
        return referent
    atom = tables.symbols.atom[referent] if referent > 0 else -referent
    while tables.atoms.state[atom] == FOLDED:
        atom = tables.atoms.replacement[atom]
    return -atom if tables.atoms.state[atom] == LIVE else max(referent, 0)


def format_node(node: Referent) -> str:
    return f"symbol{node}" if node > 0 else f"atom{-node}"


def get_atom_label(ctx: LinkContext, atom: AtomId, split_mode: int) -> str:
    """Return the text of a C string, or else the first symbol table name of `atom`, or else its section."""
    tables = ctx.tables
    if split_mode == SPLIT_CSTRINGS:
        return f"string: '{os.fsdecode(bytes(ctx.get_atom_data(atom)[:-1][:MAX_STRING_LABEL_SIZE]))}'"
    symbol = tables.atoms.first_symbol[atom]
    while symbol and tables.symbols.flags[symbol] & NOT_IN_SYMTAB:
        symbol = tables.symbols.next_in_atom[symbol]
    if symbol:
        return ctx.get_symbol_name(symbol)
    return ",".join(ctx.section_names[tables.sections.kind[tables.atoms.section[atom]]])


def quote_label(text: str) -> str:
    """Return `text` as a quoted label. Bytes that are not UTF-8 and control characters become visible escapes."""
    decoded_text = os.fsencode(text).decode(errors="backslashreplace")
    printable_text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in decoded_text)
    return f'"{printable_text.translate(LABEL_ESCAPES)}"'
