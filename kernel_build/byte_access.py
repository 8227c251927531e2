"""Rewrites accesses to adjacent bytes so that the C compiler merges them into one load or store."""

import ast

from kernel_build.sources import StagingError

BASE_POINTER = "_base_pointer"


def split_index(index: ast.expr) -> tuple[str, int] | None:
    """Return the variable and the constant of an index of the form `offset` or `offset + 3`."""
    match index:
        case ast.Name(id=variable):
            return variable, 0
        case ast.BinOp(ast.Name(id=variable), ast.Add(), ast.Constant(int(displacement))):
            return variable, displacement
    return None


def rewrite_byte_accesses(module: str, function: ast.FunctionDef) -> None:
    """Rewrite each `buffer[offset + n]` in `function` as an index from the address of `buffer[offset]`.

    GCC merges the accesses only in that form. `function` has bounds checks turned off for this purpose alone, so a
    function without such an access, or with any other subscript, is an error.
    """
    if not any(isinstance(node, ast.Subscript) for statement in function.body for node in ast.walk(statement)):
        raise StagingError(module, function, f"{function.name} turns bounds checks off, but has no subscript to merge")
    function.body = [new for statement in function.body for new in rewrite_statement(module, statement)]


def rewrite_statement(module: str, statement: ast.stmt) -> list[ast.stmt]:
    base_elements = set()
    for node in [node for node in ast.walk(statement) if isinstance(node, ast.Subscript)]:
        if not (index := split_index(node.slice)) or hasattr(statement, "body"):
            cause = f"{ast.unparse(node)} is not of the form buffer[offset + constant] in a simple statement"
            raise StagingError(module, node, cause)
        base_elements.add(f"{ast.unparse(node.value)}[{index[0]}]")
        node.value, node.slice = ast.Name(BASE_POINTER), ast.Constant(index[1])
    if len(base_elements) > 1:
        raise StagingError(module, statement, f"one statement accesses both {' and '.join(sorted(base_elements))}")
    return [*(ast.parse(f"{BASE_POINTER} = cython.address({base})").body[0] for base in base_elements), statement]
