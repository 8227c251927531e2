"""Each rewrite that staging makes, and each construct that it refuses."""

import importlib
import sys
from textwrap import dedent

import pytest

from kernel_build.declarations import declare_records
from kernel_build.sources import StagingError, parse_kernel
from kernel_build.staging import StagedKernel

pytestmark = pytest.mark.quick

PREAMBLE = "import cython\nfrom probelink.columns.types import Bytes, I32s, U8s, i64, u8\n"
RECORD = """
    @cython.final
    @cython.cclass
    class Rows:
        count: i64
        values: I32s
        label: str
"""
INCREMENT = """
    STEP = {step}

    @cython.ccall
    @cython.nogil
    def increment(value: i64) -> i64:
        return value + STEP
"""


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """A function that returns the staged text of a kernel, given its source and those of the kernels it imports."""
    monkeypatch.syspath_prepend(tmp_path)

    def stage_source(source, **other_kernels):
        for module, text in {"main": source, **other_kernels}.items():
            path = tmp_path.joinpath("sample", *module.split("__")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(PREAMBLE + dedent(text))
        importlib.invalidate_caches()
        return StagedKernel("sample.main").generate_source()

    yield stage_source
    parse_kernel.cache_clear()
    for module in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[module]


def test_type_aliases_become_c_types_and_other_annotations_are_removed(stage):
    staged = stage("""
        def count(data: Bytes, rows: I32s, flag: bool, names: list[str]) -> int:
            total: i64 = 0
            label: str = ""
    """)
    assert (
        "def count(data: cython.const[cython.uchar][::1], rows: cython.int[::1], flag: cython.bint, names):" in staged
    )
    assert "    total: cython.longlong = 0\n    label = ''\n" in staged
    assert "probelink.columns.types" not in staged


def test_an_index_type_becomes_the_c_type_that_it_aliases(stage):
    staged = stage("""
        from probelink.linker.model.ids import AtomId, AtomIds

        def visit(atom: AtomId, atoms: AtomIds) -> None: ...
    """)
    assert "def visit(atom: cython.longlong, atoms: cython.int[::1]):" in staged
    assert "AtomId" not in staged


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("7", "7"),
        ("1 << 40", "cython.cast(cython.longlong, 1099511627776)"),
        ("1 << 63", "cython.cast(cython.ulonglong, 9223372036854775808)"),
    ],
)
def test_an_imported_constant_becomes_a_c_literal(stage, value, expected):
    staged = stage("from sample.limits import LIMIT\ndef get_limit():\n    return LIMIT", limits=f"LIMIT = {value}")
    assert f"return {expected}\n" in staged
    assert "LIMIT" not in staged


def test_a_wide_literal_in_a_function_becomes_a_c_literal(stage):
    assert "cython.cast(cython.longlong, 4294967296)" in stage("def get_limit():\n    return 0x1_0000_0000")


def test_an_imported_c_function_is_copied_with_the_constants_of_its_own_module(stage):
    source = "from sample.steps import increment\nSTEP = 9\ndef run():\n    return increment(1)"
    staged = stage(source, steps=INCREMENT.format(step=2))
    assert "return sample__steps__increment(1)" in staged
    assert "@cython.cfunc\n@cython.nogil\n" in staged
    assert "return value + 2" in staged


def test_c_functions_from_modules_with_the_same_base_name_get_separate_copies(stage):
    staged = stage(
        """
        from sample.first.steps import increment
        from sample.second.steps import increment as increment_more

        def run():
            return increment(1), increment_more(1)
        """,
        first__steps=INCREMENT.format(step=2),
        second__steps=INCREMENT.format(step=3),
    )
    assert "(sample__first__steps__increment(1), sample__second__steps__increment(1))" in staged
    assert "return value + 2" in staged
    assert "return value + 3" in staged


def test_a_copied_function_imports_the_globals_that_it_uses(stage):
    checks = "from probelink.errors import FormatError\n@cython.cfunc\ndef check() -> None:\n    raise FormatError"
    staged = stage("from sample.checks import check\ndef run():\n    check()", checks=checks)
    assert "from probelink.errors import FormatError\n" in staged


def test_a_record_is_declared_in_a_pxd_and_keeps_its_column_annotations(stage):
    staged = stage(RECORD)
    assert "\nclass Rows:\n    __annotations__ = {'count': None, 'values': _column_types.I32s, 'label': None}" in staged
    assert "cython.cclass" not in staged
    assert declare_records("sample.main")[0].splitlines()[1:] == [
        "@cython.final",
        "cdef class Rows:",
        "    cdef public long long count",
        "    cdef public int[::1] values",
        "    cdef public object label",
    ]


def test_an_imported_record_is_cimported(stage):
    staged = stage("from sample.rows import Rows\n@cython.cclass\nclass Owner:\n    rows: Rows", rows=RECORD)
    assert "from cython.cimports.sample.rows import Rows\n" in staged
    text, dependencies = declare_records("sample.main")
    assert "from sample.rows cimport Rows\ncdef class Owner:\n    cdef public Rows rows\n" in text
    assert dependencies == {"sample.rows"}


def test_a_class_with_c_methods_declares_its_fields_as_public(stage):
    staged = stage("""
        @cython.cclass
        class Counter:
            count: i64

            @cython.cfunc
            def reset(self) -> None: ...
    """)
    assert "count = cython.declare(cython.longlong, visibility='public')" in staged


@pytest.mark.parametrize(
    ("result", "c_type", "exception_value"),
    [
        ("None", "int", "-1, check=False"),
        ("bool", "bint", "-1, check=False"),
        ("u8", "uchar", "253, check=True"),
        ("i64", "longlong", "2128394903, check=True"),
    ],
)
def test_a_c_function_reports_exceptions_through_its_result(stage, result, c_type, exception_value):
    staged = stage(f"@cython.cfunc\ndef run() -> {result}: ...")
    assert f"@cython.exceptval({exception_value})\ndef run() -> cython.{c_type}:" in staged


def test_a_c_function_without_a_result_returns_zero_on_every_path(stage):
    staged = stage("@cython.cfunc\ndef run(flag: bool) -> None:\n    if flag:\n        return\n    print()")
    assert staged.endswith("    if flag:\n        return 0\n    print()\n    return 0\n")


def test_adjacent_bytes_are_addressed_from_one_pointer_whatever_the_variable_names(stage):
    staged = stage("""
        @cython.cfunc
        @cython.boundscheck(False)
        def load(buffer: Bytes, position: i64) -> i64:
            return buffer[position] | buffer[position + 1] << 8
    """)
    assert (
        "_base_pointer = cython.address(buffer[position])\n    return _base_pointer[0] | _base_pointer[1] << 8"
        in staged
    )


def test_a_lazy_import_moves_before_the_statement_that_uses_it(stage):
    staged = stage("""
        lazy import missing_library
        lazy from collections.abc import Callable
        lazy from json import dumps, loads

        def encode(get_value: Callable) -> str:
            if get_value:
                return dumps(get_value())
    """)
    assert staged.splitlines()[2:] == [
        "def encode(get_value):",
        "    if get_value:",
        "        from json import dumps",
        "        return dumps(get_value())",
    ]


def test_docstrings_are_removed(stage):
    assert stage('def run():\n    "Do nothing."').endswith("def run():\n    pass\n")


def test_type_statements_and_type_parameters_are_removed(stage):
    staged = stage("type Pair = tuple[int, int]\ndef select[T](item: T, pair: Pair) -> T:\n    return item")
    assert "Pair = object\ndef select(item, pair):" in staged


def test_a_list_of_exception_types_is_parenthesized(stage):
    assert "except (KeyError, IndexError):" in stage("try:\n    pass\nexcept KeyError, IndexError:\n    pass")


UNCHECKED = "@cython.boundscheck(False)\ndef load(data: Bytes, other: Bytes, offset: i64) -> i64:\n    "


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (UNCHECKED + "return offset", "has no subscript to merge"),
        (UNCHECKED + "return data[1 + offset]", r"data\[1 \+ offset\] is not of the form"),
        (UNCHECKED + "if offset:\n        return data[offset]", "in a simple statement"),
        (UNCHECKED + "return data[offset] | other[offset]", r"both data\[offset\] and other\[offset\]"),
        ("def run(value: i128): ...", "the annotation i128 is not defined"),
        ("type RowId = i64", "RowId is a C type"),
        ("class Stack[T]: ...", "the class Stack is generic"),
        ("from typing import NamedTuple\nclass Point(NamedTuple):\n    x: int", "Point may need its annotations"),
        ("lazy import json\nENCODER = json.dumps", "json is imported lazily, but used outside a function"),
        (
            "lazy import json\n@cython.nogil\ndef run():\n    json.dumps(0)",
            "without the GIL, so it cannot use a lazy import",
        ),
        ("lazy from sample.other import Rows\ndef run(rows: Rows): ...", "the record Rows cannot be imported lazily"),
        ("from sample import other\ndef run():\n    other.check()", "other.check must be imported by name"),
        ("from sample.other import check\nNAMES = []\ndef run():\n    check()", "NAMES has a different value"),
    ],
)
def test_a_construct_that_cannot_be_rewritten_is_an_error(stage, source, message):
    other = dedent(RECORD) + "NAMES = []\n@cython.cfunc\ndef check() -> None:\n    print(NAMES)"
    with pytest.raises(StagingError, match=rf"^sample\.\w+, line \d+: .*{message}"):
        stage(source, other=other)


def test_a_package_cannot_be_a_kernel(stage, tmp_path):
    (tmp_path / "sample").mkdir()
    (tmp_path / "sample/__init__.py").write_text(PREAMBLE)
    with pytest.raises(StagingError, match="a package cannot be a kernel"):
        StagedKernel("sample.__init__").generate_source()
