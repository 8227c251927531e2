"""Imports follow the layers and have no cycles, and a link imports no module that is slow to load."""

import ast
import sys
from functools import cache
from graphlib import TopologicalSorter

import pytest

from testkit import tools
from testkit.workloads import build_workload

pytestmark = pytest.mark.quick

# A package or module may import only itself and those on later lines.
PACKAGE_LAYERS = [
    {"__main__"},
    {"cli"},
    {"linker", "check"},
    {"order"},
    {"dtrace", "xray", "pseudo"},
    {"html", "isa"},
    {"formats"},
    {"columns"},
    {"files", "demangle"},
    {"errors", "named_tuples"},
]
LINKER_LAYERS = [
    {"driver"},
    {"pipeline"},
    {"relocatable"},
    {"reports"},
    {"write"},
    {"linkedit"},
    {"layout"},
    {"bind"},
    {"probes"},
    {"optimize"},
    {"symbols"},
    {"parse"},
    {"load"},
    {"diagnostics", "patterns", "sections", "synthetic"},
    {"context"},
    {"options", "timing"},
    {"arch"},
    {"model"},
]
SLOW_MODULES = {"typing", "re", "pathlib", "dataclasses", "argparse", "functools", "enum", "json", "numpy", "cython"}


def find_modules(root, package):
    paths = (root / package).rglob("*.py")
    return {".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


def list_imports(path, known_modules):
    """Return the modules that `path` imports, lazily or not, at any depth."""
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            imported.update(name if name in known_modules else node.module or "." for name in names)
    return imported


@cache
def build_import_graph():
    """Return the imports among probelink's modules. The root package is left out: it is the public API."""
    modules = find_modules(tools.SOURCE_DIRECTORY, "probelink")
    del modules["probelink"]
    return {module: list_imports(path, modules) & modules.keys() for module, path in modules.items()}


@pytest.mark.parametrize(("prefix", "layers"), [("probelink.", PACKAGE_LAYERS), ("probelink.linker.", LINKER_LAYERS)])
def test_imports_point_to_lower_layers(prefix, layers):
    graph = build_import_graph()
    depths = {name: depth for depth, layer in enumerate(layers) for name in layer}
    components = {
        module: module.removeprefix(prefix).partition(".")[0] for module in graph if module.startswith(prefix)
    }
    assert set(components.values()) == set(depths)
    violations = [
        f"{module} imports {imported}"
        for module, component in components.items()
        for imported in graph[module] & components.keys()
        if components[imported] != component and depths[components[imported]] <= depths[component]
    ]
    assert violations == []


def test_modules_have_no_import_cycle():
    graph = build_import_graph()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize(
    ("package", "forbidden"), [("tests", {"bench"}), ("bench", {"tests"}), ("testkit", {"tests", "bench"})]
)
def test_tests_and_benchmarks_share_only_testkit(package, forbidden):
    paths = find_modules(tools.REPOSITORY_ROOT, package).values()
    imported_packages = {name.partition(".")[0] for path in paths for name in list_imports(path, ())}
    assert "testkit" in imported_packages
    assert imported_packages & forbidden == set()


@pytest.mark.parametrize(
    "program",
    [
        "import sys, probelink; probelink.link(*sys.argv[1:])",
        "import sys, probelink.cli; probelink.cli.main(['link', *sys.argv[1:]])",
    ],
    ids=["api", "command"],
)
def test_a_link_imports_no_slow_module(tmp_path, program):
    command = [sys.executable, "-S", "-X", "importtime", "-c", program, "@link.rsp", "-o", tmp_path / "lua"]
    result = tools.run(*command, cwd=build_workload("lua-arm64"), env={"PYTHONPATH": str(tools.SOURCE_DIRECTORY)})
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "probelink.linker.pipeline" in modules
    assert modules & SLOW_MODULES == set()


def test_a_module_with_c_scalars_is_a_kernel():
    """Only `import cython` makes the build compile a module, and a linter removes that line if it is unused."""
    texts = {path: path.read_text() for path in tools.SOURCE_DIRECTORY.rglob("*.py")}
    assert [path for path, text in texts.items() if ": i64 = " in text and "\nimport cython\n" not in text] == []
