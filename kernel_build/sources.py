"""Finds the kernels, and the syntax tree that defines each of their functions and classes."""

import ast
import importlib
import sys
from functools import cache
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path

SOURCE_ROOT = Path(__file__).resolve().parent.parent / "src"


class StagingError(Exception):
    """A kernel uses a construct that the build cannot translate, or would translate to slower code than intended."""

    def __init__(self, module: str, node: ast.stmt | ast.expr, cause: str) -> None:
        super().__init__(f"{module}, line {node.lineno}: {cause}")


def is_kernel_source(path: Path) -> bool:
    return path.suffix == ".py" and "import cython" in path.read_text("utf-8").splitlines()


@cache
def find_kernels() -> list[str]:
    """Return the module name of every kernel under SOURCE_ROOT."""
    paths = sorted(filter(is_kernel_source, SOURCE_ROOT.rglob("*.py")))
    return [".".join(path.relative_to(SOURCE_ROOT).with_suffix("").parts) for path in paths]


def bypass_compiled_kernels() -> None:
    """Make imports from SOURCE_ROOT load .py files, even where a compiled module exists."""

    def create_source_finder(directory: str) -> FileFinder:
        if not Path(directory).is_relative_to(SOURCE_ROOT):
            raise ImportError
        return FileFinder(directory, (SourceFileLoader, [".py"]))

    sys.path_hooks.insert(0, create_source_finder)
    sys.path.insert(0, str(SOURCE_ROOT))
    sys.path_importer_cache.clear()


def get_global(module: str, name: str) -> object:
    """Return the value of the global `name` in `module`, or None if there is no such global."""
    return getattr(importlib.import_module(module), name, None)


@cache
def parse_kernel(module: str) -> ast.Module | None:
    """Return the syntax tree of `module`, or None if it is not a kernel."""
    path = Path(getattr(importlib.import_module(module), "__file__", None) or "")
    return ast.parse(path.read_text("utf-8")) if is_kernel_source(path) else None


def find_definition(value: object) -> ast.FunctionDef | ast.ClassDef | None:
    """Return the definition of `value` if it is a top-level function or class of a kernel."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (name and module in sys.modules and (tree := parse_kernel(module))):
        return None
    definitions = (node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return next((node for node in definitions if node.name == name), None)


def has_decorator(node: ast.AST | None, *names: str) -> bool:
    """Return whether `node` has a decorator `cython.NAME` for one of `names`."""
    expected = {f"cython.{name}" for name in names}
    return any(ast.unparse(decorator) in expected for decorator in getattr(node, "decorator_list", ()))


def is_c_function(node: ast.AST | None) -> bool:
    return isinstance(node, ast.FunctionDef) and has_decorator(node, "cfunc", "ccall")


def is_c_class(node: ast.AST | None) -> bool:
    return isinstance(node, ast.ClassDef) and has_decorator(node, "cclass")


def is_record(node: ast.AST | None) -> bool:
    """Return whether `node` is a cclass without C methods, whose fields other kernels access directly."""
    return isinstance(node, ast.ClassDef) and is_c_class(node) and not any(map(is_c_function, node.body))


def list_fields(node: ast.ClassDef) -> list[ast.AnnAssign]:
    return [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]
