import subprocess
import sys

import pytest

from probelink.dtrace import symbols
from probelink.dtrace.sections import format_dof_type, plan_sections
from probelink.errors import ProbelinkError
from probelink.formats.dof import read_dof
from testkit.tools import SOURCE_DIRECTORY
from tests.dtrace.inputs import make_stability, make_typedefs

pytestmark = pytest.mark.quick


def make_site(probe_name="tick", *argument_types, provider="app", function="_main", object_name="a.o"):
    return symbols.format_probe_symbol(provider, probe_name, argument_types), function, object_name


def make_is_enabled_site(probe_name="tick"):
    return symbols.format_is_enabled_symbol("app", probe_name), "_main", "a.o"


def build_sections(sites, metadata=None, word_size=8, warn=pytest.fail):
    """Call `plan_sections`. By default, `metadata` has valid symbols for every provider in `sites`."""
    if metadata is None:
        providers = {symbols.get_provider_name(symbol) for symbol, _, _ in sites}
        metadata = [factory(provider=name) for name in providers for factory in (make_stability, make_typedefs)]
    return plan_sections(sites, metadata, word_size, warn)


def build_probe_records(sites, **options):
    """Return the decoded probe records for `sites`, with site n at address 16 * n and the section at 0x1000."""
    (section,) = build_sections(sites, **options)
    blob = section.render(range(0, 16 * len(sites), 16), 0x1000)
    assert len(blob) == section.size
    (provider,) = read_dof(memoryview(blob))
    return [
        (probe.name, probe.arguments, instance.function, instance.sites, instance.enabled_sites)
        for probe in provider.probes
        for instance in probe.instances
    ]


def test_probes_are_sorted_by_display_name_and_functions_are_in_reverse_order():
    sites = [
        make_site("aB"),
        make_site("a___b", "int"),
        make_site("aB", function="__Z1fv"),
        make_is_enabled_site("aB"),
        make_site("aB"),
    ]
    assert build_probe_records(sites) == [
        ("a-_b", ["int"], "main", [-4080], []),
        ("aB", [], "_Z1fv", [-4064], []),
        ("aB", [], "main", [-4096, -4032], [-4048]),
    ]


def test_probe_with_only_an_is_enabled_site_has_no_arguments():
    assert build_probe_records([make_is_enabled_site()]) == [("tick", [], "main", [], [-4096])]


def test_functions_with_the_same_truncated_name_share_a_record():
    sites = [make_site(function="_" + "f" * 127 + suffix) for suffix in "ab"]
    assert build_probe_records(sites) == [("tick", [], "f" * 127, [-4096, -4080], [])]


def test_conflicting_signatures_warn_and_use_the_first():
    warnings = []
    sites = [make_is_enabled_site(), make_site("tick", "int"), make_site("tick", "long", object_name="b.o")]
    assert build_probe_records(sites, warn=warnings.append)[0][1] == ["int"]
    assert warnings == ["DTrace probe app:::tick has argument types (int) in a.o but (long) in b.o; using the first"]


def test_typedefs_symbols_may_differ_in_order():
    metadata = [make_stability(), make_typedefs("a_t", "b_t"), make_typedefs("b_t", "a_t", object_name="b.o")]
    assert build_probe_records([make_site("tick", "a_t *", "b_t")], metadata=metadata)[0][1] == ["int *", "int"]


@pytest.mark.parametrize(
    ("symbol_type", "expected"),
    [("t **", "int **"), ("const char *const *", "char **"), ("struct t *", "struct t *"), ("tt", "tt")],
)
def test_dof_types_omit_qualifiers_and_replace_typedefs(symbol_type, expected):
    assert format_dof_type(symbol_type, {"t"}) == expected


def test_32_bit_blob_without_is_enabled_sites_is_ilp32_and_has_seven_sections():
    blob = build_sections([make_site()], word_size=4)[0].render([0], 64)
    data_model, section_count = blob[4], int.from_bytes(blob[28:32], "little")
    assert (data_model, section_count) == (1, 7)


def test_sections_are_sorted_and_have_unique_names():
    sites = [make_site(provider=name) for name in ("zeta", "longprefix_c", "longprefix_a", "longprefi")]
    assert [(section.name, section.provider.name) for section in build_sections(sites)] == [
        ("__dof_longprefi", "longprefi"),
        ("__dof_longprefi0", "longprefix_a"),
        ("__dof_longprefi1", "longprefix_c"),
        ("__dof_zeta", "zeta"),
    ]


def test_provider_without_live_sites_has_no_section():
    assert build_sections([], [make_stability(), make_typedefs()]) == []


def test_limits_are_inclusive():
    assert build_sections([make_site("n" * 63, "t" * 127, *["int"] * 254, provider="p" * 53)])


def test_provider_count_above_the_dyld_limit_warns():
    warnings = []
    assert len(build_sections([make_site(provider=f"p{index}x") for index in range(18)], warn=warnings.append)) == 18
    assert "18 DTrace providers exceed dyld's limit of 17" in warnings[0]


@pytest.mark.parametrize(
    ("metadata", "expected_message"),
    [
        ([make_typedefs()], "a.o: DTrace provider app: no ___dtrace_stability$app symbol"),
        ([make_stability(), make_typedefs(provider="other")], "no ___dtrace_typedefs$app symbol"),
        ([make_stability(), make_stability("app", [(5, 5, 5)] * 5, "b.o")], "b.o: DTrace provider app: _"),
        (
            [make_stability(), make_typedefs(), make_typedefs("t", object_name="b.o")],
            "conflicts with ___dtrace_typedefs$app$v2",
        ),
        ([make_stability(attributes=[(1, 1, 6)] * 5), make_typedefs()], "a.o: malformed DTrace symbol"),
        ([make_stability(), ("___dtrace_typedefs$app$v3", "a.o")], "a.o: malformed DTrace symbol"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_metadata_symbols_are_rejected(metadata, expected_message):
    with pytest.raises(ProbelinkError) as exception_info:
        build_sections([make_site()], metadata)
    assert expected_message in str(exception_info.value)


@pytest.mark.parametrize(
    ("symbol", "expected_message"),
    [
        ("___dtrace_probe$app$x$v1$6", "a.o: malformed DTrace symbol"),
        ("___dtrace_probe$app$x$v1$00", "a.o: malformed DTrace symbol"),
        ("___dtrace_probe$app", "a.o: malformed DTrace symbol"),
        ("___dtrace_app___x", "a.o: branch to ___dtrace_app___x, which is neither"),
    ],
)
def test_invalid_site_symbols_are_rejected(symbol, expected_message):
    with pytest.raises(ProbelinkError) as exception_info:
        build_sections([(symbol, "_f", "a.o")], [])
    assert expected_message in str(exception_info.value)


@pytest.mark.parametrize(
    ("sites", "expected_message"),
    [
        ([make_site(provider="app2")], "ends in a digit"),
        ([make_site(provider="p" * 54)], "the provider name is 54 bytes long, which exceeds the kernel limit of 53"),
        ([make_site(provider="objc")], "reserved"),
        ([make_site("n" * 64)], "is 64 bytes long, which exceeds the kernel limit of 63"),
        ([make_site("tick", "t" * 128)], "args[0] of probe tick is 128 bytes long"),
        ([make_site("tick", *["int"] * 256)], "has 256 arguments"),
        ([make_site()] * 65536, "65536 sites in function main, which exceeds the limit of 65535"),
        ([make_site(function=f"_f{index}") for index in range(7000)], "exceeds the kernel limit of 524287"),
        ([make_site(provider=f"p{index}x") for index in range(65)], "65 DTrace providers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_providers_that_violate_kernel_limits_are_rejected(sites, expected_message):
    with pytest.raises(ProbelinkError) as exception_info:
        build_sections(sites)
    assert expected_message in str(exception_info.value)


@pytest.mark.parametrize(
    ("addresses", "expected_message"), [([8, 8], "the same address"), ([8, 1 << 32], "more than 2 GiB")]
)
def test_duplicate_and_out_of_range_site_addresses_are_rejected(addresses, expected_message):
    with pytest.raises(ProbelinkError, match=expected_message):
        build_sections([make_site(), make_site()])[0].render(addresses, 64)


def test_modules_used_by_the_linker_avoid_slow_imports():
    script = "import sys, probelink.dtrace.sections, probelink.dtrace.sites; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=SOURCE_DIRECTORY, text=True).split()
    assert not {"re", "typing", "dataclasses", "pathlib", "collections"} & set(modules)
