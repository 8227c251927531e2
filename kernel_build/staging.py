"""Derives the source that Cython compiles from a kernel's ordinary imports and annotations.

Cython's pure-Python mode cannot see through a Python import, and by default it acquires the GIL after every call that
returns nothing. Instead of repeating declarations in .pxd files, the build stages a copy of each kernel in which:

- the aliases of `columns.types` are C types, and all other annotations are removed;
- named integer constants are literals;
- imported C functions are copied in, so that the C compiler can inline them;
- records (cclasses without C methods) are cimported from a generated .pxd, and keep their `__annotations__`;
- accesses to adjacent bytes are in the form that the C compiler merges;
- every C function reports exceptions through its return value;
- the syntax that Cython lacks (`lazy` imports, `type` statements, type parameters) is replaced.

A construct that one of these rewrites cannot handle raises StagingError.
"""

import ast
import builtins
import copy
import importlib
from types import ModuleType
from typing import Any

from kernel_build.byte_access import rewrite_byte_accesses
from kernel_build.c_types import C_TYPES, COLUMN_TYPES, SCALAR_TYPES, TYPES_MODULE, resolve_alias, resolve_annotation
from kernel_build.sources import (
    StagingError,
    find_definition,
    get_global,
    has_decorator,
    is_c_class,
    is_c_function,
    is_record,
    list_fields,
    parse_kernel,
)

# A caller acquires the GIL to check for an exception only when a function returns this value, so it is an unusual one.
NARROW_ERROR_VALUES = {"u8": 0xFD, "u16": 0xFFFD}
WIDE_ERROR_VALUE = 0x7EDCBA97
TYPES_ALIAS = "_column_types"

type Import = ast.Import | ast.ImportFrom


def parse_expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def make_literal(value: int) -> ast.expr:
    """Return `value` as a C integer. Cython makes a Python object of a bare literal that does not fit in a C int."""
    if -(2**31) < value < 2**31:
        return parse_expression(str(value))
    return parse_expression(f"cython.cast(cython.{'longlong' if value < 2**63 else 'ulonglong'}, {value:#x})")


def get_syntax(module: str) -> ast.Module:
    tree = parse_kernel(module)
    assert tree, f"{module} is not a kernel"
    return tree


def find_lazy_imports(module: str) -> dict[str, Import]:
    """Return, for each name that `module` imports lazily, an ordinary import statement of that name alone."""
    imports: dict[str, Import] = {}
    for node in get_syntax(module).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and node.is_lazy:
            for alias in node.names:
                statement = imports[alias.asname or alias.name.partition(".")[0]] = copy.copy(node)
                statement.names, statement.is_lazy = [alias], False
    return imports


class StagedKernel:
    """The staged form of one kernel."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.added_imports: set[str] = set()
        self.record_modules: set[str] = set()  # the modules whose .pxd files this kernel reads
        self.copied_functions: dict[str, ast.stmt | None] = {}
        self.imported_values: dict[str, object] = {}  # what each name in `added_imports` is bound to

    def generate_source(self) -> str:
        if self.module.endswith(".__init__"):  # the linker's module finder would import its source instead
            raise StagingError(self.module, get_syntax(self.module).body[0], "a package cannot be a kernel")
        rewriter = KernelRewriter(self, self.module)
        body = [rewriter.visit(copy.deepcopy(node)) for node in get_syntax(self.module).body]
        statements = [ast.fix_missing_locations(node) for node in [*body, *self.copied_functions.values()] if node]
        # `ast.unparse` also writes `except A, B:` with parentheses. Cython would read it as `except A as B:`.
        return "\n".join(["import cython", *sorted(self.added_imports), *map(ast.unparse, statements), ""])

    def copy_function(self, function: Any) -> str:
        """Copy another kernel's C function into this one, and return the name of the copy."""
        name = "__".join([*function.__module__.split("."), function.__name__])
        if name not in self.copied_functions:
            self.copied_functions[name] = None  # ends the recursion if the function calls itself
            node = copy.deepcopy(find_definition(function))
            assert isinstance(node, ast.FunctionDef)
            node.name = name
            for decorator in node.decorator_list:
                if isinstance(decorator, ast.Attribute) and decorator.attr == "ccall":
                    decorator.attr = "cfunc"
            self.copied_functions[name] = KernelRewriter(self, function.__module__).visit(node)
        return name

    def add_import(self, source_module: str, node: ast.Name, value: object, statement: str) -> None:
        """Add `statement`, which binds `node.id` to `value` for code from `source_module`."""
        own_value = get_global(self.module, node.id)
        if self.imported_values.setdefault(node.id, value if own_value is None else own_value) is not value:
            raise StagingError(source_module, node, f"{node.id} has a different value in {self.module}, which uses it")
        self.added_imports.add(statement)


class KernelRewriter(ast.NodeTransformer):
    """Rewrites code from `module` for inclusion in the staged `kernel`."""

    def __init__(self, kernel: StagedKernel, module: str) -> None:
        self.kernel, self.module = kernel, module
        self.lazy_imports = find_lazy_imports(module)
        self.local_names: set[str] | None = None  # None outside functions
        self.returns_status = False  # whether the current function is a C function that returns None
        self.used_lazy_names: set[str] = set()  # by the current statement

    def get_value(self, name: str) -> Any:
        """Return the value of the global `name`. A lazy import is not resolved: it may need a missing library."""
        return None if name in self.lazy_imports else get_global(self.module, name)

    def is_constant(self, name: str) -> bool:
        return name.isupper() and type(self.get_value(name)) is int

    def declare_c_class(self, node: ast.Name) -> bool:
        """Return whether the class that `node` names is a C type in this kernel, and cimport it if necessary."""
        value = self.get_value(node.id)
        definition = find_definition(value)
        if is_record(definition) and value.__module__ != self.kernel.module:
            statement = f"from cython.cimports.{value.__module__} import {value.__name__}"
            self.kernel.add_import(self.module, node, value, statement)
            self.kernel.record_modules.add(value.__module__)
            return True
        return is_c_class(definition) and value.__module__ == self.kernel.module

    def translate_annotation(self, annotation: ast.expr | None) -> ast.expr | None:
        """Return the C type for `annotation`, or None for a Python object."""
        if not isinstance(annotation, ast.Name):
            return None
        if not hasattr(builtins, annotation.id) and get_global(self.module, annotation.id) is None:
            raise StagingError(self.module, annotation, f"the annotation {annotation.id} is not defined")
        if key := resolve_annotation(self.module, annotation):
            return parse_expression(C_TYPES[key].pure_python)
        if annotation.id in self.lazy_imports and is_record(find_definition(get_global(self.module, annotation.id))):
            raise StagingError(self.module, annotation, f"the record {annotation.id} cannot be imported lazily")
        return annotation if self.declare_c_class(annotation) else None

    def visit_Import(self, node: ast.Import) -> ast.AST | None:
        return None if node.is_lazy else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        if node.is_lazy:
            return None
        if self.local_names is None:
            names = [ast.Name(alias.asname or alias.name, lineno=node.lineno) for alias in node.names]
            node.names = [alias for alias, name in zip(node.names, names, strict=True) if self.is_run_time_name(name)]
        return node if node.names else None

    def is_run_time_name(self, node: ast.Name) -> bool:
        """Return whether the imported name `node` is still a Python global after staging."""
        value = self.get_value(node.id)
        is_substituted = resolve_alias(value) or self.is_constant(node.id) or is_c_function(find_definition(value))
        return not is_substituted and not self.declare_c_class(node)

    def visit_TypeAlias(self, node: ast.TypeAlias) -> ast.AST:
        if resolve_annotation(self.module, node.name):
            raise StagingError(self.module, node, f"{node.name.id} is a C type, so it must be defined outside a kernel")
        return ast.parse(f"{node.name.id} = object").body[0]

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if node.type_params:
            raise StagingError(self.module, node, f"the class {node.name} is generic, which Cython does not support")
        if is_record(node):
            self.kernel.record_modules.add(self.module)
            annotations = self.format_annotations(node)
            node.decorator_list = []  # the .pxd makes it a cclass, and declares its fields
            node.body = [statement for statement in node.body if not isinstance(statement, ast.AnnAssign)]
            self.generic_visit(node)
            node.body += ast.parse(annotations).body
            return node
        if is_c_class(node):
            node.body = [self.declare_field(item) if isinstance(item, ast.AnnAssign) else item for item in node.body]
        elif list_fields(node) and (node.decorator_list or node.bases):
            raise StagingError(self.module, node, f"the class {node.name} may need its annotations, which are removed")
        return self.generic_visit(node)

    def format_annotations(self, record: ast.ClassDef) -> str:
        """Return the assignment of `__annotations__` from which a table finds its columns."""
        entries = []
        for field in list_fields(record):
            key = resolve_annotation(self.module, field.annotation)
            entries.append(f"{ast.unparse(field.target)!r}: {f'{TYPES_ALIAS}.{key}' if key in COLUMN_TYPES else None}")
        package, _, name = TYPES_MODULE.rpartition(".")
        self.kernel.added_imports.add(f"from {package} import {name} as {TYPES_ALIAS}")
        return f"__annotations__ = {{{', '.join(entries)}}}"

    def declare_field(self, node: ast.AnnAssign) -> ast.stmt:
        c_type = ast.unparse(self.translate_annotation(node.annotation) or parse_expression("object"))
        return ast.parse(f"{ast.unparse(node.target)} = cython.declare({c_type}, visibility='public')").body[0]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [self.visit(decorator) for decorator in node.decorator_list]
        node.args.defaults = [self.visit(default) for default in node.args.defaults]
        enclosing_state = self.local_names, self.returns_status
        parameters = [item for item in ast.walk(node.args) if isinstance(item, ast.arg)]
        stored = {item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, ast.Store)}
        self.local_names = {*(self.local_names or ()), *stored, *(parameter.arg for parameter in parameters)}
        self.returns_status = is_c_function(node) and ast.unparse(node.returns or ast.Constant(None)) == "None"
        if has_decorator(node, "boundscheck(False)"):
            rewrite_byte_accesses(self.module, node)
        self.rewrite_body(node)
        self.translate_signature(node, parameters)
        self.local_names, self.returns_status = enclosing_state
        return node

    def visit(self, node: ast.AST) -> Any:
        """Rewrite `node`. A statement that uses lazily imported names is preceded by their imports."""
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        enclosing_names, self.used_lazy_names = self.used_lazy_names, set()
        statement = super().visit(node)
        imports = [self.lazy_imports[name] for name in sorted(self.used_lazy_names)]
        self.used_lazy_names = enclosing_names
        return [*imports, statement] if imports else statement

    def rewrite_body(self, node: ast.FunctionDef) -> None:
        block = ast.Module(node.body, [])
        self.generic_visit(block)
        node.body = block.body
        if has_decorator(node, "nogil") and any(
            isinstance(item, ast.Import | ast.ImportFrom) for item in ast.walk(node)
        ):
            raise StagingError(self.module, node, f"{node.name} runs without the GIL, so it cannot use a lazy import")

    def translate_signature(self, node: ast.FunctionDef, parameters: list[ast.arg]) -> None:
        type_parameters = {parameter.name for parameter in node.type_params if isinstance(parameter, ast.TypeVar)}
        for parameter in parameters:
            is_generic = isinstance(parameter.annotation, ast.Name) and parameter.annotation.id in type_parameters
            parameter.annotation = None if is_generic else self.translate_annotation(parameter.annotation)
        node.type_params = []
        if is_c_function(node):
            self.declare_result(node)
        else:
            node.returns = None

    def declare_result(self, node: ast.FunctionDef) -> None:
        key = resolve_annotation(self.module, node.returns)
        node.returns = (
            parse_expression("cython.int") if self.returns_status else self.translate_annotation(node.returns)
        )
        if self.returns_status or key == "bool":
            node.decorator_list.append(parse_expression("cython.exceptval(-1, check=False)"))
        elif key in SCALAR_TYPES:
            error_value = NARROW_ERROR_VALUES.get(key, WIDE_ERROR_VALUE)
            node.decorator_list.append(parse_expression(f"cython.exceptval({error_value}, check=True)"))
        if self.returns_status:
            node.body.append(ast.Return(ast.Constant(0)))

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """Remove docstrings, so that editing one does not invalidate the cached kernels."""
        return ast.Pass() if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.Return(ast.Constant(0)) if self.returns_status and not node.value else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        value = node.value and self.visit(node.value)
        if self.local_names is not None and (c_type := self.translate_annotation(node.annotation)):
            return ast.AnnAssign(node.target, c_type, value, node.simple)
        return ast.Assign([node.target], value) if value else ast.Pass()

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return make_literal(node.value) if self.local_names is not None and type(node.value) is int else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self.get_value(node.value.id) if isinstance(node.value, ast.Name) else None
        is_module = isinstance(owner, ModuleType) and ast.unparse(node.value) not in (self.local_names or ())
        if is_module and has_decorator(find_definition(getattr(owner, node.attr, None)), "cfunc"):
            raise StagingError(self.module, node, f"the C function {ast.unparse(node)} must be imported by name")
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not isinstance(node.ctx, ast.Load) or node.id in (self.local_names or ()):
            return node
        if node.id in self.lazy_imports:
            if self.local_names is None:
                raise StagingError(self.module, node, f"{node.id} is imported lazily, but used outside a function")
            self.used_lazy_names.add(node.id)
            return node
        value = self.get_value(node.id)
        if self.is_constant(node.id):
            return make_literal(value) if self.local_names is not None else ast.Constant(value)
        if is_c_function(find_definition(value)):
            is_own = value.__module__ == self.kernel.module
            return ast.Name(value.__name__ if is_own else self.kernel.copy_function(value))
        if self.module != self.kernel.module and node.id != "cython":
            self.import_for_copy(node)
        return node

    def import_for_copy(self, node: ast.Name) -> None:
        """Make a global of `module`, which a copied function uses, available in the kernel."""
        if node.id in vars(importlib.import_module(self.module)) and not self.declare_c_class(node):
            value = self.get_value(node.id)
            source = value.__module__ if getattr(value, "__qualname__", None) == node.id else self.module
            self.kernel.add_import(self.module, node, value, f"from {source} import {node.id}")
