"""Generates the .pxd file that declares a kernel's records to other kernels."""

import ast

from kernel_build.c_types import C_TYPES, resolve_annotation
from kernel_build.sources import find_definition, get_global, has_decorator, is_record, list_fields, parse_kernel


def declare_records(module: str) -> tuple[str, set[str]]:
    """Return the .pxd text for the records of `module`, and the other modules whose records it cimports."""
    imported: set[tuple[str, str]] = set()

    def format_type(annotation: ast.expr) -> str:
        value = get_global(module, name := ast.unparse(annotation))
        if is_record(find_definition(value)):
            imported.add((value.__module__, name))
            return name
        return C_TYPES[key].declaration if (key := resolve_annotation(module, annotation)) else "object"

    tree, lines = parse_kernel(module), []
    assert tree
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and is_record(node):
            bases = "".join(f"({format_type(base)})" for base in node.bases)
            fields = [f"{format_type(field.annotation)} {ast.unparse(field.target)}" for field in list_fields(node)]
            lines += ["@cython.final"] * has_decorator(node, "final") + [f"cdef class {node.name}{bases}:"]
            lines += [f"    cdef public {field}" for field in fields] or ["    pass"]
    cimports = sorted(f"from {source} cimport {name}" for source, name in imported if source != module)
    return "\n".join(["cimport cython", *cimports, *lines, ""]), {source for source, _ in imported} - {module}
