import json
import random
import re
from dataclasses import asdict

import pytest

from probelink.dtrace.listing import list_probes
from probelink.dtrace.sections import plan_sections
from probelink.errors import ProbelinkError
from probelink.formats.binary import open_binary
from probelink.formats.macho import constants as macho
from probelink.formats.macho import records
from testkit.dtrace_inputs import NODE_PACKAGES, fetch_xcode_node
from testkit.fuzzing import FUZZ_RUNS
from testkit.project import Project
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.dtrace.inputs import (
    IS_ENABLED_SYMBOL,
    PROBE_SYMBOL,
    TARGETS,
    assemble_main,
    assemble_site_pair,
    make_stability,
    make_typedefs,
)

C_SOURCE = """
    void __dtrace_probe$app$tail__call$v1$696e74$63686172202a(int, char *);
    int __dtrace_isenabled$app$tail__call$v1(void);
    int f(void) { return __dtrace_isenabled$app$tail__call$v1() + 1; }
    void tail(int x) { __dtrace_probe$app$tail__call$v1$696e74$63686172202a(x, 0); }
"""


@pytest.mark.parametrize("arch", NODE_PACKAGES)
def test_lists_the_probes_of_node_linked_by_xcode(arch):
    node_path = fetch_xcode_node(arch)
    (listing,) = json.loads(run_probelink("dtrace", "list", "--json", node_path).stdout)
    assert (listing["architecture"], listing["is_object"], listing["problems"]) == (arch, False, [])
    assert [len(probe["sites"]) for probe in listing["probes"]] == [1, 1, 2, 2, 2, 2, 2, 2]
    first_probe = listing["probes"][0]
    assert (first_probe["provider"], first_probe["name"]) == ("node", "gc-done")
    assert first_probe["arguments"] == ["int", "int", "void *"]
    functions = {function.name: function for function in open_binary(node_path).functions}
    for probe in listing["probes"]:
        function = functions["_" + probe["function"]]
        assert all(0 <= site["address"] - function.address < function.size for site in probe["sites"])


@pytest.mark.quick
def test_json_keys_and_python_fields_match_the_documented_schema(tmp_path):
    """The JSON keys are derived from dataclass fields, so renaming a field would change both public interfaces."""
    _, object_path = assemble_main(tmp_path, "arm64", f"bl {PROBE_SYMBOL}")
    site = {"address": 0, "is_enabled": False, "instruction": "00000094", "problem": None}
    probe = {"provider": "app", "name": "tick", "function": "main", "arguments": [], "sites": [site]}
    expected = [{"architecture": "arm64", "is_object": True, "probes": [probe], "problems": [], "member": None}]
    assert json.loads(run_probelink("dtrace", "list", "--json", object_path).stdout) == expected
    assert [asdict(listing) for listing in list_probes(object_path)] == expected


@pytest.mark.quick
@pytest.mark.parametrize("target", ["x86_64", "arm64", "arm64_32", "armv7 -marm", "armv7 -mthumb"])
def test_object_sites_match_objdump_relocations(tmp_path, target):
    arch, *flags = target.split()
    object_path = Project(tmp_path, arch).compile("a.c", C_SOURCE, "-O2", *flags)
    objdump_output = run(get_llvm_tool("llvm-objdump"), "-r", object_path).stdout
    relocations = re.findall(r"^(\w+) .* ___dtrace_(\w+)", objdump_output, re.MULTILINE)
    (listing,) = list_probes(object_path)
    assert listing.is_object and not listing.problems
    assert [(probe.name, probe.function, probe.arguments) for probe in listing.probes] == [
        ("tail-call", function, ["int", "char *"]) for function in ("f", "tail")
    ]
    actual_sites = {(site.address, site.is_enabled) for probe in listing.probes for site in probe.sites}
    assert actual_sites == {(int(address, 16), site_kind == "isenabled") for address, site_kind in relocations}


def test_text_output_lists_each_slice_of_a_universal_file(tmp_path):
    objects = [Project(tmp_path / arch, arch).compile("a.c", C_SOURCE, "-O2") for arch in ("x86_64", "arm64")]
    run(get_llvm_tool("llvm-lipo"), "-create", *objects, "-output", tmp_path / "both.o")
    listing_text = run_probelink("dtrace", "list", "both.o", cwd=tmp_path).stdout
    assert re.findall(r"both.o \((\w+)\):\napp:::tail-call\(int, char \*\)\n  in f\n", listing_text) == [
        "x86_64",
        "arm64",
    ]
    assert listing_text.count("  ok\n") == 4


def test_invalid_object_sites_are_reported(tmp_path):
    assembly = f"jne {PROBE_SYMBOL}\ncall ___dtrace_app___tick\n.quad {PROBE_SYMBOL}"
    _, object_path = assemble_main(tmp_path, "x86_64", assembly)
    result = run_probelink("dtrace", "list", object_path, check=False)
    assert result.returncode == 1 and result.stdout.count("BAD") == 2
    assert "app::main:tick at 0x2: the instruction is neither a call nor an unconditional jump" in result.stderr
    assert "at 0x7: branch to ___dtrace_app___tick" in result.stderr
    assert "at 0xb: the relocation is not a branch" in result.stderr


def build_image_with_dof(directory, target_name, address_error=0):
    """Link two sites with Apple's ld64, patch a DOF section into the image, and return the image's path.

    The DOF's site addresses are `address_error` bytes higher than the actual addresses.
    """
    instruction_set = TARGETS[target_name].instruction_set
    project, object_path = assemble_site_pair(directory, target_name)
    sites = [(symbol.strip('"'), "_main", "a.o") for symbol in (PROBE_SYMBOL, IS_ENABLED_SYMBOL)]
    word_size = open_binary(object_path).word_size
    (dof_section,) = plan_sections(sites, [make_stability(), make_typedefs()], word_size, pytest.fail)
    (directory / "placeholder").write_bytes(bytes(dof_section.size))
    options = ["-no_dtrace_dof", "-sectcreate", "__TEXT", dof_section.name, "placeholder"]
    image_path = project.link(object_path, *options, linker="ld64").output_path

    binary, contents = open_binary(image_path), bytearray(image_path.read_bytes())
    section = binary.find_section(dof_section.name)
    probe_address = binary.find_section("__text").address + instruction_set.relocation_offset + address_error
    blob = dof_section.render([probe_address, probe_address + instruction_set.size], section.address)
    contents[section.offset : section.offset + section.size] = blob
    flags_offset = contents.index(b"__dof_app") + records.SECTION_ADDR + 2 * word_size + records.SECTION_FLAGS
    contents[flags_offset] = macho.S_DTRACE_DOF
    (directory / "patched").write_bytes(contents)
    return directory / "patched"


@pytest.mark.parametrize("target_name", TARGETS)
def test_image_sites_are_validated(tmp_path, target_name):
    (listing,) = list_probes(build_image_with_dof(tmp_path, target_name))
    assert [site.is_enabled for site in listing.probes[0].sites] == [False, True]
    assert not listing.problems
    instruction_size = TARGETS[target_name].instruction_set.size
    (listing,) = list_probes(build_image_with_dof(tmp_path, target_name, address_error=instruction_size))
    assert ["expected" in problem for problem in listing.problems] == [True, True]


def test_image_linked_by_lld_has_no_probes(tmp_path):
    project, object_path = assemble_main(tmp_path, "arm64", f"bl {PROBE_SYMBOL}")
    listing_text = run_probelink("dtrace", "list", project.link(object_path, linker="lld")).stdout
    assert listing_text.endswith("(arm64): no DTrace probes\n")


@pytest.mark.quick
def test_non_macho_files_are_rejected():
    for path in (__file__, get_llvm_tool("llvm-lipo")):
        with pytest.raises(ProbelinkError, match=f"{path}: not a Mach-O file"):
            list_probes(path)


def test_corrupt_files_raise_only_probelink_errors(tmp_path):
    corpus = []
    for path in (Project(tmp_path / "o").compile("a.c", C_SOURCE), build_image_with_dof(tmp_path, "x86_64")):
        original_bytes = path.read_bytes()
        corpus.append((original_bytes, [offset for offset, byte in enumerate(original_bytes) if byte]))
    rng, error_count = random.Random(3), 0
    for _ in range(FUZZ_RUNS):
        original_bytes, nonzero_offsets = rng.choice(corpus)
        corrupted_bytes = bytearray(original_bytes)
        for offset in rng.sample(nonzero_offsets, rng.randint(1, 4)):
            corrupted_bytes[offset - rng.randrange(2)] = rng.choice([0, 0xFF, rng.randrange(256)])
        (tmp_path / "corrupted").write_bytes(corrupted_bytes)
        try:
            list_probes(tmp_path / "corrupted")
        except ProbelinkError:
            error_count += 1
    assert error_count
