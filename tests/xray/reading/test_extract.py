"""Tests `probelink xray extract`, including files that llvm-xray rejects or decodes incorrectly."""

import re

import pytest
import yaml

from probelink.errors import ProbelinkError
from probelink.xray.reading.instrumentation_map import InstrumentationMap
from testkit.fuzzing import FUZZ_RUNS, corrupt_bytes
from testkit.tools import get_llvm_tool, run
from tests.xray.reading.support import INSTRUMENT_FLAGS, read_folded_stacks, run_llvm_xray, run_xray

SOURCE = """
volatile int sink;
__attribute__((noinline)) static void callee(void) { sink = 1; }
void _start(void) { callee(); sink = 2; }
"""
# The first bytes of an entry sled, by target triple. They encode a jump over the rest of the sled.
ENTRY_SLED_PREFIXES = {
    "x86_64-linux-gnu": "eb09",
    "aarch64-linux-gnu": "08000014",
    "armv7-linux-gnueabihf": "050000ea",
    "hexagon-unknown-linux-musl": "0ac00058",
    "arm64-apple-macos13": "08000014",
    "x86_64-apple-macos13": "eb09",
}
X86_RETURN = "c3"


def build_binary(directory, triple, *flags, link=True):
    """Compile SOURCE for `triple`, and return the path of the linked binary, or of the object unless `link`."""
    clang = [get_llvm_tool("clang"), "-target", triple]
    object_path = directory / f"{triple}.o"
    run(*clang, *INSTRUMENT_FLAGS, *flags, "-xc", "-c", "-", "-o", object_path, input=SOURCE)
    if not link:
        return object_path
    output_kind = "-dynamiclib" if "apple" in triple else "-static"
    run(*clang, "-nostdlib", "-fuse-ld=lld", output_kind, object_path, "-o", directory / triple)
    return directory / triple


def read_symbol_addresses(path):
    """Return the addresses of the functions of SOURCE according to llvm-nm."""
    # The pattern strips Mach-O's underscore prefix, so one is first added to ELF's `_start`.
    listing = run(get_llvm_tool("llvm-nm"), path).stdout.replace(" _s", " __s")
    matches = re.findall(r"^(\w+) [tT] _?(callee|_start)$", listing, re.MULTILINE)
    return {name: int(address, 16) for address, name in matches}


@pytest.mark.parametrize("flags", ["", "-s", "-symbolize -no-demangle"])
def test_output_matches_llvm_xray(record_scenario, flags):
    arguments = ["extract", *flags.split(), record_scenario("make_nested_calls", "basic").program]
    assert run_xray(*arguments).stdout == run_llvm_xray(*arguments).stdout


@pytest.mark.parametrize("variant", ["linked", "object", "-ffunction-sections", "-fno-xray-function-index"])
@pytest.mark.parametrize("triple", ENTRY_SLED_PREFIXES)
def test_sled_addresses_match_symbols_and_code(tmp_path, triple, variant):
    flags = [variant] if variant.startswith("-") else []
    path = build_binary(tmp_path, triple, *flags, link=variant == "linked")
    sleds = yaml.safe_load(run_xray("extract", "-s", path).stdout)
    symbol_addresses = read_symbol_addresses(path)
    assert [(sled["id"], sled["function-name"], sled["kind"]) for sled in sleds] == [
        (1, "_start", "function-enter"),
        (1, "_start", "function-exit"),
        (2, "callee", "function-enter"),
        (2, "callee", "function-exit"),
    ]
    assert all(sled["function"] == symbol_addresses[sled["function-name"]] for sled in sleds)
    assert [sled["address"] for sled in sleds[::2]] == [symbol_addresses["_start"], symbol_addresses["callee"]]
    instrumentation_map = InstrumentationMap(path)
    for sled in instrumentation_map.sleds:  # an exit sled starts like an entry sled, except on x86-64
        expected_prefix = X86_RETURN if sled.kind and "x86" in triple else ENTRY_SLED_PREFIXES[triple]
        assert instrumentation_map.binary.read(sled.address, 4).hex().startswith(expected_prefix)


def test_universal_file_yields_one_document_per_slice(tmp_path):
    slice_paths = [build_binary(tmp_path, triple) for triple in ("x86_64-apple-macos13", "arm64-apple-macos13")]
    universal_path = tmp_path / "universal"
    run(get_llvm_tool("llvm-lipo"), "-create", *slice_paths, "-output", universal_path)
    assert run_xray("extract", "--arch", "arm64", universal_path).stdout == run_xray("extract", slice_paths[1]).stdout
    expected = [yaml.safe_load(run_xray("extract", path).stdout) for path in slice_paths]
    assert list(yaml.safe_load_all(run_xray("extract", universal_path).stdout)) == expected


def test_typed_event_sled_is_listed(tmp_path):
    source = 'int main(void) { __xray_typedevent(1, "a", 1); }'
    flags = ["-fxray-always-emit-typedevents", "-xc", "-", "-o", tmp_path / "program"]
    run(get_llvm_tool("clang"), *INSTRUMENT_FLAGS, *flags, input=source)
    assert "kind: typed-event" in run_xray("extract", tmp_path / "program").stdout


def test_yaml_map_symbolizes_like_its_binary(record_scenario, tmp_path):
    recording = record_scenario("make_nested_calls", "basic")
    map_text = run_llvm_xray("extract", "-s", recording.program).stdout
    (tmp_path / "map").write_bytes(("\ufeff" + map_text.replace("\n", "\r\n")).encode())
    assert read_folded_stacks("-m", tmp_path / "map", recording.log) == read_folded_stacks(*recording.arguments)


def test_binary_without_sleds_is_an_error():
    result = run_xray("extract", "/bin/true", check=False)
    assert result.returncode == 1
    assert "has no XRay sleds" in result.stderr


@pytest.mark.parametrize("fuzzed_part", ["map", ".debug_line"])
def test_fuzzed_map_or_line_table_is_read_or_rejected(tmp_path, fuzzed_part):
    program = build_binary(tmp_path, "x86_64-linux-gnu", "-g")
    original_bytes = (
        run_xray("extract", "-s", program, text=False).stdout if fuzzed_part == "map" else program.read_bytes()
    )
    section = InstrumentationMap(program).binary.find_section(fuzzed_part)
    start, end = (section.offset, section.offset + section.size) if section else (0, len(original_bytes))
    outcomes = set()
    for seed in range(FUZZ_RUNS):
        fuzzed_path = tmp_path / str(seed)
        fuzzed_bytes = corrupt_bytes(original_bytes[start:end], seed).ljust(end - start)
        fuzzed_path.write_bytes(original_bytes[:start] + fuzzed_bytes + original_bytes[end:])
        try:
            fuzzed_map = InstrumentationMap(fuzzed_path)
            addresses = fuzzed_map.function_addresses
            outcomes.add(len(fuzzed_map.find_source_locations(set(addresses.values())) if section else addresses))
        except ProbelinkError as error:
            assert str(error).startswith(str(fuzzed_path))
            outcomes.add("rejected")
        fuzzed_path.unlink()
    assert outcomes >= {2, "rejected"}
