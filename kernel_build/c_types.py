"""Maps the type aliases of `probelink.columns.types` to C types."""

import ast
from typing import NamedTuple, TypeAliasType

from kernel_build.sources import get_global

TYPES_MODULE = "probelink.columns.types"


class CType(NamedTuple):
    pure_python: str  # the spelling in a .py file
    declaration: str  # the spelling in a .pxd file


SCALAR_TYPES = {
    "i32": CType("cython.int", "int"),
    "i64": CType("cython.longlong", "long long"),
    "u8": CType("cython.uchar", "unsigned char"),
    "u16": CType("cython.ushort", "unsigned short"),
    "u32": CType("cython.uint", "unsigned int"),
    "u64": CType("cython.ulonglong", "unsigned long long"),
    "f32": CType("cython.float", "float"),
    "f64": CType("cython.double", "double"),
}
COLUMN_TYPES = {
    f"{name.upper()}s": CType(f"{scalar.pure_python}[::1]", f"{scalar.declaration}[::1]")
    for name, scalar in SCALAR_TYPES.items()
}
C_TYPES = {
    **SCALAR_TYPES,
    **COLUMN_TYPES,
    "Bytes": CType("cython.const[cython.uchar][::1]", "const unsigned char[::1]"),
    "bool": CType("cython.bint", "bint"),
}


def resolve_alias(value: object) -> str | None:
    """Return the key in C_TYPES of the type alias `value`, following aliases of aliases such as `AtomId`."""
    while isinstance(value, TypeAliasType):
        if value.__module__ == TYPES_MODULE:
            return value.__name__
        value = value.__value__
    return None


def resolve_annotation(module: str, annotation: ast.expr | None) -> str | None:
    """Return the key in C_TYPES of an annotation in `module`, or None if it is not a scalar or column type."""
    if not isinstance(annotation, ast.Name):
        return None
    return "bool" if annotation.id == "bool" else resolve_alias(get_global(module, annotation.id))
