import random
from pathlib import Path

import pytest

from probelink.dtrace import symbols
from probelink.dtrace.sections import plan_sections
from probelink.errors import FormatError
from probelink.formats.dof import read_dof, write_dof
from testkit.fuzzing import FUZZ_RUNS

pytestmark = pytest.mark.quick

XCODE_BLOBS = {arch: (Path(__file__).parent / f"data/node16-{arch}.dof").read_bytes() for arch in ("x86_64", "arm64")}


@pytest.fixture(params=XCODE_BLOBS)
def xcode_blob(request):
    return XCODE_BLOBS[request.param]


def test_xcode_blob_round_trips(xcode_blob):
    (provider,) = read_dof(memoryview(xcode_blob))
    assert (provider.name, len(provider.probes)) == ("node", 8)
    assert provider.attributes == [(5, 5, 4), (1, 1, 0), (1, 1, 0), (1, 1, 4), (5, 5, 4)]
    assert (provider.probes[0].name, provider.probes[0].arguments) == ("gc-done", ["int", "int", "void *"])
    assert write_dof(provider, 8) == xcode_blob


def test_section_built_from_symbols_matches_xcode_blob(xcode_blob):
    (provider,) = read_dof(memoryview(xcode_blob))
    section_address = 0x1_0400_0000
    sites_by_address = {}
    for probe in provider.probes:
        identifier = probe.name.replace("-", "__")
        argument_types = [
            dof_type.replace("int *", "node_dtrace_connection_t *").replace("char", "const char")
            for dof_type in probe.arguments
        ]
        (instance,) = probe.instances
        for symbol, offsets in (
            (symbols.format_probe_symbol("node", identifier, argument_types), instance.sites),
            (symbols.format_is_enabled_symbol("node", identifier), instance.enabled_sites),
        ):
            for offset in offsets:
                sites_by_address[section_address + offset] = symbol, "_" + instance.function, "a.o"
    metadata = [
        ("___dtrace_stability$node$v1$5_5_4_1_1_0_1_1_0_1_1_4_5_5_4", "a.o"),
        (symbols.format_typedefs_symbol("node", ["node_dtrace_connection_t"]), "a.o"),
    ]
    addresses = sorted(sites_by_address)
    (section,) = plan_sections([sites_by_address[address] for address in addresses], metadata, 8, pytest.fail)
    assert (section.name, section.size) == ("__dof_node", len(xcode_blob))
    assert section.render(addresses, section_address) == xcode_blob


def test_corrupt_blobs_raise_only_format_errors():
    rng, error_count = random.Random(1), 0
    for _ in range(FUZZ_RUNS):
        blob = bytearray(rng.choice(list(XCODE_BLOBS.values())))
        for _ in range(rng.randint(1, 6)):
            blob[rng.randrange(len(blob) // 2)] = rng.choice([0, 1, 0xFF, rng.randrange(256)])
        try:
            read_dof(memoryview(blob))
        except FormatError:
            error_count += 1
    assert error_count
