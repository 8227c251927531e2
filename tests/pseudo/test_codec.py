"""Tests the decoding, encoding and dumping of the probe and descriptor sections."""

import json
import random
import re
import struct
from typing import NamedTuple

import pytest

from probelink.errors import FormatError, ProbelinkError
from probelink.formats import pseudo_probes as codec
from probelink.pseudo.orphans import find_orphans
from probelink.pseudo.probed import ProbedFile
from testkit.profgen_programs import PROBE_FLAGS
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.pseudo.support import (
    AARCH64_FLAGS,
    CASES_DIRECTORY,
    FUZZ_RUN_COUNT,
    build_with_probes,
    corrupt_range,
    get_clang,
    get_error_message,
)

VARIANT_FLAGS = {
    "discriminators": ["-mllvm", "-enable-fs-discriminator", "-funroll-loops"],
    "aarch64": AARCH64_FLAGS,
}
LLVM_PROBE_LINE = re.compile(
    r" \[Probe\]:\tFUNC: (\S+) Index: (\d+)  (?:Discriminator: (\d+)  )?Type: (\w+)  (?:Inlined: @ (.*))?"
)


class DumpedProbe(NamedTuple):
    address: int
    function: str
    probe_index: int
    discriminator: int
    type: str
    inline_stack: str


def assert_round_trip(path):
    probed_file = ProbedFile(path)
    for section, table, _ in probed_file.sections:
        assert codec.encode_probes(table) == section.data
    for section in probed_file.binary.find_sections(codec.DESCRIPTOR_SECTION_NAMES[probed_file.binary.format]):
        assert codec.encode_descriptors(codec.decode_descriptors(section.data)) == section.data


def dump_with_llvm(program):
    options = ["--show-disassembly-only", "--show-pseudo-probe", "-o", "/dev/null"]
    probes, pending_probes = [], []  # llvm-profgen prints probes before the line that has their address
    for line in run(get_llvm_tool("llvm-profgen"), "--binary", program, *options).stdout.splitlines():
        if match := LLVM_PROBE_LINE.match(line):
            pending_probes.append((match[1], int(match[2]), int(match[3] or 0), match[4].lower(), match[5] or ""))
        elif match := re.match(r" *([0-9a-f]+):", line):
            probes += [DumpedProbe(int(match[1], 16), *fields) for fields in pending_probes]
            pending_probes = []
    return sorted(probes)


def dump_with_probelink(program):
    def convert_probe(probe):
        stack = " @ ".join(f"{frame['function']}:{frame['index']}" for frame in probe["inline_stack"])
        probe_type = probe["type"].replace(" ", "")
        return DumpedProbe(
            probe["address"], probe["function"], probe["index"], probe["discriminator"], probe_type, stack
        )

    return sorted(map(convert_probe, json.loads(run_probelink("pseudo", "dump", "--json", program).stdout)["probes"]))


def test_compiler_output_round_trips(containers_directory, lua_directory, coroutine_directory):
    for directory in containers_directory, lua_directory, coroutine_directory:
        assert_round_trip(directory / "program")
    assert_round_trip(coroutine_directory / "coroutine.o")


def test_dump_matches_llvm(containers_directory):
    program = containers_directory / "program"
    assert dump_with_probelink(program) == dump_with_llvm(program)


@pytest.mark.quick
@pytest.mark.parametrize("variant", VARIANT_FLAGS)
def test_build_variant_round_trips_and_matches_llvm(tmp_path, variant):
    program = build_with_probes(tmp_path / "program", "driver.c", "library.c", *VARIANT_FLAGS[variant])
    assert_round_trip(program)
    probes = dump_with_probelink(program)
    assert probes == dump_with_llvm(program)
    assert any(probe.discriminator for probe in probes) == (variant == "discriminators")


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_macho_object_round_trips_and_locates_indirect_calls(tmp_path, arch):
    object_path = tmp_path / "a.o"
    flags = ["-target", f"{arch}-apple-macos13", *PROBE_FLAGS]
    run(get_clang(23), *flags, "-c", CASES_DIRECTORY / "library.c", "-o", object_path)
    assert_round_trip(object_path)
    listing = run(get_llvm_tool("llvm-objdump"), "-d", "--no-show-raw-insn", object_path).stdout
    branch_addresses = {int(address, 16) for address in re.findall(r"(\w+):\s+(?:bl?r\s|(?:call|jmp)q\s+\*)", listing)}
    probe_addresses = {probe.address for probe in dump_with_probelink(object_path) if probe.type == "indirectcall"}
    assert probe_addresses and probe_addresses <= branch_addresses


@pytest.mark.quick
def test_padded_deltas_reserved_attribute_and_absolute_addresses_round_trip():
    first_tree = struct.pack("<QBB", 7, 2, 0) + b"\x01\x00" + struct.pack("<Q", 0x1000) + b"\x02\x92\xfc\xff\x7f"
    second_tree = struct.pack("<QBB", 9, 1, 0) + b"\x01\xc0\x88\x00\x05"
    table = codec.decode_probes(first_tree + second_tree)
    assert list(codec.compute_probe_addresses(table, [codec.NO_ADDRESS] * 2, {})) == [0x1000, 0xFFC, 0x1004]
    assert table.discriminator[2] == 5
    assert codec.encode_probes(table) == first_tree + second_tree


def test_text_dump_shows_address_and_inline_stack(coroutine_directory):
    dump = run_probelink("pseudo", "dump", coroutine_directory / "program").stdout
    assert re.search(r"0x[0-9a-f]+  block +_Z7collatzl\.resume\?:\d+ @ _ZL4stepl\.__uniq\.\d+:1\n", dump)


@pytest.mark.quick
def test_static_functions_with_the_same_name_are_matched_by_order(tmp_path):
    static_function = "__attribute__((noinline)) static int f(int x) { return x * x; }"
    for name in "ab":
        (tmp_path / f"{name}.c").write_text(f"{static_function} int {name}(int x) {{ return f(x); }}")
    flags = ["-shared", "-fno-unique-internal-linkage-names"]
    library = build_with_probes(tmp_path / "library", *flags, tmp_path / "a.c", tmp_path / "b.c")
    symbol_ranges = re.findall(r"(\w+) (\w+) t f\n", run(get_llvm_tool("llvm-nm"), "-nS", library).stdout)
    addresses = [probe.address for probe in dump_with_probelink(library) if probe.function == "f"]
    assert len(symbol_ranges) == 2
    for address, (start, size) in zip(addresses, symbol_ranges, strict=True):
        assert 0 <= address - int(start, 16) < int(size, 16)


@pytest.mark.quick
@pytest.mark.parametrize("command", [["pseudo", "dump"], ["pseudo", "check"], ["profgen", "-o", "x", "--binary"]])
def test_error_for_a_binary_without_probes_names_the_compiler_flag(command):
    assert "-fpseudo-probe-for-profiling" in get_error_message(run_probelink(*command, "/bin/true", check=False))


@pytest.mark.parametrize("section, description", [(".pseudo_probe", "probe"), (".pseudo_probe_desc", "descriptor")])
def test_error_for_a_truncated_section_names_the_section(tmp_path, driver_directory, section, description):
    program = driver_directory / "program"
    (tmp_path / "truncated").write_bytes(ProbedFile(program).binary.find_section(section).data[:-1])
    run(get_llvm_tool("llvm-objcopy"), f"--update-section={section}=truncated", program, "invalid", cwd=tmp_path)
    result = run_probelink("pseudo", "check", tmp_path / "invalid", check=False)
    assert f"invalid: corrupt {description} section" in get_error_message(result)


@pytest.mark.quick
@pytest.mark.parametrize(
    "contents, expected_message",
    [
        ((struct.pack("<QBB", 7, 0, 1) + b"\x01") * 100_000, "inline depth 251 exceeds the limit of 250"),
        (struct.pack("<QBB", 7, 1, 0) + b"\x01\x83\x00", "unknown probe type 3"),
        (struct.pack("<Q", 7) + b"\x80\x80\x80\x80\x10", "4294967296 does not fit in 32 bits"),
    ],
    ids=["inline depth", "probe type", "probe count"],
)
def test_out_of_range_field_is_rejected(contents, expected_message):
    with pytest.raises(FormatError, match=expected_message):
        codec.decode_probes(contents)


def test_fuzzed_sections_are_decoded_or_rejected(tmp_path, coroutine_directory):
    rng, binary, rejected_count = random.Random(1), ProbedFile(coroutine_directory / "program").binary, 0
    fuzzed_path = tmp_path / "fuzzed"
    for _ in range(FUZZ_RUN_COUNT):
        section = binary.find_section(rng.choice([".pseudo_probe", ".pseudo_probe_desc"]))
        fuzzed_path.write_bytes(corrupt_range(binary.data, rng, section.offset, section.offset + section.size))
        try:
            probed_file = ProbedFile(fuzzed_path)
        except ProbelinkError:
            rejected_count += 1
            continue
        find_orphans(probed_file)
        table = probed_file.sections[0].table
        round_trip_table = codec.decode_probes(codec.encode_probes(table))
        assert round_trip_table.probe_count == table.probe_count >= len(list(probed_file.probes()))
    assert 0 < rejected_count < FUZZ_RUN_COUNT
