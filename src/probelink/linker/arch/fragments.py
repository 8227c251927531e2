"""Concatenates the fragments of a template."""

from probelink.linker.arch.targets import Template, TemplateReloc


def join_fragments(p2align: int, *fragments: Template | bytes) -> Template:
    """Return the concatenation of `fragments`, which share one list of operands."""
    code = b""
    relocs: list[TemplateReloc] = []
    for fragment in fragments:
        if isinstance(fragment, Template):
            relocs += [(len(code) + reloc[0], *reloc[1:]) for reloc in fragment.relocs]
        code += fragment.code if isinstance(fragment, Template) else fragment
    return Template(code, p2align, *relocs)
