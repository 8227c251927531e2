"""Tests that the XRay tables list each sled in the output exactly once, and contain no other entries."""

import random
import re
import struct

import pytest

from probelink.formats.binary import open_binary
from testkit import tools
from testkit.project import Project
from tests.linker.fuzzing import FuzzOutcomes, get_fuzz_run_count, link_ignoring_warnings
from tests.linker.llvm_tools import run_llvm_tool, run_objdump

XRAY_FLAGS = "-fxray-instrument", "-fxray-instruction-threshold=1", "-faddrsig"
SHARED_SOURCE = (
    'extern "C" [[gnu::noinline]] inline int shared(int n) { int s = 0; while (n) s += n-- * s + 1; return s; }\n'
)
FIRST_SOURCE = f"""{SHARED_SOURCE}
    extern "C" {{
    int second(int);
    int unused(int n) {{ return n ^ 99; }}
    [[gnu::noinline]] int identical1(int n) {{ return n * n + 3; }}
    [[gnu::noinline]] int identical2(int n) {{ return n * n + 3; }}
    int (*volatile table[])(int) = {{identical1, identical2}};
    int main() {{ return table[0](1) + table[1](2) + shared(1) + second(2); }}
    }}
"""
ALL_FUNCTIONS = {"before", "main", "second", "shared", "identical1", "identical2", "unused"}
SECOND_SOURCE = f"""{SHARED_SOURCE}
    extern "C" int before(int n) {{ return shared(n) - 7; }}
    extern "C" int second(int n) {{ return before(n) + 7; }}
"""
# A sled starts with a jump over its no-ops, except that an x86_64 exit sled starts with a return instruction.
SLED_PREFIXES = {"arm64": (bytes.fromhex("08000014 1f2003d5"),), "x86_64": (b"\xeb\x09\x66\x0f", b"\xc3\x2e\x66\x0f")}
MAP_ENTRY = struct.Struct("<qqB15x")


def convert_to_older_format(assembly):
    """Convert `assembly` to the older format: one unreferenced atom per table, and two addresses per index entry."""
    assembly = re.sub(
        r"\.quad\s+lxray_sleds_start(\d+)-.*\n.*", r".quad lxray_sleds_start\1\n.quad Lxray_sleds_end\1", assembly
    )
    return assembly.replace("lxray_", "Lxray_").replace(",regular,live_support", "")


FORMAT_CONVERTERS = {
    "recent": lambda text: text,
    "older": convert_to_older_format,
    "unsplit": lambda text: text.replace(".subsections_via_symbols", ""),
}


def compile_objects(project, *table_formats):
    """Compile two objects in `table_formats`. Their definitions of `shared` differ, so their sled offsets differ."""
    object_paths = []
    for name, source, optimization_flag, table_format in zip(
        "ab", (FIRST_SOURCE, SECOND_SOURCE), ("-O1", "-O0"), table_formats, strict=True
    ):
        assembly = project.compile(f"{name}.cpp", source, *XRAY_FLAGS, optimization_flag, "-S").read_text()
        object_paths.append(project.compile(f"{name}.s", FORMAT_CONVERTERS[table_format](assembly)))
    return object_paths


def verify_tables(project, image, has_absolute_index=False):
    """Verify the XRay tables of `image`, run it, and return the sorted names of the instrumented functions."""
    binary = open_binary(image.output_path)
    text_section, map_section, index_section = [
        binary.find_section(name) for name in ("__text", "xray_instr_map", "xray_fn_idx")
    ]
    entries = []
    for entry_index, (sled_offset, function_offset, _) in enumerate(MAP_ENTRY.iter_unpack(map_section.data)):
        entry_address = map_section.address + entry_index * MAP_ENTRY.size
        entries.append((entry_address + sled_offset, entry_address + 8 + function_offset))
        sled_bytes = bytes(text_section.data[entry_address + sled_offset - text_section.address :])
        assert sled_bytes.startswith(SLED_PREFIXES[project.arch])
    assert len(set(entries)) == len(entries)

    indexed_count, function_addresses = 0, []
    for entry_index, (first_field, second_field) in enumerate(struct.iter_unpack("<qq", index_section.data)):
        if has_absolute_index:
            start_address, sled_count = first_field, (second_field - first_field) // MAP_ENTRY.size
        else:
            start_address, sled_count = index_section.address + 16 * entry_index + first_field, second_field
        assert start_address == map_section.address + indexed_count * MAP_ENTRY.size
        (function_address,) = {
            function_address for _, function_address in entries[indexed_count : indexed_count + sled_count]
        }
        function_addresses.append(function_address)
        indexed_count += sled_count
    assert indexed_count == len(entries) and len(set(function_addresses)) == len(function_addresses)

    fixups = run_objdump(image, "--rebase", "--bind", "--weak-bind")
    assert "xray_instr_map" not in fixups and ("xray_fn_idx" in fixups) == has_absolute_index
    for listing in (tools.run_probelink("xray", "extract", image), run_llvm_tool("llvm-xray", "extract", image)):
        extracted_entries = re.findall(r"id: (\d+), address: (\w+), function: (\w+)", listing.stdout)
        assert [
            (int(sled_address, 16), int(function_address, 16))
            for _, sled_address, function_address in extracted_entries
        ] == entries
        assert all(
            function_addresses[int(function_id) - 1] == int(function_address, 16)
            for function_id, _, function_address in extracted_entries
        )
    assert project.run(image, check=False).returncode == 15

    lines = run_llvm_tool("llvm-nm", "--defined-only", image).stdout.splitlines()
    names = {int(line.split()[0], 16): line.split()[2][1:] for line in reversed(lines)}
    return sorted(names[function_address] for function_address in function_addresses)


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
@pytest.mark.parametrize("table_formats", [("recent", "recent"), ("older", "older"), ("older", "recent")], ids="-".join)
def test_entries_of_dead_coalesced_and_folded_functions_are_removed(tmp_path, arch, table_formats):
    project = Project(tmp_path, arch)
    inputs = compile_objects(project, *table_formats)
    order_file = project.write_file("order", "_second\n_identical2\nlxray_sleds_start2\nlxray_fn_idx1\n_main")
    for options, removed_functions in [
        ([], []),
        (["-dead_strip"], ["unused"]),
        (["--icf=all"], ["identical2"]),
        (["--icf=safe_thunks", "-dead_strip"], ["identical2", "unused"]),
        (
            ["--icf=all", "-dead_strip", "-order_file", order_file, "--bp-compression-sort=both"],
            ["identical2", "unused"],
        ),
    ]:
        image = project.link(*inputs, "-no_fixup_chains", *options)
        expected = sorted(ALL_FUNCTIONS - set(removed_functions))
        assert verify_tables(project, image, has_absolute_index="recent" not in table_formats) == expected


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_entries_of_an_unsplit_non_prevailing_definition_are_removed(tmp_path, arch):
    project = Project(tmp_path, arch)
    image = project.link(*compile_objects(project, "recent", "unsplit"), "-no_fixup_chains")
    assert verify_tables(project, image) == sorted(ALL_FUNCTIONS)


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
@pytest.mark.parametrize("table_format", ["recent", "older"])
def test_tables_survive_a_relocatable_link(tmp_path, arch, table_format):
    project = Project(tmp_path, arch)
    merged_object = project.link("-r", *compile_objects(project, table_format, table_format), output_path="merged.o")
    image = project.link(merged_object, "-no_fixup_chains", "-dead_strip", "--icf=all")
    assert verify_tables(project, image, table_format == "older") == sorted(ALL_FUNCTIONS - {"identical2", "unused"})


def test_uncompiled_kernels_produce_the_same_output(tmp_path, uncompiled):
    project = Project(tmp_path)
    arguments = *compile_objects(project, "older", "recent"), "-dead_strip", "--icf=all"
    expected = project.link(*arguments).output_path.read_bytes()
    assert expected == project.link(*arguments, source=uncompiled).output_path.read_bytes()


@pytest.mark.parametrize(
    ("table_assembly", "expected_message"),
    [
        (".quad _f", "is not a multiple of the entry size"),
        (".space 32", "does not start with a relocation"),
        (".quad _f, _f, 0, 0\n.section __DATA,xray_fn_idx\n.quad _f, _f", "does not refer to an xray_instr_map entry"),
    ],
)
def test_corrupt_tables_are_rejected(tmp_path, table_assembly, expected_message):
    project = Project(tmp_path)
    object_path = project.compile(
        "a.s", f".p2align 2\n_f: ret\n.section __DATA,xray_instr_map\n.p2align 3\n{table_assembly}"
    )
    result = project.link(object_path, "-dylib", check=False)
    assert result.returncode == 1 and "a.o" in result.stderr and expected_message in result.stderr


@pytest.mark.parametrize("arch", ["arm64", "x86_64"])
def test_corrupt_objects_link_or_are_rejected(tmp_path, arch):
    inputs = compile_objects(Project(tmp_path, arch), "older", "recent")
    arguments = "-arch", arch, "-macos_version_min", "13.0", "--tail-merge-strings", *inputs, "-o", tmp_path / "out"
    icf_options = ["--icf=all", "--icf=safe", "--icf=safe_thunks"]
    for icf_option in icf_options:
        link_ignoring_warnings(*arguments, icf_option)
    outcomes = FuzzOutcomes()
    for seed in range(get_fuzz_run_count(100)):
        rng = random.Random(seed)
        fuzzed_path = rng.choice(inputs)
        original_bytes = fuzzed_path.read_bytes()
        contents = bytearray(original_bytes)
        for _ in range(rng.randrange(1, 4)):
            contents[rng.randrange(len(contents))] = rng.choice([0, 1, 8, 32, 255, rng.randrange(256)])
        fuzzed_path.write_bytes(contents)
        for message in outcomes.try_link(seed, *arguments, rng.choice(icf_options)):
            # A corrupted definition can be reported as an undefined symbol in the other object.
            assert fuzzed_path.name in message or message.startswith("undefined symbol"), f"seed {seed}"
        fuzzed_path.write_bytes(original_bytes)
    outcomes.assert_minimum_fractions(link_fraction=0.3, error_fraction=0.3)
