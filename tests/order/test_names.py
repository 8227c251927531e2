import pytest

from probelink.order.images.diagnosis import get_qualified_name
from probelink.order.names import match_names

pytestmark = pytest.mark.quick


def test_names_match_by_root():
    symbols = [
        ("_A", 0),
        ("_C.llvm.9", 1),
        ("_duplicate", 2),
        ("_duplicate", 3),
        ("l_private", 4),
        ("-[V a:b:]", 5),
        ("_m.Tgm", 6),
    ]
    names = ["A", "x.c;C.__uniq.555.llvm.666", "y.c:duplicate", "private", "v.m;-[V a:b:]", "-[V a:b:]", "m", "_A", "B"]
    assert match_names(names, symbols, has_macho_prefix=True) == [[0], [1], [2, 3], [4], [5], [5], [6], [0], []]


def test_leading_underscore_in_a_source_name_is_significant():
    assert match_names(["exit", "_exit"], [("_exit", 0), ("__exit", 1)], has_macho_prefix=True) == [[0], [1]]
    assert match_names(["exit", "_exit"], [("_exit", 0)], has_macho_prefix=False) == [[], [0]]


@pytest.mark.parametrize(
    ("old_name", "new_name", "is_same_function"),
    [
        ("_ZN2ui4drawEi", "_ZN2ui4drawEdb", True),  # ui::draw(int), ui::draw(double, bool)
        ("_ZN1V3getEv", "_ZNK1V3getEv", True),  # The new name has a const qualifier.
        ("_Z3maxIiET_S0_", "_Z3maxIlET_S0_", True),  # int max<int>, long max<long>
        ("_ZN1VltEi", "_ZN1VltEl", True),  # operator<
        ("_ZN1VclEi", "_ZN1VclEl", True),  # operator()
        ("_Z1fB8ne180000v", "_Z1fB8ne190000v", True),  # The ABI tags differ.
        ("_ZN3app3run17h0123456789abcdefE", "_ZN3app3run17hfedcba9876543210E", True),  # The Rust hashes differ.
        ("_ZN12_GLOBAL__N_14stepEv", "step", True),
        ("_ZN2ui4drawEi", "_ZN2gl4drawEi", False),
        ("_ZN1VltEi", "_ZN1VgtEi", False),
        ("_ZN1VclEi", "_ZN1VixEi", False),
        ("_ZNKR1V1aEv", "_ZNKR1V1bEv", False),
        ("_ZZ1fvENKUlvE_clEv", "_ZZ1gvENKUlvE_clEv", False),  # The lambdas are in different functions, f and g.
        ("-[A draw]", "-[B draw]", False),
    ],
)
def test_qualified_name_is_independent_of_the_signature(old_name, new_name, is_same_function):
    assert (get_qualified_name(old_name) == get_qualified_name(new_name)) == is_same_function
