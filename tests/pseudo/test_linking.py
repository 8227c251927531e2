"""The linker preserves the probe records of live Mach-O functions, and the other commands can read them."""

import re
from collections import Counter

import pytest

from probelink.formats import pseudo_probes as codec
from probelink.pseudo.probed import ProbedFile
from testkit.profgen_programs import PROBE_FLAGS
from testkit.project import Project
from testkit.tools import get_llvm_tool, run, run_probelink
from tests.pseudo.support import get_clang, get_error_message, parse_totals, run_profgen

COMMON_SOURCE = """
    #define NOINLINE __attribute__((noinline))
    extern volatile int sink;
    static inline int helper(int x) { return x & 1 ? sink++ : x / 2; }
    NOINLINE static int local(int x) { return helper(x) + sink; }
"""
FIRST_SOURCE = """
    volatile int sink;
    int other(int), identical_b(int);
    NOINLINE __attribute__((weak)) int weak_function(int x) { return x + sink; }
    static inline int only_in_dead(int x) { return x ? sink++ : 4; }
    int dead(int x) { return only_in_dead(x); }
    NOINLINE int identical_a(int x) { for (volatile int i = 0; i < x; i++) x--; return 5; }
    int (*volatile pointers[])(int) = {identical_a, identical_b};
    int main(int argc, char **argv) {
      return local(argc) + weak_function(1) + other(2) + pointers[0](1) + pointers[1](1) ? 7 : 0;
    }
"""
SECOND_SOURCE = """
    NOINLINE __attribute__((weak)) int weak_function(int x) {
      for (int i = 0; i < x; i++) if (sink & i) sink = x;
      return 0;
    }
    NOINLINE int identical_b(int x) { for (volatile int i = 0; i < x; i++) x--; return 5; }
    int other(int x) { sink = x, sink = 2 * x; return local(x) + weak_function(x) + 1; }
"""


def compile_with_probes(project, name, source):
    flags = [
        "-target",
        f"{project.arch}-apple-macos13",
        *PROBE_FLAGS,
        "-fno-unique-internal-linkage-names",
        "-faddrsig",
    ]
    source_path, object_path = project.write_file(f"{name}.c", COMMON_SOURCE + source), project.directory / f"{name}.o"
    run(get_clang(23), *flags, "-c", source_path, "-o", object_path)
    return object_path


@pytest.fixture(scope="module", params=["arm64", "x86_64"])
def project(request, tmp_path_factory):
    return Project(tmp_path_factory.mktemp("macho"), request.param)


@pytest.fixture(scope="module")
def objects(project):
    return compile_with_probes(project, "a", FIRST_SOURCE), compile_with_probes(project, "b", SECOND_SOURCE)


def list_probes_by_symbol(path):
    """Return each text symbol that llvm-nm lists, with its probes and those of its aliases at relative addresses."""
    lines = run(get_llvm_tool("llvm-nm"), "-n", "--defined-only", path).stdout.splitlines()
    symbols = [
        (int(address, 16), name)
        for address, kind, name in map(str.split, lines)
        if kind in "tT" and name.startswith("_")
    ]
    probes_by_symbol = {}
    for probe in ProbedFile(path).probes():
        start = max(address for address, _ in symbols if address <= probe.address)
        for name in (name for address, name in symbols if address == start):
            probes_by_symbol.setdefault((name, start), []).append(probe._replace(address=probe.address - start))
    return [(name, Counter(probes)) for (name, _), probes in sorted(probes_by_symbol.items())]


def list_descriptor_names(path):
    section = ProbedFile(path).binary.find_section("__probe_descs")
    return sorted(name.decode() for _, _, name in codec.decode_descriptors(section.data))


def get_descriptor(path, name):
    probed_file = ProbedFile(path)
    return probed_file.descriptors[probed_file.find_owner_guid(name)]


@pytest.mark.parametrize("order_options", [[], ["-order_file", "order"]], ids=["unordered", "ordered"])
def test_each_live_function_has_one_copy_of_its_probes(project, objects, order_options):
    project.write_file("order", "b.o:_local\n_identical_b\n_other\n_main")
    image = project.link(*objects, "-dead_strip", *order_options).output_path
    assert project.run(image, check=False).returncode == 7
    run_probelink("pseudo", "check", image)
    expected = [(name, probes) for name, probes in list_probes_by_symbol(objects[0]) if name != "_dead"]
    expected += [(name, probes) for name, probes in list_probes_by_symbol(objects[1]) if name != "_weak_function"]
    if order_options:
        expected.reverse()  # the order file swaps the two `_local` functions
    assert list_probes_by_symbol(image) == sorted(expected, key=lambda entry: entry[0])
    expected_names = ["helper", "identical_a", "identical_b", "local", "main", "other", "weak_function"]
    assert list_descriptor_names(image) == expected_names


def test_unreferenced_functions_have_descriptors_without_dead_stripping(project, objects):
    assert {"dead", "only_in_dead"} <= set(list_descriptor_names(project.link(*objects).output_path))


def test_descriptor_comes_from_the_prevailing_weak_definition(project, objects):
    checksums = set()
    for prevailing_object, other_object in objects, objects[::-1]:
        descriptor = get_descriptor(project.link(prevailing_object, other_object).output_path, "weak_function")
        assert descriptor == get_descriptor(prevailing_object, "weak_function")
        checksums.add(descriptor.checksum)
    assert len(checksums) == 2


def test_folded_functions_have_probes_at_the_shared_address(project, objects):
    probes = dict(list_probes_by_symbol(project.link(*objects, "--icf=all").output_path))
    first_probes, second_probes = (dict(list_probes_by_symbol(path)) for path in objects)
    expected = first_probes["_identical_a"] + second_probes["_identical_b"]
    assert probes["_identical_a"] == probes["_identical_b"] == expected


def test_icf_thunk_has_no_probes(project, objects):
    probes = dict(list_probes_by_symbol(project.link(*objects, "--icf=safe_thunks").output_path))
    assert "_identical_b" not in probes
    assert probes["_identical_a"] == dict(list_probes_by_symbol(objects[0]))["_identical_a"]


def test_probe_segment_has_no_access_permissions(project, objects):
    load_commands = run(get_llvm_tool("llvm-otool"), "-l", project.link(*objects).output_path).stdout
    segment = re.search(r"cmdsize \d+\n +segname __PSEUDO_PROBE\n(.*?)Load command", load_commands, re.DOTALL)[1]
    assert re.findall(r"(?:max|init)prot (\w+)", segment) == ["0x00000000"] * 2
    assert re.findall(r"sectname (\w+)", segment) == ["__probes", "__probe_descs"]


def test_profgen_attributes_plain_samples_of_a_macho_image(project, objects):
    image = project.link(*objects, "-dead_strip").output_path
    listing = run(get_llvm_tool("llvm-objdump"), "--disassemble-symbols=_other,_identical_a", image).stdout
    script = project.write_file("samples", "\n".join(re.findall(r"(?m)^ *([0-9a-f]+):", listing)))
    profile = run_profgen(image, script).stdout
    assert parse_totals(profile).keys() == {"other", "identical_a"} and " local:100" in profile


def test_error_for_a_corrupt_probe_section_names_the_object(project, objects):
    section, contents = ProbedFile(objects[1]).binary.find_section("__probes"), bytearray(objects[1].read_bytes())
    contents[section.offset : section.offset + section.size] = b"\x7f" * section.size
    (project.directory / "invalid.o").write_bytes(contents)
    assert "invalid.o: corrupt probe section" in get_error_message(project.link(objects[0], "invalid.o", check=False))
